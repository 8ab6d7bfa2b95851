"""Writes waiting rows into batch files, as far as the budget and the provider's limits allow."""

import asyncio
import uuid
from itertools import count
from pathlib import Path

from bulkgen.io.chunks import is_full
from bulkgen.plan.prepare import PreparedJob
from bulkgen.providers.batch_api import Framing, file_name
from bulkgen.providers.profiles import require_batches
from bulkgen.records import BatchLine, BatchRoom, SentBatch
from bulkgen.send.batch.client import BatchClient
from bulkgen.send.batch.collector import MAX_AT_WORK, BatchCollector
from bulkgen.send.budget import Reservation
from bulkgen.send.context import Sitting
from bulkgen.send.encoder import Encoder, unsendable
from bulkgen.send.handler import Settler
from bulkgen.send.work_item import WorkItem
from bulkgen.state.batches import BatchStore, is_due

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

    def flush(self, book: BatchStore, *, is_last: bool = False) -> None:
        with self.path.open("ab") as file:
            file.writelines([*self._texts, self._framing.end] if is_last else self._texts)
        book.add_lines(self._lines)
        self._texts, self._lines = [], []


# How large a batch the provider's queue takes, which it tells only by refusing one.


class Room:
    """ample   Nothing was refused. All rows are submitted at once.
    tight   One batch goes at a time, and each that is accepted lets the next be twice as large.
    full    One was refused. It waits for one of ours to end or, with none open, is halved.
    """

    def __init__(self, most_rows: int, remembered: BatchRoom | None) -> None:
        self._most = most_rows
        self.rows = min(most_rows, remembered.rows) if remembered else most_rows
        # Since when rows have waited for room. None while it is ample.
        self.waiting_since = remembered.waiting_since if remembered else None
        self.is_full = False
        self._last_accepted = 0

    @property
    def is_tight(self) -> bool:
        return self.waiting_since is not None

    def accepted(self, rows: int) -> None:
        self._last_accepted = rows
        if self.is_tight and rows >= self.rows:
            self.rows = min(self._most, 2 * rows)

    def refused(self, rows: int, now: float, *, has_open: bool) -> None:
        self.waiting_since = self.waiting_since or now
        self.is_full = has_open or rows == 1
        if has_open:
            self.rows = max(1, self._last_accepted or rows)
        else:
            self.rows = max(1, rows // 2)

    def may_have_grown(self) -> None:
        self.is_full = False

    @property
    def finding(self) -> BatchRoom | None:
        return None if self.waiting_since is None else BatchRoom(self.rows, self.waiting_since)


class BatchBuilder:
    def __init__(
        self,
        prepared: PreparedJob,
        sitting: Sitting,
        settler: Settler,
        reception: BatchCollector,
        counter: BatchClient,
        book: BatchStore,
        room: Room,
    ) -> None:
        self._prepared, self._config, self._sitting, self._settler = prepared, prepared.config, sitting, settler
        self._reception, self._counter, self._book, self._room = reception, counter, book, room
        self._route, self._encoder = counter.route(counter.profile.api), Encoder(prepared)
        self._most_bytes = require_batches(counter.profile).most_bytes
        # A row that was drawn, and that the budget or the queue had no room for.
        self._next: WorkItem | None = None
        self._was_due_from: float | None = None
        self.is_out_of_budget = False

    @property
    def has_rows(self) -> bool:
        return bool(self._next) or self._sitting.queue.has_rows_for_batches

    async def write(self, folder: Path, drafts: list[Draft]) -> None:
        """Adds to `drafts` as it goes, so that the caller can drop them if this is cut short."""
        growing: dict[str, Draft] = {}
        self.is_out_of_budget, unflushed_rows, unflushed_bytes = False, 0, 0
        while item := await self._draw():
            reservation = self._sitting.cost_tracker.reservation(item, self._route.endpoint)
            if reservation and not self._budget_allows(item, reservation):
                if self._next:
                    break
                continue
            draft = growing.get(model := item.model)
            if draft is None or draft.rows >= self._room.rows or not self._fits(item, draft.size):
                if self._room.is_full or (drafts and self._room.is_tight):
                    self._keep(item)
                    break
                drafts.append(draft := self._new_draft(model, folder))
                growing[model] = draft
            line = self._sitting.cost_tracker.line_for(
                item, self._route.endpoint, draft.batch.token, draft.rows + 1, reservation
            )
            draft.add(self._route.protocol.line(draft.batch.custom_id(line.number), item.body), line)
            unflushed_rows, unflushed_bytes = unflushed_rows + 1, unflushed_bytes + len(item.body)
            if is_full(unflushed_rows, unflushed_bytes):
                for each in drafts:
                    each.flush(self._book)
                unflushed_rows = unflushed_bytes = 0
                await asyncio.sleep(0)
        for draft in drafts:
            draft.flush(self._book, is_last=True)

    async def _draw(self) -> WorkItem | None:
        """The next row for a batch. Those that need something else are seen to on the way."""
        sitting, settler, endpoint = self._sitting, self._settler, self._route.endpoint
        for drawn in count(1):
            item, self._next = self._next or sitting.queue.take_for_batch(), None
            if drawn % CHUNK_LINES == 0 or self._settler.at_work >= MAX_AT_WORK or (item is None and sitting.tasks):
                await self._reception.catch_up()
                item = item or sitting.queue.take_for_batch()
            if item is None or sitting.stop_controller.is_on:
                break
            now = sitting.clock.wall()
            self._was_due_from = item.due_from
            waiting_since = item.due_from or self._room.waiting_since
            item.due_from = waiting_since or now
            if item.reply:
                settler.act_on(item, item.reply, endpoint)
            elif (waiting_since and is_due(waiting_since, self._config.batches.due, now)) or not self._is_taken(
                item.request.model
            ):
                sitting.queue.put_live(item)
            elif fault := self._encoder.encode(item, endpoint):
                settler.endings.fail(item, fault)
            elif not self._fits(item, 0):
                settler.endings.fail(item, unsendable("Its request is larger than a batch may be."))
            else:
                return item
        return None

    def _is_taken(self, model: str) -> bool:
        return self._route.endpoint.config.serves(model, is_default_model=self._prepared.is_default_model(model))

    def _keep(self, item: WorkItem) -> None:
        """It was not submitted, so its time has not begun to run."""
        item.due_from, self._next = self._was_due_from, item

    def _fits(self, item: WorkItem, size: int) -> bool:
        return size + len(item.body) + WRAPPING_BYTES <= self._most_bytes

    def _budget_allows(self, item: WorkItem, reservation: Reservation) -> bool:
        budget = self._sitting.cost_tracker.budget
        assert budget
        if budget.covers(reservation, self._sitting.clock.wall()):
            return True
        if not self._sitting.cost_tracker.passes_over(item, reservation):
            self._keep(item)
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
            request_template=self._prepared.request_template.name,
            has_rules=self._prepared.code.validators.has_rules,
            submitted_at=now,
            due_from=now,
            endpoint=self._route.endpoint.config.name,
        )
        self._book.save(batch)
        return Draft(batch, folder, self._route.protocol.framing)
