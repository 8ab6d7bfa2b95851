"""Leaves empty fields out of what is sent, because providers refuse many of them. The request hash still has them."""

from typing import Any

from bulkgen.config.settings import CHAT_FIELDS
from bulkgen.records import Json

# For these fields, an empty value means the same as none. That is not so for every field: an empty
# `web_search_options` turns searching on.
OPTIONAL_FIELDS = frozenset({
    *CHAT_FIELDS, "functions", "function_call", "stop_sequences", "modalities", "metadata", "thinking", "reasoning",
    "speed", "prompt_cache_key", "prompt_cache_retention",
})  # fmt: skip
# These fields are refused in a request that has no tools.
TOOL_OPTIONS = ("tool_choice", "parallel_tool_calls")
OPTIONAL_MESSAGE_FIELDS = ("name", "tool_calls", "function_call")
EMPTY_VALUES: tuple[Any, ...] = (None, "", [], {})
# This stands in for a blank content that cannot be left out.
EMPTY_CONTENT = "(empty)"


def drop_empty_params(params: Json) -> Json:
    """Return the params without those that are empty, or that depend on tools which the request does not have."""
    kept = {name: value for name, value in params.items() if name not in OPTIONAL_FIELDS or value not in EMPTY_VALUES}
    if isinstance(kept.get("stop"), list) and "" in kept["stop"]:
        return drop_empty_params(kept | {"stop": [sequence for sequence in kept["stop"] if sequence != ""]})
    if "tools" not in kept:
        for name in TOOL_OPTIONS:
            kept.pop(name, None)
    return kept


def drop_empty_message_fields(message: Json) -> Json:
    """Return the message without its empty optional fields, and without blank text beside other parts."""
    content = message.get("content")
    if len(message) <= 2 and type(content) is str:
        return message
    kept = {name: value for name, value in message.items() if value or name not in OPTIONAL_MESSAGE_FIELDS}
    if isinstance(content, list):
        kept["content"] = [part for part in content if not is_blank_text(part)] or ""
    return kept


def is_blank_text(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and not str(part.get("text") or "").strip()
