"""`prune`: delete the texts that no row has used for a while."""

from collections.abc import Iterator

from bulkgen.commands.support.session import Session
from bulkgen.records import Rules
from bulkgen.results import PruneResult
from bulkgen.state.decide import decide, find_last_approved
from bulkgen.state.history import RowHistory
from bulkgen.state.pruning import prune_texts
from bulkgen.state.queries import load_all_rows


def prune_journal(session: Session, keep_s: float) -> PruneResult:
    """Delete the texts that were last in use more than `keep_s` seconds ago, and shrink the journal."""
    journal = session.journal
    bytes_before = journal.size_in_bytes()
    rules = journal.state().last_run.rules
    needed = (attempt for row in load_all_rows(journal) for attempt in _needed_attempts(row, rules))
    freed = prune_texts(journal, needed, session.context.clock.wall() - keep_s)
    return PruneResult(
        journal=session.files.journal,
        freed_answers=freed.answers,
        freed_prompts=freed.requests,
        bytes_before=bytes_before,
        bytes_after=journal.size_in_bytes(),
    )


def _needed_attempts(row: RowHistory, rules: Rules) -> Iterator[int]:
    """Yield the attempts whose texts a row still needs.

    These are the text in the output, the texts that the row would show now, and, if its request has no answer yet,
    every attempt at that request.
    """
    if not row.scanned.position:
        return
    decision = decide(row, rules)
    if row.content_attempt:
        yield row.content_attempt
    approved = find_last_approved(row, rules) if rules.review else None
    for text in (decision.content, decision.draft, approved):
        if text:
            yield text.summary.attempt
    if decision.rejection:
        yield decision.rejection.attempt
    if not decision.is_answered and row.current_link:
        yield from (summary.attempt for summary in row.current_link.attempts)
