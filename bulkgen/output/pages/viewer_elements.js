// These build a row's card. A row's text only ever becomes a text node, so it is never parsed as HTML.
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
  return createElement("article", { className: "card row", tabIndex: -1, ariaLabel: row.id }, heading, inputsElement(row.inputs), panels);
}

function inputsElement(inputs) {
  const first = listElement(inputs.slice(0, FIRST_INPUTS), "inputs");
  const rest = inputs.slice(FIRST_INPUTS);
  const more = rest.length && createElement("details", {}, createElement("summary", {}, `${rest.length} more`), listElement(rest, "inputs"));
  return createElement("div", {}, first, more);
}
