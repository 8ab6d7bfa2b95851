"""Tests the review page's card in a browser: its boxes, limits and marks, and that it agrees with `apply`."""

import json
import random

import pytest
from browser import UNSAFE_HTML, visit
from provider import MockAnswer

SCHEMA = {
    "type": "object",
    "properties": {
        "title": {"type": "string", "minLength": 3, "maxLength": 30},
        "body": {"type": "string"},
        "bullets": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3, "uniqueItems": True},
        "size": {"type": "string"},
        "weight": {"anyOf": [{"type": "number", "exclusiveMinimum": 0, "maximum": 2000}, {"type": "null"}]},
        "stock": {"type": "integer"},
        "hardy": {"type": "boolean"},
        "light": {"$ref": "#/$defs/light"},
        "code": {"type": "string", "pattern": "^[A-Z]\\d+$"},
        "care": {"type": "object", "properties": {"water": {"type": "string"}}, "required": ["water"]},
    },
    "required": ["title", "body", "bullets", "weight", "light"],
    "additionalProperties": False,
    "$defs": {"light": {"enum": ["sun", "shade"]}},
}
ANSWER = {
    "title": "Fern",
    "body": "A fern for a dark corner.",
    "bullets": ["Green\nall year", "Hardy"],
    "size": "12.5",
    "weight": 12.5,
    "stock": 3,
    "hardy": True,
    "light": "shade",
    "code": "F1",
    "care": {"water": "weekly"},
}
CHECKS = {
    "forbid": ["best", "top pick"],
    "max_length": 120,
    "body": {"max_words": 8, "min_length": 4, "require": ["{{ kind }}"]},
    "care": {"water": {"one_of": ["weekly", "daily"]}},
    "size": {"forbid": False},
    "title": {"markup": []},
}
TEXTS = [
    *("", " ", "12.50", "012.5", "1,5", "1,500", "$3", "3.0", "50%", "-4", "1e3", "2026-03-01", "TRUE", "false"),
    *("sun", "Sun", "F22", "#N/A", "=1+1", "'=1", "- a fern", "Why??", "Fern ", "Fe\u0301rn", "Fern\x07", "ab", "null"),
    *("The BEST fern", "A bestseller fern", "fern, top\npick", "<b>be</b>st fern", "Fern &amp; best", "🌿" * 30),
    *("🌿" * 31, "fern 蕨は日陰でよく育つ", "fern a b c d e f g"),
    *("fern a b c d e f g h", "fern" * 25, '["a"]', "Hardy"),
    *('{"water": "Daily."}', '{"water": "never"}', '{"water":"weekly"}', '{"water": 1}', "{}", "{", 'A "fern",\nok'),
]
MARKUP = [
    *("<p>", "</p>", "<p>a</p>", "<b>a</b>", "<br>", "<!-- a -->", " S<M"),
    *("<P class='a'>b</P>", '<p onclick="a">b</p>'),
    *(" 5 < 6 ", " **a** ", " *a* ", " 2*3*4 ", "\n# a", " a_b_c ", " {name} ", " {{a}} ", " 5% ", " %s ", " fern "),
    *(" www.example.com. ", " Caf&eacute; ", " B&amp;B ", " <a@example.com> "),
]
# This types into each card's boxes, or adds an item, and returns what the card then says.
TYPE_ALL = """(edits) => [...document.querySelectorAll(".row")].map((card) => {
  for (const [label, text] of edits[card.querySelector("h3").textContent]) {
    if (!label) card.querySelector(".add-item").click();
    const box = label ? card.querySelector(`textarea[aria-label="${label}"]`) : document.activeElement;
    box.value = text;
    box.dispatchEvent(new Event("input", { bubbles: true }));
  }
  return [card.querySelector("h3").textContent, card.querySelector("header .tag")?.textContent ?? ""];
})"""


def open_review(ws, page, answers, target="job.toml", **keys):
    """Run a job that gets these answers for the rows P0, P1 and so on, and open its review page."""
    texts = [answer if isinstance(answer, str) else json.dumps(answer) for answer in answers]
    ws.provider.script = lambda request: MockAnswer(texts[int(request.prompt.split()[0][1:])])
    ws.write("schema.json", json.dumps(SCHEMA))
    rows = [{"sku": f"P{number}", "facts": "40 cm, pot 2.5 l", "kind": "fern"} for number in range(len(texts))]
    ws.job(rows, **{"id": "sku", "prompt": "{{ sku }} {{ facts }}", "limits": {"repairs": 0}} | keys)
    ws.run()
    visit(page, ws.open_job(target).review("page.html"))
    return page.locator(".row").first


def save_and_apply(ws, page):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(ws.folder / "saved.csv")
    return ws.apply(name="saved.csv")


def read_answers(ws):
    return {row_id: json.loads(content) for row_id, content in ws.columns("id", "content")}


def test_each_item_has_a_box_and_limits_are_counted_while_typing(ws, page):
    card = open_review(ws, page, [ANSWER], schema="schema.json", checks=CHECKS)
    assert card.get_by_label("bullets 1", exact=True).input_value() == "Green\nall year"
    for shown in ("4 / 30 characters, at least 3", "6 / 8 words", "2 / 3 items", "must contain “fern”", "/ 120"):
        assert shown in card.inner_text()

    title = card.get_by_label("title", exact=True)
    title.fill("x" * 31)
    assert card.locator(".over").all_inner_texts() == ["31 / 30 characters, at least 3"]
    assert card.locator(".problems li").all_inner_texts() == ["It has 31 characters, and may have at most 30."]
    assert (title.get_attribute("aria-invalid"), card.locator("header .tag").inner_text()) == (
        "true",
        "edited, with a problem",
    )
    card.get_by_role("button", name="Undo my edit").click()
    card.get_by_label("weight").fill("12.50")
    assert "not an edit" in card.locator(".outcome").inner_text()

    card.get_by_label("size").fill("12.50")
    card.get_by_role("button", name="Remove item 2 of bullets").click()
    card.get_by_role("button", name="Add an item to bullets").click()
    page.keyboard.type("Likes\nrain")
    visit(page, ws.folder / "page.html")
    assert card.get_by_label("bullets 2", exact=True).input_value() == "Likes\nrain"
    assert save_and_apply(ws, page).edited == 1
    assert read_answers(ws)["P0"] == ANSWER | {"size": "12.50", "bullets": ["Green\nall year", "Likes\nrain"]}


def test_each_nested_value_has_a_box_and_the_cell_stays_json(ws, page):
    parts = {
        "description": {"type": "string", "maxLength": 12},
        "rank": {"type": "integer"},
        "slug": {"type": "string"},
    }
    schema = {"type": "object", "properties": {"seo": {"type": "object", "properties": parts}}}
    ws.write("nested.json", json.dumps(schema))
    seo = {"description": " A fern", "rank": 1, "faq": [{"question": "Why?"}]}
    checks = {"seo": {"description": {"max_words": 3}}}
    card = open_review(ws, page, [{"seo": seo}] * 3, schema="nested.json", checks=checks)
    description = card.get_by_label("seo \u203a description")
    assert card.get_by_label("seo \u203a faq 1 \u203a question").input_value() == "Why?"
    description.fill("A very tall fern")
    assert card.locator(".over").all_inner_texts() == ["16 / 12 characters", "4 / 3 words"]
    assert description.get_attribute("aria-invalid") == "true"
    description.fill('A "fern"')
    card.get_by_label("seo \u203a rank").fill("2")
    page.reload()
    card.get_by_label("seo \u203a slug").fill("fern")

    untouched = page.locator(".row").nth(1)
    for text in ("Other", "A fern"):
        untouched.get_by_label("seo \u203a description").fill(text)
    untouched.get_by_role("button", name="Approve").click()
    assert untouched.locator("header .tag").inner_text() == "approved"
    as_json = page.locator(".row").nth(2)
    as_json.get_by_label("seo \u203a slug").fill("kept")
    as_json.get_by_role("button", name="Edit seo as JSON").click()
    box = as_json.get_by_label("seo", exact=True)
    box.fill(box.input_value().replace("Why?", "How?"))
    assert not save_and_apply(ws, page).problems
    assert [answer["seo"] for answer in read_answers(ws).values()] == [
        seo | {"description": 'A "fern"', "rank": 2, "slug": "fern"},
        seo,
        seo | {"faq": [{"question": "How?"}], "slug": "kept"},
    ]


@pytest.mark.parametrize(("sku", "facts"), [("GH-1002", "GH-1002 is 40 cm"), ("40", "40 cm")])
def test_the_digits_of_an_id_are_not_marked_as_numbers(ws, page, sku, facts):
    ws.provider.script = lambda request: MockAnswer("It is 45 cm tall.")
    keys = {"review": "flagged", "checks": {"numbers": True}, "limits": {"repairs": 0}}
    ws.job([{"sku": sku, "facts": facts}], id="sku", prompt="{{ sku }} {{ facts }}", **keys)
    ws.run()
    visit(page, ws.open_job().review("page.html"))
    assert page.locator(".inputs mark").all_inner_texts() == ["40"]


def test_a_flagged_number_or_word_is_marked_beside_the_products_data(ws, page):
    answers = ["It is 45 cm tall, in a 2.5 l pot.", f"The Best bestseller. {UNSAFE_HTML}".replace("1", "x"), "45 cm"]
    checks = {"numbers": True, "forbid": ["best"]}
    number = open_review(ws, page, answers, review="flagged", checks=checks)
    word = page.locator(".row").nth(1)
    assert number.locator(".editor mark").all_inner_texts() == ["45"]
    assert number.locator(".inputs mark").all_inner_texts() == ["40", "2.5"]
    assert word.locator(".editor mark").all_inner_texts() == ["Best"]
    assert word.get_by_role("button", name="Approve").is_disabled()
    page.set_viewport_size({"width": 1200, "height": 800})
    data, editor = (number.locator(part).bounding_box() for part in (".inputs", ".editor"))
    assert data["x"] + data["width"] <= editor["x"]
    page.set_viewport_size({"width": 320, "height": 740})

    number.focus()
    page.keyboard.type("e40")
    word.get_by_role("button", name="Change Best").click()
    page.keyboard.type("new")
    for card in (number, word):
        assert card.locator(".editor mark, .problem-binding, .problem-doubt").count() == 0
    page.locator(".row").nth(2).get_by_role("button", name="Approve").click()
    result = save_and_apply(ws, page)
    assert (result.edited, result.approved, result.problems) == (2, 1, [])
    assert ws.columns("id", "content")[0] == ("P0", "It is 40 cm tall, in a 2.5 l pot.")


def test_an_edit_names_the_rules_that_the_page_cannot_test(ws, page):
    ws.write("rules.py", "def check(row, answer):\n    return None\n")
    card = open_review(ws, page, ["A fern."], check="rules.py:check")
    card.get_by_label("Text").fill("A tall fern.")
    assert "tested against the job's own checks." in card.locator(".outcome").inner_text()

    ws.decide(P0={"decision": "approve", "note": "Good."})
    visit(page, ws.open_job("out.parquet").review("all.html", all=True))
    card.get_by_role("button", name="Undo my edit").click()
    assert card.locator("header .tag").inner_text() == "approved earlier"
    assert "this note earlier: Good." in card.inner_text()


def test_a_rewrite_of_a_list_is_shown_beside_the_new_text(ws, page):
    card = open_review(ws, page, [ANSWER], schema="schema.json")
    card.get_by_label("bullets 2", exact=True).fill("Mine,\nin two lines")
    with page.expect_download():
        page.click("#save")
    open_review(ws, page, [ANSWER | {"title": "New fern"}], schema="schema.json", prompt="{{ sku }} again")
    assert card.get_by_label("title", exact=True).input_value() == "New fern"
    assert card.locator(".earlier li").all_inner_texts() == ["Green\nall year", "Mine,\nin two lines"]
    card.get_by_role("button", name="Use my rewrite").click()
    assert card.get_by_label("bullets 2", exact=True).input_value() == "Mine,\nin two lines"


@pytest.mark.parametrize("job", ["schema", "text", "markup"])
def test_apply_accepts_exactly_the_edits_that_the_page_does(ws, page, job):
    generator = random.Random(1)
    labels = ["Text"]
    texts = TEXTS
    if job == "schema":
        labels = ["", "bullets 1", "bullets 2", "care \u203a water", *(ANSWER.keys() - {"bullets", "care"})]
        labels.sort()
        unusual = [{"title": "x"}, {"stock": "3", "extra": 1}, {"weight": None, "size": ""}]
        answers = [ANSWER] * 90 + [ANSWER | changes for changes in unusual] * 10
        open_review(ws, page, answers, schema="schema.json", checks=CHECKS)
    elif job == "text":
        answers = ["12.5", "Fern"] * 25
        open_review(ws, page, answers, checks={"forbid": CHECKS["forbid"], "max_words": 8, "max_length": 30})
    else:
        labels = ["body", "size"]
        texts = ["".join(generator.sample(MARKUP, generator.choice((1, 2)))) + "<i>{a}</i>" for _ in range(100)]
        checks = {"body": {"markup": ["p", "i", "br"], "forbid": ["café"]}, "size": {"same_markup": "<i>{a}</i>"}}
        answers = [ANSWER | {"size": "<i>{a}</i>"}] * 50
        open_review(ws, page, answers, schema="schema.json", checks=checks)
    while page.is_visible("#more"):
        page.click("#more")
    edits = {
        f"P{number}": [(generator.choice(labels), generator.choice(texts)) for _ in range(generator.choice((1, 1, 2)))]
        for number in range(len(answers))
    }
    before = dict(ws.columns("id", "content"))
    tags = dict(page.evaluate(TYPE_ALL, edits))
    refusals = {problem.id: problem.reason for problem in save_and_apply(ws, page).problems}
    outcomes = {
        row_id: "edited, with a problem" if row_id in refusals else "edited" if content != before[row_id] else ""
        for row_id, content in ws.columns("id", "content")
    }
    # The page warns of a leading quote because `apply` would drop it, and not because it would refuse the text.
    has_quote = {row_id for row_id, typed in edits.items() if any(text == "'=1" for _, text in typed)}
    differing = [row_id for row_id in tags.keys() - has_quote if tags[row_id] != outcomes[row_id]]
    assert not differing, "\n".join(f"{edits[row_id]} {tags[row_id]!r} {refusals.get(row_id)}" for row_id in differing)
    assert set(tags.values()) >= {"edited", "edited, with a problem"}
