"""CSV and TSV. Every cell is text, exactly as written."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from bulkgen.errors import JobError
from bulkgen.inputs.batch import MAX_ROW_BYTES, TOO_LONG, Batch, Layout, is_full
from bulkgen.inputs.header import count_expected, find_header, is_filled, is_label
from bulkgen.inputs.lines import line_groups, read_lines
from bulkgen.inputs.table import Block, table_batches

DELIMITERS = ",;\t|"
# Stands in for a separator where the file has one column, whose text may hold any of the real ones.
NO_DELIMITER = "\x1f"
SAMPLE_LINES = 100
SAMPLE_LINE_CHARS = 65536
# A real separator must fit this share of the rows to be preferred to reading the file as one column.
ONE_COLUMN_SHARE = 0.5


class Spelling(NamedTuple):
    delimiter: str
    # Spaces after a separator are not part of the values.
    is_spaced: bool

    def parse(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.is_spaced, strict=True)

    def parse_all(self, lines: list[str]) -> list[list[str]]:
        if self.is_spaced or '"' in "".join(lines):
            return list(self.parse(lines))
        delimiter = self.delimiter
        return [line.rstrip("\r\n").split(delimiter) for line in lines]  # quicker, and enough without quotes


class Merit(NamedTuple):
    """How well a separator suits a file. An earlier field outweighs all later ones."""

    expected_names: int = 0
    is_plausible: bool = False
    # Of the rows, to one decimal so that a few odd ones decide nothing.
    fitting_share: float = 0.0
    names: int = 0


def read_delimited(path: Path, layout: Layout) -> Iterator[Batch]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = read_lines(path, layout.encoding, "strict")
    sample = list(islice(lines, SAMPLE_LINES))
    spelling = _spelling_of([line[:SAMPLE_LINE_CHARS] for line in sample if line], layout)
    return table_batches(_blocks(chain(sample, lines), spelling), layout.expected, ragged_is_wrong=True)


def _spelling_of(sample: list[str], layout: Layout) -> Spelling:
    candidates = (*DELIMITERS, NO_DELIMITER)
    delimiter = layout.delimiter or max(candidates, key=lambda each: _merit(each, sample, layout.expected))
    rows = _filled_rows(sample, delimiter)
    header = rows[find_header(rows, layout.expected)] if rows else []
    return Spelling(delimiter, is_spaced=any(name.startswith(" ") for name in header[1:]))


def _merit(delimiter: str, sample: list[str], expected: tuple[str, ...]) -> Merit:
    rows = _filled_rows(sample, delimiter)
    if not rows:
        return Merit()
    place = find_header(rows, expected)
    header, *body = rows[place:]
    names = list(filter(is_filled, header))
    if len(header) > 1:
        fitting = [cells for cells in (header, *body) if 1 < len(cells) <= len(header)]
        share = round(len(fitting) / (1 + len(body)), 1)
    else:
        share = ONE_COLUMN_SHARE if delimiter == NO_DELIMITER else 0.0
    # A header far down the file, or made of sentences, is more likely a one-column file's text.
    is_plausible = len(header) == 1 or place == 0 or (bool(body) and all(map(is_label, names)))
    return Merit(count_expected(header, expected), is_plausible, share, len(names))


def _filled_rows(sample: list[str], delimiter: str) -> list[list[str]]:
    return [cells for cells in csv.reader(sample, delimiter=delimiter) if any(map(is_filled, cells))]


def _blocks(lines: Iterator[str | None], spelling: Spelling) -> Iterator[Block]:
    first_line = 1
    for group in line_groups(lines):
        block = _parse_at_once(group, first_line, spelling)
        if block:
            first_line += len(group)
        else:
            # The group may end inside a quoted cell, so the parser may go on into the lines after it.
            parser = CarefulParser(chain(group, lines), first_line, spelling)
            block = parser.block(at_least_lines=len(group))
            first_line = parser.next_line
        yield block


def _parse_at_once(group: list[str | None], first_line: int, spelling: Spelling) -> Block | None:
    """None unless each line is one well-formed record."""
    try:
        cells = spelling.parse_all(list(filter(None, group)))
    except csv.Error:
        return None
    if len(cells) != len(group):
        return None
    return Block(list(range(first_line, first_line + len(group))), cells)


class CarefulParser:
    """Knows which lines each record came from, and so copes with long lines, stray quotes and line breaks in cells."""

    def __init__(self, lines: Iterable[str | None], first_line: int, spelling: Spelling) -> None:
        self.next_line = first_line
        self._lines, self._dialect = lines, spelling

    def block(self, at_least_lines: int) -> Block:
        block, size, end = Block(), 0, self.next_line + at_least_lines
        taken: list[str | None] = []
        records = self._dialect.parse(_noting(self._lines, taken))
        while self.next_line < end or not is_full(len(block.lines), size):
            taken.clear()
            cells = self._next_cells(records, taken)
            if cells is None:
                break
            if None in taken:
                cells = []
                block.problems[self.next_line] = TOO_LONG
            block.lines.append(self.next_line)
            block.cells.append(cells)
            size += sum(map(len, cells))
            self.next_line += len(taken)
        return block

    def _next_cells(self, records: Iterator[list[str]], taken: list[str | None]) -> list[str] | None:
        delimiter = self._dialect.delimiter
        try:
            cells = next(records, None)
        except csv.Error:
            if len(taken) > 1:
                raise _open_quote(self.next_line) from None
            return (taken[0] or "").rstrip("\r\n").split(delimiter)  # the quotes are text, as in: "Peace" rose
        if cells and len(taken) > 1 and delimiter == "\t" and _each_is_a_row(taken, len(cells)):
            raise _open_quote(self.next_line)
        return cells


def _noting(lines: Iterable[str | None], taken: list[str | None]) -> Iterator[str]:
    """Adds each line to `taken` as it is read. One above the limit reads as empty."""
    for line in lines:
        taken.append(line)
        yield line or "\n"


def _each_is_a_row(lines: list[str | None], width: int) -> bool:
    """Many TSV writers quote nothing, so a quote in their text can join whole rows into one."""
    return width > 1 and all(line is not None and line.count("\t") == width - 1 for line in lines)


def _open_quote(line: int) -> JobError:
    return JobError(f'A quote on line {line} of the input would swallow the rows after it. Close it, or write "".')
