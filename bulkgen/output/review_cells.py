"""An answer as the cells that an editor types in, and those cells as an answer again."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from itertools import compress
from typing import Any

import pyarrow as pa

from bulkgen.io.cells import plain, printed, unescaped_cell
from bulkgen.io.columns import free_names
from bulkgen.output.schema_columns import SCALARS, Column, columns_of
from bulkgen.records import Json, digest
from bulkgen.text import json_text, load_json
from bulkgen.validation.schema import Schema

OWN_HEADINGS = ("id", "decision", "note", "seen")
# Spreadsheet programs drop these.
UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f\ufeff\ufffe\uffff]")


class TextCells:
    """`content`, or a cell for each of the schema's fields."""

    def __init__(self, schema: Schema | None) -> None:
        self._schema = schema
        self._fields = columns_of(schema.document) if schema else {}
        self.headings = list(free_names(self._fields, OWN_HEADINGS, "output_").values()) or ["content"]

    def of(self, text: str) -> list[str]:
        if not self._fields:
            return [text]
        if (values := _object_in(text)) is None:  # it is from before the schema
            return [text, *[""] * (len(self._fields) - 1)]
        return [_spelt(values.get(name), column) for name, column in self._fields.items()]

    def mark_of(self, text: str) -> str:
        return mark_of_cells(self.of(text))

    def edited(self, shown: str | None, cells: list[str]) -> str | None:
        """The text that the cells make of the one that was shown, or None if they change nothing.

        Raises ValueError with what is wrong.
        """
        before = self.of(shown) if shown is not None else [None] * len(cells)
        changed = [was is None or not _is_same(was, now) for was, now in zip(before, cells, strict=True)]
        if not any(changed):
            return None
        if not any(map(compared, cells)):
            raise ValueError("The text is empty. To withdraw it, put it back and choose reject.")
        if not self._fields:
            return tidied(cells[0])
        values = _object_in(shown or "")
        if values is None:
            values, changed = {}, [True] * len(cells)
        for (name, column), cell in compress(zip(self._fields.items(), cells, strict=True), changed):
            if cell := tidied(cell):
                values[name] = _value(name, cell, column)
            else:
                values = self._without(values, name, column)
        return json_text(values)

    def _without(self, values: Json, name: str, column: Column) -> Json:
        """An emptied field is left out, or null or an empty list where it must be there."""
        assert self._schema
        left_out = {key: value for key, value in values.items() if key != name}
        blanks: list[Any] = [None, []] if pa.types.is_list(column.type) else [None]
        choices = [left_out, *(values | {name: blank} for blank in blanks)]
        return min(choices, key=self._schema.count_problems)


def tidied(cell: str) -> str:
    return str(plain(unescaped_cell(cell))).strip()


def compared(cell: str) -> str:
    """Without what may change on the way through a spreadsheet."""
    lines = unescaped_cell(UNSEEN.sub("", tidied(cell))).strip().split("\n")
    return unicodedata.normalize("NFC", "\n".join(line.rstrip() for line in lines))


def mark_of_cells(cells: Iterable[str]) -> str:
    return digest(list(map(compared, cells)))[:12]


def _is_same(shown: str, typed: str) -> bool:
    shown, typed = compared(shown), compared(typed)
    return shown == typed or is_respelling(shown, typed)


def _object_in(text: str) -> Json | None:
    with suppress(ValueError):
        return found if isinstance(found := load_json(text), dict) else None
    return None


def _is_list_of_text(column: Column) -> bool:
    return bool(column.type == pa.list_(pa.string()) and column.value([""]) == [""])


def _spelt(value: Any, column: Column) -> str:
    if value is None:
        return ""
    if isinstance(value, list) and _is_list_of_text(column):
        return "\n".join(map(printed, value))
    return value if isinstance(value, str) else json_text(value)


def _value(name: str, cell: str, column: Column) -> Any:
    if column is SCALARS["string"]:
        return cell
    if _is_list_of_text(column):
        return [line.strip() for line in cell.split("\n") if line.strip()]
    if column is SCALARS["boolean"]:
        return TRUTHS.get(cell.lower(), cell)
    if column in (SCALARS["integer"], SCALARS["number"]):
        numbers = set(numbers_in(cell))
        if len(numbers) > 1 and "," in cell:
            raise ValueError(f"{name}: {cell} could be a decimal or thousands. Write it without a comma.")
        return plain(numbers_in(cell)[0]) if numbers else cell
    try:
        return load_json(cell)
    except ValueError:
        return cell  # the schema will say if it cannot be text


# Tells a spreadsheet's own respelling of a number, a date or a boolean from an editor's change.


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
