"""Adapt the suggested commands to a job with steps."""

from collections.abc import Mapping
from functools import partial

from bulkgen.commands.reporting.advice import add_job, add_unfinished_rows
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.commands.support.advice import Fix, suggest_fix_for_pending, suggest_fixes_for_error, suggest_review
from bulkgen.config.invocation import list_flags, without_flags
from bulkgen.config.steps import WHOLE_JOB_OPTIONS
from bulkgen.output.pages.report_advice import Advice
from bulkgen.records import Invocation
from bulkgen.state.counts import RowCounts, count_rows


def build_steps_advice(sessions: StepSessions, joined_counts: RowCounts) -> Advice:
    """Return the report's advice, which lists the failures of each step and the joined rows that are unfinished."""
    advice = Advice()
    counts = {name: count_rows(session.journal) for name, session in sessions.steps.items()}
    for name, session in sessions.steps.items():
        add_job(advice, session, counts[name], partial(suggest_step_fixes, sessions, name, counts[name]), name)
    waiting_step = max(counts, key=lambda name: counts[name].statuses["waiting"])
    review = suggest_review(sessions.steps[waiting_step])
    add_unfinished_rows(advice, joined_counts, _suggest_fix_for_pending(sessions, counts), review)
    return advice


def suggest_step_fixes(sessions: StepSessions, name: str, counts: RowCounts, code: str) -> list[Fix]:
    """Return the fixes for one step's error. A fix covers the later steps too, unless that could harm them."""
    first, *others = suggest_fixes_for_error(sessions.steps[name], counts, code)
    max_tokens = first.options.get("max_tokens")
    if isinstance(max_tokens, int):
        templates = (step.journal.last_request_template() for other, step in sessions.steps.items() if other != name)
        if all(not template or 0 < (template.max_tokens or 0) <= max_tokens for template in templates):
            first = first._replace(options={key: value for key, value in first.options.items() if key != "step"})
    return [first, *others]


def _suggest_fix_for_pending(sessions: StepSessions, counts: Mapping[str, RowCounts]) -> Fix:
    """Return the command that sends the joined rows that are pending, whichever steps they are waiting for."""
    recorded = {
        name: step.last_invocation for name, step in sessions.steps.items() if step.journal.state().last_run.invocation
    }
    undone = [name for name in counts if counts[name].undone]
    unfinished = [name for name in counts if counts[name].statuses["pending"] or name not in recorded]
    name = next(iter([*undone, *unfinished, *counts]))
    fix = suggest_fix_for_pending(sessions.steps[name], counts[name])
    if recorded and name not in recorded:
        # A step that has never been run takes the flags that were meant for the whole job.
        earlier = list(recorded.values())[-1]
        fix = fix._replace(invocation=without_flags(earlier, *_list_own_flags(earlier)))
    fix = fix._replace(invocation=without_flags(fix.invocation, "step"))
    # A step that was run with flags of its own would be paid for again by a run without them.
    return fix.for_step(name) if any(map(_list_own_flags, recorded.values())) else fix


def _list_own_flags(invocation: Invocation) -> list[str]:
    """Return the flags that held only for the step that `--step` named."""
    keys = list_flags(invocation)
    shared = ("step", *WHOLE_JOB_OPTIONS)
    return [key for key in keys if key.replace("-", "_") not in shared] if "step" in keys else []
