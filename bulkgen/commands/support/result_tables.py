"""The tables behind `to_arrow`, `to_pandas` and `to_polars` of a summary and a preview."""

from collections.abc import Iterable, Iterator
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError
from bulkgen.io.arrow import python_rows
from bulkgen.io.frames import is_pandas, to_frame
from bulkgen.io.pandas_output import PandasInput, to_pandas
from bulkgen.io.polars_frames import polars_types, to_polars
from bulkgen.io.storage import get_storage
from bulkgen.output.chain import ChainedOutput, require_withdrawals_written
from bulkgen.output.parquet import read_manifest, read_tables
from bulkgen.output.withdrawals import require_decisions_written
from bulkgen.records import STATE_COLUMN, decode_row_state
from bulkgen.state.journal import Journal
from bulkgen.state.queries import current_ids_and_hashes


class ReadOutput(NamedTuple):
    """The rows of an output, without its private column."""

    table: Any
    # This maps each input column to its name in the table.
    output_names: dict[str, str]
    # This is a digest of the rows' ids and requests, if the input is a pandas frame.
    requests_digest: str | None


class OutputTable:
    """Reads a job's output each time that it is asked to."""

    def __init__(self, config: JobConfig, journal: Journal) -> None:
        self._output = config.files.output
        self._journal_name = config.files.journal
        self._input = _copy_pandas_input(config)
        self._polars_types = polars_types(to_frame(config.files.rows))
        # A later run may put other rows into the output, which would not line up with the input.
        self._requests_digest = self._digest_requests(current_ids_and_hashes(journal)) if self._input else None
        self._stages = _list_stages(config)

    def to_arrow(self) -> Any:
        return self._read().table

    def to_pandas(self) -> Any:
        output = self._read()
        positions = self._match_rows(output, self._input) if self._input else []
        return to_pandas(output.table, output.output_names, self._input, positions)

    def to_polars(self) -> Any:
        output = self._read()
        return to_polars(output.table, output.output_names, self._polars_types)

    def _read(self) -> ReadOutput:
        with get_storage(self._output).fetch() as path:
            if not path.exists():
                raise JobError(f"There is no output at {self._output}. Run the job again.")
            manifest = read_manifest(path)
            if manifest is None:
                raise JobError(f"{self._output} was changed or damaged. Run the job to write it again.")
            require_decisions_written(self._output, manifest, self._journal_name)
            require_withdrawals_written(ChainedOutput(self._output, path, manifest), lambda: None)
            table = pq.read_table(path, partitioning=None).replace_schema_metadata().drop_columns(STATE_COLUMN)
            return ReadOutput(table, manifest.input_columns, self._digest_requests(read_request_hashes(path)))

    def _digest_requests(self, ids_and_hashes: Iterable[tuple[str, str]]) -> str | None:
        """Return a digest of the id and the request hash of each row, in order, if a pandas input needs one."""
        if self._input is None:
            return None
        hasher = blake2b(digest_size=16)
        for row_id, request_hash in ids_and_hashes:
            hasher.update(f"{row_id}\0{request_hash}\0".encode())
        return hasher.hexdigest()

    def _match_rows(self, output: ReadOutput, source: PandasInput) -> list[int]:
        """Return the position of each row's input row, or no positions if the rows are groups."""
        mismatch = JobError(
            f"{self._output} now holds different rows from those that this run was given. Run the job again."
        )
        if output.requests_digest != self._requests_digest:
            raise mismatch
        if source.is_grouped:
            return []
        if any(name not in output.output_names for name in source.dimensions):
            raise mismatch
        stages = [[output.output_names[name] for name in names] for names in self._stages]
        positions = _find_input_positions(output.table, stages)
        if not positions or positions[-1] + 1 != len(source.frame):
            raise mismatch
        return positions


class PreviewTable:
    """Holds the previewed rows. `positions` has the position in the input of each one's input row."""

    def __init__(self, config: JobConfig, table: Any, output_names: dict[str, str], positions: list[int]) -> None:
        self._input = _copy_pandas_input(config)
        self._polars_types = polars_types(to_frame(config.files.rows))
        self._table = table
        self._output_names = output_names
        self._positions = [] if config.reading.group else positions

    def to_arrow(self) -> Any:
        return self._table

    def to_pandas(self) -> Any:
        return to_pandas(self._table, self._output_names, self._input, self._positions)

    def to_polars(self) -> Any:
        return to_polars(self._table, self._output_names, self._polars_types)


def read_request_hashes(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the id and the request hash of each row in an output."""
    for table in read_tables(path, ["id", STATE_COLUMN]):
        for row_id, encoded_state in python_rows(table):
            yield row_id, decode_row_state(encoded_state).hash


def _copy_pandas_input(config: JobConfig) -> PandasInput | None:
    if not is_pandas(config.files.rows):
        return None
    # The copy shares its data, but does not follow the columns that the caller adds or drops later.
    frame = to_frame(config.files.rows).copy(deep=False)
    return PandasInput(frame, bool(config.reading.group), [name for names in _list_stages(config) for name in names])


def _list_stages(config: JobConfig) -> list[list[str]]:
    """Return the names in `each` and `samples`, with a list for each step that has multiplied the job's rows."""
    earlier = [step.dimensions for step in config.step.earlier] if config.step else []
    own = [job.reading.dimensions for job in config.steps.values() or [config]]
    return [list(dimensions) for dimensions in (*earlier, *own) if dimensions]


def _find_input_positions(table: Any, stages: list[list[str]]) -> list[int]:
    """Return the position of the input row that each row of the output was made from. `stages` has column names."""
    if not stages:
        return list(range(table.num_rows))
    # A row whose list was empty has no suffix from that stage.
    suffix_counts = [
        [len(names) if any(value is not None for value in row) else 0 for row in python_rows(table.select(names))]
        for names in stages
    ]
    positions = []
    position = -1
    current_id = None
    seen_ids: set[str] = set()
    for row_id, *counts in zip(table["id"].to_pylist(), *suffix_counts, strict=True):
        input_id = row_id.rsplit("/", sum(counts))[0]
        # An id that comes again belongs to a duplicate row.
        if input_id != current_id or row_id in seen_ids:
            position += 1
            current_id = input_id
            seen_ids.clear()
        seen_ids.add(row_id)
        positions.append(position)
    return positions
