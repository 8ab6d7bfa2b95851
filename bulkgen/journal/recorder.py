"""Appends attempts and verdicts. Whatever has queued shares one commit."""

from collections.abc import Callable
from typing import Any

from msgspec import structs

from bulkgen.facts.attempt import Attempt
from bulkgen.facts.batch import BatchLine
from bulkgen.facts.row import Outcome, Verdict
from bulkgen.journal.journal import Journal, decode_attempt
from bulkgen.text import encode_json, json_text

ATTEMPT_COLUMNS = (
    "request, number, offers, cut_off, substituted, disallowed, needs_verdict, preview_run, max_tokens, private"
)
VERDICT_COLUMNS = "row, request, attempt, says, run, preview_run, code, message, rules, text"


class Recorder:
    """`recipe` names the job whose replies these are, since those of one job are alike and pack well together."""

    def __init__(self, journal: Journal, recipe: str = "") -> None:
        self._journal = journal
        self._pack = journal.packer(f"attempts {recipe}").pack
        self._openings: list[tuple[int, int, bytes]] = []
        self._attempts: list[tuple[int, Outcome]] = []
        self._claims: list[tuple[int, int]] = []
        self._verdicts: list[tuple[Any, ...]] = []
        self._tool_results: list[tuple[int, int, str]] = []
        self._done_lines: list[tuple[str, int]] = []

    def opened(self, request: int, as_if_interrupted: Attempt) -> None:
        self._openings.append((as_if_interrupted.number, request, encode_json(as_if_interrupted)))

    def closed(self, request: int, outcome: Outcome, attempt: Attempt) -> None:
        outcome.record = encode_json(attempt)
        self._attempts.append((request, outcome))

    def claimed(self, row: int, attempt: int) -> None:
        self._claims.append((row, attempt))

    def judged(self, row: int, request: int, verdict: Verdict) -> None:
        self._verdicts.append(verdict_line(row, request, verdict, self._pack))

    def tool_ran(self, attempt: int, place: int, result: str) -> None:
        self._tool_results.append((attempt, place, result))

    def line_done(self, line: BatchLine) -> None:
        """It goes in the same commit as its attempt, so that a result is recorded exactly once."""
        self._done_lines.append((line.token, line.number))

    def commit(self) -> None:
        if not (
            self._openings or self._attempts or self._verdicts or self._tool_results or self._claims or self._done_lines
        ):
            return
        for _, outcome in self._attempts:
            outcome.record = self._pack(outcome.record or b"")
        write, closings = self._journal.db.executemany, json_text([outcome.attempt for _, outcome in self._attempts])
        attempts = [(request, *structs.astuple(outcome)) for request, outcome in self._attempts]
        with self._journal.transaction():
            write("INSERT INTO openings VALUES (?, ?, ?)", self._openings)
            self._journal.db.execute(
                "DELETE FROM openings WHERE number IN (SELECT value FROM json_each(?))", (closings,)
            )
            write(f"INSERT INTO attempts ({ATTEMPT_COLUMNS}, record) VALUES ({'?, ' * 10}?)", attempts)
            if self._claims:
                write("INSERT INTO claims VALUES (?, ?)", self._claims)
                self._claims = []
            if self._verdicts:
                write(f"INSERT INTO verdicts ({VERDICT_COLUMNS}) VALUES ({'?, ' * 9}?)", self._verdicts)
            if self._done_lines:
                write("DELETE FROM batch_lines WHERE token = ? AND number = ?", self._done_lines)
                self._done_lines = []
            if self._tool_results:
                write("INSERT INTO tool_results VALUES (?, ?, ?)", self._tool_results)
        self._openings, self._attempts, self._verdicts, self._tool_results = [], [], [], []


def verdict_line(row: int, request: int, verdict: Verdict, pack: Callable[[bytes], bytes]) -> tuple[Any, ...]:
    """The values of VERDICT_COLUMNS."""
    *fields, text = structs.astuple(verdict)
    return row, request, *fields, pack(text.encode()) if text else ""


def close_openings(journal: Journal) -> None:
    """What is still open was interrupted, as its record says."""
    recorder = Recorder(journal, journal.memory().last_run.recipe or "")
    query = "SELECT *, number IN (SELECT attempt FROM claims) FROM openings"
    for number, request, record, is_claimed in journal.db.execute(query).fetchall():
        recorder.closed(request, Outcome(number, private=is_claimed), decode_attempt(record))
    recorder.commit()
