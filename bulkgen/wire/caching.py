"""Marks what requests have in common, for providers that cache only what is marked."""

from typing import Any

from bulkgen.text import Json, encode_json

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
