"""Turns lines of CSV or TSV into records, where not every writer keeps the rules for quotes."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bulkgen.errors import JobError
from bulkgen.inputs.batch import TOO_LONG, is_full
from bulkgen.inputs.table import Block

# How PHP, MySQL and Spark write a quote inside a quoted cell.
ESCAPED_QUOTE = '\\"'
ESCAPE = re.compile(r'\\[\\"]')
QUOTED_CELL = r'"(?:[^"]++|"")*+"'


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
