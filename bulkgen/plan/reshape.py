"""Turns input rows into output rows by applying `group`, `[each]` and `samples`.

`group` merges several input rows into one. `[each]` and `samples` then expand that row into one row for each
combination of their values. These settings make up a job's shape. When the shape changes, `PreviousIds` finds the ids
that a new row's input rows had before, so that the new row can take over their answers.
"""

import math
import pickle
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, product
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct

from bulkgen.config.settings import MAX_COMBINATIONS, JobConfig, ReadConfig
from bulkgen.errors import RowError
from bulkgen.io.cells import format_value, normalize_value, to_json_value
from bulkgen.io.chunks import DictChunk, ReadNotes, RowChunk, RowOrigin, chunk_by_size
from bulkgen.io.columns import ColumnFinder, RowView, make_unique_names
from bulkgen.io.json_files import load_json_cell
from bulkgen.plan.grouping import (
    Expression,
    GroupRows,
    InputGroup,
    OriginalValueRestorer,
    RowCells,
    group_key,
    merge_groups,
    merge_members,
    note_ending,
    split_chunk,
)
from bulkgen.plan.variants import note_variants
from bulkgen.prompts.render import RenderContext
from bulkgen.records import Json, Shape, digest
from bulkgen.state.journal import Journal
from bulkgen.state.temp_tables import Grouper
from bulkgen.text import make_json_safe, shorten

# The template variable that holds the rows of a group.
GROUP_ROWS = "rows"
# In an id, a value of `each` that is longer than this is replaced by the first digits of its hash.
MAX_ID_PART_LENGTH = 40
HASH_DIGITS = 10
# When a list repeats a value, the ids of the repeats end with this separator and a number.
REPEAT_SEPARATOR = "~"
# When the previous id column is not known, any cell up to this length may have been the id.
MAX_ID_LENGTH = 200


class ReshapedRow(Struct, gc=False):
    """One row of the output, after `group` and `each`."""

    line: int
    origin: RowOrigin
    cells: RowCells
    problem: str
    # The approximate size in bytes of its input rows, which is used to bound the size of a chunk.
    size: int


class ReshapedChunk(DictChunk):
    """A chunk of reshaped rows. `arrow_types` are the Arrow types of the input's columns, if its format has types."""

    def __init__(self, rows: list[ReshapedRow], types: Mapping[str, Any]) -> None:
        lines = [row.line for row in rows]
        problems = {row.line: row.problem for row in rows if row.problem}
        super().__init__(lines, [row.cells.prompt_cells for row in rows], problems)
        self.origins = [row.origin for row in rows]
        self._output_chunk = DictChunk(lines, [row.cells.output_cells for row in rows], problems)
        self._output_chunk.arrow_types = types

    @property
    def for_output(self) -> RowChunk:
        return self._output_chunk


class Reshaper:
    """Applies `group`, `[each]` and `samples` to a stream of chunks."""

    def __init__(
        self,
        reading: ReadConfig,
        context: RenderContext,
        journal: Journal,
        restorer: OriginalValueRestorer | None,
        notes: ReadNotes,
    ) -> None:
        self._notes = notes
        self._journal = journal
        self._restorer = restorer
        self._check_cancelled = context.check_cancelled
        self._has_samples = bool(reading.samples)
        self._group_by = Expression("group", reading.group, context) if reading.group else None
        self._dimensions = Dimensions(reading.dimensions, context)
        self._column_types: Json = {}
        self._reserved_names = list(self._dimensions.names)
        self.expressions = list(self._dimensions.expressions.values())
        if self._group_by:
            self._reserved_names.append(GROUP_ROWS)
            self.expressions.insert(0, self._group_by)

    def reshape(self, chunks: Iterable[RowChunk]) -> Iterator[RowChunk]:
        """Group the rows, restore their filled cells, expand them, and yield the result in new chunks."""
        groups = self._split_chunks(chunks)
        if self._group_by:
            groups = note_ending(merge_groups(groups, self._group_by, Grouper(self._journal)), self._notes)
            groups = note_variants(groups, self._journal)
        if self._restorer:
            groups = map(self._restorer.restore_group, groups)
        for rows in chunk_by_size(chain.from_iterable(map(self._expand, groups)), attrgetter("size")):
            yield ReshapedChunk(rows, self._column_types)

    def _split_chunks(self, chunks: Iterable[RowChunk]) -> Iterator[InputGroup]:
        """Yield a group with one member for each input row, and record the types of the columns."""
        number = 1
        for chunk in chunks:
            if number > 1:
                self._check_cancelled()
            if chunk.table is not None:
                self._column_types = self._describe_columns({field.name: field.type for field in chunk.table.schema})
            yield from split_chunk(chunk, number)
            number += len(chunk)

    def _expand(self, group: InputGroup) -> Iterator[ReshapedRow]:
        """Yield a row for each combination of values. If there is none, yield one row that is skipped or fails."""
        merged = merge_members(group.members)
        members = [member.prompt_cells for member in group.members]
        group_variables = {GROUP_ROWS: GroupRows(members)} if self._group_by else {}
        if group.problem and self._group_by and len(members) == 1:
            self._notes.ungrouped_line = self._notes.ungrouped_line or group.line
        size = len(pickle.dumps(members))
        prompt_cells = rename_columns(merged.prompt_cells, self._reserved_names) | group_variables
        output_cells = rename_columns(merged.output_cells, self._reserved_names)
        for combination in self._dimensions.expand(merged.prompt_cells | group_variables):
            values = combination.values
            problem = group.problem or combination.problem
            origin = RowOrigin(group.number, members, group.key, combination.id_suffix)
            if combination.is_blank:
                origin.is_empty = not problem
            elif self._has_samples:
                origin.sample = values["sample"]
            yield ReshapedRow(group.line, origin, RowCells(prompt_cells | values, output_cells | values), problem, size)

    def _describe_columns(self, input_types: Json) -> Json:
        """Return the Arrow types that are known for the columns of the reshaped rows."""
        return rename_columns(input_types, self._reserved_names)


def rename_columns(columns: Json, reserved_names: Collection[str]) -> Json:
    """Add the prefix `input_` to any column that has the same name as a variable that reshaping adds."""
    if not any(name in columns for name in reserved_names):
        return columns
    new_names = make_unique_names(columns, reserved_names, "input_").values()
    return dict(zip(new_names, columns.values(), strict=True))


class DimensionValue(NamedTuple):
    """One value of a list in `[each]`, or one sample number."""

    value: Any
    # The text that the value adds to a row's id. It does not depend on the order of the list.
    id_suffix: str


class Combination(Struct, gc=False):
    """The values that one row gets from `[each]` and `samples`, by their names."""

    values: Json
    id_suffix: str = ""
    # Whether the values are all null, because the lists give no rows. If they are invalid, `problem` says why.
    is_blank: bool = False
    problem: str = ""


class Dimensions:
    """The lists over which `[each]` and `samples` expand a row. A list is either fixed or computed from the row."""

    def __init__(self, dimensions: Mapping[str, Sequence[Any]], context: RenderContext) -> None:
        self.names = list(dimensions)
        self.expressions: dict[str, Expression] = {}
        self._fixed_values: dict[str, list[DimensionValue]] = {}
        for name, setting in dimensions.items():
            if isinstance(setting, str):
                self.expressions[name] = Expression(f"[each] {name}", setting, context)
            else:
                self._fixed_values[name] = _add_id_suffixes(setting)

    def expand(self, row: Json) -> list[Combination]:
        """Return every combination of values for a row, or a blank one if a list is empty, invalid or too long."""
        try:
            lists = [self._fixed_values.get(name) or _add_id_suffixes(self._evaluate(name, row)) for name in self.names]
        except RowError as error:
            return [self.blank(str(error))]
        count = math.prod(map(len, lists))
        if count > MAX_COMBINATIONS:
            return [self.blank(f"[each] would make {count:,} rows from it, and the limit is {MAX_COMBINATIONS:,}")]
        return [
            Combination(
                {name: item.value for name, item in zip(self.names, items, strict=True)},
                "".join([item.id_suffix for item in items]),
            )
            for items in product(*lists)
        ] or [self.blank()]

    def blank(self, problem: str = "") -> Combination:
        """Return the combination for the one row that stands for a row which cannot be expanded."""
        return Combination(dict.fromkeys(self.names), is_blank=True, problem=problem)

    def _evaluate(self, name: str, row: Json) -> list[Any]:
        """Compute one dimension's list from a row, as plain JSON values."""
        value = self.expressions[name].evaluate(row)
        if isinstance(value, str) and value.lstrip().startswith("["):  # A spreadsheet holds a list as JSON text.
            with suppress(ValueError):
                value = load_json_cell(str(value))
        if not isinstance(value, list | tuple):
            raise RowError(f"[each] {name} needs a list, and got {shorten(format_value(value), 40) or 'nothing'}")
        return [
            make_json_safe(normalize_value(to_json_value(dict(item) if isinstance(item, RowView) else item)))
            for item in value
        ]


class PreviousIds:
    """Computes the ids that input rows had under the job's previous shape."""

    def __init__(self, previous_shape: Shape, context: RenderContext) -> None:
        self._id_finder = ColumnFinder([previous_shape.id]) if previous_shape.id else None
        self._group_by = Expression("group", previous_shape.group, context) if previous_shape.group else None

    def find(self, input_rows: list[Json]) -> set[str]:
        """Return the ids that these rows may have had, without the suffixes that `each` added."""
        ids: set[str] = set()
        for row in input_rows:
            if self._group_by:
                with suppress(RowError):
                    ids.add(group_key(self._group_by, row))
            elif self._id_finder:
                ids.update(format_value(row[column]) for column in self._id_finder.resolve(row).values())
            else:
                ids.update(text for text in map(format_value, row.values()) if len(text) <= MAX_ID_LENGTH)
        return ids - {""}


def job_shape(config: JobConfig) -> Shape:
    """Return the settings that determine the job's rows and their ids, in the form that the journal stores."""
    reading = config.reading
    each_digest = digest((list(reading.each.items()), reading.samples)) if reading.dimensions else ""
    stages = [step.dimensions for step in config.step.earlier if step.dimensions] if config.step else []
    if stages:
        lists = [
            (name, values if isinstance(values, str) else list(values))
            for stage in stages
            for name, values in stage.items()
        ]
        each_digest = digest((lists, each_digest))
    names: Json = {}
    for stage in (*stages, reading.dimensions):
        names = rename_columns(names, stage) | dict.fromkeys(stage)
    return Shape(reading.id, reading.group, list(names), each_digest)


def shapes_differ(previous: Shape, current: Shape) -> bool:
    """Return whether `group`, `each` or `samples` has changed. A change of the id column alone does not count."""
    return previous.group != current.group or previous.each_digest != current.each_digest


def _add_id_suffixes(values: Sequence[Any]) -> list[DimensionValue]:
    """Give each value a suffix that is unique within its list."""
    occurrences: Counter[str] = Counter()
    result = []
    for value in values:
        part = _id_part(value)
        occurrences[part] += 1
        suffix = f"/{part}" if occurrences[part] == 1 else f"/{part}{REPEAT_SEPARATOR}{occurrences[part]}"
        result.append(DimensionValue(value, suffix))
    return result


def _id_part(value: Any) -> str:
    """Return the text that stands for a value in an id. This is a hash if the value is long or would be ambiguous."""
    text = format_value(value)
    needs_hash = (
        isinstance(value, list | dict)
        or len(text) > MAX_ID_PART_LENGTH
        or not text.strip()
        or "/" in text
        or re.search(rf"{REPEAT_SEPARATOR}\d+$", text)
    )
    return digest(value)[:HASH_DIGITS] if needs_hash else text
