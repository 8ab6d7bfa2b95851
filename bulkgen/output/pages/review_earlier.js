// Shows what the editor wrote for a text that has changed since, or that is not on this page. It is never saved as a
// decision unless she chooses to use it.
const EARLIER_REWRITE = "earlier rewrite";

const differsFromShown = (row, fields) => fields.some(([heading]) => !listHeadings(row).includes(heading)) || isEdit(row, toCells(row, fields));

// Return the rewrites and notes on the row's other texts, without those that the card has anyway.
function listEarlierWork(row) {
  return Object.entries(getEntry(row.token)).flatMap(([token, work]) => {
    if (token === row.token || work.isDismissed) return [];
    const current = getWork(row);
    const isNew = work.fields && differsFromShown(row, work.fields) && !isSameJson(work.fields, getStoredWork(row.token)?.fields);
    const note = [current.note, row.decided_note].includes(work.note) ? "" : work.note;
    return isNew || note ? [{ token, fields: isNew ? work.fields : undefined, note }] : [];
  });
}

const hasEarlierRewrite = (row) => listEarlierWork(row).some(({ fields }) => fields);

// A rewrite that has become the row's text has done its job, and must not be offered again when that text changes.
function retirePublishedRewrites(rows) {
  for (const row of rows) {
    for (const [token, { fields, isDismissed }] of Object.entries(getEntry(row.token))) {
      if (token !== row.token && fields && !isDismissed && !differsFromShown(row, fields)) changeWork(token, { isDismissed: true });
    }
  }
}

// An edited list is stored as a JSON array.
function parseListCell(cell) {
  try {
    const items = JSON.parse(cell);
    return Array.isArray(items) && items.every((item) => typeof item === "string") ? items : cell;
  } catch {
    return cell;
  }
}

const rewriteElement = (fields) =>
  listElement(fields.map(([heading, cell]) => [heading === "content" ? "Text" : heading, parseListCell(cell)]), "fields");

function earlierElement(row, { token, fields, note }) {
  function createButton(label, description, changes) {
    const onclick = () => {
      recordStep(`${description} ${row.id}`, [changeWork(row.token, changes()), changeWork(token, { isDismissed: true })]);
      refreshCards([getRowKey(token)]);
      focusRow(cardsByKey.get(getRowKey(token)));
    };
    return createElement("button", { type: "button", onclick }, label);
  }

  const name = fields ? "rewrite" : "note";
  const cells = fields && toCells(row, fields);
  // A rewrite may be of fields that the job no longer has. It can then only be copied.
  const isUsable = !fields || isEdit(row, cells);
  const use = () => ({
    ...(fields && { fields: toFields(row, cells), id: row.id, decision: undefined }),
    ...(note && { note: [getWork(row).note, note].filter(Boolean).join(" ") }),
  });
  const reason = token.startsWith(row.token) ? "A loaded file has replaced it." : "The text or its product has changed since you wrote this.";
  return createElement(
    "div",
    { className: "panel earlier" },
    createElement("h4", {}, `Your earlier ${name}`),
    createElement("small", {}, reason),
    fields && rewriteElement(fields),
    note && listElement([["Note", note]], "fields"),
    createElement(
      "div",
      { className: "earlier-choices" },
      isUsable && createButton(`Use my ${name}`, `Used your earlier ${name} for`, use),
      createButton("Discard it", `Discarded your earlier ${name} for`, () => ({})),
    ),
  );
}

function showEarlierWork(element, row) {
  for (const panel of element.querySelectorAll(".earlier")) panel.remove();
  element.querySelector(".editor").after(...listEarlierWork(row).map((work) => earlierElement(row, work)));
}

// A page may list other rows than the last one did, and its file has only its own rows.
function showWorkElsewhere(rowsByKey) {
  const unsaved = listStoredWork().filter(([token, work]) => isUnsaved(work) && !rowsByKey.has(getRowKey(token)));
  const rewrites = unsaved.map(([, work]) => work).filter((work) => work.fields);
  byId("elsewhere").hidden = !unsaved.length;
  byId("elsewhere").replaceChildren(
    createElement("summary", {}, `You have unsaved work on ${formatCount(unsaved.length, "text")} that this page does not list`),
    createElement("p", {}, "This browser keeps it. To send it, open the page on which you did it, and save there."),
    ...rewrites.flatMap((work) => [createElement("h4", {}, work.id), rewriteElement(work.fields)]),
  );
}
