"""Lays out one output file: bulkgen's own columns, the schema's fields, and the input's columns."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, count, repeat
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
from msgspec import structs

from bulkgen.errors import RunError
from bulkgen.io.columns import free_names
from bulkgen.output.parquet import COLUMNS, OPTIONAL_COLUMNS
from bulkgen.output.rows import Line, LineMaker
from bulkgen.output.schema_columns import columns_of
from bulkgen.records import STATE_COLUMN, Json
from bulkgen.state.decide import decide
from bulkgen.state.history import RowHistory
from bulkgen.state.journal import Journal
from bulkgen.state.output_rows import Lines, Published
from bulkgen.state.queries import load_history
from bulkgen.validation.schema import Schema

FRESH_BYTES = 4 << 20


class JobPaths(NamedTuple):
    input: str
    output: str
    journal: str


class Carried(Protocol):
    """The input's columns, for each row of the journal's listing."""

    @property
    def schema(self) -> Any: ...

    def tables(self) -> Iterator[Any]: ...


class OutputSpec(NamedTuple):
    """What goes into an output, besides the journal."""

    places: JobPaths
    carry: Carried
    schema: Schema | None
    # Those of OPTIONAL_COLUMNS that it has.
    optional: list[str]
    has_ids: bool
    # The input's column `id` is the id, and so is not carried.
    has_own_id_column: bool = False
    # The run that its changes are put down to, or 0.
    run: int = 0


class Columns:
    """The names and types of an edition's columns."""

    def __init__(self, spec: OutputSpec) -> None:
        self._answer_schema, inputs = spec.schema, spec.carry.schema
        fields = columns_of(spec.schema.document) if spec.schema else {}
        taken = [*COLUMNS.names, *spec.optional]
        names = free_names(fields, taken, "output_")
        self._fields = [(names[name], name, column) for name, column in fields.items()]
        left_out = {STATE_COLUMN, "id"} if spec.has_own_id_column else {STATE_COLUMN}
        kept = [name for name in inputs.names if name not in left_out]
        # Input column to output column.
        self.carried = free_names(kept, [*taken, *names.values()], "input_")
        *own, state = COLUMNS
        own += map(OPTIONAL_COLUMNS.field, spec.optional)
        typed = [pa.field(names[name], column.type) for name, column in fields.items()]
        carried = [pa.field(new, inputs.field(name).type) for name, new in self.carried.items()]
        self.answers = pa.schema([*own, *typed, state])
        self.whole = pa.schema([*own, *typed, *carried, state])

    def table_of(self, lines: list[Line]) -> Any:
        """With the schema `answers`."""
        cells = zip(*map(structs.astuple, lines), strict=True) if lines else repeat(())
        by_name: dict[str, Any] = dict(zip(Line.__struct_fields__, cells, strict=False))
        objects = [self._object_in(line.content) for line in lines] if self._fields else []
        for output_name, name, column in self._fields:
            by_name[output_name] = [column.value(each.get(name)) for each in objects]
        return pa.Table.from_pydict(by_name, self.answers)

    def _object_in(self, content: str | None) -> Json:
        return (self._answer_schema.fields_in(content) if content and self._answer_schema else None) or {}

    def joined(self, answers: Any, inputs: Any) -> Any:
        *own, state = answers.columns
        return pa.Table.from_arrays([*own, *inputs.select(list(self.carried)).columns, state], schema=self.whole)


class PreviousOutput:
    """Lines are numbered from 1, and 0 is none. `reader` is a ParquetFile."""

    def __init__(self, reader: Any, columns: list[str]) -> None:
        self._reader, self._columns = reader, columns
        sizes = [reader.metadata.row_group(group).num_rows for group in range(reader.num_row_groups)]
        self._first_lines = list(accumulate(sizes, initial=1))
        self._held: dict[int, Any] = {}

    def within_reach(self, lines: list[int]) -> list[int]:
        """`lines`, with 0 for each that `take` cannot give cheaply."""
        groups = [bisect_right(self._first_lines, line) - 1 for line in lines]
        counts = Counter(group for group in groups if group >= 0)
        wanted = [
            group
            for group, count in counts.most_common(MAX_GROUPS)
            if group in self._held or count >= WORTH_READING * len(lines)
        ]
        if wanted:
            self._held = {group: self._read(group) for group in sorted(wanted)}
        return [line if group in self._held else 0 for line, group in zip(lines, groups, strict=True)]

    def _read(self, group: int) -> Any:
        if group in self._held:
            return self._held[group]
        return self._reader.read_row_group(group, self._columns)

    def take(self, lines: list[int], others: Any) -> Any:
        """A row for each of `lines`. The rows of `others` stand in turn for its zeros."""
        tables, taken = [others], others.num_rows
        places: dict[int, int] = {}
        for group, table in self._held.items():
            first, end = self._first_lines[group], self._first_lines[group + 1]
            if inside := [line for line in lines if first <= line < end]:
                # Only the stretch that is needed, since Arrow copies all that it takes from.
                stretch = range(min(inside), max(inside) + 1)
                tables.append(table.slice(stretch.start - first, len(stretch)).cast(others.schema))
                places.update(zip(stretch, count(taken)))
                taken += len(stretch)
        next_other = count()
        return pa.concat_tables(tables).take([places[line] if line else next(next_other) for line in lines])


class Tables:
    """The edition's rows, a batch at a time. Settled rows are copied from `previous`, and the rest worked out."""

    def __init__(self, spec: OutputSpec, columns: Columns, journal: Journal, lines: Lines, now: float) -> None:
        self._spec, self._columns, self._journal, self._lines = spec, columns, journal, lines
        last_run = journal.state().last_run
        self._rules, self._maker = last_run.rules, LineMaker(journal, last_run, now)

    def read(self, previous: PreviousOutput | None) -> Iterator[Any]:
        self._lines.begin()
        for inputs in self._spec.carry.tables():
            written = 0
            listed = self._lines.next_rows(inputs.num_rows)
            if len(listed) < inputs.num_rows:
                raise RunError("The journal lost rows while the output was written. Run again.")
            for answers in self._answers(listed, previous):
                if previous and not self._spec.has_ids:  # they are row numbers, and rows may have moved
                    ids = self._lines.ids_of([number for number, _ in listed[written : written + answers.num_rows]])
                    answers = answers.set_column(0, COLUMNS.field("id"), pa.array(ids, pa.string()))
                yield self._columns.joined(answers, inputs.slice(0, answers.num_rows))
                inputs, written = inputs.slice(answers.num_rows), written + answers.num_rows

    def _answers(self, listed: list[tuple[int, int]], previous: PreviousOutput | None) -> Iterator[Any]:
        """In as many pieces as it takes to keep long answers from piling up."""
        old_lines = previous.within_reach([line for _, line in listed]) if previous else [0] * len(listed)
        fresh_places = [place for place, line in enumerate(old_lines) if not line]
        rows = load_history(self._journal, [listed[place][0] for place in fresh_places], with_records=True)
        start = made = 0
        while start < len(listed):
            lines = self._work_out(rows)
            made += len(lines)
            end = fresh_places[made] if made < len(fresh_places) else len(listed)
            fresh = self._columns.table_of(lines)
            yield previous.take(old_lines[start:end], fresh) if previous and len(lines) < end - start else fresh
            start = end

    def _work_out(self, rows: Iterator[RowHistory]) -> list[Line]:
        lines, noted, size = [], [], 0
        for row in rows:
            decision = decide(row, self._rules)
            lines.append(line := self._maker.line_of(row, decision))
            if row.scanned.key:
                shown = decision.content.summary.attempt if decision.content else 0
                settled = line.status if decision.is_final else ""
                answer = decision.held.summary.attempt if decision.held else shown
                at = row.scanned.position
                noted.append(Published(row.number, at, shown, line.changed_at or 0, int(line.stale), settled, answer))
            if (size := size + line.size()) > FRESH_BYTES:
                break
        self._lines.note(noted)
        return lines


# Reads lines back from the last output, so that those which have not changed need not be worked out again.


# Row groups held at once. An input in much the same order as before needs two.
MAX_GROUPS = 3
# Reading a group for fewer of a batch's rows than this share costs more than working them out.
WORTH_READING = 0.2
