"""Selects rows from the journal, and loads their histories.

A current row is one that the last run's input had. Any other row has position 0, so `WHERE position` selects the
current rows.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from bulkgen.io.chunks import chunk_by_count
from bulkgen.records import ALL_ROWS, EDIT, EDITOR_REJECTED, NOTED, AttemptSummary, Prompt, Request, ScannedRow, Verdict
from bulkgen.state.history import RequestLink, RowHistory
from bulkgen.state.journal import Journal
from bulkgen.state.writer import decode_verdict
from bulkgen.text import to_json_text

# These follow the order of the fields of `ScannedRow`, `RequestLink` and `AttemptSummary`.
SCANNED_COLUMNS = """position, rows.id, coalesce(rows.key, ''), rows.hash, set_aside, problem, rows.max_tokens,
    kept_hashes, rows.source, replaced_sources"""
LINK_COLUMNS = "links.request, requests.hash, links.run, links.recipe, links.shared_with, links.source"
SUMMARY_COLUMNS = """attempts.number, offers, cut_off, substituted, disallowed, needs_verdict, preview_run,
    attempts.max_tokens, private, escalated"""
# There is one result for each attempt of each link of each row. It needs no slow ORDER BY, because CROSS JOIN keeps the
# order of the numbers, and the other joins keep the order of their indexes.
SELECT_HISTORY = f"""
SELECT rows.number, coalesce(shown, 0), coalesce(changed_at, 0), {SCANNED_COLUMNS}, {LINK_COLUMNS}, {SUMMARY_COLUMNS},
    CASE WHEN :with_records AND requests.hash = rows.hash THEN record END
FROM json_each(:numbers) wanted CROSS JOIN rows ON rows.number = wanted.value
LEFT JOIN lines ON lines.row = rows.number
LEFT JOIN links ON links.row = rows.number
LEFT JOIN requests ON requests.number = links.request
LEFT JOIN attempts ON attempts.request = links.request
    AND (NOT private OR EXISTS (SELECT 1 FROM claims WHERE claims.row = rows.number AND attempt = attempts.number))
"""
# These locate each part in a result of SELECT_HISTORY.
OUTPUT_SLICE = slice(1, 3)
SCANNED_SLICE = slice(3, 13)
LINK_SLICE = slice(13, 19)
SUMMARY_SLICE = slice(19, 30)

# An editor's rejection is stored for all the rows of a request. If it is of another row's private text, it is left out,
# because it would make this row start its request again.
SELECT_VERDICTS = f"""
SELECT links.row, verdicts.request, attempt, says, verdicts.run, preview_run, code, message, rules, text,
    problems, judge_key
FROM json_each(?) wanted CROSS JOIN links ON links.row = wanted.value
CROSS JOIN verdicts ON verdicts.request = links.request AND verdicts.row IN (links.row, {ALL_ROWS})
WHERE says != '{EDITOR_REJECTED}' OR NOT EXISTS (
    SELECT 1 FROM attempts WHERE attempts.number = verdicts.attempt AND private
        AND NOT EXISTS (SELECT 1 FROM claims WHERE claims.row = links.row AND claims.attempt = attempts.number)
)
ORDER BY verdicts.number
"""


def load_history(journal: Journal, numbers: Sequence[int], *, with_records: bool = False) -> Iterator[RowHistory]:
    """Yield the histories of the rows with these numbers, in the same order. The numbers must be distinct.

    `with_records` also loads the whole record of each attempt at a row's current request.
    """
    numbers_json = to_json_text(numbers)
    verdicts = _load_verdicts(journal, numbers_json)
    row: RowHistory | None = None
    for result in journal.db.execute(SELECT_HISTORY, {"numbers": numbers_json, "with_records": with_records}):
        number = result[0]
        request = result[LINK_SLICE.start]
        attempt = result[SUMMARY_SLICE.start]
        if row is None or number != row.number:
            if row:
                row.sort_links()
                yield row
            row = RowHistory(number, ScannedRow(*result[SCANNED_SLICE]), [], *result[OUTPUT_SLICE])
        if request and not (row.links and row.links[-1].request == request):
            link_verdicts = verdicts.get((number, request)) if verdicts else None
            _, request_hash, run, template, shared_with, source = result[LINK_SLICE]
            link = RequestLink(request, request_hash, run, template, [], link_verdicts or [], shared_with, source)
            row.links.append(link)
        if attempt:
            row.links[-1].add(AttemptSummary(*result[SUMMARY_SLICE]))
    if row:
        row.sort_links()
        yield row


def load_history_where(journal: Journal, query: str, *parameters: object) -> Iterator[RowHistory]:
    """Yield the histories of the rows whose numbers a query selects."""
    numbers = (number for (number,) in journal.db.execute(query, parameters))
    for chunk in chunk_by_count(numbers):
        yield from load_history(journal, chunk)


def load_all_rows(journal: Journal) -> Iterator[RowHistory]:
    """Yield every row, including those that have been removed from the input."""
    return load_history_where(journal, "SELECT number FROM rows")


def load_current_rows(journal: Journal) -> Iterator[RowHistory]:
    """Yield the current rows, in the order of the input."""
    return load_history_where(journal, "SELECT number FROM rows WHERE position ORDER BY position")


def load_dirty_rows(journal: Journal) -> Iterator[RowHistory]:
    """Yield the current rows that are dirty, in the order of the input."""
    query = """SELECT number FROM rows LEFT JOIN lines ON row = number
        WHERE position AND coalesce(settled, '') = '' ORDER BY position"""
    return load_history_where(journal, query)


def load_removed_rows_with_edits(journal: Journal) -> Iterator[RowHistory]:
    """Yield the rows that have left the input, and for which an editor has written a text or a note."""
    query = f"""SELECT number FROM rows WHERE NOT position AND (
        EXISTS (SELECT 1 FROM claims JOIN attempts ON attempts.number = attempt
                WHERE claims.row = rows.number AND offers = {EDIT})
        OR EXISTS (SELECT 1 FROM links JOIN verdicts USING (request) WHERE links.row = rows.number AND says = '{NOTED}')
    )"""
    return load_history_where(journal, query)


def count_clean_rows(journal: Journal) -> tuple[int, int, int]:
    """Return the numbers of clean rows that are ok, skipped and stale."""
    query = "SELECT total(settled = 'ok'), total(settled = 'skipped'), total(stale) FROM lines WHERE settled != ''"
    ok, skipped, stale = map(int, journal.db.execute(query).fetchone())
    return ok, skipped, stale


def find_row(journal: Journal, row_id: str) -> RowHistory | None:
    """Return the first current row with this id."""
    query = "SELECT number FROM rows WHERE id = ? AND position ORDER BY position LIMIT 1"
    return next(load_history_where(journal, query, row_id), None)


def has_current_base_id(journal: Journal, base_id: str) -> bool:
    """Return whether a current row has this id, with or without suffixes from `[each]`."""
    # The keys that start with "a/" sort from there up to "a0".
    query = "SELECT 1 FROM rows WHERE (key = ?1 OR key > ?1 || '/' AND key < ?1 || '0') AND position"
    return bool(journal.scalar(query, base_id))


def find_similar_ids(journal: Journal, row_id: str) -> list[str]:
    """Return ids to suggest in place of an unknown one: those that start like it, and the first three of the input."""
    query = """SELECT id FROM rows WHERE position AND (id LIKE ? || '%' OR position <= 3)
        ORDER BY position > 3 DESC LIMIT 2000"""
    prefix = row_id[: len(row_id) // 2]
    return [similar_id for (similar_id,) in journal.db.execute(query, (prefix,))]


def current_ids_and_hashes(journal: Journal) -> Iterator[tuple[str, str]]:
    """Yield the id and the request hash of each current row, in the order of the input."""
    return journal.db.execute("SELECT id, hash FROM rows WHERE position ORDER BY position")


def list_current_requests(journal: Journal) -> Iterator[tuple[str, str, str]]:
    """Yield what `current_ids_and_hashes` does, with each row's source."""
    return journal.db.execute("SELECT id, hash, source FROM rows WHERE position ORDER BY position")


def row_keys(journal: Journal) -> Iterator[tuple[int, str]]:
    """Yield the number and the key of every row that has a key, whether or not it is current."""
    return journal.db.execute("SELECT number, key FROM rows WHERE key NOT NULL")


def templates_in_output(journal: Journal) -> list[str]:
    """Return the names of the templates that produced the content in the output."""
    query = """SELECT DISTINCT recipe FROM rows JOIN lines ON lines.row = rows.number
        JOIN attempts ON attempts.number = shown
        JOIN links ON links.row = rows.number AND links.request = attempts.request
        WHERE position"""
    return [name for (name,) in journal.db.execute(query)]


def index_current_requests(journal: Journal) -> Callable[[str], tuple[Request | None, Prompt | None]]:
    """Index the current rows, and return a function that looks up a row's current request by the row's id.

    It also returns the other prompt with which `retry` bought the row's content, if there is one.
    """
    journal.db.execute("CREATE TEMP TABLE current_requests (id TEXT PRIMARY KEY, request, shown) WITHOUT ROWID")
    journal.db.execute(
        """INSERT OR IGNORE INTO current_requests SELECT id, request, shown FROM rows
        JOIN links ON links.row = rows.number LEFT JOIN lines ON lines.row = rows.number
        JOIN requests ON requests.number = request AND requests.hash = rows.hash WHERE position"""
    )

    def find_request(row_id: str) -> tuple[Request | None, Prompt | None]:
        query = "SELECT request, shown FROM current_requests WHERE id = ?"
        request, shown = journal.db.execute(query, (row_id,)).fetchone() or (0, 0)
        return journal.request(request), journal.attempt(shown).other_prompt if shown else None

    return find_request


def _load_verdicts(journal: Journal, numbers_json: str) -> dict[tuple[int, int], list[Verdict]]:
    """Return the verdicts that apply to some rows, by row and request."""
    verdicts = defaultdict(list)
    if journal.scalar("SELECT 1 FROM verdicts LIMIT 1"):  # Many journals have none, and can skip the join.
        for row, request, *values in journal.db.execute(SELECT_VERDICTS, (numbers_json,)):
            verdicts[row, request].append(decode_verdict(values, journal.decompress))
    return verdicts
