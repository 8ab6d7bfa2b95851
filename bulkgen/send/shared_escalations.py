"""Lets equal rows that a rule about the row has parted buy the second model's answer only once.

Their attempts are private, because an equal row that does not escalate must keep the first answer. So one row asks the
second model while the others wait, and each of those then gets a free copy of the answer, which it validates itself.

The copy comes with an editor's approval or edit of it. `apply` records later decisions on every copy.
"""

from collections import defaultdict
from typing import NamedTuple

from msgspec import structs

from bulkgen.providers.reply import CallFailure, FailureKind
from bulkgen.records import (
    ALL_ROWS,
    ANSWER,
    APPROVED,
    EDIT,
    EDITOR_REJECTED,
    INVALID_OUTPUT,
    Attempt,
    AttemptSummary,
    Rules,
    Run,
    Verdict,
)
from bulkgen.send.attempts import AttemptTracker
from bulkgen.send.queue import SendQueue
from bulkgen.send.work_item import WorkItem
from bulkgen.state.escalations import EscalationStore, StoredAttempt
from bulkgen.state.history import RowHistory, find_active_edit, find_review_verdict
from bulkgen.state.journal import Journal
from bulkgen.state.queries import load_history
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
        if self._senders.get(request_hash, planned.row) != planned.row:
            self._waiting[request_hash].append(item)
            return Sharing(must_ask=False)

        self._writer.commit()
        sharing = self._use_stored_attempts(item, request_hash)
        if sharing.must_ask:
            self._senders[request_hash] = planned.row
        return sharing

    def release(self, item: WorkItem) -> None:
        """Queue the rows that were waiting for a row which has finished. If it left them nothing, the next one asks."""
        if not (self._senders and item.is_private):
            return
        request_hash = self._store.find_hash(item.planned.request)
        if self._senders.get(request_hash) == item.planned.row:
            del self._senders[request_hash]
            for waiting in self._waiting.pop(request_hash, ()):
                self._queue.put(waiting)

    def _use_stored_attempts(self, item: WorkItem, request_hash: str) -> Sharing:
        """Give the row a copy of what the second model has answered to an equal row, or of its failure."""
        planned = item.planned
        rejection = self._find_rejection(item)
        # A row that asks again wants something newer than what is stored.
        has_own_reply = self._store.has_own_reply(planned.request, planned.row, planned.rejected_attempt)
        asks_again = has_own_reply or self._run.command == "retry"
        earliest_run = rejection.run if rejection else 0
        failure = self._find_failure(request_hash, item.max_tokens, self._run.number if asks_again else earliest_run)
        # An answer that has failed validation is of use only while its failure stands. It may pass for this row.
        may_be_invalid = failure is not None and failure.code == INVALID_OUTPUT
        latest = None
        for stored in self._store.list_attempts(request_hash, self._first_attempt if asks_again else 0):
            if stored.row.number == planned.row or (rejection and not _follows_rejection(stored, rejection)):
                continue
            latest = latest or stored
            edit = None if asks_again else find_active_edit(stored.row)
            edited_link, edited_text = edit or (None, None)
            if edited_text and edited_link is stored.link:
                self._copy(item, stored.summary)
                self._queue_with_copy(item, stored, edited_text)
                return Sharing(must_ask=False)
            is_answer = stored.summary.kind == ANSWER and self._rules.allows(stored.summary)
            if is_answer and (may_be_invalid or not stored.has_failed_validation):
                self._queue_with_copy(item, stored, stored.summary)
                return Sharing(must_ask=False)
        if failure and latest and not may_be_invalid:
            self._copy(item, latest.summary)
            return Sharing(must_ask=False, failure=failure)
        return Sharing(must_ask=True)

    def _find_rejection(self, item: WorkItem) -> Verdict | None:
        """Return the editor's rejection that the row is about to send to the model."""
        if not item.planned.rejected_attempt:
            return None
        (row,) = load_history(self._journal, [item.planned.row])
        rejections = [verdict for verdict in _list_rejections(row) if verdict.attempt == item.planned.rejected_attempt]
        return max(rejections, key=lambda verdict: verdict.run, default=None)

    def _queue_with_copy(self, item: WorkItem, stored: StoredAttempt, text: AttemptSummary) -> None:
        """Queue the row to validate a copy of an equal row's answer or edit, which keeps an editor's approval."""
        copy = self._copy(item, text)
        verdict = find_review_verdict(stored.link, text.attempt)
        if verdict and verdict.kind == APPROVED:
            approval = structs.replace(verdict, attempt=copy.number, preview_run=self._run.preview_run)
            self._writer.add_verdict(ALL_ROWS, item.planned.request, approval)
            item.editors_text = structs.replace(text, attempt=copy.number)
        item.unprocessed_reply = copy
        self._writer.commit()
        self._queue.put(item)

    def _find_failure(self, request_hash: str, max_tokens: int, since_run: int) -> CallFailure | None:
        """Return the request's latest failure, if the second model is bound to repeat it."""
        stored = self._store.find_latest_failure(request_hash, since_run)
        if stored is None:
            return None
        if stored.rules_fingerprint != self._rules.failure_fingerprint(stored.code, max_tokens, is_escalated=True):
            return None
        return CallFailure(FailureKind.ROW_FAILURE, stored.code, stored.message)

    def _copy(self, item: WorkItem, summary: AttemptSummary) -> Attempt:
        # A kill must not leave an edit that counts as valid for a row which has not tested it.
        needs_verdict = int(summary.needs_verdict or summary.kind == EDIT)
        summary = structs.replace(summary, needs_verdict=needs_verdict, preview_run=self._run.preview_run)
        return self._attempt_tracker.copy_attempt(item, summary, self._journal.attempt(summary.attempt))


def _list_rejections(row: RowHistory) -> list[Verdict]:
    return [verdict for link in row.links for verdict in link.verdicts if verdict.kind == EDITOR_REJECTED]


def _follows_rejection(stored: StoredAttempt, rejection: Verdict) -> bool:
    """Return whether an attempt was made after the same line of a review sheet had rejected its row's text."""
    rejections = _list_rejections(stored.row)
    return any(other.code == rejection.code and other.attempt < stored.summary.attempt for other in rejections)
