"""Turns an output into a pandas DataFrame that lines up with the frame that was its input."""

import importlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import blake2b
from typing import Any, NamedTuple

import pyarrow as pa

from bulkgen.io.arrow_types import convert_column
from bulkgen.io.frames import CONVERSION_ERRORS, convert_series, pandas_columns, to_frame
from bulkgen.records import STATE_COLUMN, decode_row_state


class PandasInput(NamedTuple):
    """The frame or Series that a job was given, and how the job turned its rows into those of the output."""

    rows: Any
    is_grouped: bool
    # The names of `each` and `samples`, which multiply the rows.
    dimensions: list[str]
    # This is the result of `hash_requests` for the run's rows. A later run may have put other rows into the output.
    requests_digest: str


def hash_requests(ids_and_hashes: Iterable[tuple[str, str]]) -> str:
    """Return a digest of the id and the request hash of each row, in order."""
    hasher = blake2b(digest_size=16)
    for row_id, request_hash in ids_and_hashes:
        hasher.update(f"{row_id}\0{request_hash}\0".encode())
    return hasher.hexdigest()


def to_pandas(table: Any, output_names: Mapping[str, str], source: PandasInput | None) -> Any | None:
    """Convert an output. Return None if its rows are not those of `source`.

    `output_names` maps each input column to its name in the output.
    """
    if source:
        hashes = (decode_row_state(state).hash or "" for state in table[STATE_COLUMN].to_pylist())
        if hash_requests(zip(table["id"].to_pylist(), hashes, strict=True)) != source.requests_digest:
            return None
    frame = table.drop_columns(STATE_COLUMN).to_pandas()
    for name in output_names.values():
        if table[name].null_count and (pa.types.is_integer(table[name].type) or pa.types.is_boolean(table[name].type)):
            # NumPy has no missing integer, and a float would round a large one.
            frame[name] = _to_nullable(table[name])
    if source is None:
        return frame

    original = to_frame(source.rows)
    positions = None
    if not source.is_grouped:
        dimension_columns = [output_names.get(name, "") for name in source.dimensions]
        if "" in dimension_columns:
            return None
        positions = _find_input_positions(table, dimension_columns)
        if positions[-1] + 1 != len(original):
            return None
    for name, series in pandas_columns(original).items():
        input_name = f"input_{name}" if name in source.dimensions else name
        if output_name := output_names.get(input_name):
            if positions and _has_same_values(name, series, positions, table[output_name]):
                frame[output_name] = series.iloc[positions].set_axis(frame.index)
            elif series.dtype != object:
                with suppress(*CONVERSION_ERRORS):
                    frame[output_name] = _restore_dtype(frame[output_name], series.dtype)
    return frame.set_axis(original.index.take(positions)) if positions else frame


def _to_nullable(column: Any) -> Any:
    """Convert a column of integers or booleans to the type of pandas that can hold a missing value."""
    dtype = str(column.type).replace("int", "Int").replace("uI", "UI").replace("bool", "boolean")
    return importlib.import_module("pandas").array(column.to_pylist(), dtype)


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


def _has_same_values(name: str, series: Any, positions: list[int], column: Any) -> bool:
    """Return whether the output's column was made from this series, and not from that of a later run."""
    expected, _ = convert_column(*convert_series(name, series.iloc[positions]))
    if pa.types.is_dictionary(expected.type):
        expected = expected.dictionary_decode()
    with suppress(*CONVERSION_ERRORS):
        return bool(column.cast(expected.type).equals(pa.chunked_array([expected])))
    return False


def _restore_dtype(series: Any, dtype: Any) -> Any:
    categories = getattr(dtype, "categories", None)
    if categories is None:
        return series.astype(dtype)
    # Periods and intervals are stored as text, so categories are matched by their text.
    by_text = {str(category): category for category in categories}
    values = series.astype(object).map(lambda value: by_text.get(str(value), value), na_action="ignore")
    return values.astype(dtype) if values.dropna().isin(categories).all() else series
