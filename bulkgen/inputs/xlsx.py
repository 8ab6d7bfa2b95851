"""One sheet of an Excel workbook, with the values that its formulas last had."""

from collections.abc import Iterator
from pathlib import Path
from string import digits
from typing import Any
from xml.etree.ElementTree import Element, ParseError
from zipfile import BadZipFile, ZipFile

from openpyxl.utils.cell import column_index_from_string

from bulkgen.errors import JobError, suggest
from bulkgen.inputs.batch import MAX_ROW_BYTES, TOO_LONG, Batch, Layout, batch_sized
from bulkgen.inputs.columns import find_column
from bulkgen.inputs.header import is_filled
from bulkgen.inputs.merges import Merges
from bulkgen.inputs.sheet_cells import CellReader
from bulkgen.inputs.table import Block, Record, table_batches
from bulkgen.inputs.workbook import Sheet, Workbook

# What a cell takes in a list, even an empty one.
CELL_BYTES = 8
# zipfile raises RuntimeError for a password, or a way of packing that it lacks.
DAMAGE = (BadZipFile, ParseError, LookupError, ValueError, OverflowError, RuntimeError)


def read_xlsx(path: Path, layout: Layout) -> Iterator[Batch]:
    try:
        with ZipFile(path) as archive:
            book = Workbook(archive)
            sheet = _sheet(book, layout.sheet)
            merges = Merges(book.chunks(sheet.part))
            yield from table_batches(_blocks(book, sheet), layout.expected, ragged_is_wrong=False, fill=merges.fill)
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
    for group in batch_sized(_records(book, sheet), lambda record: _size(record.cells)):
        problems = {record.line: record.problem for record in group if record.problem}
        yield Block([record.line for record in group], [record.cells for record in group], problems)


def _records(book: Workbook, sheet: Sheet) -> Iterator[Record]:
    """The size that a sheet states is not looked at, since some programs state a wrong one."""
    reader, line = CellReader(book), 0
    for row in book.elements(sheet.part, "row"):
        line = max(line + 1, int(float(row.get("r") or 0)))
        cells = _cells(row, reader)
        yield Record(line, cells, None) if _size(cells) <= MAX_ROW_BYTES else Record(line, [], TOO_LONG)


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
