"""Posts to one address again and again, through aiohttp's pool, writer and parser.

A session works out the address, the headers, cookies and redirects anew for every request, which is a fifth of all
that a row costs. Here they are worked out once. The calls that take its place are the session's own, and are steady
throughout aiohttp 3, but only the connector's are documented: hence the upper bound on aiohttp.
"""

import asyncio
from http import HTTPStatus
from typing import NamedTuple

import aiohttp
from aiohttp.connector import Connection as PooledConnection
from aiohttp.http import HttpProcessingError, StreamWriter
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from bulkgen.wire.connection import USER_AGENT, Connection


class Response(NamedTuple):
    status: int
    headers: CIMultiDictProxy[str]
    content: aiohttp.StreamReader
    connection: PooledConnection

    def release(self) -> None:
        """The pool keeps the connection only if both the request and the reply went through to their ends."""
        transport = self.connection.transport
        if transport and transport.get_write_buffer_size():
            self.connection.close()
        else:
            self.connection.release()


class Poster:
    def __init__(self, link: Connection, url: URL) -> None:
        self._pool, self._timeout = link.pool, link.session.timeout
        self._loop = asyncio.get_running_loop()
        headers = CIMultiDict(USER_AGENT)
        headers.update(link.json_headers)
        self._request = aiohttp.ClientRequest(
            "POST",
            url,
            headers=headers,
            loop=self._loop,
            proxy=URL(link.proxy) if link.proxy else None,
            proxy_headers=dict(USER_AGENT),
        )
        address = self._request.url
        is_untunnelled = link.proxy and address.scheme == "http"
        self._first_line = f"POST {address if is_untunnelled else address.raw_path_qs} HTTP/1.1"

    async def post(self, body: bytes) -> Response:
        """Raises what a session would. The caller must release the response."""
        try:
            connection = await self._pool.connect(self._request, [], self._timeout)
        except TimeoutError as error:
            raise aiohttp.ConnectionTimeoutError from error
        try:
            protocol, headers = connection.protocol, self._request.headers
            assert protocol is not None
            protocol.set_response_params(read_until_eof=True)
            writer = StreamWriter(protocol, self._loop)
            headers["Content-Length"] = str(len(body))
            await writer.write_headers(self._first_line, headers)
            await writer.write(body, drain=False)  # a refusal may come before all of it is taken
            head, content = await protocol.read()
            while HTTPStatus.CONTINUE <= head.code < HTTPStatus.OK:
                head, content = await protocol.read()
        except BaseException as error:
            connection.close()
            if isinstance(error, HttpProcessingError):
                raise aiohttp.ClientPayloadError(error.message) from error
            raise
        return Response(head.code, head.headers, content, connection)
