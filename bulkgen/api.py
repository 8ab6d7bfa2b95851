"""Running a job from Python. The job gets a thread and an event loop of its own, and leaves the host's alone."""

import os
from typing import TYPE_CHECKING, Any

from bulkgen.summary import Summary

if TYPE_CHECKING:
    from concurrent.futures import Future

    from bulkgen.events import Interrupts


def run(target: str | os.PathLike[str], **options: Any) -> Summary:
    """Do what `bulkgen run` does. `options` are the job's keys and limits, `max_tokens`, `params` and `prices`.

    Ctrl-C, or whatever else a signal handler raises, waits for replies in flight and writes the output before it
    is raised. A second stops waiting.
    """
    from concurrent.futures import wait

    outcome, interrupts = _start(target, options)
    raised: BaseException | None = None
    while not outcome.done():
        try:
            wait([outcome], timeout=0.5)
        except BaseException as error:  # noqa: BLE001  (raised below; to leave now would leave the job spending)
            raised = raised or error
            interrupts.add()
    if raised:
        raise raised
    return outcome.result()


async def arun(target: str | os.PathLike[str], **options: Any) -> Summary:
    """`run`, to be awaited. Cancelling it stops the job as a signal would, and then raises CancelledError."""
    import asyncio

    started, interrupts = _start(target, options)
    outcome, cancelled = asyncio.wrap_future(started), None
    while not outcome.done():
        try:
            await asyncio.wait([outcome])
        except asyncio.CancelledError as error:
            if not cancelled:  # anyio cancels again at every turn of the loop, which is no second request
                interrupts.add()
            cancelled = error
    if cancelled:
        raise cancelled from outcome.exception()
    return outcome.result()


def _start(target: str | os.PathLike[str], options: dict[str, Any]) -> tuple["Future[Summary]", "Interrupts"]:
    import logging
    from concurrent.futures import ThreadPoolExecutor
    from pathlib import Path

    from bulkgen.events import Interrupts, Observer, Supervisor

    class Logged(Observer):
        def warn(self, message: str) -> None:
            logging.getLogger("bulkgen").warning("%s", message)

        def retrying(self, message: str) -> None:
            logging.getLogger("bulkgen").info("%s", message)

    def work() -> Summary:
        from bulkgen.commands.conclusion import recording_errors
        from bulkgen.commands.run import run_job
        from bulkgen.job.load import load_job, load_places

        with recording_errors(lambda: load_places(os.fspath(target), options, folder), "run"):
            job = load_job(os.fspath(target), options, folder)
        return run_job(job, Supervisor(Logged(), interrupts, job.deadline)).summary

    folder = Path.cwd()  # the host may move on while the job runs
    interrupts, thread = Interrupts(), ThreadPoolExecutor(1, "bulkgen")
    outcome = thread.submit(work)
    thread.shutdown(wait=False)
    return outcome, interrupts
