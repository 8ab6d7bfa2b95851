"""The HTTP client for live requests.

`Client.send` makes one call and returns a `Reply`. Nothing that a server or the network does makes it raise. A
provider's error is classified by `classify_error` in `errors.py`, a network exception by
`Connection.classify_exception`, and a timeout or a cancellation here. The reply is not priced here: see `prices.py`.
"""

import asyncio
import io
import time
from contextlib import suppress
from typing import Any

import aiohttp
from msgspec import structs
from yarl import URL

from bulkgen.providers.connection import NETWORK_ERRORS, BodyTooLargeError, Connection, read_body
from bulkgen.providers.dialect import ReplyReader
from bulkgen.providers.endpoints import Credentials
from bulkgen.providers.errors import set_reply_error
from bulkgen.providers.headers import read_headers
from bulkgen.providers.profiles import Profile, build_url
from bulkgen.providers.reply import CallFailure, FailureKind, Reply
from bulkgen.providers.request_body import get_dialect
from bulkgen.providers.sse import BOM, EventParser

MAX_REPLY_BYTES = 64 << 20
# aiohttp warns about a larger body unless it is given as a file, which it writes in chunks.
LARGE_BODY_BYTES = 1 << 20
# This is how long to wait for the end of a response after its last event.
DRAIN_TIMEOUT_S = 1.0
# A call counts as cut off by the provider's time limit if its duration differs from that limit by at most this share.
CUT_OFF_TOLERANCE = 0.15
JSON_PREFIXES = (b"{", b"[")
EVENT_PREFIXES = (b"data:", b"event:", b":")
# Cancellation is handled like a broken connection, so that the ids and text that have arrived are kept.
INTERRUPTIONS = (*NETWORK_ERRORS, asyncio.CancelledError)


class Client:
    """Sends requests to one endpoint. It must be created inside a running event loop."""

    def __init__(self, credentials: Credentials, timeout_s: float) -> None:
        self._dialect = get_dialect(credentials.profile)
        self._profile = credentials.profile
        self._timeout_s = timeout_s
        self._timeouts = _TaskTimeouts(timeout_s)
        self._connection = Connection(credentials, timeout_s)
        self._url = URL(build_url(credentials.profile, self._dialect.route))

    async def aclose(self) -> None:
        self._timeouts.close()
        await self._connection.session.close()

    async def send(self, body: bytes) -> Reply:
        """Post an encoded request, and return the reply or the failure, with secrets redacted."""
        reply = Reply()
        started_at = time.monotonic()
        data = body if len(body) <= LARGE_BODY_BYTES else io.BytesIO(body)
        task = self._timeouts.start()
        try:
            response = await self._connection.session.post(
                self._url, data=data, headers=self._connection.json_headers, allow_redirects=False
            )
            try:
                reply.http_status = response.status
                read_headers(response.headers, reply, time.time())
                if 200 <= response.status < 300:
                    await self._read_answer(response, reply, body)
                else:
                    await self._connection.read_error(response, reply, body)
            finally:
                if response.connection:  # aiohttp has released it already if the whole body has arrived.
                    response.release()
        except INTERRUPTIONS as error:
            reply.failure = self._classify_exception(error)
            reply.maybe_billed = reply.failure.kind is FailureKind.TRANSIENT
        finally:
            self._timeouts.stop(task)
        reply.latency_s = time.monotonic() - started_at
        if reply.failure:
            _mark_if_cut_off(reply, self._profile)
        reply.request_id = reply.request_id or reply.completion_id
        return self._connection.redactor.redact_reply(reply)

    async def _read_answer(self, response: aiohttp.ClientResponse, reply: Reply, request_body: bytes) -> None:
        """Read the body of a successful response into the reply. The body can still turn out to hold an error."""
        content = response.content
        # A short reply usually arrives together with its headers, and then nothing has to be awaited.
        prefix = content.read_nowait().lstrip()
        if not content.at_eof():
            prefix = await _complete_prefix(content, prefix)
        streamed = _is_event_stream(prefix, response)
        reader = self._dialect.create_reader(streamed=streamed)
        read_failure = None
        try:
            if streamed:
                await _read_event_stream(content, prefix, reader)
            elif content.at_eof() and len(prefix) <= MAX_REPLY_BYTES:
                reader.feed([prefix])
            else:
                reader.feed([await read_body(content, MAX_REPLY_BYTES, prefix)])
        except BodyTooLargeError:
            read_failure = CallFailure(
                FailureKind.TRANSIENT, "bad_response", f"The reply is above {MAX_REPLY_BYTES >> 20} MB."
            )
        except INTERRUPTIONS as error:
            # A finished answer is usable, even if its usage never arrived.
            if not reader.is_complete:
                read_failure = self._classify_exception(error)
            reply.maybe_billed = True
        reader.populate(reply)
        if reader.error is not None:
            set_reply_error(reply, reader.error, request_body, response.headers.get("x-should-retry"))
            if streamed and reply.failure and reply.failure.kind is FailureKind.TRANSIENT:
                reply.maybe_billed = True
        elif read_failure or reply.failure:
            reply.failure = read_failure or reply.failure
            reply.maybe_billed = True

    def _classify_exception(self, error: BaseException) -> CallFailure:
        if self._timeouts.has_expired:
            return CallFailure(FailureKind.TRANSIENT, "timeout", f"No whole reply came within {self._timeout_s:g} s.")
        if isinstance(error, asyncio.CancelledError):
            return CallFailure(FailureKind.TRANSIENT, "interrupted", "The run stopped before the reply was whole.")
        return self._connection.classify_exception(error)


class _TaskTimeouts:
    """Cancels any task that runs for longer than the timeout, using one timer for all of them.

    aiohttp's timeout sets a timer for each request, which takes about a twentieth of a row's CPU time. One timer is
    enough because every task has the same timeout, so the oldest task is always the next to expire.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._loop = asyncio.get_running_loop()
        self._deadlines: dict[asyncio.Task[Any], float] = {}
        self._expired: set[asyncio.Task[Any]] = set()
        self._timer = self._loop.call_later(timeout_s, self._cancel_overdue_tasks)

    def close(self) -> None:
        self._timer.cancel()

    def start(self) -> asyncio.Task[Any]:
        """Start timing the current task, and return it."""
        task = asyncio.current_task(self._loop)
        assert task
        self._deadlines[task] = self._loop.time() + self._timeout_s
        return task

    def stop(self, task: asyncio.Task[Any]) -> None:
        """Stop timing the task. If it timed out, withdraw the cancellation so that it can carry on."""
        if self._deadlines.pop(task, None) is None:
            self._expired.remove(task)
            task.uncancel()

    @property
    def has_expired(self) -> bool:
        """Return whether the current task was cancelled by its timeout, and not for another reason."""
        return asyncio.current_task(self._loop) in self._expired

    def _cancel_overdue_tasks(self) -> None:
        now = self._loop.time()
        overdue = [task for task, deadline in self._deadlines.items() if deadline <= now]
        for task in overdue:
            del self._deadlines[task]
            self._expired.add(task)
            task.cancel()
        next_deadline = next(iter(self._deadlines.values()), now + self._timeout_s)
        self._timer = self._loop.call_at(next_deadline, self._cancel_overdue_tasks)


def _mark_if_cut_off(reply: Reply, profile: Profile) -> None:
    """Add the cause to a failure that came at the provider's time limit, which may look like any broken call."""
    failure = reply.failure
    limit_s = profile.max_call_s
    if not (failure and limit_s) or failure.kind is not FailureKind.TRANSIENT or failure.code == "interrupted":
        return
    if abs(reply.latency_s - limit_s) > limit_s * CUT_OFF_TOLERANCE:
        return
    explanation = (
        f"The reply broke off near {limit_s:g} s, the longest that {profile.name} allows, so a longer timeout does not "
        "help. Lower max_tokens or reasoning_effort."
    )
    reply.failure = structs.replace(failure, message=f"{explanation} {failure.message}")
    # The model was writing until then, even if all that arrived is a gateway's error.
    reply.maybe_billed = True


async def _complete_prefix(content: aiohttp.StreamReader, prefix: bytes) -> bytes:
    """Read enough of a body to recognise its format, skipping the white space that servers send as a keep-alive."""
    while len(prefix) < len(BOM + b"event:") and (chunk := await content.readany()):
        prefix = (prefix + chunk).lstrip()
    return prefix


def _is_event_stream(prefix: bytes, response: aiohttp.ClientResponse) -> bool:
    """Return whether the body is a stream of events and not a JSON document.

    The body overrules the content type, because gateways mislabel both formats and a misread reply is still billed.
    """
    prefix = prefix.removeprefix(BOM)
    if prefix.startswith(JSON_PREFIXES):
        return False
    return prefix.startswith(EVENT_PREFIXES) or "text/event-stream" in response.headers.get("Content-Type", "").lower()


async def _read_event_stream(content: aiohttp.StreamReader, prefix: bytes, reader: ReplyReader) -> None:
    """Feed events to the reader until it needs no more or the stream ends."""
    parser = EventParser()
    size = len(prefix)
    reader.feed(parser.feed(prefix))
    while not reader.ended:
        chunk = await content.readany()
        size += len(chunk)
        if size > MAX_REPLY_BYTES:
            raise BodyTooLargeError
        if not chunk:
            reader.feed(parser.flush())
            return
        reader.feed(parser.feed(chunk))
    if not content.is_eof():
        # The connection can be reused only after the response has ended, but a server might never end it.
        with suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(DRAIN_TIMEOUT_S):
                await content.wait_eof()
