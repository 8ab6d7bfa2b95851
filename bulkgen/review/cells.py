"""An answer as the cells that an editor types in, and those cells as an answer again."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from itertools import compress
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from bulkgen.answers.fields import SCALARS, Column, columns_of
from bulkgen.inputs.cells import plain, printed
from bulkgen.inputs.columns import free_names
from bulkgen.inputs.escape import unescaped_cell
from bulkgen.prompts.request import digest
from bulkgen.review.respelling import TRUTHS, is_respelling, numbers_in
from bulkgen.text import Json, json_text, load_json

if TYPE_CHECKING:
    from bulkgen.answers.schema import Schema

OWN_HEADINGS = ("id", "decision", "note", "seen")
# Spreadsheet programs drop these.
UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f\ufeff\ufffe\uffff]")


class TextCells:
    """`content`, or a cell for each of the schema's fields."""

    def __init__(self, schema: "Schema | None") -> None:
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
