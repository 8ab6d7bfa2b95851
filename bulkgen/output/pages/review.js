// The editor's work: by a row's token, its decision, its note and, if she has changed any, its cells.
const STORE = `bulkgen review ${PAGE.mark}`;
const STATES = ["undecided", "approved", "edited", "rejected"];

function stored() {
  try {
    return JSON.parse(localStorage.getItem(STORE)) ?? {};
  } catch {
    return {};
  }
}

let work = stored();
let viewer;

function change(rows, changes) {
  for (const row of rows) work[row.more.seen] = { ...work[row.more.seen], ...changes };
  try {
    localStorage.setItem(STORE, JSON.stringify(work));
  } catch {
    byId("trouble").textContent = "This browser cannot keep your work. Save your decisions before you leave.";
  }
  showTally();
}

const shownCells = (row) => row.panels[0].fields.map(([, text]) => text.replace(/\r\n?/g, "\n"));
const workOn = (row) => work[row.more.seen] ?? {};

function stateOf(row) {
  const { decision, cells } = workOn(row);
  return decision === "reject" ? "rejected" : cells ? "edited" : decision ? "approved" : "undecided";
}

const undecided = (rows) => rows.filter((row) => stateOf(row) === "undecided");

function showTally() {
  const states = viewer.rows.map(stateOf);
  byId("tally").textContent = STATES.map((state) => `${spelt(states.filter((each) => each === state).length)} ${state}`).join(", ");
  const left = undecided(viewer.matches).length;
  Object.assign(byId("approve-all"), { textContent: `Approve the ${spelt(left)} undecided shown`, disabled: !left });
}

function addEditor(element, row) {
  const texts = (workOn(row).cells ?? shownCells(row)).map((value) => make("textarea", { value, rows: 2 + Math.floor(value.length / 60) }));
  const note = make("input", { value: workOn(row).note ?? "" });
  const approve = make("button", { type: "button", className: "ok" }, "Approve");
  const reject = make("button", { type: "button", className: "failed" }, "Reject");
  const putBack = make("button", { type: "button" }, "Undo my edit");
  const tag = element.querySelector("header").appendChild(make("span"));

  function show() {
    const state = stateOf(row);
    approve.ariaPressed = state === "approved" || state === "edited";
    reject.ariaPressed = state === "rejected";
    putBack.hidden = !workOn(row).cells;
    tag.replaceChildren(state === "undecided" ? "" : tagElement(state));
  }

  function keep(changes) {
    change([row], changes);
    show();
  }

  const toggle = (decision) => keep({ decision: workOn(row).decision === decision ? undefined : decision });
  approve.onclick = () => toggle("approve");
  reject.onclick = () => {
    toggle("reject");
    if (stateOf(row) === "rejected") note.focus();
  };
  note.oninput = () => keep({ note: note.value });
  for (const text of texts) {
    text.oninput = () => {
      const cells = texts.map((each) => each.value);
      const isChanged = cells.some((cell, place) => cell.trim() !== shownCells(row)[place].trim());
      keep(isChanged ? { cells, decision: undefined } : { cells: undefined });
    };
  }
  putBack.onclick = () => {
    shownCells(row).forEach((cell, place) => (texts[place].value = cell));
    keep({ cells: undefined });
    texts[0].focus();
  };
  element.keys = {
    a: () => (approve.click(), step(element, 1)),
    r: () => reject.click(),
    e: () => texts[0].focus(),
  };
  element.querySelector(".panel").replaceWith(
    make(
      "div",
      { className: "panel editor" },
      row.panels[0].error && make("p", { className: "error" }, row.panels[0].error),
      ...texts.map((text, place) => make("label", {}, PAGE.headings[place] === "content" ? "Text" : PAGE.headings[place], text)),
      make("div", { className: "choices" }, approve, reject, putBack),
      make("label", {}, "Note", note),
    ),
  );
  show();
}

function step(element, by) {
  const next = element ? (by > 0 ? element.nextElementSibling : element.previousElementSibling) : byId("rows").firstElementChild;
  if (next) next.focus();
  else if (by > 0 && !byId("more").hidden) byId("more").click();
}

addEventListener("keydown", (event) => {
  const element = event.target.closest(".row");
  const key = event.key.toLowerCase();
  if (key === "escape") return element?.focus();
  if (event.target.matches("input, textarea, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  const act = { j: () => step(element, 1), k: () => step(element, -1), ...element?.keys }[key];
  if (act) {
    event.preventDefault();
    act();
  }
});

// The leading quote keeps a spreadsheet from running a cell as a formula.
const csvCell = (text) => `"${text.replace(/^(?=[\t\r]|\s*[=+\-@])/, "'").replaceAll('"', '""')}"`;

function csvOf(rows) {
  const lines = rows.map((row) => {
    const { decision = "", note = "", cells } = workOn(row);
    return [row.id, ...((decision !== "reject" && cells) || shownCells(row)), decision, note, row.more.seen];
  });
  return "\ufeff" + [["id", ...PAGE.headings, "decision", "note", "seen"], ...lines].map((cells) => `${cells.map(csvCell)}\r\n`).join("");
}

byId("save").onclick = () => {
  const file = new Blob([csvOf(viewer.rows.filter((row) => stateOf(row) !== "undecided"))], { type: "text/csv" });
  make("a", { href: URL.createObjectURL(file), download: `${PAGE.name}-decisions.csv` }).click();
};

function redraw() {
  viewer.update(byId("rows").childElementCount);
}

byId("approve-all").onclick = () => {
  change(undecided(viewer.matches), { decision: "approve" });
  redraw();
  byId("save").focus();
};

// The page may be open twice.
addEventListener("storage", () => {
  work = stored();
  redraw();
});

showRows({
  kindsOf: (row) => [stateOf(row)],
  kinds: STATES,
  decorate: addEditor,
  onSearch(found) {
    viewer = found;
    showTally();
  },
});
