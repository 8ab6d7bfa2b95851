"""Tracks the texts that `fill` writes into the input's cells, so that they are recognised when they come back.

Once a shop has imported a filled file, its next export contains generated text. Prompts must be built from the values
that the text replaced, or every product would look changed and be paid for again.

A product is an id, or the value of `group`. It may have several input rows and several output rows.
"""

import html
import re
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

import msgspec

from bulkgen.io.cells import format_value, normalize_value, unescape_formula
from bulkgen.records import FilledCell, Json, Shape
from bulkgen.state.journal import Journal
from bulkgen.state.writer import mark_dirty
from bulkgen.text import encode_json

# Many hashes are kept for a cell, because a shop may hold on to a text long after `fill` has replaced it.
MAX_TEXT_HASHES = 32
# This matches the HTML entities that a shop may respell freely, which are all but those that escape markup.
PLAIN_ENTITY = re.compile(r"&(?!amp;|lt;|gt;)#?\w{1,10};")

_decode_cells = msgspec.json.Decoder(list[FilledCell]).decode


class FilledCells:
    """The journal's records of filled cells. Changes are staged in a temporary table until they are committed."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._db = journal.db
        # A row's id is its product, followed by this many values of `each`, separated by slashes.
        self._id_suffix_count = len((journal.state().last_run.shape or Shape()).each)
        self._has_changes = False
        self.has_any = bool(journal.scalar("SELECT 1 FROM filled LIMIT 1"))

    def for_row(self, key: str) -> tuple[str, list[FilledCell]] | None:
        """Return the product and the filled cells of the row with this key."""
        result = self._db.execute("SELECT product, cells FROM filled WHERE key = ?", (key,)).fetchone()
        if result is None:
            return None
        product, cells = result
        return product, _decode_cells(cells)

    def for_product(self, product: str) -> dict[str, list[FilledCell]]:
        """Return a product's filled cells by row key, including the staged changes."""
        tables = ("filled", "staged_fills") if self._has_changes else ("filled",)
        return {
            key: _decode_cells(cells)
            for table in tables
            for key, cells in self._db.execute(f"SELECT key, cells FROM {table} WHERE product = ?", (product,))
        }

    def original_inputs(self, row_id: str, inputs: Json) -> Json:
        """Return an output row's inputs as its prompt saw them. They may hold a text from any row of its product."""
        if not self.has_any:
            return inputs
        product = row_id.rsplit("/", self._id_suffix_count)[0]
        return with_original_values(inputs, 0, [cell for cells in self.for_product(product).values() for cell in cells])

    def stage(self, key: str, product: str, cells: list[FilledCell]) -> None:
        """Stage new records for a row."""
        if not self._has_changes:
            self._db.execute("CREATE TEMP TABLE staged_fills (product, key, cells, PRIMARY KEY (product, key))")
            self._has_changes = True
        self._db.execute("REPLACE INTO staged_fills VALUES (?, ?, ?)", (product, key, encode_json(cells)))

    def commit(self) -> bool:
        """Write the staged changes to the journal, and return whether there were any."""
        if self._has_changes:
            self._db.execute("REPLACE INTO filled SELECT key, product, cells FROM staged_fills")
            mark_dirty(self._journal, rows="SELECT number FROM staged_fills JOIN rows USING (key)")
        return self._has_changes

    def restore(self, key: str, product: str, cells: list[FilledCell]) -> None:
        """Write the records of a restored row straight to the journal, without staging them."""
        self._db.execute("REPLACE INTO filled VALUES (?, ?, ?)", (key, product, encode_json(cells)))


def hash_cell(value: Any) -> str:
    """Hash a cell's value, ignoring white space, the CSV formula escape and the spelling of HTML entities."""
    text = PLAIN_ENTITY.sub(lambda entity: html.unescape(entity[0]), unescape_formula(format_value(value)))
    return blake2b("".join(text.split()).encode(errors="replace"), digest_size=6).hexdigest()


def find_filled_cell(cells: Iterable[FilledCell], column: str, index: int, value: Any) -> FilledCell | None:
    """Return the record that knows this value as a generated text, if there is one.

    The rows of a group may have moved or gained a member, so the record with the nearest index is chosen.
    """
    value_hash = hash_cell(value)
    matches = [cell for cell in cells if cell.column == column and value_hash in cell.text_hashes]
    return min(matches, key=lambda cell: abs(cell.index - index), default=None)


def with_original_values(row: Json, index: int, cells: list[FilledCell]) -> Json:
    """Return an input row with each generated text replaced by the cell's original value."""
    originals = {}
    for column in {cell.column for cell in cells} & row.keys():
        if match := find_filled_cell(cells, column, index, row[column]):
            originals[column] = _find_original(match, row[column])
    return row | originals if originals else row


def record_filled_text(cell: FilledCell, text: str, content: str) -> None:
    """Record that a text is being written into the cell, and which content of the row it was made from."""
    text_hash = hash_cell(text)
    if text_hash not in cell.text_hashes:
        # The first hash is always kept, because it belongs to the text that was last seen in the input.
        first, *later = [*cell.text_hashes, text_hash]
        cell.text_hashes = [first, *later[-MAX_TEXT_HASHES:]]
    cell.replaced = {
        other_hash: original
        for other_hash, original in cell.replaced.items()
        if other_hash != text_hash and other_hash in cell.text_hashes
    }
    cell.content_hash = hash_cell(content)
    cell.is_overwritten = False


def update_filled_cell(cells: Iterable[FilledCell], cell: FilledCell, value: Any) -> None:
    """Update a cell's record with the value that the input now has in it.

    `cells` are the records of the whole group, because the value may be a text that was written into another row.
    """
    value_hash = hash_cell(value)
    match = find_filled_cell(cells, cell.column, cell.index, value)
    if match and match is not cell:
        cell.text_hashes = [*cell.text_hashes, value_hash]
        cell.replaced = cell.replaced | {value_hash: _find_original(match, value)}

    if value_hash in cell.text_hashes:
        _set_original(cell, _find_original(cell, value))
        cell.holds_generated_text = True
        cell.ever_held_generated_text = True
        cell.is_overwritten = False
        cell.text_hashes = [value_hash, *(other for other in cell.text_hashes if other != value_hash)]
    elif cell.holds_generated_text or value_hash != hash_cell(cell.original):
        _set_original(cell, normalize_value(value))
        cell.holds_generated_text = False
        cell.is_overwritten = cell.ever_held_generated_text


def _find_original(cell: FilledCell, generated_text: Any) -> Any:
    """Return the value that one of the cell's generated texts replaced."""
    return cell.replaced.get(hash_cell(generated_text), cell.original) if cell.replaced else cell.original


def _set_original(cell: FilledCell, original: Any) -> None:
    """Change the cell's original value, while remembering what each earlier text replaced."""
    replaced = {text_hash: cell.replaced.get(text_hash, cell.original) for text_hash in cell.text_hashes}
    cell.replaced = {text_hash: value for text_hash, value in replaced.items() if value != original}
    cell.original = original
