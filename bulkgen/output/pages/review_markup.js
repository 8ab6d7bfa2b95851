// This repeats the rules `markup` and `same_markup` of `[checks]`, which validation/rules/markup.py defines.
const VOID_ELEMENTS = new Set("area base br col embed hr img input link meta source track wbr".split(" "));
const TEXT_ATTRIBUTES = new Set("alt title placeholder label value summary aria-label aria-description lang dir".split(" "));
// As in a browser, a tag runs to the first ">" outside a quoted value. An address such as <a@example.com> is prose.
const TAG = /<(?![\w:-]+[^\w:\s/<>-][^\s/<>]*>)(\/?)([a-z][^\s/>]*)(?=[\s/>])((?:=\s*"[^"]*"|=\s*'[^']*'|=(?!\s*["'])|[^>=])*)>|<[!?][^>]*>/gi;
const ATTRIBUTE = /([^\s/=]+)(?:\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S*)))?/g;
const SCRIPT_URL = /(?:^|[;,=('"])(?:javascript:|vbscript:|data:(?!image\/(?!svg))[\w.+-]*[/,;])/i;
const joinPatterns = (flags, ...patterns) => new RegExp(patterns.map((pattern) => pattern.source).join("|"), flags);
const MARKDOWN = joinPatterns(
  "gmu",
  /^[ \t]{0,8}(?:```|~~~(?!.*~))\w*|```/,
  /^ {0,3}#{1,6}[ \t]+\S.*|^ {0,3}={3,}[ \t]*$/,
  /(?<!\*)\*{2,3}[^\s*](?:[^*\n]*[^\s*])?\*\*+/,
  /(?<![\p{L}\p{N}_*\\])\*[^\s*.,;:)](?:[^*\n]*[^\s*])?\*(?![\p{L}\p{N}_*])/u,
  /(?<![\p{L}\p{N}_/\\=])_{1,3}[^\s_](?:[^_\n]*[^\s_])?_{1,3}(?![\p{L}\p{N}_/])/u,
);
const URL_IN_TEXT = /(?:https?:\/\/|ftp:\/\/|mailto:|\bwww\.)[^\s<>"“”„«»\u3000-\u303f\uff00-\uffef\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}\p{sc=Thai}]+/giu;
const PLACEHOLDER = joinPatterns(
  "g",
  /\{\{[^{}]*\}\}|\{%[^{}]*%\}|[$%]?\{[\w.[\]-]*(?:[:!][^{}\s]*)?\}|%%/,
  /(?!(?<=\d)%[a-z]{2})%(?:\d{1,2}\$|\(\w+\))?[-+0#]?\d{0,2}(?:\.\d{1,2})?l{0,2}[sdifux@]/,
);

// A comment or a declaration is a tag without a name.
const listTags = (text) =>
  [...text.matchAll(TAG)].map(([spelling, slash, name = "", rest = ""]) => ({
    spelling,
    name: name.toLowerCase(),
    isEnd: Boolean(slash),
    attributes: [...rest.matchAll(ATTRIBUTE)].map(([, key, ...values]) => [key.toLowerCase(), decodeEntities(values.find(Boolean) ?? "")]),
  }));

// Report the first tag that is not properly closed, since later ones may only follow from it.
function checkNesting(tags) {
  const hasXml = tags.some(({ name }) => name === "svg" || name === "math");
  const open = [];
  for (const tag of tags.filter(({ name }) => name)) {
    if (!tag.isEnd) {
      if (!VOID_ELEMENTS.has(tag.name) && !(hasXml && tag.spelling.endsWith("/>"))) open.push(tag);
    } else if (open.pop()?.name !== tag.name) {
      return { message: `It has ${tag.spelling}, which does not close the tag before it.`, excerpts: [tag.spelling] };
    }
  }
  const excerpts = open.map((tag) => tag.spelling);
  return excerpts.length && { message: `It does not close ${quoteAll(excerpts)}.`, excerpts };
}

function checkMarkup(text, entries) {
  const allowed = entries.map((entry) => entry.replace(/[</> ]/g, "").toLowerCase());
  const tags = listTags(text);
  const prose = text.replace(TAG, "");
  const report = (demand, excerpts) => excerpts.length && { message: `${demand}, but it has ${quoteAll([...new Set(excerpts)])}.`, excerpts };
  const spell = (isWrong) => tags.filter(isWrong).map((tag) => tag.spelling);
  const runsScript = ([key, value]) => /^on|^srcdoc$/.test(key) || (!TEXT_ATTRIBUTES.has(key) && SCRIPT_URL.test(value.replace(/\s/g, "")));
  // In plain text, "S<M" is harmless.
  const isUnfinished = /<[a-z/!?][^>]*$/i.test(prose) && (allowed.length || /<[^]*=|<\//.test(text));
  return (
    report(allowed.length ? `It may use only the HTML tags ${allowed.join(", ")}` : "It must have no HTML", spell((tag) => !allowed.includes(tag.name))) ||
    checkNesting(tags) ||
    report("It must have no scripts", spell((tag) => tag.attributes.some(runsScript))) ||
    (isUnfinished && { message: "It has a tag without its closing “>”. Finish it, or write “<” as “&lt;”." }) ||
    report("It must have no Markdown", (prose.match(MARKDOWN) ?? []).map((match) => match.trim()))
  );
}

// Return the tags, URLs and placeholders of a text, each in a standard spelling.
function listMarkup(text) {
  const tags = listTags(text);
  const spellings = tags.map(({ name, isEnd, attributes }) => {
    const kept = attributes.filter(([key]) => !TEXT_ATTRIBUTES.has(key)).map(([key, value]) => ` ${key}="${value}"`);
    return name ? `<${isEnd ? "/" : ""}${name}${kept.sort().join("")}>` : "<!--";
  });
  const labels = tags.flatMap((tag) => tag.attributes.filter(([key]) => TEXT_ATTRIBUTES.has(key)).map(([, value]) => value));
  const prose = [decodeEntities(text.replace(TAG, " ")), ...labels].join(" ");
  const urls = (prose.match(URL_IN_TEXT) ?? []).map((url) => url.replace(/[.,;:!?'’)\]*…،؟।]+$/, ""));
  const placeholders = (prose.replace(URL_IN_TEXT, " ").match(PLACEHOLDER) ?? []).filter((placeholder) => placeholder !== "%%");
  return [...spellings, ...urls, ...placeholders.map((placeholder) => placeholder.replace(/^(\{[{%])\s*(.*?)\s*([%}]\})$/s, "$1 $2 $3").replace(/\s+/g, " "))];
}

function checkSameMarkup(text, entries) {
  const source = entries.join("");
  const missing = listMarkup(source);
  const excerpts = [];
  for (const part of listMarkup(text)) {
    if (missing.includes(part)) missing.splice(missing.indexOf(part), 1);
    else excerpts.push(part);
  }
  if (missing.length) return { message: `It lacks ${quoteAll(missing)}, which the source has.` };
  if (excerpts.length) return { message: `It has ${quoteAll(excerpts)}, which the source lacks.`, excerpts };
  return !checkNesting(listTags(source)) && checkNesting(listTags(text));
}
