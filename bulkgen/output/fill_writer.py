"""Writes the filled input, in any format, with the input's own cells as they were."""

import pickle
from collections.abc import Iterable
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from bulkgen.io.chunks import ColumnChunk, RowChunk, chunk_by_size
from bulkgen.io.column_store import ColumnStore
from bulkgen.io.columns import find_column
from bulkgen.output.exports import cell_text, json_ready, write_csv, write_jsonl, write_xlsx
from bulkgen.output.parquet import write_parquet
from bulkgen.records import Json

FILL_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")


class FilledRow(NamedTuple):
    # For Parquet, as `storable_values` gives them.
    cells: Json
    texts: dict[str, str]


class Outline:
    """The input's columns, learnt batch by batch, and those that are filled."""

    def __init__(self, headings: Iterable[str]) -> None:
        self._headings = list(headings)
        self._own: dict[str, None] = {}
        # By column, from whichever file first had it.
        self._spellings: dict[str, str] = {}
        self._first: RowChunk | None = None
        # By heading, the column that it fills.
        self.filled: dict[str, str] = {}

    def learn(self, batch: RowChunk) -> None:
        self._own |= dict.fromkeys(batch.names)
        self._spellings = {name: heading for heading, name in batch.headings} | self._spellings
        if self._first is None:
            self._first = batch
            self.filled = {heading: find_column(heading, batch.names) or heading for heading in self._headings}

    @property
    def own_names(self) -> list[str]:
        return list(self._own)

    @property
    def names(self) -> list[str]:
        return list(self._own | dict.fromkeys(self.filled.values()))

    @property
    def headed(self) -> list[tuple[str, str]]:
        """Each heading as the input spells it, with its column's name."""
        own = list(self._first.headings) if self._first else []
        named = {name for _, name in own}
        # In a table, a column that no header has lies beyond the last heading.
        usual = dict.fromkeys(self._own, "") if own else {}
        spellings = usual | self._spellings
        return own + [(spellings.get(name, name), name) for name in self.names if name not in named]

    @property
    def delimiter(self) -> str:
        own = self._first and self._first.delimiter
        return own if own and own != "\t" else ","

    @property
    def types(self) -> Json:
        table = self._first.table if self._first else None
        fields = () if table is None else table.schema
        return {field.name: field.type for field in fields if field.name not in self.filled.values()}


def write_filled(path: Path, suffix: str, outline: Outline, rows: Iterable[FilledRow], *, has_mark: bool) -> None:
    whole = (row.cells | row.texts for row in rows)
    if suffix == ".jsonl":
        added = list(outline.filled.values())
        write_jsonl(path, (json_ready(row | {name: row.get(name) for name in added}) for row in whole))
    elif suffix == ".parquet":
        _write_typed(path, outline, whole)
    else:
        headings, names = (list(each) for each in zip(*outline.headed, strict=True))
        grid = chain([headings], ([row.get(name) for name in names] for row in whole))
        if suffix == ".xlsx":
            write_xlsx(path, headings, grid, "Name a .csv file.")
        else:
            delimiter = "\t" if suffix == ".tsv" else outline.delimiter
            write_csv(path, (map(cell_text, cells) for cells in grid), has_mark=has_mark, delimiter=delimiter)


def _write_typed(path: Path, outline: Outline, rows: Iterable[Json]) -> None:
    """A filled column is text throughout."""
    names, types, filled = outline.names, outline.types, set(outline.filled.values())
    with closing(ColumnStore()) as carry:
        # The last, empty group gives the columns even where there is no row.
        for group in chain(chunk_by_size(rows, lambda row: len(pickle.dumps(row))), [[]]):
            columns = {name: [row.get(name) for row in group] for name in names}
            for name in filled:
                columns[name] = [None if value is None else cell_text(value) for value in columns[name]]
            batch = ColumnChunk(list(range(len(group))), columns)
            batch.types = types
            carry.add(batch)
        write_parquet(path, carry.schema, carry.tables())
