"""The answers of a run that was cut off before it wrote them."""

from bulkgen.decide import decide
from bulkgen.errors import JobError
from bulkgen.facts.row import ANSWER
from bulkgen.journal.changes import note_changes
from bulkgen.journal.journal import Journal
from bulkgen.journal.rows import unsettled_rows


def put_down_to_their_run(journal: Journal, now: float) -> None:
    """Whatever writes the output next publishes them, so `undo` must know them as that run's."""
    memory = journal.memory()
    if not memory.has_unpublished_rows:
        return
    adopting = [run for run in journal.runs() if run.command != "preview" and run.exit_code != JobError.exit_code]
    texts = ((row.number, decide(row, memory.last_run.rules).answer) for row in unsettled_rows(journal))
    answers = ((row, text.outcome.attempt) for row, text in texts if text and text.outcome.offers == ANSWER)
    with journal.transaction():
        note_changes(journal, adopting[-1].number, answers, now)
