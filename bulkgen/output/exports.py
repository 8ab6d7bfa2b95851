"""Writes tables as CSV, xlsx, JSONL or Parquet, one chunk at a time.

Text stays text in every format: a spreadsheet program must never take a generated string for a formula.
"""

import base64
import csv
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from bulkgen.errors import JobError, option_name
from bulkgen.io.arrow import python_rows, python_values
from bulkgen.io.cells import WrittenNumber, escape_formula
from bulkgen.output.parquet import write_parquet
from bulkgen.records import Json

EXPORT_SUFFIXES = (".csv", ".xlsx", ".jsonl", ".parquet")
MAX_SHEET_ROWS = 1_048_576
MAX_CELL_CHARACTERS = 32_767
# A spreadsheet keeps 15 digits, so a number of this size or more is written as text.
MAX_SHEET_NUMBER = 10**15
# Spreadsheet programs disagree about earlier dates, and take 1 January 1900 for a time with no date.
MIN_SHEET_DATE = date(1900, 3, 1)

# A destination is a path. For JSONL it may also be the descriptor of an open file.
Destination = Any

_encode_json = msgspec.json.Encoder(enc_hook=str).encode


def write_export(path: Destination, suffix: str, schema: Any, tables: Iterable[Any], *, raw: bool) -> None:
    """Write the tables in the format that `suffix` names. With `raw`, a CSV has no BOM and no escaping of formulas."""
    if suffix == ".parquet":
        write_parquet(path, schema, tables)
    elif suffix == ".jsonl":
        names = schema.names
        write_jsonl(path, (dict(zip(names, cells, strict=True)) for table in tables for cells in _json_rows(table)))
    elif suffix == ".csv":
        _write_tables_as_csv(path, schema, tables, raw=raw)
    else:
        advice = f"Export to .csv or .jsonl, or narrow it with {option_name('status')} or {option_name('columns')}."
        write_xlsx(path, schema.names, _rows_with_header(schema, tables), advice)


def write_jsonl(path: Destination, rows: Iterable[Json]) -> None:
    with open(path, "wb", closefd=not isinstance(path, int)) as file:
        file.writelines(_encode_json(row) + b"\n" for row in rows)


def write_csv(path: Path, rows: Iterable[Iterable[str]], *, with_bom: bool, delimiter: str = ",") -> None:
    with path.open("w", encoding="utf-8-sig" if with_bom else "utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)


def write_xlsx(path: Path, names: list[str], rows: Iterable[Iterable[Any]], advice: str) -> None:
    """Write a workbook with one sheet, whose header is the first of `rows`.

    `advice` is added to the error message if the data does not fit in a sheet.
    """
    with create_workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, len(names) - 1, 20)
        header_style = workbook.add_format({"bold": True})
        date_style = workbook.add_format({"num_format": "yyyy-mm-dd"})
        datetime_style = workbook.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})
        for row, cells in enumerate(rows):
            if row >= MAX_SHEET_ROWS:
                raise JobError(f"A sheet holds at most {MAX_SHEET_ROWS - 1:,} rows. {advice}")
            for column, value in enumerate(cells):
                if isinstance(value, bool):
                    sheet.write_boolean(row, column, value)
                elif _is_sheet_number(value):
                    sheet.write_number(row, column, float(value))
                elif isinstance(value, date) and _is_sheet_date(value):
                    style = datetime_style if isinstance(value, datetime) else date_style
                    sheet.write_datetime(row, column, value, style)
                elif text := format_cell(value):
                    check_cell_length(text, names[column], row, advice)
                    write_text_cell(sheet, row, column, text, None if row else header_style)


@contextmanager
def create_workbook(path: Path) -> Iterator[Any]:
    """Yield an xlsxwriter workbook that streams its rows to disk. Raise OSError if the file cannot be written."""
    import xlsxwriter

    options = {"constant_memory": True, "remove_timezone": True, "use_zip64": True}
    try:
        with xlsxwriter.Workbook(path, options) as workbook:
            yield workbook
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None  # This is the OSError that xlsxwriter wrapped.


def check_cell_length(text: str, heading: str, row: int, advice: str) -> None:
    """Raise JobError if the text is too long for a cell. Spreadsheets count UTF-16 code units."""
    if len(text) * 2 <= MAX_CELL_CHARACTERS:
        return
    length = len(text.encode("utf-16-le")) // 2
    if length > MAX_CELL_CHARACTERS:
        raise JobError(
            f'"{heading}" in row {row} has {length:,} characters, but a cell holds at most '
            f"{MAX_CELL_CHARACTERS:,}. {advice}"
        )


def write_text_cell(sheet: Any, row: int, column: int, text: str, style: Any) -> None:
    """Write a string to a worksheet exactly as it is."""
    if text.startswith("<r>") and text.endswith("</r>"):
        # xlsxwriter would take this for rich-text markup and write it unescaped, so it is split into fragments.
        styles = [style] if style else []
        sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:], *styles)
    else:
        sheet.write_string(row, column, text, style)


def format_cell(value: Any) -> str:
    """Return the text that represents a value in a CSV file or a sheet."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return f"{value:f}"  # str() would give an exponent, as in 0E-8.
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, bool | list | dict):
        return _encode_json(to_json_value(value)).decode()
    return str(value)


def to_json_value(value: Any) -> Any:
    """Prepare a value for JSON, by converting decimals to strings of plain digits and the keys of maps to strings."""
    if isinstance(value, dict):
        return {format_cell(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(to_json_value, value))
    if isinstance(value, WrittenNumber):
        return msgspec.Raw(value.text)
    return format_cell(value) if isinstance(value, Decimal) else value


def _write_tables_as_csv(path: Path, schema: Any, tables: Iterable[Any], *, raw: bool) -> None:
    from bulkgen.output.csv_encoder import encode_csv  # It needs pyarrow.compute, which is slow to import.

    format_value = format_cell if raw else _format_and_escape_cell
    # Excel needs the byte-order mark to read UTF-8, but other programs are better off without it.
    write_csv(path, [map(format_value, schema.names)], with_bom=not raw)
    with path.open("ab") as file:
        for table in tables:
            file.writelines(encode_csv(table, format_value))


def _format_and_escape_cell(value: Any) -> str:
    """Format a value, and escape it if it is text that a spreadsheet would take for a formula."""
    text = format_cell(value)
    return escape_formula(text) if isinstance(value, str | bytes) else text


def _json_rows(table: Any) -> Iterator[tuple[Any, ...]]:
    """Return the table's rows as tuples of values that can be encoded as JSON."""
    columns = []
    for column in table.columns:
        values = python_values(column)
        needs_conversion = pa.types.is_nested(column.type) or pa.types.is_decimal(column.type)
        columns.append(map(to_json_value, values) if needs_conversion else iter(values))
    return zip(*columns, strict=True)


def _rows_with_header(schema: Any, tables: Iterable[Any]) -> Iterator[Iterable[Any]]:
    yield schema.names
    for table in tables:
        yield from python_rows(table)


def _is_sheet_number(value: Any) -> bool:
    """Return whether the value is a number that a spreadsheet can hold."""
    if not isinstance(value, int | float | Decimal) or not abs(float(value)) < MAX_SHEET_NUMBER:
        return False
    return not isinstance(value, WrittenNumber) or Decimal(value.text) == Decimal(repr(value))


def _is_sheet_date(value: date) -> bool:
    """Return whether a spreadsheet can hold the date.

    Databases use the last instant of 9999 for "never", and a spreadsheet would round that past the end of its calendar.
    """
    return MIN_SHEET_DATE.toordinal() <= value.toordinal() < date.max.toordinal()
