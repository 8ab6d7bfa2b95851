"""The logic that CSV files and sheets share: finding the header, and turning the records under it into chunks.

The header is not always the first record, because people put titles and notes above their tables.

A block of regular records is transposed into columns in one go. Any other block is converted row by row, which is
slower. Where both ways apply, they give the same rows.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from bulkgen.errors import JobError
from bulkgen.io.cells import UnsavedFormula, format_value
from bulkgen.io.chunks import (
    MAX_COLUMNS,
    MAX_SHORT_ROWS,
    ROW_TOO_WIDE,
    ColumnChunk,
    DictChunk,
    ReadNotes,
    ReadOptions,
    RowChunk,
)
from bulkgen.io.columns import normalize_name
from bulkgen.io.footers import FooterFilter
from bulkgen.io.record_blocks import Record, RecordBlock, count_chars, empty_to_none, has_value
from bulkgen.io.spellings import has_decimal_commas, mark_if_ambiguous
from bulkgen.records import Json

# The header is looked for among this many records, or among as many as hold this much text.
SAMPLE_RECORDS = 40
SAMPLE_CHARS = 4 << 20
# A longer cell is never compared with the names that the job uses, because normalizing it would be slow.
MAX_HEADING_LENGTH = 10_000
# A failed row keeps only this many cells beyond the header, because each becomes a column of the whole output.
MAX_EXTRA_CELLS = 20
MAX_NAME_LENGTH = 60
NOT_A_NAME = re.compile(
    r"^[-+]?\d[\d\s.,:/T-]*$"  # a number, a date or a time
    r"|[:!]$"  # a caption
    r"|\s\S+\s.*[.?]$"  # a sentence of three words or more
)


class Header(NamedTuple):
    """A table's header. `width` counts its empty cells too, and `names` maps a cell's index to its column's name."""

    line_number: int
    width: int
    names: dict[int, str]
    cells: list[Any]


def build_chunks(
    blocks: Iterator[RecordBlock],
    options: ReadOptions,
    *,
    is_sheet: bool,
    fill_cells: Callable[[RecordBlock], None] | None = None,
) -> Iterator[RowChunk]:
    """Find the header, and yield the rows under it.

    In a text file, a row fails if it has a value beyond the width of the header, or if the file is cut off inside it.
    In a sheet, it fails if an expected column has a formula with no saved value.

    `fill_cells` may add cells to the records of a block. It sees only the rows of the table, so it cannot turn a title,
    a blank record or a footer into a row.
    """
    nonblank_blocks = (block for block in map(RecordBlock.drop_blank_records, blocks) if block.line_numbers)
    sampled_blocks, sample = _read_sample(nonblank_blocks)
    header = _read_header(sample, options.expected_columns)
    if header is None:
        return

    headings = [
        (format_value(cell), header.names.get(index) or _default_name(index)) for index, cell in enumerate(header.cells)
    ]
    notes = options.notes or ReadNotes()
    titles = [record.cells for record in sample if record.line_number < header.line_number]
    first_blocks = (block.after_line(header.line_number) for block in sampled_blocks)
    body: Iterable[RecordBlock] = (block for block in chain(first_blocks, nonblank_blocks) if block.line_numbers)
    if not options.keeps_footers:
        body = FooterFilter(header.cells, titles, notes).filter(body)
    expected = {index for index, name in header.names.items() if count_expected([name], options.expected_columns)}
    # Only planning, which takes notes, calculates with the cells. Other commands copy them.
    dots_may_group = options.notes is not None and has_decimal_commas(record.cells for record in sample)
    has_short_rows = False
    for block in body:
        if is_sheet:
            block = _reject_unsaved_formulas(block, expected)
        else:
            # Some programs leave off the empty cells at the end of every row.
            has_short_rows = has_short_rows or min(map(len, block.cells[:-1]), default=header.width) < header.width
            _reject_cut_off_record(block, header, notes, has_short_rows=has_short_rows)
            _note_short_rows(block, header, notes)
        if dots_may_group:
            block.cells[:] = [list(map(mark_if_ambiguous, cells)) for cells in block.cells]
        if fill_cells:
            fill_cells(block)
        if not block.line_numbers:
            continue
        chunk = _build_column_chunk(block, header)
        if chunk is None:
            chunk = _build_dict_chunk(block, header, reject_extra_cells=not is_sheet)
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


def looks_like_name(cell: object) -> bool:
    """Return whether a cell could be the name of a column, rather than a number, a date or a sentence."""
    return isinstance(cell, str) and len(cell) <= MAX_NAME_LENGTH and not NOT_A_NAME.search(cell.strip())


def count_expected(cells: Sequence[Any], expected_columns: Iterable[str]) -> int:
    """Return how many of the expected column names are among the cells."""
    names = {normalize_name(cell) for cell in cells if isinstance(cell, str) and len(cell) <= MAX_HEADING_LENGTH}
    return len(names.intersection(map(normalize_name, expected_columns)))


def _read_sample(blocks: Iterator[RecordBlock]) -> tuple[list[RecordBlock], list[Record]]:
    """Read the records among which the header is looked for, and return them with the blocks that they are in."""
    sampled_blocks = []
    sample = []
    size = 0
    for block in blocks:
        sampled_blocks.append(block)
        for record in block.records():
            sample.append(record)
            size += count_chars(record.cells)
            if len(sample) == SAMPLE_RECORDS or size > SAMPLE_CHARS:
                return sampled_blocks, sample
    return sampled_blocks, sample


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


def _reject_unsaved_formulas(block: RecordBlock, expected: set[int]) -> RecordBlock:
    """Fail the rows that have an unsaved formula in one of the `expected` columns, which are given by index.

    Formulas are often filled down beyond the last row, so a record is dropped if it has only formulas that no
    row needs.
    """
    if UnsavedFormula not in map(type, chain.from_iterable(block.cells)):
        return block
    is_row = []
    for line_number, cells in zip(block.line_numbers, block.cells, strict=True):
        for index, cell in enumerate(cells):
            if index in expected and isinstance(cell, UnsavedFormula):
                block.problems.setdefault(line_number, cell.problem)
                cells[index] = None  # Otherwise the formula's text could become the row's id or group.
        has_data = any(has_value(cell) and not isinstance(cell, UnsavedFormula) for cell in cells)
        is_row.append(has_data or not expected or line_number in block.problems)
    return block.filter(is_row)


def _reject_cut_off_record(block: RecordBlock, header: Header, notes: ReadNotes, *, has_short_rows: bool) -> None:
    """Fail the block's last record if the file stops partway through it.

    A cut in the last cell looks like a missing line ending, so that cell is only noted, for the guard to examine.
    """
    line_number = block.line_numbers[-1]
    cells = block.cells[-1]
    if line_number != block.unterminated_line:
        return
    if line_number in block.problems:
        notes.cut_off_line = line_number
    elif len(cells) <= max(header.names, default=0) and not has_short_rows:
        notes.cut_off_line = line_number
        block.problems[line_number] = (
            f"the file seems to be cut off, because it ends after {len(cells)} of this row's {header.width} cells. "
            "If it is whole, end it with a line break"
        )
    elif name := header.names.get(len(cells) - 1):
        notes.final_cells.append((name, cells[-1]))


def _note_short_rows(block: RecordBlock, header: Header, notes: ReadNotes) -> None:
    """Note the rows that stop before the last named column, for the guard to compare with what they held before."""
    width = max(header.names, default=0) + 1
    if len(notes.short_rows) == MAX_SHORT_ROWS or min(map(len, block.cells)) >= width:
        return
    for line_number, cells in zip(block.line_numbers, block.cells, strict=True):
        if len(cells) < width and line_number not in block.problems and len(notes.short_rows) < MAX_SHORT_ROWS:
            notes.short_rows.append({name: cells[index] for index, name in header.names.items() if index < len(cells)})


def _build_column_chunk(block: RecordBlock, header: Header) -> RowChunk | None:
    """Transpose a block. Return None unless all its records are usable, as wide as the header, and have equal keys."""
    if block.problems or not header.names or set(map(len, block.cells)) != {header.width}:
        return None
    transposed = list(zip(*block.cells, strict=True))
    columns = {name: empty_to_none(transposed[index]) for index, name in header.names.items()}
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
