"""The rows of one step by key, kept in a temporary table so that joining steps takes little memory."""

from collections.abc import Iterable, Sequence
from itertools import count

from bulkgen.state.journal import Journal
from bulkgen.text import to_json_text

_table_numbers = count(1)


class StepIndex:
    """Holds a record for each key. If a key is repeated, its first record counts."""

    def __init__(self, journal: Journal, records: Iterable[tuple[str, bytes]]) -> None:
        self._db = journal.db
        self._table = f"step_rows_{next(_table_numbers)}"
        self._db.execute(f"CREATE TEMP TABLE {self._table} (key TEXT UNIQUE, record BLOB)")
        with journal.transaction():
            self._db.executemany(f"INSERT OR IGNORE INTO {self._table} VALUES (?, ?)", records)

    def find(self, keys: Sequence[str]) -> list[bytes | None]:
        """Return the record of each key, or None if it has none."""
        query = f"SELECT record FROM json_each(?) wanted LEFT JOIN {self._table} found ON found.key = wanted.value"
        return [record for (record,) in self._db.execute(query, (to_json_text(keys),))]
