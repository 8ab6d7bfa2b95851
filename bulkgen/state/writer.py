"""Writes history to the journal, and invalidates the cached results that a write makes out of date.

`JournalWriter` appends the attempts and verdicts of a run. Reviews and undos are recorded by `amendments.py`.
History that comes from an output or an older journal is written by `importing.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import structs

from bulkgen.records import (
    JUDGE,
    JUDGEMENT,
    NO_CONTENT,
    Attempt,
    AttemptSummary,
    BatchLine,
    Problem,
    Verdict,
    decode_attempt,
)
from bulkgen.state.journal import Journal
from bulkgen.text import encode_json, to_json_text

# After the request, these follow the order of the fields of `AttemptSummary` and `Verdict`.
ATTEMPT_COLUMNS = """request, number, offers, cut_off, substituted, disallowed, needs_verdict, preview_run, max_tokens,
    private, escalated, record"""
VERDICT_FIELDS = "attempt, says, run, preview_run, code, message, rules, text, problems, judge_key"
VERDICT_COLUMNS = f"row, request, {VERDICT_FIELDS}"
VERDICT_PLACEHOLDERS = ", ".join("?" for _ in VERDICT_COLUMNS.split(","))
# In a query on `links`, this gives the hash of the link's request.
LINK_HASH = "(SELECT hash FROM requests WHERE number = request)"

_decode_problems = msgspec.json.Decoder(tuple[Problem, ...]).decode


def mark_dirty(journal: Journal, *, rows: str | None = None, requests: str | None = None) -> None:
    """Invalidate the cached results that depend on what a write has changed, in that write's transaction.

    `rows` and `requests` are SQL queries that select the numbers of the changed rows and requests. A change to a
    request affects every row that links to it. Two caches are invalidated:

    - Each affected row stops being clean, so it is planned and written again rather than copied.
    - The output stops counting as up to date, so the next run makes a plan even if the job and the input are the same.
    """
    if rows:
        journal.db.execute(f"UPDATE lines SET settled = '' WHERE settled != '' AND row IN ({rows})")
    if requests:
        linked_rows = f"SELECT row FROM links WHERE request IN ({requests})"
        journal.db.execute(f"UPDATE lines SET settled = '' WHERE settled != '' AND row IN ({linked_rows})")
    with journal.update_state() as job_state:
        job_state.job_and_input_fingerprint = None


def flag_unwritten_changes(journal: Journal) -> None:
    """Record that the journal has changed outside a run, so that the output has to be written again."""
    with journal.update_state() as job_state:
        job_state.has_unwritten_changes = True
        mark_dirty(journal)


def flag_unwritten_decisions(journal: Journal) -> None:
    """Record that the output may hold a withdrawn text, and must not be read until it has been written again."""
    with journal.update_state() as job_state:
        job_state.has_unwritten_decisions = True
        flag_unwritten_changes(journal)


class JournalWriter:
    """Buffers attempts and verdicts, and appends all that it has buffered in one transaction.

    It does not call `mark_dirty`, which would be too slow for every commit. A row is already dirty before anything is
    sent for it, because committing the plan marks it, and so does an open batch.

    `request_template` is the name of the job's template. It selects the compression dictionary, because the replies of
    one job resemble each other.
    """

    def __init__(self, journal: Journal, request_template: str = "") -> None:
        self._journal = journal
        self._compress = journal.compressor(f"attempts {request_template}").compress
        self._started: list[tuple[int, int, bytes]] = []
        self._finished: list[tuple[int, AttemptSummary]] = []
        self._claims: list[tuple[int, int]] = []
        self._verdicts: list[tuple[Any, ...]] = []
        self._tool_results: list[tuple[int, int, str]] = []
        self._finished_batch_lines: list[tuple[str, int, int]] = []

    def start_attempt(self, request: int, as_if_interrupted: Attempt) -> None:
        """Record an attempt that is about to be sent, in the form that will be true if no reply arrives."""
        self._started.append((as_if_interrupted.number, request, encode_json(as_if_interrupted)))

    def finish_attempt(self, request: int, summary: AttemptSummary, attempt: Attempt) -> None:
        """Record the final form of an attempt, which replaces the interrupted one."""
        summary.record = encode_json(attempt)
        self._finished.append((request, summary))

    def claim_attempt(self, row: int, attempt: int) -> None:
        """Make a private attempt visible to a row."""
        self._claims.append((row, attempt))

    def add_verdict(self, row: int, request: int, verdict: Verdict) -> None:
        """Record a verdict for one row, or for ALL_ROWS."""
        self._verdicts.append(encode_verdict(row, request, verdict, self._compress))

    def add_tool_result(self, attempt: int, index: int, result: str) -> None:
        """Record the result of the tool call at this index in the attempt's reply."""
        self._tool_results.append((attempt, index, result))

    def finish_batch_line(self, line: BatchLine) -> None:
        """Delete a batch line in the same commit as its attempt, so that its result is recorded exactly once."""
        self._finished_batch_lines.append((line.token, line.number, line.pack_position))

    def commit(self) -> None:
        buffers = (
            self._started,
            self._finished,
            self._claims,
            self._verdicts,
            self._tool_results,
            self._finished_batch_lines,
        )
        if not any(buffers):
            return
        for _, summary in self._finished:
            summary.record = self._compress(summary.record or b"")
        finished_numbers = to_json_text([summary.attempt for _, summary in self._finished])
        attempts = [(request, *structs.astuple(summary)) for request, summary in self._finished]
        db = self._journal.db
        with self._journal.transaction():
            self._journal.insert_rows("INSERT OR FAIL INTO openings VALUES {rows}", self._started)
            db.execute("DELETE FROM openings WHERE number IN (SELECT value FROM json_each(?))", (finished_numbers,))
            self._journal.insert_rows(f"INSERT OR FAIL INTO attempts ({ATTEMPT_COLUMNS}) VALUES {{rows}}", attempts)
            if self._claims:
                db.executemany("INSERT INTO claims VALUES (?, ?)", self._claims)
                self._claims.clear()
            if self._verdicts:
                self._journal.insert_rows(
                    f"INSERT OR FAIL INTO verdicts ({VERDICT_COLUMNS}) VALUES {{rows}}", self._verdicts
                )
            if self._finished_batch_lines:
                statement = "DELETE FROM batch_lines WHERE token = ? AND number = ? AND pack_position = ?"
                db.executemany(statement, self._finished_batch_lines)
                self._finished_batch_lines.clear()
            if self._tool_results:
                db.executemany("INSERT INTO tool_results VALUES (?, ?, ?)", self._tool_results)
        for buffer in buffers:
            buffer.clear()


def encode_verdict(row: int, request: int, verdict: Verdict, compress: Callable[[bytes], bytes]) -> tuple[Any, ...]:
    """Return the values of VERDICT_COLUMNS for a verdict."""
    *fields, text, problems, judge_key = structs.astuple(verdict)
    compressed_text = compress(text.encode()) if text else ""
    return row, request, *fields, compressed_text, encode_json(problems).decode() if problems else "", judge_key


def decode_verdict(values: Sequence[Any], decompress: Callable[[bytes], bytes]) -> Verdict:
    """Return the verdict that has these values of VERDICT_FIELDS."""
    verdict = Verdict(*values)
    text = values[-3]
    problems = values[-2]
    verdict.text = decompress(text).decode() if text else ""
    verdict.problems = _decode_problems(problems) if problems else ()
    return verdict


def finish_interrupted_attempts(journal: Journal) -> None:
    """Finish every attempt that is still in flight. Its record already says that it was interrupted."""
    writer = JournalWriter(journal, journal.state().last_run.request_template or "")
    query = "SELECT number, request, record, number IN (SELECT attempt FROM claims) FROM openings"
    for number, request, record, is_claimed in journal.db.execute(query).fetchall():
        attempt = decode_attempt(record)
        kind = JUDGEMENT if attempt.purpose == JUDGE else NO_CONTENT
        summary = AttemptSummary(number, kind, private=is_claimed, escalated=int(attempt.is_escalated))
        writer.finish_attempt(request, summary, attempt)
    writer.commit()


def link_row(journal: Journal, row: int, request_hash: str, request_template: str, run: int) -> int:
    """Link a row to a request with this hash, and return its number. It is new unless the row has had it before."""
    query = "SELECT request FROM links JOIN requests ON number = request WHERE row = ? AND hash = ?"
    request = journal.scalar(query, row, request_hash)
    if not request:
        request = journal.db.execute("INSERT INTO requests VALUES (NULL, ?, NULL)", (request_hash,)).lastrowid
    journal.db.execute(
        """INSERT INTO links (row, request, run, recipe) VALUES (?1, ?2, ?3, ?4)
        ON CONFLICT DO UPDATE SET run = max(run, ?3), recipe = iif(?4 = '', recipe, ?4)""",
        (row, request, run, request_template),
    )
    return int(request or 0)


def unlink_row(journal: Journal, row: int, request_hash: str) -> None:
    journal.db.execute(f"DELETE FROM links WHERE row = ? AND {LINK_HASH} = ?", (row, request_hash))


def share_request(journal: Journal, row: int, request: int, shared_with: str, request_template: str, run: int) -> None:
    """Link a row to an existing request, in place of any other with the same hash.

    `shared_with` is the id of the row that reports the request's cost.
    """
    unlink_row(journal, row, journal.scalar("SELECT hash FROM requests WHERE number = ?", request))
    journal.db.execute(
        "INSERT INTO links VALUES (?, ?, ?, ?, ?, '')", (row, request, run, request_template, shared_with)
    )
