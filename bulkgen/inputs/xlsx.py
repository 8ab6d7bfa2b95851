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
from bulkgen.inputs.batch import Batch, Layout, batched
from bulkgen.inputs.columns import find_column
from bulkgen.inputs.header import named_rows
from bulkgen.text import mend

ZERO_PADDED = re.compile("00+")


def read_xlsx(path: Path, layout: Layout) -> Iterator[Batch]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles, which we do not read
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            sheet = _sheet(book, layout.sheet)
            sheet.reset_dimensions()  # some programs state a wrong size, which would hide rows
            records = ((line, list(map(_value, cells)), None) for line, cells in enumerate(sheet.iter_rows(), 1))
            yield from batched(named_rows(records, layout.expected, ragged_is_wrong=False))
    except (BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise JobError(f"{path} is not a readable workbook ({error}). Save it as xlsx, with no password.") from None


def _sheet(book: Any, wanted: str | None) -> Any:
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
