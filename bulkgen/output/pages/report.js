// This lists the report's rows, and says what changed in the period that the reader has chosen.
const CHANGE_LABELS = { changed: "changed", new: "new", withdrawn: "withdrawn", reviewed: "approved or withdrawn by an editor" };
const periodChoice = byId("period");
let viewer;

const getFilters = (row) => row.tags.flatMap((tag) => (tag.startsWith("failed: ") ? ["failed", tag] : tag));
const findPlace = (row) => (row.tags[0].startsWith("failed") ? 0 : row.change ? 1 : 2);

function showPeriod(rows) {
  const period = PAGE.periods[periodChoice.selectedIndex];
  for (const row of rows) applyPeriod(row, period);
  rows.sort((a, b) => findPlace(a) - findPlace(b) || a.position - b.position);
  const counts = CHANGE_TAGS.map((tag) => [tag, rows.filter((row) => row.change === tag).length]);
  const buttons = counts.filter(([, count]) => count).map(([tag, count]) => countButton(tag, count));
  const scope = PAGE.has_all_rows ? "" : " among the rows that fit on this page";
  byId("change-counts").replaceChildren(...buttons, buttons.length ? scope : `No text changed${scope}.`);
  byId("period-note").textContent = period.note;
  byId("changes").hidden = false;
}

function countButton(tag, count) {
  return createElement("button", { type: "button", onclick: () => viewer.showOnly(tag) }, createElement("b", {}, formatNumber(count)), ` ${CHANGE_LABELS[tag]}`);
}

function decorate(element, row) {
  const panels = [...element.querySelectorAll(".panel")];
  row.panels.forEach((panel, index) => panel.isOldest && markDifferences(panels[index], panels[index - 1]));
  // If a step has several texts, each step gets a line, so that the texts to compare are side by side.
  const steps = [...new Set(row.panels.map((panel) => panel.step))];
  if (steps.length === 1 || steps.length === panels.length) return;
  const lines = steps.map((step) => createElement("div", { className: "panels" }, ...panels.filter((_, index) => row.panels[index].step === step)));
  element.querySelector(".panels").replaceWith(createElement("div", { className: "steps-apart" }, ...lines));
}

async function showReport() {
  if (!periodChoice) return showRows({ getFilters, decorate });
  // The address keeps the choice, so that it outlasts a reload.
  const addresses = PAGE.periods.map((period, index) => `#${index}-runs-${period.first_run}-${period.last_run}`);
  periodChoice.selectedIndex = Math.max(0, addresses.indexOf(location.hash));
  viewer = await showRows({ getFilters, decorate, filters: CHANGE_TAGS, prepare: showPeriod });
  periodChoice.onchange = () => {
    history.replaceState(history.state, "", addresses[periodChoice.selectedIndex]);
    showPeriod(viewer.rows);
    viewer.update();
  };
}

showReport();
