"""Turns an output or a preview into a pandas DataFrame that lines up with the frame that was its input."""

import importlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from bulkgen.io.arrow_types import convert_column
from bulkgen.io.frames import CONVERSION_ERRORS, convert_series, pandas_columns


class PandasInput(NamedTuple):
    """The frame that a job was given, and how the job turned its rows into those of the output."""

    frame: Any
    is_grouped: bool
    # The names of `each` and `samples`, which multiply the rows.
    dimensions: list[str]


def to_pandas(table: Any, output_names: Mapping[str, str], source: PandasInput | None, positions: list[int]) -> Any:
    """Convert an output or a preview. `output_names` maps each input column to its name in the table.

    `positions` has the position in `source` of each row's input row. It is empty if the rows are groups.
    """
    frame = table.to_pandas()
    for name in output_names.values():
        if table[name].null_count and (pa.types.is_integer(table[name].type) or pa.types.is_boolean(table[name].type)):
            # NumPy has no missing integer, and a float would round a large one.
            frame[name] = _to_nullable(table[name])
    if source is None:
        return frame

    for name, series in pandas_columns(source.frame).items():
        input_name = f"input_{name}" if name in source.dimensions else name
        if output_name := output_names.get(input_name):
            if positions and _has_same_values(name, series, positions, table[output_name]):
                frame[output_name] = series.iloc[positions].set_axis(frame.index)
            elif series.dtype != object:
                with suppress(*CONVERSION_ERRORS):
                    frame[output_name] = _restore_dtype(frame[output_name], series.dtype)
    return frame.set_axis(source.frame.index.take(positions)) if positions else frame


def _to_nullable(column: Any) -> Any:
    """Convert a column of integers or booleans to the type of pandas that can hold a missing value."""
    dtype = str(column.type).replace("int", "Int").replace("uI", "UI").replace("bool", "boolean")
    return importlib.import_module("pandas").array(column.to_pylist(), dtype)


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
