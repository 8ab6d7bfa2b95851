"""Anthropic's Message Batches API."""

from pathlib import Path

import msgspec

from bulkgen.providers.batch_api import (
    CANCELLED,
    EXPIRED,
    BatchHttpClient,
    BatchInfo,
    BatchSearchResult,
    Framing,
    Upload,
    get_object,
    parse_result,
    require_id,
    require_items,
)
from bulkgen.providers.errors import unwrap_error
from bulkgen.providers.headers import parse_timestamp
from bulkgen.providers.messages import MESSAGES
from bulkgen.providers.parsing import parse_body, parse_count
from bulkgen.providers.reply import Reply
from bulkgen.records import Json
from bulkgen.text import encode_json, shorten

BATCHES_ROUTE = "/messages/batches"
MAX_CLOCK_SKEW_S = 900
NOT_RUN_FAILURES = {"expired": EXPIRED, "canceled": CANCELLED}
# A failed result has no HTTP status, so its error type implies one.
STATUS_BY_ERROR_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "overloaded_error": 529,
}


class AnthropicBatches:
    """The `BatchProtocol` that sends the requests in the call that creates the batch, with no separate upload."""

    framing = Framing(b'{"requests":[', b",", b"]}")

    def __init__(self, http: BatchHttpClient) -> None:
        self._http = http

    def encode_entry(self, custom_id: str, body: bytes) -> bytes:
        return encode_json({"custom_id": custom_id, "params": msgspec.Raw(body)})

    async def upload(self, path: Path) -> Upload | None:
        return None

    async def retrieve_upload(self, route: str) -> Upload:
        raise NotImplementedError("This protocol has no uploads.")

    async def create(self, token: str, path: Path, upload_route: str | None) -> BatchInfo:
        return _parse_batch(await self._http.request_json("POST", BATCHES_ROUTE, path))

    async def retrieve(self, batch_id: str) -> BatchInfo:
        return _parse_batch(await self._http.request_json("GET", f"{BATCHES_ROUTE}/{batch_id}"))

    async def cancel(self, batch_id: str) -> None:
        await self._http.request_json("POST", f"{BATCHES_ROUTE}/{batch_id}/cancel")

    async def find(self, token: str, request_count: int, since: float) -> BatchSearchResult:
        """Return the recent batches of the right size as candidates, because a batch has no metadata for the token."""
        candidates: list[str] = []
        query: Json = {"limit": 100}
        while True:
            page = await self._http.request_json("GET", BATCHES_ROUTE, query=query)
            batches = require_items(page)
            recent = [batch for batch in batches if _could_be_created_since(batch, since)]
            candidates += [require_id(batch) for batch in recent if _count_requests(batch) == request_count]
            if not batches or len(recent) < len(batches) or not page.get("has_more"):
                break
            last_id = require_id(batches[-1])
            if last_id == query.get("after_id"):  # The server ignored the cursor.
                break
            query["after_id"] = last_id
        return BatchSearchResult(candidates=candidates)

    async def find_uploads(self, token: str) -> list[str]:
        return []

    def decode_result(self, line: bytes) -> tuple[str, Reply] | None:
        entry = parse_body(line)
        custom_id = entry.get("custom_id") if isinstance(entry, dict) else None
        if not isinstance(custom_id, str):
            return None
        result = get_object(entry, "result")
        if failure := NOT_RUN_FAILURES.get(str(result.get("type"))):
            return custom_id, Reply(failure)
        if result.get("type") == "succeeded":
            return custom_id, parse_result(MESSAGES, 200, result.get("message"))
        error = get_object(result, "error")
        status = STATUS_BY_ERROR_TYPE.get(str(unwrap_error(error).get("type")), 500)
        return custom_id, parse_result(MESSAGES, status, error)


def _could_be_created_since(batch: Json, since: float) -> bool:
    created_at = parse_timestamp(batch.get("created_at"))
    return not created_at or created_at >= since - MAX_CLOCK_SKEW_S


def _count_requests(batch: Json) -> int:
    return sum(parse_count(count) or 0 for count in get_object(batch, "request_counts").values())


def _parse_batch(batch: Json) -> BatchInfo:
    batch_id = require_id(batch)
    status = str(batch.get("processing_status"))
    route = f"{BATCHES_ROUTE}/{batch_id}"
    return BatchInfo(
        batch_id,
        shorten(status, 40),
        has_ended=status == "ended",
        is_cancelling=status == "canceling",
        succeeded_count=parse_count(get_object(batch, "request_counts").get("succeeded")),
        # The batch's `results_url` is not used, because the key would be sent to whatever address it names.
        results_route=f"{route}/results",
        cleanup_routes=[route],
    )
