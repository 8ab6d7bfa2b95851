"""The chat completions dialect."""

from typing import Any

from bulkgen.prompts.request import Request, with_system
from bulkgen.providers import Profile
from bulkgen.text import Json
from bulkgen.wire.assembler import Assembler
from bulkgen.wire.dialect import AnswerFormat, Dialect


def _encode(request: Request, later: list[Json], profile: Profile, answer_format: AnswerFormat | None) -> Json:
    messages = request.messages + later if later else request.messages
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


def _credentials(profile: Profile, key: str) -> dict[str, str]:
    return {profile.key_header: f"Bearer {key}" if profile.key_header == "Authorization" else key}


CHAT = Dialect("/chat/completions", _credentials, _encode, Assembler)
