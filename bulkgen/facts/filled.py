"""What `fill` gave to a cell of the input, by which our own text is known when it comes back.

These are stored: add fields only at the end, with defaults.
"""

import html
import re
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

from msgspec import Struct

from bulkgen.inputs.cells import plain, printed
from bulkgen.inputs.escape import unescaped_cell
from bulkgen.text import Json

# A shop may go on holding a text for long after it was replaced.
MOST_GIVEN = 32
# Any but those that keep text from being markup. A shop's editor respells these as it likes.
PLAIN_ENTITY = re.compile(r"&(?!amp;|lt;|gt;)#?\w{1,10};")


class FilledCell(Struct, array_like=True, omit_defaults=True):
    column: str
    # Among the rows of its group, from 0.
    place: int
    # The value that our text replaced.
    original: Any
    # Marks of the texts that it was given, oldest first.
    given: list[str] = []
    # A mark of the content that it was last filled from.
    content: str = ""
    # When last seen, it held one of our texts.
    is_back: bool = False
    was_ever_back: bool = False
    # The shop has put its own text in place of ours since `content`.
    is_left_alone: bool = False
    # It lies in another file than the job's input.
    is_elsewhere: bool = False

    # By mark, what a text replaced, where that is not `original`. An export may go back to an earlier state.
    replaced: dict[str, Any] = {}

    def original_of(self, value: Any) -> Any:
        """For one of the texts that it was given."""
        return self.replaced.get(mark_of(value), self.original) if self.replaced else self.original

    def observe(self, value: Any) -> None:
        """Take note of what the cell holds now."""
        if (mark := mark_of(value)) in self.given:
            self._stand_on(self.original_of(value))
            self.is_back, self.was_ever_back, self.is_left_alone = True, True, False
            self.given = [mark, *(each for each in self.given if each != mark)]
        elif self.is_back or mark != mark_of(self.original):
            self._stand_on(plain(value))
            self.is_back, self.is_left_alone = False, self.was_ever_back

    def _stand_on(self, original: Any) -> None:
        by_mark = {mark: self.replaced.get(mark, self.original) for mark in self.given}
        self.replaced = {mark: value for mark, value in by_mark.items() if value != original}
        self.original = original

    def give(self, text: str, content: str) -> None:
        if (mark := mark_of(text)) not in self.given:
            first, *later = [*self.given, mark]  # the first is the one that was last seen back
            self.given = [first, *later[-MOST_GIVEN:]]
        self.replaced = {each: value for each, value in self.replaced.items() if each != mark and each in self.given}
        self.content, self.is_left_alone = mark_of(content), False


def mark_of(value: Any) -> str:
    """White space, the CSV escape, and whether a character is written as an entity make no difference to it."""
    text = PLAIN_ENTITY.sub(lambda entity: html.unescape(entity[0]), unescaped_cell(printed(value)))
    return blake2b("".join(text.split()).encode(errors="replace"), digest_size=6).hexdigest()


def giver_of(cells: Iterable[FilledCell], column: str, place: int, value: Any) -> FilledCell | None:
    """The record that knows the value as our text. A group's rows may have moved, or gained one."""
    mark = mark_of(value)
    givers = [cell for cell in cells if cell.column == column and mark in cell.given]
    return min(givers, key=lambda cell: abs(cell.place - place), default=None)


def unmasked(row: Json, place: int, cells: list[FilledCell]) -> Json:
    """The row with the values that our texts replaced."""
    columns = {cell.column for cell in cells} & row.keys()
    givers = (giver for column in columns if (giver := giver_of(cells, column, place, row[column])))
    originals = {giver.column: giver.original_of(row[giver.column]) for giver in givers}
    return row | originals if originals else row


def observe_among(cells: Iterable[FilledCell], cell: FilledCell, value: Any) -> None:
    """`observe`, for a cell that may hold a text which was given to another row of its group."""
    giver = giver_of(cells, cell.column, cell.place, value)
    if giver and giver is not cell:
        cell.given = [*cell.given, mark_of(value)]
        cell.replaced = cell.replaced | {mark_of(value): giver.original_of(value)}
    cell.observe(value)
