"""Arrow columns as Python values."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa


def python_values(column: Any) -> list[Any]:
    """Times lose their nanoseconds, which Python cannot hold, and a date beyond its years becomes text."""
    if any(map(pa.types.is_float32, _types_in(column.type))):
        # By way of text it is 2.1, and not 2.0999999046325684.
        as_text = _retyped(column.type, lambda leaf: pa.string() if pa.types.is_float32(leaf) else leaf)
        as_double = _retyped(column.type, lambda leaf: pa.float64() if pa.types.is_float32(leaf) else leaf)
        column = column.cast(as_text).cast(as_double)
    if any(getattr(kind, "unit", None) == "ns" for kind in _types_in(column.type)):
        column = column.cast(_retyped(column.type, _without_nanoseconds), safe=False)
    try:
        return _listed(column)
    except OverflowError:
        as_text = _retyped(column.type, lambda leaf: pa.string() if holds_times(leaf) else leaf)
        return _listed(column.cast(as_text))


def python_rows(table: Any) -> list[tuple[Any, ...]]:
    return list(zip(*map(python_values, table.columns), strict=True))


def storable_values(column: Any) -> list[Any]:
    """Python values from which `array_of` makes the very same column."""
    return list(column.cast(_storable_type(column.type)).to_pylist())


def array_of(storable: list[Any], kind: Any) -> Any:
    return pa.array(storable, _storable_type(kind)).cast(kind)


def _storable_type(kind: Any) -> Any:
    def storable(leaf: Any) -> Any:
        if pa.types.is_dictionary(leaf):
            return _storable_type(leaf.value_type)
        if isinstance(leaf, pa.BaseExtensionType):
            return _storable_type(leaf.storage_type)
        if pa.types.is_temporal(leaf):
            return pa.int32() if leaf.bit_width == 32 else pa.int64()
        return leaf

    return _retyped(kind, storable)


def without_views(kind: Any) -> Any:
    """Few of Arrow's functions take the view types, which Polars writes."""
    plain = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}

    def changed(leaf: Any) -> Any:
        if pa.types.is_dictionary(leaf) and leaf.value_type in plain:
            return pa.dictionary(pa.int32(), plain[leaf.value_type])
        return next((usual for view, usual in plain.items() if leaf == view), leaf)

    return _retyped(kind, changed) if any(each == view for each in _types_in(kind) for view in plain) else kind


def holds_times(kind: Any) -> bool:
    """Whether `python_values` may turn a whole column of this type into text for the sake of one value."""
    return any(map(pa.types.is_temporal, _types_in(kind)))


def _listed(column: Any) -> list[Any]:
    """A map becomes an object, in which the last of a repeated key counts, as in JSON."""
    if any(map(pa.types.is_map, _types_in(column.type))):
        with warnings.catch_warnings(action="ignore"), suppress(TypeError):  # keys that are lists stay in pairs
            return list(column.to_pylist(maps_as_pydicts="lossy"))
    return list(column.to_pylist())


def _types_in(kind: Any) -> Iterator[Any]:
    yield kind
    if pa.types.is_dictionary(kind):
        yield from _types_in(kind.value_type)
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _types_in(kind.storage_type)
    else:
        for place in range(kind.num_fields):
            yield from _types_in(kind.field(place).type)


def _retyped(kind: Any, change: Callable[[Any], Any]) -> Any:
    """The same nesting, with `change` made to each type at its ends."""

    def changed(field: Any) -> Any:
        return field.with_type(_retyped(field.type, change))

    if pa.types.is_map(kind):
        return pa.map_(changed(kind.key_field), changed(kind.item_field))
    if pa.types.is_struct(kind):
        return pa.struct(map(changed, kind))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(changed(kind.value_field), kind.list_size)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(changed(kind.value_field))
    return change(kind)


def _without_nanoseconds(kind: Any) -> Any:
    if getattr(kind, "unit", None) != "ns":
        return kind
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")
