"""Tests how an endpoint's health distinguishes an outage from rows that fail for reasons of their own."""

import math
import random

import pytest

from bulkgen.send.health import EndpointHealth, backoff_s


@pytest.fixture
def health() -> EndpointHealth:
    return EndpointHealth(patience_s=300)


def fail(health: EndpointHealth, now, *, rows=1, sent_at=None, reached=True, new_row=True):
    for _ in range(rows):
        health.on_failure(now, now if sent_at is None else sent_at, reached=reached, new_row=new_row)


def fail_probes(health: EndpointHealth, now, count):
    """Send probes that fail, each as soon as it is due, and return the gaps before them."""
    gaps = []
    for _ in range(count):
        gaps.append(health.wait_s(now))
        now += gaps[-1]
        health.on_send(now)
        fail(health, now, new_row=False)
    return gaps


@pytest.mark.parametrize("failures, max_s", [(1, 0.5), (2, 1), (3, 2), (6, 16), (7, 30), (10_000, 30)])
def test_backoff_doubles_up_to_a_maximum_with_up_to_half_taken_off_at_random(monkeypatch, failures, max_s):
    monkeypatch.setattr(random, "uniform", max)
    assert backoff_s(failures) == max_s
    monkeypatch.setattr(random, "uniform", min)
    assert backoff_s(failures) == max_s / 2


def test_a_healthy_endpoint_delays_no_request(health: EndpointHealth):
    health.on_send(1)
    assert (health.is_down, health.wait_s(1), health.gives_up_at()) == (False, 0, math.inf)


def test_an_endpoint_is_down_after_eight_consecutive_rows_fail(health: EndpointHealth):
    fail(health, 1, rows=7)
    assert (health.is_down, health.wait_s(1)) == (False, 0)
    fail(health, 2)
    assert (health.is_down, health.wait_s(2), health.streak.rows) == (True, 0.5, 8)


def test_one_bad_row_is_not_an_outage_however_often_it_fails(health: EndpointHealth):
    fail(health, 1)
    fail(health, 2, rows=50, new_row=False)
    assert (health.is_down, health.streak.rows, health.streak.is_outage) == (False, 1, False)


def test_an_answer_resets_the_count_of_failed_rows(health: EndpointHealth):
    fail(health, 1, rows=7)
    health.on_request_handled()
    fail(health, 2, rows=7)
    assert (health.is_down, health.streak.rows) == (False, 7)


def test_only_a_failed_probe_proves_an_outage(health: EndpointHealth):
    fail(health, 10, rows=8, sent_at=9)
    fail(health, 11, sent_at=9.5)
    assert not health.streak.is_outage
    fail(health, 12, sent_at=10.5)
    assert health.streak.is_outage


def test_an_answered_probe_shows_that_the_rows_were_bad(health: EndpointHealth):
    fail(health, 10, rows=8)
    streak = health.streak
    health.on_send(10.5)
    health.on_request_handled()
    assert (health.is_down, health.wait_s(10.6), streak.is_outage) == (False, 0, False)


def test_an_unreachable_endpoint_is_an_outage_at_once(health: EndpointHealth):
    fail(health, 1, reached=False)
    assert health.is_down
    assert health.streak.is_outage


def test_a_streak_remains_an_outage_after_the_endpoint_recovers(health: EndpointHealth):
    fail(health, 1, reached=False)
    streak = health.streak
    health.on_request_handled()
    assert streak.is_outage
    assert (health.streak.rows, health.streak.is_outage) == (0, False)


def test_the_gap_between_probes_grows_up_to_a_maximum(health: EndpointHealth):
    fail(health, 0, rows=8)
    gaps = fail_probes(health, 0, 2000)
    assert gaps[:4] == pytest.approx([0.5, 0.75, 1.125, 1.6875])
    assert gaps[8:] == pytest.approx([12.814453125] + [15] * 1991)


def test_an_overdue_probe_may_be_sent_at_once(health: EndpointHealth):
    fail(health, 0, rows=8)
    assert (health.wait_s(0.25), health.wait_s(9)) == (0.25, 0)


def test_the_next_outage_is_probed_from_the_shortest_gap(health: EndpointHealth):
    fail(health, 0, rows=8)
    fail_probes(health, 0, 10)
    health.on_request_handled()
    fail(health, 100, rows=8)
    assert fail_probes(health, 100, 2) == [0.5, 0.75]


def test_patience_is_counted_from_the_first_failure_since_an_answer(health: EndpointHealth):
    fail(health, 10, sent_at=4)
    fail(health, 50)
    assert health.gives_up_at() == 310
    health.on_request_handled()
    assert health.gives_up_at() == math.inf
    fail(health, 400)
    assert health.gives_up_at() == 700


@pytest.mark.parametrize("patience_s, gives_up_at", [(300, 17), (2, 12)])
def test_an_address_never_reached_gets_seven_seconds_from_the_first_try(patience_s, gives_up_at):
    health = EndpointHealth(patience_s)
    fail(health, 15, sent_at=10, reached=False)
    assert health.gives_up_at() == gives_up_at


@pytest.mark.parametrize("reply", ["answer", "throttle", "error"])
def test_an_endpoint_that_has_sent_any_reply_gets_the_full_patience(health: EndpointHealth, reply):
    if reply == "answer":
        health.on_request_handled()
    elif reply == "throttle":
        health.on_throttle(10)
    else:
        fail(health, 10)
    fail(health, 15, sent_at=10, reached=False)
    assert health.gives_up_at() == 310


def test_the_stop_reason_is_quota_when_there_were_only_throttles(health: EndpointHealth):
    for now in range(5, 50):
        health.on_throttle(now)
    assert (health.is_down, health.gives_up_at(), health.stop_reason) == (False, 305, "quota")


def test_one_failure_among_throttles_makes_the_stop_reason_outage_until_the_next_answer(health: EndpointHealth):
    health.on_throttle(1)
    fail(health, 2)
    health.on_throttle(3)
    assert health.stop_reason == "outage"
    health.on_request_handled()
    health.on_throttle(4)
    assert health.stop_reason == "quota"


def test_a_throttle_ends_probing_but_does_not_restart_patience(health: EndpointHealth):
    fail(health, 1, rows=8)
    health.on_throttle(2)
    assert (health.is_down, health.gives_up_at()) == (False, 301)
