"""A Parquet file, or a folder of them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from bulkgen.errors import JobError
from bulkgen.inputs.arrow import python_rows
from bulkgen.inputs.batch import BATCH_BYTES, BATCH_ROWS, Batch, Layout

WITHOUT_VIEWS = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def read_parquet(path: Path, layout: Layout) -> Iterator[Batch]:
    files = _files_under(path) if path.is_dir() else [path]
    partitions = [_partition(file.relative_to(path)) for file in files]
    try:
        schemas = [pq.read_schema(file).remove_metadata() for file in files]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        for name in dict.fromkeys(name for partition in partitions for name in partition if name not in schema.names):
            schema = schema.append(pa.field(name, pa.string()))
        # Few of Arrow's functions take the view types.
        schema = pa.schema([field.with_type(WITHOUT_VIEWS.get(field.type, field.type)) for field in schema])
        names, count = schema.names, 0
        for file, partition in zip(files, partitions, strict=True):
            for piece in _pieces(file):
                table = pa.table({field.name: _column(piece, field, partition) for field in schema})
                rows = [dict(zip(names, cells, strict=True)) for cells in python_rows(table)]
                yield Batch(list(range(count + 1, count + len(rows) + 1)), rows, table=table)
                count += len(rows)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise JobError(f"{path} cannot be read as Parquet: {error}") from None


def _files_under(folder: Path) -> list[Path]:
    found = (file for file in folder.rglob("*") if file.suffix.lower() == ".parquet" and file.is_file())
    # Writers keep their own books in files and folders named like this.
    files = sorted(file for file in found if not any(part[0] in "._" for part in file.relative_to(folder).parts))
    if not files:
        raise JobError(f"The folder {folder} holds no .parquet file.")
    return files


def _partition(relative: Path) -> dict[str, str | None]:
    """Columns that are kept in folder names, such as `country=uk`."""
    pairs = (part.split("=", 1) for part in relative.parent.parts if "=" in part)
    return {name: None if value == NULL_PARTITION else unquote(value) for name, value in pairs}


def _pieces(file: Path) -> Iterator[Any]:
    with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as reader:
        for index in range(reader.num_row_groups):
            group = reader.metadata.row_group(index)
            rows = min(BATCH_ROWS, max(1, BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
            yield from reader.iter_batches(rows, row_groups=[index], use_threads=False)


def _column(piece: Any, field: Any, partition: dict[str, str | None]) -> Any:
    if field.name not in piece.schema.names:
        return pa.array([partition.get(field.name)] * piece.num_rows, field.type)
    column = piece.column(field.name)
    return column if column.type == field.type else column.cast(field.type)
