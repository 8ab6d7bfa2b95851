"""`compare`: previews the same rows under several jobs or models."""

from dataclasses import dataclass
from itertools import starmap
from statistics import median
from typing import NamedTuple

from bulkgen.commands.files import Files
from bulkgen.commands.page_file import require_page_name
from bulkgen.commands.preview import Preview, Previewed, preview_job
from bulkgen.commands.sending import credentials_for
from bulkgen.commands.session import planning
from bulkgen.commands.surveyed import checked_plan
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError
from bulkgen.output.pages.cards import Card, Panel, cut, inputs_of, panel_of
from bulkgen.records import UsageTotals
from bulkgen.runtime import EXIT_BY_STOP, Observer, RunContext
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


def compare(configs: dict[str, JobConfig], count: int, page: str, context: RunContext) -> Comparison:
    """`jobs` is by name. All are looked at before anything is sent, and so is the name of the page."""
    require_page_name(page)
    ids: list[str] = []
    for name, config in configs.items():
        Files.of(config).require_other(page)
        ids = _ids_in(name, config, ids, count, context)
    previews: dict[str, Preview] = {}
    for name, config in configs.items():
        if not (previews and context.interrupts.count):
            previews[name] = preview_job(config, context, ids)
    return Comparison(list(starmap(_candidate, previews.items())), _cards(ids, previews))


def _ids_in(name: str, config: JobConfig, chosen: list[str], count: int, context: RunContext) -> list[str]:
    """Those of the chosen rows that this job would answer too. The first job chooses."""
    credentials_for(config)
    check_cancelled = context.interrupts.raise_if_any
    unheard = Observer()  # its preview gives the warnings
    with (
        planning(config, context.observer) as session,
        checked_plan(config, session.journal, check_cancelled, unheard, renders_all=not chosen) as plan,
    ):
        positions = plan.table.positions_of(chosen) if chosen else plan.table.spread(count, with_failed=True)
        if not positions:
            cause = "none of the first job's rows. They need the same ids" if chosen else "no row to answer"
            raise JobError(f"{name} has {cause}.")
        return [plan.staging.at(position).scanned.id for position in positions]


def _candidate(name: str, preview: Preview) -> Candidate:
    ended = [row for row in preview.rows if row.answer or row.error]
    totals = UsageTotals()
    attempts = {each.number: each for row in ended for each in row.attempts}.values()
    for attempt in attempts:
        totals.record(attempt)
    as_run = sum((each.usage.cost_usd or 0) * (1 if each.batch_id else preview.price_factor) for each in attempts)
    latencies = [sum(each.latency_ms or 0 for each in row.attempts) / 1000 for row in ended if row.attempts]
    bought = len({row.attempts[0].number for row in ended if row.attempts})
    ok = sum(1 for row in ended if row.answer)
    return Candidate(
        name=name,
        ok=ok,
        failed=len(ended) - ok,
        pending=len(preview.rows) - len(ended),
        prompt_tokens=totals.prompt_tokens,
        completion_tokens=totals.completion_tokens,
        latency_s=median(latencies) if latencies else None,
        cost_usd=totals.cost_usd,
        unpriced_requests=totals.unpriced,
        projected_cost_usd=totals.cost_usd and as_run / bought * preview.requests_for_all,
        requests=preview.totals.requests,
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
