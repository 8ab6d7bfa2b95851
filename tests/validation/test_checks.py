"""Tests for `[checks]` as a part of a job. The rules themselves have their own tests."""

import json
import tomllib

import pydantic
import pytest
from provider import MockAnswer, MockError, make_tool_call
from workspace import prompt_rows

import bulkgen

BICYCLE = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "kind": {"type": ["string", "null"]},
        "gears": {"type": "integer"},
        "parts": {"type": "array", "items": {"$ref": "#/$defs/part"}},
    },
    "$defs": {"part": {"type": "object", "properties": {"label": {"type": "string"}, "code": {"type": "string"}}}},
}
NO_REPAIRS = {"repairs": 0}


def answer_with(provider, *texts):
    """Answer each prompt with these texts in turn, and then with the last one again."""
    provider.script = lambda request: MockAnswer(texts[min(request.occurrence, len(texts)) - 1])


def run_bicycle(ws, checks, **fields):
    """Run one row whose answer has these fields, and return the row of the output."""
    answer_with(ws.provider, json.dumps(fields))
    ws.write("schema.json", json.dumps(BICYCLE))
    ws.job([{"prompt": "a tourer with 21 gears"}], schema="schema.json", checks=checks, limits=NO_REPAIRS)
    ws.run()
    return ws.rows()[0]


@pytest.mark.parametrize(
    ("checks", "message"),
    [
        ({"max_word": 3}, '[checks] has no rule "max_word". Did you mean "max_words"?'),
        ({"repairs": 3}, '"repairs" belongs under [limits]'),
        ({"max_length": "70"}, "[checks] max_length must be a whole number"),
        ({"max_length": True}, "[checks] max_length must be a whole number"),
        ({"numbers": "false"}, "[checks] numbers has false in quotes"),
        ({"forbid": [["a"]]}, "[checks] forbid must be a list"),
        ({"forbid": {"a": 1}}, 'has no rule "a"'),
        ({"forbid": "words.txt"}, '{% include "words.txt" %}'),
        ({"forbid": '{% include "lost.txt" %}'}, '[checks] forbid includes "lost.txt"'),
        ({"require": ["{{ prompt"]}, "[checks] require is not valid Jinja"),
        ({"require": ["{{ 1 / 0 }}"]}, "[checks] require cannot be worked out"),
        ({"require": ["{{ promt }}"]}, '[checks] require uses "promt"'),
        ({"one_of": []}, "[checks] one_of: the list is empty"),
        ({"markup": ["{{ prompt }}"]}, "Line 1, [checks] markup: "),
        ({"min_words": 9, "max_words": 3}, "[checks] min_words is 9, and max_words is 3"),
        ({"name": {"max_length": 3}}, "[checks.name] names a field of the schema, and the job has no schema"),
        ("numbers", "checks must be a table"),
    ],
)
def test_a_mistake_in_the_table_is_named_before_anything_is_sent(ws, checks, message):
    ws.write("words.txt", "cheap\n")
    ws.job(prompt_rows(1), checks=checks)
    assert message in ws.refusal()


def test_a_field_must_be_in_the_schema_at_any_depth(ws):
    ws.job(prompt_rows(1))
    message = ws.refusal(schema=BICYCLE, checks={"parts": {"lable": {"max_length": 3}}})
    assert '[checks.parts.lable]: the schema has no field "lable". Did you mean "label"?' in message


def test_one_repair_names_every_problem_and_so_does_the_failure(ws, provider, maybe_lose_journal):
    answer_with(provider, "A cheap bell, 9 cm wide.")
    checks = {"numbers": True, "forbid": ["cheap", "{{ rival }}"], "require": ["bell"]}
    ws.job([{"prompt": "bell", "rival": "wide"}], checks=checks, limits={"repairs": 1})
    summary = ws.run()
    for message in (provider.requests[-1].messages[-1]["content"], ws.column("error_message")[0]):
        assert all(word in message for word in ("numbers: ", "9", "forbid: ", "cheap", "wide"))
        assert "require" not in message
    assert (summary.requests, summary.failed_checks) == (2, {"numbers": 1, "forbid": 1})
    maybe_lose_journal()
    assert (ws.run().requests, ws.status().failed_checks) == (0, summary.failed_checks)


def test_the_summary_and_the_report_show_the_failed_checks(ws):
    ws.job(prompt_rows(2), checks={"max_words": 1}, limits=NO_REPAIRS)
    assert "max_words fails 2 rows" in ws.cli("run", "job.toml", code=3).stdout
    assert "<b>max_words</b> fails 2 rows" in ws.open_job().report("page.html").read_text()


def test_a_row_that_waits_for_its_repair_counts_and_a_repaired_one_does_not(ws, provider):
    provider.script = lambda request: MockAnswer("Too many words") if request.occurrence == 1 else MockError(402)
    ws.job(prompt_rows(1), checks={"max_words": 1})
    assert ws.run().failed_checks == {"max_words": 1}
    answer_with(provider, "Short")
    assert ws.run().failed_checks == {}


def test_rules_at_the_top_reach_nested_values_unless_a_field_turns_them_off(ws):
    checks = {"numbers": True, "parts": {"code": {"numbers": False}, "label": {"max_length": 6}}}
    parts = [{"label": "chain", "code": "X500"}, {"label": "2 mudguards", "code": "77"}]
    problems = run_bicycle(ws, checks, name="Tourer 21", gears=18, parts=parts)["error_message"].splitlines()
    assert [line.partition(": The")[0] for line in problems] == [
        "numbers: In gears",
        "numbers: In parts[1].label",
        "parts.label.max_length: In parts[1].label",
    ]


def test_other_rules_at_the_top_test_the_joined_strings_and_a_null_field_passes(ws):
    checks = {"require": ["tourer bell"], "kind": {"min_length": 3}, "gears": {"one_of": [18, 21]}}
    row = run_bicycle(ws, checks, name="Tourer", kind=None, gears=21, parts=[{"label": "bell"}])
    assert row["status"] == "ok"


def test_a_corrected_field_reaches_its_column(ws):
    row = run_bicycle(ws, {"kind": {"one_of": ["Road", "City"]}}, name="road", kind="road.")
    assert (row["name"], row["kind"], json.loads(row["content"])["kind"]) == ("road", "Road", "Road")


def test_a_correction_that_the_schema_forbids_is_not_published(ws, provider):
    answer_with(provider, '{"kind": "road"}')
    ws.job(prompt_rows(1), limits=NO_REPAIRS)
    schema = {"type": "object", "properties": {"kind": {"type": "string", "pattern": "^[a-z]+$"}}}
    assert ws.run(schema=schema, checks={"kind": {"one_of": ["Road"]}}).errors == {"invalid_output": 1}


def test_the_python_check_sees_the_corrections_of_a_pydantic_answer(ws, provider):
    class Bicycle(pydantic.BaseModel):
        items: list[str]

    def check(row, answer):
        return None if answer.items == answer["items"] == ["Bell"] else "It was not corrected."

    answer_with(provider, '{"items": ["BELL"]}')
    ws.job(prompt_rows(1), limits=NO_REPAIRS)
    assert ws.run(schema=Bicycle, check=check, checks={"items": {"one_of": ("Bell",)}, "forbid": {"horn"}}).ok == 1


def test_a_new_spelling_in_one_of_corrects_stored_answers_for_free(ws, provider, maybe_lose_journal):
    answer_with(provider, "road bike.")
    ws.job(prompt_rows(1))
    ws.run()
    for spelling in ("Road Bike", "ROAD BIKE"):
        maybe_lose_journal()
        assert (ws.run(checks={"one_of": [spelling]}).requests, ws.column("content")) == (0, [spelling])


@pytest.mark.parametrize("source", ['{% include "words.txt" %}', ['{% include "words.txt" %}', "{{ id }}"]])
def test_a_changed_file_sends_back_only_the_answers_that_now_fail(ws, provider, source):
    provider.script = lambda request: MockAnswer("Mended") if request.occurrence > 1 else None
    ws.write("words.txt", "cheap\n\n")
    ws.job(prompt_rows(3), checks={"forbid": source})
    ws.run()
    ws.write("words.txt", "cheap\ntopic 1\n")
    assert (ws.run().requests, ws.column("content")) == (1, ["About topic 0", "Mended", "About topic 2"])
    with pytest.raises(bulkgen.JobError, match=r"words\.txt"):
        ws.open_job().review("words.txt")


@pytest.mark.parametrize("has_ids", [True, False])
def test_a_change_to_a_column_that_only_a_check_reads_tests_the_answer_again(ws, provider, has_ids):
    def write_input(*words):
        ids = [{"id": f"r{index}"} if has_ids else {} for index in range(len(words))]
        ws.input([row_id | {"prompt": "same", "word": word} for row_id, word in zip(ids, words, strict=True)])

    provider.script = lambda request: MockAnswer("bell" if len(request.messages) == 1 else "horn")
    write_input("bell", "bell", "horn")
    ws.job(checks={"require": ["{{ word }}"]}, limits={"repairs": 1})
    ws.run()
    write_input("bell", "horn", "horn", "horn")
    assert (ws.run().requests, ws.column("content")) == (3, ["bell", "horn", "horn", "horn"])


def test_a_changed_file_that_a_row_names_tests_the_answer_again(ws):
    ws.write("q0.txt", "cheap")
    ws.job(prompt_rows(1), checks={"forbid": '{% include id ~ ".txt" %}'}, limits=NO_REPAIRS)
    assert ws.run().ok == 1
    ws.write("q0.txt", "topic")
    assert ws.run().failed_checks == {"forbid": 1}


def test_a_changed_table_tests_the_answers_again(ws):
    ws.write("terms.csv", "word,translation\ntopic,about\n")
    checks = {"require": "{% for term in terms if term.word in prompt %}{{ term.translation }}\n{% endfor %}"}
    ws.job(prompt_rows(1), data={"terms": "terms.csv"}, checks=checks, limits=NO_REPAIRS)
    assert ws.run().ok == 1
    ws.write("terms.csv", "word,translation\ntopic,sujet\n")
    assert ws.run().failed_checks == {"require": 1}


def test_a_template_that_fails_for_a_row_makes_it_invalid_unless_it_is_skipped(ws):
    rows = [{"prompt": "a", "parts": parts} for parts in (0, 1, -1)]
    ws.job(rows, where="parts >= 0", checks={"forbid": ["{{ 1 // (parts * parts + parts) }}"]})
    ws.run()
    assert ws.columns("status", "error_code") == [("failed", "invalid_input"), ("ok", None), ("skipped", None)]


def test_numbers_may_come_from_a_tool_even_after_its_result_is_lost(ws, provider, maybe_lose_journal):
    def weigh():
        """Return the weight."""
        return "12 kg"

    def script(request):
        if request.occurrence == 1:
            return MockAnswer(tool_calls=[make_tool_call("c", "weigh", "{}")], finish_reason="tool_calls")
        return MockAnswer("It weighs 12 kg." if request.prompt == "right" else "It weighs 13 kg.")

    provider.script = script
    ws.job([{"prompt": "right"}, {"prompt": "wrong"}], limits=NO_REPAIRS)
    ws.run(tools=[weigh], checks={"numbers": True})
    maybe_lose_journal()
    summary = ws.run(tools=[weigh], checks={"numbers": True, "max_length": 99})
    assert (ws.column("content"), summary.failed_checks) == (["It weighs 12 kg.", None], {"numbers": 1})


def test_a_number_in_a_repair_message_is_no_source(ws, provider):
    answer_with(provider, "It has 36 spokes.")
    ws.job([{"prompt": "wheel"}], checks={"numbers": True})
    assert ws.run().failed_checks == {"numbers": 1}


def test_a_stale_text_is_tested_against_the_request_that_it_answered(ws, provider, maybe_lose_journal):
    ws.job([{"id": "a", "prompt": "26 inches"}], checks={"numbers": True})
    ws.run()
    maybe_lose_journal()
    provider.script = lambda request: MockError(402)
    ws.input([{"id": "a", "prompt": "28 inches"}])
    ws.run()
    assert ws.columns("content", "stale") == [("About 26 inches", True)]


def test_rows_that_share_an_answer_share_a_repair_that_all_of_them_need(ws, provider):
    answer_with(provider, "A cheap bell.", "A bell.", "A horn.")
    rows = [{"prompt": "same", "word": word} for word in ("bell", "bell", "horn")]
    ws.job(rows, dedupe=True, checks={"forbid": ["cheap"], "require": ["{{ word }}"]})
    assert (ws.run().requests, ws.column("content")) == (3, ["A bell.", "A bell.", "A horn."])


def test_a_shared_answer_that_fails_counts_for_each_row(ws):
    ws.job([{"prompt": "same"}] * 3, dedupe=True, checks={"max_words": 1}, limits={"repairs": 1})
    summary = ws.run()
    assert (summary.requests, summary.failed_checks) == (2, {"max_words": 3})


def test_a_failed_row_is_tried_again_when_its_own_rule_changes(ws, provider, maybe_lose_journal):
    answer_with(provider, "bell", "bell", "horn")
    ws.job([{"id": "a", "prompt": "p", "word": "hron"}], checks={"require": ["{{ word }}"]}, limits={"repairs": 1})
    assert ws.run().failed == 1
    maybe_lose_journal()
    ws.input([{"id": "a", "prompt": "p", "word": "horn"}])
    assert (ws.run().requests, ws.column("content")) == (1, ["horn"])


def test_numbers_from_the_prompt_of_a_retry_stay_valid(ws, maybe_lose_journal):
    ws.job([{"id": "a"}], prompt="A wheel", checks={"numbers": True})
    ws.run()
    ws.retry(ids=["a"], prompt="A wheel with 36 spokes")
    maybe_lose_journal()
    assert ws.run(checks={"numbers": True, "max_length": 99}).requests == 0
    assert ws.column("content") == ["About A wheel with 36 spokes"]


def test_chatter_fails_in_a_job_that_fills_unless_the_job_allows_it(ws, provider):
    answer_with(provider, "Certainly! Here is your product description:\nA brass bell.")
    ws.job(prompt_rows(1), fill={"text": "{{ content }}"}, limits=NO_REPAIRS)
    assert ws.run().failed_checks == {"no_chatter": 1}
    summary = ws.run(checks={"no_chatter": False})
    assert (summary.ok, summary.requests) == (1, 0)


def test_the_default_rule_does_not_send_failed_rows_again(ws):
    ws.job(prompt_rows(1))
    assert ws.run(schema=BICYCLE).failed == 1
    assert ws.run(schema=BICYCLE, fill={"text": "{{ content }}"}).requests == 0


def test_an_edit_must_pass_the_checks_of_its_row(ws):
    ws.write("terms.csv", "word\nbell\n")
    checks = {"require": ["{{ id }}", "{{ terms[0].word }}"], "numbers": True}
    ws.job(prompt_rows(2), data={"terms": "terms.csv"}, checks=checks, limits=NO_REPAIRS)
    ws.run()
    result = ws.decide(q0={"content": "A q0 bell for 9 euros"}, q1={"content": "A q0 bell"})
    assert (result.edited, [problem.id for problem in result.problems]) == (1, ["q1"])
    assert (ws.run().requests, ws.column("content")) == (0, ["A q0 bell for 9 euros", None])


VARIANTS = [{"name": name, "colour": colour} for name in ("bell", "horn", "lamp") for colour in ("red", "blue")]
EVERY_COLOUR = "{% for variant in rows %}{{ variant.colour }}\n{% endfor %}"


@pytest.mark.parametrize("template", [EVERY_COLOUR, '{% include name ~ ".txt" %}'])
def test_an_editors_text_must_pass_a_check_of_its_groups_rows(ws, template, maybe_lose_journal):
    for name in ("bell", "horn", "lamp"):
        ws.write(f"{name}.txt", EVERY_COLOUR)
    keys = {"group": "name", "each": {"lang": ["en"]}, "prompt": "{{ name }}"}
    ws.job(VARIANTS, checks={"require": template}, limits=NO_REPAIRS, **keys)
    ws.run()
    maybe_lose_journal()
    edits = {"bell/en": "approve", "horn/en": {"content": "A red horn"}, "lamp/en": {"content": "Red or blue"}}
    assert ws.decide(**edits).invalid == 2 and ws.column("content") == [None, None, "Red or blue"]


@pytest.mark.parametrize("is_gone", [False, True])
def test_an_edit_that_needs_the_input_waits_until_that_is_the_last_runs(ws, is_gone):
    ws.job(VARIANTS, group="name", prompt="{{ name }}", checks={"require": EVERY_COLOUR}, limits=NO_REPAIRS)
    ws.run()
    ws.input(VARIANTS[:3])
    if is_gone:
        (ws.folder / "in.jsonl").unlink()
    result = ws.decide(bell="reject", horn={"content": "Red or blue"})
    assert (result.rejected, result.invalid) == (1, 1) and "apply the sheet again" in result.problems[0].reason
    ws.input(VARIANTS)
    assert ws.apply().edited == 1


def test_init_writes_checks(ws):
    ws.input(prompt_rows(1))
    assert tomllib.loads(ws.cli("init", "in.jsonl").stdout)["checks"] == {"numbers": True, "no_chatter": True}
