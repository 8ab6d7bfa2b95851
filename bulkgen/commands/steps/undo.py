"""`undo` for a job with steps: withdraw a run's answers in every step, and whatever was made from them."""

from dataclasses import replace

from bulkgen.commands.status import total_rows
from bulkgen.commands.steps.support.renames import require_linked_steps
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.commands.steps.support.update import prepare_amendment, recording_amendments, write_amendments
from bulkgen.commands.undo import Undo, describe_next_step, find_run
from bulkgen.config.steps import name_step_in_errors
from bulkgen.results import UndoResult
from bulkgen.state.counts import count_rows


def undo_steps(sessions: StepSessions, number: int | None) -> UndoResult:
    """Undo the run with this number, or else the last one that changed any row, in all the selected steps."""
    require_linked_steps(sessions)
    prepare_amendment(sessions)
    journals = [session.journal for session in sessions.selected.values()]
    run = find_run(journals, number)
    undos = {name: Undo(session, run) for name, session in sessions.selected.items()}
    with recording_amendments(sessions):
        for name, undo in undos.items():
            with name_step_in_errors(name):
                undo.record()
    counts = write_amendments(sessions, {name: undo.entry for name, undo in undos.items()})

    steps = {name: undo.summarize() for name, undo in undos.items()}
    with_answers = [step for step in steps.values() if step.withdrawn or step.kept]
    kept = sum(step.kept for step in steps.values())
    return replace(
        with_answers[0],
        **total_rows(counts),
        withdrawn=sum(step.withdrawn for step in steps.values()),
        kept=kept,
        already_undone=all(step.already_undone for step in with_answers),
        next_step=describe_next_step(journals, sum(count_rows(journal).undone for journal in journals), kept),
        steps=steps,
    )
