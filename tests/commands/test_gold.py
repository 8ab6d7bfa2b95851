"""`compare --gold`: what counts as right, which rows are chosen, the statistics and the page."""

import json

import pytest
from browser import UNSAFE_HTML, visible_row_ids, visit
from provider import MockAnswer, MockError
from workspace import MODEL

import bulkgen
from bulkgen.commands.comparing.accuracy import mcnemar_p_value, wilson_interval
from bulkgen.commands.comparing.gold_values import is_same_answer

QUICK = "Amara Quick"
TWO_PRICES = {MODEL: {"input": 30, "output": 150}, QUICK: {"input": 1, "output": 2}}
PLANT_SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"type": "string"},
        "care": {"$ref": "#/$defs/care"},
        "pests": {"type": "array", "items": {"type": "object", "properties": {"name": {"type": "string"}}}},
    },
    "$defs": {"care": {"type": "object", "properties": {"light_hours": {"type": "integer"}}}},
}
PLANT = {"kind": "fern", "care": {"light_hours": 4}, "pests": [{"name": "aphid"}, {"name": "mite"}]}


def labelled_job(ws, kinds, **keys):
    rows = [{"id": f"P{number}", "name": str(number), "kind": kind} for number, kind in enumerate(kinds)]
    ws.job(rows, **{"prompt": "{{ name }}"} | keys)


def compare(ws, gold="kind", n=100, **options):
    return bulkgen.compare(ws.open_job(), n, gold=gold, page=ws.at("page.html"), **options)


def use_plant_schema(ws, provider):
    provider.script = lambda request: MockAnswer(json.dumps(PLANT))
    (ws.folder / "plant.json").write_text(json.dumps(PLANT_SCHEMA))
    return "plant.json"


@pytest.mark.parametrize(
    "answer, expected",
    [
        (" Straße\n", "STRASSE"),
        ("cafe\N{COMBINING ACUTE ACCENT}", "Café"),
        ("1,200", 1200),
        (2.5, "2,50"),
        (12, "$12.00"),
        ("1e3", "1 000"),
        ("15%", 0.15),
        ("2026-03-01", "2026-03-01 00:00:00"),
        (True, "Yes"),
        ("FALSE", 0),
        (None, "none"),
        ([], "None"),
        (["b", "a"], '["A", "B"]'),
        (["b", "a"], "['a', 'b']"),
        (["b", "a"], "['a' 'b']"),
        (["b, c", "a"], "a; b, c"),
        (["a, b"], "a, b"),
        ("2, 1", [1, 2]),
        ({"size": 2}, '{"Size": "2.0", "note": null}'),
        ("[unclear", "[Unclear"),
    ],
)
def test_spelling_makes_no_difference(answer, expected):
    assert is_same_answer(answer, expected)


@pytest.mark.parametrize(
    "answer, expected",
    [
        ("fern.", "fern"),
        (1, "1,000"),
        ("2.500", 2500),
        ("€5", "$5"),
        (10**19, str(10**19 + 1)),
        (None, "no"),
        (True, 2),
        (["a"], "a, b"),
        (["a", "a"], ["a", "b"]),
        ("a, b", "b, a"),
        ({"size": 2}, {"size": 2, "note": "x"}),
        ({"size": 2}, "2"),
    ],
)
def test_a_different_value_is_wrong(answer, expected):
    assert not is_same_answer(answer, expected)


def test_the_statistics_match_values_worked_out_by_hand():
    assert wilson_interval(81, 100) == pytest.approx((0.7222, 0.8749), abs=1e-4)
    assert (wilson_interval(0, 7)[0], wilson_interval(7, 7)[1]) == (0, 1)
    assert [mcnemar_p_value(*pair) for pair in ((0, 0), (5, 0), (6, 0), (1, 9))] == [1, 1 / 16, 1 / 32, 22 / 1024]


def test_one_candidate_is_scored_on_the_rows_with_a_value(ws, provider):
    replies = {"0": MockAnswer("Palm"), "1": MockAnswer("palm"), "2": MockError(400, "bad_row")}
    provider.script = lambda request: replies.get(request.prompt, MockAnswer("Fern"))
    labelled_job(ws, ["fern"] * 6 + [None, " ", "#N/A"], where="name != '5'")
    result = ws.json("compare", "job.toml", "--gold", "Kind")
    (only,) = result["candidates"]
    assert (only["name"], only["right"], only["accuracy"], result["differences"]) == ("job.toml", 2, 0.4, [])
    assert only["confusions"] == [
        {"expected": "fern", "answer": "Palm", "error_code": None, "rows": 2},
        {"expected": "fern", "answer": None, "error_code": "bad_row", "rows": 1},
    ]
    assert "40.0% (2 of 5 right" in ws.cli("compare", "job.toml", "--gold", "kind").stdout


def test_a_sample_follows_no_pattern_of_the_input_and_is_part_of_a_larger_one(ws, provider):
    provider.script = lambda request: MockAnswer("fern")
    labelled_job(ws, ["fern", "palm"] * 100)
    assert 0.2 < compare(ws, n=20).candidates[0].accuracy < 0.8
    assert compare(ws, n=25).candidates[0].requests == 5


def test_a_column_with_decimal_commas_is_read_as_one(ws, provider):
    provider.script = lambda request: MockAnswer(request.prompt)
    ws.job([{"text": "1.5", "kg": "1,5"}, {"text": "1.25", "kg": "1,250"}], prompt="{{ text }}")
    assert compare(ws, "kg").candidates[0].accuracy == 1


@pytest.mark.parametrize(
    "gold", ["kind", "Care.Light hours = known.hours", "pests.name=pests", "pests[1].name=a=b", "content=whole"]
)
def test_a_field_or_a_column_can_be_nested(ws, provider, gold):
    row = {"name": "x", "kind": "Fern", "known": {"hours": 4.0}, "pests": "mite|aphid", "a=b": "mite", "whole": PLANT}
    ws.job([row], prompt="{{ name }}", schema=use_plant_schema(ws, provider))
    assert compare(ws, gold).candidates[0].accuracy == 1


@pytest.mark.parametrize(
    "gold, message",
    [
        ("knid", 'Did you mean "kind"'),
        ("kind=kind.x", "needs rows with a value"),
        ("care.light=kind", 'Did you mean "light_hours"'),
        ("kind.x=kind", 'field "kind.x"'),
        ("name", 'gold="kind=name"'),
        (["kind"], "must be the name of a column"),
    ],
)
def test_a_mistake_in_gold_is_found_before_anything_is_sent(ws, provider, gold, message):
    labelled_job(ws, ["fern"], schema=use_plant_schema(ws, provider))
    with pytest.raises(bulkgen.JobError, match=message):
        compare(ws, gold)
    assert not provider.requests


@pytest.mark.parametrize(
    "gold, keys, is_printed",
    [
        ("kind", {"system": "It is a {{ kind }}."}, True),
        ("kind", {"prompt": "{{ row | tojson }}"}, True),
        ("kind", {"where": "kind"}, False),
        ("kind", {"group": "name", "prompt": "{% for each in rows %}{{ each.kind }}{% endfor %}"}, True),
        ("kind", {"group": "name", "prompt": "{% for each in rows %}{{ each.name }}{% endfor %}"}, False),
        ("more.kind", {"prompt": "{{ more }}"}, True),
        ("more.kind", {"prompt": "{{ more.size }}"}, False),
    ],
)
def test_a_prompt_that_prints_the_known_answer_is_warned_of(ws, gold, keys, is_printed):
    ws.job([{"name": "x", "kind": "fern", "more": {"kind": "fern", "size": 3}}], **{"prompt": "{{ name }}"} | keys)
    assert ("sees the known answer" in ws.cli("compare", "job.toml", "--gold", gold).stderr) == is_printed


def test_a_group_has_its_first_value_and_each_item_its_own(ws, provider):
    provider.script = lambda request: MockAnswer("fern")
    rows = [{"sku": "A", "kind": None}, {"sku": "B", "kind": None}, {"sku": "A", "kind": "fern"}]
    ws.job(rows, group="sku", prompt="{{ sku }}")
    assert [(each.rows, each.accuracy) for each in compare(ws).candidates] == [(1, 1)]
    pots = [{"name": "a", "kind": "fern"}, {"name": "b", "kind": "palm"}, {"name": "c"}]
    ws.job([{"sku": "A", "pots": pots}], id="sku", each={"pot": "pots"}, prompt="{{ pot.name }}")
    assert [(each.rows, each.accuracy) for each in compare(ws, "pot.kind").candidates] == [(2, 0.5)]


def test_a_step_is_scored_against_a_column_of_the_input(ws, provider):
    provider.script = lambda request: MockAnswer("fern")
    steps = {"describe": {"prompt": "{{ name }}"}, "classify": {"prompt": "Classify {{ describe }} {{ name }}"}}
    ws.job([{"id": "A", "name": "a", "kind": "fern"}, {"id": "B", "name": "b", "kind": "palm"}], steps=steps)
    ws.cli("run", "job.toml", "--step", "describe")
    assert compare(ws, step="classify").candidates[0].accuracy == 0.5


def test_the_samples_of_one_row_count_once_in_the_test_of_a_difference(ws, provider):
    provider.script = lambda request: MockAnswer("fern" if request.body["model"] == MODEL else "palm")
    labelled_job(ws, ["fern"] * 2, samples=4)
    (difference,) = compare(ws, model=[QUICK, MODEL]).differences
    assert (difference.better, difference.wins, difference.losses, difference.within_chance) == (MODEL, 2, 0, True)


def test_rows_that_a_stop_left_pending_are_not_scored(ws, provider):
    provider.script = lambda request: MockAnswer("fern", usage={"prompt_tokens": 10, "completion_tokens": 990})
    labelled_job(ws, ["fern"] * 3, params={"max_tokens": 990})
    result = compare(ws, model=[MODEL, QUICK, "third"], token_budget=4500)
    assert [(each.pending, each.accuracy) for each in result.candidates] == [(0, 1), (2, 1), (3, None)]
    assert [(each.wins, each.losses) for each in result.differences] == [(0, 0)]


@pytest.mark.parametrize("step", [None, "classify"])
def test_a_candidate_is_not_scored_on_the_kept_answers_of_another(ws, provider, step):
    provider.script = lambda request: MockAnswer("fern" if request.body["model"] == MODEL else "palm")
    keys = {"prompt": "{{ name }}", "on_change": "keep"}
    ws.job([{"id": "A", "name": "a", "kind": "fern"}], **({"steps": {step: keys}} if step else keys))
    ws.run()
    result = compare(ws, model=[MODEL, QUICK], **({"step": step} if step else {}))
    assert [(each.accuracy, each.requests) for each in result.candidates] == [(1, 0), (0, 1)]
    assert ws.run().requests == 0


def test_rows_that_a_run_has_kept_from_an_earlier_prompt_are_not_scored(ws, provider):
    labelled_job(ws, ["fern"])
    ws.run()
    labelled_job(ws, ["fern"], system="Be brief.", on_change="keep")
    ws.run()
    assert "kept from an earlier prompt" in ws.cli("compare", "job.toml", "--gold", "kind", code=2).stderr


def test_an_editors_text_is_not_scored(ws, provider):
    provider.script = lambda request: MockAnswer("palm")
    labelled_job(ws, ["fern"] * 3)
    ws.run()
    ws.cli("review", "job.toml", "sheet.csv")
    sheet = ws.folder / "sheet.csv"
    sheet.write_text(sheet.read_text().replace("palm", "fern", 1))
    ws.cli("apply", "job.toml", "sheet.csv")
    result = ws.cli("compare", "job.toml", "--gold", "kind")
    assert "(0 of 2 right" in result.stdout and "leaves out 1 row" in result.stderr
    assert "(0 of 3 right" in ws.cli("compare", "job.toml", "--gold", "kind", "--output", "trial.parquet").stdout


def test_the_page_ranks_the_candidates_and_shows_the_wrong_rows_first(ws, provider, page):
    def script(request):
        is_wrong = int(request.prompt) >= (3 if request.body["model"] == QUICK else 9)
        return MockAnswer(UNSAFE_HTML if is_wrong else "fern")

    provider.script = script
    labelled_job(ws, ["fern"] * 9 + ["palm" + UNSAFE_HTML], prices=TWO_PRICES)
    # The two intervals overlap, but the test is of the same rows.
    assert not compare(ws, model=[QUICK, MODEL]).differences[0].within_chance
    assert "within chance" not in (ws.folder / "page.html").read_text().lower()
    visit(page, ws.folder / "page.html")
    assert visible_row_ids(page) == [f"P{number}" for number in (9, 3, 4, 5, 6, 7, 8, 0, 1, 2)]
    assert page.locator(".rank b").all_inner_texts() == ["90.0%", "30.0%"]
    best, cheap = (marker.bounding_box() for marker in page.locator(".scatter .marker").all())
    assert best["x"] > cheap["x"] and best["y"] < cheap["y"]
    assert page.locator(".confusions td").all_inner_texts()[:3] == ["fern", UNSAFE_HTML, "6"]
    assert page.locator(".row").nth(1).locator("h4 .tag").all_inner_texts() == ["wrong", "right"]
    page.select_option("#filter", "candidates differ")
    assert len(visible_row_ids(page)) == 6
