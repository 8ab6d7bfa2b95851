"""Tests how an editor's decisions affect rows, later runs and costs."""

import threading
from unittest import mock

import pytest
from provider import MockAnswer
from stored import unpack_small_job
from workspace import product_rows, wait_for

from bulkgen.errors import JobError, LockedError

pytestmark = pytest.mark.usefixtures("numbered")
REVIEW_COLUMNS = ("status", "content", "stale", "review")


def run_plants_job(ws, review="optional", rows=2, **keys):
    ws.job(product_rows(rows), id="sku", prompt="{{ name }}", review=review, **keys)
    ws.run()


def rename_plants(ws, rows=2):
    """Change the input so that every row has a new request."""
    ws.input([row | {"name": f"new {row['sku']}"} for row in product_rows(rows)])


def nonzero_counts(applied):
    kinds = ("approved", "edited", "rejected", "outdated", "invalid")
    return {kind: getattr(applied, kind) for kind in kinds if getattr(applied, kind)}


def test_a_rejection_sends_one_new_request_with_the_note(ws, provider, maybe_lose_journal):
    run_plants_job(ws)
    ws.decide(P0={"decision": "REJECT", "note": "Too dry."})
    maybe_lose_journal()
    ws.run(limit=0)
    assert ws.columns(*REVIEW_COLUMNS, "review_note")[0] == ("pending", None, False, "rejected", "Too dry.")
    maybe_lose_journal()
    ws.run()
    _, rejected_reply, follow_up = provider.requests[2].messages
    assert rejected_reply == {"role": "assistant", "content": "plant 0 #1"}
    assert "Too dry." in follow_up["content"]
    maybe_lose_journal()
    assert nonzero_counts(ws.apply()) == {}
    assert ws.run().requests == 0
    assert ws.columns(*REVIEW_COLUMNS)[0] == ("ok", "plant 0 #2", False, None)


def test_a_rejection_is_not_repeated_when_the_model_gives_the_same_text_again(ws, provider, maybe_lose_journal):
    provider.script = lambda request: None
    run_plants_job(ws)
    ws.decide(P0="reject")
    ws.run()
    maybe_lose_journal()
    assert nonzero_counts(ws.apply()) == {}
    assert nonzero_counts(ws.decide(P0="reject")) == {"rejected": 1}


def test_a_rejected_row_falls_back_to_approved_text_only(ws, maybe_lose_journal):
    run_plants_job(ws)
    ws.decide(P0="approve")
    ws.retry(ids=["P0", "P1"])
    rename_plants(ws)
    ws.run()
    maybe_lose_journal()
    ws.decide(P0="reject", P1="reject")
    assert ws.columns(*REVIEW_COLUMNS) == [
        ("pending", "plant 0 #1", True, "rejected"),
        ("pending", None, False, "rejected"),
    ]


def test_an_edit_stands_until_it_is_rejected(ws, provider, maybe_lose_journal):
    run_plants_job(ws, rows=1)
    ws.decide(P0={"content": " Edited.\r\nTwo lines. "})
    rename_plants(ws, 1)
    for command in (lambda: ws.run(on_change="redo"), lambda: ws.retry(ids=["P0"]), ws.prune):
        maybe_lose_journal()
        command()
        assert ws.columns(*REVIEW_COLUMNS) == [("ok", "Edited.\nTwo lines.", True, "edited")]
        assert len(provider.requests) == 1
    assert "no run replaces" in ws.warnings
    assert [line["name"] for line in ws.review("next.csv")] == ["new P0"]
    ws.decide(P0="approve")
    maybe_lose_journal()
    assert ws.column("stale") == [False]
    assert ws.review("next.csv") == []
    ws.decide(P0="reject")
    maybe_lose_journal()
    ws.run()
    assert ws.column("content") == ["new P0 #1"]
    assert "Edited." in provider.requests[1].messages[1]["content"]


def test_edits_and_rejections_apply_without_the_review_setting(ws):
    run_plants_job(ws, None)
    ws.decide(P0={"content": "Edited."}, P1="reject")
    ws.run()
    assert ws.column("content") == ["Edited.", "plant 1 #2"]
    assert "review" not in ws.rows()[0]


def test_required_review_holds_drafts(ws, provider, maybe_lose_journal):
    run_plants_job(ws, None)
    run_plants_job(ws, "required", rows=3)
    assert [line["id"] for line in ws.review()] == ["P2"], "Content from before review was required stays."
    rename_plants(ws, 3)
    maybe_lose_journal()
    summary = ws.run()
    assert (summary.waiting, summary.ok, summary.exit_code) == (3, 0, 0)
    maybe_lose_journal()
    assert ws.run().requests == 0
    assert ws.columns("content", "stale", "draft")[1:] == [
        ("plant 1 #1", True, "new P1 #1"),
        (None, False, "new P2 #1"),
    ]
    assert ws.column("total_tokens") == [request.usage["total_tokens"] for request in provider.requests[3:]]
    ws.decide(P0="approve")
    ws.job(id="sku", prompt="{{ name }}")
    assert "2 drafts" in ws.refusal(on_change="redo")
    ws.run(review="optional")
    assert ws.columns("content", "review") == [("new P0 #1", "approved"), ("new P1 #1", None), ("new P2 #1", None)]


def test_the_guard_protects_drafts_like_any_paid_answer(ws):
    run_plants_job(ws, "required", rows=101)
    assert "replace 101 of 101" in ws.refusal(prompt="Other {{ name }}")


def test_an_old_sheet_applies_only_the_lines_that_are_not_outdated(ws, maybe_lose_journal):
    run_plants_job(ws, rows=4)
    old_lines = ws.review("late.csv")
    ws.decide(P3={"content": "A colleague's."})
    rename_plants(ws, 4)
    ws.run()
    maybe_lose_journal()
    changes = [{"decision": "approve"}, {"decision": "reject"}, {"content": "Edited."}, {"content": "Too late."}]
    applied = ws.apply([line | cells for line, cells in zip(old_lines, changes, strict=True)], "late.csv")
    assert nonzero_counts(applied) == {"edited": 1, "outdated": 3}
    assert [problem.id for problem in applied.problems] == ["P0", "P1", "P3"]
    assert ws.columns("content", "stale")[1:] == [("new P1 #1", False), ("Edited.", True), ("A colleague's.", True)]
    with pytest.raises(JobError, match="line 5"):
        ws.review("late.csv")


def test_invalid_lines_are_listed_and_can_be_fixed(ws):
    ws.write(
        "rules.py", "def check(row, answer):\n    return 'No stock.' if row['stock'] == 3 and 'buy' in answer else None"
    )
    run_plants_job(ws, rows=5, check="rules.py:check")
    changes = [
        {"content": " "},
        {"content": "x", "decision": "reject"},
        {"decision": "ok"},
        {"content": "buy"},
        {"content": "buy"},
    ]
    lines = [line | cells for line, cells in zip(ws.review(), changes, strict=True)]
    assert nonzero_counts(ws.apply(lines)) == {"edited": 1, "invalid": 4}
    assert "P3, line 5: No stock." in ws.cli("apply", "job.toml", "sheet.csv", code=3).stdout
    fixed_lines = [line | {"content": "Edited.", "decision": ""} for line in lines[:4]]
    assert nonzero_counts(ws.apply(fixed_lines + lines[4:])) == {"edited": 4}
    before = (ws.folder / "out.parquet").read_bytes()
    assert nonzero_counts(ws.apply()) == {}
    assert (ws.folder / "out.parquet").read_bytes() == before


@pytest.mark.parametrize("review, status", [("optional", "waiting"), (None, "failed")])
def test_a_stricter_check_withholds_an_edit(ws, provider, maybe_lose_journal, review, status):
    run_plants_job(ws, review, rows=1)
    ws.decide(P0={"content": "Cheap!"})
    ws.write("rules.py", "def check(row, answer):\n    return 'No shouting.' if '!' in answer else None")
    for _ in range(2):
        ws.run(check="rules.py:check")
        assert ws.columns("status", "content") == [(status, "plant 0 #1")]
        assert len(provider.requests) == 1
        maybe_lose_journal()
    assert [line["content"] for line in ws.review("next.csv")] == ["Cheap!"]
    assert ws.decide(P0="approve").problems[0].reason == "No shouting."
    ws.run()
    assert ws.columns("status", "content") == [("ok", "Cheap!")]


def test_rows_that_share_an_answer_are_one_line_in_the_sheet(ws, provider, maybe_lose_journal):
    ws.job(
        [{"sku": f"P{n}", "name": "abc"[n % 3]} for n in range(9)],
        id="sku",
        prompt="{{ name }}",
        dedupe=True,
        review="required",
    )
    ws.run()
    maybe_lose_journal()
    assert len(ws.review()) == 3
    maybe_lose_journal()
    ws.decide(P0="approve", P1={"content": "Edited."}, P2="reject")
    maybe_lose_journal()
    assert ws.run().requests == 1
    maybe_lose_journal()
    assert ws.columns("content", "draft") == [("a #1", None), ("Edited.", None), (None, "c #2")] * 3
    assert len(ws.review("all.csv", with_decided=True)) == 3
    assert ws.status().requests == 4


def test_each_language_is_reviewed_separately(ws, maybe_lose_journal):
    ws.job(product_rows(1), id="sku", prompt="{{ lang }}", each={"lang": ["fr", "de"]}, review="required")
    ws.run()
    maybe_lose_journal()
    ws.decide(**{"P0/de": "approve"})
    assert ws.columns("lang", "content") == [("fr", None), ("de", "de #1")]


def test_an_edit_to_a_removed_row_applies_when_the_row_returns(ws):
    run_plants_job(ws)
    lines = ws.review()
    ws.input(product_rows(1))
    ws.run()
    ws.apply([line | {"content": "Edited."} for line in lines])
    ws.prune()
    run_plants_job(ws)
    assert ws.column("content") == ["Edited.", "Edited."]


def test_decisions_survive_a_kill_before_the_output_is_written(ws, monkeypatch):
    run_plants_job(ws)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("bulkgen.commands.support.rewrite.write_output", mock.Mock(side_effect=KeyboardInterrupt))
        ws.decide(P0={"content": "Edited."})
    assert ws.run().requests == 0
    assert ws.column("content")[0] == "Edited."


def test_a_sheet_is_applied_after_a_run_was_killed(ws, provider):
    run_plants_job(ws)
    gate = threading.Event()
    provider.script = lambda request: MockAnswer(gate=gate)
    ws.input(product_rows(3))
    process = ws.start("run", "job.toml")
    wait_for(lambda: len(provider.requests) == 3)
    lines = [line | {"content": "Edited."} for line in ws.review()]
    with pytest.raises(LockedError):
        ws.apply(lines)
    process.kill()
    process.wait()
    gate.set()
    assert ws.apply().edited == 2
    assert ws.column("content") == ["Edited.", "Edited."]
    assert "killed" in ws.runs()[-2].message
    ws.run()
    assert ws.column("content")[:2] == ["Edited.", "Edited."]


def test_review_needs_ids_and_a_sheet_from_the_same_output(ws):
    ws.job([{"prompt": "a"}])
    assert "Set id or group" in ws.refusal(review="optional")
    ws.run()
    with pytest.raises(JobError, match="no ids"):
        ws.review()
    run_plants_job(ws)
    lines = [line | {"content": "Edited."} for line in ws.review()]
    run_plants_job(ws, output="other.parquet")
    with pytest.raises(JobError, match="another output"):
        ws.apply(lines)


def test_an_output_of_format_1_can_be_reviewed(ws):
    unpack_small_job(ws, "1")
    line = ws.review()[0]
    assert ws.apply([line | {"title": "Edited"}]).edited == 1
    assert next(row["title"] for row in ws.rows() if row["id"] == line["id"]) == "Edited"
