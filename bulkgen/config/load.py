"""Builds a `JobConfig` from a job file and from options, which take precedence over the file."""

import json
import math
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from bulkgen.config.invocation import record_invocation
from bulkgen.config.parsers import split_reference
from bulkgen.config.secrets import adapt_route, inherit_key_variable
from bulkgen.config.settings import (
    CHAT_FIELDS,
    MAX_COMBINATIONS,
    PROVIDER_SETTINGS,
    ROUTE_TABLES,
    SETTINGS,
    EarlierStep,
    JobConfig,
    StepConfig,
)
from bulkgen.config.steps import (
    JOB_KEYS,
    STEP_KEYS,
    WHOLE_JOB_OPTIONS,
    check_selected_step,
    check_step_name,
    inherit_settings,
    name_step_in_errors,
    path_for_step,
    select_options_for_other_step,
)
from bulkgen.config.tables import (
    TABLE_PARSERS,
    misplaced_key_error,
    parse_params,
    parse_table,
    split_judge,
    split_prices,
)
from bulkgen.errors import JobError, option_name, suggest
from bulkgen.io.cells import normalize_value
from bulkgen.io.globs import WILDCARD, split_glob
from bulkgen.io.json_files import MAX_JSON_DEPTH, is_too_deep
from bulkgen.io.sources import IN_MEMORY_NAME, STDIN, is_in_memory_data, is_rereadable
from bulkgen.io.storage import is_remote, require_file
from bulkgen.records import Json
from bulkgen.text import make_json_safe

TABLES = ("limits", "steps", *TABLE_PARSERS)
TOML_HINT = 'Text, times ("2h") and model names need straight quotes, and paths need / for \\.'
MAX_JOB_FILE_BYTES = 1 << 20


class KeywordSteps(NamedTuple):
    """The option `steps`, with the options that were given together with it.

    Those are defaults for the steps, as the keys at the top of a job file are. Any other option beats a step's keys.
    """

    tables: object
    defaults: Mapping[str, Any]


class _JobSource(NamedTuple):
    target: str
    # Relative paths in the target and the options start from here.
    working_folder: Path
    job_folder: Path


def load_config(target: str, options: Mapping[str, Any], folder: Path = Path()) -> JobConfig:
    """Load the job that `target` names, which is either a job file or an input, and apply `options` to it.

    `options` holds keys and limits under their flat names, and may also hold `max_tokens` and tables. An option whose
    value is None is unset. Relative paths in `target` and `options` start from `folder`.
    """
    options = {name: value for name, value in options.items() if value is not None}
    flags = _parse_options(options, folder)
    path = _resolve_path(target, folder)
    if is_job_file(path):
        job = _JobSource(target, folder, Path(path).parent)
        settings = _read_job_file(Path(path))
    else:
        job = _JobSource(target, folder, folder)
        settings = {"input": path}
    if "steps" in settings or "steps" in options:
        return _load_steps(job, settings, options)
    if "step" in options:
        check_selected_step(options["step"], [])
    config = _build_config(job, settings, flags, options)
    _check_conflicts(config)
    return config


def load_paths(target: str, options: Mapping[str, Any], folder: Path = Path()) -> JobConfig:
    """Load only the paths of the output and the journal, which works even if the rest of the job is invalid."""
    keys = ("output", "journal")
    path = _resolve_path(target, folder)
    job_folder = folder
    settings: Json = {}
    if is_job_file(target):
        job_folder = Path(path).parent
        document = _read_toml(Path(path))
        settings = _parse_settings({key: document[key] for key in keys if key in document}, job_folder)
    settings |= _parse_settings({key: options[key] for key in keys if options.get(key) is not None}, folder)
    output = settings.get("output") or _default_output(path)
    journal = settings.get("journal") or default_journal_path(output, job_folder)
    return JobConfig.from_settings(output=output, journal=journal)


def is_job_file(target: str) -> bool:
    return target.lower().endswith(".toml")


def default_journal_path(output: str, folder: Path) -> str:
    """Return the path of the journal for a job that does not set one.

    A journal is always local. For a remote output it goes in `folder`, with a hash of the URL in its name so that two
    outputs never share a journal.
    """
    if not is_remote(output):
        return f"{output}.journal"
    url_hash = blake2b(output.encode(), digest_size=4).hexdigest()
    return str(folder / f"{Path(output).name}.{url_hash}.journal")


def _build_config(job: _JobSource, file_settings: Json, flags: Json, options: Mapping[str, Any]) -> JobConfig:
    """Apply `flags`, which are the parsed form of `options`, to the settings of a job or a step."""
    settings = dict(file_settings)
    overrides = dict(flags)
    flag_params = dict(overrides.pop("params", {}))
    if "model" in overrides:
        flag_params["model"] = overrides.pop("model")
    _drop_other_provider_settings(settings, overrides)
    # Headers and prices are merged by key. Any other table in the options replaces the job file's.
    overrides["headers"] = settings.get("headers", {}) | overrides.get("headers", {})
    overrides |= split_prices(settings.get("prices", {}) | overrides.get("prices", {}))
    settings |= overrides | {"flag_params": flag_params, "folder": str(job.job_folder)}
    if "judge" in settings:
        settings |= split_judge(settings["judge"])
    settings["redoes_undone"] = overrides.get("on_change") == "redo"
    target = _resolve_path(job.target, job.working_folder)
    if "input" not in settings:
        raise JobError(f'{target} names no input. Add a line such as: input = "products.parquet"')
    settings["output"] = settings.get("output") or _default_output(target)
    settings.setdefault("journal", default_journal_path(settings["output"], job.job_folder))
    if "rows" in settings:
        options = {**options, "input": IN_MEMORY_NAME}
    invocation = record_invocation(job.target, options, job.working_folder)
    return JobConfig(invocation=invocation).with_settings(**settings)


def _load_steps(job: _JobSource, file_settings: Json, options: Json) -> JobConfig:
    """Load a job with steps, and an ordinary config for each step."""
    defaults = dict(file_settings)
    steps = defaults.pop("steps", {})
    options = dict(options)
    if "steps" in options:
        keyword = options.pop("steps")
        if not isinstance(keyword, KeywordSteps):
            keyword, options = split_keyword_steps(keyword, options)
        steps = _parse_steps(keyword.tables, lambda table: _parse_step_keywords(table, job.working_folder))
        defaults = inherit_settings(defaults, _parse_options(keyword.defaults, job.working_folder))
    if misplaced := [name for name in STEP_KEYS if name in defaults]:
        raise JobError(
            f'"{misplaced[0]}" belongs to a step, in a job with steps. Move it to [steps.{next(iter(steps))}].'
        )
    selected = options.get("step")
    if selected is not None:
        check_selected_step(selected, list(steps))
    elif misplaced := [name for name in STEP_KEYS if name in options]:
        example = option_name("step", next(iter(steps)))
        raise JobError(f"{option_name(misplaced[0])} belongs to one step. Name the step, as in {example}.")

    flags = _parse_options(options, job.working_folder)
    whole = _build_config(job, defaults, {name: flags[name] for name in flags if name not in STEP_KEYS}, options)
    has_journal = "journal" in defaults or "journal" in flags
    configs: dict[str, JobConfig] = {}
    for name, own in steps.items():
        settings = inherit_settings(defaults, own)
        step_options = options if selected in (None, name) else select_options_for_other_step(options, settings)
        step_flags = {key: flags[key] for key in flags if key in step_options or key == "rows"}
        if step_options is options:
            step_flags = dict(flags)
        step_flags["output"] = own.get("output") or path_for_step(whole.files.output, name)
        if "journal" in flags or (has_journal and "journal" not in own):
            step_flags["journal"] = path_for_step(whole.files.journal, name)
        earlier = tuple(
            EarlierStep(key, other.files.output, other.reading.dimensions, other.validation.schema)
            for key, other in configs.items()
        )
        with name_step_in_errors(name):
            config = _build_config(job, settings, step_flags, step_options)
            _check_conflicts(config)
        configs[name] = replace(config, step=StepConfig(name, earlier, tuple(steps)[len(earlier) + 1 :]))

    connections = (whole.connection, *(config.connection for config in configs.values()))
    configs = {name: config.with_settings(step_connections=connections) for name, config in configs.items()}
    return replace(whole.with_settings(step_connections=connections), steps=configs, selected_step=selected)


def split_keyword_steps(tables: object, options: Mapping[str, Any]) -> tuple[KeywordSteps, Json]:
    """Split the options that were given together with `steps` into the steps' defaults and the remaining options."""
    names = {*WHOLE_JOB_OPTIONS, "step", *(STEP_KEYS if options.get("step") else ())}
    defaults = {name: value for name, value in options.items() if name not in (*names, "steps") and value is not None}
    return KeywordSteps(tables, defaults), {name: value for name, value in options.items() if name in names}


def _parse_steps(tables: object, parse: Callable[[Json], Json]) -> dict[str, Json]:
    if not (isinstance(tables, Mapping) and tables):
        raise JobError("steps must have a table for each step, under a line such as [steps.describe].")
    steps: dict[str, Json] = {}
    for name, table in tables.items():
        check_step_name(name, list(steps))
        keys = parse_table(table, f"steps.{name}")
        with name_step_in_errors(name):
            if "steps" in keys or "step" in keys:
                raise JobError("a step cannot have steps of its own.")
            steps[name] = parse(keys)
            if misplaced := [key for key in JOB_KEYS if key in steps[name]]:
                raise JobError(f'"{misplaced[0]}" belongs to the whole job. Move it out of the step.')
    return steps


def _parse_step_keywords(table: Json, folder: Path) -> Json:
    """Parse a step that is given from Python. Its limits may be keywords, or in a table as in a job file."""
    limits = parse_table(table.pop("limits", None) or {}, "limits")
    return _parse_options({name: value for name, value in (limits | table).items() if value is not None}, folder)


def _parse_options(options: Mapping[str, Any], folder: Path) -> Json:
    """Return the parsed settings and tables among the options, under their flat names."""
    remaining = {name: value for name, value in options.items() if name not in ("steps", "step")}
    tables = {}
    if is_in_memory_data(remaining.get("input")):
        tables["rows"] = remaining["input"]
        remaining["input"] = IN_MEMORY_NAME
    if params := _pop_params(remaining):
        tables["params"] = params
    tables |= _pop_tables(remaining, folder)
    _check_option_names(remaining)
    return _parse_settings(remaining, folder) | tables


def _default_output(target: str) -> str:
    is_glob = WILDCARD.search(target) if is_remote(target) else split_glob(Path(target))
    if is_glob or not is_rereadable(target):
        example = option_name("output", "answers.parquet")
        raise JobError(f"{target} gives no name for the output. Set output, as in {example}.")
    uncompressed = re.sub(r"(?i)\.(gz|bz2|zst)$", "", target.rstrip("/"))
    return os.path.splitext(uncompressed)[0] + ".out.parquet"  # noqa: PTH122  (pathlib would mangle a URL)


def _pop_params(options: Json) -> Json:
    """Remove `params` and `max_tokens` from the options, and return them as chat fields."""
    params = parse_params(options.pop("params", {}))
    if "max_tokens" in options:
        params |= parse_params({"max_tokens": options.pop("max_tokens")})
    return params


def _pop_tables(values: Json, folder: Path) -> Json:
    """Remove the tables from `values`, and return them parsed."""
    tables = {name: parse(values.pop(name)) for name, parse in TABLE_PARSERS.items() if name in values}
    if "data" in tables:
        tables["data"] = {name: _resolve_path(file, folder) for name, file in tables["data"].items()}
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


def _read_job_file(path: Path) -> Json:
    """Return the parsed settings and tables of a job file, under their flat names."""
    document = _read_toml(path)
    try:
        steps = document.pop("steps", None)
        settings = _parse_section(document, path.parent)
        if steps is not None:
            settings["steps"] = _parse_steps(steps, lambda table: _parse_section(table, path.parent))
        return settings
    except JobError as error:
        raise JobError(f"{path}: {error}") from None


def _parse_section(section: Json, folder: Path) -> Json:
    """Parse the top of a job file, or one of its steps."""
    limits = parse_table(section.pop("limits", {}), "limits")
    tables = _pop_tables(section, folder)
    _check_key_names(section, in_limits=False)
    _check_key_names(limits, in_limits=True)
    return _parse_settings(section | limits, folder) | tables


def _read_toml(path: Path) -> Json:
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


def _check_key_names(section: Json, *, in_limits: bool) -> None:
    """Reject a key of a job file that is unknown, or that belongs in another section."""
    for name in section:
        if name in SETTINGS:
            if SETTINGS[name].is_limit != in_limits:
                raise misplaced_key_error(name)
        elif name in CHAT_FIELDS:
            raise JobError(f'"{name}" belongs under [params].')
        elif name.lower() in ("api_key", "key"):
            raise JobError("the key comes only from the environment. Name its variable with api_key_env.")
        else:
            raise JobError(f'there is no key "{name}". {suggest(name, [*SETTINGS, *TABLES])}')


def _parse_settings(values: Json, folder: Path) -> Json:
    """Parse each setting, and resolve relative paths against `folder`."""
    settings = {name: SETTINGS[name].parse_value(name, value) for name, value in values.items()}
    for name in ("system", "prompt", "model", "where"):
        if name in settings:
            settings[name] = normalize_value(make_json_safe(settings[name]))
    if settings.get("output", "").endswith(("/", os.sep)):
        raise JobError(f"output must name a file, such as {settings['output']}answers.parquet.")
    for name in ("input", "output", "journal", "schema"):
        if isinstance(settings.get(name), str):
            settings[name] = _resolve_path(settings[name], folder)
    if "check" in settings:
        settings["check"] = _resolve_reference(settings["check"], folder)
    if "tools" in settings:
        settings["tools"] = tuple(_resolve_reference(reference, folder) for reference in settings["tools"])
    return settings


def _resolve_path(name: str, folder: Path) -> str:
    if is_remote(name) or name in (STDIN, IN_MEMORY_NAME):
        return name
    path = folder / os.path.expanduser(name)  # noqa: PTH111  (pathlib raises for a name like "~$book.xlsx")
    # Messages read better with "out" than with "jobs/../out", but a symbolic link can make them different files.
    normalized = os.path.normpath(path)
    return normalized if Path(normalized).resolve() == path.resolve() else str(path)


def _resolve_reference(reference: Any, folder: Path) -> Any:
    """Resolve the path in a FILE:FUNCTION reference. Return a function as it is."""
    if callable(reference):
        return reference
    file, name = split_reference(reference)
    return f"{_resolve_path(str(file), folder)}:{name}"


def _drop_other_provider_settings(settings: Json, overrides: Json) -> None:
    """Remove what the job file set for a provider or a URL that the options replace.

    Otherwise a key or a header could be sent to a server that it was not meant for.
    """
    if "provider" in overrides or "base_url" in overrides:
        for name in settings.keys() & ROUTE_TABLES:
            settings[name] = adapt_route(settings[name], settings, overrides)
    if "provider" in overrides and _configured_providers(settings) - {overrides["provider"].lower()}:
        for name in PROVIDER_SETTINGS:
            settings.pop(name, None)
    if "provider" in overrides or "base_url" in overrides:
        new_url = overrides.get("base_url") or settings.get("base_url")
        settings["api_key_env"] = inherit_key_variable(settings, new_url)
        settings["endpoints"] = ()
        settings["headers"] = {}


def _configured_providers(settings: Json) -> set[str]:
    """Return the providers that a job file is written for. The empty name is a plain OpenAI-compatible server."""
    if "provider" in settings:
        return {settings["provider"].lower()}
    if "base_url" in settings:
        return {""}
    return {endpoint.get("provider", "").lower() for endpoint in settings.get("endpoints", ())}


def _check_conflicts(config: JobConfig) -> None:
    """Reject settings that are valid separately but not together."""
    reading = config.reading
    if config.cluster.workers and not config.cluster.ray:
        raise JobError(
            f"workers counts Ray actors. Add {option_name('ray', 'auto')}, "
            f"or use {option_name('concurrency')} for requests in flight."
        )
    if reading.id and reading.group:
        raise JobError("A group's value is its id, so id and group do not go together. Remove id.")
    if reading.samples and "sample" in reading.each:
        raise JobError('samples makes the column "sample". Give [each] another name.')
    if duplicates := config.prompts.data.keys() & reading.dimensions.keys():
        raise JobError(f'"{min(duplicates)}" is both in [data] and in [each]. Rename one of them.')
    # A string is an expression, whose length is known only once a row is read.
    combinations = math.prod(len(values) for values in reading.dimensions.values() if not isinstance(values, str))
    if combinations > MAX_COMBINATIONS:
        raise JobError(f"[each] and samples make {combinations:,} rows of each row. The limit is {MAX_COMBINATIONS:,}.")
