"""Tests that equal rows buy the second model's answer once, although `when` reads the row."""

import threading

import pytest
from judges import give_verdict, is_for_judge, judge_table
from provider import MockAnswer, MockError
from workspace import wait_for

EXPERT = "Expert"


class Models:
    """A provider's script, in which the second model gives the replies in `second` and then always the last one."""

    def __init__(self, provider, *second):
        provider.script = self
        self.second = second or (MockAnswer("second"),)
        self.escalations = 0

    def __call__(self, request):
        if is_for_judge(request):
            return give_verdict(request)
        if request.body["model"] != EXPERT:
            return MockAnswer("first")
        self.escalations += 1
        return self.second[min(self.escalations, len(self.second)) - 1]


def write_job(write, prices, **keys):
    rows = [{"id": f"r{number}", "name": "fern", "price": price} for number, price in enumerate(prices)]
    write(rows, prompt="{{ name }}", dedupe=True, escalate={"model": EXPERT, "when": "row.price > 5"}, **keys)


@pytest.mark.parametrize("prices", [(9, 1, 9, 9), (1, 9, 9, 9)])
@pytest.mark.parametrize("is_batched", [False, True])
def test_the_rows_that_qualify_share_one_answer(ws, batches, prices, is_batched):
    models = Models(batches if is_batched else ws.provider)
    write_job(ws.batch_job if is_batched else ws.job, prices)
    assert ws.run().escalated == 3
    tokens = sum(line["total_tokens"] for line in ws.ledger())
    assert sum(filter(None, ws.column("total_tokens"))) == tokens
    ws.lose_journal()
    ws.run()
    assert sum(filter(None, ws.column("total_tokens"))) == tokens
    assert ws.column("content") == ["second" if price > 5 else "first" for price in prices]
    assert models.escalations == 1


@pytest.mark.parametrize("loses_journal", [False, True])
def test_a_row_that_qualifies_later_gets_the_stored_answer(ws, provider, loses_journal):
    models = Models(provider)
    write_job(ws.job, (9, 1, 1))
    ws.run()
    if loses_journal:
        ws.lose_journal()
    write_job(ws.job, (9, 9, 1, 9))
    assert ws.run().requests == 0
    assert (ws.column("content"), models.escalations) == (["second", "second", "first", "second"], 1)


def test_a_rejection_does_not_make_an_equal_row_ask_the_first_model_again(ws, provider):
    Models(provider, *map(MockAnswer, ("rejected", "second")))
    write_job(ws.job, (9, 1))
    ws.run()
    ws.decide(r0="reject")
    write_job(ws.job, (9, 9))
    assert (ws.run().requests, ws.column("content")) == (1, ["second"] * 2)


def test_a_row_that_does_not_qualify_gets_no_edit_of_the_second_answer(ws, provider, maybe_lose_journal):
    Models(provider)
    write_job(ws.job, (9,))
    ws.run()
    ws.decide(r0={"content": "Edited"})
    maybe_lose_journal()
    write_job(ws.job, (9, 1))
    assert (ws.run().requests, ws.column("content")) == (0, ["Edited", "first"])


def test_rows_wait_for_the_batch_that_replaces_a_rejected_answer(ws, batches):
    models = Models(batches, *map(MockAnswer, ("rejected", "second")))
    write_job(ws.batch_job, (1, 9, 9))
    ws.run()
    ws.decide(r1="reject")
    batches.keeps_batches_open = True
    ws.run(wait=0)
    ws.lose_journal()
    write_job(ws.batch_job, (9, 9, 9))
    ws.run(wait=0)
    batches.keeps_batches_open = False
    ws.run()
    assert (ws.column("content"), models.escalations) == (["second"] * 3, 2)


def test_rows_wait_for_a_batch_that_an_earlier_run_left_open(ws, batches):
    models = Models(batches)
    write_job(ws.batch_job, (1, 1, 1))
    ws.run()
    write_job(ws.batch_job, (1, 9, 9))
    batches.keeps_batches_open = True
    assert ws.run(wait=0).pending == 2
    write_job(ws.batch_job, (9, 9, 9))
    ws.run(wait=0)
    batches.keeps_batches_open = False
    ws.run()
    assert (ws.column("content"), models.escalations) == (["second"] * 3, 1)


@pytest.mark.parametrize(
    "reply, code, requests",
    [(MockAnswer("", "content_filter"), "refused", 1), (MockAnswer("magic"), "invalid_output", 2)],
)
def test_the_rows_share_a_permanent_failure_and_its_retry(ws, provider, reply, code, requests):
    models = Models(provider, *[reply] * requests, MockAnswer("second"))
    write_job(ws.job, (9, 9, 1, 9), checks={"forbid": ["magic"]}, limits={"repairs": 1})
    assert ws.run().escalated == 3
    ws.lose_journal()
    ws.run()
    assert (ws.column("error_code"), models.escalations) == ([code, code, None, code], requests)
    ws.retry()
    assert (ws.column("content"), models.escalations) == (["second", "second", "first", "second"], requests + 1)


def test_a_stopped_run_leaves_one_request_to_send(ws, provider):
    models = Models(provider, MockError(401, "invalid_api_key", "No."), MockAnswer("second"))
    write_job(ws.job, (9, 9, 9))
    assert ws.run().stopped
    ws.run()
    assert (ws.column("content"), models.escalations) == (["second"] * 3, 2)


def test_the_judge_is_asked_once_about_the_shared_answer(ws, provider):
    Models(provider)
    write_job(ws.job, (9, 9, 9), judge=judge_table())
    assert (ws.run().requests, ws.column("content")) == (3, ["second"] * 3)


def test_a_kill_loses_only_the_request_in_flight(ws, provider):
    gate = threading.Event()
    replies = MockAnswer("magic"), MockAnswer("lost", gate=gate), MockAnswer("second")
    models = Models(provider, *replies)
    write_job(ws.job, (1, 9, 9, 9), checks={"forbid": ["magic"]})
    process = ws.start("run", "job.toml")
    wait_for(lambda: models.escalations == 2)
    process.kill()
    process.wait()
    gate.set()
    assert (ws.run().requests, ws.column("content")) == (1, ["first", "second", "second", "second"])
