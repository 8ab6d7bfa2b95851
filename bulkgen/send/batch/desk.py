"""A run with batches, in rounds: collect what has ended, submit what waits, send live what must be, and wait."""

import asyncio
import math
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from bulkgen.facts.batch import SentBatch
from bulkgen.journal.batches import BatchBook
from bulkgen.journal.journal import Journal
from bulkgen.plan.brief import Brief
from bulkgen.send import stops
from bulkgen.send.batch.counter import BatchCounter, GaveUpError
from bulkgen.send.batch.drafts import Drafter
from bulkgen.send.batch.receivers import Reception
from bulkgen.send.batch.room import Room
from bulkgen.send.batch.submitter import Submitter
from bulkgen.send.batch.tracker import News, Tracker
from bulkgen.send.loop import TICK_S
from bulkgen.send.settle import Settler
from bulkgen.send.sitting import Sitting
from bulkgen.send.upkeep import Upkeep
from bulkgen.summary import Stop

FIRST_POLL_S = 1.0
POLL_GROWTH = 1.5
LONGEST_POLL_S = 60.0
LONGEST_CANCEL_S = 900.0


class Desk:
    def __init__(
        self,
        brief: Brief,
        journal: Journal,
        sitting: Sitting,
        settler: Settler,
        counter: BatchCounter,
        upkeep: Upkeep,
        show_progress: Callable[[], None],
    ) -> None:
        job = self._job = brief.job
        self._journal, self._sitting, self._brake, self._clock = journal, sitting, sitting.brake, sitting.clock
        self._book, self._show_progress, self._is_cancel = BatchBook(journal), show_progress, brief.cancel is not None
        reception = Reception(journal, sitting, settler, counter.route(counter.profile.api).endpoint)
        self._tracker = Tracker(self._book, counter, reception, sitting.clock, job.due, brief.cancel)
        most_rows = min(
            job.batch_rows or sys.maxsize, counter.profile.batches.most_rows if counter.profile.batches else 1
        )
        self._room = Room(most_rows, journal.memory().last_run.batch_room)
        self._drafter: Drafter | None = None
        self._submitter: Submitter | None = None
        if job.batch and not brief.cancel:
            self._drafter = Drafter(brief, sitting, settler, reception, counter, self._book, self._room)
            self._submitter = Submitter(sitting, self._drafter, self._tracker, counter, self._book, self._room, upkeep)
        self._poll_s = FIRST_POLL_S
        # Since when it has waited at all, for a cancel, and for a queue that holds nothing of ours.
        self._waiting_since = self._cancelling_since = self._shut_out_since = math.inf
        self._idle_batches = 0

    async def run(self, send_live: Callable[[], Awaitable[None]]) -> None:
        try:
            while not self._brake.is_on:
                await self._heeding(self._round())
                if self._brake.is_on:
                    break
                if self._sitting.backlog and not self._is_cancel:
                    await send_live()
                elif (pause_s := self._pause_s()) is None:
                    break
                else:
                    await self._heeding(asyncio.sleep(pause_s))
        finally:
            await self._sitting.tasks.cancel()
        self._sitting.recorder.commit()
        if self._drafter:
            with self._journal.remembering() as memory:
                is_done = not (self._drafter.has_rows or self._book.open())
                memory.last_run.batch_room = None if is_done else self._room.finding
            if too_dear := self._sitting.accounts.too_dear:
                self._brake.halt(stops.for_too_dear(too_dear))
        if self._brake.crash:
            raise self._brake.crash

    async def _round(self) -> None:
        try:
            self._take_in(await self._tracker.look())
            while self._submitter and not self._brake.is_on and await self._submitter.submit():
                self._poll_s = FIRST_POLL_S
                self._take_in(await self._tracker.look())
        except GaveUpError as error:
            self._brake.halt(error.stop)

    def _take_in(self, news: News) -> None:
        for stop in news.stops:
            self._brake.halt(stop)
        for rows in news.accepted:
            self._room.accepted(rows)
        batches = self._book.open()
        if news.ended:
            self._room.may_have_grown()
        if news.refused:
            self._room.refused(min(news.refused), self._clock.wall(), has_open=bool(batches))
        for was_run in news.ended:
            self._idle_batches = 0 if was_run else self._idle_batches + 1
        most_idle = self._job.attempts * (1 + len(news.ended))  # batches that end together are one try
        if self._idle_batches >= most_idle and self._job.due is None:
            self._brake.halt(Stop("outage", "Batch after batch ended with nothing run. Run again later, or set due."))
        self._cancelling_since = (
            min(self._cancelling_since, self._clock.monotonic()) if news.is_cancelling else math.inf
        )
        progress = self._sitting.progress
        progress.open_batches, progress.in_batches = len(batches), sum(batch.requests for batch in batches)

    def _pause_s(self) -> float | None:
        """How long to wait before the next round, or None if there is to be none."""
        job, now, batches, budget = self._job, self._clock.monotonic(), self._book.open(), self._sitting.accounts.budget
        if not batches and not (self._drafter and self._drafter.has_rows):
            return None
        self._waiting_since = min(self._waiting_since, now)
        self._shut_out_since = math.inf if batches else min(self._shut_out_since, now)
        wait_s = math.inf if job.wait is None else job.wait
        if self._is_cancel:
            wait_s = 0
        is_cancelling = self._cancelling_since < math.inf
        until = self._cancelling_since + LONGEST_CANCEL_S if is_cancelling else self._waiting_since + wait_s
        if not batches and budget and self._drafter and self._drafter.is_out_of_budget:
            self._brake.halt(stops.for_budget(job, budget, self._clock.wall()))
        elif now >= until:
            self._brake.halt(stops.CANCEL_IS_SLOW if is_cancelling else stops.for_open_batches(batches))
        elif now >= self._shut_out_since + job.patience and job.due is None:
            self._brake.halt(stops.for_open_batches([])._replace(reason="quota"))
        else:
            if not batches:
                self._room.may_have_grown()
            pause_s, self._poll_s = job.poll or self._poll_s, min(LONGEST_POLL_S, self._poll_s * POLL_GROWTH)
            return min(pause_s, until - now, *self._times_to_due(batches))
        return None

    def _times_to_due(self, batches: list[SentBatch]) -> list[float]:
        if self._job.due is None:
            return []
        return [left_s for batch in batches if (left_s := batch.due_from + self._job.due - self._clock.wall()) > 0]

    async def _heeding(self, work: Coroutine[Any, Any, None]) -> None:
        """To be cut short is as safe as a kill, so a signal or the deadline waits only for a create."""
        task, brake = asyncio.create_task(work), self._brake
        try:
            while not task.done():
                await asyncio.wait([task], timeout=TICK_S)
                now, is_creating = self._clock.monotonic(), bool(self._submitter and self._submitter.is_creating)
                brake.watch(now, int(is_creating))
                self._show_progress()
                is_urgent = brake.crash or brake.stop in (stops.SIGNAL, stops.DEADLINE, stops.NO_LEASE)
                if (is_urgent and not is_creating) or brake.has_waited_enough(now):
                    break
        finally:
            task.cancel()
            await asyncio.wait([task])
        if not task.cancelled():
            task.result()
