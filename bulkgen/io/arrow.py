"""Conversion between Arrow columns and Python values."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa


def python_values(column: Any) -> list[Any]:
    """Return a column's values as Python objects.

    Times lose their nanoseconds, which Python cannot hold. If a date is outside Python's range of years, all the
    dates and times of the column become text.
    """
    if any(map(pa.types.is_float32, _walk_types(column.type))):
        # Casting through text gives 2.1, where a direct cast would give 2.0999999046325684.
        text_type = _map_leaf_types(column.type, lambda leaf: pa.string() if pa.types.is_float32(leaf) else leaf)
        double_type = _map_leaf_types(column.type, lambda leaf: pa.float64() if pa.types.is_float32(leaf) else leaf)
        column = column.cast(text_type).cast(double_type)
    if any(map(_has_nanoseconds, _walk_types(column.type))):
        column = column.cast(_map_leaf_types(column.type, _drop_nanoseconds), safe=False)
    try:
        return _to_list(column)
    except OverflowError:
        text_type = _map_leaf_types(column.type, lambda leaf: pa.string() if contains_temporal(leaf) else leaf)
        return _to_list(column.cast(text_type))


def python_rows(table: Any) -> list[tuple[Any, ...]]:
    """Return a table's rows as tuples of Python values."""
    return list(zip(*map(python_values, table.columns), strict=True))


def storable_values(column: Any) -> list[Any]:
    """Return Python values that lose nothing, so that `restore_array` can rebuild exactly the same column."""
    return list(column.cast(_storable_type(column.type)).to_pylist())


def restore_array(values: list[Any], arrow_type: Any) -> Any:
    """Rebuild a column from the result of `storable_values`."""
    return pa.array(values, _storable_type(arrow_type)).cast(arrow_type)


def replace_view_types(arrow_type: Any) -> Any:
    """Replace string and binary views with ordinary types. Polars writes views, but few Arrow functions take them."""
    replacements = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}

    def replace(leaf: Any) -> Any:
        if pa.types.is_dictionary(leaf) and leaf.value_type in replacements:
            return pa.dictionary(pa.int32(), replacements[leaf.value_type])
        return next((ordinary for view, ordinary in replacements.items() if leaf == view), leaf)

    has_views = any(nested == view for nested in _walk_types(arrow_type) for view in replacements)
    return _map_leaf_types(arrow_type, replace) if has_views else arrow_type


def is_text_type(arrow_type: Any) -> bool:
    return bool(pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type))


def contains_temporal(arrow_type: Any) -> bool:
    """Return whether the type contains dates, times or durations at any depth."""
    return any(map(pa.types.is_temporal, _walk_types(arrow_type)))


def _storable_type(arrow_type: Any) -> Any:
    """Return a type with the same data and no dictionaries or extensions, and with integers in place of times."""

    def simplify(leaf: Any) -> Any:
        if pa.types.is_dictionary(leaf):
            return _storable_type(leaf.value_type)
        if isinstance(leaf, pa.BaseExtensionType):
            return _storable_type(leaf.storage_type)
        if pa.types.is_temporal(leaf):
            return pa.int32() if leaf.bit_width == 32 else pa.int64()
        return leaf

    return _map_leaf_types(arrow_type, simplify)


def _to_list(column: Any) -> list[Any]:
    """Convert a column to a list. A map becomes a dict in which the last of a repeated key wins, as in JSON."""
    if any(map(pa.types.is_map, _walk_types(column.type))):
        # A list cannot be the key of a dict, so a map with such keys stays a list of pairs.
        with warnings.catch_warnings(action="ignore"), suppress(TypeError):
            return list(column.to_pylist(maps_as_pydicts="lossy"))
    return list(column.to_pylist())


def _walk_types(arrow_type: Any) -> Iterator[Any]:
    """Yield the type and every type nested in it."""
    yield arrow_type
    if pa.types.is_dictionary(arrow_type):
        yield from _walk_types(arrow_type.value_type)
    elif isinstance(arrow_type, pa.BaseExtensionType):
        yield from _walk_types(arrow_type.storage_type)
    else:
        for index in range(arrow_type.num_fields):
            yield from _walk_types(arrow_type.field(index).type)


def _map_leaf_types(arrow_type: Any, replace: Callable[[Any], Any]) -> Any:
    """Return a type with the same nesting, in which `replace` has been applied to each leaf type."""

    def map_field(field: Any) -> Any:
        return field.with_type(_map_leaf_types(field.type, replace))

    if pa.types.is_map(arrow_type):
        return pa.map_(map_field(arrow_type.key_field), map_field(arrow_type.item_field))
    if pa.types.is_struct(arrow_type):
        return pa.struct(map(map_field, arrow_type))
    if pa.types.is_fixed_size_list(arrow_type):
        return pa.list_(map_field(arrow_type.value_field), arrow_type.list_size)
    if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
        return pa.large_list(map_field(arrow_type.value_field))
    return replace(arrow_type)


def _has_nanoseconds(arrow_type: Any) -> bool:
    return getattr(arrow_type, "unit", None) == "ns"


def _drop_nanoseconds(arrow_type: Any) -> Any:
    if not _has_nanoseconds(arrow_type):
        return arrow_type
    if pa.types.is_timestamp(arrow_type):
        return pa.timestamp("us", arrow_type.tz)
    return pa.duration("us") if pa.types.is_duration(arrow_type) else pa.time64("us")
