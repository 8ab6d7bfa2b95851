"""Joins the outputs of a job's steps into one table, which has a row for each row of the last step.

A row's id is that of its row in an earlier step, followed by the suffixes that `[each]` has added since. A run can be
stopped between two steps, so the outputs need not have the same rows, and a later one may not have seen an earlier
one's texts. Its results are then those that it will have once it has.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from bulkgen.io.arrow import python_rows
from bulkgen.io.cells import format_value
from bulkgen.io.columns import make_unique_names
from bulkgen.output.chain import hash_source, hash_text
from bulkgen.output.joined_results import (
    StepRow,
    catch_up,
    count_result,
    decode_step_row,
    encode_step_row,
    join_results,
    make_key,
)
from bulkgen.output.parquet import JOINED_COLUMNS, OUTPUT_COLUMNS, TIMESTAMP, read_schema, read_tables, table_from_rows
from bulkgen.output.restore import HISTORY_COLUMNS, read_history
from bulkgen.output.schema_columns import build_schema_columns
from bulkgen.output.step_texts import earlier_id
from bulkgen.records import AWAITS_STEP, STATE_COLUMN, JoinedCounts, Manifest, Shape, decode_row_state, digest
from bulkgen.state.decide import Decision, decide
from bulkgen.state.journal import Journal
from bulkgen.state.temp_tables import KeyedRecords

# These are the first fields of `StepRow`.
RESULT_COLUMNS = ("id", "status", "stale", "error_code", "error_message", "cost_usd")


class StepOutput(NamedTuple):
    """The output of one step. `path` is a local copy, and `manifest` is None if the step has no output yet."""

    name: str
    # These are the names that this step adds with `[each]` and `samples`.
    dimensions: list[str]
    path: Path
    manifest: Manifest | None


class JoinedChunk(NamedTuple):
    """Some joined rows, with what they were made from."""

    table: Any
    # For each row, this has each step's result, or None if the step lacks the row.
    steps: list[tuple[StepRow | None, ...]]

    @property
    def changed_at(self) -> Any:
        """An Arrow array of the last time that any of each row's texts changed."""
        times = [max((row.changed_at or 0 for row in rows if row), default=0) or None for rows in self.steps]
        return pa.array(times, TIMESTAMP)


def are_out_of_step(steps: Sequence[StepOutput]) -> bool:
    """Return whether a step has written its output since a later step that needs it did."""
    versions = {step.name: step.manifest.version for step in steps if step.manifest}
    return any(
        used.is_needed and used.version != versions.get(used.name, used.version)
        for step in steps
        if step.manifest
        for used in step.manifest.last_run.earlier_steps
    )


class JoinedRows:
    """Reads the joined rows. `scratch` is a temporary journal, in which the earlier steps' rows are indexed.

    `with_sources` and `step_columns` ask for the `sources` and the `cells` of each step's results.
    """

    def __init__(
        self,
        steps: Sequence[StepOutput],
        scratch: Journal,
        *,
        with_sources: bool = False,
        step_columns: Sequence[str] = (),
    ) -> None:
        self._scratch = scratch
        self.step_names = [step.name for step in steps]
        self._are_out_of_step = are_out_of_step(steps)
        self._readers = [
            _StepReader(
                step.path, step.manifest, step_columns, with_sources=with_sources, will_catch_up=self._are_out_of_step
            )
            if step.manifest
            else None
            for step in steps
        ]
        self._last = next(filter(None, reversed(self._readers)), None)
        self.has_ids = bool(self._last and self._last.manifest.has_ids)
        self._finders: list[_RowFinder | None] = []
        # These are the counts of the rows that the last call of `chunks` has yielded so far.
        self.counts = JoinedCounts()

        # This maps each column that is copied from the last output to its name there.
        self._copied = self._last.select_input_columns() if self._last else {}
        dimensions = [name for step in steps for name in step.dimensions]
        input_names = dict.fromkeys([*dimensions, *self._copied])
        # This maps the names of `[each]` and the input's columns to their names in the joined output.
        self.input_columns = make_unique_names(input_names, [*JOINED_COLUMNS.names, *self.step_names], "input_")
        value_types = (reader.value_type if reader else pa.string() for reader in self._readers)
        self._result_schema = pa.schema([*JOINED_COLUMNS, *map(pa.field, self.step_names, value_types)])
        types = {name: self._last.schema.field(column).type for name, column in self._copied.items() if self._last}
        input_fields = [pa.field(column, types.get(name, pa.string())) for name, column in self.input_columns.items()]
        self.schema = pa.schema([*self._result_schema, *input_fields])

    def tables(self) -> Iterator[Any]:
        return (chunk.table for chunk in self.chunks())

    def chunks(self) -> Iterator[JoinedChunk]:
        """Yield all the rows, in the order of the last step that has an output."""
        self.counts = JoinedCounts()
        last = self._last
        if last is None:
            return
        if not self._finders or any(finder and finder.is_for_one_pass for finder in self._finders):
            self._finders = [self._create_finder(reader, last) for reader in self._readers]
        # This has the last row of each step whose cost has been counted. The rows that it became are consecutive.
        charged = [0] * len(self._readers)
        for table, last_rows in last.read(list(self._copied.values())):
            absent: list[StepRow | None] = [None] * len(last_rows)
            by_step = [
                last_rows if reader is last else finder.find(table, last_rows) if finder else absent
                for reader, finder in zip(self._readers, self._finders, strict=True)
            ]
            steps: list[tuple[StepRow | None, ...]] = list(zip(*by_step, strict=True))
            results = []
            for last_row, rows in zip(last_rows, steps, strict=True):
                if self._are_out_of_step:
                    self._catch_up(rows)
                result = join_results(last_row.id, self.step_names, rows)
                count_result(self.counts, result)
                results.append((*result, _add_costs(rows, charged), *[row and row.value for row in rows]))
            inputs = [
                table[self._copied[name]] if name in self._copied else pa.nulls(table.num_rows, pa.string())
                for name in self.input_columns
            ]
            columns = [*table_from_rows(results, self._result_schema).columns, *inputs]
            yield JoinedChunk(pa.Table.from_arrays(columns, schema=self.schema), steps)

    def _create_finder(self, reader: "_StepReader | None", last: "_StepReader") -> "_RowFinder | None":
        """Return the finder of an earlier step's rows, unless the last step has not seen how it multiplies them."""
        if reader is None or reader is last or last.dimensions[: len(reader.dimensions)] != reader.dimensions:
            return None
        return _RowFinder(reader, last, self._scratch)

    def _catch_up(self, rows: Sequence[StepRow | None]) -> None:
        """Change one row's results as the later steps will once they have seen the earlier steps' texts."""
        by_name = {name: row for name, row in zip(self.step_names, rows, strict=True) if row}
        for reader, row in zip(self._readers, rows, strict=True):
            if reader and row and row.history:
                last_run = reader.manifest.last_run
                history = catch_up(row.history, by_name, last_run)
                if history is not row.history:
                    _change_result(row, decide(row.history, last_run.rules), decide(history, last_run.rules))


class _StepReader:
    """Reads the results from the output of one step."""

    def __init__(
        self, path: Path, manifest: Manifest, columns: Sequence[str], *, with_sources: bool, will_catch_up: bool
    ) -> None:
        self._path = path
        self._with_sources = with_sources or will_catch_up
        self._with_history = will_catch_up and bool(manifest.last_run.needed_steps)
        self.manifest = manifest
        self.schema = read_schema(path)
        self.dimensions = (manifest.last_run.shape or Shape()).each
        self._cell_columns = [name for name in columns if name in (*OUTPUT_COLUMNS.names, *manifest.optional_columns)]
        template = manifest.last_request_template
        names = build_schema_columns(template.schema) if template and template.schema else {}
        # This maps each field of the step's schema to its column.
        self._fields = make_unique_names(names, [*OUTPUT_COLUMNS.names, *manifest.optional_columns], "output_")
        fields = [self.schema.field(column).with_name(name) for name, column in self._fields.items()]
        self.value_type = pa.struct(fields) if fields else pa.string()

    def select_input_columns(self) -> dict[str, str]:
        """Return the manifest's input columns, without the copies of earlier steps' texts."""
        copies = {step.name for step in self.manifest.last_run.earlier_steps}
        return {name: column for name, column in self.manifest.input_columns.items() if name not in copies}

    def read(self, other_columns: list[str]) -> Iterator[tuple[Any, list[StepRow]]]:
        """Yield the rows a chunk at a time, as a table that includes these columns and as results."""
        columns = [*RESULT_COLUMNS, *HISTORY_COLUMNS, "changed_at", STATE_COLUMN, *self._fields.values()]
        position = 1
        for table in read_tables(self._path, list(dict.fromkeys([*columns, *self._cell_columns, *other_columns]))):
            values = zip(
                *(table[name].to_pylist() for name in RESULT_COLUMNS),
                table["changed_at"].cast(pa.int64()).to_pylist(),
                self._read_values(table),
                range(position, position + table.num_rows),
                strict=True,
            )
            rows = [StepRow(*row) for row in values]
            self._add_states(table, rows)
            if self._cell_columns:
                for row, cells in zip(rows, table.select(self._cell_columns).to_pylist(), strict=True):
                    row.cells = cells
            yield table, rows
            position += table.num_rows

    def _read_values(self, table: Any) -> list[Any]:
        contents = table["content"].to_pylist()
        if not self._fields:
            return [text or calls for text, calls in zip(contents, table["tool_calls"].to_pylist(), strict=True)]
        fields = table.select(list(self._fields.values())).rename_columns(list(self._fields)).to_pylist()
        return [value if text else None for value, text in zip(fields, contents, strict=True)]

    def _add_states(self, table: Any, rows: list[StepRow]) -> None:
        """Add what the private column says about the rows. That of the usual row is not worth decoding."""
        if not self._with_sources and all(row.status == "ok" for row in rows):
            return
        has_ids = self.manifest.has_ids
        for row, cells in zip(rows, table.select([STATE_COLUMN, *HISTORY_COLUMNS]).to_pylist(), strict=True):
            state = decode_row_state(cells[STATE_COLUMN])
            row.awaits_text = state.exclusion == AWAITS_STEP
            row.is_repeat = has_ids and state.key == ""
            if self._with_sources and (cells["content"] or cells["tool_calls"]):
                hashes = (hash_text(cells["content"], cells["tool_calls"]), *state.replaced_texts)
                row.sources = [hash_source(row.id if has_ids else "", text_hash) for text_hash in hashes]
            if self._with_history:
                row.history = read_history(cells | {"position": row.position}, state)


class _RowFinder:
    """Finds an earlier step's result for each row of the last step.

    Without ids, a row's number means nothing between two different inputs. Rows are then matched by their cells, and
    equal rows in order.
    """

    def __init__(self, earlier: _StepReader, last: _StepReader, scratch: Journal) -> None:
        self._earlier = earlier
        self._last = last
        has_ids = earlier.manifest.has_ids and last.manifest.has_ids
        has_same_input = earlier.manifest.last_run.input_digest == last.manifest.last_run.input_digest
        shared = [name for name in last.select_input_columns() if name in earlier.select_input_columns()]
        self._cell_names = [] if has_ids or has_same_input else shared
        self.is_for_one_pass = bool(self._cell_names)
        self._found_key = ""
        self._found: bytes | None = None
        with scratch.transaction():
            self._records = KeyedRecords(scratch, self._list_records())

    def find(self, table: Any, rows: list[StepRow]) -> list[StepRow | None]:
        """Return the result for each row of a table of the last output. The tables must come in order."""
        ids = [row.id for row in rows]
        suffix_count = len(self._earlier.dimensions)
        if len(self._last.dimensions) > suffix_count:
            columns = [self._last.manifest.input_columns[name] for name in self._last.dimensions]
            values = python_rows(table.select(columns))
            ids = [earlier_id(row_id, cells, suffix_count) for row_id, cells in zip(ids, values, strict=True)]
        digests = self._hash_cells(self._last, table)
        found: list[StepRow | None] = []
        for index, row in enumerate(rows):
            key = make_key(ids[index], is_repeat=row.is_repeat)
            if key != self._found_key:
                self._found_key = key
                self._found = self._records.find(digests[index], remove=True) if digests else self._records.find(key)
            found.append(decode_step_row(self._found) if self._found else None)
        return found

    def _list_records(self) -> Iterator[tuple[str, bytes]]:
        earlier = self._earlier
        for table, rows in earlier.read([earlier.manifest.input_columns[name] for name in self._cell_names]):
            keys = self._hash_cells(earlier, table) or [make_key(row.id, is_repeat=row.is_repeat) for row in rows]
            yield from zip(keys, map(encode_step_row, rows), strict=True)

    def _hash_cells(self, reader: _StepReader, table: Any) -> list[str]:
        """Return a digest of each row's cells, or none if rows are matched by id."""
        if not self._cell_names:
            return []
        rows = python_rows(table.select([reader.manifest.input_columns[name] for name in self._cell_names]))
        return [digest(list(map(format_value, row))) for row in rows]


def _change_result(row: StepRow, old: Decision, new: Decision) -> None:
    """Give a step's result the new decision in place of the old one, from which its output was written."""
    row.status = new.status
    row.stale = new.stale
    row.error_code = new.failure.code if new.failure else None
    row.error_message = new.failure.message if new.failure else None
    row.is_withheld = (new.content, new.draft) != (old.content, old.draft)
    if new.content != old.content:
        # The output has no other text for the row. One that the row goes back to appears when its step is written.
        row.value = None
        row.sources = []
        row.stale = False
        row.status = "pending" if new.status == "ok" else new.status


def _add_costs(rows: Sequence[StepRow | None], charged: list[int]) -> float | None:
    """Return the cost of those of a row's results that no row before it has counted, and record them in `charged`."""
    total = None
    for index, row in enumerate(rows):
        if row and row.cost_usd is not None:
            total = (total or 0.0) + (0.0 if row.position == charged[index] else row.cost_usd)
            charged[index] = row.position
    return total
