// The keyboard, the focus, and the editor's place in the list.
const TEXT_BOXES = "textarea, input:not([type=checkbox], [type=radio], [type=file]), [contenteditable]";
// Firefox keeps the work apart for each file, but a tab's session reaches them all.
const SESSION_KEY = `${STORAGE_PREFIX}session ${location.pathname}`;
// Gzipped data ends with its checksum, which tells this page from a newer one that is opened in the same tab.
const PAGE_CHECKSUM = document.querySelector(".cards")?.textContent.slice(-16);
let lastCard;
addEventListener("focusin", (event) => (lastCard = event.target.closest?.(".row") ?? lastCard));

const getBarBottom = () => byId("saving").getBoundingClientRect().bottom;

function isOnScreen(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > getBarBottom() && top < innerHeight;
}

// Return the card that has the focus, unless the editor has scrolled away from it.
function getFocusedCard() {
  const element = document.activeElement?.closest(".row");
  return element && isOnScreen(element) ? element : undefined;
}

// Return the card that the editor last worked on, or the first in sight if she has scrolled away from it.
const getCurrentCard = () => (lastCard?.isConnected && isOnScreen(lastCard) ? lastCard : [...byId("rows").children].find(isOnScreen));

function moveFocus(element, direction) {
  if (!element) {
    const current = getCurrentCard() ?? byId("rows").firstElementChild;
    if (current) focusRow(current);
    return;
  }
  if (direction > 0 && !element.nextElementSibling && !byId("more").hidden) byId("more").click();
  focusRow((direction > 0 ? element.nextElementSibling : element.previousElementSibling) ?? element);
}

// Focus a row's card, listing more cards if it needs that. Return false if the filters leave the row out.
function goToRow(row) {
  const index = viewer.matches.indexOf(row);
  while (index >= byId("rows").childElementCount) byId("more").click();
  if (index >= 0) focusRow(byId("rows").children[index]);
  return index >= 0;
}

function approveAndMoveOn(element) {
  const { row } = element;
  const [problem] = findProblems(row, getWork(row).cells);
  if (problem) {
    announce(`${row.id} cannot be approved as it is. ${problem.message}`);
    return;
  }
  updateWork(row, { decision: "approve" });
  element.refresh();
  moveFocus(element, 1);
}

function rejectAndAskWhy(element) {
  // A withdrawal is a rejection already.
  const { decision } = getWork(element.row);
  updateWork(element.row, { decision: isRejection(decision) ? decision : "reject" });
  element.refresh();
  element.querySelector(".editor-note").focus();
}

const MOVING_KEYS = { j: (element) => moveFocus(element, 1), k: (element) => moveFocus(element, -1) };
const CARD_KEYS = { a: approveAndMoveOn, r: rejectAndAskWhy, e: (element) => element.startEditing() };

// Undo has no plain letter, because stray typing could then take back work and drop the step that redoes it.
function handleShortcut(event, key) {
  const isUndoKey = (key === "z" || key === "y") && !event.target.matches(TEXT_BOXES);
  if (key !== "s" && !isUndoKey) return;
  event.preventDefault();
  if (key === "s") byId("save").click();
  else revertAndShow(key === "y" || event.shiftKey ? "redo" : "undo");
}

function handleKey(event) {
  const key = event.key?.toLowerCase();
  if (event.altKey || event.isComposing) return;
  if (event.ctrlKey || event.metaKey) {
    handleShortcut(event, key);
  } else if (key === "escape") {
    event.target.closest(".row")?.focus({ preventScroll: true });
    if (!event.target.matches(TEXT_BOXES)) announceAndKeep();
  } else if (!event.target.matches(`${TEXT_BOXES}, select`) && (MOVING_KEYS[key] || CARD_KEYS[key])) {
    event.preventDefault();
    const element = getFocusedCard();
    // Neither a key that is held down nor one pressed while the card is out of sight decides on an unread text.
    if (MOVING_KEYS[key]) MOVING_KEYS[key](element);
    else if (!element) moveFocus(element, 1);
    else if (!event.repeat) CARD_KEYS[key](element);
  }
}

// The place and the steps to undo belong to one tab, and outlast a reload.
function rememberPlace() {
  const hasBegun = lastCard || byId("saving").getBoundingClientRect().top <= 0;
  const place = { checksum: PAGE_CHECKSUM, token: hasBegun && getCurrentCard()?.row.token };
  if (!writeItem("sessionStorage", SESSION_KEY, { ...place, steps })) writeItem("sessionStorage", SESSION_KEY, place);
}

function restorePlace() {
  const session = readItem("sessionStorage", SESSION_KEY);
  if (!session || session.checksum !== PAGE_CHECKSUM) return;
  Object.assign(steps, session.steps);
  const row = session.token && rowsByKey.get(getRowKey(session.token));
  if (!row) return;
  history.scrollRestoration = "manual";
  // A row that has been decided may no longer pass the filter.
  if (!goToRow(row)) goToRow(viewer.matches.find((other) => other.position > row.position) ?? viewer.matches.at(-1));
}
