"""Reads which answers each run put into the output."""

from collections.abc import Callable, Iterable, Iterator
from itertools import starmap
from typing import NamedTuple

from bulkgen.journal.journal import Journal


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
