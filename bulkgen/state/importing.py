"""Adds rows to the journal one at a time, when they come from an output or an older journal and not from a scan."""

from typing import NamedTuple

from msgspec import structs

from bulkgen.records import ScannedRow
from bulkgen.state.journal import Journal
from bulkgen.state.writer import mark_dirty
from bulkgen.text import encode_json, load_json


def save_row(journal: Journal, number: int, scanned: ScannedRow) -> None:
    """Store a row as part of the current input."""
    statement = "REPLACE INTO rows VALUES (?, ?, ?, nullif(?, ''), ?, ?, ?, ?, ?, NULL, 0, ?, ?)"
    journal.db.execute(statement, (number, *structs.astuple(scanned)))


def update_link(journal: Journal, row: int, request: int, source: str, shared_with: str) -> None:
    """Record the source of a restored link, and the id of the row that reports its cost."""
    statement = "UPDATE links SET source = ?, shared_with = ? WHERE row = ? AND request = ?"
    journal.db.execute(statement, (source, shared_with, row, request))


def fill_in_source(journal: Journal, row: int, request: int, source: str) -> None:
    """Record the source of a link that has none."""
    journal.db.execute(
        "UPDATE links SET source = ? WHERE row = ? AND request = ? AND source = ''", (source, row, request)
    )


def remove_all_rows(journal: Journal, now: float) -> None:
    """Record every row as removed from the input. Rows without a key have no history, so they are deleted."""
    journal.db.execute("DELETE FROM rows WHERE key IS NULL")
    journal.db.execute("UPDATE rows SET position = 0, left_at = ? WHERE position", (now,))
    mark_dirty(journal, rows="SELECT row FROM lines")


def get_or_create_row(journal: Journal, key: str, removed_at: float) -> int:
    """Return the number of the row with this key. If there is none, create one that is not in the current input."""
    if number := journal.scalar("SELECT number FROM rows WHERE key = ?", key):
        return int(number)
    statement = "INSERT INTO rows VALUES (NULL, 0, ?1, nullif(?1, ''), '', '', '', 0, '', NULL, ?2, '', '')"
    return journal.db.execute(statement, (key, removed_at)).lastrowid or 0


def save_output_record(
    journal: Journal, row: int, attempt: int, changed_at: int | None, draft_attempt: int = 0
) -> None:
    """Record which attempts the output holds as a row's content and draft. The row starts out dirty."""
    values = (row, attempt, changed_at or 0, draft_attempt or attempt)
    journal.db.execute("REPLACE INTO lines VALUES (?, 0, ?, ?, 0, '', ?)", values)


class RestoredRequest(NamedTuple):
    """A request that has been restored for one row, with the numbers of its attempts that have a text."""

    request: int
    row_id: str
    texts: list[int]
    last_attempt: int


class RestoredRequests:
    """Remembers restored requests by a digest of their records, so that rows which shared one can share it again."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        journal.db.execute("CREATE TEMP TABLE restored_requests (digest TEXT PRIMARY KEY, request BLOB) WITHOUT ROWID")

    def add(self, digest: str, request: RestoredRequest, *, is_preferred: bool) -> None:
        """Remember a request. Only a preferred one replaces an earlier request with the same digest."""
        statement = f"INSERT OR {'REPLACE' if is_preferred else 'IGNORE'} INTO restored_requests VALUES (?, ?)"
        self._journal.db.execute(statement, (digest, encode_json(request)))

    def find(self, digest: str) -> RestoredRequest | None:
        stored = self._journal.scalar("SELECT request FROM restored_requests WHERE digest = ?", digest)
        return RestoredRequest(*load_json(stored)) if stored else None
