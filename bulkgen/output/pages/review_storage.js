// Keeps the editor's work in the browser. Each row has its own entry, so that two tabs do not overwrite each other.
//
// An entry maps the token of each text that the row has had to the work on that text:
//   decision, fields, note   what the editor chose and typed; `fields` has a heading and a cell for each field
//   id                       the row's id, to name a rewrite whose row is not on the page
//   saves                    the ids of the saves that changed the row's line, oldest first
//   isUnsaved                whether the work has changed since the last of them
const STORAGE_PREFIX = `bulkgen work ${PAGE.token} `;
const entries = new Map();
// The browser has refused to store these rows' entries, so only this tab has them.
const unstoredKeys = new Set();

// A token's first two hashes name the output and the row. The others change with the text.
const getRowKey = (token) => token.split("-", 3).slice(1).join("-");
const getEntry = (token) => entries.get(getRowKey(token)) ?? {};
const getStoredWork = (token) => getEntry(token)[token];
const listStoredWork = () => [...entries.values()].flatMap(Object.entries);
const listRowSaves = (token) => [...new Set(Object.values(getEntry(token)).flatMap((work) => work.saves ?? []))];

// Even naming a storage throws an error in a browser that blocks it, so these take its name.
function readItem(storage, key) {
  try {
    const value = JSON.parse(window[storage].getItem(key));
    return value && typeof value === "object" ? value : undefined;
  } catch {
    return undefined;
  }
}

function writeItem(storage, key, value) {
  try {
    window[storage].setItem(key, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

function readEntry(key) {
  const entry = !unstoredKeys.has(key) && readItem("localStorage", STORAGE_PREFIX + key);
  if (entry) entries.set(key, entry);
}

function writeEntry(key) {
  const isStored = writeItem("localStorage", STORAGE_PREFIX + key, entries.get(key));
  if (isStored) unstoredKeys.delete(key);
  else unstoredKeys.add(key);
  return isStored;
}

// Store what `change` makes of the work on a text. Another tab may have written the entry, so it is read first.
function storeWork(token, change) {
  const key = getRowKey(token);
  readEntry(key);
  const before = getStoredWork(token);
  const after = change(before);
  if (after !== before) {
    const entry = { ...getEntry(token), [token]: after };
    if (!after) delete entry[token];
    entries.set(key, entry);
    writeEntry(key);
  }
  return { token, before, after };
}

function retryUnstored() {
  for (const key of [...unstoredKeys]) if (!writeEntry(key)) return;
}

function listStorageKeys() {
  try {
    return Object.keys(localStorage);
  } catch {
    return [];
  }
}

// The pages of version 0.2.0 keep all work under one key. Such a page may still be in use, so the key is left alone,
// and a copy shows which of its items have been taken over.
function importOldWork(rows) {
  const key = `bulkgen review ${PAGE.token}`;
  const oldWork = readItem("localStorage", key);
  if (!oldWork) return;
  const imported = readItem("localStorage", `${key} imported`) ?? {};
  const tokens = new Set(rows.map((row) => row.token));
  const rowKeys = new Set([...tokens].map(getRowKey));
  for (const [token, work] of Object.entries(oldWork)) {
    if (!work || !rowKeys.has(getRowKey(token)) || JSON.stringify(work) === JSON.stringify(imported[token])) continue;
    const fields = work.cells?.map((cell, index) => [PAGE.headings[index] ?? "content", cell]);
    const taken = { decision: work.decision, fields, note: work.note || undefined, isUnsaved: tokens.has(token) };
    storeWork(token, (current) => (current && !imported[token] ? current : { ...current, ...taken }));
    imported[token] = work;
  }
  if (!unstoredKeys.size) writeItem("localStorage", `${key} imported`, imported);
}

// Read the stored work. `onChange` is called with a row's key when another tab changes that row.
function openStorage(onChange) {
  for (const key of listStorageKeys()) if (key.startsWith(STORAGE_PREFIX)) readEntry(key.slice(STORAGE_PREFIX.length));
  addEventListener("storage", (event) => {
    if (event.key === null) {
      // The storage was cleared, and this tab has the only copy.
      for (const key of entries.keys()) writeEntry(key);
    } else if (event.key.startsWith(STORAGE_PREFIX)) {
      const key = event.key.slice(STORAGE_PREFIX.length);
      readEntry(key);
      onChange(key);
    }
  });
}
