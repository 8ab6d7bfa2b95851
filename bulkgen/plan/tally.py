"""Counts the rows of the journal's listing by what `decide` makes of them."""

from collections import Counter
from dataclasses import dataclass, field

from bulkgen.decide import decide
from bulkgen.journal.journal import Journal
from bulkgen.journal.rows import settled_counts, unsettled_rows
from bulkgen.wire.finishes import TRUNCATED


@dataclass
class Tally:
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


def tally(journal: Journal) -> Tally:
    ok, skipped, stale = settled_counts(journal)
    found, rules = Tally(Counter(ok=ok, skipped=skipped), stale), journal.memory().last_run.rules
    for row in unsettled_rows(journal):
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
            found.examples.setdefault(failure.code, {"id": row.entry.id, "message": failure.message})
            if failure.code == TRUNCATED.code and (own := row.own) and own.outcomes:
                found.cut_at_tokens = max(found.cut_at_tokens, row.entry.max_tokens)
                found.cut_attempt = max(found.cut_attempt, own.outcomes[-1].attempt)
    return found
