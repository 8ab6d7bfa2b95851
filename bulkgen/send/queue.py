"""The queue of rows that wait to be sent, which loads each with the progress that earlier runs made."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from itertools import count

from bulkgen.config.settings import EscalateConfig
from bulkgen.prompts.request import replace_chat_fields
from bulkgen.records import JUDGE, Attempt, BatchLine, Conversation, Json, decode_request
from bulkgen.send.reply_limits import find_earlier_cut_off
from bulkgen.send.work_item import NO_PAYLOAD, WorkItem
from bulkgen.state.journal import Journal
from bulkgen.state.plan_table import PlannedRow, PlanQueue, QueuedRow
from bulkgen.state.temp_tables import DiskQueue

# A time that has always passed, for a row that may be sent again at once.
IMMEDIATELY = -math.inf


class SendQueue:
    """The rows that wait to be sent: new ones from the plan, and those put back for a retry or another turn.

    With `use_batches`, new rows are reserved for batches, and only the rows given to `put_live` are sent live.

    Each later route, such as the judge's, has a line of its own, so that its rows and the job's do not wait for each
    other. The requests of `live_routes` never go into a batch.

    When several rows share a request, only one of them is sent. The others are its followers. They enter the queue
    once the answer has arrived, because each row validates that answer for itself.
    """

    def __init__(
        self,
        journal: Journal,
        overrides: Json | None,
        escalate: EscalateConfig | None,
        *,
        use_batches: bool,
        live_routes: Collection[str],
    ) -> None:
        self._journal = journal
        self._overrides = overrides
        # What a retry changes holds for the second model too, or a higher max_tokens might never reach it.
        self._escalation_fields = (
            {**escalate.params, **(overrides or {}), "model": escalate.model} if escalate else None
        )
        self._use_batches = use_batches
        self._live_routes = live_routes
        # A batch can return any number of rows at once, so these queues are kept on disk.
        self._next_batch = DiskQueue[WorkItem](journal, "next_batch")
        self._next_verdicts = DiskQueue[WorkItem](journal, "next_verdicts")
        self._untried = DiskQueue[WorkItem](journal, "untried")
        self._set_aside = DiskQueue[WorkItem](journal, "set_aside")
        self._live_fallback = DiskQueue[WorkItem](journal, "live_fallback")
        self._new_rows = PlanQueue(journal)
        # For each route, a heap of the rows that were put back, ordered by when they may be sent, by their repairs so
        # far, and then by when they were added.
        self._delayed: dict[str, list[tuple[float, int, int, WorkItem]]] = defaultdict(list)
        self._sequence = count()
        self._followers: deque[Iterator[WorkItem]] = deque()
        self._follower_count = 0

    def __bool__(self) -> bool:
        """Return whether any row is waiting to be sent live."""
        return any(self._delayed.values()) or bool(self._follower_count) or self.has_unstarted_rows

    @property
    def has_unstarted_rows(self) -> bool:
        """Whether any row is left that is to be sent live, and has not been taken yet."""
        return bool(self._live_fallback) or (not self._use_batches and bool(self._new_rows))

    @property
    def has_rows_for_batches(self) -> bool:
        return bool(
            self._next_batch or self._next_verdicts or self._set_aside or (self._use_batches and self._new_rows)
        )

    @property
    def rows_leaving_batches(self) -> int:
        """The number of rows that have left the batches to be sent live, and have not been taken yet."""
        return len(self._live_fallback)

    def next_ready_at(self, route: str) -> float:
        """Return the earliest time at which a row that was put back for this route may be sent."""
        delayed = self._delayed[route]
        return delayed[0][0] if delayed else math.inf

    def count_delayed(self, route: str) -> int:
        return len(self._delayed[route])

    def put(self, item: WorkItem, ready_at: float = IMMEDIATELY) -> None:
        """Put a row or a pack back, to be sent again live or in the next batch."""
        item.payload = NO_PAYLOAD
        if item.members and not item.request.messages:
            # A pack from a batch has no request if its rows can no longer go together.
            for row in item.members:
                if row.is_planned:
                    self.put(row)
            return
        if item.purpose == JUDGE and item.judge_request is None:
            # A batch line does not keep the judge's request. Validating the answer again builds it.
            item.unprocessed_reply = item.judged_reply
            item.purpose = ""
        elif item.is_escalated and not (self._escalation_fields or item.purpose):
            # The line was written for a second model that has left the job since.
            item.start_again(self._first_conversation(item.planned), is_escalated=False)
        if item.returns_to_batches and item.route not in self._live_routes:
            item.returns_to_batches = False
            item.is_batched = True
        if not item.is_batched:
            # Some rows finish their repairs first, so a broken rule stops the run before whole packs are repaired.
            repairs = item.conversation.repairs if item.conversation else 0
            heapq.heappush(self._delayed[item.route], (ready_at, -repairs, next(self._sequence), item))
        elif item.route in self._live_routes:
            item.returns_to_batches = True
            self.put_live(item)
        elif self._use_batches:
            (self._next_verdicts if item.judged_reply else self._next_batch).add(item)
        else:
            self.put_live(item)

    def put_from_start(self, item: WorkItem, *, is_escalated: bool) -> None:
        """Put a row back to start a new conversation, with the first model or the second."""
        item.start_again(self._first_conversation(item.planned), is_escalated=is_escalated)
        self.put(item)

    def put_live(self, item: WorkItem) -> None:
        """Queue a row that was meant for a batch to be sent live instead. A pack's rows are packed again later."""
        for row in item.members or (item,):
            row.payload = NO_PAYLOAD
            row.is_batched = False
            row.first_batched_at = row.first_batched_at or item.first_batched_at
            self._live_fallback.add(row)

    def set_aside(self, item: WorkItem) -> None:
        """Keep a row out of batches until `take_set_aside` asks for it."""
        item.payload = NO_PAYLOAD
        self._set_aside.add(item)

    def hold_untried(self, item: WorkItem) -> None:
        """Keep a row from the judge until `release_untried`. The run does not wait for it."""
        item.payload = NO_PAYLOAD
        self._untried.add(item)

    def release_untried(self) -> None:
        while self._untried:
            item = self._untried.take()
            if item.is_batched:
                self.put(item)
            else:
                self._live_fallback.add(item)

    def take(self, now: float, *, probe: bool, max_delayed: int) -> WorkItem | None:
        """Return the next row to send live, or None if no row is ready. It may turn out to be for a later route.

        No further row is started while `max_delayed` rows are waiting to be sent again. With `probe`, prefer a new row
        from the end of the input, because the recent failures may be caused by the current rows and their neighbours.
        """
        has_room = len(self._delayed[""]) < max_delayed
        can_take_new = has_room and not self._use_batches and bool(self._new_rows)
        if probe and can_take_new:
            return self._load_item(self._new_rows.take_last())
        if item := self.take_delayed("", now):
            return item
        if has_room and self._follower_count:
            return self.take_follower()
        if has_room and self._live_fallback:
            return self._live_fallback.take()
        return self._load_item(self._new_rows.take_first()) if can_take_new else None

    def take_delayed(self, route: str, now: float) -> WorkItem | None:
        """Return the next row that was put back for this route, if its time has come."""
        delayed = self._delayed[route]
        return heapq.heappop(delayed)[-1] if delayed and delayed[0][0] <= now else None

    def take_verdict_for_batch(self) -> WorkItem | None:
        return self._next_verdicts.take() if self._next_verdicts else None

    def take_for_batch(self) -> WorkItem | None:
        if self._next_batch:
            return self._next_batch.take()
        if self._use_batches and self._new_rows:
            return self._load_item(self._new_rows.take_first())
        return None

    def take_set_aside(self) -> WorkItem | None:
        return self._set_aside.take() if self._set_aside else None

    def take_follower(self) -> WorkItem | None:
        if not self._follower_count:
            return None
        self._follower_count -= 1
        while (item := next(self._followers[0], None)) is None:
            self._followers.popleft()
        return item

    def admit_over_limit(self) -> int:
        """Queue a row that `limit` kept out, in place of one that cannot be sent. Return 1, or 0 if there is none."""
        return int(self._new_rows.admit_over_limit())

    def release_followers(self, request_number: int, answer: Attempt) -> int:
        """Queue the rows that were waiting for this answer, and return how many there are."""

        def load_followers() -> Iterator[WorkItem]:
            for queued in self._new_rows.followers(request_number):
                item = self._load_item(queued)
                item.unprocessed_reply = answer
                item.is_private = True
                yield item

        follower_count = self._new_rows.count_followers(request_number)
        if follower_count:
            self._followers.append(load_followers())
            self._follower_count += follower_count
        return follower_count

    def item_for_line(self, line: BatchLine) -> WorkItem | None:
        """Return the row as it was when this batch line was written, or None if no row of this run waits for it."""
        queued = self._new_rows.find_waiting_row(line)
        if queued is None:
            return None
        item = self._load_item(queued)
        item.max_tokens = line.max_tokens
        item.conversation = line.conversation
        item.unprocessed_reply = None
        item.is_private = line.is_private
        item.is_batched = True
        item.first_batched_at = line.first_batched_at
        item.max_pack_size = line.max_pack_size
        item.is_escalated = bool(line.escalation)
        item.purpose = line.purpose
        item.judge_key = line.judge_key
        if line.judged_attempt:
            item.judged_reply = self._load_reply(line.judged_attempt, queued.planned)
        return item

    def _load_item(self, queued: QueuedRow) -> WorkItem:
        """Build the work item for a planned row, including any progress that earlier runs made with it."""
        planned = queued.planned
        request = decode_request(self._journal.decompress(queued.body))
        item = WorkItem(planned, queued.id, request, queued.max_tokens, queued.pickled_row, self._escalation_fields)
        item.is_escalated = bool(planned.is_escalated)
        item.is_private = bool(planned.is_private)
        item.is_batched = self._use_batches
        retries = item.retries
        retries.failed_in_earlier_run = bool(planned.has_failed)

        if self._overrides:
            item.request = replace_chat_fields(request, self._overrides)
            retries.has_permanent_failure = bool(planned.is_failure_permanent) and item.request != request

        if planned.last_attempt:
            earlier = self._journal.attempt(planned.last_attempt)
            retries.earlier_error_code = earlier.error_code
            if _may_have_failed(earlier):
                retries.failed_in_earlier_run = True
            starts_again = planned.has_failed or planned.has_answer or (item.is_escalated and not earlier.is_escalated)
            if not (planned.has_answer or planned.is_failure_permanent):
                retries.cut_off_at = find_earlier_cut_off(earlier)
            if not starts_again and (planned.resume_from or earlier.error_code):
                item.first_batched_at = (
                    earlier.first_batched_at
                )  # The row is still in progress, so its time keeps running.

        if planned.resume_from:
            item.unprocessed_reply = self._load_reply(planned.resume_from, planned)
        elif planned.rejected_attempt:
            item.conversation = self._first_conversation(planned)
        return item

    def _first_conversation(self, planned: PlannedRow) -> Conversation | None:
        """Return the messages that tell a model about an editor's rejection, if the row has one."""
        attempt = planned.rejected_attempt
        rejected_text = self._journal.attempt(attempt).text if attempt else None
        if not rejected_text:
            return None
        return _conversation_after_rejection(rejected_text, self._journal.rejection_note(attempt))

    def _load_reply(self, attempt_number: int, planned: PlannedRow) -> Attempt:
        reply = self._journal.attempt(attempt_number)
        if reply.conversation and planned.resets_repairs and attempt_number == planned.resume_from:
            reply.conversation.repairs = 0
        return reply


def _conversation_after_rejection(rejected_text: str, note: str) -> Conversation:
    prompt = "\n".join(filter(None, ["An editor rejected that answer.", note, "Send a whole new answer."]))
    return Conversation([{"role": "assistant", "content": rejected_text}, {"role": "user", "content": prompt}])


def _may_have_failed(attempt: Attempt) -> bool:
    """Return whether the last attempt of a row that an earlier run left pending may have failed because of that row.

    A record that was restored from an output does not say how its attempts ended, so it is counted as a failure.
    """
    if attempt.includes_earlier_usage or (attempt.http_status or 0) >= 500:
        return True
    return attempt.error_code in ("timeout", "stream_error", "bad_response", "empty")
