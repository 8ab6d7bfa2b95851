"""The commands that only read: status, plan and show."""

from dataclasses import dataclass
from typing import Any

from bulkgen.core.errors import JobError, suggest
from bulkgen.core.invocation import Invocation
from bulkgen.core.job import Job
from bulkgen.core.money import Books
from bulkgen.core.profiles import profile_for
from bulkgen.core.records import Attempt, Json
from bulkgen.core.request import decode_request, wire_body
from bulkgen.core.summary import Summary
from bulkgen.engine.checks import check_job
from bulkgen.engine.estimate import estimate, first_request
from bulkgen.engine.events import Interrupts, Observer
from bulkgen.engine.exporting import ledger_line
from bulkgen.engine.guard import objection
from bulkgen.engine.session import Session, planning, reading
from bulkgen.engine.survey import surveying
from bulkgen.store import listing


@dataclass
class Plan:
    rows: int
    new: int
    changed: int
    unchanged: int
    failed: int
    skipped: int
    invalid: int
    removed: int
    to_send: int
    prompt_tokens: int
    completion_tokens: int
    cost_usd: float | None
    seconds: float | None
    basis: str
    # Why `run` would refuse, if it would.
    guard: str | None
    first_problem: str | None
    first_request: Json | None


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


def summarise(session: Session, books: Books) -> Summary:
    tally = listing.tally(session.journal)
    return Summary(
        rows=tally.statuses.total(),
        ok=tally.statuses["ok"],
        failed=tally.statuses["failed"],
        pending=tally.statuses["pending"],
        skipped=tally.statuses["skipped"],
        stale=tally.stale,
        errors=tally.errors,
        error_examples={code: {"id": row_id, "message": message} for code, (row_id, message) in tally.examples.items()},
        output=session.output,
        requests=books.requests,
        prompt_tokens=books.prompt_tokens,
        completion_tokens=books.completion_tokens,
        cost_usd=books.cost_usd and round(books.cost_usd, 10),
        estimated_requests=books.estimated,
        billing_sources=books.billing_sources,
        models=books.models,
    )


def status(where: str, observer: Observer) -> tuple[Summary, Invocation, bool]:
    """The summary of all runs, how the last was started, and whether one is going on."""
    with reading(where, observer) as session:
        return summarise(session, session.journal.books(live=session.running)), session.invocation, session.running


def plan(job: Job, observer: Observer) -> Plan:
    profile = profile_for(job)
    with planning(job) as session, surveying(job, session.journal, Interrupts()) as survey:
        check_job(survey, profile, observer, {})
        counts, first = survey.counts, first_request(survey)
        return Plan(
            rows=survey.scanned.rows,
            new=counts.kinds["new"],
            changed=counts.kinds["changed"],
            unchanged=counts.kinds["unchanged"],
            failed=counts.kinds["failed"],
            skipped=counts.kinds["skipped"],
            invalid=counts.kinds["invalid"],
            removed=counts.removed,
            to_send=counts.to_send,
            **estimate(survey, session.journal)._asdict(),
            guard=objection(survey, session),
            first_problem=survey.spool.first_problem(),
            first_request=wire_body(first, [], profile, survey.kit.answer_format(profile)) if first else None,
        )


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
