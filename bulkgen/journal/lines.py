"""The journal's side of a publication: the rows in the output's order, and what the output then holds for each."""

from collections.abc import Iterable
from typing import NamedTuple

from bulkgen.journal.journal import Journal
from bulkgen.text import json_text


class Published(NamedTuple):
    """A row's line, as it was just worked out."""

    row: int
    line: int
    shown: int
    changed_at: int
    stale: int
    # Its status, if that is a settled one.
    settled: str
    answer: int


class Lines:
    """What is noted here reaches the journal only with `apply`, once the publication is out."""

    def __init__(self, journal: Journal) -> None:
        self._db = journal.db
        self._db.execute("CREATE TEMP TABLE published (row INTEGER, line, shown, changed_at, stale, settled, answer)")

    def has_settled_rows(self) -> bool:
        return self._db.execute("SELECT 1 FROM lines WHERE settled != '' LIMIT 1").fetchone() is not None

    def begin(self) -> None:
        self._listed = self._db.execute(
            """SELECT number, iif(settled != '', line, 0) FROM rows LEFT JOIN lines ON row = number
            WHERE position ORDER BY position"""
        )

    def next_rows(self, count: int) -> list[tuple[int, int]]:
        """Each row's number and, if it is settled, its line in the last output."""
        return self._listed.fetchmany(count)

    def ids_of(self, rows: list[int]) -> list[str]:
        query = "SELECT r.id FROM json_each(?) j CROSS JOIN rows r ON number = j.value"
        return [row_id for (row_id,) in self._db.execute(query, (json_text(rows),))]

    def note(self, lines: Iterable[Published]) -> None:
        self._db.executemany("INSERT INTO published VALUES (?, ?, ?, ?, ?, ?, ?)", lines)

    def apply(self, run: int, now: float, *, may_settle: bool) -> None:
        self._db.execute(
            """REPLACE INTO changes SELECT ?, row, coalesce(old.answer, 0), new.answer,
                new.changed_at IS NOT old.changed_at OR new.answer != new.shown, ?
            FROM published new LEFT JOIN lines old USING (row) WHERE new.answer != coalesce(old.answer, 0)""",
            (run, now),
        )
        self._db.execute(
            "UPDATE lines SET line = position FROM rows WHERE number = row AND position != line AND settled != ''"
        )
        self._db.execute(
            "REPLACE INTO lines SELECT row, line, shown, changed_at, stale, iif(?, settled, ''), answer FROM published",
            (may_settle,),
        )
        self._db.execute("UPDATE lines SET settled = '' WHERE row IN (SELECT row FROM batch_lines)")
