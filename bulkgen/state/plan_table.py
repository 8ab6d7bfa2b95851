"""What a run means to do with the spooled rows, and the moment at which that becomes the journal's own.

A settled row has no step. Until `adopt` or `adopt_for_preview`, all of this lies in temporary tables.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing

from msgspec import Struct, structs

from bulkgen.records import BatchLine, Run, Verdict
from bulkgen.state.dedupe import assign_costs
from bulkgen.state.journal import Journal
from bulkgen.state.writer import VERDICT_COLUMNS, verdict_line
from bulkgen.text import json_text

TABLES = """
CREATE TEMP TABLE steps (
    position INTEGER PRIMARY KEY, row INTEGER, request INTEGER, owed INTEGER, queued INTEGER, replaces INTEGER,
    resume INTEGER, repairs_afresh INTEGER, has_failed INTEGER, failure_stands INTEGER, renews INTEGER,
    last_attempt INTEGER, is_private INTEGER, follows INTEGER, vetoed INTEGER, batched INTEGER
);
CREATE INDEX temp.followers ON steps (request, position) WHERE follows;
CREATE TEMP TABLE inherited (row INTEGER, request INTEGER, donor INTEGER);
CREATE TEMP TABLE new_verdicts (row, request, attempt, says, run, preview_run, code, message, rules, text);
"""
ROW_INDEXES = {
    "rows_by_key": "UNIQUE INDEX rows_by_key ON rows (key)",
    "rows_by_cells": "INDEX rows_by_cells ON rows (cells)",
}
# With more rows changing than this share, sorting anew is quicker than keeping the indexes up.
REINDEX_SHARE = 0.1
STEPS = "FROM steps JOIN scanned s USING (position)"


class PlannedRow(Struct, gc=False):
    """Flags are 0 or 1."""

    position: int
    # The journal's numbers for the row and its request, which may be new ones. 0 if it needs no request.
    row: int
    request: int
    owed: int = 0
    queued: int = 0
    # It counts toward max_changed.
    replaces: int = 0
    # As in `Decision`.
    resume: int = 0
    repairs_afresh: int = 0
    has_failed: int = 0
    failure_stands: int = 0
    # It has a good answer, which a failure must not disturb.
    renews: int = 0
    last_attempt: int = 0
    # What it buys is for itself alone, though other rows may share its request.
    is_private: int = 0
    # Another row is queued to send its request for both.
    follows: int = 0
    # The text that an editor rejected, which the model is to be told of.
    vetoed: int = 0
    # Its request is in an open batch.
    batched: int = 0


class PlanTable:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._db = journal, journal.db
        self._db.executescript(TABLES)
        self._pack = journal.compressor("verdicts").compress

    def add(self, steps: Iterable[PlannedRow]) -> None:
        self._db.executemany(f"INSERT INTO steps VALUES ({'?, ' * 15}?)", map(structs.astuple, steps))

    def add_verdict(self, row: int, request: int, verdict: Verdict) -> None:
        stored = verdict_line(row, request, verdict, self._pack)
        self._db.execute(f"INSERT INTO new_verdicts VALUES ({'?, ' * 9}?)", stored)

    def inherit(self, row: int, request: int, donor: int) -> None:
        self._db.execute("INSERT INTO inherited VALUES (?, ?, ?)", (row, request, donor))

    def queues_unbounded(self) -> bool:
        """Whether a row with no max_tokens is queued."""
        return bool(self._journal.scalar(f"SELECT 1 {STEPS} WHERE queued AND NOT max_tokens LIMIT 1"))

    def replaced_ids(self, most: int) -> dict[str, int]:
        return dict(self._db.execute(f"SELECT id, position {STEPS} WHERE replaces LIMIT ?", (most,)))

    def positions_of(self, ids: list[str]) -> list[int]:
        """Of the rows with these ids that can have an answer."""
        query = "SELECT position FROM scanned WHERE set_aside = '' AND id IN (SELECT value FROM json_each(?))"
        return [position for (position,) in self._db.execute(query, (json_text(ids),))]

    def spread(self, count: int, *, with_failed: bool = False) -> list[int]:
        """Positions of rows that can have an answer, evenly over the input and over the values of `each`."""
        usable = "FROM scanned LEFT JOIN steps USING (position) WHERE set_aside = ''"
        if not with_failed:
            usable += " AND failure_stands IS NOT 1"
        total = self._journal.scalar(f"SELECT count(*) {usable}")
        count = min(count, total)
        wanted = [total * (2 * turn + 1) // (2 * count) for turn in range(count)]
        variants = self._journal.scalar("SELECT count(DISTINCT suffix) FROM scanned")
        if count * variants <= total:  # even steps would land on the same variant of every product
            wanted = [min(total - 1, nth - nth % variants + turn % variants) for turn, nth in enumerate(wanted)]
        positions = self._db.execute(f"SELECT position {usable} ORDER BY position")
        chosen = set(wanted)
        return [position for nth, (position,) in enumerate(positions) if nth in chosen]

    def queue_only(self, positions: list[int]) -> int:
        """Returns how many requests these are owed."""
        self._db.execute("UPDATE steps SET queued = 0, follows = 0")
        owed = self._db.executemany("UPDATE steps SET queued = 1 WHERE position = ? AND owed", zip(positions)).rowcount
        repeats = self._db.execute(
            """UPDATE steps SET queued = 0, follows = 1 WHERE queued AND NOT is_private
            AND position NOT IN (SELECT min(position) FROM steps WHERE queued AND NOT is_private GROUP BY request)"""
        )
        return owed - repeats.rowcount

    def adopt(self, run: Run, request_template: str, *, has_rows_that_left: bool) -> None:
        """Make the spooled rows the journal's listing. This is also the consent that the guard looks for later."""
        self._db.execute("DELETE FROM rows WHERE key IS NULL")
        if has_rows_that_left:
            self._let_rows_leave(run.started_at)
        self._list_rows()
        self._keep_bodies("steps.request")
        self._db.execute(
            f"""INSERT INTO links (row, request, run, recipe) SELECT steps.row, request, ?1, ?2 {STEPS}
            WHERE request AND set_aside = ''
            ON CONFLICT DO UPDATE SET run = ?1, recipe = ?2""",
            (run.number, request_template),
        )
        self._hand_down()
        self._db.execute(f"INSERT INTO verdicts ({VERDICT_COLUMNS}) SELECT * FROM new_verdicts")
        self._db.execute("UPDATE lines SET settled = '' WHERE row IN (SELECT row FROM steps) AND settled != ''")

    def share(self) -> None:
        """The rest of `adopt`, for a journal in which rows share requests."""
        self._drop_twin_links("request")
        assign_costs(self._journal)
        self._db.execute(
            """UPDATE lines SET settled = '' WHERE settled != ''
            AND row IN (SELECT row FROM links WHERE request IN (SELECT request FROM steps WHERE queued))"""
        )

    def _drop_twin_links(self, condition: str) -> None:
        """A row that joins a shared request gives up an equal one of its own, for which nothing was answered."""
        self._db.execute(
            f"""DELETE FROM links WHERE (row, request) IN (
                SELECT k.row, k.request FROM (SELECT * FROM steps WHERE {condition}) steps
                JOIN scanned s USING (position)
                JOIN links k ON k.row = steps.row JOIN requests q ON q.number = k.request
                WHERE q.hash = s.hash AND k.request != steps.request
            )"""
        )

    def adopt_for_preview(self, run: Run, request_template: str) -> None:
        """Store what the queued rows need, in such a way that the listing, and so the guard, does not feel it."""
        chosen = "(queued OR follows)"
        self._db.execute(
            f"""INSERT OR IGNORE INTO rows SELECT steps.row, 0, id, key, '', '', '', 0, '', NULL, ?
            {STEPS} WHERE {chosen}""",
            (run.started_at,),
        )
        self._keep_bodies("queued")
        self._db.execute(
            f"INSERT OR IGNORE INTO links (row, request, run, recipe) SELECT row, request, 0, ? FROM steps "
            f"WHERE {chosen}",
            (request_template,),
        )
        self._drop_twin_links(chosen)
        their_rows = f"row IN (SELECT row FROM steps WHERE {chosen})"
        self._db.execute("UPDATE new_verdicts SET preview_run = ?", (run.number,))
        self._db.execute(f"INSERT INTO verdicts ({VERDICT_COLUMNS}) SELECT * FROM new_verdicts WHERE {their_rows}")
        self._db.execute(f"UPDATE lines SET settled = '' WHERE {their_rows}")
        self._db.execute(
            f"UPDATE scanned SET row = steps.row FROM steps WHERE steps.position = scanned.position AND {chosen}"
        )

    def _let_rows_leave(self, now: float) -> None:
        self._db.execute(
            "UPDATE rows SET position = 0, left_at = ? WHERE position AND number NOT IN (SELECT row FROM scanned)",
            (now,),
        )
        self._db.execute("UPDATE lines SET settled = '' WHERE row IN (SELECT number FROM rows WHERE NOT position)")

    def _list_rows(self) -> None:
        changing, known = self._journal.scalar("SELECT count(*) FROM steps"), self._journal.next_number("rows")
        indexes = ROW_INDEXES if changing > REINDEX_SHARE * known else {}
        for name in indexes:
            self._db.execute(f"DROP INDEX {name}")
        self._db.execute(
            f"""REPLACE INTO rows
            SELECT steps.row, position, id, key, hash, set_aside, problem, max_tokens, kept_hashes, cells, 0 {STEPS}"""
        )
        self._db.execute(
            """UPDATE rows SET position = s.position, id = s.id FROM scanned s
            WHERE s.settled AND number = s.row AND rows.position != s.position"""
        )
        self._db.execute(
            """UPDATE rows SET cells = s.cells FROM scanned s
            WHERE s.settled AND NOT s.twin AND number = s.row AND rows.cells IS NOT s.cells"""
        )
        for definition in indexes.values():
            self._db.execute(f"CREATE {definition}")

    def _keep_bodies(self, condition: str) -> None:
        """A failed request's body is renewed, since its max_tokens may have been raised."""
        self._db.execute(
            f"""INSERT INTO requests SELECT request, hash, body {STEPS} WHERE {condition} AND body NOT NULL
            ON CONFLICT DO UPDATE SET body = excluded.body WHERE requests.body IS NULL"""
        )
        self._db.execute(
            """UPDATE requests SET body = s.body FROM steps JOIN scanned s USING (position)
            WHERE queued AND has_failed AND number = request"""
        )

    def _hand_down(self) -> None:
        self._db.execute(
            """INSERT OR IGNORE INTO links (row, request, run, recipe)
            SELECT i.row, request, k.run, k.recipe FROM inherited i JOIN links k USING (request)
            WHERE k.row = i.donor"""
        )
        self._db.execute(
            """INSERT OR IGNORE INTO claims SELECT i.row, attempt
            FROM (SELECT DISTINCT row, donor FROM inherited) i JOIN claims c ON c.row = i.donor"""
        )
        self._db.execute(
            f"""INSERT INTO verdicts ({VERDICT_COLUMNS})
            SELECT i.row, i.request, attempt, says, run, preview_run, code, message, rules, text
            FROM inherited i JOIN verdicts v ON v.request = i.request AND v.row = i.donor ORDER BY v.number"""
        )
        self._db.execute(
            """INSERT OR IGNORE INTO lines SELECT i.row, 0, shown, changed_at, stale, '', answer
            FROM inherited i JOIN lines ON lines.row = i.donor"""
        )


# The spooled rows that a run is to send, read in pages so that no query is open across a commit.


PAGE_ROWS = 512
PAGE_BYTES = 2 << 20
ROWS = (
    "SELECT s.id, s.max_tokens, coalesce(reworded, s.body), s.data, steps.* FROM steps JOIN scanned s USING (position)"
)
BETWEEN = f"{ROWS} WHERE position > ? AND position < ? AND queued ORDER BY position"


class Queued(Struct, gc=False):
    id: str
    max_tokens: int
    # Packed.
    body: bytes
    data: bytes | None
    planned: PlannedRow


def _queued(row_id: str, max_tokens: int, body: bytes, data: bytes | None, *step: int) -> Queued:
    return Queued(row_id, max_tokens, body, data, PlannedRow(*step))


class Queue:
    def __init__(self, journal: Journal) -> None:
        self._db = journal.db
        self._page: deque[Queued] = deque()
        # The rows not yet read lie strictly between these positions.
        self._after, self._before = 0, 2**62
        self._is_indexed = False

    def __bool__(self) -> bool:
        if not self._page and self._after < self._before:
            self._read_page()
        return bool(self._page)

    def take_first(self) -> Queued:
        return self._page.popleft()

    def take_last(self) -> Queued:
        for row in self._db.execute(f"{BETWEEN} DESC LIMIT 1", (self._after, self._before)).fetchall():
            queued = _queued(*row)
            self._before = queued.planned.position
            return queued
        return self._page.pop()

    def row_for(self, line: BatchLine) -> Queued | None:
        """The row of this run that waits for that line, if any."""
        if not self._is_indexed:
            self._db.execute("CREATE INDEX temp.steps_by_request ON steps (request, row)")
            self._is_indexed = True
        own = f"{ROWS} WHERE request = ? AND steps.row = ? AND (queued OR batched OR (follows AND ?))"
        found = self._db.execute(own, (line.request, line.row, line.is_private)).fetchone()
        if not (found or line.is_private):
            found = self._db.execute(f"{ROWS} WHERE request = ? AND batched LIMIT 1", (line.request,)).fetchone()
        return _queued(*found) if found else None

    def count_followers(self, request: int) -> int:
        return int(
            self._db.execute("SELECT count(*) FROM steps WHERE follows AND request = ?", (request,)).fetchone()[0]
        )

    def followers(self, request: int) -> Iterator[Queued]:
        query, after = f"{ROWS} WHERE follows AND request = ? AND position > ? ORDER BY position LIMIT 1", 0
        while rows := self._db.execute(query, (request, after)).fetchall():
            yield (queued := _queued(*rows[0]))
            after = queued.planned.position

    def _read_page(self) -> None:
        size = 0
        with closing(self._db.execute(f"{BETWEEN} LIMIT {PAGE_ROWS}", (self._after, self._before))) as rows:
            for row in rows:
                self._page.append(queued := _queued(*row))
                if (size := size + len(queued.body) + len(queued.data or b"")) > PAGE_BYTES:
                    break
        self._after = self._page[-1].planned.position if self._page else self._before
