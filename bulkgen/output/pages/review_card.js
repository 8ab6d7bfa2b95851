// This is the review page's card. It shows a row's boxes, limits and problems, and passes every change to the store.
const cardButton = (label, onclick, properties) => createElement("button", { type: "button", onclick, ...properties }, label);

// Replace an element's content with a text in which these spans are marked.
function showMarked(element, text, spans) {
  const parts = [];
  let position = 0;
  for (const [start, end] of spans.sort((a, b) => a[0] - b[0])) {
    if (end <= position) continue;
    parts.push(text.slice(position, start), createElement("mark", {}, text.slice(Math.max(start, position), end)));
    position = end;
  }
  element.replaceChildren(...parts, text.slice(position));
}

// Return the bounds on characters and words that a schema and some checks set together.
function listLimits(schema, checks) {
  const bounds = (key, other) => [...checks.filter((check) => check.key === key).map((check) => check.setting), ...(other === undefined ? [] : [other])];
  return [
    { unit: "characters", count: countCharacters, min: Math.max(0, ...bounds("min_length", schema.minLength)), max: Math.min(...bounds("max_length", schema.maxLength)) },
    { unit: "words", count: countWords, min: Math.max(0, ...bounds("min_words")), max: Math.min(...bounds("max_words")) },
  ];
}

function countElements(value, limits) {
  return limits.filter(({ min, max }) => min || max < Infinity).map(({ unit, count, min, max }) => {
    const number = count(value);
    const text = `${formatNumber(number)}${max < Infinity ? ` / ${formatNumber(max)}` : ""} ${unit}${min ? `, at least ${formatNumber(min)}` : ""}`;
    return createElement("span", { className: number > max || number < min ? "count over" : "count" }, text);
  });
}

function describeAllowed(schema, checks) {
  const entries = (key) => checks.filter((check) => check.key === key).flatMap((check) => check.setting);
  const choices = (schema.enum ?? (schema.type === "boolean" ? [true, false] : entries("one_of"))).filter((choice) => choice !== null);
  const bounds = { minimum: "at least", exclusiveMinimum: "more than", maximum: "at most", exclusiveMaximum: "less than" };
  return [
    choices.length && `one of ${quoteAll(choices)}`,
    entries("require").length && `must contain ${quoteAll(entries("require"))}`,
    ...Object.entries(bounds).map(([keyword, words]) => keyword in schema && `${words} ${schema[keyword]}`),
  ].filter(Boolean).map((text) => createElement("span", {}, text));
}

// A textarea cannot mark its own text, so a copy behind it carries the marks, and gives the box its height.
function createBox(value, label, schema, checks, oninput) {
  const input = createElement("textarea", { value, rows: 1, ariaLabel: label, oninput });
  const copy = createElement("div", { className: "box-copy", ariaHidden: "true" });
  const limits = createElement("div", { className: "limits" });
  const element = createElement("div", { className: "box" }, createElement("div", { className: "box-text" }, copy, input), limits);
  function show(excerpts, isInvalid) {
    showMarked(copy, input.value, excerpts.flatMap((excerpt) => findExcerpt(input.value, excerpt)));
    limits.replaceChildren(...describeAllowed(schema, checks), ...countElements(input.value.trim(), listLimits(schema, checks)));
    input.ariaInvalid = isInvalid;
    input.ariaDescription = limits.textContent;
  }
  return { element, input, show };
}

const listExcerpts = (problems, name) => problems.filter(({ field }) => !field || field === name).flatMap((problem) => problem.excerpts ?? []);

// Return the controls for a cell with nested values: a box for each. Parts are added or removed in the cell's JSON.
function createNestedField(row, index, cell, leaves, onChange) {
  const { name } = getRules(row).fields[index];
  const paths = leaves.map(({ path }) => (name ? [name, ...path] : path));
  const element = createElement("div", { className: "field nested" });
  const boxes = leaves.map(({ text, schema }, position) => {
    const label = describePath(paths[position]);
    const names = paths[position].filter((key) => typeof key === "string");
    const checks = getChecks(row).filter((check) => names.length && isSameValue(check.field, names));
    const box = createBox(text, label, schema, checks, onChange);
    element.append(createElement("div", { className: "field-name" }, label), box.element);
    return box;
  });
  const problemList = createElement("ul", { className: "problems" });

  function show(problems, flags) {
    for (const [position, box] of boxes.entries()) {
      box.show(listExcerpts([...problems, ...flags], name), problems.some(({ path }) => isSameValue(path, paths[position])));
    }
  }

  const read = () => joinCell(cell, leaves, boxes.map((box) => box.input.value));
  const field = { element, name, boxes, problemList, read, show };

  function editAsJson() {
    Object.assign(field, createField(row, index, read(), onChange));
    element.replaceWith(field.element);
    field.boxes[0].input.focus();
    onChange();
  }

  element.append(cardButton(`Edit ${name || "the answer"} as JSON`, editAsJson, { className: "link as-json" }), problemList);
  return field;
}

// Return the controls for one cell: a box, or for a list a box for each item.
function createField(row, index, cell, onChange) {
  const { name, kind, schema: fieldSchema } = getRules(row).fields[index];
  const label = name ? listHeadings(row)[index] : "Text";
  const schema = resolveSchema(fieldSchema, getRules(row).schema);
  // The lengths of a cell with JSON are not those that the rules count.
  const checks = kind === "json" ? [] : getChecks(row).filter((check) => check.field.join(".") === name);
  const items = listItems(row, index, cell);
  const title = createElement("div", { className: "field-name" }, label);
  const element = createElement("div", { className: `field ${kind}` }, title);
  const boxes = [];
  const problemList = createElement("ul", { className: "problems" });
  const itemCount = createElement("div", { className: "limits" });

  function addItem(value) {
    const box = createBox(value, "", resolveSchema(schema.items, getRules(row).schema), checks, onChange);
    box.remove = cardButton("×", () => {
      const position = boxes.indexOf(box);
      boxes.splice(position, 1);
      box.element.remove();
      (boxes[position]?.remove ?? element.querySelector(".add-item")).focus();
      onChange();
    });
    box.element.append(box.remove);
    boxes.push(box);
    element.querySelector(".list-end").before(box.element);
    return box;
  }

  function addEmptyItem() {
    addItem("").input.focus();
    onChange();
  }

  if (items) {
    element.append(createElement("div", { className: "list-end" }, cardButton("Add an item", addEmptyItem, { className: "link add-item", ariaLabel: `Add an item to ${label}` }), itemCount));
    (items.length ? items : [""]).forEach(addItem);
  } else {
    boxes.push(createBox(cell, label, schema, checks, onChange));
    element.append(boxes[0].element);
  }
  element.append(problemList);

  function show(problems, flags) {
    const excerpts = listExcerpts([...problems, ...flags], name);
    const own = problems.filter(({ field }) => (field || "") === name);
    // An empty item is left out of the answer, so it has no place in a problem's path.
    const filled = boxes.filter((box) => box.input.value.trim());
    for (const [position, box] of boxes.entries()) {
      box.show(excerpts, own.some(({ path }) => !items || path?.[1] === filled.indexOf(box)));
      if (items) {
        box.input.ariaLabel = `${label} ${position + 1}`;
        box.remove.ariaLabel = `Remove item ${position + 1} of ${label}`;
      }
    }
    itemCount.replaceChildren(...countElements(filled, [{ unit: "items", count: (list) => list.length, min: schema.minItems, max: schema.maxItems ?? Infinity }]));
  }

  const read = () => (items ? toListCell(row, index, boxes.map((box) => box.input.value)) : boxes[0].input.value);
  return { element, name, boxes, problemList, read, show };
}

// Select an excerpt, so that typing replaces it.
function selectExcerpt(fields, problem, excerpt) {
  for (const { input } of fields.filter(({ name }) => !problem.field || problem.field === name).flatMap((field) => field.boxes)) {
    const [span] = findExcerpt(input.value, excerpt);
    if (span) {
      input.focus();
      input.setSelectionRange(...span);
      return;
    }
  }
}

// An editor compares a flagged text with all of the product's data, and a doubtful number with the numbers in it.
function showProductData(element, row) {
  element.classList.add("flagged");
  for (const details of element.querySelectorAll("details:has(.inputs)")) details.open = true;
  if (!row.flags.some((flag) => flag.rule.split(".").at(-1) === "numbers")) return;
  const texts = [...element.querySelectorAll(".inputs .text")];
  // `[each]` adds suffixes to the id that the data has.
  const idCell = texts.find((text) => text.textContent && `${row.id}/`.startsWith(`${text.textContent}/`));
  const id = idCell?.textContent ?? row.id;
  for (const text of texts.filter((other) => other !== idCell)) {
    // An id that is only a number cannot be told from a quantity in another cell.
    const idSpans = /\p{L}/u.test(id) ? findWholeWords(text.textContent, escapePattern(id)) : [];
    const isInId = ({ index }) => idSpans.some(([start, end]) => start <= index && index < end);
    const numbers = [...text.textContent.matchAll(/(?<![A-Z\p{Nd}])\p{Nd}+(?:[.,]\p{Nd}+)*/gu)].filter((match) => !isInId(match));
    showMarked(text, text.textContent, numbers.map((match) => [match.index, match.index + match[0].length]));
  }
}

// Return the sentence that tells an editor what will become of her work, if that is not obvious.
function describeOutcome(row, cells, problems, typed) {
  if (getState(row) === "rejected") return cells ? "Your edit is left out, because you rejected the text." : "";
  if (problems.length) return cells ? "Your edit is kept, but it cannot be published until you correct the problem." : "This text cannot be approved as it is. Correct it, or reject it.";
  if (cells) return listUntested(row).length ? `When your decisions are applied, your edit will also be tested against ${listUntested(row).join("; ")}.` : "";
  if (typed.some((cell, index) => cell.trim() !== shownCells(row)[index].trim())) return "That is the same value as before, so it is not an edit.";
  return row.flags && getState(row) === "undecided" ? "Correct the text, or approve it if it is right." : "";
}

function addEditor(element, row) {
  const { error: remark, can_withdraw: canWithdraw } = row.panels[0];
  const decide = (decision) => () => {
    update({ decision });
    if (decision === "reject") note.focus();
    if (!decision) element.focus();
  };
  const approve = cardButton("Approve", decide("approve"), { className: "ok" });
  const reject = cardButton("Reject", decide("reject"), { className: "failed" });
  const withdraw = cardButton("Withdraw the published text too", decide("withdraw"), { className: "failed" });
  const clear = cardButton("Clear decision", decide(undefined));
  const revert = cardButton("Undo my edit", () => {
    updateWork(row, { cells: undefined });
    element.refresh();
    element.querySelector(".editor textarea").focus();
  });
  const note = createElement("input", { className: "editor-note", oninput: () => update({ note: note.value }) });
  const tag = element.querySelector("header").appendChild(createElement("span"));
  const fieldList = createElement("div");
  const totals = createElement("div", { className: "limits totals" });
  const problemList = createElement("ul", { className: "problems" });
  const outcome = createElement("p", { className: "outcome", ariaLive: "polite" });
  let fields = [];

  const readCells = () => fields.map((field) => field.read());

  function update(changes) {
    updateWork(row, changes);
    show();
  }

  function onTyping() {
    const cells = readCells();
    if (isEdit(row, cells)) update({ cells, decision: undefined });
    else if (getWork(row).cells) update({ cells: undefined });
    else show();
  }

  function problemElement(problem, className) {
    const excerpts = className === "earlier" ? [] : (problem.excerpts ?? []).filter((excerpt) => flagRemains(row, readCells(), { ...problem, excerpts: [excerpt] }));
    const buttons = excerpts.map((excerpt) => cardButton(`Change ${excerpt}`, () => selectExcerpt(fields, problem, excerpt), { className: "link excerpt" }));
    // A field's problem is shown under that field, so it need not name it.
    const message = problem.field ? problem.message.replace(new RegExp(`^(In )?${escapePattern(problem.field)}: `), "") : problem.message;
    return createElement("li", { className: `problem-${className}` }, createElement("span", {}, className === "earlier" && "Before your edit: ", message), ...buttons);
  }

  // A rule at the top of `[checks]` counts all the fields of a schema together.
  function showTotals(cells) {
    const answer = readAnswer(row, cells);
    const checks = typeof answer === "string" ? [] : getChecks(row).filter((check) => !check.field.length);
    const parts = checks.flatMap((check) => {
      const text = listStrings(answer, check.exempt).map((part) => part.value).join(" ");
      return [...describeAllowed({}, [check]), ...countElements(text, listLimits({}, [check]))];
    });
    totals.replaceChildren(...(parts.length ? ["All the fields together:", ...parts] : []));
  }

  function show() {
    const { cells, decision } = getWork(row);
    const state = getState(row);
    const problems = findProblems(row, cells);
    // Once the text is edited, the page's own result replaces that of the run for each rule that it can test.
    const isRetested = (flag) => cells && (flag.rule === "schema" || getChecks(row).some((check) => check.name === flag.rule));
    const flags = (row.flags ?? []).filter((flag) => !problems.includes(flag) && !isRetested(flag));
    const doubts = flags.filter((flag) => !cells || flagRemains(row, cells, flag));
    for (const field of fields) field.show(problems, doubts);
    showTotals(cells ?? shownCells(row));
    for (const list of [problemList, ...fields.map((field) => field.problemList)]) list.replaceChildren();
    for (const problem of [...problems, ...flags]) {
      const list = fields.find(({ name }) => name === problem.field)?.problemList ?? problemList;
      list.append(problemElement(problem, problems.includes(problem) ? "binding" : doubts.includes(problem) ? "doubt" : "earlier"));
    }
    const sentence = describeOutcome(row, cells, problems, readCells());
    if (outcome.textContent !== sentence) outcome.textContent = sentence;
    approve.disabled = problems.length > 0;
    approve.ariaPressed = !problems.length && (state === "approved" || state === "edited");
    reject.ariaPressed = state === "rejected";
    withdraw.ariaPressed = decision === "withdraw";
    clear.hidden = !decision;
    revert.hidden = !cells;
    const isRefused = problems.length && (state === "approved" || state === "edited");
    const suffix = row.decided && !cells && !decision ? " earlier" : "";
    const label = isRefused ? createElement("span", { className: "tag failed" }, `${state}, with a problem`) : tagElement(state);
    label.append(suffix);
    tag.replaceChildren(state === "undecided" ? "" : label);
  }

  // Editing starts at the first marked number or word, if there is one.
  element.startEditing = () => {
    const excerpt = element.querySelector(".excerpt");
    if (excerpt) excerpt.click();
    else fields[0].boxes[0]?.input.focus();
  };

  element.refresh = () => {
    const work = getWork(row);
    const cells = work.cells ?? shownCells(row);
    // The boxes stay if they already show these cells, so that a change in another tab does not move the cursor.
    if (!fields.length || readCells().some((cell, index) => cell !== cells[index])) {
      const hadFocus = fieldList.contains(document.activeElement);
      fields = cells.map((cell, index) => {
        const leaves = splitCell(row, index, cell);
        return leaves ? createNestedField(row, index, cell, leaves, onTyping) : createField(row, index, cell, onTyping);
      });
      fieldList.replaceChildren(...fields.map((field) => field.element));
      if (hadFocus) element.focus();
    }
    if (note.value !== (work.note ?? "")) note.value = work.note ?? "";
    show();
  };

  // The problems follow the boxes, so that a box does not move while an editor types in it.
  const panel = createElement(
    "div",
    { className: "panel editor" },
    remark && createElement("p", { className: "error" }, remark),
    fieldList,
    totals,
    problemList,
    outcome,
    createElement("div", { className: "choices" }, approve, reject, canWithdraw && withdraw, clear, revert),
    row.decided_note && createElement("p", { className: "outcome" }, `An editor left this note earlier: ${row.decided_note}`),
    createElement("label", {}, "Note", note),
  );
  element.querySelector(".panel").replaceWith(panel);
  if (row.flags) showProductData(element, row);
  element.refresh();
}
