"""Sends one request and returns what came of it. Nothing that a server or a network does raises from here."""

import asyncio
import time
from contextlib import suppress

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from bulkgen.providers import Profile, url_of
from bulkgen.text import mend
from bulkgen.wire.assembler import read_json
from bulkgen.wire.deadlines import Deadlines
from bulkgen.wire.dialect import ReplyReader
from bulkgen.wire.dialects import dialect_of
from bulkgen.wire.errors import note_error
from bulkgen.wire.headers import read_headers
from bulkgen.wire.proxies import proxy_for
from bulkgen.wire.reply import Fault, FaultKind, Reply
from bulkgen.wire.secrets import Secrets
from bulkgen.wire.sse import BOM, EventParser

MAX_REPLY_BYTES = 64 << 20
MAX_ERROR_BYTES = 1 << 20
CONNECT_S = 10.0
# Below the 5 s after which common servers drop an idle connection, since a POST on a dead one is not retried.
KEEP_ALIVE_S = 4.0
LINGER_S = 1.0
JSON_STARTS = (b"{", b"[")
EVENT_STARTS = (b"data:", b"event:", b":")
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
        self._secrets = Secrets([key] if key else [])
        # These go with each request. A session's own headers are also shown to a proxy, outside the tunnel.
        self._headers = CIMultiDict({"Content-Type": "application/json"})
        if key:
            self._headers.update(self._dialect.credentials(profile, key))
        self._proxy = proxy_for(str(self._url))
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
            headers={"User-Agent": "bulkgen"},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=min(CONNECT_S, timeout_s * 0.9)),
            proxy=self._proxy,
        )

    async def close(self) -> None:
        self._deadlines.close()
        await self._session.close()

    async def send(self, body: bytes) -> Reply:
        reply, started, task = Reply(), time.monotonic(), self._deadlines.start()
        try:
            async with self._session.post(
                self._url, data=body, headers=self._headers, allow_redirects=False
            ) as response:
                reply.http_status = response.status
                read_headers(response.headers, reply, time.time())
                if 200 <= response.status < 300:
                    await self._read_answer(response, reply, body)
                else:
                    await self._read_error(response, reply, body)
        except BROKEN as error:
            reply.fault = self._sort_exception(error)
            reply.maybe_billed = reply.fault.kind is FaultKind.TRANSIENT
        finally:
            self._deadlines.end(task)
        reply.latency_s = time.monotonic() - started
        reply.request_id = reply.request_id or reply.completion_id
        return self._secrets.out_of_reply(reply)

    async def _read_answer(self, response: aiohttp.ClientResponse, reply: Reply, sent: bytes) -> None:
        start = await _read_start(response.content)
        streamed = _is_stream(start, response.headers.get("Content-Type", ""))
        reader, broken = self._dialect.new_reader(streamed=streamed), None
        try:
            if streamed:
                await _read_stream(response.content, start, reader)
            else:
                reader.add([await _read_body(response.content, MAX_REPLY_BYTES, start)])
        except _TooLargeError:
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

    async def _read_error(self, response: aiohttp.ClientResponse, reply: Reply, sent: bytes) -> None:
        body = b""
        with suppress(*BROKEN, _TooLargeError):  # the status says enough
            body = await _read_body(response.content, MAX_ERROR_BYTES)
        if 300 <= response.status < 400:
            place = mend(response.headers.get("Location", "another address"))
            said = f"The server redirects to {place}, and redirects are not followed."
        else:
            said = read_json(
                self._secrets.out_of_error(body)
            )  # before it is shortened, which could leave part of a key
        note_error(reply, said, sent, response.headers.get("x-should-retry"))

    def _sort_exception(self, error: BaseException) -> Fault:
        if self._deadlines.has_expired:
            return Fault(FaultKind.TRANSIENT, "timeout", f"No whole reply came within {self._timeout_s:g} s.")
        if isinstance(error, asyncio.CancelledError):
            return Fault(FaultKind.TRANSIENT, "interrupted", "The run stopped before the reply was whole.")
        place = f"{self._url.host}:{self._url.port}" + (" through the proxy" if self._proxy else "")
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            advice = "For a private authority, name its certificate in SSL_CERT_FILE."
            problem = mend(f"The certificate of {place} is not trusted. {advice} ({error.certificate_error})")
            return Fault(FaultKind.JOB_FAILURE, "connection", problem, "endpoint")
        if isinstance(error, aiohttp.ClientSSLError):
            return Fault(FaultKind.JOB_FAILURE, "connection", mend(f"No secure connection: {error}"), "endpoint")
        if isinstance(error, aiohttp.ClientConnectorError):
            return Fault(
                FaultKind.UNREACHABLE, "connection", mend(f"Cannot connect to {place}: {error.strerror or error}")
            )
        if isinstance(error, aiohttp.ClientHttpProxyError):
            return Fault(FaultKind.UNREACHABLE, "connection", f"Cannot connect to {place}: it said {error.status}.")
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            return Fault(FaultKind.UNREACHABLE, "connection", f"Cannot connect to {place}: nothing let us through.")
        return Fault(FaultKind.TRANSIENT, "connection", f"The connection to {place} broke ({type(error).__name__}).")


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


async def _read_body(content: aiohttp.StreamReader, limit: int, start: bytes = b"") -> bytes:
    pieces, size = [start], len(start)
    while size <= limit and not content.at_eof():
        pieces.append(await content.readany())
        size += len(pieces[-1])
    if size > limit:
        raise _TooLargeError
    return b"".join(pieces)


async def _read_stream(content: aiohttp.StreamReader, start: bytes, reader: ReplyReader) -> None:
    parser, size = EventParser(), len(start)
    reader.add(parser.feed(start))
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
