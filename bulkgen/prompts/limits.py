"""Limits the time and memory that a template may use for one row.

`RenderLimiter` counts the time spent and the text printed. That is not enough, because one operation such as
`"a" * n` can exhaust memory before anything is printed. So the sandbox also uses the functions here to estimate the
size of a result before it lets an operator, a filter or a method compute it.
"""

import math
import operator
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from bulkgen.cancellation import CancelCheck
from bulkgen.errors import JobError, RowError
from bulkgen.io.cells import NumberCell
from bulkgen.io.chunks import MAX_ROW_BYTES, ROW_TOO_LONG

MAX_ROW_SECONDS = 10
# After this many consecutive slow rows the template is to blame, and the rest of the input would take all night.
MAX_SLOW_ROWS = 5
CHECK_INTERVAL_S = 0.1
# This is the memory that it takes to hold a piece of text or an item of a list, even an empty one.
ITEM_OVERHEAD_BYTES = 16
# Python refuses to print a longer integer, and arithmetic on a much longer one cannot be interrupted.
MAX_DIGITS = 4300

PERCENT_FIELD = re.compile(r"%(?:\((?P<key>[^)]*)\))?[-+ #0]*(?P<width>\*|\d*)(?:\.(?P<precision>\*|\d*))?(?P<kind>.)")
DIGITS = re.compile(r"\d+")
NUMBER_TYPES = (int, float)


class RenderLimiter:
    """Enforces the limits on time and output for one template, and lets a long render be cancelled."""

    def __init__(self, key: str, check_cancelled: CancelCheck) -> None:
        self._key = key
        self._check_cancelled = check_cancelled
        self._next_check_at = time.monotonic() + CHECK_INTERVAL_S
        self._output_bytes = 0
        # This is the CPU time at the row's first check. With wall time, a busy or sleeping machine would fail rows.
        self._row_start_cpu_s: float | None = None
        self._consecutive_slow_rows = 0
        self._row_timed_out = False

    def start_row(self) -> None:
        if not self._row_timed_out:
            self._consecutive_slow_rows = 0
        self._output_bytes = 0
        self._row_start_cpu_s = None
        self._row_timed_out = False
        self.tick()

    def tick(self) -> None:
        """Check for a timeout or a cancellation, if a check is due."""
        if time.monotonic() >= self._next_check_at:
            self._check_time()

    def iterate(self, items: Iterable[Any]) -> Iterator[Any]:
        """Yield the items of a loop, with a `tick` before each."""
        for item in items:
            if time.monotonic() >= self._next_check_at:  # `tick` is inlined, to save a call for each item.
                self._check_time()
            yield item

    def count_output(self, text: str) -> str:
        """Count a piece of output toward the row's limit, and return it."""
        self._output_bytes += len(text) + ITEM_OVERHEAD_BYTES
        if self._output_bytes > MAX_ROW_BYTES:
            raise RowError(ROW_TOO_LONG)
        return text

    def _check_time(self) -> None:
        self._next_check_at = time.monotonic() + CHECK_INTERVAL_S
        self._check_cancelled()
        if self._row_start_cpu_s is None:
            self._row_start_cpu_s = time.thread_time()
        elif time.thread_time() - self._row_start_cpu_s > MAX_ROW_SECONDS:
            self._row_timed_out = True
            self._consecutive_slow_rows += 1
            problem = f"{self._key} takes more than {MAX_ROW_SECONDS} s to work out"
            if self._consecutive_slow_rows >= MAX_SLOW_ROWS:
                raise JobError(
                    f"{problem}, for {self._consecutive_slow_rows} consecutive rows. Look for a loop within a loop."
                )
            raise RowError(problem)


def check_size(size: float) -> None:
    """Raise RowError if a size in bytes is above the limit for one row."""
    if size > MAX_ROW_BYTES:
        raise RowError(ROW_TOO_LONG)


def estimate_size(value: Any, indent: int = 0, depth: int = 1) -> int:
    """Estimate the length of a value when it is printed.

    Counting stops at the limit, because a small list can refer to the same large value many times.
    """
    if isinstance(value, (str, bytes)):
        return len(value)
    if not isinstance(value, (list, tuple, dict)):
        return 1
    items = (*value, *value.values()) if isinstance(value, dict) else value
    size = 0
    for item in items:
        size += 1 + indent * depth + estimate_size(item, indent, depth + 1)
        if size > MAX_ROW_BYTES:
            break
    return size


def estimate_binop_size(symbol: str, left: Any, right: Any) -> float:
    """Estimate the size of the result of `+`, `*`, `**` or `%`. Raise OverflowError for a huge integer."""
    if symbol == "+":
        return 0 if type(left) in NUMBER_TYPES else estimate_size(left) + estimate_size(right)
    if isinstance(left, NumberCell):
        left = left.number
    if isinstance(right, NumberCell):
        right = right.number
    if symbol == "%":
        return _percent_format_size(left, right) if isinstance(left, str) else 0
    if isinstance(left, int) and isinstance(right, int):
        if symbol == "**":
            _check_digits(_count_digits(left) * right)
        else:
            _check_digits(_count_digits(left) + _count_digits(right))
        return 0
    if symbol != "*":
        return 0
    return _repetition_size(right, left) if isinstance(left, int) else _repetition_size(left, right)


def estimate_format_field_size(value: Any, spec: str) -> int:
    """Estimate the size of one field of `str.format`, taking any number in `spec` as a width."""
    return estimate_size(value) + sum(map(int, DIGITS.findall(spec)))


def _repetition_size(sequence: Any, times: Any) -> int:
    if not (isinstance(times, int) and isinstance(sequence, Sequence)):
        return 0
    overhead = len(sequence) * ITEM_OVERHEAD_BYTES if isinstance(sequence, list | tuple) else 0
    return (estimate_size(sequence) + overhead) * times


def _percent_format_size(pattern: str, values: Any) -> int:
    remaining = iter(values if isinstance(values, tuple) else (values,))
    size = len(pattern)
    for field in PERCENT_FIELD.finditer(pattern):
        for width in (field["width"], field["precision"]):
            size += abs(_as_count(next(remaining, 0))) if width == "*" else int(width or 0)
        if field["key"] is not None and isinstance(values, Mapping):
            size += estimate_size(values.get(field["key"]))
        elif field["kind"] != "%":
            size += estimate_size(next(remaining, None))
    return size


def _count_digits(number: int) -> float:
    return math.log10(abs(number)) if number else 0


def _check_digits(digits: float) -> None:
    if digits > MAX_DIGITS:
        raise OverflowError(f"a number would have more than {MAX_DIGITS:,} digits")


def _as_count(value: Any) -> int:
    """Return an argument as an integer. Any other type gives 0, and is left for the operation itself to reject."""
    return operator.index(value) if isinstance(value, int | NumberCell) else 0


def _indent_width(indent: Any) -> int:
    return _as_count(indent) if isinstance(indent, int | NumberCell) else len(indent or "")


# Each function below estimates the result of the method or filter that it is named after. It takes the method's object
# or the filtered value, and then the operation's arguments under the same names.


def _pad_size(text: Any, width: Any = 0, *_: Any, **__: Any) -> int:
    return _as_count(width)


def _to_bytes_size(number: Any, length: Any = 0, *_: Any, **__: Any) -> int:
    return _as_count(length)


def _expandtabs_size(text: Any, tabsize: Any = 8) -> int:
    return len(text) + str(text).count("\t") * _as_count(tabsize)


def _replace_size(text: Any, old: Any, new: Any, count: Any = None) -> int:
    original = str(text)
    replacements = original.count(str(old))
    if count is not None and _as_count(count) >= 0:
        replacements = min(replacements, _as_count(count))
    return len(original) + replacements * (len(str(new)) - len(str(old)))


def _join_size(separator: Any, items: Any) -> int:
    return estimate_size(items) + len(separator) * len(items) if isinstance(items, Sequence | dict) else 0


def _translate_size(text: Any, table: Any) -> int:
    if not isinstance(table, dict):
        return 0
    added = sum(text.count(chr(code)) * estimate_size(new) for code, new in table.items() if isinstance(code, int))
    return len(text) + added


def _indent_size(text: Any, width: Any = 4, *_: Any, **__: Any) -> int:
    return estimate_size(text) + (str(text).count("\n") + 1) * _indent_width(width)


def _wordwrap_size(text: Any, width: Any = 79, break_long_words: Any = True, wrapstring: Any = None, **_: Any) -> int:
    # Any two adjacent lines are together longer than the width, or they would have been one line.
    max_lines = 2 * estimate_size(text) // max(1, _as_count(width)) + str(text).count("\n")
    return estimate_size(text) + max_lines * estimate_size(wrapstring)


def _format_size(pattern: Any, *values: Any, **named: Any) -> int:
    return _percent_format_size(str(pattern), named or values)


def _batch_size(items: Any, linecount: Any, fill_with: Any = None) -> int:
    return 0 if fill_with is None else _as_count(linecount) * (estimate_size(fill_with) + ITEM_OVERHEAD_BYTES)


def _slice_size(items: Any, slices: Any, fill_with: Any = None) -> int:
    return _as_count(slices) * (estimate_size(fill_with) + ITEM_OVERHEAD_BYTES)


def _round_size(number: Any, precision: Any = 0, *_: Any, **__: Any) -> int:
    _check_digits(abs(_as_count(precision)))
    return 0


def _tojson_size(value: Any, indent: Any = None) -> int:
    return estimate_size(value, _indent_width(indent))


METHOD_SIZE_ESTIMATORS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _pad_size),
    "expandtabs": _expandtabs_size,
    "join": _join_size,
    "replace": _replace_size,
    "to_bytes": _to_bytes_size,
    "translate": _translate_size,
}
FILTER_SIZE_ESTIMATORS: dict[str, Callable[..., int]] = {
    "batch": _batch_size,
    "center": _pad_size,
    "format": _format_size,
    "indent": _indent_size,
    "pprint": estimate_size,
    "replace": _replace_size,
    "round": _round_size,
    "slice": _slice_size,
    "string": estimate_size,
    "tojson": _tojson_size,
    "wordwrap": _wordwrap_size,
}
