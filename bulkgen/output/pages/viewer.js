// This is the row viewer. Rows arrive gzipped, and only the listed ones become elements. Their text is never parsed as HTML.
const FIRST_ROWS = 50;
const MORE_ROWS = 200;
const MAX_PRINTED_ROWS = 2000;
const MAX_UNFOLDED_LENGTH = 700;
const FIRST_INPUTS = 8;
const TONES = { ok: "ok", approved: "ok", edited: "ok", failed: "failed", rejected: "failed", skipped: "skipped", changed: "plain", new: "plain", waiting: "waiting", right: "ok", wrong: "failed" };
const byId = (id) => document.getElementById(id);
const formatNumber = (number) => number.toLocaleString("en");
const formatRows = (number) => `${formatNumber(number)} ${number === 1 ? "row" : "rows"}`;

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

// Case, accents, and the kind of quote or dash make no difference to a search.
const normalize = (text) =>
  text.normalize("NFKD").replace(/\p{M}/gu, "").replace(/[‘’‚`´′]/g, "'").replace(/[“”„«»]/g, '"').replace(/[‐-―]/g, "-").toLowerCase();

async function decompress(element) {
  const binary = atob(element.textContent);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  const text = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  return text.split("\n").filter(Boolean).map((line) => ({ tags: [], ...JSON.parse(line) }));
}

// Each long text folds by itself, so that it hides nothing after it.
function textElement(value) {
  if (Array.isArray(value)) return createElement("ul", {}, ...value.map((item) => createElement("li", {}, item)));
  const text = createElement("div", { className: "text" }, value);
  if (value.length <= MAX_UNFOLDED_LENGTH) return text;
  const toggle = createElement("button", { className: "link", type: "button" }, "Show all");
  text.classList.add("folded");
  toggle.onclick = () => (toggle.textContent = text.classList.toggle("folded") ? "Show all" : "Show less");
  return createElement("div", {}, text, toggle);
}

const listElement = (pairs, className) =>
  createElement("dl", { className }, ...pairs.flatMap(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, textElement(value))]));

const panelElement = (panel) =>
  createElement(
    "div",
    { className: "panel" },
    panel.title && createElement("h4", {}, panel.title, panel.mark && tagElement(panel.mark)),
    panel.error && createElement("p", { className: "error" }, panel.error),
    panel.fields ? listElement(panel.fields, "fields") : panel.text && textElement(panel.text),
    panel.note && createElement("small", {}, panel.note),
  );

const tagElement = (tag) => createElement("span", { className: `tag ${TONES[tag.split(":")[0]] ?? "pending"}` }, tag);

function rowElement(row) {
  const heading = createElement("header", {}, createElement("h3", {}, row.id), ...row.tags.map(tagElement), row.note && createElement("small", {}, row.note));
  const panels = createElement("div", { className: "panels" }, ...row.panels.map(panelElement));
  return createElement("article", { className: "card row", tabIndex: -1 }, heading, inputsElement(row.inputs), panels);
}

function inputsElement(inputs) {
  const first = listElement(inputs.slice(0, FIRST_INPUTS), "inputs");
  const rest = inputs.slice(FIRST_INPUTS);
  const more = rest.length && createElement("details", {}, createElement("summary", {}, `${rest.length} more`), listElement(rest, "inputs"));
  return createElement("div", {}, first, more);
}

function searchableText(row) {
  const panels = row.panels.flatMap((panel) => [panel.text, panel.error, panel.note, ...(panel.fields ?? []).map(([, value]) => value)]);
  return normalize([row.id, row.note, ...row.inputs.map(([, value]) => value), ...panels].flat().join("\n"));
}

// Return the rows that contain every word. An exact id comes first, then ids that contain the query, then the exact phrase.
function searchRows(rows, query) {
  const phrase = normalize(query).trim();
  if (!phrase) return rows;
  const words = phrase.split(/\s+/);
  const rank = (row) => (normalize(row.id) === phrase ? 0 : normalize(row.id).includes(phrase) ? 1 : row.text.includes(phrase) ? 2 : 3);
  const matches = rows.filter((row) => words.every((word) => (row.text ??= searchableText(row)).includes(word)));
  return matches.map((row) => [rank(row), row]).sort((a, b) => a[0] - b[0]).map(([, row]) => row);
}

// `getFilters` returns the filters that a row matches, and `decorate` adds to its element.
async function showRows({ getFilters = (row) => row.tags, filters = [], decorate = () => {}, onSearch = () => {} } = {}) {
  const [form, search, filter, count, list, more] = ["filters", "search", "filter", "count", "rows", "more"].map(byId);
  const rows = (await Promise.all([...document.querySelectorAll(".cards")].map(decompress))).flat();
  const viewer = { rows, matches: rows, update };
  filter.append(...[...new Set([...filters, ...rows.flatMap(getFilters)])].map((name) => createElement("option", { value: name }, name)));

  function showUpTo(limit) {
    const { matches } = viewer;
    for (const row of matches.slice(list.childElementCount, limit)) decorate(list.appendChild(rowElement(row)), row);
    const shown = list.childElementCount;
    const narrowed = matches.length < rows.length ? `${formatNumber(matches.length)} of ${formatRows(rows.length)}` : formatRows(rows.length);
    count.textContent = shown < matches.length ? `The first ${formatNumber(shown)} of ${narrowed}` : narrowed;
    if (!matches.length) count.textContent = rows.length ? "No row matches. Try fewer words, or show all rows." : "";
    more.hidden = shown >= matches.length;
    history.replaceState({ search: search.value, filter: filter.value, shown }, "");
  }

  function update(limit = FIRST_ROWS) {
    viewer.matches = searchRows(filter.value ? rows.filter((row) => getFilters(row).includes(filter.value)) : rows, search.value);
    list.replaceChildren();
    showUpTo(limit);
    onSearch(viewer);
  }

  function restoreState() {
    const before = history.state ?? {};
    search.value = before.search ?? "";
    filter.value = before.filter ?? "";
    update(Math.max(FIRST_ROWS, before.shown ?? 0));
  }

  form.hidden = !rows.length;
  form.onsubmit = (event) => event.preventDefault();
  search.oninput = filter.oninput = () => update();
  more.onclick = () => {
    const next = list.childElementCount;
    showUpTo(next + MORE_ROWS);
    list.children[next].focus();
  };
  // A browser may clear the fields of a page that it returns to.
  addEventListener("pageshow", (event) => event.persisted && restoreState());
  addEventListener("beforeprint", () => showUpTo(MAX_PRINTED_ROWS));
  restoreState();
  document.body.classList.add("ready");
  return viewer;
}
