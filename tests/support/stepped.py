"""An event loop on a virtual clock, so that code which waits can be tested without waiting."""

import asyncio
import selectors
import time

from bulkgen.runtime import Clock

# Each turn of the loop takes this long. On a clock that stood still, code that waits out a rounding error would spin.
TURN_S = 1e-6
# `is_busy` is called again after this long, because its result can change without waking the loop.
POLL_S = 0.005
# A waiting run wakes ten times a second, so hours of waiting would take seconds to step through. A run's clock
# therefore lets a timer fire late, by this share of the time since anything was in progress, up to the maximum.
RUN_LATENESS = 0.02
MAX_LATENESS_S = 2.0
# The coroutines of the sending loop that wait for a socket or a thread.
IO_COROUTINE_NAMES = (
    "_send",
    "_advance",
    "_write_checkpoint",
    "_poll_and_submit",
    "_collect",
    "_delete",
    "shutdown_default_executor",
)


class SteppedLoop(asyncio.SelectorEventLoop):
    """A loop whose time starts at 0, and jumps to the next timer whenever nothing is ready to run.

    While `is_busy()` is true, real I/O or a thread is in progress, so the loop does not jump and its time follows
    real time. Only `loop.time()` is virtual, not `time.monotonic()`. A jump is at least `lateness` times as long as
    the loop has been idle.
    """

    def __init__(self, is_busy=None, lateness=0.0):
        self._stepping_selector = _SteppingSelector(is_busy or (lambda: False), lateness)
        super().__init__(self._stepping_selector)

    def time(self):
        return self._stepping_selector.now


class _SteppingSelector(selectors.DefaultSelector):
    """A selector that keeps the virtual time, because the loop passes it the time until the next timer."""

    def __init__(self, is_busy, lateness):
        super().__init__()
        self.now = 0.0
        self._is_busy = is_busy
        self._lateness = lateness
        self._idle_since = 0.0
        self._turn_started_at = None

    def select(self, timeout=None):
        is_busy = self._is_busy()
        if is_busy:
            events = super().select(POLL_S if timeout is None else min(timeout, POLL_S))
            elapsed_s = time.monotonic() - self._turn_started_at if self._turn_started_at else 0.0
        elif timeout is None:  # There is no timer to jump to, so only I/O or a thread can wake the loop.
            events = super().select(None)
            elapsed_s = 0.0
        else:
            events = super().select(0)
            shortest_jump_s = min((self.now - self._idle_since) * self._lateness, MAX_LATENESS_S)
            elapsed_s = 0.0 if events or timeout == 0 else max(timeout, shortest_jump_s)
        self.now += max(elapsed_s, TURN_S)
        if is_busy or events:
            self._idle_since = self.now
        self._turn_started_at = time.monotonic()
        return events


class SteppedClock:
    """A virtual clock for a whole run. It skips ahead whenever no request, tool or check is in progress."""

    def __init__(self):
        self._loop = None
        # A run may use several loops in turn. This is the time that passed on the earlier ones.
        self._offset_s = 0.0
        self._started_at = time.time()
        self.clock = Clock(self.monotonic, lambda: self._started_at + self.monotonic(), self._new_loop)

    def monotonic(self):
        return self._offset_s + (self._loop.time() if self._loop else 0.0)

    def _new_loop(self):
        self._offset_s = self.monotonic()
        self._loop = SteppedLoop(self._is_busy, RUN_LATENESS)
        return self._loop

    def _is_busy(self):
        return any(_waits_for_io(task.get_coro()) for task in asyncio.all_tasks(self._loop))


def _waits_for_io(coroutine):
    if getattr(coroutine, "__name__", "") in IO_COROUTINE_NAMES:
        return True
    # The price list is fetched by the scheduler's own task, so it is found among the coroutines that this awaits.
    while coroutine := getattr(coroutine, "cr_await", None):
        if getattr(coroutine, "__name__", "") == "fetch_price_list":
            return True
    return False


def run_stepped(coroutine, is_busy=None):
    """Run a coroutine as `asyncio.run` does, but on a `SteppedLoop`."""
    with asyncio.Runner(loop_factory=lambda: SteppedLoop(is_busy)) as runner:
        return runner.run(coroutine)
