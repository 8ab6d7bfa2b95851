"""Tests that a bad row never stops the job, and that a problem with the account never fails its rows."""

import pytest
from provider import MockAnswer, MockError, RawResponse, make_chunk, make_tool_call, sse
from workspace import prompt_rows

AMBIGUOUS_ERRORS = [
    MockError(403),
    MockError(404),
    MockError(404, "model_not_found"),
    MockError(400, None, "Over the spend limit."),
]


def refuse_rows(reply, row_numbers):
    """Return a provider script that gives this reply to these rows, and answers the others."""
    return lambda request: reply if int(request.prompt.split()[1]) in row_numbers else None


@pytest.mark.parametrize("reply", AMBIGUOUS_ERRORS)
@pytest.mark.parametrize("bad_rows", [[0], [30], range(20, 45)])
def test_rows_that_are_refused_while_others_succeed_fail_alone(ws, provider, reply, bad_rows):
    provider.script = refuse_rows(reply, bad_rows)
    ws.job(prompt_rows(80), limits={"concurrency": 4})
    summary = ws.run()
    assert (summary.stopped, summary.failed, summary.pending) == (None, len(bad_rows), 0)
    assert ws.run().stopped is None and ws.run().requests == 0


def test_a_refused_last_row_fails_and_does_not_stop_later_runs(ws, provider):
    provider.script = refuse_rows(MockError(403), [4])
    ws.job(prompt_rows(5), limits={"concurrency": 1})
    summaries = [ws.run() for _ in range(3)]
    assert [(summary.stopped, summary.failed, summary.requests) for summary in summaries] == [
        (None, 1, 5),
        (None, 1, 1),
        (None, 1, 0),
    ]


def test_bad_rows_at_the_start_stop_at_most_one_run(ws, provider):
    provider.script = refuse_rows(MockError(404, "model_not_found"), range(12))
    ws.job(prompt_rows(60))
    ws.run()
    summary = ws.run()
    assert (summary.stopped, summary.ok, summary.failed) == (None, 48, 12)


@pytest.mark.parametrize("reply", AMBIGUOUS_ERRORS)
@pytest.mark.parametrize("answered", [0, 20])
def test_when_other_rows_are_refused_too_the_run_stops_and_no_row_fails(ws, provider, reply, answered):
    provider.script = lambda request: reply if request.number > answered else None
    ws.job(prompt_rows(200), limits={"concurrency": 4})
    summary = ws.run()
    assert (summary.exit_code, summary.failed, summary.ok) == (4, 0, answered)
    assert summary.requests <= (answered + 14 if answered else 8)


def test_fifty_identical_refusals_stop_the_run_and_their_rows_are_tried_again(ws, provider):
    provider.script = lambda request: MockError(400, "account_on_hold") if int(request.prompt.split()[1]) >= 5 else None
    ws.job(prompt_rows(300), limits={"concurrency": 4})
    summary = ws.run()
    assert summary.stopped == "all_failing" and 50 <= summary.failed < 60
    provider.script = lambda request: None
    assert ws.run().ok == 300


def test_one_different_error_code_does_not_hide_that_all_rows_fail(ws, provider):
    provider.script = lambda request: MockError(400) if request.number == 1 else MockAnswer("Cut", "length")
    ws.job(prompt_rows(300))
    assert ws.run().stopped == "all_failing" and len(provider.requests) < 40


@pytest.mark.parametrize("has_journal", [True, False])
def test_rows_that_always_get_a_500_are_failed_by_the_second_run(ws, provider, has_journal):
    provider.script = refuse_rows(MockError(500), range(10, 20))
    ws.job(prompt_rows(20))
    ws.run()
    if not has_journal:
        ws.lose_journal()
    summary = ws.run()
    assert (summary.stopped, summary.failed) == (None, 10)


@pytest.mark.parametrize("headers", [{"Retry-After": "86400"}, {"x-should-retry": "false"}])
def test_a_row_that_the_provider_asks_not_to_retry_fails_only_in_this_run(ws, provider, headers):
    provider.script = lambda request: MockError(503, headers=headers) if request.number == 3 else None
    ws.job(prompt_rows(30))
    summary = ws.run()
    assert (summary.stopped, summary.failed, summary.requests) == (None, 1, 30) and ws.run().ok == 30


def test_a_long_wait_for_every_row_is_an_outage(ws, provider):
    provider.script = lambda request: MockError(503, headers={"Retry-After": "86400"})
    ws.job(prompt_rows(100))
    assert ws.run().stopped == "outage" and len(provider.requests) < 30


def test_a_stream_that_is_billed_and_then_throttled_uses_attempts(ws, provider):
    provider.script = lambda request: RawResponse([sse(make_chunk(content="Half")), sse({"error": {"code": 429}})])
    ws.job(prompt_rows(1), limits={"attempts": 2})
    assert (ws.run().failed, len(provider.requests)) == (1, 2)


@pytest.mark.parametrize("params", [{}, {"tools": [{"type": "function", "function": {"name": "other"}}]}])
def test_a_call_to_a_tool_that_was_not_offered_is_not_an_answer(ws, provider, params):
    provider.script = lambda request: MockAnswer(tool_calls=[make_tool_call("a", "search", "{}")])
    ws.job(prompt_rows(1), params=params, limits={"attempts": 2})
    assert ws.run().errors == {"bad_response": 1} and "search" in ws.column("error_message")[0]
