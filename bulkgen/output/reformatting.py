"""Recognises a number, a date or a boolean that a spreadsheet program has only reformatted.

Opening and saving a sheet can turn 1.50 into 1,5 or 2026-03-01 into 01/03/2026. That must not count as an edit.
"""

import re
from collections import Counter
from datetime import datetime, timedelta
from decimal import Decimal

from bulkgen.io.spellings import BOOLEANS
from bulkgen.records import DAY_S

NUMBER = re.compile(r"(?P<sign>[-+]?)[$£€]?(?P<digits>[\d.,]*\d)(?P<power>e[-+]?\d{1,3})?\s?(?P<percent>%?)", re.I)
CURRENCY_SYMBOLS = set("$£€")
SPREADSHEET_DIGITS = 15

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH = re.compile("|".join(MONTHS))
DATETIME_PART = rf"(?:\d{{1,2}}|(?:19|20)\d\d|(?:{MONTH.pattern})[a-z]*)"
DATETIME = re.compile(rf"{DATETIME_PART}(?:[-/.:, T]+{DATETIME_PART}){{1,6}}Z?(?: ?[ap]m)?", re.I)
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
# A spreadsheet adds the current year to a date that has none. This is the earliest such year, without its century.
MIN_ADDED_YEAR = 20

# A spreadsheet counts days from this moment, and a time of day is a fraction.
SERIAL_EPOCH = datetime(1899, 12, 30)
TIME_OF_DAY = re.compile(r"(\d\d?):(\d\d)(?::(\d\d))?")


def is_reformatted(original: str, returned: str) -> bool:
    """Return whether a returned cell is the original's number, date or boolean in another format."""
    if returned == f"={original}" and original.startswith(("+", "-")):
        return True  # The spreadsheet has taken the text for a formula.
    if original.lower() in ("true", "false"):
        return BOOLEANS.get(returned.lower()) is BOOLEANS[original.lower()]
    return any(is_same(original, returned) for is_same in (_is_same_number, _is_same_datetime, is_serial_number))


def parse_numbers(text: str) -> list[Decimal]:
    """Return the numbers that a text could mean: first with a decimal point, and then with a decimal comma."""
    match = NUMBER.fullmatch(text)
    if not match:
        return []
    digits = match["digits"]
    numbers = []
    for decimal_separator, thousands_separator in ((".", ","), (",", ".")):
        if re.fullmatch(rf"(\d*|\d{{1,3}}([{thousands_separator}]\d{{3}})+)([{decimal_separator}]\d+)?", digits):
            normalized = digits.replace(thousands_separator, "").replace(decimal_separator, ".")
            number = Decimal(match["sign"] + normalized + (match["power"] or ""))
            numbers.append(number / 100 if match["percent"] else number)
    return numbers


def _is_same_number(original: str, returned: str) -> bool:
    """Compare two numbers to the precision that a spreadsheet keeps.

    That is 15 digits, or fewer if it saved a long number with an exponent, as in 5.01235E+12.
    """
    original_numbers = parse_numbers(original)
    currency_differs = (set(original) ^ set(returned)) & CURRENCY_SYMBOLS
    if not original_numbers or currency_differs:
        return False
    for number in parse_numbers(returned):
        digits = len(number.as_tuple().digits) if "e" in returned.lower() else SPREADSHEET_DIGITS
        if f"{original_numbers[0]:.{digits - 1}e}" == f"{number:.{digits - 1}e}":
            return True
    return False


def _is_same_datetime(original: str, returned: str) -> bool:
    """Return whether two dates or times in different formats have the same parts, in any order."""
    are_numbers = NUMBER.fullmatch(original) and NUMBER.fullmatch(returned)
    if are_numbers or not (DATETIME.fullmatch(original) and DATETIME.fullmatch(returned)):
        return False
    if _mask_digits(original) == _mask_digits(returned):
        return False  # The format is the same, so it is the value that differs.
    original_month = MONTH.search(original.lower())
    returned_month = MONTH.search(returned.lower())
    if original_month and returned_month and original_month[0] != returned_month[0]:
        return False

    original_parts = _split_datetime(original)
    returned_parts = _split_datetime(returned)
    if ISO_DATE.match(original) and ISO_DATE.match(returned):
        return original_parts == returned_parts
    if Counter(original_parts) - Counter(returned_parts):
        return False
    added_parts = list((Counter(returned_parts) - Counter(original_parts)).elements())
    if not added_parts:
        return True
    # A spreadsheet adds the year to a day and a month, such as 3/4. A range such as 30-40 is not a date.
    is_day_and_month = (
        len(original_parts) == 2 and ":" not in original and min(original_parts) <= 12 and max(original_parts) <= 31
    )
    return is_day_and_month and len(added_parts) == 1 and added_parts[0] >= MIN_ADDED_YEAR


def is_serial_number(original: str, returned: str) -> bool:
    """Return whether a date or a time has come back as the count of days that a spreadsheet stores for it."""
    if time := TIME_OF_DAY.fullmatch(original):
        hours, minutes, seconds = map(int, time.groups("0"))
        elapsed = timedelta(hours=hours, minutes=minutes, seconds=seconds)
    else:
        try:
            elapsed = datetime.fromisoformat(original).replace(tzinfo=None) - SERIAL_EPOCH
        except ValueError:
            return False
    return any(abs(float(days) * DAY_S - elapsed.total_seconds()) < 1 for days in parse_numbers(returned))


def _mask_digits(text: str) -> str:
    return re.sub(r"\d", "0", text)


def _split_datetime(text: str) -> list[int]:
    """Return the parts of a date or time as numbers, with the hour on a 24-hour clock.

    Zeros and centuries are left out, because some formats show them and others do not.
    """
    text = text.lower()
    tokens = re.findall(rf"\d+|{MONTH.pattern}", text)
    parts = [int(token) % 100 if token.isdigit() else MONTHS.index(token) + 1 for token in tokens]
    if text.endswith(("am", "pm")) and (hour := re.search(r"(\d+):", text)):
        hour_index = len(re.findall(r"\d+|[a-z]{3,}", text[: hour.start()]))
        parts[hour_index] = int(hour[1]) % 12 + (12 if text.endswith("pm") else 0)
    return [part for part in parts if part]
