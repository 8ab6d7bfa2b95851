"""The reader for Parquet and Arrow files, whose columns keep their Arrow types all the way to the output.

Arrow files may be in the Feather format, or in the stream format in which Hugging Face datasets are saved.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from bulkgen.errors import JobError
from bulkgen.io.arrow import contains_temporal, python_values, replace_view_types
from bulkgen.io.arrow_types import (
    convert_column,
    require_unique_names,
    require_writable,
)
from bulkgen.io.chunks import CHUNK_BYTES, CHUNK_ROWS, RowChunk
from bulkgen.io.parquet_reader import read_record_batches
from bulkgen.records import Json

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
FEATHER_MAGIC = b"ARROW1"

# A partition holds the column values that a file gets from the names of its folders, such as country=uk.
Partition = dict[str, str | None]


def read_dataset(root: Path, files: list[Path], *, is_parquet: bool) -> Iterator[RowChunk]:
    """Yield the rows of all the files under one schema. `root` is their folder, or the only file."""
    partitions = {file: _parse_partition(file.relative_to(root)) for file in files}
    read_schema = pq.read_schema if is_parquet else _read_arrow_schema
    read_file = read_record_batches if is_parquet else _read_arrow_file
    with _translate_errors(root):
        schema = _unify_schemas(partitions, read_schema)
        first_row = 1
        for file, partition in partitions.items():
            for record_batch in read_file(file):
                columns = {}
                mixed_values = {}
                for field in schema:
                    columns[field.name], values = convert_column(field, _build_column(record_batch, field, partition))
                    if values is not None:
                        mixed_values[field.name] = values
                table = pa.table(columns)
                _validate_text(table)
                if not is_parquet:
                    require_writable(table)
                if table.num_rows:
                    yield ArrowChunk(root, first_row, table, mixed_values)
                first_row += table.num_rows


class ArrowChunk(RowChunk):
    """A chunk that is stored as an Arrow table. It converts a column to Python values only when asked for it.

    `mixed_values` are the Python values of the columns that the table holds as text.
    """

    def __init__(
        self, path: Path, first_row: int, table: Any, mixed_values: dict[str, list[Any]] | None = None
    ) -> None:
        super().__init__(list(range(first_row, first_row + table.num_rows)), problems={})
        self.table = table
        self._path = path
        self._converted_columns = mixed_values or {}

    @cached_property
    def column_names(self) -> list[str]:
        return list(self.table.column_names)

    def column(self, name: str) -> list[Any]:
        if name not in self.column_names:
            return [None] * len(self)
        if name not in self._converted_columns:
            with _translate_errors(self._path):
                self._converted_columns[name] = python_values(self.table.column(name))
        return self._converted_columns[name]

    def row(self, index: int) -> Json:
        index = range(len(self))[index]  # This treats a negative or invalid index as a list would.
        with _translate_errors(self._path):
            return {name: self._cell(name, index) for name in self.column_names}

    def _cell(self, name: str, index: int) -> Any:
        # One date outside Python's range turns its whole column into text, so a date cannot be converted alone.
        if name in self._converted_columns or contains_temporal(self.table.column(name).type):
            return self.column(name)[index]
        return python_values(self.table.column(name).slice(index, 1))[0]


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise JobError(f"{path} cannot be read as Parquet or Arrow: {error}") from None


def _parse_partition(relative_path: Path) -> Partition:
    pairs = (part.split("=", 1) for part in relative_path.parent.parts if "=" in part)
    return {name: None if value == NULL_PARTITION else unquote(value) for name, value in pairs}


def _unify_schemas(partitions: dict[Path, Partition], read_schema: Callable[[Path], Any]) -> Any:
    """Return the columns of all the files, followed by a text column for each name that only folders give."""
    schemas = [read_schema(file).remove_metadata() for file in partitions]
    for file_schema in schemas:
        require_unique_names(file_schema.names)
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    for name in dict.fromkeys(name for partition in partitions.values() for name in partition):
        if name not in schema.names:
            schema = schema.append(pa.field(name, pa.string()))
    return pa.schema([field.with_type(replace_view_types(field.type)) for field in schema])


def _build_column(record_batch: Any, field: Any, partition: Partition) -> Any:
    """Return a column with the field's type. If the file lacks it, it holds the partition's value or nulls."""
    if field.name not in record_batch.schema.names:
        return pa.array([partition.get(field.name)] * record_batch.num_rows, field.type)
    column = record_batch.column(field.name)
    return column if column.type == field.type else column.cast(field.type)


def _validate_text(table: Any) -> None:
    """Raise an error for invalid UTF-8, which Arrow reads unchecked and an unused column would take to the output."""
    for column in table.columns:
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            column.validate(full=True)


def _read_arrow_schema(file: Path) -> Any:
    with pa.OSFile(str(file)) as source:
        schema, _ = _open_arrow_file(source)
        return schema


def _read_arrow_file(file: Path) -> Iterator[Any]:
    """Yield record batches of a chunk's size. Those in the file must be read whole, and are then split."""
    with pa.OSFile(str(file)) as source:
        _, record_batches = _open_arrow_file(source)
        for record_batch in record_batches:
            # Older versions of Arrow have no `nbytes` for the string views that Polars writes.
            size = max(1, record_batch.get_total_buffer_size())
            rows_per_chunk = min(CHUNK_ROWS, max(1, CHUNK_BYTES * record_batch.num_rows // size))
            for start in range(0, record_batch.num_rows, rows_per_chunk):
                # Concatenating makes a copy. A bare slice would keep all the buffers of the record batch.
                yield pa.concat_batches([record_batch.slice(start, rows_per_chunk)])


def _open_arrow_file(source: Any) -> tuple[Any, Iterator[Any]]:
    """Return the schema and the record batches of a Feather file or an Arrow stream."""
    is_stream = source.read(len(FEATHER_MAGIC)) != FEATHER_MAGIC
    source.seek(0)
    if is_stream:
        stream = pa.ipc.open_stream(source)
        return stream.schema, iter(stream)
    reader = pa.ipc.open_file(source)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
