"""Tracks what the output holds for each row, and which answers each run has put into it."""

from collections.abc import Callable, Iterable, Iterator
from itertools import starmap
from typing import NamedTuple

from msgspec import Struct, structs

from bulkgen.errors import JobError
from bulkgen.records import ANSWER, Rules, Run
from bulkgen.state.batches import BatchStore
from bulkgen.state.decide import decide
from bulkgen.state.journal import Journal
from bulkgen.state.queries import load_dirty_rows
from bulkgen.state.writer import mark_dirty
from bulkgen.text import to_json_text


class WrittenRow(Struct, gc=False):
    """What is being written to the output for a recomputed row. The fields follow the columns of `lines`."""

    row: int
    position: int
    content_attempt: int
    changed_at: int
    stale: int
    # This is the row's status if the row can become clean, and otherwise "".
    clean_status: str
    # This is the draft's attempt if there is a draft, and otherwise the content's.
    answer_attempt: int


class Change(NamedTuple):
    """A change of a row's answer. `before` and `after` are attempt numbers, or 0 for no text."""

    row: int
    before: int
    after: int


class RunChange(NamedTuple):
    """A change that a run made to a row's answer. `before` and `after` are as in `Change`."""

    run: int
    before: int
    after: int


class RowChanges(NamedTuple):
    """The attempt that is a row's answer now, or 0, and the row's changes, oldest first."""

    answer: int
    entries: list[RunChange]


class OutputTracker:
    """Supplies the rows for one write of the output, and stages the record of what was written for them.

    The record reaches the journal only when it is committed, after the new output has replaced the old one.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._db = journal.db
        self._db.execute("CREATE TEMP TABLE written (row INTEGER, line, shown, changed_at, stale, settled, answer)")

    def has_clean_rows(self) -> bool:
        return self._db.execute("SELECT 1 FROM lines WHERE settled != '' LIMIT 1").fetchone() is not None

    def begin(self) -> None:
        """Start reading the current rows, in the order of the input."""
        self._current_rows = self._db.execute(
            """SELECT number, iif(settled != '', line, 0) FROM rows LEFT JOIN lines ON row = number
            WHERE position ORDER BY position"""
        )

    def next_rows(self, count: int) -> list[tuple[int, int]]:
        """Return each row's number with its position in the previous output, or with 0 if the row is dirty."""
        return self._current_rows.fetchmany(count)

    def row_ids(self, rows: list[int]) -> list[str]:
        query = "SELECT rows.id FROM json_each(?) wanted CROSS JOIN rows ON number = wanted.value"
        return [row_id for (row_id,) in self._db.execute(query, (to_json_text(rows),))]

    def add(self, rows: Iterable[WrittenRow]) -> None:
        """Stage the records of some recomputed rows."""
        self._journal.insert_rows("INSERT OR FAIL INTO written VALUES {rows}", map(structs.astuple, rows))

    def commit(self, run: int, now: float, *, may_mark_clean: bool) -> None:
        """Record the changed answers under this run, and store what the output now holds for each row."""
        self._db.execute(
            """REPLACE INTO changes SELECT ?, row, coalesce(old.answer, 0), new.answer,
                new.changed_at IS NOT old.changed_at OR new.answer != new.shown, ?
            FROM written new LEFT JOIN lines old USING (row) WHERE new.answer != coalesce(old.answer, 0)""",
            (run, now),
        )
        # Clean rows were copied, but may have moved.
        self._db.execute(
            "UPDATE lines SET line = position FROM rows WHERE number = row AND position != line AND settled != ''"
        )
        self._db.execute(
            "REPLACE INTO lines SELECT row, line, shown, changed_at, stale, iif(?, settled, ''), answer FROM written",
            (may_mark_clean,),
        )
        if BatchStore(self._journal).has_lines:
            # A batch's results are collected without a new plan, so its rows must stay dirty until then.
            mark_dirty(self._journal, requests="SELECT request FROM batch_lines")


def record_unwritten_answers(journal: Journal, now: float) -> None:
    """Credit a run with the answers that it received but did not get to write.

    The next command that writes the output will include them, and `undo` must know which run they came from.
    """
    job_state = journal.state()
    if not job_state.has_unwritten_rows:
        return
    committed_runs = [
        run
        for run in journal.runs()
        if run.command != "preview" and not run.is_amendment and run.exit_code != JobError.exit_code
    ]
    with journal.transaction():
        _record_changes(journal, committed_runs[-1].number, _find_dirty_answers(journal, job_state.last_run.rules), now)


def count_changed_rows(journal: Journal) -> dict[int, int]:
    """Return the number of rows whose text each run changed, by run number."""
    return dict(journal.db.execute("SELECT run, count(DISTINCT row) FROM changes WHERE is_news AND run GROUP BY run"))


def runs_with_answers(journal: Journal) -> set[int]:
    """Return the numbers of the runs that put at least one answer into the output, apart from `apply` and `undo`."""
    numbers = {run for (run,) in journal.db.execute("SELECT DISTINCT run FROM changes WHERE after AND run")}
    return numbers - {run.number for run in journal.runs() if run.is_amendment}


def has_removed_rows(journal: Journal, run: Run) -> bool:
    """Return whether a row is out of the output because this run's input did not have it."""
    return bool(journal.scalar("SELECT 1 FROM rows WHERE NOT position AND left_at = ? LIMIT 1", run.started_at))


def changes_for_run(journal: Journal, run: int) -> Iterator[Change]:
    """Yield the changes in which a run gave a row an answer.

    A row can have several if the output was also written during the run. Its latest change comes first.
    """
    query = "SELECT row, before, after FROM changes WHERE run = ? AND after ORDER BY row, at DESC"
    return starmap(Change, journal.db.execute(query, (run,)))


def index_changes(journal: Journal, first_run: int | None) -> Callable[[int, int], dict[int, RowChanges]]:
    """Index the changes of text that this run and the later ones made to the output's rows. None selects no run.

    Return a function that takes a half-open range of output positions, and returns the changes in it by position.
    """
    journal.db.execute(
        """CREATE TEMP TABLE changes_by_position AS SELECT line, answer, run, at, before, after
        FROM changes JOIN lines USING (row) JOIN rows ON number = row WHERE run >= ? AND is_news AND position""",
        (first_run,),
    )
    journal.db.execute("CREATE INDEX temp.changes_in_order ON changes_by_position (line, run, at)")

    def find_changes(start: int, end: int) -> dict[int, RowChanges]:
        query = """SELECT line, answer, run, before, after FROM changes_by_position
            WHERE line >= ? AND line < ? ORDER BY line, run, at"""
        found: dict[int, RowChanges] = {}
        for position, answer, *entry in journal.db.execute(query, (start, end)):
            found.setdefault(position, RowChanges(answer, [])).entries.append(RunChange(*entry))
        return found

    return find_changes


def index_answered_ids(journal: Journal, run: int) -> Callable[[str], bool]:
    """Index the rows that a run has given a new answer, and return a function that says whether an id is among them."""
    journal.db.execute("CREATE TEMP TABLE IF NOT EXISTS answered_ids (run, id, PRIMARY KEY (run, id)) WITHOUT ROWID")
    journal.db.execute(
        "REPLACE INTO answered_ids SELECT run, id FROM changes JOIN rows ON number = row WHERE run = ? AND after",
        (run,),
    )
    return lambda row_id: bool(journal.scalar("SELECT 1 FROM answered_ids WHERE run = ? AND id = ?", run, row_id))


def _find_dirty_answers(journal: Journal, rules: Rules) -> Iterator[tuple[int, int]]:
    """Yield the row number and the attempt number for each dirty row that a model has answered."""
    for row in load_dirty_rows(journal):
        answer = decide(row, rules).answer
        if answer and answer.summary.kind == ANSWER:
            yield row.number, answer.summary.attempt


def _record_changes(journal: Journal, run: int, answers: Iterable[tuple[int, int]], now: float) -> None:
    """Record answers that a run did not get to write, as (row, attempt), if they are newer than the output's."""
    journal.db.executemany(
        """INSERT OR IGNORE INTO changes
        SELECT ?1, ?2, before, ?3, 1, ?4 FROM (SELECT coalesce((SELECT answer FROM lines WHERE row = ?2), 0) AS before)
        WHERE ?3 > before""",
        ((run, row, attempt, now) for row, attempt in answers),
    )
