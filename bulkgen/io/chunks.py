"""What every reader yields, and what it is told.

A batch is never empty, and is small both in rows and in bytes. It keeps its values in the form that its format
gives most cheaply, and makes other forms on request. The lists that it hands out are shared: do not change them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import Struct

from bulkgen.records import Json

MAX_ROW_BYTES = 32 << 20
TOO_LONG = f"it is above the limit of {MAX_ROW_BYTES >> 20} MB for one row"
MAX_COLUMNS = 2000
TOO_WIDE = f"it has more than {MAX_COLUMNS:,} columns"
CHUNK_ROWS = 2000
CHUNK_BYTES = 2 << 20

T = TypeVar("T")


class ReadOptions(NamedTuple):
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    # Column names that the job uses, which help to tell a header from a title.
    expected: tuple[str, ...] = ()


class Label(Struct, gc=False):
    """What a row that `group` or `each` made is known by."""

    # The number of the first input row that it was made from, and all those rows.
    number: int
    members: list[Json]
    # Its id, unless that is its own row's.
    group: str | None = None
    # What follows in its id, such as "/fr".
    suffix: str = ""
    sample: int = 1
    # Its list was empty, so there is nothing to ask.
    is_empty: bool = False


class RowChunk(ABC):
    # The same rows as Arrow, from a format that has its own types.
    table: Any = None
    # Or the Arrow types of columns whose values are as `storable_values` gives them.
    types: Mapping[str, Any] = MappingProxyType({})
    # For rows that were reshaped.
    labels: list[Label] | None = None

    # From a table: its header's cells as written, each with its column's name, and a text file's separator.
    headings: Sequence[tuple[str, str]] = ()
    delimiter: str | None = None

    def __init__(self, lines: list[int], problems: dict[int, str]) -> None:
        self.lines = lines
        # Why a row cannot be used, by its line.
        self.problems = problems

    def __len__(self) -> int:
        return len(self.lines)

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The columns that any row has, in the order first seen."""

    @abstractmethod
    def column(self, name: str) -> list[Any]:
        """A value for each row, which is None where the row lacks the column."""

    @abstractmethod
    def row(self, index: int) -> Json:
        """The same as `rows[index]`, without making the other rows."""

    @cached_property
    def rows(self) -> list[Json]:
        names = self.names
        return [dict(zip(names, cells, strict=True)) for cells in zip(*map(self.column, names), strict=True)]

    @property
    def carried(self) -> "RowChunk":
        """The rows as they go into the output."""
        return self

    @property
    def is_uniform(self) -> bool:
        """Whether every row has exactly the keys `names`, in that order."""
        return True


class ColumnChunk(RowChunk):
    """Usable rows that all have the same columns."""

    def __init__(self, lines: list[int], columns: dict[str, list[Any]]) -> None:
        super().__init__(lines, problems={})
        self._columns = columns

    @cached_property
    def names(self) -> list[str]:
        return list(self._columns)

    def column(self, name: str) -> list[Any]:
        return self._columns.get(name) or [None] * len(self)

    def row(self, index: int) -> Json:
        return {name: values[index] for name, values in self._columns.items()}


class DictChunk(RowChunk):
    """Rows that each have their own keys."""

    def __init__(self, lines: list[int], rows: list[Json], problems: dict[int, str]) -> None:
        super().__init__(lines, problems)
        self.rows = rows

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(chain.from_iterable(self.rows)))

    def column(self, name: str) -> list[Any]:
        return [row.get(name) for row in self.rows]

    def row(self, index: int) -> Json:
        return self.rows[index]

    @cached_property
    def is_uniform(self) -> bool:
        names = self.names
        return all(list(row) == names for row in self.rows)


def is_full(rows: int, size: int) -> bool:
    return rows >= CHUNK_ROWS or size > CHUNK_BYTES


def chunk_by_size(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """The items in groups that each fill a batch. It never reads ahead of the group that it yields."""
    group: list[T] = []
    size = 0
    for item in items:
        group.append(item)
        size += size_of(item)
        if len(group) >= CHUNK_ROWS or size > CHUNK_BYTES:  # `is_full`, without a call for each row
            yield group
            group, size = [], 0
    if group:
        yield group


# Helps with streams of rows that are too many to hold.


Item = TypeVar("Item")


def batched(items: Iterable[Item], size: int = 2000) -> Iterator[list[Item]]:
    """From Python 3.12 on, `itertools.batched` does this."""
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


class Counted(Generic[Item]):
    """Passes items on, and knows afterwards how many there were."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._items, self.count = items, 0

    def __iter__(self) -> Iterator[Item]:
        for item in self._items:
            self.count += 1
            yield item
