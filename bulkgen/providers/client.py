"""Sends one request and returns what came of it. Nothing that a server or a network does raises from here."""

import asyncio
import io
import time
from contextlib import suppress
from typing import Any

import aiohttp
from yarl import URL

from bulkgen.providers.connection import NETWORK_ERRORS, Connection, TooLargeError, read_body
from bulkgen.providers.dialect import ReplyReader
from bulkgen.providers.endpoints import Credentials
from bulkgen.providers.errors import note_error
from bulkgen.providers.headers import read_headers
from bulkgen.providers.profiles import url_of
from bulkgen.providers.reply import Fault, FaultKind, Reply
from bulkgen.providers.request_body import dialect_of
from bulkgen.providers.sse import BOM, EventParser

MAX_REPLY_BYTES = 64 << 20
# aiohttp warns about a larger body unless it is given as a file, which it writes in chunks.
LARGE_BODY_BYTES = 1 << 20
LINGER_S = 1.0
JSON_STARTS = (b"{", b"[")
EVENT_STARTS = (b"data:", b"event:", b":")
# Being cancelled ends a request like any other break, so that the ids and text that had arrived are kept.
BROKEN = (*NETWORK_ERRORS, asyncio.CancelledError)


class Client:
    """Must be made inside a running loop."""

    def __init__(self, credentials: Credentials, timeout_s: float) -> None:
        self._dialect, self._timeout_s = dialect_of(credentials.profile), timeout_s
        self._deadlines = Deadlines(timeout_s)
        self._link = Connection(credentials, timeout_s)
        self._url = URL(url_of(credentials.profile, self._dialect.route))

    async def close(self) -> None:
        self._deadlines.close()
        await self._link.session.close()

    async def send(self, body: bytes) -> Reply:
        reply, started, task = Reply(), time.monotonic(), self._deadlines.start()
        data = body if len(body) <= LARGE_BODY_BYTES else io.BytesIO(body)
        try:
            response = await self._link.session.post(
                self._url, data=data, headers=self._link.json_headers, allow_redirects=False
            )
            try:
                reply.http_status = response.status
                read_headers(response.headers, reply, time.time())
                if 200 <= response.status < 300:
                    await self._read_answer(response, reply, body)
                else:
                    await self._link.read_error(response, reply, body)
            finally:
                response.release()
        except BROKEN as error:
            reply.fault = self._sort_exception(error)
            reply.maybe_billed = reply.fault.kind is FaultKind.TRANSIENT
        finally:
            self._deadlines.end(task)
        reply.latency_s = time.monotonic() - started
        reply.request_id = reply.request_id or reply.completion_id
        return self._link.secrets.out_of_reply(reply)

    async def _read_answer(self, response: aiohttp.ClientResponse, reply: Reply, sent: bytes) -> None:
        start = await _read_start(response.content)
        streamed = _is_stream(start, response.headers.get("Content-Type", ""))
        reader, broken = self._dialect.new_reader(streamed=streamed), None
        try:
            if streamed:
                await _read_stream(response.content, start, reader)
            else:
                reader.add([await read_body(response.content, MAX_REPLY_BYTES, start)])
        except TooLargeError:
            broken = Fault(FaultKind.TRANSIENT, "bad_response", f"The reply is above {MAX_REPLY_BYTES >> 20} MB.")
        except BROKEN as error:
            # An answer that had finished is good, even if its usage never came.
            broken = None if reader.complete else self._sort_exception(error)
            reply.maybe_billed = True
        reader.fill(reply)
        if reader.error is not None:
            note_error(reply, reader.error, sent, response.headers.get("x-should-retry"))
            if streamed and reply.fault and reply.fault.kind is FaultKind.TRANSIENT:
                reply.maybe_billed = True
        elif broken or reply.fault:
            reply.fault = broken or reply.fault
            reply.maybe_billed = True

    def _sort_exception(self, error: BaseException) -> Fault:
        if self._deadlines.has_expired:
            return Fault(FaultKind.TRANSIENT, "timeout", f"No whole reply came within {self._timeout_s:g} s.")
        if isinstance(error, asyncio.CancelledError):
            return Fault(FaultKind.TRANSIENT, "interrupted", "The run stopped before the reply was whole.")
        return self._link.sort_exception(error)


async def _read_start(content: aiohttp.StreamReader) -> bytes:
    """Enough of a body to tell its kind. White space before it only keeps the connection alive."""
    start = b""
    while len(start) < len(BOM + b"event:") and (piece := await content.readany()):
        start = (start + piece).lstrip()
    return start


def _is_stream(start: bytes, content_type: str) -> bool:
    """The body itself counts first, since gateways mislabel both kinds, and a reply that is misread is paid for."""
    start = start.removeprefix(BOM)
    if start.startswith(JSON_STARTS):
        return False
    return start.startswith(EVENT_STARTS) or "text/event-stream" in content_type.lower()


async def _read_stream(content: aiohttp.StreamReader, start: bytes, reader: ReplyReader) -> None:
    parser, size = EventParser(), len(start)
    reader.add(parser.feed(start))
    while not reader.ended:
        chunk = await content.readany()
        if (size := size + len(chunk)) > MAX_REPLY_BYTES:
            raise TooLargeError
        reader.add(parser.feed(chunk) if chunk else parser.finish())
        if not chunk:
            return
    if not content.is_eof():
        # Seeing the end lets the connection be used again, but a server need not send one.
        with suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(LINGER_S):
                await content.wait_eof()


# Times requests out with one timer. A timer for each, as aiohttp keeps, takes a twentieth of a row's CPU.


class Deadlines:
    """Cancels a task that outlasts `seconds`. All get the same time, so the oldest is always the next due."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._loop = seconds, asyncio.get_running_loop()
        self._due_at: dict[asyncio.Task[Any], float] = {}
        self._expired: set[asyncio.Task[Any]] = set()
        self._timer = self._loop.call_later(seconds, self._expire)

    def close(self) -> None:
        self._timer.cancel()

    def start(self) -> asyncio.Task[Any]:
        task = asyncio.current_task(self._loop)
        assert task
        self._due_at[task] = self._loop.time() + self._seconds
        return task

    def end(self, task: asyncio.Task[Any]) -> None:
        if self._due_at.pop(task, None) is None:
            self._expired.remove(task)
            task.uncancel()

    @property
    def has_expired(self) -> bool:
        """Tells the current task's timeout from any other cancellation."""
        return asyncio.current_task(self._loop) in self._expired

    def _expire(self) -> None:
        now = self._loop.time()
        for task in [task for task, due_at in self._due_at.items() if due_at <= now]:
            del self._due_at[task]
            self._expired.add(task)
            task.cancel()
        self._timer = self._loop.call_at(next(iter(self._due_at.values()), now + self._seconds), self._expire)
