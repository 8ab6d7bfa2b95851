"""An event loop on a virtual clock, so that code which waits can be tested without waiting."""

import asyncio
import selectors
import time

from bulkgen.runtime import Clock

# Each turn of the loop takes this long. On a clock that stood still, code that waits out a rounding error would spin.
TURN_S = 1e-6
# `is_busy` is called again after this long, because its result can change without waking the loop.
POLL_S = 0.005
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
    real time. Only `loop.time()` is virtual, not `time.monotonic()`.
    """

    def __init__(self, is_busy=None):
        self._stepping_selector = _SteppingSelector(is_busy or (lambda: False))
        super().__init__(self._stepping_selector)

    def time(self):
        return self._stepping_selector.now


class _SteppingSelector(selectors.DefaultSelector):
    """A selector that keeps the virtual time, because the loop passes it the time until the next timer."""

    def __init__(self, is_busy):
        super().__init__()
        self.now = 0.0
        self._is_busy = is_busy
        self._turn_started_at = None

    def select(self, timeout=None):
        if self._is_busy():
            events = super().select(POLL_S if timeout is None else min(timeout, POLL_S))
            elapsed_s = time.monotonic() - self._turn_started_at if self._turn_started_at else 0.0
        elif timeout is None:  # There is no timer to jump to, so only I/O or a thread can wake the loop.
            events = super().select(None)
            elapsed_s = 0.0
        else:
            events = super().select(0)
            elapsed_s = 0.0 if events else timeout
        self.now += max(elapsed_s, TURN_S)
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
        self._loop = SteppedLoop(self._is_busy)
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
