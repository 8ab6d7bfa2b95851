"""The virtual clock that other tests stand on."""

import asyncio
import time

import pytest
from stepped import run_stepped


def test_it_jumps_from_timer_to_timer():
    async def woke_at(seconds):
        await asyncio.sleep(seconds)
        return asyncio.get_running_loop().time()

    async def main():
        return await asyncio.gather(woke_at(3600), woke_at(0.5), woke_at(200_000))

    assert run_stepped(main()) == pytest.approx([3600, 0.5, 200_000], abs=0.001)


def test_it_keeps_to_real_time_while_busy_and_jumps_again_afterwards():
    busy = True

    async def main():
        nonlocal busy
        loop, began_at = asyncio.get_running_loop(), time.monotonic()
        hour = asyncio.create_task(asyncio.sleep(3600))
        await asyncio.sleep(0.02)
        assert time.monotonic() - began_at >= 0.015
        assert 0.02 <= loop.time() < 60
        busy = False
        await hour
        return loop.time()

    assert run_stepped(main(), is_busy=lambda: busy) == pytest.approx(3600, abs=1)
