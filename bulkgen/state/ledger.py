"""Reads attempts as lines of the ledger, and adds them up as books."""

from collections.abc import Iterator

from bulkgen.records import ANSWER, Attempt, Run, Usage, UsageTotals, decode_attempt
from bulkgen.state.journal import Journal
from bulkgen.state.writer import close_openings
from bulkgen.text import load_json

# An attempt's own run may have found fault with its text. What later runs say of it is not the ledger's business.
FAULT_FOUND = """(
    SELECT json_array(run, code, message) FROM verdicts v
    WHERE v.request = a.request AND v.attempt = a.number AND (says = 'rejected' OR code = 'too_many_turns')
    ORDER BY v.number LIMIT 1
)"""


def attempts_of(journal: Journal, run: Run, *, live: bool = False) -> Iterator[Attempt]:
    """In a live run, an attempt with no reply is in flight, not interrupted, and is left out."""
    in_flight = live and run.ended_at is None
    for attempt in _attempts(journal, "number >= ?", run.first_attempt, with_openings=not in_flight):
        if attempt.run != run.number or not attempt.was_sent:
            return
        yield attempt


def attempts_for_row(journal: Journal, row: int) -> list[Attempt]:
    """At its present request, and at earlier ones."""
    attempts = _attempts(journal, "request IN (SELECT request FROM links WHERE row = ?)", row, with_openings=True)
    return [attempt for attempt in attempts if attempt.was_sent]


def open_attempts(journal: Journal) -> dict[int, list[Attempt]]:
    """By request."""
    found: dict[int, list[Attempt]] = {}
    for request, record in journal.db.execute("SELECT request, record FROM openings"):
        found.setdefault(request, []).append(decode_attempt(record))
    return found


def _attempts(journal: Journal, condition: str, value: int, *, with_openings: bool) -> Iterator[Attempt]:
    query = f"""SELECT number, record, 1, {FAULT_FOUND} FROM attempts a WHERE {condition}
        UNION ALL SELECT number, record, 0, NULL FROM openings WHERE {condition} AND ? ORDER BY number"""
    for _, record, is_packed, fault in journal.db.execute(query, (value, value, with_openings)):
        attempt = journal.attempt_in(record) if is_packed else decode_attempt(record)
        if fault:
            run, code, message = load_json(fault)
            if run == attempt.run:
                attempt.error_code, attempt.error_message = code, message
        yield attempt


def spending(journal: Journal, *, live: bool = False) -> list[tuple[Run, UsageTotals]]:
    runs = journal.runs()
    return [(run, _books_of(journal, run, live=live and run is runs[-1])) for run in runs]


def total_usage_of_runs(journal: Journal, *, live: bool = False) -> UsageTotals:
    return UsageTotals.total(totals for _, totals in spending(journal, live=live))


def _books_of(journal: Journal, run: Run, *, live: bool) -> UsageTotals:
    if run.totals is not None:
        return run.totals
    totals = UsageTotals()
    for attempt in attempts_of(journal, run, live=live):
        totals.record(attempt)
    return totals


def close_killed_runs(journal: Journal) -> None:
    with journal.transaction():
        close_openings(journal)
        for run in journal.runs():
            if run.totals is None:
                run.totals = _books_of(journal, run, live=False)
                journal.save_run(run)


def recent_answers(journal: Journal, most: int) -> list[tuple[list[Attempt], int]]:
    """For the latest requests that were answered, their attempts and the size of their body."""
    latest = f"SELECT DISTINCT request FROM attempts WHERE offers = {ANSWER} AND NOT disallowed ORDER BY number DESC"
    found = []
    for request, body in journal.db.execute(
        f"SELECT number, body FROM requests WHERE number IN ({latest} LIMIT {most})"
    ):
        records = journal.db.execute("SELECT record FROM attempts WHERE request = ? ORDER BY number", (request,))
        found.append(
            ([journal.attempt_in(record) for (record,) in records], len(journal.decompress(body)) if body else 0)
        )
    return found


# Totals of usage and cost.


def total_usage(attempts: list[Attempt]) -> Usage:
    """Sums, in which a figure that no attempt gave stays unknown."""
    total = Usage()
    for name in Usage.__struct_fields__:
        known = [figure for attempt in attempts if (figure := getattr(attempt.usage, name)) is not None]
        setattr(total, name, sum(known) if known else None)
    return total
