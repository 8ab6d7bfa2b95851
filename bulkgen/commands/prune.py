"""`prune`: frees the texts that no row has used for a while."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bulkgen.commands.session import amending
from bulkgen.records import Rules
from bulkgen.runtime import RunContext
from bulkgen.state.decide import decide, last_approved
from bulkgen.state.history import RowHistory
from bulkgen.state.pruning import Freed, prune_texts
from bulkgen.state.queries import every_row


class Pruned(NamedTuple):
    journal: str
    freed: Freed
    bytes_before: int
    bytes_after: int


def prune(where: str, keep_s: float, context: RunContext) -> Pruned:
    with amending(where, context) as session:
        journal, path = session.journal, Path(session.files.journal)
        size, rules = journal.size(), journal.state().last_run.rules
        needed = (attempt for row in every_row(journal) for attempt in _needed_by(row, rules))
        freed = prune_texts(journal, needed, context.clock.wall() - keep_s)
        return Pruned(str(path), freed, size, journal.size())


def _needed_by(row: RowHistory, rules: Rules) -> Iterator[int]:
    """What the output holds, what the row would show now, and all that an unanswered request has been paid for."""
    if not row.scanned.position:
        return
    decision = decide(row, rules)
    if row.shown:
        yield row.shown
    for text in (decision.content, decision.held, last_approved(row, rules) if rules.review else None):
        if text:
            yield text.summary.attempt
    if decision.veto:
        yield decision.veto.attempt
    if not decision.is_answered and (own := row.own):
        yield from (outcome.attempt for outcome in own.attempts)
