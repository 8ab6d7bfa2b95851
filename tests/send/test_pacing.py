"""One controller with one set of constants, against simulated providers."""

from dataclasses import replace
from statistics import fmean

import pytest
from simulation import NAMED, Scenario, family, simulate, simulate_pair

# The least share of the limit to use, and the most refusals for each row.
BOUNDS = {
    "bucket": (0.95, 0.03),
    "slow": (0.9, 0.06),
    "window": (0.92, 0.04),
    "moving": (0.92, 0.04),
    "cap": (0.93, 0.03),
    "tight": (0.95, 0.03),
    "blind": (0.9, 0.05),
    "second": (0.93, 0.07),
    "three": (0.92, 0.055),
    "deep": (0.95, 0.05),
    "starved": (0.85, 0.05),
    "rival": (0.88, 0.05),
    "narrow": (0.9, 0.05),
    "lumpy": (0.8, 0.07),
    "brief": (0.95, 0.1),
}


@pytest.mark.parametrize("name", BOUNDS)
def test_it_sits_just_under_a_hidden_limit(name):
    for seed in range(3):
        result = simulate(replace(NAMED[name], seed=seed))
        assert result.use >= BOUNDS[name][0] and result.waste <= BOUNDS[name][1]


@pytest.mark.parametrize(
    "kind, use", [("bucket", 0.85), ("fixed", 0.85), ("sliding", 0.8), ("cap", 0.85), ("queue", 0.95)]
)
def test_it_does_well_across_a_wide_family(kind, use):
    results = [simulate(family(kind, seed)) for seed in range(20)]
    assert fmean(result.use for result in results) >= use
    assert fmean(result.waste for result in results) <= 0.06


def test_it_tells_a_cap_from_a_rate():
    cap, rate = simulate(NAMED["cap"]).finding, simulate(NAMED["tight"]).finding
    assert (cap.cap, cap.per_second) == (pytest.approx(40, abs=2), None)
    assert (rate.cap, rate.per_second) == (None, pytest.approx(100, rel=0.05))


def test_a_queue_is_kept_short_and_an_open_provider_is_filled():
    assert simulate(NAMED["queue"]).peak <= 40
    assert simulate(NAMED["open"]).seconds < 20


def test_a_slow_queue_stays_within_the_timeout():
    assert simulate(Scenario("queue", 200, 60, width=1)).finding.in_flight <= 4


@pytest.mark.parametrize("by_tokens", [False, True])
def test_limit_headers_spare_nearly_all_refusals(by_tokens):
    result = simulate(replace(NAMED["tight"], headers=True, by_tokens=by_tokens, burst=50))
    assert result.use >= 0.95 and result.waste <= 0.01


def test_the_last_finding_is_a_better_start_and_no_trap():
    short = replace(NAMED["three"], rows=60)
    found = simulate(NAMED["three"]).finding
    assert simulate(short, found).waste < simulate(short).waste
    assert simulate(replace(NAMED["bucket"], rows=20_000), found).use >= 0.75


@pytest.mark.parametrize("seed", range(6))
def test_a_second_job_on_the_key_takes_over_when_the_first_ends(seed):
    use, waste = simulate_pair(Scenario("bucket", 1500, 0.3, 40, 20, seed=seed), later_rows=900, later_at=8)
    assert use >= 0.9 and waste <= 0.05


def test_refusals_that_come_back_out_of_order_never_show_a_negative_rate():
    assert simulate(family("bucket", 27)).waste < 0.2
