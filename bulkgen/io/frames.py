"""Writes rows that are passed from Python to a temporary file: a table as Arrow, and a list of dicts as JSONL.

pandas is not a dependency of bulkgen, so this module recognises its objects by their attributes.
"""

import re
import sys
from collections.abc import Iterable, Mapping
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from bulkgen.errors import JobError
from bulkgen.io.arrow_types import MIXED_VALUES, require_unique_names
from bulkgen.io.cells import normalize_value
from bulkgen.io.chunks import CHUNK_ROWS
from bulkgen.io.pandas_values import describe_pandas_values
from bulkgen.io.polars_frames import require_arrow_types

# pandas adds columns with such names for an index that has no name.
UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
CONVERSION_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError, RecursionError)


def write_rows(rows: Any, folder: Path) -> Path:
    """Write a list of dicts, a table or a Series to a file in the folder, and return the file's path."""
    if isinstance(rows, list | tuple):
        return _write_jsonl(rows, folder / "rows.jsonl")
    frame = to_frame(rows)
    require_arrow_types(frame)
    try:
        if is_pandas(frame):
            frame = _pandas_to_arrow(frame)
        elif isinstance(frame, pa.Table):
            frame = _describe_table(frame)
        reader = pa.RecordBatchReader.from_stream(frame)
        return _write_arrow(reader, folder / "rows.arrow")
    except CONVERSION_ERRORS as error:
        advice = 'Give a data frame, or rows such as [{"text": "…"}].'
        raise JobError(f"The {type(rows).__name__} cannot be read as a table: {error}. {advice}") from None


def is_pandas(rows: object) -> bool:
    return hasattr(rows, "iloc")


def to_frame(rows: Any) -> Any:
    """Turn a Series of pandas or Polars into a frame with one column. Return any other table as it is."""
    if not hasattr(type(rows), "to_frame"):
        return rows
    if rows.name is None or rows.name == "":
        raise JobError('The Series has no name for a prompt to use. Make a frame of it: series.to_frame("text").')
    return rows.to_frame()


def pandas_columns(frame: Any) -> dict[str, Any]:
    """Return a frame's columns, followed by the named levels of its index, each as a Series."""
    names = [str(name) for name in frame.columns]
    require_unique_names(names)
    columns = {name: frame.iloc[:, position] for position, name in enumerate(names)}
    for level, name in enumerate(frame.index.names):
        if name is not None:
            columns.setdefault(str(name), frame.index.get_level_values(level).to_series())
    return columns


def convert_series(name: str, series: Any, *, keep_objects: bool = False) -> tuple[Any, Any]:
    """Return the Arrow field and the array for a pandas column. Values that share no Arrow type become JSON.

    With `keep_objects`, so do dicts to which a struct would add the keys of other rows.
    """
    try:
        array = pa.array(series, from_pandas=True)
        if isinstance(array, pa.ChunkedArray):
            array = array.combine_chunks()
        array = describe_pandas_values(pa.field(name, array.type), array)
        if not (keep_objects and series.dtype == object and _adds_keys(array, series)):
            return pa.field(name, array.type), array
    except CONVERSION_ERRORS:
        pass
    try:
        if hasattr(series, "sparse"):
            return convert_series(name, series.sparse.to_dense())
        cells = zip(series.astype(object), series.isna(), strict=True)
        texts = [None if is_missing else _encode_json(_convert_cell(cell)) for cell, is_missing in cells]
    except CONVERSION_ERRORS as error:
        raise JobError(f'The column "{name}" cannot be stored: {error}. Drop it, or convert it to text.') from None
    return pa.field(name, pa.large_string(), metadata=MIXED_VALUES), pa.array(texts, pa.large_string())


def _pandas_to_arrow(frame: Any) -> Any:
    """Convert a frame column by column, so that a column of mixed values does not affect the others."""
    columns = pandas_columns(frame)
    converted = [convert_series(name, series) for name, series in columns.items()]
    if any(field.metadata for field, _ in converted):
        # The dicts of such a frame print with their own keys only. That is part of the request hash.
        converted = [convert_series(name, series, keep_objects=True) for name, series in columns.items()]
    return pa.table([array for _, array in converted], schema=pa.schema(field for field, _ in converted))


def _describe_table(table: Any) -> Any:
    """Convert the values of pandas before the table is copied, because pandas may fail to read its types back."""
    for index, field in enumerate(table.schema):
        if "pandas." in str(field.type):
            table = table.set_column(index, field.name, describe_pandas_values(field, table[index].combine_chunks()))
    return table


def _adds_keys(array: Any, series: Any) -> bool:
    """Return whether some dict in the array has more keys than it has in the series."""

    def count_keys(value: Any) -> int:
        if isinstance(value, dict):
            return len(value) + sum(map(count_keys, value.values()))
        return sum(map(count_keys, value)) if isinstance(value, list | tuple) else 0

    return bool(pa.types.is_nested(array.type)) and count_keys(array.to_pylist()) != count_keys(list(series))


def _write_arrow(reader: Any, path: Path) -> Path:
    require_unique_names(reader.schema.names)
    fields = [field for field in reader.schema if not UNNAMED_INDEX.fullmatch(field.name)]
    schema = pa.schema(fields)
    with pa.ipc.new_stream(str(path), schema) as writer:
        for record_batch in reader:
            for start in range(0, record_batch.num_rows, CHUNK_ROWS):
                writer.write_batch(record_batch.select(schema.names).slice(start, CHUNK_ROWS))
    return path


def _write_jsonl(rows: Iterable[object], path: Path) -> Path:
    with path.open("wb") as file:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise JobError(f'Row {number} is not a dict. Give rows such as {{"prompt": "…"}}.')
            try:
                file.write(_encode_json({str(name): _convert_cell(cell) for name, cell in row.items()}) + b"\n")
            except CONVERSION_ERRORS:
                _raise_for_cell(number, row)
                raise
    return path


def _raise_for_cell(number: int, row: Mapping[Any, Any]) -> None:
    """Raise a JobError that names the first cell of the row that cannot be stored."""
    for name, cell in row.items():
        try:
            _encode_json({str(name): _convert_cell(cell)})
        except CONVERSION_ERRORS as error:
            raise JobError(f"Row {number} holds a value that cannot be stored, in {name!r}: {error}") from None


def _convert_cell(cell: Any) -> Any:
    """Write a date or a decimal as it is written when it comes from a file."""
    if not isinstance(cell, date | Decimal):
        return cell
    return None if _is_pandas_null(cell) else normalize_value(cell)


def _convert_for_json(value: Any) -> Any:
    """Convert a value that msgspec cannot encode, such as a NumPy array, a Pydantic model or a pandas timestamp."""
    if _is_pandas_null(value):
        return None
    if str(getattr(value, "dtype", "")) in ("datetime64[ns]", "timedelta64[ns]"):
        # Python has no nanoseconds, so `tolist` would give integers.
        value = value.astype(str(value.dtype).replace("[ns]", "[us]"))
    for method in ("tolist", "model_dump", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    pandas = sys.modules.get("pandas")
    if isinstance(value, str) or hasattr(value, "__fspath__"):
        return str(value)
    if pandas and isinstance(value, pandas.Period | pandas.Interval):
        return str(value)
    raise TypeError(f"{type(value).__name__} is not a kind of data that a row can hold")


def _is_pandas_null(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)


_encode_json = msgspec.json.Encoder(enc_hook=_convert_for_json).encode
