"""Converts the Arrow columns that a template could not print, or that the Parquet output could not hold.

This happens while the input is read, so that a column is refused before anything is paid for.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from bulkgen.errors import JobError
from bulkgen.io.arrow import python_values
from bulkgen.io.pandas_values import describe_pandas_values
from bulkgen.text import load_json, to_json_text

# A field with this metadata holds JSON, for values that share no Arrow type.
MIXED_VALUES = {b"bulkgen": b"mixed"}


def require_unique_names(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise JobError(f'The input has {count} columns named "{name}". Give each a name of its own.')


def convert_column(field: Any, column: Any) -> tuple[Any, list[Any] | None]:
    """Return a column as the output holds it, and the values that templates see if they are not the column's own."""
    if field.metadata == MIXED_VALUES or _has_empty_struct(field.type):
        values = python_values(column)
        if field.metadata == MIXED_VALUES:
            values = [None if text is None else load_json(text) for text in values]
        texts = [value if value is None or isinstance(value, str) else to_json_text(value) for value in values]
        return pa.array(texts, pa.string()), values
    if pa.types.is_run_end_encoded(field.type):
        import pyarrow.compute as pc  # This is slow to load.

        return pc.run_end_decode(column), None
    if pa.types.is_dictionary(field.type) and column.dictionary.null_count:  # Parquet takes nulls only as indices.
        return column.dictionary_decode().dictionary_encode().cast(field.type), None
    return describe_pandas_values(field, column), None


def require_writable(table: Any) -> None:
    """Raise JobError for a column that Parquet cannot hold. Its type does not always tell, so this tries it."""
    for name, column in zip(table.column_names, table.columns, strict=True):
        if _is_plain(column.type):
            continue
        try:
            sink = pa.BufferOutputStream()
            pq.write_table(pa.table({name: column}), sink, compression="none")
            pq.ParquetFile(sink.getvalue()).read(use_threads=False)
        except pa.ArrowException:
            raise JobError(
                f'The column "{name}" has the type {column.type}, which the Parquet output cannot hold. '
                "Drop it, or convert it to text."
            ) from None


def _has_empty_struct(arrow_type: Any) -> bool:
    if pa.types.is_struct(arrow_type) and not arrow_type.num_fields:
        return True
    return any(_has_empty_struct(arrow_type.field(index).type) for index in range(arrow_type.num_fields))


def _is_plain(arrow_type: Any) -> bool:
    checks = (pa.types.is_string, pa.types.is_large_string, pa.types.is_integer, pa.types.is_float64)
    return any(check(arrow_type) for check in checks)
