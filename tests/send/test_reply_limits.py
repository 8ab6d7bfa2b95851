"""A budget holds for requests that have no max_tokens, and the limit that it adds to them fails no row."""

import pytest
from provider import MockAnswer, MockError
from workspace import MODEL, prompt_rows

# A thousand tokens of output cost one cent.
PRICES = {MODEL: {"input": 0, "output": 10}}


def write_reply(request, tokens, **usage):
    """Return a reply of this many tokens, or as much of it as the request allows."""
    written = min(tokens, request.body.get("max_tokens", tokens))
    return MockAnswer(
        finish_reason="stop" if written == tokens else "length", usage={"completion_tokens": written, **usage}
    )


def list_limits(provider):
    return [request.body.get("max_tokens") for request in provider.requests]


@pytest.mark.parametrize("limits", [{"budget": 0.8}, {"token_budget": 80_000}])
def test_long_replies_after_short_ones_stay_within_the_budget(ws, provider, limits):
    provider.script = lambda request: write_reply(request, 5 if request.number < 12 else 50_000)
    ws.job(prompt_rows(40), prices=PRICES, limits=limits)
    summary = ws.run()
    assert (summary.stopped, summary.failed) == ("budget", 0)
    assert summary.completion_tokens <= 80_000


def test_each_choice_gets_its_part_of_the_budget(ws, provider):
    ws.job(prompt_rows(1), prices=PRICES, params={"n": 4}, limits={"budget": 0.2})
    ws.run()
    assert list_limits(provider) == [5000]


def test_a_reply_that_the_budget_cut_off_is_not_used_and_not_bought_again_without_more_room(
    ws, provider, maybe_lose_journal
):
    provider.script = lambda request: write_reply(request, 9000 if request.prompt == "topic 0" else 5)
    ws.job(prompt_rows(2), prices=PRICES, allow_truncated=True, limits={"budget": 0.05})
    assert (ws.run().stopped, ws.column("status")) == ("budget", ["pending", "pending"])
    maybe_lose_journal()
    assert (ws.run().requests, ws.column("status")) == (1, ["pending", "ok"])
    assert (ws.run(budget=0.1).requests, ws.column("finish_reason")) == (1, ["stop", "stop"])


def test_one_long_reply_is_asked_for_again_with_all_that_is_left(ws, provider):
    provider.script = lambda request: write_reply(request, 30_000 if request.prompt == "topic 9" else 5)
    ws.job(prompt_rows(20), prices=PRICES, limits={"budget": 1, "attempts": 1})
    summary = ws.run()
    assert (summary.ok, summary.requests) == (20, 21)


def test_an_ample_budget_adds_no_limit(ws, provider):
    ws.job(prompt_rows(20), prices=PRICES, limits={"budget": 100})
    ws.run()
    assert set(list_limits(provider)) == {None}


def test_a_reply_that_the_model_itself_cut_off_fails_its_row(ws, provider):
    provider.script = lambda request: MockAnswer(finish_reason="length", usage={"completion_tokens": 2000})
    ws.job(prompt_rows(1), prices=PRICES, limits={"budget": 1})
    assert (ws.run().requests, ws.column("error_code")) == (1, ["truncated"])


@pytest.mark.parametrize("message", ["max_tokens must be 4000 or less.", "The context holds only 4000 tokens."])
def test_a_limit_that_is_too_high_for_the_model_is_dropped(ws, provider, message):
    refusal = MockError(400, "invalid_value", message)
    provider.script = lambda request: refusal if request.body.get("max_tokens", 0) > 4000 else None
    ws.job(prompt_rows(60), prices=PRICES, limits={"budget": 1, "attempts": 1})
    summary = ws.run()
    assert summary.ok == 60 and summary.requests < 90


def test_a_prompt_that_is_too_long_does_not_remove_the_limits_of_other_rows(ws, provider):
    refusal = MockError(400, "context_length_exceeded")
    provider.script = lambda request: refusal if request.prompt == "topic 1" else None
    ws.job(prompt_rows(20), prices=PRICES, limits={"budget": 1})
    assert ws.run().failed == 1
    assert [request.prompt for request in provider.requests if "max_tokens" not in request.body] == ["topic 1"]


def test_a_reported_cost_shows_what_limit_the_budget_covers(ws, provider):
    def script(request):
        tokens = min(100 if request.number < 5 else 90_000, request.body.get("max_tokens", 100))
        return write_reply(request, 100 if request.number < 5 else 90_000, cost=tokens / 100_000)

    provider.script = script
    ws.job(prompt_rows(20), provider="openrouter", model="vendor/unlisted", limits={"budget": 0.5})
    summary = ws.run()
    assert summary.stopped == "budget" and summary.cost_usd <= 0.5


def write_unlisted_job(ws, provider, rows, count_tokens, budget, **keys):
    """Write a job for a model whose price shows only in its replies: $10 for a million tokens of either kind."""

    def answer(request):
        prompt_tokens = len(request.prompt) // 4
        tokens = count_tokens(request)
        cost = (prompt_tokens + min(tokens, request.body.get("max_tokens", tokens))) / 100_000
        return write_reply(request, tokens, prompt_tokens=prompt_tokens, cost=cost)

    provider.script = answer
    ws.job(rows, provider="openrouter", api_key_env="", model="new/model", limits={"budget": budget}, **keys)


@pytest.mark.parametrize("params", [{}, {"max_tokens": 30_000}])
@pytest.mark.parametrize("short_replies", [0, 10])
def test_long_replies_of_an_unlisted_model_stay_within_the_budget(ws, provider, params, short_replies):
    def count_tokens(request):
        return 5 if request.number <= short_replies else 30_000

    write_unlisted_job(ws, provider, prompt_rows(20), count_tokens, 0.2, params=params)
    summary = ws.run()
    assert (summary.stopped, summary.failed) == ("budget", 0)
    assert 0 < summary.cost_usd <= 0.2


def test_a_long_prompt_for_an_unlisted_model_stays_within_the_budget(ws, provider):
    rows = [*prompt_rows(2), {"id": "long", "prompt": "fern " * 20_000}]
    write_unlisted_job(ws, provider, rows, lambda request: 5, 0.2)
    assert (ws.run().stopped, ws.column("status")) == ("budget", ["ok", "ok", "pending"])


def test_max_tokens_is_lowered_only_until_the_price_of_an_unlisted_model_is_known(ws, provider):
    write_unlisted_job(ws, provider, prompt_rows(2), lambda request: 3000, 1, params={"max_tokens": 4000})
    assert ws.run().ok == 2
    first, *others = list_limits(provider)
    assert first < 2000 and others == [4000, 4000]


@pytest.mark.parametrize("params", [{}, {"max_tokens": 4000}])
def test_a_later_run_knows_the_price_of_an_unlisted_model(ws, provider, params, maybe_lose_journal):
    write_unlisted_job(ws, provider, prompt_rows(1), lambda request: 3000, 0.2, params=params)
    assert ws.run().requests == 2
    maybe_lose_journal()
    ws.input(prompt_rows(2))
    summary = ws.run()
    assert (summary.ok, summary.requests) == (2, 1)


def test_a_reply_that_is_too_long_for_the_budget_at_a_learned_price_is_not_bought_again(ws, provider):
    write_unlisted_job(ws, provider, prompt_rows(1), lambda request: 30_000, 0.2)
    ws.run()
    summary = ws.run()
    assert (summary.stopped, summary.requests) == ("budget", 0)
