"""Lets equal rows that a rule about the row has parted buy the second model's answer only once.

Their attempts are private, because an equal row that does not escalate must keep the first answer. So one row asks the
second model while the others wait, and each of those then gets a free copy of the answer, which it validates itself.
"""

from collections import defaultdict
from typing import NamedTuple

from msgspec import structs

from bulkgen.providers.reply import CallFailure, FailureKind
from bulkgen.records import (
    ANSWER,
    INVALID_OUTPUT,
    Attempt,
    AttemptSummary,
    Rules,
    Run,
)
from bulkgen.send.attempts import AttemptTracker
from bulkgen.send.queue import SendQueue
from bulkgen.send.work_item import WorkItem
from bulkgen.state.escalations import EscalationStore
from bulkgen.state.journal import Journal
from bulkgen.state.writer import JournalWriter


class Sharing(NamedTuple):
    """What has become of a row that was about to ask the second model."""

    # If this is false, the row waits for an equal row, is queued with a copy of its answer, or shares its failure.
    must_ask: bool
    failure: CallFailure | None = None


class SharedEscalations:
    """Keeps a row from asking the second model what an equal row has asked it."""

    def __init__(
        self,
        run: Run,
        rules: Rules,
        journal: Journal,
        writer: JournalWriter,
        queue: SendQueue,
        attempt_tracker: AttemptTracker,
    ) -> None:
        self._run = run
        self._rules = rules
        self._journal = journal
        self._writer = writer
        self._queue = queue
        self._attempt_tracker = attempt_tracker
        self._first_attempt = attempt_tracker.latest_attempt + 1
        self._store = EscalationStore(journal)
        # For each request's hash, the row that is asking the second model, and the rows that wait for it.
        self._senders = self._store.find_senders()
        self._waiting: dict[str, list[WorkItem]] = defaultdict(list)

    def share(self, item: WorkItem) -> Sharing:
        """Let the row use what an equal row has asked the second model, or else make it the one that asks."""
        planned = item.planned
        request_hash = self._store.find_hash(planned.request)
        if sender := self._senders.get(request_hash):
            if sender != planned.row:
                self._waiting[request_hash].append(item)
            return Sharing(must_ask=sender == planned.row)

        self._writer.commit()
        # A row that asks again wants something newer than what is stored.
        asks_again = self._store.has_own_reply(planned.request, planned.row) or self._run.command == "retry"
        attempts = self._store.list_attempts(request_hash, self._first_attempt if asks_again else 0)
        failure = self._find_failure(request_hash, item.max_tokens, self._run.number if asks_again else 0)
        # A rejected answer is of use only while its failure stands. It may pass for this row.
        may_be_rejected = failure is not None and failure.code == INVALID_OUTPUT
        for request, summary in attempts:
            is_answer = summary.kind == ANSWER and self._rules.allows(summary)
            if is_answer and (may_be_rejected or not self._store.was_rejected(request, summary.attempt)):
                item.unprocessed_reply = self._copy(item, summary)
                self._writer.commit()
                self._queue.put(item)
                return Sharing(must_ask=False)
        if failure and attempts and not may_be_rejected:
            self._copy(item, attempts[0][1])
            return Sharing(must_ask=False, failure=failure)
        self._senders[request_hash] = planned.row
        return Sharing(must_ask=True)

    def release(self, item: WorkItem) -> None:
        """Queue the rows that were waiting for a row which has finished. If it left them nothing, the next one asks."""
        if not (self._senders and item.is_private):
            return
        request_hash = self._store.find_hash(item.planned.request)
        if self._senders.get(request_hash) == item.planned.row:
            del self._senders[request_hash]
            for waiting in self._waiting.pop(request_hash, ()):
                self._queue.put(waiting)

    def _find_failure(self, request_hash: str, max_tokens: int, since_run: int) -> CallFailure | None:
        """Return the request's latest failure, if the second model is bound to repeat it."""
        stored = self._store.find_latest_failure(request_hash, since_run)
        if stored is None:
            return None
        if stored.rules_fingerprint != self._rules.failure_fingerprint(stored.code, max_tokens, is_escalated=True):
            return None
        return CallFailure(FailureKind.ROW_FAILURE, stored.code, stored.message)

    def _copy(self, item: WorkItem, summary: AttemptSummary) -> Attempt:
        summary = structs.replace(summary, preview_run=self._run.preview_run)
        return self._attempt_tracker.copy_attempt(item, summary, self._journal.attempt(summary.attempt))
