"""Stages the scanned input in temporary tables, and matches each row to its history in the journal.

Staging finds duplicates without holding the rows in memory, and makes it harmless to edit the input during a run.
Nothing here changes the journal itself.
"""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import cached_property
from itertools import starmap
from typing import Any, NamedTuple

from msgspec import Struct, structs

from bulkgen.io.chunks import chunk_by_count
from bulkgen.records import AWAITS_STEP, Request, ScannedRow, decode_request
from bulkgen.state.earlier_hashes import EarlierHashes
from bulkgen.state.history import RowHistory
from bulkgen.state.journal import Journal
from bulkgen.state.queries import load_history_where
from bulkgen.text import load_json, to_json_text

TEMP_TABLES = """
PRAGMA temp.page_size = 16384;
PRAGMA temp.cache_size = -8000;
PRAGMA temp.journal_mode = OFF;
-- `row` is the number of the journal's row with the same key. If the row was not rendered, `cached_from` is the number
-- of the clean row that had the same cells.
CREATE TEMP TABLE staged (
    position INTEGER PRIMARY KEY, line INTEGER, id TEXT, key TEXT, hash TEXT, set_aside TEXT, problem TEXT DEFAULT '',
    max_tokens INTEGER, size INTEGER DEFAULT 0, row INTEGER DEFAULT 0, cached_from INTEGER DEFAULT 0,
    is_clean INTEGER DEFAULT 0, kept_hashes TEXT DEFAULT '', cells BLOB, body BLOB, pickled_row BLOB, retry_body BLOB,
    input_row INTEGER DEFAULT 0, suffix TEXT DEFAULT '', source TEXT DEFAULT '', replaced_sources TEXT DEFAULT ''
);
-- This holds each row's hash under each earlier template that has been kept.
CREATE TEMP TABLE kept_requests (position INTEGER, template TEXT, hash TEXT);
-- A predecessor is a row of the journal that continues under a new key, and passes its answers on to the staged row.
-- `exclusive_row` repeats `row` if the predecessor may have only one successor.
CREATE TEMP TABLE predecessors (position INTEGER PRIMARY KEY, row INTEGER, exclusive_row INTEGER UNIQUE);
-- These two are used after a change of `id`, `group` or `each`. They hold the ids that a staged row's input rows had
-- before, and the journal's rows that have a successor and so do not count as removed.
CREATE TEMP TABLE previous_ids (position INTEGER, id TEXT);
CREATE TEMP TABLE superseded (row INTEGER PRIMARY KEY);
"""
SELECT_REMOVED_ROWS = """
SELECT number FROM rows WHERE position AND key NOT NULL
    AND number NOT IN (SELECT row FROM staged)
    AND number NOT IN (SELECT row FROM predecessors)
    AND number NOT IN superseded
"""
INPUT_NUMBER = "iif(input_row, input_row, position)"
# This is a format for SQLite's printf.
DUPLICATE_ID_MESSAGE = "%s %d: its %s is also on %s %d. If they are variants of one product, use group in place of id."


class RenderedRow(Struct, gc=False):
    """A rendered row that is ready to be staged. Missing values are "", because Python binds NULL slowly."""

    position: int
    # The line or record of the input file, for messages.
    line: int
    id: str
    # A digest of the cells that the job reads.
    cell_digest: bytes | str
    hash: str = ""
    exclusion: str = ""
    problem: str = ""
    max_tokens: int = 0
    # The compressed request, and its size as `size_as_text` gives it.
    body: bytes | str = ""
    size: int = 0
    # The pickled values that the validators need from the input row, if they need any.
    pickled_row: bytes | str = ""
    # The compressed request to send instead, if a retry has changed the prompt.
    retry_body: bytes | str = ""
    # If the input has no ids, a reshaped row's id is made from these two.
    input_row: int = 0
    suffix: str = ""
    source: str = ""
    replaced_sources: str = ""


class StagedRow(NamedTuple):
    """A scanned row, with the numbers of the journal's rows that hold its history."""

    scanned: ScannedRow
    row: int
    predecessor: int
    is_clean: int
    # The size of the request, as `size_as_text` gives it.
    size: int


class RowChoice(NamedTuple):
    """A staged row that a preview could take."""

    input_number: int
    position: int
    id: str
    exclusion: str
    problem: str


class CleanCounts(NamedTuple):
    """Counts of the staged rows that are clean."""

    ok: int = 0
    skipped: int = 0
    with_content: int = 0


class StagingTable:
    """The rows of one scan of the input."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._db = journal.db
        self._db.executescript(TEMP_TABLES)
        self.matcher = RowMatcher(journal)
        self.earlier_hashes = EarlierHashes(journal)

    @property
    def journal(self) -> Journal:
        return self._journal

    def add(self, rows: Iterable[RenderedRow]) -> None:
        self._journal.insert_rows(
            """WITH rendered (
                position, line, id, cells, hash, set_aside, problem, max_tokens, body, size, pickled_row, retry_body,
                input_row, suffix, source, replaced_sources
            ) AS (VALUES {rows})
            INSERT OR FAIL INTO staged (
                position, line, id, key, cells, hash, set_aside, problem, max_tokens, body, size, pickled_row,
                retry_body, input_row, suffix, source, replaced_sources
            ) SELECT
                position, line, id, nullif(id, ''), nullif(cells, ''), hash, set_aside, problem, max_tokens,
                nullif(body, ''), size, nullif(pickled_row, ''), nullif(retry_body, ''), input_row, suffix, source,
                replaced_sources
            FROM rendered""",
            map(structs.astuple, rows),
        )

    def add_cache_hits(
        self, first_position: int, lines: list[int], cell_digests: list[bytes], had_ids: bool
    ) -> set[int]:
        """Stage the rows of a chunk that have the same cells as a clean row, and return their positions.

        These rows do not need to be rendered. A row whose line number is given as 0 is never treated as a cache hit.
        """
        # Without ids, a row's key depends on the rows before it, so it is matched to its history later.
        identity = "rows.id, rows.key, number, 1" if had_ids else "'', NULL, 0, 0"
        # One statement for the whole chunk takes half as long as one for each row.
        self._db.execute(
            f"""INSERT INTO staged (
                position, line, id, key, row, is_clean, cached_from, hash, set_aside, max_tokens, source,
                replaced_sources
            )
            SELECT :first + chunk.key, chunk.value, {identity}, number, hash, set_aside, max_tokens, source,
                replaced_sources
            FROM json_each(:lines) chunk CROSS JOIN rows ON number = (
                SELECT number FROM rows JOIN lines ON row = number
                WHERE cells = substr(:digests, chunk.key * :size + 1, :size) AND settled != '' LIMIT 1
            ) WHERE chunk.value""",
            {
                "first": first_position,
                "lines": to_json_text(lines),
                "digests": b"".join(cell_digests),
                "size": len(cell_digests[0]),
            },
        )
        query = "SELECT json_group_array(position) FROM staged WHERE position >= ?"
        return set(load_json(self._journal.scalar(query, first_position)))

    def find_dirty_cache_hits(self, first_position: int, last_position: int) -> list[tuple[int, bytes]]:
        """Return the position and cell digest of each cache hit in this range that turned out to need a request."""
        query = """SELECT staged.position, rows.cells FROM staged JOIN rows ON number = cached_from
            WHERE staged.position BETWEEN ? AND ? AND cached_from AND NOT is_clean"""
        return self._db.execute(query, (first_position, last_position)).fetchall()

    def has_dirty_cache_hits(self) -> bool:
        return bool(self._journal.scalar("SELECT 1 FROM staged WHERE cached_from AND NOT is_clean LIMIT 1"))

    def set_request(self, rendered: RenderedRow) -> None:
        """Give a cache hit the request that has now been rendered for it."""
        self._db.execute(
            """UPDATE staged SET cells = ?, body = nullif(?, ''), size = ?, retry_body = nullif(?, ''),
                pickled_row = nullif(?, ''), cached_from = 0 WHERE position = ?""",
            (
                rendered.cell_digest,
                rendered.body,
                rendered.size,
                rendered.retry_body,
                rendered.pickled_row,
                rendered.position,
            ),
        )

    def add_kept_hashes(self, rows: Iterable[tuple[int, str, str]]) -> None:
        """Stage (position, template name, hash) for rows as a kept template renders them."""
        self._db.executemany("INSERT INTO kept_requests VALUES (?, ?, ?)", rows)

    def add_previous_ids(self, rows: Iterable[tuple[int, str]]) -> None:
        """Stage (position, id) for each id that a row's input rows had before the job was reshaped."""
        self._db.executemany("INSERT INTO previous_ids VALUES (?, ?)", rows)

    def has_usable_row(self) -> bool:
        return bool(self._journal.scalar("SELECT 1 FROM staged WHERE problem = '' LIMIT 1"))

    def has_row_that_awaits_step(self) -> bool:
        return bool(self._journal.scalar("SELECT 1 FROM staged WHERE set_aside = ? LIMIT 1", AWAITS_STEP))

    def first_problem(self) -> str | None:
        problem: str | None = self._journal.scalar("SELECT problem FROM staged WHERE problem != '' LIMIT 1")
        return problem

    def count_requests(self, *, dedupe: bool) -> int:
        """Return the number of requests that the whole job would take if nothing had been answered yet."""
        counted = "DISTINCT hash" if dedupe else "hash"
        return int(self._journal.scalar(f"SELECT count({counted}) FROM staged WHERE set_aside = ''"))

    def clean_counts(self) -> CleanCounts:
        query = """SELECT total(set_aside = ''), total(set_aside != ''),
                total(set_aside = '' OR (SELECT shown FROM lines WHERE lines.row = staged.row))
            FROM staged WHERE is_clean"""
        return CleanCounts(*map(int, self._db.execute(query).fetchone()))

    def unplanned_chunks(self, *, with_clean: bool) -> Iterator[list[StagedRow]]:
        """Yield the staged rows that are not in the plan table yet, in chunks and in the order of the input."""
        is_unplanned = "NOT EXISTS (SELECT 1 FROM planned WHERE planned.position = staged.position)"
        return chunk_by_count(self._select_rows(is_unplanned if with_clean else f"NOT is_clean AND {is_unplanned}"))

    def chunks_with_plan(self) -> Iterator[list[tuple[StagedRow, bool]]]:
        """Yield all staged rows in chunks, each with whether the planned run would get it an answer."""
        query = """SELECT position FROM planned WHERE position BETWEEN ? AND ? AND (
            is_queued OR is_in_batch OR (is_follower AND request NOT IN (
                SELECT request FROM over_limit JOIN planned USING (position) WHERE NOT is_private
            )))"""
        for chunk in chunk_by_count(self._select_rows("1")):
            bounds = (chunk[0].scanned.position, chunk[-1].scanned.position)
            answered = {position for (position,) in self._db.execute(query, bounds)}
            yield [(row, row.scanned.position in answered) for row in chunk]

    def wanted_answers(self) -> Generator[tuple[Request, int, bool], None, None]:
        """Yield each request that needs an answer, with its size and whether it starts a conversation."""
        query = """SELECT request, body, size, NOT (resume_from OR rejected_attempt OR is_escalated)
            FROM planned JOIN staged USING (position) WHERE needs_request AND NOT unjudged_request AND body NOT NULL"""
        seen = set()
        with closing(self._db.execute(query)) as results:
            for number, body, size, is_first in results:
                if number not in seen:
                    seen.add(number)
                    yield decode_request(self._journal.decompress(body)), size, bool(is_first)

    def answerable_inputs(self) -> Iterator[int]:
        """Yield the number of the input row behind each planned row that has an answer or could get one."""
        query = f"""SELECT {INPUT_NUMBER} FROM staged LEFT JOIN planned USING (position)
            WHERE set_aside = '' AND is_failure_permanent IS NOT 1"""
        return (number for (number,) in self._db.execute(query))

    def answerable_ids(self) -> Iterator[tuple[int, str]]:
        """Yield the position and the id of each row that is not excluded, in order."""
        return iter(self._db.execute("SELECT position, id FROM staged WHERE set_aside = '' ORDER BY position"))

    def rows_of_inputs(self, numbers: list[int]) -> list[RowChoice]:
        """Return the staged rows that were made from these input rows, in order."""
        query = f"""SELECT {INPUT_NUMBER} AS input_number, position, id, set_aside, problem FROM staged
            WHERE input_number IN (SELECT value FROM json_each(?)) ORDER BY position"""
        return list(starmap(RowChoice, self._db.execute(query, (to_json_text(numbers),))))

    def count_excluded(self, exclusion: str) -> int:
        return int(self._journal.scalar("SELECT count(*) FROM staged WHERE set_aside = ?", exclusion))

    def row_at(self, position: int) -> StagedRow:
        return next(self._select_rows(f"position = {position}"))

    def input_number(self, position: int) -> int:
        """Return the number of the input row that a staged row was made from. Both count from 1."""
        query = f"SELECT {INPUT_NUMBER} FROM staged WHERE position = ?"
        return int(self._journal.scalar(query, position))

    def pickled_row(self, position: int) -> bytes | None:
        """Return the pickled values that the validators need from the input row."""
        pickled_row: bytes | None = self._journal.scalar("SELECT pickled_row FROM staged WHERE position = ?", position)
        return pickled_row

    def find_request(self, position: int) -> Request | None:
        """Return the row's request, or None if the scan did not render it."""
        body = self._journal.scalar("SELECT body FROM staged WHERE position = ?", position)
        return decode_request(self._journal.decompress(body)) if body else None

    def request(self, position: int) -> Request:
        body = self._journal.scalar("SELECT body FROM staged WHERE position = ?", position)
        return decode_request(self._journal.decompress(body))

    @cached_property
    def has_removed_rows(self) -> bool:
        """Return whether any of the journal's current rows is missing from the input. Match the rows first.

        Counting is much quicker than searching for the missing rows, and in most runs there are none.
        """
        query = """SELECT (SELECT count(*) FROM rows WHERE position AND key NOT NULL)
            != (SELECT count(*) FROM staged WHERE is_clean OR (SELECT position FROM rows WHERE number = row))"""
        return bool(self._journal.scalar(query))

    def removed_rows(self) -> Iterator[RowHistory]:
        """Yield the journal's current rows that are missing from the input and have no successor."""
        return load_history_where(self._journal, SELECT_REMOVED_ROWS) if self.has_removed_rows else iter(())

    def _select_rows(self, condition: str) -> Iterator[StagedRow]:
        def build_row(row: int, predecessor: int, is_clean: int, size: int, *scanned: Any) -> StagedRow:
            return StagedRow(ScannedRow(*scanned), row, predecessor, is_clean, size)

        query = f"""SELECT staged.row, coalesce(predecessors.row, 0), is_clean, size,
                position, id, coalesce(key, ''), hash, set_aside, problem, max_tokens, kept_hashes, source,
                replaced_sources
            FROM staged LEFT JOIN predecessors USING (position) WHERE {condition} ORDER BY position"""
        return starmap(build_row, self._db.execute(query))


class RowMatcher:
    """Gives each row of a `StagingTable` its key, and finds the journal's rows that hold its history."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._db = journal.db

    def key_by_id(self, line_label: str, id_name: str, *, skipped_may_repeat: bool) -> None:
        """Use ids as keys, and exclude the rows whose id is missing or repeated.

        `line_label` is what messages call a line of the input file, such as "Line" or "Row".
        """
        self._db.execute(
            """UPDATE staged SET id = 'line-' || line || suffix,
                set_aside = iif(set_aside = '', 'invalid_input', set_aside),
                problem = iif(set_aside = '', printf('%s %d: it has no %s.', ?, line, ?), problem)
            WHERE id = ''""",
            (line_label, id_name),
        )
        self._db.execute(
            """UPDATE staged SET key = NULL, row = 0, is_clean = 0,
                set_aside = iif(:skipped_may_repeat AND set_aside = 'skipped', set_aside, 'duplicate_id'),
                problem = iif(:skipped_may_repeat AND set_aside = 'skipped', '',
                    printf(:message, :line_label, line, :id_name, lower(:line_label), first_line))
            FROM (
                SELECT key AS repeated_key, min(position) AS first_position, line AS first_line FROM staged
                WHERE key NOT NULL GROUP BY key HAVING count(*) > 1
            )
            WHERE key = repeated_key AND position > first_position""",
            {
                "message": DUPLICATE_ID_MESSAGE,
                "line_label": line_label,
                "id_name": id_name,
                "skipped_may_repeat": skipped_may_repeat,
            },
        )

    def key_by_occurrence(self) -> None:
        """Use "hash#occurrence" as keys, for an input without ids. A row that has no id yet gets its number."""
        self._db.execute(
            """UPDATE staged
            SET id = iif(id != '', id, iif(input_row, input_row, position) || suffix),
                key = nullif(hash, '') || '#' || occurrence
            FROM (
                SELECT position AS target, row_number() OVER (PARTITION BY hash ORDER BY position) AS occurrence
                FROM staged
            )
            WHERE position = target"""
        )

    def find_history(self, *, has_ids: bool, has_same_job: bool, compares_cells: bool) -> None:
        """Match each row to the journal's row with the same key.

        If the job's fingerprint is the same as before, a clean row that renders as it did stays clean. With
        `compares_cells`, the cells that the job reads must be the same too.
        """
        self._db.execute(
            """UPDATE staged SET kept_hashes = hashes
            FROM (SELECT position AS target, group_concat(hash, ' ') AS hashes FROM kept_requests GROUP BY position)
            WHERE position = target"""
        )
        if not self._journal.scalar("SELECT 1 FROM rows LIMIT 1"):
            return
        self._db.execute(
            """UPDATE staged SET (row, is_clean) = (
                SELECT number, ?1 AND coalesce(lines.settled, '') != ''
                    AND rows.hash = staged.hash AND rows.set_aside = staged.set_aside
                    AND rows.max_tokens = staged.max_tokens AND rows.kept_hashes = staged.kept_hashes
                    AND rows.source = staged.source AND rows.replaced_sources = staged.replaced_sources
                    AND (NOT ?2 OR rows.cells IS coalesce(
                        staged.cells, (SELECT cells FROM rows cached WHERE cached.number = staged.cached_from)
                    ))
                FROM rows LEFT JOIN lines ON lines.row = number WHERE rows.key = staged.key
            ) WHERE NOT staged.row AND EXISTS (SELECT 1 FROM rows WHERE rows.key = staged.key)""",
            (has_same_job, compares_cells),
        )
        if not has_ids:
            self._match_by_kept_templates()

    def match_reshaped_rows(self) -> None:
        """Find predecessors after the job has been reshaped. Call this after `find_history`.

        A new row takes over from a removed row that came from the same input rows and had an equal request.
        """
        # The input may have had no ids before, so the keys that the rows would then have had are candidates too.
        self._db.execute(
            """INSERT INTO previous_ids
            SELECT position, hash || '#' || row_number() OVER (PARTITION BY hash ORDER BY position)
            FROM staged WHERE hash != '' AND key NOT LIKE '%#%'"""
        )
        # The old key is the id, or the id followed by "/...". Testing that as a range lets SQLite use the index, and
        # "0" is the character after "/".
        self._db.execute(
            """CREATE TEMP TABLE candidates AS
            SELECT staged.position, old.number AS row, old.position AS old_position,
                old.hash = staged.hash AS has_same_request, old.key = previous_ids.id AS has_exact_key
            FROM previous_ids CROSS JOIN staged USING (position)
            CROSS JOIN rows old ON old.key >= previous_ids.id AND old.key < previous_ids.id || '0'
                AND (old.key = previous_ids.id OR old.key >= previous_ids.id || '/')
            WHERE old.position AND staged.key NOT NULL AND old.number NOT IN (SELECT row FROM staged)
                AND NOT EXISTS (SELECT 1 FROM rows WHERE rows.number = staged.row AND rows.position)"""
        )
        # A candidate that has content is preferred, and then the one that came first in the input.
        self._db.execute(
            """INSERT OR IGNORE INTO predecessors (position, row)
            SELECT position, row FROM candidates LEFT JOIN lines USING (row)
            WHERE has_same_request ORDER BY NOT coalesce(shown, 0), old_position"""
        )
        self._db.execute(
            """INSERT OR IGNORE INTO superseded SELECT row FROM candidates
            WHERE (has_same_request OR has_exact_key) AND position IN (SELECT position FROM predecessors)"""
        )
        self._db.execute(
            """INSERT OR IGNORE INTO superseded SELECT number FROM rows WHERE position AND key LIKE hash || '#%'
            AND hash IN (SELECT hash FROM staged JOIN predecessors USING (position))"""
        )

    def has_shared_predecessor(self) -> bool:
        """Return whether several rows have the same predecessor, and so will share its requests."""
        return bool(self._journal.scalar("SELECT count(*) > count(DISTINCT row) FROM predecessors"))

    def _match_by_kept_templates(self) -> None:
        """Find predecessors by the keys that kept templates give. Without ids, a key changes with the template."""
        self._db.execute(
            """INSERT OR IGNORE INTO predecessors SELECT kept.position, rows.number, rows.number FROM (
                SELECT position, hash || '#' || row_number() OVER (PARTITION BY template, hash ORDER BY position) AS key
                FROM kept_requests
            ) kept JOIN rows USING (key) WHERE rows.number NOT IN (SELECT row FROM staged) ORDER BY rows.position = 0"""
        )
