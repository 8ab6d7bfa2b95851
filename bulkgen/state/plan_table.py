"""Holds a run's plan in temporary tables, commits it to the journal, and reads back the rows to send.

The plan has an entry for each staged row that needs work, and none for a row that stays clean. Nothing here changes
the journal until the plan is committed.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

from msgspec import Struct, structs

from bulkgen.records import ANSWER, ESCALATED, NO_SOURCE, BatchLine, Run, Verdict
from bulkgen.state.dedupe import assign_costs
from bulkgen.state.history import HASH_PREFIX_LENGTH
from bulkgen.state.journal import Journal
from bulkgen.state.writer import VERDICT_COLUMNS, VERDICT_FIELDS, VERDICT_PLACEHOLDERS, encode_verdict, mark_dirty
from bulkgen.text import to_json_text

TEMP_TABLES = f"""
-- The columns follow the fields of `PlannedRow`.
CREATE TEMP TABLE planned (
    position INTEGER PRIMARY KEY, row INTEGER, request INTEGER, needs_request INTEGER, is_queued INTEGER,
    replaces_answer INTEGER DEFAULT 0, resume_from INTEGER DEFAULT 0, resets_repairs INTEGER DEFAULT 0,
    has_failed INTEGER DEFAULT 0, is_failure_permanent INTEGER DEFAULT 0, has_answer INTEGER DEFAULT 0,
    last_attempt INTEGER DEFAULT 0, is_private INTEGER DEFAULT 0, is_follower INTEGER DEFAULT 0,
    rejected_attempt INTEGER DEFAULT 0, is_in_batch INTEGER DEFAULT 0, turn INTEGER DEFAULT 0,
    unjudged_request INTEGER DEFAULT 0, is_escalated INTEGER DEFAULT 0
);
CREATE INDEX temp.followers ON planned (request, position) WHERE is_follower;
-- These rows would be queued if the job had no `limit`.
CREATE TEMP TABLE over_limit (turn INTEGER, position INTEGER, PRIMARY KEY (turn, position)) WITHOUT ROWID;
CREATE TEMP TABLE new_rows (ordinal INTEGER PRIMARY KEY, position INTEGER, size INTEGER);
CREATE TEMP TABLE inherited_links (row INTEGER, request INTEGER, predecessor INTEGER);
CREATE TEMP TABLE corrected_rows (row INTEGER);
CREATE TEMP TABLE new_claims (row INTEGER, attempt INTEGER);
CREATE TEMP TABLE new_verdicts ({VERDICT_COLUMNS});
"""
PLANNED_ROWS = "planned JOIN staged USING (position)"
IS_OVER_LIMIT = "position IN (SELECT position FROM over_limit)"
# The columns follow the parameters of `_build_queued_row`.
SELECT_QUEUED_ROWS = f"""SELECT id, max_tokens, coalesce(retry_body, body), pickled_row, planned.*
    FROM {PLANNED_ROWS}"""
SELECT_QUEUED_BETWEEN = f"{SELECT_QUEUED_ROWS} WHERE position > ? AND position < ? AND is_queued ORDER BY position"

# These must match schema.sql.
ROW_INDEXES = {
    "rows_by_key": "UNIQUE INDEX rows_by_key ON rows (key)",
    "rows_by_cells": "INDEX rows_by_cells ON rows (cells)",
}
# If more than this fraction of the rows change, rebuilding the indexes is quicker than updating them.
REINDEX_FRACTION = 0.1

PAGE_ROWS = 512
PAGE_BYTES = 2 << 20


class PlannedRow(Struct, gc=False):
    """What a run will do with one row. Flags are 0 or 1, because the fields go straight into SQLite."""

    position: int
    # The journal's numbers for the row and its request, which may be new. `request` is 0 if the row needs none.
    row: int
    request: int
    # The row needs a request. It may still not be queued, for example because of `limit`.
    needs_request: int = 0
    is_queued: int = 0
    # The row counts toward `max_changed`.
    replaces_answer: int = 0
    # These two are copied from the row's `Decision`.
    resume_from: int = 0
    resets_repairs: int = 0
    has_failed: int = 0
    # An ordinary run would not send the failed row again.
    is_failure_permanent: int = 0
    # The row already has a good answer, which it keeps if the new attempt fails.
    has_answer: int = 0
    last_attempt: int = 0
    # The row's new attempts are for this row only, even if other rows share its request.
    is_private: int = 0
    # Another row is queued to send the same request, and this row waits for its answer.
    is_follower: int = 0
    # The attempt that an editor rejected, which the model will be told about.
    rejected_attempt: int = 0
    # The row's request is in an open batch.
    is_in_batch: int = 0
    # Under `limit`, rows with a lower turn are sent first. It is 0 unless the row's last try failed.
    turn: int = 0
    # If the attempt `resume_from` needs only the judge's verdict, this is its request, which may be a kept one.
    unjudged_request: int = 0
    # The row is with the second model of `[escalate]`. Without `resume_from`, that model starts a new conversation.
    is_escalated: int = 0

    @property
    def needs_only_verdict(self) -> bool:
        return bool(self.unjudged_request)

    def request_of(self, attempt: int) -> int:
        """Return the request that one of the row's attempts belongs to."""
        return self.unjudged_request if self.unjudged_request and attempt == self.resume_from else self.request


class QueueTotals(NamedTuple):
    """The totals of the queued rows."""

    rows: int
    size: int
    first_position: int | None


class PlanTable:
    """The planned rows of one run, with the verdicts and inherited history that planning has produced."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._db = journal.db
        self._db.executescript(TEMP_TABLES)
        self._compress = journal.compressor("verdicts").compress

    def add(self, rows: Iterable[PlannedRow]) -> None:
        self._db.executemany(f"INSERT INTO planned VALUES ({'?, ' * 18}?)", map(structs.astuple, rows))

    def queue_new_rows(self, first_row: int, first_request: int) -> QueueTotals:
        """Queue every staged row that has no history and is not excluded, and return their totals.

        The rows and their requests get consecutive numbers, which start at these two.
        """
        self._db.execute(
            """INSERT INTO new_rows (position, size) SELECT position, size FROM staged
            WHERE NOT row AND set_aside = '' AND source != ? AND position NOT IN (SELECT position FROM predecessors)""",
            (NO_SOURCE,),
        )
        self._db.execute(
            """INSERT INTO planned (position, row, request, needs_request, is_queued)
            SELECT position, ? + ordinal - 1, ? + ordinal - 1, 1, 1 FROM new_rows""",
            (first_row, first_request),
        )
        query = "SELECT count(*), coalesce(sum(size), 0), min(position) FROM new_rows"
        return QueueTotals(*self._db.execute(query).fetchone())

    def add_verdict(self, row: int, request: int, verdict: Verdict) -> None:
        values = encode_verdict(row, request, verdict, self._compress)
        self._db.execute(f"INSERT INTO new_verdicts VALUES ({VERDICT_PLACEHOLDERS})", values)

    def add_corrected_row(self, row: int) -> None:
        """Record that a validator has made another text of the answer that the output holds for a row."""
        self._db.execute("INSERT INTO corrected_rows VALUES (?)", (row,))

    def add_claim(self, row: int, attempt: int) -> None:
        """Plan to make a private attempt visible to a row."""
        self._db.execute("INSERT INTO new_claims VALUES (?, ?)", (row, attempt))

    def add_inherited_link(self, row: int, request: int, predecessor: int) -> None:
        """Plan to give a row its predecessor's history for one request."""
        self._db.execute("INSERT INTO inherited_links VALUES (?, ?, ?)", (row, request, predecessor))

    def apply_limit(self, limit: int) -> QueueTotals:
        """Leave only this many rows in the queue, chosen by their turn, and return the totals of those."""
        self._db.execute(
            """INSERT INTO over_limit
            SELECT turn, position FROM planned WHERE is_queued ORDER BY turn, position LIMIT -1 OFFSET ?""",
            (limit,),
        )
        self._db.execute(f"UPDATE planned SET is_queued = 0 WHERE {IS_OVER_LIMIT}")
        query = f"SELECT count(*), coalesce(sum(size), 0), min(position) FROM {PLANNED_ROWS} WHERE is_queued"
        return QueueTotals(*self._db.execute(query).fetchone())

    def count_followers_over_limit(self) -> int:
        """Return the number of rows that share the request of a row which `limit` has kept out of the queue."""
        requests = f"SELECT request FROM planned WHERE {IS_OVER_LIMIT} AND NOT is_private"
        return int(self._journal.scalar(f"SELECT count(*) FROM planned WHERE is_follower AND request IN ({requests})"))

    def count_queued_for_second_model(self) -> int:
        query = "SELECT count(*) FROM planned WHERE is_queued AND is_escalated AND NOT unjudged_request"
        return int(self._journal.scalar(query))

    def has_row_settled_by_when(self) -> bool:
        """Return whether `when` has let a row keep the first model's answer, or has picked a row that is clean."""
        query = """SELECT 1 FROM staged JOIN lines ON lines.row = staged.row JOIN attempts ON attempts.number = shown
            JOIN requests ON requests.number = attempts.request AND requests.hash = staged.hash
            WHERE set_aside = '' AND offers = ?
                AND staged.position NOT IN (SELECT position FROM planned WHERE needs_request OR is_in_batch)
                AND (NOT escalated OR is_clean AND EXISTS (
                    SELECT 1 FROM verdicts WHERE verdicts.request = attempts.request AND says = ? AND message = ''
                )) LIMIT 1"""
        return bool(self._journal.scalar(query, ANSWER, ESCALATED))

    def count_queued_for_verdict(self) -> int:
        """Return the number of queued rows that need only the judge's verdict."""
        return int(self._journal.scalar("SELECT count(*) FROM planned WHERE is_queued AND unjudged_request"))

    def first_queued_for_answer(self) -> int | None:
        """Return the position of the first queued row that needs an answer from the job's own model."""
        query = "SELECT min(position) FROM planned WHERE is_queued AND NOT (unjudged_request OR is_escalated)"
        position: int | None = self._journal.scalar(query)
        return position

    def has_queued_row_without_max_tokens(self) -> bool:
        """Return whether any queued row has no max_tokens."""
        return bool(self._journal.scalar(f"SELECT 1 FROM {PLANNED_ROWS} WHERE is_queued AND NOT max_tokens LIMIT 1"))

    def replaced_ids(self, limit: int) -> dict[str, int]:
        """Return the positions of some rows whose answer would be replaced, by id."""
        query = f"SELECT id, position FROM {PLANNED_ROWS} WHERE replaces_answer LIMIT ?"
        return dict(self._db.execute(query, (limit,)))

    def find_positions(self, ids: list[str]) -> list[int]:
        """Return the positions of the rows with these ids, apart from excluded rows."""
        query = "SELECT position FROM staged WHERE set_aside = '' AND id IN (SELECT value FROM json_each(?))"
        return [position for (position,) in self._db.execute(query, (to_json_text(ids),))]

    def sample_positions(self, count: int, *, with_failed: bool = False) -> list[int]:
        """Return the positions of a sample of answerable rows, spread over the input and the values of `each`."""
        eligible = "staged LEFT JOIN planned USING (position) WHERE set_aside = ''"
        if not with_failed:
            eligible += " AND is_failure_permanent IS NOT 1"
        total = self._journal.scalar(f"SELECT count(*) FROM {eligible}")
        count = min(count, total)
        # Take the middle row of each of `count` equal slices.
        indexes = [total * (2 * sample + 1) // (2 * count) for sample in range(count)]
        suffixes = self._journal.scalar("SELECT count(DISTINCT suffix) FROM staged")
        if count * suffixes <= total:
            # Equal intervals could land on the same value of `[each]` in every product, so rotate through the values.
            indexes = [
                min(total - 1, index - index % suffixes + sample % suffixes) for sample, index in enumerate(indexes)
            ]
        chosen = set(indexes)
        positions = self._db.execute(f"SELECT position FROM {eligible} ORDER BY position")
        return [position for index, (position,) in enumerate(positions) if index in chosen]

    def queue_only(self, positions: list[int]) -> int:
        """Replace the queue with those of these rows that need a request, and return the number of requests."""
        self._db.execute("UPDATE planned SET is_queued = 0, is_follower = 0")
        self._db.execute("DELETE FROM over_limit")
        statement = "UPDATE planned SET is_queued = 1 WHERE position = ? AND needs_request"
        queued_count = self._db.executemany(statement, zip(positions)).rowcount
        follower_count = self._db.execute(
            """UPDATE planned SET is_queued = 0, is_follower = 1
            WHERE is_queued AND NOT is_private AND position NOT IN (
                SELECT min(position) FROM planned WHERE is_queued AND NOT is_private GROUP BY request
            )"""
        ).rowcount
        return queued_count - follower_count

    def commit(self, run: Run, request_template: str, *, has_removed_rows: bool) -> None:
        """Make the staged rows the journal's current rows, and store their requests and new verdicts.

        This also records that the guard has allowed these requests, so that a later run does not count them again.
        """
        self._db.execute("DELETE FROM rows WHERE key IS NULL")
        if has_removed_rows:
            self._remove_missing_rows(run.started_at)
        self._save_rows()
        self._save_request_bodies("planned.request")
        # Without ids, a repeat of a row is sent from that row's stored body, so its unhashed fields must be up to date.
        self._db.execute(
            f"""UPDATE requests SET body = staged.body FROM {PLANNED_ROWS}
            WHERE number = request AND requests.hash = staged.hash AND key LIKE staged.hash || '#%'
                AND requests.body != staged.body"""
        )
        self._db.execute(
            f"""INSERT INTO links (row, request, run, recipe) SELECT planned.row, request, ?1, ?2 FROM {PLANNED_ROWS}
            WHERE request AND set_aside = ''
            ON CONFLICT DO UPDATE SET run = ?1, recipe = ?2""",
            (run.number, request_template),
        )
        self._copy_inherited_history()
        self._db.execute("INSERT OR IGNORE INTO claims SELECT * FROM new_claims")
        self._save_sources()
        self._db.execute("UPDATE lines SET changed_at = ? WHERE row IN corrected_rows", (int(time.time() * 1e6),))
        self._db.execute(f"INSERT INTO verdicts ({VERDICT_COLUMNS}) SELECT * FROM new_verdicts")
        mark_dirty(self._journal, rows="SELECT row FROM planned")

    def resolve_unrendered_edits(self) -> None:
        """Before `commit`, attach an edit that was made while its row's request was unrendered to that request.

        Otherwise the edit would be stale, although the editor saw the earlier step's text that the row still has.
        """
        self._db.execute(
            """UPDATE requests SET hash = staged.hash
            FROM planned JOIN staged ON staged.position = planned.position
            JOIN rows ON rows.number = planned.row JOIN links ON links.row = planned.row
            WHERE requests.number = links.request AND requests.hash = rows.hash AND length(rows.hash) = ?
                AND rows.source = staged.source AND staged.set_aside = '' AND NOT planned.request""",
            (HASH_PREFIX_LENGTH,),
        )

    def commit_shared_requests(self) -> None:
        """Finish committing the plan, for a journal in which rows share requests."""
        self._drop_duplicate_links("request")
        assign_costs(self._journal)
        mark_dirty(self._journal, requests=f"SELECT request FROM planned WHERE is_queued OR {IS_OVER_LIMIT}")

    def commit_preview(self, run: Run, request_template: str) -> None:
        """Store only what the queued rows need. The journal's current rows do not change, so neither does the guard."""
        is_previewed = "(is_queued OR is_follower)"
        previewed_rows = f"SELECT row FROM planned WHERE {is_previewed}"
        self._db.execute(
            f"""INSERT OR IGNORE INTO rows SELECT planned.row, 0, id, key, '', '', '', 0, '', NULL, ?, '', ''
            FROM {PLANNED_ROWS} WHERE {is_previewed}""",
            (run.started_at,),
        )
        self._save_request_bodies("is_queued")
        self._db.execute(
            f"""INSERT OR IGNORE INTO links (row, request, run, recipe)
            SELECT row, request, 0, ? FROM planned WHERE {is_previewed}""",
            (request_template,),
        )
        self._drop_duplicate_links(is_previewed)
        self._db.execute("UPDATE new_verdicts SET preview_run = ?", (run.number,))
        self._db.execute(
            f"INSERT INTO verdicts ({VERDICT_COLUMNS}) SELECT * FROM new_verdicts WHERE row IN ({previewed_rows})"
        )
        mark_dirty(self._journal, rows=previewed_rows)
        # New rows now have numbers, which the preview needs in order to load their answers.
        self._db.execute(
            f"""UPDATE staged SET row = planned.row FROM planned
            WHERE planned.position = staged.position AND {is_previewed}"""
        )

    def _remove_missing_rows(self, now: float) -> None:
        self._db.execute(
            "UPDATE rows SET position = 0, left_at = ? WHERE position AND number NOT IN (SELECT row FROM staged)",
            (now,),
        )
        mark_dirty(self._journal, rows="SELECT number FROM rows WHERE NOT position")

    def _save_rows(self) -> None:
        """Store the planned rows, and update the position and the cell digest of clean rows."""
        planned_count = self._journal.scalar("SELECT count(*) FROM planned")
        stored_count = self._journal.next_number("rows")
        indexes_to_rebuild = ROW_INDEXES if planned_count > REINDEX_FRACTION * stored_count else {}
        for name in indexes_to_rebuild:
            self._db.execute(f"DROP INDEX {name}")
        self._db.execute(
            f"""REPLACE INTO rows
            SELECT planned.row, position, id, key, hash, set_aside, problem, max_tokens, kept_hashes, cells, 0,
                source, replaced_sources
            FROM {PLANNED_ROWS}"""
        )
        self._db.execute(
            """UPDATE rows SET position = staged.position, id = staged.id FROM staged
            WHERE is_clean AND number = staged.row AND (rows.position != staged.position OR rows.id != staged.id)"""
        )
        self._db.execute(
            """UPDATE rows SET cells = staged.cells FROM staged
            WHERE is_clean AND NOT cached_from AND number = staged.row AND rows.cells IS NOT staged.cells"""
        )
        for definition in indexes_to_rebuild.values():
            self._db.execute(f"CREATE {definition}")

    def _save_sources(self) -> None:
        """Record which of an earlier job's texts each current request is made from.

        A link from before sources were stored is taken to be made from the text that the earlier job has now.
        """
        self._db.execute(
            f"""UPDATE links SET source = current.source
            FROM (SELECT planned.row, request, source FROM {PLANNED_ROWS} WHERE source != '') current
            WHERE links.row = current.row
                AND (links.source = '' OR (links.request = current.request AND current.source != ?))""",
            (NO_SOURCE,),
        )

    def _save_request_bodies(self, condition: str) -> None:
        """Store the requests of the planned rows that match an SQL condition."""
        self._db.execute(
            f"""INSERT INTO requests SELECT request, hash, body FROM {PLANNED_ROWS} WHERE {condition} AND body NOT NULL
            ON CONFLICT DO UPDATE SET body = excluded.body WHERE requests.body IS NULL"""
        )
        # The body of a failed request is replaced, because its max_tokens may have been raised.
        self._db.execute(
            f"""UPDATE requests SET body = staged.body FROM {PLANNED_ROWS}
            WHERE is_queued AND has_failed AND number = request"""
        )

    def _copy_inherited_history(self) -> None:
        """Give rows the links, claims, verdicts and output record of their predecessors."""
        self._db.execute(
            """INSERT OR IGNORE INTO links (row, request, run, recipe, source)
            SELECT inherited.row, request, links.run, links.recipe, links.source
            FROM inherited_links inherited JOIN links USING (request) WHERE links.row = predecessor"""
        )
        self._db.execute(
            """INSERT OR IGNORE INTO claims SELECT inherited.row, attempt
            FROM (SELECT DISTINCT row, predecessor FROM inherited_links) inherited
            JOIN claims ON claims.row = predecessor"""
        )
        self._db.execute(
            f"""INSERT INTO verdicts ({VERDICT_COLUMNS})
            SELECT inherited.row, inherited.request, {VERDICT_FIELDS}
            FROM inherited_links inherited
            JOIN verdicts ON verdicts.request = inherited.request AND verdicts.row = predecessor
            ORDER BY verdicts.number"""
        )
        self._db.execute(
            """INSERT OR IGNORE INTO lines SELECT inherited.row, 0, shown, changed_at, stale, '', answer
            FROM inherited_links inherited JOIN lines ON lines.row = predecessor"""
        )

    def _drop_duplicate_links(self, condition: str) -> None:
        """Unlink each row that joins a shared request from its own unanswered request with the same hash."""
        self._db.execute(
            f"""DELETE FROM links WHERE (row, request) IN (
                SELECT old.row, old.request FROM (SELECT * FROM planned WHERE {condition}) planned
                JOIN staged USING (position)
                JOIN links old ON old.row = planned.row JOIN requests ON requests.number = old.request
                WHERE requests.hash = staged.hash AND old.request != planned.request
            )"""
        )


class QueuedRow(Struct, gc=False):
    """A planned row, with what is needed to send it."""

    id: str
    max_tokens: int
    # The compressed request.
    body: bytes
    # The pickled input row, if the job has a check.
    pickled_row: bytes | None
    planned: PlannedRow


class PlanQueue:
    """The rows that the plan has queued. They are read in pages, so that no query is open across a commit."""

    def __init__(self, journal: Journal) -> None:
        self._db = journal.db
        self._page: deque[QueuedRow] = deque()
        # The unread rows lie strictly between these two positions.
        self._after = 0
        self._before = 2**62
        self._has_request_index = False

    def __bool__(self) -> bool:
        """Return whether any row is left, reading the next page if necessary. Test this before taking a row."""
        if not self._page and self._after < self._before:
            self._read_page()
        return bool(self._page)

    def take_first(self) -> QueuedRow:
        return self._page.popleft()

    def take_last(self) -> QueuedRow:
        results = self._db.execute(f"{SELECT_QUEUED_BETWEEN} DESC LIMIT 1", (self._after, self._before)).fetchall()
        if not results:
            return self._page.pop()
        row = _build_queued_row(*results[0])
        self._before = row.planned.position
        return row

    def admit_over_limit(self) -> bool:
        """Queue the next of the rows that `limit` kept out, and return whether there was one."""
        results = self._db.execute("SELECT turn, position FROM over_limit ORDER BY turn, position LIMIT 1").fetchall()
        if not results:
            return False
        turn, position = results[0]
        self._db.execute("DELETE FROM over_limit WHERE turn = ? AND position = ?", (turn, position))
        self._db.execute("UPDATE planned SET is_queued = 1 WHERE position = ?", (position,))
        if not self._after < position < self._before:
            (result,) = self._db.execute(f"{SELECT_QUEUED_ROWS} WHERE position = ?", (position,)).fetchall()
            self._page.append(_build_queued_row(*result))
        return True

    def find_waiting_row(self, line: BatchLine) -> QueuedRow | None:
        """Return the row of this run that is waiting for a batch line, if there is one."""
        if not self._has_request_index:
            self._db.execute("CREATE INDEX temp.planned_by_request ON planned (request, row)")
            self._has_request_index = True
        query = f"""{SELECT_QUEUED_ROWS}
            WHERE request = ? AND planned.row = ? AND (is_queued OR is_in_batch OR (is_follower AND ?))"""
        result = self._db.execute(query, (line.request, line.row, line.is_private)).fetchone()
        if result is None and not line.is_private:
            # The row that sent the line no longer waits for it, but another row that shares the request may.
            query = f"{SELECT_QUEUED_ROWS} WHERE request = ? AND is_in_batch LIMIT 1"
            result = self._db.execute(query, (line.request,)).fetchone()
        return _build_queued_row(*result) if result else None

    def count_followers(self, request: int) -> int:
        query = "SELECT count(*) FROM planned WHERE is_follower AND request = ?"
        (count,) = self._db.execute(query, (request,)).fetchone()
        return int(count)

    def followers(self, request: int) -> Iterator[QueuedRow]:
        """Yield the rows that wait for another row to send this request."""
        query = f"{SELECT_QUEUED_ROWS} WHERE is_follower AND request = ? AND position > ? ORDER BY position LIMIT 1"
        last_position = 0
        while results := self._db.execute(query, (request, last_position)).fetchall():
            row = _build_queued_row(*results[0])
            yield row
            last_position = row.planned.position

    def _read_page(self) -> None:
        query = f"{SELECT_QUEUED_BETWEEN} LIMIT {PAGE_ROWS}"
        page_bytes = 0
        with closing(self._db.execute(query, (self._after, self._before))) as results:
            for result in results:
                row = _build_queued_row(*result)
                self._page.append(row)
                page_bytes += len(row.body) + len(row.pickled_row or b"")
                if page_bytes > PAGE_BYTES:
                    break
        self._after = self._page[-1].planned.position if self._page else self._before


def _build_queued_row(row_id: str, max_tokens: int, body: bytes, pickled_row: bytes | None, *planned: int) -> QueuedRow:
    return QueuedRow(row_id, max_tokens, body, pickled_row, PlannedRow(*planned))
