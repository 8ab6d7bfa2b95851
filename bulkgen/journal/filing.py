"""Files rows one at a time, for when they come from an output or an older journal and not from a scan."""

from typing import NamedTuple

from msgspec import structs

from bulkgen.facts.row import Entry
from bulkgen.journal.journal import Journal

# Of a line of `links`.
HASH = "(SELECT hash FROM requests WHERE number = request)"


def list_row(journal: Journal, number: int, entry: Entry) -> None:
    journal.db.execute(
        "REPLACE INTO rows VALUES (?, ?, ?, nullif(?, ''), ?, ?, ?, ?, ?, NULL, 0)", (number, *structs.astuple(entry))
    )


def unlist_all_rows(journal: Journal, now: float) -> None:
    journal.db.execute("DELETE FROM rows WHERE key IS NULL")
    journal.db.execute("UPDATE rows SET position = 0, left_at = ? WHERE position", (now,))
    journal.db.execute("UPDATE lines SET settled = ''")


def number_for_key(journal: Journal, key: str, left_at: float) -> int:
    """A key that is new gets a row which is not listed."""
    adding = "INSERT INTO rows VALUES (NULL, 0, ?1, nullif(?1, ''), '', '', '', 0, '', NULL, ?2)"
    known = journal.one("SELECT number FROM rows WHERE key = ?", key)
    return int(known or journal.db.execute(adding, (key, left_at)).lastrowid or 0)


def link_row(journal: Journal, row: int, request_hash: str, recipe: str, run: int) -> int:
    """Returns the number of the request, which is new unless the row has had it before."""
    query = "SELECT request FROM links JOIN requests ON number = request WHERE row = ? AND hash = ?"
    adding = "INSERT INTO requests VALUES (NULL, ?, NULL)"
    request = journal.one(query, row, request_hash) or journal.db.execute(adding, (request_hash,)).lastrowid
    journal.db.execute(
        "INSERT INTO links (row, request, run, recipe) VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE "
        "SET run = max(run, ?3), recipe = iif(?4 = '', recipe, ?4)",
        (row, request, run, recipe),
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


def share_request(journal: Journal, row: int, request: int, carrier_id: str, recipe: str, run: int) -> None:
    unlink_row(journal, row, journal.one("SELECT hash FROM requests WHERE number = ?", request))
    journal.db.execute("INSERT INTO links VALUES (?, ?, ?, ?, ?)", (row, request, run, recipe, carrier_id))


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
        if not (model := self._journal.one("SELECT row FROM likenesses WHERE digest = ?", likeness)):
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
