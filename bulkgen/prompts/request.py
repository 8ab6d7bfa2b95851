"""Functions on provider-neutral requests: hashing them and changing them."""

from typing import TypeGuard

from bulkgen.records import Json, Prompt, Request, digest
from bulkgen.text import to_json_text

# Delivery fields choose the price, the speed or the cache. They cannot change the answer, so they are not hashed.
DELIVERY_FIELDS = frozenset(
    {"service_tier", "speed", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)


def request_hash(
    request: Request, schema_digest: str | None, sample: int = 1, hashed_fields: Json | None = None
) -> str:
    """Return the hash under which a request's answers are stored.

    This is a stored format. If it changed, every answer would be paid for again. With `hashed_fields`, the result is
    the hash that versions before 0.3.0 gave the request when it had those delivery fields.
    """
    params = request.params
    if not DELIVERY_FIELDS.isdisjoint(params):
        params = without_delivery_fields(params)
    if hashed_fields:
        params = params | hashed_fields
    messages = request.messages
    if messages and messages[0]["role"] == "system":
        content = messages[0].get("content")
        if isinstance(content, list):
            # Only the text counts, so that adding a cache breakpoint does not make a new request.
            messages = [{"role": "system", "content": content_text(content)}, *messages[1:]]
    identity = (request.model, messages, params, schema_digest)
    return digest(identity if sample == 1 else (*identity, sample))


def delivery_fields(params: Json) -> Json:
    return {name: value for name, value in params.items() if name in DELIVERY_FIELDS}


def without_delivery_fields(params: Json) -> Json:
    return {name: value for name, value in params.items() if name not in DELIVERY_FIELDS}


def replace_chat_fields(request: Request, fields: Json) -> Request:
    """Return a copy of the request in which these chat fields are replaced."""
    params = request.params | fields
    model = params.pop("model", request.model)
    max_tokens = params.pop("max_tokens", request.max_tokens)
    return Request(model, request.messages, params, max_tokens)


def read_prompt(request: Request) -> Prompt:
    contents = {message["role"]: message.get("content") for message in request.messages}
    return Prompt(content_text(contents.get("system")), content_text(contents.get("user")))


def list_attachments(request: Request) -> list[Json]:
    """Return the images and files of a request's last user message."""
    content = {message["role"]: message.get("content") for message in request.messages}.get("user")
    parts = content if isinstance(content, list) else []
    return [part for part in parts if isinstance(part, dict) and "text" not in part]


def replace_prompt(request: Request, prompt: Prompt | None) -> Request:
    """Return the request as it was with another prompt, if there is one."""
    if prompt is None:
        return request
    messages = [message for message in request.messages if message["role"] != "system"]
    last_user = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=None)
    if last_user is not None:
        attachments = list_attachments(request)
        content = [{"type": "text", "text": prompt.user}, *attachments] if attachments else prompt.user
        messages[last_user] = {"role": "user", "content": content}
    system = [{"role": "system", "content": prompt.system}] if prompt.system else []
    return Request(request.model, [*system, *messages], request.params, request.max_tokens)


def merge_system_messages(messages: list[Json], before: str | None = None, after: str | None = None) -> list[Json]:
    """Merge all system messages into one at the start, with `before` and `after` added around their text.

    The content is a string, unless some part has a cache breakpoint, which only a list of parts can carry.
    """
    system_contents = [message.get("content") for message in messages if message["role"] == "system"]
    other_messages = [message for message in messages if message["role"] != "system"]
    contents = [content for content in (before, *system_contents, after) if content_text(content).strip()]
    if not contents:
        return other_messages
    if not any(map(_has_breakpoint, contents)):
        return [{"role": "system", "content": "\n\n".join(map(content_text, contents))}, *other_messages]
    parts: list[Json] = []
    for content in contents:
        first, *rest = content if _has_breakpoint(content) else [{"type": "text", "text": content_text(content)}]
        if parts:
            first = first | {"text": "\n\n" + first["text"]}
        parts += [first, *rest]
    return [{"role": "system", "content": parts}, *other_messages]


def content_text(content: object) -> str:
    """Return the text of a message's content, which may be a list of parts."""
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        texts = (part.get("text") if isinstance(part, dict) else part for part in content)
        return "".join(text for text in texts if isinstance(text, str))
    return "" if content is None else to_json_text(content)


def _has_breakpoint(content: object) -> TypeGuard[list[Json]]:
    """Return whether the content is a list of text parts, at least one of which has a cache breakpoint."""
    if not isinstance(content, list):
        return False
    is_all_text = all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content)
    return is_all_text and any("cache_control" in part or "prompt_cache_breakpoint" in part for part in content)
