"""Parsers for the values of settings.

Each parser takes the text of a flag, a value from a job file or a Python argument. For a bad value it raises a
ValueError whose message completes the sentence "NAME must be ...".
"""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from bulkgen.errors import JobError

SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
DURATION_PART = r"([0-9]{1,15}(?:\.[0-9]+)?) ?(ms|s|m|h|d) ?"
# Every number below this fits in a 64-bit integer.
MAX_NUMBER = 1e18
# This keeps a product that should be an integer from being rounded down to the one below.
EPSILON = 1e-9


class CountOrPercent(NamedTuple):
    """A number of rows, given as a count or as a percentage."""

    amount: float
    is_percent: bool = False

    def resolve(self, total: int) -> int:
        """Return the number of rows that this amounts to, out of `total`."""
        if self.is_percent:
            return math.floor(total * self.amount / 100 + EPSILON)
        return int(self.amount)

    def __str__(self) -> str:
        return f"{self.amount:g}%" if self.is_percent else f"{self.amount:g}"


def parse_text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("text in quotes")
    return value


def parse_text_list(value: object) -> tuple[str, ...]:
    """Parse a list of strings, or a single one."""
    items = _as_tuple(value)
    if not all(isinstance(item, str) for item in items):
        raise ValueError('a list of text, such as ["a", "b"]')
    return items


def parse_path(value: object) -> str:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(name, str) or not name or "\0" in name:
        raise ValueError("a file name in quotes")
    return name


def parse_boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false, without quotes")
    return value


def parse_non_negative(value: object) -> float:
    number = _to_number(value)
    if number is None or number < 0:
        raise ValueError("a number, 0 or more")
    return number


def parse_positive(value: object) -> float:
    number = _to_number(value)
    if number is None or number <= 0:
        raise ValueError("a number above 0")
    return number


def integer_parser(minimum: int, maximum: int | None = None) -> Callable[[object], int]:
    """Return a parser for integers from `minimum` to `maximum`."""
    bounds = f"{minimum} or more" if maximum is None else f"from {minimum} to {maximum}"

    def parse(value: object) -> int:
        number = _to_number(value)
        if number is None or not minimum <= number <= (maximum or number) or not number.is_integer():
            raise ValueError(f"a whole number, {bounds}")
        return int(number)

    return parse


def choice_parser(*choices: str) -> Callable[[object], str]:
    """Return a parser that accepts one of `choices`, ignoring case."""

    def parse(value: object) -> str:
        choice = str(value).lower()
        if choice not in choices:
            raise ValueError(f"{', '.join(choices[:-1])} or {choices[-1]}")
        return choice

    return parse


def parse_duration(value: object) -> float:
    """Parse a number of seconds, or text such as `90s` or `1h30m`, into seconds."""
    seconds = _to_number(value)
    if seconds is not None and seconds >= 0:
        return seconds
    text = value.strip().lower() if isinstance(value, str) else ""
    if not re.fullmatch(f"(?:{DURATION_PART})+", text):
        raise ValueError('seconds, or text such as "90s", "50m" or "2h"')
    return sum(float(count) * SECONDS_PER_UNIT[unit] for count, unit in re.findall(DURATION_PART, text))


def parse_positive_duration(value: object) -> float:
    seconds = parse_duration(value)
    if not seconds:
        raise ValueError("longer than 0")
    return seconds


def parse_count_or_percent(value: object) -> CountOrPercent:
    if isinstance(value, str) and value.strip().endswith("%"):
        percent = _to_number(value.strip()[:-1])
        if percent is not None and 0 <= percent <= 100:
            return CountOrPercent(percent, is_percent=True)
    else:
        count = _to_number(value)
        if count is not None and count >= 0 and count.is_integer():
            return CountOrPercent(count)
    raise ValueError('a count of rows, or a share such as "1%"')


def parse_delimiter(value: object) -> str:
    character = "\t" if value in ("\\t", "tab") else value
    if not isinstance(character, str) or len(character) != 1 or character in '"\r\n':
        raise ValueError('one character, such as ";", or "tab"')
    return character


def parse_encoding(value: object) -> str:
    try:
        name = parse_text(value)
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError('the name of an encoding, such as "cp1252" or "utf-8"') from None
    return name


def parse_function(value: object) -> Any:
    """Parse a FILE:FUNCTION reference. From Python, the function itself is accepted too."""
    return value if callable(value) else parse_text(value)


def parse_function_list(value: object) -> tuple[Any, ...]:
    """Parse a list of functions or FILE:FUNCTION references, or a single one."""
    items = _as_tuple(value)
    if not all(isinstance(item, str) or callable(item) for item in items):
        raise ValueError('a list of text, such as ["a.py:f", "a.py:g"]')
    return items


def parse_schema(value: object) -> Any:
    """Parse a path or a FILE:MODEL reference. From Python, a dict or a Pydantic model is accepted too."""
    return value if isinstance(value, dict | type) else parse_path(value)


def is_reference(value: object) -> bool:
    """Return whether a value has the form FILE.py:NAME."""
    return isinstance(value, str) and value.rpartition(":")[0].endswith(".py")


def split_reference(reference: str) -> tuple[Path, str]:
    """Split FILE.py:NAME into the file and the name. Raise JobError for any other text."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise JobError(f'"{reference}" must name a Python file and a function in it, such as "stock.py:check_stock".')
    return Path(file), name


def _as_tuple(value: object) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _to_number(value: object) -> float | None:
    """Return the value as a float, or None if it is not a finite number of a usable size."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if abs(number) < MAX_NUMBER else None
