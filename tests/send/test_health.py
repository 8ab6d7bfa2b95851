"""Telling a provider that is down from rows that are bad. The time is handed in."""

import math
import random

import pytest

from bulkgen.send.health import Health, backoff_s


@pytest.fixture
def health():
    return Health(patience_s=300)


def fault(health, now, *, rows=1, sent_at=None, reached=True, new_row=True):
    for _ in range(rows):
        health.faulted(now, now if sent_at is None else sent_at, reached=reached, new_row=new_row)


def probe_gaps(health, now, count):
    gaps = []
    for _ in range(count):
        gaps.append(health.wait_s(now))
        now += gaps[-1]
        health.sent(now)
        fault(health, now, new_row=False)
    return gaps


@pytest.mark.parametrize("failures, longest_s", [(1, 0.5), (2, 1), (3, 2), (6, 16), (7, 30), (10_000, 30)])
def test_backoff_doubles_up_to_a_limit_less_up_to_half(monkeypatch, failures, longest_s):
    monkeypatch.setattr(random, "uniform", max)
    assert backoff_s(failures) == longest_s
    monkeypatch.setattr(random, "uniform", min)
    assert backoff_s(failures) == longest_s / 2


def test_a_well_provider_holds_nothing_back(health):
    health.sent(1)
    assert (health.down, health.wait_s(1), health.gives_up_at()) == (False, 0, math.inf)


def test_eight_rows_that_fault_in_a_row_mean_that_it_is_down(health):
    fault(health, 1, rows=7)
    assert (health.down, health.wait_s(1)) == (False, 0)
    fault(health, 2)
    assert (health.down, health.wait_s(2), health.streak.rows) == (True, 0.5, 8)


def test_one_bad_row_is_no_outage_however_often_it_faults(health):
    fault(health, 1)
    fault(health, 2, rows=50, new_row=False)
    assert (health.down, health.streak.rows, health.streak.is_outage) == (False, 1, False)


def test_an_answer_starts_the_count_again(health):
    fault(health, 1, rows=7)
    health.answered()
    fault(health, 2, rows=7)
    assert (health.down, health.streak.rows) == (False, 7)


def test_only_a_failed_probe_proves_an_outage(health):
    fault(health, 10, rows=8, sent_at=9)
    fault(health, 11, sent_at=9.5)
    assert not health.streak.is_outage
    fault(health, 12, sent_at=10.5)
    assert health.streak.is_outage


def test_an_answered_probe_shows_that_the_rows_were_bad(health):
    fault(health, 10, rows=8)
    streak = health.streak
    health.sent(10.5)
    health.answered()
    assert (health.down, health.wait_s(10.6), streak.is_outage) == (False, 0, False)


def test_being_out_of_reach_is_an_outage_at_once(health):
    fault(health, 1, reached=False)
    assert health.down and health.streak.is_outage


def test_an_outage_stays_one_for_the_rows_that_met_it(health):
    fault(health, 1, reached=False)
    streak = health.streak
    health.answered()
    assert streak.is_outage
    assert (health.streak.rows, health.streak.is_outage) == (0, False)


def test_probes_go_at_growing_gaps_up_to_a_limit(health):
    fault(health, 0, rows=8)
    gaps = probe_gaps(health, 0, 2000)
    assert gaps[:4] == pytest.approx([0.5, 0.75, 1.125, 1.6875])
    assert gaps[8:] == pytest.approx([12.814453125] + [15] * 1991)


def test_an_overdue_probe_may_go_now(health):
    fault(health, 0, rows=8)
    assert (health.wait_s(0.25), health.wait_s(9)) == (0.25, 0)


def test_the_next_outage_is_probed_from_the_shortest_gap(health):
    fault(health, 0, rows=8)
    probe_gaps(health, 0, 10)
    health.answered()
    fault(health, 100, rows=8)
    assert probe_gaps(health, 100, 2) == [0.5, 0.75]


def test_patience_runs_from_the_first_fault_since_an_answer(health):
    fault(health, 10, sent_at=4)
    fault(health, 50)
    assert health.gives_up_at() == 310
    health.answered()
    assert health.gives_up_at() == math.inf
    fault(health, 400)
    assert health.gives_up_at() == 700


@pytest.mark.parametrize("patience_s, gives_up_at", [(300, 17), (2, 12)])
def test_an_address_never_reached_gets_seven_seconds_from_the_first_try(patience_s, gives_up_at):
    health = Health(patience_s)
    fault(health, 15, sent_at=10, reached=False)
    assert health.gives_up_at() == gives_up_at


@pytest.mark.parametrize("reach", [Health.answered, lambda health: health.throttled(10), lambda h: fault(h, 10)])
def test_any_reply_earns_the_full_patience(health, reach):
    reach(health)
    fault(health, 15, sent_at=10, reached=False)
    assert health.gives_up_at() == 310


def test_nothing_but_throttles_is_a_quota(health):
    for now in range(5, 50):
        health.throttled(now)
    assert (health.down, health.gives_up_at(), health.stop_reason) == (False, 305, "quota")


def test_one_fault_among_throttles_makes_it_an_outage_until_the_next_answer(health):
    health.throttled(1)
    fault(health, 2)
    health.throttled(3)
    assert health.stop_reason == "outage"
    health.answered()
    health.throttled(4)
    assert health.stop_reason == "quota"


def test_a_throttle_ends_the_probing_but_does_not_renew_patience(health):
    fault(health, 1, rows=8)
    health.throttled(2)
    assert (health.down, health.gives_up_at()) == (False, 301)
