"""Tests the limiter that enforces the user's `rpm` and `tpm`, on a virtual clock."""

import asyncio
from itertools import pairwise

import pytest
from stepped import run_stepped

from bulkgen.send.rate_limit.fixed import FixedLimiter

# A request may be sent three slices of 0.02 s early: the bucket holds two, and the debt may hold one more.
TOLERANCE_S = 0.061


class Sender:
    """Sends whenever the limiter has capacity, and otherwise waits to be woken, as the scheduler does."""

    def __init__(self, per_minute):
        self.woken = asyncio.Event()
        self.limiter = FixedLimiter("tpm", per_minute, self.woken.set)

    async def send(self, *amounts):
        """Send one request for each amount, and return the times at which they were sent."""
        times = []
        for amount in amounts:
            while not self.limiter.has_capacity:
                self.woken.clear()
                await asyncio.wait_for(self.woken.wait(), 3600)
            self.limiter.charge(amount)
            times.append(asyncio.get_running_loop().time())
        return times


def approx_seconds(seconds):
    return pytest.approx(seconds, abs=TOLERANCE_S)


def test_there_is_no_initial_burst():
    assert run_stepped(Sender(60).send(1, 1, 1, 1)) == approx_seconds([0, 1, 2, 3])


def test_idle_time_is_not_saved_up_for_a_burst():
    async def main():
        sender = Sender(60)
        await sender.send(1)
        await asyncio.sleep(600)
        return await sender.send(1, 1, 1)

    assert run_stepped(main()) == approx_seconds([600, 601, 602])


@pytest.mark.parametrize("per_minute", [7, 600, 60_000])
def test_the_rate_is_even_and_does_not_drift(per_minute):
    times = run_stepped(Sender(per_minute).send(*[1] * (per_minute // 6 + 5)))
    assert times == approx_seconds([number * 60 / per_minute for number in range(len(times))])


def test_each_request_delays_the_next_by_its_own_size():
    times = run_stepped(Sender(6000).send(100, 500, 50, 200, 1))
    assert [later - earlier for earlier, later in pairwise(times)] == approx_seconds([1, 5, 0.5, 2])


def test_an_amount_above_the_limit_per_minute_is_sent_at_once_and_is_paid_off_afterwards():
    assert run_stepped(Sender(1000).send(2500, 1)) == approx_seconds([0, 150])


@pytest.mark.parametrize("correction, next_at", [(-600, 4), (500, 15), (-1000, 2)])
def test_correcting_an_estimate_moves_the_next_request(correction, next_at):
    async def main():
        sender = Sender(6000)
        await sender.send(1000)
        asyncio.get_running_loop().call_later(2, sender.limiter.charge, correction)
        return await sender.send(1)

    assert run_stepped(main()) == approx_seconds([next_at])


@pytest.mark.parametrize("refund, credit_s", [(30, 0.3), (50, 0.5), (1_000_000, 0.5)])
def test_a_refund_is_kept_as_credit_of_at_most_half_a_second(refund, credit_s):
    async def main():
        sender = Sender(6000)
        sender.limiter.charge(-refund)
        return await sender.send(100, 100, 100)

    assert run_stepped(main()) == approx_seconds([0, 1 - credit_s, 2 - credit_s])


def test_closing_leaves_nothing_running():
    async def main():
        sender = Sender(60)
        await sender.send(10)
        await asyncio.sleep(1)
        sender.limiter.close()
        await asyncio.sleep(1)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert not sender.woken.is_set()

    run_stepped(main())
