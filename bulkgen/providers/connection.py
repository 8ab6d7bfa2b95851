"""The HTTP session for one endpoint, as used by both the live client and the batch client.

Network exceptions are classified here, in `Connection.classify_exception`, because that needs aiohttp's exception
types. An error response is read here and classified by `classify_error` in `errors.py`.
"""

import asyncio
import socket
from contextlib import suppress

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from bulkgen.providers.endpoints import Credentials, find_proxy
from bulkgen.providers.errors import set_reply_error
from bulkgen.providers.parsing import parse_body
from bulkgen.providers.profiles import build_url
from bulkgen.providers.reply import CallFailure, FailureKind, Reply
from bulkgen.providers.request_body import get_dialect
from bulkgen.providers.secrets import Redactor
from bulkgen.text import fix_surrogates

MAX_ERROR_BYTES = 1 << 20
CONNECT_TIMEOUT_S = 10.0
# Common servers drop an idle connection after 5 s. Close it first, because a POST on a dead connection is not retried.
KEEP_ALIVE_S = 4.0
# Gateways forget a connection that is silent for about four minutes, and the reply is then billed but never arrives.
# So probes start after 60 s of silence, and a connection counts as broken once two minutes of them go unanswered.
# macOS calls the first option TCP_KEEPALIVE.
TCP_PROBE_OPTIONS = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 8}
NETWORK_ERRORS = (aiohttp.ClientError, OSError)


class BodyTooLargeError(Exception):
    """A response's body is larger than the limit for reading it."""


class Connection:
    """An aiohttp session with an endpoint's headers and proxy. It must be created inside a running event loop."""

    def __init__(self, credentials: Credentials, timeout_s: float) -> None:
        profile = credentials.profile
        self._base_url = URL(build_url(profile, ""))
        self._proxy = find_proxy(str(self._base_url))
        self.redactor = Redactor(credentials.secrets)
        # Pass these with each request. aiohttp sends a session's default headers to the proxy too, outside the tunnel.
        self.headers = CIMultiDict(get_dialect(profile).build_headers(profile, credentials.key))
        self.headers.update(credentials.headers)
        self.json_headers = CIMultiDict({"Content-Type": "application/json", **self.headers})
        # Connecting times out before the whole request does, so that an unreachable server is reported as such.
        self.connect_timeout_s = min(CONNECT_TIMEOUT_S, timeout_s * 0.9)
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S, socket_factory=create_socket),
            headers={"User-Agent": "bulkgen"},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=self.connect_timeout_s),
            proxy=URL(self._proxy) if self._proxy else None,
        )

    async def read_error(self, response: aiohttp.ClientResponse, reply: Reply, request_body: bytes) -> None:
        """Read an unsuccessful response, and set the reply's failure from it."""
        body = b""
        # The status alone is enough to classify the error.
        with suppress(*NETWORK_ERRORS, asyncio.CancelledError, BodyTooLargeError):
            body = await read_body(response.content, MAX_ERROR_BYTES)
        if 300 <= response.status < 400:
            location = fix_surrogates(response.headers.get("Location", "another address"))
            error = f"The server redirects to {location}, and redirects are not followed."
        else:
            # Redact before the message is shortened, which could leave part of a key in it.
            error = parse_body(self.redactor.redact_error(body))
        set_reply_error(reply, error, request_body, response.headers.get("x-should-retry"))

    def classify_exception(self, error: BaseException) -> CallFailure:
        """Return the failure that a network exception represents."""
        address = f"{self._base_url.host}:{self._base_url.port}"
        if self._proxy:
            address += " through the proxy"
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            advice = "For a private authority, name its certificate in SSL_CERT_FILE."
            message = f"The certificate of {address} is not trusted. {advice} ({error.certificate_error})"
            return CallFailure(FailureKind.JOB_FAILURE, "connection", fix_surrogates(message), "endpoint")
        if isinstance(error, aiohttp.ClientSSLError):
            message = f"No secure connection could be made: {error}"
            return CallFailure(FailureKind.JOB_FAILURE, "connection", fix_surrogates(message), "endpoint")
        if isinstance(error, aiohttp.ClientConnectorError):
            message = f"Cannot connect to {address}: {error.strerror or error}"
            return CallFailure(FailureKind.UNREACHABLE, "connection", fix_surrogates(message))
        if isinstance(error, aiohttp.ClientHttpProxyError):
            message = f"Cannot connect to {address}: it returned status {error.status}."
            return CallFailure(FailureKind.UNREACHABLE, "connection", message)
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            return CallFailure(
                FailureKind.UNREACHABLE, "connection", f"Cannot connect to {address}: the attempt timed out."
            )
        return CallFailure(
            FailureKind.TRANSIENT, "connection", f"The connection to {address} broke ({type(error).__name__})."
        )


def create_socket(address_info: aiohttp.AddrInfoType) -> socket.socket:
    """Create a socket that sends TCP keep-alives, with as many of their options as this system has."""
    family, socket_type, protocol, _, _ = address_info
    sock = socket.socket(family, socket_type, protocol)
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in TCP_PROBE_OPTIONS.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock


async def read_body(content: aiohttp.StreamReader, max_bytes: int, prefix: bytes = b"") -> bytes:
    """Read the rest of a body that began with `prefix`. Raise BodyTooLargeError if the whole exceeds `max_bytes`."""
    chunks = [prefix]
    size = len(prefix)
    while size <= max_bytes and not content.at_eof():
        chunks.append(await content.readany())
        size += len(chunks[-1])
    if size > max_bytes:
        raise BodyTooLargeError
    return b"".join(chunks)
