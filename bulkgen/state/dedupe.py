"""Lets rows with equal requests share one: finds the request to join, the row that sends it and the row that pays."""

from collections.abc import Iterable

from bulkgen.records import ALL_ROWS, ANSWER, EDIT, EDITOR_REJECTED, AttemptSummary
from bulkgen.state.history import RequestLink
from bulkgen.state.journal import Journal
from bulkgen.state.queries import SUMMARY_COLUMNS
from bulkgen.state.writer import VERDICT_FIELDS, decode_verdict, mark_dirty
from bulkgen.text import to_json_text

TEMP_TABLES = """
CREATE TEMP TABLE shared_requests (hash TEXT PRIMARY KEY, request INTEGER) WITHOUT ROWID;
CREATE TEMP TABLE queued_requests (request INTEGER PRIMARY KEY);
"""
# In a query on `attempts`, this is true for an editor's correction of a shared answer. An edit by a row that had an
# answer of its own says nothing about the shared one.
IS_SHARED_EDIT = f"""(offers = {EDIT} AND EXISTS (
    SELECT 1 FROM claims editor WHERE editor.attempt = attempts.number AND NOT EXISTS (
        SELECT 1 FROM claims JOIN attempts own ON own.number = claims.attempt
        WHERE claims.row = editor.row AND own.request = attempts.request AND own.offers = {ANSWER}
    )
))"""
# These are the verdicts that a row gets by joining a request. The rejection of a text that it cannot see is left out.
SHARED_VERDICTS = f"""SELECT {VERDICT_FIELDS} FROM verdicts WHERE request = ? AND row = {ALL_ROWS} AND (
    says != '{EDITOR_REJECTED}'
    OR NOT EXISTS (SELECT 1 FROM attempts WHERE attempts.number = verdicts.attempt AND private AND NOT {IS_SHARED_EDIT})
) ORDER BY number"""
# This ranks the stored requests for each wanted hash. An edited request is best, then an answered one, then one that is
# in a batch, then one that has been tried, and then the oldest.
RANKED_REQUESTS = f"""
SELECT hash, number, row_number() OVER (PARTITION BY hash ORDER BY
    EXISTS (SELECT 1 FROM attempts WHERE request = requests.number AND {IS_SHARED_EDIT}) DESC,
    EXISTS (SELECT 1 FROM attempts
            WHERE request = requests.number AND NOT private AND offers = {ANSWER} AND NOT disallowed) DESC,
    EXISTS (SELECT 1 FROM batch_lines WHERE request = requests.number AND NOT private) DESC,
    EXISTS (SELECT 1 FROM attempts WHERE request = requests.number AND NOT private) DESC,
number) AS rank
FROM requests WHERE hash IN (SELECT hash FROM shared_requests)
"""
# This gives the old and new `shared_with` for each current row and the request whose attempts it reports. The first row
# in the window pays. A clean row that already pays comes first, so that it can stay clean.
COST_ASSIGNMENTS = """
SELECT links.row, links.request, links.shared_with AS old_shared_with,
    iif(links.row = first_value(links.row) OVER sharers, '', first_value(rows.id) OVER sharers) AS new_shared_with
FROM rows JOIN links ON links.row = rows.number JOIN requests ON requests.number = links.request
WHERE rows.position AND (requests.hash = rows.hash OR instr(rows.kept_hashes, requests.hash))
WINDOW sharers AS (
    PARTITION BY links.request
    ORDER BY links.shared_with != '' OR rows.position IN ({changed_positions}), rows.position
)
"""


class SharedRequests:
    """Chooses one request for each distinct hash among the staged rows. It writes only to temporary tables."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._db = journal.db
        self._db.executescript(TEMP_TABLES)

    def choose_requests(self) -> None:
        """Choose the best stored request for the hash of each dirty row, or a new request number if there is none."""
        self._db.execute(
            """INSERT OR IGNORE INTO shared_requests
            SELECT hash, 0 FROM staged WHERE NOT is_clean AND set_aside = '' ORDER BY hash"""
        )
        self._db.execute(
            f"""UPDATE shared_requests SET request = number FROM ({RANKED_REQUESTS}) ranked
            WHERE shared_requests.hash = ranked.hash AND rank = 1"""
        )
        self._db.execute(
            """UPDATE shared_requests SET request = ? + ordinal - 1
            FROM (SELECT hash AS new_hash, row_number() OVER () AS ordinal FROM shared_requests WHERE NOT request)
            WHERE hash = new_hash""",
            (self._journal.next_number("requests"),),
        )

    def next_request_number(self) -> int:
        """Return the first request number that is neither in the journal nor chosen here."""
        last_chosen = self._journal.scalar("SELECT max(request) FROM shared_requests") or 0
        return max(self._journal.next_number("requests"), last_chosen + 1)

    def links_for(self, hashes: Iterable[str]) -> dict[str, RequestLink]:
        """Return, for each hash, the link that a row would get by joining the shared request."""
        attempts_query = f"""SELECT hash, shared_requests.request, {SUMMARY_COLUMNS}
            FROM json_each(?) wanted CROSS JOIN shared_requests ON hash = wanted.value
            LEFT JOIN attempts ON attempts.request = shared_requests.request AND (NOT private OR {IS_SHARED_EDIT})"""
        links: dict[str, RequestLink] = {}
        for request_hash, request, *summary in self._db.execute(attempts_query, (to_json_text(list(set(hashes))),)):
            link = links.setdefault(request_hash, RequestLink(request, request_hash, 0, "", [], []))
            if summary[0]:  # The attempt's number is NULL if the request has no attempts.
                link.add(AttemptSummary(*summary))
        for link in links.values():
            if link.attempts or link.edits:
                stored = self._db.execute(SHARED_VERDICTS, (link.request,))
                link.verdicts = [decode_verdict(values, self._journal.decompress) for values in stored]
        return links

    def is_queued(self, request: int) -> bool:
        """Return whether some row is already queued to send this request for all the rows that share it."""
        return bool(self._journal.scalar("SELECT 1 FROM queued_requests WHERE request = ?", request))

    def mark_queued(self, request: int) -> None:
        self._db.execute("INSERT INTO queued_requests VALUES (?)", (request,))


def find_rows_with_equal_requests(journal: Journal, numbers: Iterable[int]) -> dict[str, list[int]]:
    """For the hash of each request that these rows have had, list all the rows that have had it, current or not."""
    query = """SELECT DISTINCT hash, row FROM links JOIN requests ON number = request WHERE hash IN (
        SELECT hash FROM json_each(?) wanted CROSS JOIN links ON row = wanted.value JOIN requests ON number = request
    )"""
    rows_by_hash: dict[str, list[int]] = {}
    for request_hash, row in journal.db.execute(query, (to_json_text(list(numbers)),)):
        rows_by_hash.setdefault(request_hash, []).append(row)
    return rows_by_hash


def count_queued_duplicates(journal: Journal) -> int:
    """Return how many of the queued rows would not need a request of their own if equal requests were shared."""
    answered_hashes = f"""SELECT hash FROM requests JOIN attempts ON request = requests.number
        WHERE offers = {ANSWER} AND NOT disallowed"""
    query = f"""SELECT count(*) - count(DISTINCT iif(hash IN ({answered_hashes}) AND NOT last_attempt, NULL, hash))
        FROM planned JOIN staged USING (position) WHERE is_queued"""
    return int(journal.scalar(query))


def assign_costs(journal: Journal, changed_positions: str = "SELECT position FROM planned") -> None:
    """Choose one current row to report the cost of each shared request, and point the others to it.

    `changed_positions` is an SQL query for the rows that have to be written again in any case.
    """
    assignments = COST_ASSIGNMENTS.format(changed_positions=changed_positions)
    # The table is kept for the next call, because SQLite cannot drop one while another query is open.
    journal.db.execute("CREATE TEMP TABLE IF NOT EXISTS reassigned (row, request, old_shared_with, new_shared_with)")
    journal.db.execute("DELETE FROM reassigned")
    journal.db.execute(f"INSERT INTO reassigned SELECT * FROM ({assignments}) WHERE old_shared_with != new_shared_with")
    journal.db.execute(
        """UPDATE links SET shared_with = new_shared_with FROM reassigned
        WHERE links.row = reassigned.row AND links.request = reassigned.request"""
    )
    mark_dirty(journal, rows="SELECT row FROM reassigned")
