"""`group`: rows with the same value become one, at the place of the first."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct

from bulkgen.errors import JobError, RowError
from bulkgen.io.arrow import storable_values
from bulkgen.io.cells import plain, printed
from bulkgen.io.chunks import MAX_ROW_BYTES, DictChunk, RowChunk
from bulkgen.io.columns import ColumnFinder, RowView
from bulkgen.prompts.render import Source
from bulkgen.records import Json
from bulkgen.state.filled import FilledCells, observe_among, unmasked
from bulkgen.state.temp_tables import Grouper
from bulkgen.text import encode_json

if TYPE_CHECKING:
    from bulkgen.prompts.templates import Template


# What passes between the stages: one input row, or one group of them.


class Member(Struct, gc=False):
    # As prompts see it, and as it goes into the output. The two are one object unless they differ.
    seen: Json
    carried: Json


class Unit(Struct, gc=False):
    line: int
    # Of its first row among the input's, from 1.
    number: int
    members: list[Member]
    problem: str = ""
    group: str | None = None


# A setting that is a column's name, or else a Jinja expression.


class Expression:
    def __init__(self, key: str, text: str, source: Source) -> None:
        self.key, self.text = key, text
        self._column = ColumnFinder([text])
        self._is_a_column = False
        try:
            self._template: Template | None = source.compile(key, text, is_expression=True)
        except JobError:  # a name such as "Product ID"
            self._template = None

    @property
    def names(self) -> tuple[str, ...]:
        return self.text, *(self._template.finder.names if self._template else ())

    @property
    def finder(self) -> ColumnFinder:
        """That of the columns which it needs."""
        return self._template.finder if self._template and not self._is_a_column else self._column

    def value(self, row: Json) -> Any:
        """A column's is as the input has it. Raises RowError."""
        if self.text in row:
            self._is_a_column = True
            return row[self.text]
        if self._template and not self._is_a_column:
            return self._template.value_or_none(row)
        return row.get(self._column.columns(row).get(self.text, self.text))


def grouped(units: Iterable[Unit], by: Expression, grouper: Grouper) -> Iterator[Unit]:
    grouper.add(_keyed(unit, by) for unit in units)
    for records in grouper.groups():
        first, size = pickle.loads(record := next(records)), len(record)
        for record in records:
            if (size := size + len(record)) > MAX_ROW_BYTES:
                first.problem = f"its group is above the limit of {MAX_ROW_BYTES >> 20} MB for one row"
                break
            first.members += pickle.loads(record).members
        yield first


def group_value(by: Expression, row: Json) -> str:
    """Raises RowError."""
    value = by.value(row)
    if isinstance(value, list | Mapping):
        raise RowError(f"its group, {by.text}, is a list or an object, and not one value")
    if not (text := printed(value)).strip():
        raise RowError(f"its group, {by.text}, is blank")
    return str(text)


def _keyed(unit: Unit, by: Expression) -> tuple[int, str | None, bytes]:
    """A bad row stands alone, with no id, so that the rest of its group can run."""
    try:
        unit.group = "" if unit.problem else group_value(by, unit.members[0].seen)
    except RowError as error:
        unit.group, unit.problem = "", str(error)
    return unit.number, unit.group or None, pickle.dumps(unit)


class GroupRows(NamedTuple):
    """The raw value of `rows` in a template."""

    rows: list[Json]


def units_of(batch: RowChunk, first_number: int) -> Iterator[Unit]:
    carried = batch.rows
    if batch.table is not None:
        cells = zip(*map(storable_values, batch.table.columns), strict=True)
        carried = [dict(zip(batch.names, each, strict=True)) for each in cells] or carried
    for number, (line, seen, kept) in enumerate(zip(batch.lines, batch.rows, carried, strict=True), first_number):
        yield Unit(line, number, [Member(seen, kept)], batch.problems.get(line, ""))


def folded(members: list[Member]) -> Member:
    """Each column takes its first value that is not blank."""
    if len(members) == 1:
        return members[0]
    seen: Json = {}
    carried: Json = {}
    filled: set[str] = set()
    for member in members:
        for name, value in member.seen.items():
            if name not in filled and ((is_filled := _is_filled(value)) or name not in seen):
                seen[name], carried[name] = value, member.carried.get(name)
                if is_filled:
                    filled.add(name)
    return Member(seen, carried)


def _is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else plain(value) not in (None, [], {})


def seeing_groups(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`convert`, for rows that have `rows`."""

    def converted(value: Any) -> Any:
        return [RowView(row, convert) for row in value.rows] if type(value) is GroupRows else convert(value)

    return converted


# Our own text coming back is no change: prompts see the value that it replaced.


class OriginalValuesChunk(DictChunk):
    def __init__(self, batch: RowChunk, rows: list[Json]) -> None:
        super().__init__(batch.lines, rows, batch.problems)
        self._as_read = batch

    @property
    def carried(self) -> RowChunk:
        return self._as_read


class Unmasker:
    """It also notes what each filled cell holds now, so that a later edit by the shop is known for one."""

    def __init__(self, filled: FilledCells, id_of: Callable[[Json], str]) -> None:
        self._filled, self._id_of = filled, id_of

    def batch(self, batch: RowChunk) -> RowChunk:
        """For rows that are not grouped."""
        return OriginalValuesChunk(batch, [self._rows(self._id_of(row), [row])[0] for row in batch.rows])

    def unit(self, unit: Unit) -> Unit:
        rows = [member.seen for member in unit.members]
        product = self._id_of(rows[0]) if unit.group is None else unit.group
        for member, seen in zip(unit.members, self._rows(product, rows), strict=True):
            member.seen = seen
        return unit

    def _rows(self, product: str, rows: list[Json]) -> list[Json]:
        by_key = self._filled.of_product(product)
        known = [cell for cells in by_key.values() for cell in cells]
        seen = [unmasked(row, place, known) for place, row in enumerate(rows)]
        for key, cells in by_key.items():
            before = encode_json(cells)
            for cell in cells:
                if not cell.is_elsewhere and cell.place < len(rows) and cell.column in rows[cell.place]:
                    observe_among(known, cell, rows[cell.place][cell.column])
            if encode_json(cells) != before:
                self._filled.change(key, product, cells)
        return seen
