"""Turns the records of a CSV file or a sheet into batches, naming each cell by the header.

A block of regular records is turned into columns at once. Any other block is named row by row.
Where both ways apply, they give the same rows.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, islice
from typing import Any, NamedTuple

from bulkgen.errors import JobError
from bulkgen.io.cells import printed
from bulkgen.io.chunks import MAX_COLUMNS, TOO_WIDE, ColumnChunk, DictChunk, RowChunk
from bulkgen.io.columns import normalize_name
from bulkgen.records import Json

SAMPLE_RECORDS = 40
# Of a row that fails. Each becomes a column of the whole output.
MAX_STRAY_CELLS_KEPT = 20


class Record(NamedTuple):
    line: int
    # None for an empty cell.
    cells: list[Any]
    problem: str | None


@dataclass
class Block:
    """About a batch of records, held as parallel lists because an object for each would be slow."""

    lines: list[int] = field(default_factory=list)
    # The cells of each record. An empty cell is None or "".
    cells: list[list[Any]] = field(default_factory=list)
    # Why a record cannot be used, by its line.
    problems: dict[int, str] = field(default_factory=dict)

    def records(self) -> Iterator[Record]:
        for line, cells in zip(self.lines, self.cells, strict=True):
            yield Record(line, _empty_as_none(cells), self.problems.get(line))

    def without_blanks(self) -> "Block":
        # Text in every first cell settles it, and is much quicker to look for.
        if all(cells and isinstance(cells[0], str) and cells[0].strip() for cells in self.cells):
            return self
        records = zip(self.lines, self.cells, strict=True)
        return self._only([line in self.problems or any(map(is_filled, cells)) for line, cells in records])

    def below(self, line: int) -> "Block":
        return self._only([own > line for own in self.lines])

    def _only(self, keep: list[bool]) -> "Block":
        lines = list(compress(self.lines, keep))
        problems = {line: self.problems[line] for line in lines if line in self.problems}
        return Block(lines, list(compress(self.cells, keep)), problems)


class Header(NamedTuple):
    line: int
    # In cells, with or without a name.
    width: int
    # By the cell's place, from 0.
    names: dict[int, str]
    cells: list[Any]


def table_chunks(
    blocks: Iterator[Block],
    expected: Sequence[str],
    *,
    ragged_is_wrong: bool,
    fill: Callable[[Block], None] | None = None,
) -> Iterator[RowChunk]:
    """The rows under the header. With `ragged_is_wrong`, a cell beyond the header's width fails its row.

    `fill` may add cells to those rows. It never sees a title, the header or a blank row, and so makes no row of one.
    """
    filled = (block for block in map(Block.without_blanks, blocks) if block.lines)
    opening: list[Block] = []
    sample: list[Record] = []
    while len(sample) < SAMPLE_RECORDS and (block := next(filled, None)):
        opening.append(block)
        sample += islice(block.records(), SAMPLE_RECORDS - len(sample))
    header = _header_among(sample, expected)
    if header is None:
        return
    headings = [(printed(cell), header.names.get(at) or _stand_in_name(at)) for at, cell in enumerate(header.cells)]
    for block in chain((each.below(header.line) for each in opening), filled):
        if fill:
            fill(block)
        if block.lines:
            batch = _by_column(block, header) or _by_row(block, header, ragged_is_wrong=ragged_is_wrong)
            batch.headings = headings
            yield batch


def _header_among(sample: list[Record], expected: Sequence[str]) -> Header | None:
    readable = [record for record in sample if not record.problem]
    if not readable:
        return None
    first, found = sample[0], readable[find_header([record.cells for record in readable], expected)]
    if first.problem and not count_expected(found.cells, expected):
        raise JobError(f"Line {first.line} of the input may be its header, and {first.problem}.")
    return Header(found.line, len(found.cells), column_names(found.cells, expected), found.cells)


def _by_column(block: Block, header: Header) -> RowChunk | None:
    """None unless every record is usable, is as wide as the header, and would have the same keys."""
    if block.problems or not header.names or set(map(len, block.cells)) != {header.width}:
        return None
    by_place = list(zip(*block.cells, strict=True))
    columns = {name: _empty_as_none(by_place[place]) for place, name in header.names.items()}
    for place, cells in enumerate(by_place):
        if place in header.names or not any(map(is_filled, cells)):
            continue
        if _stand_in_name(place) in columns or not all(map(is_filled, cells)):
            return None
        columns[_stand_in_name(place)] = list(cells)
    return ColumnChunk(block.lines, columns)


def _by_row(block: Block, header: Header, *, ragged_is_wrong: bool) -> RowChunk:
    problems, rows = dict(block.problems), []
    for line, cells in zip(block.lines, block.cells, strict=True):
        if len(cells) > header.width and any(map(is_filled, cells[header.width :])):
            if ragged_is_wrong:
                problems[line] = (
                    f"it has {len(cells)} cells under a header of {header.width}. Quote text that holds the separator"
                )
            elif len(list(filter(is_filled, cells))) > MAX_COLUMNS:
                problems[line] = TOO_WIDE
        rows.append(_named(cells[: header.width + MAX_STRAY_CELLS_KEPT] if line in problems else cells, header.names))
    return DictChunk(block.lines, rows, dict(sorted(problems.items())))


def _named(cells: list[Any], names: dict[int, str]) -> Json:
    """A row has every named column, and an unnamed one only where it has a value there."""
    row = dict.fromkeys(names.values())
    for place, cell in enumerate(cells):
        if place in names:
            if cell is not None and cell != "":
                row[names[place]] = cell
        elif is_filled(cell):
            row[_stand_in_name(place)] = cell
    return row


def _stand_in_name(place: int) -> str:
    return f"column_{place + 1}"


def _empty_as_none(cells: Sequence[Any]) -> list[Any]:
    return list(cells) if all(cells) else [None if cell == "" else cell for cell in cells]


# Finds a table's header among its first rows, and makes column names of it.


LONGEST_LABEL = 60
NOT_A_LABEL = re.compile(
    r"^[-+]?\d[\d\s.,:/T-]*$"  # a number, a date or a time
    r"|[:!]$"  # a caption
    r"|\s\S+\s.*[.?]$"  # a sentence of three words or more
)


def is_filled(cell: object) -> bool:
    return cell is not None and not (isinstance(cell, str) and not cell.strip())


def count_expected(cells: Sequence[Any], expected: Iterable[str]) -> int:
    """How many of the expected names are among the cells."""
    return len(
        {normalize_name(cell) for cell in cells if isinstance(cell, str)} & {normalize_name(name) for name in expected}
    )


def is_label(cell: object) -> bool:
    """Whether a cell could be a column's name, and not a number, a date or a sentence."""
    return isinstance(cell, str) and len(cell) <= LONGEST_LABEL and not NOT_A_LABEL.search(cell.strip())


def find_header(rows: Sequence[Sequence[Any]], expected: Sequence[str]) -> int:
    """The place of the first row that spans the table. Names that the job uses settle what shape alone cannot."""
    filled = [list(filter(is_filled, cells)) for cells in rows]
    is_title = [_is_title(cells, filled[place + 1 :]) for place, cells in enumerate(rows)]
    known = [count_expected(cells, expected) for cells in rows]
    by_shape = is_title.index(False)
    by_names = max(range(len(rows)), key=lambda place: (known[place], not is_title[place], -place))
    if known[by_names] == 1:
        # One word in a later row may be data that happens to spell a column's name.
        width = len(filled[by_shape])
        is_convincing = by_names < by_shape or len(filled[by_names]) > width or width == 1
        return by_names if is_convincing else by_shape
    return by_names if known[by_names] else by_shape


def _is_title(cells: Sequence[Any], filled_below: list[list[Any]]) -> bool:
    """Whether a row stands above the table, judged by the filled cells of each row below it."""
    own = list(filter(is_filled, cells))
    wider = [row for row in filled_below if len(row) > len(own)]
    if not wider:
        return False
    labels_follow = all(map(is_label, wider[0]))
    # As in ",name", where pandas leaves its index unnamed.
    may_follow_index = len(cells) <= 2 and not is_filled(cells[0])
    if len(own) == 1 and not may_follow_index:
        many_are_wider = len(wider) > len(filled_below) / 4
        return many_are_wider or (labels_follow and len(cells) > 1)
    is_narrow = len(own) <= len(wider[0]) / 2
    return labels_follow and (is_narrow or not all(map(is_label, own)))


def column_names(header: Sequence[Any], expected: Sequence[str]) -> dict[int, str]:
    """A distinct name for each filled cell, by its place."""
    names: dict[int, str] = {}
    for place, cell in enumerate(header):
        if name := printed(cell).strip():
            if name in names.values() and count_expected([name], expected):
                raise JobError(f'Two columns of the input are named "{name}". Rename one of them.')
            while name in names.values():
                name = f"{name}_{place + 1}"
            names[place] = name
    return names
