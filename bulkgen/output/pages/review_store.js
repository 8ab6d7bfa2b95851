// The editor's work on each row, and the changes to it, which can all be undone.
const MAX_UNDO_STEPS = 1000;
// Typing in one place is one step, until it pauses for this long.
const TYPING_PAUSE_MS = 5000;
const DECISION_NAMES = { approve: "Approved", reject: "Rejected", withdraw: "Withdrew" };
// A step has a description, and for each token that it changed, the work before and after.
const steps = { undo: [], redo: [] };

const isRejection = (decision) => decision === "reject" || decision === "withdraw";
const listHeadings = (row) => row.panels[0].fields.map(([heading]) => heading);
const getShownNote = (row) => row.panels[0].note ?? "";
const getContent = (work) => ({ decision: work?.decision, fields: work?.fields, note: work?.note });
const isSameJson = (first, second) => JSON.stringify(first) === JSON.stringify(second);
const isSameContent = (first, second) => isSameJson(getContent(first), getContent(second));
const hasContent = (work) => !isSameContent(work, undefined);
// Taking back a decision needs a save only if an earlier save has the decision.
const isUnsaved = (work) => Boolean(work?.isUnsaved && (hasContent(work) || work.saves?.length));
const toFields = (row, cells) => listHeadings(row).map((heading, index) => [heading, cells[index]]);

function toCells(row, fields) {
  const cells = new Map(fields);
  const shown = shownCells(row);
  return listHeadings(row).map((heading, index) => cells.get(heading) ?? shown[index]);
}

function getWork(row) {
  const { decision, fields, note } = getStoredWork(row.token) ?? {};
  return { decision, cells: fields && toCells(row, fields), note: note ?? getShownNote(row) };
}

function getState(row) {
  const { decision, fields } = getStoredWork(row.token) ?? {};
  if (isRejection(decision)) return "rejected";
  if (fields) return "edited";
  return decision ? "approved" : row.decided || "undecided";
}

// Return the result of `storeWork` for a change to the decision, the fields or the note, or to `isDismissed`.
function changeWork(token, changes) {
  return storeWork(token, (work) => {
    const changed = { ...work, ...changes };
    if (!isSameContent(work, changed)) return { ...changed, isUnsaved: true };
    return changed.isDismissed === work?.isDismissed ? work : changed;
  });
}

// Make these results of `storeWork` one step, and announce it. `typingPlace` names the box that is being typed in.
function recordStep(description, results, typingPlace) {
  const changes = results.filter(({ before, after }) => before !== after);
  if (changes.length) {
    const last = steps.undo.at(-1);
    const time = Date.now();
    const goesOnTyping = typingPlace && last?.typingPlace === typingPlace && time - last.time < TYPING_PAUSE_MS;
    // A save or another tab may have come between.
    if (goesOnTyping && isSameJson(last.changes[0].after, changes[0].before)) changes[0].before = steps.undo.pop().changes[0].before;
    steps.undo.push({ description, changes, typingPlace, time });
    steps.undo.splice(0, steps.undo.length - MAX_UNDO_STEPS);
    steps.redo = [];
  }
  showProgress();
  announce(`${description}.`);
}

// `changes` may have `decision`, `cells` and `note`. The caller redraws the card.
function updateWork(row, changes) {
  const { cells, note, ...stored } = changes;
  let description = `${DECISION_NAMES[changes.decision] ?? "Cleared the decision on"} ${row.id}`;
  let typingPlace;
  if ("note" in changes) {
    stored.note = note === getShownNote(row) ? undefined : note;
    description = `Changed the note on ${row.id}`;
    typingPlace = `note ${row.token}`;
  }
  if ("cells" in changes) {
    stored.fields = cells && toFields(row, cells);
    stored.id = cells && row.id;
    description = cells ? `Edited ${row.id}` : `Put back the text of ${row.id}`;
    typingPlace = cells && `text ${row.token}`;
  }
  recordStep(description, [changeWork(row.token, stored)], typingPlace);
}

// Return the work with a change taken back. Work that another tab has changed since is left alone.
function revertChange(work, { before, after }) {
  if (isSameJson(work, after)) return before;
  if (!isSameContent(work, after)) return work;
  // The work has been saved since. The next save must follow that one, so the ids of the saves stay.
  return { ...before, saves: work?.saves, isUnsaved: work?.isUnsaved || !isSameContent(before, after) };
}

// Take back the last step of "undo" or "redo", which makes it a step of the other. Return the tokens that changed.
function revertStep(direction) {
  const step = steps[direction].pop();
  if (!step) {
    announce(`There is nothing to ${direction}.`);
    return [];
  }
  const results = step.changes.toReversed().map((change) => storeWork(change.token, (work) => revertChange(work, change)));
  const changes = results.filter(({ before, after }) => before !== after);
  if (changes.length) steps[direction === "undo" ? "redo" : "undo"].push({ description: step.description, changes });
  const keptCount = results.length - changes.length;
  showProgress();
  announce(
    changes.length && `${direction === "undo" ? "Undone" : "Redone"}: ${step.description}.`,
    keptCount && `This does not affect ${formatCount(keptCount, "text")} that you changed later in another tab.`,
  );
  return changes.map(({ token }) => token);
}
