"""The time and the text that a template may take for one row."""

import math
import operator
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from bulkgen.errors import JobError, RowError
from bulkgen.io.cells import Numeral
from bulkgen.io.chunks import MAX_ROW_BYTES, TOO_LONG

MAX_SECONDS = 10
# So many rows on end are the template's fault, and the rest of the input would take all night.
MAX_SLOW_ROWS = 5
LOOK_EVERY_S = 0.1
# What it takes to hold a piece of text or an item of a list, even an empty one.
PIECE_BYTES = 16


def require_room(size: float) -> None:
    if size > MAX_ROW_BYTES:
        raise RowError(TOO_LONG)


class Allowance:
    """Belongs to one template. `heed_stops` raises if the run is to stop."""

    def __init__(self, key: str, check_cancelled: Callable[[], None]) -> None:
        self._key, self._check_cancelled = key, check_cancelled
        self._next_look_at = time.monotonic() + LOOK_EVERY_S
        self._printed = 0
        # The processor's time at the first look during this row. A busy or sleeping machine fails no row.
        self._first_seen_at: float | None = None
        self._slow_rows = 0
        self._is_slow = False

    def start_row(self) -> None:
        if not self._is_slow:
            self._slow_rows = 0
        self._printed, self._first_seen_at, self._is_slow = 0, None, False
        self.step()

    def step(self) -> None:
        if time.monotonic() >= self._next_look_at:
            self._look()

    def stepping(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            if time.monotonic() >= self._next_look_at:  # `step`, without a call for each item
                self._look()
            yield item

    def spend(self, text: str) -> str:
        self._printed += len(text) + PIECE_BYTES
        if self._printed > MAX_ROW_BYTES:
            raise RowError(TOO_LONG)
        return text

    def _look(self) -> None:
        self._next_look_at = time.monotonic() + LOOK_EVERY_S
        self._check_cancelled()
        if self._first_seen_at is None:
            self._first_seen_at = time.thread_time()
        elif time.thread_time() - self._first_seen_at > MAX_SECONDS:
            self._is_slow = True
            self._slow_rows += 1
            problem = f"{self._key} takes more than {MAX_SECONDS} s to work out"
            if self._slow_rows >= MAX_SLOW_ROWS:
                raise JobError(f"{problem}, for {self._slow_rows} rows on end. Look for a loop within a loop.")
            raise RowError(problem)


# How large the result of an operator, a filter or a method would be, worked out before it is made.


# Python prints no longer number, and arithmetic on a far longer one cannot be interrupted.
MAX_DIGITS = 4300
PERCENT_FIELD = re.compile(r"%(?:\((?P<key>[^)]*)\))?[-+ #0]*(?P<width>\*|\d*)(?:\.(?P<precision>\*|\d*))?(?P<kind>.)")
DIGITS = re.compile(r"\d+")
NUMBERS = (int, float)


def size_of(value: Any, indent: int = 0, depth: int = 1) -> int:
    """About as long as it would print. Counting ends at the limit, since a list may hold one text many times."""
    if isinstance(value, (str, bytes)):
        return len(value)
    if not isinstance(value, (list, tuple, dict)):
        return 1
    size = 0
    for item in (*value, *value.values()) if isinstance(value, dict) else value:
        size += 1 + indent * depth + size_of(item, indent, depth + 1)
        if size > MAX_ROW_BYTES:
            break
    return size


def of_operator(symbol: str, left: Any, right: Any) -> float:
    if symbol == "+":
        return 0 if type(left) in NUMBERS else size_of(left) + size_of(right)
    if isinstance(left, Numeral):
        left = left.number
    if isinstance(right, Numeral):
        right = right.number
    if symbol == "%":
        return of_percent_format(left, right) if isinstance(left, str) else 0
    if isinstance(left, int) and isinstance(right, int):
        _require_printable(_digits(left) * right if symbol == "**" else _digits(left) + _digits(right))
        return 0
    repeated, times = (right, left) if isinstance(left, int) else (left, right)
    if symbol != "*" or not isinstance(times, int):
        return 0
    slots = len(repeated) * PIECE_BYTES if isinstance(repeated, list | tuple) else 0
    return (size_of(repeated) + slots) * times if isinstance(repeated, Sequence) else 0


def of_percent_format(pattern: str, values: Any) -> int:
    remaining = iter(values if isinstance(values, tuple) else (values,))
    size = len(pattern)
    for field in PERCENT_FIELD.finditer(pattern):
        for figure in (field["width"], field["precision"]):
            size += abs(_count(next(remaining, 0))) if figure == "*" else int(figure or 0)
        if field["key"] is not None and isinstance(values, Mapping):
            size += size_of(values.get(field["key"]))
        elif field["kind"] != "%":
            size += size_of(next(remaining, None))
    return size


def of_format_field(value: Any, spec: str) -> int:
    return size_of(value) + sum(map(int, DIGITS.findall(spec)))


def _digits(number: int) -> float:
    return math.log10(abs(number)) if number else 0


def _require_printable(digits: float) -> None:
    if digits > MAX_DIGITS:
        raise OverflowError(f"a number would have more than {MAX_DIGITS:,} digits")


def _count(value: Any) -> int:
    """0 for what is no count, of which the operation itself will complain."""
    return operator.index(value) if isinstance(value, int | Numeral) else 0


def _indent_size(indent: Any) -> int:
    return _count(indent) if isinstance(indent, int | Numeral) else len(indent or "")


def _padded(text: Any, width: Any = 0, *_: Any, **__: Any) -> int:
    return _count(width)


def _to_bytes(number: Any, length: Any = 0, *_: Any, **__: Any) -> int:
    return _count(length)


def _tabs_expanded(text: Any, tabsize: Any = 8) -> int:
    return len(text) + str(text).count("\t") * _count(tabsize)


def _replaced(text: Any, old: Any, new: Any, count: Any = None) -> int:
    text, old, new = str(text), str(old), str(new)
    times = text.count(old) if count is None or _count(count) < 0 else min(text.count(old), _count(count))
    return len(text) + times * (len(new) - len(old))


def _joined(separator: Any, items: Any) -> int:
    return size_of(items) + len(separator) * len(items) if isinstance(items, Sequence | dict) else 0


def _translated(text: Any, table: Any) -> int:
    if not isinstance(table, dict):
        return 0
    return len(text) + sum(text.count(chr(code)) * size_of(new) for code, new in table.items() if isinstance(code, int))


def _indented(text: Any, width: Any = 4, *_: Any, **__: Any) -> int:
    return size_of(text) + (str(text).count("\n") + 1) * _indent_size(width)


def _wrapped(text: Any, width: Any = 79, break_long_words: Any = True, wrapstring: Any = None, **_: Any) -> int:
    # Any two lines together are longer than the width, or they would be one.
    lines = 2 * size_of(text) // max(1, _count(width)) + str(text).count("\n")
    return size_of(text) + lines * size_of(wrapstring)


def _formatted(pattern: Any, *values: Any, **named: Any) -> int:
    return of_percent_format(str(pattern), named or values)


def _batched(items: Any, linecount: Any, fill_with: Any = None) -> int:
    return 0 if fill_with is None else _count(linecount) * (size_of(fill_with) + PIECE_BYTES)


def _sliced(items: Any, slices: Any, fill_with: Any = None) -> int:
    return _count(slices) * (size_of(fill_with) + PIECE_BYTES)


def _rounded(number: Any, precision: Any = 0, *_: Any, **__: Any) -> int:
    _require_printable(abs(_count(precision)))
    return 0


def _as_json(value: Any, indent: Any = None) -> int:
    return size_of(value, _indent_size(indent))


def listed(argument: Any) -> Any:
    """A generator can be measured only by using it up."""
    return list(argument) if isinstance(argument, Iterator) else argument


# Each takes the object or the filtered value, and then the same arguments as what it measures.
OF_METHODS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _padded),
    "expandtabs": _tabs_expanded,
    "join": _joined,
    "replace": _replaced,
    "to_bytes": _to_bytes,
    "translate": _translated,
}
OF_FILTERS: dict[str, Callable[..., int]] = {
    "batch": _batched,
    "center": _padded,
    "format": _formatted,
    "indent": _indented,
    "pprint": size_of,
    "replace": _replaced,
    "round": _rounded,
    "slice": _sliced,
    "string": size_of,
    "tojson": _as_json,
    "wordwrap": _wrapped,
}
