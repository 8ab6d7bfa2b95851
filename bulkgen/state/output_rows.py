"""The journal's side of a publication: the rows in the output's order, and what the output then holds for each."""

from collections.abc import Callable, Iterable, Iterator
from itertools import starmap
from typing import NamedTuple

from bulkgen.state.journal import Journal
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

    def has_clean_rows(self) -> bool:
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


# Reads which answers each run put into the output.


class Change(NamedTuple):
    row: int
    # Attempts, or 0 for no text.
    before: int
    after: int


def changed_rows(journal: Journal) -> dict[int, int]:
    """How many, by run."""
    return dict(journal.db.execute("SELECT run, count(DISTINCT row) FROM changes WHERE is_news AND run GROUP BY run"))


def runs_with_answers(journal: Journal) -> set[int]:
    return {run for (run,) in journal.db.execute("SELECT DISTINCT run FROM changes WHERE after AND run")}


def changes_by(journal: Journal, run: int) -> Iterator[Change]:
    """An upload during the run may have been followed by another change, so the latest comes first."""
    query = "SELECT row, before, after FROM changes WHERE run = ? AND after ORDER BY row, at DESC"
    return starmap(Change, journal.db.execute(query, (run,)))


def news_at(journal: Journal, run: int) -> Callable[[int, int], dict[int, Change]]:
    """Gives that run's changes within a range of the output's lines, by line."""
    journal.db.execute("CREATE TEMP TABLE news (line INTEGER PRIMARY KEY, row, before, after)")
    journal.db.execute(
        """INSERT OR IGNORE INTO news SELECT line, row, before, after FROM changes JOIN lines USING (row)
        JOIN rows ON number = row WHERE run = ? AND is_news AND position AND after = answer""",
        (run,),
    )

    def within(first: int, end: int) -> dict[int, Change]:
        found = journal.db.execute("SELECT * FROM news WHERE line >= ? AND line < ?", (first, end))
        return {line: Change(*change) for line, *change in found}

    return within


def note_changes(journal: Journal, run: int, answers: Iterable[tuple[int, int]], now: float) -> None:
    """Take (row, attempt) for what the run did not live to publish. Only answers newer than the output's count."""
    journal.db.executemany(
        """INSERT OR IGNORE INTO changes
        SELECT ?1, ?2, before, ?3, 1, ?4 FROM (SELECT coalesce((SELECT answer FROM lines WHERE row = ?2), 0) AS before)
        WHERE ?3 > before""",
        ((run, row, attempt, now) for row, attempt in answers),
    )
