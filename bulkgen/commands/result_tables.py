"""The tables behind `to_arrow`, `to_pandas` and `to_polars` of a summary and a preview."""

from collections.abc import Iterable, Mapping
from hashlib import blake2b
from typing import Any

import pyarrow.parquet as pq

from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError
from bulkgen.io.frames import is_pandas, to_frame
from bulkgen.io.pandas_output import PandasInput, to_pandas
from bulkgen.io.polars_frames import polars_types, to_polars
from bulkgen.io.storage import get_storage
from bulkgen.output.parquet import read_manifest
from bulkgen.output.withdrawals import require_decisions_written
from bulkgen.records import STATE_COLUMN, decode_row_state
from bulkgen.state.journal import Journal
from bulkgen.state.queries import current_ids_and_hashes


class OutputTable:
    """Reads a job's output each time that it is asked to."""

    def __init__(self, config: JobConfig, journal: Journal) -> None:
        self._output = config.files.output
        self._journal_name = config.files.journal
        self._input = _copy_pandas_input(config)
        self._polars_types = polars_types(to_frame(config.files.rows))
        # A later run may put other rows into the output, which would not line up with the input.
        self._requests_digest = _hash_requests(current_ids_and_hashes(journal)) if self._input else None

    def to_arrow(self) -> Any:
        table, _ = self._read()
        return table.drop_columns(STATE_COLUMN)

    def to_pandas(self) -> Any:
        table, output_names = self._read()
        positions = self._match_rows(table, output_names, self._input) if self._input else []
        return to_pandas(table.drop_columns(STATE_COLUMN), output_names, self._input, positions)

    def to_polars(self) -> Any:
        table, output_names = self._read()
        return to_polars(table.drop_columns(STATE_COLUMN), output_names, self._polars_types)

    def _read(self) -> tuple[Any, dict[str, str]]:
        """Return the output, and the name that each input column has in it."""
        with get_storage(self._output).fetch() as path:
            if not path.exists():
                raise JobError(f"There is no output at {self._output}. Run the job again.")
            manifest = read_manifest(path)
            if manifest is None:
                raise JobError(f"{self._output} was changed or damaged. Run the job, which writes it anew.")
            require_decisions_written(self._output, manifest, self._journal_name)
            return pq.read_table(path, partitioning=None).replace_schema_metadata(), manifest.input_columns

    def _match_rows(self, table: Any, output_names: Mapping[str, str], source: PandasInput) -> list[int]:
        """Return the position of each row's input row, or no positions if the rows are groups."""
        mismatch = JobError(f"{self._output} has other rows than this run was given. Run it again.")
        hashes = (decode_row_state(state).hash for state in table[STATE_COLUMN].to_pylist())
        if _hash_requests(zip(table["id"].to_pylist(), hashes, strict=True)) != self._requests_digest:
            raise mismatch
        if source.is_grouped:
            return []
        if any(name not in output_names for name in source.dimensions):
            raise mismatch
        positions = _find_input_positions(table, [output_names[name] for name in source.dimensions])
        if positions[-1] + 1 != len(source.frame):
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


def _copy_pandas_input(config: JobConfig) -> PandasInput | None:
    if not is_pandas(config.files.rows):
        return None
    # The copy shares its data, but does not follow the columns that the caller adds or drops later.
    frame = to_frame(config.files.rows).copy(deep=False)
    return PandasInput(frame, bool(config.reading.group), list(config.reading.dimensions))


def _hash_requests(ids_and_hashes: Iterable[tuple[str, str]]) -> str:
    """Return a digest of the id and the request hash of each row, in order."""
    hasher = blake2b(digest_size=16)
    for row_id, request_hash in ids_and_hashes:
        hasher.update(f"{row_id}\0{request_hash}\0".encode())
    return hasher.hexdigest()


def _find_input_positions(table: Any, dimension_columns: list[str]) -> list[int]:
    """Return the position of the input row that each row of the output was made from."""
    if not dimension_columns:
        return list(range(table.num_rows))
    positions = []
    position = -1
    current_id = None
    seen_ids: set[str] = set()
    for row_id, *values in zip(*(table[name].to_pylist() for name in ("id", *dimension_columns)), strict=True):
        # A row whose list was empty has no suffix, and an id that comes again belongs to a duplicate row.
        has_suffix = any(value is not None for value in values)
        input_id = row_id.rsplit("/", len(values))[0] if has_suffix else row_id
        if input_id != current_id or row_id in seen_ids:
            position += 1
            current_id = input_id
            seen_ids.clear()
        seen_ids.add(row_id)
        positions.append(position)
    return positions
