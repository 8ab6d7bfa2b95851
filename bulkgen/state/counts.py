"""Counts the rows of the journal's listing by what `decide` makes of them."""

from collections import Counter
from dataclasses import dataclass, field

from bulkgen.errors import JobError
from bulkgen.providers.errors import TRUNCATED
from bulkgen.records import ANSWER
from bulkgen.state.decide import decide
from bulkgen.state.journal import Journal
from bulkgen.state.output_rows import note_changes
from bulkgen.state.queries import clean_counts, dirty_rows


@dataclass
class RowCounts:
    statuses: Counter[str]
    stale: int
    errors: Counter[str] = field(default_factory=Counter)
    # For each code, the id and message of its first row.
    examples: dict[str, dict[str, str]] = field(default_factory=dict)
    # Rows that the next run would send, with nothing changed.
    owed: int = 0
    undone: int = 0
    # Of the stale rows, those that are not settled, by status.
    stale_by_status: Counter[str] = field(default_factory=Counter)
    # The highest max_tokens of a row that was cut off, and the last attempt that was.
    cut_at_tokens: int = 0
    cut_attempt: int = 0


def count_rows(journal: Journal) -> RowCounts:
    ok, skipped, stale = clean_counts(journal)
    found, rules = RowCounts(Counter(ok=ok, skipped=skipped), stale), journal.state().last_run.rules
    for row in dirty_rows(journal):
        decision = decide(row, rules)
        found.statuses[decision.status] += 1
        if decision.stale:
            found.stale += 1
            found.stale_by_status[decision.status] += 1
        if decision.send:
            found.owed += 1
            found.undone += decision.is_undone
        if failure := decision.failure:
            found.errors[failure.code] += 1
            found.examples.setdefault(failure.code, {"id": row.scanned.id, "message": failure.message})
            if failure.code == TRUNCATED.code and (own := row.own) and own.attempts:
                found.cut_at_tokens = max(found.cut_at_tokens, row.scanned.max_tokens)
                found.cut_attempt = max(found.cut_attempt, own.attempts[-1].attempt)
    return found


# The answers of a run that was cut off before it wrote them.


def record_unwritten_answers(journal: Journal, now: float) -> None:
    """Whatever writes the output next publishes them, so `undo` must know them as that run's."""
    job_state = journal.state()
    if not job_state.has_unpublished_rows:
        return
    adopting = [run for run in journal.runs() if run.command != "preview" and run.exit_code != JobError.exit_code]
    texts = ((row.number, decide(row, job_state.last_run.rules).answer) for row in dirty_rows(journal))
    answers = ((row, text.summary.attempt) for row, text in texts if text and text.summary.offers == ANSWER)
    with journal.transaction():
        note_changes(journal, adopting[-1].number, answers, now)
