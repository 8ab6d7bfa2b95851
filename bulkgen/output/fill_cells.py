"""Works out which cells of an input row `fill` changes, and records the text that each cell was given.

A cell that someone has edited in the shop is left alone until its generated text changes for another reason than that
edit. The edit itself can change the text, because a prompt or a template may print the cell.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from bulkgen.errors import JobError
from bulkgen.io.cells import UnsavedFormula, format_value, normalize_value
from bulkgen.io.columns import RowView
from bulkgen.output.fill import FillAnswer, FillTemplates
from bulkgen.records import FilledCell, Json
from bulkgen.state.cell_hashes import hash_cell, hash_spelling, hash_wording
from bulkgen.state.filled import (
    MAX_TEXT_HASHES,
    FilledCells,
    find_filled_cell,
    find_last_text,
    find_text_hash,
    is_text_imported,
    observe_value,
    record_filled_text,
    resembles_text,
    with_original_values,
)
from bulkgen.text import encode_json

# This much of a request's hash is enough to tell it from the row's other requests.
REQUEST_HASH_DIGITS = 12
# A merchant may rewrite every text of a tiny catalogue between two exports, but hardly those of this many products.
MIN_FEED_PRODUCTS = 3


class CellChanges(NamedTuple):
    """What `fill` writes into the cells of a row, by column."""

    # These texts are not in the shop yet.
    texts: dict[str, str]
    # These are in the shop already, and keep its spelling.
    imported: dict[str, str]
    # A cell whose generated text was withdrawn gets its original value back.
    restored: Json
    # These show their original value, but a withdrawn text may have been imported without coming back in the input.
    # Nothing shows when it has left the shop again, so they count as changed for as long as they have no text.
    withdrawn: list[str]


class FillInput(NamedTuple):
    """What a `Filler` needs to know about the file that is being filled."""

    convert: Callable[[Any], Any]
    # Whether the file is not the one that the job was run on.
    is_other_file: bool
    # This reads the file again, and yields each row with its base id and the stored records of its cells.
    read_with_records: Callable[[], Iterable[tuple[str, Json, list[FilledCell]]]]


class Filler:
    """Fills input rows one at a time."""

    def __init__(self, templates: FillTemplates, filled_cells: FilledCells, source: FillInput) -> None:
        self._templates = templates
        self._filled_cells = filled_cells
        self._input = source
        # These columns tell the rows of a group apart. They are known once the input's headings have been read.
        self.row_key_columns: list[str] = []
        # These count the cells that were left alone because of an edit in the shop, and describe the first.
        self.left_alone = 0
        self.first_left_alone = ""

    def fill(
        self, row: Json, product: str, index: int, answers: list[FillAnswer], columns: Mapping[str, str]
    ) -> CellChanges:
        """Return the changes that a product's answers make to one of its input rows.

        `index` is the row's index among the rows of its product, and `columns` maps each heading to its column.
        """
        cells_by_id = self._filled_cells.for_base_id(product)
        records_before = {row_id: encode_json(cells) for row_id, cells in cells_by_id.items()}
        base_cells = [cell for cells in cells_by_id.values() for cell in cells]
        original_row = RowView(with_original_values(row, index, base_cells), self._input.convert)
        row_key = {name: text for name in self.row_key_columns if index and (text := format_value(row.get(name)))}
        changes = CellChanges({}, {}, {}, [])
        # This maps each column to the id of the output row that has a text for it.
        filled_by: dict[str, str] = {}
        filled: list[FilledCell] = []
        withdrawn: list[FilledCell] = []
        # The template of each of these has printed nothing for its answer.
        skipped: list[tuple[FilledCell, FillAnswer]] = []
        for answer in answers:
            cells = cells_by_id.setdefault(answer.key, [])
            for heading, text in self._templates.render_cells(answer, original_row):
                column = columns[heading]
                has_text = bool(text.strip())
                cell = _refresh_cell(cells, base_cells, row, column, index, has_text=has_text)
                if cell and has_text:
                    if column in filled_by:
                        raise JobError(_describe_conflict(column, filled_by[column], answer.row_id))
                    filled_by[column] = answer.row_id
                    filled.append(cell)
                    cell.row_key = row_key
                    self._fill_cell(cell, text, row.get(column), answer, changes)
                elif cell and _is_withdrawn(cell, answer):
                    withdrawn.append(cell)
                elif cell and _is_for_same_row(cell, answer):
                    skipped.append((cell, answer))
        # In a job with steps, several answers share the record of a cell.
        for cell in withdrawn:
            if not any(cell is other for other in filled) and not self._is_edited(cell, row.get(cell.column)):
                _withdraw_text(cell, row, changes)
        for cell, answer in skipped:
            if not any(cell is other for other in [*filled, *withdrawn]):
                # The cell keeps its text, which must not look withdrawn once `prune` has dropped the old answer.
                cell.step_texts = dict(answer.step_texts)
        for row_id, cells in cells_by_id.items():
            if cells and encode_json(cells) != records_before.get(row_id):
                self._filled_cells.stage(row_id, product, cells)
        restored = {column: value for column, value in changes.restored.items() if column not in filled_by}
        unfilled = [column for column in changes.withdrawn if column not in filled_by]
        return changes._replace(restored=restored, withdrawn=unfilled)

    def _fill_cell(self, cell: FilledCell, text: str, value: Any, answer: FillAnswer, changes: CellChanges) -> None:
        """Add a cell's text to the changes, unless an edit in the shop takes precedence."""
        cell.is_in_other_file = self._input.is_other_file
        cell.step_texts = dict(answer.step_texts)
        cell.is_copy = False
        if self._is_edited(cell, value) and self._keeps_edit(cell, text, answer):
            self.left_alone += 1
            self.first_left_alone = self.first_left_alone or f'"{cell.column}" of {answer.row_id}'
            # The text may have been imported and edited between two exports.
            cell.ever_held_generated_text = cell.ever_held_generated_text or self._input_imports_texts
            cell.spellings = list(dict.fromkeys([*cell.spellings, hash_spelling(text)]))[-MAX_TEXT_HASHES:]
        else:
            record_filled_text(cell, text, value)
            if not is_text_imported(cell, text, value):
                changes.texts[cell.column] = text
            elif hash_spelling(value) == hash_spelling(text):
                changes.imported[cell.column] = text
            else:
                changes.imported[cell.column] = format_value(value)

        request = answer.source.request[:REQUEST_HASH_DIGITS]
        # No run plans the cells of another file, so there only a new request shows that the change has been answered.
        is_planned = not cell.has_unplanned_change or request != cell.request
        if not _is_change_in_prompt(cell, answer) or (is_planned and not answer.source.is_stale):
            cell.changed_columns = []
        cell.content_hash = hash_cell(answer.content)
        if not answer.source.is_stale:
            cell.request = request

    def _is_edited(self, cell: FilledCell, value: Any) -> bool:
        """Return whether someone has edited the cell's text in the shop, as opposed to a supplier changing a feed."""
        if not cell.is_overwritten:
            return False
        return cell.ever_held_generated_text or self._input_imports_texts or resembles_text(cell, value)

    def _keeps_edit(self, cell: FilledCell, text: str, answer: FillAnswer) -> bool:
        """Return whether an edited cell's text has had no other reason to change since the edit."""
        has_same_content = cell.content_hash == hash_cell(answer.content)
        if not cell.spellings and cell.content_hash:  # The record is from format 2.
            is_same_text = has_same_content or find_text_hash(cell, text) is not None
        else:
            is_same_text = hash_spelling(text) in cell.spellings
        if is_same_text or (cell.changed_columns and has_same_content):
            return True
        has_new_request = answer.source.request[:REQUEST_HASH_DIGITS] != cell.request
        return has_new_request and _is_change_in_prompt(cell, answer) and not answer.source.is_edited

    @cached_property
    def _input_imports_texts(self) -> bool:
        """Whether generated texts may come back in the input, as they do in a shop's export.

        A supplier's feed never holds them, so its new values are not edits. It shows itself by having a generated
        text in no filled cell, while one still has its original value or several products have unrelated new ones.
        """
        has_original = False
        products: set[str] = set()
        for product, row, cells in self._input.read_with_records():
            for cell in cells:
                # A text that only repeats the original value proves nothing.
                if cell.column not in row or find_text_hash(cell, cell.original):
                    continue
                value = row[cell.column]
                if cell.ever_held_generated_text or find_text_hash(cell, value):
                    return True
                if not cell.is_overwritten and hash_wording(value) == hash_wording(cell.original):
                    has_original = True
                if len(products) < MIN_FEED_PRODUCTS and not resembles_text(cell, value):
                    products.add(product)
        return not has_original and len(products) < MIN_FEED_PRODUCTS


def _is_change_in_prompt(cell: FilledCell, answer: FillAnswer) -> bool:
    """Return whether the prompt prints one of the product's filled cells that have changed in the shop."""
    printed = answer.source.prompt_columns
    return any(printed is None or column in printed for column in cell.changed_columns)


def _refresh_cell(
    cells: list[FilledCell], base_cells: list[FilledCell], row: Json, column: str, index: int, *, has_text: bool
) -> FilledCell | None:
    """Return the record of one cell, updated with the value that the input now has there.

    A missing record is added to `cells` if there is a text for the cell, or if the cell holds a text that one of
    `cells` was given.
    """
    cell = next((cell for cell in cells if cell.column == column and cell.index == index), None)
    if cell is None and (has_text or find_filled_cell(cells, column, index, row.get(column))):
        value = row.get(column)
        cell = FilledCell(column, index, None if isinstance(value, UnsavedFormula) else normalize_value(value))
        cells.append(cell)
    if cell and column in row and observe_value(base_cells, cell, row[column]):
        for other in base_cells:
            other.has_unplanned_change = True
    return cell


def _is_withdrawn(cell: FilledCell, answer: FillAnswer) -> bool:
    """Return whether the text that a cell was last filled from has been withdrawn, or corrected by an editor."""
    if answer.is_withdrawn or not _is_for_same_row(cell, answer):
        return answer.is_withdrawn
    _, text_hash = find_last_text(cell.step_texts)
    _, new_hash = find_last_text(answer.step_texts)
    if answer.source.is_edited:
        return text_hash not in ("", new_hash)
    return answer.usable_hashes is not None and text_hash not in answer.usable_hashes


def _is_for_same_row(cell: FilledCell, answer: FillAnswer) -> bool:
    """Return whether the answer is for the output row that the cell was last filled from."""
    row_id, _ = find_last_text(cell.step_texts)
    answer_row_id, _ = find_last_text(answer.step_texts)
    return bool(row_id) and row_id == answer_row_id and not cell.is_copy


def _withdraw_text(cell: FilledCell, row: Json, changes: CellChanges) -> None:
    """Record that the cell has no text now, and put its original value back if the shop has a generated one."""
    cell.content_hash = ""
    cell.spellings = []
    is_in_shop = cell.holds_generated_text and cell.column in row
    if is_in_shop and hash_spelling(row[cell.column]) != hash_spelling(cell.original):
        changes.restored[cell.column] = cell.original
    elif not cell.ever_held_generated_text:
        changes.withdrawn.append(cell.column)


def _describe_conflict(column: str, first_id: str, second_id: str) -> str:
    if first_id == second_id:
        return f'[fill] has two templates for the column "{column}". Remove one.'
    advice = 'Put the name from [each] in the heading, as in "Title ({{ lang }})", or fill for one value with an if.'
    return f'Rows {first_id} and {second_id} both have an answer for the cell "{column}". {advice}'
