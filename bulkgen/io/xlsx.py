"""The reader for one sheet of an Excel workbook.

A cell gives the value that the user sees, which depends on both what is stored and the cell's number format. A
formula gives the value that it had when the file was saved, or an `UnsavedFormula` if it had none.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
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
from bulkgen.io.cells import ErrorCell, UnsavedFormula
from bulkgen.io.chunks import MAX_ROW_BYTES, ROW_TOO_LONG, ReadOptions, RowChunk, chunk_by_size
from bulkgen.io.columns import find_column
from bulkgen.io.record_blocks import Record, RecordBlock, count_chars, has_value
from bulkgen.io.table import build_chunks
from bulkgen.io.workbook import GENERAL_FORMAT, Sheet, Workbook, extract_text, unescape_text

# Every cell takes this much memory in a list, even an empty one.
CELL_BYTES = 8
# zipfile raises RuntimeError for a password, or for a compression method that it lacks.
UNREADABLE_FILE_ERRORS = (BadZipFile, ParseError, LookupError, ValueError, OverflowError, RuntimeError)
ZERO_PADDED_FORMAT = re.compile("00+")
# A spreadsheet stores 17 significant digits, but it shows only this many, and saves only this many to CSV.
DISPLAYED_DIGITS = 15
# Strict Open XML may store 10:30 as 10:29:59.99999999979.
ALMOST_WHOLE_SECOND = re.compile(r"\.999[5-9]")
# Merged ranges are listed after the rows. They are found with a regular expression, because parsing the whole sheet
# a second time would double the time that it takes to read.
MERGE_TAG = re.compile(rb"""mergeCell\s[^<>]*?ref=["'](?P<column>[A-Z]+)(?P<top>\d+):[A-Z]+(?P<bottom>\d+)["']""")
MAX_MERGE_TAG_BYTES = 200


def read_xlsx(path: Path, options: ReadOptions) -> Iterator[RowChunk]:
    with _open_workbook(path) as workbook:
        sheet = choose_sheet(workbook, options.sheet)
        if options.notes and options.sheet is None:
            options.notes.unread_sheets += [
                other.title for other in workbook.sheets if other.is_visible and other is not sheet
            ]
        merged_cells = MergedCells(workbook.iter_bytes(sheet.part))
        blocks = _read_blocks(workbook, sheet, keeps_errors=options.keeps_errors)
        yield from build_chunks(blocks, options, is_sheet=True, fill_cells=merged_cells.fill)


def list_sheets(path: Path) -> list[str]:
    """Return the titles of a workbook's sheets, in order."""
    with _open_workbook(path) as workbook:
        return [sheet.title for sheet in workbook.sheets]


@contextmanager
def _open_workbook(path: Path) -> Iterator[Workbook]:
    try:
        with ZipFile(path) as archive:
            yield Workbook(archive)
    except UNREADABLE_FILE_ERRORS as error:
        raise JobError(f"{path} is not a readable workbook ({error}). Save it as xlsx, with no password.") from None


class NumberFormat(NamedTuple):
    """What a format code says about a cell's value. `padded_width` is 0 unless the code is all zeros, such as 000."""

    is_date: bool
    is_duration: bool
    shows_hours: bool
    padded_width: int

    @classmethod
    def parse(cls, code: str) -> "NumberFormat":
        return cls(
            is_date=is_date_format(code),
            is_duration=is_timedelta_format(code),
            shows_hours="h" in code.lower(),
            padded_width=len(code) if ZERO_PADDED_FORMAT.fullmatch(code) else 0,
        )


DEFAULT_NUMBER_FORMAT = NumberFormat.parse(GENERAL_FORMAT)


class CellReader:
    """Converts the XML elements of cells to Python values."""

    def __init__(self, workbook: Workbook, *, keeps_errors: bool = False) -> None:
        self._workbook = workbook
        self._keeps_errors = keeps_errors
        self._formats_by_style = {
            str(style_index): NumberFormat.parse(code) for style_index, code in enumerate(workbook.number_formats)
        }

    def read_row(self, row: Element) -> list[Any]:
        """Return the values of a row by column, with None for the cells that the file leaves out."""
        cells: list[Any] = []
        column = 0
        for cell in row.findall("c"):
            address = cell.get("r")
            column = column_index_from_string(address.rstrip(digits)) if address else column + 1
            if column > len(cells):
                cells.extend([None] * (column - len(cells)))
            cells[column - 1] = self._read_cell(cell)
        return cells

    def _read_cell(self, cell: Element) -> Any:
        """Return the cell's value, or None if it is empty or holds an error, such as #N/A, that is not to be kept."""
        cell_type = cell.get("t", "n")
        if cell_type == "inlineStr" and (inline_string := cell.find("is")) is not None:
            return extract_text(inline_string) or None
        raw_value = cell.findtext("v")
        if (not raw_value or raw_value == "0") and (formula := self._read_unsaved_formula(cell, raw_value)):
            return formula
        if not raw_value or (cell_type == "e" and not self._keeps_errors):
            return None
        if cell_type == "e":
            return ErrorCell(raw_value)
        if cell_type == "s":
            return self._workbook.shared_strings[int(raw_value)] or None
        if cell_type == "b":
            return raw_value.strip().lower() in ("1", "true")
        number_format = self._formats_by_style.get(cell.get("s", "0"), DEFAULT_NUMBER_FORMAT)
        if cell_type == "d":
            return _drop_hidden_midnight(_parse_iso_time(raw_value), number_format)
        if cell_type == "n":
            return self._read_number(raw_value, number_format)
        return unescape_text(raw_value)

    def _read_unsaved_formula(self, cell: Element, raw_value: str | None) -> UnsavedFormula | None:
        """Return the formula of a cell whose stored value is missing, empty or 0, unless that is its real result."""
        formula = cell.findtext("f")
        is_empty_text = raw_value == "" and cell.get("t") == "str"
        # XlsxWriter stores 0 in place of every result.
        is_real_zero = raw_value == "0" and not self._workbook.needs_calculation
        if formula is None or is_empty_text or is_real_zero:
            return None
        return UnsavedFormula(f"={formula}")

    def _read_number(self, raw_value: str, number_format: NumberFormat) -> Any:
        """Return a numeric cell as a number, a date or a zero-padded code, according to its format."""
        try:
            number = int(raw_value) if raw_value.strip().lstrip("+-").isdigit() else float(raw_value)
        except ValueError:  # Some programs leave the type off a text cell.
            return unescape_text(raw_value)
        if number_format.is_date:
            with suppress(OverflowError, ValueError):  # A value beyond the calendar can only be a number.
                value = from_excel(number, self._workbook.epoch, number_format.is_duration)
                return _drop_hidden_midnight(value, number_format)
        if isinstance(number, float) and not number.is_integer():
            number = float(f"{number:.{DISPLAYED_DIGITS}g}")
        if number_format.padded_width and number % 1 == 0:
            return f"{int(number):0{number_format.padded_width}d}"  # If the sheet shows 007, the user means 007.
        return number


class ActiveMerge(NamedTuple):
    """A merged range that started in an earlier row."""

    last_line: int
    value: Any


class MergedCells:
    """Copies the value of a vertically merged cell to each row that it spans."""

    def __init__(self, sheet_xml: Iterable[bytes]) -> None:
        # This holds the last line of each merged range, by its first line and then by the index of its column.
        self._last_lines: dict[int, dict[int, int]] = defaultdict(dict)
        self._active_by_column: dict[int, ActiveMerge] = {}
        window = b""
        for data in sheet_xml:
            window = window[-MAX_MERGE_TAG_BYTES:] + data  # A tag may be split between two reads.
            for match in MERGE_TAG.finditer(window):
                first_line = int(match["top"])
                last_line = int(match["bottom"])
                if last_line > first_line:
                    index = column_index_from_string(match["column"].decode()) - 1
                    self._last_lines[first_line][index] = last_line

    def fill(self, block: RecordBlock) -> None:
        """Fill in the merged cells of a block, in place. The blocks must be passed in order."""
        if not self._last_lines:
            return
        for line_number, cells in zip(block.line_numbers, block.cells, strict=True):
            self._active_by_column = {
                index: merge for index, merge in self._active_by_column.items() if merge.last_line >= line_number
            }
            for index, merge in self._active_by_column.items():
                cells.extend([None] * (index + 1 - len(cells)))
                if cells[index] is None:
                    cells[index] = merge.value
            for index, last_line in self._last_lines.get(line_number, {}).items():
                if index < len(cells):
                    self._active_by_column[index] = ActiveMerge(last_line, cells[index])


def choose_sheet(workbook: Workbook, name: str | None) -> Sheet:
    """Return the named sheet, or else the first visible sheet that is not empty."""
    if not workbook.sheets:
        raise ValueError("it has no sheet of cells")
    if name is None:
        candidates = (sheet for sheet in workbook.sheets if sheet.is_visible and _has_content(workbook, sheet))
        return next(candidates, workbook.sheets[0])
    sheets_by_title = {sheet.title: sheet for sheet in workbook.sheets}
    title = find_column(name, sheets_by_title)
    if title is None:
        raise JobError(f'The workbook has no sheet "{name}". {suggest(name, sheets_by_title)}')
    return sheets_by_title[title]


def _has_content(workbook: Workbook, sheet: Sheet) -> bool:
    return any(record.problem or any(map(has_value, record.cells)) for record in _read_records(workbook, sheet))


def _read_blocks(workbook: Workbook, sheet: Sheet, *, keeps_errors: bool) -> Iterator[RecordBlock]:
    for records in chunk_by_size(
        _read_records(workbook, sheet, keeps_errors=keeps_errors), lambda record: _estimate_bytes(record.cells)
    ):
        yield RecordBlock(
            line_numbers=[record.line_number for record in records],
            cells=[record.cells for record in records],
            problems={record.line_number: record.problem for record in records if record.problem},
        )


def _read_records(workbook: Workbook, sheet: Sheet, *, keeps_errors: bool = False) -> Iterator[Record]:
    """Yield every row of the sheet. Its stated dimensions are ignored, because some programs get them wrong."""
    reader = CellReader(workbook, keeps_errors=keeps_errors)
    line_number = 0
    for row in workbook.iter_elements(sheet.part, "row"):
        stated_number = int(float(row.get("r") or 0))
        line_number = max(line_number + 1, stated_number)
        cells = reader.read_row(row)
        if _estimate_bytes(cells) <= MAX_ROW_BYTES:
            yield Record(line_number, cells, None)
        else:
            yield Record(line_number, [], ROW_TOO_LONG)


def _estimate_bytes(cells: list[Any]) -> int:
    return CELL_BYTES * len(cells) + count_chars(cells)


def _parse_iso_time(text: str) -> Any:
    """Parse an ISO 8601 date, time or duration, and round it up if it falls just short of a whole second."""
    value: Any = from_ISO8601(text)
    if ALMOST_WHOLE_SECOND.search(text):
        millisecond = timedelta(milliseconds=1)
        if isinstance(value, time):
            return (datetime.combine(date.min, value) + millisecond).time()
        with suppress(OverflowError):
            return value + millisecond
    return value


def _drop_hidden_midnight(value: Any, number_format: NumberFormat) -> Any:
    """Turn a datetime at midnight into a date, unless the cell's format shows the time."""
    is_midnight = isinstance(value, datetime) and value.time() == time()
    return value.date() if is_midnight and not number_format.shows_hours else value
