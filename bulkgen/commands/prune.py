"""`prune`: frees the texts that no row has used for a while."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bulkgen.commands.session import amending
from bulkgen.decide import decide, last_approved
from bulkgen.events import Supervisor
from bulkgen.facts.row import Facts
from bulkgen.facts.rules import Rules
from bulkgen.journal.pruning import Freed, prune_texts
from bulkgen.journal.rows import every_row


class Pruned(NamedTuple):
    journal: str
    freed: Freed
    bytes_before: int
    bytes_after: int


def prune(where: str, keep_s: float, supervisor: Supervisor) -> Pruned:
    with amending(where, supervisor) as session:
        journal, path = session.journal, Path(session.files.journal)
        size, rules = journal.size(), journal.memory().last_run.rules
        needed = (attempt for row in every_row(journal) for attempt in _needed_by(row, rules))
        freed = prune_texts(journal, needed, supervisor.clock.wall() - keep_s)
        return Pruned(str(path), freed, size, journal.size())


def _needed_by(row: Facts, rules: Rules) -> Iterator[int]:
    """What the output holds, what the row would show now, and all that an unanswered request has been paid for."""
    if not row.entry.position:
        return
    decision = decide(row, rules)
    if row.shown:
        yield row.shown
    for text in (decision.content, decision.held, last_approved(row, rules) if rules.review else None):
        if text:
            yield text.outcome.attempt
    if decision.veto:
        yield decision.veto.attempt
    if not decision.is_answered and (own := row.own):
        yield from (outcome.attempt for outcome in own.outcomes)
