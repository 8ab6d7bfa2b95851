"""The chunks of rows that every reader yields, the options that it takes, and helpers for chunking any stream.

A chunk is never empty, and is limited in both rows and bytes, so that memory does not grow with the input. It keeps
its values in the form that is cheapest for its format, by row or by column, and builds the other form on demand.
The lists that it returns are shared, so callers must not change them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import Struct

from bulkgen.records import InputEnding, Json

CHUNK_ROWS = 2000
CHUNK_BYTES = 2 << 20
MAX_ROW_BYTES = 32 << 20
MAX_COLUMNS = 2000
MAX_LEFT_OUT_EXAMPLES = 5
MAX_SHORT_ROWS = 10
ROW_TOO_LONG = f"it is above the limit of {MAX_ROW_BYTES >> 20} MB for one row"
ROW_TOO_WIDE = f"it has more than {MAX_COLUMNS:,} columns"

T = TypeVar("T")


@dataclass
class EstimateNotes:
    """What could not be known about a later step's rows, because they had placeholders for earlier texts."""

    # The names in the step's own `[each]` whose lists were made from a placeholder.
    guessed_lists: set[str] = field(default_factory=set)
    # These rows were kept without applying `where`.
    unfiltered_rows: int = 0
    # These rows could not be rendered, and the problem is that of the first.
    unrendered_rows: int = 0
    first_problem: str = ""


@dataclass
class ReadNotes:
    """What was noticed while an input was read, apart from its rows."""

    # The number of lines that were left out because they are not rows, and a description of the first few.
    left_out_count: int = 0
    left_out_examples: list[str] = field(default_factory=list)
    # The column and the text of the cell in which a file ends, if the file may have been cut off there.
    final_cells: list[tuple[str, str]] = field(default_factory=list)
    # The number of a file's last line, if that cannot be read and has no line ending.
    cut_off_line: int | None = None
    # The cells of the first few rows of a CSV file that are shorter than its header.
    short_rows: list[Json] = field(default_factory=list)
    # The other visible sheets of a workbook, if no sheet was named.
    unread_sheets: list[str] = field(default_factory=list)
    # With `group`, this is the first bad line that could not be matched with any other line of its group.
    ungrouped_line: int | None = None
    # With `group`, this describes the last lines.
    ending: InputEnding | None = None
    estimates: EstimateNotes = field(default_factory=EstimateNotes)

    def add_left_out(self, description: str) -> None:
        self.left_out_count += 1
        if len(self.left_out_examples) < MAX_LEFT_OUT_EXAMPLES:
            self.left_out_examples.append(description)

    @property
    def warning(self) -> str | None:
        """Return a warning that names the lines that were left out, or None if there are none."""
        return f"Totals, repeated headers and footers were left out: {self.left_out}." if self.left_out_count else None

    @property
    def left_out(self) -> str:
        """Return a list of the lines that were left out, for a message."""
        unnamed_count = self.left_out_count - len(self.left_out_examples)
        more = f" and {unnamed_count:,} more" if unnamed_count else ""
        return ", ".join(self.left_out_examples) + more


class ReadOptions(NamedTuple):
    """The settings that a reader is given. It ignores those that do not apply to its format."""

    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    # These are the column names that the job uses. They help to distinguish a header from a title above it.
    expected_columns: tuple[str, ...] = ()
    # Whether a table for reference keeps its totals and footers, which a template may print.
    keeps_footers: bool = False
    # If this is given, the reader adds to it.
    notes: ReadNotes | None = None
    # Whether a workbook's error values, such as #N/A, are read as that text and not as blanks.
    keeps_errors: bool = False
    # Whether numbers in JSON keep their digits as they were written, so that they can be copied.
    keeps_digits: bool = False


class RowOrigin(Struct, gc=False):
    """Where a row that `group` or `each` made came from, and the parts of its id.

    Attributes:
        number: The number of the first input row that it was made from.
        members: All the input rows that it was made from.
        group: The value of `group`, which starts its id. If this is None, the input row's id is used.
        suffix: The end of its id, such as "/fr".
        sample: Which of the job's `samples` it is, counting from 1.
        is_empty: Whether its list for `each` was empty, so that there is no request to send.
        source: In a later step, the sources of the earlier steps' texts that it needs, as in `ScannedRow`.
        replaced_sources: The sources of their older texts, likewise.
        is_skipped: Whether one of those steps skips the row, and has only kept its text.
        estimated_columns: The steps for which it has only a placeholder, and the lists that were made from those.
        problem: Why a step's list cannot multiply it. The other rows from the same line are not affected.
    """

    number: int
    members: list[Json]
    group: str | None = None
    suffix: str = ""
    sample: int = 1
    is_empty: bool = False
    source: str = ""
    replaced_sources: str = ""
    is_skipped: bool = False
    estimated_columns: frozenset[str] = frozenset()
    problem: str = ""


class RowChunk(ABC):
    """Consecutive rows of the input, which can be read by row or by column.

    Attributes:
        line_numbers: The position of each row in the input, counting from 1.
        problems: Why a row cannot be used, by its line number. Such a row fails without stopping the job.
        table: The same rows as an Arrow table, if they came from Parquet or Arrow.
        arrow_types: If there is no table, the Arrow types of the columns whose values come from `storable_values`.
        origins: Where each row came from, if `group` or `each` made the rows.
        headings: For a CSV file or a sheet, each cell of the header as it was written, with its column's name.
        delimiter: The separator of a CSV file.
    """

    table: Any = None
    arrow_types: Mapping[str, Any] = MappingProxyType({})
    origins: list[RowOrigin] | None = None
    headings: Sequence[tuple[str, str]] = ()
    delimiter: str | None = None

    def __init__(self, line_numbers: list[int], problems: dict[int, str]) -> None:
        self.line_numbers = line_numbers
        self.problems = problems

    def __len__(self) -> int:
        return len(self.line_numbers)

    @property
    @abstractmethod
    def column_names(self) -> list[str]:
        """Return the name of every column that any row has, in order of first appearance."""

    @abstractmethod
    def column(self, name: str) -> list[Any]:
        """Return the column's value in each row, or None where a row lacks the column."""

    @abstractmethod
    def row(self, index: int) -> Json:
        """Return the same as `rows[index]`, without building the other rows."""

    @cached_property
    def rows(self) -> list[Json]:
        names = self.column_names
        return [dict(zip(names, cells, strict=True)) for cells in zip(*map(self.column, names), strict=True)]

    @property
    def for_output(self) -> "RowChunk":
        """Return the rows as they are copied to the output. In a subclass, these may differ from what templates see."""
        return self

    @property
    def is_uniform(self) -> bool:
        """Return whether every row has the same keys in the same order."""
        return True


class ColumnChunk(RowChunk):
    """A chunk that is stored by column. Its rows all have the same columns, and none has a problem."""

    def __init__(self, line_numbers: list[int], columns: dict[str, list[Any]]) -> None:
        super().__init__(line_numbers, problems={})
        self._columns = columns

    @cached_property
    def column_names(self) -> list[str]:
        return list(self._columns)

    def column(self, name: str) -> list[Any]:
        return self._columns.get(name) or [None] * len(self)

    def row(self, index: int) -> Json:
        return {name: values[index] for name, values in self._columns.items()}


class DictChunk(RowChunk):
    """A chunk that is stored as one dict for each row. Its rows may have different keys."""

    def __init__(self, line_numbers: list[int], rows: list[Json], problems: dict[int, str]) -> None:
        super().__init__(line_numbers, problems)
        self.rows = rows

    @cached_property
    def column_names(self) -> list[str]:
        return list(dict.fromkeys(chain.from_iterable(self.rows)))

    def column(self, name: str) -> list[Any]:
        return [row.get(name) for row in self.rows]

    def row(self, index: int) -> Json:
        return self.rows[index]

    @cached_property
    def is_uniform(self) -> bool:
        names = self.column_names
        return all(list(row) == names for row in self.rows)


def is_chunk_full(row_count: int, byte_count: int) -> bool:
    return row_count >= CHUNK_ROWS or byte_count > CHUNK_BYTES


def chunk_by_size(items: Iterable[T], get_size: Callable[[T], int]) -> Iterator[list[T]]:
    """Yield the items in lists that each fill a chunk, without ever reading beyond the list that is yielded."""
    chunk: list[T] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += get_size(item)
        if len(chunk) >= CHUNK_ROWS or size > CHUNK_BYTES:  # This inlines `is_chunk_full`, to save a call per row.
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def chunk_by_count(items: Iterable[T], size: int = 2000) -> Iterator[list[T]]:
    """Yield the items in lists of at most `size`, like `itertools.batched`, which needs Python 3.12."""
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


class CountingIterable(Generic[T]):
    """An iterable that counts its items as they pass, for a stream that is too long to hold in a list."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items = items
        self.count = 0

    def __iter__(self) -> Iterator[T]:
        for item in self._items:
            self.count += 1
            yield item
