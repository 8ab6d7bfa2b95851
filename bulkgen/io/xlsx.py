"""One sheet of an Excel workbook, with the values that its formulas last had."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from pathlib import Path
from string import digits
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, ParseError
from zipfile import BadZipFile, ZipFile

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.cell import column_index_from_string
from openpyxl.utils.datetime import from_excel, from_ISO8601

from bulkgen.errors import JobError, suggest
from bulkgen.io.chunks import MAX_ROW_BYTES, TOO_LONG, ReadOptions, RowChunk, chunk_by_size
from bulkgen.io.columns import find_column
from bulkgen.io.table import Block, Record, is_filled, table_chunks
from bulkgen.io.workbook import GENERAL, Sheet, Workbook, text_in, unescaped

# What a cell takes in a list, even an empty one.
CELL_BYTES = 8
# zipfile raises RuntimeError for a password, or a way of packing that it lacks.
DAMAGE = (BadZipFile, ParseError, LookupError, ValueError, OverflowError, RuntimeError)


def read_xlsx(path: Path, layout: ReadOptions) -> Iterator[RowChunk]:
    try:
        with ZipFile(path) as archive:
            book = Workbook(archive)
            sheet = _sheet(book, layout.sheet)
            merges = Merges(book.chunks(sheet.part))
            yield from table_chunks(_blocks(book, sheet), layout.expected, ragged_is_wrong=False, fill=merges.fill)
    except DAMAGE as error:
        raise JobError(f"{path} is not a readable workbook ({error}). Save it as xlsx, with no password.") from None


def _sheet(book: Workbook, wanted: str | None) -> Sheet:
    """The named sheet, or else the first visible one that holds anything."""
    if not book.sheets:
        raise ValueError("it has no sheet of cells")
    if wanted is None:
        shown = (sheet for sheet in book.sheets if sheet.is_visible)
        return next((sheet for sheet in shown if _holds_anything(book, sheet)), book.sheets[0])
    sheets = {sheet.title: sheet for sheet in book.sheets}
    if (title := find_column(wanted, sheets)) is None:
        raise JobError(f'The workbook has no sheet "{wanted}". {suggest(wanted, sheets)}')
    return sheets[title]


def _holds_anything(book: Workbook, sheet: Sheet) -> bool:
    return any(record.problem or any(map(is_filled, record.cells)) for record in _records(book, sheet))


def _blocks(book: Workbook, sheet: Sheet) -> Iterator[Block]:
    for group in chunk_by_size(_records(book, sheet), lambda record: _size(record.cells)):
        problems = {record.line: record.problem for record in group if record.problem}
        yield Block([record.line for record in group], [record.cells for record in group], problems)


def _records(book: Workbook, sheet: Sheet) -> Iterator[Record]:
    """The size that a sheet states is not looked at, since some programs state a wrong one."""
    reader, line = CellReader(book), 0
    for row in book.elements(sheet.part, "row"):
        line = max(line + 1, int(float(row.get("r") or 0)))
        cells = _cells(row, reader)
        yield Record(line, cells, None) if _size(cells) <= MAX_ROW_BYTES else Record(line, [], TOO_LONG)


class Style(NamedTuple):
    is_date: bool
    is_duration: bool
    shows_hours: bool
    # 0 unless the format is all zeros.
    padded_digits: int

    @classmethod
    def of(cls, code: str) -> "Style":
        padded_digits = len(code) if ZERO_PADDED.fullmatch(code) else 0
        return cls(is_date_format(code), is_timedelta_format(code), "h" in code.lower(), padded_digits)


class CellReader:
    def __init__(self, book: Workbook) -> None:
        self._book = book
        self._styles = {str(number): Style.of(code) for number, code in enumerate(book.number_formats)}

    def value(self, cell: Element) -> Any:
        """None for an empty cell, and for an error such as #N/A."""
        kind = cell.get("t", "n")
        if kind == "inlineStr" and (inline := cell.find("is")) is not None:
            return text_in(inline) or None
        stored = cell.findtext("v")
        if not stored or kind == "e":
            return None
        if kind == "s":
            return self._book.shared_texts[int(stored)] or None
        if kind == "b":
            return stored.strip().lower() in ("1", "true")
        style = self._styles.get(cell.get("s", "0"), PLAIN)
        if kind == "d":
            return _as_shown(_moment(stored), style)
        return self._number(stored, style) if kind == "n" else unescaped(stored)

    def _number(self, stored: str, style: Style) -> Any:
        try:
            number = int(stored) if stored.strip().lstrip("+-").isdigit() else float(stored)
        except ValueError:  # some programs leave the type off a text
            return unescaped(stored)
        if style.is_date:
            with suppress(OverflowError, ValueError):  # beyond the calendar, it can only be a number
                return _as_shown(from_excel(number, self._book.epoch, style.is_duration), style)
        if isinstance(number, float) and not number.is_integer():
            number = float(f"{number:.{SHOWN_DIGITS}g}")
        if style.padded_digits and number % 1 == 0:
            return f"{int(number):0{style.padded_digits}d}"  # the sheet shows 007, and so the user means that
        return number


def _cells(row: Element, reader: CellReader) -> list[Any]:
    cells: list[Any] = []
    column = 0
    for cell in row.findall("c"):
        address = cell.get("r")
        column = column_index_from_string(address.rstrip(digits)) if address else column + 1
        if column > len(cells):
            cells.extend([None] * (column - len(cells)))
        cells[column - 1] = reader.value(cell)
    return cells


def _size(cells: list[Any]) -> int:
    return CELL_BYTES * len(cells) + sum(len(cell) for cell in cells if isinstance(cell, str))


# Gives the value of a cell that is merged downwards to each row that it spans.


# Merges are listed after the rows. Parsing the sheet once more to reach them would double the time.
MERGE = re.compile(rb"""mergeCell\s[^<>]*?ref=["'](?P<column>[A-Z]+)(?P<top>\d+):[A-Z]+(?P<bottom>\d+)["']""")
LONGEST_MERGE_BYTES = 200


class Span(NamedTuple):
    last_line: int
    value: Any


class Merges:
    def __init__(self, sheet_xml: Iterable[bytes]) -> None:
        # The last line of each merge, by its first line and then its cell's place.
        self._last_lines: dict[int, dict[int, int]] = defaultdict(dict)
        self._open: dict[int, Span] = {}
        text = b""
        for chunk in sheet_xml:
            text = text[-LONGEST_MERGE_BYTES:] + chunk
            for merge in MERGE.finditer(text):
                top, bottom = int(merge["top"]), int(merge["bottom"])
                if bottom > top:
                    self._last_lines[top][column_index_from_string(merge["column"].decode()) - 1] = bottom

    def fill(self, block: Block) -> None:
        """Takes the blocks in order."""
        if not self._last_lines:
            return
        for line, cells in zip(block.lines, block.cells, strict=True):
            self._open = {place: span for place, span in self._open.items() if span.last_line >= line}
            for place, span in self._open.items():
                cells.extend([None] * (place + 1 - len(cells)))
                if cells[place] is None:
                    cells[place] = span.value
            for place, last_line in self._last_lines.get(line, {}).items():
                if place < len(cells):
                    self._open[place] = Span(last_line, cells[place])


# The value of a workbook's cell, from what is stored and the cell's number format.


ZERO_PADDED = re.compile("00+")
# A spreadsheet stores 17 digits, and shows or saves as CSV no more than these.
SHOWN_DIGITS = 15
# Strict Open XML may spell 10:30 as 10:29:59.99999999979.
ALMOST_A_SECOND = re.compile(r"\.999[5-9]")


PLAIN = Style.of(GENERAL)


def _moment(stored: str) -> Any:
    moment: Any = from_ISO8601(stored)
    if ALMOST_A_SECOND.search(stored):
        rest = timedelta(milliseconds=1)
        if isinstance(moment, time):
            return (datetime.combine(date.min, moment) + rest).time()
        with suppress(OverflowError):
            return moment + rest
    return moment


def _as_shown(moment: Any, style: Style) -> Any:
    is_day = isinstance(moment, datetime) and moment.time() == time() and not style.shows_hours
    return moment.date() if is_day else moment
