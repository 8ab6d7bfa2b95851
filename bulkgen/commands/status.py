"""`status`, with its breakdown of the spend, and the summary that every run ends with."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from bulkgen.commands.runs import find_last_run, list_runs
from bulkgen.commands.support.advice import suggest_next_step
from bulkgen.commands.support.session import Session
from bulkgen.commands.support.time_range import TimeRange
from bulkgen.records import STATUSES, Attempt, Json, SentBatch, UsageTotals
from bulkgen.results import Overview, Status, Summary
from bulkgen.state.batches import BatchStore
from bulkgen.state.counts import RowCounts, count_rows
from bulkgen.state.ledger import attempts_for_run, total_usage_of_runs
from bulkgen.text import format_count

# These are the keys that the spend can be grouped by.
SPEND_KEYS: dict[str, Callable[[Attempt], Any]] = {
    "day": lambda attempt: time.strftime("%Y-%m-%d", time.gmtime(attempt.started_at)),
    "month": lambda attempt: time.strftime("%Y-%m", time.gmtime(attempt.started_at)),
    "model": lambda attempt: attempt.model or attempt.model_requested,
    "run": lambda attempt: attempt.run,
}


def load_status(session: Session, by: Sequence[str], time_range: TimeRange) -> Status:
    """Return the job's status. It includes the spend if `by` has keys to group it by, or the time range has a limit."""
    return to_status(session, summarize_all_runs(session, count_rows(session.journal)), by, time_range)


def to_status(session: Session, summary: Summary, by: Sequence[str], time_range: TimeRange) -> Status:
    """Return the status of a job that has this summary of all its runs."""
    return Status(
        **overview_fields(summary),
        running=session.is_running,
        last_run=find_last_run(list_runs(session)),
        spend=total_spend([session], by, time_range),
    )


def overview_fields(summary: Summary) -> dict[str, Any]:
    return {field.name: getattr(summary, field.name) for field in fields(Overview)}


def summarize_all_runs(session: Session, counts: RowCounts) -> Summary:
    """Return a summary whose requests, tokens and cost are the totals of all runs."""
    journal = session.journal
    totals = total_usage_of_runs(journal, live=session.is_running)
    retired = next((run.retired for run in reversed(journal.runs()) if run.totals and run.totals.requests), {})
    return replace(
        summarize(session, totals, counts),
        endpoints=summarize_endpoints(journal.state().last_run.endpoints, totals, retired),
        next_step=suggest_next_step(session, counts),
    )


def summarize(session: Session, totals: UsageTotals, counts: RowCounts) -> Summary:
    """Return a summary of these totals and counts, without the fields that say how a run ended."""
    row_totals: dict[str, Any] = total_rows(counts)
    return Summary(
        **row_totals,
        errors=dict(counts.errors.most_common()),
        error_examples=counts.examples_as_json(),
        failed_checks=dict(counts.failed_checks.most_common()),
        escalated=counts.escalated,
        output=session.files.output,
        requests=totals.requests,
        prompt_tokens=totals.prompt_tokens,
        completion_tokens=totals.completion_tokens,
        cost_usd=totals.rounded_cost,
        estimated_requests=totals.estimated,
        unpriced_requests=totals.unpriced,
        billing_sources=totals.billing_sources,
        models=totals.models,
        batches=[_summarize_batch(batch) for batch in BatchStore(session.journal).open_batches()],
    )


def total_rows(counts: RowCounts) -> Json:
    """Return the fields of `RowTotals`."""
    by_status = {status: counts.statuses[status] for status in STATUSES}
    return {"rows": counts.statuses.total(), **by_status, "stale": counts.stale}


def summarize_endpoints(names: list[str], totals: UsageTotals, retired: Mapping[str, str]) -> list[Json]:
    """Return the figures of the named endpoints, and of any other that the totals mention."""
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


def _summarize_batch(batch: SentBatch) -> Json:
    submitted_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(batch.submitted_at))
    return {"id": batch.id, "status": batch.status, "requests": batch.requests, "submitted_at": submitted_at}


def total_spend(sessions: Iterable[Session], by: Sequence[str], time_range: TimeRange) -> list[Json] | None:
    """Add up these ledgers by these keys, or return None if there is neither a key nor a limit to the time range."""
    if not (by or time_range.is_bounded):
        return None
    groups: dict[tuple[Any, ...], UsageTotals] = defaultdict(UsageTotals)
    for session in sessions:
        _add_spend(groups, session, by, time_range)
    sorted_keys = sorted(groups, key=lambda key: [(value is not None, value) for value in key])
    return [dict(zip(by, key, strict=True)) | _spend_figures(groups[key]) for key in sorted_keys]


def _add_spend(
    groups: dict[tuple[Any, ...], UsageTotals], session: Session, by: Sequence[str], time_range: TimeRange
) -> None:
    """Add one ledger to the groups. Spend that was restored from an output has None for its day and its model."""
    runs = session.journal.runs()
    for run in runs:
        if run.command != "restore":
            for attempt in attempts_for_run(session.journal, run, live=session.is_running and run is runs[-1]):
                if time_range.includes(attempt.started_at):
                    groups[tuple(SPEND_KEYS[name](attempt) for name in by)].record(attempt)
        elif run.totals and run.totals.requests:
            if time_range.is_bounded:
                requests = format_count(run.totals.requests, "request")
                session.context.observer.warn(
                    f"{requests} made with another journal cannot be dated, and are left out."
                )
            else:
                key = tuple(run.number if name == "run" else None for name in by)
                groups[key] = groups[key].plus(run.totals)


def _spend_figures(totals: UsageTotals) -> Json:
    return {
        "requests": totals.requests,
        "prompt_tokens": totals.prompt_tokens,
        "completion_tokens": totals.completion_tokens,
        "total_tokens": totals.tokens,
        "cost_usd": totals.rounded_cost,
        "unpriced_requests": totals.unpriced,
    }
