// The editor's work is stored by each row's token: its decision, its note and, if any were edited, its cells.
const STORAGE_KEY = `bulkgen review ${PAGE.token}`;
const STATES = ["undecided", "approved", "edited", "rejected"];

function loadWork() {
  try {
    return JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? {};
  } catch {
    return {};
  }
}

let work = loadWork();
let viewer;

function updateWork(rows, changes) {
  for (const row of rows) work[row.token] = { ...work[row.token], ...changes };
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(work));
  } catch {
    byId("storage-error").textContent = "This browser cannot keep your work. Save your decisions before you leave.";
  }
  showTally();
}

const headings = (row) => row.panels[0].fields.map(([heading]) => heading);
const shownCells = (row) => row.panels[0].fields.map(([, text]) => text.replace(/\r\n?/g, "\n"));
const getWork = (row) => ({ note: row.panels[0].note, ...work[row.token] });

const isRejection = (decision) => decision === "reject" || decision === "withdraw";

function getState(row) {
  const { decision, cells } = getWork(row);
  return isRejection(decision) ? "rejected" : cells ? "edited" : decision ? "approved" : "undecided";
}

// An approval overrules a text's problems, so such a text is never approved along with the rest.
const approvable = (rows) => rows.filter((row) => getState(row) === "undecided" && !row.panels[0].problems);

function showTally() {
  const states = viewer.rows.map(getState);
  byId("tally").textContent = STATES.map((state) => `${formatNumber(states.filter((other) => other === state).length)} ${state}`).join(", ");
  const left = approvable(viewer.matches).length;
  Object.assign(byId("approve-all"), { textContent: `Approve the ${formatNumber(left)} undecided shown`, disabled: !left });
}

function addEditor(element, row) {
  const texts = (getWork(row).cells ?? shownCells(row)).map((value) => createElement("textarea", { value, rows: 2 + Math.floor(value.length / 60) }));
  const note = createElement("input", { value: getWork(row).note ?? "" });
  const approve = createElement("button", { type: "button", className: "ok" }, "Approve");
  const reject = createElement("button", { type: "button", className: "failed" }, "Reject");
  const withdraw = createElement("button", { type: "button", className: "failed" }, "Withdraw the published text too");
  const revert = createElement("button", { type: "button" }, "Undo my edit");
  const tag = element.querySelector("header").appendChild(createElement("span"));

  function show() {
    const state = getState(row);
    approve.ariaPressed = state === "approved" || state === "edited";
    reject.ariaPressed = state === "rejected";
    withdraw.ariaPressed = getWork(row).decision === "withdraw";
    revert.hidden = !getWork(row).cells;
    tag.replaceChildren(state === "undecided" ? "" : tagElement(state));
  }

  function update(changes) {
    updateWork([row], changes);
    show();
  }

  const toggle = (decision) => update({ decision: getWork(row).decision === decision ? undefined : decision });
  approve.onclick = () => toggle("approve");
  reject.onclick = () => {
    toggle("reject");
    if (getState(row) === "rejected") note.focus();
  };
  withdraw.onclick = () => toggle("withdraw");
  note.oninput = () => update({ note: note.value });
  for (const text of texts) {
    text.oninput = () => {
      const cells = texts.map((textarea) => textarea.value);
      const isChanged = cells.some((cell, index) => cell.trim() !== shownCells(row)[index].trim());
      update(isChanged ? { cells, decision: undefined } : { cells: undefined });
    };
  }
  revert.onclick = () => {
    shownCells(row).forEach((cell, index) => (texts[index].value = cell));
    update({ cells: undefined });
    texts[0].focus();
  };
  element.keys = {
    a: () => (approve.click(), moveFocus(element, 1)),
    r: () => reject.click(),
    e: () => texts[0].focus(),
  };
  element.querySelector(".panel").replaceWith(
    createElement(
      "div",
      { className: "panel editor" },
      row.panels[0].error && createElement("p", { className: "error" }, row.panels[0].error),
      ...(row.panels[0].problems ?? []).map(([, description]) => createElement("p", { className: "error text" }, description)),
      ...texts.map((text, index) => createElement("label", {}, headings(row)[index] === "content" ? "Text" : headings(row)[index], text)),
      createElement("div", { className: "choices" }, approve, reject, ...(row.panels[0].can_withdraw ? [withdraw] : []), revert),
      createElement("label", {}, "Note", note),
    ),
  );
  show();
}

function moveFocus(element, direction) {
  const next = element ? (direction > 0 ? element.nextElementSibling : element.previousElementSibling) : byId("rows").firstElementChild;
  if (next) next.focus();
  else if (direction > 0 && !byId("more").hidden) byId("more").click();
}

addEventListener("keydown", (event) => {
  const element = event.target.closest(".row");
  const key = event.key.toLowerCase();
  if (key === "escape") return element?.focus();
  if (event.target.matches("input, textarea, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  const action = { j: () => moveFocus(element, 1), k: () => moveFocus(element, -1), ...element?.keys }[key];
  if (action) {
    event.preventDefault();
    action();
  }
});

// The leading quote keeps a spreadsheet from running a cell as a formula.
const csvCell = (text) => `"${text.replace(/^(?=[\t\r]|\s*[=+\-@])/, "'").replaceAll('"', '""')}"`;

function toCsv(rows) {
  const lines = rows.map((row) => {
    const { decision = "", note = "", cells } = getWork(row);
    const texts = (!isRejection(decision) && cells) || shownCells(row);
    // The steps of a job may have different fields, and the file has a column for each.
    return [row.id, ...PAGE.headings.map((heading) => texts[headings(row).indexOf(heading)] ?? ""), decision, note, row.token];
  });
  return "\ufeff" + [["id", ...PAGE.headings, "decision", "note", "seen"], ...lines].map((cells) => `${cells.map(csvCell)}\r\n`).join("");
}

byId("save").onclick = () => {
  const file = new Blob([toCsv(viewer.rows.filter((row) => getState(row) !== "undecided" || getWork(row).note))], { type: "text/csv" });
  createElement("a", { href: URL.createObjectURL(file), download: `${PAGE.name}-decisions.csv` }).click();
};

function redraw() {
  viewer.update(byId("rows").childElementCount);
}

byId("approve-all").onclick = () => {
  updateWork(approvable(viewer.matches), { decision: "approve" });
  redraw();
  byId("save").focus();
};

// The page may be open twice.
addEventListener("storage", () => {
  work = loadWork();
  redraw();
});

showRows({
  getFilters: (row) => [getState(row), ...row.tags],
  filters: STATES,
  decorate: addEditor,
  onSearch(current) {
    viewer = current;
    showTally();
  },
});
