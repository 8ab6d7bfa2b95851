"""Tracks the texts that `fill` writes into the input's cells, so that they are recognised when they come back.

Once a shop has imported a filled file, its next export contains generated text. Prompts must be built from the values
that the text replaced, or every row would look changed and be paid for again.

A base id is a row's id without the values of `each`: the input row's id, or the value of `group`. Several input rows
and several output rows may share one. It is stored in the column `product`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from bulkgen.io.cells import UnsavedFormula, format_value, normalize_value
from bulkgen.records import FilledCell, Json, Shape
from bulkgen.state.cell_hashes import hash_cell, hash_phrases, hash_spelling, hash_wording, split_words
from bulkgen.state.journal import Journal
from bulkgen.state.writer import mark_dirty
from bulkgen.text import encode_json

# Many hashes are kept for a cell, because a shop may hold on to a text long after `fill` has replaced it.
MAX_TEXT_HASHES = 32
# A text with fewer phrases of its own could resemble another by chance.
MIN_PHRASE_HASHES = 3
MAX_PHRASE_HASHES = 8

decode_cells = msgspec.json.Decoder(list[FilledCell]).decode


class FilledCells:
    """The journal's records of filled cells. Changes are staged in a temporary table until they are committed."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._db = journal.db
        # A row's id is its base id, followed by this many values of `each`, separated by slashes.
        self._id_suffix_count = len((journal.state().last_run.shape or Shape()).each)
        self._has_changes = False
        self.has_any = bool(journal.scalar("SELECT 1 FROM filled LIMIT 1"))

    def for_row(self, key: str) -> tuple[str, list[FilledCell]] | None:
        """Return the base id and the filled cells of the row with this key."""
        result = self._db.execute("SELECT product, cells FROM filled WHERE key = ?", (key,)).fetchone()
        if result is None:
            return None
        base_id, cells = result
        return base_id, decode_cells(cells)

    def for_base_id(self, base_id: str) -> dict[str, list[FilledCell]]:
        """Return the filled cells of a base id by row key, including the staged changes."""
        tables = ("filled", "staged_fills") if self._has_changes else ("filled",)
        return {
            key: decode_cells(cells)
            for table in tables
            for key, cells in self._db.execute(f"SELECT key, cells FROM {table} WHERE product = ?", (base_id,))
        }

    def original_inputs(self, row_id: str, inputs: Json) -> Json:
        """Return an output row's inputs as its prompt saw them. They may hold a text from any row with its base id."""
        return self.original_values(row_id.rsplit("/", self._id_suffix_count)[0], inputs)

    def original_values(self, base_id: str, row: Json) -> Json:
        """Return the first or only input row of a base id, with the values that generated texts have replaced."""
        if not self.has_any:
            return row
        return with_original_values(row, 0, [cell for cells in self.for_base_id(base_id).values() for cell in cells])

    def stage(self, key: str, base_id: str, cells: list[FilledCell]) -> None:
        """Stage new records for a row."""
        if not self._has_changes:
            self._db.execute("CREATE TEMP TABLE staged_fills (product, key, cells, PRIMARY KEY (product, key))")
            self._has_changes = True
        self._db.execute("REPLACE INTO staged_fills VALUES (?, ?, ?)", (base_id, key, encode_json(cells)))

    def forget_changed_columns(self, row_id: str) -> None:
        """Stage that the row's next text is wanted for its own sake, and not because of an edit in the shop."""
        base_id = row_id.rsplit("/", self._id_suffix_count)[0]
        if cells := self.for_base_id(base_id).get(row_id):
            for cell in cells:
                cell.changed_columns = []
            self.stage(row_id, base_id, cells)

    def commit(self) -> bool:
        """Write the staged changes to the journal, and return whether there were any."""
        if self._has_changes:
            self._db.execute("REPLACE INTO filled SELECT key, product, cells FROM staged_fills")
            mark_dirty(self._journal, rows="SELECT number FROM staged_fills JOIN rows USING (key)")
        return self._has_changes

    def restore(self, key: str, base_id: str, cells: list[FilledCell]) -> None:
        """Write the records of a restored row straight to the journal, without staging them."""
        self._db.execute("REPLACE INTO filled VALUES (?, ?, ?)", (key, base_id, encode_json(cells)))


def find_text_hash(cell: FilledCell, value: Any) -> str | None:
    """Return the hash by which the record knows this value as a generated text, or None if it does not."""
    # Format 2 stored the result of `hash_cell`.
    for hash_value in (hash_wording, hash_cell):
        if (text_hash := hash_value(value)) in cell.text_hashes:
            return text_hash
    return None


def find_last_text(step_texts: Mapping[str, tuple[str, str]]) -> tuple[str, str]:
    """Return the row id and the hash of the last of a cell's `step_texts`. Both are blank in a record from format 2."""
    return list(step_texts.values())[-1] if step_texts else ("", "")


def resembles_text(cell: FilledCell, value: Any) -> bool:
    """Return whether a value has at least half of the phrases that were sampled from the cell's last text."""
    if len(cell.phrase_hashes) < MIN_PHRASE_HASHES:
        return False
    return len(hash_phrases(value).intersection(cell.phrase_hashes)) * 2 >= len(cell.phrase_hashes)


def find_filled_cell(cells: Iterable[FilledCell], column: str, index: int, value: Any) -> FilledCell | None:
    """Return the record that knows this value as a generated text, if there is one.

    The rows of a group may have moved or gained a member, so the record with the nearest index is chosen.
    """
    matches = [cell for cell in cells if cell.column == column and find_text_hash(cell, value)]
    return min(matches, key=lambda cell: abs(cell.index - index), default=None)


def with_original_values(row: Json, index: int, cells: list[FilledCell]) -> Json:
    """Return an input row with each generated text replaced by the cell's original value."""
    originals = {}
    for column in {cell.column for cell in cells} & row.keys():
        if match := find_filled_cell(cells, column, index, row[column]):
            originals[column] = _find_original(match, row[column])
    return row | originals if originals else row


def record_filled_text(cell: FilledCell, text: str, value: Any) -> None:
    """Record that a text is being written into a cell that now holds `value`."""
    spelling = hash_spelling(text)
    if cell.spellings[:1] != [spelling]:
        # A small correction has the same wording as the text before it, so only the spelling tells them apart.
        is_same_text = not cell.spellings and hash_cell(text) in cell.text_hashes
        is_in_shop = is_same_text and split_words(text) == split_words(value)
        outdated = [] if is_in_shop else [*cell.spellings[:1], hash_spelling(value)]
        cell.outdated_spellings = list(dict.fromkeys(outdated))
        if not cell.ever_held_generated_text:
            cell.phrase_hashes = sorted(hash_phrases(text) - hash_phrases(cell.original))[:MAX_PHRASE_HASHES]
    cell.spellings = [spelling]

    text_hash = hash_wording(text)
    if text_hash not in cell.text_hashes:
        # The first hash is always kept, because it belongs to the text that was last seen in the input.
        first, *later = [*cell.text_hashes, text_hash]
        cell.text_hashes = [first, *later[-MAX_TEXT_HASHES:]]
    cell.replaced = {
        other_hash: original
        for other_hash, original in cell.replaced.items()
        if other_hash != text_hash and other_hash in cell.text_hashes
    }
    cell.is_overwritten = False


def is_text_imported(cell: FilledCell, text: str, value: Any) -> bool:
    """Return whether the value is the text that was last recorded for the cell, in any spelling."""
    spelling = hash_spelling(value)
    if spelling == hash_spelling(text):
        return True
    return spelling not in cell.outdated_spellings and hash_wording(value) == hash_wording(text)


def follow_moved_rows(cells: list[FilledCell], rows: list[Json]) -> None:
    """Give one output row's records the indexes that their input rows now have in the group.

    A record on the first row stays there, because that is where a shop keeps the fields of the whole product.
    """
    lost = [cell for cell in cells if cell.row_key and not cell.is_in_other_file and not _is_at(cell, rows, cell.index)]
    for cell in lost:
        cell.index = next((index for index in range(1, len(rows)) if _is_at(cell, rows, index)), cell.index)
    for number, cell in enumerate(lost):
        is_displaced = any(
            other is not cell and (other.column, other.index) == (cell.column, cell.index) for other in lost
        )
        if is_displaced and not _is_at(cell, rows, cell.index):
            cell.index = len(rows) + number  # Its row has left the input, and may return.


def _is_at(cell: FilledCell, rows: list[Json], index: int) -> bool:
    return index < len(rows) and all(format_value(rows[index].get(name)) == text for name, text in cell.row_key.items())


def update_filled_cell(cells: list[FilledCell], cell: FilledCell, value: Any) -> None:
    """Update a cell's record with the value that a run has read in it."""
    observe_value(cells, cell, value)
    cell.has_unplanned_change = False


def observe_value(cells: list[FilledCell], cell: FilledCell, value: Any) -> bool:
    """Update a cell's record with the value that the input now has in it. Return whether prompts see a change.

    `cells` are the records of the whole group, because the value may be a text that was written into another row.
    """
    if isinstance(value, UnsavedFormula):
        return False  # The cell's value is not known.
    previous_original = cell.original
    match = find_filled_cell(cells, cell.column, cell.index, value)
    if match and match is not cell:
        cell.text_hashes = [*cell.text_hashes, hash_wording(value)]
        cell.replaced = cell.replaced | {hash_wording(value): _find_original(match, value)}

    if text_hash := find_text_hash(cell, value):
        _set_original(cell, _find_original(cell, value))
        cell.holds_generated_text = True
        cell.ever_held_generated_text = True
        cell.phrase_hashes = []
        cell.is_overwritten = False
        cell.text_hashes = [text_hash, *(other for other in cell.text_hashes if other != text_hash)]
    elif cell.holds_generated_text or hash_cell(value) != hash_cell(cell.original):
        # The original value is no edit if the shop has only respelled it, or if `fill` has put it back.
        has_replaced_text = cell.holds_generated_text and bool(cell.content_hash)
        if has_replaced_text or hash_wording(value) != hash_wording(cell.original):
            cell.is_overwritten = True
        cell.holds_generated_text = False
        _set_original(cell, normalize_value(value))

    if cell.original == previous_original:
        return False
    for other in cells:
        other.changed_columns = list(dict.fromkeys([*other.changed_columns, cell.column]))
    return True


def _find_original(cell: FilledCell, generated_text: Any) -> Any:
    """Return the value that one of the cell's generated texts replaced."""
    if not cell.replaced:
        return cell.original
    return cell.replaced.get(find_text_hash(cell, generated_text) or "", cell.original)


def _set_original(cell: FilledCell, original: Any) -> None:
    """Change the cell's original value, while remembering what each earlier text replaced."""
    replaced = {text_hash: cell.replaced.get(text_hash, cell.original) for text_hash in cell.text_hashes}
    cell.replaced = {text_hash: value for text_hash, value in replaced.items() if value != original}
    cell.original = original
