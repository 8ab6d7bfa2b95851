"""A set of sources that is kept in a temporary table, so that memory does not grow with an earlier job's output."""

from collections.abc import Iterable
from itertools import count

from bulkgen.state.journal import Journal

_table_numbers = count(1)


class SourceSet:
    def __init__(self, journal: Journal, sources: Iterable[str]) -> None:
        self._journal = journal
        self._table = f"sources_{next(_table_numbers)}"
        journal.db.execute(f"CREATE TEMP TABLE {self._table} (source TEXT PRIMARY KEY) WITHOUT ROWID")
        with journal.transaction():
            journal.db.executemany(f"INSERT OR IGNORE INTO {self._table} VALUES (?)", zip(sources))

    def __contains__(self, source: str) -> bool:
        return bool(self._journal.scalar(f"SELECT 1 FROM {self._table} WHERE source = ?", source))
