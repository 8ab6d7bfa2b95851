"""Batch work outside the sending loop: collecting on a night that is refused, and deleting files afterwards."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from bulkgen.events import Supervisor
from bulkgen.job.settings import Job
from bulkgen.journal.batches import BatchBook
from bulkgen.journal.journal import Journal, Run
from bulkgen.journal.recorder import Recorder
from bulkgen.plan.brief import Cancel
from bulkgen.send import stops
from bulkgen.send.accounts import Accounts
from bulkgen.send.batch.counter import BatchCounter, GaveUpError
from bulkgen.send.batch.desk import FIRST_POLL_S, LONGEST_CANCEL_S
from bulkgen.send.batch.receivers import Archive
from bulkgen.send.batch.tracker import Tracker
from bulkgen.send.loop import TICK_S
from bulkgen.sites import Access
from bulkgen.summary import Stop
from bulkgen.wire.batches.calls import CallError

# Neither is worth the job's whole patience, since the next run does what is left.
LONGEST_TRY_S = 20


def collect_ended(
    job: Job, access: Access, journal: Journal, run: Run, supervisor: Supervisor, cancel: Cancel | None = None
) -> Stop | None:
    """Into the journal alone. With `cancel` it cancels the others, and waits for them. Returns what stopped it."""

    async def _collect(counter: BatchCounter) -> Stop | None:
        recorder, clock = Recorder(journal, journal.memory().last_run.recipe or ""), supervisor.clock
        archive = Archive(journal, Accounts(job, run, recorder, journal), recorder, run)
        tracker, give_up_at = Tracker(book, counter, archive, clock, None, cancel), clock.monotonic() + LONGEST_CANCEL_S
        while (news := await tracker.look()).is_cancelling and not news.stops and clock.monotonic() < give_up_at:
            await asyncio.sleep(job.poll or FIRST_POLL_S)
        return next(iter(news.stops), stops.for_open_batches(book.open()) if book.open() else None)

    book = BatchBook(journal)
    return _run_errand(_collect, job, access, supervisor)


def delete_leftovers(job: Job, access: Access, journal: Journal, supervisor: Supervisor) -> None:
    """For batches whose results are in the published output."""

    async def _delete(counter: BatchCounter) -> None:
        for batch in collected:
            calls, protocol, _ = counter.route(batch.api)
            strays: list[str] = []
            with suppress(CallError):
                strays = (
                    await counter.patiently(partial(protocol.stray_uploads, batch.token))
                    if batch.may_have_strays
                    else []
                )
            for route in dict.fromkeys([*batch.leftovers, *strays]):
                with suppress(CallError):  # it is gone already, or is not ours to delete
                    await counter.patiently(partial(calls.json, "DELETE", route))
            book.drop(batch.token)

    book = BatchBook(journal)
    if collected := [batch for batch in book.all() if batch.is_collected]:
        stop = _run_errand(_delete, job, access, supervisor)
        if stop and stop != stops.SIGNAL:
            supervisor.observer.warn(f"Batch files could not be deleted yet, so the next run will. {stop.message}")


def _run_errand(
    errand: Callable[[BatchCounter], Coroutine[Any, Any, Stop | None]], job: Job, access: Access, supervisor: Supervisor
) -> Stop | None:
    async def heeding() -> Stop | None:
        hasty = replace(job, patience=min(job.patience, LONGEST_TRY_S))
        async with aclosing(BatchCounter(hasty, access, supervisor.clock, supervisor.observer)) as counter:
            task = asyncio.create_task(errand(counter))
            while not (task.done() or supervisor.interrupts.count):
                await asyncio.wait([task], timeout=TICK_S)
            task.cancel()
            await asyncio.wait([task])
        try:
            return stops.SIGNAL if task.cancelled() else task.result()
        except GaveUpError as error:
            return error.stop

    with asyncio.Runner(loop_factory=supervisor.clock.new_loop) as runner:
        return runner.run(heeding())
