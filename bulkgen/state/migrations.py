"""Upgrades journals that earlier releases wrote.

Each old format has one function in `MIGRATIONS`, which copies a journal of that format into an empty journal of the
current one. The caller runs it in one transaction, and replaces the old file only when the copy is complete.
"""

import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby
from operator import itemgetter

import msgspec

from bulkgen.providers.errors import is_truncation
from bulkgen.records import (
    ANSWER,
    DUPLICATE,
    GAVE_UP,
    INVALID,
    INVALID_OUTPUT,
    SKIPPED,
    TOOL_CALLS,
    Attempt,
    AttemptSummary,
    LastRun,
    OutputVersions,
    ScannedRow,
    Verdict,
    decode_attempt,
    decode_request,
)
from bulkgen.state.history import format_1_rejection
from bulkgen.state.importing import get_or_create_row, save_output_record, save_row
from bulkgen.state.journal import Journal
from bulkgen.state.rereading import reread_answers
from bulkgen.state.writer import JournalWriter
from bulkgen.text import encode_json

# A migration flushes its writer and reports progress each time that it has copied this many rows or requests.
CHUNK_SIZE = 2000

# Format 1 did not record which run wanted a request. The link behind a row's content gets this run number, which ranks
# it above the row's other links and below those of any future run.
FORMAT_1_CONTENT_RUN = 1
FORMAT_1_ROWS = """
SELECT listing.*, requests.hash, attempts.request AS content_request, content_requests.hash AS content_hash
FROM listing
LEFT JOIN requests ON requests.id = listing.request
LEFT JOIN attempts ON attempts.id = listing.content
LEFT JOIN requests content_requests ON content_requests.id = attempts.request
ORDER BY position
"""
FORMAT_1_REQUESTS = """
SELECT requests.id, requests.key, requests.hash, requests.recipe, bodies.body,
    results.state, results.code, results.message, results.rules, results.answer, results.previewed,
    attempts.id AS attempt, attempts.opening, replies.record
FROM requests
LEFT JOIN bodies ON bodies.request = requests.id
LEFT JOIN results ON results.request = requests.id
LEFT JOIN attempts ON attempts.request = requests.id
LEFT JOIN replies ON replies.attempt = attempts.id
WHERE requests.key NOT NULL ORDER BY requests.id, attempts.id
"""


def migrate_format_1(old_db: sqlite3.Connection, journal: Journal, on_progress: Callable[[float], None]) -> None:
    """Copy a journal of format 1. Requests, attempts and runs keep their numbers.

    Format 1 tied each request to the key of one row, and overwrote the request's status in a `results` table. That
    status is turned into the attempts and verdicts from which `decide` reaches the same result.
    """
    for table in ("recipes", "runs"):
        journal.db.executemany(f"INSERT INTO {table} VALUES (?, ?)", old_db.execute(f"SELECT * FROM {table}"))
    _copy_format_1_state(old_db, journal)

    (total,) = old_db.execute("SELECT (SELECT count(*) FROM rows) + (SELECT count(*) FROM requests)").fetchone()
    copier = _Format1Copier(journal)
    for done, _ in enumerate(copier.copy_history(old_db), 1):
        if done % CHUNK_SIZE == 0:
            copier.writer.commit()
            on_progress(done / total)
    copier.writer.commit()

    for run in journal.runs():
        if run.totals:
            run.totals.unpriced = copier.unpriced_by_run[run.number]
            journal.save_run(run)
    reread_answers(journal, time.time(), on_page=lambda: on_progress(1.0))


def migrate_format_2(old_db: sqlite3.Connection, journal: Journal, on_progress: Callable[[float], None]) -> None:
    """Copy a journal of format 2.

    Format 3 has all of its tables and columns. A new table starts empty, and a new column takes its default.
    """
    _copy_tables(old_db, journal, on_progress)
    with journal.update_state() as job_state:
        # Format 2 did not record which command had left its changes unwritten, so assume the worst.
        job_state.has_unwritten_decisions = job_state.has_unwritten_decisions or job_state.has_unwritten_changes
    reread_answers(journal, time.time(), on_page=lambda: on_progress(1.0))


MIGRATIONS = {1: migrate_format_1, 2: migrate_format_2}


def _copy_tables(old_db: sqlite3.Connection, journal: Journal, on_progress: Callable[[float], None]) -> None:
    """Copy each table of the old journal into the table of the same name, column by column."""
    query = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
    tables = [name for (name,) in old_db.execute(query)]
    total = sum(old_db.execute(f'SELECT count(*) FROM "{table}"').fetchone()[0] for table in tables)
    done = 0
    for table in tables:
        cursor = old_db.execute(f'SELECT * FROM "{table}"')
        columns = [f'"{column[0]}"' for column in cursor.description]
        statement = f'INSERT INTO "{table}" ({", ".join(columns)}) VALUES ({", ".join("?" * len(columns))})'
        while chunk := cursor.fetchmany(CHUNK_SIZE):
            journal.db.executemany(statement, chunk)
            done += len(chunk)
            if len(chunk) == CHUNK_SIZE:
                on_progress(done / total)


def _copy_format_1_state(old_db: sqlite3.Connection, journal: Journal) -> None:
    """Copy the job's state, which format 1 stored as one flat table of names and values."""
    new_keys = {"publication": "current", "published_books": "current_books", "superseded": "earlier"}
    values = {key: msgspec.json.decode(value) for key, value in old_db.execute("SELECT * FROM memory")}
    encoded = encode_json({new_keys.get(key, key): value for key, value in values.items() if value is not None})
    with journal.update_state() as job_state:
        job_state.last_run = msgspec.json.decode(encoded, type=LastRun)
        job_state.output_versions = msgspec.json.decode(encoded, type=OutputVersions)
        job_state.has_unwritten_rows = True  # Format 1 did not record this, so assume the worst.


class _Format1Copier:
    """Copies the rows, requests and attempts of a journal of format 1."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._db = journal.db
        self.writer = JournalWriter(journal)
        self._compress_body = journal.compressor("requests").compress
        # Format 1 did not count the requests that had no price.
        self.unpriced_by_run: Counter[int] = Counter()
        runs = journal.runs()
        self._preview_runs = {run.number for run in runs if run.command == "preview"}
        self._next_run = journal.next_number("runs")
        self._last_run_started_at = max((run.started_at for run in runs), default=0)

    def copy_history(self, old_db: sqlite3.Connection) -> Iterator[None]:
        """Copy every row and then every request, and yield after each one."""
        cursor = old_db.cursor()
        cursor.row_factory = sqlite3.Row
        for row in cursor.execute(FORMAT_1_ROWS):
            self._copy_row(row)
            yield
        for _, results in groupby(cursor.execute(FORMAT_1_REQUESTS), itemgetter("id")):
            self._copy_request(list(results))
            yield

    def _copy_row(self, row: sqlite3.Row) -> None:
        number = row["position"]
        scanned = ScannedRow(number, row["id"], row["key"], row["hash"] or "", problem=row["problem"] or "")
        if row["fate"] in (INVALID, DUPLICATE, SKIPPED):
            scanned.exclusion = row["fate"]
        elif row["fate"] == "kept" and not row["answered"]:
            scanned.kept_hashes = row["content_hash"]
        save_row(self._journal, number, scanned)
        if row["published"]:
            save_output_record(self._journal, number, row["published"], row["changed_at"])
        if not row["key"]:
            return
        statement = "REPLACE INTO links (row, request, run, recipe) VALUES (?, ?, ?, '')"
        for request, run in ((row["request"], 0), (row["content_request"], FORMAT_1_CONTENT_RUN)):
            if request:
                self._db.execute(statement, (number, request, run))

    def _copy_request(self, results: list[sqlite3.Row]) -> None:
        """Copy one request. `results` has one item for each of its attempts, or a single item if it has none."""
        request = results[0]
        number = request["id"]
        body = request["body"] and self._compress_body(request["body"])
        self._db.execute("INSERT INTO requests VALUES (?, ?, ?)", (number, request["hash"], body))
        row = get_or_create_row(self._journal, request["key"], self._last_run_started_at)
        self._db.execute(
            """INSERT INTO links (row, request, run, recipe) VALUES (?1, ?2, 0, ?3)
            ON CONFLICT DO UPDATE SET recipe = ?3""",
            (row, number, request["recipe"] or ""),
        )

        content_attempt = self._journal.scalar("SELECT shown FROM lines WHERE row = ?", row)
        last_attempt = 0
        for result in results:
            if not result["attempt"]:
                continue
            last_attempt = result["attempt"]
            attempt = decode_attempt(result["record"] or result["opening"])
            if attempt.usage.cost_usd is None and attempt.was_billed and attempt.attempt_count:
                self.unpriced_by_run[attempt.run] += 1
            if result["record"] is None and attempt.was_sent:
                self.writer.start_attempt(number, attempt)
            else:
                was_answer = last_attempt in (request["answer"], content_attempt)
                self._copy_attempt(row, request, attempt, was_answer=was_answer)

        if request["state"] == "failed":
            verdict = Verdict(
                last_attempt,
                GAVE_UP,
                run=0,
                preview_run=self._next_run if request["previewed"] else 0,
                code=request["code"],
                message=request["message"] or "",
                rules_fingerprint=request["rules"] or "",
            )
            self.writer.add_verdict(row, number, verdict)

    def _copy_attempt(self, row: int, request: sqlite3.Row, attempt: Attempt, *, was_answer: bool) -> None:
        for index, result in (attempt.tool_results or {}).items():
            self.writer.add_tool_result(attempt.number, index, result)
        attempt.tool_results = None
        summary = _summarise_format_1_attempt(attempt, was_answer=was_answer)
        if summary.truncated and request["body"]:
            summary.max_tokens = decode_request(request["body"]).max_tokens or 0
        if request["previewed"] and attempt.run in self._preview_runs:
            summary.preview_run = self._next_run
        self.writer.finish_attempt(request["id"], summary, attempt)
        if attempt.number == request["answer"] and request["state"] != "ok":
            self.writer.add_verdict(row, request["id"], format_1_rejection(attempt.number))


def _summarise_format_1_attempt(attempt: Attempt, *, was_answer: bool) -> AttemptSummary:
    """Derive an attempt's summary. A text that was not the request's answer must be validated before it is used."""
    summary = AttemptSummary(attempt.number, needs_verdict=int(not was_answer))
    summary.truncated = int(is_truncation(attempt.finish_reason))
    summary.used_fallback = int((attempt.error_message or "").startswith("Not used: the provider served another"))
    summary.disallowed = int(summary.used_fallback or attempt.error_code == "truncated")
    has_text = bool(attempt.text and not attempt.text.isspace())
    if was_answer:
        summary.kind = ANSWER
    elif attempt.error_code in (None, "truncated", INVALID_OUTPUT, "too_many_turns"):
        if attempt.message and not summary.truncated:
            summary.kind = TOOL_CALLS
        elif has_text and not attempt.message:
            summary.kind = ANSWER
    return summary
