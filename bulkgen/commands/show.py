"""`show`: one row, with its conversation and every attempt."""

from dataclasses import dataclass
from typing import Any

from bulkgen.commands.export import ledger_line
from bulkgen.commands.session import reading
from bulkgen.errors import JobError, suggest
from bulkgen.events import Observer
from bulkgen.facts.attempt import Attempt
from bulkgen.journal import listing
from bulkgen.prompts.request import decode_request
from bulkgen.text import Json


@dataclass
class Shown:
    id: str
    status: str
    stale: bool
    error_code: str | None
    error_message: str | None
    request: Json | None
    # All that was said after the request: tool calls, their results, repairs and the last reply.
    conversation: list[Json]
    content: str | None
    attempts: list[Json]


def show(where: str, row_id: str, observer: Observer) -> Shown:
    with reading(where, observer) as session:
        journal = session.journal
        if (row := listing.find_row(journal, row_id)) is None:
            raise JobError(f'No row has the id "{row_id}". {suggest(row_id, listing.ids_near(journal, row_id))}')
        answer = journal.attempt(row.content) if row.content else None
        spoken = [attempt for attempt in row.attempts() if attempt.text or attempt.message]
        last = answer if row.status == "ok" or not spoken else spoken[-1]
        providers = {run.number: run.provider for run in journal.runs()}
        history = [attempt for attempt in listing.history_at(journal, row.position) if attempt.restored is None]
        errors = (row.error_code, row.error_message) if row.status == "failed" else (None, None)
        return Shown(
            row.id,
            row.status,
            bool(row.stale),
            *errors,
            _request(listing.body_at(journal, row.position)),
            _conversation(last) if last else [],
            answer.text if answer else None,
            [
                ledger_line(each, providers) | {"error_message": each.error_message, "text": each.text}
                for each in history
            ],
        )


def _request(body: bytes | None) -> Json | None:
    if not body:
        return None
    request = decode_request(body)
    most: dict[str, Any] = {} if request.max_tokens is None else {"max_tokens": request.max_tokens}
    return {"model": request.model, "messages": request.messages, **request.params, **most}


def _conversation(last: Attempt) -> list[Json]:
    return [*(last.talk.messages if last.talk else []), last.message or {"role": "assistant", "content": last.text}]
