"""Tests when a job with a second model stops: for a `when` with a mistake, and not for a budget that a batch holds."""

import pytest
from provider import MockAnswer, MockProvider
from workspace import prompt_rows

EXPERT = "Expert"
BROKEN = {"model": EXPERT, "when": "content < 3"}
MISTAKE = "[escalate] when cannot be evaluated for any of"


def count_escalations(provider):
    return sum(request.body["model"] == EXPERT for request in provider.requests)


@pytest.fixture
def other():
    server = MockProvider()
    yield server
    server.stop()


def test_a_when_that_works_for_no_answer_stops_the_run(ws, provider):
    provider.script = lambda request: MockAnswer("word")
    ws.job(prompt_rows(200), escalate=BROKEN)
    summary = ws.run()
    assert summary.stopped == "all_failing" and MISTAKE in summary.stop_message
    escalations = count_escalations(provider)
    assert escalations < 20
    ws.job(escalate=BROKEN | {"when": "content == 'unsure'"})
    assert ws.run().ok == 200 and len(provider.requests) == 200 + escalations


def test_no_batch_goes_to_the_second_model_for_such_a_when(ws, batches):
    batches.script = lambda request: MockAnswer("word")
    ws.batch_job(prompt_rows(30), escalate=BROKEN)
    assert ws.run().stopped == "all_failing" and batches.sizes == [30]
    assert MISTAKE in ws.refusal()


def test_such_a_when_is_refused_for_stored_answers(ws, provider):
    provider.script = lambda request: MockAnswer("word")
    ws.job(prompt_rows(20))
    ws.run()
    ws.job(escalate=BROKEN)
    assert MISTAKE in ws.refusal() and ws.column("content") == ["word"] * 20


@pytest.mark.parametrize("number", ["1", "5"])
@pytest.mark.parametrize("first_run_rows", [1, 30])
def test_odd_answers_do_not_stop_a_when_that_has_worked(ws, provider, number, first_run_rows):
    provider.script = lambda request: MockAnswer("word" if len(provider.requests) > 1 else number)
    ws.job(prompt_rows(first_run_rows), escalate=BROKEN, limits={"concurrency": 1})
    assert not ws.run().stopped
    ws.job(prompt_rows(30), escalate=BROKEN)
    assert ws.run().ok == 30


def test_a_live_second_model_waits_for_the_budget_that_a_batch_holds(ws, batches, other):
    batches.script = lambda request: MockAnswer("word")
    other.script = lambda request: MockAnswer("second")
    ws.batch_job(prompt_rows(1), params={"max_tokens": 1000})
    ws.run()
    batches.keeps_batches_open = True
    rows = prompt_rows(4)
    table = {"model": EXPERT, "when": f"row.id == {rows[0]['id']!r}", "base_url": other.url}
    ws.batch_job(rows, params={"max_tokens": 1000})
    assert ws.run(wait=0, token_budget=4000).stopped == "batch"
    ws.batch_job(rows, escalate=table, params={"max_tokens": 1000})
    assert ws.run(wait=0, token_budget=4000).stopped == "batch" and not other.requests

    polls = []

    def end_batch_later(method, path):
        polls.append(path)
        batches.keeps_batches_open = len(polls) < 4

    batches.after = end_batch_later
    summary = ws.run(token_budget=4000)
    assert (summary.stopped, summary.ok, summary.escalated) == (None, 4, 1)
