"""The interface that every batch protocol implements, and the HTTP client and parsers that the protocols share.

`parse_result` gives each result to the same dialect reader and the same `classify_error` as a live response.
"""

import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol
from urllib.parse import urlsplit

import aiohttp
from msgspec import Struct

from bulkgen.errors import RunError
from bulkgen.providers.connection import NETWORK_ERRORS, BodyTooLargeError, Connection, read_body
from bulkgen.providers.dialect import Dialect
from bulkgen.providers.endpoints import Credentials
from bulkgen.providers.errors import set_reply_error
from bulkgen.providers.headers import read_headers
from bulkgen.providers.parsing import parse_body, parse_label
from bulkgen.providers.profiles import Profile, build_url
from bulkgen.providers.reply import CallFailure, FailureKind, Reply
from bulkgen.records import Json
from bulkgen.text import encode_json, shorten

MAX_JSON_BYTES = 64 << 20
DOWNLOAD_CHUNK_BYTES = 1 << 20
# An upload or a download may take this long in total, as long as it makes progress.
MAX_TRANSFER_S = 3600
MAX_CALL_S = 120
SAFE_ID_PATTERN = re.compile(r"[\w:=-][\w.:=-]*", re.ASCII)
DEPLOYMENT_PATH_PATTERN = re.compile(r"(.*)/deployments/[^/]+")

# These failures are for requests that the provider never ran, so they imply nothing about the rows.
EXPIRED = CallFailure(FailureKind.TRANSIENT, "batch_expired", "The batch expired before this request was run.")
CANCELLED = CallFailure(
    FailureKind.TRANSIENT, "batch_cancelled", "The batch was cancelled before this request was run."
)
MISSING = CallFailure(FailureKind.TRANSIENT, "batch_missing", "The batch ended with no result for this request.")


class BatchInfo(Struct):
    """The state of a batch, as its provider reports it."""

    id: str
    # This is the provider's name for the state.
    status: str
    has_ended: bool = False
    is_cancelling: bool = False
    # Whether every request has been run, so it is too late to cancel the batch.
    is_finalizing: bool = False
    # Whether the batch passed the provider's validation, and the queue had room for it.
    is_accepted: bool = True
    # This is the number of requests that succeeded, or None if the provider does not report it.
    succeeded_count: int | None = None
    # This route downloads the results.
    results_route: str | None = None
    # This route downloads the results of the requests that failed, if the provider keeps them apart.
    errors_route: str | None = None
    # A DELETE on these routes removes the data that the provider keeps for the batch.
    cleanup_routes: list[str] = []
    # Each validation error has the number of its line, counted from 1, or None if it concerns the whole batch.
    validation_errors: list[tuple[int | None, CallFailure]] = []


class Upload(NamedTuple):
    """A batch's file at the provider."""

    route: str
    # Whether the provider is still importing the file, and would refuse a batch that uses it.
    is_importing: bool


class BatchSearchResult(NamedTuple):
    """The result of searching for a batch after the request to create it got no response."""

    id: str | None = None
    # Each of these batches could be the missing one or an unrelated one. Only its results can show which.
    candidates: Sequence[str] = ()


class Framing(NamedTuple):
    """The bytes that come before, between and after the requests in a batch's file."""

    start: bytes
    between: bytes
    end: bytes


class BatchProtocol(Protocol):
    """One provider's batch API.

    `token` is the name that bulkgen gives a batch before the provider gives it an id. Every method that calls the
    provider raises BatchApiError if the call fails.
    """

    framing: Framing

    def encode_entry(self, custom_id: str, body: bytes) -> bytes:
        """Wrap an encoded request as one entry of the batch's file."""

    async def upload(self, path: Path) -> Upload | None:
        """Upload the batch's file, or return None if the API has no uploads. This is safe to retry."""

    async def retrieve_upload(self, route: str) -> Upload:
        """Fetch the current state of a file that `upload` returned."""

    async def create(self, token: str, path: Path, upload_route: str | None) -> BatchInfo:
        """Create the batch. A retry could create it twice, so call `find` if this gets no response."""

    async def retrieve(self, batch_id: str) -> BatchInfo:
        """Fetch the batch's current state."""

    async def cancel(self, batch_id: str) -> None: ...

    async def find(self, token: str, request_count: int, since: float) -> BatchSearchResult:
        """Search the account for a batch that may have been created at or after the Unix time `since`."""

    async def find_uploads(self, token: str) -> list[str]:
        """Return the routes of this batch's uploads, so that those that got no response can be deleted too."""

    def decode_result(self, line: bytes) -> tuple[str, Reply] | None:
        """Return the custom id and the reply in one line of the results, or None if the line is not a result."""


class BatchApiError(Exception):
    """A call to a batch or file route failed."""

    def __init__(self, reply: Reply) -> None:
        assert reply.failure
        super().__init__(reply.failure.message)
        self.failure = reply.failure
        self.status = reply.http_status
        self.retry_after_s = reply.retry_after_s

    @property
    def is_retryable(self) -> bool:
        """Return whether the same call might succeed later."""
        return self.failure.kind in (FailureKind.TRANSIENT, FailureKind.THROTTLE, FailureKind.UNREACHABLE)

    @property
    def was_refused(self) -> bool:
        """Return whether it is certain that the provider did not act on the call."""
        if self.failure.kind is FailureKind.UNREACHABLE:
            return True
        return 300 <= (self.status or 0) < 500 and self.status != 408


class BatchHttpClient:
    """Calls a provider's batch and file routes. It must be created inside a running event loop.

    A failed call raises BatchApiError. Nothing is retried here, because creating a batch must never be repeated.
    """

    def __init__(self, credentials: Credentials, timeout_s: float) -> None:
        self.profile = _without_deployment(credentials.profile)
        self._timeout_s = timeout_s
        self._connection = Connection(credentials, timeout_s)
        self.redactor = self._connection.redactor

    async def aclose(self) -> None:
        await self._connection.session.close()

    async def request_json(
        self, method: str, route: str, body: Json | Path | None = None, query: Json | None = None
    ) -> Json:
        """Make a call and return the JSON object in its response. `body` may be the path of a JSON file to send."""
        if isinstance(body, Path):
            with body.open("rb") as file:
                return await self._fetch_json(method, route, data=file, params=query, is_transfer=True)
        data = encode_json(body) if body else None
        return await self._fetch_json(method, route, data=data, params=query, is_transfer=False)

    async def upload(self, route: str, path: Path, fields: dict[str, str]) -> Json:
        """Post a file and some fields as a multipart form, and return the JSON object in the response."""
        with path.open("rb") as file:
            form = aiohttp.FormData(fields)
            form.add_field("file", file, filename=path.name, content_type="application/jsonl")
            return await self._fetch_json("POST", route, data=form, is_transfer=True)

    async def download(self, route: str, file: BinaryIO, *, first_line_only: bool = False) -> None:
        """Write a response's body to the file. With `first_line_only`, stop once at least one line is written."""
        async with self._request("GET", route, is_transfer=True) as response:
            async for chunk in response.content.iter_chunked(DOWNLOAD_CHUNK_BYTES):
                try:
                    file.write(chunk)
                except OSError as error:  # Otherwise this would be classified as a network error.
                    message = f"Cannot keep a batch's results in the temporary folder: {error.strerror}."
                    raise RunError(message) from None
                if first_line_only and b"\n" in chunk:
                    return

    async def _fetch_json(self, method: str, route: str, **options: Any) -> Json:
        async with self._request(method, route, **options) as response:
            body = await read_body(response.content, MAX_JSON_BYTES)
            parsed = parse_body(self.redactor.redact_document(body))
        if not isinstance(parsed, dict):
            raise _malformed_response_error(parsed)
        return parsed

    @asynccontextmanager
    async def _request(
        self, method: str, route: str, *, is_transfer: bool, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a successful response. Raise BatchApiError for any other, or if reading the response fails."""
        connection = self._connection
        reply = Reply()
        total_s = MAX_TRANSFER_S if is_transfer else min(self._timeout_s, MAX_CALL_S)
        is_json = options.get("data") is not None and not isinstance(options["data"], aiohttp.FormData)
        try:
            async with connection.session.request(
                method,
                build_url(self.profile, route),
                headers=connection.json_headers if is_json else connection.headers,
                timeout=aiohttp.ClientTimeout(
                    total=total_s, sock_connect=connection.connect_timeout_s, sock_read=self._timeout_s
                ),
                allow_redirects=False,
                **options,
            ) as response:
                if 200 <= response.status < 300:
                    yield response
                    return
                reply.http_status = response.status
                read_headers(response.headers, reply, time.time())
                await connection.read_error(response, reply, b"")
        except (*NETWORK_ERRORS, BodyTooLargeError) as error:
            reply.failure = connection.classify_exception(error)
        raise BatchApiError(self.redactor.redact_reply(reply))


def batch_file_name(token: str) -> str:
    return f"bulkgen-{token}.jsonl"


def parse_result(dialect: Dialect, status: int, body: Any, request_id: Any = None) -> Reply:
    """Parse and classify one result of a batch in the same way as a live response."""
    reply = Reply(http_status=status, request_id=parse_label(request_id))
    is_text = isinstance(body, str)  # OGX gives the body as a string.
    if 200 <= status < 300:
        reader = dialect.create_reader(streamed=False)
        reader.feed([body.encode() if is_text else encode_json(body)])
        reader.populate(reply)
        if reader.error is not None:
            set_reply_error(reply, reader.error)
        elif reply.failure is not None:
            reply.maybe_billed = True
    else:
        set_reply_error(reply, parse_body(body.encode()) if is_text else body)
    reply.request_id = reply.request_id or reply.completion_id
    return reply


def require_id(resource: Any) -> str:
    """Return the id of a batch or a file. Raise BatchApiError unless it is safe to use in a URL's path."""
    if not (isinstance(resource, dict) and SAFE_ID_PATTERN.fullmatch(str(resource.get("id") or ""))):
        raise _malformed_response_error(resource)
    return str(resource["id"])


def require_items(page: Json) -> list[Json]:
    """Return the items on one page of a list. A malformed page raises BatchApiError, so it cannot pass for empty."""
    items = page.get("data")
    if not isinstance(items, list):
        raise _malformed_response_error(page)
    return [item for item in items if isinstance(item, dict)]


def get_object(parent: Any, name: str) -> Json:
    """Return the JSON object in the named field, or an empty one if the field holds anything else."""
    value = parent.get(name) if isinstance(parent, dict) else None
    return value if isinstance(value, dict) else {}


def _without_deployment(profile: Profile) -> Profile:
    """Turn the address of an Azure deployment into that of its resource, which owns the files and the batches."""
    url = urlsplit(build_url(profile, ""))
    match = DEPLOYMENT_PATH_PATTERN.fullmatch(url.path)
    if match and (profile.name == "azure" or match[1].endswith("/openai")):
        return profile._replace(base_url=url._replace(path=match[1]).geturl())
    return profile


def _malformed_response_error(body: Any) -> BatchApiError:
    message = f"The reply is not what a batch endpoint gives: {shorten(str(body), 200)}"
    return BatchApiError(Reply(CallFailure(FailureKind.TRANSIENT, "bad_response", message)))
