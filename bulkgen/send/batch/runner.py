"""A run with batches, in rounds: collect what has ended, submit what waits, send live what must be, and wait."""

import asyncio
import math
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from bulkgen.config.settings import JobConfig
from bulkgen.plan.prepare import Cancel, PreparedJob
from bulkgen.providers.batch_api import CallError
from bulkgen.providers.endpoints import Credentials
from bulkgen.records import Run, SentBatch
from bulkgen.runtime import RunContext, Stop
from bulkgen.send import stops
from bulkgen.send.batch.builder import BatchBuilder, Room
from bulkgen.send.batch.client import BatchClient, GaveUpError
from bulkgen.send.batch.collector import Archive, BatchCollector
from bulkgen.send.batch.submitter import Submitter
from bulkgen.send.batch.tracker import News, Tracker
from bulkgen.send.checkpoint import Checkpointer
from bulkgen.send.context import Sitting
from bulkgen.send.costs import CostTracker
from bulkgen.send.handler import Settler
from bulkgen.send.scheduler import TICK_S
from bulkgen.state.batches import BatchStore
from bulkgen.state.journal import Journal
from bulkgen.state.writer import JournalWriter

FIRST_POLL_S = 1.0
POLL_GROWTH = 1.5
LONGEST_POLL_S = 60.0
LONGEST_CANCEL_S = 900.0


class BatchRunner:
    def __init__(
        self,
        prepared: PreparedJob,
        journal: Journal,
        sitting: Sitting,
        settler: Settler,
        counter: BatchClient,
        checkpointer: Checkpointer,
        show_progress: Callable[[], None],
    ) -> None:
        config = self._config = prepared.config
        self._journal, self._sitting, self._stop_controller, self._clock = (
            journal,
            sitting,
            sitting.stop_controller,
            sitting.clock,
        )
        self._book, self._show_progress, self._is_cancel = (
            BatchStore(journal),
            show_progress,
            prepared.cancel is not None,
        )
        reception = BatchCollector(journal, sitting, settler, counter.route(counter.profile.api).endpoint)
        self._tracker = Tracker(self._book, counter, reception, sitting.clock, config.batches.due, prepared.cancel)
        most_rows = min(
            config.batches.batch_rows or sys.maxsize,
            counter.profile.batches.most_rows if counter.profile.batches else 1,
        )
        self._room = Room(most_rows, journal.state().last_run.batch_room)
        self._drafter: BatchBuilder | None = None
        self._submitter: Submitter | None = None
        if config.batches.batch and not prepared.cancel:
            self._drafter = BatchBuilder(prepared, sitting, settler, reception, counter, self._book, self._room)
            self._submitter = Submitter(
                sitting, self._drafter, self._tracker, counter, self._book, self._room, checkpointer
            )
        self._poll_s = FIRST_POLL_S
        # Since when it has waited at all, for a cancel, and for a queue that holds nothing of ours.
        self._waiting_since = self._cancelling_since = self._shut_out_since = math.inf
        self._idle_batches = 0

    async def run(self, send_live: Callable[[], Awaitable[None]]) -> None:
        try:
            while not self._stop_controller.is_on:
                await self._heeding(self._round())
                if self._stop_controller.is_on:
                    break
                if self._sitting.queue and not self._is_cancel:
                    await send_live()
                elif (pause_s := self._pause_s()) is None:
                    break
                else:
                    await self._heeding(asyncio.sleep(pause_s))
        finally:
            await self._sitting.tasks.cancel()
        self._sitting.writer.commit()
        if self._drafter:
            with self._journal.update_state() as job_state:
                is_done = not (self._drafter.has_rows or self._book.open())
                job_state.last_run.batch_room = None if is_done else self._room.finding
            if too_dear := self._sitting.cost_tracker.too_dear:
                self._stop_controller.halt(stops.for_too_dear(too_dear))
        if self._stop_controller.crash:
            raise self._stop_controller.crash

    async def _round(self) -> None:
        try:
            self._take_in(await self._tracker.look())
            while self._submitter and not self._stop_controller.is_on and await self._submitter.submit():
                self._poll_s = FIRST_POLL_S
                self._take_in(await self._tracker.look())
        except GaveUpError as error:
            self._stop_controller.halt(error.stop)

    def _take_in(self, news: News) -> None:
        for stop in news.stops:
            self._stop_controller.halt(stop)
        for rows in news.accepted:
            self._room.accepted(rows)
        batches = self._book.open()
        if news.ended:
            self._room.may_have_grown()
        if news.refused:
            self._room.refused(min(news.refused), self._clock.wall(), has_open=bool(batches))
        for was_run in news.ended:
            self._idle_batches = 0 if was_run else self._idle_batches + 1
        most_idle = self._config.retries.attempts * (1 + len(news.ended))  # batches that end together are one try
        if self._idle_batches >= most_idle and self._config.batches.due is None:
            self._stop_controller.halt(
                Stop("outage", "Batch after batch ended with nothing run. Run again later, or set due.")
            )
        self._cancelling_since = (
            min(self._cancelling_since, self._clock.monotonic()) if news.is_cancelling else math.inf
        )
        progress = self._sitting.progress
        progress.open_batches, progress.in_batches = len(batches), sum(batch.requests for batch in batches)

    def _pause_s(self) -> float | None:
        """How long to wait before the next round, or None if there is to be none."""
        config, now, batches, budget = (
            self._config,
            self._clock.monotonic(),
            self._book.open(),
            self._sitting.cost_tracker.budget,
        )
        if not batches and not (self._drafter and self._drafter.has_rows):
            return None
        self._waiting_since = min(self._waiting_since, now)
        self._shut_out_since = math.inf if batches else min(self._shut_out_since, now)
        wait_s = math.inf if config.batches.wait is None else config.batches.wait
        if self._is_cancel:
            wait_s = 0
        is_cancelling = self._cancelling_since < math.inf
        until = self._cancelling_since + LONGEST_CANCEL_S if is_cancelling else self._waiting_since + wait_s
        if not batches and budget and self._drafter and self._drafter.is_out_of_budget:
            self._stop_controller.halt(stops.for_budget(config, budget, self._clock.wall()))
        elif now >= until:
            self._stop_controller.halt(stops.CANCEL_IS_SLOW if is_cancelling else stops.for_open_batches(batches))
        elif now >= self._shut_out_since + config.retries.patience and config.batches.due is None:
            self._stop_controller.halt(stops.for_open_batches([])._replace(reason="quota"))
        else:
            if not batches:
                self._room.may_have_grown()
            pause_s, self._poll_s = config.batches.poll or self._poll_s, min(LONGEST_POLL_S, self._poll_s * POLL_GROWTH)
            return min(pause_s, until - now, *self._times_to_due(batches))
        return None

    def _times_to_due(self, batches: list[SentBatch]) -> list[float]:
        if self._config.batches.due is None:
            return []
        return [
            left_s
            for batch in batches
            if (left_s := batch.due_from + self._config.batches.due - self._clock.wall()) > 0
        ]

    async def _heeding(self, work: Coroutine[Any, Any, None]) -> None:
        """To be cut short is as safe as a kill, so a signal or the deadline waits only for a create."""
        task, stop_controller = asyncio.create_task(work), self._stop_controller
        try:
            while not task.done():
                await asyncio.wait([task], timeout=TICK_S)
                now, is_creating = self._clock.monotonic(), bool(self._submitter and self._submitter.is_creating)
                stop_controller.watch(now, int(is_creating))
                self._show_progress()
                is_urgent = stop_controller.crash or stop_controller.stop in (
                    stops.SIGNAL,
                    stops.DEADLINE,
                    stops.NO_LEASE,
                )
                if (is_urgent and not is_creating) or stop_controller.has_waited_enough(now):
                    break
        finally:
            task.cancel()
            await asyncio.wait([task])
        if not task.cancelled():
            task.result()


# Batch work outside the sending loop: collecting on a night that is refused, and deleting files afterwards.


# Neither is worth the job's whole patience, since the next run does what is left.
LONGEST_TRY_S = 20


def collect_ended(
    config: JobConfig,
    credentials: Credentials,
    journal: Journal,
    run: Run,
    context: RunContext,
    cancel: Cancel | None = None,
) -> Stop | None:
    """Into the journal alone. With `cancel` it cancels the others, and waits for them. Returns what stopped it."""

    async def _collect(counter: BatchClient) -> Stop | None:
        writer, clock = JournalWriter(journal, journal.state().last_run.request_template or ""), context.clock
        archive = Archive(journal, CostTracker(config, run, writer, journal), writer, run)
        tracker, give_up_at = Tracker(book, counter, archive, clock, None, cancel), clock.monotonic() + LONGEST_CANCEL_S
        while (news := await tracker.look()).is_cancelling and not news.stops and clock.monotonic() < give_up_at:
            await asyncio.sleep(config.batches.poll or FIRST_POLL_S)
        return next(iter(news.stops), stops.for_open_batches(book.open()) if book.open() else None)

    book = BatchStore(journal)
    return _run_errand(_collect, config, credentials, context)


def delete_leftovers(config: JobConfig, credentials: Credentials, journal: Journal, context: RunContext) -> None:
    """For batches whose results are in the published output."""

    async def _delete(counter: BatchClient) -> None:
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

    book = BatchStore(journal)
    if collected := [batch for batch in book.all() if batch.is_collected]:
        stop = _run_errand(_delete, config, credentials, context)
        if stop and stop != stops.SIGNAL:
            context.observer.warn(f"Batch files could not be deleted yet, so the next run will. {stop.message}")


def _run_errand(
    errand: Callable[[BatchClient], Coroutine[Any, Any, Stop | None]],
    config: JobConfig,
    credentials: Credentials,
    context: RunContext,
) -> Stop | None:
    async def heeding() -> Stop | None:
        hasty = config.with_settings(patience=min(config.retries.patience, LONGEST_TRY_S))
        async with aclosing(BatchClient(hasty, credentials, context.clock, context.observer)) as counter:
            task = asyncio.create_task(errand(counter))
            while not (task.done() or context.interrupts.count):
                await asyncio.wait([task], timeout=TICK_S)
            task.cancel()
            await asyncio.wait([task])
        try:
            return stops.SIGNAL if task.cancelled() else task.result()
        except GaveUpError as error:
            return error.stop

    with asyncio.Runner(loop_factory=context.clock.new_loop) as runner:
        return runner.run(heeding())
