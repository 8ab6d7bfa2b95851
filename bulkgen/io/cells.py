"""Makes the same data look the same to a template, whatever file it came from."""

import math
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from bulkgen.text import json_text

# A comma before exactly three digits could group thousands, so 1,250 is not read as a number.
NUMBER = re.compile(r"[-+]?(?:[0-9]{1,18}(?:\.[0-9]+|,(?![0-9]{3}$)[0-9]+)?|0,[0-9]{3})")
# Below this, which is the most that a Parquet decimal holds, a whole number is written out in digits.
WHOLE_NUMBER_LIMIT = 1e38
NUMERIC_FORMATS = tuple("dfge%,")


class Blank(str):
    """A missing value: it prints as nothing, and is neither above nor below anything."""

    def _unordered(self, other: object) -> bool:
        return False

    __lt__ = __le__ = __gt__ = __ge__ = _unordered
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other is None or (isinstance(other, str) and not len(other))

    def __ne__(self, other: object) -> bool:
        return not self == other


BLANK = Blank()


def _as_number(apply: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    """An operator for Numeral, which acts as a number beside a number and as text beside anything else."""

    def method(self: "Numeral", other: object) -> Any:
        if isinstance(other, Numeral):
            other = other.number
        own = self.number if isinstance(other, int | float) else str(self)
        return apply(other, own) if reflected else apply(own, other)

    return method


def _as_count(self: "Numeral", other: Any) -> Any:
    """Multiplication, which also repeats a text or a list."""
    return self.number * (other.number if isinstance(other, Numeral) else other)


def _as_divisor(self: "Numeral", other: object) -> Any:
    """Text before `%` is a format, and is left to do its own work."""
    return other % self.number if isinstance(other, int | float) else NotImplemented


class Numeral(str):
    """A CSV cell that spells a number. It prints as written, and is a number beside another number."""

    @property
    def number(self) -> int | float:
        return int(self) if self.lstrip("+-").isdigit() else float(self)

    @property
    def is_plain(self) -> bool:
        """Whether its number prints just as it is written, unlike 007, +44 or 1.10."""
        return str(self.number) == str(self)

    def lower(self) -> "Numeral":
        """Jinja's `sort`, `min` and `max` compare what this gives."""
        return self

    def __float__(self) -> float:
        return float(self.replace(",", "."))

    def __int__(self) -> int:
        return int(re.split("[.,]", self)[0])

    __index__ = __int__

    def __format__(self, spec: str) -> str:
        if spec.endswith(NUMERIC_FORMATS):
            return format(self.number, spec)
        if spec and self.is_plain:
            with suppress(ValueError):  # a format for text
                return format(self.number, spec)
        return format(str(self), spec)

    def __bool__(self) -> bool:
        return self.number != 0

    def __neg__(self) -> float:
        return -self.number

    def __pos__(self) -> float:
        return self.number

    def __abs__(self) -> float:
        return abs(self.number)

    def __round__(self, digits: int = 0) -> float:
        return round(self.number, digits)

    __hash__ = str.__hash__
    __eq__, __ne__ = _as_number(operator.eq), _as_number(operator.ne)
    __lt__, __le__ = _as_number(operator.lt), _as_number(operator.le)
    __gt__, __ge__ = _as_number(operator.gt), _as_number(operator.ge)
    __add__, __radd__ = _as_number(operator.add), _as_number(operator.add, reflected=True)
    __sub__, __rsub__ = _as_number(operator.sub), _as_number(operator.sub, reflected=True)
    __mul__ = __rmul__ = _as_count
    __truediv__, __rtruediv__ = _as_number(operator.truediv), _as_number(operator.truediv, reflected=True)
    __floordiv__, __rfloordiv__ = _as_number(operator.floordiv), _as_number(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _as_number(operator.mod), _as_divisor
    __pow__, __rpow__ = _as_number(operator.pow), _as_number(operator.pow, reflected=True)


class Truth(str):
    """A cell that spells true or false, in any case."""

    __hash__ = str.__hash__

    def __bool__(self) -> bool:
        return str(self) == "true"

    def __eq__(self, other: object) -> bool:
        return str(self) == other.lower() if isinstance(other, str) else bool(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other


def plain(value: Any) -> Any:
    """The value as JSON would hold it: whole numbers as ints, dates as ISO text, NaN as None, line ends as LF."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float | Decimal):
        return _plain_number(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, datetime) and value.timetz() == time():
        return value.date().isoformat()  # a spreadsheet stores a date as its midnight
    if isinstance(value, date | time):
        return value.isoformat()
    return plain(value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value))


def _plain_number(value: float | Decimal) -> int | float | str | None:
    if not math.isfinite(value):
        return None
    if abs(float(value)) < WHOLE_NUMBER_LIMIT and value == int(value):
        return int(value)
    if isinstance(value, Decimal) and Decimal(repr(float(value))) != value:
        return str(value)  # a float would lose digits
    return float(value)


def typed_cell(cell: Any) -> Any:
    """What a cell of a table stands for. People keep numbers as text there, and a CSV has nothing else."""
    if not isinstance(cell, str) or not cell:
        return typed_value(cell)
    if NUMBER.fullmatch(cell):
        return Numeral(cell.removesuffix(".0"))
    return Truth(cell.lower()) if len(cell) <= 5 and cell.lower() in ("true", "false") else plain(cell)


def native(value: Any) -> Any:
    """A template's value in Python's own types. Digits with a leading zero stay text, as a code should."""
    if isinstance(value, Numeral):
        return str(value) if re.match(r"[-+]?0[0-9]", value) else value.number
    if isinstance(value, Truth):
        return bool(value)
    return None if value is BLANK else value


def json_value(value: Any) -> Any:
    """A template's value as it goes into JSON. A cell becomes a number only if that leaves it as written."""
    if isinstance(value, Numeral):
        return value.number if value.is_plain else str(value)
    if isinstance(value, Truth):
        return bool(value)
    if isinstance(value, list | tuple):
        return list(map(json_value, value))
    if isinstance(value, dict):
        return {key: json_value(item) for key, item in value.items()}
    return "" if value is BLANK else value


def typed_value(value: Any) -> Any:
    """What a value stands for in a format that has its own types, where text is only text."""
    value = plain(value)
    return BLANK if value is None or value == "" else value


def printed(value: Any) -> str:
    """How a value reads in a prompt or as an id."""
    value = plain(value)
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    return json_text(value) if isinstance(value, bool | list | dict) else str(value)


# The leading quote that keeps a spreadsheet from running a cell of a CSV file as a formula.


FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
PLAIN_NUMBER = re.compile(r"[+-][0-9]+([.,][0-9]+)?")


def escaped_cell(text: str) -> str:
    return "'" + text if FORMULA.match(text) and not PLAIN_NUMBER.fullmatch(text) else text


def unescaped_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA.match(text, 1) else text
