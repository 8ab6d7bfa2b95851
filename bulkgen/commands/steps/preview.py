"""`preview` for a job with steps: take the same few rows through all of them.

1. Every step is planned and checked, so that nothing is sent for a job with a mistake. This also shows which input rows
   the steps can answer.
2. Each step is planned again, with the texts that the preview has got so far, and answers its rows.

Drafts count as approved. What is bought from one is stored like any other preview, so it is used only once a run finds
that the row's published texts lead to the same request.
"""

from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from bulkgen.commands.preview import preview_rows, read_inputs
from bulkgen.commands.steps.run import CredentialsByStep
from bulkgen.commands.steps.support.budget import share_budget
from bulkgen.commands.steps.support.clusters import require_clusters
from bulkgen.commands.steps.support.lookahead import (
    Lookahead,
    add_sentences,
    describe_placeholders,
    describe_unknown_rows,
    total_projections,
)
from bulkgen.commands.steps.support.preview_choice import choose_input_rows, mark_answerable_inputs
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.commands.support.fixed_input import copy_input
from bulkgen.commands.support.result_tables import PreviewTable
from bulkgen.config.steps import name_step
from bulkgen.errors import JobError, command_name
from bulkgen.io.columns import make_unique_names
from bulkgen.io.sources import fetch_input, is_local_path
from bulkgen.output.joined_results import STATUS_PRECEDENCE
from bulkgen.output.step_texts import StepColumn
from bulkgen.plan.estimate import estimate
from bulkgen.plan.fingerprint import digest_input
from bulkgen.plan.forecast import ExpectedResults, to_step_text
from bulkgen.plan.planner import Plan
from bulkgen.records import AWAITS_STEP, SKIPPED, STATE_COLUMN
from bulkgen.results import Preview, PreviewRow, Projection
from bulkgen.state.database import open_temporary
from bulkgen.state.journal import Journal
from bulkgen.state.staging import RowChoice


@dataclass
class PreviewedRow:
    """One row on its way through the steps. Where `[each]` multiplies it, it continues as one of the new rows."""

    input_number: int
    # This is its row in the latest step so far.
    latest: RowChoice | None = None
    steps: dict[str, PreviewRow] = field(default_factory=dict)


def preview_steps(sessions: StepSessions, credentials: CredentialsByStep, count: int) -> Preview:
    """Answer up to `count` rows in each step that the command covers, and project the cost of the rest."""
    assert sessions.config
    files = sessions.config.files
    check_cancelled = sessions.context.interrupts.raise_if_interrupted
    with ExitStack() as stack:
        input_path = stack.enter_context(fetch_input(files.input, files.rows, check_cancelled))
        # Any other input has been copied already.
        if is_local_path(files.input):
            copy = copy_input(files.input, input_path, digest_input(input_path), check_cancelled)
            input_path = stack.enter_context(copy)
        return StepsPreview(sessions, credentials, input_path, stack.enter_context(open_temporary())).run(count)


class StepsPreview:
    """One preview of a job with steps."""

    def __init__(
        self, sessions: StepSessions, credentials: CredentialsByStep, input_path: Path, scratch: Journal
    ) -> None:
        self._sessions = sessions
        self._credentials = credentials
        self._lookahead = Lookahead(sessions, input_path, scratch)
        self._expected = ExpectedResults(self._lookahead.paths, with_drafts=True)
        self._rows: list[PreviewedRow] = []
        self._steps: dict[str, Preview] = {}
        self._columns: dict[str, StepColumn] = {}
        # These are the input's columns for each of `_rows`, as the latest step has them.
        self._inputs: Any = None

    def run(self, count: int) -> Preview:
        answerable = [self._examine(name) for name in self._lookahead.names]
        require_clusters(self._sessions, [name for name, step in self._steps.items() if step.remaining.to_send])
        numbers = choose_input_rows(answerable[-len(self._sessions.selected) :], count)
        # If the input has fewer rows than are wanted, `[each]` may still make enough of them.
        self._rows = [PreviewedRow(numbers[index % len(numbers)]) for index in range(count if numbers else 0)]
        for name in self._sessions.selected:
            self._steps[name] = self._preview(name)
            if self._steps[name].stopped or self._sessions.context.interrupts.count:
                break
        return self._combine()

    def _examine(self, name: str) -> bytearray:
        """Plan and check a step, and return which input rows it can answer."""
        with self._lookahead.open(name, self._expected, render_all=True) as plan:
            if name != self._lookahead.names[-1]:
                self._lookahead.add_forecast(name, plan, self._expected)
            answerable = mark_answerable_inputs(plan)
            if name in self._sessions.selected:
                if self._sessions.selected.keys() == {name} and not any(answerable):
                    _refuse_without_texts(plan)
                journal = self._sessions.steps[name].journal
                remaining = self._explain(estimate(plan, journal).to_projection(plan.counts.to_send), plan)
                self._steps[name] = _create_unsent_preview(plan, remaining)
                self._columns[name] = StepColumn(plan.prepared.code.validators.schema)
            return answerable

    def _preview(self, name: str) -> Preview:
        with self._lookahead.open(name, self._expected, render_all=True) as plan:
            # This must come first, because a preview takes the other rows out of the plan's queue.
            if name != self._lookahead.names[-1]:
                self._lookahead.add_forecast(name, plan, self._expected)
            choices = self._follow_rows(plan)
            positions = sorted({choice.position for choice in choices if not choice.exclusion})
            share_budget(self._sessions, name)
            result = preview_rows(self._sessions.steps[name], plan, self._credentials[name], positions).result

            answered = {row.id: row for row in result.rows}
            for row, choice in zip(self._rows, choices, strict=True):
                row.latest = choice
                row.steps[name] = _describe_excluded(choice) if choice.exclusion else answered[choice.id]
            # Each of these rows gets its real text or none, so no placeholder can reach a request that is sent.
            for answer in result.rows:
                self._expected.previewed[name, answer.id] = to_step_text(answer.content, answer.tool_calls)
            self._inputs = _read_row_inputs(plan, [choice.position for choice in choices])
            remaining = self._explain(result.remaining, plan)
            return replace(result, remaining=remaining).with_source(result)

    def _follow_rows(self, plan: Plan) -> list[RowChoice]:
        """Choose each previewed row's row in this step. Different rows take different values of `[each]` in turn."""
        by_input = defaultdict(list)
        for choice in plan.staging.rows_of_inputs([row.input_number for row in self._rows]):
            by_input[choice.input_number].append(choice)
        taken: Counter[int] = Counter()
        choices = []
        for index, row in enumerate(self._rows):
            prefix = f"{row.latest.id}/" if row.latest else ""
            options = [choice for choice in by_input[row.input_number] if f"{choice.id}/".startswith(prefix)]
            options = [choice for choice in options if not choice.exclusion] or options
            first = index % len(options)
            choices.append(min(options[first:] + options[:first], key=lambda choice: taken[choice.position]))
            taken[choices[-1].position] += 1
        return choices

    def _explain(self, remaining: Projection, plan: Plan) -> Projection:
        if not remaining.to_send:
            return remaining
        expected = self._expected
        sentences = [*describe_placeholders(plan, expected), *describe_unknown_rows(plan, expected)]
        if drafted := [name for name in plan.needed_steps if expected.forecasts[name].has_drafts]:
            sentences.append(f"This includes the rows that wait for an editor in {' and '.join(drafted)}.")
        return add_sentences(remaining, sentences)

    def _combine(self) -> Preview:
        steps = self._steps.values()
        # Two rows are the same if the input had too few for both.
        indexes = {row.latest.position: index for index, row in enumerate(self._rows) if row.latest}
        chosen = [indexes[position] for position in sorted(indexes)]
        rows = [_join_row(self._rows[index], list(self._steps)) for index in chosen]
        costs = [step.cost_usd for step in steps if step.cost_usd is not None]
        stopped = next((name for name, step in self._steps.items() if step.stopped), None)
        preview = Preview(
            rows=rows,
            requests=sum(step.requests for step in steps),
            prompt_tokens=sum(step.prompt_tokens for step in steps),
            completion_tokens=sum(step.completion_tokens for step in steps),
            cost_usd=round(sum(costs), 10) if costs else None,
            unpriced_requests=sum(step.unpriced_requests for step in steps),
            remaining=total_projections({name: step.remaining for name, step in self._steps.items()}),
            stopped=self._steps[stopped].stopped if stopped else None,
            stop_message=name_step(stopped, self._steps[stopped].stop_message or "") if stopped else None,
            steps=self._steps,
        )
        return preview.with_source(self._build_table(rows, chosen))

    def _build_table(self, rows: list[PreviewRow], indexes: list[int]) -> PreviewTable:
        """Lay out the rows as the joined output does, with a column for each step and then the input's columns."""
        assert self._sessions.config
        texts: dict[str, list[str | None]] = {
            "id": [row.id for row in rows],
            "status": [row.status for row in rows],
            "error_step": [next((name for name, step in row.steps.items() if step.error), None) for row in rows],
            "error_code": [row.error_code for row in rows],
            "error_message": [row.error_message for row in rows],
        }
        arrays = {name: pa.array(values, pa.string()) for name, values in texts.items()}
        for name, column in self._columns.items():
            answers = [to_step_text(row.steps[name].content, row.steps[name].tool_calls) for row in rows]
            arrays[name] = pa.array([answer and column.cell(answer.text) for answer in answers], column.type)
        inputs = self._inputs.take(pa.array(indexes, pa.int64()))
        output_names = make_unique_names(inputs.column_names, arrays, "input_")
        arrays |= {column_name: inputs[name] for name, column_name in output_names.items()}
        positions = [self._rows[index].input_number - 1 for index in indexes]
        return PreviewTable(self._sessions.config, pa.table(arrays), output_names, positions)


def _refuse_without_texts(plan: Plan) -> None:
    if plan.staging.count_excluded(AWAITS_STEP):
        raise JobError(
            f"No row has a text from {' and '.join(plan.needed_steps)} yet. "
            f"`{command_name('preview')}`, with no step named, takes a few rows through all steps."
        )


def _create_unsent_preview(plan: Plan, remaining: Projection) -> Preview:
    """Return the result of a step that a stop has kept the preview from reaching."""
    return Preview(
        rows=[],
        requests=0,
        prompt_tokens=0,
        completion_tokens=0,
        cost_usd=None,
        unpriced_requests=0,
        remaining=remaining,
        stopped=None,
        stop_message=None,
    ).with_source(PreviewTable(plan.prepared.config, pa.table({}), {}, []))


def _describe_excluded(choice: RowChoice) -> PreviewRow:
    if choice.exclusion in (SKIPPED, AWAITS_STEP):
        return PreviewRow(id=choice.id, status="skipped")
    return PreviewRow(id=choice.id, status="failed", error_code=choice.exclusion, error_message=choice.problem)


def _read_row_inputs(plan: Plan, positions: list[int]) -> Any:
    """Return a table of the input's columns and the values of `[each]`, with a row for each of these positions."""
    distinct = sorted(set(positions))
    table = read_inputs(plan, distinct).take(pa.array(map(distinct.index, positions), pa.int64()))
    omitted = {STATE_COLUMN, "id"} if plan.output_spec(0).ids_from_id_column else {STATE_COLUMN}
    return table.select([name for name in table.column_names if name not in omitted and not plan.is_step_column(name)])


def _join_row(row: PreviewedRow, names: list[str]) -> PreviewRow:
    """Return the last step's result, with the status of the whole row and the error of the first step that failed."""
    assert row.latest
    steps = {name: row.steps.get(name, PreviewRow(id=row.latest.id, status="pending")) for name in names}
    failed = next((step for step in steps.values() if step.error_code), None)
    return replace(
        steps[names[-1]],
        status=min((step.status for step in steps.values()), key=STATUS_PRECEDENCE.index),
        error_code=failed.error_code if failed else None,
        error_message=failed.error_message if failed else None,
        failed_text=failed.failed_text if failed else None,
        steps=steps,
    )
