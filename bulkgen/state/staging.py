"""The scanned input, in temporary tables beside the journal.

It finds repeats without holding them in memory, and makes an edit of the input during a run harmless.
Nothing here changes the journal itself.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import starmap
from typing import Any, NamedTuple

from msgspec import Struct, structs

from bulkgen.io.chunks import batched
from bulkgen.records import Request, ScannedRow, decode_request
from bulkgen.state.history import RowHistory
from bulkgen.state.journal import Journal
from bulkgen.state.queries import load_history_where
from bulkgen.text import json_text, load_json

TABLES = """
PRAGMA temp.page_size = 16384;
PRAGMA temp.cache_size = -8000;
PRAGMA temp.journal_mode = OFF;
-- `row` is the journal's row of that key, and `twin` one whose cells were the same, so that this was not rendered.
CREATE TEMP TABLE scanned (
    position INTEGER PRIMARY KEY, line INTEGER, id TEXT, key TEXT, hash TEXT, set_aside TEXT, problem TEXT DEFAULT '',
    max_tokens INTEGER, size INTEGER DEFAULT 0, row INTEGER DEFAULT 0, twin INTEGER DEFAULT 0,
    settled INTEGER DEFAULT 0, kept_hashes TEXT DEFAULT '', cells BLOB, body BLOB, data BLOB, reworded BLOB,
    input_row INTEGER DEFAULT 0, suffix TEXT DEFAULT ''
);
CREATE TEMP TABLE former (position INTEGER, recipe TEXT, hash TEXT);
-- A row of the journal that lives on under another key, and hands that its answers.
-- With `sole` it hands them to no other.
CREATE TEMP TABLE donors (position INTEGER PRIMARY KEY, row INTEGER, sole INTEGER UNIQUE);
-- After a reshaping: the ids that a row's input rows had before, and the journal's rows that live on in an heir.
CREATE TEMP TABLE kin (position INTEGER, id TEXT);
CREATE TEMP TABLE absorbed (row INTEGER PRIMARY KEY);
"""
LEFT = """FROM rows WHERE position AND key NOT NULL
    AND number NOT IN (SELECT row FROM scanned) AND number NOT IN (SELECT row FROM donors) AND number NOT IN absorbed"""


class Rendered(Struct, gc=False):
    """A row on its way into the spool."""

    position: int
    line: int
    id: str
    # A digest of the cells that the job reads.
    cells: bytes | str
    hash: str = ""
    set_aside: str = ""
    problem: str = ""
    max_tokens: int = 0
    # The request, packed, and its size before that.
    body: bytes | str = ""
    size: int = 0
    # The pickled row, for a check.
    data: bytes | str = ""
    # The request that a retry sends in its place, packed.
    reworded: bytes | str = ""
    # Of a reshaped row, for when the input gives it no id.
    input_row: int = 0
    suffix: str = ""


class StagedRow(NamedTuple):
    """A scanned row, with the journal's rows that hold its history."""

    scanned: ScannedRow
    row: int
    donor: int
    settled: int
    size: int


class CleanCounts(NamedTuple):
    ok: int = 0
    skipped: int = 0
    with_content: int = 0


class StagingTable:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._db = journal, journal.db
        self._db.executescript(TABLES)
        self.identities = Identities(journal)

    def add(self, rows: Iterable[Rendered]) -> None:
        self._db.executemany(
            """INSERT INTO scanned
            (position, line, id, key, cells, hash, set_aside, problem, max_tokens, body, size, data, reworded,
            input_row, suffix) VALUES
            (?1, ?2, ?3, nullif(?3, ''), nullif(?4, ''), ?5, ?6, ?7, ?8, nullif(?9, ''), ?10, nullif(?11, ''),
            nullif(?12, ''), ?13, ?14)""",
            map(structs.astuple, rows),
        )

    def add_twins(self, first_position: int, lines: list[int], cells: list[bytes], had_ids: bool) -> set[int]:
        """Of these rows, add those whose cells a settled row has, and return their positions. Line 0 is passed over."""
        identity = "r.id, r.key, number, 1" if had_ids else "'', NULL, 0, 0"
        # One statement for them all takes half the time of one for each.
        self._db.execute(
            f"""INSERT INTO scanned (position, line, id, key, row, settled, twin, hash, set_aside, max_tokens)
            SELECT :first + j.key, j.value, {identity}, number, hash, set_aside, max_tokens
            FROM json_each(:lines) j CROSS JOIN rows r ON number = (
                SELECT number FROM rows JOIN lines ON row = number
                WHERE cells = substr(:cells, j.key * :size + 1, :size) AND settled != '' LIMIT 1
            ) WHERE j.value""",
            {"first": first_position, "lines": json_text(lines), "cells": b"".join(cells), "size": len(cells[0])},
        )
        added = "SELECT json_group_array(position) FROM scanned WHERE position >= ?"
        return set(load_json(self._journal.scalar(added, first_position)))

    def add_former(self, rows: Iterable[tuple[int, str, str]]) -> None:
        """Take (position, recipe, hash) for rows as a kept job renders them."""
        self._db.executemany("INSERT INTO former VALUES (?, ?, ?)", rows)

    def add_kin(self, rows: Iterable[tuple[int, str]]) -> None:
        self._db.executemany("INSERT INTO kin VALUES (?, ?)", rows)

    def has_usable_row(self) -> bool:
        return bool(self._journal.scalar("SELECT 1 FROM scanned WHERE problem = '' LIMIT 1"))

    def requests_for_all(self, *, dedupe: bool) -> int:
        """What the whole job would take, with nothing answered yet."""
        return int(
            self._journal.scalar(f"SELECT count({'DISTINCT' if dedupe else ''} hash) FROM scanned WHERE set_aside = ''")
        )

    def first_problem(self) -> str | None:
        problem: str | None = self._journal.scalar("SELECT problem FROM scanned WHERE problem != '' LIMIT 1")
        return problem

    def batches(self, *, with_clean: bool) -> Iterator[list[StagedRow]]:
        return batched(self._staged("1" if with_clean else "NOT settled"))

    def at(self, position: int) -> StagedRow:
        return next(self._staged(f"position = {position}"))

    def _staged(self, condition: str) -> Iterator[StagedRow]:
        def staged(row: int, donor: int, settled: int, size: int, *scanned: Any) -> StagedRow:
            return StagedRow(ScannedRow(*scanned), row, donor, settled, size)

        query = f"""SELECT s.row, coalesce(d.row, 0), settled, size,
                position, id, coalesce(key, ''), hash, set_aside, problem, max_tokens, kept_hashes
            FROM scanned s LEFT JOIN donors d USING (position) WHERE {condition} ORDER BY position"""
        return starmap(staged, self._db.execute(query))

    def clean_counts(self) -> CleanCounts:
        query = """SELECT total(set_aside = ''), total(set_aside != ''),
                total(set_aside = '' OR (SELECT shown FROM lines WHERE lines.row = scanned.row))
            FROM scanned WHERE settled"""
        return CleanCounts(*map(int, self._db.execute(query).fetchone()))

    def rows_that_left(self) -> Iterator[RowHistory]:
        return load_history_where(self._journal, f"SELECT number {LEFT}") if self.has_rows_that_left else iter(())

    @cached_property
    def has_rows_that_left(self) -> bool:
        """For once the history is found. Counting is far quicker than looking for them, and most nights none has."""
        query = """SELECT (SELECT count(*) FROM rows WHERE position AND key NOT NULL)
            != (SELECT count(*) FROM scanned WHERE settled OR (SELECT position FROM rows WHERE number = row))"""
        return bool(self._journal.scalar(query))

    def data(self, position: int) -> bytes | None:
        data: bytes | None = self._journal.scalar("SELECT data FROM scanned WHERE position = ?", position)
        return data

    def request(self, position: int) -> Request:
        body = self._journal.scalar("SELECT body FROM scanned WHERE position = ?", position)
        return decode_request(self._journal.decompress(body))


# Gives each spooled row its key, and finds the journal's rows that hold its history.


GROUP_ADVICE = "If they are variants of one product, use group in place of id."


class Identities:
    """Works on the tables of a `StagingTable`."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._db = journal, journal.db

    def key_by_id(self, place: str, id_name: str, *, skipped_may_repeat: bool) -> None:
        self._db.execute(
            """UPDATE scanned SET id = 'line-' || line || suffix,
                set_aside = iif(set_aside = '', 'invalid_input', set_aside),
                problem = iif(set_aside = '', printf('%s %d: it has no %s.', ?, line, ?), problem)
            WHERE id = ''""",
            (place, id_name),
        )
        self._db.execute(
            """UPDATE scanned SET key = NULL, row = 0, settled = 0,
                set_aside = iif(:may AND set_aside = 'skipped', set_aside, 'duplicate_id'),
                problem = iif(:may AND set_aside = 'skipped', '',
                    printf(:wording, :place, line, :name, lower(:place), first_line))
            FROM (SELECT key AS repeated, min(position) AS first, line AS first_line FROM scanned WHERE key NOT NULL
                  GROUP BY key HAVING count(*) > 1)
            WHERE key = repeated AND position > first""",
            {
                "wording": f"%s %d: its %s is also on %s %d. {GROUP_ADVICE}",
                "place": place,
                "name": id_name,
                "may": skipped_may_repeat,
            },
        )

    def key_by_occurrence(self) -> None:
        self._db.execute(
            """UPDATE scanned
            SET id = iif(input_row, input_row, position) || suffix, key = nullif(hash, '') || '#' || nth
            FROM (SELECT position AS at, row_number() OVER (PARTITION BY hash ORDER BY position) AS nth FROM scanned)
            WHERE position = at"""
        )

    def find_history(self, *, has_ids: bool, same_basis: bool) -> None:
        """Join each row to the journal's. With `same_basis`, one that is listed as it was stays settled."""
        self._db.execute(
            """UPDATE scanned SET kept_hashes = hashes
            FROM (SELECT position AS at, group_concat(hash, ' ') AS hashes FROM former GROUP BY position)
            WHERE position = at"""
        )
        if not self._journal.scalar("SELECT 1 FROM rows LIMIT 1"):
            return
        self._db.execute(
            """UPDATE scanned AS s SET (row, settled) = (
                SELECT number, ? AND coalesce(lines.settled, '') != '' AND r.hash = s.hash AND r.set_aside = s.set_aside
                    AND r.max_tokens = s.max_tokens AND r.kept_hashes = s.kept_hashes
                FROM rows r LEFT JOIN lines ON lines.row = number WHERE r.key = s.key
            ) WHERE NOT s.row AND EXISTS (SELECT 1 FROM rows WHERE rows.key = s.key)""",
            (same_basis,),
        )
        if not has_ids:
            self._borrow_from_twins()
            self._find_donors()

    def _borrow_from_twins(self) -> None:
        """A further occurrence of a request was not rendered, and needs a body all the same."""
        self._db.execute(
            """UPDATE scanned AS s SET cells = (SELECT cells FROM rows WHERE number = twin), body = (
                SELECT body FROM links JOIN requests q ON q.number = request WHERE links.row = twin AND q.hash = s.hash
            ) WHERE twin AND NOT settled"""
        )

    def _find_donors(self) -> None:
        """With no ids, a kept job knows a row by another key than today's does."""
        self._db.execute(
            """INSERT OR IGNORE INTO donors SELECT f.position, rows.number, rows.number FROM (
                SELECT position, hash || '#' || row_number() OVER (PARTITION BY recipe, hash ORDER BY position) AS key
                FROM former
            ) f JOIN rows USING (key) WHERE rows.number NOT IN (SELECT row FROM scanned) ORDER BY rows.position = 0"""
        )

    def find_heirs(self) -> None:
        """After `find_history`: a new row takes over from a leaving one of its kin that had an equal request."""
        self._db.execute(
            """INSERT INTO kin SELECT position, hash || '#' || row_number() OVER (PARTITION BY hash ORDER BY position)
            FROM scanned WHERE hash != '' AND key NOT LIKE '%#%'"""
        )
        # The key is the id, or the id and "/…". As a range it can use the index: "0" follows "/".
        self._db.execute(
            """CREATE TEMP TABLE bequests AS
            SELECT s.position, r.number AS row, r.position AS was_at,
                r.hash = s.hash AS is_equal, r.key = kin.id AS is_whole
            FROM kin CROSS JOIN scanned s USING (position)
            CROSS JOIN rows r ON r.key >= kin.id AND r.key < kin.id || '0'
                AND (r.key = kin.id OR r.key >= kin.id || '/')
            WHERE r.position AND s.key NOT NULL AND r.number NOT IN (SELECT row FROM scanned)
                AND NOT EXISTS (SELECT 1 FROM rows own WHERE own.number = s.row AND own.position)"""
        )
        self._db.execute(
            """INSERT OR IGNORE INTO donors (position, row)
            SELECT position, row FROM bequests LEFT JOIN lines USING (row)
            WHERE is_equal ORDER BY NOT coalesce(shown, 0), was_at"""
        )
        self._db.execute(
            """INSERT OR IGNORE INTO absorbed SELECT row FROM bequests
            WHERE (is_equal OR is_whole) AND position IN (SELECT position FROM donors)"""
        )
        self._db.execute(
            """INSERT OR IGNORE INTO absorbed SELECT number FROM rows WHERE position AND key LIKE hash || '#%'
            AND hash IN (SELECT hash FROM scanned JOIN donors USING (position))"""
        )

    def has_joint_heirs(self) -> bool:
        return bool(self._journal.scalar("SELECT count(*) > count(DISTINCT row) FROM donors"))
