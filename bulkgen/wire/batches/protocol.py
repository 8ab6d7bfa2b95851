"""What every batch protocol offers."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from bulkgen.text import Json, encode_json
from bulkgen.wire.assembler import label_of, read_json
from bulkgen.wire.batches.calls import misshapen
from bulkgen.wire.dialect import Dialect
from bulkgen.wire.errors import note_error
from bulkgen.wire.reply import Fault, FaultKind, Reply


class View(Struct):
    """A batch as its provider shows it."""

    id: str
    # The provider's own word.
    status: str
    has_ended: bool = False
    is_cancelling: bool = False
    # It was found sound, and the queue had room for it.
    is_accepted: bool = True
    # None where the provider does not say.
    answered: int | None = None
    # The routes of its results, those of answers first.
    results: list[str] = []
    # The routes that delete what it keeps of ours.
    leftovers: list[str] = []
    # Why it failed validation, each with a line's number from 1, or None for the whole batch.
    problems: list[tuple[int | None, Fault]] = []


class Found(NamedTuple):
    """What a search for a batch whose create was not answered has come to."""

    id: str | None = None
    # Batches that may be it or someone else's, which only their results can tell.
    guesses: Sequence[str] = ()


class Framing(NamedTuple):
    """What stands before, between and after the lines of a batch's file."""

    start: bytes
    between: bytes
    end: bytes


class BatchProtocol(Protocol):
    """`token` is our own name for a batch. Every call raises CallError."""

    framing: Framing

    def line(self, custom_id: str, body: bytes) -> bytes: ...

    async def upload(self, path: Path) -> str | None:
        """The route that deletes the upload, if the protocol has one. It is safe to repeat."""

    async def create(self, token: str, path: Path, uploaded: str | None) -> View: ...

    async def look(self, batch_id: str) -> View: ...

    async def cancel(self, batch_id: str) -> None: ...

    async def find(self, token: str, requests: int, since: float) -> Found: ...

    async def stray_uploads(self, token: str) -> list[str]:
        """The routes that delete uploads whose replies never came."""

    def read(self, line: bytes) -> tuple[str, Reply] | None:
        """A result's custom id and reply, or None for a line that is no result."""


# The faults of lines that were not run, which say nothing of their rows.
EXPIRED = Fault(FaultKind.TRANSIENT, "batch_expired", "The batch expired before this request was run.")
CANCELLED = Fault(FaultKind.TRANSIENT, "batch_cancelled", "The batch was cancelled before this request was run.")
MISSING = Fault(FaultKind.TRANSIENT, "batch_missing", "The batch ended with no result for this request.")


def file_name(token: str) -> str:
    return f"bulkgen-{token}.jsonl"


def id_in(found: Any) -> str:
    """It becomes part of a route."""
    if not (isinstance(found, dict) and re.fullmatch(r"[\w:=-][\w.:=-]*", str(found.get("id") or ""), re.ASCII)):
        raise misshapen(found)
    return str(found["id"])


def table_in(found: Any, name: str) -> Json:
    inner = found.get(name) if isinstance(found, dict) else None
    return inner if isinstance(inner, dict) else {}


def items_in(found: Json) -> list[Json]:
    """Of a list's page. One that cannot be read must not pass for an empty one."""
    if not isinstance(items := found.get("data"), list):
        raise misshapen(found)
    return [item for item in items if isinstance(item, dict)]


def reply_in(dialect: Dialect, status: int, body: Any, request_id: Any = None) -> Reply:
    """One line's result, read and sorted as a live reply would be."""
    reply = Reply(http_status=status, request_id=label_of(request_id))
    if 200 <= status < 300:
        reader = dialect.new_reader(streamed=False)
        reader.add([body.encode() if isinstance(body, str) else encode_json(body)])  # OGX gives the body as text
        reader.fill(reply)
        if reader.error is not None:
            note_error(reply, reader.error)
        reply.maybe_billed = reply.maybe_billed or (reader.error is None and reply.fault is not None)
    else:
        note_error(reply, read_json(body.encode()) if isinstance(body, str) else body)
    reply.request_id = reply.request_id or reply.completion_id
    return reply
