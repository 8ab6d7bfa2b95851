"""Conversion of cell values, so that the same data looks the same to a template whatever format it came from.

A CSV file holds only text, whereas JSON and Parquet have types. `convert_cell` bridges the gap with subclasses of
`str` that print as they were written and also behave as numbers or booleans.

This module also escapes the cells of a CSV file that a spreadsheet would run as formulas.
"""

import math
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from bulkgen.errors import RowError
from bulkgen.text import shorten, to_json_text

# A comma before exactly three digits could group thousands, so 1,250 is not read as a number.
NUMBER = re.compile(r"[-+]?(?:[0-9]{1,18}(?:\.[0-9]+|,(?![0-9]{3}$)[0-9]+)?|0,[0-9]{3})")
# These are the spellings of a number that have an exponent, or no digit before the point.
OTHER_NUMBER = re.compile(r"[-+]?(?:[0-9]{0,18}[.,][0-9]+|[0-9]{1,18}\.?)[eE][-+]?[0-9]{1,3}|[-+]?\.[0-9]+")
# This is how a spreadsheet saves a cell that has an error, which a workbook gives as a blank.
ERROR_CELLS = frozenset(("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"))
# A whole number below this limit, which is that of a Parquet decimal, is written out in digits.
WHOLE_NUMBER_LIMIT = 1e38
# A format specification that ends in one of these characters applies only to numbers.
NUMERIC_FORMAT_ENDINGS = tuple("dfge%,")
FORMULA_START = re.compile(r"[\t\r]|\s*[=+\-@]")
SIGNED_NUMBER = re.compile(r"[+-][0-9]+([.,][0-9]+)?")


class Blank(str):
    """A missing value. It prints as nothing, and is neither greater nor less than any other value."""

    def _compare(self, other: object) -> bool:
        return False

    __lt__ = _compare
    __le__ = _compare
    __gt__ = _compare
    __ge__ = _compare
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other is None or (isinstance(other, str) and not len(other))

    def __ne__(self, other: object) -> bool:
        return not self == other


BLANK = Blank()


def _make_operator(operation: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    """Return an operator method that uses the cell's number if the other operand is a number, and else its text."""

    def method(self: "NumberCell", other: object) -> Any:
        if isinstance(other, NumberCell):
            other = other.number
        operand = self.number if isinstance(other, int | float) else str(self)
        return operation(other, operand) if reflected else operation(operand, other)

    return method


def _multiply(self: "NumberCell", other: Any) -> Any:
    """Multiply by the cell's number whatever the other operand is, so that a cell can repeat a text or a list."""
    return self.number * (other.number if isinstance(other, NumberCell) else other)


def _reflected_modulo(self: "NumberCell", other: object) -> Any:
    """Compute `other % cell` for a number. Text before `%` is a format string, which handles the operator itself."""
    return other % self.number if isinstance(other, int | float) else NotImplemented


class NumberCell(str):
    """A text cell that spells a number. It prints as written, and acts as a number when combined with one."""

    @property
    def number(self) -> int | float:
        return int(self) if self.lstrip("+-").isdigit() else float(self)

    @property
    def is_canonical(self) -> bool:
        """Return whether the number prints exactly as the cell is written, unlike 007, +44 or 1.10.

        A cell with an exponent never counts, because it stays a string in JSON, and prompts must not change.
        """
        return "e" not in self and str(self.number) == str(self)

    def lower(self) -> "NumberCell":
        """Return the cell itself, because Jinja's `sort`, `min` and `max` compare the result of this method."""
        return self

    def __float__(self) -> float:
        return float(self.replace(",", "."))

    def __int__(self) -> int:
        return int(Decimal(self.replace(",", ".")))

    __index__ = __int__

    def __format__(self, spec: str) -> str:
        if spec.endswith(NUMERIC_FORMAT_ENDINGS):
            return format(self.number, spec)
        if spec and self.is_canonical:
            with suppress(ValueError):  # The specification may be valid only for text.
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
    __eq__ = _make_operator(operator.eq)
    __ne__ = _make_operator(operator.ne)
    __lt__ = _make_operator(operator.lt)
    __le__ = _make_operator(operator.le)
    __gt__ = _make_operator(operator.gt)
    __ge__ = _make_operator(operator.ge)
    __add__ = _make_operator(operator.add)
    __radd__ = _make_operator(operator.add, reflected=True)
    __sub__ = _make_operator(operator.sub)
    __rsub__ = _make_operator(operator.sub, reflected=True)
    __mul__ = _multiply
    __rmul__ = _multiply
    __truediv__ = _make_operator(operator.truediv)
    __rtruediv__ = _make_operator(operator.truediv, reflected=True)
    __floordiv__ = _make_operator(operator.floordiv)
    __rfloordiv__ = _make_operator(operator.floordiv, reflected=True)
    __mod__ = _make_operator(operator.mod)
    __rmod__ = _reflected_modulo
    __pow__ = _make_operator(operator.pow)
    __rpow__ = _make_operator(operator.pow, reflected=True)


class AmbiguousNumber(NumberCell):
    """A cell such as 1.250 in a file whose dots may group thousands. It prints as written, and has no value."""

    @property
    def is_canonical(self) -> bool:
        return False

    def __bool__(self) -> bool:
        return True

    def __float__(self) -> float:
        raise RowError(f"{self} could be a fraction or thousands. Write it without the dot, or with a decimal comma")

    def __int__(self) -> int:
        return int(float(self))


class UnsavedFormula(str):
    """A sheet's formula that no spreadsheet has calculated. It holds the formula's text, such as "=A2*2"."""

    @property
    def problem(self) -> str:
        """Return why a row that needs this cell cannot be used."""
        return f"the formula {shorten(self, 40)} has no saved value. Open the workbook in a spreadsheet, and save it"


class ErrorCell(str):
    """An error such as #N/A in a sheet that was read with `keeps_errors`. To a job, the cell is blank."""


class WrittenNumber(float):
    """A number from JSON that prints as it was written, with digits that a float would lose."""

    text: str

    @classmethod
    def parse(cls, text: str) -> "WrittenNumber":
        number = cls(text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


class BooleanCell(str):
    """A text cell that spells true or false. It holds the word in lower case, and equals it in any case."""

    __hash__ = str.__hash__

    def __bool__(self) -> bool:
        return str(self) == "true"

    def __eq__(self, other: object) -> bool:
        return str(self) == other.lower() if isinstance(other, str) else bool(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other


def convert_cell(cell: Any) -> Any:
    """Convert a cell of a CSV file or a sheet for a template, recognising text that spells a number or a boolean.

    A CSV file holds nothing but text, and people often keep numbers as text in a sheet too. Raise RowError for a
    formula that has no value.
    """
    if not isinstance(cell, str) or not cell:
        return convert_value(cell)
    if type(cell) is UnsavedFormula:
        raise RowError(cell.problem)
    if type(cell) is AmbiguousNumber:
        return cell
    if NUMBER.fullmatch(cell):
        return NumberCell(cell.removesuffix(".0"))
    if len(cell) <= 5 and cell.lower() in ("true", "false"):
        return BooleanCell(cell.lower())
    # A cell such as 12E3 may be a code, so it stays text.
    if cell[-1].isdigit() and OTHER_NUMBER.fullmatch(cell) and not cell.isalnum():
        return NumberCell(cell) if math.isfinite(NumberCell(cell).number) else cell
    return BLANK if cell[0] == "#" and cell in ERROR_CELLS else normalize_value(cell)


def convert_value(value: Any) -> Any:
    """Convert a value for a template, from a format that has types. Text stays text, whatever it spells."""
    value = normalize_value(value)
    return BLANK if value is None or value == "" else value


def normalize_value(value: Any) -> Any:
    """Return the value as JSON would hold it.

    Whole numbers become ints, dates become ISO text, NaN becomes None, and line endings become LF.
    """
    if isinstance(value, str):
        if type(value) is AmbiguousNumber:
            return str(value)  # A reader makes this type, so it could otherwise reach a request or the journal.
        return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float | Decimal):
        return _normalize_number(value)
    if isinstance(value, list | tuple):
        return [normalize_value(item) for item in value]
    if isinstance(value, dict):
        return {str(key): normalize_value(item) for key, item in value.items()}
    if isinstance(value, datetime) and value.timetz() == time():
        return value.date().isoformat()  # A spreadsheet stores a date as midnight on that day.
    if isinstance(value, date | time):
        return value.isoformat()
    return normalize_value(value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value))


def format_value(value: Any) -> str:
    """Return the text that stands for a value in a prompt or an id."""
    value = normalize_value(value)
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    return to_json_text(value) if isinstance(value, bool | list | dict) else str(value)


def to_builtin(value: Any) -> Any:
    """Convert a template's value to a built-in type. Digits with a leading zero are a code, so they stay text."""
    if isinstance(value, AmbiguousNumber):
        return str(value)
    if isinstance(value, NumberCell):
        return str(value) if re.match(r"[-+]?0[0-9]", value) else value.number
    if isinstance(value, BooleanCell):
        return bool(value)
    return None if value is BLANK else value


def to_json_value(value: Any) -> Any:
    """Convert a template's value for JSON. A cell becomes a number only if the number prints as it was written."""
    if isinstance(value, NumberCell):
        return value.number if value.is_canonical else str(value)
    if isinstance(value, BooleanCell):
        return bool(value)
    if isinstance(value, list | tuple):
        return list(map(to_json_value, value))
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    return "" if value is BLANK else value


def escape_formula(text: str) -> str:
    """Put a quote before text that a spreadsheet would otherwise run as a formula when it opens a CSV file."""
    return "'" + text if FORMULA_START.match(text) and not SIGNED_NUMBER.fullmatch(text) else text


def unescape_formula(text: str) -> str:
    """Remove the quote that `escape_formula` added."""
    return text[1:] if text.startswith("'") and FORMULA_START.match(text, 1) else text


def _normalize_number(value: float | Decimal) -> int | float | str | None:
    if not math.isfinite(value):
        return None
    if abs(float(value)) < WHOLE_NUMBER_LIMIT and value == int(value):
        return int(value)
    if isinstance(value, Decimal) and Decimal(repr(float(value))) != value:
        return str(value)  # A float would lose digits.
    return float(value)


def to_comparable_text(value: object) -> str:
    """Return a cell as text that is the same whether its column is typed or holds text."""
    return format_value(convert_cell(format_value(value)))
