"""The value of a workbook's cell, from what is stored and the cell's number format."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import from_excel, from_ISO8601

from bulkgen.inputs.workbook import GENERAL, Workbook, text_in, unescaped

ZERO_PADDED = re.compile("00+")
# A spreadsheet stores 17 digits, and shows or saves as CSV no more than these.
SHOWN_DIGITS = 15
# Strict Open XML may spell 10:30 as 10:29:59.99999999979.
ALMOST_A_SECOND = re.compile(r"\.999[5-9]")


class Style(NamedTuple):
    is_date: bool
    is_duration: bool
    shows_hours: bool
    # 0 unless the format is all zeros.
    padded_digits: int

    @classmethod
    def of(cls, code: str) -> "Style":
        padded_digits = len(code) if ZERO_PADDED.fullmatch(code) else 0
        return cls(is_date_format(code), is_timedelta_format(code), "h" in code.lower(), padded_digits)


PLAIN = Style.of(GENERAL)


class CellReader:
    def __init__(self, book: Workbook) -> None:
        self._book = book
        self._styles = {str(number): Style.of(code) for number, code in enumerate(book.number_formats)}

    def value(self, cell: Element) -> Any:
        """None for an empty cell, and for an error such as #N/A."""
        kind = cell.get("t", "n")
        if kind == "inlineStr" and (inline := cell.find("is")) is not None:
            return text_in(inline) or None
        stored = cell.findtext("v")
        if not stored or kind == "e":
            return None
        if kind == "s":
            return self._book.shared_texts[int(stored)] or None
        if kind == "b":
            return stored.strip().lower() in ("1", "true")
        style = self._styles.get(cell.get("s", "0"), PLAIN)
        if kind == "d":
            return _as_shown(_moment(stored), style)
        return self._number(stored, style) if kind == "n" else unescaped(stored)

    def _number(self, stored: str, style: Style) -> Any:
        try:
            number = int(stored) if stored.strip().lstrip("+-").isdigit() else float(stored)
        except ValueError:  # some programs leave the type off a text
            return unescaped(stored)
        if style.is_date:
            with suppress(OverflowError, ValueError):  # beyond the calendar, it can only be a number
                return _as_shown(from_excel(number, self._book.epoch, style.is_duration), style)
        if isinstance(number, float) and not number.is_integer():
            number = float(f"{number:.{SHOWN_DIGITS}g}")
        if style.padded_digits and number % 1 == 0:
            return f"{int(number):0{style.padded_digits}d}"  # the sheet shows 007, and so the user means that
        return number


def _moment(stored: str) -> Any:
    moment: Any = from_ISO8601(stored)
    if ALMOST_A_SECOND.search(stored):
        rest = timedelta(milliseconds=1)
        if isinstance(moment, time):
            return (datetime.combine(date.min, moment) + rest).time()
        with suppress(OverflowError):
            return moment + rest
    return moment


def _as_shown(moment: Any, style: Style) -> Any:
    is_day = isinstance(moment, datetime) and moment.time() == time() and not style.shows_hours
    return moment.date() if is_day else moment
