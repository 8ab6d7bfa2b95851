"""Reads the output of an earlier job as the input of a chained job. `output/chain.py` explains what a source is."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from bulkgen.cancellation import CancelCheck
from bulkgen.errors import JobError
from bulkgen.io.arrow import is_text_type, python_rows
from bulkgen.io.cells import format_value
from bulkgen.io.chunks import ReadOptions, RowChunk
from bulkgen.io.columns import find_column
from bulkgen.io.formats import detect_format, read_chunks
from bulkgen.io.parquet import ArrowChunk
from bulkgen.output.chain import (
    Chain,
    ChainedOutput,
    find_parts,
    hash_source,
    hash_text,
    is_joined_table,
    is_output_table,
    open_chain,
    require_usable,
)
from bulkgen.output.parquet import (
    OPTIONAL_COLUMNS,
    OUTPUT_COLUMNS,
    read_joined_manifest,
    read_manifest,
    read_schema,
    read_tables,
)
from bulkgen.records import NO_SOURCE, STATE_COLUMN, Json, RowState, Shape, Upstream, decode_row_state
from bulkgen.state.database import open_temporary
from bulkgen.state.filled import FilledCells, with_original_values

RESULT_COLUMNS = (*OUTPUT_COLUMNS.names, *OPTIONAL_COLUMNS.names)
# These decide whether a row is skipped, and what its source is.
SOURCE_COLUMNS = ("id", "status", "content", "tool_calls", STATE_COLUMN)


class UpstreamOutput:
    """The rows of an earlier job. `chain` is None if they come as a table or an export, and not as the output file."""

    def __init__(self, columns: list[str], chain: Chain | None) -> None:
        self._columns = columns
        self._chain = chain
        self._manifest = chain.outputs[0].manifest if chain else None
        self.has_ids = self._manifest.has_ids if self._manifest else True
        self.versions = chain.versions if chain else []

    @property
    def record(self) -> Upstream:
        """Return what the chained job stores about this output."""
        if self._manifest is None:
            return Upstream()
        return Upstream(self._manifest.version, self._manifest.last_run.feed_shape or Shape())

    def adapt(self, chunks: Iterable[RowChunk]) -> Iterator[RowChunk]:
        """Blank the texts that a job further back has withdrawn, and undo what the earlier job filled into the feed."""
        if self._chain is None:
            yield from chunks
            return
        output = self._chain.outputs[0]
        with open_restorer(output, output.manifest.input_columns) as restore:
            for chunk in chunks:
                table = chunk.table
                if self._chain.may_have_withdrawn_texts:
                    table = self._blank_withdrawn_texts(table, self._chain)
                table = restore(table)
                yield chunk if table is chunk.table else ArrowChunk(output.path, chunk.line_numbers[0], table)

    def use_columns(self, names: Collection[str], *, reads_any_column: bool) -> None:
        """Take note of the columns that the job's templates name, which matter only if a row has several texts."""

    def is_skipped(self, rows: list[Json]) -> bool:
        """Return whether the earlier job skips, or has no text for, all the rows that a row is made from."""
        return all(row.get("status") == "skipped" or not _has_text(row) for row in rows)

    def find_sources(self, rows: list[Json]) -> tuple[str, str]:
        """Return the `source` and the `replaced_sources` of a row that is made from these rows."""
        sources = []
        replaced = []
        for row in filter(_has_text, rows):
            row_id = format_value(row.get("id")) if self.has_ids else ""
            sources.append(hash_source(row_id, hash_text(row.get("content"), row.get("tool_calls"))))
            state = _decode_state(row.get(STATE_COLUMN))
            replaced += [hash_source(row_id, text_hash) for text_hash in state.replaced_texts]
        return " ".join(sources) or NO_SOURCE, " ".join(replaced)

    def require_clear_names(self, key: str, names: Iterable[str]) -> None:
        """Raise JobError if the setting `key` means a field of the earlier schema, but would get a result column."""
        fields = self._schema_columns()
        for name in names:
            column = find_column(name, self._columns)
            if column in RESULT_COLUMNS and f"output_{column}" in fields:
                raise JobError(
                    f'{key} uses "{name}", which is a column of bulkgen. The earlier job\'s schema has a field of that '
                    f"name too, and its column is output_{column}. Use that name."
                )

    def _schema_columns(self) -> list[str]:
        """Return the columns of the earlier job's schema, which come before those of its input."""
        names = [name for name in self._columns if name not in RESULT_COLUMNS]
        if self._manifest:
            return [name for name in names if name not in self._manifest.input_columns.values()]
        return list(takewhile(lambda name: not name.startswith("input_"), names))

    def _blank_withdrawn_texts(self, table: Any, chain: Chain) -> Any:
        is_withdrawn = [chain.is_withdrawn(_decode_state(state)) for state in table[STATE_COLUMN].to_pylist()]
        if not any(is_withdrawn):
            return table
        # Taking a null index gives a null of any type.
        indexes = pa.array([None if flag else index for index, flag in enumerate(is_withdrawn)], pa.int64())
        for name in ("content", "tool_calls", "reasoning", *self._schema_columns()):
            table = table.set_column(table.column_names.index(name), name, table[name].take(indexes))
        return table


@contextmanager
def open_upstream(name: str, path: Path, check_cancelled: CancelCheck) -> Iterator[UpstreamOutput | None]:
    """Open a job's input as the output of an earlier job, or give None if it is not one. `path` is its local copy."""
    manifest = read_manifest(path) if path.is_file() else None
    if manifest is None and (joined := read_joined_manifest(path) if path.is_file() else None):
        from bulkgen.plan.joined_upstream import open_joined_upstream  # Only the reader of joined rows loads this.

        with open_joined_upstream(name, path, joined, check_cancelled) as upstream:
            yield upstream
        return
    if manifest is None:
        columns = _peek_columns(path)
        if STATE_COLUMN in columns:
            find_parts(name, path, check_cancelled)  # This refuses a folder that has an outdated output.
        if is_output_table(columns):
            yield UpstreamOutput(columns, None)
        elif is_joined_table(columns):
            from bulkgen.plan.joined_upstream import JoinedTable

            yield JoinedTable(columns, None)
        else:
            yield None
        return
    output = ChainedOutput(name, path, manifest)
    require_usable(output)
    with open_chain(output, check_cancelled) as chain:
        yield UpstreamOutput(read_schema(path).names, chain)


@contextmanager
def open_restorer(output: ChainedOutput, input_columns: Mapping[str, str]) -> Iterator[Callable[[Any], Any]]:
    """Yield a function that undoes in a table of this output's rows what its job has filled into the feed.

    `input_columns` maps each input column to its name in such a table.
    """
    with open_temporary() as scratch:
        filled = FilledCells(scratch)
        with scratch.transaction():
            names = _load_filled_cells(output, filled)
        columns = {name: column for name, column in input_columns.items() if name in names}
        yield lambda table: _restore_original_values(table, output, filled, columns) if columns else table


def _peek_columns(path: Path) -> list[str]:
    """Return the columns of an input's first rows. The scan reports an input that cannot be read."""
    with suppress(JobError):
        # A workbook is too slow to open twice, and documents have fixed columns.
        if detect_format(path).name not in ("xlsx", "documents"):
            chunks: Any = read_chunks(path, ReadOptions(expected_columns=("status", "content")))
            with closing(chunks):
                return next((chunk.column_names for chunk in chunks), [])
    return []


def _has_text(row: Json) -> bool:
    return bool(row.get("content") or row.get("tool_calls"))


def _decode_state(value: object) -> RowState:
    """Decode a row's state column. A table has none, and another program may have changed it."""
    if isinstance(value, str):
        with suppress(msgspec.DecodeError):
            return decode_row_state(value)
    return RowState()


def _load_filled_cells(output: ChainedOutput, filled: FilledCells) -> set[str]:
    """Copy the output's records of filled cells, and return the input columns that they are about.

    This needs a pass of its own, because with `each` a row may print a cell that a later row has filled.
    """
    columns: set[str] = set()
    for table in read_tables(output.path, ["id", STATE_COLUMN]):
        for row_id, encoded_state in python_rows(table):
            if record := _decode_state(encoded_state).filled:
                product, cells = record
                filled.restore(row_id, product, cells)
                columns.update(cell.column for cell in cells)
    return columns


def _restore_original_values(table: Any, output: ChainedOutput, filled: FilledCells, columns: dict[str, str]) -> Any:
    """Replace each text that `fill` wrote with the value that the earlier job's prompts see there."""
    suffix_count = len((output.manifest.last_run.feed_shape or Shape()).each)
    output_names = {name: column for name, column in columns.items() if is_text_type(table[column].type)}
    rows = []
    for row_id, *values in python_rows(table.select(["id", *output_names.values()])):
        records = filled.for_base_id(row_id.rsplit("/", suffix_count)[0]).values()
        row = dict(zip(output_names, values, strict=True))
        rows.append(with_original_values(row, 0, [cell for cells in records for cell in cells]))
    for name, column in output_names.items():
        texts = [row[name] if isinstance(row[name], str | None) else format_value(row[name]) for row in rows]
        table = table.set_column(table.column_names.index(column), column, pa.array(texts, table[column].type))
    return table
