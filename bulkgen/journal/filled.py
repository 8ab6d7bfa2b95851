"""Keeps what `fill` has given. A product is an id or a group's value, and may have several rows of the output."""

import msgspec

from bulkgen.facts.filled import FilledCell
from bulkgen.journal.journal import Journal
from bulkgen.text import encode_json

_decode_cells = msgspec.json.Decoder(list[FilledCell]).decode


class FilledCells:
    """Changes lie in a temporary table until `adopt`."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._db = journal, journal.db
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
