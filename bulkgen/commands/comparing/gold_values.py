"""Decides whether an answer is the same as a known answer, which people and spreadsheets write in many ways."""

import ast
import re
import unicodedata
import warnings
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from bulkgen.io.cells import ERROR_CELLS, format_value, normalize_value, unescape_formula
from bulkgen.io.columns import normalize_name
from bulkgen.io.spellings import BOOLEAN_WORDS, CURRENCY, read_numbers
from bulkgen.text import load_json

# A blank cell means that the answer is not known, so one of these stands for an answer that should be null or empty.
NULL_WORDS = ("null", "none")
# The first of these that a text contains separates its items, so the items may contain the later ones.
LIST_SEPARATORS = ("\n", "|", ";", ",")
# Spreadsheets and pandas save a date in this way.
DATE_AT_MIDNIGHT = re.compile(r"(?P<date>\d{4}-\d\d-\d\d)[t ]00:00:00")


def is_blank(value: Any) -> bool:
    """Return whether a cell holds no known answer. An empty list is an answer."""
    value = normalize_value(value)
    return value is None or (isinstance(value, str) and (not value.strip() or value in ERROR_CELLS))


def split_path(text: str, names: Iterable[str]) -> list[str]:
    """Split a path such as `items[0].name` into its parts, unless it is one of these names."""
    if find_key(text, names) is not None:
        return [text]
    return re.findall(r"[^.\[\]]+", text) or [text]


def find_key(name: str, keys: Iterable[str]) -> str | None:
    """Return the key with this name, or else the first that differs only in case, spaces, underscores or hyphens."""
    matches = [key for key in keys if normalize_name(str(key)) == normalize_name(name)]
    return name if name in matches else next(iter(matches), None)


def follow_path(value: Any, path: Sequence[str]) -> Any:
    """Return the part of a value at a path, or None. A name that is applied to a list is applied to each item."""
    if not path:
        return value
    value = parse_container(value)
    name, *rest = path
    if isinstance(value, dict):
        return follow_path(value.get(find_key(name, value)), rest)
    if not isinstance(value, list):
        return None
    if name.isdecimal():
        return follow_path(value[int(name)], rest) if int(name) < len(value) else None
    return [follow_path(item, path) for item in value]


def parse_container(value: Any) -> Any:
    """Return the list or object that a text spells in JSON or as pandas saves it. Return any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (load_json, ast.literal_eval):
            with (
                warnings.catch_warnings(action="ignore"),
                suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            ):
                # numpy prints a list without commas, and Python would join its strings.
                text = value if parse is load_json else re.sub(r"'\s+'", "', '", value)
                parsed = parse(text.strip())
                return normalize_value(list(parsed) if isinstance(parsed, set) else parsed)
    return value


def is_same_answer(answer: Any, expected: Any, *, decimal_commas: bool = False) -> bool:
    """Return whether two values differ only in spelling. With `decimal_commas`, 1,250 is a fraction."""
    answer = parse_container(answer)
    expected = parse_container(expected)
    if isinstance(answer, dict) or isinstance(expected, dict):
        if not (isinstance(answer, dict) and isinstance(expected, dict)):
            return False
        # Parquet gives an object a null for each key that it lacks, so a null counts as a missing key.
        pairs = ((follow_path(answer, [key]), follow_path(expected, [key])) for key in {*answer, *expected})
        return all(is_same_answer(*pair, decimal_commas=decimal_commas) for pair in pairs)
    if isinstance(answer, list) or isinstance(expected, list):
        return any(
            _have_same_items(items, expected_items, decimal_commas)
            for items in _read_as_lists(answer)
            for expected_items in _read_as_lists(expected)
        )
    currencies = [re.findall(CURRENCY, format_value(value)) for value in (answer, expected)]
    if all(currencies) and currencies[0] != currencies[1]:
        return False
    return not _read_meanings(answer, decimal_commas).isdisjoint(_read_meanings(expected, decimal_commas))


def fold_text(value: Any) -> str:
    """Return a value as text in lower case, without the white space around it or the time of midnight after a date."""
    text = unicodedata.normalize("NFC", unescape_formula(format_value(value)).strip().casefold())
    return match["date"] if (match := DATE_AT_MIDNIGHT.fullmatch(text)) else text


def _read_as_lists(value: Any) -> list[list[Any]]:
    """Return each list that a value could stand for: "a, b" has either one item or two."""
    if isinstance(value, list):
        return [value]
    lists = [[], [value]] if fold_text(value) in ("", *NULL_WORDS) else [[value]]
    if isinstance(value, str) and (
        separator := next((each for each in LIST_SEPARATORS if each in value.strip()), None)
    ):
        lists.append([item for item in value.split(separator) if item.strip()])
    return lists


def _have_same_items(items: list[Any], expected_items: list[Any], decimal_commas: bool) -> bool:
    """Return whether the lists have the same items in any order."""
    if len(items) != len(expected_items):
        return False
    unmatched = list(expected_items)
    for item in items:
        for index, expected in enumerate(unmatched):
            if is_same_answer(item, expected, decimal_commas=decimal_commas):
                del unmatched[index]
                break
        else:
            return False
    return True


def _read_meanings(value: Any, decimal_commas: bool) -> set[Hashable]:
    """Return the text of a value, and the number, boolean or null that it spells. True equals 1, as in Python."""
    text = fold_text(value)
    meanings: set[Hashable] = {text}
    if text in ("", *NULL_WORDS):
        meanings.add(None)
    elif text in BOOLEAN_WORDS:
        meanings.add(BOOLEAN_WORDS[text])
    elif isinstance(value, int | float):
        meanings.add(value)
    elif numbers := read_numbers(text.upper().removesuffix("%"), dot_may_group=decimal_commas):
        number = numbers[-1] if decimal_commas else numbers[0]
        meanings.add(number)
        if text.endswith("%"):  # A spreadsheet stores 5% as 0.05.
            meanings.add(float(f"{number / 100:.15g}"))
    return meanings
