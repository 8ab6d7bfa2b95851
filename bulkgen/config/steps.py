"""The rules for a job with steps: where each key and option belongs, and which names and files the steps may have."""

import math
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import combinations
from typing import Any, NamedTuple

from bulkgen.config.inheritance import ADDRESS_SETTINGS
from bulkgen.config.job_files import list_job_files
from bulkgen.config.settings import MAX_COMBINATIONS, PROVIDER_SETTINGS, SETTINGS, JobConfig
from bulkgen.config.tables import RESERVED_VARIABLES
from bulkgen.errors import JobError, RunError, option_name, suggest
from bulkgen.io.storage import is_same_location
from bulkgen.records import Json

# No step may set these. A step's `output` is a file of its own, and does not replace the job's.
JOB_KEYS = (
    "input",
    "id",
    "group",
    "data",
    "fill",
    "publish",
    "notify",
    "prices",
    "budget",
    "token_budget",
    "budget_per",
    "deadline",
    "max_input_age",
)
# These cannot be defaults for all steps.
STEP_KEYS = ("prompt", "messages", "schema", "check", "tools", "images", "each", "samples")
# These options say which job is meant and how its input is read, so `--step` does not narrow them.
WHOLE_JOB_OPTIONS = (*JOB_KEYS, "output", "journal", "encoding", "delimiter", "sheet", "steps")
# Jinja does not read these as the names of variables.
JINJA_WORDS = ("true", "false", "none", "True", "False", "None", "not")


class KeywordSteps(NamedTuple):
    """The option `steps`, with the options that were given together with it.

    Those are defaults for the steps, as the keys at the top of a job file are. Any other option beats a step's keys.
    """

    tables: object
    defaults: Mapping[str, Any]


def split_keyword_steps(options: Mapping[str, Any]) -> Json:
    """Return the options with those that are only defaults for the steps moved into a `KeywordSteps`."""
    # `on_change` stays, because only the command's own "redo" buys undone rows again.
    kept = {*WHOLE_JOB_OPTIONS, *STEP_KEYS, "step", "on_change"}
    defaults = {name: value for name, value in options.items() if name not in kept}
    remaining = {name: value for name, value in options.items() if name in kept}
    return remaining | {"steps": KeywordSteps(options["steps"], defaults)}


def select_options(options: Json, name: str, settings: Json) -> Json:
    """Return the options that hold for the step with this name and these settings.

    A step that `--step` leaves out is still planned, so it takes a model or an address from the options if it has none.
    """
    if options.get("step", name) == name:
        return options
    names = list(WHOLE_JOB_OPTIONS)
    if "model" not in settings and "model" not in settings["params"]:
        names.append("model")
    if not any(settings.get(key) for key in ADDRESS_SETTINGS):
        names += [*ADDRESS_SETTINGS, *PROVIDER_SETTINGS, "headers"]
    return {key: value for key, value in options.items() if key in names}


def path_for_step(path: str, name: str) -> str:
    """Put a step's name before the extension of a path or a URL."""
    stem, extension = os.path.splitext(path)  # noqa: PTH122  (pathlib would mangle a URL)
    return f"{stem}.{name}{extension}"


def name_step(name: str, message: str) -> str:
    """Return the message with the step's name in front, unless it starts with that already."""
    prefix = f"Step {name}: "
    return prefix + message.removeprefix(prefix)


@contextmanager
def name_step_in_errors(name: str) -> Iterator[None]:
    """Add the step's name to the message of an error from the block."""
    try:
        yield
    except (JobError, RunError) as error:
        error.args = (name_step(name, str(error)),)
        raise


def check_step_name(name: object, earlier_names: Collection[str]) -> None:
    if not (isinstance(name, str) and name.isidentifier()):
        raise JobError(f'A step cannot be named "{name}". Use letters, digits and _, and start with a letter.')
    if name in (*RESERVED_VARIABLES, *JINJA_WORDS):
        raise JobError(f'A step cannot be named "{name}", which has another meaning in a template. Rename it.')
    for other in earlier_names:
        if other.casefold() == name.casefold():
            raise JobError(f'The steps "{other}" and "{name}" differ only in case, so their files clash. Rename one.')


def check_step_keys(table: Mapping[str, Any]) -> None:
    """Reject a key of a step that belongs to the whole job. The table has not been parsed yet."""
    limits = table.get("limits")
    for keys in (table, limits if isinstance(limits, Mapping) else {}):
        for key in ("steps", "step", *JOB_KEYS):
            if keys.get(key) is None:
                continue
            if key not in JOB_KEYS:
                raise JobError(f'"{key}" cannot be a key of a step.')
            place = f"to [{key}]"
            if key in SETTINGS:
                place = "to [limits]" if SETTINGS[key].is_limit else "to the top, above any [table]"
            raise JobError(f'"{key}" belongs to the whole job. Move it out of the step, {place}.')


def check_defaults(defaults: Json, step_names: list[str], *, is_file: bool) -> None:
    """Reject a key at the top of a job file that belongs to a step. `is_file` says whether the steps are there too."""
    for key in STEP_KEYS:
        if key not in defaults:
            continue
        example = f"[steps.{step_names[0]}]" if key in SETTINGS else f"[steps.{step_names[0]}.{key}]"
        if key == "messages":
            example = f"[{example}]"
        advice = f"Move it to one, such as {example}." if is_file else "Remove it from the job file."
        raise JobError(f'"{key}" is at the top of the job file, and in a job with steps it belongs to a step. {advice}')


def check_step_options(options: Json, step_names: list[str]) -> None:
    """Reject a `--step` that names no step, and an option that needs `--step` and lacks it."""
    if "step" in options:
        check_selected_step(options["step"], step_names)
    elif step_names and (key := next((key for key in STEP_KEYS if key in options), None)):
        example = option_name("step", step_names[0])
        raise JobError(f"{option_name(key)} belongs to one step. Put it in that step, or name one, as in {example}.")


def check_selected_step(name: object, step_names: list[str]) -> None:
    """Reject a value of `--step` that names none of these steps."""
    if not step_names:
        raise JobError(f"This job has no steps. Leave out {option_name('step')}.")
    if name not in step_names:
        raise JobError(f'There is no step "{name}". {suggest(str(name), step_names)}')


def check_steps_together(job: JobConfig, steps: Mapping[str, JobConfig]) -> None:
    """Reject steps that are valid separately, and whose names, rows or files clash."""
    for name in steps:
        if name in job.prompts.data:
            raise JobError(f'"{name}" is both a step and a table of [data]. Rename one of them.')
    _check_dimensions(steps)
    _check_files(job, steps)


def _check_dimensions(steps: Mapping[str, JobConfig]) -> None:
    owners: dict[str, str] = {}
    row_count = 1
    for name, config in steps.items():
        with name_step_in_errors(name):
            dimensions = config.reading.dimensions
            for column in dimensions:
                source = "[each]" if column in config.reading.each else "samples"
                if column in steps:
                    raise JobError(
                        f'{source} makes the column "{column}", which is the name of a step. Rename the column or the '
                        "step."
                    )
                if column in owners:
                    advice = "choose another name" if source == "[each]" else "use each = { variant = [1, 2] }"
                    raise JobError(
                        f'{source} makes the column "{column}", which the step "{owners[column]}" has already made '
                        f"for all later steps. Remove it, or {advice} to multiply the rows again."
                    )
                owners[column] = name
            # A string is an expression, whose length is known only once a row is read.
            row_count *= math.prod(len(values) for values in dimensions.values() if not isinstance(values, str))
            if row_count > MAX_COMBINATIONS:
                raise JobError(
                    f"[each] and samples make {row_count:,} rows from each input row, counting those of the earlier "
                    f"steps. The limit is {MAX_COMBINATIONS:,}."
                )


def _check_files(job: JobConfig, steps: Mapping[str, JobConfig]) -> None:
    written = [("the whole job's output", job.files.output)]
    for name, config in steps.items():
        written += [(f'the {key} of the step "{name}"', config.get(key)) for key in ("output", "journal")]
    for (first_role, first), (second_role, second) in combinations(written, 2):
        if is_same_location(first, second):
            raise JobError(f"{first} is both {first_role} and {second_role}. Give each a file of its own.")
    read = [path for config in steps.values() for path in list_job_files(config)]
    for role, path in written:
        if any(is_same_location(path, other) for other in read):
            raise JobError(f"{path} is read by the job, so it cannot be {role}. Choose another name.")
