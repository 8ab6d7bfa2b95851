"""Parses a job file, or the options of a command, into one dict of settings and tables under their flat names."""

import json
import os
import tomllib
from collections.abc import Callable, Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any

from bulkgen.config.parsers import split_reference
from bulkgen.config.settings import CHAT_FIELDS, ROUTE_TABLES, SETTINGS, KeyFile
from bulkgen.config.steps import check_step_keys, check_step_name, name_step_in_errors
from bulkgen.config.tables import TABLE_PARSERS, misplaced_key_error, parse_params, parse_table
from bulkgen.config.variables import Unexpanded, try_expand
from bulkgen.errors import JobError, suggest
from bulkgen.io.cells import normalize_value
from bulkgen.io.json_files import MAX_JSON_DEPTH, is_too_deep
from bulkgen.io.sources import IN_MEMORY_NAME, STDIN, is_in_memory_data
from bulkgen.io.storage import is_remote, require_file
from bulkgen.records import Json
from bulkgen.text import make_json_safe

TABLES = ("limits", "steps", *TABLE_PARSERS)
TOML_HINT = 'Put text, times ("2h") and model names in straight quotes, and write / in place of \\ in paths.'
MAX_JOB_FILE_BYTES = 1 << 20


def read_job_file(path: Path) -> Json:
    """Return the parsed settings and tables of a job file. Under "steps" is a dict of the same kind for each step."""
    document = read_toml(path)
    try:
        steps = document.pop("steps", None)
        settings = _parse_section(document, path.parent)
        if steps is not None:
            settings["steps"] = _parse_steps(steps, lambda name, keys: _parse_section(keys, path.parent, name))
        return settings
    except JobError as error:
        raise JobError(f"{path}: {error}") from None


def parse_options(options: Mapping[str, Any], folder: Path) -> Json:
    """Return the parsed settings and tables among the options, apart from `steps` and `step`. None means unset."""
    remaining = {name: value for name, value in options.items() if value is not None and name not in ("steps", "step")}
    tables = {}
    if is_in_memory_data(remaining.get("input")):
        tables["rows"] = remaining["input"]
        remaining["input"] = IN_MEMORY_NAME
    if params := _pop_params(remaining):
        tables["params"] = _expand_model(params)
    tables |= _pop_tables(remaining, folder)
    _check_option_names(remaining)
    return parse_settings(remaining, folder) | tables


def parse_step_options(steps: object, folder: Path) -> dict[str, Json]:
    """Parse the option `steps`. A step's limits may be keywords, or in a table as in a job file."""

    def parse(_: str, keys: Json) -> Json:
        limits = parse_table(keys.pop("limits", None) or {}, "limits")
        return parse_options(limits | keys, folder)

    if not (isinstance(steps, Mapping) and steps and all(isinstance(keys, Mapping) for keys in steps.values())):
        raise JobError('steps must map each name to a dict, as in steps={"describe": {"prompt": "..."}}.')
    return _parse_steps(steps, parse)


def read_toml(path: Path) -> Json:
    require_file(path, "job file")
    try:
        if path.stat().st_size > MAX_JOB_FILE_BYTES:
            raise JobError(f"{path} is above the limit of {MAX_JOB_FILE_BYTES >> 20} MB for a job file.")
        data = path.read_bytes()
        document = tomllib.loads(data.decode(json.detect_encoding(data)))
        if is_too_deep(document):
            raise RecursionError
        return document
    except RecursionError:
        raise JobError(f"{path} is nested more than {MAX_JSON_DEPTH} levels deep. Make it simpler.") from None
    except UnicodeError:
        raise JobError(f"{path} is not UTF-8 text. Save it with that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        raise JobError(f"{path} is not valid TOML: {error}. {TOML_HINT}") from None
    except OSError as error:
        raise JobError(f"{path} cannot be read: {error.strerror}.") from None


def parse_settings(values: Json, folder: Path) -> Json:
    """Parse each setting, expand its variables, and resolve relative paths against `folder`."""
    settings = {name: SETTINGS[name].parse_value(name, value) for name, value in values.items()}
    for name in ("system", "prompt", "where"):
        if name in settings:
            settings[name] = normalize_value(make_json_safe(settings[name]))
    if (output := try_expand(settings.get("output", ""))).endswith(("/", os.sep)):
        raise JobError(f"output must name a file, such as {output}answers.parquet.")
    if "output" in settings:
        settings["literal_output"] = settings["output"]
    for name in ("input", "output", "journal", "schema"):
        if isinstance(settings.get(name), str):
            settings[name] = _expand_path(settings[name], name, folder)
    if "check" in settings:
        settings["check"] = _resolve_reference(settings["check"], "check", folder)
    if "tools" in settings:
        settings["tools"] = tuple(_resolve_reference(reference, "tools", folder) for reference in settings["tools"])
    if "ray" in settings:
        settings["ray"] = try_expand(settings["ray"], "ray")
    return _expand_address(settings, "", folder)


def resolve_job_path(name: str, folder: Path) -> str:
    if is_remote(name) or name in (STDIN, IN_MEMORY_NAME):
        return name
    path = folder / os.path.expanduser(name)  # noqa: PTH111  (pathlib raises for a name like "~$book.xlsx")
    # Messages read better with "out" than with "jobs/../out", but a symbolic link can make them different files.
    normalized = os.path.normpath(path)
    is_same_file = normalized == str(path) or Path(normalized).resolve() == path.resolve()
    return normalized if is_same_file else str(path)


def default_journal_path(output: str, folder: Path) -> str:
    """Return the path of the journal for a job that does not set one.

    A journal is always local. For a remote output it goes in `folder`, with a hash of the URL in its name so that two
    outputs never share a journal.
    """
    if not is_remote(output):
        return f"{output}.journal"
    url_hash = blake2b(output.encode(), digest_size=4).hexdigest()
    return str(folder / f"{Path(output).name}.{url_hash}.journal")


def describe_literal_path(setting: str, path: str) -> str:
    """Return the error message for a setting with a variable, whose unexpanded text names a file that exists."""
    return f"{setting} names a variable, but {path} exists. Write $${{ for each ${{ to keep using it, or move it away."


def _expand_path(text: str, setting: str, folder: Path) -> str:
    """Expand the variables in a path, and resolve it against `folder`."""
    literal = resolve_job_path(text, folder)
    if "${" not in text:
        return literal
    # Version 0.2.0 took such a path literally. To use another file in its place could mean paying for the job again.
    for path in (literal, default_journal_path(literal, folder)):
        if os.path.lexists(path):
            return Unexpanded.because(text, describe_literal_path(setting, path))
    name = try_expand(text, setting)
    return name if isinstance(name, Unexpanded) else resolve_job_path(name, folder)


def _expand_address(table: Json, prefix: str, folder: Path) -> Json:
    """Expand the model, URL and key file of the job, an endpoint or a route. Errors put `prefix` before a key."""
    expanded = _expand_model(table, prefix)
    if "base_url" in table:
        expanded["base_url"] = try_expand(table["base_url"], f"{prefix}base_url")
    if "api_key_file" in table:
        if "api_key_env" in table:
            raise JobError(f"{prefix}api_key_env and api_key_file both say where the key is. Remove one.")
        expanded["api_key_env"] = KeyFile(_expand_path(expanded.pop("api_key_file"), f"{prefix}api_key_file", folder))
    return expanded


def _expand_model(table: Json, prefix: str = "") -> Json:
    """Return a copy of the table in which its model, if it names one, is expanded."""
    if not isinstance(table.get("model"), str):
        return dict(table)
    model = try_expand(table["model"], f"{prefix}model")
    return table | {"model": model if isinstance(model, Unexpanded) else normalize_value(make_json_safe(model))}


def _parse_steps(tables: object, parse: Callable[[str, Json], Json]) -> dict[str, Json]:
    if not (isinstance(tables, Mapping) and tables):
        raise JobError("each step needs a line of its own with its name, such as [steps.describe].")
    steps: dict[str, Json] = {}
    for name, table in tables.items():
        check_step_name(name, steps)
        if not isinstance(table, Mapping):
            raise JobError(f'"{name}" is directly under [steps]. Put it under a step, such as [steps.describe].')
        with name_step_in_errors(name):
            check_step_keys(table)
            steps[name] = parse(name, dict(table))
    return steps


def _parse_section(section: Json, folder: Path, step: str | None = None) -> Json:
    """Parse the top of a job file, or the step of this name."""
    limits = parse_table(section.pop("limits", {}), "limits")
    tables = _pop_tables(section, folder)
    _check_key_names(section, step, in_limits=False)
    _check_key_names(limits, step, in_limits=True)
    return parse_settings(section | limits, folder) | tables


def _check_key_names(section: Json, step: str | None, *, in_limits: bool) -> None:
    """Reject a key of a job file that is unknown, or that belongs in another section."""
    for name in section:
        if name in SETTINGS:
            if SETTINGS[name].is_limit != in_limits:
                raise misplaced_key_error(name, step)
        elif name in CHAT_FIELDS:
            table = f"steps.{step}.params" if step else "params"
            raise JobError(f'"{name}" belongs under [{table}].')
        elif name.lower() in ("api_key", "key"):
            raise JobError(
                "the API key cannot be in the job file. Put it in an environment variable and name that with "
                "api_key_env, or put it in a file and name that with api_key_file."
            )
        else:
            raise JobError(f'there is no key "{name}". {suggest(name, [*SETTINGS, *TABLES])}')


def _pop_params(options: Json) -> Json:
    """Remove `params` and `max_tokens` from the options, and return them as chat fields."""
    params = parse_params(options.pop("params", {}))
    if "max_tokens" in options:
        params |= parse_params({"max_tokens": options.pop("max_tokens")})
    return params


def _pop_tables(values: Json, folder: Path) -> Json:
    """Remove the tables from `values`, and return them parsed."""
    tables = {name: parse(values.pop(name)) for name, parse in TABLE_PARSERS.items() if name in values}
    for table in tables.keys() & {"data", "publish"}:
        tables[table] = {name: _expand_path(file, f"[{table}] {name}", folder) for name, file in tables[table].items()}
    for table in tables.keys() & ROUTE_TABLES:
        tables[table] = _expand_address(tables[table], f"[{table}] ", folder)
    if "endpoints" in tables:
        tables["endpoints"] = tuple(
            _expand_address(endpoint, f"Endpoint {endpoint['name']}: ", folder) for endpoint in tables["endpoints"]
        )
    if "params" in tables:
        tables["params"] = _expand_model(tables["params"])
    return tables


def _check_option_names(options: Json) -> None:
    unknown = options.keys() - SETTINGS.keys()
    if not unknown:
        return
    name = min(unknown)
    if name in CHAT_FIELDS:
        hint = f'Chat fields go in params, as params={{"{name}": ...}}.'
    elif name == "limits":
        hint = "Give each limit as a keyword of its own, such as rpm=60."
    else:
        hint = suggest(name, [*SETTINGS, "max_tokens", "steps", "step", *TABLE_PARSERS])
    raise JobError(f'There is no option "{name}". {hint}')


def _resolve_reference(reference: Any, setting: str, folder: Path) -> Any:
    """Resolve the path in a FILE:FUNCTION reference. Return a function as it is."""
    if callable(reference):
        return reference
    expanded = try_expand(reference, setting)
    if isinstance(expanded, Unexpanded):
        return expanded
    file, name = split_reference(expanded)
    return f"{resolve_job_path(str(file), folder)}:{name}"
