"""Gather the report's sections on what is wrong, what to do about it, and what packing and escalation did."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from bulkgen.commands.support.advice import (
    Fix,
    describe_wasted_first_model,
    suggest_fix_for_pending,
    suggest_fixes_for_error,
    suggest_review,
)
from bulkgen.commands.support.session import Session
from bulkgen.output.pages.report_advice import Advice, Escalation, FailedCheck, OpenRows, Packing, Suggestion
from bulkgen.records import Attempt, RowExample, UsageTotals
from bulkgen.state.counts import RowCounts
from bulkgen.state.ledger import attempts_for_run, count_attempts, total_usage_of_runs
from bulkgen.text import shorten

MAX_ERROR_CODES = 20
# `[checks]` starts a message in this way to name a field. A row's error has the rule's name before that.
MESSAGE_WITH_PLACE = re.compile(r"(?:[\w.]+: )?In ([^\s:]+): (.+)", re.DOTALL)


def build_advice(session: Session, counts: RowCounts) -> Advice:
    advice = Advice()
    add_job(advice, session, counts, lambda code: suggest_fixes_for_error(session, counts, code))
    add_unfinished_rows(advice, counts, suggest_fix_for_pending(session, counts), suggest_review(session))
    return advice


def add_job(
    advice: Advice, session: Session, counts: RowCounts, suggest_fixes: Callable[[str], list[Fix]], step: str = ""
) -> None:
    """Add the failures, the packs and the escalations of a job, or of one of its steps."""
    for code, rows in counts.errors.most_common(MAX_ERROR_CODES):
        # Steps that fail with the same code share an entry, because one command often mends them all.
        group = next((group for group in advice.open_rows if group.label == code), None)
        if group is None:
            group = OpenRows("failed", code, {}, [], [])
            advice.open_rows.append(group)
        group.rows_by_step[step] = rows
        group.descriptions.append(_describe_example(counts.examples[code]))
        group.suggestions.extend(new for new in _format(suggest_fixes(code)) if new not in group.suggestions)
    advice.omitted_codes += max(0, len(counts.errors) - MAX_ERROR_CODES)
    for rule, rows in counts.failed_checks.most_common():
        advice.failed_checks.append(FailedCheck(step, rule, rows, _describe_example(counts.check_examples[rule])))
    if packing := _count_packs(session, step):
        advice.packing.append(packing)
    if session.journal.state().last_run.rules.escalation:
        advice.escalation.append(_count_escalations(session, counts, step))


def add_unfinished_rows(advice: Advice, counts: RowCounts, send: Fix, review: Fix) -> None:
    """Add the rows that are pending, and those that wait for an editor."""
    if rows := counts.statuses["pending"]:
        advice.open_rows.append(
            OpenRows("pending", "pending", {"": rows}, ["These rows have no answer yet."], _format([send]))
        )
    if rows := counts.statuses["waiting"]:
        review = review._replace(precondition="Have an editor go through this sheet, and apply it: ")
        description = "The new texts are not published until an editor has decided."
        advice.open_rows.append(OpenRows("waiting", "waiting", {"": rows}, [description], _format([review])))


def _describe_example(example: RowExample) -> str:
    place = ""
    message = example.message
    if match := MESSAGE_WITH_PLACE.fullmatch(message):
        place = f" in the field {shorten(match[1], 60)}"
        message = match[2]
    return f"For example, row {shorten(example.id, 60)} has this problem{place}: {shorten(message, 240)}"


def _format(fixes: Iterable[Fix]) -> list[Suggestion]:
    formatted = (fix.format_for_shell() for fix in fixes)
    return [
        Suggestion(precondition or "Run this command to send these rows to the model: ", command)
        for precondition, command in formatted
    ]


def _list_attempts(session: Session) -> Iterator[Attempt]:
    runs = session.journal.runs()
    for run in runs:
        yield from attempts_for_run(session.journal, run, live=session.is_running and run is runs[-1])


def _count_packs(session: Session, step: str) -> Packing | None:
    """Return what the packs did, or None if there were none."""
    journal = session.journal
    # A pack has several attempts for one request. This spares most other jobs a pass over the ledger.
    has_restored_totals = any(run.command == "restore" for run in journal.runs())
    requests = total_usage_of_runs(journal, live=session.is_running).requests
    if count_attempts(journal) <= requests and not has_restored_totals:
        return None
    packing = Packing(step)
    for attempt in _list_attempts(session):
        if attempt.pack_size > 1:
            packing.packs += attempt.requests
            packing.rows += 1
            if attempt.error_code is not None:
                packing.unanswered += 1
        else:
            packing.single_requests += 1
    return packing if packing.packs else None


def _count_escalations(session: Session, counts: RowCounts, step: str) -> Escalation:
    usage: dict[tuple[str, str], UsageTotals] = defaultdict(UsageTotals)
    for attempt in _list_attempts(session):
        usage[attempt.route, attempt.model_requested or ""].record(attempt)
    finished = max(counts.escalated, counts.finished)
    is_wasted = describe_wasted_first_model(counts) is not None
    return Escalation(step, counts.escalated, finished, is_wasted, dict(sorted(usage.items())))
