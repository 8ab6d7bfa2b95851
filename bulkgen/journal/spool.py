"""The scanned input, in temporary tables beside the journal.

It finds repeats without holding them in memory, and makes an edit of the input during a run harmless.
Nothing here changes the journal itself.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import starmap
from typing import Any, NamedTuple

from msgspec import Struct, structs

from bulkgen.batching import batched
from bulkgen.facts.row import Entry, Facts
from bulkgen.journal.identity import Identities
from bulkgen.journal.journal import Journal
from bulkgen.journal.rows import facts_where
from bulkgen.prompts.request import Request, decode_request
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


class Spooled(NamedTuple):
    """A scanned row, with the journal's rows that hold its history."""

    entry: Entry
    row: int
    donor: int
    settled: int
    size: int


class SettledCounts(NamedTuple):
    ok: int = 0
    skipped: int = 0
    with_content: int = 0


class Spool:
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
        return set(load_json(self._journal.one(added, first_position)))

    def add_former(self, rows: Iterable[tuple[int, str, str]]) -> None:
        """Take (position, recipe, hash) for rows as a kept job renders them."""
        self._db.executemany("INSERT INTO former VALUES (?, ?, ?)", rows)

    def add_kin(self, rows: Iterable[tuple[int, str]]) -> None:
        self._db.executemany("INSERT INTO kin VALUES (?, ?)", rows)

    def has_usable_row(self) -> bool:
        return bool(self._journal.one("SELECT 1 FROM scanned WHERE problem = '' LIMIT 1"))

    def requests_for_all(self, *, dedupe: bool) -> int:
        """What the whole job would take, with nothing answered yet."""
        return int(
            self._journal.one(f"SELECT count({'DISTINCT' if dedupe else ''} hash) FROM scanned WHERE set_aside = ''")
        )

    def first_problem(self) -> str | None:
        problem: str | None = self._journal.one("SELECT problem FROM scanned WHERE problem != '' LIMIT 1")
        return problem

    def batches(self, *, with_settled: bool) -> Iterator[list[Spooled]]:
        return batched(self._spooled("1" if with_settled else "NOT settled"))

    def at(self, position: int) -> Spooled:
        return next(self._spooled(f"position = {position}"))

    def _spooled(self, condition: str) -> Iterator[Spooled]:
        def spooled(row: int, donor: int, settled: int, size: int, *entry: Any) -> Spooled:
            return Spooled(Entry(*entry), row, donor, settled, size)

        query = f"""SELECT s.row, coalesce(d.row, 0), settled, size,
                position, id, coalesce(key, ''), hash, set_aside, problem, max_tokens, kept_hashes
            FROM scanned s LEFT JOIN donors d USING (position) WHERE {condition} ORDER BY position"""
        return starmap(spooled, self._db.execute(query))

    def settled_counts(self) -> SettledCounts:
        query = """SELECT total(set_aside = ''), total(set_aside != ''),
                total(set_aside = '' OR (SELECT shown FROM lines WHERE lines.row = scanned.row))
            FROM scanned WHERE settled"""
        return SettledCounts(*map(int, self._db.execute(query).fetchone()))

    def rows_that_left(self) -> Iterator[Facts]:
        return facts_where(self._journal, f"SELECT number {LEFT}") if self.has_rows_that_left else iter(())

    @cached_property
    def has_rows_that_left(self) -> bool:
        """For once the history is found. Counting is far quicker than looking for them, and most nights none has."""
        query = """SELECT (SELECT count(*) FROM rows WHERE position AND key NOT NULL)
            != (SELECT count(*) FROM scanned WHERE settled OR (SELECT position FROM rows WHERE number = row))"""
        return bool(self._journal.one(query))

    def data(self, position: int) -> bytes | None:
        data: bytes | None = self._journal.one("SELECT data FROM scanned WHERE position = ?", position)
        return data

    def request(self, position: int) -> Request:
        body = self._journal.one("SELECT body FROM scanned WHERE position = ?", position)
        return decode_request(self._journal.unpack(body))
