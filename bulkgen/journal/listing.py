"""Reads the journal's rows as the output, status and show give them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import starmap
from operator import attrgetter

import msgspec
from msgspec import Struct

from bulkgen.facts.attempt import Attempt
from bulkgen.journal.journal import Journal, decode_attempt

_decode_attempts = msgspec.json.Decoder(list[Attempt]).decode

# A position, the attempt that it shows, when its text last changed, and whether that answers its own request.
Stamp = tuple[int, int | None, int | None, int]

ROWS = """
SELECT position, l.id, nullif(iif(answered, q.key, l.key), l.id), l.key IS NULL, fate, status, stale, content, answered,
    error_code, error_message, rules, q.hash, q.recipe, published, changed_at,
    (SELECT CAST('[' || group_concat(record) || ']' AS BLOB) FROM records WHERE request =
        iif(fate = 'kept' AND NOT answered, (SELECT request FROM attempts WHERE id = earlier), l.request))
FROM listing l LEFT JOIN requests q ON q.id = l.request
"""


class Listed(Struct, gc=False):
    position: int
    id: str
    # None where it is the id.
    key: str | None
    keyless: int
    fate: str
    status: str
    stale: int
    content: int | None
    answered: int
    error_code: str | None
    error_message: str | None
    rules: str | None
    hash: str | None
    recipe: str | None
    published: int | None
    changed_at: int | None
    records: bytes | None

    def attempts(self) -> list[Attempt]:
        """The attempts at this row's request, from the last restored record on, which sums those before it."""
        attempts = _decode_attempts(self.records) if self.records else []
        if len(attempts) > 1:
            attempts.sort(key=attrgetter("number"))
            return attempts[max((n for n, each in enumerate(attempts) if each.restored), default=0) :]
        return attempts


class Tally(Struct):
    statuses: Counter[str]
    stale: int
    errors: dict[str, int]
    # For each code, the id and message of its first row.
    examples: dict[str, tuple[str, str]]


def listed_rows(journal: Journal) -> Iterator[Listed]:
    return starmap(Listed, journal.db.execute(f"{ROWS} ORDER BY position"))


def find_row(journal: Journal, row_id: str) -> Listed | None:
    query = f"{ROWS} WHERE position = (SELECT min(position) FROM rows WHERE id = ?)"
    return next(starmap(Listed, journal.db.execute(query, (row_id,))), None)


def ids_near(journal: Journal, row_id: str) -> list[str]:
    query = "SELECT id FROM rows WHERE id LIKE ? || '%' OR position <= 3 ORDER BY position > 3 DESC LIMIT 2000"
    return [found for (found,) in journal.db.execute(query, (row_id[: len(row_id) // 2],))]


def body_at(journal: Journal, position: int) -> bytes | None:
    query = """SELECT body FROM rows LEFT JOIN attempts a ON a.id = earlier AND fate = 'kept'
        JOIN bodies b ON b.request = coalesce(a.request, rows.request) WHERE position = ?"""
    body: bytes | None = journal.one(query, position)
    return body


def history_at(journal: Journal, position: int) -> list[Attempt]:
    """Every attempt for a row, at its present request and at earlier ones."""
    query = """SELECT record FROM records WHERE request IN (
        SELECT q.id FROM rows JOIN requests q ON q.key = rows.key OR q.id = rows.request WHERE position = ?
    ) ORDER BY id"""
    return [decode_attempt(record) for (record,) in journal.db.execute(query, (position,))]


def request_behind(journal: Journal, attempt: int) -> tuple[str, str]:
    """The hash and recipe of the request that an attempt answered."""
    query = "SELECT hash, recipe FROM attempts JOIN requests ON requests.id = request WHERE attempts.id = ?"
    return tuple(journal.db.execute(query, (attempt,)).fetchone())


def recent_answers(journal: Journal, most: int) -> list[tuple[list[Attempt], int]]:
    """For the latest answered requests, their attempts and the size of their body."""
    query = """SELECT (SELECT CAST('[' || group_concat(record) || ']' AS BLOB) FROM records WHERE request = r.request),
        (SELECT length(body) FROM bodies WHERE request = r.request)
        FROM results r WHERE answer NOT NULL ORDER BY request DESC LIMIT ?"""
    return [(_decode_attempts(records), size or 0) for records, size in journal.db.execute(query, (most,))]


def has_answers(journal: Journal) -> bool:
    return bool(journal.one("SELECT 1 FROM listing WHERE status = 'ok' LIMIT 1"))


def tally(journal: Journal) -> Tally:
    counts = "count(*), total(status = 'ok'), total(status = 'failed'), total(status = 'skipped'), total(stale)"
    rows, ok, failed, skipped, stale = map(int, journal.db.execute(f"SELECT {counts} FROM listing").fetchone())
    found = Tally(Counter(ok=ok, failed=failed, skipped=skipped, pending=rows - ok - failed - skipped), stale, {}, {})
    if failed:
        query = """SELECT error_code, count(*), id, error_message, min(position) FROM listing
            WHERE status = 'failed' GROUP BY error_code ORDER BY count(*) DESC"""
        for code, count, row_id, message, _ in journal.db.execute(query):
            found.errors[code], found.examples[code] = count, (row_id, message)
    return found


class Stamps:
    """Which rows' content changes with a publication. They reach the journal only once it is out."""

    def __init__(self, journal: Journal) -> None:
        self._db = journal.db
        self._db.execute("CREATE TEMP TABLE stamps (at INTEGER PRIMARY KEY, content, moment, answered)")

    def add(self, stamps: Iterable[Stamp]) -> None:
        self._db.executemany("INSERT INTO stamps VALUES (?, ?, ?, ?)", stamps)

    def apply(self) -> None:
        self._db.execute("""UPDATE rows SET published = content, changed_at = moment, fate = iif(answered, 'done', fate)
            FROM stamps WHERE position = at""")
