"""The scanned input, in temporary tables beside the journal.

It finds repeats without holding them in memory, and makes an edit of the input during a run harmless.
The journal itself changes only in `register` and `adopt`.
"""

from collections.abc import Iterable, Iterator
from itertools import starmap
from typing import Any

from bulkgen.decide import Facts
from bulkgen.journal.journal import Journal

TABLES = """
PRAGMA temp.page_size = 16384;
PRAGMA temp.cache_size = -8000;
PRAGMA temp.journal_mode = OFF;
CREATE TEMP TABLE scanned (
    position INTEGER PRIMARY KEY, line INTEGER, id TEXT, key TEXT, hash TEXT, set_aside TEXT, problem TEXT,
    max_tokens INTEGER, body BLOB, data BLOB
);
CREATE TEMP TABLE former (position INTEGER, recipe TEXT, hash TEXT);
CREATE TEMP TABLE keepable (position INTEGER PRIMARY KEY, key TEXT UNIQUE);
CREATE TEMP TABLE fates (
    position INTEGER PRIMARY KEY, fate TEXT, send INTEGER, request INTEGER, earlier INTEGER, replaces INTEGER,
    rejected INTEGER
);
"""
FACTS = """
SELECT s.position, s.id, s.set_aside, s.max_tokens, length(s.body),
    q.id, r.state, r.code, r.rules, r.answer, r.previewed,
    iif(b.request = q.id AND r.state = 'ok' AND NOT r.previewed AND b.fate IN ('send', 'failed', 'kept'),
        'done', b.fate),
    b.request,
    CASE WHEN b.request = q.id AND r.state = 'ok' AND b.fate IN ('done', 'send') THEN r.answer
         WHEN b.key IS NOT NULL THEN (SELECT content FROM listing WHERE position = b.position) END,
    k.position
FROM scanned s
LEFT JOIN requests q ON q.key = s.key AND q.hash = s.hash
LEFT JOIN results r ON r.request = q.id
LEFT JOIN keepable k USING (position)
LEFT JOIN rows b ON b.key = coalesce(k.key, s.key)
ORDER BY s.position
"""
NEW_ROWS = """
CREATE TEMP TABLE next_rows AS
SELECT s.position, s.id, iif(f.fate = 'kept', k.key, s.key) AS key, nullif(f.request, 0) AS request, f.fate, s.problem,
    CASE WHEN f.earlier THEN f.earlier WHEN f.fate != 'done' AND b.key IS NULL AND :has_history THEN (
        SELECT max(answer) FROM requests JOIN results ON request = requests.id WHERE key = s.key AND NOT previewed
    ) END AS earlier,
    b.published, b.changed_at
FROM scanned s JOIN fates f USING (position)
LEFT JOIN keepable k USING (position)
LEFT JOIN rows b ON b.key = coalesce(k.key, s.key)
"""


class Spool:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._db = journal, journal.db
        self._db.executescript(TABLES)

    def add(self, rows: Iterable[tuple[Any, ...]]) -> None:
        """Take (position, line, id, hash, set_aside, problem, max_tokens, body, data), with '' or 0 for none."""
        values = "?1, ?2, nullif(?3, ''), nullif(?3, ''), nullif(?4, ''), nullif(?5, ''), nullif(?6, ''), nullif(?7, 0)"
        self._db.executemany(f"INSERT INTO scanned VALUES ({values}, ?8, nullif(?9, ''))", rows)

    def add_former(self, rows: Iterable[tuple[int, str, str]]) -> None:
        """Take (position, recipe, hash) for rows as an earlier job renders them."""
        self._db.executemany("INSERT INTO former VALUES (?, ?, ?)", rows)

    def key_by_id(self, place: str, id_name: str, *, skipped_may_repeat: bool) -> None:
        self._db.execute(
            """UPDATE scanned SET id = 'line-' || line, set_aside = coalesce(set_aside, 'invalid_input'),
                problem = iif(set_aside IS NULL, ? || ' ' || line || ': it has no ' || ? || '.', problem)
            WHERE id IS NULL""",
            (place, id_name),
        )
        self._db.execute(
            """UPDATE scanned SET key = NULL,
                set_aside = iif(:may AND set_aside IS 'skipped', set_aside, 'duplicate_id'),
                problem = iif(:may AND set_aside IS 'skipped', NULL,
                    printf('%s %d: its %s is also on %s %d.', :place, line, :name, lower(:place), first_line))
            FROM (SELECT key AS repeated, min(line) AS first_line FROM scanned WHERE key NOT NULL
                  GROUP BY key HAVING count(*) > 1)
            WHERE key = repeated AND line > first_line""",
            {"place": place, "name": id_name, "may": skipped_may_repeat},
        )

    def key_by_occurrence(self) -> None:
        self._db.execute(
            """UPDATE scanned SET id = position, key = hash || '#' || nth
            FROM (SELECT position AS at, row_number() OVER (PARTITION BY hash ORDER BY position) AS nth FROM scanned)
            WHERE position = at"""
        )

    def find_keepable(self, *, has_ids: bool) -> None:
        """Mark the rows whose content answers the request that an earlier job still gives them."""
        self._db.execute(
            """INSERT OR IGNORE INTO keepable
            SELECT f.position, f.key FROM (
                SELECT position, former.hash, iif(:has_ids, scanned.key,
                    former.hash || '#' || row_number() OVER (PARTITION BY recipe, former.hash ORDER BY position)) AS key
                FROM former JOIN scanned USING (position)
            ) f
            JOIN listing b ON b.key = f.key JOIN attempts a ON a.id = b.content JOIN requests q ON q.id = a.request
            WHERE q.hash = f.hash
                AND (:has_ids OR f.key NOT IN (SELECT key FROM scanned WHERE key NOT NULL))""",
            {"has_ids": has_ids},
        )

    def recipes_in_use(self) -> list[str]:
        """The recipes behind the content of the last run's rows."""
        joined = "listing JOIN attempts a ON a.id = content JOIN requests q ON q.id = a.request"
        return [name for (name,) in self._db.execute(f"SELECT DISTINCT q.recipe FROM {joined}")]

    def has_usable_row(self) -> bool:
        return bool(self._journal.one("SELECT 1 FROM scanned WHERE problem IS NULL LIMIT 1"))

    def first_problem(self) -> str | None:
        problem: str | None = self._journal.one("SELECT problem FROM scanned WHERE problem NOT NULL LIMIT 1")
        return problem

    def facts(self) -> Iterator[Facts]:
        return starmap(Facts, self._db.execute(FACTS))

    def data(self, position: int) -> bytes:
        return bytes(self._journal.one("SELECT data FROM scanned WHERE position = ?", position))

    def body(self, position: int) -> bytes:
        return bytes(self._journal.one("SELECT body FROM scanned WHERE position = ?", position))

    def add_fates(self, fates: Iterable[tuple[Any, ...]]) -> None:
        """Take (position, fate, send, request, earlier, replaces, rejected), with 0 for none."""
        self._db.executemany("INSERT INTO fates VALUES (?, ?, ?, ?, ?, ?, ?)", fates)

    def rows_before(self) -> tuple[int, int]:
        """How many rows the last run knew, and how many of them had content."""
        known, answered = self._db.execute("SELECT count(key), count(content) FROM listing").fetchone()
        return known, answered

    def replaced_ids(self, most: int) -> dict[str, int]:
        query = "SELECT id, position FROM fates JOIN scanned USING (position) WHERE replaces LIMIT ?"
        return dict(self._db.execute(query, (most,)))

    def spread(self, count: int) -> list[int]:
        """Positions of rows that can have an answer, evenly over the input."""
        usable = "FROM fates WHERE fate IN ('send', 'done', 'kept')"
        total = self._journal.one(f"SELECT count(*) {usable}")
        wanted = {total * (2 * turn + 1) // (2 * min(count, total)) for turn in range(min(count, total))}
        return [
            position for nth, (position,) in enumerate(self._db.execute(f"SELECT position {usable}")) if nth in wanted
        ]

    def send_only(self, positions: list[int]) -> int:
        """Returns how many of these need sending."""
        self._db.execute("UPDATE fates SET send = 0")
        marking = "UPDATE fates SET send = 1 WHERE position = ? AND fate = 'send'"
        return self._db.executemany(marking, zip(positions)).rowcount

    def result_at(self, position: int) -> tuple[str, int | None, str | None, str | None]:
        """A row's id, and its request's answer or error."""
        query = """SELECT s.id, iif(fate = 'kept', earlier, iif(state = 'ok' OR fate = 'done', answer, NULL)),
                code, message
            FROM scanned s JOIN fates f USING (position) LEFT JOIN results USING (request) WHERE position = ?"""
        return tuple(self._db.execute(query, (position,)).fetchone())

    def register(self, recipe: str, *, only_sent: bool) -> None:
        """Give a number to each request that the journal has not seen, and keep its body for `show`."""
        first = self._journal.one("SELECT coalesce(max(id), 0) + 1 FROM requests")
        self._db.execute(
            """UPDATE fates SET request = ? + nth
            FROM (SELECT position AS at, row_number() OVER (ORDER BY position) - 1 AS nth FROM fates
                  WHERE NOT request AND (send OR (fate = 'send' AND NOT ?)))
            WHERE position = at""",
            (first, only_sent),
        )
        joined = "FROM fates JOIN scanned USING (position)"
        self._db.execute(
            f"INSERT INTO requests SELECT request, key, hash, ? {joined} WHERE request >= ?", (recipe, first)
        )
        unknown = "NOT EXISTS (SELECT 1 FROM bodies WHERE bodies.request = fates.request)"
        wanted = "send OR (request AND request >= :first) OR (:restored AND request AND " + unknown + ")"
        restored = bool(self._journal.recall("lacks_bodies"))
        self._db.execute(
            f"REPLACE INTO bodies SELECT request, body {joined} WHERE {wanted}", {"first": first, "restored": restored}
        )

    def adopt(self, recipe: str) -> None:
        """Make the scanned rows the journal's own."""
        db, journal = self._db, self._journal
        db.execute(NEW_ROWS, {"has_history": journal.next_attempt() > 1})
        db.execute("DROP INDEX rows_by_key")
        db.execute("DELETE FROM rows")
        db.execute("INSERT INTO rows SELECT * FROM next_rows")
        db.execute("CREATE UNIQUE INDEX rows_by_key ON rows (key)")
        db.execute("DROP TABLE next_rows")
        rejected = "SELECT request FROM fates WHERE rejected"
        db.execute(f"UPDATE results SET state = 'pending' WHERE state = 'ok' AND request IN ({rejected})")
        listed = "SELECT request FROM fates WHERE fate NOT IN ('skipped', 'invalid_input')"
        db.execute(f"UPDATE results SET previewed = 0 WHERE previewed AND +request IN ({listed})")
        if journal.recall("recipe") not in (None, recipe):
            db.execute(f"UPDATE requests SET recipe = ?1 WHERE recipe != ?1 AND id IN ({listed})", (recipe,))
        journal.remember("recipe", recipe)
        journal.remember("lacks_bodies", False)
