"""Turns pandas' periods and intervals into text such as "2026-03" and "(0, 2]". Arrow holds them as bare numbers."""

from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

import pyarrow as pa

from bulkgen.text import load_json

PANDAS_EXTENSIONS = ("pandas.period", "pandas.interval")
EPOCH = datetime(1970, 1, 1)
WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
# These frequencies have a fixed length, and print in this format. pandas has renamed some of them.
FIXED_FREQUENCIES = {
    "D": (timedelta(days=1), "%Y-%m-%d"),
    **dict.fromkeys(("h", "H"), (timedelta(hours=1), "%Y-%m-%d %H:00")),
    **dict.fromkeys(("min", "T"), (timedelta(minutes=1), "%Y-%m-%d %H:%M")),
    **dict.fromkeys(("s", "S"), (timedelta(seconds=1), "%Y-%m-%d %H:%M:%S")),
}


def describe_pandas_values(field: Any, column: Any) -> Any:
    """Return a column of periods or intervals as text, and any other column as it is."""
    if getattr(column.type, "extension_name", None) in PANDAS_EXTENSIONS:
        values = column.type.to_pandas_dtype().__from_arrow__(column)
        cells = zip(values, values.isna(), strict=True)
        return pa.array([None if is_missing else str(value) for value, is_missing in cells], pa.string())
    if pa.types.is_dictionary(column.type) and isinstance(column.type.value_type, pa.ExtensionType):
        dictionary = describe_pandas_values(field, column.dictionary)
        return pa.DictionaryArray.from_arrays(column.indices, dictionary, ordered=column.type.ordered)
    # Arrow knows the type only once pandas has used it in this process. Until then, its name is in the metadata.
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        frequency = load_json(metadata[b"ARROW:extension:metadata"])["freq"]
        return pa.array([_format_period(ordinal, frequency) for ordinal in column.to_pylist()], pa.string())
    return column


def _format_period(ordinal: int | None, frequency: str) -> str | None:
    """Write a period as pandas does. Its ordinal counts periods from 1970."""
    if ordinal is None:
        return None
    unit, _, anchor = frequency.lstrip("0123456789").partition("-")
    if unit in ("Y", "A"):
        return str(EPOCH.year + ordinal)
    if unit == "Q":
        return f"{EPOCH.year + ordinal // 4}Q{ordinal % 4 + 1}"
    if unit == "M":
        return f"{EPOCH.year + ordinal // 12}-{ordinal % 12 + 1:02}"
    with suppress(KeyError, ValueError, OverflowError):
        if unit == "W":
            last_day = EPOCH + timedelta(days=ordinal * 7 - 4 + WEEKDAYS.index(anchor))
            return f"{last_day - timedelta(days=6):%Y-%m-%d}/{last_day:%Y-%m-%d}"
        length, time_format = FIXED_FREQUENCIES[unit]
        return (EPOCH + ordinal * length).strftime(time_format)
    return f"Period({ordinal}, {frequency})"
