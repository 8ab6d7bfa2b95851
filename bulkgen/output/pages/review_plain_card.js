// The boxes and buttons of a card on the review page.
const shownCells = (row) => row.panels[0].fields.map(([, text]) => text.replace(/\r\n?/g, "\n"));
const isEdit = (row, cells) => cells.some((cell, index) => cell.trim() !== shownCells(row)[index].trim());
const findProblems = (_row, cells) => (cells?.every((cell) => !cell.trim()) ? [{ message: "The text is empty." }] : []);

function addEditor(element, row) {
  const texts = (getWork(row).cells ?? shownCells(row)).map((value) => createElement("textarea", { value, rows: 2 + Math.floor(value.length / 60) }));
  const note = createElement("input", { className: "editor-note", value: getWork(row).note });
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
    updateWork(row, changes);
    show();
  }

  const clear = createElement("button", { type: "button", onclick: () => update({ decision: undefined }) }, "Clear decision");
  approve.onclick = () => update({ decision: "approve" });
  reject.onclick = () => {
    update({ decision: "reject" });
    if (getState(row) === "rejected") note.focus();
  };
  withdraw.onclick = () => update({ decision: "withdraw" });
  note.oninput = () => update({ note: note.value });
  for (const text of texts) {
    text.oninput = () => {
      const cells = texts.map((textarea) => textarea.value);
      update(isEdit(row, cells) ? { cells, decision: undefined } : { cells: undefined });
    };
  }
  revert.onclick = () => {
    shownCells(row).forEach((cell, index) => (texts[index].value = cell));
    update({ cells: undefined });
    texts[0].focus();
  };
  element.refresh = () => {
    (getWork(row).cells ?? shownCells(row)).forEach((cell, index) => (texts[index].value = cell));
    note.value = getWork(row).note;
    show();
  };
  element.querySelector(".panel").replaceWith(
    createElement(
      "div",
      { className: "panel editor" },
      row.panels[0].error && createElement("p", { className: "error" }, row.panels[0].error),
      ...(row.panels[0].problems ?? []).map(([, description]) => createElement("p", { className: "error text" }, description)),
      ...texts.map((text, index) => createElement("label", {}, listHeadings(row)[index] === "content" ? "Text" : listHeadings(row)[index], text)),
      createElement("div", { className: "choices" }, approve, reject, ...(row.panels[0].can_withdraw ? [withdraw] : []), clear, revert),
      createElement("label", {}, "Note", note),
    ),
  );
  show();
}
