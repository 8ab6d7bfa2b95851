"""Finds the answers that versions before 0.3.0 stored under another hash than a row has today.

Those hashes included the delivery fields, and sometimes an earlier job's private column (`plan/earlier_rows.py`).

A stored hash is never rewritten, because the keys of rows without ids, editors' sheets and open batches all refer to
it. Instead, a row is also hashed with each set of delivery fields that the job used then, and it keeps such a hash if
the journal has a request for it.
"""

from collections.abc import Iterator

from bulkgen.prompts.request import DELIVERY_FIELDS, delivery_fields
from bulkgen.records import ANSWER, EDIT, Json, Request, decode_request
from bulkgen.state.journal import Journal

# Each remembered set of fields costs one more hash for every rendered row.
MAX_FIELD_SETS = 32
ENCODED_NAMES = [f'"{name}":'.encode() for name in DELIVERY_FIELDS]

TEMP_TABLES = """
CREATE TEMP TABLE candidate_hashes (position INTEGER, preference INTEGER, hash TEXT);
CREATE TEMP TABLE stored_hashes (hash TEXT PRIMARY KEY, is_answered INTEGER, is_current INTEGER) WITHOUT ROWID;
"""
IS_ANSWERED = f"EXISTS (SELECT 1 FROM attempts WHERE request = requests.number AND offers IN ({ANSWER}, {EDIT}))"
# A row may have been sent with several sets of fields. Its own answer is best, and among equals the hash that it
# already has, so that the choice is the same in every run.
RANKED_HASHES = f"""
SELECT staged.position, stored.hash, row_number() OVER (PARTITION BY staged.position ORDER BY
    EXISTS (SELECT 1 FROM links JOIN requests ON requests.number = links.request
            WHERE links.row = rows.number AND requests.hash = stored.hash AND {IS_ANSWERED}) DESC,
    rows.hash IS stored.hash DESC, is_answered DESC, is_current DESC, preference
) AS rank
FROM candidate_hashes candidate JOIN stored_hashes stored USING (hash)
JOIN staged ON staged.position = candidate.position LEFT JOIN rows ON rows.key = staged.key
"""


class EarlierHashes:
    """Gives staged rows the hashes under which their requests are stored. It writes only to temporary tables."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._db = journal.db
        self._db.executescript(TEMP_TABLES)
        remembered = journal.state().last_run.hashed_delivery_fields
        # The sets of delivery fields that stored hashes may include.
        self.field_sets: list[Json] = remembered or []
        self.has_stored_requests = bool(journal.scalar("SELECT 1 FROM requests LIMIT 1"))
        self._is_collecting = remembered is None and self.has_stored_requests
        if self._is_collecting:
            for fields in self._stored_field_sets():
                self._remember(fields)

    def field_sets_for(self, request: Request) -> list[Json]:
        """Return the sets of delivery fields with which the request may have been hashed, its own first."""
        if not (self.field_sets or self._is_collecting):
            return []
        own_fields = delivery_fields(request.params)
        if not own_fields:
            return self.field_sets
        if self._is_collecting:
            # A journal that was restored from an output has no bodies, so only the rows show the fields that they set.
            self._remember(own_fields)
        return [own_fields, *(fields for fields in self.field_sets if fields != own_fields)]

    def add_candidates(self, position: int, hashes: list[str]) -> None:
        """Record the hashes that a row's request may be stored under. The first is preferred."""
        values = ((position, preference, candidate) for preference, candidate in enumerate(hashes))
        self._db.executemany("INSERT INTO candidate_hashes VALUES (?, ?, ?)", values)

    def update_staged_rows(self) -> None:
        """Replace each staged row's hash with the best of its candidates that the journal has."""
        if not self._journal.scalar("SELECT 1 FROM candidate_hashes LIMIT 1"):
            return
        self._db.execute(
            f"""INSERT INTO stored_hashes
            SELECT hash, max({IS_ANSWERED}), hash IN (SELECT hash FROM rows WHERE position) FROM requests
            WHERE hash IN (SELECT hash FROM candidate_hashes) GROUP BY hash"""
        )
        self._db.execute(
            f"""UPDATE staged SET hash = ranked.hash FROM ({RANKED_HASHES}) ranked
            WHERE staged.position = ranked.position AND rank = 1"""
        )

    def _remember(self, fields: Json) -> None:
        if fields and len(self.field_sets) < MAX_FIELD_SETS and fields not in self.field_sets:
            self.field_sets.append(fields)

    def _stored_field_sets(self) -> Iterator[Json]:
        """Yield the delivery fields of the stored templates and requests. This is done once for a job."""
        for template in self._journal.request_templates().values():
            yield delivery_fields(template.params | template.flag_params)
        for (compressed,) in self._db.execute("SELECT body FROM requests WHERE body NOT NULL"):
            body = self._journal.decompress(compressed)
            if any(name in body for name in ENCODED_NAMES):
                yield delivery_fields(decode_request(body).params)
