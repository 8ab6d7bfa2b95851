"""Lets a connection see the rows of the last output as the current rows, in place of those of a killed run."""

from collections.abc import Iterable

from bulkgen.records import ScannedRow
from bulkgen.state.importing import get_or_create_row, save_row
from bulkgen.state.journal import Journal


def use_output_rows(journal: Journal, rows: Iterable[ScannedRow]) -> None:
    """Make these the current rows until the connection is closed. The journal's file does not change.

    SQLite looks for a table among the temporary ones first, so every query of `rows` gets the copy that is made here.
    """
    db = journal.db
    definition = journal.scalar("SELECT sql FROM main.sqlite_schema WHERE name = 'rows'")
    db.execute(definition.replace("CREATE TABLE", "CREATE TEMP TABLE", 1))
    with journal.snapshot():
        db.execute("INSERT INTO temp.rows SELECT * FROM main.rows")
        db.execute("UPDATE temp.rows SET position = 0")
        db.execute("CREATE UNIQUE INDEX temp.output_rows_by_key ON rows (key)")
        for scanned in rows:
            save_row(journal, get_or_create_row(journal, scanned.key, 0), scanned)
