"""Joins the outputs of a job's steps into one table, which has a row for each row of the last step.

A row's id is that of its row in an earlier step, followed by the suffixes that `[each]` has added since. The outputs
need not have the same rows, because a run can be stopped between two steps. A step that lacks a row, or has no output
yet, is pending for a row that would otherwise be ok.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
from msgspec import Struct

from bulkgen.io.arrow import python_rows
from bulkgen.io.cells import format_value
from bulkgen.io.columns import make_unique_names
from bulkgen.output.parquet import (
    JOINED_COLUMNS,
    OUTPUT_COLUMNS,
    TIMESTAMP,
    read_schema,
    read_tables,
    table_from_rows,
)
from bulkgen.output.schema_columns import build_schema_columns
from bulkgen.records import STATE_COLUMN, JoinedCounts, Manifest, decode_row_state, digest
from bulkgen.state.journal import Journal
from bulkgen.state.step_index import StepIndex

# A joined row has the first of these that any of its steps has.
STATUS_PRECEDENCE = ("failed", "pending", "waiting", "ok", "skipped")
# A row with another status was rendered, so its id is unique and has a suffix for each name in `[each]`.
EXCLUDED_STATUSES = ("failed", "skipped")
RESULT_COLUMNS = ("id", "status", "stale", "error_code", "error_message", "cost_usd")


class StepOutput(NamedTuple):
    """The output of one step. `path` is a local copy, and `manifest` is None if the step has no output yet."""

    name: str
    # These are the names that this step adds with `[each]` and `samples`.
    dimensions: list[str]
    path: Path
    manifest: Manifest | None


class StepRow(Struct, array_like=True, gc=False):
    """One step's result for a row."""

    id: str
    status: str
    stale: bool = False
    error_code: str | None = None
    error_message: str | None = None
    cost_usd: float | None = None
    # This is in microseconds since the epoch.
    changed_at: int | None = None
    # This is the published text, or its fields if the step has a schema.
    value: Any = None
    # This is the row's number in the step's own output, from 1.
    position: int = 0


encode_step_row = msgspec.msgpack.Encoder().encode
decode_step_row = msgspec.msgpack.Decoder(StepRow).decode


class JoinedResult(NamedTuple):
    """The columns of a joined row that sum up its steps."""

    id: str
    status: str
    stale: bool
    error_step: str | None
    error_code: str | None
    error_message: str | None


class JoinedChunk(NamedTuple):
    """Some joined rows, with what they were made from."""

    table: Any
    # For each row, this has each step's result, or None if the step lacks the row.
    steps: list[tuple[StepRow | None, ...]]

    @property
    def changed_at(self) -> Any:
        """An Arrow array of the last time that any of each row's texts changed."""
        times = (max((row.changed_at or 0 for row in rows if row), default=0) or None for rows in self.steps)
        return pa.array(times, TIMESTAMP)


def join_results(row_id: str, names: Sequence[str], rows: Sequence[StepRow | None]) -> JoinedResult:
    """Sum up the results of a row's steps, which have these names."""
    statuses = {row.status if row else "" for row in rows}
    status = next((status for status in STATUS_PRECEDENCE if status in statuses), "pending")
    if status == "ok" and "" in statuses:
        status = "pending"
    stale = any(row.stale for row in rows if row)
    if status == "failed":
        for name, row in zip(names, rows, strict=True):
            if row and row.status == "failed":
                return JoinedResult(row_id, status, stale, name, row.error_code, row.error_message)
    return JoinedResult(row_id, status, stale, None, None, None)


def count_result(counts: JoinedCounts, result: JoinedResult) -> None:
    """Add one row to the counts."""
    counts.statuses[result.status] = counts.statuses.get(result.status, 0) + 1
    counts.stale += result.stale
    if code := result.error_code:
        counts.errors[code] = counts.errors.get(code, 0) + 1
        if code not in counts.examples:
            counts.examples[code] = {
                "id": result.id,
                "step": result.error_step or "",
                "message": result.error_message or "",
            }


def make_key(row_id: str, *, is_repeat: bool) -> str:
    """Return the key by which a row is joined. The repeat of an id must not get the texts of the first row."""
    return f"-{row_id}" if is_repeat else f"+{row_id}"


class JoinedRows:
    """Reads the joined rows. `scratch` is a temporary journal, in which the earlier steps' rows are indexed."""

    def __init__(self, steps: Sequence[StepOutput], scratch: Journal) -> None:
        self._steps = steps
        self._scratch = scratch
        self.step_names = [step.name for step in steps]
        self._readers = [_StepReader(step, step.manifest) if step.manifest else None for step in steps]
        self._last_index = max((index for index, reader in enumerate(self._readers) if reader), default=0)
        self._last = self._readers[self._last_index]
        self._indexes: dict[int, StepIndex] = {}
        # These are the counts of the rows that the last call of `chunks` has yielded so far.
        self.counts = JoinedCounts()

        # This maps each column that is copied from the last output to its name there.
        self._copied = {
            name: column
            for name, column in (self._last.manifest.input_columns if self._last else {}).items()
            if name not in self.step_names
        }
        self._dimensions = [name for step in steps for name in step.dimensions]
        input_names = dict.fromkeys([*self._dimensions, *self._copied])
        # This maps the names of `[each]` and the input's columns to their names in the joined output.
        self.input_columns = make_unique_names(input_names, [*JOINED_COLUMNS.names, *self.step_names], "input_")
        self._result_schema = pa.schema(
            [
                *JOINED_COLUMNS,
                *(
                    pa.field(name, reader.value_type if reader else pa.string())
                    for name, reader in zip(self.step_names, self._readers, strict=True)
                ),
            ]
        )
        types = {name: self._last.schema.field(column).type for name, column in self._copied.items() if self._last}
        input_fields = [pa.field(column, types.get(name, pa.string())) for name, column in self.input_columns.items()]
        self.schema = pa.schema([*self._result_schema, *input_fields])

    def tables(self) -> Iterator[Any]:
        return (chunk.table for chunk in self.chunks())

    def chunks(self) -> Iterator[JoinedChunk]:
        """Yield all the rows, in the order of the last step that has an output."""
        self.counts = JoinedCounts()
        if self._last is None:
            return
        # This is the last row of each step whose cost has been counted. The rows that it became are consecutive.
        charged = [0] * len(self._steps)
        for table, last_rows in self._last.read(list(self._copied.values())):
            by_step = [self._find_rows(index, self._last, table, last_rows) for index in range(len(self._steps))]
            steps = list(zip(*by_step, strict=True))
            results = []
            for last_row, rows in zip(last_rows, steps, strict=True):
                result = join_results(last_row.id, self.step_names, rows)
                count_result(self.counts, result)
                results.append((*result, _add_costs(rows, charged), *(row and row.value for row in rows)))
            inputs = [
                table[self._copied[name]] if name in self._copied else pa.nulls(table.num_rows, pa.string())
                for name in self.input_columns
            ]
            columns = [*table_from_rows(results, self._result_schema).columns, *inputs]
            yield JoinedChunk(pa.Table.from_arrays(columns, schema=self.schema), steps)

    def _find_rows(
        self, index: int, last: "_StepReader", table: Any, last_rows: list[StepRow]
    ) -> Sequence[StepRow | None]:
        """Return one step's result for each row of a table of the last output."""
        reader = self._readers[index]
        if reader is last:
            return last_rows
        if reader is None:
            return [None] * len(last_rows)
        cells = self._select_identifying_cells(reader, last)
        if index not in self._indexes:
            self._indexes[index] = StepIndex(self._scratch, reader.list_records(cells))
        ids = [row.id for row in last_rows]
        for step in self._steps[index + 1 : self._last_index + 1]:
            ids = self._remove_suffixes(ids, step.dimensions, table, last_rows)
        records = self._indexes[index].find(last.make_keys(ids, table, last_rows, cells))
        return [decode_step_row(record) if record else None for record in records]

    def _select_identifying_cells(self, earlier: "_StepReader", last: "_StepReader") -> list[str]:
        """Return the input columns that stand in for row numbers, which mean nothing between different inputs."""
        has_ids = earlier.manifest.has_ids and last.manifest.has_ids
        if has_ids or earlier.manifest.last_run.input_digest == last.manifest.last_run.input_digest:
            return []
        return [
            name for name in self._copied if name in earlier.manifest.input_columns and name not in self._dimensions
        ]

    def _remove_suffixes(self, ids: list[str], dimensions: list[str], table: Any, rows: list[StepRow]) -> list[str]:
        """Remove one step's suffixes from the ids. A row whose list was empty or invalid has none."""
        columns = [self._copied[name] for name in dimensions if name in self._copied]
        if not columns:
            return ids
        are_set = zip(*(table[column].is_valid().to_pylist() for column in columns), strict=True)
        return [
            row_id.rsplit("/", len(columns))[0] if any(is_set) or row.status not in EXCLUDED_STATUSES else row_id
            for row_id, is_set, row in zip(ids, are_set, rows, strict=True)
        ]


class _StepReader:
    """Reads the results from the output of one step."""

    def __init__(self, step: StepOutput, manifest: Manifest) -> None:
        self._path = step.path
        self.manifest = manifest
        self.schema = read_schema(step.path)
        template = manifest.request_templates.get(manifest.last_run.request_template or "")
        names = build_schema_columns(template.schema) if template and template.schema else {}
        # This maps each field of the step's schema to its column.
        self._fields = make_unique_names(names, [*OUTPUT_COLUMNS.names, *manifest.optional_columns], "output_")
        fields = [self.schema.field(column).with_name(name) for name, column in self._fields.items()]
        self.value_type = pa.struct(fields) if fields else pa.string()

    def read(self, other_columns: list[str]) -> Iterator[tuple[Any, list[StepRow]]]:
        """Yield the rows a chunk at a time, as results and as a table that includes these columns."""
        columns = [*RESULT_COLUMNS, "changed_at", "content", "tool_calls", *self._fields.values(), STATE_COLUMN]
        position = 1
        for table in read_tables(self._path, [*columns, *other_columns]):
            values = zip(
                *(table[name].to_pylist() for name in RESULT_COLUMNS),
                table["changed_at"].cast(pa.int64()).to_pylist(),
                self._read_values(table),
                range(position, position + table.num_rows),
                strict=True,
            )
            yield table, [StepRow(*row) for row in values]
            position += table.num_rows

    def list_records(self, cells: list[str]) -> Iterator[tuple[str, bytes]]:
        """Yield the key and the encoded result of each row."""
        for table, rows in self.read([self.manifest.input_columns[name] for name in cells]):
            keys = self.make_keys([row.id for row in rows], table, rows, cells)
            yield from zip(keys, map(encode_step_row, rows), strict=True)

    def make_keys(self, ids: list[str], table: Any, rows: list[StepRow], cells: list[str]) -> list[str]:
        """Return the keys of a table's rows under these ids. The named input columns replace an id's row number."""
        if cells:
            values = python_rows(table.select([self.manifest.input_columns[name] for name in cells]))
            return [
                digest(list(map(format_value, row))) + row_id.partition("/")[2]
                for row_id, row in zip(ids, values, strict=True)
            ]
        may_repeat = self.manifest.has_ids
        return [
            make_key(
                row_id, is_repeat=may_repeat and row.status in EXCLUDED_STATUSES and decode_row_state(state).key == ""
            )
            for row_id, row, state in zip(ids, rows, table[STATE_COLUMN].to_pylist(), strict=True)
        ]

    def _read_values(self, table: Any) -> list[Any]:
        contents = table["content"].to_pylist()
        if not self._fields:
            return [text or calls for text, calls in zip(contents, table["tool_calls"].to_pylist(), strict=True)]
        fields = table.select(list(self._fields.values())).rename_columns(list(self._fields)).to_pylist()
        return [value if text else None for value, text in zip(fields, contents, strict=True)]


def _add_costs(rows: Sequence[StepRow | None], charged: list[int]) -> float | None:
    """Return the cost of those of a row's results that no row before it has counted, and record them in `charged`."""
    total = None
    for index, row in enumerate(rows):
        if row and row.cost_usd is not None:
            total = (total or 0.0) + (0.0 if row.position == charged[index] else row.cost_usd)
            charged[index] = row.position
    return total
