"""The Messages dialect, and the breakpoints for prompt caching."""

import json

import pytest
from provider import API_KEY, MockAnswer, RawResponse, make_tool_call, sse
from workspace import MODEL, prompt_rows

from bulkgen.providers.headers import read_headers
from bulkgen.providers.reply import RateLimitStatus, Reply

pytestmark = pytest.mark.parametrize("batches", ["anthropic"], indirect=True)
PNG = b"\x89PNG\r\n"


def write_job(ws, rows, **settings):
    ws.job(rows, **{"provider": "anthropic", "api": "messages"} | settings)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_sends_thinking_back_unchanged(ws, batches, stream):
    calls = [make_tool_call("a", "stock", '{"sku": "é"}'), make_tool_call("b", "stock", '{"sku": "B"}')]
    batches.script = lambda request: (
        MockAnswer(tool_calls=calls) if len(request.messages) == 1 else MockAnswer("Three 🌿")
    )
    ws.write("t.py", 'def stock(sku: str) -> int:\n    "How many."\n    return 3\n')
    ws.write("a.png", PNG)
    params = {"thinking": {"type": "adaptive"}, "stop": "END", "seed": 1, "tool_choice": "required", "temperature": 0.2}
    write_job(
        ws, prompt_rows(1), system="Be brief.", images=["a.png"], tools=["t.py:stock"], params=params, stream=stream
    )
    ws.run()
    first, second = batches.requests
    assert first.headers["x-api-key"] == API_KEY
    assert first.headers["anthropic-version"] == "2023-06-01"
    assert "authorization" not in first.headers
    assert first.body["system"] == "Be brief."
    assert first.body["max_tokens"] == 4096
    assert first.body["stop_sequences"] == ["END"]
    assert "seed" not in first.body
    assert first.body["tool_choice"] == {"type": "any"}
    assert first.messages[0]["content"][1]["source"] == {
        "type": "base64",
        "media_type": "image/png",
        "data": "iVBORw0K",
    }
    _, assistant_message, tool_results = second.messages
    assert assistant_message["content"][0] == {"type": "thinking", "thinking": "Hm.", "signature": "s1"}
    assert assistant_message["content"][1]["input"] == {"sku": "é"}
    assert [block["tool_use_id"] for block in tool_results["content"]] == ["a", "b"]
    assert ws.columns("content", "reasoning", "finish_reason") == [("Three 🌿", "Hm.", "stop")]
    assert "ignores seed" in ws.warnings
    assert ws.run(api="chat").requests == 0


@pytest.mark.parametrize(
    "reply, code",
    [
        (MockAnswer("Half", "max_tokens"), "truncated"),
        (MockAnswer("Half", "model_context_window_exceeded"), "truncated"),
        (MockAnswer("No", "refusal"), "refused"),
        (MockAnswer("{", "schema_enforcement_failed"), "stream_error"),
        (MockAnswer("So far", "pause_turn"), "stream_error"),
        (MockAnswer(""), "empty"),
        (RawResponse([b'{"choices": []}'], "application/json"), "bad_response"),
        (RawResponse([b"[1]"], "application/json"), "bad_response"),
        (RawResponse([sse({"type": "message_start", "message": {"content": []}})]), "stream_error"),
        (RawResponse([sse({"type": "content_block_delta", "delta": 5})]), "stream_error"),
        (RawResponse([sse({"type": "error", "error": {"type": "overloaded_error"}})]), "overloaded_error"),
    ],
)
def test_an_unusable_reply_is_never_ok(ws, batches, reply, code):
    batches.script = lambda request: reply
    write_job(ws, prompt_rows(1), limits={"attempts": 1})
    ws.run()
    assert ws.columns("content", "error_code") == [(None, code)]


@pytest.mark.parametrize("field, is_native", [({"type": "string"}, True), ({"type": "integer", "minimum": 1}, False)])
def test_a_schema_is_sent_as_output_config_only_if_it_has_no_constraints(ws, batches, field, is_native):
    ws.write(
        "s.json",
        json.dumps({"type": "object", "properties": {"a": field}, "required": ["a"], "additionalProperties": False}),
    )
    write_job(ws, prompt_rows(1), schema="s.json")
    body = ws.plan().first_request
    assert ("output_config" in body) == is_native
    assert "JSON Schema" in body["system"]


def test_rate_limit_headers_are_read(batches):
    values = {"limit": "50", "remaining": "7", "reset": "1970-01-01T00:01:00Z"}
    headers = {
        f"anthropic-ratelimit-{resource}-{name}": value
        for resource in ("requests", "input-tokens")
        for name, value in values.items()
    }
    reply = Reply()
    read_headers(headers, reply, 20.0)
    assert reply.requests_left == reply.tokens_left == RateLimitStatus(50, 7, 40)


def test_only_the_first_request_writes_the_cache_and_pays_the_write_price(ws, batches):
    batches.script = lambda request: MockAnswer(delay_s=0.05 if request.number == 1 else 0)
    examples = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    prices = {MODEL: {"input": 4, "cached": 0.4, "cache_write": 5, "output": 0}}
    write_job(
        ws,
        prompt_rows(5),
        api=None,
        prompt_cache=True,
        system="Plain. " * 99,
        messages=examples,
        prompt="{{ prompt }}",
        prices=prices,
    )
    summary = ws.run()
    assert ["cache_control" in str(message) for message in batches.requests[0].messages] == [False, True, False]
    assert batches.requests[1].at - batches.requests[0].at > 0.04
    assert [bool(attempt["cache_write_tokens"]) for attempt in ws.ledger()] == [True, False, False, False, False]
    rates = {"input_tokens": 4, "cache_read_input_tokens": 0.4, "cache_creation_input_tokens": 5}
    bill = sum(request.usage.get(name, 0) * rate for request in batches.requests for name, rate in rates.items())
    assert summary.cost_usd == pytest.approx(bill / 1e6)
    assert ws.run(prompt_cache=False).requests == 0


@pytest.mark.parametrize(
    "name, model, has_breakpoints",
    [("openrouter", "anthropic/claude", True), ("openrouter", "openai/gpt", False), ("openai", "gpt", False)],
)
def test_cache_breakpoints_are_added_only_for_models_that_need_them(ws, batches, name, model, has_breakpoints):
    ws.job(prompt_rows(1), provider=name, model=model, prompt_cache=True, system="Be brief.")
    assert ("cache_control" in str(ws.plan().first_request)) == has_breakpoints
