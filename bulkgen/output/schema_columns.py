"""Maps the top-level properties of a JSON Schema to typed Arrow columns.

A property that has no matching Arrow type becomes a column of JSON text.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa

from bulkgen.records import Json
from bulkgen.text import to_json_text
from bulkgen.validation.schema import follow_pointer

# A schema may be recursive, but an Arrow type cannot be.
MAX_DEPTH = 8
# An integer much larger than this cannot be converted to a float.
MAX_FLOAT = 1e308
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


class SchemaColumn(NamedTuple):
    """An Arrow type, and the function that converts a JSON value to it.

    A Pydantic validator may leave a value of another type. That becomes JSON text in a text column, and otherwise null.
    """

    type: Any
    converter: Callable[[Any], Any]

    def convert(self, value: Any) -> Any:
        return None if value is None else self.converter(value)


def _to_text(value: object) -> str:
    return value if isinstance(value, str) else to_json_text(value)


def _to_bool(value: object) -> bool | None:
    return value if isinstance(value, bool) else None


def _to_int64(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and -(2**63) <= value < 2**63 and value == int(value) else None


def _to_float64(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and abs(value) < MAX_FLOAT else None


JSON_TEXT_COLUMN = SchemaColumn(pa.string(), to_json_text)
SCALAR_COLUMNS = {
    "string": SchemaColumn(pa.string(), _to_text),
    "integer": SchemaColumn(pa.int64(), _to_int64),
    "number": SchemaColumn(pa.float64(), _to_float64),
    "boolean": SchemaColumn(pa.bool_(), _to_bool),
}


def build_schema_columns(schema: Json) -> dict[str, SchemaColumn]:
    """Return a column for each top-level property of the schema, by the property's name."""
    return _build_property_columns(resolve_subschema(schema, schema), schema, depth=0)


def build_answer_column(schema: Json) -> SchemaColumn:
    """Return one column for a whole answer. For an object, it is a struct of the top-level properties."""
    fields = build_schema_columns(schema)
    return _struct_column(fields) if fields else _build_column(schema, schema, depth=0)


def _build_property_columns(schema: Json, root: Json, depth: int) -> dict[str, SchemaColumn]:
    return {name: _build_column(subschema, root, depth) for name, subschema in list_properties(schema, root).items()}


def list_properties(schema: Json, root: Json) -> Json:
    """Return the schema of each property of an object, including those that it gets through `allOf`."""
    parts = [schema, *(resolve_subschema(part, root) for part in schema.get("allOf", ()))]
    return {name: subschema for part in parts for name, subschema in part.get("properties", {}).items()}


def _build_column(subschema: Any, root: Json, depth: int) -> SchemaColumn:
    schema = resolve_subschema(subschema, root)
    json_type = find_json_type(schema)
    if depth < MAX_DEPTH:
        if json_type == "array" and isinstance(schema.get("items"), dict) and "prefixItems" not in schema:
            return _list_column(_build_column(schema["items"], root, depth + 1))
        if json_type == "object" and (fields := _build_property_columns(schema, root, depth + 1)):
            return _struct_column(fields)
    return SCALAR_COLUMNS.get(json_type or "", JSON_TEXT_COLUMN)


def _list_column(item: SchemaColumn) -> SchemaColumn:
    def convert(values: object) -> list[Any] | None:
        return [item.convert(value) for value in values] if isinstance(values, list) else None

    return SchemaColumn(pa.list_(item.type), convert)


def _struct_column(fields: dict[str, SchemaColumn]) -> SchemaColumn:
    def convert(value: object) -> Json | None:
        if not isinstance(value, dict):
            return None
        return {name: column.convert(value.get(name)) for name, column in fields.items()}

    return SchemaColumn(pa.struct([(name, column.type) for name, column in fields.items()]), convert)


def find_json_type(schema: Json) -> str | None:
    """Return the one JSON type besides null that the schema allows, or None if there is not exactly one."""
    literals = schema.get("enum", [schema["const"]] if "const" in schema else [])
    declared = schema.get("type", [JSON_TYPES.get(type(literal), "other") for literal in literals])
    types = {declared} if isinstance(declared, str) else set(declared)
    types.discard("null")
    if types == {"integer", "number"}:
        return "number"
    return types.pop() if len(types) == 1 else None


def resolve_subschema(schema: Any, root: Json) -> Json:
    """Follow local references, and unwrap a union of one type with null. Return {} if that leads to no schema."""
    for _ in range(MAX_DEPTH):
        if not isinstance(schema, dict):
            break
        alternatives = _non_null_alternatives(schema)
        if str(schema.get("$ref"))[:2] in ("#", "#/"):
            schema = follow_pointer(schema["$ref"], root)
        elif len(alternatives) == 1 and "properties" not in schema:
            schema = alternatives[0]
        else:
            return schema
    return {}


def _non_null_alternatives(schema: Json) -> list[Any]:
    options = schema.get("anyOf") or schema.get("oneOf")
    if not options and "type" not in schema:
        options = schema.get("allOf")
    return [option for option in options or () if not isinstance(option, dict) or option.get("type") != "null"]
