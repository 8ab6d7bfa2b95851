"""Sends one request and returns what came of it. Nothing that a server or a network does raises from here."""

import asyncio
import time
import urllib.request
from contextlib import suppress

import aiohttp
import msgspec
from yarl import URL

from bulkgen.providers import Profile, url_of
from bulkgen.text import encode_json, mend
from bulkgen.wire.assembler import read_json
from bulkgen.wire.deadlines import Deadlines
from bulkgen.wire.dialect import ReplyReader
from bulkgen.wire.dialects import dialect_of
from bulkgen.wire.errors import error_object, sort_error
from bulkgen.wire.headers import read_headers
from bulkgen.wire.reply import Fault, FaultKind, Reply
from bulkgen.wire.sse import EventParser

MAX_REPLY_BYTES = 64 << 20
MAX_ERROR_BYTES = 1 << 20
CONNECT_S = 10.0
# Below the 5 s after which common servers drop an idle connection, since a POST on a dead one is not retried.
KEEP_ALIVE_S = 4.0
LINGER_S = 1.0
# A shorter key is a placeholder such as "none", and blotting that out would spoil answers.
SHORTEST_SECRET = 8
# Being cancelled ends a request like any other break, so that the ids and text that had arrived are kept.
BROKEN = (aiohttp.ClientError, OSError, asyncio.CancelledError)


class _TooLargeError(Exception):
    pass


class Client:
    """Must be made inside a running loop."""

    def __init__(self, profile: Profile, key: str | None, timeout_s: float) -> None:
        self._dialect = dialect_of(profile)
        self._url, self._timeout_s = URL(url_of(profile, self._dialect.route)), timeout_s
        self._deadlines = Deadlines(timeout_s)
        self._secret = encode_json(key)[1:-1] if key and len(key) >= SHORTEST_SECRET else None
        headers = {"Content-Type": "application/json", "User-Agent": "bulkgen"}
        if key:
            headers |= self._dialect.credentials(profile, key)
        # `trust_env` would also read .netrc, whose credentials clash with our own header.
        bypass = urllib.request.proxy_bypass(self._url.host or "")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=min(CONNECT_S, timeout_s * 0.9)),
            proxy=None if bypass else urllib.request.getproxies().get(self._url.scheme),
        )

    async def close(self) -> None:
        self._deadlines.close()
        await self._session.close()

    async def send(self, body: bytes) -> Reply:
        reply, started, task = Reply(), time.monotonic(), self._deadlines.start()
        try:
            async with self._session.post(self._url, data=body, allow_redirects=False) as response:
                reply.http_status = response.status
                read_headers(response.headers, reply, time.time())
                if 200 <= response.status < 300:
                    await self._read_answer(response, reply)
                else:
                    await self._read_error(response, reply)
        except BROKEN as error:
            reply.fault = self._sort_exception(error)
            reply.maybe_billed = reply.fault.kind is FaultKind.TRANSIENT
        finally:
            self._deadlines.end(task)
        reply.latency_s = time.monotonic() - started
        reply.request_id = reply.request_id or reply.completion_id
        if self._secret and self._secret in (encoded := encode_json(reply)):
            return msgspec.json.decode(encoded.replace(self._secret, b"[key]"), type=Reply)
        return reply

    async def _read_answer(self, response: aiohttp.ClientResponse, reply: Reply) -> None:
        streamed = "text/event-stream" in response.headers.get("Content-Type", "").lower()
        reader, broken = self._dialect.new_reader(streamed=streamed), None
        try:
            if streamed:
                await _read_stream(response.content, reader)
            else:
                reader.add([await _read_body(response.content, MAX_REPLY_BYTES)])
        except _TooLargeError:
            broken = Fault(FaultKind.TRANSIENT, "bad_response", f"The reply is above {MAX_REPLY_BYTES >> 20} MB.")
        except BROKEN as error:
            # An answer that had finished is good, even if its usage never came.
            broken = None if reader.complete else self._sort_exception(error)
            reply.maybe_billed = True
        reader.fill(reply)
        if reader.error is not None:
            _sort_error(response, reader.error, reply)
            reply.maybe_billed = streamed and bool(reply.text or reply.reasoning or reply.message)
            reply.maybe_billed |= streamed and reply.fault is not None and reply.fault.kind is FaultKind.TRANSIENT
        elif broken or reply.fault:
            reply.fault = broken or reply.fault
            reply.maybe_billed = True

    async def _read_error(self, response: aiohttp.ClientResponse, reply: Reply) -> None:
        body = b""
        with suppress(*BROKEN, _TooLargeError):  # the status says enough
            body = await _read_body(response.content, MAX_ERROR_BYTES)
        if 300 <= response.status < 400:
            place = mend(response.headers.get("Location", "another address"))
            _sort_error(response, f"The server redirects to {place}, and redirects are not followed.", reply)
        else:
            # Before the message is shortened, which could leave part of the key.
            _sort_error(response, read_json(body.replace(self._secret, b"[key]") if self._secret else body), reply)

    def _sort_exception(self, error: BaseException) -> Fault:
        if self._deadlines.has_expired:
            return Fault(FaultKind.TRANSIENT, "timeout", f"No whole reply came within {self._timeout_s:g} s.")
        if isinstance(error, asyncio.CancelledError):
            return Fault(FaultKind.TRANSIENT, "interrupted", "The run stopped before the reply was whole.")
        place = f"{self._url.host}:{self._url.port}"
        if isinstance(error, aiohttp.ClientSSLError):
            return Fault(FaultKind.JOB_FAILURE, "connection", mend(f"No secure connection: {error}"), "endpoint")
        if isinstance(error, aiohttp.ClientConnectorError):
            return Fault(
                FaultKind.UNREACHABLE, "connection", mend(f"Cannot connect to {place}: {error.strerror or error}")
            )
        if isinstance(error, aiohttp.ConnectionTimeoutError | aiohttp.ClientHttpProxyError):
            return Fault(FaultKind.UNREACHABLE, "connection", f"Cannot connect to {place}: nothing let us through.")
        return Fault(FaultKind.TRANSIENT, "connection", f"The connection to {place} broke ({type(error).__name__}).")


def _sort_error(response: aiohttp.ClientResponse, body: object, reply: Reply) -> None:
    error = error_object(body)
    should_retry = response.headers.get("x-should-retry", "").lower()
    reply.fault = sort_error(
        response.status, error, asks_to_wait=reply.retry_after_s is not None, should_retry=should_retry
    )
    if reply.request_id is None and isinstance(error.get("request_id"), str):
        reply.request_id = error["request_id"]


async def _read_body(content: aiohttp.StreamReader, limit: int) -> bytes:
    pieces, size = [], 0
    while not content.at_eof():
        pieces.append(await content.readany())
        if (size := size + len(pieces[-1])) > limit:
            raise _TooLargeError
    return b"".join(pieces)


async def _read_stream(content: aiohttp.StreamReader, reader: ReplyReader) -> None:
    parser, size = EventParser(), 0
    while not reader.ended:
        chunk = await content.readany()
        if (size := size + len(chunk)) > MAX_REPLY_BYTES:
            raise _TooLargeError
        reader.add(parser.feed(chunk) if chunk else parser.finish())
        if not chunk:
            return
    if not content.is_eof():
        # Seeing the end lets the connection be used again, but a server need not send one.
        with suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(LINGER_S):
                await content.wait_eof()
