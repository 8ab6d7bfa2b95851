"""Builds the rows of a job's later step, from the job's input and the texts of the earlier steps."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from bulkgen.config.settings import ReadConfig, StepConfig
from bulkgen.io.cells import convert_value
from bulkgen.io.chunks import ReadNotes, RowChunk, RowOrigin
from bulkgen.output.step_texts import StepColumn, join_sources
from bulkgen.output.writer import relative_to_output
from bulkgen.plan.earlier_steps import EarlierResults, TextFinder, can_match_ids
from bulkgen.plan.grouping import GroupRows, InputGroup, OriginalValueRestorer, RowCells, merge_members
from bulkgen.plan.reshape import GROUP_ROWS, ReshapedRow, Reshaper, rename_columns
from bulkgen.plan.step_names import StepNames, require_fields
from bulkgen.plan.step_stages import PartialRow, build_stages
from bulkgen.prompts.render import RenderContext
from bulkgen.records import NO_SOURCE, Json, UsedStep
from bulkgen.state.database import open_temporary
from bulkgen.state.journal import Journal
from bulkgen.validation.job_code import load_answer_schema


class StepString(str):
    """An earlier step's text. Unlike a cell of a CSV file, it stays text whatever it spells."""


def with_step_support(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap a function that converts cells for templates, so that it leaves an earlier step's text as text."""

    def convert_cell(value: Any) -> Any:
        return convert_value(str(value)) if type(value) is StepString else convert(value)

    return convert_cell


class StepReshaper(Reshaper):
    """Reshapes rows by stages. Call `select_steps` before `reshape`."""

    def __init__(
        self,
        reading: ReadConfig,
        context: RenderContext,
        journal: Journal,
        restorer: OriginalValueRestorer | None,
        notes: ReadNotes,
        *,
        step: StepConfig,
        results: EarlierResults,
        get_id: Callable[[Json], str],
    ) -> None:
        super().__init__(reading, context, journal, restorer, notes)
        self._reading = reading
        self._earlier = step.earlier
        self._results = results
        self._get_id = get_id
        self._names = StepNames(step)
        self._stages = build_stages(step, self._dimensions, context)
        self.expressions += [item for stage in self._stages[:-1] for item in stage.dimensions.expressions.values()]
        self._manifests = {name: results.manifest(name) for name in self._names.earlier}
        self._finders: dict[str, TextFinder] = {}
        self.columns: dict[str, StepColumn] = {}
        self._has_ids = True
        self._matches_cells = False
        self.needed_steps: list[str] = []
        # The steps that have a column in this step's rows.
        self.visible_steps: list[str] = []

    def select_steps(self, needed: set[str], visible: set[str], *, has_ids: bool) -> None:
        """Choose the earlier steps that a row waits for, and those that it only sees.

        `has_ids` is false if the rows' ids are only the row numbers of an earlier job.
        """
        needed = needed.union(*(stage.needed_steps for stage in self._stages))
        self.needed_steps = [name for name in self._names.earlier if name in needed]
        self.visible_steps = [name for name in self._names.earlier if name in needed | visible]
        self._has_ids = has_ids
        manifests = filter(None, map(self._manifests.get, self.visible_steps))
        self._matches_cells = not all(can_match_ids(manifest, self._reading) for manifest in manifests)
        # The cells that identify a row in one step include the texts that it used from the steps before it.
        self.columns = {
            earlier.name: StepColumn(load_answer_schema(earlier.schema))
            for earlier in self._earlier
            if earlier.name in self.visible_steps or self._matches_cells
        }
        self._column_types = self._describe_columns({})
        require_fields(filter(None, (item.template for item in self._dimensions.expressions.values())), self.columns)

    @property
    def changes_rows(self) -> bool:
        """Whether the rows differ from those that the step would have as a single job."""
        return bool(self.visible_steps or any(earlier.dimensions for earlier in self._earlier))

    def list_used_steps(self, output: str) -> list[UsedStep]:
        """Return what the step, which has this output, stores about each earlier one."""
        used = []
        suffix_count = 0
        for earlier in self._earlier:
            manifest = self._manifests[earlier.name]
            suffix_count += len(earlier.dimensions)
            version = manifest.version if manifest else ""
            location = relative_to_output(earlier.output, output)
            used.append(UsedStep(earlier.name, earlier.name in self.needed_steps, version, suffix_count, location))
        return used

    def reshape(self, chunks: Iterable[RowChunk]) -> Iterator[RowChunk]:
        with open_temporary() as scratch, scratch.transaction():
            for name in self.columns:
                if manifest := self._manifests[name]:
                    self._finders[name] = TextFinder(self._results.paths[name], manifest, self._reading, scratch)
                    self._check_cancelled()
            yield from super().reshape(chunks)

    def _describe_columns(self, input_types: Json) -> Json:
        types = rename_columns(input_types, [GROUP_ROWS] if self._group_by else [])
        for stage in self._stages:
            types = rename_columns(types, stage.dimensions.names)
        return types | {name: self.columns[name].type for name in self.visible_steps}

    def _expand(self, group: InputGroup) -> Iterator[ReshapedRow]:
        merged = merge_members(group.members)
        members = [member.prompt_cells for member in group.members]
        if group.problem and self._group_by and len(members) == 1:
            self._notes.ungrouped_line = self._notes.ungrouped_line or group.line
        cells = merged
        if self._group_by:
            prompt_cells = rename_columns(merged.prompt_cells, [GROUP_ROWS]) | {GROUP_ROWS: GroupRows(members)}
            cells = RowCells(prompt_cells, rename_columns(merged.output_cells, [GROUP_ROWS]))
        base_id = self._get_id(merged.prompt_cells) if group.key is None else group.key

        rows = [PartialRow(cells, cells.prompt_cells if self._matches_cells else {})]
        for stage in self._stages:
            rows = stage.multiply(rows)
            if stage.step and stage.step in self.columns:
                for row in rows:
                    self._add_text(row, stage.step, base_id, group.number)

        input_size = len(pickle.dumps(members))
        for row in rows:
            problem = group.problem or row.problem
            # The id is passed on, because a step's column could be taken for the id's if the two differ only in case.
            origin = RowOrigin(group.number, members, base_id, row.id_suffix)
            origin.source, origin.replaced_sources = join_sources([row.texts[name] for name in self.needed_steps])
            origin.is_empty = row.has_stopped and not problem and origin.source != NO_SOURCE
            if self._has_samples and not row.has_stopped:
                origin.sample = row.cells.prompt_cells["sample"]
            size = input_size
            for name, (_, text) in row.texts.items():
                if text:
                    size += len(text.text)
                    if text.is_skipped and name in self.needed_steps:
                        origin.is_skipped = True
                    if text.is_estimate and name in self.visible_steps:
                        origin.estimated_columns |= self._find_estimated_columns(name)
            origin.problem = row.problem
            yield ReshapedRow(group.line, origin, row.cells, group.problem, size)

    def _find_estimated_columns(self, step: str) -> set[str]:
        """Return the columns that a placeholder for this step's text fills, and note the step's own lists in them."""
        columns = {step}
        for stage in self._stages:
            if step in stage.needed_steps:
                names = [name for name, item in stage.dimensions.expressions.items() if step in item.names]
                columns.update(names)
                if stage.step is None:
                    self._notes.estimates.guessed_lists.update(names)
        return columns

    def _add_text(self, row: PartialRow, step: str, base_id: str, number: int) -> None:
        """Look up an earlier step's text for a row, and add it to the row's cells."""
        row_id = base_id + row.id_suffix if base_id and self._has_ids else ""
        text = None
        if not row.has_stopped:
            finder = self._finders.get(step)
            published = finder.find(row_id, row.key_cells) if finder else None
            text = self._results.replace(step, f"{base_id or number}{row.id_suffix}", published)
        column = self.columns[step]
        value = column.value(text.text) if text else None
        row.texts[step] = (row_id, None if value is None else text)
        cell = column.to_cell(value)
        if self._matches_cells:
            row.key_cells = row.key_cells | {step: cell}
        if step in self.visible_steps:
            prompt_cells = row.cells.prompt_cells | {step: StepString(value) if type(value) is str else value}
            row.cells = RowCells(prompt_cells, row.cells.output_cells | {step: cell})
