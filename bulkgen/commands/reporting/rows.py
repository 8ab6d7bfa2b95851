"""The report's rows: a card for each, with its earlier texts, in as much detail as the page has room for."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

from msgspec import structs

from bulkgen.commands.reporting.periods import list_periods
from bulkgen.commands.runs import list_runs
from bulkgen.commands.support.session import Session, load_last_schema
from bulkgen.io.arrow import python_rows
from bulkgen.io.cells import format_value
from bulkgen.output.pages.cards import (
    Card,
    PageData,
    Panel,
    build_panel,
    compress_cards,
    format_inputs,
    truncate,
)
from bulkgen.output.pages.report import Detail, HistoryPanel, Period, ReportRows, TextChange
from bulkgen.output.parquet import read_tables
from bulkgen.records import Json, Manifest, Shape
from bulkgen.results import RunInfo
from bulkgen.state.filled import FilledCells
from bulkgen.state.output_rows import RowChanges, index_changes
from bulkgen.state.variants import list_variant_columns, load_variants
from bulkgen.text import format_count

# Base64 adds a third in the page, and a third again in an email, which then stays under the usual limit of 25 MB.
MAX_BYTES = 12_000_000
# Each of these is tried in turn, before any row is left out. Answers are the last thing to be cut.
DETAILS = (
    Detail(),
    Detail(unused_input_length=80),
    Detail(unused_input_length=0, input_length=600),
    Detail(unused_input_length=0, input_length=100, has_all_periods=False),
    *(Detail(length, 100, 0, has_all_periods=False) for length in (2000, 600, 200)),
)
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
STALE_NOTE = "This text was written before the row's data or the job last changed."


class RowGroup(Enum):
    """The groups of rows, in the order in which the page finds room for them."""

    FAILED = auto()
    # These are the rows that changed in the default period.
    CHANGED = auto()
    OTHER = auto()


class CardSource(Protocol):
    """Turns an output's rows into cards."""

    def build_cards(self, group: RowGroup, detail: Detail) -> Iterator[Card]: ...


class InputColumn(NamedTuple):
    """A column of the input, as the report sees it."""

    output_name: str
    # Whether a prompt uses the column, or it tells the rows of a group apart.
    is_needed: bool


def select_rows(session: Session) -> ReportRows:
    if session.manifest is None:
        return ReportRows()
    rows = begin_rows(list_runs(session))
    for table in read_tables(session.output_path, ["status"]):
        rows.statuses.update(table["status"].to_pylist())
    add_cards(rows, CardBuilder(session, session.manifest, rows.periods))
    return rows


def begin_rows(runs: Sequence[RunInfo]) -> ReportRows:
    """Return the periods of these runs, without any cards yet."""
    return ReportRows(periods=list_periods(runs), is_restored=any(run.command == "restore" for run in runs))


def add_cards(rows: ReportRows, builder: CardSource) -> None:
    """Compress the cards into `MAX_BYTES`, first by giving less detail and then by leaving rows out."""
    # Failed and changed rows are the ones that are read, so they keep their whole answers if they are few.
    whole_groups: dict[RowGroup, PageData] = {}
    for detail in DETAILS:
        is_last_try = detail is DETAILS[-1]
        rows.detail = detail
        rows.groups = []
        free_bytes = MAX_BYTES
        for group in RowGroup:
            # If rows have to be left out, the failed ones must not crowd out all the changed ones.
            takes_half = is_last_try and group is RowGroup.FAILED and bool(rows.periods)
            cards = builder.build_cards(group, detail)
            data = whole_groups.get(group) or compress_cards(cards, free_bytes // 2 if takes_half else free_bytes)
            is_small = data.is_complete and len(data.compressed) <= MAX_BYTES // 4
            # An empty group is kept too, which saves reading the whole output again.
            if is_small and (not data.card_count or (group is not RowGroup.OTHER and not detail.has_all_periods)):
                whole_groups[group] = data
            rows.groups.append(data)
            free_bytes -= len(data.compressed)
            if not (data.is_complete or is_last_try):
                break
        if all(data.is_complete for data in rows.groups):
            break
    if not rows.detail.has_all_periods:
        rows.periods = [period for period in rows.periods if period.first_run >= rows.periods[0].first_run]


class CardBuilder:
    """This turns the output's rows into cards, with their changes in these periods."""

    def __init__(self, session: Session, manifest: Manifest, periods: Sequence[Period]) -> None:
        journal = session.journal
        self._session = session
        self._optional_columns = manifest.optional_columns
        self._schema = load_last_schema(journal)
        self.filled = FilledCells(journal)
        self._first_recent_run = periods[0].first_run if periods else 0
        self.find_changes = index_changes(journal, min((period.first_run for period in periods), default=None))

        shape = manifest.last_run.shape or Shape()
        self._id_suffix_count = len(shape.each)
        self._variant_columns = list_variant_columns(journal)
        used = manifest.last_run.columns_used
        needed = {*(manifest.input_columns if used is None else used), *self._variant_columns}
        # A column that only repeats the id is left out.
        id_column = None if shape.each else shape.id or shape.group
        self.input_columns = {
            name: InputColumn(output_name, name in needed)
            for name, output_name in manifest.input_columns.items()
            if name != id_column
        }

    def build_cards(self, group: RowGroup, detail: Detail) -> Iterator[Card]:
        start = 1
        inputs = select_input_columns(self.input_columns, detail)
        columns = [*CARD_COLUMNS, *self._optional_columns, *(column.output_name for column in inputs.values())]
        for table in read_tables(self._session.output_path, columns):
            self._session.context.interrupts.raise_if_interrupted()
            changes = self.find_changes(start, start + table.num_rows)
            indexes = [
                index
                for index, error_code in enumerate(table["error_code"].to_pylist())
                if classify_row(error_code, self.is_recent(changes.get(start + index))) is group
            ]
            if indexes:
                for index, cells in zip(indexes, python_rows(table.take(indexes)), strict=True):
                    row = dict(zip(table.column_names, cells, strict=True))
                    yield self._build_card(start + index, row, inputs, changes.get(start + index), detail)
            start += table.num_rows

    def is_recent(self, changes: RowChanges | None) -> bool:
        """Return whether any of a row's changes is in the default period."""
        return changes is not None and changes.entries[-1].run >= self._first_recent_run

    def load_variants(self, row_id: str) -> dict[str, list[str]]:
        if not self._variant_columns:
            return {}
        return load_variants(self._session.journal, row_id.rsplit("/", self._id_suffix_count)[0])

    def _build_card(
        self, position: int, row: Json, columns: dict[str, InputColumn], changes: RowChanges | None, detail: Detail
    ) -> Card:
        cells = {name: row[column.output_name] for name, column in columns.items()}
        card = Card(position, truncate(row["id"], 200), [], self.build_panels(row, changes, detail), list_tags(row))
        add_inputs(card, self.filled.original_inputs(row["id"], cells), self.load_variants(row["id"]), columns, detail)
        notes = [format_count(row["total_tokens"], "token")] if row["total_tokens"] else []
        # Request ids are random, so they do not compress and would take room from the answers.
        if row["request_id"] and (row["error_code"] or detail.unused_input_length):
            notes.append(truncate(row["request_id"], 200))
        card.note = " · ".join(notes)
        return card

    def build_panels(self, row: Json, changes: RowChanges | None, detail: Detail) -> list[Panel]:
        """Return the panels of a row's error, its draft and its published text, as far as it has them."""
        draft = row.get("draft")
        panels = [self._build_panel("Draft", draft, detail)] if draft else []
        if content := row["content"] or row["tool_calls"]:
            published = self._build_panel("Published" if draft or row["stale"] else "", content, detail)
            if row["stale"]:
                published.mark = "stale"
                published.note = STALE_NOTE
            panels.append(published)
        panels = panels or [Panel()]
        if changes and (detail.has_all_periods or self.is_recent(changes)):
            panels[0] = self._add_history(panels[0], changes, detail)
        if row["error_message"]:
            if panels[0].mark:  # An error above a stale text would seem to be about that text.
                panels.insert(0, Panel())
            panels[0].error = truncate(row["error_message"], detail.answer_length)
        if note := row.get("review_note"):
            panels[0].note = f"{panels[0].note} Editor's note: {truncate(note, detail.answer_length)}".lstrip()
        return panels

    def _build_panel(self, title: str, text: str, detail: Detail) -> Panel:
        return build_panel(title, text, detail.answer_length, has_fields=self._schema is not None)

    def _add_history(self, panel: Panel, changes: RowChanges, detail: Detail) -> HistoryPanel:
        """Add a row's changes to the panel of its answer, with one copy of each text that they name."""
        entries = [entry for entry in changes.entries if detail.has_all_periods or entry.run >= self._first_recent_run]
        history = HistoryPanel(**structs.asdict(panel))
        versions: dict[int, int | None] = {changes.answer: 0, 0: None}
        attempts = sorted({attempt for entry in entries for attempt in (entry.before, entry.after)} - versions.keys())
        versions_by_text = {self._load_text(changes.answer): 0} if attempts and changes.answer else {}
        for attempt in attempts:
            text = self._load_text(attempt)
            if text is None or text not in versions_by_text:
                history.earlier.append(self._build_panel("", "(pruned)" if text is None else text, detail))
                versions_by_text[text] = len(history.earlier)
            versions[attempt] = versions_by_text[text]
        history.changes = [TextChange(entry.run, versions[entry.before], versions[entry.after]) for entry in entries]
        return history

    def _load_text(self, attempt: int) -> str | None:
        text = self._session.journal.attempt(attempt).text
        return self._schema.parse_answer(text).text if self._schema and text else text


def select_input_columns(columns: dict[str, InputColumn], detail: Detail) -> dict[str, InputColumn]:
    """Return the columns that are shown at this level of detail, with the needed ones first."""
    ordered = sorted(columns.items(), key=lambda item: not item[1].is_needed)
    return {name: column for name, column in ordered if column.is_needed or detail.unused_input_length}


def add_inputs(
    card: Card, cells: Json, variants: dict[str, list[str]], columns: dict[str, InputColumn], detail: Detail
) -> None:
    """Give a card its input cells. A group's cell has the first value, and the other rows' values follow it."""
    for name, column in columns.items():
        max_length = detail.input_length if column.is_needed else detail.unused_input_length
        shown = {name: cells[name]}
        if name in variants:
            first = format_value(cells[name])
            shown[f"{name} (other rows)"] = ", ".join(value for value in variants[name] if value != first)
        card.inputs += format_inputs(shown, max_length)
    card.names = [value for values in variants.values() for value in values]


def classify_row(error_code: str | None, has_changed: bool) -> RowGroup:
    if error_code:
        return RowGroup.FAILED
    return RowGroup.CHANGED if has_changed else RowGroup.OTHER


def list_tags(row: Json) -> list[str]:
    tags = [f"failed: {truncate(row['error_code'], 80)}" if row["error_code"] else row["status"]]
    if row.get("review"):
        tags.append(row["review"])
    if row["stale"]:
        tags.append("stale")
    return tags
