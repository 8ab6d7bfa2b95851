"""Collections that live in the journal's temporary tables, so that memory does not grow with the input."""

import pickle
from collections import deque
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import count, groupby
from operator import itemgetter
from typing import Any, Generic, TypeVar

from bulkgen.state.journal import Journal

PAGE_ITEMS = 200
FILL_TABLES = """
CREATE TEMP TABLE fill_answers (
    base_id TEXT, position INTEGER, record BLOB, PRIMARY KEY (base_id, position)
) WITHOUT ROWID;
CREATE TEMP TABLE fill_base_ids (base_id TEXT PRIMARY KEY, last_index INTEGER) WITHOUT ROWID;
CREATE TEMP TABLE fill_groups (name TEXT PRIMARY KEY, level INTEGER) WITHOUT ROWID;
CREATE TEMP TABLE fill_rows (name TEXT, level INTEGER, record BLOB);
"""

T = TypeVar("T")

_table_numbers = count(1)


class DiskQueue(Generic[T]):
    """A first-in, first-out queue of picklable items, which keeps at most two pages of them in memory."""

    def __init__(self, journal: Journal, name: str) -> None:
        self._db = journal.db
        self._table = name
        self._db.execute(f"CREATE TEMP TABLE {name} (number INTEGER PRIMARY KEY, item BLOB)")
        self._read_buffer: deque[T] = deque()
        self._write_buffer: list[tuple[bytes]] = []
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, item: T) -> None:
        self._write_buffer.append((pickle.dumps(item),))
        self._length += 1
        if len(self._write_buffer) >= PAGE_ITEMS:
            self._flush()

    def take(self) -> T:
        """Remove and return the oldest item. The queue must not be empty."""
        if not self._read_buffer:
            self._flush()
            query = f"SELECT number, item FROM {self._table} ORDER BY number LIMIT {PAGE_ITEMS}"
            page = self._db.execute(query).fetchall()
            last_number, _ = page[-1]
            self._db.execute(f"DELETE FROM {self._table} WHERE number <= ?", (last_number,))
            self._read_buffer.extend(pickle.loads(item) for _, item in page)
        self._length -= 1
        return self._read_buffer.popleft()

    def _flush(self) -> None:
        self._db.executemany(f"INSERT INTO {self._table} VALUES (NULL, ?)", self._write_buffer)
        self._write_buffer = []


class Grouper:
    """Groups records by key, however they are scattered through the input."""

    def __init__(self, journal: Journal) -> None:
        self._db = journal.db
        self._db.execute("CREATE TEMP TABLE group_members (number INTEGER PRIMARY KEY, key TEXT, record BLOB)")

    def add(self, records: Iterable[tuple[int, str | None, bytes]]) -> None:
        """Add (number, key, record), with increasing numbers. A record whose key is None forms a group by itself."""
        self._db.executemany("INSERT INTO group_members VALUES (?, ?, ?)", records)

    def groups(self) -> Iterator[Iterator[bytes]]:
        """Yield the groups in the order of their first records."""
        self._db.execute(
            "CREATE TEMP TABLE group_order (first INTEGER, number INTEGER, PRIMARY KEY (first, number)) WITHOUT ROWID"
        )
        self._db.execute(
            """INSERT INTO group_order
            SELECT iif(key IS NULL, number, min(number) OVER (PARTITION BY key)) AS first, number
            FROM group_members ORDER BY first, number"""
        )
        ordered = self._db.execute(
            """SELECT first, record FROM group_order CROSS JOIN group_members USING (number)
            ORDER BY first, group_order.number"""
        )
        for _, members in groupby(ordered, itemgetter(0)):
            yield map(itemgetter(1), members)


class KeyedRecords:
    """Records that are found by key. Those that have the same key stay in the order in which they were added."""

    def __init__(self, journal: Journal, records: Iterable[tuple[str, bytes]]) -> None:
        self._db = journal.db
        self._table = f"keyed_records_{next(_table_numbers)}"
        self._db.execute(f"CREATE TEMP TABLE {self._table} (key TEXT, record BLOB)")
        self._db.executemany(f"INSERT INTO {self._table} VALUES (?, ?)", records)
        self._db.execute(f"CREATE INDEX temp.{self._table}_by_key ON {self._table} (key)")
        self._select_first = f"SELECT rowid, record FROM {self._table} WHERE key = ? ORDER BY rowid LIMIT 1"

    def find(self, key: str, *, remove: bool = False) -> bytes | None:
        """Return the first record that has this key, if there is one."""
        result = self._db.execute(self._select_first, (key,)).fetchone()
        if result is None:
            return None
        number, record = result
        if remove:
            self._db.execute(f"DELETE FROM {self._table} WHERE rowid = ?", (number,))
        return bytes(record)


class SourceSet:
    """The sources in an earlier job's or step's output."""

    def __init__(self, journal: Journal, sources: Iterable[str]) -> None:
        self._journal = journal
        self._table = f"sources_{next(_table_numbers)}"
        journal.db.execute(f"CREATE TEMP TABLE {self._table} (source TEXT PRIMARY KEY) WITHOUT ROWID")
        with journal.transaction():
            journal.db.executemany(f"INSERT OR IGNORE INTO {self._table} VALUES (?)", zip(sources))

    def __contains__(self, source: str) -> bool:
        return bool(self._journal.scalar(f"SELECT 1 FROM {self._table} WHERE source = ?", source))


class FillLevel(IntEnum):
    """How far `fill` affects an input row. Each level includes the one before it."""

    UNFILLED = 0
    FILLED = 1
    CHANGED = 2


class FillTable:
    """The answers and the filled input rows of one `fill` command. A base id is an id or a value of `group`."""

    def __init__(self, journal: Journal) -> None:
        self._db = journal.db
        self._db.executescript(FILL_TABLES)

    def add_answer(self, base_id: str, position: int, answer: object) -> None:
        self._db.execute("INSERT INTO fill_answers VALUES (?, ?, ?)", (base_id, position, pickle.dumps(answer)))

    def answers_for(self, base_id: str) -> list[Any]:
        records = self._db.execute("SELECT record FROM fill_answers WHERE base_id = ? ORDER BY position", (base_id,))
        return [pickle.loads(record) for (record,) in records]

    def next_index(self, base_id: str) -> int:
        """Count another input row with this base id, and return its index among those rows."""
        statement = """INSERT INTO fill_base_ids VALUES (?, 0)
            ON CONFLICT DO UPDATE SET last_index = last_index + 1 RETURNING last_index"""
        [(index,)] = self._db.execute(statement, (base_id,)).fetchall()
        return int(index)

    def add_row(self, row: object, level: FillLevel, group: str) -> None:
        """Add an input row. Rows that have the same `group`, unless it is blank, are written together or not at all."""
        self._db.execute("INSERT INTO fill_rows VALUES (?, ?, ?)", (group, level.value, pickle.dumps(row)))
        if level and group:
            statement = (
                "INSERT INTO fill_groups VALUES (?, ?) ON CONFLICT DO UPDATE SET level = max(level, excluded.level)"
            )
            self._db.execute(statement, (group, level.value))

    def rows(self, min_level: FillLevel) -> Iterator[Any]:
        """Yield the rows that reach a level, with the rest of their groups, in the order they were added."""
        query = """SELECT record FROM fill_rows LEFT JOIN fill_groups USING (name)
            WHERE coalesce(fill_groups.level, fill_rows.level) >= ? ORDER BY fill_rows.rowid"""
        return (pickle.loads(record) for (record,) in self._db.execute(query, (min_level.value,)))
