"""Writes tables as CSV, xlsx, JSONL or Parquet, a batch at a time. Text stays text in each."""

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

from bulkgen.errors import JobError
from bulkgen.io.arrow import python_rows, python_values
from bulkgen.io.cells import escaped_cell
from bulkgen.output.parquet import write_parquet
from bulkgen.records import Json

SUFFIXES = (".csv", ".xlsx", ".jsonl", ".parquet")
SHEET_ROWS = 1_048_576
CELL_CHARACTERS = 32_767
EXACT_DIGITS = 10**15
# Spreadsheets disagree about earlier days, and take 1 January 1900 for a time with no date.
FIRST_SHEET_DAY = date(1900, 3, 1)

_encode = msgspec.json.Encoder(enc_hook=str).encode


# A path or, for JSONL, an open file's descriptor.
Destination = Any


def write_export(path: Destination, suffix: str, schema: Any, tables: Iterable[Any], *, raw: bool) -> None:
    if suffix == ".parquet":
        write_parquet(path, schema, tables)
    elif suffix == ".jsonl":
        names = schema.names
        write_jsonl(path, (dict(zip(names, cells, strict=True)) for table in tables for cells in _json_rows(table)))
    elif suffix == ".csv":
        _write_tables_as_csv(path, schema, tables, raw=raw)
    else:
        advice = "Export to .csv or .jsonl, or narrow it with --status or --columns."
        write_xlsx(path, schema.names, _grid(schema, tables), advice)


def _write_tables_as_csv(path: Path, schema: Any, tables: Iterable[Any], *, raw: bool) -> None:
    from bulkgen.output.csv_lines import csv_lines  # Arrow's functions are slow to load

    spell = cell_text if raw else _defused
    # Excel needs the byte-order mark to read UTF-8; a program's import is better off without.
    write_csv(path, [map(spell, schema.names)], has_mark=not raw)
    with path.open("ab") as file:
        for table in tables:
            file.writelines(csv_lines(table, spell))


def _json_rows(table: Any) -> Iterator[tuple[Any, ...]]:
    columns = []
    for column in table.columns:
        values = python_values(column)
        may_need_work = pa.types.is_nested(column.type) or pa.types.is_decimal(column.type)
        columns.append(map(json_ready, values) if may_need_work else iter(values))
    return zip(*columns, strict=True)


def json_ready(value: Any) -> Any:
    """Decimals in plain digits, and the keys of a map as text."""
    if isinstance(value, dict):
        return {cell_text(key): json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(json_ready, value))
    return cell_text(value) if isinstance(value, Decimal) else value


def _grid(schema: Any, tables: Iterable[Any]) -> Iterator[Iterable[Any]]:
    yield schema.names
    for table in tables:
        yield from python_rows(table)


def cell_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return f"{value:f}"  # str gives 0E-8
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return _encode(json_ready(value)).decode() if isinstance(value, bool | list | dict) else str(value)


def _defused(value: Any) -> str:
    return escaped_cell(cell_text(value)) if isinstance(value, str | bytes) else cell_text(value)


def write_jsonl(path: Destination, rows: Iterable[Json]) -> None:
    with open(path, "wb", closefd=not isinstance(path, int)) as file:
        file.writelines(_encode(row) + b"\n" for row in rows)


def write_csv(path: Path, grid: Iterable[Iterable[str]], *, has_mark: bool, delimiter: str = ",") -> None:
    with path.open("w", encoding="utf-8-sig" if has_mark else "utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(grid)


@contextmanager
def new_workbook(path: Path) -> Iterator[Any]:
    import xlsxwriter

    try:
        with xlsxwriter.Workbook(path, {"constant_memory": True, "remove_timezone": True, "use_zip64": True}) as book:
            yield book
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None  # the OSError that it wraps


def write_xlsx(path: Path, names: list[str], grid: Iterable[Iterable[Any]], advice: str) -> None:
    """`advice` is for data that a sheet cannot hold."""
    with new_workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, len(names) - 1, 20)
        bold, day = book.add_format({"bold": True}), book.add_format({"num_format": "yyyy-mm-dd"})
        moment = book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})
        for row, cells in enumerate(grid):
            if row >= SHEET_ROWS:
                raise JobError(f"A sheet holds {SHEET_ROWS - 1:,} rows. {advice}")
            for column, value in enumerate(cells):
                if isinstance(value, bool):
                    sheet.write_boolean(row, column, value)
                elif isinstance(value, int | float | Decimal) and abs(float(value)) < EXACT_DIGITS:
                    sheet.write_number(row, column, float(value))
                elif isinstance(value, date) and _is_in_sheet_calendar(value):
                    sheet.write_datetime(row, column, value, moment if isinstance(value, datetime) else day)
                elif text := cell_text(value):
                    require_fit(text, names[column], row, advice)
                    write_text(sheet, row, column, text, None if row else bold)


def _is_in_sheet_calendar(moment: date) -> bool:
    """The last moment of 9999, which databases use for "for ever", would be rounded past the calendar's end."""
    return FIRST_SHEET_DAY.toordinal() <= moment.toordinal() < date.max.toordinal()


def require_fit(text: str, name: str, row: int, advice: str) -> None:
    if len(text) * 2 > CELL_CHARACTERS and (length := len(text.encode("utf-16-le")) // 2) > CELL_CHARACTERS:
        raise JobError(
            f'"{name}" in row {row} has {length:,} characters, and a cell holds {CELL_CHARACTERS:,}. {advice}'
        )


def write_text(sheet: Any, row: int, column: int, text: str, style: Any) -> None:
    if text.startswith("<r>") and text.endswith("</r>"):
        # xlsxwriter would take this for markup of its own, and write it unescaped.
        sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:], *filter(None, [style]))
    else:
        sheet.write_string(row, column, text, style)
