"""Lays out one output file: bulkgen's own columns, the schema's fields, and the input's columns."""

from collections.abc import Iterator
from itertools import repeat
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
from msgspec import structs

from bulkgen.answers.fields import columns_of
from bulkgen.decide import decide
from bulkgen.errors import RunError
from bulkgen.facts.row import Facts
from bulkgen.facts.scanned import Scanned
from bulkgen.inputs.carry import Carry
from bulkgen.job.settings import Job
from bulkgen.journal.journal import Journal
from bulkgen.journal.lines import Lines, Published
from bulkgen.journal.rows import facts_of
from bulkgen.output.lines import Line, LineMaker
from bulkgen.output.parquet import COLUMNS, OPTIONAL_COLUMNS, STATE, free_names
from bulkgen.output.previous import PreviousOutput
from bulkgen.text import Json

if TYPE_CHECKING:
    from bulkgen.answers.schema import Schema

FRESH_BYTES = 4 << 20
SETTLED_STATUSES = ("ok", "skipped")


class Edition(NamedTuple):
    """What goes into an output, besides the journal."""

    job: Job
    carry: Carry
    scanned: Scanned
    schema: "Schema | None"


class Columns:
    """The names and types of an edition's columns."""

    def __init__(self, edition: Edition) -> None:
        self._answer_schema, inputs = edition.schema, edition.carry.schema
        fields = columns_of(edition.schema.document) if edition.schema else {}
        self.optional = ["shared_with"] if edition.job.dedupe else []
        taken = [*COLUMNS.names, *self.optional]
        names = free_names(fields, taken, "output_")
        self._fields = [(names[name], name, column) for name, column in fields.items()]
        left_out = {STATE, "id"} if edition.scanned.id_columns == {"id"} and not edition.scanned.shape.each else {STATE}
        kept = [name for name in inputs.names if name not in left_out]
        # Input column to output column.
        self.carried = free_names(kept, [*taken, *names.values()], "input_")
        *own, state = COLUMNS
        own += map(OPTIONAL_COLUMNS.field, self.optional)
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
        """Content that answers an earlier schema may not fit this one, and then has no fields."""
        if content is None or self._answer_schema is None:
            return {}
        found = self._answer_schema.find(content)
        return found.value if not found.problem and isinstance(found.value, dict) else {}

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
                if previous and not self._edition.scanned.has_ids:  # they are row numbers, and rows may have moved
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
                settled = line.status if line.status in SETTLED_STATUSES else ""
                noted.append(
                    Published(row.number, row.entry.position, shown, line.changed_at or 0, int(line.stale), settled)
                )
            if (size := size + line.size()) > FRESH_BYTES:
                break
        self._lines.note(noted)
        return lines
