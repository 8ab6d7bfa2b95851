"""What `fill` gave to a cell of the input, by which our own text is known when it comes back.

These are stored: add fields only at the end, with defaults.
"""

import html
import re
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

import msgspec

from bulkgen.io.cells import plain, printed, unescaped_cell
from bulkgen.records import FilledCell, Json, Shape
from bulkgen.state.journal import Journal
from bulkgen.text import encode_json

# A shop may go on holding a text for long after it was replaced.
MAX_GIVEN = 32
# Any but those that keep text from being markup. A shop's editor respells these as it likes.
PLAIN_ENTITY = re.compile(r"&(?!amp;|lt;|gt;)#?\w{1,10};")


def original_of(cell: FilledCell, value: Any) -> Any:
    """For one of the texts that it was given."""
    return cell.replaced.get(mark_of(value), cell.original) if cell.replaced else cell.original


def observe(cell: FilledCell, value: Any) -> None:
    """Take note of what the cell holds now."""
    if (mark := mark_of(value)) in cell.given:
        _set_original(cell, original_of(cell, value))
        cell.is_back, cell.was_ever_back, cell.is_left_alone = True, True, False
        cell.given = [mark, *(each for each in cell.given if each != mark)]
    elif cell.is_back or mark != mark_of(cell.original):
        _set_original(cell, plain(value))
        cell.is_back, cell.is_left_alone = False, cell.was_ever_back


def _set_original(cell: FilledCell, original: Any) -> None:
    by_mark = {mark: cell.replaced.get(mark, cell.original) for mark in cell.given}
    cell.replaced = {mark: value for mark, value in by_mark.items() if value != original}
    cell.original = original


def record_filled_text(cell: FilledCell, text: str, content: str) -> None:
    if (mark := mark_of(text)) not in cell.given:
        first, *later = [*cell.given, mark]  # the first is the one that was last seen back
        cell.given = [first, *later[-MAX_GIVEN:]]
    cell.replaced = {each: value for each, value in cell.replaced.items() if each != mark and each in cell.given}
    cell.content, cell.is_left_alone = mark_of(content), False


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
    originals = {giver.column: original_of(giver, row[giver.column]) for giver in givers}
    return row | originals if originals else row


def observe_among(cells: Iterable[FilledCell], cell: FilledCell, value: Any) -> None:
    """`observe`, for a cell that may hold a text which was given to another row of its group."""
    giver = giver_of(cells, cell.column, cell.place, value)
    if giver and giver is not cell:
        cell.given = [*cell.given, mark_of(value)]
        cell.replaced = cell.replaced | {mark_of(value): original_of(giver, value)}
    observe(cell, value)


# Keeps what `fill` has given. A product is an id or a group's value, and may have several rows of the output.


_decode_cells = msgspec.json.Decoder(list[FilledCell]).decode


class FilledCells:
    """Changes lie in a temporary table until `adopt`."""

    def __init__(self, journal: Journal) -> None:
        self._db = journal.db
        self._dimensions = len((journal.state().last_run.shape or Shape()).each)
        self.has_any = bool(journal.scalar("SELECT 1 FROM filled LIMIT 1"))
        self._has_changes = False

    def of_row(self, key: str) -> tuple[str, list[FilledCell]] | None:
        """With its product."""
        found = self._db.execute("SELECT product, cells FROM filled WHERE key = ?", (key,)).fetchone()
        return (found[0], _decode_cells(found[1])) if found else None

    def of_product(self, product: str) -> dict[str, list[FilledCell]]:
        """By row key, with the changes so far."""
        tables = ("filled", "refilled") if self._has_changes else ("filled",)
        return {
            key: _decode_cells(cells)
            for table in tables
            for key, cells in self._db.execute(f"SELECT key, cells FROM {table} WHERE product = ?", (product,))
        }

    def unmasked(self, row_id: str, inputs: Json) -> Json:
        """The inputs of a line of the output, as its prompt saw them. Any text of its product may lie in them."""
        if not self.has_any:
            return inputs
        by_key = self.of_product(row_id.rsplit("/", self._dimensions)[0])
        return unmasked(inputs, 0, [cell for cells in by_key.values() for cell in cells])

    def change(self, key: str, product: str, cells: list[FilledCell]) -> None:
        if not self._has_changes:
            self._db.execute("CREATE TEMP TABLE refilled (product, key, cells, PRIMARY KEY (product, key))")
            self._has_changes = True
        self._db.execute("REPLACE INTO refilled VALUES (?, ?, ?)", (product, key, encode_json(cells)))

    def keep(self, key: str, product: str, cells: list[FilledCell]) -> None:
        """At once, and not by way of `adopt`."""
        self._db.execute("REPLACE INTO filled VALUES (?, ?, ?)", (key, product, encode_json(cells)))

    def adopt(self) -> bool:
        """Returns whether there were any."""
        if self._has_changes:
            self._db.execute("REPLACE INTO filled SELECT key, product, cells FROM refilled")
            self._db.execute(
                "UPDATE lines SET settled = '' WHERE row IN (SELECT number FROM refilled JOIN rows USING (key))"
            )
        return self._has_changes
