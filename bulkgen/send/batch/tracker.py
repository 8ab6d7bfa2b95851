"""Follows our open batches: cancels those that are due, and collects those that have ended."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO

from bulkgen.io.chunks import chunk_by_size
from bulkgen.plan.prepare import Cancel
from bulkgen.providers.batch_api import CANCELLED, EXPIRED, LONGEST_TRANSFER_S, MISSING, CallError, View
from bulkgen.providers.reply import Fault, FaultKind, Reply
from bulkgen.records import SentBatch, Stage
from bulkgen.runtime import Clock, Stop
from bulkgen.send import stops
from bulkgen.send.batch.client import MAX_LINE_BYTES, BatchClient
from bulkgen.send.batch.collector import Archive
from bulkgen.send.retries import MAX_SUSPECTS
from bulkgen.state.batches import BatchStore, Move, is_due, next_move

# Files can trail a batch's end, so one that counts answers and names no file is looked at again this often.
MAX_LOOKS_FOR_FILES = 5
FORGOTTEN = Fault(FaultKind.TRANSIENT, "interrupted", "Its batch was given up, since the provider did not know it.")


@dataclass
class News:
    """What one look found."""

    stops: list[Stop] = field(default_factory=list)
    # The sizes of batches that the provider's queue had room for, and had none for.
    accepted: list[int] = field(default_factory=list)
    refused: list[int] = field(default_factory=list)
    # For each batch that ended, whether any of its lines was run.
    ended: list[bool] = field(default_factory=list)
    is_cancelling: bool = False


class Tracker:
    def __init__(
        self,
        book: BatchStore,
        counter: BatchClient,
        receiver: Archive,
        clock: Clock,
        due_s: float | None,
        cancel: Cancel | None,
    ) -> None:
        self._book, self._counter, self._receiver, self._clock = book, counter, receiver, clock
        self._due_s, self._cancel, self._finder = due_s, cancel, BatchFinder(book, counter, clock)
        self._looks_for_files: Counter[str] = Counter()

    async def look(self) -> News:
        """All are cancelled that are to be before any is collected, which can take long. Raises GaveUpError."""
        news, ended = News(), []
        for batch in self._book.open():
            async with self._explained(batch, news):
                if (view := await self._look_at(batch, news)) is not None:
                    ended.append((batch, view))
        for batch, view in ended:
            async with self._explained(batch, news):
                await self._collect(batch, view, news)
        return news

    @asynccontextmanager
    async def _explained(self, batch: SentBatch, news: News) -> AsyncIterator[None]:
        try:
            yield
        except (CallError, UnknownBatchError) as error:
            if isinstance(error, CallError) and error.status not in (404, 405, 410):
                news.stops.append(stops.for_batch_fault(error.fault, self._counter.profile))
            elif self._cancel and self._cancel.forgets:
                await self._end_lines(batch, FORGOTTEN, maybe_billed=True)
                self._book.drop(batch.token)
            else:
                news.stops.append(stops.for_unknown_batch(batch, str(error)))

    async def _look_at(self, batch: SentBatch, news: News) -> View | None:
        """Returns its view, if it has ended."""
        if batch.id is None:
            if not await self._finder.may_exist(batch):
                await self.give_back(batch)
            if batch.id is None:
                return None
        protocol = self._counter.route(batch.api).protocol
        view = await self._counter.patiently(partial(protocol.look, batch.id or ""))
        if view.is_accepted and batch.status in ("submitting", "validating"):
            news.accepted.append(batch.requests)
        self.note(batch, view)
        is_unwanted = self._cancel is not None or is_due(batch.due_from, self._due_s, self._clock.wall())
        move = next_move(has_ended=view.has_ended, is_cancelling=view.is_cancelling, is_unwanted=is_unwanted)
        if move is Move.CANCEL:
            try:
                await protocol.cancel(view.id)
            except CallError as error:  # it may have ended just now. Else the next look tries again
                if error.status in (401, 403):
                    raise
        news.is_cancelling |= is_unwanted and move is not Move.COLLECT
        return view if move is Move.COLLECT else None

    def note(self, batch: SentBatch, view: View) -> None:
        batch.id, batch.guesses, batch.status = view.id, [], view.status
        batch.leftovers = list(dict.fromkeys([*batch.leftovers, *view.leftovers]))
        self._book.save(batch)

    async def give_back(self, batch: SentBatch) -> None:
        for page in self._book.pages(batch.token):
            for line in page:
                self._receiver.give_back(line)
            await self._receiver.catch_up()
        self._close(batch)

    def _close(self, batch: SentBatch) -> None:
        batch.is_collected = True
        self._book.save(batch)

    async def _collect(self, batch: SentBatch, view: View, news: News) -> None:
        if view.problems and not view.results:
            await self._collect_invalid(batch, view, news)
            return
        self._looks_for_files[batch.token] += 1
        if view.answered and not view.results and self._looks_for_files[batch.token] < MAX_LOOKS_FOR_FILES:
            return
        async with self._counter.downloaded(batch.api, view.results) as file:
            self._receiver.begin(batch, has_answers=bool(view.results if view.answered is None else view.answered))
            answered, was_run = await self._take_results(batch, file)
        not_run = {"cancelled": CANCELLED, "expired": EXPIRED}.get(view.status, MISSING)
        await self._end_lines(batch, not_run, maybe_billed=answered < (view.answered or 0))
        self._close(batch)
        news.ended.append(was_run or not_run is MISSING)

    async def _take_results(self, batch: SentBatch, file: BinaryIO) -> tuple[int, bool]:
        """Returns how many were answered, and whether any was run."""
        route, answered, was_run = self._counter.route(batch.api), 0, False
        results = filter(None, map(route.protocol.read, iter(partial(file.readline, MAX_LINE_BYTES), b"")))
        for chunk in chunk_by_size(results, lambda result: len(result[1].text or "")):
            for custom_id, reply in dict(chunk).items():
                answered += reply.http_status == 200
                was_run |= reply.http_status not in (None, 429)
                if line := self._book.line(batch.token, batch.line_in(custom_id) or 0):
                    self._receiver.take(batch, line, route.calls.secrets.out_of_reply(reply), route.endpoint)
            await self._receiver.catch_up()
        return answered, was_run

    async def _end_lines(self, batch: SentBatch, fault: Fault, *, maybe_billed: bool) -> None:
        for page in self._book.pages(batch.token):
            for line in page:
                reply = Reply(fault, maybe_billed=maybe_billed)
                self._receiver.take(batch, line, reply, self._counter.route(batch.api).endpoint)
            await self._receiver.catch_up()

    async def _collect_invalid(self, batch: SentBatch, view: View, news: News) -> None:
        """Nothing in it was run. Lines that are named fail alone, and the others go again."""
        named = {number: fault for number, fault in view.problems if number and number <= batch.requests}
        if any(fault.kind is FaultKind.THROTTLE for _, fault in view.problems):
            news.refused.append(batch.requests)
        elif not named or (len(named) == batch.requests >= MAX_SUSPECTS):
            news.stops.append(stops.for_batch_fault(view.problems[0][1], self._counter.profile))
        else:
            self._receiver.begin(batch, has_answers=False)
            for number, fault in named.items():
                if line := self._book.line(batch.token, number):
                    reply = Reply(Fault(FaultKind.ROW_FAILURE, fault.code, fault.message), http_status=400)
                    self._receiver.take(batch, line, reply, self._counter.route(batch.api).endpoint)
            await self._receiver.catch_up()
        await self.give_back(batch)


# Looks for a batch whose create was never answered, since to repeat a create may be to pay twice.


# A batch that was just created may not be listed yet.
LISTING_LAG_S = 3.0


class UnknownBatchError(Exception):
    pass


class BatchFinder:
    def __init__(self, book: BatchStore, counter: BatchClient, clock: Clock) -> None:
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
