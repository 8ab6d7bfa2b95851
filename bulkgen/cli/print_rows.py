"""Plans, previews and single rows, for a person to read."""

import json

from bulkgen.cli.terminal import Screen
from bulkgen.commands.plan import PlanResult
from bulkgen.commands.preview import Preview
from bulkgen.commands.show import Shown
from bulkgen.plan.estimate import Estimate
from bulkgen.prompts.request import text_of
from bulkgen.records import Json
from bulkgen.text import count_of, format_cost, format_seconds, format_usd, json_text, shorten

LONGEST_REQUEST = 4000
# A smaller saving is not worth a line.
TELLING_SHARE = 0.05


def print_plan(screen: Screen, plan: PlanResult) -> None:
    kinds = ("new", "changed", "unchanged", "failed", "skipped", "invalid")
    counts = ", ".join(f"{getattr(plan, kind):,} {kind}" for kind in kinds if getattr(plan, kind))
    removed = f"; {plan.removed:,} removed" if plan.removed else ""
    screen.field("Rows", f"{plan.rows:,}: {counts}{removed}")
    if plan.first_problem:
        screen.field("Invalid", plan.first_problem, "yellow")
    _print_estimate(screen, "To send", plan.to_send, plan)
    if plan.repeats > TELLING_SHARE * (wanted := plan.to_send + (plan.repeats if plan.dedupe else 0)):
        saves = "dedupe saves" if plan.dedupe else "dedupe = true would save"
        screen.field(
            "Repeats", f"{saves} {plan.repeats:,} of {count_of(wanted, 'request')} ({plan.repeats / wanted:.0%})"
        )
    if plan.in_batches:
        screen.field("Batches", f"{count_of(plan.in_batches, 'row')} in open ones")
    if plan.batch_saving_usd:
        screen.field("Batches", f"batch = true would save about {format_usd(plan.batch_saving_usd)}")
    if plan.guard:
        screen.field("Guard", plan.guard, "yellow")
    if plan.first_request:
        screen.say("\nThe first request:", colour="bold")
        text = json.dumps(plan.first_request, indent=2, ensure_ascii=False)
        screen.say(text if len(text) <= LONGEST_REQUEST else f"{text[:LONGEST_REQUEST]}\n… --json has it whole")


def _print_estimate(screen: Screen, label: str, rows: int, likely: Estimate | PlanResult) -> None:
    if not rows:
        screen.field(label, "nothing")
        return
    parts = [count_of(rows, "row"), f"about {likely.prompt_tokens:,} tokens in and {likely.completion_tokens:,} out"]
    if likely.cost_usd is not None:
        parts.append(format_usd(likely.cost_usd))
    if likely.seconds is not None:
        parts.append(format_seconds(likely.seconds))
    screen.field(label, ", ".join(parts))
    screen.field("Basis", likely.basis)


def print_preview(screen: Screen, preview: Preview) -> None:
    for row in preview.rows:
        screen.say(row.id, colour="bold")
        if isinstance(row.fields, dict):
            for name, value in row.fields.items():
                screen.say(
                    value if isinstance(value, str) else json_text(value), label=f"{name}: ", colour="dim", indent=2
                )
        elif row.answer:
            screen.say(row.answer.text or json_text(row.answer.tool_calls), indent=2)
        else:
            screen.say(row.error or "not answered", colour="red", indent=2)
        screen.say()
    totals = preview.totals
    cost = "" if totals.cost_usd is None else f", {format_cost(totals.cost_usd, totals.unpriced)}"
    tokens = totals.tokens
    reuse = " A run reuses these answers." if any(row.answer for row in preview.rows) else ""
    screen.field("Sent", f"{count_of(totals.requests, 'request')}, {tokens:,} tokens{cost}.{reuse}")
    _print_estimate(screen, "Left", preview.left_to_send, preview.estimate)


def print_row(screen: Screen, row: Shown) -> None:
    stale = ", stale" if row.stale else ""
    screen.field("Row", f"{row.id}: {row.status}{stale}")
    if row.error_code:
        screen.field("Error", f"{row.error_code}: {row.error_message}", "red")
    if row.review:
        screen.field("Review", f"{row.review}: {row.review_note}" if row.review_note else row.review)
    if row.request:
        fields = {name: value for name, value in row.request.items() if name != "messages"}
        screen.field("Request", ", ".join(f"{name} {shorten(json_text(value), 200)}" for name, value in fields.items()))
    messages = [*(row.request["messages"] if row.request else []), *row.conversation]
    if messages:
        screen.say()
    for message in messages:
        screen.field(message.get("role") or "assistant", _spoken(message), "dim")
    if row.content is not None and (not messages or messages[-1].get("content") != row.content):
        screen.field("Published" if row.review or row.draft else "Last good", row.content)
    if row.draft and (not messages or messages[-1].get("content") != row.draft):
        screen.field("Draft", row.draft)
    if row.attempts:
        screen.say()
    for number, attempt in enumerate(row.attempts, 1):
        screen.field(f"Try {number}", _attempt(attempt), "red" if attempt["error_code"] else "green")


def _spoken(message: Json) -> str:
    content = message.get("content")
    lines = [text_of(content)]
    parts = content if isinstance(content, list) else []
    lines += [
        f"[image {shorten(json_text(p['image_url']), 120)}]" for p in parts if isinstance(p, dict) and "image_url" in p
    ]
    for call in message.get("tool_calls") or ():
        function = call.get("function") if isinstance(call, dict) else None
        lines.append(
            f"calls {function.get('name')} {function.get('arguments')}" if isinstance(function, dict) else str(call)
        )
    return "\n".join(filter(None, lines))


def _attempt(attempt: Json) -> str:
    parts = [f"{attempt['started_at']:%Y-%m-%d %H:%M:%S} UTC", f"run {attempt['run']}", attempt["error_code"] or "ok"]
    if attempt["http_status"]:
        parts.append(f"HTTP {attempt['http_status']}")
    if attempt["endpoint"]:
        parts.append(f"at {attempt['endpoint']}")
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
    if attempt["error_code"] and attempt["text"]:
        lines.append(f"It said: {shorten(attempt['text'], 500)}")
    return "\n".join(lines)
