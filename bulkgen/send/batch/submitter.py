"""Hands drafts to the provider. An intent is stored, and for a remote output published, before its create."""

import asyncio
import tempfile
from itertools import count
from pathlib import Path

from bulkgen.facts.batch import SentBatch, Stage
from bulkgen.journal.batches import BatchBook
from bulkgen.send import stops
from bulkgen.send.batch.counter import BatchCounter
from bulkgen.send.batch.drafts import Draft, Drafter
from bulkgen.send.batch.finder import BatchFinder
from bulkgen.send.batch.room import Room
from bulkgen.send.batch.tracker import Tracker
from bulkgen.send.loop import TICK_S
from bulkgen.send.sitting import Sitting
from bulkgen.send.upkeep import Upkeep
from bulkgen.wire.batches.calls import CallError
from bulkgen.wire.reply import FaultKind


class Submitter:
    def __init__(
        self,
        sitting: Sitting,
        drafter: Drafter,
        tracker: Tracker,
        counter: BatchCounter,
        book: BatchBook,
        room: Room,
        upkeep: Upkeep,
    ) -> None:
        self._sitting, self._drafter, self._tracker, self._counter = sitting, drafter, tracker, counter
        self._book, self._room, self._upkeep = book, room, upkeep
        self._finder = BatchFinder(book, counter, sitting.clock)
        # A create is under way, whose reply is worth waiting for.
        self.is_creating = False
        # The tokens of batches whose create has left, and was not seen to fail.
        self._unsure: set[str] = set()

    async def submit(self) -> bool:
        """Returns whether the provider was given anything. Raises GaveUpError."""
        drafts: list[Draft] = []
        with tempfile.TemporaryDirectory(prefix="bulkgen-") as folder:
            try:
                await self._drafter.write(Path(folder), drafts)
                await self._hand_in(drafts)
            except BaseException:
                for draft in drafts:
                    if not self._may_exist(draft.batch):
                        self._book.drop_lines(draft.batch)
                raise
        for draft in drafts:
            if not self._may_exist(draft.batch):
                await self._tracker.give_back(draft.batch)
        return bool(drafts)

    def _may_exist(self, batch: SentBatch) -> bool:
        return batch.stage in (Stage.OPEN, Stage.GUESSED) or batch.token in self._unsure

    async def _hand_in(self, drafts: list[Draft]) -> None:
        brake = self._sitting.brake
        for draft in drafts:
            draft.batch.requests, draft.batch.may_have_strays = draft.rows, True
            self._book.save(draft.batch)
        if drafts and not brake.is_on:
            await self._upkeep.publish_intent()
        for draft in drafts:
            try:
                if brake.is_on or not await self._create(draft):
                    return
            except CallError as error:
                brake.halt(stops.for_batch_fault(error.fault, self._counter.profile))

    async def _create(self, draft: Draft) -> bool:
        """False if the provider has no room for it."""
        batch, clock = draft.batch, self._sitting.clock
        uploads = 0
        protocol = self._counter.route(batch.api).protocol

        async def upload() -> str | None:
            nonlocal uploads
            uploads += 1
            return await protocol.upload(draft.path)

        uploaded = await self._counter.patiently(upload)
        batch.leftovers = [uploaded] if uploaded else []
        batch.may_have_strays = uploads > 1
        self._book.save(batch)
        began_at, failures = clock.monotonic(), count(1)
        while True:
            while self._upkeep.obstacle():
                await asyncio.sleep(TICK_S)
            try:
                self._unsure.add(batch.token)
                self.is_creating = True
                view = await protocol.create(batch.token, draft.path, uploaded)
            except CallError as error:
                self.is_creating = False
                if not error.was_refused and await self._finder.may_exist(batch):
                    return True
                self._unsure.discard(batch.token)
                if error.status == 413 or (error.status == 429 and error.fault.kind is not FaultKind.JOB_FAILURE):
                    await self._was_refused(batch, error)
                    return False
                if not error.may_pass:
                    raise
                await self._counter.pause_after(error, next(failures), began_at)
            else:
                self.is_creating = False
                self._tracker.note(batch, view)
                draft.path.unlink()
                if view.is_accepted:
                    self._room.accepted(batch.requests)
                return True

    async def _was_refused(self, batch: SentBatch, error: CallError) -> None:
        if error.status == 413 and batch.requests == 1:
            raise error
        has_open = error.status == 429 and any(each.id or each.guesses for each in self._book.open())
        self._room.refused(batch.requests, self._sitting.clock.wall(), has_open=has_open)
        if error.retry_after_s and not has_open:
            await self._counter.pause_after(error, 1, self._sitting.clock.monotonic())
