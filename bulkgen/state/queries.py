"""Selects rows, and the facts about them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from bulkgen.io.chunks import batched
from bulkgen.records import AttemptSummary, Request, ScannedRow, Verdict
from bulkgen.state.history import RequestLink, RowHistory
from bulkgen.state.journal import Journal
from bulkgen.text import json_text

# In the order of their classes' fields.
ENTRY = "position, r.id, coalesce(r.key, ''), r.hash, set_aside, problem, r.max_tokens, kept_hashes"
LINK = "k.request, q.hash, k.run, k.recipe, k.shared_with"
OUTCOME = "a.number, offers, cut_off, substituted, disallowed, needs_verdict, preview_run, a.max_tokens, private"
# Where each part lies in a line of FACTS.
ENTRY_AT, LINK_AT, OUTCOME_AT = slice(3, 11), slice(11, 16), slice(16, 26)
# CROSS JOIN keeps the order of the numbers, and the joins keep the order of their indexes.
FACTS = f"""
SELECT r.number, coalesce(shown, 0), coalesce(changed_at, 0), {ENTRY}, {LINK}, {OUTCOME},
    CASE WHEN :with_records AND q.hash = r.hash THEN record END
FROM json_each(:numbers) j CROSS JOIN rows r ON r.number = j.value
LEFT JOIN lines ON lines.row = r.number
LEFT JOIN links k ON k.row = r.number
LEFT JOIN requests q ON q.number = k.request
LEFT JOIN attempts a ON a.request = k.request
    AND (NOT private OR EXISTS (SELECT 1 FROM claims c WHERE c.row = r.number AND c.attempt = a.number))
"""
VERDICTS = """
SELECT k.row, v.request, attempt, says, v.run, preview_run, code, message, rules, text
FROM json_each(?) j CROSS JOIN links k ON k.row = j.value
CROSS JOIN verdicts v ON v.request = k.request AND v.row IN (k.row, 0) ORDER BY v.number
"""
UNSETTLED = "FROM rows LEFT JOIN lines ON row = number WHERE position AND coalesce(settled, '') = ''"


def load_history(journal: Journal, numbers: Sequence[int], *, with_records: bool = False) -> Iterator[RowHistory]:
    """In the order of `numbers`, which are distinct. `with_records` is for the attempts at each row's own request."""
    listed = json_text(numbers)
    verdicts = _verdicts(journal, listed)
    row: RowHistory | None = None
    for line in journal.db.execute(FACTS, {"numbers": listed, "with_records": with_records}):
        number, request, attempt = line[0], line[LINK_AT.start], line[OUTCOME_AT.start]
        if row is None or number != row.number:
            if row:
                row.sort_links()
                yield row
            row = RowHistory(number, ScannedRow(*line[ENTRY_AT]), [], *line[1 : ENTRY_AT.start])
        if request and not (row.links and row.links[-1].request == request):
            own_verdicts = verdicts.get((number, request)) if verdicts else None
            _, request_hash, run, request_template, shared_with = line[LINK_AT]
            row.links.append(
                RequestLink(request, request_hash, run, request_template, [], own_verdicts or [], shared_with)
            )
        if attempt:
            row.links[-1].add(AttemptSummary(*line[OUTCOME_AT]))
    if row:
        row.sort_links()
        yield row


def _verdicts(journal: Journal, listed: str) -> dict[tuple[int, int], list[Verdict]]:
    found = defaultdict(list)
    if journal.scalar("SELECT 1 FROM verdicts LIMIT 1"):
        for row, request, *fields, text in journal.db.execute(VERDICTS, (listed,)):
            verdict = Verdict(*fields)
            verdict.text = journal.decompress(text).decode() if text else ""
            found[row, request].append(verdict)
    return found


def load_history_where(journal: Journal, query: str, *parameters: object) -> Iterator[RowHistory]:
    """For the rows whose numbers the query selects."""
    numbers = (number for (number,) in journal.db.execute(query, parameters))
    for batch in batched(numbers):
        yield from load_history(journal, batch)


def every_row(journal: Journal) -> Iterator[RowHistory]:
    return load_history_where(journal, "SELECT number FROM rows")


def listed_rows(journal: Journal) -> Iterator[RowHistory]:
    return load_history_where(journal, "SELECT number FROM rows WHERE position ORDER BY position")


def listing(journal: Journal) -> Iterator[tuple[str, str]]:
    """Each row's id, and the hash of its request."""
    return journal.db.execute("SELECT id, hash FROM rows WHERE position ORDER BY position")


def row_keys(journal: Journal) -> Iterator[tuple[int, str]]:
    """With each row's number, whether or not it is listed."""
    return journal.db.execute("SELECT number, key FROM rows WHERE key NOT NULL")


def dirty_rows(journal: Journal) -> Iterator[RowHistory]:
    return load_history_where(journal, f"SELECT number {UNSETTLED} ORDER BY position")


def clean_counts(journal: Journal) -> tuple[int, int, int]:
    """How many settled rows are ok, skipped and stale."""
    query = "SELECT total(settled = 'ok'), total(settled = 'skipped'), total(stale) FROM lines WHERE settled != ''"
    ok, skipped, stale = map(int, journal.db.execute(query).fetchone())
    return ok, skipped, stale


def find_row(journal: Journal, row_id: str) -> RowHistory | None:
    query = "SELECT number FROM rows WHERE id = ? AND position ORDER BY position LIMIT 1"
    return next(load_history_where(journal, query, row_id), None)


def ids_near(journal: Journal, row_id: str) -> list[str]:
    query = """SELECT id FROM rows WHERE position AND (id LIKE ? || '%' OR position <= 3)
        ORDER BY position > 3 DESC LIMIT 2000"""
    return [found for (found,) in journal.db.execute(query, (row_id[: len(row_id) // 2],))]


def request_templates_shown(journal: Journal) -> list[str]:
    """The recipes behind the content that the output holds."""
    query = """SELECT DISTINCT recipe FROM rows JOIN lines ON lines.row = rows.number
        JOIN attempts a ON a.number = shown JOIN links k ON k.row = rows.number AND k.request = a.request
        WHERE position"""
    return [name for (name,) in journal.db.execute(query)]


def requests_by_id(journal: Journal) -> Callable[[str], Request | None]:
    """Gives a listed row's present request."""
    journal.db.execute("CREATE TEMP TABLE present (id TEXT PRIMARY KEY, request INTEGER) WITHOUT ROWID")
    journal.db.execute(
        """INSERT OR IGNORE INTO present SELECT id, request FROM rows r JOIN links ON row = r.number
        JOIN requests q ON q.number = request AND q.hash = r.hash WHERE position"""
    )
    return lambda row_id: journal.request(journal.scalar("SELECT request FROM present WHERE id = ?", row_id))
