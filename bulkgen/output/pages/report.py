"""Lays a report out as a page."""

import shlex
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from bulkgen.commands.report import Report
from bulkgen.io.storage import is_remote
from bulkgen.output.pages.cards import LONGEST_TEXT
from bulkgen.output.pages.charts import Bar, Chart, Ends, Part, histogram
from bulkgen.output.pages.layout import render
from bulkgen.records import UsageTotals
from bulkgen.results import STATUSES
from bulkgen.text import format_cost, format_seconds, format_usd

KINDS = ("answered", "throttled", "failed")
MAX_SOURCES = 20


class BillingSource(NamedTuple):
    """A billing source, with its share of the cost, or of the tokens where there is no cost."""

    name: str
    share: float
    charged: str


def render_page(report: Report) -> str:
    summary, rows = report.status.summary, report.rows
    return render(
        "report.html",
        rows.packs,
        status=report.status,
        summary=summary,
        rows=rows,
        name=Path(summary.output).name,
        output=shlex.quote(summary.output if is_remote(summary.output) else str(Path(summary.output).absolute())),
        is_behind=any(rows.statuses[status] != getattr(summary, status) for status in STATUSES),
        is_shortened=rows.longest_text < LONGEST_TEXT,
        statuses=STATUSES,
        charts=[
            _throughput(report),
            histogram("Latency, last run", report.latencies_s.values, "s", 0.001),
            histogram("Answer length", report.lengths.values, "characters", 1),
            _spend_per_run(report),
        ],
        sources=_sources(report.totals),
    )


def _throughput(report: Report) -> Chart:
    bars, totals = [], {kind: sum(counts[kind] for counts in report.slices) for kind in KINDS}
    for place, counts in enumerate(report.slices):
        told = ", ".join(f"{counts[kind]:,} {kind}" for kind in KINDS if counts[kind]) or "nothing"
        parts = [Part(kind, counts[kind] / report.slice_s) for kind in KINDS]
        bars.append(Bar(f"At {format_seconds(place * report.slice_s)}: {told}", parts))
    note = ", ".join(f"{count:,} {kind}" for kind, count in totals.items() if count)
    ends = Ends("start", format_seconds(len(bars) * report.slice_s))
    return Chart("Requests a second, last run", note, bars, ends, legend=KINDS)


def _tokens(totals: UsageTotals) -> int:
    return totals.tokens


def _spend_per_run(report: Report) -> Chart:
    priced, bars, days = report.totals.cost_usd is not None, [], []
    for run, totals in report.spending:
        days.append(f"{datetime.fromtimestamp(run.started_at, UTC):%d %b %H:%M}")
        amount = (totals.cost_usd or 0) if priced else _tokens(totals)
        spent = format_cost(amount, totals.unpriced) if priced else f"{amount:,} tokens"
        if run.command == "restore":
            what = "Runs before the journal"
        else:
            what = f"Run {run.number} ({run.command}), {days[-1]}"
        bars.append(Bar(f"{what}: {spent}", [Part("plain", amount)]))
    runs = "run" if len(bars) == 1 else f"{len(bars)} runs"
    note = f"The last {runs} that sent anything"
    ends = Ends(left=days[0] if days else "", right=days[-1] if len(days) > 1 else "")
    title, spell = ("Spend per run", format_usd) if priced else ("Tokens per run", "{:,.0f}".format)
    return Chart(title, note, bars, ends, spell)


def _sources(totals: UsageTotals) -> list[BillingSource]:
    amounts = totals.cost_by_source if any(totals.cost_by_source.values()) else totals.billing_sources
    total = sum(amounts.values()) or 1
    largest_first = sorted(totals.billing_sources, key=lambda name: -amounts.get(name, 0))
    sources = []
    for name in largest_first[:MAX_SOURCES]:
        charged = f"{totals.billing_sources[name]:,} tokens"
        if cost := totals.cost_by_source.get(name):
            charged += f", {format_usd(cost)}"
        sources.append(BillingSource(name, amounts.get(name, 0) / total, charged))
    return sources
