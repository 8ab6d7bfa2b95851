"""Adds rows to the journal one at a time, when they come from an output or an older journal and not from a scan."""

from msgspec import structs

from bulkgen.records import ScannedRow
from bulkgen.state.journal import Journal
from bulkgen.state.writer import LINK_HASH, mark_dirty


def save_row(journal: Journal, number: int, scanned: ScannedRow) -> None:
    """Store a row as part of the current input."""
    statement = "REPLACE INTO rows VALUES (?, ?, ?, nullif(?, ''), ?, ?, ?, ?, ?, NULL, 0, ?, ?)"
    journal.db.execute(statement, (number, *structs.astuple(scanned)))


def update_link(journal: Journal, row: int, request: int, source: str, shared_with: str) -> None:
    """Record the source of a restored link, and the id of the row that reports its cost."""
    statement = "UPDATE links SET source = ?, shared_with = ? WHERE row = ? AND request = ?"
    journal.db.execute(statement, (source, shared_with, row, request))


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


class HistoryCopier:
    """Copies the history of one restored row to another, if the output holds the same values for both."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._db = journal.db
        self._db.execute("CREATE TEMP TABLE rows_by_digest (digest TEXT PRIMARY KEY, row INTEGER) WITHOUT ROWID")

    def add_source(self, digest: str, row: int) -> None:
        """Make a row available as the source for later rows whose values have this digest."""
        self._db.execute("INSERT OR IGNORE INTO rows_by_digest VALUES (?, ?)", (digest, row))

    def copy_to(self, row: int, digest: str, shared_with: str, changed_at: int | None) -> bool:
        """Copy the history of the first row that had this digest. Return False if there was no such row."""
        source = self._journal.scalar("SELECT row FROM rows_by_digest WHERE digest = ?", digest)
        if not source:
            return False
        parameters = {"row": row, "source": source, "shared_with": shared_with, "changed_at": changed_at or 0}
        for statement in (
            f"""DELETE FROM links
            WHERE row = :row AND {LINK_HASH} IN (SELECT {LINK_HASH} FROM links WHERE row = :source)""",
            """INSERT INTO verdicts
            SELECT NULL, :row, request, attempt, says, verdicts.run, preview_run, code, message, rules, text,
                problems, judge_key
            FROM links JOIN verdicts USING (row, request) WHERE row = :source ORDER BY number""",
            "INSERT INTO links SELECT :row, request, run, recipe, :shared_with, source FROM links WHERE row = :source",
            "INSERT OR IGNORE INTO claims SELECT :row, attempt FROM claims WHERE row = :source",
            "REPLACE INTO lines SELECT :row, 0, shown, :changed_at, 0, '', answer FROM lines WHERE row = :source",
        ):
            self._db.execute(statement, parameters)
        return True
