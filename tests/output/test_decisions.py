"""What an editor's decisions do to rows, runs and money."""

import threading
from unittest import mock

import pytest
from provider import Say
from stored import lay_out
from workspace import plants, wait_for

from bulkgen.errors import JobError, LockedError

pytestmark = pytest.mark.usefixtures("numbered")
STATE = ("status", "content", "stale", "review")


def start(ws, review="optional", rows=2, **keys):
    ws.job(plants(rows), id="sku", prompt="{{ name }}", review=review, **keys)
    ws.run()


def rename(ws, rows=2):
    ws.input([row | {"name": f"new {row['sku']}"} for row in plants(rows)])


def counts(applied):
    return {
        kind: n for kind in ("approved", "edited", "rejected", "outdated", "invalid") if (n := getattr(applied, kind))
    }


def test_a_rejection_buys_one_answer_with_the_note(ws, provider, maybe_lose_journal):
    start(ws)
    ws.decide(P0={"decision": "REJECT", "note": "Too dry."})
    maybe_lose_journal()
    ws.run(limit=0)
    assert ws.columns(*STATE, "review_note")[0] == ("pending", None, False, "rejected", "Too dry.")
    maybe_lose_journal()
    ws.run()
    _, said, asked = provider.seen[2].messages
    assert said == {"role": "assistant", "content": "plant 0 #1"} and "Too dry." in asked["content"]
    maybe_lose_journal()
    assert counts(ws.apply()) == {} and ws.run().requests == 0
    assert ws.columns(*STATE)[0] == ("ok", "plant 0 #2", False, None)


def test_a_rejection_is_not_repeated_when_the_model_says_the_same_again(ws, provider, maybe_lose_journal):
    provider.script = lambda seen: None
    start(ws)
    ws.decide(P0="reject")
    ws.run()
    maybe_lose_journal()
    assert counts(ws.apply()) == {} and counts(ws.decide(P0="reject")) == {"rejected": 1}


def test_a_rejected_row_falls_back_to_approved_text_only(ws, maybe_lose_journal):
    start(ws)
    ws.decide(P0="approve")
    ws.retry(ids=["P0", "P1"])
    rename(ws)
    ws.run()
    maybe_lose_journal()
    ws.decide(P0="reject", P1="reject")
    assert ws.columns(*STATE) == [("pending", "plant 0 #1", True, "rejected"), ("pending", None, False, "rejected")]


def test_an_edit_stands_until_it_is_rejected(ws, provider, maybe_lose_journal):
    start(ws, rows=1)
    ws.decide(P0={"content": " Hers.\r\nTwo lines. "})
    rename(ws, 1)
    for step in (lambda: ws.run(on_change="redo"), lambda: ws.retry(ids=["P0"]), ws.prune):
        maybe_lose_journal()
        step()
        assert ws.columns(*STATE) == [("ok", "Hers.\nTwo lines.", True, "edited")] and len(provider.seen) == 1
    assert "no run replaces" in ws.warnings and [line["name"] for line in ws.review("next.csv")] == ["new P0"]
    ws.decide(P0="approve")
    maybe_lose_journal()
    assert ws.column("stale") == [False] and ws.review("next.csv") == []
    ws.decide(P0="reject")
    maybe_lose_journal()
    ws.run()
    assert ws.column("content") == ["new P0 #1"] and "Hers." in provider.seen[1].messages[1]["content"]


def test_edits_and_rejections_hold_without_the_key(ws):
    start(ws, None)
    ws.decide(P0={"content": "Hers."}, P1="reject")
    ws.run()
    assert ws.column("content") == ["Hers.", "plant 1 #2"] and "review" not in ws.rows()[0]


def test_required_review_holds_drafts(ws, provider, maybe_lose_journal):
    start(ws, None)
    start(ws, "required", rows=3)
    assert [line["id"] for line in ws.review()] == ["P2"], "what was published stays"
    rename(ws, 3)
    maybe_lose_journal()
    summary = ws.run()
    assert (summary.waiting, summary.ok, summary.exit_code) == (3, 0, 0)
    maybe_lose_journal()
    assert ws.run().requests == 0
    assert ws.columns("content", "stale", "draft")[1:] == [
        ("plant 1 #1", True, "new P1 #1"),
        (None, False, "new P2 #1"),
    ]
    assert ws.column("total_tokens") == [seen.usage["total_tokens"] for seen in provider.seen[3:]]
    ws.decide(P0="approve")
    ws.job(id="sku", prompt="{{ name }}")
    assert "2 drafts" in ws.refusal(on_change="redo")
    ws.run(review="optional")
    assert ws.columns("content", "review") == [("new P0 #1", "approved"), ("new P1 #1", None), ("new P2 #1", None)]


def test_drafts_are_guarded_like_any_paid_answer(ws):
    start(ws, "required", rows=101)
    assert "replace 101 of 101" in ws.refusal(prompt="Other {{ name }}")


def test_a_late_sheet(ws, maybe_lose_journal):
    start(ws, rows=4)
    late = ws.review("late.csv")
    ws.decide(P3={"content": "A colleague's."})
    rename(ws, 4)
    ws.run()
    maybe_lose_journal()
    typed = [{"decision": "approve"}, {"decision": "reject"}, {"content": "Hers."}, {"content": "Too late."}]
    applied = ws.apply([line | cells for line, cells in zip(late, typed, strict=True)], "late.csv")
    assert counts(applied) == {"edited": 1, "outdated": 3} and [each.id for each in applied.problems] == [
        "P0",
        "P1",
        "P3",
    ]
    assert ws.columns("content", "stale")[1:] == [("new P1 #1", False), ("Hers.", True), ("A colleague's.", True)]
    with pytest.raises(JobError, match="line 5"):
        ws.review("late.csv")


def test_invalid_lines_are_listed_and_can_be_mended(ws):
    ws.write(
        "rules.py", "def check(row, answer):\n    return 'No stock.' if row['stock'] == 3 and 'buy' in answer else None"
    )
    start(ws, rows=5, check="rules.py:check")
    typed = [
        {"content": " "},
        {"content": "x", "decision": "reject"},
        {"decision": "ok"},
        {"content": "buy"},
        {"content": "buy"},
    ]
    lines = [line | cells for line, cells in zip(ws.review(), typed, strict=True)]
    assert counts(ws.apply(lines)) == {"edited": 1, "invalid": 4}
    assert "P3, line 5: No stock." in ws.cli("apply", "job.toml", "sheet.csv", code=3).stdout
    assert counts(ws.apply([line | {"content": "Hers.", "decision": ""} for line in lines[:4]] + lines[4:])) == {
        "edited": 4
    }
    before = (ws.folder / "out.parquet").read_bytes()
    assert counts(ws.apply()) == {} and (ws.folder / "out.parquet").read_bytes() == before


@pytest.mark.parametrize("review, status", [("optional", "waiting"), (None, "failed")])
def test_a_stricter_check_withholds_an_edit(ws, provider, maybe_lose_journal, review, status):
    start(ws, review, rows=1)
    ws.decide(P0={"content": "Cheap!"})
    ws.write("rules.py", "def check(row, answer):\n    return 'No shouting.' if '!' in answer else None")
    for _ in range(2):
        ws.run(check="rules.py:check")
        assert ws.columns("status", "content") == [(status, "plant 0 #1")] and len(provider.seen) == 1
        maybe_lose_journal()
    assert [line["content"] for line in ws.review("next.csv")] == ["Cheap!"]
    assert ws.decide(P0="approve").problems[0].reason == "No shouting."
    ws.run()
    assert ws.columns("status", "content") == [("ok", "Cheap!")]


def test_rows_that_share_an_answer_are_one_line(ws, provider, maybe_lose_journal):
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
    ws.decide(P0="approve", P1={"content": "Hers."}, P2="reject")
    maybe_lose_journal()
    assert ws.run().requests == 1
    maybe_lose_journal()
    assert ws.columns("content", "draft") == [("a #1", None), ("Hers.", None), (None, "c #2")] * 3
    assert len(ws.review("all.csv", with_decided=True)) == 3 and ws.status().requests == 4


def test_each_language_is_decided_by_itself(ws, maybe_lose_journal):
    ws.job(plants(1), id="sku", prompt="{{ lang }}", each={"lang": ["fr", "de"]}, review="required")
    ws.run()
    maybe_lose_journal()
    ws.decide(**{"P0/de": "approve"})
    assert ws.columns("lang", "content") == [("fr", None), ("de", "de #1")]


def test_an_edit_waits_for_a_row_that_has_left(ws):
    start(ws)
    lines = ws.review()
    ws.input(plants(1))
    ws.run()
    ws.apply([line | {"content": "Hers."} for line in lines])
    ws.prune()
    start(ws)
    assert ws.column("content") == ["Hers.", "Hers."]


def test_decisions_outlive_a_kill_before_the_output_is_written(ws, monkeypatch):
    start(ws)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("bulkgen.commands.republish.write_output", mock.Mock(side_effect=KeyboardInterrupt))
        ws.decide(P0={"content": "Hers."})
    assert ws.run().requests == 0 and ws.column("content")[0] == "Hers."


def test_a_sheet_is_applied_after_a_run_was_killed(ws, provider):
    start(ws)
    gate = threading.Event()
    provider.script = lambda seen: Say(gate=gate)
    ws.input(plants(3))
    process = ws.start("run", "job.toml")
    wait_for(lambda: len(provider.seen) == 3)
    lines = [line | {"content": "Hers."} for line in ws.review()]
    with pytest.raises(LockedError):
        ws.apply(lines)
    process.kill()
    process.wait()
    gate.set()
    assert ws.apply().edited == 2 and "next run" in ws.warnings and "killed" in ws.runs()[-1].message
    ws.run()
    assert ws.column("content")[:2] == ["Hers.", "Hers."]


def test_what_is_refused(ws):
    ws.job([{"prompt": "a"}])
    assert "Set id or group" in ws.refusal(review="optional")
    ws.run()
    with pytest.raises(JobError, match="no ids"):
        ws.review()
    start(ws)
    lines = [line | {"content": "Hers."} for line in ws.review()]
    start(ws, output="other.parquet")
    with pytest.raises(JobError, match="another output"):
        ws.apply(lines)


def test_an_output_of_format_1_can_be_reviewed(ws):
    lay_out(ws, "1")
    line = ws.review()[0]
    assert ws.apply([line | {"title": "Hers"}]).edited == 1
    assert next(row["title"] for row in ws.rows() if row["id"] == line["id"]) == "Hers"
