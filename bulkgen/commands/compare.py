"""`compare`: previews the same rows under several jobs or models."""

from dataclasses import dataclass
from itertools import starmap
from statistics import median
from typing import NamedTuple

from bulkgen.commands.cards import Card, Panel, cut, inputs_of, panel_of
from bulkgen.commands.files import Files
from bulkgen.commands.page_file import require_page_name
from bulkgen.commands.preview import Preview, Previewed, preview_job
from bulkgen.commands.sending import access_for
from bulkgen.commands.session import planning
from bulkgen.commands.surveyed import surveyed
from bulkgen.errors import JobError
from bulkgen.events import Observer, Supervisor
from bulkgen.job.settings import Job
from bulkgen.money.books import Books
from bulkgen.summary import EXIT_BY_STOP
from bulkgen.text import count_of, json_text


@dataclass
class Candidate:
    """Tokens, latency and cost are those of the compared rows, whenever they were bought."""

    name: str
    ok: int
    failed: int
    pending: int
    prompt_tokens: int
    completion_tokens: int
    # The median for a row, with its turns and repairs.
    latency_s: float | None
    cost_usd: float | None
    unpriced_requests: int
    projected_cost_usd: float | None
    # What this command itself sent.
    requests: int
    stopped: str | None
    stop_message: str | None

    @property
    def rows(self) -> int:
        return self.ok + self.failed + self.pending


class Comparison(NamedTuple):
    candidates: list[Candidate]
    cards: list[Card]

    @property
    def exit_code(self) -> int:
        """A failed row is a finding, and no failure of the comparison."""
        return next((EXIT_BY_STOP[each.stopped] for each in self.candidates if each.stopped), 0)


def compare(jobs: dict[str, Job], count: int, page: str, supervisor: Supervisor) -> Comparison:
    """`jobs` is by name. All are looked at before anything is sent, and so is the name of the page."""
    require_page_name(page)
    ids: list[str] = []
    for name, job in jobs.items():
        Files.of(job).require_other(page)
        ids = _ids_in(name, job, ids, count, supervisor)
    previews: dict[str, Preview] = {}
    for name, job in jobs.items():
        if not (previews and supervisor.interrupts.count):
            previews[name] = preview_job(job, supervisor, ids)
    return Comparison(list(starmap(_candidate, previews.items())), _cards(ids, previews))


def _ids_in(name: str, job: Job, chosen: list[str], count: int, supervisor: Supervisor) -> list[str]:
    """Those of the chosen rows that this job would answer too. The first job chooses."""
    access_for(job)
    heed_signals = supervisor.interrupts.raise_if_any
    unheard = Observer()  # its preview gives the warnings
    with (
        planning(job, supervisor.observer) as session,
        surveyed(job, session.journal, heed_signals, unheard, renders_all=not chosen) as survey,
    ):
        positions = survey.steps.positions_of(chosen) if chosen else survey.steps.spread(count, with_failed=True)
        if not positions:
            cause = "none of the first job's rows. They need the same ids" if chosen else "no row to answer"
            raise JobError(f"{name} has {cause}.")
        return [survey.spool.at(position).entry.id for position in positions]


def _candidate(name: str, preview: Preview) -> Candidate:
    ended = [row for row in preview.rows if row.answer or row.error]
    books = Books()
    attempts = {each.number: each for row in ended for each in row.attempts}.values()
    for attempt in attempts:
        books.record(attempt)
    as_run = sum((each.usage.cost_usd or 0) * (1 if each.batch_id else preview.price_factor) for each in attempts)
    latencies = [sum(each.latency_ms or 0 for each in row.attempts) / 1000 for row in ended if row.attempts]
    bought = len({row.attempts[0].number for row in ended if row.attempts})
    ok = sum(1 for row in ended if row.answer)
    return Candidate(
        name=name,
        ok=ok,
        failed=len(ended) - ok,
        pending=len(preview.rows) - len(ended),
        prompt_tokens=books.prompt_tokens,
        completion_tokens=books.completion_tokens,
        latency_s=median(latencies) if latencies else None,
        cost_usd=books.cost_usd,
        unpriced_requests=books.unpriced,
        projected_cost_usd=books.cost_usd and as_run / bought * preview.requests_for_all,
        requests=preview.books.requests,
        stopped=preview.stop.reason if preview.stop else None,
        stop_message=preview.stop.message if preview.stop else None,
    )


def _cards(ids: list[str], previews: dict[str, Preview]) -> list[Card]:
    by_name = {name: {row.id: row for row in preview.rows} for name, preview in previews.items()}
    cards = []
    for position, row_id in enumerate(ids):
        rows = {name: found.get(row_id, Previewed(row_id)) for name, found in by_name.items()}
        inputs = {column: value for row in rows.values() for column, value in row.inputs.items()}
        tags = ["failed"] if any(row.error for row in rows.values()) else []
        cards.append(Card(position, row_id, inputs_of(inputs), list(starmap(_panel, rows.items())), tags))
    return cards


def _panel(name: str, row: Previewed) -> Panel:
    if row.answer is None:
        return Panel(name, error=cut(row.error or "Not answered"))
    panel = panel_of(name, row.answer.text or json_text(row.answer.tool_calls), has_fields=row.fields is not None)
    tokens = sum(each.usage.completion_tokens or 0 for each in row.attempts)
    panel.note = f"{count_of(tokens, 'token')} out, {count_of(len(row.attempts), 'request')}"
    return panel
