"""Builds the Arrow tables that make up an output.

An output has bulkgen's fixed columns, then a column for each field of the job's schema, then the input's columns, and
last the state column. All but the input's columns are called result columns here. The results of a clean row are
copied from the previous output, and those of a dirty row are computed from the journal.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import accumulate, count, repeat
from typing import Any, Protocol

import pyarrow as pa
from msgspec import structs

from bulkgen.errors import RunError
from bulkgen.io.chunks import chunk_by_count
from bulkgen.io.columns import make_unique_names
from bulkgen.output.chain import is_output_table
from bulkgen.output.parquet import OPTIONAL_COLUMNS, OUTPUT_COLUMNS
from bulkgen.output.rows import OutputRow, OutputRowBuilder
from bulkgen.output.schema_columns import build_schema_columns
from bulkgen.records import STATE_COLUMN, Json, Manifest
from bulkgen.state.decide import Decision, decide
from bulkgen.state.history import RowHistory
from bulkgen.state.journal import Journal
from bulkgen.state.output_rows import OutputTracker, WrittenRow
from bulkgen.state.queries import load_history
from bulkgen.validation.schema import Schema

# Computed rows are turned into a table once their texts reach this size, which bounds memory when answers are long.
MAX_COMPUTED_BYTES = 4 << 20
# Loading several rows and then deciding them uses the processor's caches better than alternating between the two.
READ_AHEAD_ROWS = 32
# This many row groups of the previous output are held in memory. An input in much the same order as before needs two.
MAX_LOADED_ROW_GROUPS = 3
# If a row group holds less than this share of a chunk's rows, recomputing them is cheaper than reading it.
MIN_SHARE_TO_LOAD = 0.2


class InputColumns(Protocol):
    """A source of the input's columns, with one row for each current row of the journal, in the same order."""

    @property
    def schema(self) -> Any: ...

    def tables(self) -> Iterator[Any]: ...


class OutputLayout:
    """The names and types of an output's columns.

    A schema field whose name is already taken gets the prefix `output_`, and such an input column gets `input_`.
    """

    def __init__(
        self, input_schema: Any, answer_schema: Schema | None, optional_columns: list[str], *, ids_from_id_column: bool
    ) -> None:
        self._answer_schema = answer_schema
        reserved_names = [*OUTPUT_COLUMNS.names, *optional_columns]

        schema_columns = build_schema_columns(answer_schema.document) if answer_schema else {}
        field_names = make_unique_names(schema_columns, reserved_names, "output_")
        self._schema_columns = [(field_names[name], name, column) for name, column in schema_columns.items()]
        schema_fields = [pa.field(field_names[name], column.type) for name, column in schema_columns.items()]

        omitted = {STATE_COLUMN, "id"} if ids_from_id_column else {STATE_COLUMN}
        input_names = [name for name in input_schema.names if name not in omitted]
        # This maps the name of each input column to its name in the output.
        self.input_column_names = name_input_columns(input_names, [*reserved_names, *field_names.values()])
        input_fields = [
            pa.field(output_name, input_schema.field(name).type)
            for name, output_name in self.input_column_names.items()
        ]

        *fixed_fields, state_field = OUTPUT_COLUMNS
        fixed_fields += map(OPTIONAL_COLUMNS.field, optional_columns)
        self.result_schema = pa.schema([*fixed_fields, *schema_fields, state_field])
        self.schema = pa.schema([*fixed_fields, *schema_fields, *input_fields, state_field])

    def build_results(self, rows: list[OutputRow]) -> Any:
        """Convert rows to a table of the result columns."""
        values = zip(*map(structs.astuple, rows), strict=True) if rows else repeat(())
        columns: dict[str, Any] = dict(zip(OutputRow.__struct_fields__, values, strict=False))
        answers = [self._parse_answer(row.content) for row in rows] if self._schema_columns else []
        for output_name, name, column in self._schema_columns:
            columns[output_name] = [column.convert(answer.get(name)) for answer in answers]
        return pa.Table.from_pydict(columns, self.result_schema)

    def join(self, results: Any, inputs: Any) -> Any:
        """Combine result columns and input columns into a table with the output's schema."""
        *result_columns, state_column = results.columns
        input_columns = inputs.select(list(self.input_column_names)).columns
        return pa.Table.from_arrays([*result_columns, *input_columns, state_column], schema=self.schema)

    def _parse_answer(self, content: str | None) -> Json:
        if not (content and self._answer_schema):
            return {}
        return self._answer_schema.parse_fields(content) or {}


def name_input_columns(names: list[str], taken: Collection[str]) -> dict[str, str]:
    """Map each input column to its name in the output.

    In a chain, `input_content` must be the text of the job just before. A column that already has that name therefore
    gets one more prefix, so that the number of prefixes says how many jobs back a column comes from.
    """
    if not is_output_table(names):
        return make_unique_names(names, taken, "input_")
    used = set(taken)
    new_names = {}
    for name in sorted(names, key=len):
        new_name = name
        while new_name in used:
            new_name = f"input_{new_name}"
        new_names[name] = new_name
        used.add(new_name)
    return {name: new_names[name] for name in names}


class PreviousOutput:
    """Copies rows from the previous output, so that clean rows need not be recomputed.

    Rows are addressed by their position in that file, which starts at 1. The position 0 means that a row is not copied.
    """

    def __init__(self, parquet_file: Any, columns: list[str]) -> None:
        self._file = parquet_file
        self._columns = columns
        sizes = [parquet_file.metadata.row_group(group).num_rows for group in range(parquet_file.num_row_groups)]
        self._group_starts = list(accumulate(sizes, initial=1))
        self._loaded_groups: dict[int, Any] = {}

    def load(self, positions: list[int]) -> list[int]:
        """Load the row groups that hold most of these rows. Return `positions`, with 0 for the other rows."""
        groups = [bisect_right(self._group_starts, position) - 1 for position in positions]
        rows_by_group = Counter(group for group in groups if group >= 0)
        groups_to_load = [
            group
            for group, row_count in rows_by_group.most_common(MAX_LOADED_ROW_GROUPS)
            if group in self._loaded_groups or row_count >= MIN_SHARE_TO_LOAD * len(positions)
        ]
        if groups_to_load:
            self._loaded_groups = {group: self._read_group(group) for group in sorted(groups_to_load)}
        return [
            position if group in self._loaded_groups else 0 for position, group in zip(positions, groups, strict=True)
        ]

    def merge(self, positions: list[int], computed: Any) -> Any:
        """Return a table of the rows at these positions, with the next row of `computed` in place of each 0."""
        tables = [computed]
        total_rows = computed.num_rows
        index_by_position: dict[int, int] = {}
        for group, table in self._loaded_groups.items():
            start = self._group_starts[group]
            end = self._group_starts[group + 1]
            if positions_in_group := [position for position in positions if start <= position < end]:
                # Arrow copies the whole of a table that it takes rows from, so only the needed range is included.
                needed = range(min(positions_in_group), max(positions_in_group) + 1)
                tables.append(table.slice(needed.start - start, len(needed)).cast(computed.schema))
                index_by_position.update(zip(needed, count(total_rows)))
                total_rows += len(needed)
        computed_indexes = count()
        indexes = [index_by_position[position] if position else next(computed_indexes) for position in positions]
        return pa.concat_tables(tables).take(indexes)

    def _read_group(self, group: int) -> Any:
        if group in self._loaded_groups:
            return self._loaded_groups[group]
        return self._file.read_row_group(group, self._columns)


class TableBuilder:
    """Produces an output's rows a chunk at a time, and records each computed row in `tracker`."""

    def __init__(
        self,
        input_columns: InputColumns,
        layout: OutputLayout,
        journal: Journal,
        tracker: OutputTracker,
        manifest: Manifest,
        now: float,
    ) -> None:
        self._input_columns = input_columns
        self._has_ids = manifest.has_ids
        self._layout = layout
        self._journal = journal
        self._tracker = tracker
        self._rules = manifest.last_run.rules
        self._row_builder = OutputRowBuilder(journal, manifest, now)

    def tables(self, previous: PreviousOutput | None) -> Iterator[Any]:
        """Yield all the rows, in order, as tables with the output's schema."""
        self._tracker.begin()
        for inputs in self._input_columns.tables():
            chunk = self._tracker.next_rows(inputs.num_rows)
            if len(chunk) < inputs.num_rows:
                raise RunError("The journal lost rows while the output was written. Run again.")
            start = 0
            for results in self._build_results(chunk, previous):
                end = start + results.num_rows
                if previous and not self._has_ids:
                    # The ids are row numbers, so a copied row that has moved needs a new one.
                    ids = self._tracker.row_ids([number for number, _ in chunk[start:end]])
                    results = results.set_column(0, OUTPUT_COLUMNS.field("id"), pa.array(ids, pa.string()))
                yield self._layout.join(results, inputs.slice(start, results.num_rows))
                start = end

    def _build_results(self, chunk: list[tuple[int, int]], previous: PreviousOutput | None) -> Iterator[Any]:
        """Yield the result columns of a chunk, in several tables if its answers are long.

        `chunk` holds each row's number in the journal, and its position in the previous output or 0 if it is dirty.
        """
        positions = previous.load([position for _, position in chunk]) if previous else [0] * len(chunk)
        indexes_to_compute = [index for index, position in enumerate(positions) if not position]
        decided_rows = self._decide_rows([chunk[index][0] for index in indexes_to_compute])
        start = 0
        computed_count = 0
        while start < len(chunk):
            rows = self._compute_rows(decided_rows)
            computed_count += len(rows)
            # This table ends just before the first row that has yet to be computed.
            end = indexes_to_compute[computed_count] if computed_count < len(indexes_to_compute) else len(chunk)
            computed = self._layout.build_results(rows)
            if previous and len(rows) < end - start:
                yield previous.merge(positions[start:end], computed)
            else:
                yield computed
            start = end

    def _decide_rows(self, numbers: list[int]) -> Iterator[tuple[RowHistory, Decision]]:
        """Yield the history and the decision of each of these rows."""
        for histories in chunk_by_count(load_history(self._journal, numbers, with_records=True), READ_AHEAD_ROWS):
            yield from [(history, decide(history, self._rules)) for history in histories]

    def _compute_rows(self, decided_rows: Iterator[tuple[RowHistory, Decision]]) -> list[OutputRow]:
        """Compute rows until `decided_rows` is exhausted or their texts exceed MAX_COMPUTED_BYTES."""
        rows = []
        index_entries = []
        size = 0
        for history, decision in decided_rows:
            row = self._row_builder.build(history, decision)
            rows.append(row)
            if history.scanned.key:
                content_attempt = decision.content.summary.attempt if decision.content else 0
                answer_attempt = decision.draft.summary.attempt if decision.draft else content_attempt
                clean_status = row.status if decision.is_final else ""
                index_entries.append(
                    WrittenRow(
                        history.number,
                        history.scanned.position,
                        content_attempt,
                        row.changed_at or 0,
                        int(row.stale),
                        clean_status,
                        answer_attempt,
                    )
                )
            size += row.text_size()
            if size > MAX_COMPUTED_BYTES:
                break
        self._tracker.add(index_entries)
        return rows
