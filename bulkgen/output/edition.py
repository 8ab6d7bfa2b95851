"""Lays out one output file: bulkgen's own columns, the schema's fields, and the input's columns."""

from collections.abc import Iterator
from itertools import repeat
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import pyarrow as pa
from msgspec import structs

from bulkgen.answers.fields import columns_of
from bulkgen.decide import decide
from bulkgen.errors import RunError
from bulkgen.facts.row import Facts
from bulkgen.inputs.columns import free_names
from bulkgen.journal.journal import Journal
from bulkgen.journal.lines import Lines, Published
from bulkgen.journal.rows import facts_of
from bulkgen.output.lines import Line, LineMaker
from bulkgen.output.parquet import COLUMNS, OPTIONAL_COLUMNS, STATE
from bulkgen.output.previous import PreviousOutput
from bulkgen.text import Json

if TYPE_CHECKING:
    from bulkgen.answers.schema import Schema

FRESH_BYTES = 4 << 20


class Places(NamedTuple):
    input: str
    output: str
    journal: str


class Carried(Protocol):
    """The input's columns, for each row of the journal's listing."""

    @property
    def schema(self) -> Any: ...

    def tables(self) -> Iterator[Any]: ...


class Edition(NamedTuple):
    """What goes into an output, besides the journal."""

    places: Places
    carry: Carried
    schema: "Schema | None"
    # Those of OPTIONAL_COLUMNS that it has.
    optional: list[str]
    has_ids: bool
    # The input's column `id` is the id, and so is not carried.
    has_own_id_column: bool = False
    # The run that its changes are put down to, or 0.
    run: int = 0


class Columns:
    """The names and types of an edition's columns."""

    def __init__(self, edition: Edition) -> None:
        self._answer_schema, inputs = edition.schema, edition.carry.schema
        fields = columns_of(edition.schema.document) if edition.schema else {}
        taken = [*COLUMNS.names, *edition.optional]
        names = free_names(fields, taken, "output_")
        self._fields = [(names[name], name, column) for name, column in fields.items()]
        left_out = {STATE, "id"} if edition.has_own_id_column else {STATE}
        kept = [name for name in inputs.names if name not in left_out]
        # Input column to output column.
        self.carried = free_names(kept, [*taken, *names.values()], "input_")
        *own, state = COLUMNS
        own += map(OPTIONAL_COLUMNS.field, edition.optional)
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


class Tables:
    """The edition's rows, a batch at a time. Settled rows are copied from `previous`, and the rest worked out."""

    def __init__(self, edition: Edition, columns: Columns, journal: Journal, lines: Lines, now: float) -> None:
        self._edition, self._columns, self._journal, self._lines = edition, columns, journal, lines
        last_run = journal.memory().last_run
        self._rules, self._maker = last_run.rules, LineMaker(journal, last_run, now)

    def read(self, previous: PreviousOutput | None) -> Iterator[Any]:
        self._lines.begin()
        for inputs in self._edition.carry.tables():
            written = 0
            listed = self._lines.next_rows(inputs.num_rows)
            if len(listed) < inputs.num_rows:
                raise RunError("The journal lost rows while the output was written. Run again.")
            for answers in self._answers(listed, previous):
                if previous and not self._edition.has_ids:  # they are row numbers, and rows may have moved
                    ids = self._lines.ids_of([number for number, _ in listed[written : written + answers.num_rows]])
                    answers = answers.set_column(0, COLUMNS.field("id"), pa.array(ids, pa.string()))
                yield self._columns.joined(answers, inputs.slice(0, answers.num_rows))
                inputs, written = inputs.slice(answers.num_rows), written + answers.num_rows

    def _answers(self, listed: list[tuple[int, int]], previous: PreviousOutput | None) -> Iterator[Any]:
        """In as many pieces as it takes to keep long answers from piling up."""
        old_lines = previous.within_reach([line for _, line in listed]) if previous else [0] * len(listed)
        fresh_places = [place for place, line in enumerate(old_lines) if not line]
        rows = facts_of(self._journal, [listed[place][0] for place in fresh_places], with_records=True)
        start = made = 0
        while start < len(listed):
            lines = self._work_out(rows)
            made += len(lines)
            end = fresh_places[made] if made < len(fresh_places) else len(listed)
            fresh = self._columns.table_of(lines)
            yield previous.take(old_lines[start:end], fresh) if previous and len(lines) < end - start else fresh
            start = end

    def _work_out(self, rows: Iterator[Facts]) -> list[Line]:
        lines, noted, size = [], [], 0
        for row in rows:
            decision = decide(row, self._rules)
            lines.append(line := self._maker.line_of(row, decision))
            if row.entry.key:
                shown = decision.content.outcome.attempt if decision.content else 0
                settled = line.status if decision.is_settled else ""
                answer = decision.held.outcome.attempt if decision.held else shown
                at = row.entry.position
                noted.append(Published(row.number, at, shown, line.changed_at or 0, int(line.stale), settled, answer))
            if (size := size + line.size()) > FRESH_BYTES:
                break
        self._lines.note(noted)
        return lines
