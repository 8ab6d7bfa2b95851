"""What a running command gets from its caller: a clock, an observer of its progress, and requests to stop."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from bulkgen.cancellation import CancelCheck
from bulkgen.errors import BulkgenError, RunError
from bulkgen.records import UsageTotals

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

# An upload may continue for this long after a second interrupt.
UPLOAD_GRACE_S = 5
# This gives the exit code for each reason that a run can stop early.
EXIT_CODE_BY_STOP_REASON = {
    **dict.fromkeys(("auth", "credit", "model", "endpoint", "billing_source", "all_failing"), 4),
    **dict.fromkeys(("budget", "deadline", "quota", "outage", "batch"), 5),
    "signal": 130,
}


class Stop(NamedTuple):
    """Why a run stopped early. The reason is a key of `EXIT_CODE_BY_STOP_REASON`."""

    reason: str
    message: str


class StoppedEarlyError(BulkgenError):
    """A signal or the deadline came before anything was sent. `reason` becomes the summary's `stopped`."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Clock(NamedTuple):
    """A source of time. Code that waits is given a clock, so that tests can skip the waits."""

    # This returns seconds that never run backwards, for timing waits.
    monotonic: Callable[[], float]
    # This returns seconds since the epoch, for timestamps.
    wall: Callable[[], float]
    # This creates an event loop whose timers follow `monotonic`.
    new_loop: Callable[[], "AbstractEventLoop"]


def _new_event_loop() -> "AbstractEventLoop":
    if sys.platform == "win32":
        import asyncio

        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


REAL_TIME = Clock(time.monotonic, time.time, _new_event_loop)


@dataclass
class Progress:
    """The current state of a run, for a progress bar. `total`, `done` and `failed` count rows."""

    total: int
    done: int = 0
    failed: int = 0
    cost_usd: float | None = None
    unpriced_requests: int = 0
    tokens: int = 0
    in_flight: int = 0
    learned_per_second: float | None = None
    # This names the limit that is slowing the run down.
    bottleneck: str = ""
    open_batches: int = 0
    in_batches: int = 0
    # If the job lists endpoints, this describes what each one is doing, by name.
    endpoints: dict[str, str] = field(default_factory=dict)
    # If the job has steps, this names the one that is running, as in "translate, step 2 of 3".
    step: str = ""


class Observer:
    """An observer receives the events of a command. This base class ignores them all."""

    def info(self, message: str) -> None:
        """Report something that the command has done, such as writing a file."""

    def warn(self, message: str) -> None:
        """Report a problem that does not stop the command."""

    def warn_of_input(self, message: str) -> None:
        """Report such a problem in the input or a table of `[data]`, which all the steps of a job read."""
        self.warn(message)

    def alert(self, message: str) -> None:
        """Report a problem that must be shown even in quiet mode, after a successful run."""
        self.warn(message)

    def on_retry(self, message: str) -> None:
        """Report that a request failed and will be tried again."""

    def on_progress(self, progress: Progress) -> None:
        """Report how far the run has come."""

    def on_migration(self, fraction_done: float) -> None:
        """Report how far the migration of an old journal has come."""


class Interrupts:
    """A count of the requests to stop, which a signal handler or another thread may add to.

    After the first interrupt, a run sends nothing new. After the second, it no longer waits for replies.
    """

    def __init__(self) -> None:
        self.count = 0
        # A signal handler replaces this with the code for the first signal.
        self.exit_code = EXIT_CODE_BY_STOP_REASON["signal"]

    def add(self) -> None:
        self.count += 1

    def raise_if_interrupted(self) -> None:
        if self.count:
            raise StoppedEarlyError("signal", "Stopped before anything was sent.")

    def create_upload_cancel_check(self) -> CancelCheck:
        """Return a cancel check for an upload.

        An upload saves paid work, so it ignores the first interrupt, and gets a few more seconds after the second.
        """
        grace_started_at = time.monotonic()

        def check_cancelled() -> None:
            nonlocal grace_started_at
            if self.count < 2:
                grace_started_at = time.monotonic()
            elif time.monotonic() > grace_started_at + UPLOAD_GRACE_S:
                raise RunError("The upload was cancelled by a second interrupt.")

        return check_cancelled


class OtherSteps(NamedTuple):
    """How much of a job's budget the steps other than the running one have used."""

    spent: UsageTotals
    # Their open batches hold these amounts.
    reserved_usd: float
    reserved_tokens: int


class RunContext:
    """The observer, the interrupts, the clock and the deadline of one command."""

    def __init__(self, observer: Observer, interrupts: Interrupts, clock: Clock = REAL_TIME) -> None:
        self.observer = observer
        self.interrupts = interrupts
        self.clock = clock
        self.deadline_at = math.inf
        # A command that sends several times sets this to what it has spent so far, for a budget that is per run.
        self.already_spent = UsageTotals()
        self.other_steps: OtherSteps | None = None
        # The steps of a job share this set of the warnings that they have given about the input.
        self.input_warnings: set[str] = set()
        self._started_at = clock.monotonic()

    def set_deadline(self, deadline_s: float | None) -> None:
        """Start timing the run, once its job is loaded. Both the deadline and `elapsed_s` count from now."""
        self._started_at = self.clock.monotonic()
        self.deadline_at = math.inf if deadline_s is None else self._started_at + deadline_s

    def elapsed_s(self) -> float:
        return self.clock.monotonic() - self._started_at

    def check_cancelled(self) -> None:
        """Raise `StoppedEarlyError` after an interrupt or the deadline. Long work that precedes sending calls this."""
        self.interrupts.raise_if_interrupted()
        if self.clock.monotonic() >= self.deadline_at:
            problem = (
                "The run reached its deadline while it was still reading the input and the stored answers, so nothing "
                "was sent."
            )
            raise StoppedEarlyError("deadline", f"{problem} Set a longer deadline.")
