"""Writes the file that `fill` produces, in any format, keeping the input's headings and its other cells unchanged."""

import codecs
import csv
import json
import pickle
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from bulkgen.errors import JobError
from bulkgen.io.cells import UnsavedFormula
from bulkgen.io.chunks import ColumnChunk, RowChunk, chunk_by_size
from bulkgen.io.column_store import ColumnStore
from bulkgen.io.columns import find_column
from bulkgen.io.formats import detect_format, list_input
from bulkgen.output.exports import format_cell, to_json_value, write_xlsx
from bulkgen.output.parquet import write_parquet
from bulkgen.records import Json
from bulkgen.text import shorten

FILL_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")
BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
NON_ASCII = re.compile(r"[^\x00-\x7f]+")

_encode_json = msgspec.json.Encoder(enc_hook=str).encode


class FilledRow(NamedTuple):
    """An input row, and the values that `fill` puts into it, both by column."""

    line: int
    # For a Parquet file, these are in the form that `storable_values` returns.
    cells: Json
    changes: Json


class FillLayout:
    """The columns of the filled file: some of the input's, which are collected chunk by chunk, and any new ones."""

    def __init__(self, fill_headings: Iterable[str]) -> None:
        self._fill_headings = list(fill_headings)
        self._input_names: dict[str, None] = {}
        # This maps each column to its heading, as spelled by the first file that had the column.
        self._input_headings: dict[str, str] = {}
        self._first_chunk: RowChunk | None = None
        # This maps each heading of `[fill]` to the column that it fills.
        self.filled_columns: dict[str, str] = {}
        # These input columns are written besides the filled ones. None stands for all of them.
        self.kept_columns: set[str] | None = None

    def add_chunk(self, chunk: RowChunk) -> None:
        """Add the columns of a chunk of the input. The first chunk decides which columns are filled."""
        self._input_names |= dict.fromkeys(chunk.column_names)
        self._input_headings = {name: heading for heading, name in chunk.headings} | self._input_headings
        if self._first_chunk is None:
            self._first_chunk = chunk
            self.filled_columns = {
                heading: find_column(heading, chunk.column_names) or heading for heading in self._fill_headings
            }

    @property
    def input_names(self) -> list[str]:
        """The names of the input's columns."""
        return list(self._input_names)

    @property
    def names(self) -> list[str]:
        """The names of the input's columns that are written, followed by those that `[fill]` adds."""
        return list(filter(self.is_written, self._input_names | dict.fromkeys(self.filled_columns.values())))

    def is_written(self, name: str) -> bool:
        return self.kept_columns is None or name in self.kept_columns or name in self.filled_columns.values()

    @property
    def header(self) -> list[tuple[str, str]]:
        """Each column's heading, as the input spells it, and its name."""
        first_header = list(self._first_chunk.headings) if self._first_chunk else []
        names_in_first_header = {name for _, name in first_header}
        # If the input has a header, a column that is in none lies beyond the last heading, so its heading stays blank.
        blank_headings = dict.fromkeys(self._input_names, "") if first_header else {}
        headings = blank_headings | self._input_headings
        added = [(headings.get(name, name), name) for name in self.names if name not in names_in_first_header]
        return [(heading, name) for heading, name in first_header if self.is_written(name)] + added

    @property
    def input_header(self) -> list[str]:
        """The cells of the input's header, as they were written."""
        return [heading for heading, _ in self._first_chunk.headings] if self._first_chunk else []

    @property
    def input_positions(self) -> dict[str, int]:
        """The index of each column of an input that is a single table."""
        headings = self._first_chunk.headings if self._first_chunk else ()
        positions = {name: index for index, (_, name) in enumerate(headings)}
        # A column beyond the header is named after its position, as in column_7.
        return {
            name: positions[name] if name in positions else int(name.rpartition("_")[2]) - 1
            for name in self._input_names
        } | positions

    @property
    def csv_delimiter(self) -> str:
        """The input's delimiter, or a comma if it has none or uses tabs."""
        delimiter = self._first_chunk and self._first_chunk.delimiter
        return delimiter if delimiter and delimiter != "\t" else ","

    @property
    def arrow_types(self) -> Json:
        """The Arrow types of the columns that are not filled, if the input's format has types."""
        table = self._first_chunk.table if self._first_chunk else None
        if table is None:
            return {}
        return {field.name: field.type for field in table.schema if field.name not in self.filled_columns.values()}


def find_workbook(source: Path) -> Path | None:
    """Return the input's file if the input is a single workbook."""
    listing = list_input(source)
    return listing.files[0] if listing.format.name == "xlsx" and len(listing.files) == 1 else None


def choose_encoding(source: Path, job_encoding: str | None, *, raw: bool) -> str:
    """Return the encoding in which the shop's files are written, or else UTF-8.

    Excel needs a byte-order mark to read UTF-8, but a text input's own choice is kept.
    """
    input_format = detect_format(source).name
    is_text = input_format in ("delimited", "jsonl")
    if is_text and job_encoding and not codecs.lookup(job_encoding).name.startswith("utf-8"):
        return job_encoding
    has_bom = not raw
    if has_bom and input_format == "delimited" and source.is_file():
        with source.open("rb") as file:
            has_bom = file.read(len(codecs.BOM_UTF8)).startswith(BYTE_ORDER_MARKS)
    return "utf-8-sig" if has_bom else "utf-8"


def write_filled(path: Path, suffix: str, layout: FillLayout, rows: Iterable[FilledRow], encoding: str) -> None:
    """Write the rows in the format that `suffix` names. `encoding` applies to the text formats."""
    merged_rows = _merge_rows(rows, layout.names)
    if suffix == ".jsonl":
        _write_filled_jsonl(path, layout, merged_rows, encoding)
    elif suffix == ".parquet":
        _write_filled_parquet(path, layout, merged_rows)
    else:
        header = layout.header
        headings = [heading for heading, _ in header]
        names = [name for _, name in header]
        grid: Iterable[list[Any]] = chain([headings], ([row.get(name) for name in names] for row in merged_rows))
        if suffix == ".xlsx":
            write_xlsx(path, headings, grid, "Name a .csv file.")
        else:
            _write_filled_csv(path, grid, "\t" if suffix == ".tsv" else layout.csv_delimiter, encoding)


def require_saved_values(row: FilledRow, names: Iterable[str]) -> None:
    """Raise JobError if one of these cells is a formula without a value, because a blank would wipe the shop's."""
    for name in names:
        value = row.cells.get(name)
        if isinstance(value, UnsavedFormula) and name not in row.changes:
            raise JobError(f'"{name}" in row {row.line} cannot be copied: {value.problem}.')


def _merge_rows(rows: Iterable[FilledRow], names: list[str]) -> Iterator[Json]:
    for row in rows:
        require_saved_values(row, names)
        yield row.cells | row.changes


def _write_filled_csv(path: Path, grid: Iterable[list[Any]], delimiter: str, encoding: str) -> None:
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        for cells in grid:
            try:
                writer.writerow(map(format_cell, cells))
            except UnicodeEncodeError as error:
                character = error.object[error.start]
                raise JobError(
                    f'The row that starts "{shorten(error.object, 60)}" has the character "{character}", '
                    f"which the job's encoding, {encoding}, cannot hold. Correct that text in a review sheet, "
                    "name a .xlsx file, or have the shop export UTF-8 and remove encoding from the job."
                ) from None


def _write_filled_jsonl(path: Path, layout: FillLayout, rows: Iterable[Json], encoding: str) -> None:
    """Write JSON Lines. In any encoding but UTF-8, characters beyond ASCII are escaped, so that none is lost."""
    names = set(layout.names)
    filled_names = list(layout.filled_columns.values())
    is_utf8 = codecs.lookup(encoding).name.startswith("utf-8")
    with path.open("w", encoding="utf-8" if is_utf8 else encoding, newline="") as file:
        for row in rows:
            cells = {name: value for name, value in row.items() if name in names}
            line = _encode_json(to_json_value(cells | {name: row.get(name) for name in filled_names})).decode()
            if not is_utf8:
                line = NON_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], line)
            file.write(line + "\n")


def _write_filled_parquet(path: Path, layout: FillLayout, rows: Iterable[Json]) -> None:
    """Write Parquet in which filled columns are strings and the others keep their types."""
    names = layout.names
    types = layout.arrow_types
    filled_names = set(layout.filled_columns.values())
    with closing(ColumnStore()) as store:
        # The empty list at the end defines the columns even if there are no rows.
        for chunk_rows in chain(chunk_by_size(rows, lambda row: len(pickle.dumps(row))), [[]]):
            columns = {name: [row.get(name) for row in chunk_rows] for name in names}
            for name in filled_names:
                columns[name] = [None if value is None else format_cell(value) for value in columns[name]]
            chunk = ColumnChunk(list(range(len(chunk_rows))), columns)
            chunk.arrow_types = types
            store.add(chunk)
        write_parquet(path, store.schema, store.tables())
