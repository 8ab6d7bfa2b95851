"""Requests that several rows share: which one a row may join, which row sends it, and which carries its cost."""

from collections.abc import Iterable
from itertools import starmap

from bulkgen.records import ANSWER, AttemptSummary, Verdict
from bulkgen.state.history import RequestLink
from bulkgen.state.journal import Journal
from bulkgen.state.queries import OUTCOME
from bulkgen.text import json_text

POOL = """
CREATE TEMP TABLE pool (hash TEXT PRIMARY KEY, request INTEGER) WITHOUT ROWID;
CREATE TEMP TABLE taken (request INTEGER PRIMARY KEY);
"""
# For each wanted hash: an answered request, else one in a batch, else one that was tried, else the first.
BEST = f"""
SELECT hash, number, row_number() OVER (PARTITION BY hash ORDER BY
    EXISTS (SELECT 1 FROM attempts
            WHERE request = q.number AND NOT private AND offers = {ANSWER} AND NOT disallowed) DESC,
    EXISTS (SELECT 1 FROM batch_lines WHERE request = q.number AND NOT private) DESC,
    EXISTS (SELECT 1 FROM attempts WHERE request = q.number AND NOT private) DESC,
number) AS rank
FROM requests q WHERE hash IN (SELECT hash FROM pool)
"""
# Each listed row, with the request whose attempts it reports. A settled row that carries a cost goes on doing so.
HOLDERS = """
SELECT k.row, k.request, k.shared_with AS was,
    iif(k.row = first_value(k.row) OVER sharers, '', first_value(r.id) OVER sharers) AS shared_with
FROM rows r JOIN links k ON k.row = r.number JOIN requests q ON q.number = k.request
WHERE r.position AND (q.hash = r.hash OR instr(r.kept_hashes, q.hash))
WINDOW sharers AS (
    PARTITION BY k.request ORDER BY k.shared_with != '' OR r.position IN (SELECT position FROM steps), r.position
)
"""


class SharedRequests:
    """One request for each hash among the spooled rows. It lies in temporary tables."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._db = journal, journal.db
        self._db.executescript(POOL)

    def fill(self) -> None:
        self._db.execute(
            "INSERT OR IGNORE INTO pool SELECT hash, 0 FROM scanned WHERE NOT settled AND set_aside = '' ORDER BY hash"
        )
        self._db.execute(
            f"UPDATE pool SET request = number FROM ({BEST}) best WHERE pool.hash = best.hash AND rank = 1"
        )
        self._db.execute(
            """UPDATE pool SET request = ? + nth - 1
            FROM (SELECT hash AS new, row_number() OVER () AS nth FROM pool WHERE NOT request) WHERE hash = new""",
            (self._journal.next_number("requests"),),
        )

    def next_request(self) -> int:
        """The first number that neither the journal nor the pool has used."""
        return max(
            self._journal.next_number("requests"), 1 + (self._journal.scalar("SELECT max(request) FROM pool") or 0)
        )

    def links_for(self, hashes: Iterable[str]) -> dict[str, RequestLink]:
        """By hash, what a row would see that joined the pool's request."""
        query = f"""SELECT hash, pool.request, {OUTCOME} FROM json_each(?) j CROSS JOIN pool ON hash = j.value
            LEFT JOIN attempts a ON a.request = pool.request AND NOT private"""
        links: dict[str, RequestLink] = {}
        for request_hash, request, *outcome in self._db.execute(query, (json_text(list(set(hashes))),)):
            link = links.setdefault(request_hash, RequestLink(request, request_hash, 0, "", [], []))
            if outcome[0]:
                link.attempts.append(AttemptSummary(*outcome))
        query = """SELECT attempt, says, run, preview_run, code, message, rules FROM verdicts
            WHERE request = ? AND row = 0 ORDER BY number"""
        for link in (link for link in links.values() if link.attempts):
            link.verdicts = list(starmap(Verdict, self._db.execute(query, (link.request,))))
        return links

    def is_taken(self, request: int) -> bool:
        """Whether a row is already queued to send it for all."""
        return bool(self._journal.scalar("SELECT 1 FROM taken WHERE request = ?", request))

    def take(self, request: int) -> None:
        self._db.execute("INSERT INTO taken VALUES (?)", (request,))


def repeats_among_queued(journal: Journal) -> int:
    """How many of the queued rows would need no request of their own, if equal ones were shared."""
    answered = f"""SELECT hash FROM requests JOIN attempts ON request = requests.number
        WHERE offers = {ANSWER} AND NOT disallowed"""
    query = f"""SELECT count(*) - count(DISTINCT iif(hash IN ({answered}) AND NOT last_attempt, NULL, hash))
        FROM steps JOIN scanned USING (position) WHERE queued"""
    return int(journal.scalar(query))


def assign_costs(journal: Journal) -> None:
    """Of the listed rows that share a request, one carries its cost and the others name that one."""
    db = journal.db
    db.execute(f"CREATE TEMP TABLE moved AS SELECT * FROM ({HOLDERS}) WHERE was != shared_with")
    db.execute(
        "UPDATE links SET shared_with = m.shared_with FROM moved m WHERE links.row = m.row "
        "AND links.request = m.request"
    )
    db.execute("UPDATE lines SET settled = '' WHERE row IN (SELECT row FROM moved)")
