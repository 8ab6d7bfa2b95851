"""Puts a schema to a provider, in the strictest form that it honours."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from bulkgen.providers import Profile
from bulkgen.text import Json, json_text
from bulkgen.wire.dialect import AnswerFormat

# What OpenAI's strict mode takes. Anything else is sent without it, and still validated here.
STRICT_KEYWORDS = {
    "type", "properties", "required", "additionalProperties", "items", "enum", "const", "anyOf", "$ref", "$defs",
    "title", "description", "$schema", "pattern", "minItems", "maxItems", "minimum", "maximum",
}  # fmt: skip
# A `$ref` counts as one, since it may be recursive.
BOUNDS = {"$ref", "pattern", "minItems", "maxItems", "minimum", "maximum"}
SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
DATA_KEYWORDS = ("enum", "const", "default", "examples")


def answer_format(document: Json, profile: Profile, has_tools: bool, *, may_close: bool) -> AnswerFormat:
    instruction = f"Reply with JSON that fits this JSON Schema, and nothing else:\n{json_text(document)}"
    is_object = document.get("type") == "object"
    if not profile.response_format or not is_object or (has_tools and not profile.formats_beside_tools):
        return AnswerFormat(instruction, None)
    if profile.response_format == "object":
        return AnswerFormat(instruction, {"type": "json_object"})
    if may_close and _is_strict(_closed(document)):
        document = _closed(document)
    has_bounds = any(part.keys() & BOUNDS for part in subschemas(document))
    if profile.response_format == "plain schema" and (has_bounds or not _is_strict(document)):
        return AnswerFormat(instruction, None)
    wanted = {"name": "answer", "schema": document} | ({"strict": True} if _is_strict(document) else {})
    return AnswerFormat(None if profile.shows_schema else instruction, {"type": "json_schema", "json_schema": wanted})


def subschemas(part: Any) -> Iterator[Json]:
    if isinstance(part, list):
        for each in part:
            yield from subschemas(each)
    elif isinstance(part, dict):
        yield part
        for key, value in part.items():
            if key not in DATA_KEYWORDS:
                yield from subschemas(list(value.values()) if key in SCHEMA_MAPS and isinstance(value, dict) else value)


def _closed(document: Json) -> Json:
    """As strict mode wants it: every object with all its properties, and no others."""
    document = deepcopy(document)
    for part in subschemas(document):
        part.pop("default", None)
        if "properties" in part and not part.get("additionalProperties"):
            part["required"], part["additionalProperties"] = list(part["properties"]), False
    return document


def _is_strict(root: Json) -> bool:
    def meets_rules(part: Json) -> bool:
        kinds = part.get("type", ())
        is_closed = part.get("additionalProperties") is False
        all_required = set(part.get("required", ())) == set(part.get("properties", ()))
        described = bool(kinds) or "anyOf" in part or part.keys() == {"$ref"}
        object_fits = "object" not in kinds or (is_closed and all_required)
        array_fits = "array" not in kinds or "items" in part
        return described and object_fits and array_fits and part.keys() <= STRICT_KEYWORDS

    return root.get("type") == "object" and "anyOf" not in root and all(map(meets_rules, subschemas(root)))
