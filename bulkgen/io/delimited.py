"""CSV and TSV. Every cell is text, exactly as written."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from bulkgen.errors import JobError
from bulkgen.io.chunks import MAX_ROW_BYTES, TOO_LONG, ReadOptions, RowChunk, is_full
from bulkgen.io.table import Block, count_expected, find_header, is_filled, is_label, table_chunks
from bulkgen.io.text_files import line_groups, read_lines

DELIMITERS = ",;\t|"
# Stands in for a separator where the file has one column, whose text may hold any of the real ones.
NO_DELIMITER = "\x1f"
SAMPLE_LINES = 100
SAMPLE_LINE_CHARS = 65536
# A real separator must fit this share of the rows to be preferred to reading the file as one column.
ONE_COLUMN_SHARE = 0.5


class Merit(NamedTuple):
    """How well a separator suits a file. An earlier field outweighs all later ones."""

    expected_names: int = 0
    is_plausible: bool = False
    # Of the rows, to one decimal so that a few odd ones decide nothing.
    fitting_share: float = 0.0
    names: int = 0


def read_delimited(path: Path, layout: ReadOptions) -> Iterator[RowChunk]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = read_lines(path, layout.encoding, "strict")
    sample = list(islice(lines, SAMPLE_LINES))
    spelling = _spelling_of([line[:SAMPLE_LINE_CHARS] for line in sample if line], layout)
    for batch in table_chunks(_blocks(chain(sample, lines), spelling), layout.expected, ragged_is_wrong=True):
        batch.delimiter = None if spelling.delimiter == NO_DELIMITER else spelling.delimiter
        yield batch


class Spelling(NamedTuple):
    delimiter: str
    # Spaces after a separator are not part of the values.
    is_spaced: bool
    # The header's, in cells.
    width: int

    def parse(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.is_spaced, strict=True)

    def parse_all(self, lines: list[str]) -> list[list[str]]:
        """Raises csv.Error for what needs `CarefulParser`."""
        text = "".join(lines)
        if ESCAPED_QUOTE in text:
            raise csv.Error("a backslash may stand for a second quote")
        if self.is_spaced or '"' in text:
            return list(self.parse(lines))
        delimiter = self.delimiter
        return [line.rstrip("\r\n").split(delimiter) for line in lines]  # quicker, and enough without quotes


def _spelling_of(sample: list[str], layout: ReadOptions) -> Spelling:
    candidates = (*DELIMITERS, NO_DELIMITER)
    delimiter = layout.delimiter or max(candidates, key=lambda each: _merit(each, sample, layout.expected))
    rows = _filled_rows(sample, delimiter)
    header = rows[find_header(rows, layout.expected)] if rows else []
    return Spelling(delimiter, is_spaced=any(name.startswith(" ") for name in header[1:]), width=len(header))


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
            yield block
            continue
        # The group may end inside a quoted cell, so the parser may go on into the lines after it.
        parser = CarefulParser(chain(group, lines), first_line, spelling)
        yield parser.block(at_least_lines=len(group))
        while parser.has_lines_ahead:
            yield parser.block(at_least_lines=1)
        first_line = parser.next_line


def _parse_at_once(group: list[str | None], first_line: int, spelling: Spelling) -> Block | None:
    """None unless each line is one well-formed record."""
    try:
        cells = spelling.parse_all(list(filter(None, group)))
    except csv.Error:
        return None
    if len(cells) != len(group):
        return None
    return Block(list(range(first_line, first_line + len(group))), cells)


# Turns lines of CSV or TSV into records, where not every writer keeps the rules for quotes.


# How PHP, MySQL and Spark write a quote inside a quoted cell.
ESCAPED_QUOTE = '\\"'
ESCAPE = re.compile(r'\\[\\"]')
QUOTED_CELL = r'"(?:[^"]++|"")*+"'


class Quoting(NamedTuple):
    """One way to read the next record."""

    # None for a line above the limit.
    lines: list[str | None]
    # None if its quotes do not pair up.
    cells: list[str] | None


class CarefulParser:
    """Knows which lines each record came from, and so copes with long lines, stray quotes and line breaks in cells."""

    def __init__(self, lines: Iterable[str | None], first_line: int, spelling: Spelling) -> None:
        self.next_line = first_line
        self._lines, self._spelling = iter(lines), spelling
        # Lines that were read for a record, and turned out to come after it.
        self._ahead: deque[str | None] = deque()
        separator, padding = re.escape(spelling.delimiter), " *" if spelling.is_spaced else ""
        cell = rf'(?:{padding}{QUOTED_CELL}|[^"{separator}\r\n]*+)'
        self._well_formed = re.compile(rf"{cell}(?:{separator}{cell})*+[\r\n]*")
        self._any_cell = re.compile(
            rf"{separator}{padding}(?:(?P<quoted>{QUOTED_CELL})(?={separator}|$)|(?P<bare>[^{separator}]*))"
        )

    @property
    def has_lines_ahead(self) -> bool:
        return bool(self._ahead)

    def block(self, at_least_lines: int) -> Block:
        block, size, end = Block(), 0, self.next_line + at_least_lines
        while self.next_line < end or not is_full(len(block.lines), size):
            lines, cells = self._next_record()
            if not lines:
                break
            if None in lines:
                cells = None
                block.problems[self.next_line] = TOO_LONG
            block.lines.append(self.next_line)
            block.cells.append(cells or [])
            size += sum(map(len, cells or ()))
            self.next_line += len(lines)
        return block

    def _next_record(self) -> Quoting:
        reading = self._read(escapes=False)
        if ESCAPED_QUOTE in _text_of(reading) and not self._well_formed.fullmatch(_text_of(reading)):
            self._put_back(reading.lines)
            escaped = self._read(escapes=True)
            if self._well_formed.fullmatch(_with_doubled_quotes(_text_of(escaped))):
                return escaped
            self._put_back(escaped.lines)
            reading = self._read(escapes=False)
        if len(reading.lines) > 1:
            return self._across_lines(reading)
        return self._first_line_alone(reading) if reading.lines and reading.cells is None else reading

    def _across_lines(self, reading: Quoting) -> Quoting:
        """Many TSV writers quote nothing, so a quote in their text can join whole rows into one."""
        filled = [line for line in reading.lines if line and line.strip("\r\n")]
        if reading.cells is None:
            if self._are_tsv_rows(filled[:2]):
                return self._first_line_alone(reading)
        elif not self._are_tsv_rows(filled):
            return reading
        elif len(reading.cells) != self._spelling.width:
            return self._first_line_alone(reading)
        raise JobError(
            f'A quote on line {self.next_line} of the input would swallow the rows after it. Close it, or write "".'
        )

    def _are_tsv_rows(self, lines: list[str]) -> bool:
        tabs = self._spelling.width - 1
        return self._spelling.delimiter == "\t" and tabs > 0 and all(line.count("\t") == tabs for line in lines)

    def _first_line_alone(self, reading: Quoting) -> Quoting:
        """Quotes that do not enclose a cell are text, as in: "Peace" rose. In a TSV, all on that line are."""
        first, *rest = reading.lines
        self._put_back(rest)
        text = (first or "").rstrip("\r\n")
        if self._spelling.delimiter == "\t":
            return Quoting([first], text.split("\t"))
        found = self._any_cell.finditer(self._spelling.delimiter + text)
        return Quoting([first], [_unquoted(cell["quoted"]) if cell["quoted"] else cell["bare"] for cell in found])

    def _read(self, *, escapes: bool) -> Quoting:
        taken: list[str | None] = []
        lines = self._noting(taken)
        try:
            cells = next(self._spelling.parse(map(_with_doubled_quotes, lines) if escapes else lines), None)
        except csv.Error:
            cells = None
        return Quoting(taken, cells)

    def _noting(self, taken: list[str | None]) -> Iterator[str]:
        """Adds each line to `taken` as it is read. One above the limit reads as empty."""
        while self._ahead:
            taken.append(line := self._ahead.popleft())
            yield line or "\n"
        for line in self._lines:
            taken.append(line)
            yield line or "\n"

    def _put_back(self, lines: list[str | None]) -> None:
        self._ahead.extendleft(reversed(lines))


def _text_of(reading: Quoting) -> str:
    return "".join(filter(None, reading.lines))


def _with_doubled_quotes(text: str) -> str:
    return ESCAPE.sub(lambda escape: '""' if escape[0] == ESCAPED_QUOTE else escape[0], text)


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"')
