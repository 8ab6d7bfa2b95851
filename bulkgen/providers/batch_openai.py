"""OpenAI's Files and Batches APIs, which Azure, Groq and others also implement."""

from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from bulkgen.providers.batch_api import (
    CANCELLED,
    EXPIRED,
    BatchApiError,
    BatchHttpClient,
    BatchInfo,
    BatchSearchResult,
    Framing,
    Upload,
    batch_file_name,
    get_object,
    parse_result,
    require_id,
    require_items,
)
from bulkgen.providers.batch_refusals import TOO_MANY_REQUESTS_CODE, BatchRefusal, classify_refusal
from bulkgen.providers.chat import CHAT
from bulkgen.providers.errors import classify_error, list_errors, set_reply_error
from bulkgen.providers.parsing import parse_body, parse_count
from bulkgen.providers.reply import CallFailure, Reply
from bulkgen.records import DAY_S, Json
from bulkgen.text import encode_json, shorten

CHAT_ROUTE = "/v1/chat/completions"
# A batch's token is stored under this key of its metadata.
METADATA_KEY = "bulkgen"
FINAL_STATUSES = ("completed", "failed", "expired", "cancelled")
IMPORTING_STATUSES = ("pending", "running")
NOT_RUN_FAILURES = {"batch_expired": EXPIRED, "batch_cancelled": CANCELLED}


class OpenAIBatches:
    """The `BatchProtocol` that uploads the requests as a JSON Lines file, and then creates a batch from that file."""

    framing = Framing(b"", b"\n", b"\n")

    def __init__(self, http: BatchHttpClient) -> None:
        self._http = http

    def encode_entry(self, custom_id: str, body: bytes) -> bytes:
        return encode_json({"custom_id": custom_id, "method": "POST", "url": CHAT_ROUTE, "body": msgspec.Raw(body)})

    async def upload(self, path: Path) -> Upload | None:
        fields = {"purpose": "batch"}
        limits = self._http.profile.batches
        if limits and limits.upload_expiry_s:
            expiry = {"expires_after.anchor": "created_at", "expires_after.seconds": str(limits.upload_expiry_s)}
            try:
                return _parse_upload(await self._http.upload("/files", path, fields | expiry))
            except BatchApiError as error:
                # An older version of the API may not know these fields.
                if error.status != 400 or "expires" not in error.failure.message.lower():
                    raise
        return _parse_upload(await self._http.upload("/files", path, fields))

    async def retrieve_upload(self, route: str) -> Upload:
        return _parse_upload(await self._http.request_json("GET", route))

    async def create(self, token: str, path: Path, upload_route: str | None) -> BatchInfo:
        body = {
            "input_file_id": (upload_route or "").removeprefix("/files/"),
            "endpoint": CHAT_ROUTE,
            "completion_window": "24h",
            "metadata": {METADATA_KEY: token},
        }
        return _parse_batch(await self._http.request_json("POST", "/batches", body))

    async def retrieve(self, batch_id: str) -> BatchInfo:
        return _parse_batch(await self._http.request_json("GET", f"/batches/{batch_id}"))

    async def cancel(self, batch_id: str) -> None:
        await self._http.request_json("POST", f"/batches/{batch_id}/cancel")

    async def find(self, token: str, request_count: int, since: float) -> BatchSearchResult:
        async for batches in self._iter_pages("/batches"):
            for batch in batches:
                if get_object(batch, "metadata").get(METADATA_KEY) == token:
                    return BatchSearchResult(require_id(batch))
            # The order of the list is not guaranteed, so stop early only if this page runs from newer to older.
            first_created_at = parse_count(batches[0].get("created_at")) or 0
            last_created_at = parse_count(batches[-1].get("created_at")) or 0
            if first_created_at > last_created_at and last_created_at < since - DAY_S:
                break
        return BatchSearchResult()

    async def find_uploads(self, token: str) -> list[str]:
        routes = []
        async for files in self._iter_pages("/files"):
            routes += [_file_route(file) for file in files if file.get("filename") == batch_file_name(token)]
        return routes

    def decode_result(self, line: bytes) -> tuple[str, Reply] | None:
        result = parse_body(line)
        custom_id = result.get("custom_id") if isinstance(result, dict) else None
        if not isinstance(custom_id, str):
            return None
        response = get_object(result, "response")
        error = get_object(result, "error")
        if failure := NOT_RUN_FAILURES.get(str(error.get("code"))):
            return custom_id, Reply(failure)
        if status := parse_count(response.get("status_code")):
            return custom_id, parse_result(CHAT, status, response.get("body") or error, response.get("request_id"))
        reply = Reply()
        set_reply_error(reply, error)
        return custom_id, reply

    async def _iter_pages(self, route: str) -> AsyncIterator[list[Json]]:
        """Yield each page of a list that has items. The first call has no parameters, because Groq has no `limit`."""
        query: Json | None = None
        while True:
            page = await self._http.request_json("GET", route, query=query)
            items = require_items(page)
            if items:
                yield items
            next_query = _query_for_next_page(page, items)
            if next_query in (None, query):
                return
            query = next_query


def _query_for_next_page(page: Json, items: list[Json]) -> Json | None:
    """Return the parameters that continue a list, or None if this is its last page."""
    if cursor := get_object(page, "paging").get("next_cursor"):  # Groq pages its lists in this way.
        return {"cursor": str(cursor)}
    if items and page.get("has_more"):
        return {"limit": 100, "after": require_id(items[-1])}
    return None


def _parse_upload(file: Json) -> Upload:
    return Upload(_file_route(file), is_importing=file.get("status") in IMPORTING_STATUSES)


def _file_route(file: Json) -> str:
    return f"/files/{require_id(file)}"


def _parse_batch(batch: Json) -> BatchInfo:
    status = str(batch.get("status"))
    file_routes = {}
    for role in ("output", "error", "input"):
        if file_id := batch.get(f"{role}_file_id"):
            file_routes[role] = _file_route({"id": file_id})
    errors: list[Json] = []
    if status == "failed":
        errors = list_errors(batch) or [{"message": "The provider gives no reason."}]
    return BatchInfo(
        require_id(batch),
        shorten(status, 40),
        has_ended=status in FINAL_STATUSES,
        is_cancelling=status == "cancelling",
        is_finalizing=status == "finalizing",
        is_accepted=status not in ("validating", "failed"),
        succeeded_count=parse_count(get_object(batch, "request_counts").get("completed")),
        results_route=f"{file_routes['output']}/content" if "output" in file_routes else None,
        errors_route=f"{file_routes['error']}/content" if "error" in file_routes else None,
        cleanup_routes=list(file_routes.values()),
        validation_errors=list(map(_parse_validation_error, errors)),
    )


def _parse_validation_error(error: Json) -> tuple[int | None, CallFailure]:
    """Return the number of the line that caused the error, or None if it concerns the whole batch, and the failure."""
    failure = classify_error(400, error, has_retry_after=False, should_retry=None)
    is_queue_full = classify_refusal(failure) is BatchRefusal.QUEUE_FULL
    if is_queue_full or failure.stop_reason or failure.code == TOO_MANY_REQUESTS_CODE:
        return None, failure
    return parse_count(error.get("line")) or None, failure
