"""Writes the file that `fill` produces, in any format, keeping the input's headings and its other cells unchanged."""

import pickle
from collections.abc import Iterable
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from bulkgen.io.chunks import ColumnChunk, RowChunk, chunk_by_size
from bulkgen.io.column_store import ColumnStore
from bulkgen.io.columns import find_column
from bulkgen.output.exports import format_cell, to_json_value, write_csv, write_jsonl, write_xlsx
from bulkgen.output.parquet import write_parquet
from bulkgen.records import Json

FILL_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")


class FilledRow(NamedTuple):
    """An input row, and the generated texts that go into it, both by column."""

    # For a Parquet file, these are in the form that `storable_values` returns.
    cells: Json
    texts: dict[str, str]


class FillLayout:
    """The columns of the filled file: those of the input, which are collected chunk by chunk, and any new ones."""

    def __init__(self, fill_headings: Iterable[str]) -> None:
        self._fill_headings = list(fill_headings)
        self._input_names: dict[str, None] = {}
        # This maps each column to its heading, as spelled by the first file that had the column.
        self._input_headings: dict[str, str] = {}
        self._first_chunk: RowChunk | None = None
        # This maps each heading of `[fill]` to the column that it fills.
        self.filled_columns: dict[str, str] = {}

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
        """The names of the input's columns, followed by those that `[fill]` adds."""
        return list(self._input_names | dict.fromkeys(self.filled_columns.values()))

    @property
    def header(self) -> list[tuple[str, str]]:
        """Each column's heading, as the input spells it, and its name."""
        first_header = list(self._first_chunk.headings) if self._first_chunk else []
        names_in_first_header = {name for _, name in first_header}
        # If the input has a header, a column that is in none lies beyond the last heading, so its heading stays blank.
        blank_headings = dict.fromkeys(self._input_names, "") if first_header else {}
        headings = blank_headings | self._input_headings
        added = [(headings.get(name, name), name) for name in self.names if name not in names_in_first_header]
        return first_header + added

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


def write_filled(path: Path, suffix: str, layout: FillLayout, rows: Iterable[FilledRow], *, with_bom: bool) -> None:
    """Write the rows in the format that `suffix` names."""
    merged_rows = (row.cells | row.texts for row in rows)
    if suffix == ".jsonl":
        filled_names = list(layout.filled_columns.values())
        write_jsonl(path, (to_json_value(row | {name: row.get(name) for name in filled_names}) for row in merged_rows))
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
            delimiter = "\t" if suffix == ".tsv" else layout.csv_delimiter
            write_csv(path, (map(format_cell, cells) for cells in grid), with_bom=with_bom, delimiter=delimiter)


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
