// Saves the decisions as the CSV file that `apply` reads, and loads such a file.
//
// A line's `seen` cell has the token and the ids of the saves that changed the line. `apply` and `loadLine` tell from
// those ids which of two lines is the newer.
const TOKEN_PATTERN = /seen(-[0-9a-f]+){6}/;
const SAVES_PATTERN = /saves((?:-[0-9a-f]{8})+)/;
const FILE_DECISIONS = new Map([
  ["approve", "approve"],
  ["approved", "approve"],
  ["reject", "reject"],
  ["rejected", "reject"],
  ["withdraw", "withdraw"],
  ["withdrawn", "withdraw"],
]);

// The leading quote keeps a spreadsheet from running a cell as a formula.
const formatCsvCell = (text) => `"${text.replace(/^(?=[\t\r]|\s*[=+\-@])/, "'").replaceAll('"', '""')}"`;
const unescapeFormula = (text) => text.replace(/^'(?=[\t\r]|\s*[=+\-@])/, "");

function formatLine(row) {
  const { decision = "", note, cells } = getWork(row);
  const isEdited = getState(row) === "edited" && cells;
  // The steps of a job may have different fields, and the file has a column for each.
  const texts = new Map(toFields(row, isEdited ? cells : shownCells(row)));
  const seen = `${row.token} ${["saves", ...getStoredWork(row.token).saves].join("-")}`;
  return [row.id, ...PAGE.headings.map((heading) => texts.get(heading) ?? ""), isEdited ? "edit" : decision, note, seen];
}

function markSaved(token, saveId) {
  storeWork(token, (work) => {
    if (!(isUnsaved(work) || (hasContent(work) && !work.saves?.length))) return work;
    return { ...work, saves: [...new Set([...listRowSaves(token), saveId])], isUnsaved: false };
  });
}

function saveDecisions(rows) {
  const saveId = crypto.getRandomValues(new Uint32Array(1))[0].toString(16).padStart(8, "0");
  for (const row of rows) markSaved(row.token, saveId);
  // A decision that was taken back keeps its line, so that an older file cannot bring it back.
  const saved = rows.filter((row) => getStoredWork(row.token)?.saves?.length);
  if (!saved.length) {
    announce("There is nothing to save yet.");
    return;
  }
  const lines = [["id", ...PAGE.headings, "decision", "note", "seen"], ...saved.map(formatLine)];
  const file = new Blob(["\ufeff", ...lines.map((cells) => `${cells.map(formatCsvCell)}\r\n`)], { type: "text/csv" });
  // The time in the name keeps the file from replacing that of another page, which may list other texts.
  const time = new Date().toLocaleString("sv").replaceAll(":", "").replace(" ", "-");
  const name = `${PAGE.name}-decisions-${time}.csv`;
  createElement("a", { href: URL.createObjectURL(file), download: name }).click();
  const refusedCount = saved.filter(needsCorrection).length;
  const earlierCount = rows.filter(hasEarlierRewrite).length;
  showProgress();
  announceAndKeep(
    `Saved your work on ${formatCount(saved.length, "text")} as ${name}. Look in your downloads, and send that file back.`,
    refusedCount && `You have to correct ${formatCount(refusedCount, "text")} that cannot be published yet. Look under “${TO_CORRECT}”.`,
    earlierCount && `The file leaves out ${formatCount(earlierCount, "rewrite")}. Look under “${EARLIER_REWRITE}”.`,
  );
}

// A spreadsheet may have saved the file again, with another separator.
function parseCsv(text) {
  const separator = text.match(/\bseen"?([,;\t])|([,;\t])"?seen\b/i)?.slice(1).find(Boolean) ?? ",";
  const cellPattern = new RegExp(`(?:"([^"]*(?:""[^"]*)*)"|(?!")([^${separator}\\n]*))(${separator}|\\n|$)`, "y");
  const lines = [[]];
  while (cellPattern.lastIndex < text.length) {
    const match = cellPattern.exec(text);
    if (!match) throw new Error("It is cut off or damaged.");
    lines.at(-1).push(unescapeFormula(match[1]?.replaceAll('""', '"') ?? match[2]));
    if (match[3] === "\n") lines.push([]);
  }
  return lines;
}

function decodeFile(bytes) {
  try {
    const encoding = bytes[0] === 0xff && bytes[1] === 0xfe ? "utf-16le" : "utf-8";
    return new TextDecoder(encoding, { fatal: true }).decode(bytes).replace(/\r\n?/g, "\n");
  } catch {
    throw new Error("It is not a CSV file in UTF-8. Choose a file that this page has saved.");
  }
}

function parseDecisions(text) {
  const table = parseCsv(text);
  const headings = table.find((cells) => cells.includes("seen") && cells.includes("decision"));
  if (!headings) throw new Error("It is not a file of decisions. Choose a file that this page has saved.");
  return table.flatMap((cells) => {
    const read = (heading) => cells[headings.indexOf(heading)] ?? "";
    const token = read("seen").match(TOKEN_PATTERN)?.[0];
    if (!token) return [];
    const saves = read("seen").match(SAVES_PATTERN)?.[1].split("-").slice(1) ?? [];
    const fields = PAGE.headings.filter((heading) => headings.includes(heading)).map((heading) => [heading, read(heading)]);
    return [{ token, saves, fields, choice: read("decision").trim().toLowerCase(), note: read("note") }];
  });
}

function readLineContent(row, line) {
  const decision = FILE_DECISIONS.get(line.choice);
  const cells = toCells(row, line.fields);
  // Sheets and the pages of earlier versions do not mark their edits.
  const mayBeEdited = line.choice === "edit" || !(line.saves.length || isRejection(decision));
  const fields = mayBeEdited && isEdit(row, cells) ? toFields(row, cells) : undefined;
  return { decision, fields, note: line.note === getShownNote(row) ? undefined : line.note };
}

// Take a line's work, unless the browser has the same or newer. Return the results of `storeWork`.
function loadLine(row, line) {
  readEntry(getRowKey(line.token));
  const local = getStoredWork(line.token);
  const localSaves = listRowSaves(line.token);
  const content = readLineContent(row, line);
  // Nothing says how old a line without ids is, so it only fills a gap.
  const isNewer = line.saves.length ? !localSaves.includes(line.saves.at(-1)) : hasContent(content) && !hasContent(local);
  if (!isNewer) return [];
  const otherSaves = localSaves.filter((id) => !line.saves.includes(id));
  const loaded = { ...content, id: row.id, saves: [...otherSaves, ...line.saves], isUnsaved: otherSaves.length > 0 };
  const results = [storeWork(line.token, () => loaded)];
  // What was typed here, and is unknown to the file, is kept beside the file's text.
  if ((local?.fields || local?.note) && (local.isUnsaved || otherSaves.length) && !isSameContent(local, content)) {
    results.push(storeWork(`${line.token} before ${line.saves.at(-1)}`, () => getContent(local)));
  }
  return results;
}

async function loadDecisions(file, rowsByKey) {
  let lines;
  try {
    lines = parseDecisions(decodeFile(new Uint8Array(await file.arrayBuffer())));
  } catch (error) {
    announceAndKeep(`Nothing was loaded from ${file.name}. ${error.message}`);
    return;
  }
  const getRow = (line) => rowsByKey.get(getRowKey(line.token));
  const listed = lines.filter(getRow);
  const results = listed.map((line) => loadLine(getRow(line), line));
  const loaded = listed.filter((_, index) => results[index].length);
  const changedCount = loaded.filter((line) => line.token !== getRow(line).token).length;
  const replacedCount = results.filter(([result]) => hasContent(result?.before) && !isSameContent(result.before, result.after)).length;
  const description = `Loaded the work on ${formatCount(loaded.length, "text")} from ${file.name}`;
  recordStep(description, results.flat());
  announceAndKeep(
    `${description}.`,
    replacedCount && `It replaced what you had here for ${formatCount(replacedCount, "text")}.`,
    changedCount && `The file does not decide ${formatCount(changedCount, "text")} that changed after it was saved.`,
    loaded.length < listed.length && `This page has the same or newer work for ${formatCount(listed.length - loaded.length, "text")}.`,
    listed.length < lines.length && `The file also has ${formatCount(lines.length - listed.length, "text")} that this page does not list. Send that file back too.`,
  );
}
