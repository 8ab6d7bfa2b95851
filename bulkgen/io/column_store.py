"""Keeps the input's columns on disk until they are carried into the output.

A column's type is known only after its last row, so values are kept as they came and typed on the way out.
"""

import pickle
import tempfile
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from typing import Any, NamedTuple

import pyarrow as pa

from bulkgen.errors import JobError
from bulkgen.io.arrow import array_of
from bulkgen.io.chunks import MAX_COLUMNS, RowChunk
from bulkgen.records import Json
from bulkgen.text import json_text

MAX_FIELDS = 64
MAX_DEPTH = 8
LARGEST_EXACT_FLOAT = 2**53
LARGEST_INT64 = 2**63 - 1

# What a column's values have in common: None while all are null, a key of TYPES, [item form] or {key: form}.
Form = str | list[Any] | dict[str, Any] | None
# Values that no one type holds, which are carried as text.
MIXED = "mixed"
FORMS = {str: "text", bool: "bool", float: "float", datetime: "moment", date: "date", time: "time", timedelta: "span"}
TYPES = {
    "text": pa.string(),
    MIXED: pa.string(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "long": pa.int64(),  # too large to share a column with floats
    "float": pa.float64(),
    "moment": pa.timestamp("us"),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "span": pa.duration("us"),
}
WIDER = {frozenset({"int", "float"}): "float", frozenset({"int", "long"}): "long"}


class Stored(NamedTuple):
    """One batch on disk."""

    rows: int
    # From a format that has its own types, and then there are no `columns`.
    table: Any
    # Each a list of Python values, or an Arrow array if it is all text.
    columns: dict[str, Any]


class ColumnStore:
    """Takes every batch through `add`, and then gives them back as tables of one schema."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (closed by close)
        self._forms: dict[str, Form] = {}
        self._arrow_schema: Any = None
        self._types: dict[str, Any] = {}
        self._batches = 0

    def close(self) -> None:
        self._file.close()

    def add(self, batch: RowChunk) -> None:
        columns = {}
        if batch.table is not None:
            self._arrow_schema = batch.table.schema
        elif len(self._forms.keys() | batch.names) > MAX_COLUMNS:
            raise JobError(f"The input has more than {MAX_COLUMNS:,} columns. Put varying keys under one column.")
        else:
            self._types.update(batch.types)
            columns = {name: self._take_column(name, batch.column(name)) for name in batch.names}
        pickle.dump(Stored(len(batch), batch.table, columns), self._file, pickle.HIGHEST_PROTOCOL)
        self._batches += 1

    def _take_column(self, name: str, values: list[Any]) -> Any:
        if name in self._types:
            self._forms[name] = None
            return array_of(values, self._types[name])
        form = _form_of(values)
        self._forms[name] = _merged(self._forms.get(name), form)
        # Text stays text whatever later rows hold, and Arrow is much quicker to store and load than a list.
        return pa.array(values, pa.string()) if form == "text" else values

    @property
    def schema(self) -> Any:
        if self._arrow_schema is not None:
            return self._arrow_schema
        return pa.schema(
            [(name, self._types.get(name) or _arrow_type(_settled(form))) for name, form in self._forms.items()]
        )

    def tables(self) -> Iterator[Any]:
        schema = self.schema
        self._file.seek(0)
        for _ in range(self._batches):
            stored: Stored = pickle.load(self._file)
            if stored.table is not None:
                yield stored.table
            elif schema.names:
                yield pa.Table.from_arrays([self._array(stored, field) for field in schema], schema=schema)
            else:  # this is how Arrow makes a table that has rows and no columns
                yield pa.table({"": pa.nulls(stored.rows)}).select([])

    def _array(self, stored: Stored, field: Any) -> Any:
        values = stored.columns.get(field.name)
        if values is None:
            values = [None] * stored.rows
        if not isinstance(values, list):
            return values
        if _settled(self._forms[field.name]) == MIXED:
            values = list(map(_as_text, values))
        return pa.array(values, field.type)


def _as_text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return value.isoformat() if isinstance(value, date | time) else json_text(value)


def _form_of(values: list[Any], depth: int = 0) -> Form:
    kinds = set(map(type, values)) - {type(None)}
    if depth > MAX_DEPTH or (len(kinds) > 1 and kinds != {int, float}):
        return MIXED
    if int in kinds:
        whole = _form_of_ints([value for value in values if type(value) is int])
        return _merged(whole, "float") if float in kinds else whole
    if kinds == {list}:
        return [_form_of([item for value in values if value for item in value], depth + 1)]
    if kinds == {dict}:
        return _form_of_objects([value for value in values if value is not None], depth)
    return FORMS.get(kinds.pop(), MIXED) if kinds else None


def _form_of_ints(values: list[int]) -> Form:
    largest = max(map(abs, values))
    if largest <= LARGEST_EXACT_FLOAT:
        return "int"
    return "long" if largest <= LARGEST_INT64 else MIXED


def _form_of_objects(objects: list[Json], depth: int) -> Form:
    keys = objects[0].keys()
    # A struct would give every object the keys of all the others.
    if not 0 < len(keys) <= MAX_FIELDS or any(each.keys() != keys for each in objects):
        return MIXED
    return {key: _form_of([each[key] for each in objects], depth + 1) for key in keys}


def _merged(one: Form, other: Form) -> Form:
    if one is None:
        return other
    if other is None or one == other:
        return one
    if isinstance(one, list) and isinstance(other, list):
        return [_merged(one[0], other[0])]
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        return {key: _merged(one[key], other[key]) for key in one}
    if isinstance(one, str) and isinstance(other, str):
        return WIDER.get(frozenset({one, other}), MIXED)
    return MIXED


def _settled(form: Form) -> Form:
    """A column with a mixed part anywhere becomes JSON text as a whole."""
    if form is None or isinstance(form, str):
        return form
    parts = form.values() if isinstance(form, dict) else form
    return MIXED if any(_settled(part) == MIXED for part in parts) else form


def _arrow_type(form: Form) -> Any:
    if isinstance(form, list):
        return pa.list_(_arrow_type(form[0]))
    if isinstance(form, dict):
        return pa.struct([(key, _arrow_type(part)) for key, part in form.items()])
    return TYPES[form or "text"]
