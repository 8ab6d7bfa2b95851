"""Receives the results of a batch, one line at a time.

A line comes as `lines`, which has one record, or one for each row of a pack.
"""

import asyncio
import math
from collections.abc import Callable

from msgspec import structs

from bulkgen.providers.reply import FailureKind, Reply
from bulkgen.records import GAVE_UP, JUDGE, BatchLine, Request, RequestTemplate, Run, SentBatch, Verdict
from bulkgen.send.ambiguous_errors import resolve_batch_failure
from bulkgen.send.attempts import AttemptTracker
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.handler import ReplyHandler, ReplyRecorder
from bulkgen.send.packing import make_pack
from bulkgen.send.queue import SendQueue
from bulkgen.send.retries import RetryPolicy
from bulkgen.send.stops import TICK_S
from bulkgen.send.tasks import TaskQueue
from bulkgen.send.work_item import Payload, WorkItem
from bulkgen.state.journal import Journal
from bulkgen.state.plan_table import PlannedRow
from bulkgen.state.writer import JournalWriter

# The maximum number of rows whose tools or validators run at the same time.
MAX_PROCESSING_ROWS = 500
# To bound memory, the results of this many rows are committed before any more are read.
MAX_UNCOMMITTED_ROWS = 5000


class JournalCollector:
    """Stores results in the journal when no row of this run is waiting for them. A later run continues from there."""

    def __init__(self, run: Run, journal: Journal, writer: JournalWriter, attempt_tracker: AttemptTracker) -> None:
        self._run = run
        self._journal = journal
        self._writer = writer
        self._attempt_tracker = attempt_tracker
        self._rules = journal.state().last_run.rules
        self._request_templates = journal.request_templates()
        self._batch_has_answers = False
        self._flushed_attempt = attempt_tracker.latest_attempt

    def begin_batch(self, batch: SentBatch, *, has_answers: bool) -> None:
        """Take note of the batch that the next results belong to."""
        self._batch_has_answers = has_answers

    @property
    def is_saturated(self) -> bool:
        """Whether `flush` must be awaited before more rows are handled."""
        return self._attempt_tracker.latest_attempt - self._flushed_attempt >= MAX_UNCOMMITTED_ROWS

    def add_result(self, batch: SentBatch, lines: list[BatchLine], reply: Reply, endpoint: Endpoint) -> None:
        template = self._find_template(batch)
        recorder = ReplyRecorder(
            self._run,
            self._rules,
            self._writer,
            self._attempt_tracker,
            template.tools,
            has_validators=batch.has_rules,
            schema=template.schema,
        )
        line = lines[0]
        rows = [self._load_unplanned_row(batch, each) for each in lines]
        item = _pack_without_request(rows) if line.pack_size > 1 else rows[0]
        started = self._attempt_tracker.start_batch_attempt(item, batch, lines)
        if item.members:  # A pack's failure is not that of its rows, which a later run sends again.
            recorder.record_pack(item, started, reply, endpoint)
            return
        _, attempt = recorder.record(item, started, reply, endpoint)
        if reply.failure is None or item.purpose == JUDGE:  # A later run asks the judge again.
            return

        failure = resolve_batch_failure(reply.failure, batch_has_answers=self._batch_has_answers)
        if failure.kind is FailureKind.ROW_FAILURE and (self._batch_has_answers or reply.usage):
            rules = structs.replace(self._rules, escalation=line.escalation)
            fingerprint = rules.failure_fingerprint(failure.code, line.max_tokens, is_escalated=item.is_escalated)
            verdict = Verdict(attempt.number, GAVE_UP, self._run.number, 0, failure.code, failure.message, fingerprint)
            self._writer.add_verdict(item.failure_scope, line.request, verdict)

    def release_line(self, batch: SentBatch, lines: list[BatchLine]) -> None:
        """Release a line that the provider never accepted, so that its request can be sent again."""
        for line in lines:
            self._attempt_tracker.release_batch_line(line)

    def resend_in_another_form(
        self, batch: SentBatch, lines: list[BatchLine], refusal: Reply, endpoint: Endpoint
    ) -> bool:
        """Queue the row of a line that was never run with a workaround, and return whether there was one to try."""
        return False

    async def flush(self) -> None:
        """Commit the results so far, and let other tasks run."""
        self._writer.commit()
        self._flushed_attempt = self._attempt_tracker.latest_attempt
        await asyncio.sleep(0)

    def _find_template(self, batch: SentBatch) -> RequestTemplate:
        return self._request_templates.get(batch.request_template) or RequestTemplate()

    def _load_unplanned_row(self, batch: SentBatch, line: BatchLine) -> WorkItem:
        """Return as much of a row as it takes to record its result."""
        template = self._find_template(batch)
        tools = [*template.params.get("tools", ()), *template.tools]
        request = self._journal.request(line.request) or Request(batch.model, [], {"tools": tools})
        return WorkItem(
            PlannedRow(0, line.row, line.request),
            line.row_id,
            request,
            line.max_tokens,
            conversation=line.conversation,
            is_private=line.is_private,
            purpose=line.purpose,
            judge_key=line.judge_key,
            first_batched_at=line.first_batched_at,
            is_escalated=bool(line.escalation),
        )


class BatchCollector(JournalCollector):
    """Passes each result to `ReplyHandler.handle` if a row is waiting for it, and otherwise only stores it."""

    def __init__(
        self,
        run: Run,
        journal: Journal,
        writer: JournalWriter,
        attempt_tracker: AttemptTracker,
        *,
        queue: SendQueue,
        tasks: TaskQueue,
        handler: ReplyHandler,
        retry_policy: RetryPolicy,
        resume: Callable[[WorkItem], None],
        pack_size: int,
    ) -> None:
        super().__init__(run, journal, writer, attempt_tracker)
        self._queue = queue
        self._tasks = tasks
        self._handler = handler
        self._retry_policy = retry_policy
        self._resume = resume
        self._pack_size = pack_size

    @property
    def has_tasks(self) -> bool:
        """Whether any tools or validators are still to finish."""
        return bool(self._tasks)

    @property
    def is_saturated(self) -> bool:
        return super().is_saturated or self._handler.processor.active_rows >= MAX_PROCESSING_ROWS

    def begin_batch(self, batch: SentBatch, *, has_answers: bool) -> None:
        super().begin_batch(batch, has_answers=has_answers)
        self._retry_policy.begin_batch(batch, has_answers=has_answers)

    def add_result(self, batch: SentBatch, lines: list[BatchLine], reply: Reply, endpoint: Endpoint) -> None:
        if item := self._find_waiting_item(batch, lines):
            started = self._attempt_tracker.start_batch_attempt(item, batch, lines)
            self._handler.handle(item, started, reply, endpoint, sent_at=-math.inf)
        else:
            super().add_result(batch, lines, reply, endpoint)

    def release_line(self, batch: SentBatch, lines: list[BatchLine]) -> None:
        super().release_line(batch, lines)
        if item := self._find_waiting_item(batch, lines):
            self._queue.put(item)

    def resend_in_another_form(
        self, batch: SentBatch, lines: list[BatchLine], refusal: Reply, endpoint: Endpoint
    ) -> bool:
        item = self._find_waiting_item(batch, lines)
        if item is None:
            return False
        item.payload = Payload(model=batch.model, workarounds=item.workarounds)
        if not self._retry_policy.workarounds.try_another_form(item, refusal, endpoint):
            return False
        super().release_line(batch, lines)
        self._queue.put(item)
        return True

    def process_stored_reply(self, item: WorkItem) -> None:
        """Start the tools or validators for a row that already has a reply."""
        self._resume(item)

    async def flush(self) -> None:
        """Commit, and wait for tools and validators to process every result, also for the rows that share it."""
        while True:
            while not self.is_saturated and (follower := self._queue.take_follower()):
                self.process_stored_reply(follower)
            await super().flush()
            if not self._tasks:
                return
            self._tasks.start_pending()
            await self._tasks.wait(TICK_S)

    def _find_waiting_item(self, batch: SentBatch, lines: list[BatchLine]) -> WorkItem | None:
        """Return the row or the pack that a line was written for, or None if no row of this run waits for it."""
        waiting = [self._queue.item_for_line(line) for line in lines]
        if not any(waiting):
            return None
        rows = [row or self._load_unplanned_row(batch, line) for row, line in zip(waiting, lines, strict=True)]
        line = lines[0]
        if line.pack_size == 1:
            item = rows[0]
        elif all(waiting) and len(rows) == line.pack_size <= self._pack_size:
            item = make_pack(rows)
        else:
            item = _pack_without_request(rows)
        item.workarounds = line.workarounds
        item.retries.failures_before_streak = line.failures
        return item


def _pack_without_request(rows: list[WorkItem]) -> WorkItem:
    """Return a pack that takes a line's result and is not sent again, because the input or `pack` has changed."""
    first = next((row for row in rows if row.is_planned), rows[0])
    request = structs.replace(first.request, messages=[])  # The params decide the price.
    return WorkItem(first.planned, first.id, request, 0, is_batched=True, members=tuple(rows))
