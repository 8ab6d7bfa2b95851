// This marks the words in which two versions of a text differ.
const MAX_WORD_PAIRS = 250_000;
// In a text that was mostly rewritten, the marks would only make it harder to read.
const MIN_SHARED_PART = 0.5;

// Return a panel's words by field. Each has its element, and the white space that follows it.
function listWords(panel) {
  const fields = new Map();
  for (const element of panel.querySelectorAll(".text, li")) {
    const name = element.closest("dd")?.previousElementSibling.textContent;
    if (!fields.has(name)) fields.set(name, []);
    for (const [, text, space] of element.textContent.matchAll(/(\S+|^)(\s*)/g)) fields.get(name).push({ element, text, space });
  }
  return fields;
}

// Return the words of both lists that are in their longest common subsequence.
function findSharedWords(older, newer) {
  const lengths = Array.from({ length: older.length + 1 }, () => new Uint16Array(newer.length + 1));
  for (let i = older.length - 1; i >= 0; i--) {
    for (let j = newer.length - 1; j >= 0; j--) {
      lengths[i][j] = older[i].text === newer[j].text ? lengths[i + 1][j + 1] + 1 : Math.max(lengths[i + 1][j], lengths[i][j + 1]);
    }
  }
  const shared = new Set();
  for (let i = 0, j = 0; i < older.length && j < newer.length; ) {
    if (older[i].text === newer[j].text) shared.add(older[i++]).add(newer[j++]);
    else if (lengths[i + 1][j] >= lengths[i][j + 1]) i++;
    else j++;
  }
  return shared;
}

function markWords(words, shared, tag) {
  for (const { element } of words) element.replaceChildren();
  words.forEach((word, index) => {
    const { element, text, space } = word;
    if (shared.has(word) || !text) return element.append(text + space);
    const previous = words[index - 1];
    // Neighbouring words share one mark, which takes in the space between them.
    if (previous?.element === element && previous.text && !shared.has(previous)) element.lastElementChild.append(element.lastChild, text);
    else element.append(createElement(tag, {}, text));
    element.append(space);
  });
}

function markDifferences(olderPanel, newerPanel) {
  const newerFields = listWords(newerPanel);
  for (const [name, older] of listWords(olderPanel)) {
    const newer = newerFields.get(name);
    if (!newer || older.length * newer.length > MAX_WORD_PAIRS) continue;
    const shared = findSharedWords(older, newer);
    if (shared.size < MIN_SHARED_PART * (older.length + newer.length)) continue;
    markWords(older, shared, "del");
    markWords(newer, shared, "ins");
  }
}
