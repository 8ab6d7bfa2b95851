"""A session with one provider: its headers, its proxy, and the sorting of what goes wrong on the way."""

import asyncio
from contextlib import suppress

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from bulkgen.providers.endpoints import Credentials, proxy_for
from bulkgen.providers.errors import note_error
from bulkgen.providers.parsing import read_json
from bulkgen.providers.profiles import url_of
from bulkgen.providers.reply import Fault, FaultKind, Reply
from bulkgen.providers.request_body import dialect_of
from bulkgen.providers.secrets import Secrets
from bulkgen.text import fix_surrogates

MAX_ERROR_BYTES = 1 << 20
CONNECT_S = 10.0
USER_AGENT = {"User-Agent": "bulkgen"}
# Below the 5 s after which common servers drop an idle connection, since a POST on a dead one is not retried.
KEEP_ALIVE_S = 4.0
NETWORK_ERRORS = (aiohttp.ClientError, OSError)


class TooLargeError(Exception):
    pass


class Connection:
    """Must be made inside a running loop."""

    def __init__(self, credentials: Credentials, timeout_s: float) -> None:
        profile, key = credentials.profile, credentials.key
        self._url = URL(url_of(profile, ""))
        self.secrets = Secrets(credentials.secrets)
        # These go with each request. A session's own headers are also shown to a proxy, outside the tunnel.
        self.headers = CIMultiDict(dialect_of(profile).headers(profile, key))
        self.headers.update(credentials.headers)
        self.json_headers = CIMultiDict({"Content-Type": "application/json", **self.headers})
        self.proxy = proxy_for(str(self._url))
        self.connect_s = min(CONNECT_S, timeout_s * 0.9)
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
            headers=USER_AGENT,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=self.connect_s),
            proxy=URL(self.proxy) if self.proxy else None,
        )

    async def read_error(self, response: aiohttp.ClientResponse, reply: Reply, sent: bytes) -> None:
        body = b""
        with suppress(*NETWORK_ERRORS, asyncio.CancelledError, TooLargeError):  # the status says enough
            body = await read_body(response.content, MAX_ERROR_BYTES)
        if 300 <= response.status < 400:
            place = fix_surrogates(response.headers.get("Location", "another address"))
            said = f"The server redirects to {place}, and redirects are not followed."
        else:
            said = read_json(self.secrets.out_of_error(body))  # before it is shortened, which could leave part of a key
        note_error(reply, said, sent, response.headers.get("x-should-retry"))

    def sort_exception(self, error: BaseException) -> Fault:
        place = f"{self._url.host}:{self._url.port}" + (" through the proxy" if self.proxy else "")
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            advice = "For a private authority, name its certificate in SSL_CERT_FILE."
            problem = fix_surrogates(f"The certificate of {place} is not trusted. {advice} ({error.certificate_error})")
            return Fault(FaultKind.JOB_FAILURE, "connection", problem, "endpoint")
        if isinstance(error, aiohttp.ClientSSLError):
            return Fault(
                FaultKind.JOB_FAILURE, "connection", fix_surrogates(f"No secure connection: {error}"), "endpoint"
            )
        if isinstance(error, aiohttp.ClientConnectorError):
            return Fault(
                FaultKind.UNREACHABLE,
                "connection",
                fix_surrogates(f"Cannot connect to {place}: {error.strerror or error}"),
            )
        if isinstance(error, aiohttp.ClientHttpProxyError):
            return Fault(FaultKind.UNREACHABLE, "connection", f"Cannot connect to {place}: it said {error.status}.")
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            return Fault(FaultKind.UNREACHABLE, "connection", f"Cannot connect to {place}: nothing let us through.")
        return Fault(FaultKind.TRANSIENT, "connection", f"The connection to {place} broke ({type(error).__name__}).")


async def read_body(content: aiohttp.StreamReader, limit: int, start: bytes = b"") -> bytes:
    pieces, size = [start], len(start)
    while size <= limit and not content.at_eof():
        pieces.append(await content.readany())
        size += len(pieces[-1])
    if size > limit:
        raise TooLargeError
    return b"".join(pieces)
