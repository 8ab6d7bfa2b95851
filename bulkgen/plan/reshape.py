"""Passes the input's batches through the stages, and makes batches of what comes out."""

import math
import pickle
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, product
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct

from bulkgen.config.settings import MAX_COMBINATIONS, JobConfig
from bulkgen.errors import RowError
from bulkgen.io.cells import json_value, plain, printed
from bulkgen.io.chunks import DictChunk, Label, RowChunk, chunk_by_size
from bulkgen.io.columns import ColumnFinder, RowView, free_names
from bulkgen.plan.grouping import Expression, GroupRows, Member, Unit, Unmasker, folded, group_value, grouped, units_of
from bulkgen.prompts.render import Source
from bulkgen.records import Json, Shape, digest
from bulkgen.state.journal import Journal
from bulkgen.state.temp_tables import Grouper
from bulkgen.text import load_json, make_json_safe, shorten

GROUP_ROWS = "rows"


class ShapedRow(Struct, gc=False):
    line: int
    label: Label
    cells: Member
    problem: str
    size: int


class ShapedChunk(DictChunk):
    def __init__(self, shaped: list[ShapedRow], types: Mapping[str, Any]) -> None:
        lines, problems = [row.line for row in shaped], {row.line: row.problem for row in shaped if row.problem}
        super().__init__(lines, [row.cells.seen for row in shaped], problems)
        self.labels = [row.label for row in shaped]
        self._carried = DictChunk(lines, [row.cells.carried for row in shaped], problems)
        self._carried.types = types

    @property
    def carried(self) -> RowChunk:
        return self._carried


class Reshaper:
    def __init__(self, config: JobConfig, source: Source, journal: Journal, unmasker: Unmasker | None) -> None:
        self._unmasker = unmasker
        self._journal, self._check_cancelled, self._has_samples = (
            journal,
            source.check_cancelled,
            bool(config.reading.samples),
        )
        self._group = Expression("group", config.reading.group, source) if config.reading.group else None
        self._fan = Fan(config.reading.dimensions, source)
        self.expressions = [*filter(None, [self._group]), *self._fan.expressions.values()]
        self._own_names = [*self._fan.names, *([GROUP_ROWS] if config.reading.group else [])]
        self._types: Json = {}

    def batches(self, batches: Iterable[RowChunk]) -> Iterator[RowChunk]:
        units = self._units(batches)
        if self._group:
            units = grouped(units, self._group, Grouper(self._journal))
        if self._unmasker:
            units = map(self._unmasker.unit, units)
        for shaped in chunk_by_size(chain.from_iterable(map(self._rows_of, units)), attrgetter("size")):
            yield ShapedChunk(shaped, self._types)

    def _units(self, batches: Iterable[RowChunk]) -> Iterator[Unit]:
        number = 1
        for batch in batches:
            if number > 1:
                self._check_cancelled()
            if batch.table is not None:
                self._types = self._with_room({field.name: field.type for field in batch.table.schema})
            yield from units_of(batch, number)
            number += len(batch)

    def _rows_of(self, unit: Unit) -> Iterator[ShapedRow]:
        whole, members = folded(unit.members), [member.seen for member in unit.members]
        group_rows = {GROUP_ROWS: GroupRows(members)} if self._group else {}
        problem, size = unit.problem, len(pickle.dumps(members))
        try:
            combinations = self._fan.combinations(whole.seen | group_rows)
        except RowError as error:
            combinations, problem = [], problem or str(error)
        seen, carried = self._with_room(whole.seen) | group_rows, self._with_room(whole.carried)
        if not combinations:
            blanks, label = (
                dict.fromkeys(self._fan.names),
                Label(unit.number, members, unit.group, is_empty=not problem),
            )
            yield ShapedRow(unit.line, label, Member(seen | blanks, carried | blanks), problem, size)
        for choices in combinations:
            values = {name: choice.value for name, choice in zip(self._fan.names, choices, strict=True)}
            suffix = "".join([choice.suffix for choice in choices])
            label = Label(unit.number, members, unit.group, suffix, values["sample"] if self._has_samples else 1)
            yield ShapedRow(unit.line, label, Member(seen | values, carried | values), problem, size)

    def _with_room(self, columns: Json) -> Json:
        """An input column that has one of our names gains `input_`."""
        if not any(name in columns for name in self._own_names):
            return columns
        return dict(zip(free_names(columns, self._own_names, "input_").values(), columns.values(), strict=True))


# `[each]` and `samples`: a row becomes one for each combination of values.


LONGEST_IN_ID = 40
HASH_DIGITS = 10
# Before the number of a value that a list repeats.
REPEAT_MARK = "~"


class Choice(NamedTuple):
    value: Any
    # What it adds to an id, which does not depend on the order of its list.
    suffix: str


class Fan:
    def __init__(self, dimensions: Mapping[str, Sequence[Any]], source: Source) -> None:
        self.names = list(dimensions)
        self.expressions = {
            name: Expression(f"[each] {name}", given, source)
            for name, given in dimensions.items()
            if isinstance(given, str)
        }
        self._fixed = {name: _choices(given) for name, given in dimensions.items() if name not in self.expressions}

    def combinations(self, row: Json) -> list[tuple[Choice, ...]]:
        """Raises RowError."""
        lists = [self._fixed.get(name) or _choices(self._list_for(name, row)) for name in self.names]
        if (rows := math.prod(map(len, lists))) > MAX_COMBINATIONS:
            raise RowError(f"[each] would make {rows:,} rows of it, and the limit is {MAX_COMBINATIONS:,}")
        return list(product(*lists))

    def _list_for(self, name: str, row: Json) -> list[Any]:
        value = self.expressions[name].value(row)
        if isinstance(value, str) and value.lstrip().startswith("["):  # a table holds a list as JSON text
            with suppress(ValueError):
                value = load_json(str(value))
        if not isinstance(value, list | tuple):
            raise RowError(f"[each] {name} needs a list, and got {shorten(printed(value), 40) or 'nothing'}")
        return [make_json_safe(plain(json_value(dict(item) if isinstance(item, RowView) else item))) for item in value]


def _choices(values: Sequence[Any]) -> list[Choice]:
    seen: Counter[str] = Counter()
    choices = []
    for value in values:
        seen[name := _name_of(value)] += 1
        choices.append(Choice(value, f"/{name}" if seen[name] == 1 else f"/{name}{REPEAT_MARK}{seen[name]}"))
    return choices


def _name_of(value: Any) -> str:
    text = printed(value)
    is_awkward = len(text) > LONGEST_IN_ID or "/" in text or re.search(rf"{REPEAT_MARK}\d+$", text) or not text.strip()
    return digest(value)[:HASH_DIGITS] if is_awkward or isinstance(value, list | dict) else text


# When a job is reshaped: the ids that a new row's input rows had under the earlier shape.


# Where the earlier id column is not known, any cell up to this length may have been the id.
LONGEST_ID = 200


def shape_of(config: JobConfig) -> Shape:
    dimensions = config.reading.dimensions
    over = digest((list(config.reading.each.items()), config.reading.samples)) if dimensions else ""
    return Shape(config.reading.id, config.reading.group, list(dimensions), over)


def is_reshaped(earlier: Shape, now: Shape) -> bool:
    return (earlier.group, earlier.each_digest) != (now.group, now.each_digest)


class PreviousIds:
    def __init__(self, earlier: Shape, source: Source) -> None:
        self._id = ColumnFinder([earlier.id]) if earlier.id else None
        self._group = Expression("group", earlier.group, source) if earlier.group else None

    def earlier_ids(self, members: list[Json]) -> set[str]:
        """Without what `each` added to them."""
        ids: set[str] = set()
        for row in members:
            if self._group:
                with suppress(RowError):
                    ids.add(group_value(self._group, row))
            elif self._id:
                ids.update(printed(row[column]) for column in self._id.columns(row).values())
            else:
                ids.update(text for text in map(printed, row.values()) if len(text) <= LONGEST_ID)
        return ids - {""}
