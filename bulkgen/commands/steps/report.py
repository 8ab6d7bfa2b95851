"""`report` for a job with steps: the figures of all steps, and a card for each joined row with its steps in order."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from msgspec import structs

from bulkgen.commands.advice import Fix, suggest_fix_for_error, suggest_fix_for_pending
from bulkgen.commands.report import (
    CARD_COLUMNS,
    MAX_ERROR_CODES,
    MAX_RUNS,
    CardBuilder,
    RowGroup,
    add_cards,
    build_timeline,
    choose_page,
    classify_row,
    list_changing_runs,
    list_tags,
    sample_answer_lengths,
    write_report,
)
from bulkgen.commands.runs import find_last_run
from bulkgen.commands.steps.joined import open_joined_rows
from bulkgen.commands.steps.runs import list_step_runs
from bulkgen.commands.steps.session import StepSessions
from bulkgen.commands.steps.status import count_joined_rows, summarize_steps
from bulkgen.config.steps import name_step_in_errors
from bulkgen.io.arrow import python_rows
from bulkgen.output.joined import JoinedChunk, JoinedRows
from bulkgen.output.joined_results import StepRow
from bulkgen.output.pages.cards import Card, Panel, format_inputs, truncate
from bulkgen.output.pages.report import Report, ReportRows, Suggestion, write_report_page
from bulkgen.providers.errors import TRUNCATED
from bulkgen.records import Attempt, Json, Run, UsageTotals
from bulkgen.state.counts import count_rows
from bulkgen.state.ledger import attempts_for_run, usage_by_run
from bulkgen.state.output_rows import Change
from bulkgen.text import format_count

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

    def suggest_fix(name: str, code: str | None = None) -> Suggestion:
        session = sessions.steps[name]
        step_counts = count_rows(session.journal)
        if code is None:
            fix: Fix = suggest_fix_for_pending(session, step_counts)
        else:
            fix = suggest_fix_for_error(session, step_counts, code)
        if code == TRUNCATED.code:  # Its limit on tokens must not hold for the other steps.
            fix = fix._replace(options={"step": name, **fix.options})
        return Suggestion(fix.precondition, fix.format_for_shell(session.last_invocation))

    error_codes = [code for code, _ in counts.errors.most_common(MAX_ERROR_CODES)]
    pending_step = next((name for name, step in summary.steps.items() if step.pending), rows.step_names[0])
    return Report(
        summary=summary,
        last_run=find_last_run(list_step_runs(sessions)),
        is_running=sessions.is_running,
        stale_by_status=counts.stale_by_status,
        error_fixes={code: suggest_fix(counts.examples[code]["step"], code) for code in error_codes},
        pending_fix=suggest_fix(pending_step),
        totals=UsageTotals.total(totals for _, totals in runs),
        paid_runs=paid_runs[-MAX_RUNS:],
        timeline=build_timeline(_list_attempts(sessions, last_sending_run)),
        answer_lengths=sample_answer_lengths(sessions.steps.values()),
        rows=_select_rows(sessions, rows),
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


def _select_rows(sessions: StepSessions, joined: JoinedRows) -> ReportRows:
    changing_runs = (number for session in sessions.steps.values() for number in list_changing_runs(session.journal))
    rows = ReportRows(changed_in_run=max(changing_runs, default=0))
    builder = _JoinedCardBuilder(sessions, joined, rows.changed_in_run)
    rows.statuses.update(joined.counts.statuses)
    add_cards(rows, builder)
    return rows


class _JoinedCardBuilder:
    """Turns the joined rows into cards, with the panels that each step's own report would show."""

    def __init__(self, sessions: StepSessions, rows: JoinedRows, changed_in_run: int) -> None:
        self._sessions = sessions
        self._rows = rows
        self._builders = {
            name: CardBuilder(session, session.manifest, changed_in_run)
            for name, session in sessions.steps.items()
            if session.manifest
        }
        builders = list(self._builders.values())
        self.shows_changes = any(builder.shows_changes for builder in builders)
        names = (name for builder in builders for name in builder.input_columns if name in rows.input_columns)
        self._input_columns = {name: rows.input_columns[name] for name in names}
        # Joining is slow, so one pass notes each row's group. Later passes end at the last row that they need.
        self._groups = bytearray(
            classify_row(error_code, bool(changes)).value
            for chunk in rows.chunks()
            for error_code, changes in zip(
                chunk.table["error_code"].to_pylist(), self._find_changes(chunk), strict=True
            )
        )

    def build_cards(self, group: RowGroup, max_length: int) -> Iterator[Card]:
        columns = ["id", "status", "stale", "error_code", *self._input_columns.values()]
        chunks = self._rows.chunks()
        start = 0
        while self._groups.find(group.value, start) >= 0 and (chunk := next(chunks, None)):
            groups = self._groups[start : start + chunk.table.num_rows]
            if indexes := [index for index, value in enumerate(groups) if value == group.value]:
                changes = self._find_changes(chunk)
                for index, cells in zip(indexes, python_rows(chunk.table.select(columns).take(indexes)), strict=True):
                    row = dict(zip(columns, cells, strict=True))
                    results = zip(self._rows.step_names, chunk.steps[index], strict=True)
                    steps = {name: step for name, step in results if step}
                    yield self._build_card(start + index + 1, row, steps, changes[index], max_length)
            start += chunk.table.num_rows

    def _find_changes(self, chunk: JoinedChunk) -> list[dict[str, Change]]:
        """Return the changes to each of these rows, by step."""
        self._sessions.context.interrupts.raise_if_interrupted()
        changes: list[dict[str, Change]] = [{} for _ in chunk.steps]
        for index, name in enumerate(self._rows.step_names if self.shows_changes else ()):
            steps = [results[index] for results in chunk.steps]
            if positions := [step.position for step in steps if step]:
                found = self._builders[name].find_changes(min(positions), max(positions) + 1)
                for row_changes, step in zip(changes, steps, strict=True):
                    if step and step.position in found and not step.is_withheld:
                        row_changes[name] = found[step.position]
        return changes

    def _build_card(
        self, position: int, row: Json, steps: dict[str, StepRow], changes: dict[str, Change], max_length: int
    ) -> Card:
        cells = {name: row[column] for name, column in self._input_columns.items()}
        for name, step in steps.items():
            cells = self._builders[name].filled.original_inputs(step.id, cells)
        panels = [
            panel
            for name in self._rows.step_names
            for panel in self._build_panels(name, steps.get(name), changes.get(name), max_length)
        ]
        step_cells = [step.cells or {} for step in steps.values()]
        tags = list_tags(row, max(changes.values(), key=lambda change: change.before, default=None))
        tags += dict.fromkeys(review for cells in step_cells if (review := cells.get("review")))
        tokens = sum(cells["total_tokens"] or 0 for cells in step_cells)
        note = format_count(tokens, "token") if tokens else ""
        return Card(position, truncate(row["id"], 200), format_inputs(cells, max_length), panels, tags, note)

    def _build_panels(self, name: str, step: StepRow | None, change: Change | None, max_length: int) -> list[Panel]:
        """Return a step's panels, with its name and any status but ok in their titles."""
        status = step.status if step else "pending"
        if not (step and step.cells) or step.is_withheld:
            return [Panel(f"{name} ({status})")]
        notes = ", ".join(filter(None, ("" if status == "ok" else status, "stale" if step.stale else "")))
        first, *others = self._builders[name].build_panels(step.cells, change, max_length)
        title = f"{name}: {first.title.lower()}" if first.title else name
        return [
            structs.replace(first, title=f"{title} ({notes})" if notes else title),
            *(structs.replace(panel, title=f"{name}: {panel.title.lower()}") for panel in others),
        ]
