"""The data of the HTML report, and its charts."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec

from bulkgen.io.storage import is_remote
from bulkgen.output.pages.cards import MAX_TEXT_LENGTH, PageData, Panel
from bulkgen.output.pages.charts import AxisLabels, Bar, Chart, Segment, histogram
from bulkgen.output.pages.layout import write_page
from bulkgen.output.pages.report_advice import Advice
from bulkgen.records import STATUSES, Run, UsageTotals
from bulkgen.results import RunInfo, Summary
from bulkgen.text import format_cost, format_seconds, format_usd

OUTCOMES = ("answered", "throttled", "failed")
MAX_BILLING_SOURCES = 20


class Timeline(NamedTuple):
    """The attempts of one run over time."""

    interval_s: float = 1.0
    # This has the number of attempts with each of the `OUTCOMES`, for each interval.
    intervals: Sequence[Counter[str]] = ()
    # This is a sample of the answered attempts.
    latencies_s: Sequence[float] = ()


class Period(NamedTuple):
    """Consecutive runs whose changes the reader can choose to see."""

    name: str
    note: str
    first_run: int
    last_run: int


class TextChange(NamedTuple):
    """A run's change of a text. 0 stands for the current text, 1 and up for the earlier ones, and None for no text."""

    run: int
    before: int | None
    after: int | None


class HistoryPanel(Panel, omit_defaults=True):
    """A row's latest text with its changes, oldest first, from which the page works out what any period changed."""

    changes: list[TextChange] = msgspec.field(default_factory=list)
    earlier: list[Panel] = msgspec.field(default_factory=list)


class Detail(NamedTuple):
    """How much the cards hold. The lengths are in characters, and a length of 0 leaves the columns out."""

    answer_length: int = MAX_TEXT_LENGTH
    input_length: int = MAX_TEXT_LENGTH
    unused_input_length: int = MAX_TEXT_LENGTH
    # Whether the cards have the changes from before the default period.
    has_all_periods: bool = True


@dataclass
class ReportRows:
    """The rows that the page holds."""

    groups: list[PageData] = field(default_factory=list)
    # This counts all the rows of the output, including those that did not fit.
    statuses: Counter[str] = field(default_factory=Counter)
    detail: Detail = field(default_factory=Detail)
    # The first of these is the default.
    periods: list[Period] = field(default_factory=list)
    # Whether the journal was rebuilt from the output, which has no record of changes.
    is_restored: bool = False

    @property
    def card_count(self) -> int:
        return sum(group.card_count for group in self.groups)


@dataclass
class Report:
    """Everything that the report shows."""

    # This covers all runs.
    summary: Summary
    last_run: RunInfo | None
    is_running: bool
    # This counts the stale rows that are neither ok nor skipped.
    stale_by_status: Mapping[str, int]
    advice: Advice
    totals: UsageTotals
    # These are the latest runs that sent anything, and the timeline is that of the last one.
    paid_runs: list[tuple[Run, UsageTotals]]
    timeline: Timeline
    answer_lengths: list[float]
    rows: ReportRows


class BillingSource(NamedTuple):
    """A billing source, with its share of the cost, or of the tokens if no cost is known."""

    name: str
    share: float
    description: str


def write_report_page(file: str, report: Report) -> None:
    output = report.summary.output
    write_page(
        file,
        "report.html",
        report.rows.groups,
        report=report,
        summary=report.summary,
        rows=report.rows,
        name=Path(output).name,
        quoted_output=shlex.quote(output if is_remote(output) else str(Path(output).absolute())),
        is_output_behind=any(report.rows.statuses[status] != getattr(report.summary, status) for status in STATUSES),
        full_detail=Detail(),
        page={
            "periods": [period._asdict() for period in report.rows.periods],
            "has_all_rows": report.rows.card_count == report.rows.statuses.total(),
        },
        statuses=STATUSES,
        charts=[
            _chart_throughput(report.timeline),
            histogram("Latency, last run", report.timeline.latencies_s, "s", 0.001),
            histogram("Answer length", report.answer_lengths, "characters", 1),
            _chart_spend(report.paid_runs, has_prices=report.totals.cost_usd is not None),
        ],
        sources=_list_billing_sources(report.totals),
    )


def _chart_throughput(timeline: Timeline) -> Chart:
    bars = []
    totals: Counter[str] = Counter()
    for index, counts in enumerate(timeline.intervals):
        totals.update(counts)
        tooltip = f"At {format_seconds(index * timeline.interval_s)}: {_format_outcomes(counts) or 'nothing'}"
        bars.append(Bar(tooltip, [Segment(outcome, counts[outcome] / timeline.interval_s) for outcome in OUTCOMES]))
    labels = AxisLabels("start", format_seconds(len(bars) * timeline.interval_s))
    return Chart("Requests a second, last run", _format_outcomes(totals), bars, labels, legend=OUTCOMES)


def _format_outcomes(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in OUTCOMES if counts[outcome])


def _chart_spend(runs: list[tuple[Run, UsageTotals]], *, has_prices: bool) -> Chart:
    """Chart the cost of each run, or its tokens if there are no prices."""
    bars = []
    dates = []
    for run, totals in runs:
        date = f"{datetime.fromtimestamp(run.started_at, UTC):%d %b %H:%M}"
        name = "Runs before the journal" if run.command == "restore" else f"Run {run.number} ({run.command}), {date}"
        if has_prices:
            amount = totals.cost_usd or 0
            description = format_cost(amount, totals.unpriced)
        else:
            amount = totals.tokens
            description = f"{amount:,} tokens"
        dates.append(date)
        bars.append(Bar(f"{name}: {description}", [Segment("plain", amount)]))
    note = "The last run that sent anything" if len(bars) == 1 else f"The last {len(bars)} runs that sent anything"
    labels = AxisLabels(left=dates[0] if dates else "", right=dates[-1] if len(dates) > 1 else "")
    if has_prices:
        return Chart("Spend per run", note, bars, labels, format_usd)
    return Chart("Tokens per run", note, bars, labels, "{:,.0f}".format)


def _list_billing_sources(totals: UsageTotals) -> list[BillingSource]:
    amounts = totals.cost_by_source if any(totals.cost_by_source.values()) else totals.billing_sources
    total = sum(amounts.values()) or 1
    largest_first = sorted(totals.billing_sources, key=lambda name: -amounts.get(name, 0))
    sources = []
    for name in largest_first[:MAX_BILLING_SOURCES]:
        description = f"{totals.billing_sources[name]:,} tokens"
        if cost := totals.cost_by_source.get(name):
            description += f", {format_usd(cost)}"
        sources.append(BillingSource(name, amounts.get(name, 0) / total, description))
    return sources
