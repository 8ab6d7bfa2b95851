"""Makes the same data look the same to a template, whatever file it came from."""

import math
import operator
import re
from collections.abc import Callable
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from bulkgen.core.text import json_text

# A comma before exactly three digits could group thousands, so that is not read as a number.
NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})(?:\.[0-9]+|,(?![0-9]{3}$)[0-9]+)?")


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


def _as_number(apply: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: "Numeral", other: object) -> Any:
        if isinstance(other, Numeral):
            other = other.number
        own = self.number if isinstance(other, int | float) else str(self)
        return apply(other, own) if reflected else apply(own, other)

    return method


class Numeral(str):
    """A CSV cell that spells a number. It prints as written, and is a number beside another number."""

    @property
    def number(self) -> int | float:
        return int(self) if self.lstrip("-").isdigit() else float(self)

    def __float__(self) -> float:
        return float(self.replace(",", "."))

    def __int__(self) -> int:
        return int(re.split("[.,]", self)[0])

    def __bool__(self) -> bool:
        return self.number != 0

    def __neg__(self) -> float:
        return -self.number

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
    __mul__, __rmul__ = _as_number(operator.mul), _as_number(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _as_number(operator.truediv), _as_number(operator.truediv, reflected=True)
    __floordiv__, __mod__ = _as_number(operator.floordiv), _as_number(operator.mod)


def plain(value: Any) -> Any:
    """The value as JSON would hold it: whole numbers as ints, dates as ISO text, NaN as None, line ends as LF."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float | Decimal):
        if not math.isfinite(value):
            return None
        return int(value) if abs(float(value)) < 1e38 and value == int(value) else float(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, datetime) and value.timetz() == time():
        return value.date().isoformat()  # a spreadsheet stores a date as its midnight
    if isinstance(value, date | time):
        return value.isoformat()
    return plain(value.decode(errors="replace") if isinstance(value, bytes) else str(value))


def typed_cell(cell: str | None) -> Any:
    """What a cell of a format with no types stands for."""
    if not cell:
        return BLANK
    if NUMBER.fullmatch(cell):
        return Numeral(cell.removesuffix(".0"))
    word = cell.lower() if len(cell) <= 5 else None
    return word == "true" if word in ("true", "false") else plain(cell)


def typed_value(value: Any) -> Any:
    value = plain(value)
    return BLANK if value is None or value == "" else value


def printed(value: Any) -> str:
    """How a value reads in a prompt or as an id."""
    value = plain(value)
    if isinstance(value, str):
        return value
    return "" if value is None else json_text(value) if isinstance(value, bool | list | dict) else str(value)
