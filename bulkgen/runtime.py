"""What a running command is given: the clock, progress events, and requests to stop."""

import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from bulkgen.errors import BulkgenError, RunError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


# Time, as a value that is handed to whatever waits, so that a test can step it.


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


# How a run talks to whoever started it.


# How long an upload may still take after a second request to stop.
HURRIED_S = 5


@dataclass
class Progress:
    total: int
    done: int = 0
    failed: int = 0
    cost_usd: float | None = None
    unpriced: int = 0
    tokens: int = 0
    in_flight: int = 0
    found_per_second: float | None = None
    held_by: str = ""
    open_batches: int = 0
    in_batches: int = 0
    # Where the job lists them: by name, what each is doing.
    endpoints: dict[str, str] = field(default_factory=dict)


class Observer:
    """Hears nothing. A view overrides what it shows."""

    def warn(self, message: str) -> None: ...

    def alert(self, message: str) -> None:
        """A warning that must be heard even after a good night."""
        self.warn(message)

    def retrying(self, message: str) -> None: ...

    def progress(self, progress: Progress) -> None: ...

    def upgrading(self, share_done: float) -> None: ...


class StoppedEarlyError(BulkgenError):
    """A signal or the deadline came before anything was sent. `reason` is the summary's `stopped`."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Interrupts:
    """Counts requests to stop. A signal handler or another thread may add one: the first stops, the second hurries."""

    def __init__(self) -> None:
        self.count = 0
        # As the first signal asks.
        self.exit_code = 130

    def add(self) -> None:
        self.count += 1

    def raise_if_any(self) -> None:
        if self.count:
            raise StoppedEarlyError("signal", "Stopped before anything was sent.")

    def watch_on_upload(self) -> Callable[[], None]:
        """An upload saves paid work, so it outlasts the first request to stop, and the second by a little."""
        calm_at = time.monotonic()

        def watch() -> None:
            nonlocal calm_at
            if self.count < 2:
                calm_at = time.monotonic()
            elif time.monotonic() > calm_at + HURRIED_S:
                raise RunError("It was given up on request.")

        return watch


class RunContext:
    """Whom a command tells, whom it obeys, and the time that it goes by. The deadline runs from its making."""

    def __init__(
        self, observer: Observer, interrupts: Interrupts, deadline_s: float | None = None, clock: Clock = REAL_TIME
    ) -> None:
        self.observer, self.interrupts, self.clock = observer, interrupts, clock
        self._started_at = clock.monotonic()
        self.deadline_at = math.inf if deadline_s is None else self._started_at + deadline_s

    def elapsed_s(self) -> float:
        return self.clock.monotonic() - self._started_at

    def check_cancelled(self) -> None:
        """For long work before anything is sent."""
        self.interrupts.raise_if_any()
        if self.clock.monotonic() >= self.deadline_at:
            problem = "The deadline came while the input and the stored answers were looked at, so nothing was sent."
            raise StoppedEarlyError("deadline", f"{problem} Allow more time.")


# Calls into native code that can stall, made so that the caller still hears signals and can walk away.


Result = TypeVar("Result")
# Called again and again during a wait. It ends the wait by raising.
CancelCheck = Callable[[], None]
CANCEL_POLL_S = 0.2


def never_cancelled() -> None: ...


def in_background(work: Callable[[], Result], check_cancelled: CancelCheck) -> Result:
    outcome: Future[Result] = Future()

    def carry_out() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # noqa: BLE001  (the caller raises it)
            outcome.set_exception(error)

    threading.Thread(target=carry_out, daemon=True, name="bulkgen-background").start()
    return result_of(outcome, check_cancelled)


def result_of(outcome: Future[Result], check_cancelled: CancelCheck) -> Result:
    while not wait([outcome], CANCEL_POLL_S).done:
        check_cancelled()
    return outcome.result()


EXIT_BY_STOP = {
    **dict.fromkeys(("auth", "credit", "model", "endpoint", "billing_source", "all_failing"), 4),
    **dict.fromkeys(("budget", "deadline", "quota", "outage", "batch"), 5),
    "signal": 130,
}


class Stop(NamedTuple):
    # A key of EXIT_BY_STOP.
    reason: str
    message: str
