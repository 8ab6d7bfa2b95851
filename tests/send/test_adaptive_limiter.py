"""Tests the adaptive rate limiter, with its one set of constants, against many simulated providers."""

from dataclasses import replace
from statistics import fmean

import pytest
from simulation import SCENARIOS, Scenario, random_scenario, simulate, simulate_two_jobs


@pytest.mark.parametrize(
    "name, min_utilization, max_throttles_per_row",
    [
        ("bucket", 0.95, 0.03),
        ("slow answers", 0.9, 0.06),
        ("window", 0.92, 0.04),
        ("moving limit", 0.92, 0.04),
        ("cap", 0.93, 0.03),
        ("small bucket", 0.95, 0.03),
        ("window without Retry-After", 0.9, 0.05),
        ("one-second window", 0.93, 0.07),
        ("low rate", 0.92, 0.055),
        ("large bucket", 0.95, 0.05),
        ("sharp drop", 0.85, 0.05),
        ("shared key", 0.88, 0.05),
        ("low cap", 0.9, 0.05),
        ("uneven sizes", 0.8, 0.07),
        ("short job", 0.95, 0.1),
    ],
)
def test_the_limiter_stays_just_under_a_hidden_limit(name, min_utilization, max_throttles_per_row):
    for seed in range(3):
        result = simulate(replace(SCENARIOS[name], seed=seed))
        assert result.utilization >= min_utilization
        assert result.throttles_per_row <= max_throttles_per_row


@pytest.mark.parametrize(
    "kind, min_utilization", [("bucket", 0.85), ("fixed", 0.85), ("sliding", 0.8), ("cap", 0.85), ("queue", 0.95)]
)
def test_the_limiter_uses_most_of_the_limit_of_random_providers(kind, min_utilization):
    results = [simulate(random_scenario(kind, seed)) for seed in range(10)]
    assert fmean(result.utilization for result in results) >= min_utilization
    assert fmean(result.throttles_per_row for result in results) <= 0.06


def test_a_concurrency_cap_is_distinguished_from_a_rate_limit():
    under_cap = simulate(SCENARIOS["cap"]).learned_limits
    assert under_cap.cap == pytest.approx(40, abs=2)
    assert under_cap.per_second is None
    under_rate_limit = simulate(SCENARIOS["small bucket"]).learned_limits
    assert under_rate_limit.cap is None
    assert under_rate_limit.per_second == pytest.approx(100, rel=0.05)


def test_a_server_queue_is_kept_short():
    assert simulate(SCENARIOS["queue"]).peak_concurrency <= 40


def test_a_job_finishes_quickly_when_the_provider_has_no_limit():
    assert simulate(SCENARIOS["no limit"]).seconds < 20


def test_latency_in_a_slow_queue_stays_within_the_timeout():
    assert simulate(Scenario("queue", rows=200, latency_s=60, slots=1)).learned_limits.in_flight <= 4


@pytest.mark.parametrize("limits_tokens", [False, True])
def test_rate_limit_headers_prevent_nearly_all_throttles(limits_tokens):
    scenario = replace(SCENARIOS["small bucket"], sends_limit_headers=True, limits_tokens=limits_tokens, burst=50)
    result = simulate(scenario)
    assert result.utilization >= 0.95
    assert result.throttles_per_row <= 0.01


def test_learned_limits_give_a_better_start_and_do_not_hide_a_higher_limit():
    learned = simulate(SCENARIOS["low rate"]).learned_limits
    short_job = replace(SCENARIOS["low rate"], rows=60)
    assert simulate(short_job, learned).throttles_per_row < simulate(short_job).throttles_per_row
    assert simulate(replace(SCENARIOS["bucket"], rows=20_000), learned).utilization >= 0.75


@pytest.mark.parametrize("seed", range(6))
def test_a_second_job_on_the_same_key_takes_over_when_the_first_ends(seed):
    scenario = Scenario("bucket", rows=1500, latency_s=0.3, rate=40, burst=20, seed=seed)
    utilization, throttles_per_row = simulate_two_jobs(scenario, second_job_rows=900, second_job_start_s=8)
    assert utilization >= 0.9
    assert throttles_per_row <= 0.05


def test_throttles_that_come_back_out_of_order_never_give_a_negative_rate():
    assert simulate(random_scenario("bucket", 27)).throttles_per_row < 0.2
