"""Arrow columns as Python values."""

from typing import Any

import pyarrow as pa


def python_values(column: Any) -> list[Any]:
    """Times lose their nanoseconds, which Python cannot hold, and a date beyond its years becomes text."""
    if pa.types.is_float32(column.type):
        column = column.cast(pa.string()).cast(pa.float64())  # 2.1, not 2.0999999046325684
    elif (coarser := _without_nanoseconds(column.type)) != column.type:
        column = column.cast(coarser, safe=False)
    try:
        return list(column.to_pylist())
    except OverflowError:
        return list(column.cast(pa.string()).to_pylist())


def python_rows(table: Any) -> list[tuple[Any, ...]]:
    return list(zip(*map(python_values, table.columns), strict=True))


def _without_nanoseconds(kind: Any) -> Any:
    if getattr(kind, "unit", None) == "ns":
        if pa.types.is_timestamp(kind):
            return pa.timestamp("us", kind.tz)
        return pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        item = kind.value_field.with_type(_without_nanoseconds(kind.value_type))
        return pa.list_(item) if pa.types.is_list(kind) else pa.large_list(item)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_nanoseconds(field.type)) for field in kind])
    return kind
