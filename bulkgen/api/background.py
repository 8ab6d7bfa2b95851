"""Run a command for a Python program.

The command gets a thread and an event loop of its own, so it works inside a notebook's loop and leaves the host's
signal handlers alone. The calling thread waits, draws the progress bar, and turns Ctrl-C into an interrupt.
"""

import asyncio
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from bulkgen.results import ApplyResult, Comparison, Preview, Summary
from bulkgen.runtime import Interrupts, Observer, Progress, RunContext
from bulkgen.text import format_cost, format_count

T = TypeVar("T")

DRAW_INTERVAL_S = 0.2

logger = logging.getLogger("bulkgen")


def execute(command: Callable[[RunContext], T]) -> T:
    """Run a command on another thread, and return its result.

    If a signal handler raises, as Python's does for Ctrl-C, the command is interrupted, and the exception is raised
    once the command has ended. A second such exception makes the command stop waiting for replies.
    """
    observer = LoggingObserver()
    interrupts = Interrupts()
    future = _start(command, RunContext(observer, interrupts))
    first_error: BaseException | None = None
    while not future.done():
        try:
            wait([future], timeout=DRAW_INTERVAL_S)
            observer.draw()
        except BaseException as error:  # noqa: BLE001  (raising it now would leave the job spending money)
            first_error = first_error or error
            interrupts.add()
    observer.close()
    if first_error:
        raise first_error
    return _log_problems(future.result())


async def execute_async(command: Callable[[RunContext], T]) -> T:
    """Run a command on another thread, and await its result.

    If the task is cancelled, the command is interrupted, and CancelledError is raised once the command has ended.
    """
    observer = LoggingObserver()
    interrupts = Interrupts()
    future = asyncio.wrap_future(_start(command, RunContext(observer, interrupts)))
    cancellation: asyncio.CancelledError | None = None
    while not future.done():
        try:
            await asyncio.wait([future], timeout=DRAW_INTERVAL_S)
            observer.draw()
        except asyncio.CancelledError as error:
            # anyio cancels again on every turn of the loop, and that must not count as a second interrupt.
            if not cancellation:
                interrupts.add()
            cancellation = error
    observer.close()
    if cancellation:
        raise cancellation from future.exception()
    return _log_problems(future.result())


class LoggingObserver(Observer):
    """This observer sends messages to the `bulkgen` logger, and shows a progress bar in a notebook or a terminal."""

    def __init__(self) -> None:
        self._is_interactive = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
        self._progress: Progress | None = None
        self._bar: Any = None

    def info(self, message: str) -> None:
        logger.info("%s", message)

    def warn(self, message: str) -> None:
        logger.warning("%s", message)

    def on_retry(self, message: str) -> None:
        logger.info("%s", message)

    def on_progress(self, progress: Progress) -> None:
        self._progress = progress

    def draw(self) -> None:
        """Update the progress bar.

        The caller's thread must do this, because a notebook shows the output of other threads under the next cell.
        """
        progress = self._progress
        if not self._is_interactive or progress is None:
            return
        if self._bar is None:
            # Without ipywidgets, tqdm warns that it is falling back to text.
            with warnings.catch_warnings(action="ignore"):
                from tqdm.auto import tqdm

                self._bar = tqdm(total=progress.total, unit=" rows")
        cost = format_cost(progress.cost_usd, progress.unpriced_requests)
        self._bar.total = progress.total
        self._bar.set_postfix_str(f"{progress.failed:,} failed, {cost}", refresh=False)
        self._bar.update(progress.done - self._bar.n)

    def close(self) -> None:
        self.draw()
        if self._bar is not None:
            self._bar.close()


def _log_problems(result: T) -> T:
    """Log what the command line would report with an exit code, which a program may never look at."""
    for message in _describe_problems(result):
        logger.warning("%s", message)
    return result


def _describe_problems(result: object) -> Iterator[str]:
    if isinstance(result, Summary | Preview) and result.stopped:
        yield f"Stopped early. {result.stop_message}"
    if isinstance(result, Summary) and result.failed:
        causes = ", ".join(f"{count:,} as {code}" for code, count in result.errors.items())
        yield f"{result.failed:,} of {format_count(result.rows, 'row')} failed: {causes}. See summary.error_examples."
    if isinstance(result, Preview) and (errors := [row.error for row in result.rows if row.error]):
        yield f"{len(errors):,} of {format_count(len(result.rows), 'row')} failed, the first as {errors[0]}"
    if isinstance(result, Comparison):
        for candidate in result.candidates:
            if candidate.stopped:
                yield f"{candidate.name} stopped early. {candidate.stop_message}"
            if candidate.failed:
                yield f"{candidate.failed:,} of {format_count(candidate.rows, 'row')} failed with {candidate.name}."
    if isinstance(result, ApplyResult) and result.problems:
        first = result.problems[0]
        yield (
            f"The sheet has {format_count(len(result.problems), 'line')} that could not be applied. "
            f"The first is line {first.line}: {first.reason}"
        )


def _start(command: Callable[[RunContext], T], context: RunContext) -> Future[T]:
    executor = ThreadPoolExecutor(1, "bulkgen")
    future = executor.submit(command, context)
    executor.shutdown(wait=False)
    return future
