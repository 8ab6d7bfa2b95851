"""Builds a `JobConfig` from a job file and from options, which take precedence over the file."""

import json
import math
import os
import re
import tomllib
from collections.abc import Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any

from bulkgen.config.invocation import record_invocation
from bulkgen.config.parsers import split_reference
from bulkgen.config.secrets import adapt_route, inherit_key_variable
from bulkgen.config.settings import CHAT_FIELDS, MAX_COMBINATIONS, PROVIDER_SETTINGS, ROUTE_TABLES, SETTINGS, JobConfig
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

TABLES = ("limits", *TABLE_PARSERS)
TOML_HINT = 'Text, times ("2h") and model names need straight quotes, and paths need / for \\.'
MAX_JOB_FILE_BYTES = 1 << 20


def load_config(target: str, options: Mapping[str, Any], folder: Path = Path()) -> JobConfig:
    """Load the job that `target` names, which is either a job file or an input, and apply `options` to it.

    `options` holds keys and limits under their flat names, and may also hold `max_tokens` and tables. An option whose
    value is None is unset. Relative paths in `target` and `options` start from `folder`.
    """
    rows = None
    if is_in_memory_data(options.get("input")):
        rows = options["input"]
        options = {**options, "input": IN_MEMORY_NAME}

    remaining = {name: value for name, value in options.items() if value is not None}
    flag_params = _pop_params(remaining)
    tables = _pop_tables(remaining, folder)
    _check_option_names(remaining)
    overrides = _parse_settings(remaining, folder)
    if "model" in overrides:
        flag_params["model"] = overrides.pop("model")
    invocation = record_invocation(target, options, folder)

    target = _resolve_path(target, folder)
    if is_job_file(target):
        job_folder = Path(target).parent
        settings = _read_job_file(Path(target))
    else:
        job_folder = folder
        settings = {"input": target}

    _drop_other_provider_settings(settings, overrides)
    # Headers and prices are merged by key. Any other table in the options replaces the job file's.
    tables["headers"] = settings.get("headers", {}) | tables.get("headers", {})
    tables |= split_prices(settings.get("prices", {}) | tables.get("prices", {}))
    settings |= overrides | tables | {"rows": rows, "flag_params": flag_params, "folder": str(job_folder)}
    if "judge" in settings:
        settings |= split_judge(settings["judge"])
    settings["redoes_undone"] = overrides.get("on_change") == "redo"
    if "input" not in settings:
        raise JobError(f'{target} names no input. Add a line such as: input = "products.parquet"')
    settings["output"] = settings.get("output") or _default_output(target)
    settings.setdefault("journal", default_journal_path(settings["output"], job_folder))

    config = JobConfig(invocation=invocation).with_settings(**settings)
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
        hint = suggest(name, [*SETTINGS, "max_tokens", *TABLE_PARSERS])
    raise JobError(f'There is no option "{name}". {hint}')


def _read_job_file(path: Path) -> Json:
    """Return the parsed settings and tables of a job file, under their flat names."""
    document = _read_toml(path)
    try:
        limits = parse_table(document.pop("limits", {}), "limits")
        tables = _pop_tables(document, path.parent)
        _check_key_names(document, in_limits=False)
        _check_key_names(limits, in_limits=True)
        return _parse_settings(document | limits, path.parent) | tables
    except JobError as error:
        raise JobError(f"{path}: {error}") from None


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
