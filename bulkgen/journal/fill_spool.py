"""The answers and the input rows of one `fill`, in temporary tables, so that memory stays flat."""

import pickle
from collections.abc import Iterator
from typing import Any

from bulkgen.journal.journal import Journal

TABLES = """
CREATE TEMP TABLE answers (product TEXT, place INTEGER, record BLOB, PRIMARY KEY (product, place)) WITHOUT ROWID;
CREATE TEMP TABLE products (product TEXT PRIMARY KEY, rows INTEGER, is_changed INTEGER) WITHOUT ROWID;
CREATE TEMP TABLE filled_rows (product TEXT, is_changed INTEGER, record BLOB);
"""


class FillSpool:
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
