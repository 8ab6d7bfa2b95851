"""Looks for a batch whose create was never answered, since to repeat a create may be to pay twice."""

import asyncio
from functools import partial

from bulkgen.clock import Clock
from bulkgen.facts.batch import SentBatch, Stage
from bulkgen.journal.batches import BatchBook
from bulkgen.send.batch.counter import MAX_LINE_BYTES, BatchCounter
from bulkgen.wire.batches.calls import LONGEST_TRANSFER_S, CallError

# A batch that was just created may not be listed yet.
LISTING_LAG_S = 3.0


class UnknownBatchError(Exception):
    pass


class BatchFinder:
    def __init__(self, book: BatchBook, counter: BatchCounter, clock: Clock) -> None:
        self._book, self._counter, self._clock = book, counter, clock

    async def may_exist(self, batch: SentBatch) -> bool:
        """Gives it its id or its guesses. Raises UnknownBatchError if it was sent to another account."""
        if batch.stage is Stage.GUESSED:
            await self._weigh_guesses(batch)
        if batch.stage is Stage.INTENDED:
            await self._search(batch)
        if batch.stage is Stage.INTENDED and self._clock.wall() < batch.submitted_at + LONGEST_TRANSFER_S:
            await asyncio.sleep(LISTING_LAG_S)
            await self._search(batch)
        if batch.stage is Stage.INTENDED and batch.account != self._counter.account:
            raise UnknownBatchError("its create was not answered, and the address or the key has changed since")
        batch.status = "unconfirmed" if batch.guesses else batch.status
        self._book.save(batch)
        return batch.stage in (Stage.GUESSED, Stage.OPEN)

    async def _search(self, batch: SentBatch) -> None:
        protocol = self._counter.route(batch.api).protocol
        found = await self._counter.patiently(partial(protocol.find, batch.token, batch.requests, batch.submitted_at))
        known = {each.id for each in self._book.all()}
        batch.id, batch.guesses = found.id, [guess for guess in found.guesses if guess not in known]
        await self._weigh_guesses(batch)

    async def _weigh_guesses(self, batch: SentBatch) -> None:
        for guess in list(batch.guesses):
            try:
                is_ours = await self._is_ours(batch, guess)
            except CallError as error:
                if error.status != 404 or batch.account != self._counter.account:
                    raise
                is_ours = False  # its owner has deleted it
            if is_ours:
                batch.id, batch.guesses = guess, []
                return
            if is_ours is not None:
                batch.guesses.remove(guess)

    async def _is_ours(self, batch: SentBatch, guess: str) -> bool | None:
        """None until it has ended."""
        protocol = self._counter.route(batch.api).protocol
        view = await self._counter.patiently(partial(protocol.look, guess))
        if not view.has_ended:
            return None
        async with self._counter.downloaded(batch.api, view.results[:1], first_line_only=True) as file:
            first = protocol.read(file.readline(MAX_LINE_BYTES))
        return first is not None and batch.line_in(first[0]) is not None
