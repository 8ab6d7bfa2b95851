"""Tools that the provider runs: the answer, paused turns, the fees and the budget."""

import pytest
from provider import MockAnswer, json_response
from workspace import MODEL, prompt_rows

SEARCH_TOOL = {"type": "web_search_20250305", "name": "web_search", "max_uses": 2}
USE = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "roses"}}
RESULT = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}
FREE_TOKENS = {"input": 0, "output": 0}
on_anthropic = pytest.mark.parametrize("batches", ["anthropic"], indirect=True)


def build_message(*parts, stop_reason="end_turn", searches=0, **fields):
    blocks = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    usage = {"input_tokens": 10, "output_tokens": 10, "server_tool_use": {"web_search_requests": searches}}
    return {"type": "message", "model": MODEL, "content": blocks, "stop_reason": stop_reason, "usage": usage} | fields


def write_job(ws, rows=1, price=FREE_TOKENS, **keys):
    params = {"max_tokens": 20, "tools": [SEARCH_TOOL]}
    ws.job(prompt_rows(rows), provider="anthropic", api="messages", params=params, prices={MODEL: price}, **keys)


@on_anthropic
def test_the_answer_is_the_text_after_the_last_result(ws, batches):
    message = build_message("Searching.", USE, RESULT, "Once more.", USE, RESULT, "Prune ", "in March.", searches=2)
    batches.script = lambda request: json_response(message)
    write_job(ws)
    ws.run()
    assert ws.columns("content", "cost_usd") == [("Prune in March.", pytest.approx(0.02))]


@on_anthropic
def test_a_paused_turn_is_continued_even_by_a_later_run(ws, batches):
    messages = [
        build_message("Searching.", USE, stop_reason="pause_turn", container={"id": "c1"}),
        build_message(RESULT, "Prune ", stop_reason="pause_turn", searches=1),
        build_message("in March."),
    ]
    batches.script = lambda request: json_response(messages[request.number - 1])
    write_job(ws, limits={"turns": 2})
    assert ws.run().errors == {"too_many_turns": 1}
    ws.run(turns=3)
    assert ws.columns("content", "attempts", "tool_calls") == [("Prune in March.", 3, None)]
    last_request = batches.requests[-1]
    assert last_request.messages[1:] == [
        {"role": "assistant", "content": messages[0]["content"] + messages[1]["content"]}
    ]
    assert last_request.body["container"] == "c1"


@on_anthropic
def test_the_fees_are_estimated_and_reserved(ws, batches):
    batches.script = lambda request: json_response(build_message(USE, RESULT, "Done.", searches=2))
    write_job(ws, rows=30, price=FREE_TOKENS | {"web_search": 25}, limits={"budget": 0.52})
    assert ws.plan().cost_usd == pytest.approx(1.5)
    summary = ws.run()
    assert (summary.stopped, summary.cost_usd) == ("budget", pytest.approx(0.5))
    assert ws.plan().cost_usd == pytest.approx(1)


def test_a_search_that_the_usage_does_not_count_is_charged_once(ws, provider):
    provider.script = lambda request: MockAnswer("Done.")
    ws.job(prompt_rows(1), params={"web_search_options": {"search_context_size": "low"}}, prices={MODEL: FREE_TOKENS})
    assert ws.run().cost_usd == pytest.approx(0.01)


@on_anthropic
def test_a_batch_reserves_a_full_context_for_each_search(ws, batches):
    write_job(ws, rows=10, price={"input": 1, "output": 0}, batch=True, limits={"budget": 3.5, "wait": 0})
    batches.keeps_batches_open = True
    ws.run()
    assert batches.sizes == [3]


@on_anthropic
@pytest.mark.parametrize("limits", [{"budget": 1}, {"budget": 9}, {"token_budget": 1_000_000}])
def test_large_results_after_small_ones_stay_within_the_budget(ws, batches, limits):
    def search(request):
        usage = {"input_tokens": 100 if request.number < 10 else 450_000, "output_tokens": 10}
        return json_response(build_message(USE, RESULT, "Done.", usage=usage))

    batches.script = search
    write_job(ws, rows=40, price={"input": 1, "output": 1}, limits=limits)
    summary = ws.run()
    assert summary.ok >= 10 and "the provider's tools" in summary.stop_message
    assert summary.cost_usd <= limits.get("budget", 1)


@on_anthropic
@pytest.mark.parametrize("ttl, lines", [("5m", 4), ("1h", 2)])
@pytest.mark.parametrize("price", [{}, {"cache_write_1h": 200}])
def test_a_write_to_the_one_hour_cache_is_reserved_at_its_own_price(ws, batches, ttl, lines, price):
    part = {"type": "text", "text": "fern " * 2000, "cache_control": {"type": "ephemeral", "ttl": ttl}}
    rows = [{"id": n, "messages": [{"role": "user", "content": [part]}]} for n in range(6)]
    prices = {MODEL: {"input": 100, "output": 0, "cache_write": 125} | price}
    ws.batch_job(rows, {"budget": 3, "wait": 0}, prices=prices)
    batches.keeps_batches_open = True
    ws.run()
    assert batches.sizes == [lines]
