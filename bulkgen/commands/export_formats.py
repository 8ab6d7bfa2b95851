"""Rows in the shapes that other programs read: OpenAI's Batch results, and conversations to fine-tune on."""

from collections.abc import Iterable, Iterator

from bulkgen.commands.session import Session
from bulkgen.errors import JobError, RowError
from bulkgen.plan.prepare import folder_of
from bulkgen.prompts.images import Images
from bulkgen.records import Json, digest
from bulkgen.state.queries import requests_by_id
from bulkgen.text import load_json

USAGE = ("prompt_tokens", "completion_tokens", "total_tokens")


def batch_results(lines: Iterable[Json]) -> Iterator[Json]:
    for line in (line for line in lines if line["status"] in ("ok", "failed")):
        result = {"id": f"batch_req_{digest(line['id'])}", "custom_id": line["id"], "response": None, "error": None}
        error = {"code": line["error_code"], "message": line["error_message"]}
        if line["status"] == "ok":
            result["response"] = {"status_code": 200, "request_id": line["request_id"], "body": _completion(line)}
        elif (line["http_status"] or 0) >= 400:
            result["response"] = {
                "status_code": line["http_status"],
                "request_id": line["request_id"],
                "body": {"error": error},
            }
        else:
            result["error"] = error
        yield result


def _completion(line: Json) -> Json:
    choice = {"index": 0, "message": _said(line), "finish_reason": line["finish_reason"] or "stop", "logprobs": None}
    if logprobs := line.get("token_logprobs"):
        choice["logprobs"] = {"content": load_json(logprobs)}
    return {
        "id": line["completion_id"] or "",
        "object": "chat.completion",
        "created": int(line["changed_at"].timestamp()) if line["changed_at"] else 0,
        "model": line["model"] or line["model_requested"] or "",
        "choices": [choice],
        "usage": None if line["total_tokens"] is None else {name: line[name] or 0 for name in USAGE},
    }


def _said(line: Json) -> Json:
    calls = {"tool_calls": load_json(line["tool_calls"])} if line["tool_calls"] else {}
    return {"role": "assistant", "content": line["content"]} | calls


def conversations(lines: Iterable[Json], session: Session) -> Iterator[Json]:
    """The requests come from the journal."""
    if session.journal.state().has_unpublished_rows and session.manifest and session.manifest.format > 1:
        raise JobError(
            "A run is going on, or was cut off, so the requests may not be the output's. Run the job to its end."
        )
    images, request_of = Images(folder_of(session.files.input)), requests_by_id(session.journal)
    for line in (line for line in lines if line["status"] == "ok" and not line["stale"]):
        if (request := request_of(line["id"])) is None:
            raise JobError(
                f"The request of row {line['id']} was lost with a journal. Run the job, which restores it for free."
            )
        try:
            messages = images.inlined(request.messages)
        except RowError as error:
            raise JobError(f"Row {line['id']}: {error}.") from None
        tools = {"tools": request.params["tools"]} if line["tool_calls"] and "tools" in request.params else {}
        yield {"messages": [*messages, _said(line)]} | tools
