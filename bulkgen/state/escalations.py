"""Finds what the second model of `[escalate]` has been asked, and has answered, for rows that have equal requests."""

from typing import NamedTuple

from bulkgen.records import EDITOR_REJECTED, GAVE_UP, PASSED, REJECTED, UNDONE, AttemptSummary
from bulkgen.state.journal import Journal
from bulkgen.state.queries import SUMMARY_COLUMNS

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
            OR (says = '{EDITOR_REJECTED}' AND EXISTS (
                SELECT 1 FROM claims rejected CROSS JOIN claims own USING (row)
                WHERE rejected.attempt = verdicts.attempt AND own.attempt = attempts.number
            ))
        )
    ) ORDER BY number DESC"""
SELECT_OUTCOMES = "SELECT says FROM verdicts WHERE request = ? AND attempt = ?"
SELECT_FAILURE = f"""SELECT code, message, rules FROM verdicts
    WHERE {IS_EQUAL} AND says = '{GAVE_UP}' AND run >= ?2 ORDER BY number DESC LIMIT 1"""


class StoredFailure(NamedTuple):
    code: str
    message: str
    rules_fingerprint: str


class EscalationStore:
    """The queries of one run. Its plan must still be in the temporary tables."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._has_index = False

    def find_senders(self) -> dict[str, int]:
        """Return, by the request's hash, each row that an earlier run left with the second model."""
        return dict(self._journal.db.execute(SELECT_SENDERS))

    def find_hash(self, request: int) -> str:
        return str(self._journal.scalar("SELECT hash FROM requests WHERE number = ?", request))

    def has_own_reply(self, request: int, row: int) -> bool:
        return bool(self._journal.scalar(SELECT_OWN_REPLY, request, row))

    def list_attempts(self, request_hash: str, since_attempt: int) -> list[tuple[int, AttemptSummary]]:
        """Return the second model's attempts that may be shared, newest first, each with its request's number."""
        self._ensure_index()
        stored = self._journal.db.execute(SELECT_ATTEMPTS, (request_hash, since_attempt))
        return [(request, AttemptSummary(*values)) for request, *values in stored]

    def find_latest_failure(self, request_hash: str, since_run: int) -> StoredFailure | None:
        self._ensure_index()
        found = self._journal.db.execute(SELECT_FAILURE, (request_hash, since_run)).fetchall()
        return StoredFailure(*found[0]) if found else None

    def was_rejected(self, request: int, attempt: int) -> bool:
        """Return whether validation has rejected an answer, and has never passed it."""
        outcomes = {kind for (kind,) in self._journal.db.execute(SELECT_OUTCOMES, (request, attempt))}
        return REJECTED in outcomes and PASSED not in outcomes

    def _ensure_index(self) -> None:
        if not self._has_index:
            self._journal.db.execute(CREATE_INDEX)
            self._journal.db.execute(FILL_INDEX)
            self._has_index = True
