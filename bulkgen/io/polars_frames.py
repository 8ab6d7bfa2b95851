"""Handles the types that Polars and Arrow do not share. Polars is not a dependency of bulkgen."""

import importlib
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from bulkgen.errors import JobError

# Arrow has no such integers, and would get the address of each object in place of its value.
UNSUPPORTED_TYPES = ("Object", "Int128", "UInt128")


def polars_types(frame: Any) -> dict[str, Any]:
    """Return the type of each column of a Polars frame, and nothing for any other table."""
    polars = sys.modules.get("polars")
    return dict(frame.schema) if polars and isinstance(frame, polars.DataFrame) else {}


def require_arrow_types(frame: Any) -> None:
    for name, dtype in polars_types(frame).items():
        if str(dtype) in UNSUPPORTED_TYPES:
            raise JobError(
                f'The column "{name}" has the type {dtype}, which the Parquet output cannot hold. '
                "Drop it, or convert it to text."
            )


def to_polars(table: Any, output_names: Mapping[str, str], input_types: Mapping[str, Any]) -> Any:
    """Convert an output or a preview. `output_names` maps each input column to its name in the table."""
    polars = importlib.import_module("polars")
    for index, field in enumerate(table.schema):
        if pa.types.is_decimal256(field.type):  # Polars has no such type.
            table = table.set_column(index, field.name, table[index].cast(pa.string()))
    frame = polars.from_arrow(table)
    for name, output_name in output_names.items():
        # Parquet keeps every other type. The cast fails if a later run has put other values into the output.
        if isinstance(input_types.get(name), polars.Enum):
            with suppress(polars.exceptions.PolarsError):
                frame = frame.with_columns(frame[output_name].cast(input_types[name]))
    return frame
