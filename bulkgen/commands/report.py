"""`report`: gather the figures and the rows for the HTML report.

Memory does not grow with the job. The charts are drawn from bounded samples. The page holds all the rows if they fit,
and otherwise the failed and changed ones first.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from enum import Enum, auto
from typing import Protocol

from bulkgen.commands.advice import Fix, suggest_fix_for_error, suggest_fix_for_pending
from bulkgen.commands.files import validate_page_name
from bulkgen.commands.rewrite import open_publishable_output
from bulkgen.commands.runs import find_last_run, list_runs
from bulkgen.commands.session import Session, load_last_schema
from bulkgen.commands.status import summarize_all_runs
from bulkgen.io.arrow import python_rows
from bulkgen.output.pages.cards import (
    MAX_TEXT_LENGTH,
    Card,
    Panel,
    build_panel,
    compress_cards,
    format_inputs,
    truncate,
)
from bulkgen.output.pages.report import Report, ReportRows, Suggestion, Timeline, write_report_page
from bulkgen.output.parquet import read_tables
from bulkgen.records import Attempt, Json, Manifest, Shape, UsageTotals
from bulkgen.state.counts import count_rows
from bulkgen.state.filled import FilledCells
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import attempts_for_run, usage_by_run
from bulkgen.state.output_rows import Change, count_changed_rows, index_changes
from bulkgen.text import format_count

SAMPLE_SIZE = 20_000
MAX_INTERVALS = 48
MIN_INTERVAL_S = 0.125
MAX_RUNS = 30
MAX_ERROR_CODES = 20
# Base64 adds a third in the page, and a third again in an email, which then stays under the usual limit of 25 MB.
MAX_BYTES = 12_000_000
# Before any row is left out, the texts are truncated to each of these lengths in turn.
TEXT_LENGTHS = (MAX_TEXT_LENGTH, 2000, 600, 200)
CARD_COLUMNS = (
    "id",
    "status",
    "stale",
    "content",
    "tool_calls",
    "error_code",
    "error_message",
    "request_id",
    "total_tokens",
)


class RowGroup(Enum):
    """The groups of rows, in the order in which the page shows them and finds room for them."""

    FAILED = auto()
    CHANGED = auto()
    OTHER = auto()


class CardSource(Protocol):
    """Turns an output's rows into cards."""

    # Whether the cards mark the rows that a run changed.
    shows_changes: bool

    def build_cards(self, group: RowGroup, max_length: int) -> Iterator[Card]: ...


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
    invocation = session.last_invocation
    runs = usage_by_run(session.journal, live=session.is_running)
    paid_runs = [(run, totals) for run, totals in runs if totals.requests]
    last_sending_run = next((run for run, _ in reversed(paid_runs) if run.command != "restore"), None)
    attempts = attempts_for_run(session.journal, last_sending_run, live=session.is_running) if last_sending_run else ()

    def to_suggestion(fix: Fix) -> Suggestion:
        return Suggestion(fix.precondition, fix.format_for_shell(invocation))

    error_codes = [code for code, _ in counts.errors.most_common(MAX_ERROR_CODES)]
    return Report(
        summary=summarize_all_runs(session, counts),
        last_run=find_last_run(list_runs(session)),
        is_running=session.is_running,
        stale_by_status=counts.stale_by_status,
        error_fixes={code: to_suggestion(suggest_fix_for_error(session, counts, code)) for code in error_codes},
        pending_fix=to_suggestion(suggest_fix_for_pending(session, counts)),
        totals=UsageTotals.total(totals for _, totals in runs),
        paid_runs=paid_runs[-MAX_RUNS:],
        timeline=build_timeline(attempts),
        answer_lengths=sample_answer_lengths([session]),
        rows=_select_rows(session, session.manifest) if session.manifest else ReportRows(),
    )


def list_changing_runs(journal: Journal) -> list[int]:
    """Return the numbers of the runs that changed any text, apart from `apply` and `undo`."""
    changed = count_changed_rows(journal)
    return [run.number for run in journal.runs() if run.number in changed and not run.is_amendment]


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


def _select_rows(session: Session, manifest: Manifest) -> ReportRows:
    rows = ReportRows(changed_in_run=max(list_changing_runs(session.journal), default=0))
    for table in read_tables(session.output_path, ["status"]):
        rows.statuses.update(table["status"].to_pylist())
    add_cards(rows, CardBuilder(session, manifest, rows.changed_in_run))
    return rows


def add_cards(rows: ReportRows, builder: CardSource) -> None:
    """Compress the cards into `MAX_BYTES`, first by truncating their texts and then by leaving rows out."""
    for max_length in TEXT_LENGTHS:
        is_last_try = max_length == TEXT_LENGTHS[-1]
        rows.max_text_length = max_length
        rows.groups = []
        free_bytes = MAX_BYTES
        for group in RowGroup:
            # If rows have to be left out, the failed ones must not crowd out all the changed ones.
            takes_half = is_last_try and group is RowGroup.FAILED and builder.shows_changes
            data = compress_cards(builder.build_cards(group, max_length), free_bytes // 2 if takes_half else free_bytes)
            rows.groups.append(data)
            free_bytes -= len(data.compressed)
            if not (data.is_complete or is_last_try):
                break
        if all(data.is_complete for data in rows.groups):
            break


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


class CardBuilder:
    """This turns the output's rows into cards, and marks those that one run changed."""

    def __init__(self, session: Session, manifest: Manifest, changed_in_run: int) -> None:
        journal = session.journal
        self._session = session
        self._optional_columns = manifest.optional_columns
        self._schema = load_last_schema(journal)
        self.filled = FilledCells(journal)
        self.find_changes = index_changes(journal, changed_in_run)
        # After a first run every row is new, so marking them would say nothing.
        self.shows_changes = len(list_changing_runs(journal)) > 1 or any(
            run.command == "restore" for run in journal.runs()
        )

        # The columns that prompts use come first. A column that only repeats the id is left out.
        shape = manifest.last_run.shape or Shape()
        id_column = None if shape.each else shape.id or shape.group
        used = manifest.last_run.columns_used or ()
        names = sorted(
            (name for name in manifest.input_columns if name != id_column), key=lambda name: name not in used
        )
        self.input_columns = {name: manifest.input_columns[name] for name in names}

    def build_cards(self, group: RowGroup, max_length: int) -> Iterator[Card]:
        start = 1
        columns = [*CARD_COLUMNS, *self._optional_columns, *self.input_columns.values()]
        for table in read_tables(self._session.output_path, columns):
            self._session.context.interrupts.raise_if_interrupted()
            changes = self.find_changes(start, start + table.num_rows) if self.shows_changes else {}
            indexes = [
                index
                for index, error_code in enumerate(table["error_code"].to_pylist())
                if classify_row(error_code, start + index in changes) is group
            ]
            if indexes:
                for index, cells in zip(indexes, python_rows(table.take(indexes)), strict=True):
                    row = dict(zip(table.column_names, cells, strict=True))
                    yield self._build_card(start + index, row, changes.get(start + index), max_length)
            start += table.num_rows

    def _build_card(self, position: int, row: Json, change: Change | None, max_length: int) -> Card:
        cells = {name: row[column] for name, column in self.input_columns.items()}
        inputs = format_inputs(self.filled.original_inputs(row["id"], cells), max_length)
        notes = [format_count(row["total_tokens"], "token")] if row["total_tokens"] else []
        # Request ids are random, so they do not compress and would take more room than the shortest texts.
        if row["request_id"] and (row["error_code"] or max_length > TEXT_LENGTHS[-1]):
            notes.append(truncate(row["request_id"], 200))
        panels = self.build_panels(row, change, max_length)
        return Card(position, truncate(row["id"], 200), inputs, panels, list_tags(row, change), " · ".join(notes))

    def build_panels(self, row: Json, change: Change | None, max_length: int) -> list[Panel]:
        content = row["content"] or row["tool_calls"]
        if row.get("draft"):
            texts = {"Draft": row["draft"], "Published": content}
        elif change and change.before:
            texts = {"Now": content, "Before": self._load_text(change.before)}
        else:
            texts = {"": content}
        has_fields = self._schema is not None
        panels = [build_panel(title, text, max_length, has_fields=has_fields) for title, text in texts.items() if text]
        panels = panels or [Panel()]
        panels[0].error = truncate(row["error_message"] or "", max_length)
        if note := row.get("review_note"):
            panels[0].note = f"Editor's note: {truncate(note, max_length)}"
        return panels

    def _load_text(self, attempt: int) -> str:
        text = self._session.journal.attempt(attempt).text
        if text is None:
            return "(pruned)"
        return self._schema.parse_answer(text).text if self._schema else text


def classify_row(error_code: str | None, has_changed: bool) -> RowGroup:
    if error_code:
        return RowGroup.FAILED
    return RowGroup.CHANGED if has_changed else RowGroup.OTHER


def list_tags(row: Json, change: Change | None) -> list[str]:
    tags = [f"failed: {truncate(row['error_code'], 80)}" if row["error_code"] else row["status"]]
    if row.get("review"):
        tags.append(row["review"])
    if row["stale"]:
        tags.append("stale")
    if change:
        tags.append("changed" if change.before else "new")
    return tags
