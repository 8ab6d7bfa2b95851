"""Gathers what a report shows. Charts are drawn from bounded samples, so memory does not grow with the job."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from bulkgen.core.arrow import python_rows
from bulkgen.core.cells import printed
from bulkgen.core.money import Books
from bulkgen.core.records import Json
from bulkgen.core.summary import Summary
from bulkgen.engine.events import Observer
from bulkgen.engine.exporting import require_not_own
from bulkgen.engine.inquiry import summarise
from bulkgen.engine.session import Session, reading
from bulkgen.store.journal import Run
from bulkgen.store.output import read_tables
from bulkgen.store.place import place_of

MOST_ROWS = 2000
MOST_FAILED_ROWS = 1000
TABLE_BYTES = 6_000_000
MOST_INPUT_COLUMNS = 12
LONGEST_ANSWER = 3000
LONGEST_INPUT = 600
SAMPLE_SIZE = 20_000
SLICES = 48
MOST_RUNS = 30
OWN = ("id", "status", "content", "tool_calls", "stale", "error_code", "error_message", "request_id", "total_tokens")


class Sample:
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


class Line(NamedTuple):
    id: str
    status: str
    stale: bool
    inputs: list[tuple[str, str]]
    answer: str
    error_code: str
    error_message: str
    request_id: str
    tokens: int | None


@dataclass
class Report:
    where: str
    summary: Summary
    books: Books
    running: bool
    spending: list[tuple[Run, Books]]
    last_stop: str | None
    # For the last run that sent anything: replies in each slice of its time, as answered, throttled or failed.
    slice_s: float = 1.0
    slices: list[Counter[str]] = field(default_factory=list)
    latencies_s: Sample = field(default_factory=Sample)
    lengths: Sample = field(default_factory=Sample)
    lines: list[Line] = field(default_factory=list)


def write_report(where: str, file: str | None, render: Callable[[Report], str], observer: Observer) -> str:
    """Returns where the page was written."""
    with reading(where, observer) as session:
        file = file or session.output.removesuffix(".parquet") + ".html"
        require_not_own(file, session)
        journal, runs = session.journal, session.journal.runs()
        spending = [(run, journal.books_of(run, live=session.running and run is runs[-1])) for run in runs]
        spending = [(run, books) for run, books in spending if books.requests]
        books = journal.books(live=session.running)
        last_stop = runs[-1].stopped if runs else None
        report = Report(where, summarise(session, books), books, session.running, spending[-MOST_RUNS:], last_stop)
        if sent := [run for run, _ in spending if run.command != "restore"]:
            _add_timeline(report, session, sent[-1])
        if session.manifest:
            _add_lines(report, session, dict(list(session.manifest.carried.items())[:MOST_INPUT_COLUMNS]))
    with place_of(file).replacing() as draft:
        draft.write_text(render(report), "utf-8")
    return file


def _add_timeline(report: Report, session: Session, run: Run) -> None:
    counts: Counter[tuple[int, str]] = Counter()
    first_at, slice_s = None, 0.125
    for attempt in session.journal.attempts_of(run, live=session.running):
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


def _add_lines(report: Report, session: Session, inputs: dict[str, str]) -> None:
    """Failures first, with a share for each code, then the other rows at even steps."""
    summary = report.summary
    per_code = max(1, MOST_FAILED_ROWS // max(1, len(summary.errors)))
    step = math.ceil((summary.rows - summary.failed) / (MOST_ROWS - min(summary.failed, MOST_FAILED_ROWS))) or 1
    shown: Counter[str | None] = Counter()

    def is_shown(status: str, code: str | None) -> bool:
        shown[code] += 1
        if status == "failed":
            return shown[code] <= per_code and len(shown) <= MOST_FAILED_ROWS
        return (shown[code] - 1) % step == 0

    lines = []
    for table in read_tables(session.published, list(dict.fromkeys([*OWN, *inputs.values()]))):
        for content in filter(None, table["content"].to_pylist()):
            report.lengths.add(len(content))
        pairs = zip(table["status"].to_pylist(), table["error_code"].to_pylist(), strict=True)
        if places := [place for place, pair in enumerate(pairs) if is_shown(*pair)]:
            lines += [
                _line(dict(zip(table.column_names, cells, strict=True)), inputs)
                for cells in python_rows(table.take(places))
            ]
    report.lines = list(_within_size([line for line in lines if line.error_code], TABLE_BYTES // 2))
    room = TABLE_BYTES - sum(map(_size, report.lines))
    report.lines += _within_size([line for line in lines if not line.error_code], room)


def _line(row: Json, inputs: dict[str, str]) -> Line:
    cells = [(_cut(name, 60), _cut(text, LONGEST_INPUT)) for name, own in inputs.items() if (text := printed(row[own]))]
    return Line(
        id=_cut(row["id"], 200),
        status=row["status"],
        stale=row["stale"],
        inputs=[(name, text) for name, text in cells if text != row["id"]],
        answer=_cut(row["content"] or row["tool_calls"] or "", LONGEST_ANSWER),
        error_code=row["error_code"] or "",
        error_message=_cut(row["error_message"] or "", LONGEST_INPUT),
        request_id=_cut(row["request_id"] or "", 200),
        tokens=row["total_tokens"],
    )


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text):,} characters)"


def _size(line: Line) -> int:
    """At least what the line takes as HTML."""
    text = "".join([line.id, line.answer, line.error_message, line.request_id, *map("".join, line.inputs)])
    return len(text.encode()) + 4 * sum(map(text.count, "<>&\"'")) + 600 + 25 * len(line.inputs)


def _within_size(lines: list[Line], room: int) -> Iterator[Line]:
    """Thinned evenly, so that a sample stays spread over the whole."""
    share, spent, earned = room / max(1, len(lines)), 0, 0.0
    for line in lines:
        earned += share
        if spent <= earned:
            spent += _size(line)
            yield line
