// Starts the review page, and keeps its bar, its announcements and its cards in step with the editor's work.
const STATES = ["undecided", "approved", "edited", "rejected"];
const TO_CORRECT = "to correct";
const WITH_PROBLEMS = "with problems";
const WITH_NOTE = "with a note";
const ANNOUNCEMENT_MS = 6000;
const rowsByKey = new Map();
const cardsByKey = new Map();
let viewer;
let announcementTimer;

const formatCount = (number, noun) => `${formatNumber(number)} ${noun}${number === 1 ? "" : "s"}`;

function announceAndKeep(...sentences) {
  clearTimeout(announcementTimer);
  const text = sentences.filter(Boolean).join(" ");
  // A screen reader would repeat the same words at each keystroke.
  if (byId("announcement").textContent !== text) byId("announcement").textContent = text;
}

function announce(...sentences) {
  announceAndKeep(...sentences);
  announcementTimer = setTimeout(announceAndKeep, ANNOUNCEMENT_MS);
}

// The tally is made at each keystroke, so the answers are kept. A change makes a new object of the row's work.
const checkedWork = new WeakMap();

function isRefused(row) {
  const work = getStoredWork(row.token);
  const key = work?.fields ? work : row;
  if (!checkedWork.has(key)) checkedWork.set(key, findProblems(row, getWork(row).cells).length > 0);
  return checkedWork.get(key);
}

// Return whether `apply` would refuse the editor's edit or approval.
function needsCorrection(row) {
  const { decision, fields } = getStoredWork(row.token) ?? {};
  return Boolean(decision || fields) && !isRejection(decision) && isRefused(row);
}

const hasProblems = (row) => Boolean(row.panels[0].problems?.length);
const listUndecided = () => viewer.matches.filter((row) => getState(row) === "undecided");
// An approval overrules a text's problems, or the remark that its row has changed since an edit. A note or a rewrite
// shows a doubt. So all of these are decided one by one.
const isApprovable = (row) =>
  !(hasProblems(row) || row.panels[0].error || getWork(row).note || hasEarlierRewrite(row) || isRefused(row));
const countUnsaved = () => viewer.rows.filter((row) => isUnsaved(getStoredWork(row.token))).length;

function listFilters(row) {
  const marks = [needsCorrection(row) && TO_CORRECT, hasProblems(row) && WITH_PROBLEMS, getWork(row).note && WITH_NOTE];
  return [getState(row), ...marks, hasEarlierRewrite(row) && EARLIER_REWRITE, ...row.tags].filter(Boolean);
}

function showProgress() {
  retryUnstored();
  const states = viewer.rows.map(getState);
  const counts = STATES.map((state) => [states.filter((other) => other === state).length, state]);
  const refusedCount = viewer.rows.filter(needsCorrection).length;
  if (refusedCount) counts.push([refusedCount, TO_CORRECT]);
  byId("tally").textContent = counts.map(([count, name]) => `${formatNumber(count)} ${name}`).join(", ");
  const unsavedCount = countUnsaved();
  byId("unsaved").textContent = unsavedCount ? `${formatNumber(unsavedCount)} not saved` : "";
  byId("storage-error").hidden = !unstoredKeys.size;
  const approvableCount = listUndecided().filter(isApprovable).length;
  byId("approve-all").textContent = `Approve ${formatCount(approvableCount, "undecided text")}`;
  byId("approve-all").disabled = !approvableCount;
  // A button that became `disabled` would lose the keyboard's focus.
  for (const direction of ["undo", "redo"]) {
    byId(direction).ariaDisabled = String(!steps[direction].length);
    byId(direction).title = steps[direction].at(-1)?.description ?? "";
  }
  const earlierCount = viewer.rows.filter(hasEarlierRewrite).length;
  byId("earlier").hidden = !earlierCount;
  byId("earlier-count").textContent = formatCount(earlierCount, "text");
}

function decorateCard(element, row) {
  element.row = row;
  cardsByKey.set(getRowKey(row.token), element);
  addEditor(element, row);
  showEarlierWork(element, row);
}

// Cards are redrawn where they stand, and stay listed until the filters change, so that nothing moves unexpectedly.
function refreshCards(keys) {
  for (const element of [...keys].map((key) => cardsByKey.get(key)).filter((card) => card?.isConnected)) {
    element.refresh();
    showEarlierWork(element, element.row);
  }
}

function revertAndShow(direction) {
  const keys = new Set(revertStep(direction).map(getRowKey));
  refreshCards(keys);
  const row = keys.size === 1 && rowsByKey.get([...keys][0]);
  if (row) goToRow(row);
}

function approveAll() {
  const undecided = listUndecided();
  const rows = undecided.filter(isApprovable);
  const description = `Approved ${formatCount(rows.length, "text")}`;
  // Another tab may have decided on a row a moment ago.
  const approve = (work) => (work?.decision || work?.fields ? work : { ...work, decision: "approve", isUnsaved: true });
  recordStep(description, rows.map((row) => storeWork(row.token, approve)));
  refreshCards(cardsByKey.keys());
  const leftCount = undecided.length - rows.length;
  announceAndKeep(
    `${description}. Undo takes that back.`,
    leftCount && `You still have to decide on ${formatCount(leftCount, "text")} with a problem, a note or an earlier rewrite.`,
  );
  byId("save").focus();
}

// A bulk action in another tab sends an event for each row, so the page is redrawn once for many of them.
const changedElsewhere = new Set();

function showOtherTabsChange(key) {
  if (!changedElsewhere.size) {
    setTimeout(() => {
      refreshCards(changedElsewhere);
      changedElsewhere.clear();
      showWorkElsewhere(rowsByKey);
      if (viewer) showProgress();
    });
  }
  changedElsewhere.add(key);
}

function connectControls() {
  byId("save").onclick = () => saveDecisions(viewer.rows);
  byId("undo").onclick = () => revertAndShow("undo");
  byId("redo").onclick = () => revertAndShow("redo");
  byId("approve-all").onclick = approveAll;
  byId("announcement").onclick = () => announceAndKeep();
  byId("load").onclick = () => byId("load-file").click();
  byId("load-file").onchange = async ({ target }) => {
    for (const file of [...target.files]) await loadDecisions(file, rowsByKey);
    target.value = "";
    refreshCards(cardsByKey.keys());
  };
  byId("show-earlier").onclick = () => {
    byId("search").value = "";
    byId("filter").value = EARLIER_REWRITE;
    viewer.update();
    goToRow(viewer.matches[0]);
  };
  addEventListener("keydown", handleKey);
  addEventListener("pagehide", rememberPlace);
  // A phone may discard a tab without `pagehide`.
  document.addEventListener("visibilitychange", rememberPlace);
  addEventListener("beforeunload", (event) => countUnsaved() && event.preventDefault());
}

function prepareWork(rows) {
  for (const row of rows) rowsByKey.set(getRowKey(row.token), row);
  importOldWork(rows);
  retirePublishedRewrites(rows);
  showWorkElsewhere(rowsByKey);
}

openStorage(showOtherTabsChange);
showRows({
  getFilters: listFilters,
  filters: [...STATES, TO_CORRECT, WITH_PROBLEMS, WITH_NOTE, EARLIER_REWRITE],
  prepare: prepareWork,
  decorate: decorateCard,
  onSearch(current) {
    viewer = current;
    showProgress();
  },
}).then(() => {
  connectControls();
  restorePlace();
  showProgress();
});
