"""Combine the summaries of a job's steps into that of the whole job."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from bulkgen.commands.status import total_rows
from bulkgen.commands.steps.support.advice import suggest_step_fixes
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.commands.support.advice import suggest_fix_for_pending
from bulkgen.commands.support.run_records import extend_last_run
from bulkgen.config.steps import name_step
from bulkgen.providers.errors import TRUNCATED
from bulkgen.records import Json
from bulkgen.results import Summary
from bulkgen.state.counts import RowCounts, count_rows

# These stops belong to the whole run, so their messages name no step.
JOB_STOP_REASONS = ("deadline", "signal")


def combine_summaries(sessions: StepSessions, steps: Mapping[str, Summary], joined_counts: RowCounts) -> Summary:
    """Return a summary with the counts of the joined rows and the steps' totals, which does not say how a run ended."""
    parts = list(steps.values())
    row_totals: dict[str, Any] = total_rows(joined_counts)
    return Summary(
        **row_totals,
        errors=dict(joined_counts.errors.most_common()),
        error_examples=joined_counts.examples_as_json(),
        failed_checks=_add_counts(part.failed_checks for part in parts),
        escalated=sum(part.escalated for part in parts),
        output=sessions.files.output,
        requests=sum(part.requests for part in parts),
        prompt_tokens=sum(part.prompt_tokens for part in parts),
        completion_tokens=sum(part.completion_tokens for part in parts),
        cost_usd=_add_costs(part.cost_usd for part in parts),
        estimated_requests=sum(part.estimated_requests for part in parts),
        unpriced_requests=sum(part.unpriced_requests for part in parts),
        billing_sources=_add_counts(part.billing_sources for part in parts),
        models=_add_counts(part.models for part in parts),
        batches=[batch | {"step": name} for name, part in steps.items() for batch in part.batches],
        endpoints=_combine_endpoints(endpoint for part in parts for endpoint in part.endpoints),
        next_step=_suggest_next_step(sessions, steps),
        removed=parts[-1].removed,
        steps=dict(steps),
    )


def add_ending(summary: Summary, sessions: StepSessions) -> Summary:
    """Return the summary of a run with its duration, and with the stop and the exit code that matter most.

    The duration is also recorded in the steps' journals.
    """
    summary = replace(summary, seconds=round(sessions.context.elapsed_s(), 3))
    extend_last_run(sessions.journals.values(), summary.seconds)
    stopped = [(name, step) for name, step in summary.steps.items() if step.stopped]
    if not stopped:
        exit_code = max(step.exit_code for step in summary.steps.values())
        return replace(
            summary, exit_code=exit_code, next_step=summary.next_step or _suggest_other_step(sessions, summary)
        )
    # A signal comes first, then a stop that needs a person (exit 4), and last one that only waits for a batch.
    name, step = min(
        stopped, key=lambda item: (item[1].stopped != "signal", item[1].exit_code, item[1].stopped == "batch")
    )
    reported = {step.stop_message}
    for other_name, other in stopped:
        if other.stopped != "batch" and other.stop_message not in reported:
            reported.add(other.stop_message)
            sessions.steps[other_name].context.observer.warn(
                f"This step stopped too ({other.stopped}). {other.stop_message}"
            )
    message = step.stop_message or ""
    if step.stopped not in JOB_STOP_REASONS:
        message = name_step(name, message)
    if step.stopped == "budget" and summary.batches:
        message += " Open batches have reserved part of the budget until they are collected."
    return replace(summary, stopped=step.stopped, stop_message=message, exit_code=step.exit_code, next_step=None)


def _suggest_next_step(sessions: StepSessions, steps: Mapping[str, Summary]) -> str | None:
    """Return the suggestion of the first step that has failed rows, or else of the first that has any."""
    names = [name for name in sessions.selected if name in steps and steps[name].next_step]
    if not names:
        return None
    name = next((name for name in names if steps[name].errors), names[0])
    if next(iter(steps[name].errors), None) != TRUNCATED.code:
        return steps[name].next_step
    return suggest_step_fixes(sessions, name, count_rows(sessions.steps[name].journal), TRUNCATED.code)[0].describe()


def _suggest_other_step(sessions: StepSessions, summary: Summary) -> str | None:
    """Suggest running the first step that has pending rows and that the command did not cover."""
    for name, session in sessions.steps.items():
        if name not in sessions.selected and summary.steps[name].pending:
            fix = suggest_fix_for_pending(session, count_rows(session.journal))
            return fix.for_step(name).describe()
    return None


def _add_counts(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for part in counts:
        total.update(part)
    return dict(total)


def _add_costs(costs: Iterable[float | None]) -> float | None:
    known = [cost for cost in costs if cost is not None]
    return round(sum(known), 10) if known else None


def _combine_endpoints(endpoints: Iterable[Json]) -> list[Json]:
    """Add up the figures of the endpoints that have the same name."""
    combined: dict[str, Json] = {}
    for endpoint in endpoints:
        name = endpoint["name"]
        if earlier := combined.get(name):
            combined[name] = {
                "name": name,
                "requests": earlier["requests"] + endpoint["requests"],
                "cost_usd": _add_costs((earlier["cost_usd"], endpoint["cost_usd"])),
                "unpriced_requests": earlier["unpriced_requests"] + endpoint["unpriced_requests"],
                "retired": earlier["retired"] or endpoint["retired"],
            }
        else:
            combined[name] = endpoint
    return list(combined.values())
