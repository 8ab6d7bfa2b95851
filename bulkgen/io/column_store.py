"""A temporary file that keeps the input's columns until they are copied to the output.

A column's type is known only after its last row has been read. So values are stored as they arrive, the type is
inferred along the way, and the values are converted when they are read back.
"""

import pickle
import tempfile
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from typing import Any, NamedTuple

import pyarrow as pa

from bulkgen.errors import JobError
from bulkgen.io.arrow import restore_array
from bulkgen.io.cells import format_value
from bulkgen.io.chunks import MAX_COLUMNS, RowChunk
from bulkgen.records import Json
from bulkgen.text import to_json_text

MAX_STRUCT_FIELDS = 64
MAX_NESTING_DEPTH = 8
MAX_EXACT_FLOAT = 2**53
MAX_INT64 = 2**63 - 1

# An inferred type is None while every value is null. After that it is a key of ARROW_TYPES for scalars,
# [item type] for lists, or {key: type} for objects.
InferredType = str | list[Any] | dict[str, Any] | None
# Values that no single Arrow type can hold are written as text.
MIXED = "mixed"
SCALAR_TYPES = {
    str: "text",
    bool: "bool",
    float: "float",
    datetime: "timestamp",
    date: "date",
    time: "time",
    timedelta: "duration",
}
ARROW_TYPES = {
    "text": pa.string(),
    MIXED: pa.string(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "long": pa.int64(),  # These integers are too large to share a column with floats.
    "float": pa.float64(),
    "timestamp": pa.timestamp("us"),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "duration": pa.duration("us"),
}
PROMOTIONS = {frozenset({"int", "float"}): "float", frozenset({"int", "long"}): "long"}


class StoredChunk(NamedTuple):
    """One chunk in the temporary file.

    A chunk from Parquet or Arrow has a `table` and no `columns`. In any other chunk, each column is a list of Python
    values, or an Arrow array if its type is already certain.
    """

    row_count: int
    table: Any
    columns: dict[str, Any]


class ColumnStore:
    """Collects every chunk through `add`, and then returns the chunks as Arrow tables that share one schema."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (`close` closes it.)
        self._inferred_types: dict[str, InferredType] = {}
        self._declared_types: dict[str, Any] = {}
        self._table_schema: Any = None
        self._chunk_count = 0

    def close(self) -> None:
        self._file.close()

    def add(self, chunk: RowChunk) -> None:
        columns = {}
        if chunk.table is not None:
            self._table_schema = chunk.table.schema
        elif len(self._inferred_types.keys() | chunk.column_names) > MAX_COLUMNS:
            raise JobError(
                f"The input has more than {MAX_COLUMNS:,} columns. If the rows have different keys, nest those under "
                "one key."
            )
        else:
            self._declared_types.update(chunk.arrow_types)
            columns = {name: self._add_column(name, chunk.column(name)) for name in chunk.column_names}
        pickle.dump(StoredChunk(len(chunk), chunk.table, columns), self._file, pickle.HIGHEST_PROTOCOL)
        self._chunk_count += 1

    @property
    def schema(self) -> Any:
        """Return the Arrow schema that fits all the chunks added so far."""
        if self._table_schema is not None:
            return self._table_schema
        fields = [
            (name, self._declared_types.get(name) or _to_arrow_type(_collapse_mixed(inferred)))
            for name, inferred in self._inferred_types.items()
        ]
        return pa.schema(fields)

    def tables(self) -> Iterator[Any]:
        """Yield one table for each chunk, in the order in which the chunks were added."""
        schema = self.schema
        self._file.seek(0)
        for _ in range(self._chunk_count):
            stored: StoredChunk = pickle.load(self._file)
            if stored.table is not None:
                yield stored.table
            elif schema.names:
                yield pa.Table.from_arrays([self._build_array(stored, field) for field in schema], schema=schema)
            else:
                # Arrow has no direct way to make a table that has rows but no columns.
                yield pa.table({"": pa.nulls(stored.row_count)}).select([])

    def _add_column(self, name: str, values: list[Any]) -> Any:
        """Update the column's inferred type, and return the values in the form in which they are stored."""
        if name in self._declared_types:
            self._inferred_types[name] = None  # This only records the column's position.
            return restore_array(values, self._declared_types[name])
        inferred = _infer_type(values)
        self._inferred_types[name] = _merge_types(self._inferred_types.get(name), inferred)
        # Text stays text whatever later rows hold, and an Arrow array is much faster to store and load than a list.
        return pa.array(values, pa.string()) if inferred == "text" else values

    def _build_array(self, stored: StoredChunk, field: Any) -> Any:
        values = stored.columns.get(field.name)
        if values is None:
            values = [None] * stored.row_count
        if not isinstance(values, list):
            return values
        if _collapse_mixed(self._inferred_types[field.name]) == MIXED:
            values = list(map(mixed_cell_text, values))
        return pa.array(values, field.type)


def mixed_cell_text(value: object) -> str | None:
    """Return the text that stands for a value in a column whose values have no common type."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, date | time):
        return value.isoformat()
    # JSON has no type for a duration, a decimal or bytes, and would put them in quotes.
    return to_json_text(value) if isinstance(value, int | float | list | tuple | dict) else format_value(value)


def _infer_type(values: list[Any], depth: int = 0) -> InferredType:
    python_types = set(map(type, values)) - {type(None)}
    if depth > MAX_NESTING_DEPTH or (len(python_types) > 1 and python_types != {int, float}):
        return MIXED
    if int in python_types:
        integer_type = _infer_integer_type([value for value in values if type(value) is int])
        return _merge_types(integer_type, "float") if float in python_types else integer_type
    if python_types == {list}:
        items = [item for value in values if value for item in value]
        return [_infer_type(items, depth + 1)]
    if python_types == {dict}:
        return _infer_struct_type([value for value in values if value is not None], depth)
    return SCALAR_TYPES.get(python_types.pop(), MIXED) if python_types else None


def _infer_integer_type(values: list[int]) -> InferredType:
    largest = max(map(abs, values))
    if largest <= MAX_EXACT_FLOAT:
        return "int"
    return "long" if largest <= MAX_INT64 else MIXED


def _infer_struct_type(objects: list[Json], depth: int) -> InferredType:
    keys = objects[0].keys()
    # If the keys differed, a struct would give every object the keys of all the others.
    if not 0 < len(keys) <= MAX_STRUCT_FIELDS or any(obj.keys() != keys for obj in objects):
        return MIXED
    return {key: _infer_type([obj[key] for obj in objects], depth + 1) for key in keys}


def _merge_types(first: InferredType, second: InferredType) -> InferredType:
    """Return the narrowest type that holds the values of both types."""
    if first is None:
        return second
    if second is None or first == second:
        return first
    if isinstance(first, list) and isinstance(second, list):
        return [_merge_types(first[0], second[0])]
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        return {key: _merge_types(first[key], second[key]) for key in first}
    if isinstance(first, str) and isinstance(second, str):
        return PROMOTIONS.get(frozenset({first, second}), MIXED)
    return MIXED


def _collapse_mixed(inferred: InferredType) -> InferredType:
    """Return MIXED if any nested type is mixed, because the whole column is then written as JSON text."""
    if inferred is None or isinstance(inferred, str):
        return inferred
    children = inferred.values() if isinstance(inferred, dict) else inferred
    return MIXED if any(_collapse_mixed(child) == MIXED for child in children) else inferred


def _to_arrow_type(inferred: InferredType) -> Any:
    if isinstance(inferred, list):
        return pa.list_(_to_arrow_type(inferred[0]))
    if isinstance(inferred, dict):
        return pa.struct([(key, _to_arrow_type(child)) for key, child in inferred.items()])
    return ARROW_TYPES[inferred or "text"]
