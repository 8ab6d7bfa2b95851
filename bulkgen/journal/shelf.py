"""A queue on disk, for rows that come round again in greater numbers than memory should hold."""

import pickle
from collections import deque
from typing import Generic, TypeVar

from bulkgen.journal.journal import Journal

PAGE = 200
T = TypeVar("T")


class Shelf(Generic[T]):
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
