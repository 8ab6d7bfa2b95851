// This says what `apply` will make of a row's cells: whether they are an edit, and whether it would be refused.
// It reads cells as output/review_cells.py does, and a test compares the two.
// deno-lint-ignore no-control-regex
const INVISIBLE_CHARACTERS = /[\x00-\x08\x0b-\x1f\x7f\ufeff\ufffe\uffff]/g;
const TYPED_NUMBER = /^([-+]?)[$£€]?([\d.,]*\d)(e[-+]?\d{1,3})?\s?(%?)$/i;
const LEADING_QUOTE = /^\s*'(?=\t|\s*[=+\-@])/;

const getRules = (row) => PAGE.rules[row.step ?? ""];
const unifyLineBreaks = (text) => text.replace(/\r\n?/g, "\n");
const shownCells = (row) => row.panels[0].fields.map(([, text]) => unifyLineBreaks(text));
const trimCell = (cell) => cell.replace(/^[\s\x85]+|[\s\x85]+$/g, "");
const normalizeCell = (cell) => trimCell(cell.replace(INVISIBLE_CHARACTERS, "")).split("\n").map((line) => line.replace(/[\s\x85]+$/, "")).join("\n").normalize("NFC");
const getShownValue = (row, index) => row.values?.[getRules(row).fields[index].name];

function parseJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

// Return the items in a cell, including empty ones, or undefined if its field is not a list of texts.
function listItems(row, index, cell) {
  if (getRules(row).fields[index].kind !== "list") return undefined;
  const shown = getShownValue(row, index);
  if (cell === shownCells(row)[index] && Array.isArray(shown)) return shown.map((item) => (typeof item === "string" ? unifyLineBreaks(item) : JSON.stringify(item)));
  if (!cell) return [];
  const items = parseJson(cell);
  return Array.isArray(items) && items.every((item) => typeof item === "string") ? items : cell.split("\n");
}

function hasShownItems(row, index, items) {
  const [typed, shown] = [items, listItems(row, index, shownCells(row)[index])].map((list) => list.map(normalizeCell).filter(Boolean));
  return isSameValue(typed, shown);
}

// A changed list is written as JSON, so that a line break stays inside its item.
const toListCell = (row, index, items) => (hasShownItems(row, index, items) ? shownCells(row)[index] : JSON.stringify(items.filter(normalizeCell)));

// Return the numbers that a text could mean: first with a decimal point, and then with a decimal comma.
function parseNumbers(text) {
  const [, sign, digits = "", power = "", percent] = text.match(TYPED_NUMBER) ?? [];
  const fitting = [[".", ","], [",", "."]].filter(([point, group]) => digits && new RegExp(`^(\\d*|\\d{1,3}([${group}]\\d{3})+)([${point}]\\d+)?$`).test(digits));
  return fitting.map(([point, group]) => Number(sign + digits.replaceAll(group, "").replace(point, ".") + power) / (percent ? 100 : 1));
}

// Return a cell's value, which is undefined if it is empty, or else the reason why it has none.
function parseCell(row, index, cell) {
  const { kind, schema } = getRules(row).fields[index];
  const text = trimCell(cell);
  if (!text) return {};
  if (kind === "list") return { value: listItems(row, index, cell).map(trimCell).filter(Boolean) };
  if (kind === "boolean") return { value: /^(true|false)$/i.test(text) ? text.toLowerCase() === "true" : text };
  if (kind === "number") {
    const numbers = parseNumbers(text);
    if (new Set(numbers).size > 1 && text.includes(",")) return { error: `${text} could be a decimal or thousands. Write it without a comma.` };
    return { value: numbers[0] ?? text };
  }
  const value = kind === "json" ? parseJson(text) : text;
  if (value !== undefined) return { value };
  const mayBeText = getRules(row).fields[index].name && !findSchemaErrors(text, schema, getRules(row).schema).length;
  return mayBeText ? { value: text } : { error: "It is not valid JSON. Look for a missing quote, comma or bracket." };
}

function isChanged(row, index, cell) {
  const shown = shownCells(row)[index];
  const { kind } = getRules(row).fields[index];
  if (kind === "list") return !hasShownItems(row, index, listItems(row, index, cell));
  if (normalizeCell(cell) === normalizeCell(shown)) return false;
  // In a field for a number, 12.50 is the same as 12.5.
  return !row.values || !isSameValue(parseCell(row, index, cell).value, getShownValue(row, index) ?? null);
}

const isEdit = (row, cells) => cells.some((cell, index) => isChanged(row, index, cell));

// Return each field as `apply` would have it. It keeps the value of an unchanged cell, unless that breaks the schema.
function readFields(row, cells) {
  return getRules(row).fields.map((field, index) => {
    if (isChanged(row, index, cells[index])) return { ...field, ...parseCell(row, index, cells[index]), isChanged: true };
    const value = getShownValue(row, index);
    const isKept = value !== undefined && !findSchemaErrors(value, field.schema, getRules(row).schema).length;
    return { ...field, ...(isKept ? { value } : parseCell(row, index, shownCells(row)[index])) };
  });
}

function readAnswer(row, cells) {
  const fields = readFields(row, cells);
  return fields[0].name ? Object.fromEntries(fields.map(({ name, value }) => [name, value])) : (fields[0].value ?? "");
}

// Return the row's checks, without those whose entries the page does not have.
const getChecks = (row) =>
  getRules(row).checks.flatMap((check) => {
    if (check.entries_index === undefined) return [check];
    const entries = row.check_entries?.[check.entries_index];
    return entries ? [{ ...check, setting: [...check.setting, ...entries] }] : [];
  });

// Return the names of the rules that only `apply` can test.
function listUntested(row) {
  const { checks, untested } = getRules(row);
  return getChecks(row).length < checks.length ? [...untested, "the words that this product needs or must avoid"] : untested;
}

function findFieldErrors(row, { name, schema, is_required: isRequired, value, error, isChanged: isTyped }, cell) {
  const path = name ? [name] : [];
  const test = (candidate) => findSchemaErrors(candidate, schema, getRules(row).schema, path);
  if (error) return [{ path, message: error }];
  if (isTyped && LEADING_QUOTE.test(cell)) return [{ path, message: "A ' before = + - or @ would be lost. Remove it, or use ’." }];
  if (value !== undefined) return test(value);
  const mayBeEmpty = !isRequired || !test(null).length || !test([]).length;
  return mayBeEmpty ? [] : [{ path, message: "It must not be empty." }];
}

// Return whether the cells still have any of the numbers or words that a run objected to.
function flagRemains(row, cells, flag) {
  const texts = getRules(row).fields.flatMap(({ name }, index) => (flag.field && flag.field !== name ? [] : (listItems(row, index, cells[index]) ?? splitCell(row, index, cells[index])?.map(({ text }) => text) ?? [cells[index]])));
  return (flag.excerpts ?? []).some((excerpt) => texts.some((text) => findExcerpt(text, excerpt).length));
}

function describePath(path) {
  return path.map((key) => (typeof key === "number" ? ` ${key + 1}` : ` › ${key}`)).join("").replace(/^ (› )?/, "");
}

// Return the reasons why `apply` would refuse these cells or, if there are none, an approval of the text as shown.
// Each has a message, and perhaps a field and excerpts.
function findProblems(row, cells) {
  const binding = (row.flags ?? []).filter((flag) => !flag.may_overrule);
  const isEmpty = (cells ?? shownCells(row)).every((cell, index) => !(listItems(row, index, cell) ?? [cell]).some(normalizeCell));
  if (!cells) return isEmpty && row.flags && !binding.length ? [{ message: "The text is missing. Write it yourself, or reject it." }] : binding;
  if (isEmpty) return [{ message: "The text is empty. To take it out, undo your edit and reject it." }];

  const checks = getChecks(row);
  const answer = readAnswer(row, cells);
  const errors = [...readFields(row, cells).flatMap((field, index) => findFieldErrors(row, field, cells[index])), ...checks.flatMap((check) => findCheckErrors(answer, check))];
  const problems = errors.map(({ path, message, excerpts }) => {
    const place = describePath(path) || (typeof answer === "string" ? "" : "All the fields together");
    return { message: place ? `${place}: ${message}` : message, excerpts, field: getRules(row).fields[0].name && path[0], path };
  });
  // The schema and a check may set the same limit.
  return [...new Map(problems.map((problem) => [problem.message, problem])).values()];
}
