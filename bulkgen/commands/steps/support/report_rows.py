"""The report's rows for a job with steps: a card for each joined row, with its steps in order."""

from collections.abc import Iterator, Sequence

from bulkgen.commands.reporting.rows import (
    CardBuilder,
    InputColumn,
    RowGroup,
    add_cards,
    add_inputs,
    begin_rows,
    classify_row,
    list_tags,
    select_input_columns,
)
from bulkgen.commands.steps.runs import list_step_runs
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.io.arrow import python_rows
from bulkgen.output.joined import JoinedChunk, JoinedRows
from bulkgen.output.joined_results import StepRow
from bulkgen.output.pages.cards import Card, Panel, truncate
from bulkgen.output.pages.report import Detail, Period, ReportRows
from bulkgen.records import Json
from bulkgen.state.output_rows import RowChanges
from bulkgen.text import format_count


def select_joined_rows(sessions: StepSessions, joined: JoinedRows) -> ReportRows:
    rows = begin_rows(list_step_runs(sessions))
    builder = _JoinedCardBuilder(sessions, joined, rows.periods)
    rows.statuses.update(joined.counts.statuses)
    add_cards(rows, builder)
    return rows


class _JoinedCardBuilder:
    """Turns the joined rows into cards, with the panels that each step's own report would show."""

    def __init__(self, sessions: StepSessions, rows: JoinedRows, periods: Sequence[Period]) -> None:
        self._sessions = sessions
        self._rows = rows
        self._builders = {
            name: CardBuilder(session, session.manifest, periods)
            for name, session in sessions.steps.items()
            if session.manifest
        }
        columns = [item for builder in self._builders.values() for item in builder.input_columns.items()]
        needed = {name for name, column in columns if column.is_needed}
        self._input_columns = {
            name: InputColumn(rows.input_columns[name], name in needed)
            for name, _ in columns
            if name in rows.input_columns
        }
        # Joining is slow, so one pass notes each row's group. Later passes end at the last row that they need.
        self._groups = bytearray(
            classify_row(error_code, any(self._builders[name].is_recent(changes[name]) for name in changes)).value
            for chunk in rows.chunks()
            for error_code, changes in zip(
                chunk.table["error_code"].to_pylist(), self._find_changes(chunk), strict=True
            )
        )

    def build_cards(self, group: RowGroup, detail: Detail) -> Iterator[Card]:
        inputs = select_input_columns(self._input_columns, detail)
        columns = ["id", "status", "stale", "error_code", *(column.output_name for column in inputs.values())]
        chunks = self._rows.chunks()
        start = 0
        while self._groups.find(group.value, start) >= 0 and (chunk := next(chunks, None)):
            groups = self._groups[start : start + chunk.table.num_rows]
            if indexes := [index for index, value in enumerate(groups) if value == group.value]:
                changes = self._find_changes(chunk)
                for index, cells in zip(indexes, python_rows(chunk.table.select(columns).take(indexes)), strict=True):
                    row = dict(zip(columns, cells, strict=True))
                    results = zip(self._rows.step_names, chunk.steps[index], strict=True)
                    steps = {name: step for name, step in results if step}
                    yield self._build_card(start + index + 1, row, inputs, steps, changes[index], detail)
            start += chunk.table.num_rows

    def _find_changes(self, chunk: JoinedChunk) -> list[dict[str, RowChanges]]:
        """Return the changes to each of these rows, by step."""
        self._sessions.context.interrupts.raise_if_interrupted()
        changes: list[dict[str, RowChanges]] = [{} for _ in chunk.steps]
        for index, name in enumerate(self._rows.step_names):
            steps = [results[index] for results in chunk.steps]
            if positions := [step.position for step in steps if step]:
                found = self._builders[name].find_changes(min(positions), max(positions) + 1)
                for row_changes, step in zip(changes, steps, strict=True):
                    if step and step.position in found and not step.is_withheld:
                        row_changes[name] = found[step.position]
        return changes

    def _build_card(
        self,
        position: int,
        row: Json,
        columns: dict[str, InputColumn],
        steps: dict[str, StepRow],
        changes: dict[str, RowChanges],
        detail: Detail,
    ) -> Card:
        cells = {name: row[column.output_name] for name, column in columns.items()}
        variants: dict[str, list[str]] = {}
        for name, step in steps.items():
            cells = self._builders[name].filled.original_inputs(step.id, cells)
            variants = variants or self._builders[name].load_variants(step.id)
        panels = [
            panel
            for name in self._rows.step_names
            for panel in self._build_panels(name, steps.get(name), changes.get(name), detail)
        ]
        step_cells = [step.cells or {} for step in steps.values()]
        tags = list_tags(row)
        tags += dict.fromkeys(review for cells in step_cells if (review := cells.get("review")))
        tokens = sum(cells["total_tokens"] or 0 for cells in step_cells)
        card = Card(position, truncate(row["id"], 200), [], panels, tags)
        card.note = format_count(tokens, "token") if tokens else ""
        add_inputs(card, cells, variants, columns, detail)
        return card

    def _build_panels(self, name: str, step: StepRow | None, changes: RowChanges | None, detail: Detail) -> list[Panel]:
        """Return a step's panels, with its name and any status but ok in their titles."""
        status = step.status if step else "pending"
        if not (step and step.cells) or step.is_withheld:
            return [Panel(f"{name} ({status})", step=name)]
        panels = self._builders[name].build_panels(step.cells | {"stale": step.stale}, changes, detail)
        for panel in panels:
            panel.step = name
            panel.title = f"{name}: {panel.title.lower()}" if panel.title else name
        if status != "ok":
            panels[0].title += f" ({status})"
        return panels
