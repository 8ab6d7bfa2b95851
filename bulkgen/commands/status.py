"""`status`, and the summary that every run ends with."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from bulkgen.commands.advice import Advice, advise
from bulkgen.commands.period import Period
from bulkgen.commands.runs import RunLine, last_of, run_lines
from bulkgen.commands.session import Session, reading
from bulkgen.commands.spend import spend_by
from bulkgen.events import Observer
from bulkgen.facts.batch import SentBatch
from bulkgen.journal.batches import BatchBook
from bulkgen.journal.ledger import total_books
from bulkgen.money.books import Books
from bulkgen.plan.tally import Tally, tally
from bulkgen.summary import Summary
from bulkgen.text import Json


def summarise(session: Session, books: Books, counted: Tally) -> Summary:
    return Summary(
        rows=counted.statuses.total(),
        ok=counted.statuses["ok"],
        waiting=counted.statuses["waiting"],
        failed=counted.statuses["failed"],
        pending=counted.statuses["pending"],
        skipped=counted.statuses["skipped"],
        stale=counted.stale,
        errors=dict(counted.errors.most_common()),
        error_examples=counted.examples,
        output=session.files.output,
        requests=books.requests,
        prompt_tokens=books.prompt_tokens,
        completion_tokens=books.completion_tokens,
        cost_usd=books.rounded_cost,
        estimated_requests=books.estimated,
        unpriced_requests=books.unpriced,
        billing_sources=books.billing_sources,
        models=books.models,
        batches=list(map(_open_batch, BatchBook(session.journal).open())),
    )


def _open_batch(batch: SentBatch) -> dict[str, str | int | None]:
    submitted_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(batch.submitted_at))
    return {"id": batch.id, "status": batch.status, "requests": batch.requests, "submitted_at": submitted_at}


def endpoint_lines(names: list[str], books: Books, retired: Mapping[str, str]) -> list[Json]:
    return [
        {
            "name": name,
            "requests": books.requests_by_endpoint.get(name, 0),
            "cost_usd": round(books.cost_by_endpoint[name], 10) if name in books.cost_by_endpoint else None,
            "unpriced_requests": books.unpriced_by_endpoint.get(name, 0),
            "retired": retired.get(name),
        }
        for name in dict.fromkeys([*names, *books.requests_by_endpoint])
    ]


class Status(NamedTuple):
    # Of all runs.
    summary: Summary
    advice: Advice
    running: bool
    last_run: RunLine | None
    # Stale rows that are not ok or skipped, by status.
    stale: Mapping[str, int]
    spend: list[Json] | None = None


def status_of(session: Session) -> Status:
    journal, counted = session.journal, tally(session.journal)
    books = total_books(journal, live=session.running)
    retired = next((run.retired for run in reversed(journal.runs()) if run.books and run.books.requests), {})
    endpoints = endpoint_lines(journal.memory().last_run.endpoints, books, retired)
    return Status(
        replace(summarise(session, books, counted), endpoints=endpoints),
        advise(journal, counted, session.invocation, time.time()),
        session.running,
        last_of(run_lines(session)),
        counted.stale_by_status,
    )


def status(where: str, observer: Observer, by: Sequence[str] = (), period: Period | None = None) -> Status:
    period = period or Period()
    with reading(where, observer) as session:
        spend = spend_by(session, list(dict.fromkeys(by)), period, observer) if by or any(period) else None
        return status_of(session)._replace(spend=spend)
