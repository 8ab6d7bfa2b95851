"""`report`: gather the figures and the rows for the HTML report.

Memory does not grow with the job. The charts are drawn from bounded samples. The page holds all the rows if they fit,
and otherwise the failed and changed ones first.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from bulkgen.commands.reporting.advice import build_advice
from bulkgen.commands.reporting.rows import select_rows
from bulkgen.commands.runs import find_last_run, list_runs
from bulkgen.commands.status import summarize_all_runs
from bulkgen.commands.support.files import validate_page_name
from bulkgen.commands.support.rewrite import open_publishable_output
from bulkgen.commands.support.session import Session
from bulkgen.output.pages.report import Report, Timeline, write_report_page
from bulkgen.output.parquet import read_tables
from bulkgen.records import Attempt, UsageTotals
from bulkgen.state.counts import count_rows
from bulkgen.state.ledger import attempts_for_run, usage_by_run

SAMPLE_SIZE = 20_000
MAX_INTERVALS = 48
MIN_INTERVAL_S = 0.125
MAX_RUNS = 30


def write_report(session: Session, file: str | None) -> str:
    """Write the report, by default beside the output, and return its path."""
    file = choose_page(file, session.files.output, session.files.validate_destination)
    with open_publishable_output(session) as path:
        write_report_page(file, _build_report(replace(session, output_path=path)))
    session.context.observer.info(f"Wrote {file}")
    return file


def choose_page(file: str | None, output: str, validate_destination: Callable[[str], None]) -> str:
    """Return the name of the report, which by default is beside the output. Raise JobError if it cannot be used."""
    page = file or output.removesuffix(".parquet") + ".html"
    validate_destination(page)
    validate_page_name(page, is_default=not file)
    return page


def _build_report(session: Session) -> Report:
    counts = count_rows(session.journal)
    runs = usage_by_run(session.journal, live=session.is_running)
    paid_runs = [(run, totals) for run, totals in runs if totals.requests]
    last_sending_run = next((run for run, _ in reversed(paid_runs) if run.command != "restore"), None)
    attempts = attempts_for_run(session.journal, last_sending_run, live=session.is_running) if last_sending_run else ()
    return Report(
        summary=summarize_all_runs(session, counts),
        last_run=find_last_run(list_runs(session)),
        is_running=session.is_running,
        stale_by_status=counts.stale_by_status,
        advice=build_advice(session, counts),
        totals=UsageTotals.total(totals for _, totals in runs),
        paid_runs=paid_runs[-MAX_RUNS:],
        timeline=build_timeline(attempts),
        answer_lengths=sample_answer_lengths([session]),
        rows=select_rows(session),
    )


def build_timeline(attempts: Iterable[Attempt]) -> Timeline:
    """Count a run's requests in equal intervals, which double in length whenever there would be too many."""
    counts: Counter[tuple[int, str]] = Counter()
    latencies_s = _Reservoir()
    started_at = None
    interval_s = MIN_INTERVAL_S
    for attempt in attempts:
        if not attempt.requests:
            continue
        started_at = started_at or attempt.started_at
        elapsed_s = max(0, attempt.started_at - started_at)
        while elapsed_s / interval_s >= MAX_INTERVALS:
            counts = _merge_adjacent_intervals(counts)
            interval_s *= 2
        outcome = _classify_attempt(attempt)
        counts[int(elapsed_s / interval_s), outcome] += 1
        if outcome == "answered" and attempt.latency_ms is not None:
            latencies_s.add(attempt.latency_ms / 1000)

    interval_count = 1 + max((index for index, _ in counts), default=-1)
    intervals: list[Counter[str]] = [Counter() for _ in range(interval_count)]
    for (index, outcome), count in counts.items():
        intervals[index][outcome] = count
    return Timeline(interval_s, intervals, latencies_s.values)


def _merge_adjacent_intervals(counts: Counter[tuple[int, str]]) -> Counter[tuple[int, str]]:
    merged: Counter[tuple[int, str]] = Counter()
    for (index, outcome), count in counts.items():
        merged[index // 2, outcome] += count
    return merged


def _classify_attempt(attempt: Attempt) -> str:
    if attempt.http_status == 429:
        return "throttled"
    return "failed" if attempt.error_code else "answered"


def sample_answer_lengths(sessions: Iterable[Session]) -> list[float]:
    lengths = _Reservoir()
    for session in sessions:
        for table in read_tables(session.output_path, ["content"]) if session.manifest else ():
            for content in filter(None, table["content"].to_pylist()):
                lengths.add(len(content))
    return lengths.values


class _Reservoir:
    """A uniform random sample of a stream of numbers."""

    def __init__(self) -> None:
        self.values: list[float] = []
        self._count = 0
        self._random = random.Random(0).random

    def add(self, value: float) -> None:
        self._count += 1
        if len(self.values) < SAMPLE_SIZE:
            self.values.append(value)
        elif (index := int(self._random() * self._count)) < SAMPLE_SIZE:
            self.values[index] = value
