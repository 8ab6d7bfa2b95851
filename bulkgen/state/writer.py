"""Appends attempts and verdicts. Whatever has queued shares one commit."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import structs

from bulkgen.records import (
    ALL_ROWS,
    APPROVED,
    EDIT,
    Attempt,
    AttemptSummary,
    BatchLine,
    ScannedRow,
    Usage,
    Verdict,
    decode_attempt,
)
from bulkgen.state.history import RowHistory
from bulkgen.state.journal import Journal
from bulkgen.text import encode_json, json_text

ATTEMPT_COLUMNS = (
    "request, number, offers, cut_off, substituted, disallowed, needs_verdict, preview_run, max_tokens, private"
)
VERDICT_COLUMNS = "row, request, attempt, says, run, preview_run, code, message, rules, text"


class JournalWriter:
    """`recipe` names the job whose replies these are, since those of one job are alike and pack well together."""

    def __init__(self, journal: Journal, request_template: str = "") -> None:
        self._journal = journal
        self._pack = journal.compressor(f"attempts {request_template}").compress
        self._openings: list[tuple[int, int, bytes]] = []
        self._attempts: list[tuple[int, AttemptSummary]] = []
        self._claims: list[tuple[int, int]] = []
        self._verdicts: list[tuple[Any, ...]] = []
        self._tool_results: list[tuple[int, int, str]] = []
        self._done_lines: list[tuple[str, int]] = []

    def opened(self, request: int, as_if_interrupted: Attempt) -> None:
        self._openings.append((as_if_interrupted.number, request, encode_json(as_if_interrupted)))

    def closed(self, request: int, outcome: AttemptSummary, attempt: Attempt) -> None:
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
    writer = JournalWriter(journal, journal.state().last_run.request_template or "")
    query = "SELECT *, number IN (SELECT attempt FROM claims) FROM openings"
    for number, request, record, is_claimed in journal.db.execute(query).fetchall():
        writer.closed(request, AttemptSummary(number, private=is_claimed), decode_attempt(record))
    writer.commit()


# Files rows one at a time, for when they come from an output or an older journal and not from a scan.


# Of a line of `links`.
HASH = "(SELECT hash FROM requests WHERE number = request)"


def list_row(journal: Journal, number: int, scanned: ScannedRow) -> None:
    journal.db.execute(
        "REPLACE INTO rows VALUES (?, ?, ?, nullif(?, ''), ?, ?, ?, ?, ?, NULL, 0)", (number, *structs.astuple(scanned))
    )


def unlist_all_rows(journal: Journal, now: float) -> None:
    journal.db.execute("DELETE FROM rows WHERE key IS NULL")
    journal.db.execute("UPDATE rows SET position = 0, left_at = ? WHERE position", (now,))
    journal.db.execute("UPDATE lines SET settled = ''")


def number_for_key(journal: Journal, key: str, left_at: float) -> int:
    """A key that is new gets a row which is not listed."""
    adding = "INSERT INTO rows VALUES (NULL, 0, ?1, nullif(?1, ''), '', '', '', 0, '', NULL, ?2)"
    known = journal.scalar("SELECT number FROM rows WHERE key = ?", key)
    return int(known or journal.db.execute(adding, (key, left_at)).lastrowid or 0)


def link_row(journal: Journal, row: int, request_hash: str, request_template: str, run: int) -> int:
    """Returns the number of the request, which is new unless the row has had it before."""
    query = "SELECT request FROM links JOIN requests ON number = request WHERE row = ? AND hash = ?"
    adding = "INSERT INTO requests VALUES (NULL, ?, NULL)"
    request = journal.scalar(query, row, request_hash) or journal.db.execute(adding, (request_hash,)).lastrowid
    journal.db.execute(
        "INSERT INTO links (row, request, run, recipe) VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE "
        "SET run = max(run, ?3), recipe = iif(?4 = '', recipe, ?4)",
        (row, request, run, request_template),
    )
    return int(request or 0)


def note_shown(journal: Journal, row: int, attempt: int, changed_at: int | None, held: int = 0) -> None:
    line = (row, attempt, changed_at or 0, held or attempt)
    journal.db.execute("REPLACE INTO lines VALUES (?, 0, ?, ?, 0, '', ?)", line)


class ShownAnswer(NamedTuple):
    request: int
    attempt: int


def index_ids(journal: Journal) -> None:
    """For `answer_shown_by`."""
    journal.db.execute("CREATE TEMP TABLE by_id (id TEXT PRIMARY KEY, row INTEGER) WITHOUT ROWID")
    journal.db.execute("INSERT OR IGNORE INTO by_id SELECT id, number FROM rows WHERE position AND key NOT NULL")


def answer_shown_by(journal: Journal, row_id: str, request_hash: str) -> ShownAnswer | None:
    query = """SELECT request, shown FROM by_id JOIN lines USING (row) JOIN attempts a ON a.number = shown
        JOIN requests q ON q.number = request WHERE id = ? AND hash = ?"""
    found = journal.db.execute(query, (row_id, request_hash)).fetchone()
    return ShownAnswer(*found) if found else None


def share_request(journal: Journal, row: int, request: int, carrier_id: str, request_template: str, run: int) -> None:
    unlink_row(journal, row, journal.scalar("SELECT hash FROM requests WHERE number = ?", request))
    journal.db.execute("INSERT INTO links VALUES (?, ?, ?, ?, ?)", (row, request, run, request_template, carrier_id))


def unlink_row(journal: Journal, row: int, request_hash: str) -> None:
    query = f"DELETE FROM links WHERE row = ? AND {HASH} = ?"
    journal.db.execute(query, (row, request_hash))


class Likenesses:
    """Lets a restored row take over all that an earlier one has, if their lines say the same."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._db = journal, journal.db
        self._db.execute("CREATE TEMP TABLE likenesses (digest TEXT PRIMARY KEY, row INTEGER) WITHOUT ROWID")

    def note(self, likeness: str, row: int) -> None:
        self._db.execute("INSERT OR IGNORE INTO likenesses VALUES (?, ?)", (likeness, row))

    def copy_to(self, row: int, likeness: str, carrier_id: str, changed_at: int | None) -> bool:
        if not (model := self._journal.scalar("SELECT row FROM likenesses WHERE digest = ?", likeness)):
            return False
        values = {"row": row, "model": model, "carrier": carrier_id, "changed_at": changed_at or 0}
        for copying in (
            f"DELETE FROM links WHERE row = :row AND {HASH} IN (SELECT {HASH} FROM links WHERE row = :model)",
            """INSERT INTO verdicts SELECT NULL, :row, request, attempt, says, v.run, preview_run, code, message, rules,
            text FROM links JOIN verdicts v USING (row, request) WHERE row = :model ORDER BY number""",
            "INSERT INTO links SELECT :row, request, run, recipe, :carrier FROM links WHERE row = :model",
            "INSERT OR IGNORE INTO claims SELECT :row, attempt FROM claims WHERE row = :model",
            "REPLACE INTO lines SELECT :row, 0, shown, :changed_at, 0, '', answer FROM lines WHERE row = :model",
        ):
            self._db.execute(copying, values)
        return True


# Adds what people decide to the journal, between runs. Each row that this touches is no longer settled.


class Amendments:
    """For use within one transaction."""

    def __init__(self, journal: Journal, now: float) -> None:
        self._journal, self._now = journal, now
        self._writer = JournalWriter(journal, "edits")
        self._latest_run = journal.next_number("runs") - 1
        self._request_template = journal.state().last_run.request_template or ""
        self._has_any = False
        journal.db.execute("CREATE TEMP TABLE amended (request INTEGER PRIMARY KEY)")

    def say(self, row: int, request: int, attempt: int, says: str, *, note: str = "", code: str = "") -> None:
        """`row` may be ALL_ROWS."""
        self._writer.judged(row, request, Verdict(attempt, says, self._latest_run, code=code, message=note))
        self._writer.commit()
        self._journal.db.execute("INSERT OR IGNORE INTO amended VALUES (?)", (request,))
        self._has_any = True

    def link(self, rows: list[RowHistory], request_hash: str) -> dict[int, list[int]]:
        """The rows' numbers, by their request with that hash. Those that had none share a new one."""
        by_request: dict[int, list[int]] = {}
        new = 0
        for row in rows:
            request = next((link.request for link in row.links if link.hash == request_hash), 0)
            if not request and new:
                share_request(self._journal, row.number, new, "", self._request_template, 0)
            elif not request:
                new = link_row(self._journal, row.number, request_hash, self._request_template, 0)
            by_request.setdefault(request or new, []).append(row.number)
        return by_request

    def edit(self, rows: list[RowHistory], request_hash: str, text: str, note: str, source: str) -> None:
        """`source` marks the sheet's line, and is kept where a reply has its completion id."""
        for request, numbers in self.link(rows, request_hash).items():
            number = self._journal.next_attempt()
            attempt = Attempt(number, 0, rows[0].scanned.id, self._now, None, Usage(), text=text, restored=0)
            attempt.completion_id = source
            self._writer.closed(request, AttemptSummary(number, EDIT, private=1), attempt)
            for row in numbers:
                self._writer.claimed(row, number)
            self.say(ALL_ROWS, request, number, APPROVED, note=note)

    def finish(self) -> None:
        if self._has_any:
            self._journal.db.execute(
                "UPDATE lines SET settled = '' WHERE row IN (SELECT row FROM links WHERE request IN amended)"
            )
            note_amended(self._journal)
        self._journal.db.execute("DROP TABLE amended")


def note_amended(journal: Journal) -> None:
    with journal.update_state() as job_state:
        job_state.is_amended, job_state.published_source = True, None
