"""Works out what a later step's output becomes with the texts that the earlier steps publish now.

This reads the step's own output in place of the job's input, which may be newer, broken or gone.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import pyarrow as pa
from jinja2 import nodes

from bulkgen.io.arrow import python_rows
from bulkgen.io.cells import format_value
from bulkgen.output.parquet import InputColumnsReader
from bulkgen.output.restore import read_scanned_rows
from bulkgen.output.step_texts import (
    StepColumn,
    StepText,
    decode_step_text,
    earlier_id,
    encode_step_text,
    join_sources,
    read_step_texts,
)
from bulkgen.plan.step_lists import OutputChunk, StepLists
from bulkgen.records import NO_SOURCE, Manifest, RequestTemplate, ScannedRow, Shape, UsedStep, digest
from bulkgen.state.journal import Journal
from bulkgen.state.step_sources import StepSources
from bulkgen.state.temp_tables import KeyedRecords
from bulkgen.validation.schema import Schema


class StepOutputFile(NamedTuple):
    path: Path
    manifest: Manifest


class UpdatedChunk(NamedTuple):
    """Some consecutive rows of the later step's output."""

    rows: list[ScannedRow]
    # For each row, this has its new sources, or None if it keeps those that it has.
    sources: list[StepSources | None]
    # This has the input's columns, with the new copies of the earlier texts.
    inputs: Any


class _Found(NamedTuple):
    """What an earlier step has for one row."""

    # The earlier row's id and text. This is None if the row cannot be told from the others, or has left that step.
    source: tuple[str, StepText | None] | None
    cell: Any
    # Whether the cell differs from the output's copy, and whether it does in what the later step's request prints.
    is_new: bool
    changes_request: bool


class UpdatedOutput:
    """The rows of a later step's output, with the texts in the `earlier` outputs.

    It serves as `InputColumns` and as `EarlierTexts`.
    """

    def __init__(
        self, output: StepOutputFile, earlier: Mapping[str, StepOutputFile], lists: StepLists | None, scratch: Journal
    ) -> None:
        self._output = output
        last_run = output.manifest.last_run
        self._dimensions = (last_run.shape or Shape()).each
        self._needed_steps = last_run.needed_steps
        self._finders = {
            step.name: _TextFinder(step, earlier[step.name], output.manifest, scratch)
            for step in last_run.earlier_steps
            if step.name in earlier
        }
        self._inputs = InputColumnsReader(*output)
        self.schema = pa.schema(
            field.with_type(self._finders[field.name].column.type) if field.name in self._finders else field
            for field in self._inputs.schema
        )

        self._lists = lists if lists and self._has_other_ids(lists) else None

    @property
    def has_other_rows(self) -> bool:
        """Whether a list that is computed from an earlier text has gained or lost a row."""
        return self._lists is not None

    def tables(self) -> Iterator[Any]:
        return (chunk.inputs for chunk in self.chunks())

    def chunks(self) -> Iterator[UpdatedChunk]:
        for rows, inputs in self._lists.apply(self._read(), self) if self._lists else self._read():
            found = self._find_all(rows, inputs)
            updated = inputs
            for name, results in found.items():
                cells = pa.array([result.cell for result in results], self._finders[name].column.type)
                updated = updated.set_column(inputs.column_names.index(name), name, cells)
            needed = [found[name] for name in self._needed_steps if name in found]
            sources = [self._join(row, [results[index] for results in needed]) for index, row in enumerate(rows)]
            yield UpdatedChunk(rows, sources, updated)

    def find_value(self, step: str, row_id: str) -> Any:
        finder = self._finders[step]
        text = finder.find_text(row_id)
        return finder.column.value(text.text) if text else None

    def find_changed_rows(self, rows: list[ScannedRow], inputs: Any) -> list[bool]:
        by_row = zip(*self._find_all(rows, inputs).values(), strict=True)
        return [any(result.is_new for result in results) for results in by_row]

    def _read(self) -> Iterator[OutputChunk]:
        scanned_rows = read_scanned_rows(*self._output)
        for inputs in self._inputs.tables():
            yield [next(scanned_rows) for _ in range(inputs.num_rows)], inputs

    def _has_other_ids(self, lists: StepLists) -> bool:
        old_ids = (row.id for row in read_scanned_rows(*self._output))
        new_ids = (row.id for rows, _ in lists.apply(self._read(), self) for row in rows)
        return any(old != new for old, new in zip_longest(old_ids, new_ids))

    def _find_all(self, rows: list[ScannedRow], inputs: Any) -> dict[str, list[_Found]]:
        dimensions = python_rows(inputs.select(self._dimensions)) if self._dimensions else [()] * len(rows)
        return {
            name: list(map(finder.find, rows, dimensions, inputs[name].to_pylist()))
            for name, finder in self._finders.items()
        }

    def _join(self, row: ScannedRow, found: list[_Found]) -> StepSources | None:
        texts = [result.source for result in found if result.source]
        if not texts or len(texts) < len(self._needed_steps):
            # Without all its earlier rows, a row has no new source. It stays while the texts that it shows do.
            return StepSources(NO_SOURCE) if not row.source or any(result.is_new for result in found) else None
        has_same_request = row.hash and row.source != NO_SOURCE and not any(result.changes_request for result in found)
        return StepSources(
            *join_sources(texts),
            is_skipped=any(text and text.is_skipped for _, text in texts),
            equivalent_source=row.source if has_same_request else "",
        )


class _TextFinder:
    """Finds one earlier step's text for the rows of a later step's output."""

    def __init__(self, step: UsedStep, output: StepOutputFile, later: Manifest, scratch: Journal) -> None:
        self._output = output
        self._scratch = scratch
        self._suffix_count = step.suffix_count
        self._has_ids = later.has_ids
        self._has_same_ids = _has_same_ids(output.manifest, later, step.suffix_count)
        template = output.manifest.last_request_template
        self.column = StepColumn(Schema(template.schema) if template and template.schema else None)
        later_template = later.last_request_template or RequestTemplate()
        self._printed_fields = _find_used_fields(later_template, step.name, self.column.type)

    def find(self, row: ScannedRow, dimension_values: tuple[Any, ...], old_cell: Any) -> _Found:
        row_id = earlier_id(row.id, dimension_values, self._suffix_count)
        try:
            text = self.find_text(row_id)
        except LookupError:
            is_gone = old_cell is not None and self._published_cells.find(_hash_cell(old_cell)) is None
            return _Found(None, None if is_gone else old_cell, is_gone, is_gone)
        cell = self.column.cell(text.text) if text else None
        is_new = cell != old_cell
        changes_request = is_new
        if is_new and cell and type(old_cell) is type(cell) and self._printed_fields is not None:
            changes_request = any(cell[name] != old_cell.get(name) for name in self._printed_fields)
        return _Found((row_id if self._has_ids else "", None if cell is None else text), cell, is_new, changes_request)

    def find_text(self, row_id: str) -> StepText | None:
        """Return the text of the earlier step's row with this id. Raise LookupError if the step has no such row."""
        record = self._texts_by_id.find(row_id) if self._has_same_ids else None
        if record is None:
            raise LookupError(row_id)
        text: StepText | None = decode_step_text(record)
        return text

    @cached_property
    def _texts_by_id(self) -> KeyedRecords:
        texts = read_step_texts(*self._output)
        return KeyedRecords(self._scratch, ((row_id, encode_step_text(text)) for row_id, text in texts))

    @cached_property
    def _published_cells(self) -> KeyedRecords:
        cells = (self.column.cell(text.text) for _, text in read_step_texts(*self._output) if text)
        return KeyedRecords(self._scratch, ((_hash_cell(cell), b"") for cell in cells))


def _has_same_ids(earlier: Manifest, later: Manifest, suffix_count: int) -> bool:
    """Return whether an id means the same row in both outputs. A run may have been stopped between the two steps."""
    first = earlier.last_run.shape or Shape()
    second = later.last_run.shape or Shape()
    if (first.id, first.group, first.each) != (second.id, second.group, second.each[:suffix_count]):
        return False
    return (earlier.has_ids and later.has_ids) or earlier.last_run.input_digest == later.last_run.input_digest


def _find_used_fields(template: RequestTemplate, step: str, cell_type: Any) -> set[str] | None:
    """Return the fields of an earlier step's text that requests are made from, or None if they may use all of it."""
    texts = [template.prompt, template.system, *template.images, *template.files.values()]
    texts += [message["content"] for message in template.messages]
    declared = {field.name for field in cell_type} if pa.types.is_struct(cell_type) else set()
    fields = set()
    for text in filter(None, texts):
        try:
            tree = jinja2.Environment().parse(text)
        except jinja2.TemplateSyntaxError:
            return None
        attributes = {id(node.node): node.attr for node in tree.find_all(nodes.Getattr)}
        for name in tree.find_all(nodes.Name):
            if name.name == "row" or (name.name == step and attributes.get(id(name)) not in declared):
                return None
            if name.name == step:
                fields.add(attributes[id(name)])
    return fields if template.prompt or (template.messages and template.messages[-1]["role"] == "user") else None


def _hash_cell(cell: Any) -> str:
    return digest(format_value(cell))
