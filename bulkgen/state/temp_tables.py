"""A queue on disk, for rows that come round again in greater numbers than memory should hold."""

import pickle
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, Generic, TypeVar

from bulkgen.state.journal import Journal

PAGE = 200
T = TypeVar("T")


class DiskQueue(Generic[T]):
    def __init__(self, journal: Journal, name: str) -> None:
        self._db, self._name = journal.db, name
        self._db.execute(f"CREATE TEMP TABLE {name} (number INTEGER PRIMARY KEY, item BLOB)")
        self._page: deque[T] = deque()
        self._added: list[tuple[bytes]] = []
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, item: T) -> None:
        self._added.append((pickle.dumps(item),))
        self._length += 1
        if len(self._added) >= PAGE:
            self._store()

    def take(self) -> T:
        if not self._page:
            self._store()
            stored = self._db.execute(f"SELECT number, item FROM {self._name} ORDER BY number LIMIT {PAGE}").fetchall()
            self._db.execute(f"DELETE FROM {self._name} WHERE number <= ?", (stored[-1][0],))
            self._page.extend(pickle.loads(item) for _, item in stored)
        self._length -= 1
        return self._page.popleft()

    def _store(self) -> None:
        self._db.executemany(f"INSERT INTO {self._name} VALUES (NULL, ?)", self._added)
        self._added = []


# Brings together records that share a key, on disk, so that memory stays flat however they are scattered.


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


# The answers and the input rows of one `fill`, in temporary tables, so that memory stays flat.


TABLES = """
CREATE TEMP TABLE answers (product TEXT, place INTEGER, record BLOB, PRIMARY KEY (product, place)) WITHOUT ROWID;
CREATE TEMP TABLE products (product TEXT PRIMARY KEY, rows INTEGER, is_changed INTEGER) WITHOUT ROWID;
CREATE TEMP TABLE filled_rows (product TEXT, is_changed INTEGER, record BLOB);
"""


class FillTable:
    def __init__(self, journal: Journal) -> None:
        self._db = journal.db
        self._db.executescript(TABLES)

    def add_answer(self, product: str, place: int, answer: object) -> None:
        self._db.execute("INSERT INTO answers VALUES (?, ?, ?)", (product, place, pickle.dumps(answer)))

    def answers_for(self, product: str) -> list[Any]:
        found = self._db.execute("SELECT record FROM answers WHERE product = ? ORDER BY place", (product,))
        return [pickle.loads(record) for (record,) in found]

    def next_place(self, product: str) -> int:
        """How many input rows of that product have come before."""
        counting = "INSERT INTO products VALUES (?, 0, 0) ON CONFLICT DO UPDATE SET rows = rows + 1 RETURNING rows"
        return int(self._db.execute(counting, (product,)).fetchall()[0][0])

    def add_row(self, group: str, row: object, *, is_changed: bool) -> None:
        self._db.execute("INSERT INTO filled_rows VALUES (?, ?, ?)", (group, is_changed, pickle.dumps(row)))
        if is_changed and group:
            self._db.execute("UPDATE products SET is_changed = 1 WHERE product = ?", (group,))

    def rows(self, *, only_changed: bool) -> Iterator[Any]:
        """A changed row brings the rest of its group."""
        query = """SELECT record FROM filled_rows r LEFT JOIN products p USING (product)
            WHERE NOT ? OR r.is_changed OR p.is_changed ORDER BY r.rowid"""
        return (pickle.loads(record) for (record,) in self._db.execute(query, (only_changed,)))
