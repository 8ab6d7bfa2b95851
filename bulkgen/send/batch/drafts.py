"""Writes waiting rows into batch files, as far as the budget and the provider's limits allow."""

import asyncio
import uuid
from itertools import count
from pathlib import Path

from bulkgen.facts.batch import BatchLine, SentBatch, is_due
from bulkgen.inputs.batch import is_full
from bulkgen.journal.batches import BatchBook
from bulkgen.money.budget import Reservation
from bulkgen.plan.brief import Brief
from bulkgen.providers import require_batches
from bulkgen.send.batch.counter import BatchCounter
from bulkgen.send.batch.receivers import MOST_AT_WORK, Reception
from bulkgen.send.batch.room import Room
from bulkgen.send.encoder import Encoder, unsendable
from bulkgen.send.settle import Settler
from bulkgen.send.sitting import Sitting
from bulkgen.send.ticket import Ticket
from bulkgen.wire.batches.protocol import Framing, file_name

CHUNK_LINES = 500
# More than a protocol puts around one request.
WRAPPING_BYTES = 200


class Draft:
    """A batch's file, as it grows. Its lines reach the journal with `flush`."""

    def __init__(self, batch: SentBatch, folder: Path, framing: Framing) -> None:
        self.batch, self.path, self._framing = batch, folder / file_name(batch.token), framing
        self.rows, self.size = 0, len(framing.start) + len(framing.end)
        self._texts, self._lines = [framing.start], list[BatchLine]()

    def add(self, text: bytes, line: BatchLine) -> None:
        self._texts += [self._framing.between, text] if self.rows else [text]
        self._lines.append(line)
        self.rows, self.size = self.rows + 1, self.size + len(text) + len(self._framing.between)
        self.batch.due_from = min(self.batch.due_from, line.due_from)

    def flush(self, book: BatchBook, *, is_last: bool = False) -> None:
        with self.path.open("ab") as file:
            file.writelines([*self._texts, self._framing.end] if is_last else self._texts)
        book.add_lines(self._lines)
        self._texts, self._lines = [], []


class Drafter:
    def __init__(
        self,
        brief: Brief,
        sitting: Sitting,
        settler: Settler,
        reception: Reception,
        counter: BatchCounter,
        book: BatchBook,
        room: Room,
    ) -> None:
        self._brief, self._job, self._sitting, self._settler = brief, brief.job, sitting, settler
        self._reception, self._counter, self._book, self._room = reception, counter, book, room
        self._route, self._encoder = counter.route(counter.profile.api), Encoder(brief)
        self._most_bytes = require_batches(counter.profile).most_bytes
        # A row that was drawn, and that the budget or the queue had no room for.
        self._next: Ticket | None = None
        self._was_due_from: float | None = None
        self.is_out_of_budget = False

    @property
    def has_rows(self) -> bool:
        return bool(self._next) or self._sitting.backlog.has_rows_for_batches

    async def write(self, folder: Path, drafts: list[Draft]) -> None:
        """Adds to `drafts` as it goes, so that the caller can drop them if this is cut short."""
        growing: dict[str, Draft] = {}
        self.is_out_of_budget, unflushed_rows, unflushed_bytes = False, 0, 0
        while ticket := await self._draw():
            reservation = self._sitting.accounts.reservation(ticket, self._route.endpoint)
            if reservation and not self._budget_allows(ticket, reservation):
                if self._next:
                    break
                continue
            draft = growing.get(model := ticket.model)
            if draft is None or draft.rows >= self._room.rows or not self._fits(ticket, draft.size):
                if self._room.is_full or (drafts and self._room.is_tight):
                    self._keep(ticket)
                    break
                drafts.append(draft := self._new_draft(model, folder))
                growing[model] = draft
            line = self._sitting.accounts.line_for(
                ticket, self._route.endpoint, draft.batch.token, draft.rows + 1, reservation
            )
            draft.add(self._route.protocol.line(draft.batch.custom_id(line.number), ticket.body), line)
            unflushed_rows, unflushed_bytes = unflushed_rows + 1, unflushed_bytes + len(ticket.body)
            if is_full(unflushed_rows, unflushed_bytes):
                for each in drafts:
                    each.flush(self._book)
                unflushed_rows = unflushed_bytes = 0
                await asyncio.sleep(0)
        for draft in drafts:
            draft.flush(self._book, is_last=True)

    async def _draw(self) -> Ticket | None:
        """The next row for a batch. Those that need something else are seen to on the way."""
        sitting, settler, endpoint = self._sitting, self._settler, self._route.endpoint
        for drawn in count(1):
            ticket, self._next = self._next or sitting.backlog.take_for_batch(), None
            if drawn % CHUNK_LINES == 0 or self._settler.at_work >= MOST_AT_WORK or (ticket is None and sitting.tasks):
                await self._reception.catch_up()
                ticket = ticket or sitting.backlog.take_for_batch()
            if ticket is None or sitting.brake.is_on:
                break
            now = sitting.clock.wall()
            self._was_due_from = ticket.due_from
            waiting_since = ticket.due_from or self._room.waiting_since
            ticket.due_from = waiting_since or now
            if ticket.reply:
                settler.act_on(ticket, ticket.reply, endpoint)
            elif (waiting_since and is_due(waiting_since, self._job.due, now)) or not self._is_taken(
                ticket.request.model
            ):
                sitting.backlog.put_live(ticket)
            elif fault := self._encoder.encode(ticket, endpoint):
                settler.endings.fail(ticket, fault)
            elif not self._fits(ticket, 0):
                settler.endings.fail(ticket, unsendable("Its request is larger than a batch may be."))
            else:
                return ticket
        return None

    def _is_taken(self, model: str) -> bool:
        return self._route.endpoint.site.takes(model, is_the_job_s=self._brief.is_own_model(model))

    def _keep(self, ticket: Ticket) -> None:
        """It was not submitted, so its time has not begun to run."""
        ticket.due_from, self._next = self._was_due_from, ticket

    def _fits(self, ticket: Ticket, size: int) -> bool:
        return size + len(ticket.body) + WRAPPING_BYTES <= self._most_bytes

    def _budget_allows(self, ticket: Ticket, reservation: Reservation) -> bool:
        budget = self._sitting.accounts.budget
        assert budget
        if budget.covers(reservation, self._sitting.clock.wall()):
            return True
        if not self._sitting.accounts.passes_over(ticket, reservation):
            self._keep(ticket)
            self.is_out_of_budget = True
        return False

    def _new_draft(self, model: str, folder: Path) -> Draft:
        profile, now = self._counter.profile, self._sitting.clock.wall()
        batch = SentBatch(
            token=uuid.uuid4().hex[:16],
            model=model,
            api=profile.api,
            provider=profile.name,
            account=self._counter.account,
            recipe=self._brief.recipe.name,
            has_rules=self._brief.code.examiner.has_rules,
            submitted_at=now,
            due_from=now,
            endpoint=self._route.endpoint.site.name,
        )
        self._book.save(batch)
        return Draft(batch, folder, self._route.protocol.framing)
