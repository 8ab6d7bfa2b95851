"""Reads attempts as the lines of the ledger, and adds up their usage."""

from collections.abc import Iterator

from bulkgen.records import ANSWER, JUDGEMENT, REJECTED, Attempt, Run, Usage, UsageTotals, decode_attempt
from bulkgen.state.journal import Journal
from bulkgen.state.writer import finish_interrupted_attempts
from bulkgen.text import load_json

# In a query on `attempts`, this gives the first verdict that found a problem with the attempt's reply.
FIRST_PROBLEM = f"""(
    SELECT json_array(run, code, message) FROM verdicts
    WHERE verdicts.request = attempts.request AND verdicts.attempt = attempts.number
        AND (says = '{REJECTED}' OR code = 'too_many_turns')
    ORDER BY verdicts.number LIMIT 1
)"""


def attempts_for_run(journal: Journal, run: Run, *, live: bool = False) -> Iterator[Attempt]:
    """Yield the attempts that a run sent.

    `live` means that the run may still be in progress. An attempt without a reply is then in flight rather than
    interrupted, and is left out.
    """
    is_running = live and run.ended_at is None
    for attempt in _select_attempts(journal, "number >= ?", run.first_attempt, with_in_flight=not is_running):
        if attempt.run != run.number or not attempt.was_sent:
            return
        yield attempt


def count_attempts(journal: Journal) -> int:
    return int(journal.scalar("SELECT count(*) FROM attempts"))


def attempts_for_row(journal: Journal, row: int) -> list[Attempt]:
    """Return the attempts that were sent for a row's current and earlier requests."""
    condition = "request IN (SELECT request FROM links WHERE row = ?)"
    return [attempt for attempt in _select_attempts(journal, condition, row, with_in_flight=True) if attempt.was_sent]


def count_billed_failures(journal: Journal, request: int) -> int:
    """Return how many attempts at a request were billed and failed since the provider last gave a usable reply."""
    failures = 0
    query = f"SELECT record FROM attempts WHERE request = ? AND offers != {JUDGEMENT} ORDER BY number DESC"
    for (record,) in journal.db.execute(query, (request,)).fetchall():
        attempt = journal.decode_record(record)
        # A pack's failure, a kill and a budget that ran out say nothing about the request.
        if attempt.was_billed and attempt.pack_size == 1 and attempt.error_code not in (None, "interrupted", "budget"):
            failures += attempt.attempt_count
        if attempt.includes_earlier_usage or (attempt.error_code is None and attempt.was_sent):
            break
    return failures


def attempts_in_flight(journal: Journal) -> dict[int, list[Attempt]]:
    """Return the attempts that are in flight, by request."""
    attempts: dict[int, list[Attempt]] = {}
    for request, record in journal.db.execute("SELECT request, record FROM openings"):
        attempts.setdefault(request, []).append(decode_attempt(record))
    return attempts


def recent_answers(journal: Journal, limit: int) -> Iterator[tuple[list[Attempt], bytes]]:
    """Yield the attempts and the JSON of each of the most recently answered requests. A pruned request has no JSON.

    A request that the second model has failed counts too, or an estimate would expect too few rows to go there.
    """
    answered = f"""SELECT DISTINCT request FROM attempts
        WHERE (offers = {ANSWER} AND NOT disallowed) OR escalated ORDER BY number DESC"""
    query = f"SELECT number, body FROM requests WHERE number IN ({answered} LIMIT {limit})"
    for request, body in journal.db.execute(query):
        records = journal.db.execute("SELECT record FROM attempts WHERE request = ? ORDER BY number", (request,))
        attempts = [journal.decode_record(record) for (record,) in records]
        yield attempts, journal.decompress(body) if body else b""


def total_usage(attempts: list[Attempt]) -> Usage:
    """Add up the usage of some attempts. A figure that none of them reports stays unknown."""
    total = Usage()
    for name in Usage.__struct_fields__:
        known = [figure for attempt in attempts if (figure := getattr(attempt.usage, name)) is not None]
        setattr(total, name, sum(known) if known else None)
    return total


def usage_by_run(journal: Journal, *, live: bool = False) -> list[tuple[Run, UsageTotals]]:
    """Return every run with its totals. `live` means that the last run may still be in progress."""
    runs = journal.runs()
    return [(run, _total_run(journal, run, live=live and run is runs[-1])) for run in runs]


def total_usage_of_runs(journal: Journal, *, live: bool = False) -> UsageTotals:
    return UsageTotals.total(totals for _, totals in usage_by_run(journal, live=live))


def close_killed_runs(journal: Journal) -> None:
    """Finish the attempts that killed runs left in flight, and store the totals of those runs."""
    with journal.transaction():
        finish_interrupted_attempts(journal)
        for run in journal.runs():
            if run.totals is None:
                run.totals = _total_run(journal, run, live=False)
                journal.save_run(run)


def _total_run(journal: Journal, run: Run, *, live: bool) -> UsageTotals:
    if run.totals is not None:
        return run.totals
    totals = UsageTotals()
    for attempt in attempts_for_run(journal, run, live=live):
        totals.record(attempt)
    return totals


def _select_attempts(journal: Journal, condition: str, parameter: int, *, with_in_flight: bool) -> Iterator[Attempt]:
    """Yield the attempts that match an SQL condition with one parameter, oldest first.

    If the attempt's own run found a problem with its reply, that becomes its error. The ledger ignores the verdicts of
    later runs.
    """
    query = f"""SELECT number, record, 1, {FIRST_PROBLEM} FROM attempts WHERE {condition}
        UNION ALL SELECT number, record, 0, NULL FROM openings WHERE {condition} AND ? ORDER BY number"""
    for _, record, is_compressed, problem in journal.db.execute(query, (parameter, parameter, with_in_flight)):
        attempt = journal.decode_record(record) if is_compressed else decode_attempt(record)
        if problem:
            run, code, message = load_json(problem)
            if run == attempt.run:
                attempt.error_code = code
                attempt.error_message = message
        yield attempt
