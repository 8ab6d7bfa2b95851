"""Hands drafts to the provider. An intent is stored, and for a remote output published, before its create."""

import asyncio
import tempfile
from itertools import count
from pathlib import Path

from bulkgen.providers.batch_api import CallError
from bulkgen.providers.reply import FaultKind
from bulkgen.records import SentBatch, Stage
from bulkgen.send import stops
from bulkgen.send.batch.builder import BatchBuilder, Draft, Room
from bulkgen.send.batch.client import BatchClient
from bulkgen.send.batch.tracker import BatchFinder, Tracker
from bulkgen.send.checkpoint import Checkpointer
from bulkgen.send.context import Sitting
from bulkgen.send.scheduler import TICK_S
from bulkgen.state.batches import BatchStore


class Submitter:
    def __init__(
        self,
        sitting: Sitting,
        drafter: BatchBuilder,
        tracker: Tracker,
        counter: BatchClient,
        book: BatchStore,
        room: Room,
        checkpointer: Checkpointer,
    ) -> None:
        self._sitting, self._drafter, self._tracker, self._counter = sitting, drafter, tracker, counter
        self._book, self._room, self._checkpointer = book, room, checkpointer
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
        stop_controller = self._sitting.stop_controller
        for draft in drafts:
            draft.batch.requests, draft.batch.may_have_strays = draft.rows, True
            self._book.save(draft.batch)
        if drafts and not stop_controller.is_on:
            await self._checkpointer.publish_intent()
        for draft in drafts:
            try:
                if stop_controller.is_on or not await self._create(draft):
                    return
            except CallError as error:
                stop_controller.halt(stops.for_batch_fault(error.fault, self._counter.profile))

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
            while self._checkpointer.obstacle():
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
