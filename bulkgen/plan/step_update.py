"""Works out what a later step's output becomes with the texts that the earlier steps publish now.

This reads the step's own output in place of the job's input, which may be newer, broken or gone.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from bulkgen.io.arrow import python_rows
from bulkgen.io.cells import format_value
from bulkgen.output.parquet import InputColumnsReader
from bulkgen.output.restore import read_scanned_rows
from bulkgen.output.step_texts import StepColumn, StepText, earlier_id, join_sources, read_step_texts
from bulkgen.records import NO_SOURCE, Manifest, ScannedRow, Shape, UsedStep, digest
from bulkgen.state.journal import Journal
from bulkgen.state.step_sources import StepSources
from bulkgen.state.temp_tables import KeyedRecords
from bulkgen.validation.schema import Schema

_encode_text = msgspec.msgpack.Encoder().encode
_decode_text = msgspec.msgpack.Decoder(StepText | None).decode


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


class UpdatedOutput:
    """The rows of a later step's output, with the texts in the `earlier` outputs. It serves as `InputColumns`."""

    def __init__(self, output: StepOutputFile, earlier: Mapping[str, StepOutputFile], scratch: Journal) -> None:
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

    def tables(self) -> Iterator[Any]:
        return (chunk.inputs for chunk in self.chunks())

    def chunks(self) -> Iterator[UpdatedChunk]:
        scanned_rows = read_scanned_rows(*self._output)
        for inputs in self._inputs.tables():
            rows = [next(scanned_rows) for _ in range(inputs.num_rows)]
            dimensions = list(python_rows(inputs.select(self._dimensions))) if self._dimensions else [()] * len(rows)
            found: dict[str, list[_Found]] = {}
            old_cells = {name: inputs[name].to_pylist() for name in self._finders}
            updated = inputs
            for name, finder in self._finders.items():
                found[name] = list(map(finder.find, rows, dimensions, old_cells[name]))
                cells = pa.array([result.cell for result in found[name]], finder.column.type)
                updated = updated.set_column(inputs.column_names.index(name), name, cells)
            needed = [name for name in self._needed_steps if name in found]
            sources = [
                self._join([found[name][index] for name in needed], [old_cells[name][index] for name in needed])
                for index in range(len(rows))
            ]
            yield UpdatedChunk(rows, sources, updated)

    def _join(self, found: list[_Found], old_cells: list[Any]) -> StepSources | None:
        texts = [result.source for result in found if result.source]
        if texts and len(texts) == len(self._needed_steps):
            return StepSources(*join_sources(texts), is_skipped=any(text and text.is_skipped for _, text in texts))
        # Without all its earlier rows, a row has no new source. Its text stays while those that it shows are published.
        return None if [result.cell for result in found] == old_cells else StepSources(NO_SOURCE)


class _TextFinder:
    """Finds one earlier step's text for the rows of a later step's output."""

    def __init__(self, step: UsedStep, output: StepOutputFile, later: Manifest, scratch: Journal) -> None:
        self._output = output
        self._scratch = scratch
        self._suffix_count = step.suffix_count
        self._has_ids = later.has_ids
        self._has_same_ids = _has_same_ids(output.manifest, later, step.suffix_count)
        template = output.manifest.request_templates.get(output.manifest.last_run.request_template or "")
        self.column = StepColumn(Schema(template.schema) if template and template.schema else None)

    def find(self, row: ScannedRow, dimension_values: tuple[Any, ...], old_cell: Any) -> _Found:
        row_id = earlier_id(row.id, dimension_values, self._suffix_count)
        record = self._texts_by_id.find(row_id) if self._has_same_ids else None
        if record is None:
            is_published = old_cell is not None and self._published_cells.find(_hash_cell(old_cell)) is not None
            return _Found(None, old_cell if is_published else None)
        text = _decode_text(record)
        cell = self.column.cell(text.text) if text else None
        return _Found((row_id if self._has_ids else "", None if cell is None else text), cell)

    @cached_property
    def _texts_by_id(self) -> KeyedRecords:
        texts = read_step_texts(*self._output)
        return KeyedRecords(self._scratch, ((row_id, _encode_text(text)) for row_id, text in texts))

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


def _hash_cell(cell: Any) -> str:
    return digest(format_value(cell))
