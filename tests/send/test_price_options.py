"""Tests the prices that depend on how a request is served: in a batch, at a service tier, or in fast mode."""

import pytest
from provider import MockAnswer
from workspace import prompt_rows

import bulkgen
from bulkgen.config.settings import CostConfig, Price
from bulkgen.providers.prices import PriceOptions, Prices
from bulkgen.providers.profiles import PROFILES

only_files = pytest.mark.parametrize("batches", ["openai"], indirect=True)
only_inline = pytest.mark.parametrize("batches", ["anthropic"], indirect=True)
OPUS = "claude-opus-5"
MOSTLY_CACHED = {"prompt_tokens": 5000, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 4000}}


def prices(provider, *, in_batches=False, **config):
    return Prices(CostConfig(**config), PROFILES[provider], in_batches=in_batches)


def fast_job(ws, **keys):
    defaults = {"model": OPUS, "prices": None, "batch": False, "params": {"speed": "fast", "max_tokens": 1000}}
    ws.batch_job(prompt_rows(2), api="messages", **defaults | keys)


def test_a_batch_has_the_rates_of_the_table_or_else_half_of_the_live_ones():
    live = prices("openai").for_model("gpt-4.1")
    batch = prices("openai", in_batches=True).for_model("gpt-4.1", options=PriceOptions("priority"))
    assert (batch.input, batch.cached) == (live.input / 2, live.cached)
    assert prices("azure", in_batches=True).for_model("gpt-4.1") == prices("azure").for_model("gpt-4.1").scale(0.5)


def test_the_prices_and_the_batch_factor_of_a_job_come_before_the_table():
    own_price = prices("openai", in_batches=True, prices={"gpt-4.1": Price(4, 8, 2)})
    assert own_price.for_model("gpt-4.1") == Price(2, 4, 1)
    own_factor = prices("openai", in_batches=True, batch_factors={"alias": 0.25})
    served = own_factor.for_reply("alias", "gpt-4.1-2025-04-14", 10, is_fallback=False)
    assert served == prices("openai").for_model("gpt-4.1").scale(0.25)


def test_a_cheaper_tier_reserves_the_standard_price():
    openai = prices("openai")
    worst_case = openai.worst_case("gpt-5", 10, PriceOptions("flex"), allow_fallback=False)
    assert worst_case.output == openai.for_model("gpt-5").output


@only_files
def test_projections_of_a_mostly_cached_batch_match_its_cost(ws, batches):
    batches.script = lambda request: MockAnswer(usage=MOSTLY_CACHED)
    ws.batch_job(prompt_rows(4), model="gpt-4.1", prices=None)
    comparison = bulkgen.compare(ws.open_job(), 2, model=["gpt-4.1", "gpt-4o"], page=ws.folder / "page.html")
    planned = ws.plan()
    live = ws.plan(batch=False)
    cost_usd = ws.run().cost_usd
    assert planned.cost_usd == pytest.approx(cost_usd, rel=0.01) and cost_usd > 0.6 * live.cost_usd
    assert live.batch_saving_usd == pytest.approx(live.cost_usd - cost_usd, rel=0.01)
    assert comparison.candidates[0].projected_cost_usd == pytest.approx(2 * cost_usd)


@only_inline
@pytest.mark.parametrize("stream", [False, True])
def test_the_speed_that_was_served_sets_the_price_and_thinking_is_counted(ws, batches, stream):
    usage = {"input_tokens": 100, "output_tokens": 90, "output_tokens_details": {"thinking_tokens": 70}}
    speeds = {"topic 0": "fast", "topic 1": "standard"}
    batches.script = lambda request: MockAnswer(usage=usage | {"speed": speeds[request.prompt]})
    fast_job(ws, stream=stream)
    ws.run()
    fast_usd, standard_usd = ws.column("cost_usd")
    assert fast_usd == pytest.approx(2 * standard_usd) and ws.column("reasoning_tokens") == [70, 70]
    assert "seed" not in ws.warnings


@only_inline
def test_the_plan_and_the_budget_allow_for_fast_mode(ws, batches):
    fast_job(ws, params={"max_tokens": 1000})
    standard_usd = ws.plan().cost_usd
    fast_job(ws)
    assert ws.plan().cost_usd == pytest.approx(2 * standard_usd, rel=0.01)
    assert ws.run(budget=0.75 * standard_usd).stopped == "budget" and not batches.requests


@only_inline
def test_a_batch_leaves_out_the_fields_that_only_live_requests_take(ws, batches):
    fast_job(ws, batch=True, params={"speed": "fast", "fallbacks": []})
    assert ws.run().ok == 2 and "speed or fallbacks" in ws.warnings
    assert not any(request.body.keys() & {"speed", "fallbacks"} for request in batches.requests)
