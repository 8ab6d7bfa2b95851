"""The shapes of a chat completion, and of a stream's chunks."""

from typing import Any, Literal

from msgspec import Struct

from bulkgen.text import Json


class Message(Struct, gc=False):
    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_details: Any = None
    refusal: Any = None
    tool_calls: list[Json] | None = None


class Choice(Struct, gc=False):
    index: int | None = 0
    delta: Message | None = None
    message: Message | None = None
    finish_reason: str | None = None
    # A gateway's word for it can be kinder than that of the provider behind it.
    native_finish_reason: Any = None
    logprobs: Any = None
    error: Any = None


class Chunk(Struct, gc=False):
    id: Any = None
    model: Any = None
    choices: list[Choice] | None = None
    usage: Any = None
    service_tier: Any = None
    x_groq: Any = None
    error: Any = None


class PlainDelta(Struct, gc=False):
    content: str
    reasoning_content: None = None
    reasoning: None = None
    reasoning_details: None = None
    refusal: None = None
    tool_calls: None = None


class PlainChoice(Struct, gc=False):
    delta: PlainDelta
    index: Literal[0] = 0
    finish_reason: None = None
    logprobs: None = None
    error: None = None


class PlainChunk(Struct, gc=False):
    """A chunk that holds text and nothing else, as nearly all do. Its decoder refuses any other."""

    choices: tuple[PlainChoice]
    usage: None = None
    x_groq: None = None
    error: None = None
