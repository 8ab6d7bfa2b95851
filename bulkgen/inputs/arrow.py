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
        values: list[Any] = column.to_pylist()
    except OverflowError:
        values = column.cast(pa.string()).to_pylist()
    return values


def python_rows(table: Any) -> list[tuple[Any, ...]]:
    return list(zip(*map(python_values, table.columns), strict=True))


def holds_times(kind: Any) -> bool:
    """Whether `python_values` may turn a whole column of this type into text for the sake of one value."""
    if pa.types.is_dictionary(kind):
        return holds_times(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return holds_times(kind.storage_type)
    return pa.types.is_temporal(kind) or any(holds_times(kind.field(place).type) for place in range(kind.num_fields))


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
