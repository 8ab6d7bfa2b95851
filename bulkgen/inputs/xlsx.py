"""One sheet of an Excel workbook, with the values that its formulas last had."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import openpyxl
from openpyxl.utils.escape import unescape

from bulkgen.errors import JobError, suggest
from bulkgen.inputs.batch import Batch, Layout, batch_sized
from bulkgen.inputs.columns import find_column
from bulkgen.inputs.table import Block, table_batches
from bulkgen.text import mend

ZERO_PADDED = re.compile("00+")


def read_xlsx(path: Path, layout: Layout) -> Iterator[Batch]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles, which we do not read
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            sheet = _sheet(book, layout.sheet)
            sheet.reset_dimensions()  # some programs state a wrong size, which would hide rows
            yield from table_batches(_blocks(sheet), layout.expected, ragged_is_wrong=False)
    except (BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise JobError(f"{path} is not a readable workbook ({error}). Save it as xlsx, with no password.") from None


def _blocks(sheet: Any) -> Iterator[Block]:
    first_line = 1
    for group in batch_sized((list(map(_value, cells)) for cells in sheet.iter_rows()), _text_size):
        yield Block(list(range(first_line, first_line + len(group))), group)
        first_line += len(group)


def _text_size(cells: list[Any]) -> int:
    return sum(len(cell) for cell in cells if isinstance(cell, str))


def _sheet(book: Any, wanted: str | None) -> Any:
    """The named sheet, or else the first visible one that holds anything."""
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if wanted is None:
        shown = (sheet for sheet in sheets.values() if sheet.sheet_state == "visible")
        return next((sheet for sheet in shown if any(map(any, sheet.values))), book.worksheets[0])
    if (title := find_column(wanted, sheets)) is None:
        raise JobError(f'The workbook has no sheet "{wanted}". {suggest(wanted, sheets)}')
    return sheets[title]


def _value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return mend(unescape(value)) or None
    if type(value) is int and ZERO_PADDED.fullmatch(cell.number_format):
        return f"{value:0{len(cell.number_format)}d}"  # the sheet shows 007, and so the user means that
    if isinstance(value, datetime) and value.time() == time() and "h" not in cell.number_format.lower():
        return value.date()
    return value
