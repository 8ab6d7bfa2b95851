// This splits a cell that holds a JSON object or list into its plain values, and puts an editor's values back into it.
const PLAIN_TYPES = ["string", "number", "integer", "boolean"];

const isContainer = (value) => typeof value === "object" && value !== null;
const listTypes = (schema) => [schema.type ?? []].flat();

// Return each plain value with its path and schema, including those that the schema names and the answer lacks.
function listLeaves(value, declared, root, path = [], isRequired = true) {
  const schema = resolveSchema(declared, root);
  if (Array.isArray(value)) return value.flatMap((item, index) => listLeaves(item, schema.prefixItems?.[index] ?? schema.items, root, [...path, index], false));
  if (isObject(value)) {
    const properties = new Map(Object.entries(schema.properties ?? {}));
    const values = new Map(Object.entries(value));
    const keys = [...new Set([...values.keys(), ...properties.keys()])];
    return keys.flatMap((key) => listLeaves(values.get(key), properties.get(key) ?? schema.additionalProperties, root, [...path, key], (schema.required ?? []).includes(key)));
  }
  const isMissing = value === undefined || value === null;
  if (isMissing && !schema.enum && !listTypes(schema).some((type) => PLAIN_TYPES.includes(type))) return [];
  const emptyValue = findSchemaErrors(null, declared, root).length ? "" : null;
  return [{ path, value, schema, text: unifyLineBreaks(String(value ?? "")), emptyValue: isRequired ? emptyValue : undefined }];
}

// Return the plain values in a cell, or undefined if it has to be edited as JSON.
function splitCell(row, index, cell) {
  const { kind, schema } = getRules(row).fields[index];
  const value = kind === "json" ? parseJson(cell) : undefined;
  const leaves = isContainer(value) ? listLeaves(value, schema, getRules(row).schema) : [];
  // JavaScript would round a very long number when it writes the cell again.
  const isExact = leaves.every((leaf) => !Number.isInteger(leaf.value) || Number.isSafeInteger(leaf.value));
  return leaves.length && isExact ? leaves : undefined;
}

// A text that does not fit the leaf's type stays a text, for the schema to refuse.
function parseLeaf({ value, schema, emptyValue }, text) {
  if (!text) return emptyValue;
  const types = schema.type ? listTypes(schema) : (schema.enum ?? [value ?? ""]).map((example) => typeof example);
  if (types.includes("string") && (typeof value === "string" || value === undefined || value === null)) return text;
  if (types.includes("boolean") && /^(true|false)$/i.test(text)) return text.toLowerCase() === "true";
  const numbers = types.includes("number") || types.includes("integer") ? parseNumbers(text) : [];
  const isAmbiguous = new Set(numbers).size > 1 && text.includes(",");
  return isAmbiguous ? text : (numbers[0] ?? text);
}

// Return the cell with these texts in its leaves. An untouched cell stays exactly as it is, because its hash is compared.
function joinCell(cell, leaves, texts) {
  const value = JSON.parse(cell);
  for (const [position, leaf] of leaves.entries()) {
    if (normalizeCell(texts[position]) === normalizeCell(leaf.text)) continue;
    const parent = leaf.path.slice(0, -1).reduce((part, key) => part[key], value);
    parent[leaf.path.at(-1)] = parseLeaf(leaf, normalizeCell(texts[position]));
  }
  const joined = JSON.stringify(value, (_, part) => (Array.isArray(part) ? part.filter((item) => item !== undefined) : part));
  return isSameValue(JSON.parse(joined), JSON.parse(cell)) ? cell : joined;
}
