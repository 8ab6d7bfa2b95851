"""Our own text coming back is no change: prompts see the value that it replaced."""

from collections.abc import Callable

from bulkgen.facts.filled import observe_among, unmasked
from bulkgen.inputs.batch import Batch, RowBatch
from bulkgen.journal.filled import FilledCells
from bulkgen.shapes.unit import Unit
from bulkgen.text import Json, encode_json


class UnmaskedBatch(RowBatch):
    def __init__(self, batch: Batch, rows: list[Json]) -> None:
        super().__init__(batch.lines, rows, batch.problems)
        self._as_read = batch

    @property
    def carried(self) -> Batch:
        return self._as_read


class Unmasker:
    """It also notes what each filled cell holds now, so that a later edit by the shop is known for one."""

    def __init__(self, filled: FilledCells, id_of: Callable[[Json], str]) -> None:
        self._filled, self._id_of = filled, id_of

    def batch(self, batch: Batch) -> Batch:
        """For rows that are not grouped."""
        return UnmaskedBatch(batch, [self._rows(self._id_of(row), [row])[0] for row in batch.rows])

    def unit(self, unit: Unit) -> Unit:
        rows = [member.seen for member in unit.members]
        product = self._id_of(rows[0]) if unit.group is None else unit.group
        for member, seen in zip(unit.members, self._rows(product, rows), strict=True):
            member.seen = seen
        return unit

    def _rows(self, product: str, rows: list[Json]) -> list[Json]:
        by_key = self._filled.of_product(product)
        known = [cell for cells in by_key.values() for cell in cells]
        seen = [unmasked(row, place, known) for place, row in enumerate(rows)]
        for key, cells in by_key.items():
            before = encode_json(cells)
            for cell in cells:
                if not cell.is_elsewhere and cell.place < len(rows) and cell.column in rows[cell.place]:
                    observe_among(known, cell, rows[cell.place][cell.column])
            if encode_json(cells) != before:
                self._filled.change(key, product, cells)
        return seen
