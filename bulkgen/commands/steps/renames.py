"""Notice a step that has been renamed. Its output is named after it, so its answers would be bought again."""

from bulkgen.commands.steps.session import StepSessions
from bulkgen.config.settings import JobConfig
from bulkgen.errors import option_name
from bulkgen.io.storage import get_storage, is_same_location
from bulkgen.output.locations import resolve_against_output
from bulkgen.output.parquet import read_joined_manifest, read_manifest
from bulkgen.plan.guard import ALWAYS_ALLOWED_CHANGES
from bulkgen.records import Manifest


def check_for_renames(sessions: StepSessions, config: JobConfig) -> str | None:
    """Warn if a step has gone and another is new. Return a refusal instead if that would buy many answers again."""
    new_names = [
        name for name, session in sessions.steps.items() if not session.journal.state().last_run.request_template
    ]
    joined = read_joined_manifest(sessions.output_path) if new_names else None
    for step in joined.steps if joined else ():
        output = resolve_against_output(sessions.files.output, step.output)
        is_in_use = any(is_same_location(output, session.files.output) for session in sessions.steps.values())
        # A step that keeps its name has been given another output on purpose.
        if is_in_use or step.name in sessions.steps:
            continue
        with get_storage(output).fetch(sessions.context.interrupts.raise_if_interrupted) as path:
            manifest = read_manifest(path)
        if manifest is None or not manifest.totals.requests:
            continue
        same_prompt = [name for name in new_names if _has_same_prompt(config.steps[name], manifest)]
        name = (same_prompt or new_names)[0]
        message = (
            f"The step {step.name} is gone, and {name} is new. If it was only renamed, keep its answers by setting "
            f"that step's output to {output}."
        )
        is_costly = same_prompt and manifest.totals.requests > ALWAYS_ALLOWED_CHANGES
        if is_costly and config.steps[name].reruns.on_change != "redo":
            return f"{message} To buy them again, pass {option_name('on_change', 'redo')}."
        sessions.context.observer.warn(message)
    return None


def _has_same_prompt(config: JobConfig, manifest: Manifest) -> bool:
    template = manifest.request_templates.get(manifest.last_run.request_template or "")
    prompts = config.prompts
    return template is not None and (template.prompt, template.messages) == (prompts.prompt, list(prompts.messages))
