"""What `fill` gave to a cell of the input, by which our own text is known when it comes back.

These are stored: add fields only at the end, with defaults.
"""

from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

from msgspec import Struct

from bulkgen.inputs.cells import plain, printed
from bulkgen.inputs.escape import unescaped_cell
from bulkgen.text import Json

# A shop may go on holding a text for long after it was replaced.
MOST_GIVEN = 32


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

    def observe(self, value: Any) -> None:
        """Take note of what the cell holds now."""
        if (mark := mark_of(value)) in self.given:
            self.is_back, self.was_ever_back, self.is_left_alone = True, True, False
            self.given = [mark, *(each for each in self.given if each != mark)]
        elif self.is_back or mark != mark_of(self.original):
            self.is_back, self.is_left_alone, self.original = False, self.was_ever_back, plain(value)

    def give(self, text: str, content: str) -> None:
        if (mark := mark_of(text)) not in self.given:
            first, *later = [*self.given, mark]  # the first is the one that was last seen back
            self.given = [first, *later[-MOST_GIVEN:]]
        self.content, self.is_left_alone = mark_of(content), False


def mark_of(value: Any) -> str:
    """White space and the CSV escape make no difference to it."""
    text = "".join(unescaped_cell(printed(value)).split())
    return blake2b(text.encode(errors="replace"), digest_size=6).hexdigest()


def giver_of(cells: Iterable[FilledCell], column: str, place: int, value: Any) -> FilledCell | None:
    """The record that knows the value as our text. A group's rows may have moved, or gained one."""
    mark = mark_of(value)
    givers = [cell for cell in cells if cell.column == column and mark in cell.given]
    return min(givers, key=lambda cell: abs(cell.place - place), default=None)


def unmasked(row: Json, place: int, cells: list[FilledCell]) -> Json:
    """The row with the values that our texts replaced."""
    columns = {cell.column for cell in cells} & row.keys()
    givers = (giver for column in columns if (giver := giver_of(cells, column, place, row[column])))
    originals = {giver.column: giver.original for giver in givers}
    return row | originals if originals else row


def observe_among(cells: Iterable[FilledCell], cell: FilledCell, value: Any) -> None:
    """`observe`, for a cell that may hold a text which was given to another row of its group."""
    giver = giver_of(cells, cell.column, cell.place, value)
    if giver and giver is not cell:
        cell.given, cell.original = [*cell.given, mark_of(value)], giver.original
    cell.observe(value)
