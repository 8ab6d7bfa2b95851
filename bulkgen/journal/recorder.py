"""Writes a run's attempts and results. Whatever has queued shares one commit, in the order that it happened."""

from typing import Any

from bulkgen.facts.attempt import Attempt
from bulkgen.journal.journal import Journal, Run
from bulkgen.text import encode_json

# '' and 0 stand for NULL, which binds slowly. A failure keeps the last good answer and the turns that were paid for.
# A turn on the way ('pending') leaves the row's standing as it was, so that a stopped retry is still owed.
RESULT = """
INSERT INTO results VALUES (?, ?, nullif(?, ''), nullif(?, ''), nullif(?, ''), nullif(?, 0), nullif(?, 0), ?)
ON CONFLICT DO UPDATE SET
    state = iif(?2 = 'pending', state, ?2), code = iif(?2 = 'pending', code, excluded.code),
    message = iif(?2 = 'pending', message, excluded.message), rules = excluded.rules,
    answer = coalesce(excluded.answer, answer), turn = coalesce(excluded.turn, turn),
    previewed = iif(?2 = 'pending' AND answer, previewed, ?8)
"""


class Recorder:
    def __init__(self, journal: Journal, run: Run) -> None:
        self._journal = journal
        self._previewing = int(run.command == "preview")
        self.run = run.number
        self.next_attempt = run.first_attempt
        self._openings: list[tuple[Any, ...]] = []
        self._replies: list[tuple[Any, ...]] = []
        self._results: list[tuple[Any, ...]] = []

    def opened(self, request: int, as_if_interrupted: Attempt) -> None:
        self._openings.append((as_if_interrupted.number, request, encode_json(as_if_interrupted)))
        self.next_attempt += 1

    def replied(self, attempt: Attempt) -> None:
        self._replies.append((attempt.number, encode_json(attempt)))

    def answered(self, request: int, attempt: int) -> None:
        self._results.append((request, "ok", "", "", "", attempt, attempt, self._previewing))

    def reached(self, request: int, turn: int) -> None:
        self._results.append((request, "pending", "", "", "", 0, turn, self._previewing))

    def failed(self, request: int, code: str, message: str, rules: str = "") -> None:
        self._results.append((request, "failed", code, message, rules, 0, 0, self._previewing))

    def commit(self) -> None:
        if not (self._openings or self._replies or self._results):
            return
        db = self._journal.db
        with self._journal.transaction():
            db.executemany("INSERT INTO attempts VALUES (?, ?, ?)", self._openings)
            db.executemany("REPLACE INTO replies VALUES (?, ?)", self._replies)
            db.executemany(RESULT, self._results)
        self._openings, self._replies, self._results = [], [], []
