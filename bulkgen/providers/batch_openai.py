"""OpenAI's Files and Batches, which Azure, Groq and others also speak."""

from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from bulkgen.providers.batch_api import (
    CANCELLED,
    EXPIRED,
    Calls,
    Found,
    Framing,
    View,
    file_name,
    id_in,
    items_in,
    reply_in,
    table_in,
)
from bulkgen.providers.chat import CHAT
from bulkgen.providers.errors import note_error, sort_error
from bulkgen.providers.parsing import count_in, read_json
from bulkgen.providers.reply import Fault, FaultKind, Reply
from bulkgen.records import Json
from bulkgen.text import encode_json, shorten

ROUTE = "/v1/chat/completions"
TAG = "bulkgen"
ENDED = ("completed", "failed", "expired", "cancelled")
NOT_RUN = {"batch_expired": EXPIRED, "batch_cancelled": CANCELLED}
DAY_S = 86400


class FileBatches:
    framing = Framing(b"", b"\n", b"\n")

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def line(self, custom_id: str, body: bytes) -> bytes:
        return encode_json({"custom_id": custom_id, "method": "POST", "url": ROUTE, "body": msgspec.Raw(body)})

    async def upload(self, path: Path) -> str | None:
        return f"/files/{id_in(await self._calls.upload('/files', path, {'purpose': 'batch'}))}"

    async def create(self, token: str, path: Path, uploaded: str | None) -> View:
        file_id = (uploaded or "").removeprefix("/files/")
        body = {"input_file_id": file_id, "endpoint": ROUTE, "completion_window": "24h", "metadata": {TAG: token}}
        return _view(await self._calls.json("POST", "/batches", body))

    async def look(self, batch_id: str) -> View:
        return _view(await self._calls.json("GET", f"/batches/{batch_id}"))

    async def cancel(self, batch_id: str) -> None:
        await self._calls.json("POST", f"/batches/{batch_id}/cancel")

    async def find(self, token: str, requests: int, since: float) -> Found:
        async for page in self._pages("/batches"):
            for batch in page:
                if table_in(batch, "metadata").get(TAG) == token:
                    return Found(id_in(batch))
            # The order of the list is not promised, so it is left only where it is seen to run back in time.
            newest, oldest = (count_in(page[end].get("created_at")) or 0 for end in (0, -1))
            if newest > oldest and oldest < since - DAY_S:
                break
        return Found()

    async def stray_uploads(self, token: str) -> list[str]:
        pages = self._pages("/files")
        return [
            f"/files/{id_in(file)}" async for page in pages for file in page if file.get("filename") == file_name(token)
        ]

    async def _pages(self, route: str) -> AsyncIterator[list[Json]]:
        """Groq takes no paging parameters, so none is sent unless there is more."""
        query: Json | None = None
        while items := items_in(page := await self._calls.json("GET", route, query=query)):
            yield items
            following = {"limit": 100, "after": id_in(items[-1])}
            if not page.get("has_more") or following == query:
                return
            query = following

    def read(self, line: bytes) -> tuple[str, Reply] | None:
        result = read_json(line)
        if not (isinstance(result, dict) and isinstance(custom_id := result.get("custom_id"), str)):
            return None
        response, error = table_in(result, "response"), table_in(result, "error")
        if fault := NOT_RUN.get(str(error.get("code"))):
            return custom_id, Reply(fault)
        if status := count_in(response.get("status_code")):
            return custom_id, reply_in(CHAT, status, response.get("body") or error, response.get("request_id"))
        note_error(reply := Reply(), error)
        return custom_id, reply


def _view(batch: Json) -> View:
    status = str(batch.get("status"))
    files = {
        kind: f"/files/{id_in({'id': file_id})}"
        for kind in ("output", "error", "input")
        if (file_id := batch.get(f"{kind}_file_id"))
    }
    errors = table_in(batch, "errors").get("data") or [{"message": "The provider gives no reason."}]
    return View(
        id_in(batch),
        shorten(status, 40),
        has_ended=status in ENDED,
        is_cancelling=status == "cancelling",
        is_accepted=status not in ("validating", "failed"),
        answered=count_in(table_in(batch, "request_counts").get("completed")),
        results=[f"{files[kind]}/content" for kind in ("output", "error") if kind in files],
        leftovers=list(files.values()),
        problems=[_problem(each) for each in errors if isinstance(each, dict)] if status == "failed" else [],
    )


def _problem(error: Json) -> tuple[int | None, Fault]:
    fault = sort_error(400, error, asks_to_wait=False, should_retry=None)
    if fault.code == "token_limit_exceeded" or "enqueued" in fault.message.lower():
        return None, Fault(FaultKind.THROTTLE, fault.code, fault.message)
    return None if fault.stop else count_in(error.get("line")) or None, fault
