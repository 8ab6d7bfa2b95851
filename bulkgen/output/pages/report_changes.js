// This works out what a period changed in a row. See `HistoryPanel` in report.py for the data.
// A row whose steps changed in different ways gets the first of these tags that applies.
const CHANGE_TAGS = ["changed", "new", "withdrawn", "reviewed"];

// Return the texts from before and after the period, and a tag. A text that was changed and changed back has none.
function findChange(panel, period) {
  const changes = (panel.changes ?? []).filter(([run]) => run >= period.first_run && run <= period.last_run);
  if (!changes.length) return {};
  const [, before] = changes[0];
  const [, , after] = changes.at(-1);
  // An editor's decision can publish a draft, or withdraw an older text, without changing the row's latest text.
  if (before === after) return { tag: changes.some(([, from, to]) => from === to) ? "reviewed" : undefined, before, after };
  return { tag: before === null ? "new" : after === null ? "withdrawn" : "changed", before, after };
}

// Return a row's current panel, followed by its texts from the end and the start of the period where those differ.
function listVersions(panel, { before, after }, others) {
  if (before === after) return [panel];
  const name = (title) => (panel.step ? `${panel.step}: ${title.toLowerCase()}` : title);
  const spell = ({ text, fields }) => JSON.stringify([text, fields]);
  const earlier = [[after, "After this run"], [before, "Before"]]
    .filter(([version]) => version)
    .map(([version, title]) => ({ ...panel.earlier[version - 1], title: name(title), step: panel.step }))
    // Beside a draft, the text from before is usually on the card already, as the published one.
    .filter((version) => !others.some((other) => other !== panel && spell(other) === spell(version)));
  if (!earlier.length) return [panel];
  earlier.at(-1).isOldest = true;
  const hasText = panel.text || panel.fields;
  return [{ ...panel, title: panel.title || "Now", text: hasText ? panel.text : "No text" }, ...earlier];
}

// Set the row's panels, tags and `change` to those of the period.
function applyPeriod(row, period) {
  if (!row.current && !row.panels.some((panel) => panel.changes)) return;
  row.current ??= { panels: row.panels, tags: row.tags };
  const { panels, tags } = row.current;
  const changes = panels.map((panel) => findChange(panel, period));
  row.change = CHANGE_TAGS.find((tag) => changes.some((change) => change.tag === tag));
  row.panels = panels.flatMap((panel, index) => listVersions(panel, changes[index], panels));
  row.tags = row.change ? [...tags, row.change] : tags;
  delete row.text;
}
