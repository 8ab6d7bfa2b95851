"""Print the result of each command for a person to read."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from bulkgen.cli.progress import describe_bottleneck
from bulkgen.cli.terminal import Terminal
from bulkgen.records import JUDGE, Json
from bulkgen.results import (
    DECISION_KINDS,
    ApplyResult,
    Candidate,
    Comparison,
    DecisionFile,
    Overview,
    PackSaving,
    PlanResult,
    Preview,
    PreviewRow,
    Projection,
    PruneResult,
    RowDetails,
    RowTotals,
    RunInfo,
    Status,
    Summary,
    UndoResult,
    format_batch,
    format_difference,
    format_ending,
    format_endpoint,
)
from bulkgen.text import format_cost, format_count, format_rate, format_seconds, format_usd, shorten, to_json_text

AFTER_REVIEW = "once an editor has approved the drafts"
MAX_LISTED_ITEMS = 10
MAX_REQUEST_LENGTH = 4000
# A smaller saving from `dedupe` is not worth mentioning.
MIN_REPEATS_FRACTION = 0.05
# In a shorter run, the concurrency and what held it back say nothing about the job.
MIN_SECONDS_FOR_BOTTLENECK = 3
# With fewer requests, the concurrency shows only how little there was to send.
MIN_REQUESTS_FOR_CONCURRENCY = 10


def print_result(terminal: Terminal, result: object) -> None:
    """Print what any command has returned."""
    printers: dict[type, Callable[[Terminal, Any], None]] = {
        Summary: print_summary,
        Status: print_status,
        PlanResult: print_plan,
        Preview: print_preview,
        Comparison: print_comparison,
        RowDetails: print_row,
        ApplyResult: print_apply_result,
        list: print_runs,
        UndoResult: print_undo_result,
        PruneResult: print_prune_result,
    }
    printers[type(result)](terminal, result)


def print_summary(terminal: Terminal, summary: Summary) -> None:
    _print_overview(terminal, summary, summary.seconds, _format_rate_limits(summary))


def print_status(terminal: Terminal, status: Status) -> None:
    run = status.last_run
    if run and run.went_wrong:
        exit_code = "" if run.exit_code is None else f" (exit {run.exit_code})"
        text = f"{run.started_at:%Y-%m-%d %H:%M} UTC, {format_ending(run)}{exit_code}: {run.message}"
        terminal.print_field("Last run", text, "red")
    _print_overview(terminal, status)
    if status.running:
        terminal.print_field("Running", "A run is in progress on this output.")
    if status.spend is not None:
        terminal.print()
        _print_spend(terminal, status.spend)


def print_plan(terminal: Terminal, plan: PlanResult) -> None:
    if len(plan.steps) < 2:
        step = next(iter(plan.steps.values()), plan)
        _print_one_plan(terminal, replace(step, guard=plan.guard, budget=plan.budget, fits_budget=plan.fits_budget))
        return
    for name, step in plan.steps.items():
        terminal.print(f"Step {name}", color="bold")
        # The guard's refusals are printed with the totals.
        _print_one_plan(terminal, replace(step, guard=None))
        terminal.print()
    terminal.print("All steps", color="bold")
    terminal.print_field("Rows", _format_planned_rows(plan))
    terminal.print_field("To send", _format_estimate(plan))
    if plan.after_review:
        terminal.print_field("Later", f"{_format_estimate(plan.after_review)}, {AFTER_REVIEW}")
    _print_limits(terminal, plan)


def print_preview(terminal: Terminal, preview: Preview) -> None:
    for row in preview.rows:
        terminal.print(row.id, color="bold")
        for name, step_row in row.steps.items():
            terminal.print(name, color="bold", indent=2)
            _print_preview_row(terminal, step_row, indent=4)
        if not row.steps:
            _print_preview_row(terminal, row, indent=2)
        terminal.print()
    tokens = preview.prompt_tokens + preview.completion_tokens
    cost = "" if preview.cost_usd is None else f", {format_cost(preview.cost_usd, preview.unpriced_requests)}"
    has_answers = any(row.status == "ok" for step in preview.steps.values() or [preview] for row in step.rows)
    reuse = " A run reuses these answers." if has_answers else ""
    terminal.print_field("Sent", f"{format_count(preview.requests, 'request')}, {tokens:,} tokens{cost}.{reuse}")
    if len(preview.steps) < 2 or not preview.remaining.to_send:
        _print_estimate(terminal, "Left", preview.remaining)
        return
    terminal.print_field("Left", _format_estimate(preview.remaining))
    left = {name: step.remaining for name, step in preview.steps.items()}
    _print_list(terminal, "Steps", [f"{name}: {_format_estimate(step)}" for name, step in left.items()])
    _print_basis(terminal, *(f"{name}: {step.basis}" for name, step in left.items() if step.to_send))


def print_comparison(terminal: Terminal, comparison: Comparison) -> None:
    for candidate in comparison.candidates:
        answered = f"{candidate.ok:,} of {candidate.rows:,} ({candidate.ok / candidate.rows:.0%})"
        if candidate.failed:
            answered += f", {candidate.failed:,} failed"
        if candidate.pending:
            answered += f", {candidate.pending:,} pending"
        if candidate.escalated:
            answered += f"; {candidate.escalated:,} went to the second model of [escalate]"
        tokens = f"{candidate.prompt_tokens:,} in and {candidate.completion_tokens:,} out"
        if candidate.latency_s is not None:
            latency = format_seconds(candidate.latency_s) if candidate.latency_s >= 0.1 else "less than 0.1 s"
            tokens += f"; {latency} per row"
        cost = "unknown" if candidate.cost_usd is None else format_cost(candidate.cost_usd, candidate.unpriced_requests)
        if candidate.projected_cost_usd is not None:
            scope = "step" if comparison.step else "job"
            cost += f"; about {format_usd(candidate.projected_cost_usd)} for the whole {scope}"
            cost += f" ({format_count(candidate.projected_rows, 'row')})"
        terminal.print(candidate.name, color="bold")
        lines = {"Accuracy": _format_accuracy(candidate), "Answered": answered, "Tokens": tokens, "Cost": cost}
        for label, text in lines.items():
            if text:
                terminal.print(text, label=f"  {label:<9} ", color="dim")
    _print_list(terminal, "Result", [format_difference(difference) for difference in comparison.differences or ()])
    requests = format_count(sum(candidate.requests for candidate in comparison.candidates), "request")
    if any(candidate.pack for candidate in comparison.candidates):
        reuse = "A later comparison reuses these answers, but a run pays for new ones."
    else:
        reuse = "If you run one of these candidates, it reuses its answers."
    terminal.print_field("Sent", f"{requests}. {reuse}")
    terminal.print_field("Page", comparison.page)


def _format_accuracy(candidate: Candidate) -> str:
    if candidate.accuracy is None:
        return ""
    return (
        f"{candidate.accuracy:.1%} ({candidate.right:,} of {candidate.ok + candidate.failed:,} right; "
        f"95% interval {candidate.accuracy_low:.1%} to {candidate.accuracy_high:.1%})"
    )


def print_row(terminal: Terminal, row: RowDetails) -> None:
    terminal.print_field("Row", _format_row_status(row))
    if not row.steps:
        _print_row_details(terminal, row)
    for name, step in row.steps.items():
        terminal.print()
        terminal.print_field("Step", f"{name}, row {_format_row_status(step)}")
        _print_row_details(terminal, step)


def _print_row_details(terminal: Terminal, row: RowDetails) -> None:
    if row.error_code:
        terminal.print_field("Error", f"{row.error_code}: {row.error_message}", "red")
    if row.review:
        terminal.print_field("Review", f"{row.review}: {row.review_note}" if row.review_note else row.review)
    if row.judge_reason:
        terminal.print_field("Judge", row.judge_reason)
    messages = row.conversation
    if row.request:
        messages = [*row.request["messages"], *messages]
        params = [
            f"{name} {shorten(to_json_text(value), 200)}" for name, value in row.request.items() if name != "messages"
        ]
        terminal.print_field("Request", ", ".join(params))

    if messages:
        terminal.print()
    for message in messages:
        terminal.print_field(message.get("role") or "assistant", _format_message(message), "dim")
    last_content = messages[-1].get("content") if messages else None
    if row.content is not None and row.content != last_content:
        terminal.print_field("Published" if row.review or row.draft else "Last good", row.content)
    if row.draft and row.draft != last_content:
        terminal.print_field("Draft", row.draft)

    if row.attempts:
        terminal.print()
    for number, attempt in enumerate(row.attempts, 1):
        terminal.print_field(f"Try {number}", _format_attempt(attempt), "red" if attempt["error_code"] else "green")


def print_apply_result(terminal: Terminal, result: ApplyResult) -> None:
    counts = _format_counts(result, DECISION_KINDS)
    terminal.print_field("Decisions", ", ".join(counts) or "no new decisions", "yellow" if result.problems else "green")
    for problem in result.problems:
        location = ", ".join(filter(None, (problem.step, shorten(problem.id, 60), f"line {problem.line}")))
        terminal.print_field(problem.kind.title(), f"{location}: {shorten(problem.reason, 400)}", "red")
    _print_row_totals(terminal, result)
    if result.rejected:
        terminal.print_field("Next", "The next run buys a new answer for each rejected text.")
    elif result.steps and result.pending:
        terminal.print_field("Next", "Run the job again to send the pending rows through the later steps.")


def print_runs(terminal: Terminal, runs: list[RunInfo]) -> None:
    command_notes = {"run": "", "restore": "restored from the output"}
    table = [["Run", "Started (UTC)", "Took", "Exit", "Requests", "Cost", "Changed", ""]]
    for run in runs:
        notes = [
            command_notes.get(run.command, run.command),
            "undone" if run.undone else "",
            shorten(run.message or "", 160),
        ]
        was_billed = run.requests and (run.cost_usd is not None or run.unpriced_requests)
        table.append(
            [
                str(run.run),
                f"{run.started_at:%Y-%m-%d %H:%M}",
                "" if run.seconds is None else format_seconds(run.seconds),
                "" if run.exit_code is None else str(run.exit_code),
                f"{run.requests:,}",
                format_cost(run.cost_usd, run.unpriced_requests) if was_billed else "",
                f"{run.changed:,}",
                "; ".join(filter(None, notes)),
            ]
        )
    terminal.print_table(table, left_aligned={1, 7})


def print_undo_result(terminal: Terminal, result: UndoResult) -> None:
    run = f"Run {result.run}, started {result.started_at:%Y-%m-%d %H:%M} UTC"
    withdrawn = (
        "it was already undone" if result.already_undone else f"{format_count(result.withdrawn, 'answer')} withdrawn"
    )
    kept = f"; {result.kept:,} kept because of an editor's decision" if result.kept else ""
    terminal.print_field("Undone", f"{run}: {withdrawn}{kept}")
    _print_row_totals(terminal, result)
    terminal.print_field("Next", result.next_step)


def print_prune_result(terminal: Terminal, result: PruneResult) -> None:
    freed = f"{format_count(result.freed_answers, 'answer')} and {format_count(result.freed_prompts, 'prompt')}"
    terminal.print_field("Freed", freed)
    journals = (
        f"{step.journal}: {step.bytes_before / 1e6:,.1f} MB, now {step.bytes_after / 1e6:,.1f} MB"
        for step in result.steps.values() or [result]
    )
    _print_list(terminal, "Journal", journals)


def _print_one_plan(terminal: Terminal, plan: PlanResult) -> None:
    terminal.print_field("Rows", _format_planned_rows(plan))
    if plan.first_problem:
        terminal.print_field("Invalid", plan.first_problem, "yellow")
    _print_estimate(terminal, "To send", plan)
    _print_list(terminal, "Note", plan.notes, "yellow")
    if plan.after_review:
        terminal.print_field("Later", f"{_format_estimate(plan.after_review)}, {AFTER_REVIEW}")
        _print_basis(terminal, plan.after_review.basis)
    if plan.to_judge:
        terminal.print_field(
            "To judge", f"Only the judge's verdict is needed for {format_count(plan.to_judge, 'row')}."
        )
    without_dedupe = plan.to_send + (plan.repeats if plan.dedupe else 0)
    if plan.repeats > MIN_REPEATS_FRACTION * without_dedupe:
        saves = "dedupe saves" if plan.dedupe else "dedupe = true would save"
        requests = format_count(without_dedupe, "request")
        terminal.print_field("Repeats", f"{saves} {plan.repeats:,} of {requests} ({plan.repeats / without_dedupe:.0%})")
    if plan.in_batches:
        terminal.print_field("Batches", f"{format_count(plan.in_batches, 'row')} waiting in open batches")
    if plan.batch_saving_usd:
        terminal.print_field("Batches", f"batch = true would save about {format_usd(plan.batch_saving_usd)}")
    if plan.pack_saving:
        terminal.print_field("Packing", _format_pack_saving(plan, plan.pack_saving))
    _print_limits(terminal, plan)
    if plan.first_request:
        text = json.dumps(plan.first_request, indent=2, ensure_ascii=False)
        if len(text) > MAX_REQUEST_LENGTH:
            text = f"{text[:MAX_REQUEST_LENGTH]}\n… Use --json to see the whole request."
        terminal.print("\nThe first request:", color="bold")
        terminal.print(text)


def _print_limits(terminal: Terminal, plan: PlanResult) -> None:
    if plan.budget:
        terminal.print_field("Budget", plan.budget, "bold" if plan.fits_budget else "yellow")
    if plan.guard:
        terminal.print_field("Guard", plan.guard, "yellow")


def _print_preview_row(terminal: Terminal, row: PreviewRow, indent: int) -> None:
    if isinstance(row.fields, dict):
        for name, value in row.fields.items():
            text = value if isinstance(value, str) else to_json_text(value)
            terminal.print(text, label=f"{name}: ", color="dim", indent=indent)
    elif row.status == "ok":
        terminal.print(row.content or to_json_text(row.tool_calls), indent=indent)
    elif row.status == "skipped":
        terminal.print("skipped", color="dim", indent=indent)
    else:
        terminal.print(row.error or "not answered", color="red", indent=indent)
    if row.failed_text:
        terminal.print(row.failed_text, label="The model said: ", color="dim", indent=indent)
    if row.escalated:
        terminal.print("Escalated to the second model.", color="dim", indent=indent)
    if row.status == "ok" and row.judge_reason:
        terminal.print(row.judge_reason, label="Judge: ", color="dim", indent=indent)


def _print_overview(
    terminal: Terminal, overview: Overview, seconds: float | None = None, rate_limits: str = ""
) -> None:
    """Print the summary of one run that took this many seconds, or without `seconds`, the summary of all runs."""
    _print_row_totals(terminal, overview)
    if isinstance(overview, Summary | Status):
        _print_list(terminal, "Steps", [_format_step(name, step) for name, step in overview.steps.items()])
    terminal.print_field("All runs" if seconds is None else "Sent", _format_usage(overview, seconds))
    if overview.models:
        terminal.print_field("Models", ", ".join(f"{name} ({count:,})" for name, count in overview.models.items()))
    if overview.escalated:
        terminal.print_field("Escalated", f"{format_count(overview.escalated, 'row')} went to the second model")
    if overview.billing_sources:
        sources = [f"{name} ({tokens:,} tokens)" for name, tokens in overview.billing_sources.items()]
        terminal.print_field("Billed to", ", ".join(sources))
    _print_list(terminal, "Endpoints", map(format_endpoint, overview.endpoints))
    _print_list(terminal, "Batches", map(format_batch, overview.batches[:MAX_LISTED_ITEMS]))
    if len(overview.batches) > MAX_LISTED_ITEMS:
        terminal.print_field("", f"and {len(overview.batches) - MAX_LISTED_ITEMS:,} more. Use --json to list them all.")
    if rate_limits:
        terminal.print_field("Pace", rate_limits)
    codes = list(overview.errors)
    _print_list(terminal, "Errors", [_format_error(overview, code) for code in codes[:MAX_LISTED_ITEMS]], "red")
    if len(codes) > MAX_LISTED_ITEMS:
        terminal.print_field(
            "", f"and {format_count(len(codes) - MAX_LISTED_ITEMS, 'more code')}. Use --json to list them all."
        )
    if overview.failed_checks:
        failures = [f"{rule} fails {format_count(count, 'row')}" for rule, count in overview.failed_checks.items()]
        terminal.print_field("Checks", ", ".join(failures), "yellow")
    terminal.print_field("Output", overview.output)
    if isinstance(overview, Summary):
        _print_list(terminal, "Decisions", map(_format_decision_file, overview.applied or ()))
        _print_list(terminal, "Published", (overview.published or {}).values())
    if overview.next_step:
        terminal.print_field("Next", overview.next_step, wrap=False)


def _format_decision_file(result: DecisionFile) -> str:
    counts = ", ".join(_format_counts(result, DECISION_KINDS)) or "nothing applied"
    return f"{result.file}: {counts}; {f'moved to {result.moved_to}' if result.moved_to else 'left in place'}"


def _print_row_totals(terminal: Terminal, totals: RowTotals) -> None:
    text = f"{totals.rows:,}: {_format_statuses(totals)}" if totals.rows else "none yet"
    if isinstance(totals, Summary) and totals.removed:
        text += f"; {totals.removed:,} removed"
    terminal.print_field("Rows", text, "yellow" if totals.failed or totals.pending else "green")


def _print_list(terminal: Terminal, label: str, lines: Iterable[str], color: str = "bold") -> None:
    for index, line in enumerate(lines):
        terminal.print_field("" if index else label, line, color)


def _print_estimate(terminal: Terminal, label: str, estimate: PlanResult | Projection) -> None:
    terminal.print_field(label, _format_estimate(estimate))
    if estimate.to_send:
        _print_basis(terminal, estimate.basis)


def _print_basis(terminal: Terminal, *texts: str) -> None:
    """Print what estimates are based on, with each sentence on its own line."""
    _print_list(terminal, "Basis", [sentence for text in texts for sentence in re.split(r"(?<=\.) (?=[A-Z])", text)])


def _print_spend(terminal: Terminal, spend: list[Json]) -> None:
    if not spend:
        terminal.print("No requests were made in that period.")
        return
    # Each group starts with the keys that the spend was grouped by, and its figures follow.
    keys = list(takewhile(lambda name: name != "requests", spend[0]))
    table = [[*map(str.title, keys), "Requests", "Tokens in", "Tokens out", "Cost"]]
    for group in spend:
        names = [shorten(str(group[key] or "unknown"), 60) for key in keys]
        figures = [f"{group[name]:,}" for name in ("requests", "prompt_tokens", "completion_tokens")]
        table.append([*names, *figures, format_cost(group["cost_usd"], group["unpriced_requests"])])
    terminal.print_table(table, left_aligned=range(len(keys)))


def _format_planned_rows(plan: PlanResult) -> str:
    counts = _format_counts(plan, ("new", "changed", "unchanged", "failed", "skipped", "invalid"))
    removed = f"; {plan.removed:,} removed" if plan.removed else ""
    return f"{plan.rows:,}: {', '.join(counts)}{removed}"


def _format_pack_saving(plan: PlanResult, saving: PackSaving) -> str:
    token_fraction = saving.tokens / (plan.prompt_tokens + plan.completion_tokens)
    money = f"{format_usd(saving.cost_usd)}, " if saving.cost_usd else ""
    return (
        f"pack = {saving.pack} would save about {money}{token_fraction:.0%} of the tokens and {saving.requests:,} of "
        f"{format_count(plan.requests, 'request')}. Packing can lower accuracy, so measure it first with `bulkgen "
        "compare --gold`."
    )


def _format_estimate(estimate: PlanResult | Projection) -> str:
    if not estimate.to_send:
        return "nothing"
    parts = [
        format_count(estimate.to_send, "row"),
        f"about {estimate.prompt_tokens:,} tokens in and {estimate.completion_tokens:,} out",
    ]
    if estimate.cost_usd is not None:
        parts.append(format_usd(estimate.cost_usd))
    if estimate.seconds is not None:
        parts.append(format_seconds(estimate.seconds) if estimate.seconds >= 1 else "under 1 s")
    return ", ".join(parts)


def _format_counts(result: object, names: Iterable[str]) -> list[str]:
    """Format those of the named fields that are not zero, as in "3 failed"."""
    return [f"{getattr(result, name):,} {name}" for name in names if getattr(result, name)]


def _format_row_status(row: RowDetails) -> str:
    return f"{row.id}: {row.status}{', stale' if row.stale else ''}"


def _format_statuses(totals: RowTotals) -> str:
    return ", ".join(
        [f"{totals.ok:,} ok", *_format_counts(totals, ("waiting", "failed", "pending", "skipped", "stale"))]
    )


def _format_step(name: str, step: Overview) -> str:
    statuses = _format_statuses(replace(step, skipped=step.skipped - step.awaiting))
    if step.awaiting:
        statuses += f", {step.awaiting:,} waiting for an earlier step"
    parts = [statuses if step.rows else "no rows yet"]
    if step.requests:
        parts.append(f"{format_count(step.requests, 'request')}, {format_cost(step.cost_usd, step.unpriced_requests)}")
    if isinstance(step, Summary) and step.stopped not in (None, "signal"):
        parts.append(f"stopped ({step.stopped})")
    return f"{name}: {'; '.join(parts)}"


def _format_usage(overview: Overview, seconds: float | None) -> str:
    if not overview.requests:
        return (
            "only batches, whose usage is counted when their results are collected" if overview.batches else "nothing"
        )
    used_tokens = overview.prompt_tokens or overview.completion_tokens or overview.estimated_requests
    if not (used_tokens or overview.cost_usd or overview.unpriced_requests or overview.models):
        return f"{format_count(overview.requests, 'request')}, with no answer and no charge"
    duration = "" if seconds is None else f" in {format_seconds(seconds)}"
    tokens = f"{overview.prompt_tokens:,} tokens in and {overview.completion_tokens:,} out"
    cost = format_cost(overview.cost_usd, overview.unpriced_requests)
    if overview.estimated_requests:
        cost += f" (estimated for {format_count(overview.estimated_requests, 'request')})"
    return f"{format_count(overview.requests, 'request')}{duration}, {tokens}, {cost}"


def _format_rate_limits(summary: Summary) -> str:
    """Describe the provider's limits that the run found, and what held the run back."""
    limits = summary.pace
    is_long = (summary.seconds or 0) > MIN_SECONDS_FOR_BOTTLENECK
    parts = []
    if isinstance(rate := limits.get("per_second"), float):
        parts.append(f"the provider allows about {format_rate(rate)}")
    if limits.get("cap"):
        parts.append(f"the provider allows about {limits['cap']} requests at once")
    elif is_long and summary.requests >= MIN_REQUESTS_FOR_CONCURRENCY and (in_flight := limits.get("in_flight")):
        parts.append(f"up to {format_count(int(in_flight), 'request')} at once")
    bottleneck = limits.get("held_by")
    if bottleneck and bottleneck != "ramping up" and is_long:
        parts.append(f"held back mostly by {describe_bottleneck(str(bottleneck))}")
    return "; ".join(parts)


def _format_error(overview: Overview, code: str) -> str:
    example = overview.error_examples[code]
    row = shorten(example["id"], 40)
    if "step" in example:
        row += f" in {example['step']}"
    return (
        f"{code}: {format_count(overview.errors[code], 'row')}, such as row {row}: {shorten(example['message'], 240)}"
    )


def _format_message(message: Json) -> str:
    """Format a chat message as its text, followed by a line for each image and each tool call."""
    # This import is deferred to keep `--help` quick.
    from bulkgen.prompts.request import content_text

    content = message.get("content")
    lines = [content_text(content)]
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and "image_url" in part:
            lines.append(f"[image {shorten(to_json_text(part['image_url']), 120)}]")
    for call in message.get("tool_calls") or ():
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict):
            lines.append(f"calls {function.get('name')} {function.get('arguments')}")
        else:
            lines.append(str(call))
    return "\n".join(filter(None, lines))


def _format_attempt(attempt: Json) -> str:
    parts = [f"{attempt['started_at']:%Y-%m-%d %H:%M:%S} UTC", f"run {attempt['run']}", attempt["error_code"] or "ok"]
    if attempt["purpose"] == JUDGE:
        parts.insert(2, "the judge")
    elif attempt["escalated"]:
        parts.insert(2, "the second model")
    if attempt["http_status"]:
        parts.append(f"HTTP {attempt['http_status']}")
    if attempt["endpoint"]:
        parts.append(f"at {attempt['endpoint']}")
    if attempt["pack_size"] > 1:
        parts.append(f"in a pack of {attempt['pack_size']}")
    if attempt["batch_id"]:
        parts.append(attempt["batch_id"])
    if attempt["request_id"]:
        parts.append(attempt["request_id"])
    if attempt["total_tokens"]:
        estimated = " (estimated)" if attempt["usage_estimated"] else ""
        parts.append(f"{attempt['total_tokens']:,} tokens{estimated}")
    if attempt["cost_usd"] is not None:
        parts.append(format_usd(attempt["cost_usd"]))
    lines = [", ".join(parts)]
    if attempt["error_message"]:
        lines.append(attempt["error_message"])
    if attempt["met_when"]:
        lines.append("This answer meets the `when` condition of [escalate].")
    if (attempt["error_code"] or attempt["met_when"]) and attempt["text"]:
        lines.append(f"The model said: {shorten(attempt['text'], 500)}")
    return "\n".join(lines)
