"""Passes the input's batches through the stages, and makes batches of what comes out."""

import pickle
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from operator import attrgetter
from typing import Any

from msgspec import Struct

from bulkgen.errors import RowError
from bulkgen.inputs.batch import Batch, Label, RowBatch, batch_sized
from bulkgen.inputs.columns import free_names
from bulkgen.job.settings import Job
from bulkgen.journal.grouping import Grouper
from bulkgen.journal.journal import Journal
from bulkgen.prompts.render import Source
from bulkgen.shapes.each import Fan
from bulkgen.shapes.expression import Expression
from bulkgen.shapes.group import grouped
from bulkgen.shapes.unit import GroupRows, Member, Unit, folded, units_of
from bulkgen.shapes.unmask import Unmasker
from bulkgen.text import Json

GROUP_ROWS = "rows"


class ShapedRow(Struct, gc=False):
    line: int
    label: Label
    cells: Member
    problem: str
    size: int


class ShapedBatch(RowBatch):
    def __init__(self, shaped: list[ShapedRow], types: Mapping[str, Any]) -> None:
        lines, problems = [row.line for row in shaped], {row.line: row.problem for row in shaped if row.problem}
        super().__init__(lines, [row.cells.seen for row in shaped], problems)
        self.labels = [row.label for row in shaped]
        self._carried = RowBatch(lines, [row.cells.carried for row in shaped], problems)
        self._carried.types = types

    @property
    def carried(self) -> Batch:
        return self._carried


class Reshaper:
    def __init__(self, job: Job, source: Source, journal: Journal, unmasker: Unmasker | None) -> None:
        self._unmasker = unmasker
        self._journal, self._heed_stops, self._has_samples = journal, source.heed_stops, bool(job.samples)
        self._group = Expression("group", job.group, source) if job.group else None
        self._fan = Fan(job.dimensions, source)
        self.expressions = [*filter(None, [self._group]), *self._fan.expressions.values()]
        self._own_names = [*self._fan.names, *([GROUP_ROWS] if job.group else [])]
        self._types: Json = {}

    def batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        units = self._units(batches)
        if self._group:
            units = grouped(units, self._group, Grouper(self._journal))
        if self._unmasker:
            units = map(self._unmasker.unit, units)
        for shaped in batch_sized(chain.from_iterable(map(self._rows_of, units)), attrgetter("size")):
            yield ShapedBatch(shaped, self._types)

    def _units(self, batches: Iterable[Batch]) -> Iterator[Unit]:
        number = 1
        for batch in batches:
            if number > 1:
                self._heed_stops()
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
