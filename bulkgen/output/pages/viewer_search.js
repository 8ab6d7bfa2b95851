// These find rows: by words, and by the exact value of a column.
const MAX_FILTER_VALUES = 2000;
const MAX_LABEL_LENGTH = 80;

// Case, accents, and the kind of quote or dash make no difference to a search.
const normalize = (text) =>
  text.normalize("NFKD").replace(/\p{M}/gu, "").replace(/[‘’‚`´′]/g, "'").replace(/[“”„«»]/g, '"').replace(/[‐-―]/g, "-").toLowerCase();

function searchableText(row) {
  const panels = row.panels.flatMap((panel) => [panel.text, panel.error, panel.note, ...(panel.fields ?? []).map(([, value]) => value)]);
  return normalize([row.id, row.names, row.note, ...row.inputs.map(([, value]) => value), ...panels].flat().join("\n"));
}

// Return the row's place among the results, where 0 is first.
function rankRow(row, phrase) {
  const isExact = (text) => normalize(text).trim() === phrase;
  if (!row.text.includes(phrase)) return 5;
  if (isExact(row.id)) return 0;
  if (row.names?.some(isExact)) return 1;
  if (row.inputs.flatMap(([, value]) => value).some(isExact)) return 2;
  return normalize(row.id).includes(phrase) ? 3 : 4;
}

// Return the rows that contain every word, with the closest matches first.
function searchRows(rows, query) {
  const phrase = normalize(query).trim();
  if (!phrase) return rows;
  const words = phrase.split(/\s+/);
  const matches = rows.filter((row) => words.every((word) => (row.text ??= searchableText(row)).includes(word)));
  return matches.map((row) => [rankRow(row, phrase), row]).sort((a, b) => a[0] - b[0]).map(([, row]) => row);
}

// Return a row's values in a column. A list has one for each item, and a missing cell is blank.
function findValues(cells, column) {
  const values = cells.filter(([name]) => name === column).flatMap(([, value]) => value);
  return values.length ? values : [""];
}

// Return the columns that can be filtered. Those with long texts or very many values are left to the search.
function findFilterColumns(rows, getCells) {
  const columns = new Map();
  for (const row of rows) {
    for (const [name, cell] of getCells(row)) {
      if (!columns.has(name)) columns.set(name, new Set());
      if (columns.get(name).size <= MAX_FILTER_VALUES) for (const value of [cell].flat()) columns.get(name).add(value);
    }
  }
  const isUseful = (values) => values.size <= MAX_FILTER_VALUES && [...values].some((value) => value.length <= MAX_LABEL_LENGTH);
  return [...columns.keys()].filter((name) => isUseful(columns.get(name)));
}

// Each condition is a column and its value, which is null until one is chosen.
const filterByValues = (rows, conditions, getCells) =>
  rows.filter((row) => conditions.every(([column, value]) => value === null || findValues(getCells(row), column).includes(value)));

const valueLabel = (value) => (value.length > MAX_LABEL_LENGTH ? `${value.slice(0, MAX_LABEL_LENGTH)}…` : value || "(blank)");

// Return the menu of a column's values, with the number of rows that have each.
function valueMenu(rows, [column, chosen], getCells, onChoice) {
  const counts = new Map(chosen === null ? [] : [[chosen, 0]]);
  for (const row of rows) {
    for (const value of new Set(findValues(getCells(row), column))) counts.set(value, (counts.get(value) ?? 0) + 1);
  }
  const values = [...counts.keys()].sort(new Intl.Collator("en", { numeric: true }).compare);
  const options = values.map((value) => new Option(`${valueLabel(value)} (${formatNumber(counts.get(value))})`));
  const menu = createElement("select", { ariaLabel: `Value of ${column}` }, new Option("Any value"), ...options);
  menu.selectedIndex = values.indexOf(chosen) + 1;
  menu.onchange = () => onChoice(values[menu.selectedIndex - 1] ?? null);
  return menu;
}

// Fill the container with two menus for each condition, and one that adds a condition.
function showConditions(container, { rows, columns, conditions, getCells, onChange }) {
  function change(index, ...condition) {
    conditions.splice(index, 1, ...condition);
    // The menus up to the one in use stay, so that it keeps the focus. The later ones depend on it.
    const kept = [...container.children].indexOf(document.activeElement) + 1;
    draw(condition.length ? kept : 0);
    if (kept && !condition.length) container.children[kept - 1].focus();
    onChange();
  }

  function columnMenu(index) {
    const prompt = new Option(index ? "Add a filter…" : "Filter by…");
    const menu = createElement("select", { ariaLabel: `Column of filter ${index + 1}` }, prompt, ...columns.map((name) => new Option(name)));
    menu.selectedIndex = columns.indexOf(conditions[index]?.[0]) + 1;
    menu.onchange = () => (menu.selectedIndex ? change(index, [columns[menu.selectedIndex - 1], null]) : change(index));
    return menu;
  }

  function draw(kept) {
    const menus = conditions.flatMap((condition, index) => {
      const remaining = filterByValues(rows, conditions.slice(0, index), getCells);
      return [columnMenu(index), valueMenu(remaining, condition, getCells, (value) => change(index, [condition[0], value]))];
    });
    if (columns.length && conditions.at(-1)?.[1] !== null) menus.push(columnMenu(conditions.length));
    for (const menu of [...container.children].slice(kept)) menu.remove();
    container.append(...menus.slice(kept));
  }

  draw(0);
}
