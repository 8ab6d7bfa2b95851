"""Parsers for settings. Each takes a flag's text or a job file's value, and raises ValueError saying what it wants."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from bulkgen.errors import JobError

SECONDS_PER = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
DURATION_PART = r"([0-9]{1,15}(?:\.[0-9]+)?) ?(ms|s|m|h|d) ?"
# Anything below this fits a 64-bit integer.
TOO_LARGE = 1e18
# Keeps a product that should be whole from rounding down to one less.
FLOAT_ERROR = 1e-9


class Share(NamedTuple):
    """A count of rows, or a percentage of them."""

    amount: float
    percent: bool = False

    def of(self, total: int) -> int:
        return math.floor(total * self.amount / 100 + FLOAT_ERROR) if self.percent else int(self.amount)

    def __str__(self) -> str:
        return f"{self.amount:g}%" if self.percent else f"{self.amount:g}"


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("text in quotes")
    return value


def path(value: object) -> str:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(name, str) or not name or "\0" in name:
        raise ValueError("a file name in quotes")
    return name


def texts(value: object) -> tuple[str, ...]:
    items: Any = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError('a list of text, such as ["a", "b"]')
    return tuple(items)


def function(value: object) -> Any:
    """FILE:FUNCTION or, from Python, the function itself."""
    return value if callable(value) else text(value)


def functions(value: object) -> tuple[Any, ...]:
    items: Any = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str) or callable(item) for item in items):
        raise ValueError('a list of text, such as ["a.py:f", "a.py:g"]')
    return tuple(items)


def schema(value: object) -> Any:
    """A path or FILE:MODEL or, from Python, a dict or a Pydantic model."""
    return value if isinstance(value, dict | type) else path(value)


def is_reference(value: object) -> bool:
    return isinstance(value, str) and value.rpartition(":")[0].endswith(".py")


def boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false, without quotes")
    return value


def _number(value: object) -> float:
    """NaN for what is not a finite number, so that every range test on it fails."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return math.nan
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return math.nan
    return number if abs(number) < TOO_LARGE else math.nan


def amount(value: object) -> float:
    if not (number := _number(value)) >= 0:
        raise ValueError("a number, 0 or more")
    return number


def positive(value: object) -> float:
    if not (number := _number(value)) > 0:
        raise ValueError("a number above 0")
    return number


def whole(least: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if not (number := _number(value)) >= least or not number.is_integer():
            raise ValueError(f"a whole number, {least} or more")
        return int(number)

    return parse


def duration(value: object) -> float:
    """Seconds, from a number or from text such as `90s` or `1h30m`."""
    if (seconds := _number(value)) >= 0:
        return seconds
    spelled = value.strip().lower() if isinstance(value, str) else ""
    if not re.fullmatch(f"(?:{DURATION_PART})+", spelled):
        raise ValueError('seconds, or text such as "90s", "50m" or "2h"')
    return sum(float(count) * SECONDS_PER[unit] for count, unit in re.findall(DURATION_PART, spelled))


def positive_duration(value: object) -> float:
    if not (seconds := duration(value)):
        raise ValueError("longer than 0")
    return seconds


def share(value: object) -> Share:
    if isinstance(value, str) and value.strip().endswith("%"):
        if 0 <= (percent := _number(value.strip()[:-1])) <= 100:
            return Share(percent, percent=True)
    elif (count := _number(value)) >= 0 and count.is_integer():
        return Share(count)
    raise ValueError('a count of rows, or a share such as "1%"')


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (word := str(value).lower()) not in choices:
            raise ValueError(f"{', '.join(choices[:-1])} or {choices[-1]}")
        return word

    return parse


def delimiter(value: object) -> str:
    character = "\t" if value in ("\\t", "tab") else value
    if not isinstance(character, str) or len(character) != 1 or character in '"\r\n':
        raise ValueError('one character, such as ";", or "tab"')
    return character


def encoding(value: object) -> str:
    try:
        "a".encode(text(value))
    except (LookupError, ValueError):
        raise ValueError('the name of an encoding, such as "cp1252" or "utf-8"') from None
    return text(value)


def split_reference(reference: str) -> tuple[Path, str]:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise JobError(f'"{reference}" must name a Python file and a function in it, such as "stock.py:check_stock".')
    return Path(file), name
