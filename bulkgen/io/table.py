"""The logic that CSV files and sheets share: finding the header, and turning the records under it into chunks.

A record is a list of cells that have no names yet. The header is not always the first record, because people put
titles and notes above their tables.

A block of regular records is transposed into columns in one go. Any other block is converted row by row, which is
slower. Where both ways apply, they give the same rows.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, islice
from typing import Any, NamedTuple

from bulkgen.errors import JobError
from bulkgen.io.cells import format_value
from bulkgen.io.chunks import MAX_COLUMNS, ROW_TOO_WIDE, ColumnChunk, DictChunk, RowChunk
from bulkgen.io.columns import normalize_name
from bulkgen.records import Json

# The header is looked for among this many records.
SAMPLE_RECORDS = 40
# A failed row keeps only this many cells beyond the header, because each becomes a column of the whole output.
MAX_EXTRA_CELLS = 20
MAX_NAME_LENGTH = 60
NOT_A_NAME = re.compile(
    r"^[-+]?\d[\d\s.,:/T-]*$"  # a number, a date or a time
    r"|[:!]$"  # a caption
    r"|\s\S+\s.*[.?]$"  # a sentence of three words or more
)


class Record(NamedTuple):
    """The cells of one row, where an empty cell is None, and the reason if the row cannot be used."""

    line_number: int
    cells: list[Any]
    problem: str | None


@dataclass
class RecordBlock:
    """About one chunk of records, held as parallel lists because an object for each record would be slow.

    Attributes:
        line_numbers: The line on which each record starts.
        cells: The cells of each record. An empty cell is None or "".
        problems: Why a record cannot be used, by its line number.
    """

    line_numbers: list[int] = field(default_factory=list)
    cells: list[list[Any]] = field(default_factory=list)
    problems: dict[int, str] = field(default_factory=dict)

    def records(self) -> Iterator[Record]:
        for line_number, cells in zip(self.line_numbers, self.cells, strict=True):
            yield Record(line_number, _empty_to_none(cells), self.problems.get(line_number))

    def drop_blank_records(self) -> "RecordBlock":
        # Usually every first cell holds text, which is much faster to check than all the cells.
        if all(cells and isinstance(cells[0], str) and cells[0].strip() for cells in self.cells):
            return self
        records = zip(self.line_numbers, self.cells, strict=True)
        return self._filter([number in self.problems or any(map(has_value, cells)) for number, cells in records])

    def after_line(self, line_number: int) -> "RecordBlock":
        return self._filter([number > line_number for number in self.line_numbers])

    def _filter(self, mask: list[bool]) -> "RecordBlock":
        line_numbers = list(compress(self.line_numbers, mask))
        problems = {number: self.problems[number] for number in line_numbers if number in self.problems}
        return RecordBlock(line_numbers, list(compress(self.cells, mask)), problems)


class Header(NamedTuple):
    """A table's header. `width` counts its empty cells too, and `names` maps a cell's index to its column's name."""

    line_number: int
    width: int
    names: dict[int, str]
    cells: list[Any]


def build_chunks(
    blocks: Iterator[RecordBlock],
    expected_columns: Sequence[str],
    *,
    reject_extra_cells: bool,
    fill_cells: Callable[[RecordBlock], None] | None = None,
) -> Iterator[RowChunk]:
    """Find the header, and yield the rows under it.

    With `reject_extra_cells`, a row fails if it has a value beyond the width of the header.

    `fill_cells` may add cells to the records of a block. It never sees a title, the header or a blank record, so it
    cannot turn one of those into a row.
    """
    nonblank_blocks = (block for block in map(RecordBlock.drop_blank_records, blocks) if block.line_numbers)
    sampled_blocks: list[RecordBlock] = []
    sample: list[Record] = []
    for block in nonblank_blocks:
        sampled_blocks.append(block)
        sample += islice(block.records(), SAMPLE_RECORDS - len(sample))
        if len(sample) == SAMPLE_RECORDS:
            break
    header = _read_header(sample, expected_columns)
    if header is None:
        return

    headings = [
        (format_value(cell), header.names.get(index) or _default_name(index)) for index, cell in enumerate(header.cells)
    ]
    first_blocks = (block.after_line(header.line_number) for block in sampled_blocks)
    for block in chain(first_blocks, nonblank_blocks):
        if fill_cells:
            fill_cells(block)
        if not block.line_numbers:
            continue
        chunk = _build_column_chunk(block, header)
        if chunk is None:
            chunk = _build_dict_chunk(block, header, reject_extra_cells=reject_extra_cells)
        chunk.headings = headings
        yield chunk


def find_header(rows: Sequence[Sequence[Any]], expected_columns: Sequence[str]) -> int:
    """Return the index of the header among the first rows of a table.

    By shape, it is the first row that spans the table. The column names that the job uses can overrule the shape.
    """
    values = [list(filter(has_value, cells)) for cells in rows]
    is_title = [_is_title(cells, values[index + 1 :]) for index, cells in enumerate(rows)]
    match_counts = [count_expected(cells, expected_columns) for cells in rows]
    best_by_shape = is_title.index(False)
    best_by_names = max(range(len(rows)), key=lambda index: (match_counts[index], not is_title[index], -index))
    if match_counts[best_by_names] == 0:
        return best_by_shape
    if match_counts[best_by_names] > 1:
        return best_by_names
    # A single match in a later row may be data that happens to spell the name of a column.
    width = len(values[best_by_shape])
    is_convincing = best_by_names < best_by_shape or len(values[best_by_names]) > width or width == 1
    return best_by_names if is_convincing else best_by_shape


def has_value(cell: object) -> bool:
    """Return whether a cell holds anything but whitespace."""
    return cell is not None and not (isinstance(cell, str) and not cell.strip())


def looks_like_name(cell: object) -> bool:
    """Return whether a cell could be the name of a column, rather than a number, a date or a sentence."""
    return isinstance(cell, str) and len(cell) <= MAX_NAME_LENGTH and not NOT_A_NAME.search(cell.strip())


def count_expected(cells: Sequence[Any], expected_columns: Iterable[str]) -> int:
    """Return how many of the expected column names are among the cells."""
    names = {normalize_name(cell) for cell in cells if isinstance(cell, str)}
    return len(names.intersection(map(normalize_name, expected_columns)))


def _read_header(sample: list[Record], expected_columns: Sequence[str]) -> Header | None:
    """Return the header among the first records, or None if none of them is usable."""
    usable = [record for record in sample if not record.problem]
    if not usable:
        return None
    header = usable[find_header([record.cells for record in usable], expected_columns)]
    first = sample[0]
    if first.problem and not count_expected(header.cells, expected_columns):
        raise JobError(f"Line {first.line_number} of the input may be its header, and {first.problem}.")
    return Header(header.line_number, len(header.cells), _name_columns(header.cells, expected_columns), header.cells)


def _is_title(cells: Sequence[Any], values_below: list[list[Any]]) -> bool:
    """Return whether a row stands above the table, given the values in each row below it."""
    values = list(filter(has_value, cells))
    wider_rows = [row for row in values_below if len(row) > len(values)]
    if not wider_rows:
        return False
    names_follow = all(map(looks_like_name, wider_rows[0]))
    # pandas leaves its index column unnamed, so ",name" is a header although it has only one value.
    may_have_unnamed_index = len(cells) <= 2 and not has_value(cells[0])
    if len(values) == 1 and not may_have_unnamed_index:
        many_are_wider = len(wider_rows) > len(values_below) / 4
        return many_are_wider or (names_follow and len(cells) > 1)
    is_narrow = len(values) <= len(wider_rows[0]) / 2
    return names_follow and (is_narrow or not all(map(looks_like_name, values)))


def _name_columns(header_cells: Sequence[Any], expected_columns: Sequence[str]) -> dict[int, str]:
    """Map the index of each cell that has a value to a distinct name. Raise JobError if the job uses a repeated one."""
    names: dict[int, str] = {}
    for index, cell in enumerate(header_cells):
        name = format_value(cell).strip()
        if not name:
            continue
        if name in names.values() and count_expected([name], expected_columns):
            raise JobError(f'Two columns of the input are named "{name}". Rename one of them.')
        while name in names.values():
            name = f"{name}_{index + 1}"
        names[index] = name
    return names


def _build_column_chunk(block: RecordBlock, header: Header) -> RowChunk | None:
    """Transpose a block. Return None unless all its records are usable, as wide as the header, and have equal keys."""
    if block.problems or not header.names or set(map(len, block.cells)) != {header.width}:
        return None
    transposed = list(zip(*block.cells, strict=True))
    columns = {name: _empty_to_none(transposed[index]) for index, name in header.names.items()}
    for index, cells in enumerate(transposed):
        if index in header.names or not any(map(has_value, cells)):
            continue
        name = _default_name(index)
        if name in columns or not all(map(has_value, cells)):
            return None
        columns[name] = list(cells)
    return ColumnChunk(block.line_numbers, columns)


def _build_dict_chunk(block: RecordBlock, header: Header, *, reject_extra_cells: bool) -> RowChunk:
    problems = dict(block.problems)
    rows = []
    for line_number, cells in zip(block.line_numbers, block.cells, strict=True):
        if len(cells) > header.width and any(map(has_value, cells[header.width :])):
            if reject_extra_cells:
                problems[line_number] = (
                    f"it has {len(cells)} cells under a header of {header.width}. Quote text that holds the separator"
                )
            elif sum(map(has_value, cells)) > MAX_COLUMNS:
                problems[line_number] = ROW_TOO_WIDE
        if line_number in problems:
            cells = cells[: header.width + MAX_EXTRA_CELLS]
        rows.append(_build_row(cells, header.names))
    return DictChunk(block.line_numbers, rows, dict(sorted(problems.items())))


def _build_row(cells: list[Any], names: dict[int, str]) -> Json:
    """Return a row that has every named column, and an unnamed column only where the record has a value."""
    row = dict.fromkeys(names.values())
    for index, cell in enumerate(cells):
        if index in names:
            if cell is not None and cell != "":
                row[names[index]] = cell
        elif has_value(cell):
            row[_default_name(index)] = cell
    return row


def _default_name(index: int) -> str:
    return f"column_{index + 1}"


def _empty_to_none(cells: Sequence[Any]) -> list[Any]:
    if all(cells):
        return list(cells)
    return [None if cell == "" else cell for cell in cells]
