"""Tests end to end how each kind of failure is retried, and that the user's limits are kept."""

import socket
import threading

import pytest
from provider import MockAnswer, MockError, RawResponse, default_answer, make_chunk, sse
from workspace import MODEL, prompt_rows, wait_for

PARTIAL_STREAM = sse(make_chunk(content="junk"))
TRANSIENT_FAILURES = {
    "overloaded": MockError(503, "overloaded"),
    "http_504": RawResponse([b"<html>Slow</html>"], "text/html", 504),
    "http_502": RawResponse([PARTIAL_STREAM, sse({"error": {"code": 502, "message": "Upstream."}})]),
    "stream_error": RawResponse([PARTIAL_STREAM, sse({"error": "stream_error", "detail": "Upstream."})]),
    "connection": RawResponse([PARTIAL_STREAM, 0.05, None]),
    "bad_response": RawResponse([b"<html>Welcome</html>"], "text/html"),
    "empty": MockAnswer(" "),
    "timeout": RawResponse([b": alive\n\n", 0.1] * 600),
}


@pytest.mark.parametrize("code", TRANSIENT_FAILURES)
def test_a_transient_failure_is_retried_and_recorded(ws, provider, code):
    provider.script = lambda request: TRANSIENT_FAILURES[code] if request.occurrence == 1 else None
    ws.job(prompt_rows(1), stream=True, limits={"timeout": 2 if code == "timeout" else 60})
    ws.run()
    (row,) = ws.rows()
    ledger = ws.ledger()
    assert (row["content"], row["attempts"], row["error_code"]) == (default_answer("topic 0"), 2, None)
    assert [(attempt["error_code"], attempt["request_id"]) for attempt in ledger] == [(code, "req-1"), (None, "req-2")]
    assert row["usage_estimated"] == (code not in ("overloaded", "http_504", "empty"))
    assert row["total_tokens"] == sum(attempt["total_tokens"] or 0 for attempt in ledger)


def test_each_attempt_has_its_own_timeout(ws, provider):
    stalled = threading.Event()
    replies = [
        MockAnswer(gate=stalled),
        RawResponse([b"{", 60], "application/json", 503),
        MockAnswer(gate=stalled),
        MockAnswer(delay_s=0.1),
    ]
    provider.script = lambda request: replies[request.occurrence - 1]
    ws.job(prompt_rows(1), limits={"timeout": 1.5})
    assert ws.run().ok == 1
    stalled.set()
    assert [attempt["error_code"] for attempt in ws.ledger()] == ["timeout", "http_503", "timeout", None]


@pytest.mark.parametrize("code", ["internal", "interrupted"])
def test_a_row_out_of_attempts_fails_and_the_next_run_retries_it(ws, provider, code):
    provider.script = lambda request: MockError(500, code) if request.occurrence <= 3 else None
    ws.job(prompt_rows(1), limits={"attempts": 3})
    assert ws.run().errors == {code: 1} and ws.column("http_status") == [500]
    assert ws.run().ok == 1 and len(provider.requests) == 4


def test_a_row_failure_is_permanent_until_its_rule_changes(ws, provider):
    failures = {"topic 0": MockAnswer("Cut", "length"), "topic 1": MockError(400, "too_many_messages")}
    provider.script = lambda request: failures.get(request.prompt)
    ws.job(prompt_rows(3))
    assert [ws.run().requests for _ in range(2)] == [3, 0]
    assert ws.column("content")[0] is None
    assert ws.run(allow_truncated=True).requests == 0 and ws.column("content")[0] == "Cut"
    assert ws.run(allow_truncated=True, max_tokens=99).requests == 1


@pytest.mark.parametrize(
    "reply, reason, code",
    [
        (MockError(401), "auth", 4),
        (MockError(429, "insufficient_quota"), "credit", 4),
        (MockError(307, headers={"Location": "/elsewhere"}), "endpoint", 4),
        (MockAnswer(headers={"x-syntic-model-downgraded": "1"}), "model", 4),
        (MockError(429, headers={"Retry-After": "9999"}), "quota", 5),
    ],
)
def test_a_job_failure_costs_at_most_eight_requests(ws, provider, reply, reason, code):
    provider.script = lambda request: reply
    ws.job(prompt_rows(100), limits={"concurrency": 50})
    summary = ws.run()
    assert (summary.stopped, summary.exit_code, summary.pending) == (reason, code, 100)
    assert len(provider.requests) <= 8 and {request.path for request in provider.requests} == {"/v1/chat/completions"}


def test_only_an_unknown_model_name_makes_another_name_a_fallback(ws, provider):
    provider.script = lambda request: MockAnswer(model="amara-s1.2-0601")
    ws.job(prompt_rows(1))
    assert ws.run().ok == 1
    summary = ws.run(model="Amara S12")
    assert (summary.stopped, summary.pending, summary.prompt_tokens > 0) == ("model", 1, True) and MODEL in ws.warnings


@pytest.mark.parametrize("reply, max_requests", [(MockAnswer("Cut", "length"), 28), (MockAnswer(""), 100)])
def test_a_job_whose_rows_all_fail_stops_early(ws, provider, reply, max_requests):
    provider.script = lambda request: reply
    ws.job(prompt_rows(500), limits={"attempts": 2})
    assert ws.run().stopped == "all_failing" and len(provider.requests) <= max_requests


def test_an_outage_uses_no_attempts(ws, provider):
    provider.script = lambda request: MockError(503) if 10 < request.number <= 20 else None
    ws.job(prompt_rows(40), limits={"attempts": 1, "concurrency": 1})
    assert ws.run().ok == 40


def test_a_block_of_bad_rows_does_not_hide_the_good_ones_behind_it(ws, provider):
    provider.script = lambda request: MockError(500) if 5 <= int(request.prompt.split()[1]) < 25 else None
    ws.job(prompt_rows(60), limits={"attempts": 1, "concurrency": 1})
    summary = ws.run()
    assert (summary.ok, summary.failed, summary.stopped) == (40, 20, None)


@pytest.mark.parametrize("reply, reason", [(MockError(503), "outage"), (MockError(429), "quota")])
def test_a_run_with_no_success_stops_when_its_patience_runs_out(ws, provider, reply, reason):
    provider.script = lambda request: reply
    ws.job(prompt_rows(30))
    summary = ws.run()
    assert (summary.stopped, summary.pending) == (reason, 30) and summary.seconds >= 300


def test_an_address_that_was_never_reached_is_given_up_on(ws):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        ws.job(prompt_rows(3), base_url=f"http://127.0.0.1:{silent.getsockname()[1]}", limits={"attempts": 1})
        summary = ws.run()
    assert (summary.stopped, summary.pending, summary.prompt_tokens) == ("outage", 3, 0) and summary.seconds < 20


def test_throttling_waits_as_asked_and_uses_no_attempt(ws, provider):
    provider.script = lambda request: (
        MockError(429, headers={"retry-after-ms": "30000"}) if request.occurrence < 3 else None
    )
    ws.job(prompt_rows(1), limits={"attempts": 1})
    assert ws.run().ok == 1 and provider.requests[2].at - provider.requests[0].at >= 60


@pytest.mark.parametrize("limits", [{"rpm": 1200}, {"tpm": 1200 * 500}])
def test_a_fixed_rate_limit_allows_no_initial_burst(ws, provider, limits):
    provider.script = lambda request: MockAnswer(usage={"prompt_tokens": 400, "completion_tokens": 100})
    ws.job([{"prompt": f"{n} " + "leaf " * 320} for n in range(15)], limits=limits, params={"max_tokens": 100})
    assert ws.run().seconds >= 12 / 20


def test_a_request_above_tpm_does_not_block_the_rest(ws):
    ws.job([{"prompt": "long " * 90_000}, {"prompt": "short"}], limits={"tpm": 60_000})
    ws.run()
    assert ws.column("status") == ["failed", "ok"] and "tpm" in ws.column("error_message")[0]


def test_concurrency_is_reached_under_a_low_limit_on_open_files(ws, provider):
    import resource

    gate = threading.Event()
    provider.script = lambda request: MockAnswer(gate=gate if request.number > 8 else None)
    ws.job(prompt_rows(200), limits={"concurrency": 120})
    run = ws.start("run", "job.toml", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1024)))
    wait_for(lambda: len(provider.requests) >= 128)
    gate.set()
    assert (run.wait(60), provider.peak_in_flight) == (0, 120)
    limited_run = ws.cli(
        "run", "job.toml", "-o", "b.parquet", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    )
    assert "ulimit" in limited_run.stderr and len(provider.requests) == 400


def test_the_next_run_starts_from_the_rate_that_this_one_learned(ws, provider):
    provider.script = lambda request: MockError(429) if request.number in (10, 40) else None
    ws.job(prompt_rows(60))
    learned_rate = ws.run(limit=50).pace["per_second"]
    assert learned_rate and ws.run().pace["per_second"] == learned_rate
