"""Keeps the input's columns on disk until they are carried into the output.

A column's type is known only after its last row, so values are kept as they came and typed on the way out.
"""

import hashlib
import pickle
import tempfile
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from itertools import chain
from typing import Any

import pyarrow as pa

from bulkgen.errors import JobError
from bulkgen.inputs.batch import Batch
from bulkgen.text import json_text

MAX_COLUMNS = 2000
MAX_FIELDS = 64
MAX_DEPTH = 8
LARGEST_EXACT_FLOAT = 2**53

# A shape is None while only nulls were seen, a name below, [item shape] or {key: shape}.
Shape = str | list[Any] | dict[str, Any] | None
MIXED = "mixed"
NAMES = {str: "text", bool: "bool", float: "float", datetime: "moment", date: "date", time: "time", timedelta: "span"}
TYPES = {
    "text": pa.string(),
    MIXED: pa.string(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "long": pa.int64(),
    "float": pa.float64(),
    "moment": pa.timestamp("us"),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "span": pa.duration("us"),
}
WIDER = {frozenset({"int", "float"}): "float", frozenset({"int", "long"}): "long"}


class Carry:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (closed by close)
        self._shapes: dict[str, Shape] = {}
        self._arrow_schema: Any = None
        self._batches = 0
        self._hash = hashlib.sha256()

    def close(self) -> None:
        self._file.close()

    def add(self, batch: Batch) -> None:
        kept: Any = batch.table
        if kept is not None:
            self._arrow_schema = kept.schema
        else:
            names = dict.fromkeys(chain.from_iterable(batch.rows))
            if len(names.keys() | self._shapes.keys()) > MAX_COLUMNS:
                raise JobError(f"The input has more than {MAX_COLUMNS:,} columns. Put varying keys under one column.")
            kept = {name: [row.get(name) for row in batch.rows] for name in names}
            for name, values in kept.items():
                self._shapes[name] = _merged(self._shapes.get(name), _shape_of(values))
        self._file.write(stored := pickle.dumps((len(batch.rows), kept), pickle.HIGHEST_PROTOCOL))
        self._hash.update(stored + pickle.dumps((batch.lines, batch.problems)))
        self._batches += 1

    @property
    def digest(self) -> str:
        """Equal only for equal input."""
        return self._hash.hexdigest()

    @property
    def schema(self) -> Any:
        if self._arrow_schema is not None:
            return self._arrow_schema
        return pa.schema([(name, _arrow_type(_settled(shape))) for name, shape in self._shapes.items()])

    def tables(self) -> Iterator[Any]:
        schema = self.schema
        self._file.seek(0)
        for _ in range(self._batches):
            count, kept = pickle.load(self._file)
            if isinstance(kept, dict):
                columns = [self._array(kept.get(field.name, [None] * count), field) for field in schema]
                kept = pa.Table.from_arrays(columns, schema=schema)
            yield kept

    def _array(self, values: list[Any], field: Any) -> Any:
        if _settled(self._shapes[field.name]) == MIXED:
            values = list(map(_as_text, values))
        return pa.array(values, field.type)


def _as_text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return value.isoformat() if isinstance(value, date | time) else json_text(value)


def _shape_of(values: list[Any], depth: int = 0) -> Shape:
    kinds = set(map(type, values)) - {type(None)}
    if depth > MAX_DEPTH or (len(kinds) > 1 and kinds != {int, float}):
        return MIXED
    if int in kinds:
        largest = max(abs(value) for value in values if type(value) is int)
        whole = "int" if largest <= LARGEST_EXACT_FLOAT else "long" if largest < 2**63 else MIXED
        return _merged(whole, "float" if float in kinds else None)
    if kinds == {list}:
        return [_shape_of([item for value in values if value for item in value], depth + 1)]
    if kinds == {dict}:
        objects = [value for value in values if value is not None]
        keys = objects[0].keys()
        # A struct would give every object the keys of all the others.
        if not 0 < len(keys) <= MAX_FIELDS or any(each.keys() != keys for each in objects):
            return MIXED
        return {key: _shape_of([each[key] for each in objects], depth + 1) for key in keys}
    return NAMES.get(kinds.pop(), MIXED) if kinds else None


def _merged(one: Shape, other: Shape) -> Shape:
    if one is None or other is None or one == other:
        return other if one is None else one
    if isinstance(one, list) and isinstance(other, list):
        return [_merged(one[0], other[0])]
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        return {key: _merged(one[key], other[key]) for key in one}
    return WIDER.get(frozenset({one, other}), MIXED) if isinstance(one, str) and isinstance(other, str) else MIXED


def _settled(shape: Shape) -> Shape:
    """A column with a mixed part anywhere becomes JSON text as a whole."""
    parts = shape.values() if isinstance(shape, dict) else shape if isinstance(shape, list) else ()
    return MIXED if any(_settled(part) == MIXED for part in parts) else shape


def _arrow_type(shape: Shape) -> Any:
    if isinstance(shape, list):
        return pa.list_(_arrow_type(shape[0]))
    if isinstance(shape, dict):
        return pa.struct([(key, _arrow_type(part)) for key, part in shape.items()])
    return TYPES[shape or "text"]
