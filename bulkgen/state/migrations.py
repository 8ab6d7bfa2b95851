"""Copies a journal of format 1 into an empty one of today's.

Format 1 gave each request to one row's key, and overwrote its standing in `results`. Here that standing is turned
into the facts from which `decide` comes to the same. Requests, attempts and runs keep their numbers.
"""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec

from bulkgen.providers.errors import is_cut_off
from bulkgen.records import (
    ANSWER,
    DUPLICATE,
    GAVE_UP,
    INVALID,
    SKIPPED,
    TOOL_CALLS,
    Attempt,
    AttemptSummary,
    LastRun,
    Publications,
    ScannedRow,
    Verdict,
    decode_attempt,
    decode_request,
)
from bulkgen.state.history import turned_down
from bulkgen.state.journal import Journal
from bulkgen.state.writer import JournalWriter, list_row, note_shown, number_for_key
from bulkgen.text import encode_json

BATCH = 2000
# Links that the output shows are ranked above the others, and below those of any run to come.
SHOWN_RANK = 1
REQUESTS = """
SELECT q.id, q.key, q.hash, q.recipe, b.body, r.state, r.code, r.message, r.rules, r.answer, r.turn, r.previewed,
    a.id AS attempt, a.opening, replies.record
FROM requests q LEFT JOIN bodies b ON b.request = q.id LEFT JOIN results r ON r.request = q.id
LEFT JOIN attempts a ON a.request = q.id LEFT JOIN replies ON replies.attempt = a.id
WHERE q.key NOT NULL ORDER BY q.id, a.id
"""
ROWS = """
SELECT l.*, q.hash, a.request AS content_request, shown.hash AS content_hash FROM listing l
LEFT JOIN requests q ON q.id = l.request
LEFT JOIN attempts a ON a.id = l.content LEFT JOIN requests shown ON shown.id = a.request
ORDER BY position
"""


def copy_from_format_1(old: sqlite3.Connection, journal: Journal, watch: Callable[[float], None]) -> None:
    for table in ("recipes", "runs"):
        journal.db.executemany(f"INSERT INTO {table} VALUES (?, ?)", old.execute(f"SELECT * FROM {table}"))
    _copy_memory(old, journal)
    (total,) = old.execute("SELECT (SELECT count(*) FROM rows) + (SELECT count(*) FROM requests)").fetchone()
    copier, cursor = _Copier(journal), old.cursor()
    cursor.row_factory = sqlite3.Row

    def tasks() -> Iterator[Callable[[], None]]:
        for row in cursor.execute(ROWS):
            yield partial(copier.copy_row, row)
        for _, lines in groupby(cursor.execute(REQUESTS), itemgetter("id")):
            yield partial(copier.copy_request, list(lines))

    for done, task in enumerate(tasks(), 1):
        task()
        if done % BATCH == 0:
            copier.writer.commit()
            watch(done / total)
    copier.writer.commit()
    for run in journal.runs():
        if run.totals:
            run.totals.unpriced = copier.unpriced[run.number]
            journal.save_run(run)


def _copy_memory(old: sqlite3.Connection, journal: Journal) -> None:
    stored = {name: msgspec.json.decode(value) for name, value in old.execute("SELECT * FROM memory")}
    renamed = {"publication": "current", "published_books": "current_books", "superseded": "earlier"}
    stored = {renamed.get(name, name): value for name, value in stored.items() if value is not None}
    with journal.update_state() as job_state:
        job_state.last_run = msgspec.json.decode(encode_json(stored), type=LastRun)
        job_state.publications = msgspec.json.decode(encode_json(stored), type=Publications)
        job_state.has_unpublished_rows = True  # format 1 does not say


class _Copier:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._db = journal, journal.db
        self.writer = JournalWriter(journal)
        self._pack_body = journal.compressor("requests").compress
        # By run. Format 1 did not count them.
        self.unpriced: Counter[int] = Counter()
        runs = journal.runs()
        self._previews = {run.number for run in runs if run.command == "preview"}
        self._next_run = journal.next_number("runs")
        self._upgraded_at = max((run.started_at for run in runs), default=0)

    def copy_row(self, row: Any) -> None:
        number = row["position"]
        set_aside = row["fate"] if row["fate"] in (INVALID, DUPLICATE, SKIPPED) else ""
        kept_hashes = row["content_hash"] if row["fate"] == "kept" and not row["answered"] else ""
        scanned = ScannedRow(
            number, row["id"], row["key"], row["hash"] or "", set_aside, row["problem"] or "", 0, kept_hashes
        )
        list_row(self._journal, number, scanned)
        if row["published"]:
            note_shown(self._journal, number, row["published"], row["changed_at"])
        if row["key"]:
            for request, rank in ((row["request"], 0), (row["content_request"], SHOWN_RANK)):
                if request:
                    self._db.execute(
                        "REPLACE INTO links (row, request, run, recipe) VALUES (?, ?, ?, '')", (number, request, rank)
                    )

    def copy_request(self, lines: list[Any]) -> None:
        """`lines` has one for each of its attempts."""
        request, number = lines[0], lines[0]["id"]
        body = request["body"]
        self._db.execute(
            "INSERT INTO requests VALUES (?, ?, ?)", (number, request["hash"], body and self._pack_body(body))
        )
        row = number_for_key(self._journal, request["key"], self._upgraded_at)
        self._db.execute(
            "INSERT INTO links (row, request, run, recipe) VALUES (?1, ?2, 0, ?3) ON CONFLICT DO UPDATE "
            "SET recipe = ?3",
            (row, number, request["recipe"] or ""),
        )
        shown = self._journal.scalar("SELECT shown FROM lines WHERE row = ?", row)
        latest = 0
        for line in (line for line in lines if line["attempt"]):
            attempt, latest = decode_attempt(line["record"] or line["opening"]), line["attempt"]
            if attempt.usage.cost_usd is None and attempt.was_billed and attempt.sendings:
                self.unpriced[attempt.run] += 1
            if line["record"] is None and attempt.was_sent:
                self.writer.opened(number, attempt)
            else:
                self._copy_attempt(row, request, attempt, was_answer=latest in (request["answer"], shown))
        if request["state"] == "failed":
            verdict = Verdict(latest, GAVE_UP, 0, 0, request["code"], request["message"] or "", request["rules"] or "")
            verdict.preview_run = self._next_run if request["previewed"] else 0
            self.writer.judged(row, number, verdict)

    def _copy_attempt(self, row: int, request: Any, attempt: Attempt, *, was_answer: bool) -> None:
        for place, result in (attempt.tool_results or {}).items():
            self.writer.tool_ran(attempt.number, place, result)
        attempt.tool_results = None
        outcome = _outcome_of(attempt, was_answer=was_answer)
        if outcome.cut_off and request["body"]:
            outcome.max_tokens = decode_request(request["body"]).max_tokens or 0
        if request["previewed"] and attempt.run in self._previews:
            outcome.preview_run = self._next_run
        self.writer.closed(request["id"], outcome, attempt)
        if attempt.number == request["answer"] and request["state"] != "ok":
            self.writer.judged(row, request["id"], turned_down(attempt.number))


def _outcome_of(attempt: Attempt, *, was_answer: bool) -> AttemptSummary:
    """Any text that was not the request's answer is examined before it can become that."""
    outcome = AttemptSummary(attempt.number, needs_verdict=int(not was_answer))
    outcome.cut_off = int(is_cut_off(attempt.finish_reason))
    outcome.substituted = int((attempt.error_message or "").startswith("Not used: the provider served another"))
    outcome.disallowed = int(outcome.substituted or attempt.error_code == "truncated")
    has_text = bool(attempt.text and not attempt.text.isspace())
    if was_answer:
        outcome.offers = ANSWER
    elif attempt.error_code in (None, "truncated", "invalid_output", "too_many_turns"):
        if attempt.message and not outcome.cut_off:
            outcome.offers = TOOL_CALLS
        elif has_text and not attempt.message:
            outcome.offers = ANSWER
    return outcome
