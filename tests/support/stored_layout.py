"""Describes the stored types, their constants and the journal's tables, so that a test can notice any change."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec import inspect

from bulkgen import records

SCHEMA = Path(records.__file__).with_name("state") / "schema.sql"


def describe_layout():
    """Return a line for each stored field, constant, table and index, under the name of its type or kind."""
    members = vars(records)
    stored_types = [
        value
        for value in members.values()
        if getattr(value, "__module__", "") == records.__name__
        and (hasattr(value, "__struct_fields__") or hasattr(value, "_fields"))
    ]
    layout = {info.cls.__name__: _describe_fields(info) for info in inspect.multi_type_info(stored_types)}
    layout["constants"] = sorted(f"{name} = {members[name]!r}" for name in records.__annotations__)
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(SCHEMA.read_text())
        statements = db.execute("SELECT sql FROM sqlite_schema WHERE sql NOT NULL ORDER BY name")
        layout["tables"] = [re.sub(r"\s+", " ", statement) for (statement,) in statements]
    return layout


def _describe_fields(info):
    """A positional field is named too, because that is the only sign that two of the same type have swapped places."""
    is_positional = getattr(info, "array_like", True)
    lines = []
    for index, field in enumerate(info.fields):
        key = f"{index} {field.encode_name}" if is_positional else field.encode_name
        lines.append(f"{key}: {_describe_type(field.type)}{_describe_default(field)}")
    return lines if is_positional else sorted(lines)


def _describe_default(field):
    if field.required:
        return ""
    default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    return "" if isinstance(default, msgspec.Struct) else f" = {default!r}"


def _describe_type(info):
    if hasattr(info, "cls"):
        return info.cls.__name__
    if isinstance(info, inspect.UnionType):
        return " | ".join(sorted(map(_describe_type, info.types)))
    parts = [getattr(info, name) for name in ("item_type", "key_type", "value_type") if hasattr(info, name)]
    arguments = ", ".join(map(_describe_type, [*parts, *getattr(info, "item_types", ())]))
    name = type(info).__name__.removesuffix("Type").lower()
    return f"{name}[{arguments}]" if arguments else name
