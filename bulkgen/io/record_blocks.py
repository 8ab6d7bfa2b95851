"""The records of a CSV file or a sheet. A record is a list of cells that have no names yet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple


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
        unterminated_line: The line number of the file's last record, if it is here and has no line ending.
    """

    line_numbers: list[int] = field(default_factory=list)
    cells: list[list[Any]] = field(default_factory=list)
    problems: dict[int, str] = field(default_factory=dict)
    unterminated_line: int | None = None

    def records(self) -> Iterator[Record]:
        for line_number, cells in zip(self.line_numbers, self.cells, strict=True):
            yield Record(line_number, empty_to_none(cells), self.problems.get(line_number))

    def drop_blank_records(self) -> "RecordBlock":
        # Usually every first cell holds text, which is much faster to check than all the cells.
        if all(cells and isinstance(cells[0], str) and cells[0].strip() for cells in self.cells):
            return self
        records = zip(self.line_numbers, self.cells, strict=True)
        return self.filter([number in self.problems or any(map(has_value, cells)) for number, cells in records])

    def after_line(self, line_number: int) -> "RecordBlock":
        return self.filter([number > line_number for number in self.line_numbers])

    def filter(self, mask: list[bool]) -> "RecordBlock":
        line_numbers = list(compress(self.line_numbers, mask))
        problems = {number: self.problems[number] for number in line_numbers if number in self.problems}
        return RecordBlock(line_numbers, list(compress(self.cells, mask)), problems, self.unterminated_line)

    def followed_by(self, other: "RecordBlock") -> "RecordBlock":
        line_numbers = self.line_numbers + other.line_numbers
        problems = self.problems | other.problems
        return RecordBlock(line_numbers, self.cells + other.cells, problems, other.unterminated_line)


def count_chars(cells: Sequence[Any]) -> int:
    return sum(len(cell) for cell in cells if isinstance(cell, str))


def has_value(cell: object) -> bool:
    """Return whether a cell holds anything but whitespace."""
    return cell is not None and not (isinstance(cell, str) and not cell.strip())


def empty_to_none(cells: Sequence[Any]) -> list[Any]:
    if all(cells):
        return list(cells)
    return [None if cell == "" else cell for cell in cells]
