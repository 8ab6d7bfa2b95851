"""What every batch protocol offers."""

import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import aiohttp
from msgspec import Struct

from bulkgen.errors import RunError
from bulkgen.providers.connection import NETWORK_ERRORS, Connection, TooLargeError, read_body
from bulkgen.providers.dialect import Dialect
from bulkgen.providers.endpoints import Credentials
from bulkgen.providers.errors import note_error
from bulkgen.providers.headers import read_headers
from bulkgen.providers.parsing import label_of, read_json
from bulkgen.providers.profiles import url_of
from bulkgen.providers.reply import Fault, FaultKind, Reply
from bulkgen.records import Json
from bulkgen.text import encode_json, shorten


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


# Single calls to a provider's batch and file routes. None is repeated here, since a create must never be.


MAX_JSON_BYTES = 64 << 20
PIECE_BYTES = 1 << 20
# A file may take this long in all, so long as it keeps moving.
LONGEST_TRANSFER_S = 3600
LONGEST_CALL_S = 120


class CallError(Exception):
    def __init__(self, reply: Reply) -> None:
        assert reply.fault
        super().__init__(reply.fault.message)
        self.fault, self.status, self.retry_after_s = reply.fault, reply.http_status, reply.retry_after_s

    @property
    def may_pass(self) -> bool:
        return self.fault.kind in (FaultKind.TRANSIENT, FaultKind.THROTTLE, FaultKind.UNREACHABLE)

    @property
    def was_refused(self) -> bool:
        """The provider has surely not acted on the call."""
        return self.fault.kind is FaultKind.UNREACHABLE or (300 <= (self.status or 0) < 500 and self.status != 408)


class Calls:
    """Must be made inside a running loop. Each call raises CallError."""

    def __init__(self, credentials: Credentials, timeout_s: float) -> None:
        self._profile, self._timeout_s = credentials.profile, timeout_s
        self._link = Connection(credentials, timeout_s)
        self.secrets = self._link.secrets

    async def aclose(self) -> None:
        await self._link.session.close()

    async def json(self, method: str, route: str, body: Json | Path | None = None, query: Json | None = None) -> Json:
        """A `body` that is a path names a file of JSON."""
        with body.open("rb") if isinstance(body, Path) else nullcontext(body and encode_json(body)) as data:
            return await self._json(method, route, data=data, params=query, is_transfer=isinstance(body, Path))

    async def upload(self, route: str, path: Path, fields: dict[str, str]) -> Json:
        with path.open("rb") as file:
            form = aiohttp.FormData(fields)
            form.add_field("file", file, filename=path.name, content_type="application/jsonl")
            return await self._json("POST", route, data=form, is_transfer=True)

    async def download(self, route: str, file: BinaryIO, *, first_line_only: bool = False) -> None:
        async with self._response("GET", route, is_transfer=True) as response:
            async for piece in response.content.iter_chunked(PIECE_BYTES):
                try:
                    file.write(piece)
                except OSError as error:  # it must not pass for the network's
                    raise RunError(
                        f"Cannot keep a batch's results in the temporary folder: {error.strerror}."
                    ) from None
                if first_line_only and b"\n" in piece:
                    return

    async def _json(self, method: str, route: str, **options: Any) -> Json:
        async with self._response(method, route, **options) as response:
            found = read_json(self.secrets.out_of_error(await read_body(response.content, MAX_JSON_BYTES)))
        if not isinstance(found, dict):
            raise misshapen(found)
        return found

    @asynccontextmanager
    async def _response(
        self, method: str, route: str, *, is_transfer: bool, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        link, reply, silence_s = self._link, Reply(), min(self._timeout_s, LONGEST_CALL_S)
        total_s = LONGEST_TRANSFER_S if is_transfer else silence_s
        is_json = options.get("data") is not None and not isinstance(options["data"], aiohttp.FormData)
        try:
            async with link.session.request(
                method,
                url_of(self._profile, route),
                headers=link.json_headers if is_json else link.headers,
                timeout=aiohttp.ClientTimeout(total_s, sock_connect=link.connect_s, sock_read=self._timeout_s),
                allow_redirects=False,
                **options,
            ) as response:
                if 200 <= response.status < 300:
                    yield response
                    return
                reply.http_status = response.status
                read_headers(response.headers, reply, time.time())
                await link.read_error(response, reply, b"")
        except (*NETWORK_ERRORS, TooLargeError) as error:
            reply.fault = link.sort_exception(error)
        raise CallError(self.secrets.out_of_reply(reply))


def misshapen(found: Any) -> CallError:
    problem = f"The reply is not what a batch endpoint gives: {shorten(str(found), 200)}"
    return CallError(Reply(Fault(FaultKind.TRANSIENT, "bad_response", problem)))
