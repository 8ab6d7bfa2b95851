"""Puts a schema to a provider, in the strictest form that it honours."""

from copy import deepcopy
from functools import lru_cache
from typing import Any

from bulkgen.providers.chat import CHAT
from bulkgen.providers.dialect import AnswerFormat, Dialect
from bulkgen.providers.messages import MESSAGES
from bulkgen.providers.profiles import Profile
from bulkgen.records import Json
from bulkgen.text import encode_json, json_text
from bulkgen.validation.schema import Schema, subschemas

# What OpenAI's strict mode takes. Anything else is sent without it, and still validated here.
STRICT_KEYWORDS = {
    "type", "properties", "required", "additionalProperties", "items", "enum", "const", "anyOf", "$ref", "$defs",
    "title", "description", "$schema", "pattern", "minItems", "maxItems", "minimum", "maximum",
}  # fmt: skip
# A `$ref` counts as one, since it may be recursive.
BOUNDS = {"$ref", "pattern", "minItems", "maxItems", "minimum", "maximum"}


@lru_cache(64)
def answer_format(schema: Schema, profile: Profile, has_tools: bool) -> AnswerFormat:
    document = schema.document
    instruction = f"Reply with JSON that fits this JSON Schema, and nothing else:\n{json_text(document)}"
    is_object = document.get("type") == "object"
    if not profile.response_format or not is_object or (has_tools and not profile.formats_beside_tools):
        return AnswerFormat(instruction, None)
    if profile.response_format == "object":
        return AnswerFormat(instruction, {"type": "json_object"})
    if schema.may_close and _is_strict(_closed(document)):
        document = _closed(document)
    has_bounds = any(part.keys() & BOUNDS for part in subschemas(document))
    if profile.response_format == "plain schema" and (has_bounds or not _is_strict(document)):
        return AnswerFormat(instruction, None)
    wanted = {"name": "answer", "schema": document} | ({"strict": True} if _is_strict(document) else {})
    return AnswerFormat(None if profile.shows_schema else instruction, {"type": "json_schema", "json_schema": wanted})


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


# The dialects that a profile can name.


DIALECTS = {"chat": CHAT, "messages": MESSAGES}


def dialect_of(profile: Profile) -> Dialect:
    return DIALECTS[profile.api]


# Marks what requests have in common, for providers that cache only what is marked.


MARK = {"cache_control": {"type": "ephemeral"}}


def marked(body: Json, examples: int) -> Json:
    """Tools, system text and the first `examples` other messages each get a mark, so that each serves by itself.

    A request with marks of its own is left as it is, since only four are allowed.
    """
    if b'"cache_control":' in encode_json(body):
        return body
    body, messages = dict(body), list(body["messages"])
    first = int(messages[0]["role"] == "system")
    for place in {*range(first), *([first + examples - 1] if examples else [])}:
        messages[place] = messages[place] | {"content": _with_mark(messages[place]["content"])}
    if "system" in body:
        body["system"] = _with_mark(body["system"])
    if body.get("tools"):
        body["tools"] = _with_mark(body["tools"])
    return body | {"messages": messages}


def _with_mark(content: Any) -> list[Json]:
    *others, last = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return [*others, last | MARK]
