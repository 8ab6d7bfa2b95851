"""Anthropic's Message Batches. The requests go in the create itself, and nothing marks a batch as ours."""

from pathlib import Path

import msgspec

from bulkgen.providers.batch_api import (
    CANCELLED,
    EXPIRED,
    Calls,
    Found,
    Framing,
    View,
    id_in,
    items_in,
    reply_in,
    table_in,
)
from bulkgen.providers.errors import error_object
from bulkgen.providers.headers import moment_in
from bulkgen.providers.messages import MESSAGES
from bulkgen.providers.parsing import count_in, read_json
from bulkgen.providers.reply import Reply
from bulkgen.records import Json
from bulkgen.text import encode_json, shorten

ROOT = "/messages/batches"
# How far our clock and the provider's may differ.
MAX_SKEW_S = 900
NOT_RUN = {"expired": EXPIRED, "canceled": CANCELLED}
STATUS_BY_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "overloaded_error": 529,
}


class InlineBatches:
    framing = Framing(b'{"requests":[', b",", b"]}")

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def line(self, custom_id: str, body: bytes) -> bytes:
        return encode_json({"custom_id": custom_id, "params": msgspec.Raw(body)})

    async def upload(self, path: Path) -> str | None:
        return None

    async def create(self, token: str, path: Path, uploaded: str | None) -> View:
        return _view(await self._calls.json("POST", ROOT, path))

    async def look(self, batch_id: str) -> View:
        return _view(await self._calls.json("GET", f"{ROOT}/{batch_id}"))

    async def cancel(self, batch_id: str) -> None:
        await self._calls.json("POST", f"{ROOT}/{batch_id}/cancel")

    async def find(self, token: str, requests: int, since: float) -> Found:
        guesses: list[str] = []
        query: Json = {"limit": 100}
        while batches := items_in(page := await self._calls.json("GET", ROOT, query=query)):
            recent = [each for each in batches if (moment_in(each.get("created_at")) or since) >= since - MAX_SKEW_S]
            guesses += [id_in(each) for each in recent if _size_of(each) == requests]
            if len(recent) < len(batches) or not page.get("has_more") or query.get("after_id") == id_in(batches[-1]):
                break
            query["after_id"] = id_in(batches[-1])
        return Found(guesses=guesses)

    async def stray_uploads(self, token: str) -> list[str]:
        return []

    def read(self, line: bytes) -> tuple[str, Reply] | None:
        found = read_json(line)
        if not (isinstance(found, dict) and isinstance(custom_id := found.get("custom_id"), str)):
            return None
        result = table_in(found, "result")
        if fault := NOT_RUN.get(str(result.get("type"))):
            return custom_id, Reply(fault)
        if result.get("type") == "succeeded":
            return custom_id, reply_in(MESSAGES, 200, result.get("message"))
        error = table_in(result, "error")
        return custom_id, reply_in(MESSAGES, STATUS_BY_TYPE.get(str(error_object(error).get("type")), 500), error)


def _size_of(batch: Json) -> int:
    return sum(count_in(count) or 0 for count in table_in(batch, "request_counts").values())


def _view(batch: Json) -> View:
    """`results_url` is not followed, since the key would go with it."""
    status, route = str(batch.get("processing_status")), f"{ROOT}/{id_in(batch)}"
    return View(
        id_in(batch),
        shorten(status, 40),
        has_ended=status == "ended",
        is_cancelling=status == "canceling",
        answered=count_in(table_in(batch, "request_counts").get("succeeded")),
        results=[f"{route}/results"],
        leftovers=[route],
    )
