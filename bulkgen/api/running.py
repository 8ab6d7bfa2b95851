"""Running a job from Python. The job gets a thread and an event loop of its own, and leaves the host's alone."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

from bulkgen.api.options import Options, PathName, Rows
from bulkgen.api.summary import Summary
from bulkgen.errors import JobError

if TYPE_CHECKING:
    from concurrent.futures import Future

    from bulkgen.api.watching import Logged
    from bulkgen.runtime import Interrupts


DRAW_EVERY_S = 0.2


def run(target: PathName | Rows, **options: Unpack[Options]) -> Summary:
    """Do what `bulkgen run` does. `target` may also be a list of dicts or a table, and then needs `output`.

    Ctrl-C, or whatever else a signal handler raises, waits for replies in flight and writes the output before it
    is raised. A second stops waiting.
    """
    from concurrent.futures import wait

    outcome, interrupts, observer = _start(target, options)
    raised: BaseException | None = None
    while not outcome.done():
        try:
            wait([outcome], timeout=DRAW_EVERY_S)
            observer.draw()
        except BaseException as error:  # noqa: BLE001  (raised below; to leave now would leave the job spending)
            raised = raised or error
            interrupts.add()
    observer.close()
    if raised:
        raise raised
    return outcome.result()


async def arun(target: PathName | Rows, **options: Unpack[Options]) -> Summary:
    """`run`, to be awaited. Cancelling it stops the job as a signal would, and then raises CancelledError."""
    import asyncio

    started, interrupts, observer = _start(target, options)
    outcome, cancelled = asyncio.wrap_future(started), None
    while not outcome.done():
        try:
            await asyncio.wait([outcome], timeout=DRAW_EVERY_S)
            observer.draw()
        except asyncio.CancelledError as error:
            if not cancelled:  # anyio cancels again at every turn of the loop, which is no second request
                interrupts.add()
            cancelled = error
    observer.close()
    if cancelled:
        raise cancelled from outcome.exception()
    return outcome.result()


def _start(target: Any, given: Mapping[str, Any]) -> tuple["Future[Summary]", "Interrupts", "Logged"]:
    from concurrent.futures import ThreadPoolExecutor
    from pathlib import Path

    from bulkgen.api.watching import Logged
    from bulkgen.runtime import Interrupts, RunContext

    def work() -> Summary:
        from bulkgen.commands.conclusion import recording_errors
        from bulkgen.commands.run import run_job
        from bulkgen.config.load import load_config, load_paths
        from bulkgen.io.sources import IN_MEMORY, is_rows

        if not (is_rows(target) or isinstance(target, str | os.PathLike)):
            raise JobError(f"The target must be a path, a list of dicts or a table, and not {type(target).__name__}.")
        name, options = (IN_MEMORY, {**given, "input": target}) if is_rows(target) else (os.fspath(target), given)
        with recording_errors(lambda: load_paths(name, options, folder), "run"):
            config = load_config(name, options, folder)
        index = (
            config.files.rows.index
            if hasattr(config.files.rows, "iloc") and not (config.reading.group or config.reading.dimensions)
            else None
        )
        return Summary.of(run_job(config, RunContext(observer, interrupts, config.stopping.deadline)).summary, index)

    folder = Path.cwd()  # the host may move on while the job runs
    interrupts, observer, thread = Interrupts(), Logged(), ThreadPoolExecutor(1, "bulkgen")
    outcome = thread.submit(work)
    thread.shutdown(wait=False)
    return outcome, interrupts, observer
