"""The ways in which people and spreadsheets write numbers and booleans as text."""

import math
import re
from collections.abc import Iterable
from typing import Any

from bulkgen.io.cells import AmbiguousNumber

# Spreadsheet programs write booleans in the user's language.
BOOLEANS = {
    **dict.fromkeys(("true", "wahr", "vrai", "verdadero", "vero", "waar", "verdadeiro", "sant", "prawda"), True),
    **dict.fromkeys(("false", "falsch", "faux", "falso", "onwaar", "falskt", "fałsz"), False),
}
BOOLEAN_WORDS = BOOLEANS | dict.fromkeys(("yes", "y", "1"), True) | dict.fromkeys(("no", "n", "0"), False)

DECIMAL = re.compile(r"[-+]?\d+(?P<separator>[.,])\d\d?")
GROUPED_BY_DOT = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
MAX_NUMBER_LENGTH = 50
MINUS = "-\N{MINUS SIGN}\N{EN DASH}"
APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"
CURRENCY = r"[$€£¥₹]|(?:USD|EUR|GBP|CHF)"
# Accounts put a negative amount in brackets, or its sign at the end.
AMOUNT = re.compile(
    rf"(?P<before>\(?[{MINUS}+]?(?:(?:{CURRENCY})\s?)?[{MINUS}]?)"
    rf"(?P<digits>[\d.,](?:[\d.,{APOSTROPHES}\s]*[\d.])?)(?P<exponent>[eE][-+]?[0-9]{{1,3}})?"
    rf"(?P<after>(?:\s?(?:{CURRENCY}|%))?[)-]?)"
)
# These match the digits of a number with each decimal separator. In India, all but the last group have two digits.
DIGITS_BY_SEPARATOR = {
    separator: re.compile(
        rf"(?P<whole>\d*|[1-9]\d{{0,2}}(?:[{grouping}{APOSTROPHES}\s]\d{{3}})+"
        rf"|[1-9]\d?(?:,\d\d)+,\d{{3}})(?:[{separator}](?P<fraction>\d*))?"
    )
    for separator, grouping in (".,", ",.")
}


def read_numbers(text: str, *, dot_may_group: bool = False) -> tuple[int | float, ...]:
    """Return each number that a text could mean: none for a word, one for "$1,250.50", and two for "1,250" or "5%".

    A single dot is a decimal point, unless `dot_may_group`.
    """
    match = AMOUNT.fullmatch(text.strip()) if len(text) <= MAX_NUMBER_LENGTH else None
    if not match or not match["digits"].strip(".,") or ("(" in text) != (")" in text):
        return ()
    sign = "-" if set(match["before"] + match["after"]) & set(f"({MINUS}") else ""
    numbers: list[int | float] = []
    for separator, pattern in DIGITS_BY_SEPARATOR.items():
        if numbers and separator not in text and not dot_may_group:
            break
        if parts := pattern.fullmatch(match["digits"]):
            whole = sign + (re.sub(r"\D", "", parts["whole"]) or "0")
            rest = f"{parts['fraction'] or ''}{match['exponent'] or ''}"
            numbers.append(float(f"{whole}.{rest}") if rest else int(whole))
    if "%" in text:
        numbers += [float(f"{number / 100:.15g}") for number in numbers]
    return tuple(filter(math.isfinite, dict.fromkeys(numbers)))


def has_decimal_commas(rows: Iterable[Iterable[Any]]) -> bool:
    """Return whether these rows write fractions with a comma, and never clearly with a dot."""
    texts = (cell for cells in rows for cell in cells if isinstance(cell, str))
    return {match["separator"] for match in map(DECIMAL.fullmatch, texts) if match} == {","}


def mark_if_ambiguous(cell: Any) -> Any:
    """Return a cell of a table that has decimal commas, as an `AmbiguousNumber` if it is one such as 1.250."""
    return AmbiguousNumber(cell) if type(cell) is str and "." in cell and GROUPED_BY_DOT.fullmatch(cell) else cell
