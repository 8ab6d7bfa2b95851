"""Encodes Arrow tables as CSV, one column at a time.

The result has the same bytes that the `csv` module would write, and is several times faster to produce. Arrow's CSV
writer is not used because it quotes every string. This is a separate module because pyarrow.compute is slow to import.
"""

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bulkgen.io.arrow import python_values

# This matches every string that `escape_formula` would change, and few others.
MAY_BE_FORMULA = r"^[\pZ\pC]*[=+\-@\t\r]"
NEEDS_QUOTES = r'[",\r\n]'


def encode_csv(table: Any, format_value: Callable[[Any], str]) -> Iterator[Any]:
    """Yield buffers that hold the table's rows as CSV, without a header.

    `format_value` is skipped for integers and for strings that cannot be formulas, so it must leave those as they are.
    """
    # In a table of one column an empty cell needs quotes too, because readers skip blank lines.
    quote_pattern = NEEDS_QUOTES if table.num_columns > 1 else f"{NEEDS_QUOTES}|^$"
    for chunk in table.to_batches():
        cells = [_quote(_format_column(column, format_value).fill_null(""), quote_pattern) for column in chunk.columns]
        lines = _concatenate(_concatenate(*cells, separator=","), "\r\n")
        all_lines = pa.LargeListArray.from_arrays([0, len(lines)], lines)
        yield pc.binary_join(all_lines, _string_scalar(""))[0].as_buffer()


def _format_column(column: Any, format_value: Callable[[Any], str]) -> Any:
    """Convert a column to strings, calling into Python for as few values as possible."""
    data_type = column.type
    is_string = pa.types.is_string(data_type) or pa.types.is_large_string(data_type)
    if pa.types.is_integer(data_type) or (is_string and not _any_match(column, MAY_BE_FORMULA)):
        return column.cast(pa.large_string())
    if pa.types.is_timestamp(data_type) or pa.types.is_boolean(data_type):
        # These columns have few distinct values, so each is formatted only once.
        encoded = column.dictionary_encode()
        return _format_values(encoded.dictionary, format_value).take(encoded.indices)
    return _format_values(column, format_value)


def _format_values(column: Any, format_value: Callable[[Any], str]) -> Any:
    return pa.array(map(format_value, python_values(column)), pa.large_string())


def _quote(strings: Any, pattern: str) -> Any:
    """Put the strings that match the pattern in quotes, doubling any quotes inside them."""
    needs_quotes = pc.match_substring_regex(strings, pattern)
    if not pc.any(needs_quotes).as_py():
        return strings
    quoted = _concatenate('"', pc.replace_substring(strings, '"', '""'), '"')
    return pc.if_else(needs_quotes, quoted, strings)


def _any_match(strings: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(strings, pattern)).as_py())


def _concatenate(*parts: Any, separator: str = "") -> Any:
    """Join arrays and constant strings, element by element."""
    arguments = [_string_scalar(part) if isinstance(part, str) else part for part in parts]
    return pc.binary_join_element_wise(*arguments, _string_scalar(separator))


def _string_scalar(value: str) -> Any:
    return pa.scalar(value, pa.large_string())
