"""The chat completions dialect."""

from typing import Any

from msgspec import Struct

from bulkgen.prompts.request import Request, with_system
from bulkgen.providers import Profile
from bulkgen.text import Json


class AnswerFormat(Struct):
    """How a schema is put to one provider."""

    instruction: str | None
    response_format: Json | None


def wire_body(request: Request, later: list[Json], profile: Profile, answer_format: AnswerFormat | None) -> Json:
    """The JSON to send. `later` is the conversation since the row's own messages."""
    messages = request.messages + later if later else request.messages
    body: dict[str, Any] = {"model": request.model, "messages": messages, **request.params}
    if answer_format:
        if answer_format.instruction:
            body["messages"] = with_system(messages, after=answer_format.instruction)
        if answer_format.response_format:
            body["response_format"] = answer_format.response_format
    if request.max_tokens is not None:
        body[profile.max_tokens_field] = request.max_tokens
    body["stream"] = profile.streams
    if profile.streams and profile.needs_stream_options:
        body["stream_options"] = {"include_usage": True}
    return body
