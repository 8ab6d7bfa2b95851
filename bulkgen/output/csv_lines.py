"""Tables as CSV, a column at a time.

It gives the bytes that `csv` would, several times as fast. Arrow's own writer would put quotes around every text.
"""

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bulkgen.io.arrow import python_values

# Matches every text that `escaped_cell` would change, and few others.
MAY_BE_A_FORMULA = r"^[\pZ\pC]*[=+\-@\t\r]"
NEEDS_QUOTES = r'[",\r\n]'


def csv_lines(table: Any, spell: Callable[[Any], str]) -> Iterator[Any]:
    """As buffers. `spell` gives a value's text, and must leave whole numbers and plain text as they are."""
    # A line with nothing on it would be no row.
    pattern = NEEDS_QUOTES if table.num_columns > 1 else f"{NEEDS_QUOTES}|^$"
    for batch in table.to_batches():
        cells = [_quoted(_texts(column, spell).fill_null(""), pattern) for column in batch.columns]
        lines = _joined(_joined(*cells, between=","), "\r\n")
        yield pc.binary_join(pa.LargeListArray.from_arrays([0, len(lines)], lines), _text(""))[0].as_buffer()


def _texts(column: Any, spell: Callable[[Any], str]) -> Any:
    kind = column.type
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    if pa.types.is_integer(kind) or (is_text and not _any_match(column, MAY_BE_A_FORMULA)):
        return column.cast(pa.large_string())
    if pa.types.is_timestamp(kind) or pa.types.is_boolean(kind):  # few of them differ
        distinct = column.dictionary_encode()
        return _spelt(distinct.dictionary, spell).take(distinct.indices)
    return _spelt(column, spell)


def _spelt(column: Any, spell: Callable[[Any], str]) -> Any:
    return pa.array(map(spell, python_values(column)), pa.large_string())


def _quoted(texts: Any, pattern: str) -> Any:
    if not pc.any(needs_quotes := pc.match_substring_regex(texts, pattern)).as_py():
        return texts
    return pc.if_else(needs_quotes, _joined('"', pc.replace_substring(texts, '"', '""'), '"'), texts)


def _any_match(texts: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())


def _joined(*parts: Any, between: str = "") -> Any:
    return pc.binary_join_element_wise(*(_text(each) if isinstance(each, str) else each for each in (*parts, between)))


def _text(value: str) -> Any:
    return pa.scalar(value, pa.large_string())
