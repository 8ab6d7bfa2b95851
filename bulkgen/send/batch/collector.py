"""Receives the results of a batch, one line at a time."""

import asyncio
import math
from collections.abc import Callable

from bulkgen.providers.reply import FailureKind, Reply
from bulkgen.records import GAVE_UP, JUDGE, BatchLine, Request, RequestTemplate, Run, SentBatch, Verdict
from bulkgen.send.ambiguous_errors import resolve_batch_failure
from bulkgen.send.attempts import AttemptTracker
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.handler import ReplyHandler, ReplyRecorder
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

    def begin_batch(self, batch: SentBatch, *, has_answers: bool) -> None:
        """Take note of the batch that the next results belong to."""
        self._batch_has_answers = has_answers

    def add_result(self, batch: SentBatch, line: BatchLine, reply: Reply, endpoint: Endpoint) -> None:
        template = self._request_templates.get(batch.request_template) or RequestTemplate()
        tools = [*template.params.get("tools", ()), *template.tools]
        request = self._journal.request(line.request) or Request(batch.model, [], {"tools": tools})
        item = WorkItem(
            PlannedRow(0, line.row, line.request),
            line.row_id,
            request,
            line.max_tokens,
            conversation=line.conversation,
            is_private=line.is_private,
            is_escalated=line.is_escalated,
            purpose=line.purpose,
            judge_key=line.judge_key,
        )
        recorder = ReplyRecorder(
            self._run, self._rules, self._writer, self._attempt_tracker, template.tools, has_validators=batch.has_rules
        )
        started = self._attempt_tracker.start_batch_attempt(item, batch, line)
        _, attempt = recorder.record(item, started, reply, endpoint)
        if reply.failure is None or item.purpose == JUDGE:  # A later run asks the judge again.
            return

        failure = resolve_batch_failure(reply.failure, batch_has_answers=self._batch_has_answers)
        if failure.kind is FailureKind.ROW_FAILURE and (self._batch_has_answers or reply.usage):
            rules = self._rules.failure_fingerprint(failure.code, line.max_tokens, is_escalated=line.is_escalated)
            verdict = Verdict(attempt.number, GAVE_UP, self._run.number, 0, failure.code, failure.message, rules)
            self._writer.add_verdict(item.failure_scope, line.request, verdict)

    def release_line(self, line: BatchLine) -> None:
        """Release a line that the provider never accepted, so that its request can be sent again."""
        self._attempt_tracker.release_batch_line(line)

    def resend_in_another_form(self, batch: SentBatch, line: BatchLine, refusal: Reply, endpoint: Endpoint) -> bool:
        """Queue the row of a line that was never run with a workaround, and return whether there was one to try."""
        return False

    async def flush(self) -> None:
        """Commit the results so far, and let other tasks run."""
        self._writer.commit()
        await asyncio.sleep(0)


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
    ) -> None:
        super().__init__(run, journal, writer, attempt_tracker)
        self._queue = queue
        self._tasks = tasks
        self._handler = handler
        self._retry_policy = retry_policy
        self._resume = resume

    @property
    def has_tasks(self) -> bool:
        """Whether any tools or validators are still to finish."""
        return bool(self._tasks)

    @property
    def is_saturated(self) -> bool:
        """Whether `flush` must be awaited before another row's tools or validators are started."""
        return self._handler.processor.active_rows >= MAX_PROCESSING_ROWS

    def begin_batch(self, batch: SentBatch, *, has_answers: bool) -> None:
        super().begin_batch(batch, has_answers=has_answers)
        self._retry_policy.begin_batch(batch, has_answers=has_answers)

    def add_result(self, batch: SentBatch, line: BatchLine, reply: Reply, endpoint: Endpoint) -> None:
        if item := self._queue.item_for_line(line):
            started = self._attempt_tracker.start_batch_attempt(item, batch, line)
            self._handler.handle(item, started, reply, endpoint, sent_at=-math.inf)
        else:
            super().add_result(batch, line, reply, endpoint)

    def release_line(self, line: BatchLine) -> None:
        super().release_line(line)
        if item := self._queue.item_for_line(line):
            self._queue.put(item)

    def resend_in_another_form(self, batch: SentBatch, line: BatchLine, refusal: Reply, endpoint: Endpoint) -> bool:
        item = self._queue.item_for_line(line)
        if item is None:
            return False
        item.payload = Payload(model=batch.model, workarounds=line.workarounds)
        if not self._retry_policy.workarounds.try_another_form(item, refusal, endpoint):
            return False
        super().release_line(line)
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
