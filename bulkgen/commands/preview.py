"""`preview`: answer a few rows, and leave the output and the journal's list of rows as they are."""

from typing import Any, NamedTuple

import pyarrow as pa

from bulkgen.cancellation import never_cancelled
from bulkgen.commands.plan import open_plan
from bulkgen.commands.show import load_answer
from bulkgen.commands.support.result_tables import PreviewTable
from bulkgen.commands.support.run_records import close_run
from bulkgen.commands.support.sending import create_checkpointer, send_queued
from bulkgen.commands.support.session import Session
from bulkgen.config.settings import JobConfig
from bulkgen.io.arrow import python_values
from bulkgen.io.columns import make_unique_names
from bulkgen.output.schema_columns import build_schema_columns
from bulkgen.output.tables import name_input_columns
from bulkgen.plan.commit import commit_preview
from bulkgen.plan.estimate import estimate
from bulkgen.plan.history import HistoryLoader
from bulkgen.plan.planner import Plan
from bulkgen.providers.endpoints import Credentials
from bulkgen.providers.prices import PriceOptions, batch_cost_ratio
from bulkgen.providers.profiles import Profile
from bulkgen.providers.routes import list_live_routes
from bulkgen.records import STATE_COLUMN, Attempt, Json, RequestTemplate, UsageTotals
from bulkgen.results import Preview, PreviewRow, Projection
from bulkgen.state.decide import decide, find_failed_text, judge_reason
from bulkgen.state.history import RowHistory
from bulkgen.state.journal import Journal
from bulkgen.text import to_json_text


class SampledRow(NamedTuple):
    """A previewed row, with the details that `compare` needs."""

    result: PreviewRow
    # These are the input columns that the row's request was made from.
    inputs: Json
    # These are all the attempts at that request, the judge's too, in this run or an earlier one.
    attempts: list[Attempt]


class Sample(NamedTuple):
    """A preview, with the details that `compare` needs."""

    result: Preview
    rows: list[SampledRow]
    template: RequestTemplate
    # These are the rows that the whole job answers, and the requests that it needs for them.
    total_rows: int
    total_requests: int
    # A preview is sent live. This is the fraction of that price which a run of the job would pay.
    price_factor: float
    # This is what the preview itself has used.
    totals: UsageTotals


def preview_job(session: Session, config: JobConfig, credentials: list[Credentials], rows: int | list[str]) -> Sample:
    """Answer some rows. `rows` is either a number of rows to spread over the input, or their ids."""
    with open_plan(session, config, render_all=True) as plan:
        positions = plan.table.sample_positions(rows) if isinstance(rows, int) else plan.table.find_positions(rows)
        return preview_rows(session, plan, credentials, sorted(positions))


def preview_rows(session: Session, plan: Plan, credentials: list[Credentials], positions: list[int]) -> Sample:
    """Answer the rows at these sorted positions of a plan, in which every row has been rendered."""
    journal = session.journal
    context = session.context
    config = plan.prepared.config
    profile = credentials[0].profile
    context.interrupts.raise_if_interrupted()
    inputs = read_inputs(plan, positions)

    with journal.transaction():
        run = journal.start_run("preview", profile.name, context.clock.wall())
        queued = commit_preview(plan, journal, run, positions)
    sent = send_queued(session, plan, run, credentials, create_checkpointer(session, plan, run), queued)

    sampled_rows = _load_rows(plan, journal, positions, inputs)
    results = [row.result for row in sampled_rows]
    preview = Preview(
        rows=results,
        requests=sent.totals.requests,
        prompt_tokens=sent.totals.prompt_tokens,
        completion_tokens=sent.totals.completion_tokens,
        cost_usd=sent.totals.rounded_cost,
        unpriced_requests=sent.totals.unpriced,
        remaining=_project_remaining(plan, journal, answered=0 if sent.stop else queued),
        stopped=sent.stop.reason if sent.stop else None,
        stop_message=sent.stop.message if sent.stop else None,
    ).with_source(_build_table(plan, results, inputs, positions))
    total_rows = plan.staging.count_requests(dedupe=False)
    total_requests = plan.staging.count_requests(dedupe=config.costs.dedupe)
    price_factor = _find_batch_cost_ratio(config, profile, sampled_rows) if config.batches.batch else 1.0
    close_run(journal, journal.runs()[-1], preview.exit_code, preview.stop_message, context.clock.wall())
    template = plan.prepared.request_template
    return Sample(preview, sampled_rows, template, total_rows, total_requests, price_factor, sent.totals)


def _find_batch_cost_ratio(config: JobConfig, profile: Profile, rows: list[SampledRow]) -> float:
    """Return the fraction of their cost that the rows' live attempts would have cost in a batch."""
    options = PriceOptions.from_params({**config.prompts.params, **config.prompts.flag_params})
    live_routes = list_live_routes(config)
    live_usd = 0.0
    batch_usd = 0.0
    for row in rows:
        for attempt in row.attempts:
            if attempt.usage.cost_usd and not attempt.batch_id:
                ratio = batch_cost_ratio(config.costs, profile, attempt.model_requested or "", attempt.usage, options)
                live_usd += attempt.usage.cost_usd
                batch_usd += attempt.usage.cost_usd * (1.0 if attempt.route in live_routes else ratio)
    return batch_usd / live_usd if live_usd else 1.0


def read_inputs(plan: Plan, positions: list[int]) -> Any:
    """Return an Arrow table of the input's rows at these positions, which are sorted and count from 1."""
    pieces = [plan.input_columns.schema.empty_table()]
    start = 1
    for table in plan.input_columns.tables():
        end = start + table.num_rows
        # `take` copies the rows, whereas a slice would keep its whole chunk in memory.
        if indexes := [position - start for position in positions if start <= position < end]:
            pieces.append(table.take(indexes))
        start = end
    return pa.concat_tables(pieces[1:] or pieces)


def _load_rows(plan: Plan, journal: Journal, positions: list[int], inputs: Any) -> list[SampledRow]:
    names = inputs.column_names if plan.reads_any_column else plan.input_summary.columns_used
    columns = {name: python_values(inputs[name]) for name in names}
    loader = HistoryLoader(plan.prepared, journal, plan.staging, plan.shared_requests, never_cancelled)
    rows = []
    for index, joined in enumerate(loader.load([plan.staging.row_at(position) for position in positions])):
        history = joined.current
        summaries = history.current_link.paid_attempts if history.current_link else []
        attempts = [journal.attempt(summary.attempt) for summary in summaries]
        cells = {name: values[index] for name, values in columns.items()}
        rows.append(SampledRow(_describe_row(history, plan, journal), cells, attempts))
    return rows


def _describe_row(history: RowHistory, plan: Plan, journal: Journal) -> PreviewRow:
    row_id = history.scanned.id
    decision = decide(history, plan.prepared.rules)
    reason = judge_reason(history, decision) if plan.prepared.judge else None
    if failure := decision.failure_or_flag:
        failed = find_failed_text(history, decision)
        reply = load_answer(journal, failed) if failed and failed.summary.attempt else None
        return PreviewRow(
            id=row_id,
            status="failed",
            error_code=failure.code,
            error_message=failure.message,
            judge_reason=reason,
            failed_text=reply.text if reply else None,
            escalated=decision.is_escalated,
        )
    answer = None if decision.should_send else load_answer(journal, decision.answer)
    if answer is None:
        return PreviewRow(id=row_id, status="pending")
    schema = plan.prepared.code.validators.schema
    fields = schema.parse_answer(answer.text or "").value if schema else None
    return PreviewRow(
        id=row_id,
        status="ok",
        content=answer.text,
        tool_calls=answer.tool_calls,
        fields=fields,
        judge_reason=reason,
        escalated=answer.is_escalated,
    )


def _project_remaining(plan: Plan, journal: Journal, answered: int) -> Projection:
    to_send = max(0, plan.counts.to_send - answered)
    return estimate(plan, journal, to_send).to_projection(to_send)


def _build_table(plan: Plan, rows: list[PreviewRow], inputs: Any, positions: list[int]) -> PreviewTable:
    """Lay out the rows as the output does: the answers, then the schema's fields, and then the input's columns."""
    texts: dict[str, list[str | None]] = {
        "id": [row.id for row in rows],
        "status": [row.status for row in rows],
        "content": [row.content for row in rows],
        "tool_calls": [to_json_text(row.tool_calls) if row.tool_calls else None for row in rows],
        "error_code": [row.error_code for row in rows],
        "error_message": [row.error_message for row in rows],
    }
    arrays = {name: pa.array(values, pa.string()) for name, values in texts.items()}

    if schema := plan.prepared.code.validators.schema:
        columns = build_schema_columns(schema.document)
        answers = [schema.parse_fields(row.content or "") or {} for row in rows]
        for name, column_name in make_unique_names(columns, arrays, "output_").items():
            column = columns[name]
            arrays[column_name] = pa.array([column.convert(answer.get(name)) for answer in answers], column.type)

    omitted = {STATE_COLUMN, "id"} if plan.output_spec(0).ids_from_id_column else {STATE_COLUMN}
    input_names = [name for name in inputs.column_names if name not in omitted]
    output_names = name_input_columns(input_names, list(arrays))
    for name, column_name in output_names.items():
        arrays[column_name] = inputs[name]
    input_positions = [plan.staging.input_number(position) - 1 for position in positions]
    return PreviewTable(plan.prepared.config, pa.table(arrays), output_names, input_positions)
