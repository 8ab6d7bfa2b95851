"""The summary of a run, and of `status`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from bulkgen.cli.terminal import Screen
from bulkgen.records import Json
from bulkgen.results import Summary
from bulkgen.text import count_of, format_cost, format_rate, format_seconds, shorten

if TYPE_CHECKING:
    from bulkgen.commands.advice import Advice
    from bulkgen.commands.prune import Pruned


MAX_CODES = 10
# In a shorter run, what held it back says nothing about the job.
TELLING_RUN_S = 3


def print_row_counts(screen: Screen, summary: Summary) -> None:
    counts = [
        f"{getattr(summary, name):,} {name}"
        for name in ("waiting", "failed", "pending", "skipped", "stale")
        if getattr(summary, name)
    ]
    trouble = summary.failed or summary.pending
    rows = f"{summary.rows:,}: {', '.join([f'{summary.ok:,} ok', *counts])}" if summary.rows else "none yet"
    screen.field("Rows", rows, "yellow" if trouble else "green")


def print_summary(screen: Screen, summary: Summary, advice: "Advice") -> None:
    print_row_counts(screen, summary)
    screen.field("Sent" if summary.seconds is not None else "All runs", _spending(summary))
    if summary.models:
        screen.field("Models", ", ".join(f"{name} ({count:,})" for name, count in summary.models.items()))
    if summary.billing_sources:
        screen.field("Billed to", ", ".join(f"{name} ({n:,} tokens)" for name, n in summary.billing_sources.items()))
    for place, endpoint in enumerate(summary.endpoints):
        screen.field("" if place else "Endpoints", format_endpoint(endpoint))
    for place, batch in enumerate(summary.batches[:MAX_CODES]):
        screen.field("" if place else "Batches", format_batch(batch))
    if len(summary.batches) > MAX_CODES:
        screen.field("", f"and {len(summary.batches) - MAX_CODES:,} more; --json lists all")
    if pace := _pace(summary):
        screen.field("Pace", pace)
    for place, (code, count) in enumerate(list(summary.errors.items())[:MAX_CODES]):
        example = summary.error_examples[code]
        text = f"{code}: {count:,}, such as {shorten(example['id'], 40)}: {shorten(example['message'], 240)}"
        screen.field("" if place else "Errors", text, "red")
    if len(summary.errors) > MAX_CODES:
        screen.field("", f"and {count_of(len(summary.errors) - MAX_CODES, 'more code')}; --json lists all")
    screen.field("Output", summary.output)
    if summary.failed and not summary.stopped:
        mend = next(iter(advice.by_code.values()))
        screen.field("Next", mend.first + mend.command(typed_in=str(Path.cwd())), wrap=False)
    elif summary.waiting and not summary.stopped:
        screen.field("Next", f"bulkgen review {shlex.quote(summary.output)} sheet.xlsx", wrap=False)


def format_endpoint(endpoint: Json) -> str:
    cost = f", {format_cost(endpoint['cost_usd'], endpoint['unpriced_requests'])}" if endpoint["requests"] else ""
    retired = f", retired ({endpoint['retired']})" if endpoint["retired"] else ""
    return f"{endpoint['name']}: {count_of(endpoint['requests'], 'request')}{cost}{retired}"


def format_batch(batch: Json) -> str:
    since = batch["submitted_at"][:16].replace("T", " ")
    return (
        f"{batch['id'] or 'No id yet'}: {batch['status']}, {count_of(batch['requests'], 'request')}, since {since} UTC"
    )


def print_pruned(screen: Screen, pruned: "Pruned") -> None:
    freed = pruned.freed
    screen.field("Freed", f"{count_of(freed.answers, 'answer')} and {count_of(freed.requests, 'prompt')}")
    screen.field(
        "Journal", f"{pruned.journal}: {pruned.bytes_before / 1e6:,.1f} MB, now {pruned.bytes_after / 1e6:,.1f} MB"
    )


def _spending(summary: Summary) -> str:
    took = "" if summary.seconds is None else f" in {format_seconds(summary.seconds)}"
    if not summary.requests:
        return "batches only, which count once they are collected" if summary.batches else "nothing"
    tokens = f"{summary.prompt_tokens:,} tokens in and {summary.completion_tokens:,} out"
    cost = format_cost(summary.cost_usd, summary.unpriced_requests)
    if summary.estimated_requests:
        cost += f" (estimated for {count_of(summary.estimated_requests, 'request')})"
    return f"{count_of(summary.requests, 'request')}{took}, {tokens}, {cost}"


def _pace(summary: Summary) -> str:
    pace, parts = summary.pace, []
    if isinstance(rate := pace.get("per_second"), float):
        parts.append(f"the provider allows about {format_rate(rate)}")
    if pace.get("cap"):
        parts.append(f"the provider allows about {pace['cap']} in flight")
    elif pace.get("in_flight"):
        parts.append(f"up to {pace['in_flight']} in flight")
    if pace.get("held_by") and pace["held_by"] != "ramping up" and (summary.seconds or 0) > TELLING_RUN_S:
        parts.append(f"held back mostly by {pace['held_by']}")
    return "; ".join(parts)
