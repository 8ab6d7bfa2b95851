"""Decides what goes into the cells of one input row, and keeps the record of what each was given."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from bulkgen.errors import JobError
from bulkgen.facts.filled import FilledCell, giver_of, mark_of, observe_among, unmasked
from bulkgen.fill.stencil import Answer, Stencil
from bulkgen.inputs.cells import plain
from bulkgen.journal.filled import FilledCells
from bulkgen.prompts.row_view import RowView
from bulkgen.text import Json, encode_json


class Fillings(NamedTuple):
    """The cells that differ from the input's, by column."""

    texts: dict[str, str]
    # The values that withdrawn texts had replaced.
    restored: Json


class Filler:
    def __init__(
        self, stencil: Stencil, filled: FilledCells, convert: Callable[[Any], Any], *, is_elsewhere: bool
    ) -> None:
        self._stencil, self._filled, self._convert, self._is_elsewhere = stencil, filled, convert, is_elsewhere
        # Cells that keep the shop's own edit.
        self.left_alone = 0
        self.first_left_alone = ""

    def fill(self, row: Json, product: str, place: int, answers: list[Answer], columns: Mapping[str, str]) -> Fillings:
        """`place` is the row's among those of its product. `columns` is by heading."""
        by_key = self._filled.of_product(product)
        known = [cell for cells in by_key.values() for cell in cells]
        own_cells = RowView(unmasked(row, place, known), self._convert)
        fillings, givers = Fillings({}, {}), dict[str, str]()
        for answer in answers:
            cells = by_key.get(answer.key, [])
            before = encode_json(cells)
            for heading, text in zip(answer.headings, self._stencil.texts(answer, own_cells), strict=True):
                column = columns[heading]
                cell = _cell_at(cells, known, row, column, place, is_wanted=bool(text.strip()))
                if cell and text.strip():
                    if column in givers:
                        raise JobError(_two_answers(column, givers[column], answer.key))
                    givers[column] = answer.key
                    self._give(cell, text, answer, fillings)
                elif cell and answer.content is None:
                    cell.content = ""
                    if cell.is_back and column in row:
                        fillings.restored[column] = cell.original
            if encode_json(cells) != before:
                self._filled.change(answer.key, product, cells)
        return Fillings(
            {column: text for column, text in fillings.texts.items() if mark_of(text) != mark_of(row.get(column))},
            {
                column: value
                for column, value in fillings.restored.items()
                if column not in givers and mark_of(value) != mark_of(row[column])
            },
        )

    def _give(self, cell: FilledCell, text: str, answer: Answer, fillings: Fillings) -> None:
        content = answer.content or ""
        cell.is_elsewhere = self._is_elsewhere
        if cell.is_left_alone and cell.content == mark_of(content):
            self.left_alone += 1
            self.first_left_alone = self.first_left_alone or f'"{cell.column}" of {answer.key}'
        else:
            cell.give(text, content)
            fillings.texts[cell.column] = text


def _cell_at(
    cells: list[FilledCell], known: list[FilledCell], row: Json, column: str, place: int, *, is_wanted: bool
) -> FilledCell | None:
    """Its record, up to date. A new one is added to `cells` if it is wanted, or if the cell holds a text from them."""
    cell = next((each for each in cells if each.column == column and each.place == place), None)
    if cell is None and (is_wanted or giver_of(cells, column, place, row.get(column))):
        cells.append(cell := FilledCell(column, place, plain(row.get(column))))
    if cell and column in row:
        observe_among(known, cell, row[column])
    return cell


def _two_answers(column: str, one: str, other: str) -> str:
    if one == other:
        return f'[fill] has two templates for the column "{column}". Remove one.'
    advice = 'Put the name from [each] in the heading, as in "Title ({{ lang }})", or fill for one value with an if.'
    return f'Rows {one} and {other} both have an answer for the cell "{column}". {advice}'
