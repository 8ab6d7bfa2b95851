// The row viewer. Rows come gzipped, and only those in view become elements. Their text is only ever set as text.
const FIRST_ROWS = 50;
const MORE_ROWS = 200;
const MOST_PRINTED = 2000;
const FOLD_ABOVE = 700;
const FIRST_INPUTS = 8;
const TONES = { ok: "ok", approved: "ok", edited: "ok", failed: "failed", rejected: "failed", skipped: "skipped", changed: "plain", new: "plain", waiting: "waiting" };
const byId = (id) => document.getElementById(id);
const spelt = (number) => number.toLocaleString("en");
const rowsOf = (number) => `${spelt(number)} ${number === 1 ? "row" : "rows"}`;

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

// Case, accents, and the kind of quote or dash make no difference to a search.
const folded = (text) =>
  text.normalize("NFKD").replace(/\p{M}/gu, "").replace(/[‘’‚`´′]/g, "'").replace(/[“”„«»]/g, '"').replace(/[‐-―]/g, "-").toLowerCase();

async function unpack(element) {
  const binary = atob(element.textContent);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < binary.length; at++) bytes[at] = binary.charCodeAt(at);
  const text = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  return text.split("\n").filter(Boolean).map((line) => ({ tags: [], ...JSON.parse(line) }));
}

// Each long text folds by itself, so that it hides nothing after it.
function textElement(value) {
  if (Array.isArray(value)) return make("ul", {}, ...value.map((item) => make("li", {}, item)));
  const text = make("div", { className: "text" }, value);
  if (value.length <= FOLD_ABOVE) return text;
  const toggle = make("button", { className: "link", type: "button" }, "Show all");
  text.classList.add("folded");
  toggle.onclick = () => (toggle.textContent = text.classList.toggle("folded") ? "Show all" : "Show less");
  return make("div", {}, text, toggle);
}

const listElement = (pairs, className) =>
  make("dl", { className }, ...pairs.flatMap(([name, value]) => [make("dt", {}, name), make("dd", {}, textElement(value))]));

const panelElement = (panel) =>
  make(
    "div",
    { className: "panel" },
    panel.title && make("h4", {}, panel.title),
    panel.error && make("p", { className: "error" }, panel.error),
    panel.fields ? listElement(panel.fields, "fields") : panel.text && textElement(panel.text),
    panel.note && make("small", {}, panel.note),
  );

const tagElement = (tag) => make("span", { className: `tag ${TONES[tag.split(":")[0]] ?? "pending"}` }, tag);

function rowElement(row) {
  const heading = make("header", {}, make("h3", {}, row.id), ...row.tags.map(tagElement), row.note && make("small", {}, row.note));
  const panels = make("div", { className: "panels" }, ...row.panels.map(panelElement));
  return make("article", { className: "card row", tabIndex: -1 }, heading, inputsElement(row.inputs), panels);
}

function inputsElement(inputs) {
  const first = listElement(inputs.slice(0, FIRST_INPUTS), "inputs");
  const rest = inputs.slice(FIRST_INPUTS);
  const more = rest.length && make("details", {}, make("summary", {}, `${rest.length} more`), listElement(rest, "inputs"));
  return make("div", {}, first, more);
}

function searchable(row) {
  const panels = row.panels.flatMap((panel) => [panel.text, panel.error, panel.note, ...(panel.fields ?? []).map(([, value]) => value)]);
  return folded([row.id, row.note, ...row.inputs.map(([, value]) => value), ...panels].flat().join("\n"));
}

// Rows that hold every word: the one with that very id first, then those whose id holds it, then the very phrase.
function found(rows, query) {
  const phrase = folded(query).trim();
  if (!phrase) return rows;
  const words = phrase.split(/\s+/);
  const rank = (row) => (folded(row.id) === phrase ? 0 : folded(row.id).includes(phrase) ? 1 : row.text.includes(phrase) ? 2 : 3);
  const matches = rows.filter((row) => words.every((word) => (row.text ??= searchable(row)).includes(word)));
  return matches.map((row) => [rank(row), row]).sort((one, other) => one[0] - other[0]).map(([, row]) => row);
}

// `kindsOf` gives the filters that a row falls under, and `decorate` adds to its element.
async function showRows({ kindsOf = (row) => row.tags, kinds = [], decorate = () => {}, onSearch = () => {} } = {}) {
  const [form, search, filter, count, list, more] = ["filters", "search", "filter", "count", "rows", "more"].map(byId);
  const rows = (await Promise.all([...document.querySelectorAll(".pack")].map(unpack))).flat();
  const viewer = { rows, matches: rows, update };
  filter.append(...[...new Set([...kinds, ...rows.flatMap(kindsOf)])].map((kind) => make("option", { value: kind }, kind)));

  function showUpTo(most) {
    const { matches } = viewer;
    for (const row of matches.slice(list.childElementCount, most)) decorate(list.appendChild(rowElement(row)), row);
    const shown = list.childElementCount;
    const narrowed = matches.length < rows.length ? `${spelt(matches.length)} of ${rowsOf(rows.length)}` : rowsOf(rows.length);
    count.textContent = shown < matches.length ? `The first ${spelt(shown)} of ${narrowed}` : narrowed;
    if (!matches.length) count.textContent = rows.length ? "No row matches. Try fewer words, or show all rows." : "";
    more.hidden = shown >= matches.length;
    history.replaceState({ search: search.value, filter: filter.value, shown }, "");
  }

  function update(most = FIRST_ROWS) {
    viewer.matches = found(filter.value ? rows.filter((row) => kindsOf(row).includes(filter.value)) : rows, search.value);
    list.replaceChildren();
    showUpTo(most);
    onSearch(viewer);
  }

  function recall() {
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
  addEventListener("pageshow", (event) => event.persisted && recall());
  addEventListener("beforeprint", () => showUpTo(MOST_PRINTED));
  recall();
  document.body.classList.add("ready");
  return viewer;
}

for (const button of document.querySelectorAll(".copy")) {
  button.onclick = async () => {
    const command = button.previousElementSibling;
    getSelection().selectAllChildren(command);
    await navigator.clipboard.writeText(command.textContent).catch(() => document.execCommand("copy"));
    button.textContent = "Copied";
  };
}
