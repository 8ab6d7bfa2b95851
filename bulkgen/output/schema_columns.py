"""Typed columns for a schema's top-level fields. What has no Arrow type is JSON text."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa

from bulkgen.records import Json
from bulkgen.text import json_text

# A schema may refer to itself, and an Arrow type may not.
MAX_DEPTH = 8
# Beyond about this, an integer has no float.
LARGEST_REAL = 1e308


class Column(NamedTuple):
    type: Any
    convert: Callable[[Any], Any]

    def value(self, given: Any) -> Any:
        return None if given is None else self.convert(given)


def _whole(value: float) -> int | None:
    return int(value) if -(2**63) <= value < 2**63 else None


def _real(value: float) -> float | None:
    return float(value) if abs(value) < LARGEST_REAL else None


JSON_TEXT = Column(pa.string(), json_text)
SCALARS = {
    "string": Column(pa.string(), str),
    "integer": Column(pa.int64(), _whole),
    "number": Column(pa.float64(), _real),
    "boolean": Column(pa.bool_(), bool),
}
KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def columns_of(schema: Json) -> dict[str, Column]:
    return _properties(_resolved(schema, schema), schema, 0)


def _properties(part: Json, root: Json, depth: int) -> dict[str, Column]:
    parts = [part, *(_resolved(each, root) for each in part.get("allOf", ()))]
    return {name: _column(inner, root, depth) for each in parts for name, inner in each.get("properties", {}).items()}


def _resolved(part: Any, root: Json) -> Json:
    """The part behind any `$ref`, and behind a choice between one thing and null."""
    for _ in range(MAX_DEPTH):
        if not isinstance(part, dict):
            break
        choices = _choices_but_null(part)
        if str(part.get("$ref"))[:2] in ("#", "#/"):
            part = _pointed_at(part["$ref"], root)
        elif len(choices) == 1 and "properties" not in part:
            part = choices[0]
        else:
            return part
    return {}


def _choices_but_null(part: Json) -> list[Any]:
    choices = part.get("anyOf") or part.get("oneOf")
    if not choices and "type" not in part:
        choices = part.get("allOf")
    return [choice for choice in choices or () if not isinstance(choice, dict) or choice.get("type") != "null"]


def _pointed_at(pointer: str, root: Json) -> Any:
    target: Any = root
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")  # JSON Pointer's escapes
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _kind_of(part: Json) -> str | None:
    """The one JSON type, null aside, that the part allows."""
    values = part.get("enum", [part["const"]] if "const" in part else [])
    declared = part.get("type", [KINDS.get(type(value), "other") for value in values])
    kinds = ({declared} if isinstance(declared, str) else set(declared)) - {"null"}
    if kinds == {"integer", "number"}:
        return "number"
    return kinds.pop() if len(kinds) == 1 else None


def _column(given: Any, root: Json, depth: int) -> Column:
    part = _resolved(given, root)
    kind = _kind_of(part)
    if kind == "array" and depth < MAX_DEPTH and isinstance(part.get("items"), dict) and "prefixItems" not in part:
        item = _column(part["items"], root, depth + 1)
        return Column(pa.list_(item.type), lambda values: [item.value(each) for each in values])
    if kind == "object" and depth < MAX_DEPTH and (inner := _properties(part, root, depth + 1)):
        struct = pa.struct([(name, column.type) for name, column in inner.items()])
        return Column(struct, lambda value: {name: column.value(value.get(name)) for name, column in inner.items()})
    return SCALARS.get(kind or "", JSON_TEXT)
