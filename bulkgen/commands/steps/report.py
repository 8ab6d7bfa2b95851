"""`report` for a job with steps: the figures of all steps, and a card for each joined row with its steps in order."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from bulkgen.commands.report import MAX_RUNS, build_timeline, choose_page, sample_answer_lengths, write_report
from bulkgen.commands.reporting.rows import CARD_COLUMNS
from bulkgen.commands.runs import find_last_run
from bulkgen.commands.steps.runs import list_step_runs
from bulkgen.commands.steps.status import count_joined_rows, summarize_steps
from bulkgen.commands.steps.support.advice import build_steps_advice
from bulkgen.commands.steps.support.joined import open_joined_rows
from bulkgen.commands.steps.support.report_rows import select_joined_rows
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.config.steps import name_step_in_errors
from bulkgen.output.joined import JoinedRows
from bulkgen.output.pages.report import Report, write_report_page
from bulkgen.records import Attempt, Run, UsageTotals
from bulkgen.state.ledger import attempts_for_run, usage_by_run

STEP_COLUMNS = (*CARD_COLUMNS, "draft", "review", "review_note")


def write_steps_report(sessions: StepSessions, file: str | None) -> str:
    """Write the report, by default beside the joined output or that of the selected step, and return its path."""
    if name := sessions.selected_step:
        if file:
            sessions.validate_destination(file)
        with name_step_in_errors(name):
            return write_report(sessions.steps[name], file)
    file = choose_page(file, sessions.files.output, sessions.validate_destination)
    with open_joined_rows(sessions, step_columns=STEP_COLUMNS) as rows:
        write_report_page(file, _build_report(sessions, rows))
    sessions.context.observer.info(f"Wrote {file}")
    return file


def _build_report(sessions: StepSessions, rows: JoinedRows) -> Report:
    counts = count_joined_rows(sessions)
    summary = summarize_steps(sessions, counts)
    runs = _add_up_runs(sessions)
    paid_runs = [(run, totals) for run, totals in runs if totals.requests]
    last_sending_run = next((run.number for run, _ in reversed(paid_runs) if run.command != "restore"), 0)
    return Report(
        summary=summary,
        last_run=find_last_run(list_step_runs(sessions)),
        is_running=sessions.is_running,
        stale_by_status=counts.stale_by_status,
        advice=build_steps_advice(sessions, counts),
        totals=UsageTotals.total(totals for _, totals in runs),
        paid_runs=paid_runs[-MAX_RUNS:],
        timeline=build_timeline(_list_attempts(sessions, last_sending_run)),
        answer_lengths=sample_answer_lengths(sessions.steps.values()),
        rows=select_joined_rows(sessions, rows),
    )


def _add_up_runs(sessions: StepSessions) -> list[tuple[Run, UsageTotals]]:
    """Return each run, as the first step that sent anything has recorded it, with the totals of all steps."""
    parts_by_number: dict[int, list[tuple[Run, UsageTotals]]] = defaultdict(list)
    for session in sessions.steps.values():
        for run, totals in usage_by_run(session.journal, live=session.is_running):
            if totals.requests:
                parts_by_number[run.number].append((run, totals))
    return [
        (parts[0][0], UsageTotals.total(totals for _, totals in parts)) for _, parts in sorted(parts_by_number.items())
    ]


def _list_attempts(sessions: StepSessions, run_number: int) -> Iterator[Attempt]:
    return chain.from_iterable(
        attempts_for_run(session.journal, run, live=session.is_running)
        for session in sessions.steps.values()
        for run in session.journal.runs()
        if run.number == run_number
    )
