"""Chooses how to ask a provider for an answer that fits the job's schema."""

from copy import deepcopy
from functools import lru_cache

from bulkgen.providers.dialect import AnswerFormat
from bulkgen.providers.profiles import Profile
from bulkgen.records import Json
from bulkgen.text import to_json_text
from bulkgen.validation.schema import Schema, iter_subschemas

# OpenAI's strict mode accepts these keywords. Any other schema is sent without strict mode, and validated locally.
STRICT_KEYWORDS = {
    "type", "properties", "required", "additionalProperties", "items", "enum", "const", "anyOf", "$ref", "$defs",
    "title", "description", "$schema", "pattern", "minItems", "maxItems", "minimum", "maximum",
}  # fmt: skip
# A "plain schema" provider does not accept these. `$ref` is among them because it may be recursive.
CONSTRAINT_KEYWORDS = {"$ref", "pattern", "minItems", "maxItems", "minimum", "maximum"}


@lru_cache(64)
def choose_answer_format(schema: Schema, profile: Profile, has_tools: bool) -> AnswerFormat:
    """Choose the strictest way of asking for this schema that the provider supports."""
    document = schema.document
    instruction = f"Reply with JSON that fits this JSON Schema, and nothing else:\n{to_json_text(document)}"
    is_object = document.get("type") == "object"
    conflicts_with_tools = has_tools and not profile.supports_format_with_tools
    if not profile.response_format or not is_object or conflicts_with_tools:
        return AnswerFormat(instruction, None)
    if profile.response_format == "object":
        return AnswerFormat(instruction, {"type": "json_object"})

    if schema.may_forbid_extra_properties:
        closed = _close_objects(document)
        if _fits_strict_mode(closed):
            document = closed
    is_strict = _fits_strict_mode(document)
    has_constraints = any(subschema.keys() & CONSTRAINT_KEYWORDS for subschema in iter_subschemas(document))
    if profile.response_format == "plain schema" and (has_constraints or not is_strict):
        return AnswerFormat(instruction, None)
    json_schema: Json = {"name": "answer", "schema": document}
    if is_strict:
        json_schema["strict"] = True
    response_format = {"type": "json_schema", "json_schema": json_schema}
    return AnswerFormat(None if profile.model_sees_schema else instruction, response_format)


def _close_objects(document: Json) -> Json:
    """Return a copy in which objects require all their properties and allow no others, as strict mode demands."""
    document = deepcopy(document)
    for subschema in iter_subschemas(document):
        subschema.pop("default", None)
        if "properties" in subschema and not subschema.get("additionalProperties"):
            subschema["required"] = list(subschema["properties"])
            subschema["additionalProperties"] = False
    return document


def _fits_strict_mode(document: Json) -> bool:
    if document.get("type") != "object" or "anyOf" in document:
        return False
    return all(map(_subschema_fits_strict_mode, iter_subschemas(document)))


def _subschema_fits_strict_mode(subschema: Json) -> bool:
    types = subschema.get("type", ())
    is_closed = subschema.get("additionalProperties") is False
    requires_all = set(subschema.get("required", ())) == set(subschema.get("properties", ()))
    has_type = bool(types) or "anyOf" in subschema or subschema.keys() == {"$ref"}
    object_fits = "object" not in types or (is_closed and requires_all)
    array_fits = "array" not in types or "items" in subschema
    return has_type and object_fits and array_fits and subschema.keys() <= STRICT_KEYWORDS
