"""The interface of a dialect, which is a provider's format for requests and responses.

A profile names its dialect, so code outside this package does not depend on either format.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from bulkgen.providers.profiles import Profile
from bulkgen.providers.reply import Reply
from bulkgen.records import Json, Request


class AnswerFormat(Struct):
    """How to ask one provider to follow a schema: with a system instruction, with `response_format`, or with both."""

    instruction: str | None
    response_format: Json | None


class ReplyReader(Protocol):
    """Builds a reply from a response's body, or from the events of a stream.

    A reader never raises. Anything that it cannot parse becomes the reply's failure.
    """

    # Whether the reader needs no more payloads.
    ended: bool
    # An error object that arrived in a successful response. The caller classifies it, because that needs the headers.
    error: Any

    @property
    def is_complete(self) -> bool:
        """Return whether the model has finished its answer, though the usage may be still to come."""

    def feed(self, payloads: list[bytes]) -> None:
        """Parse the whole body, or the data of the next events in order."""

    def populate(self, reply: Reply) -> None:
        """Copy what was parsed into the reply, including any failure other than `error`."""


class ReaderFactory(Protocol):
    def __call__(self, *, streamed: bool) -> ReplyReader: ...


class Dialect(NamedTuple):
    """The functions that encode requests and parse responses for one API."""

    # This path is appended to the base URL.
    route: str
    # Builds the headers that the API requires, including the key if there is one.
    build_headers: Callable[[Profile, str | None], dict[str, str]]
    # Builds the JSON body from a request, the messages that have followed it, the profile and the answer format.
    encode: Callable[[Request, list[Json], Profile, AnswerFormat | None], Json]
    create_reader: ReaderFactory
