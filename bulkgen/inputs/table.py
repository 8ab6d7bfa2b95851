"""Turns the records of a CSV file or a sheet into batches, naming each cell by the header.

A block of regular records is turned into columns at once. Any other block is named row by row.
Where both ways apply, they give the same rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, islice
from typing import Any, NamedTuple

from bulkgen.errors import JobError
from bulkgen.inputs.batch import MAX_COLUMNS, TOO_WIDE, Batch, ColumnBatch, RowBatch
from bulkgen.inputs.cells import printed
from bulkgen.inputs.header import column_names, count_expected, find_header, is_filled
from bulkgen.text import Json

SAMPLE_RECORDS = 40
# Of a row that fails. Each becomes a column of the whole output.
MOST_STRAY_CELLS_KEPT = 20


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


def table_batches(
    blocks: Iterator[Block],
    expected: Sequence[str],
    *,
    ragged_is_wrong: bool,
    fill: Callable[[Block], None] | None = None,
) -> Iterator[Batch]:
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


def _by_column(block: Block, header: Header) -> Batch | None:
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
    return ColumnBatch(block.lines, columns)


def _by_row(block: Block, header: Header, *, ragged_is_wrong: bool) -> Batch:
    problems, rows = dict(block.problems), []
    for line, cells in zip(block.lines, block.cells, strict=True):
        if len(cells) > header.width and any(map(is_filled, cells[header.width :])):
            if ragged_is_wrong:
                problems[line] = (
                    f"it has {len(cells)} cells under a header of {header.width}. Quote text that holds the separator"
                )
            elif len(list(filter(is_filled, cells))) > MAX_COLUMNS:
                problems[line] = TOO_WIDE
        rows.append(_named(cells[: header.width + MOST_STRAY_CELLS_KEPT] if line in problems else cells, header.names))
    return RowBatch(block.lines, rows, dict(sorted(problems.items())))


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
