"""The chat completions dialect."""

from typing import Any

from bulkgen.prompts.request import Request, with_system
from bulkgen.providers import Profile
from bulkgen.text import Json
from bulkgen.wire.assembler import Assembler
from bulkgen.wire.dialect import AnswerFormat, Dialect
from bulkgen.wire.reply import BLOCKS


def _encode(request: Request, later: list[Json], profile: Profile, answer_format: AnswerFormat | None) -> Json:
    messages = [*request.messages, *map(_without_blocks, later)] if later else request.messages
    body: dict[str, Any] = {"model": request.model, "messages": messages, **request.params}
    if answer_format:
        if answer_format.instruction:
            body["messages"] = with_system(messages, after=answer_format.instruction)
        if answer_format.response_format:
            body["response_format"] = answer_format.response_format
    if request.max_tokens is not None:
        body[profile.max_tokens_field] = request.max_tokens
    if "seed" in body and profile.seed_field != "seed":
        body[profile.seed_field] = body.pop("seed")
    body["stream"] = profile.streams
    if profile.streams and profile.needs_stream_options:
        body["stream_options"] = {"include_usage": True}
    return body


def key_headers(profile: Profile, key: str | None) -> dict[str, str]:
    return {profile.key_header: f"Bearer {key}" if profile.key_header == "Authorization" else key} if key else {}


def _without_blocks(message: Json) -> Json:
    """A conversation may have begun in another dialect."""
    return {name: value for name, value in message.items() if name != BLOCKS}


CHAT = Dialect("/chat/completions", key_headers, _encode, Assembler)
