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
from bulkgen.records import Json, SentBatch, UsageTotals
from bulkgen.results import Summary
from bulkgen.runtime import Observer
from bulkgen.state.batches import BatchStore
from bulkgen.state.counts import RowCounts, count_rows
from bulkgen.state.ledger import total_usage_of_runs


def summarise(session: Session, totals: UsageTotals, counted: RowCounts) -> Summary:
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
        requests=totals.requests,
        prompt_tokens=totals.prompt_tokens,
        completion_tokens=totals.completion_tokens,
        cost_usd=totals.rounded_cost,
        estimated_requests=totals.estimated,
        unpriced_requests=totals.unpriced,
        billing_sources=totals.billing_sources,
        models=totals.models,
        batches=list(map(_open_batch, BatchStore(session.journal).open())),
    )


def _open_batch(batch: SentBatch) -> dict[str, str | int | None]:
    submitted_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(batch.submitted_at))
    return {"id": batch.id, "status": batch.status, "requests": batch.requests, "submitted_at": submitted_at}


def endpoint_lines(names: list[str], totals: UsageTotals, retired: Mapping[str, str]) -> list[Json]:
    return [
        {
            "name": name,
            "requests": totals.requests_by_endpoint.get(name, 0),
            "cost_usd": round(totals.cost_by_endpoint[name], 10) if name in totals.cost_by_endpoint else None,
            "unpriced_requests": totals.unpriced_by_endpoint.get(name, 0),
            "retired": retired.get(name),
        }
        for name in dict.fromkeys([*names, *totals.requests_by_endpoint])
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
    journal, counted = session.journal, count_rows(session.journal)
    totals = total_usage_of_runs(journal, live=session.running)
    retired = next((run.retired for run in reversed(journal.runs()) if run.totals and run.totals.requests), {})
    endpoints = endpoint_lines(journal.state().last_run.endpoints, totals, retired)
    return Status(
        replace(summarise(session, totals, counted), endpoints=endpoints),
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
