"""Converts an answer to the cells of a review sheet, and edited cells back to an answer."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from itertools import compress
from typing import Any

import pyarrow as pa

from bulkgen.io.cells import format_value, normalize_value, unescape_formula
from bulkgen.io.columns import make_unique_names
from bulkgen.io.spellings import BOOLEANS
from bulkgen.output.reformatting import is_reformatted, is_serial_number, parse_numbers
from bulkgen.output.schema_columns import SCALAR_COLUMNS, SchemaColumn, build_schema_columns
from bulkgen.output.sheet_damage import is_error_value
from bulkgen.records import Json, digest
from bulkgen.text import load_json, to_json_text
from bulkgen.validation.schema import Schema

# Every review sheet has these columns.
FIXED_HEADINGS = ("id", "decision", "note", "seen")
# Spreadsheet programs drop these characters.
INVISIBLE_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f\ufeff\ufffe\uffff]")


class AnswerCells:
    """The editable cells of a review sheet: one for each field of the schema, or else a single `content` cell."""

    def __init__(self, schema: Schema | None) -> None:
        self._schema = schema
        self._fields = build_schema_columns(schema.document) if schema else {}
        self.headings = list(make_unique_names(self._fields, FIXED_HEADINGS, "output_").values()) or ["content"]

    def to_cells(self, text: str) -> list[str]:
        """Return the cells that show an answer."""
        if not self._fields:
            return [text]
        values = _parse_object(text)
        if values is None:  # The answer dates from before the job had a schema.
            return [text] + [""] * (len(self._fields) - 1)
        return [_format_field(values.get(name), column) for name, column in self._fields.items()]

    def hash_text(self, text: str) -> str:
        """Return the hash of the cells that show an answer."""
        return hash_cells(self.to_cells(text))

    def apply_edits(
        self, original: str | None, cells: list[str], are_text: list[bool], *, is_exact: bool = False
    ) -> str | None:
        """Return the answer that results from the cells that came back, or None if they do not change the original.

        `original` is None if the text that the editor saw is no longer known. `are_text` marks the cells that no
        spreadsheet can have reformatted, and `is_exact` says that every difference is the editor's. Raise ValueError,
        with a message for the user, if the cells cannot be used.
        """
        if original is None:
            is_changed = [True] * len(cells)
        else:
            is_changed = [
                not _is_unchanged(*cell, is_exact=is_exact)
                for cell in zip(self.to_cells(original), cells, are_text, strict=True)
            ]
        if not any(is_changed):
            return None
        for heading, cell in compress(zip(self.headings, map(clean_cell, cells), strict=True), is_changed):
            if is_error_value(cell) and not is_exact:
                raise ValueError(
                    f"{heading} holds the error {cell}, because the spreadsheet took the text for a formula. "
                    "Type the text again with a ' before it."
                )
        if not any(map(normalize_cell, cells)):
            raise ValueError("The text is empty. To withdraw it, put it back and choose reject.")
        if not self._fields:
            return clean_cell(cells[0])

        assert self._schema
        original_values = _parse_object(original or "")
        if original is None or original_values is None:
            return to_json_text(self._set_fields({}, cells, [True] * len(cells)))
        values = self._set_fields(dict(original_values), cells, is_changed)
        if values == original_values:
            return None  # A spreadsheet may have put a currency on a number, which changes the cell and not its value.
        if self._schema.count_errors(values):
            # A failed answer may have an extra field, or one of the wrong type, which the cells do not show.
            with suppress(ValueError):
                known = {name: value for name, value in values.items() if name in self._fields}
                rebuilt = self._set_fields(known, self.to_cells(to_json_text(values)), [True] * len(cells))
                values = min(values, rebuilt, key=self._schema.count_errors)
        return to_json_text(values)

    def _set_fields(self, values: Json, cells: list[str], is_changed: list[bool]) -> Json:
        """Return the values, with the fields of the changed cells read from those cells."""
        for (name, column), cell in compress(zip(self._fields.items(), cells, strict=True), is_changed):
            if text := clean_cell(cell):
                values[name] = _parse_field(name, text, column, values.get(name))
            else:
                values = self._clear_field(values, name, column)
        return values

    def _clear_field(self, values: Json, name: str, column: SchemaColumn) -> Json:
        """Leave a field out, or set it to null or an empty list if the schema requires it."""
        assert self._schema
        without_field = {key: value for key, value in values.items() if key != name}
        empty_values: list[Any] = [None, []] if pa.types.is_list(column.type) else [None]
        candidates = [without_field, *(values | {name: empty} for empty in empty_values)]
        return min(candidates, key=self._schema.count_errors)


def clean_cell(cell: str) -> str:
    """Return a cell's text without the escaping of formulas, and without white space around it."""
    return str(normalize_value(unescape_formula(cell))).strip()


def hash_cells(cells: Iterable[str]) -> str:
    """Return a hash of the cells that ignores changes to white space and invisible characters. Sheets store it."""
    return digest(list(map(normalize_cell, cells)))[:12]


def normalize_cell(cell: str) -> str:
    """Remove the differences that opening and saving a spreadsheet can make to a text."""
    lines = unescape_formula(INVISIBLE_CHARACTERS.sub("", clean_cell(cell))).strip().split("\n")
    return unicodedata.normalize("NFC", "\n".join(line.rstrip() for line in lines))


def _is_unchanged(original: str, returned: str, is_text: bool, *, is_exact: bool) -> bool:
    original = normalize_cell(original)
    returned = normalize_cell(returned)
    # A date becomes its serial number even in a text cell, if it is pasted there.
    is_same = is_serial_number if is_text else is_reformatted
    return original == returned or (not is_exact and is_same(original, returned))


def _parse_object(text: str) -> Json | None:
    """Parse a JSON object. Return None if the text is anything else."""
    try:
        value = load_json(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _is_string_list(column: SchemaColumn) -> bool:
    # A list of JSON texts has the same Arrow type, but its converter puts quotes around a string.
    return bool(column.type == pa.list_(pa.string()) and column.convert([""]) == [""])


def _format_field(value: Any, column: SchemaColumn) -> str:
    """Return the cell for a field's value. A list of strings has one item on each line."""
    if value is None:
        return ""
    if isinstance(value, list) and _is_string_list(column):
        return "\n".join(map(format_value, value))
    return value if isinstance(value, str) else to_json_text(value)


def _parse_list(cell: str, original: list[Any]) -> list[str]:
    """Return the strings in a cell, which has a JSON array of them, as the page saves it, or else one on each line.

    An original item that has several lines stays one item, as long as those lines are together and unchanged.
    """
    with suppress(ValueError):
        values = load_json(cell)
        if isinstance(values, list) and all(isinstance(value, str) for value in values):
            return [item for value in values if (item := value if value in original else value.strip()).strip()]
    long_items = {tuple(lines): item for item in map(format_value, original) if len(lines := _split_lines(item)) > 1}
    lines = _split_lines(cell)
    items = []
    while lines:
        taken = max((key for key in long_items if tuple(lines[: len(key)]) == key), key=len, default=(lines[0],))
        items.append(long_items.get(taken, lines[0]))
        del lines[: len(taken)]
    return items


def _split_lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


def _parse_field(name: str, cell: str, column: SchemaColumn, original: Any) -> Any:
    """Convert a cell to its field's type. A cell that does not parse stays a string, for the schema to validate."""
    if column is SCALAR_COLUMNS["string"]:
        return cell
    if _is_string_list(column):
        return _parse_list(cell, original if isinstance(original, list) else [])
    if column is SCALAR_COLUMNS["boolean"]:
        return BOOLEANS.get(cell.lower(), cell)
    if column in (SCALAR_COLUMNS["integer"], SCALAR_COLUMNS["number"]):
        numbers = parse_numbers(cell)
        if len(set(numbers)) > 1 and "," in cell:
            raise ValueError(f"{name}: {cell} could be a decimal or thousands. Write it without a comma.")
        return normalize_value(numbers[0]) if numbers else cell
    try:
        return load_json(cell)
    except ValueError:
        return cell
