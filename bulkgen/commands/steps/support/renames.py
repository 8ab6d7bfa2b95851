"""Notice a step that has been renamed. Its output is named after it, and the later steps know it by its name."""

import re
from collections.abc import Iterable

from bulkgen.commands.steps.support.former import FormerStep, find_former_steps
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError, command_name, option_name
from bulkgen.output.parquet import read_joined_manifest
from bulkgen.plan.guard import ALWAYS_ALLOWED_CHANGES
from bulkgen.text import format_count, to_json_text


def check_for_renames(sessions: StepSessions, config: JobConfig) -> str | None:
    """Warn if a step has gone and another is new. Return a refusal instead if that would buy many answers again."""
    former_steps = find_former_steps(sessions)
    if not former_steps:
        return None
    observer = sessions.context.observer
    for step in former_steps:
        if step.in_batches:
            observer.warn(
                f"{step.output} no longer belongs to a step, but has {format_count(step.in_batches, 'request')} in "
                "open batches, which the provider will still bill. Put its step back, and use "
                f"`{command_name('run')}` to collect them or `{command_name('cancel')}` to end them."
            )
    new_names = [
        name for name, session in sessions.steps.items() if not session.journal.state().last_run.request_template
    ]
    joined = read_joined_manifest(sessions.output_path)
    all_names = {*sessions.steps, *(step.name for step in former_steps)}
    all_names.update(step.name for step in (joined.steps if joined else ()))
    refusals = []
    unmatched = []
    for step in former_steps:
        requests = step.totals.requests + step.in_batches
        # A step that keeps its name has been given another output on purpose.
        if step.name in sessions.steps or not requests:
            continue
        name = next((name for name in new_names if _has_same_prompt(config.steps[name], step, all_names)), None)
        if name is None:
            unmatched.append(step)
            continue
        new_names.remove(name)
        if requests > ALWAYS_ALLOWED_CHANGES and config.steps[name].reruns.on_change != "redo":
            refusals.append(_describe_rename(step, name))
        else:
            observer.warn(_describe_rename(step, name))
    for step, name in zip(unmatched, new_names, strict=False):
        observer.warn(_describe_rename(step, name))
    return f"{' '.join(refusals)} To buy them again, pass {option_name('on_change', 'redo')}." if refusals else None


def require_linked_steps(sessions: StepSessions) -> None:
    """Raise JobError if a withdrawal could miss a later step, which no run has linked to the steps as they are now."""
    earlier: list[str] = []
    for name, session in sessions.steps.items():
        if session.manifest is None:
            continue
        last_run = session.manifest.last_run
        was_chained_job = last_run.upstream is not None and not last_run.earlier_steps
        known = {step.name for step in last_run.earlier_steps}
        may_be_renamed = not known.issuperset(earlier) and not set(earlier).issuperset(last_run.needed_steps)
        if earlier and (was_chained_job or may_be_renamed):
            raise JobError(
                f"The steps have changed since {name} was last run, so a withdrawal might not reach its texts. Run the "
                f"job first, and then repeat this command. With {option_name('limit', 0)}, the run sends nothing."
            )
        earlier.append(name)


def _describe_rename(step: FormerStep, new_name: str) -> str:
    return (
        f"The step {step.name} is gone, and {new_name} is new. If it was only renamed, keep its answers by setting "
        f"that step's output to {step.output}."
    )


def _has_same_prompt(config: JobConfig, former: FormerStep, step_names: Iterable[str]) -> bool:
    """Compare prompts apart from the names of steps in them, because several steps may be renamed together."""
    if former.template is None:
        return False
    names = re.compile(rf"\b(?:{'|'.join(step_names)})\b")
    old, new = (
        names.sub("", to_json_text([source.prompt, source.messages])) for source in (former.template, config.prompts)
    )
    return old == new
