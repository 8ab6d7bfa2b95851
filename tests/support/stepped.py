"""An event loop on a virtual clock, so that code which waits can be tested without waiting."""

import asyncio
import selectors
import time

from bulkgen.runtime import Clock

# Each turn of the loop takes this long. On a clock that stood still, code that waits out a rounding error would spin.
TURN_S = 1e-6
# How often `is_busy` is asked again, since it may change without waking the loop.
POLL_S = 0.005
# The coroutines of the sending loop that wait for a socket or a thread.
WORK = ("_send", "_advance", "_publish_meanwhile", "_round", "_collect", "_delete", "shutdown_default_executor")


class SteppedLoop(asyncio.SelectorEventLoop):
    """Its time starts at 0, and jumps to the next timer whenever nothing is ready to run.

    While `is_busy()` is true, real I/O or a thread is at work: the loop does not jump, and its time keeps step with
    real time. Only `loop.time()` is virtual, not `time.monotonic()`.
    """

    def __init__(self, is_busy=None):
        self._stepper = _SteppingSelector(is_busy or (lambda: False))
        super().__init__(self._stepper)

    def time(self):
        return self._stepper.now


class _SteppingSelector(selectors.DefaultSelector):
    """The loop tells its selector how long it is until the next timer, so the clock is kept here."""

    def __init__(self, is_busy):
        super().__init__()
        self.now = 0.0
        self._is_busy = is_busy
        self._turn_began_at = None

    def select(self, timeout=None):
        if self._is_busy():
            events = super().select(POLL_S if timeout is None else min(timeout, POLL_S))
            passed_s = time.monotonic() - self._turn_began_at if self._turn_began_at else 0.0
        elif timeout is None:  # with no timer to jump to, only I/O or a thread can wake the loop
            events, passed_s = super().select(None), 0.0
        else:
            events = super().select(0)
            passed_s = 0.0 if events else timeout
        self.now += max(passed_s, TURN_S)
        self._turn_began_at = time.monotonic()
        return events


class SteppedClock:
    """For a whole run. It skips ahead whenever the run only waits: when no request, tool or check is under way."""

    def __init__(self):
        self._loop, self._earlier_s, self._began_at = None, 0.0, time.time()
        self.clock = Clock(self.monotonic, lambda: self._began_at + self.monotonic(), self._new_loop)

    def monotonic(self):
        return self._earlier_s + (self._loop.time() if self._loop else 0.0)

    def _new_loop(self):
        self._earlier_s = self.monotonic()
        self._loop = SteppedLoop(self._is_busy)
        return self._loop

    def _is_busy(self):
        return any(getattr(task.get_coro(), "__name__", "") in WORK for task in asyncio.all_tasks(self._loop))


def run_stepped(coroutine, is_busy=None):
    """`asyncio.run`, on a `SteppedLoop`."""
    with asyncio.Runner(loop_factory=lambda: SteppedLoop(is_busy)) as runner:
        return runner.run(coroutine)
