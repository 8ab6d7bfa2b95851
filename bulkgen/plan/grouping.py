"""Implements `group`, which merges the input rows that have the same value into one, at the position of the first.

This module also restores the original values of cells that `fill` has written. That has to follow grouping, because
filled cells are recorded by group.
"""

import heapq
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct

from bulkgen.errors import JobError, RowError
from bulkgen.io.arrow import storable_values
from bulkgen.io.cells import format_value, normalize_value
from bulkgen.io.chunks import MAX_ROW_BYTES, DictChunk, ReadNotes, RowChunk
from bulkgen.io.columns import ColumnFinder, RowView
from bulkgen.prompts.render import RenderContext
from bulkgen.records import InputEnding, Json, digest
from bulkgen.state.filled import FilledCells, follow_moved_rows, update_filled_cell, with_original_values
from bulkgen.state.temp_tables import Grouper
from bulkgen.text import encode_json

if TYPE_CHECKING:
    from bulkgen.prompts.templates import Template

# The guard compares the sizes of this many groups at the end of the input.
MAX_FINAL_GROUPS = 500


class RowCells(Struct, gc=False):
    """A row's cells as prompts see them, and as they go into the output. The two are one object unless they differ."""

    prompt_cells: Json
    output_cells: Json


class InputGroup(Struct, gc=False):
    """The input rows that have the same `group` value. Before grouping, or without it, a group has one member."""

    # The line of the first member, and its number among the input's rows, counting from 1.
    line: int
    number: int
    members: list[RowCells]
    problem: str = ""
    # The value of `group`. It is None before grouping, and empty for a row that could not be grouped.
    key: str | None = None
    # The number of the last member. It is set by grouping.
    last_number: int = 0


class GroupRows(NamedTuple):
    """The value of a template's `rows` variable, before its cells are converted."""

    rows: list[Json]


class Expression:
    """A setting that is either the name of a column or a Jinja expression."""

    def __init__(self, key: str, text: str, context: RenderContext) -> None:
        self.key = key
        self.text = text
        self._column_finder = ColumnFinder([text])
        self._is_column = False
        try:
            self.template: Template | None = context.compile(key, text, is_expression=True)
        except JobError:  # A column name such as "Product ID" is not a valid expression.
            self.template = None

    @property
    def names(self) -> tuple[str, ...]:
        """Every column name that the setting might refer to."""
        return self.text, *(self.template.finder.names if self.template else ())

    @property
    def finder(self) -> ColumnFinder:
        """The finder for the columns that the setting needs."""
        return self.template.finder if self.template and not self._is_column else self._column_finder

    def evaluate(self, row: Json) -> Any:
        """Return the setting's value for a row, or raise RowError. A column's value is returned without conversion."""
        if self.text in row:
            self._is_column = True
            return row[self.text]
        if self.template and not self._is_column:
            return self.template.evaluate_or_none(row)
        return row.get(self._column_finder.resolve(row).get(self.text, self.text))


def split_chunk(chunk: RowChunk, first_number: int) -> Iterator[InputGroup]:
    """Yield a group with one member for each row of the chunk."""
    output_rows = chunk.rows
    if chunk.table is not None:
        cells_by_row = zip(*map(storable_values, chunk.table.columns), strict=True)
        # A table without columns gives no tuples at all.
        output_rows = [dict(zip(chunk.column_names, cells, strict=True)) for cells in cells_by_row] or output_rows
    rows = zip(chunk.line_numbers, chunk.rows, output_rows, strict=True)
    for number, (line, prompt_cells, output_cells) in enumerate(rows, first_number):
        yield InputGroup(line, number, [RowCells(prompt_cells, output_cells)], chunk.problems.get(line, ""))


def merge_groups(groups: Iterable[InputGroup], group_by: Expression, grouper: Grouper) -> Iterator[InputGroup]:
    """Merge the groups that have the same key. They pass through a temporary table, so that memory stays bounded."""
    grouper.add(_to_record(group, group_by) for group in groups)
    for records in grouper.groups():
        first_record = next(records)
        merged = pickle.loads(first_record)
        merged.last_number = merged.number
        size = len(first_record)
        for record in records:
            size += len(record)
            if size > MAX_ROW_BYTES:
                merged.problem = f"its group is above the limit of {MAX_ROW_BYTES >> 20} MB for one row"
                break
            member = pickle.loads(record)
            merged.members += member.members
            merged.last_number = member.number
            if member.problem and not merged.problem:
                merged.line = member.line
                merged.problem = member.problem
        yield merged


def note_ending(groups: Iterable[InputGroup], notes: ReadNotes) -> Iterator[InputGroup]:
    """Yield the merged groups, and then record in `notes` how the input ends."""
    final_groups: list[tuple[int, str, int]] = []
    last_number = 0
    last_cells: Json = {}
    for group in groups:
        if group.key:
            push = heapq.heappush if len(final_groups) < MAX_FINAL_GROUPS else heapq.heappushpop
            push(final_groups, (group.last_number, group.key, len(group.members)))
        if group.last_number > last_number:
            last_number = group.last_number
            last_cells = group.members[-1].prompt_cells
        yield group
    sizes = {hash_group_key(key): size for _, key, size in sorted(final_groups, reverse=True)}
    notes.ending = InputEnding(digest(format_value(last_cells)), sizes, bool(notes.final_cells))


def hash_group_key(key: str) -> str:
    return digest(key)[:10]


def group_key(group_by: Expression, row: Json) -> str:
    """Return the key of the row's group. Raise RowError if the value is blank, a list or an object."""
    value = group_by.evaluate(row)
    if isinstance(value, list | Mapping):
        raise RowError(f"its group, {group_by.text}, is a list or an object, and not one value")
    text = format_value(value)
    if not text.strip():
        raise RowError(f"its group, {group_by.text}, is blank")
    return str(text)


def merge_members(members: list[RowCells]) -> RowCells:
    """Combine the members of a group into one row, in which each column has its first value that is not blank."""
    if len(members) == 1:
        return members[0]
    prompt_cells: Json = {}
    output_cells: Json = {}
    names_with_value: set[str] = set()
    for member in members:
        for name, value in member.prompt_cells.items():
            if name in names_with_value:
                continue
            if not _is_blank(value):
                names_with_value.add(name)
            elif name in prompt_cells:
                continue
            prompt_cells[name] = value
            output_cells[name] = member.output_cells.get(name)
    return RowCells(prompt_cells, output_cells)


def with_group_support(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap a function that converts cells for templates, so that it also converts the `rows` variable."""

    def convert_value(value: Any) -> Any:
        return [RowView(row, convert) for row in value.rows] if type(value) is GroupRows else convert(value)

    return convert_value


class OriginalValueRestorer:
    """Shows prompts the original value of any input cell that holds a text written by `fill`.

    Once a filled file has been imported, the next input contains the generated text. That must not count as a change.
    The restorer also records what each filled cell holds now, so that a later edit in the shop is recognised as one.
    """

    def __init__(self, filled: FilledCells, get_id: Callable[[Json], str]) -> None:
        self._filled = filled
        self._get_id = get_id

    def restore_chunk(self, chunk: RowChunk) -> RowChunk:
        """Return a chunk with the original values, for a job that does not reshape its rows."""
        return OriginalValuesChunk(chunk, [self._restore_rows(self._get_id(row), [row])[0] for row in chunk.rows])

    def restore_group(self, group: InputGroup) -> InputGroup:
        """Give the group's members their original values, and return the same group."""
        rows = [member.prompt_cells for member in group.members]
        base_id = self._get_id(rows[0]) if group.key is None else group.key
        for member, restored in zip(group.members, self._restore_rows(base_id, rows), strict=True):
            member.prompt_cells = restored
        return group

    def _restore_rows(self, base_id: str, rows: list[Json]) -> list[Json]:
        """Return the rows of one id or group with their original values, and record what their filled cells hold."""
        cells_by_key = self._filled.for_base_id(base_id)
        all_cells = [cell for cells in cells_by_key.values() for cell in cells]
        records_before = {key: encode_json(cells) for key, cells in cells_by_key.items()}
        if len(rows) > 1:
            for cells in cells_by_key.values():
                follow_moved_rows(cells, rows)
        restored = [with_original_values(row, index, all_cells) for index, row in enumerate(rows)]
        for key, cells in cells_by_key.items():
            for cell in cells:
                if not cell.is_in_other_file and cell.index < len(rows) and cell.column in rows[cell.index]:
                    update_filled_cell(all_cells, cell, rows[cell.index][cell.column])
            if encode_json(cells) != records_before[key]:
                self._filled.stage(key, base_id, cells)
        return restored


class OriginalValuesChunk(DictChunk):
    """A chunk that gives prompts the original values of filled cells, and gives the output the values as read."""

    def __init__(self, chunk: RowChunk, rows: list[Json]) -> None:
        super().__init__(chunk.line_numbers, rows, chunk.problems)
        self._input_chunk = chunk

    @property
    def for_output(self) -> RowChunk:
        return self._input_chunk


def _to_record(group: InputGroup, group_by: Expression) -> tuple[int, str | None, bytes]:
    """Set the key of a group with one member, and return its record for the `Grouper`.

    A row that could be read only in part stays in its group, which then fails, because it would otherwise be written
    without that row. A row without a usable key gets an empty one, and stays separate.
    """
    try:
        group.key = group_key(group_by, group.members[0].prompt_cells)
    except RowError as error:
        group.key = ""
        group.problem = group.problem or str(error)
    return group.number, group.key or None, pickle.dumps(group)


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else normalize_value(value) in (None, [], {})
