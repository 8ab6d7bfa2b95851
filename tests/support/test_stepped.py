"""Tests the virtual clock that other tests depend on."""

import asyncio
import time

import pytest
from stepped import run_stepped


def test_the_clock_jumps_from_timer_to_timer():
    async def sleep_and_read_clock(seconds):
        await asyncio.sleep(seconds)
        return asyncio.get_running_loop().time()

    async def main():
        return await asyncio.gather(
            sleep_and_read_clock(3600), sleep_and_read_clock(0.5), sleep_and_read_clock(200_000)
        )

    assert run_stepped(main()) == pytest.approx([3600, 0.5, 200_000], abs=0.001)


def test_the_clock_follows_real_time_while_busy_and_jumps_again_afterwards():
    busy = True

    async def main():
        nonlocal busy
        loop = asyncio.get_running_loop()
        started_at = time.monotonic()
        long_sleep = asyncio.create_task(asyncio.sleep(3600))
        await asyncio.sleep(0.02)
        assert time.monotonic() - started_at >= 0.015
        assert 0.02 <= loop.time() < 60
        busy = False
        await long_sleep
        return loop.time()

    assert run_stepped(main(), is_busy=lambda: busy) == pytest.approx(3600, abs=1)
