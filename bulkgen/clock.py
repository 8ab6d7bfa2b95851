"""Time, as a value that is handed to whatever waits, so that a test can step it."""

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class Clock(NamedTuple):
    # Seconds that never run backwards, for waits.
    monotonic: Callable[[], float]
    # Seconds since the epoch, for records.
    wall: Callable[[], float]
    # An event loop whose timers follow `monotonic`.
    new_loop: Callable[[], "AbstractEventLoop"]


def _fastest_loop() -> "AbstractEventLoop":
    if sys.platform == "win32":
        import asyncio

        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


REAL_TIME = Clock(time.monotonic, time.time, _fastest_loop)
