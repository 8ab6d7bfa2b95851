"""Rows that keep failing are not bought again and again, and do not keep other rows from being sent."""

import pytest
from provider import MockAnswer, MockError, make_tool_call
from workspace import prompt_rows


def list_prompts(provider):
    """Return the prompts that the provider has received since the last call."""
    prompts = sorted(request.prompt for request in provider.requests)
    provider.requests.clear()
    return prompts


@pytest.mark.parametrize("reply", [MockAnswer(""), MockAnswer(tool_calls=[make_tool_call("1", "unknown", "{}")])])
def test_a_row_that_is_billed_for_every_failure_is_given_up_after_three_runs(ws, provider, maybe_lose_journal, reply):
    provider.script = lambda request: reply if request.prompt == "topic 1" else None
    ws.job(prompt_rows(2), limits={"attempts": 2})
    requests = []
    for _ in range(4):
        requests.append(ws.run().requests)
        maybe_lose_journal()
    assert requests == [3, 2, 2, 0]
    assert "bulkgen retry" in ws.column("error_message")[1]
    assert (ws.retry().requests, ws.run().requests) == (2, 0)


def test_a_failure_that_is_not_billed_is_tried_by_every_run(ws, provider):
    provider.script = lambda request: MockError(500) if request.prompt == "topic 1" else None
    ws.job(prompt_rows(2), limits={"attempts": 1})
    assert [ws.run().requests for _ in range(5)] == [2, 1, 1, 1, 1]


@pytest.mark.parametrize("is_allowed", [False, True])
@pytest.mark.parametrize("reply", [MockAnswer("", "length"), MockAnswer("<think>First, the", "length")])
def test_allow_truncated_buys_nothing_where_there_is_no_text(ws, provider, maybe_lose_journal, reply, is_allowed):
    provider.script = lambda request: reply
    ws.job(prompt_rows(1), params={"max_tokens": 5})
    ws.run(allow_truncated=is_allowed)
    maybe_lose_journal()
    assert ws.run(allow_truncated=not is_allowed).requests == 0
    assert "allow_truncated" not in ws.column("error_message")[0]
    assert ws.run(max_tokens=50).requests == 1


def test_under_a_limit_untried_rows_go_first_and_failed_rows_take_turns(ws, provider):
    provider.script = lambda request: MockAnswer("") if request.prompt in ("topic 0", "topic 1") else None
    ws.job(prompt_rows(3), limits={"limit": 1, "attempts": 1})
    sent = []
    for _ in range(5):
        ws.run()
        sent += list_prompts(provider)
    assert sent == ["topic 0", "topic 1", "topic 2", "topic 0", "topic 1"]


def test_a_retry_under_a_limit_reaches_every_failed_row(ws, provider):
    provider.script = lambda request: MockError(400, "bad_row")
    ws.job(prompt_rows(4))
    ws.run()
    list_prompts(provider)
    ws.retry(limit=2)
    ws.retry(limit=2)
    assert list_prompts(provider) == [f"topic {n}" for n in range(4)]


@pytest.mark.parametrize("dedupe", [False, True])
def test_a_row_that_the_budget_can_never_cover_does_not_use_up_the_limit(ws, provider, dedupe):
    large_rows = [{"id": f"large{n}", "prompt": str(n) * 9000} for n in range(3)]
    limits = {"limit": 2, "token_budget": 4000}
    ws.job([*large_rows, *prompt_rows(3)], params={"max_tokens": 10}, limits=limits, dedupe=dedupe)
    assert ws.plan().to_send == 2
    assert (ws.run().stopped, list_prompts(provider)) == ("budget", ["topic 0", "topic 1"])
