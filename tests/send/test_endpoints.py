"""Tests jobs that have several endpoints, and the headers that are sent to each."""

import time

import pyarrow.parquet as pq
import pytest
from provider import MockAnswer, MockError, MockProvider, make_tool_call
from workspace import PRICES, prompt_rows

SECRET = "gw-5f1e9c7a3b2d4e60"
TOOL = 'def stock(sku: str) -> int:\n    "How many."\n    return 3\n'


@pytest.fixture
def other():
    server = MockProvider()
    yield server
    server.stop()


def two_endpoint_job(ws, other, rows=30, first=None, second=None, **keys):
    """Write a job with the endpoints "a", at the usual provider, and "b", at the other one."""
    endpoints = [{"name": "a"} | (first or {}), {"name": "b", "base_url": other.url} | (second or {})]
    ws.job(prompt_rows(rows) if isinstance(rows, int) else rows, endpoints=endpoints, **keys)


@pytest.mark.parametrize(
    "refusal, reason",
    [
        (MockError(402), "credit"),
        (MockError(404, None, "No such model."), "model"),
        (MockError(403), "auth"),
        (MockError(429, headers={"Retry-After": "9999"}), "quota"),
        (MockAnswer(headers={"x-syntic-model-downgraded": "1"}), "model"),
    ],
)
@pytest.mark.parametrize("rows", [2, 40])
def test_the_rows_of_a_retired_endpoint_go_to_the_others(ws, provider, other, refusal, reason, rows):
    provider.script = lambda request: refusal
    two_endpoint_job(ws, other, rows, second={"standby": True})
    summary = ws.run()
    retired = [endpoint["retired"] for endpoint in summary.endpoints]
    assert (summary.ok, summary.exit_code, retired) == (rows, 0, [reason, None])
    assert set(ws.column("endpoint")) == {"b"} and len(provider.requests) <= 8 and "Endpoint a" in ws.warnings
    assert ws.status().endpoints == summary.endpoints


def test_an_endpoint_is_paused_during_an_outage_and_used_again_afterwards(ws, provider, other):
    provider.script = lambda request: MockError(503) if request.number <= 10 else None
    two_endpoint_job(ws, other, 120, second={"standby": True}, limits={"attempts": 2, "rpm": 600, "patience": 1})
    assert ws.run().ok == 120 and other.requests and set(ws.column("endpoint")[-40:-20]) == {"a"}


def test_the_run_stops_only_when_all_endpoints_are_down(ws, provider, other):
    provider.script = lambda request: MockError(503)
    other.script = provider.script
    two_endpoint_job(ws, other, limits={"patience": 60})
    summary = ws.run()
    assert (summary.stopped, summary.pending) == ("outage", 30) and summary.seconds >= 60


def test_a_row_that_fails_everywhere_uses_its_attempts_and_no_more(ws, provider, other):
    provider.script = lambda request: MockError(500) if request.prompt == "topic 3" else None
    other.script = provider.script
    two_endpoint_job(ws, other, limits={"attempts": 4})
    assert ws.run().failed == 1 and (provider.requests_by_prompt["topic 3"], other.requests_by_prompt["topic 3"]) == (
        2,
        2,
    )


def test_a_long_wait_at_one_endpoint_delays_no_row(ws, provider, other):
    provider.script = lambda request: MockError(429, headers={"Retry-After": "200"})
    two_endpoint_job(ws, other)
    summary = ws.run()
    assert summary.ok == 30 and summary.seconds < 100


def test_a_tool_loop_stays_until_its_endpoint_is_retired(ws, provider, other):
    def script(request):
        return (
            MockAnswer(tool_calls=[make_tool_call("c", "stock", '{"sku": "a"}')]) if len(request.messages) < 5 else None
        )

    provider.script = script
    other.script = script
    ws.write("t.py", TOOL)
    two_endpoint_job(ws, other, 12, tools=["t.py:stock"])
    ws.run()
    assert set(provider.requests_by_prompt.values()) == set(other.requests_by_prompt.values()) == {3}
    provider.script = lambda request: MockError(402) if len(request.messages) > 1 else script(request)
    summary = ws.run(output="again.parquet")
    assert summary.ok == 12 and sum(attempt["error_code"] is None for attempt in ws.ledger("again.parquet")) == 36


def test_an_endpoint_replaces_the_default_model_but_not_one_that_a_row_or_flag_names(ws, provider, other):
    rows = [*prompt_rows(20), {"id": "own", "prompt": "x", "model": "Amara Quick"}]
    prices = PRICES | {"theirs": {"input": 1000, "output": 0}}
    two_endpoint_job(ws, other, rows, second={"provider": "synaps", "model": "theirs"}, prices=prices)
    ws.run()
    assert {request.body["model"] for request in other.requests} == {"theirs"} and ws.column("endpoint")[-1] == "a"
    attempts_at_b = [attempt for attempt in ws.ledger() if attempt["endpoint"] == "b"]
    assert all(
        attempt["provider"] == "synaps" and attempt["cost_usd"] == attempt["prompt_tokens"] / 1000
        for attempt in attempts_at_b
    )
    before = ws.column("endpoint")
    ws.lose_journal()
    assert ws.run().requests == 0 and ws.column("endpoint") == before
    provider.script = lambda request: MockError(402)
    summary = ws.run(output="again.parquet")
    assert (summary.stopped, summary.ok, summary.pending) == ("credit", 20, 1)
    two_endpoint_job(ws, other, first={"model": "ours"}, second={"model": "theirs"})
    assert "none can be asked" in ws.refusal(model="third")


def test_the_limits_of_the_job_cover_all_endpoints_together(ws, provider, other):
    peaks = []

    def record_in_flight(request):
        peaks.append(provider.in_flight + other.in_flight)
        time.sleep(0.01)

    provider.script = record_in_flight
    other.script = record_in_flight
    two_endpoint_job(ws, other, 40, limits={"concurrency": 3})
    ws.run()
    assert max(peaks) == 3
    two_endpoint_job(ws, other, 41, first={"rpm": 60}, limits={"rpm": 240}, output="limited.parquet")
    summary = ws.run()
    assert summary.seconds > 9 and summary.endpoints[0]["requests"] <= summary.seconds + 2


def test_a_cheap_endpoint_is_used_when_the_budget_cannot_cover_an_expensive_one(ws, provider, other):
    prices = PRICES | {"expensive": {"input": 1e6, "output": 1e6}}
    two_endpoint_job(
        ws,
        other,
        first={"provider": "openai", "base_url": provider.url, "model": "expensive"},
        second={"provider": "openai"},
        prices=prices,
    )
    assert ws.run(budget=1, max_tokens=10).ok == 30 and not provider.requests


def test_headers_stay_with_their_provider_and_out_of_files(ws, provider, other, monkeypatch):
    monkeypatch.setenv("GATEWAY", SECRET)
    provider.script = lambda request: MockError(400, None, f"Bad {request.headers['x-gateway']}")
    other.script = lambda request: MockError(400)
    headers = {"X-Gateway": "Token ${GATEWAY}", "X-Team": "shop"}
    two_endpoint_job(
        ws,
        other,
        4,
        first={"headers": {"X-Team": "a"}},
        second={"provider": "synaps"},
        headers=headers,
        api_key_env="GATEWAY",
    )
    ws.cli("run", "job.toml", "--header", f"X-More={SECRET}x", code=3)
    assert [provider.requests[0].headers[name] for name in ("x-gateway", "x-team", "x-more")] == [
        f"Token {SECRET}",
        "a",
        f"{SECRET}x",
    ]
    assert SECRET not in str(other.requests[0].headers) + str(ws.rows()) and "Bad Token [key]" in ws.column(
        "error_message"
    )
    assert not any(SECRET.encode() in file.read_bytes() for file in ws.folder.iterdir())
    ws.retry(base_url=other.url)
    assert "x-gateway" not in other.requests[-1].headers
    monkeypatch.setenv("GATEWAY", "a\nb")
    assert "GATEWAY" in ws.refusal()


@pytest.mark.parametrize(
    "keys, cause",
    [
        ({"headers": {"X": "a\nb"}}, "no line break"),
        ({"headers": {"X Y": "a"}}, "name of a header"),
        ({"headers": {"X": "${NOT_SET}"}}, "NOT_SET"),
        ({"endpoints": [{"name": "2"}, {}]}, "Two endpoints"),
        ({"endpoints": [{"stanby": True}]}, '"standby"'),
        ({"endpoints": [{"provider": "azure"}]}, "Endpoint 1: azure has no address"),
        ({"endpoints": {"name": "a"}}, "double brackets"),
    ],
)
def test_invalid_endpoint_and_header_settings_are_refused(ws, keys, cause):
    ws.job(prompt_rows(1), **keys)
    assert cause in ws.refusal()


def test_batches_use_the_first_endpoint_and_overdue_rows_use_all_of_them(ws, batches, other):
    batches.keeps_batches_open = True
    endpoints = [{"name": "a", "model": "first"}, {"name": "b", "provider": "syntic", "base_url": other.url}]
    ws.batch_job(prompt_rows(20), {"due": 60, "poll": 30}, endpoints=endpoints)
    assert ws.run().ok == 20 and set(ws.column("endpoint")) == {"a", "b"}
    assert {body["model"] for batch in batches.batches.values() for body in batch.bodies.values()} == {"first"}


def test_rows_whose_only_endpoint_stays_down_are_left_for_the_next_run(ws, provider, other):
    provider.script = lambda request: MockError(503)
    rows = [row | ({"model": "big"} if n % 2 else {}) for n, row in enumerate(prompt_rows(30))]
    two_endpoint_job(ws, other, rows, second={"model": "Amara Quick"}, limits={"patience": 20})
    summary = ws.run()
    assert (summary.ok, summary.pending, summary.stopped) == (15, 15, "outage")


def test_a_conversation_leaves_an_endpoint_that_keeps_failing_it(ws, provider, other):
    provider.script = lambda request: (
        MockAnswer(tool_calls=[make_tool_call("c", "stock", '{"sku": "A"}')])
        if request.occurrence == 1
        else MockError(503)
    )
    ws.write("tools.py", TOOL)
    two_endpoint_job(ws, other, 1, tools=["tools.py:stock"])
    assert (ws.run().ok, len(provider.requests), other.requests[0].messages[-1]["role"]) == (1, 3, "tool")


def test_a_short_secret_in_a_header_flag_is_not_stored(ws):
    ws.job(prompt_rows(1))
    ws.cli("run", "job.toml", "--header", "X-Api-Key=abc123def", "--header", "X-Team=shop")
    stored = pq.read_schema(ws.folder / "out.parquet").metadata[b"bulkgen"]
    assert b"abc123def" not in stored and b"X-Team=shop" in stored
