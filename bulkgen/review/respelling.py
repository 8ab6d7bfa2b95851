"""Tells a spreadsheet's own respelling of a number, a date or a boolean from an editor's change."""

import re
from collections import Counter
from decimal import Decimal

NUMBER = re.compile(r"(?P<sign>[-+]?)[$£€]?(?P<digits>[\d.,]*\d)(?P<power>e[-+]?\d{1,3})?\s?(?P<percent>%?)", re.I)
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH = re.compile("|".join(MONTHS))
PART = rf"(?:\d{{1,2}}|(?:19|20)\d\d|(?:{MONTH.pattern})[a-z]*)"
MOMENT = re.compile(rf"{PART}(?:[-/.:, T]+{PART}){{1,6}}Z?(?: ?[ap]m)?", re.I)
# Without its century.
EARLIEST_ADDED_YEAR = 20
ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d")
TRUTHS = {
    **dict.fromkeys(("true", "wahr", "vrai", "verdadero", "vero", "waar", "verdadeiro", "sant", "prawda"), True),
    **dict.fromkeys(("false", "falsch", "faux", "falso", "onwaar", "falskt", "fałsz"), False),
}


def is_respelling(shown: str, typed: str) -> bool:
    if shown.lower() in ("true", "false"):
        return TRUTHS.get(typed.lower()) is TRUTHS[shown.lower()]
    return _is_same_number(shown, typed) or _is_same_moment(shown, typed)


def numbers_in(text: str) -> list[Decimal]:
    """What it may mean, with a point and then with a comma before the decimals."""
    if not (found := NUMBER.fullmatch(text)):
        return []
    numbers = []
    for point, thousands in (".,", ",."):
        if re.fullmatch(rf"(\d*|\d{{1,3}}([{thousands}]\d{{3}})+)([{point}]\d+)?", digits := found["digits"]):
            number = Decimal(found["sign"] + digits.replace(thousands, "").replace(point, ".") + (found["power"] or ""))
            numbers.append(number / 100 if found["percent"] else number)
    return numbers


def _is_same_number(shown: str, typed: str) -> bool:
    """A spreadsheet keeps 15 digits, and saves a long number with fewer still, as 5.01235E+12."""
    if not (ours := numbers_in(shown)) or (set(shown) ^ set(typed)) & set("$£€"):
        return False
    for theirs in numbers_in(typed):
        digits = len(theirs.as_tuple().digits) if "e" in typed.lower() else 15
        if f"{ours[0]:.{digits - 1}e}" == f"{theirs:.{digits - 1}e}":
            return True
    return False


def _is_same_moment(shown: str, typed: str) -> bool:
    are_numbers = NUMBER.fullmatch(shown) and NUMBER.fullmatch(typed)
    if are_numbers or not (MOMENT.fullmatch(shown) and MOMENT.fullmatch(typed)):
        return False
    if _spelling_of(shown) == _spelling_of(typed):  # then the value is what differs
        return False
    our_month, their_month = MONTH.search(shown.lower()), MONTH.search(typed.lower())
    if our_month and their_month and our_month[0] != their_month[0]:
        return False
    ours, theirs = _parts(shown), _parts(typed)
    if ISO_DAY.match(typed) and ISO_DAY.match(shown):
        return ours == theirs
    # To a day and a month, as in 3/4, a spreadsheet adds the year. A range such as 30-40 is no date.
    lacks_year = len(ours) == 2 and ":" not in shown and min(ours) <= 12 and max(ours) <= 31
    extra = list((Counter(theirs) - Counter(ours)).elements())
    is_year_added = lacks_year and len(extra) == 1 and extra[0] >= EARLIEST_ADDED_YEAR
    return not Counter(ours) - Counter(theirs) and (not extra or is_year_added)


def _spelling_of(text: str) -> str:
    return re.sub(r"\d", "0", text)


def _parts(text: str) -> list[int]:
    """Without zeros and centuries, which come and go."""
    text = text.lower()
    words = re.findall(rf"\d+|{MONTH.pattern}", text)
    parts = [int(word) % 100 if word.isdigit() else MONTHS.index(word) + 1 for word in words]
    if text.endswith(("am", "pm")) and (clock := re.search(r"(\d+):", text)):
        place = len(re.findall(r"\d+|[a-z]{3,}", text[: clock.start()]))
        parts[place] = int(clock[1]) % 12 + (12 if text.endswith("pm") else 0)
    return [part for part in parts if part]
