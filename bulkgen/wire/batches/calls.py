"""Single calls to a provider's batch and file routes. None is repeated here, since a create must never be."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import aiohttp

from bulkgen.errors import RunError
from bulkgen.providers import url_of
from bulkgen.sites import Access
from bulkgen.text import Json, encode_json, shorten
from bulkgen.wire.assembler import read_json
from bulkgen.wire.connection import NETWORK_ERRORS, Connection, TooLargeError, read_body
from bulkgen.wire.headers import read_headers
from bulkgen.wire.reply import Fault, FaultKind, Reply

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

    def __init__(self, access: Access, timeout_s: float) -> None:
        self._profile, self._timeout_s = access.profile, timeout_s
        self._link = Connection(access, timeout_s)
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
