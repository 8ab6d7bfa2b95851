"""`preview`: answers a few rows, and leaves the output and the journal's listing as they are."""

from dataclasses import dataclass, field
from typing import Any

from bulkgen.commands.conclusion import conclude, recording_errors
from bulkgen.commands.sending import credentials_for, send_queued
from bulkgen.commands.session import Session, writing
from bulkgen.commands.show import answer_of
from bulkgen.commands.surveyed import checked_plan
from bulkgen.config.settings import JobConfig
from bulkgen.io.arrow import python_values
from bulkgen.plan.estimate import Estimate, estimate
from bulkgen.plan.history import HistoryLoader
from bulkgen.plan.planner import Plan
from bulkgen.plan.prepare import PreparedJob
from bulkgen.providers.endpoints import Credentials
from bulkgen.providers.prices import Prices
from bulkgen.records import Attempt, Json, UsageTotals
from bulkgen.results import EXIT_FAILED_ROWS
from bulkgen.runtime import EXIT_BY_STOP, RunContext, Stop, never_cancelled
from bulkgen.send.checkpoint import Checkpointer
from bulkgen.send.stops import SendResult
from bulkgen.state.decide import decide
from bulkgen.state.history import RowHistory
from bulkgen.state.journal import Journal


@dataclass
class Previewed:
    id: str
    answer: Attempt | None = None
    error: str | None = None
    fields: Any = None
    # The columns that its request was made from, and all attempts at that, in this run or earlier.
    inputs: Json = field(default_factory=dict)
    attempts: list[Attempt] = field(default_factory=list)


@dataclass
class Preview:
    rows: list[Previewed]
    totals: UsageTotals
    stop: Stop | None
    left_to_send: int
    estimate: Estimate
    requests_for_all: int
    # The share of these live prices that a run of the job would pay.
    price_factor: float

    @property
    def exit_code(self) -> int:
        if self.stop:
            return EXIT_BY_STOP[self.stop.reason]
        return EXIT_FAILED_ROWS if any(row.error for row in self.rows) else 0


def preview_job(config: JobConfig, context: RunContext, rows: int | list[str]) -> Preview:
    """`rows` is a number to spread over the input, or their ids."""
    credentials, check_cancelled = credentials_for(config), context.interrupts.raise_if_any
    with (
        recording_errors(lambda: config, "preview", context.clock),
        writing(config, context) as session,
        checked_plan(config, session.journal, check_cancelled, context.observer, renders_all=True) as plan,
    ):
        check_cancelled()
        journal, prepared = session.journal, plan.prepared
        positions = plan.table.spread(rows) if isinstance(rows, int) else plan.table.positions_of(rows)
        sent, queued = _answer(session, plan, positions, credentials, context)
        history = HistoryLoader(prepared, journal, plan.staging, plan.pool, never_cancelled)
        joined = history.join(list(map(plan.staging.at, positions)))
        inputs = _inputs_at(plan, set(positions))
        left = max(0, plan.counts.to_send - (0 if sent.stop else queued))
        factor = (
            Prices(config, credentials[0].profile, in_batches=True).batch_factor(config.prompts.model or "")
            if config.batches.batch
            else 1
        )
        preview = Preview(
            rows=[_previewed(row.today, inputs[row.today.scanned.position], prepared, journal) for row in joined],
            totals=sent.totals,
            stop=sent.stop,
            left_to_send=left,
            estimate=estimate(plan, journal, left),
            requests_for_all=plan.staging.requests_for_all(dedupe=config.costs.dedupe),
            price_factor=factor,
        )
        run = journal.runs()[-1]
        conclude(journal, run, preview.exit_code, run.stop_message, context.clock.wall())
        return preview


def _answer(
    session: Session, plan: Plan, positions: list[int], credentials: list[Credentials], context: RunContext
) -> tuple[SendResult, int]:
    journal, request_template = session.journal, plan.prepared.request_template
    with journal.update_state() as job_state:
        run = journal.start_run("preview", credentials[0].profile.name, context.clock.wall())
        if queued := plan.table.queue_only(positions):
            journal.save_request_template(request_template.name, request_template)
            plan.table.adopt_for_preview(run, request_template.name)
            job_state.published_source = None
    checkpointer = Checkpointer(
        plan.prepared.config, plan.output_spec(run.number), session.storage, session.output_path, context
    )
    return send_queued(plan, journal, run, credentials, context, checkpointer, queued), queued


def _inputs_at(plan: Plan, positions: set[int]) -> dict[int, Json]:
    found, first, names = {}, 1, plan.input_summary.columns_used
    for table in plan.input_columns.tables():
        for position in positions.intersection(range(first, first + table.num_rows)):
            found[position] = {name: python_values(table[name].slice(position - first, 1))[0] for name in names}
        first += table.num_rows
    return found


def _previewed(row: RowHistory, inputs: Json, prepared: PreparedJob, journal: Journal) -> Previewed:
    decision, schema = decide(row, prepared.rules), prepared.code.validators.schema
    attempts = [journal.attempt(outcome.attempt) for outcome in row.own.attempts] if row.own else []
    previewed = Previewed(row.scanned.id, inputs=inputs, attempts=attempts)
    if decision.failure:
        previewed.error = f"{decision.failure.code}: {decision.failure.message}"
    elif not decision.send and (answer := answer_of(journal, decision.answer)):
        previewed.answer, previewed.fields = answer, schema.find(answer.text or "").value if schema else None
    return previewed
