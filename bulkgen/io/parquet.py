"""Parquet and Arrow files, which have types of their own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from bulkgen.errors import JobError
from bulkgen.io.arrow import holds_times, python_values, without_views
from bulkgen.io.chunks import CHUNK_BYTES, CHUNK_ROWS, RowChunk
from bulkgen.io.parquet_pieces import read_pieces
from bulkgen.records import Json

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

# The columns that a file's folders give it, by name.
Partition = dict[str, str | None]


class ArrowChunk(RowChunk):
    """Makes Python values only of the columns that are asked for."""

    def __init__(self, path: Path, first_row: int, table: Any) -> None:
        super().__init__(list(range(first_row, first_row + table.num_rows)), problems={})
        self.table = table
        self._path = path
        self._columns: dict[str, list[Any]] = {}

    @cached_property
    def names(self) -> list[str]:
        return list(self.table.column_names)

    def column(self, name: str) -> list[Any]:
        if name not in self.names:
            return [None] * len(self)
        if name not in self._columns:
            with _reading(self._path):
                self._columns[name] = python_values(self.table.column(name))
        return self._columns[name]

    def row(self, index: int) -> Json:
        index = range(len(self))[index]  # as a list would take it
        with _reading(self._path):
            return {name: self._cell(name, index) for name in self.names}

    def _cell(self, name: str, index: int) -> Any:
        if name in self._columns or holds_times(self.table.column(name).type):
            return self.column(name)[index]
        return python_values(self.table.column(name).slice(index, 1))[0]


def read_tables_in(path: Path, files: list[Path], *, is_parquet: bool) -> Iterator[RowChunk]:
    """`path` is their folder, or the one file."""
    partitions = {file: _partition(file.relative_to(path)) for file in files}
    schema_of, pieces_of = (pq.read_schema, read_pieces) if is_parquet else (feather_schema, feather_pieces)
    with _reading(path):
        schema, first_row = _common_schema(partitions, schema_of), 1
        for file, partition in partitions.items():
            for piece in pieces_of(file):
                table = pa.table({field.name: _column(piece, field, partition) for field in schema})
                _require_valid_text(table)
                if table.num_rows:
                    yield ArrowChunk(path, first_row, table)
                first_row += table.num_rows


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise JobError(f"{path} cannot be read as Parquet or Arrow: {error}") from None


def _common_schema(partitions: dict[Path, Partition], schema_of: Callable[[Path], Any]) -> Any:
    """The columns of all the files, and then those that only folder names give, as text."""
    schemas = [schema_of(file).remove_metadata() for file in partitions]
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    for name in dict.fromkeys(name for partition in partitions.values() for name in partition):
        if name not in schema.names:
            schema = schema.append(pa.field(name, pa.string()))
    return pa.schema([field.with_type(without_views(field.type)) for field in schema])


def _require_valid_text(table: Any) -> None:
    """Arrow reads text unchecked, and a column that is only carried would take broken UTF-8 into the output."""
    for column in table.columns:
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            column.validate(full=True)


def _partition(relative: Path) -> Partition:
    """Columns that are kept in folder names, such as `country=uk`."""
    pairs = (part.split("=", 1) for part in relative.parent.parts if "=" in part)
    return {name: None if value == NULL_PARTITION else unquote(value) for name, value in pairs}


def _column(piece: Any, field: Any, partition: Partition) -> Any:
    if field.name not in piece.schema.names:
        return pa.array([partition.get(field.name)] * piece.num_rows, field.type)
    column = piece.column(field.name)
    return column if column.type == field.type else column.cast(field.type)


# Arrow's own files: Feather, and the stream form that Hugging Face's datasets are saved in.


def feather_schema(file: Path) -> Any:
    with pa.OSFile(str(file)) as source:
        return _opened(source)[0]


def feather_pieces(file: Path) -> Iterator[Any]:
    """The file's own batches are read whole, and handed on in pieces."""
    with pa.OSFile(str(file)) as source:
        for batch in _opened(source)[1]:
            size = max(1, batch.get_total_buffer_size())  # older Arrow has no `nbytes` for Polars' texts
            rows = min(CHUNK_ROWS, max(1, CHUNK_BYTES * batch.num_rows // size))
            for start in range(0, batch.num_rows, rows):
                yield pa.concat_batches([batch.slice(start, rows)])  # a slice would take all of its buffers along


def _opened(source: Any) -> tuple[Any, Iterator[Any]]:
    is_stream = source.read(6) != b"ARROW1"
    source.seek(0)
    if is_stream:
        stream = pa.ipc.open_stream(source)
        return stream.schema, iter(stream)
    reader = pa.ipc.open_file(source)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
