"""The provider-neutral request, its identity, and its form on the wire."""

from typing import TypeGuard

from bulkgen.records import Json, Request, digest
from bulkgen.text import encode_json, json_text


def request_hash(request: Request, schema_digest: str | None, sample: int = 1) -> str:
    """What an answer belongs to. This is a stored format: a change would buy every answer again."""
    messages = request.messages
    if messages and messages[0]["role"] == "system" and isinstance(parts := messages[0].get("content"), list):
        messages = [{"role": "system", "content": text_of(parts)}, *messages[1:]]  # marks for a cache are no part of it
    identity = (request.model, messages, request.params, schema_digest)
    return digest(identity if sample == 1 else (*identity, sample))


def with_fields(request: Request, fields: Json) -> Request:
    """The request with some of its chat fields replaced."""
    params = request.params | fields
    model, max_tokens = params.pop("model", request.model), params.pop("max_tokens", request.max_tokens)
    return Request(model, request.messages, params, max_tokens)


def with_system(messages: list[Json], before: str | None = None, after: str | None = None) -> list[Json]:
    """Gather all system text into one message, placed first. It stays in parts only where they carry marks."""
    own = [message.get("content") for message in messages if message["role"] == "system"]
    rest = [message for message in messages if message["role"] != "system"]
    contents = [content for content in (before, *own, after) if text_of(content).strip()]
    if not contents:
        return rest
    if not any(map(_has_marks, contents)):
        return [{"role": "system", "content": "\n\n".join(map(text_of, contents))}, *rest]
    parts: list[Json] = []
    for content in contents:
        first, *others = content if _has_marks(content) else [{"type": "text", "text": text_of(content)}]
        parts += [first | {"text": "\n\n" + first["text"]} if parts else first, *others]
    return [{"role": "system", "content": parts}, *rest]


def _has_marks(content: object) -> TypeGuard[list[Json]]:
    if not isinstance(content, list):
        return False
    is_all_text = all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content)
    return is_all_text and any("cache_control" in part for part in content)


def text_of(content: object) -> str:
    """The text in a message's content, which may be a list of parts."""
    if isinstance(content, list):
        texts = (part.get("text") if isinstance(part, dict) else part for part in content)
        return "".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else "" if content is None else json_text(content)


def measure(body: Json) -> tuple[int, int]:
    """The bytes of a body's text, and its number of images, which are billed by neither bytes nor URL."""
    size, images = len(encode_json(body)), 0
    for message in body["messages"]:
        if isinstance(content := message.get("content"), list):
            pictures = [
                part for part in content if isinstance(part, dict) and part.get("type") in ("image_url", "image")
            ]
            images += len(pictures)
            size -= sum(len(encode_json(picture)) for picture in pictures)
    return size, images
