// This tests a value against the common keywords of a JSON Schema. commands/reviewing/page_rules.py lists those that it lacks.
const TYPE_NAMES = { string: "a text", integer: "a whole number", number: "a number", boolean: "true or false", array: "a list", object: "an object in { }", null: "empty" };
const MAX_QUOTED = 12;
// A reference may lead back to itself.
const MAX_SCHEMA_DEPTH = 40;

const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const countCharacters = (text) => [...text].length;

function quoteAll(values) {
  const quoted = values.slice(0, MAX_QUOTED).map((value) => `“${typeof value === "string" ? value : JSON.stringify(value)}”`);
  return quoted.join(", ") + (values.length > MAX_QUOTED ? ` and ${values.length - MAX_QUOTED} more` : "");
}

function isSameValue(a, b) {
  if (typeof a !== "object" || typeof b !== "object" || !a || !b) return a === b;
  const keys = Object.keys(a);
  return Array.isArray(a) === Array.isArray(b) && keys.length === Object.keys(b).length && keys.every((key) => isSameValue(a[key], b[key]));
}

// Return what is wrong with a count of some unit, or undefined if it is within its bounds.
function describeBound(count, unit, min, max) {
  const has = `It has ${count} ${unit}${count === 1 ? "" : "s"}`;
  if (count > max) return `${has}, and may have at most ${max}.`;
  return count < min ? `${has}, and must have at least ${min}.` : undefined;
}

function followReference(reference, root) {
  const keys = reference.split("/").slice(1);
  return keys.reduce((target, key) => target?.[key.replaceAll("~1", "/").replaceAll("~0", "~")], root) ?? {};
}

// Return the keywords that apply to a value that is not null, with references and optional types unwrapped.
function resolveSchema(schema, root, depth = 0) {
  if (!isObject(schema) || depth > MAX_SCHEMA_DEPTH) return {};
  const options = (schema.anyOf ?? schema.oneOf ?? []).filter((option) => option.type !== "null");
  const parts = [schema.$ref && followReference(schema.$ref, root), options.length === 1 && options[0], ...(schema.allOf ?? [])];
  return Object.assign({}, ...parts.map((part) => resolveSchema(part, root, depth + 1)), schema);
}

function hasType(value, type) {
  const special = { integer: Number.isInteger(value), array: Array.isArray(value), object: isObject(value), null: value === null };
  return special[type] ?? typeof value === type;
}

function matchesPattern(text, pattern) {
  for (const flags of ["u", ""]) {
    try {
      return new RegExp(pattern, flags).test(text);
    } catch {
      // Unicode mode refuses some escapes that other programs accept.
    }
  }
  return false;
}

// Return the messages of the keywords that test a value as a whole.
function describeValueErrors(value, schema) {
  const types = [schema.type ?? []].flat();
  if (types.length && !types.some((type) => hasType(value, type))) return [`It must be ${types.map((type) => TYPE_NAMES[type]).join(" or ")}.`];
  const allowed = "const" in schema ? [schema.const] : schema.enum;
  const messages = [allowed && !allowed.some((other) => isSameValue(other, value)) && `It must be one of ${quoteAll(allowed.filter((other) => other !== null))}.`];
  if (typeof value === "string") {
    messages.push(
      describeBound(countCharacters(value), "character", schema.minLength, schema.maxLength),
      schema.pattern && !matchesPattern(value, schema.pattern) && `It must fit the pattern ${schema.pattern}`,
    );
  } else if (typeof value === "number") {
    const multiple = value / schema.multipleOf;
    messages.push(
      value < schema.minimum && `It must be at least ${schema.minimum}.`,
      value > schema.maximum && `It may be at most ${schema.maximum}.`,
      value <= schema.exclusiveMinimum && `It must be more than ${schema.exclusiveMinimum}.`,
      value >= schema.exclusiveMaximum && `It must be less than ${schema.exclusiveMaximum}.`,
      Math.abs(multiple - Math.round(multiple)) > 1e-9 && `It must be a multiple of ${schema.multipleOf}.`,
    );
  } else if (Array.isArray(value)) {
    const isRepeat = (item, index) => value.findIndex((other) => isSameValue(item, other)) < index;
    messages.push(describeBound(value.length, "item", schema.minItems, schema.maxItems), schema.uniqueItems && value.some(isRepeat) && "It has the same item twice.");
  } else if (isObject(value)) {
    const missing = (schema.required ?? []).filter((name) => !Object.hasOwn(value, name));
    messages.push(missing.length && `It must have ${quoteAll(missing)}.`);
  }
  return messages.filter(Boolean);
}

// Return the errors in a value. Each has a message, and the path of keys and indexes that leads to it.
function findSchemaErrors(value, schema, root, path = [], depth = 0) {
  if (schema === false) return [{ path, message: "It is not allowed here." }];
  if (!isObject(schema) || depth > MAX_SCHEMA_DEPTH) return [];
  const test = (other) => findSchemaErrors(value, other, root, path, depth + 1);
  const testPart = (key, other) => findSchemaErrors(value[key], other, root, [...path, key]);
  const errors = describeValueErrors(value, schema).map((message) => ({ path, message }));
  if (schema.$ref) errors.push(...test(followReference(schema.$ref, root)));
  errors.push(...(schema.allOf ?? []).flatMap(test));
  if (schema.not && !test(schema.not).length) errors.push({ path, message: "This value is not allowed." });
  for (const options of [schema.anyOf, schema.oneOf].filter(Boolean)) {
    const fitting = options.filter((option) => !test(option).length).length;
    if (!fitting) errors.push(...test(options.find((option) => option.type !== "null") ?? options[0]));
    if (fitting > 1 && options === schema.oneOf) errors.push({ path, message: "It fits more than one of the allowed forms." });
  }
  if (Array.isArray(value)) {
    errors.push(...value.flatMap((_, index) => testPart(index, schema.prefixItems?.[index] ?? schema.items?.[index] ?? schema.items)));
  } else if (isObject(value)) {
    const others = schema.patternProperties ? true : schema.additionalProperties;
    errors.push(...Object.keys(value).flatMap((key) => testPart(key, Object.hasOwn(schema.properties ?? {}, key) ? schema.properties[key] : others)));
  }
  return errors;
}
