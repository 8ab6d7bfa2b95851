"""Gives each spooled row its key, and finds the journal's rows that hold its history."""

from bulkgen.journal.journal import Journal

GROUP_ADVICE = "If they are variants of one product, use group in place of id."


class Identities:
    """Works on the tables of a `Spool`."""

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
        if not self._journal.one("SELECT 1 FROM rows LIMIT 1"):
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
        return bool(self._journal.one("SELECT count(*) > count(DISTINCT row) FROM donors"))
