"""`show`: one row, with its conversation and every attempt."""

from dataclasses import dataclass
from typing import Any

from msgspec import structs

from bulkgen.commands.export import ledger_line
from bulkgen.commands.session import reading
from bulkgen.errors import JobError, suggest
from bulkgen.output.rows import text_of_answer
from bulkgen.records import Attempt, Json, Request
from bulkgen.runtime import Observer
from bulkgen.state.decide import Content, billed_link, decide, review_of
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import attempts_for_row
from bulkgen.state.queries import find_row, ids_near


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
    draft: str | None = None
    review: str | None = None
    review_note: str | None = None


def show(where: str, row_id: str, observer: Observer) -> Shown:
    with reading(where, observer) as session:
        journal = session.journal
        if (row := find_row(journal, row_id)) is None:
            raise JobError(f'No row has the id "{row_id}". {suggest(row_id, ids_near(journal, row_id))}')
        decision = decide(row, journal.state().last_run.rules)
        link, failure, answer = billed_link(row, decision), decision.failure, answer_of(journal, decision.content)
        attempts = [journal.attempt(outcome.attempt) for outcome in link.attempts] if link else []
        spoken = [attempt for attempt in attempts if attempt.text or attempt.message]
        last = answer if decision.shows_the_model_s_answer or not spoken else spoken[-1]
        request = journal.request(link.request) if link else None
        providers = {run.number: run.provider for run in journal.runs()}
        review, note = review_of(decision)
        return Shown(
            id=row.scanned.id,
            status=decision.status,
            stale=decision.stale,
            error_code=failure.code if failure else None,
            error_message=failure.message if failure else None,
            request=_as_json(request) if request else None,
            conversation=_conversation(last) if last else [],
            content=answer.text if answer else None,
            attempts=[
                ledger_line(each, providers)
                | {"error_message": each.error_message, "text": each.text, "other_choices": each.other_choices}
                for each in attempts_for_row(journal, row.number)
            ],
            draft=text_of_answer(journal, decision.held) if decision.held else None,
            review=review,
            review_note=note,
        )


def answer_of(journal: Journal, content: Content | None) -> Attempt | None:
    """The attempt behind a row's content, with the text as it is published."""
    if content is None:
        return None
    attempt = journal.attempt(content.summary.attempt)
    return structs.replace(attempt, text=content.text or attempt.text)


def _as_json(request: Request) -> Json:
    most: dict[str, Any] = {} if request.max_tokens is None else {"max_tokens": request.max_tokens}
    return {"model": request.model, "messages": request.messages, **request.params, **most}


def _conversation(last: Attempt) -> list[Json]:
    return [
        *(last.conversation.messages if last.conversation else []),
        last.message or {"role": "assistant", "content": last.text},
    ]
