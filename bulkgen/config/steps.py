"""The rules for a job with steps: where each key belongs, what a step inherits, and where its files are.

The functions here take parsed settings under their flat names, as `config/load.py` reads them.
"""

import keyword
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from bulkgen.config.secrets import adapt_route, inherit_key_variable, is_same_server
from bulkgen.config.settings import PROVIDER_SETTINGS, ROUTE_TABLES
from bulkgen.config.tables import RESERVED_VARIABLES
from bulkgen.errors import JobError, option_name, suggest
from bulkgen.records import Json

# No step may set these. A step's `output` is a file of its own, and does not replace the job's.
JOB_KEYS = ("input", "id", "group", "data", "fill", "prices", "budget", "token_budget", "budget_per", "deadline")
# These cannot be defaults for all steps.
STEP_KEYS = ("prompt", "messages", "schema", "check", "tools", "images", "each", "samples")
# These options say where the job's files are and how its input is read, so `--step` does not narrow them.
WHOLE_JOB_OPTIONS = (*JOB_KEYS, "output", "journal", "encoding", "delimiter", "sheet")


@contextmanager
def name_step_in_errors(name: str) -> Iterator[None]:
    """Put the step's name before the message of a JobError that the block raises."""
    prefix = f"Step {name}: "
    try:
        yield
    except JobError as error:
        if not str(error).startswith(prefix):
            error.args = (f"{prefix}{error}",)
        raise


def check_step_name(name: object, earlier_names: list[str]) -> None:
    if not (isinstance(name, str) and name.isidentifier()):
        raise JobError(f'A step cannot be named "{name}". Use letters, digits and _, and start with a letter.')
    if name in RESERVED_VARIABLES or keyword.iskeyword(name):
        raise JobError(f'A step cannot be named "{name}", which has another meaning in a template. Rename it.')
    for other in earlier_names:
        if other.casefold() == name.casefold():
            raise JobError(f'The steps "{other}" and "{name}" differ only in case, and would share a file. Rename one.')


def check_selected_step(name: object, step_names: list[str]) -> None:
    """Reject a value of `--step` that names none of these steps."""
    if not step_names:
        raise JobError(f"This job has no steps. Leave out {option_name('step')}.")
    if name not in step_names:
        raise JobError(f'There is no step "{name}". {suggest(str(name), step_names)}')


def inherit_settings(defaults: Json, own: Json) -> Json:
    """Return the settings of a step that has these keys of its own, in a job that has these defaults."""
    inherited = dict(defaults)
    _drop_other_address(inherited, own)
    settings = inherited | own
    for name in ("params", "headers"):
        settings[name] = inherited.get(name, {}) | own.get(name, {})
    settings["checks"] = _merge_checks(inherited.get("checks", {}), own.get("checks", {}))
    if defaults.get("where") and "where" in own:
        settings["where"] = _join_conditions(defaults["where"], own["where"])
    return settings


def select_options_for_other_step(options: Json, settings: Json) -> Json:
    """Return the options that hold for a step with these settings while `--step` names another.

    Such a step is still planned, so it also takes a model or an address from the options if it has none.
    """
    names = list(WHOLE_JOB_OPTIONS)
    if "model" not in settings and "model" not in settings["params"] and not settings.get("endpoints"):
        names.append("model")
    if not any(settings.get(name) for name in ("provider", "base_url", "endpoints")):
        names += ["provider", *PROVIDER_SETTINGS, "headers", "endpoints"]
    return {name: value for name, value in options.items() if name in names}


def path_for_step(path: str, name: str) -> str:
    """Put a step's name before the extension of a path or a URL."""
    stem, extension = os.path.splitext(path)  # noqa: PTH122  (pathlib would mangle a URL)
    return f"{stem}.{name}{extension}"


def _drop_other_address(inherited: Json, own: Json) -> None:
    """Remove the defaults that are meant for another provider or server than the one that a step names."""
    provider = own.get("provider", "").lower()
    old_url = inherited.get("base_url")
    is_other_provider = bool(provider) and provider != inherited.get("provider", "").lower()
    is_other_server = "base_url" in own and not is_same_server(own["base_url"], old_url)
    if is_other_provider or is_other_server:
        for name in inherited.keys() & ROUTE_TABLES:
            inherited[name] = adapt_route(inherited[name], inherited, own)
    if is_other_provider:
        for name in (*PROVIDER_SETTINGS, "headers", "endpoints"):
            inherited.pop(name, None)
    elif is_other_server:
        inherited["api_key_env"] = inherit_key_variable(inherited, own["base_url"])
        inherited.pop("headers", None)
    if "base_url" in own:
        inherited.pop("endpoints", None)


def _merge_checks(defaults: Mapping[str, Any], own: Mapping[str, Any]) -> Json:
    merged = dict(defaults)
    for name, value in own.items():
        are_tables = isinstance(value, Mapping) and isinstance(defaults.get(name), Mapping)
        merged[name] = _merge_checks(defaults[name], value) if are_tables else value
    return merged


def _join_conditions(*conditions: str) -> str:
    expressions = [condition.strip().removeprefix("{{").removesuffix("}}") for condition in conditions]
    return " and ".join(f"({expression})" for expression in expressions if expression)
