"""Adapts a request's body to a provider: its dialect, its way of taking a schema, and its prompt cache breakpoints."""

from copy import deepcopy
from functools import lru_cache
from typing import Any

from bulkgen.providers.chat import CHAT
from bulkgen.providers.dialect import AnswerFormat, Dialect
from bulkgen.providers.messages import MESSAGES
from bulkgen.providers.profiles import Profile
from bulkgen.records import Json
from bulkgen.text import encode_json, to_json_text
from bulkgen.validation.schema import Schema, iter_subschemas

DIALECTS = {"chat": CHAT, "messages": MESSAGES}
# OpenAI's strict mode accepts these keywords. Any other schema is sent without strict mode, and validated locally.
STRICT_KEYWORDS = {
    "type", "properties", "required", "additionalProperties", "items", "enum", "const", "anyOf", "$ref", "$defs",
    "title", "description", "$schema", "pattern", "minItems", "maxItems", "minimum", "maximum",
}  # fmt: skip
# A "plain schema" provider does not accept these. `$ref` is among them because it may be recursive.
CONSTRAINT_KEYWORDS = {"$ref", "pattern", "minItems", "maxItems", "minimum", "maximum"}
CACHE_CONTROL = {"cache_control": {"type": "ephemeral"}}


def get_dialect(profile: Profile) -> Dialect:
    return DIALECTS[profile.api]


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


def add_cache_breakpoints(body: Json, examples: int) -> Json:
    """Return the body with cache breakpoints after the parts that all the job's requests share.

    The tools, the system prompt and the last of the `examples` leading messages each get a breakpoint, so that each can
    be reused without the later ones. A body that already has breakpoints is unchanged, because only four are allowed.
    """
    if b'"cache_control":' in encode_json(body):
        return body
    body = dict(body)
    messages = list(body["messages"])
    system_messages = 1 if messages[0]["role"] == "system" else 0
    indexes = {0} if system_messages else set()
    if examples:
        indexes.add(system_messages + examples - 1)
    for index in indexes:
        messages[index] = messages[index] | {"content": _add_breakpoint(messages[index]["content"])}
    if "system" in body:
        body["system"] = _add_breakpoint(body["system"])
    if body.get("tools"):
        body["tools"] = _add_breakpoint(body["tools"])
    return body | {"messages": messages}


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


def _add_breakpoint(content: Any) -> list[Json]:
    """Return the content as a list whose last item has `cache_control`."""
    *others, last = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return [*others, last | CACHE_CONTROL]
