// This repeats the rules of `[checks]` for lengths and phrases, which validation/checks and validation/rules define.
const CHARACTER_WORD = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}][^\s\p{L}\p{N}]*/gu;
const UNSPACED_SCRIPT = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar}\p{sc=Tibetan}ー\p{VS}]/u;
const KOREAN_PARTICLE = /^\p{sc=Hangul}(?:[의은는이가을를에와과도만로인]|으로|에서|이다|입니다|예요|이에요)(?!\p{L})/u;
const BLOCK_TAG = /<\/?(?:p|br|hr|div|li|ul|ol|dl|dt|dd|h[1-6]|table|tr|td|th|blockquote|section)\b[^<>]*>/gi;
const ENTITIES = new Map(Object.entries({ amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: " ", rsquo: "’", ndash: "–", mdash: "—", szlig: "ß", reg: "®", trade: "™", deg: "°", euro: "€", times: "×" }));
const ACCENTS = { acute: "\u0301", grave: "\u0300", uml: "\u0308", circ: "\u0302", tilde: "\u0303", cedil: "\u0327", ring: "\u030a" };

const countWords = (text) => (text.replace(CHARACTER_WORD, " x ").match(/\S+/g) ?? []).length;
const isWordCharacter = (character = "") => /[\p{L}\p{M}\p{Nd}]/u.test(character) && !UNSPACED_SCRIPT.test(character);
const isInsideWord = (text, index) => isWordCharacter(text[index - 1]) && isWordCharacter(text[index]);
const escapePattern = (text) => text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");

// Return the start and end of each match that is made of whole words.
function findWholeWords(text, pattern) {
  const spans = [...text.matchAll(new RegExp(`(?=(${pattern}))`, "giu"))].map((match) => [match.index, match.index + match[1].length]);
  return spans.filter(([start, end]) => end > start && !isInsideWord(text, start) && (!isInsideWord(text, end) || KOREAN_PARTICLE.test(text.slice(end - 1))));
}

// Return where a text has an excerpt. "45" is found in "45cm", but not in "450" or "1.45".
function findExcerpt(text, excerpt) {
  const pattern = escapePattern(excerpt).replace(/\s+/g, "\\s+").replace(/['’]/g, "['’]");
  if (!/^\p{N}(.*\p{N})?$/u.test(excerpt)) return findWholeWords(text, pattern);
  const matches = text.matchAll(new RegExp(`(?<!\\p{N}[.,]?)${pattern}(?![.,]?\\p{N})`, "gu"));
  return [...matches].map((match) => [match.index, match.index + match[0].length]);
}

// This removes the differences of case, white space and typography.
function foldText(text) {
  const lower = text.toLowerCase().replaceAll("ß", "ss").replaceAll("ς", "σ").normalize("NFC");
  const plain = lower.replace(/[０-９ａ-ｚﬀ-ﬆ]+/g, (letters) => letters.normalize("NFKC")).replaceAll("’", "'").replace(/[‐‑]/g, "-");
  return plain.replace(/[\u00ad\u200b]/g, "").replaceAll("i\u0307", "i").replace(/\s+/g, " ").trim();
}

function decodeEntities(text) {
  return text.replace(/&(?:#(\d{1,6})|#x([\da-f]{1,5})|([a-z])(acute|grave|uml|circ|tilde|cedil|ring)|(\w+));/gi, (entity, decimal, hex, letter, accent, name) => {
    if (name) return ENTITIES.get(name) ?? entity;
    return letter ? letter + (ACCENTS[accent] ?? "") : String.fromCodePoint(decimal ? Number(decimal) : parseInt(hex, 16));
  });
}

// Return a function that gives the folded forms of a text in which a phrase is looked for.
function listForms(text) {
  const withoutTags = text.replace(BLOCK_TAG, " ").replace(/<\/?[a-z][^<>]*>/gi, (tag) => tag.match(/\balt="([^"]*)"/)?.[1].replace(/^|$/g, " ") ?? "");
  const visible = foldText(decodeEntities(withoutTags).replaceAll("**", ""));
  const raw = foldText(text);
  return (phrase) => (/^[\p{L}\p{M}\p{N} '-]*$/u.test(phrase) ? [visible] : [visible, raw]);
}

function checkForbidden(text, entries) {
  const getForms = listForms(text);
  const isFound = (phrase) => getForms(phrase).some((form) => form.includes(phrase) && findWholeWords(form, escapePattern(phrase)).length);
  const excerpts = entries.filter((entry) => isFound(foldText(entry)));
  return excerpts.length && { message: `It must not contain ${quoteAll(excerpts)}.`, excerpts };
}

function checkRequired(text, entries) {
  const getForms = listForms(text);
  const simplify = (phrase) => phrase.replace(/[–—−]/g, "-").replace(/[“”„″]/g, '"').replaceAll("‘", "'");
  const missing = entries.filter((entry) => {
    const phrase = simplify(foldText(decodeEntities(entry)));
    const withAnySpaces = [...phrase.replaceAll(" ", "")].map(escapePattern).join(" ?");
    return !getForms(foldText(entry)).map(simplify).some((form) => form.includes(phrase) || findWholeWords(form, withAnySpaces).length);
  });
  return missing.length && { message: `It must contain ${quoteAll(missing)}.` };
}

function checkOneOf(text, entries) {
  const toKey = (value) => foldText(value).replace(/^["'`“”„‘‚«»‹›「」『』 ]+|[.。।]?["'`“”„‘‚«»‹›「」『』 ]*$|["'`“”»]\.$| /g, "");
  const key = toKey(text);
  return entries.length && !entries.some((entry) => toKey(entry) === key) && { message: `It must be one of ${quoteAll(entries)}.` };
}

const CHECK_RULES = {
  min_length: (text, bound) => ({ message: describeBound(countCharacters(text), "character", bound) }),
  max_length: (text, bound) => ({ message: describeBound(countCharacters(text), "character", 0, bound) }),
  min_words: (text, bound) => ({ message: describeBound(countWords(text), "word", bound) }),
  max_words: (text, bound) => ({ message: describeBound(countWords(text), "word", 0, bound) }),
  forbid: checkForbidden,
  require: checkRequired,
  one_of: checkOneOf,
  markup: checkMarkup,
  same_markup: checkSameMarkup,
};

// Return the values of a field that are not null, with their paths. Each item of a list is one.
function listParts(value, names, path) {
  if (Array.isArray(value)) return value.flatMap((item, index) => listParts(item, names, [...path, index]));
  if (names.length) return isObject(value) ? listParts(value[names[0]], names.slice(1), [...path, names[0]]) : [];
  return value === null || value === undefined ? [] : [{ path, value }];
}

function isExempt(path, exemptFields) {
  const names = path.filter((key) => typeof key === "string");
  return exemptFields.some((field) => field.every((name, index) => names[index] === name));
}

// Return the strings in a value, however deeply they are nested, with their paths.
function listStrings(value, exemptFields, path = []) {
  if (isExempt(path, exemptFields)) return [];
  if (typeof value === "string") return [{ path, value }];
  const entries = Array.isArray(value) ? [...value.entries()] : Object.entries(value ?? {});
  return entries.flatMap(([key, part]) => listStrings(part, exemptFields, [...path, key]));
}

// Return the errors that one check finds in an answer. Each has a path and a message, and perhaps excerpts.
function findCheckErrors(answer, { key, field, setting, exempt }) {
  const parts = field.length ? listParts(answer, field, []) : [{ path: [], value: answer }];
  return parts.filter(({ path }) => !isExempt(path, exempt)).flatMap(({ path, value }) => {
    const strings = listStrings(value, exempt, path);
    const joined = field.length && typeof value !== "string" && !isObject(value) ? JSON.stringify(value) : strings.map((part) => part.value).join(" ");
    const texts = key === "forbid" || key === "markup" ? strings : [{ path, value: joined }];
    return texts.map((text) => ({ path: text.path, ...CHECK_RULES[key](text.value, setting) })).filter((error) => error.message);
  });
}
