"""`preview`: answers a few rows, and leaves the output and the journal's listing as they are."""

from dataclasses import dataclass, field
from typing import Any

from bulkgen.commands.conclusion import conclude, recording_errors
from bulkgen.commands.sending import access_for, send_queued
from bulkgen.commands.session import Session, writing
from bulkgen.commands.show import answer_of
from bulkgen.commands.surveyed import surveyed
from bulkgen.decide import decide
from bulkgen.events import Supervisor
from bulkgen.facts.attempt import Attempt
from bulkgen.facts.row import Facts
from bulkgen.inputs.arrow import python_values
from bulkgen.job.settings import Job
from bulkgen.journal.journal import Journal
from bulkgen.money.books import Books
from bulkgen.money.prices import Prices
from bulkgen.plan.brief import Brief
from bulkgen.plan.estimate import Estimate, estimate
from bulkgen.plan.history import History
from bulkgen.plan.survey import Survey
from bulkgen.send.sent import Sent
from bulkgen.send.upkeep import Upkeep
from bulkgen.sites import Access
from bulkgen.storage.background import keep_waiting
from bulkgen.summary import EXIT_BY_STOP, EXIT_FAILED_ROWS, Stop
from bulkgen.text import Json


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
    books: Books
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


def preview_job(job: Job, supervisor: Supervisor, rows: int | list[str]) -> Preview:
    """`rows` is a number to spread over the input, or their ids."""
    access, heed_signals = access_for(job), supervisor.interrupts.raise_if_any
    with (
        recording_errors(lambda: job, "preview", supervisor.clock),
        writing(job, supervisor) as session,
        surveyed(job, session.journal, heed_signals, supervisor.observer, renders_all=True) as survey,
    ):
        heed_signals()
        journal, brief = session.journal, survey.brief
        positions = survey.steps.spread(rows) if isinstance(rows, int) else survey.steps.positions_of(rows)
        sent, queued = _answer(session, survey, positions, access, supervisor)
        history = History(brief, journal, survey.spool, survey.pool, keep_waiting)
        joined = history.join(list(map(survey.spool.at, positions)))
        inputs = _inputs_at(survey, set(positions))
        left = max(0, survey.counts.to_send - (0 if sent.stop else queued))
        factor = Prices(job, access[0].profile, in_batches=True).batch_factor(job.model or "") if job.batch else 1
        preview = Preview(
            rows=[_previewed(row.today, inputs[row.today.entry.position], brief, journal) for row in joined],
            books=sent.books,
            stop=sent.stop,
            left_to_send=left,
            estimate=estimate(survey, journal, left),
            requests_for_all=survey.spool.requests_for_all(dedupe=job.dedupe),
            price_factor=factor,
        )
        run = journal.runs()[-1]
        conclude(journal, run, preview.exit_code, run.stop_message, supervisor.clock.wall())
        return preview


def _answer(
    session: Session, survey: Survey, positions: list[int], access: list[Access], supervisor: Supervisor
) -> tuple[Sent, int]:
    journal, recipe = session.journal, survey.brief.recipe
    with journal.remembering() as memory:
        run = journal.start_run("preview", access[0].profile.name, supervisor.clock.wall())
        if queued := survey.steps.queue_only(positions):
            journal.keep_recipe(recipe.name, recipe)
            survey.steps.adopt_for_preview(run, recipe.name)
            memory.published_source = None
    upkeep = Upkeep(survey.brief.job, survey.edition(run.number), session.place, session.published, supervisor)
    return send_queued(survey, journal, run, access, supervisor, upkeep, queued), queued


def _inputs_at(survey: Survey, positions: set[int]) -> dict[int, Json]:
    found, first, names = {}, 1, survey.scanned.columns_used
    for table in survey.carry.tables():
        for position in positions.intersection(range(first, first + table.num_rows)):
            found[position] = {name: python_values(table[name].slice(position - first, 1))[0] for name in names}
        first += table.num_rows
    return found


def _previewed(row: Facts, inputs: Json, brief: Brief, journal: Journal) -> Previewed:
    decision, schema = decide(row, brief.rules), brief.code.examiner.schema
    attempts = [journal.attempt(outcome.attempt) for outcome in row.own.outcomes] if row.own else []
    previewed = Previewed(row.entry.id, inputs=inputs, attempts=attempts)
    if decision.failure:
        previewed.error = f"{decision.failure.code}: {decision.failure.message}"
    elif not decision.send and (answer := answer_of(journal, decision.answer)):
        previewed.answer, previewed.fields = answer, schema.find(answer.text or "").value if schema else None
    return previewed
