"""The rows that wait to be sent: fresh ones from the spool, and those that come round again."""

import heapq
import math
from collections import deque
from collections.abc import Iterator
from itertools import count

from bulkgen.prompts.request import with_fields
from bulkgen.records import Attempt, BatchLine, Conversation, Json, decode_request
from bulkgen.send.work_item import WorkItem
from bulkgen.state.journal import Journal
from bulkgen.state.plan_table import Queue, Queued
from bulkgen.state.temp_tables import DiskQueue


class SendQueue:
    def __init__(self, journal: Journal, overrides: Json | None, *, in_batches: bool) -> None:
        """With `in_batches`, fresh rows are for batches, and only those given to `put_live` are sent live."""
        self._journal, self._overrides, self._in_batches = journal, overrides, in_batches
        # Rows that come back from a batch, to go into the next one or to be sent live.
        self._again, self._late = DiskQueue[WorkItem](journal, "again"), DiskQueue[WorkItem](journal, "late")
        self._queue = Queue(journal)
        self._waiting: list[tuple[float, int, WorkItem]] = []
        self._order = count()
        # Rows whose shared answer has come and is still to be judged for them, and how many they are.
        self._followers: deque[Iterator[WorkItem]] = deque()
        self._following = 0

    def __bool__(self) -> bool:
        """Whether any is to be sent live."""
        return bool(self._waiting or self._following or self._late or (not self._in_batches and self._queue))

    @property
    def has_rows_for_batches(self) -> bool:
        return bool(self._again or (self._in_batches and self._queue))

    @property
    def next_due(self) -> float:
        return self._waiting[0][0] if self._waiting else math.inf

    def put(self, item: WorkItem, due: float) -> None:
        item.body = b""
        if not item.is_batched:
            heapq.heappush(self._waiting, (due, next(self._order), item))
        elif self._in_batches:
            self._again.add(item)
        else:
            self.put_live(item)

    def put_live(self, item: WorkItem) -> None:
        item.body, item.is_batched = b"", False
        self._late.add(item)

    def take_for_batch(self) -> WorkItem | None:
        if self._again:
            return self._again.take()
        return self._item(self._queue.take_first()) if self._in_batches and self._queue else None

    def take_follower(self) -> WorkItem | None:
        return self._next_follower() if self._following else None

    def ticket_for(self, line: BatchLine) -> WorkItem | None:
        """The row as it was when that line was written, or None if this run has no row that waits for it."""
        if (queued := self._queue.row_for(line)) is None:
            return None
        item = self._item(queued)
        item.reply, item.conversation, item.is_private, item.is_batched = None, line.conversation, line.is_private, True
        item.due_from, item.settled_faults, item.max_tokens = line.due_from, line.faults, line.max_tokens
        return item

    def release_followers(self, request: int, answer: Attempt) -> int:
        """Returns how many rows wait for that answer."""

        def items() -> Iterator[WorkItem]:
            for queued in self._queue.followers(request):
                item = self._item(queued)
                item.reply, item.is_private = answer, True
                yield item

        if rows := self._queue.count_followers(request):
            self._followers.append(items())
            self._following += rows
        return rows

    def _next_follower(self) -> WorkItem:
        self._following -= 1
        while (item := next(self._followers[0], None)) is None:
            self._followers.popleft()
        return item

    def take(self, now: float, *, probing: bool, most_waiting: int) -> WorkItem | None:
        """No fresh row is drawn while `most_waiting` others wait.

        A probe is a fresh row from the far end, since the fault may lie with these rows and their neighbours.
        """
        has_room = len(self._waiting) < most_waiting
        has_fresh = has_room and not self._in_batches and bool(self._queue)
        if probing and has_fresh:
            return self._item(self._queue.take_last())
        if self._waiting and self._waiting[0][0] <= now:
            return heapq.heappop(self._waiting)[2]
        if has_room and self._following:
            return self._next_follower()
        if has_room and self._late:
            return self._late.take()
        return self._item(self._queue.take_first()) if has_fresh else None

    def _item(self, queued: Queued) -> WorkItem:
        request, step = decode_request(self._journal.decompress(queued.body)), queued.planned
        item = WorkItem(step, queued.id, request, queued.max_tokens, queued.data, bool(step.has_failed))
        item.is_private, item.is_batched = bool(step.is_private), self._in_batches
        if self._overrides:
            item.request = with_fields(request, self._overrides)
            item.failure_stands = bool(step.failure_stands) and item.request != request
        if step.last_attempt:
            earlier = self._journal.attempt(step.last_attempt)
            item.earlier_code = earlier.error_code
            item.has_failed = item.has_failed or _met_a_fault(earlier)
            if not (step.has_failed or step.renews) and (step.resume or earlier.error_code):  # it is still under way
                item.due_from = earlier.due_from
        if step.resume:
            reply = item.reply = self._journal.attempt(step.resume)
            if reply.conversation and step.repairs_afresh:
                reply.conversation.repairs = 0
        elif step.vetoed and (text := self._journal.attempt(step.vetoed).text):
            item.conversation = _after_rejection(text, self._journal.note_on(step.vetoed))
        return item


def _after_rejection(text: str, note: str) -> Conversation:
    asked = "\n".join(filter(None, ["An editor rejected that answer.", note, "Send a whole new answer."]))
    return Conversation([{"role": "assistant", "content": text}, {"role": "user", "content": asked}])


def _met_a_fault(attempt: Attempt) -> bool:
    """Of a row that a stop left pending. A record from an output does not say what its attempts came to."""
    if attempt.sums_earlier or (attempt.http_status or 0) >= 500:
        return True
    return attempt.error_code in ("timeout", "stream_error", "bad_response", "empty")
