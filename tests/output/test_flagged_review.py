"""Tests review by exception: flagged rows, failed rows in the sheet, and the options that choose a sheet's rows."""

import json

import pytest
from browser import UNSAFE_HTML, visit
from judges import WriterAndJudge, give_verdict, judge_table, judged_text
from provider import MockAnswer
from workspace import product_rows

from bulkgen.errors import JobError

BAD = "A weed."
CUT_OFF = MockAnswer("It grows in", finish_reason="length")
REFUSED = MockAnswer("Not this one.", finish_reason="content_filter")
CHECK = "def check(row, answer):\n    return 'Be kind.' if 'weed' in str(answer) else None\n"


def run_job(ws, replies, rows=3, repairs=0, **keys):
    """Run a job that gets these replies, by prompt, and numbered ones otherwise. The dict may be changed later."""

    def reply(request):
        answer = replies.get(request.messages[0]["content"], f"Text {request.number}")
        return MockAnswer(answer) if isinstance(answer, str) else answer

    ws.provider.script = reply
    ws.write("rules.py", CHECK)
    defaults = {"id": "sku", "prompt": "{{ name }}", "review": "flagged", "check": "rules.py:check"}
    ws.job(product_rows(rows), limits={"repairs": repairs, "concurrency": 1}, **defaults | keys)
    return ws.run()


def list_ids(ws, **options):
    ws.open_job().review("listed.csv", **options)
    return [line["id"] for line in ws.table("listed.csv")]


def test_a_text_that_fails_its_repairs_waits_and_is_not_bought_again(ws, provider, maybe_lose_journal):
    summary = run_job(ws, {"plant 1": BAD}, repairs=1)
    assert (summary.ok, summary.waiting, summary.failed, summary.exit_code) == (2, 1, 0, 0)
    maybe_lose_journal()
    assert (ws.plan().unchanged, ws.run().requests, ws.retry().requests) == (3, 0, 0)
    assert ws.columns("status", "content", "draft")[1] == ("waiting", None, BAD)
    assert [(line["id"], line["content"], line["problems"]) for line in ws.review()] == [("P1", BAD, "Be kind.")]
    assert ws.open_job().show("P1").error_message == "Be kind."


@pytest.mark.parametrize(
    ("keys", "fault", "advice"),
    [
        ({"checks": {"numbers": True}}, 'not in the given data: "45".', "Use only the given numbers"),
        ({"checks": {"no_chatter": True}}, 'talks about the task: "Sure!".', "Reply with the finished text"),
        ({"schema": "schema.json"}, "The answer is not JSON.", "Reply with JSON"),
    ],
)
def test_only_the_model_is_told_how_to_reply(ws, provider, maybe_lose_journal, keys, fault, advice):
    ws.write("schema.json", '{"type": "object", "properties": {"title": {"type": "string"}}}')
    run_job(ws, {"plant 0": "Sure! It is 45 cm tall."}, rows=1, repairs=1, **keys)
    assert f"{fault} {advice}" in provider.requests[1].messages[-1]["content"]
    maybe_lose_journal()
    assert ws.review()[0]["problems"].endswith(fault)
    assert advice not in ws.review("page.html").read_text()


def test_a_kill_neither_publishes_a_flagged_text_nor_buys_it_again(ws, provider):
    models = WriterAndJudge(provider)
    models.boasts = {"plant 0 #1"}

    def kill_at_the_last_verdict(request):
        if judged_text(request) == "plant 2 #1":
            process.kill()
        return give_verdict(request)

    models.judge = kill_at_the_last_verdict
    keys = {"id": "sku", "prompt": "{{ name }}", "review": "flagged", "checks": {"forbid": ["plant 1"]}}
    ws.job(product_rows(3), judge=judge_table(), limits={"repairs": 0, "concurrency": 1}, **keys)
    process = ws.start("run", "job.toml")
    assert process.wait(60) == -9
    models.judge = give_verdict
    assert ws.run().requests == 1
    assert ws.columns("content", "draft") == [(None, "plant 0 #1 magic"), (None, "plant 1 #1"), ("plant 2 #1", None)]
    assert [line["id"] for line in ws.review()] == ["P0", "P1"]


def test_apply_without_the_job_file_does_not_skip_its_checks(ws, maybe_lose_journal):
    run_job(ws, {"plant 1": BAD}, check=None, checks={"forbid": ["weed"]})
    maybe_lose_journal()
    ws.review()
    ws.write("sheet.csv", (ws.folder / "sheet.csv").read_bytes().replace(BAD.encode(), b"A fine weed."))
    with pytest.raises(JobError, match="had checks"):
        ws.open_job("in.jsonl", output="out.parquet").apply("sheet.csv")
    assert ws.open_job("in.jsonl", output="out.parquet", checks={"forbid": ["weed"]}).apply("sheet.csv").problems
    assert ws.column("content")[1] is None


def test_a_preview_shows_the_text_that_failed(ws):
    ws.provider.script = lambda request: MockAnswer(BAD)
    ws.job(product_rows(1), id="sku", prompt="{{ name }}", checks={"forbid": ["weed"]})
    (row,) = ws.preview().rows
    assert (row.status, row.content, row.failed_text) == ("failed", None, BAD)
    assert f"The model said: {BAD}" in ws.cli("preview", "job.toml", "--output", "other.parquet", code=3).stdout


@pytest.mark.parametrize("selection", [{"ids": ["P1"]}, {"codes": ["invalid_output"]}])
def test_a_retry_sends_a_flagged_row_that_it_names(ws, selection):
    replies = {"plant 1": BAD}
    run_job(ws, replies)
    replies.clear()
    assert ws.retry(**selection).requests == 1
    assert ws.column("status") == ["ok"] * 3


def test_flags_without_repairs_do_not_stop_a_run_or_count_as_changes(ws):
    replies = {f"plant {n}": BAD for n in range(110)}
    assert run_job(ws, replies, rows=110).waiting == 110
    assert run_job(ws, {}, rows=110, prompt="Praise {{ name }}").ok == 110


def test_a_flagged_row_fails_once_review_is_removed(ws):
    run_job(ws, {"plant 1": BAD})
    summary = run_job(ws, {}, review=None)
    assert (summary.failed, summary.requests) == (1, 0)


@pytest.mark.parametrize("review", [None, "optional", "flagged", "required"])
def test_failed_texts_come_first_and_an_editor_can_replace_them(ws, review, maybe_lose_journal):
    run_job(ws, {"plant 1": CUT_OFF, "plant 2": REFUSED, "plant 3": BAD}, rows=4, review=review)
    maybe_lose_journal()
    lines = [(line["name"], line["content"], bool(line["problems"])) for line in ws.review()]
    assert lines[:3] == [("plant 1", CUT_OFF.text, True), ("plant 2", REFUSED.text, True), ("plant 3", BAD, True)]
    assert lines[3:] == ([] if review == "flagged" else [("plant 0", "Text 1", False)])
    problems = ws.decide(P1="approve", P2="approve", P3="approve").problems
    assert [problem.kind for problem in problems] == ["invalid"] * 3
    assert "Be kind." in problems[2].reason
    assert ws.decide(**{f"P{n}": {"content": f"Edit {n}"} for n in (1, 2, 3)}).edited == 3
    maybe_lose_journal()
    repeated = ws.apply()
    assert (repeated.edited, repeated.problems, ws.run().requests) == (0, [], 0)
    assert ws.columns("status", "content")[1:] == [("ok", f"Edit {n}") for n in (1, 2, 3)]


def test_an_editor_overrules_only_the_rules_that_can_be_wrong(ws, provider, maybe_lose_journal):
    replies = {"plant 0": "Grows to 9 m.", "plant 1": "A cheap 9 m fern.", "plant 2": "A 9 m weed."}
    replies |= {"plant 3": "Grows to 9 m too.", "plant 4": "Also 9 m."}
    run_job(ws, replies, rows=5, checks={"numbers": True, "forbid": ["cheap"]})
    maybe_lose_journal()
    applied = ws.decide(P0="approve", P1="approve", P2="approve", P3={"content": "8 m."}, P4={"content": "So cheap."})
    assert [problem.id for problem in applied.problems] == ["P1", "P2", "P4"]
    assert "numbers" not in applied.problems[0].reason
    expected = ["Grows to 9 m.", None, None, "8 m.", None]
    assert ws.column("content") == expected
    maybe_lose_journal()
    assert (ws.apply().approved, ws.run().requests) == (0, 0)
    assert ws.column("content") == expected
    assert ws.status().failed_checks == {"numbers": 3, "forbid": 1}


def test_a_new_rule_passes_over_an_approved_text_unless_it_binds_editors(ws, maybe_lose_journal):
    run_job(ws, {"plant 0": "A 9 m fern.", "plant 1": "A 9 m palm."}, rows=2, review=None)
    run_job(ws, {}, rows=2)
    ws.decide(P0="approve")
    maybe_lose_journal()
    ws.run(checks={"numbers": True})
    assert ws.column("status") == ["ok", "waiting"]
    assert ws.run(checks={"numbers": True, "forbid": ["fern"]}).requests == 0
    assert ws.column("status") == ["waiting", "waiting"]
    ws.run(checks={"numbers": True})
    assert ws.column("status") == ["ok", "waiting"]


def test_an_approval_overrules_for_every_row_that_shares_the_text_now_or_later(ws, maybe_lose_journal):
    keys = {"prompt": "{{ notes }}", "dedupe": True, "checks": {"numbers": True}}
    run_job(ws, {"hardy": "Grows to 9 m."}, rows=2, **keys)
    maybe_lose_journal()
    assert ws.decide(P0="approve").ok == 2
    maybe_lose_journal()
    assert run_job(ws, {}, rows=3, **keys).requests == 0
    assert ws.column("content") == ["Grows to 9 m."] * 3


@pytest.mark.parametrize("dedupe", [False, True])
def test_an_editor_overrules_the_judge(ws, provider, dedupe, maybe_lose_journal):
    models = WriterAndJudge(provider)
    models.boasts = {"hardy #1", "hardy #2"}
    keys = {"id": "sku", "prompt": "{{ notes }}", "review": "flagged", "limits": {"repairs": 0}}
    ws.job(product_rows(2), judge=judge_table(), dedupe=dedupe, **keys)
    assert ws.run().failed_checks == {"judge": 2}
    maybe_lose_journal()
    assert [line["problems"] for line in ws.review()] == ["judge: It says magic."] * (1 if dedupe else 2)
    assert ws.decide(P0="approve", P1={"content": "More magic."}).ok == 2
    maybe_lose_journal()
    summary = ws.run(judge=judge_table("hardy"))
    assert (summary.ok, summary.requests, summary.failed_checks) == (2, 0, {})


def test_a_batch_flags_its_answers_too(ws, batches):
    batches.script = lambda request: MockAnswer("Grows to 9 m." if request.prompt == "plant 1" else "Green.")
    ws.batch_job(
        product_rows(2), {"repairs": 0}, id="sku", prompt="{{ name }}", review="flagged", checks={"numbers": True}
    )
    assert ws.run().waiting == 1
    assert ws.decide(P1="approve").ok == 2
    assert ws.run().requests == 0


def test_a_flagged_text_reaches_neither_a_filled_file_nor_a_later_job_until_it_is_approved(ws, provider):
    run_job(ws, {"plant 0": "Grows to 9 m."}, rows=1, checks={"numbers": True}, fill={"notes": "{{ content }}"})
    ws.job(name="next.toml", input="out.parquet", output="next.parquet", prompt="Shorten {{ content }}")
    assert "9 m" not in ws.fill()
    assert ws.run("next.toml").requests == 0
    ws.decide(P0="approve")
    assert "9 m" in ws.fill()
    assert ws.run("next.toml").requests == 1


@pytest.mark.parametrize("reply", [BAD, CUT_OFF, REFUSED])
def test_rejecting_a_failed_text_buys_another_and_keeps_the_published_one(ws, provider, reply, maybe_lose_journal):
    run_job(ws, {}, rows=1)
    replies = {"New plant 0": reply}
    run_job(ws, replies, rows=1, prompt="New {{ name }}")
    assert ws.review()[0]["replaces"] == "Text 1"
    assert ws.decide(P0={"decision": "reject", "note": "Try again."}).rejected == 1
    maybe_lose_journal()
    ws.run(limit=0)
    assert ws.columns("status", "content", "stale") == [("pending", "Text 1", True)]
    replies.clear()
    ws.run()
    assert "Try again." in provider.requests[2].messages[-1]["content"]
    assert ws.column("content") == ["Text 3"]


def test_a_line_still_applies_to_the_published_text_after_its_row_has_failed(ws):
    run_job(ws, {}, rows=1, review="optional")
    (line,) = ws.review()
    run_job(ws, {"New plant 0": BAD}, rows=1, review="optional", prompt="New {{ name }}")
    assert ws.apply([line | {"decision": "reject"}]).rejected == 1
    assert ws.column("content") == [None]


def test_a_note_on_a_failed_text_comes_back(ws, maybe_lose_journal):
    run_job(ws, {"plant 0": REFUSED}, rows=1)
    assert ws.decide(P0={"note": "Ask the buyer."}).noted == 1
    maybe_lose_journal()
    assert ws.run().requests == 0
    assert [line["note"] for line in ws.review()] == ["Ask the buyer."]


def test_undo_takes_back_a_flagged_draft(ws):
    run_job(ws, {}, rows=1)
    run_job(ws, {"New plant 0": BAD}, rows=1, prompt="New {{ name }}")
    ws.undo()
    assert ws.columns("status", "content", "draft") == [("pending", "Text 1", None)]
    assert run_job(ws, {}, rows=1).requests == 0
    assert ws.columns("status", "stale") == [("ok", False)]


def test_prune_keeps_the_texts_that_a_sheet_lists(ws):
    run_job(ws, {"plant 0": BAD, "plant 1": REFUSED})
    ws.prune()
    assert [line["content"] for line in ws.review()] == [BAD, REFUSED.text]


@pytest.mark.parametrize("reply", [BAD, REFUSED])
def test_rows_that_share_a_failed_text_share_its_line_and_its_edit(ws, reply):
    run_job(ws, {"hardy": reply}, prompt="{{ notes }}", dedupe=True)
    assert list_ids(ws) == ["P0"]
    ws.decide(P0={"content": "Edited."})
    assert ws.column("content") == ["Edited."] * 3


@pytest.mark.parametrize("reply", ['{"title": "Fern", "height": "12", "extra": 1}', '{"title": "Fe'])
def test_an_edit_mends_what_the_cells_of_a_failed_answer_do_not_show(ws, reply):
    properties = {"title": {"type": "string"}, "height": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": ["height"], "additionalProperties": False}
    run_job(ws, {"plant 0": reply}, rows=1, schema=schema)
    assert ws.decide(P0="approve").invalid == 1
    assert ws.decide(P0={"title": "A fern", "height": "12"}).edited == 1
    assert json.loads(ws.column("content")[0]) == {"title": "A fern", "height": 12}


def test_an_input_column_named_problems_keeps_a_column_of_its_own(ws):
    run_job(ws, {"plant 0": BAD}, rows=1)
    ws.input(product_rows(1, problems="aphids"))
    ws.run(prompt="{{ name }}{{ problems[:0] }}")
    (line,) = ws.review()
    assert (line["input_problems"], line["problems"]) == ("aphids", "Be kind.")


def test_sample_limit_and_where_choose_the_rows(ws):
    run_job(ws, {"plant 2": BAD, "plant 4": BAD}, rows=6)
    ws.decide(P0="approve", P1={"content": "Edited."})
    assert list_ids(ws) == ["P2", "P4"]
    assert list_ids(ws, sample=9) == ["P2", "P4", "P3", "P5"]
    assert list_ids(ws, sample=9, limit=3)[2:] in (["P3"], ["P5"])
    assert list_ids(ws, all=True, limit=3) == ["P2", "P4", "P0"]
    assert list_ids(ws, sample=9, where="Stock > 3") == ["P4", "P5"]
    assert list_ids(ws, where="id == 'P4' and row['notes']", limit=1) == ["P4"]
    ws.cli("review", "out.parquet", "cli.csv", "--sample", 1, "--limit", 5, "--where", "stock < 4")
    assert [line["name"] for line in ws.table("cli.csv")] == ["plant 2", "plant 3"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "stok > 1"}, 'Did you mean "stock"'),
        ({"where": "stock = 1"}, "Compare with =="),
        ({"where": "1 / stock"}, "In row P0"),
        ({"where": True}, "must be an expression"),
        ({"limit": 0}, "whole number"),
        ({"sample": "all"}, "whole number"),
    ],
)
def test_a_bad_option_is_named_and_writes_nothing(ws, options, message):
    run_job(ws, {}, rows=1)
    with pytest.raises(JobError, match=message):
        list_ids(ws, **options)
    assert not (ws.folder / "listed.csv").exists()


def test_the_page_shows_problems_as_text_and_does_not_approve_them_with_the_rest(ws, page):
    run_job(ws, {"plant 1": BAD}, review="optional")
    ws.write("rules.py", CHECK.replace("'Be kind.'", repr(UNSAFE_HTML)))
    ws.run()
    visit(page, ws.review("review.html"))
    assert page.text_content(".row:first-child .problems li") == UNSAFE_HTML
    page.click("#approve-all")
    assert page.inner_text("#tally").startswith("1 undecided, 2 approved")
