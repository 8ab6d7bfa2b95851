"""Equal requests are bought once, and each row is still judged by itself."""

import pytest
from provider import Refuse, Say
from workspace import PRICES, plants

from bulkgen.runtime import Interrupts


def repeats(count, kinds=2):
    return [{"id": f"r{n}", "prompt": f"p{n % kinds}", "room": 50} for n in range(count)]


@pytest.fixture(autouse=True)
def numbered(provider):
    provider.script = lambda seen: Say(f"{seen.prompt} take {seen.nth}")


@pytest.mark.parametrize("has_journal", [True, False])
def test_the_cost_stands_on_one_row_even_after_the_payer_has_left(ws, has_journal):
    ws.job(repeats(6), dedupe=True, prices=PRICES)
    assert (ws.plan().to_send, ws.plan().repeats, ws.plan(dedupe=False).repeats) == (2, 4, 4)
    bill = ws.run().cost_usd
    assert ws.column("shared_with") == [None, None, "r0", "r1", "r0", "r1"]
    if not has_journal:
        ws.lose_journal()
    ws.input(repeats(8)[1:])
    assert ws.run().requests == 0 and ws.column("shared_with") == [None, None, "r1", "r2", "r1", "r2", "r1"]
    assert sum(filter(None, ws.column("cost_usd"))) == pytest.approx(bill)


def test_a_failure_is_shared_counts_once_and_is_retried_once(ws, provider):
    provider.script = lambda seen: Refuse(400)
    ws.job(repeats(60), dedupe=True)
    summary = ws.run()
    assert (summary.requests, summary.failed, summary.stopped) == (2, 60, None)
    ws.input(repeats(61))
    assert ws.run().requests == 0
    provider.script = lambda seen: None
    summary = ws.retry()
    assert (summary.requests, summary.ok) == (2, 61)


@pytest.mark.parametrize("narrow", [0, 1])
def test_a_check_repairs_one_row_and_a_schema_all(ws, provider, narrow):
    ws.write("s.json", '{"type": "string"}')
    ws.write("c.py", "def check(row, answer):\n    return 'Shorter.' if len(answer) > row['room'] else None\n")
    rows = repeats(3, kinds=1)
    rows[narrow]["room"] = 5
    ws.job(rows, dedupe=True, schema="s.json", check="c.py:check", prices=PRICES)
    provider.script = lambda seen: Say(["junk", '"Long text"', '"Short"'][len(seen.messages) // 2 - 1])
    summary = ws.run()
    assert summary.requests == 3 and ws.column("content") == [
        '"Short"' if n == narrow else '"Long text"' for n in range(3)
    ]
    assert sum(filter(None, ws.column("cost_usd"))) == pytest.approx(summary.cost_usd) and ws.run().requests == 0


@pytest.mark.parametrize("dedupe", [True, False])
@pytest.mark.parametrize("row", [0, 1])
def test_renewing_a_row_leaves_the_others_alone(ws, dedupe, row):
    ws.job(repeats(3, kinds=1), dedupe=True)
    ws.run()
    ws.retry(ids=[f"r{row}"], dedupe=dedupe)
    ws.input(repeats(4, kinds=1))
    assert ws.run().requests == 0
    assert ws.column("content") == [f"p0 take {2 if n == row else 1}" for n in range(4)]


def test_turning_it_on_or_off_changes_no_answer(ws):
    ws.job(repeats(5, kinds=1), limits={"concurrency": 1})
    ws.run(limit=2)
    assert ws.run(dedupe=True).requests == 0
    texts = ws.column("content")
    assert texts == [f"p0 take {n}" for n in (1, 2, 1, 1, 1)]
    ws.input(repeats(6, kinds=1))
    assert ws.run().requests == 1 and ws.column("content")[:5] == texts and "shared_with" not in ws.rows()[0]


def test_limits_previews_and_stops_buy_nothing_twice(ws, provider):
    ws.write("c.py", "def check(row, answer): ...")
    ws.job(repeats(12, kinds=4), dedupe=True, check="c.py:check", limits={"concurrency": 1})
    assert all(row.answer for row in ws.preview(6).rows) and len(provider.seen) == 2
    assert ws.run(limit=1).ok == 9
    interrupts = Interrupts()
    provider.script = lambda seen: interrupts.add()
    ws.run(interrupts=interrupts)
    assert (ws.run().ok, len(provider.seen)) == (12, 4)


def test_a_slip_that_makes_every_prompt_one_that_is_stored_meets_the_guard(ws):
    ws.job(plants(110), id="sku", prompt="{{ name }}", dedupe=True)
    ws.run()
    assert "replace 109" in ws.refusal(prompt="plant 0")


def test_a_shared_failure_is_retried_once(ws, provider, maybe_lose_journal):
    provider.script = lambda seen: Say("Cut", finish="length" if seen.number == 1 else "stop")
    ws.job(repeats(5, kinds=1), dedupe=True)
    assert ws.run().failed == 5
    maybe_lose_journal()
    summary = ws.retry()
    assert (summary.ok, summary.requests) == (5, 1)


@pytest.mark.parametrize("where", [None, "id != 'r2'"])
def test_a_rejection_reaches_all_that_share_the_text(ws, where, maybe_lose_journal):
    ws.job(repeats(3, kinds=1), dedupe=True, review="optional")
    ws.run()
    ws.run(where=where) if where else ws.retry(ids=["r0"])
    lines = [line | {"decision": "reject"} for line in ws.review() if line["content"] == "p0 take 1"]
    maybe_lose_journal()
    assert ws.apply(lines).rejected == 1 and "p0 take 1" not in ws.column("content")
