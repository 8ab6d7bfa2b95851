// The rows are already in the page, so it reads without scripts. This only hides some.
const PAGE = 50;
const [form, search, filter, count, more] = ["filters", "search", "filter", "count", "more"].map((id) =>
  document.getElementById(id),
);
const folded = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();
const rows = [...document.querySelectorAll("tbody tr")].map((element) => ({
  element,
  kinds: element.dataset.kinds.split(" "),
  text: null,
}));
let shown = PAGE;

function update() {
  const words = folded(search.value).split(/\s+/).filter(Boolean);
  let matches = 0;
  for (const row of rows) {
    const fits =
      (!filter.value || row.kinds.includes(filter.value)) &&
      words.every((word) => (row.text ??= folded(row.element.textContent)).includes(word));
    matches += fits;
    row.element.hidden = !fits || matches > shown;
  }
  count.textContent = `${matches.toLocaleString("en")} of ${rows.length.toLocaleString("en")}`;
  more.hidden = matches <= shown;
}

form.hidden = !rows.length;
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", () => {
  shown = PAGE;
  update();
});
more.addEventListener("click", () => {
  shown += 4 * PAGE;
  update();
});
update();
