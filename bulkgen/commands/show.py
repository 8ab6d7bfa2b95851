"""`show`: describe one row, with its conversation and every attempt."""

from msgspec import structs

from bulkgen.commands.export import to_ledger_row
from bulkgen.commands.support.session import Session
from bulkgen.errors import JobError, suggest
from bulkgen.output.rows import load_answer_text
from bulkgen.records import Attempt, Json, Request
from bulkgen.results import RowDetails
from bulkgen.state.decide import Content, billed_link, decide, judge_reason, review_columns
from bulkgen.state.history import RowHistory
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import attempts_for_row
from bulkgen.state.queries import find_row, find_similar_ids


def show_row(session: Session, row_id: str) -> RowDetails:
    row = find_row(session.journal, row_id)
    if row is None:
        raise unknown_id_error(session.journal, row_id)
    return describe_row(session.journal, row)


def unknown_id_error(journal: Journal, row_id: str) -> JobError:
    return JobError(f'No row has the id "{row_id}". {suggest(row_id, find_similar_ids(journal, row_id))}')


def describe_row(journal: Journal, row: RowHistory) -> RowDetails:
    rules = journal.state().last_run.rules
    decision = decide(row, rules)
    link = billed_link(row, decision)
    request = journal.request(link.request) if link else None
    answer = load_answer(journal, decision.content)

    attempts = [journal.attempt(summary.attempt) for summary in link.attempts] if link else []
    replies = [attempt for attempt in attempts if attempt.text or attempt.message]
    last_reply = answer if decision.has_model_answer or not replies else replies[-1]
    review, review_note = review_columns(decision)
    failure = decision.failure_or_flag
    return RowDetails(
        id=row.scanned.id,
        status=decision.status,
        stale=decision.stale,
        error_code=failure.code if failure else None,
        error_message=failure.message if failure else None,
        request=_request_to_json(request) if request else None,
        conversation=_list_messages(last_reply) if last_reply else [],
        content=answer.text if answer else None,
        attempts=_list_attempts(journal, row),
        draft=load_answer_text(journal, decision.draft) if decision.draft else None,
        review=review,
        review_note=review_note,
        judge_reason=judge_reason(row, decision) if rules.judge else None,
    )


def load_answer(journal: Journal, content: Content | None) -> Attempt | None:
    """Return the attempt behind a row's content, with its text as it appears in the output."""
    if content is None:
        return None
    attempt = journal.attempt(content.summary.attempt)
    return structs.replace(attempt, text=content.text or attempt.text)


def _request_to_json(request: Request) -> Json:
    body: Json = {"model": request.model, "messages": request.messages, **request.params}
    if request.max_tokens is not None:
        body["max_tokens"] = request.max_tokens
    return body


def _list_messages(last_reply: Attempt) -> list[Json]:
    """List the messages that followed the row's request, up to and including this reply."""
    earlier = last_reply.conversation.messages if last_reply.conversation else []
    return [*earlier, last_reply.message or {"role": "assistant", "content": last_reply.text}]


def _list_attempts(journal: Journal, row: RowHistory) -> list[Json]:
    met_when = {
        summary.attempt for link in row.links for summary in link.attempts if link.is_escalated_by_when(summary)
    }
    providers = {run.number: run.provider for run in journal.runs()}
    return [
        to_ledger_row(attempt, providers)
        | {"escalated": attempt.is_escalated, "met_when": attempt.number in met_when}
        | {"error_message": attempt.error_message, "text": attempt.text, "other_choices": attempt.other_choices}
        for attempt in attempts_for_row(journal, row.number)
    ]
