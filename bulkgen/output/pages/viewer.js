// This is the row viewer. Rows arrive gzipped, and only the listed ones become elements.
const FIRST_ROWS = 50;
const MORE_ROWS = 200;
const MAX_PRINTED_ROWS = 2000;
const FOCUS_MARGIN = 8;

async function decompress(element) {
  const binary = atob(element.textContent);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  const text = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  return text.split("\n").filter(Boolean).map((line) => ({ tags: [], ...JSON.parse(line) }));
}

async function loadRows() {
  try {
    return (await Promise.all([...document.querySelectorAll(".cards")].map(decompress))).flat();
  } catch (error) {
    byId("count").textContent = "The rows could not be read. Either this file is damaged, or this browser is too old.";
    throw error;
  }
}

// Scroll as little as shows the whole element below the sticky bar, or its top if it is too tall for that.
function revealElement(element) {
  const bar = document.querySelector(".sticky");
  if (bar?.contains(element)) return;
  const barHeight = bar && getComputedStyle(bar).position === "sticky" ? bar.offsetHeight : 0;
  const { top, bottom } = element.getBoundingClientRect();
  scrollBy(0, Math.min(top - barHeight - FOCUS_MARGIN, Math.max(0, bottom + FOCUS_MARGIN - innerHeight)));
}

function focusRow(element) {
  element.focus({ preventScroll: true });
  revealElement(element);
}

// A browser does not scroll to an element that is partly in view, or that the bar covers. A click must not scroll.
let isKeyHeld = false;
for (const type of ["keydown", "keyup", "pointerdown"]) addEventListener(type, () => (isKeyHeld = type === "keydown"), true);
addEventListener("blur", () => (isKeyHeld = false));
addEventListener("focusin", (event) => isKeyHeld && revealElement(event.target));

const inputsAndFields = (row) => [...row.inputs, ...(row.panels[0]?.fields ?? []).map(([name, value]) => [`Answer: ${name}`, value])];

// `getFilters` returns the filters that a row matches, and `getCells` the columns and values that it can be filtered by.
// `prepare` may change the rows before any is shown, and `decorate` adds to a row's element.
async function showRows({ getFilters = (row) => row.tags, filters = [], getCells = inputsAndFields, prepare = () => {}, decorate = () => {}, onSearch = () => {} } = {}) {
  const [form, search, filter, count, list, more] = ["filters", "search", "filter", "count", "rows", "more"].map(byId);
  const rows = await loadRows();
  prepare(rows);
  const columns = findFilterColumns(rows, getCells);
  const viewer = { rows, matches: rows, showOnly, update };
  let conditions = [];
  filter.append(...[...new Set([...filters, ...rows.flatMap(getFilters)])].map((name) => createElement("option", { value: name }, name)));
  filter.hidden = filter.length === 1;

  function showUpTo(limit) {
    const { matches } = viewer;
    for (const row of matches.slice(list.childElementCount, limit)) decorate(list.appendChild(rowElement(row)), row);
    const shown = list.childElementCount;
    const narrowed = matches.length < rows.length ? `${formatNumber(matches.length)} of ${formatRows(rows.length)}` : formatRows(rows.length);
    const chosen = conditions.filter(([, value]) => value !== null).map(([column, value]) => `${column} is “${valueLabel(value)}”`);
    count.textContent = shown < matches.length ? `The first ${formatNumber(shown)} of ${narrowed}` : narrowed;
    if (chosen.length) count.append(`, where ${chosen.join(" and ")}`);
    if (!matches.length) count.textContent = rows.length ? "No row matches. Try fewer words, or show all rows." : "";
    // A printed page has no search box or menus to show why rows are missing.
    const printed = [filter.value && `Showing: ${filter.value}`, search.value.trim() && `Search: “${search.value.trim()}”`];
    count.dataset.printed = printed.filter(Boolean).map((text) => ` · ${text}`).join("");
    more.hidden = shown >= matches.length;
    history.replaceState({ ...history.state, search: search.value, filter: filter.value, conditions, shown }, "");
  }

  function update(limit = FIRST_ROWS) {
    const tagged = filter.value ? rows.filter((row) => getFilters(row).includes(filter.value)) : rows;
    viewer.matches = searchRows(filterByValues(tagged, conditions, getCells), search.value);
    list.replaceChildren();
    showUpTo(limit);
    onSearch(viewer);
  }

  // The file may have been written again since, with other filters and columns.
  function restoreState() {
    const before = history.state ?? {};
    search.value = before.search ?? "";
    filter.value = before.filter ?? "";
    filter.selectedIndex = Math.max(0, filter.selectedIndex);
    conditions = (before.conditions ?? []).filter(([column]) => columns.includes(column));
    showConditions(byId("conditions"), { rows, columns, conditions, getCells, onChange: update });
    update(Math.max(FIRST_ROWS, before.shown ?? 0));
  }

  // Show all the rows that match one filter, whatever the reader had searched for.
  function showOnly(name) {
    history.replaceState({ ...history.state, search: "", filter: name, conditions: [], shown: 0 }, "");
    restoreState();
    filter.focus();
    form.scrollIntoView();
  }

  form.hidden = !rows.length;
  form.onsubmit = (event) => event.preventDefault();
  search.oninput = filter.oninput = () => update();
  more.onclick = () => {
    const next = list.childElementCount;
    showUpTo(next + MORE_ROWS);
    focusRow(list.children[next]);
  };
  // A browser may clear the fields of a page that it returns to.
  addEventListener("pageshow", (event) => event.persisted && restoreState());
  addEventListener("beforeprint", () => showUpTo(MAX_PRINTED_ROWS));
  restoreState();
  document.body.classList.add("ready");
  return viewer;
}
