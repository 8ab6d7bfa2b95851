"""Gathers what a report shows. Charts are drawn from bounded samples, so memory does not grow with the job."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from bulkgen.commands.page_file import require_page_name, write_page
from bulkgen.commands.report_rows import Rows, choose_rows
from bulkgen.commands.session import Session, reading
from bulkgen.commands.status import Status, status_of
from bulkgen.errors import JobError
from bulkgen.output.parquet import read_tables
from bulkgen.records import Run, UsageTotals
from bulkgen.runtime import Observer
from bulkgen.state.ledger import attempts_of, spending

SAMPLE_SIZE = 20_000
SLICES = 48
MAX_RUNS = 30


class Reservoir:
    """A uniform sample of a stream."""

    def __init__(self) -> None:
        self.values: list[float] = []
        self._seen, self._random = 0, random.Random(0).random

    def add(self, value: float) -> None:
        self._seen += 1
        if len(self.values) < SAMPLE_SIZE:
            self.values.append(value)
        elif (place := int(self._random() * self._seen)) < SAMPLE_SIZE:
            self.values[place] = value


@dataclass
class Report:
    status: Status
    totals: UsageTotals
    spending: list[tuple[Run, UsageTotals]]
    # For the last run that sent anything: replies in each slice of its time, as answered, throttled or failed.
    slice_s: float = 1.0
    slices: list[Counter[str]] = field(default_factory=list)
    latencies_s: Reservoir = field(default_factory=Reservoir)
    lengths: Reservoir = field(default_factory=Reservoir)
    rows: Rows = field(default_factory=Rows)


def write_report(where: str, file: str | None, render: Callable[[Report], str], observer: Observer) -> str:
    """Returns where the page was written."""
    if where.lower().endswith((".html", ".htm")):
        raise JobError(f"Name the job file or the output first, as in: bulkgen report job.toml {where}")
    with reading(where, observer) as session:
        file = file or session.files.output.removesuffix(".parquet") + ".html"
        session.files.require_other(file)
        require_page_name(file)
        runs = spending(session.journal, live=session.running)
        paid = [(run, totals) for run, totals in runs if totals.requests]
        totals = UsageTotals.total(totals for _, totals in runs)
        report = Report(status_of(session), totals, paid[-MAX_RUNS:])
        if sent := [run for run, _ in paid if run.command != "restore"]:
            _add_timeline(report, session, sent[-1])
        if session.manifest:
            report.rows = choose_rows(session, session.manifest)
            for table in read_tables(session.output_path, ["content"]):
                for content in filter(None, table["content"].to_pylist()):
                    report.lengths.add(len(content))
    write_page(file, render(report))
    return file


def _add_timeline(report: Report, session: Session, run: Run) -> None:
    counts: Counter[tuple[int, str]] = Counter()
    first_at, slice_s = None, 0.125
    for attempt in attempts_of(session.journal, run, live=session.running):
        first_at = first_at or attempt.started_at
        while (place := max(0, int((attempt.started_at - first_at) / slice_s))) >= SLICES:
            merged: Counter[tuple[int, str]] = Counter()
            for (old, kind), count in counts.items():
                merged[old // 2, kind] += count
            counts, slice_s = merged, slice_s * 2
        kind = "throttled" if attempt.http_status == 429 else "failed" if attempt.error_code else "answered"
        counts[place, kind] += 1
        if kind == "answered" and attempt.latency_ms is not None:
            report.latencies_s.add(attempt.latency_ms / 1000)
    report.slice_s = slice_s
    report.slices = [Counter() for _ in range(1 + max((place for place, _ in counts), default=-1))]
    for (place, kind), count in counts.items():
        report.slices[place][kind] = count
