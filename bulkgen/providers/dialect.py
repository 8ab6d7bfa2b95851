"""A way of speaking to a server. A profile names one, and nothing above `wire` knows which."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from bulkgen.providers.profiles import Profile
from bulkgen.providers.reply import Reply
from bulkgen.records import Json, Request


class AnswerFormat(Struct):
    """How a schema is put to one provider."""

    instruction: str | None
    response_format: Json | None


class ReplyReader(Protocol):
    """Takes a body, or a stream's payloads in order. It never raises: what it cannot read becomes a fault."""

    # No more payloads are wanted.
    ended: bool
    # An error that came inside a successful reply.
    error: Any

    @property
    def complete(self) -> bool: ...

    def add(self, payloads: list[bytes]) -> None: ...

    def fill(self, reply: Reply) -> None: ...


class NewReader(Protocol):
    def __call__(self, *, streamed: bool) -> ReplyReader: ...


class Dialect(NamedTuple):
    # After the base URL.
    route: str
    # The headers that it needs, with the key if there is one.
    headers: Callable[[Profile, str | None], dict[str, str]]
    # From a request, the conversation since, and the job's schema, to the JSON to send.
    encode: Callable[[Request, list[Json], Profile, AnswerFormat | None], Json]
    new_reader: NewReader
