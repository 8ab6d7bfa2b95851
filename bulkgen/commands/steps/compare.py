"""`compare` for a job with steps: one step is a candidate, and it reads the earlier steps' published texts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bulkgen.commands.plan import open_plan
from bulkgen.commands.preview import Sample, preview_rows
from bulkgen.commands.steps.run import open_steps_to_send
from bulkgen.commands.steps.support.budget import share_budget
from bulkgen.commands.steps.support.session import StepSessions, open_steps_to_plan
from bulkgen.commands.support.sending import load_job_credentials
from bulkgen.config.settings import JobConfig
from bulkgen.config.steps import name_step_in_errors
from bulkgen.errors import JobError, command_name, option_name
from bulkgen.plan.earlier_steps import EarlierResults
from bulkgen.plan.planner import Plan
from bulkgen.records import AWAITS_STEP, REVIEW_REQUIRED
from bulkgen.runtime import RunContext
from bulkgen.text import format_count

SUGGESTED_ROWS = 20


@contextmanager
def plan_compared_step(config: JobConfig, page: str, context: RunContext, *, is_first: bool) -> Iterator[Plan]:
    """Check that the step can be compared and that the page replaces none of the job's files, and yield its plan."""
    name = _require_step(config)
    with name_step_in_errors(name):
        load_job_credentials(config.steps[name])
    with (
        open_steps_to_plan(config, context) as sessions,
        _open_step_plan(sessions, name, render_all=is_first, warn=False) as plan,
    ):
        sessions.validate_destination(page)
        waiting = plan.staging.count_excluded(AWAITS_STEP)
        needed = " and ".join(plan.needed_steps)
        if waiting and not plan.staging.count_requests(dedupe=False):
            raise JobError(f"No row has a published text from {needed} yet. {_advise(config, plan.needed_steps)}")
        if waiting and is_first:
            sessions.steps[name].context.observer.warn(
                f"The comparison and its projected costs leave out {format_count(waiting, 'row')} with no published "
                f"text from {needed}."
            )
        yield plan


def preview_compared_step(config: JobConfig, context: RunContext, ids: list[str]) -> Sample:
    """Answer the rows that have these ids in the step."""
    name = _require_step(config)
    with (
        open_steps_to_send(config, context, "preview") as (sessions, credentials),
        _open_step_plan(sessions, name, render_all=True, warn=True) as plan,
    ):
        share_budget(sessions, name)
        return preview_rows(sessions.steps[name], plan, credentials[name], sorted(plan.table.find_positions(ids)))


def _require_step(config: JobConfig) -> str:
    if config.selected_step is None:
        example = option_name("step", next(iter(config.steps)))
        raise JobError(f"A comparison covers one step. Name one of {', '.join(config.steps)}, as in {example}.")
    return config.selected_step


@contextmanager
def _open_step_plan(sessions: StepSessions, name: str, *, render_all: bool, warn: bool) -> Iterator[Plan]:
    assert sessions.config
    session = sessions.steps[name]
    earlier = EarlierResults(sessions.find_usable_outputs(name))
    with ExitStack() as stack:
        with name_step_in_errors(name):
            config = sessions.config.steps[name]
            plan = stack.enter_context(open_plan(session, config, render_all=render_all, warn=warn, earlier=earlier))
        yield plan


def _advise(config: JobConfig, needed_steps: list[str]) -> str:
    """Say how to get a few published texts from the steps that the compared one needs."""
    commands = " and ".join(f"`{command_name('run', step=name, limit=SUGGESTED_ROWS)}`" for name in needed_steps)
    advice = f"Get a few texts with {commands}"
    if len(needed_steps) <= list(config.steps).index(needed_steps[-1]):
        advice += ", after doing the same for any earlier step that it needs"
    if any(config.steps[name].validation.review == REVIEW_REQUIRED for name in needed_steps):
        advice += ", and have an editor approve the drafts"
    return f"{advice}."
