"""`prune` for a job with steps: prune the journal of each step."""

from bulkgen.commands.prune import prune_journal
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.commands.steps.support.update import finish_killed_writes
from bulkgen.config.steps import name_step_in_errors
from bulkgen.results import PruneResult


def prune_steps(sessions: StepSessions, keep_s: float) -> PruneResult:
    """Delete the texts that were last in use more than `keep_s` seconds ago, and return the totals of the steps."""
    finish_killed_writes(sessions)  # The texts that a later step is about to go back to are still needed.
    steps = {}
    for name, session in sessions.selected.items():
        with name_step_in_errors(name):
            steps[name] = prune_journal(session, keep_s)
    results = steps.values()
    return PruneResult(
        journal=", ".join(result.journal for result in results),
        freed_answers=sum(result.freed_answers for result in results),
        freed_prompts=sum(result.freed_prompts for result in results),
        bytes_before=sum(result.bytes_before for result in results),
        bytes_after=sum(result.bytes_after for result in results),
        steps=steps,
    )
