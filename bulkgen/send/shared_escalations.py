"""Lets equal rows that a rule about the row has parted buy the second model's answer only once.

Their attempts are private, because an equal row that does not escalate must keep the first answer. So one row asks the
second model while the others wait, and each of those then gets a free copy of the answer, which it validates itself.
"""

from collections import defaultdict

from msgspec import structs

from bulkgen.providers.reply import CallFailure, FailureKind
from bulkgen.records import (
    ANSWER,
    EDITOR_REJECTED,
    GAVE_UP,
    INVALID_OUTPUT,
    PASSED,
    REJECTED,
    UNDONE,
    Attempt,
    AttemptSummary,
    Rules,
    Run,
)
from bulkgen.send.attempts import AttemptTracker
from bulkgen.send.queue import SendQueue
from bulkgen.send.work_item import WorkItem
from bulkgen.state.journal import Journal
from bulkgen.state.queries import SUMMARY_COLUMNS
from bulkgen.state.writer import JournalWriter

# Requests are matched by hash, because a restore gives each row that has private attempts a request of its own.
CREATE_INDEX = "CREATE TEMP TABLE requests_by_hash (hash TEXT, number INT, PRIMARY KEY (hash, number)) WITHOUT ROWID"
FILL_INDEX = "INSERT INTO requests_by_hash SELECT hash, number FROM requests ORDER BY hash"
IS_EQUAL = "request IN (SELECT number FROM requests_by_hash WHERE hash = ?1)"
# These are the rows that an earlier run left in a conversation with the second model, or in a batch for it.
SELECT_SENDERS = """SELECT hash, row FROM planned JOIN requests ON number = request
    WHERE is_escalated AND is_private AND NOT rejected_attempt AND (is_in_batch OR (is_queued AND resume_from))"""
SELECT_OWN_REPLY = """SELECT 1 FROM attempts JOIN claims ON attempt = number
    WHERE request = ? AND row = ? AND escalated AND offers"""
# An answer that was withdrawn is left out, and so is one that was written after an editor's note to another row.
SELECT_ATTEMPTS = f"""SELECT request, {SUMMARY_COLUMNS} FROM attempts
    WHERE {IS_EQUAL} AND number >= ?2 AND escalated AND private AND NOT EXISTS (
        SELECT 1 FROM verdicts WHERE verdicts.request = attempts.request AND (
            (says = '{UNDONE}' AND verdicts.attempt >= attempts.number)
            OR (says = '{EDITOR_REJECTED}'
                AND EXISTS (SELECT 1 FROM claims WHERE claims.row = verdicts.row AND claims.attempt = attempts.number))
        )
    ) ORDER BY number DESC"""
SELECT_OUTCOMES = "SELECT says FROM verdicts WHERE request = ? AND attempt = ?"
SELECT_FAILURE = f"""SELECT code, message, rules FROM verdicts
    WHERE {IS_EQUAL} AND says = '{GAVE_UP}' AND run >= ?2 ORDER BY number DESC LIMIT 1"""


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
        self._has_index = False
        # For each request's hash, the row that is asking the second model, and the rows that wait for it.
        self._senders: dict[str, int] = dict(journal.db.execute(SELECT_SENDERS))
        self._waiting: dict[str, list[WorkItem]] = defaultdict(list)

    def share(self, item: WorkItem) -> bool | CallFailure:
        """Return True if the row waits or is queued with a copy, a failure that it shares, or False if it must ask."""
        planned = item.planned
        request_hash = self._find_hash(item)
        if sender := self._senders.get(request_hash):
            if sender != planned.row:
                self._waiting[request_hash].append(item)
            return sender != planned.row

        self._writer.commit()
        # A row that asks again wants something newer than what is stored.
        has_own_reply = self._journal.scalar(SELECT_OWN_REPLY, planned.request, planned.row)
        asks_again = has_own_reply or self._run.command == "retry"
        attempts = self._list_attempts(request_hash, self._first_attempt if asks_again else 0)
        failure = self._find_failure(request_hash, item.max_tokens, self._run.number if asks_again else 0)
        # A rejected answer is of use only while its failure stands. It may pass for this row.
        may_be_rejected = failure is not None and failure.code == INVALID_OUTPUT
        for request, summary in attempts:
            is_answer = summary.kind == ANSWER and self._rules.allows(summary)
            if is_answer and (may_be_rejected or not self._was_rejected(request, summary)):
                item.unprocessed_reply = self._copy(item, summary)
                self._writer.commit()
                self._queue.put(item)
                return True
        if failure and attempts and not may_be_rejected:
            self._copy(item, attempts[0][1])
            return failure
        self._senders[request_hash] = planned.row
        return False

    def release(self, item: WorkItem) -> None:
        """Queue the rows that were waiting for a row which has finished. If it left them nothing, the next one asks."""
        if not (self._senders and item.is_private):
            return
        request_hash = self._find_hash(item)
        if self._senders.get(request_hash) == item.planned.row:
            del self._senders[request_hash]
            for waiting in self._waiting.pop(request_hash, ()):
                self._queue.put(waiting)

    def _find_hash(self, item: WorkItem) -> str:
        return str(self._journal.scalar("SELECT hash FROM requests WHERE number = ?", item.planned.request))

    def _list_attempts(self, request_hash: str, since_attempt: int) -> list[tuple[int, AttemptSummary]]:
        """Return the second model's attempts that may be shared, newest first, each with its request's number."""
        db = self._journal.db
        if not self._has_index:
            db.execute(CREATE_INDEX)
            db.execute(FILL_INDEX)
            self._has_index = True
        stored = db.execute(SELECT_ATTEMPTS, (request_hash, since_attempt))
        return [(request, AttemptSummary(*values)) for request, *values in stored]

    def _find_failure(self, request_hash: str, max_tokens: int, since_run: int) -> CallFailure | None:
        """Return the request's latest failure, if the second model is bound to repeat it."""
        for code, message, rules in self._journal.db.execute(SELECT_FAILURE, (request_hash, since_run)).fetchall():
            if rules == self._rules.failure_fingerprint(code, max_tokens, is_escalated=True):
                return CallFailure(FailureKind.ROW_FAILURE, code, message)
        return None

    def _was_rejected(self, request: int, summary: AttemptSummary) -> bool:
        outcomes = {kind for (kind,) in self._journal.db.execute(SELECT_OUTCOMES, (request, summary.attempt))}
        return REJECTED in outcomes and PASSED not in outcomes

    def _copy(self, item: WorkItem, summary: AttemptSummary) -> Attempt:
        summary = structs.replace(summary, preview_run=self._run.preview_run)
        return self._attempt_tracker.copy_attempt(item, summary, self._journal.attempt(summary.attempt))
