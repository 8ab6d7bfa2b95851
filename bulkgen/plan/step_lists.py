"""Gives a later step's output the rows that `[each]` makes of an earlier step's new text, without the input.

A list is computed from the cells that the output holds. An input row keeps its rows if that is not possible, and the
next run then corrects them.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
from msgspec import structs

from bulkgen.cancellation import never_cancelled
from bulkgen.config.settings import JobConfig
from bulkgen.io.cells import convert_cell, convert_value
from bulkgen.output.step_texts import earlier_id
from bulkgen.plan.grouping import RowCells
from bulkgen.plan.reshape import GROUP_ROWS, Dimensions, job_shape
from bulkgen.plan.step_rows import StepString, with_step_support
from bulkgen.plan.step_stages import PartialRow, Stage, build_stages
from bulkgen.prompts.files import TemplateFiles
from bulkgen.prompts.render import RenderContext
from bulkgen.records import INVALID, NO_SOURCE, SKIPPED, Json, Manifest, RequestTemplate, ScannedRow

# These are consecutive rows of an output, and a table of their input columns.
OutputChunk = tuple[list[ScannedRow], Any]


class EarlierTexts(Protocol):
    """The texts that the earlier steps publish now."""

    def find_value(self, step: str, row_id: str) -> Any:
        """Return what a template sees of a step's text. Raise LookupError if the step has no row with this id."""

    def find_changed_rows(self, rows: list[ScannedRow], inputs: Any) -> list[bool]:
        """Return, for each row, whether an earlier text differs from the output's copy of it."""


class StepLists:
    """The `[each]` of a step and of the steps before it, from the first list that is computed from a step's text."""

    def __init__(self, stages: list[Stage], first: int, manifest: Manifest) -> None:
        self._earlier_stages = stages[:first]
        self._stages = stages[first:]
        self._needed_steps = {name for stage in stages for name in stage.needed_steps}
        self._all_names = [name for stage in stages for name in stage.dimensions.names]
        self._names = [name for stage in self._stages for name in stage.dimensions.names]
        self._max_tokens = manifest.request_templates[manifest.last_run.request_template or ""].max_tokens

    @classmethod
    def load(cls, config: JobConfig, manifest: Manifest) -> "StepLists | None":
        """Return None if no list uses a step, or if the output's rows cannot be made again from their own cells."""
        last_run = manifest.last_run
        if config.step is None or not manifest.has_ids or job_shape(config) != last_run.shape:
            return None
        template = manifest.last_request_template or RequestTemplate()
        context = RenderContext(
            with_step_support(convert_cell if last_run.has_text_cells else convert_value),
            lambda _: {},
            never_cancelled,
            (),
            TemplateFiles(template, Path(config.files.folder)),
        )
        stages = build_stages(config.step, Dimensions(config.reading.dimensions, context), context)
        expressions = (expression for stage in stages for expression in stage.dimensions.expressions.values())
        if config.reading.group and any(GROUP_ROWS in expression.names for expression in expressions):
            return None
        first = next((index for index, stage in enumerate(stages) if stage.needed_steps), None)
        return None if first is None else cls(stages, first, manifest)

    def apply(self, chunks: Iterable[OutputChunk], texts: EarlierTexts) -> Iterator[OutputChunk]:
        """Yield the rows that the lists make now. A row that stays is unchanged, apart from its position."""
        position = 0
        for rows, inputs, parent_ids in self._keep_siblings_together(chunks):
            new_rows: list[ScannedRow] = []
            indexes: list[int] = []
            new_values: dict[str, list[Any]] = {name: [] for name in self._names}
            cells = inputs.to_pylist()
            has_changed = texts.find_changed_rows(rows, inputs)
            for parent_id, group in groupby(range(len(rows)), parent_ids.__getitem__):
                siblings = list(group)
                old_indexes = {rows[index].id: index for index in siblings}
                expanded = None
                if any(has_changed[index] for index in siblings) and all(rows[index].key for index in siblings):
                    expanded = self._expand(parent_id, cells[siblings[0]], inputs.schema, texts)
                if expanded is None:
                    pairs = [(rows[index], index, cells[index]) for index in siblings]
                else:
                    is_skipped = all(self._is_left_out(rows[index], cells[index]) for index in siblings)
                    pairs = [
                        (rows[old_indexes[row_id]], old_indexes[row_id], new.cells.prompt_cells)
                        if row_id in old_indexes and not new.has_stopped
                        else (self._create_row(row_id, new, is_skipped=is_skipped), siblings[0], new.cells.prompt_cells)
                        for row_id, new in expanded.items()
                    ]
                for row, index, values in pairs:
                    position += 1
                    new_rows.append(structs.replace(row, position=position))
                    indexes.append(index)
                    for name in self._names:
                        new_values[name].append(values[name])
            table = inputs.take(indexes)
            for name, column in new_values.items():
                table = table.set_column(table.column_names.index(name), name, pa.array(column, table[name].type))
            yield new_rows, table

    def _keep_siblings_together(
        self, chunks: Iterable[OutputChunk]
    ) -> Iterator[tuple[list[ScannedRow], Any, list[str]]]:
        """Yield chunks that end between two input rows, with the id that each row has before the first stage."""
        suffix_count = len(self._all_names) - len(self._names)
        rows: list[ScannedRow] = []
        parent_ids: list[str] = []
        table = None
        for new_rows, inputs in chunks:
            values = zip(*(inputs[name].to_pylist() for name in self._all_names), strict=True)
            parent_ids += [earlier_id(row.id, own, suffix_count) for row, own in zip(new_rows, values, strict=True)]
            rows += new_rows
            table = inputs if table is None else pa.concat_tables([table, inputs])
            end = len(rows)
            while end and parent_ids[end - 1] == parent_ids[-1]:
                end -= 1
            if end:
                yield rows[:end], table.slice(0, end), parent_ids[:end]
                del rows[:end], parent_ids[:end]
                table = table.slice(end)
        if rows:
            yield rows, table, parent_ids

    def _expand(self, parent_id: str, cells: Json, schema: Any, texts: EarlierTexts) -> dict[str, PartialRow] | None:
        """Return what one row becomes, by id, or None if that cannot be worked out or does not fit the columns."""
        earlier_values = [cells[name] for stage in self._earlier_stages for name in stage.dimensions.names]
        if None in earlier_values:
            return None
        try:
            cells = {name: value for name, value in cells.items() if name not in self._names}
            suffix_count = 0
            for stage in self._earlier_stages:
                suffix_count += len(stage.dimensions.names)
                cells |= self._find_text(stage, earlier_id(parent_id, earlier_values, suffix_count), texts)
            rows = [PartialRow(RowCells(cells, {}))]
            for stage in self._stages:
                rows = stage.multiply(rows)
                for row in rows:
                    row.cells.prompt_cells.update(self._find_text(stage, parent_id + row.id_suffix, texts))
            for name in self._names:
                values = [row.cells.prompt_cells[name] for row in rows]
                if pa.array(values, schema.field(name).type).to_pylist() != values:
                    return None
        except (LookupError, TypeError, OverflowError, pa.ArrowException):
            return None
        return {parent_id + row.id_suffix: row for row in rows}

    def _find_text(self, stage: Stage, row_id: str, texts: EarlierTexts) -> Json:
        if stage.step is None or stage.step not in self._needed_steps:
            return {}
        value = texts.find_value(stage.step, row_id)
        return {stage.step: StepString(value) if type(value) is str else value}

    def _is_left_out(self, row: ScannedRow, cells: Json) -> bool:
        """Return whether `where` skips a row, as opposed to an empty list."""
        return row.exclusion == SKIPPED and (row.source == NO_SOURCE or cells[self._names[-1]] is not None)

    def _create_row(self, row_id: str, new: PartialRow, *, is_skipped: bool) -> ScannedRow:
        """Return a row without sources. One that stands for an empty list is skipped, and for an invalid one fails."""
        row = ScannedRow(0, row_id, row_id, max_tokens=self._max_tokens)
        if new.problem:
            row.exclusion = INVALID
            row.problem = f"{new.problem}."
        elif is_skipped or (new.has_stopped and not new.lacks_text(self._needed_steps)):
            row.exclusion = SKIPPED
        return row
