"""Tests prices, the recorded cost of attempts, and budgets."""

import re

import pytest
from provider import MockAnswer, RawResponse, make_chunk, sse
from workspace import MODEL, PRICES, prompt_rows

from bulkgen.config.settings import CostConfig, JobConfig, Price
from bulkgen.providers.prices import PriceOptions, Prices, calculate_cost
from bulkgen.providers.profiles import PROFILES
from bulkgen.records import DAY_S, Usage, UsageTotals
from bulkgen.send.budget import Budget, Reservation
from bulkgen.text import format_usd


def test_cached_tokens_are_charged_once_and_hidden_thinking_as_output():
    price = Price(input=2, output=10, cached=0.5)
    assert calculate_cost(Usage(1000, 100, 1100, 600), price) == pytest.approx(0.0021)
    assert calculate_cost(Usage(1000, 100, 1500), price) == pytest.approx(0.007)
    assert calculate_cost(Usage(), price) is None


def test_a_model_never_gets_the_price_of_another_model():
    job_price = Price(1, 2, 1)
    syntic = Prices(JobConfig.from_settings(prices={MODEL: job_price}).costs, PROFILES["syntic"])
    assert syntic.for_reply(MODEL, "amara-s1.2-0601", 1, is_fallback=False) == job_price
    assert syntic.for_reply(MODEL, "Amara Quick", 1, is_fallback=False) is None
    assert syntic.for_reply(MODEL, "other", 1, is_fallback=True) is syntic.for_model("gpt-4o-mini") is None
    openai = Prices(CostConfig(), PROFILES["openai"])
    assert (openai.for_model("gpt-4o-mini")._replace(web_search=None), openai.for_model("gpt-4o-mini-of-my-own")) == (
        Price(0.15, 0.6, 0.075),
        None,
    )


@pytest.mark.parametrize("per, spent", [("day", 4), ("month", 6)])
def test_a_budget_counts_its_own_period(per, spent):
    earlier = UsageTotals(usd_by_day={30: 1.0, 31: 2.0, 33: 4.0})
    third_of_february = 33.5 * DAY_S
    budget = Budget(CostConfig(budget=7, budget_per=per), earlier, UsageTotals(), third_of_february)
    assert budget.covers(Reservation(7 - spent), third_of_february)
    assert not budget.covers(Reservation(7.01 - spent), third_of_february)


def test_a_budget_holds_with_many_in_flight_and_outlives_the_journal(ws, provider):
    provider.script = lambda request: MockAnswer(usage={"prompt_tokens": 50, "completion_tokens": 990}, delay_s=0.02)
    limits = {"concurrency": 100, "budget": 0.5, "budget_per": "month"}
    ws.job(prompt_rows(200), prices=PRICES, params={"max_tokens": 990}, limits=limits)
    assert (ws.run().stopped, len(provider.requests)) == ("budget", 49)
    ws.lose_journal()
    assert ws.run().requests == 0
    assert ws.json("status", "job.toml")["cost_usd"] == pytest.approx(0.49)


@pytest.mark.parametrize("keys", [{}, {"prices": PRICES, "params": {"max_tokens": 5}}])
def test_the_highest_cost_so_far_is_reserved_when_the_provider_reports_costs(ws, provider, keys):
    provider.script = lambda request: MockAnswer(usage={"cost": 0.1}, delay_s=0.02)
    ws.job(prompt_rows(50), provider="synaps", limits={"budget": 0.55}, **keys)
    assert ws.run().cost_usd == pytest.approx(0.5)
    assert {attempt["cost_source"] for attempt in ws.ledger()} == {"provider"}


def test_a_reply_without_usage_still_counts_against_a_budget(ws, provider):
    provider.script = lambda request: MockAnswer("x" * 40_000, usage=None)
    ws.job(prompt_rows(30), prices=PRICES, limits={"budget": 0.15})
    assert (ws.run().stopped, len(provider.requests)) == ("budget", 1)


def test_a_run_with_a_budget_stops_when_costs_are_unknown(ws, provider):
    ws.job(prompt_rows(30), limits={"budget": 1})
    assert "[prices." in ws.refusal()
    provider.script = lambda request: RawResponse([sse(make_chunk("stop", content="Free?"))])
    summary = ws.run(provider="synaps", base_url=ws.provider.url)
    assert (summary.stopped, summary.requests, "prices" in summary.stop_message) == ("budget", 3, True)


def test_a_row_that_costs_more_than_the_budget_does_not_block_the_rest(ws):
    ws.job(
        [{"id": "big", "prompt": "x" * 20_000}, *prompt_rows(3)],
        params={"max_tokens": 10},
        limits={"token_budget": 5000},
    )
    summary = ws.run()
    assert (summary.ok, summary.stopped, "row big" in summary.stop_message) == (3, "budget", True)


def test_a_cost_is_fixed_when_it_is_incurred(ws, provider):
    provider.script = lambda request: MockAnswer(usage={"prompt_tokens": 1000, "completion_tokens": 0})
    ws.job(prompt_rows(1), prices=PRICES)
    ws.run()
    ws.job(prompt_rows(2), prices={MODEL: {"input": 4, "output": 4}})
    ws.run()
    assert ws.column("cost_usd") == [0.002, 0.004] == [attempt["cost_usd"] for attempt in ws.ledger()]


def test_another_billing_source_stops_the_run_and_keeps_its_answer(ws, provider):
    provider.script = lambda request: (
        MockAnswer(headers={"x-syntic-billing-source": "wallet"}) if request.number > 3 else None
    )
    ws.job(prompt_rows(10), limits={"concurrency": 1, "billing_source": "plan"})
    summary = ws.run()
    assert (summary.stopped, summary.exit_code, summary.ok) == ("billing_source", 4, 4)


def test_small_amounts_keep_three_figures():
    amounts = [0, 0.0000012, 0.080943, 0.05, 0.09999, 1234.567]
    assert list(map(format_usd, amounts)) == ["$0.00", "$0.0000012", "$0.0809", "$0.05", "$0.10", "$1,234.57"]


def test_prices_cover_service_tiers_cache_writes_and_gemini_model_prefixes():
    openai = Prices(CostConfig(), PROFILES["openai"])
    gemini = Prices(CostConfig(), PROFILES["gemini"])
    assert (
        openai.for_model("gpt-5", options=PriceOptions("priority")).output
        > openai.for_model("gpt-5").output
        > openai.for_model("gpt-5", options=PriceOptions("flex")).output
    )
    assert gemini.for_model("models/gemini-2.5-flash") == gemini.for_model("gemini-2.5-flash") is not None
    usage = Usage(1000, 0, 1000, 100, cache_write_tokens=600, cache_write_1h_tokens=200)
    assert calculate_cost(usage, Price(1, 1, 0.1, 1.25, 2)) == pytest.approx((300 + 10 + 500 + 400) / 1e6)


@pytest.mark.parametrize("cheap", [1, 5, 30])
def test_cheap_first_replies_do_not_let_a_run_exceed_its_budget(ws, provider, cheap):
    provider.script = lambda request: MockAnswer(usage={"completion_tokens": 1 if request.number <= cheap else 3000})
    ws.job(prompt_rows(400), prices=PRICES, limits={"budget": 0.2, "concurrency": 200})
    summary = ws.run()
    assert summary.stopped == "budget" and 0.15 < summary.cost_usd <= 0.2


@pytest.mark.parametrize(
    "reply, keys",
    [
        (MockAnswer("x" * 400, usage={"prompt_tokens": 0, "completion_tokens": 0}), {}),
        (MockAnswer("x" * 400, usage={"completion_tokens": 0}), {}),
        (
            MockAnswer(model="Large", usage={"completion_tokens": 10}, headers={"x-syntic-model-downgraded": "1"}),
            {
                "allow_fallback": True,
                "prices": {MODEL: {"input": 0, "output": 1}, "Large": {"input": 0, "output": 100}},
            },
        ),
    ],
)
def test_a_budget_holds_when_replies_understate_usage_or_come_from_a_costlier_model(ws, provider, reply, keys):
    """Each reply is worth at least $0.001."""
    provider.script = lambda request: reply
    ws.job(
        prompt_rows(60),
        **{"prices": PRICES} | keys,
        params={"max_tokens": 100},
        limits={"budget": 0.02, "concurrency": 30},
    )
    assert ws.run().stopped == "budget" and len(provider.requests) <= 20


def test_a_reservation_includes_the_cost_of_images(ws, provider):
    provider.script = lambda request: MockAnswer(usage={"prompt_tokens": 25_000})
    keys = {"images": ["http://127.0.0.1:9/a.png"], "params": {"max_tokens": 10}}
    ws.job(prompt_rows(20), prices=PRICES, limits={"budget": 0.16}, **keys)
    assert ws.run().cost_usd <= 0.16


def test_a_total_that_lacks_prices_says_so_and_outlives_the_journal(ws):
    ws.job([{"prompt": "a"}, *({"prompt": "b", "model": "Amara Quick"} for _ in range(2))], prices=PRICES)
    assert ws.run().unpriced_requests == 2
    ws.lose_journal()
    assert re.search(r"\$[\d.]+ and 2 unpriced requests", ws.cli("status", "job.toml").stdout)
