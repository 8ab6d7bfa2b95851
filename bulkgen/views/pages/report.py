"""Lays a report out as a page."""

import shlex
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from bulkgen.commands.cards import LONGEST_TEXT
from bulkgen.commands.report import Report
from bulkgen.money.books import Books
from bulkgen.storage.place import is_remote
from bulkgen.summary import STATUSES
from bulkgen.text import dollars, spell_cost
from bulkgen.views.pages.charts import Bar, Chart, Ends, Part, histogram
from bulkgen.views.pages.layout import render
from bulkgen.views.terminal import spell_seconds

KINDS = ("answered", "throttled", "failed")
MOST_SOURCES = 20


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
        sources=_sources(report.books),
    )


def _throughput(report: Report) -> Chart:
    bars, totals = [], {kind: sum(counts[kind] for counts in report.slices) for kind in KINDS}
    for place, counts in enumerate(report.slices):
        told = ", ".join(f"{counts[kind]:,} {kind}" for kind in KINDS if counts[kind]) or "nothing"
        parts = [Part(kind, counts[kind] / report.slice_s) for kind in KINDS]
        bars.append(Bar(f"At {spell_seconds(place * report.slice_s)}: {told}", parts))
    note = ", ".join(f"{count:,} {kind}" for kind, count in totals.items() if count)
    ends = Ends("start", spell_seconds(len(bars) * report.slice_s))
    return Chart("Requests a second, last run", note, bars, ends, legend=KINDS)


def _tokens(books: Books) -> int:
    return books.tokens


def _spend_per_run(report: Report) -> Chart:
    priced, bars, days = report.books.cost_usd is not None, [], []
    for run, books in report.spending:
        days.append(f"{datetime.fromtimestamp(run.started_at, UTC):%d %b %H:%M}")
        amount = (books.cost_usd or 0) if priced else _tokens(books)
        spent = spell_cost(amount, books.unpriced) if priced else f"{amount:,} tokens"
        if run.command == "restore":
            what = "Runs before the journal"
        else:
            what = f"Run {run.number} ({run.command}), {days[-1]}"
        bars.append(Bar(f"{what}: {spent}", [Part("plain", amount)]))
    runs = "run" if len(bars) == 1 else f"{len(bars)} runs"
    note = f"The last {runs} that sent anything"
    ends = Ends(left=days[0] if days else "", right=days[-1] if len(days) > 1 else "")
    title, spell = ("Spend per run", dollars) if priced else ("Tokens per run", "{:,.0f}".format)
    return Chart(title, note, bars, ends, spell)


def _sources(books: Books) -> list[BillingSource]:
    amounts = books.cost_by_source if any(books.cost_by_source.values()) else books.billing_sources
    total = sum(amounts.values()) or 1
    largest_first = sorted(books.billing_sources, key=lambda name: -amounts.get(name, 0))
    sources = []
    for name in largest_first[:MOST_SOURCES]:
        charged = f"{books.billing_sources[name]:,} tokens"
        if cost := books.cost_by_source.get(name):
            charged += f", {dollars(cost)}"
        sources.append(BillingSource(name, amounts.get(name, 0) / total, charged))
    return sources
