"""Tells a provider which parts of a prompt to cache, for the models that cache only at breakpoints."""

from typing import Any

from bulkgen.providers.model_names import is_gpt_from
from bulkgen.providers.profiles import Profile
from bulkgen.records import Json
from bulkgen.text import encode_json

CACHE_CONTROL = {"cache_control": {"type": "ephemeral"}}
EXPLICIT_MODE = {"mode": "explicit"}
OPENAI_BREAKPOINT = {"prompt_cache_breakpoint": EXPLICIT_MODE}
TURN_ROLES = ("user", "assistant")


def add_cache_fields(body: Json, profile: Profile, examples: int, *, prompt_cache: bool) -> Json:
    """Return the body with the cache fields that its model needs.

    `examples` is the number of leading turns that all the job's requests share. With `prompt_cache`, these and the
    system message each get a breakpoint, so that each can be reused without what follows it. A body that already has
    breakpoints gets no more, because only four are allowed.
    """
    model = body["model"]
    if is_gpt_from(model, profile.explicit_cache_from):
        # By default the model writes each whole prompt to the cache, which costs extra and which no other row can read.
        body = {**body, "prompt_cache_options": body.get("prompt_cache_options", EXPLICIT_MODE)}
        if prompt_cache and b'"prompt_cache_breakpoint":' not in encode_json(body):
            # OpenAI may ignore a breakpoint in an assistant's message, so the turn before the last gets one too.
            body["messages"] = _mark_messages(body["messages"], (examples - 1, examples), OPENAI_BREAKPOINT)
        return body

    prefix = profile.cache_control_model_prefix
    if prefix is None or not model.startswith(prefix) or b'"cache_control":' in encode_json(body):
        return body
    marked = {name: _mark_content(body[name], CACHE_CONTROL) for name in ("system", "tools") if body.get(name)}
    return body | marked | {"messages": _mark_messages(body["messages"], (examples,), CACHE_CONTROL)}


def count_turns(messages: list[Json]) -> int:
    return sum(message["role"] in TURN_ROLES for message in messages)


def _mark_messages(messages: list[Json], turn_numbers: tuple[int, ...], marker: Json) -> list[Json]:
    """Add the marker to the last message before the first turn, and to the turns with these numbers, counted from 1."""
    turn_indexes = [index for index, message in enumerate(messages) if message["role"] in TURN_ROLES]
    indexes = {turn_indexes[number - 1] for number in turn_numbers if number > 0}
    if turn_indexes:
        indexes.add(turn_indexes[0] - 1)
    return [
        message | {"content": _mark_content(message["content"], marker)}
        if index in indexes and message.get("content")
        else message
        for index, message in enumerate(messages)
    ]


def _mark_content(content: Any, marker: Json) -> list[Json]:
    """Return the content as a list whose last item has the marker."""
    *others, last = content if isinstance(content, list) else [content]
    return [*others, (last if isinstance(last, dict) else {"type": "text", "text": last}) | marker]
