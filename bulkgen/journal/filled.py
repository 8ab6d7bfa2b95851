"""Keeps what `fill` has given. A product is an id or a group's value, and may have several rows of the output."""

import msgspec

from bulkgen.facts.filled import FilledCell, unmasked
from bulkgen.facts.shape import Shape
from bulkgen.journal.journal import Journal
from bulkgen.text import Json, encode_json

_decode_cells = msgspec.json.Decoder(list[FilledCell]).decode


class FilledCells:
    """Changes lie in a temporary table until `adopt`."""

    def __init__(self, journal: Journal) -> None:
        self._db = journal.db
        self._dimensions = len((journal.memory().last_run.shape or Shape()).each)
        self.has_any = bool(journal.one("SELECT 1 FROM filled LIMIT 1"))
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
