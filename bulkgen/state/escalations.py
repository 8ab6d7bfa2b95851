"""Finds what the second model of `[escalate]` has been asked, and has answered, for rows that have equal requests."""

from collections.abc import Iterator
from typing import NamedTuple

from bulkgen.records import GAVE_UP, PASSED, REJECTED, AttemptSummary
from bulkgen.state.history import RequestLink, RowHistory, last_withdrawn_attempt
from bulkgen.state.journal import Journal
from bulkgen.state.queries import load_history

# Requests are matched by hash, because a restore gives each row that has private attempts a request of its own.
CREATE_INDEX = """CREATE TEMP TABLE links_by_hash (hash TEXT, row INT, request INT, PRIMARY KEY (hash, row, request))
    WITHOUT ROWID"""
FILL_INDEX = """INSERT INTO links_by_hash
    SELECT hash, row, request FROM links JOIN requests ON number = request ORDER BY hash"""
# These are the rows that an earlier run left in a batch for the second model or in a conversation with it, and those
# that will send it an editor's rejection. If a request has several, the one that the others should wait for comes last.
SELECT_SENDERS = """SELECT hash, row FROM planned JOIN requests ON number = request
    WHERE is_escalated AND is_private AND (is_in_batch OR (is_queued AND (resume_from OR rejected_attempt)))
    ORDER BY is_in_batch, resume_from > 0, position DESC"""
SELECT_OWN_REPLY = """SELECT 1 FROM attempts JOIN claims ON attempt = number
    WHERE request = ? AND row = ? AND number > ? AND escalated AND offers"""
SELECT_ATTEMPTS = """SELECT row, attempt FROM links_by_hash CROSS JOIN claims USING (row)
    CROSS JOIN attempts ON number = attempt AND attempts.request = links_by_hash.request
    WHERE hash = ? AND attempt >= ? AND escalated ORDER BY attempt DESC"""
SELECT_FAILURE = f"""SELECT code, message, rules FROM verdicts
    WHERE request IN (SELECT request FROM links_by_hash WHERE hash = ?) AND says = '{GAVE_UP}' AND run >= ?
    ORDER BY number DESC LIMIT 1"""


class StoredAttempt(NamedTuple):
    """An attempt of the second model, with a row that has it."""

    row: RowHistory
    link: RequestLink
    summary: AttemptSummary

    @property
    def has_failed_validation(self) -> bool:
        """Return whether validation has rejected the answer, and has never passed it."""
        outcomes = {verdict.kind for verdict in self.link.verdicts if verdict.attempt == self.summary.attempt}
        return REJECTED in outcomes and PASSED not in outcomes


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

    def has_own_reply(self, request: int, row: int, after_attempt: int) -> bool:
        return bool(self._journal.scalar(SELECT_OWN_REPLY, request, row, after_attempt))

    def list_attempts(self, request_hash: str, since_attempt: int) -> Iterator[StoredAttempt]:
        """Yield the second model's private attempts, newest first, without those that have been withdrawn."""
        self._ensure_index()
        for number, attempt in self._journal.db.execute(SELECT_ATTEMPTS, (request_hash, since_attempt)).fetchall():
            (row,) = load_history(self._journal, [number])
            for link in row.links:
                for summary in link.attempts:
                    if summary.attempt == attempt > last_withdrawn_attempt(link):
                        yield StoredAttempt(row, link, summary)

    def find_latest_failure(self, request_hash: str, since_run: int) -> StoredFailure | None:
        self._ensure_index()
        found = self._journal.db.execute(SELECT_FAILURE, (request_hash, since_run)).fetchall()
        return StoredFailure(*found[0]) if found else None

    def _ensure_index(self) -> None:
        if not self._has_index:
            self._journal.db.execute(CREATE_INDEX)
            self._journal.db.execute(FILL_INDEX)
            self._has_index = True
