"""Brings together records that share a key, on disk, so that memory stays flat however they are scattered."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter

from bulkgen.journal.journal import Journal


class Grouper:
    def __init__(self, journal: Journal) -> None:
        self._db = journal.db
        self._db.execute("CREATE TEMP TABLE members (number INTEGER PRIMARY KEY, key TEXT, record BLOB)")

    def add(self, records: Iterable[tuple[int, str | None, bytes]]) -> None:
        """Each has a rising number, and a key or None to stand alone."""
        self._db.executemany("INSERT INTO members VALUES (?, ?, ?)", records)

    def groups(self) -> Iterator[Iterator[bytes]]:
        """Each at the place of its first record."""
        self._db.execute(
            "CREATE TEMP TABLE places (first INTEGER, number INTEGER, PRIMARY KEY (first, number)) WITHOUT ROWID"
        )
        self._db.execute(
            """INSERT INTO places SELECT iif(key IS NULL, number, min(number) OVER (PARTITION BY key)) AS first, number
            FROM members ORDER BY first, number"""
        )
        ordered = self._db.execute(
            "SELECT first, record FROM places CROSS JOIN members USING (number) ORDER BY first, places.number"
        )
        for _, lines in groupby(ordered, itemgetter(0)):
            yield map(itemgetter(1), lines)
