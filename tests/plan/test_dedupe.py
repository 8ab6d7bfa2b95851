"""Tests `dedupe`, with which equal requests are paid for once and each row is still validated separately."""

import pytest
from judges import give_verdict, is_for_judge, judge_table
from provider import MockAnswer, MockError
from workspace import PRICES, product_rows

from bulkgen.runtime import Interrupts


def repeated_rows(count, prompts=2):
    """Return rows that cycle through this many distinct prompts."""
    return [{"id": f"r{n}", "prompt": f"p{n % prompts}", "max_length": 50} for n in range(count)]


@pytest.fixture(autouse=True)
def number_the_answers(provider):
    """Make each answer show how many times its prompt has been sent."""
    provider.script = lambda request: MockAnswer(f"{request.prompt} take {request.occurrence}")


@pytest.mark.parametrize("has_journal", [True, False])
def test_the_cost_is_counted_on_one_row_even_after_that_row_leaves_the_input(ws, has_journal):
    ws.job(repeated_rows(6), dedupe=True, prices=PRICES)
    assert (ws.plan().to_send, ws.plan().repeats, ws.plan(dedupe=False).repeats) == (2, 4, 4)
    total_cost = ws.run().cost_usd
    assert ws.column("shared_with") == [None, None, "r0", "r1", "r0", "r1"]
    if not has_journal:
        ws.lose_journal()
    ws.input(repeated_rows(8)[1:])
    assert ws.run().requests == 0
    assert ws.column("shared_with") == [None, None, "r1", "r2", "r1", "r2", "r1"]
    assert sum(filter(None, ws.column("cost_usd"))) == pytest.approx(total_cost)


def test_a_failed_request_is_shared_and_is_sent_and_retried_only_once(ws, provider):
    provider.script = lambda request: MockError(400)
    ws.job(repeated_rows(60), dedupe=True)
    summary = ws.run()
    assert (summary.requests, summary.failed, summary.stopped) == (2, 60, None)
    ws.input(repeated_rows(61))
    assert ws.run().requests == 0
    provider.script = lambda request: None
    summary = ws.retry()
    assert (summary.requests, summary.ok) == (2, 61)


@pytest.mark.parametrize("strict_row", [0, 1])
def test_a_repair_for_a_check_applies_to_one_row_and_a_repair_for_the_schema_to_all(ws, provider, strict_row):
    ws.write("s.json", '{"type": "string"}')
    ws.write("c.py", "def check(row, answer):\n    return 'Shorter.' if len(answer) > row['max_length'] else None\n")
    rows = repeated_rows(3, prompts=1)
    rows[strict_row]["max_length"] = 5
    ws.job(rows, dedupe=True, schema="s.json", check="c.py:check", prices=PRICES)
    provider.script = lambda request: MockAnswer(["junk", '"Long text"', '"Short"'][len(request.messages) // 2 - 1])
    summary = ws.run()
    assert summary.requests == 3
    assert ws.column("content") == ['"Short"' if n == strict_row else '"Long text"' for n in range(3)]
    assert sum(filter(None, ws.column("cost_usd"))) == pytest.approx(summary.cost_usd)
    assert ws.run().requests == 0


@pytest.mark.parametrize("dedupe", [True, False])
@pytest.mark.parametrize("row", [0, 1])
def test_retrying_an_answered_row_does_not_change_the_rows_that_shared_its_request(ws, dedupe, row):
    ws.job(repeated_rows(3, prompts=1), dedupe=True)
    ws.run()
    ws.retry(ids=[f"r{row}"], dedupe=dedupe)
    ws.input(repeated_rows(4, prompts=1))
    assert ws.run().requests == 0
    assert ws.column("content") == [f"p0 take {2 if n == row else 1}" for n in range(4)]


def test_turning_dedupe_on_or_off_changes_no_answer(ws):
    ws.job(repeated_rows(5, prompts=1), limits={"concurrency": 1})
    ws.run(limit=2)
    assert ws.run(dedupe=True).requests == 0
    texts = ws.column("content")
    assert texts == [f"p0 take {n}" for n in (1, 2, 1, 1, 1)]
    ws.input(repeated_rows(6, prompts=1))
    assert ws.run().requests == 1
    assert ws.column("content")[:5] == texts
    assert "shared_with" not in ws.rows()[0]


def test_limits_previews_and_stops_do_not_pay_for_a_request_twice(ws, provider):
    ws.write("c.py", "def check(row, answer): ...")
    ws.job(repeated_rows(12, prompts=4), dedupe=True, check="c.py:check", limits={"concurrency": 1})
    assert all(row.content for row in ws.preview(6).rows)
    assert len(provider.requests) == 2
    assert ws.run(limit=1).ok == 9
    interrupts = Interrupts()
    provider.script = lambda request: interrupts.add()
    ws.run(interrupts=interrupts)
    assert (ws.run().ok, len(provider.requests)) == (12, 4)


def test_the_guard_refuses_a_typo_that_turns_every_prompt_into_one_stored_request(ws):
    ws.job(product_rows(110), id="sku", prompt="{{ name }}", dedupe=True)
    ws.run()
    assert "replace 109" in ws.refusal(prompt="plant 0")


def test_a_shared_truncated_answer_is_retried_once(ws, provider, maybe_lose_journal):
    provider.script = lambda request: MockAnswer("Cut", finish_reason="length" if request.number == 1 else "stop")
    ws.job(repeated_rows(5, prompts=1), dedupe=True)
    assert ws.run().failed == 5
    maybe_lose_journal()
    summary = ws.retry()
    assert (summary.ok, summary.requests) == (5, 1)


@pytest.mark.parametrize("where", [None, "id != 'r2'"])
def test_a_rejection_applies_to_all_rows_that_share_the_text(ws, where, maybe_lose_journal):
    ws.job(repeated_rows(3, prompts=1), dedupe=True, review="optional")
    ws.run()
    if where:
        ws.run(where=where)
    else:
        ws.retry(ids=["r0"])
    rejections = [row | {"decision": "reject"} for row in ws.review() if row["content"] == "p0 take 1"]
    maybe_lose_journal()
    assert ws.apply(rejections).rejected == 1
    assert "p0 take 1" not in ws.column("content")


def test_a_row_with_an_older_edit_shares_the_replacement_of_a_rejected_text(ws, maybe_lose_journal):
    ws.job(repeated_rows(2), dedupe=True)
    ws.run()
    ws.decide(r1={"content": "Edited"})
    ws.decide(r1="reject")
    ws.input(repeated_rows(2, prompts=1))
    ws.run()
    ws.decide(r0="reject")
    maybe_lose_journal()
    assert (ws.run().requests, ws.column("content")) == (1, ["p0 take 2"] * 2)


def test_rows_with_different_verdicts_share_a_replacement(ws, provider, maybe_lose_journal):
    texts = iter(["first", "second", "third"])
    provider.script = lambda request: give_verdict(request) if is_for_judge(request) else MockAnswer(next(texts))
    ws.job(repeated_rows(2, prompts=1), dedupe=True, judge=judge_table("{{ id }}"))
    ws.run()
    ws.decide(r0="reject")
    maybe_lose_journal()
    ws.run()
    assert ws.column("content") == ["second"] * 2
    assert sum(ws.column("attempts")) == len(provider.requests) == 6
