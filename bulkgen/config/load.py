"""Reads a job from its file and its options. Options win."""

import json
import math
import os
import re
import tomllib
from collections.abc import Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any

from bulkgen.config.invocation import invocation_of
from bulkgen.config.parsers import split_reference
from bulkgen.config.settings import CHAT_FIELDS, MAX_COMBINATIONS, PROVIDER_SETTINGS, SETTINGS, JobConfig
from bulkgen.config.tables import TABLE_READERS, as_table, misplaced, price_settings, read_params
from bulkgen.errors import JobError, suggest
from bulkgen.io.cells import plain
from bulkgen.io.globs import MAGIC, split_glob
from bulkgen.io.sources import IN_MEMORY, STDIN, is_rereadable, is_rows
from bulkgen.io.storage import is_remote, require_file
from bulkgen.records import Json
from bulkgen.text import make_json_safe

TABLES = ("limits", *TABLE_READERS)
TOML_ADVICE = 'Text, times ("2h") and model names need straight quotes, and paths need / for \\.'
MAX_JOB_BYTES = 1 << 20


def is_job_file(target: str) -> bool:
    return target.lower().endswith(".toml")


def load_config(target: str, options: Mapping[str, Any], folder: Path = Path()) -> JobConfig:
    """`options` holds keys and limits, and may hold `max_tokens` and the tables. None is unset.

    Relative paths in `target` and `options` start from `folder`.
    """
    rows = options["input"] if is_rows(options.get("input")) else None
    options = options if rows is None else {**options, "input": IN_MEMORY}
    given = {name: value for name, value in options.items() if value is not None}
    forced = read_params(given.pop("params", {}))
    if "max_tokens" in given:
        forced |= read_params({"max_tokens": given.pop("max_tokens")})
    tables = _take_tables(given, folder)
    if name := min(given.keys() - SETTINGS.keys(), default=None):
        raise JobError(f'There is no option "{name}". {_advice_on_option(name)}')
    flags, invocation = _read_settings(given, folder), invocation_of(target, options, folder)
    target = _located(target, folder)
    if "model" in flags:
        forced["model"] = flags.pop("model")

    home = Path(target).parent if is_job_file(target) else folder
    settings: Json = _read_file(Path(target)) if is_job_file(target) else {"input": target}
    settings["rows"] = rows
    _drop_other_provider_settings(settings, flags)
    tables["headers"] = settings.get("headers", {}) | tables.get("headers", {})
    tables |= price_settings(settings.get("prices", {}) | tables.get("prices", {}))
    settings |= flags | tables | {"forced": forced, "folder": str(home)}
    if "input" not in settings:
        raise JobError(f'{target} names no input. Add a line such as: input = "products.parquet"')
    settings["output"] = settings.get("output") or _default_output(target)
    settings.setdefault("journal", default_journal(settings["output"], home))
    require_agreement(config := JobConfig(invocation=invocation).with_settings(**settings))
    return config


def load_paths(target: str, options: Mapping[str, Any], folder: Path = Path()) -> JobConfig:
    """Only where the job's output and journal are, for a job that may be wrong in any other way."""
    keys, path = ("output", "journal"), Path(_located(target, folder))
    home = path.parent if is_job_file(target) else folder
    document = _document_in(path) if is_job_file(target) else {}
    settings = _read_settings({key: document[key] for key in keys if key in document}, home)
    settings |= _read_settings({key: options[key] for key in keys if options.get(key) is not None}, folder)
    output = settings.get("output") or _default_output(_located(target, folder))
    return JobConfig.from_settings(output=output, journal=settings.get("journal") or default_journal(output, home))


def _drop_other_provider_settings(settings: Json, flags: Json) -> None:
    """Remove what the job file set for a provider or an address that the flags replace, so that no key goes astray."""
    if "provider" in flags:
        named = {each.get("provider", "").lower() for each in settings.get("endpoints", ())}
        providers = {settings["provider"].lower()} if "provider" in settings else named
        if "base_url" in settings and "provider" not in settings:
            providers = {""}  # a plain OpenAI-compatible server
        if providers - {flags["provider"].lower()}:
            for name in PROVIDER_SETTINGS:
                settings.pop(name, None)
    if flags.keys() & {"base_url", "provider"}:
        settings |= {"endpoints": (), "headers": {}}


def _take_tables(given: Json, folder: Path) -> Json:
    tables = {name: read(given.pop(name)) for name, read in TABLE_READERS.items() if name in given}
    if "data" in tables:
        tables["data"] = {name: _located(file, folder) for name, file in tables["data"].items()}
    return tables


def _advice_on_option(name: str) -> str:
    if name in CHAT_FIELDS:
        return f'Chat fields go in params, as params={{"{name}": ...}}.'
    if name == "limits":
        return "Give each limit as a keyword of its own, such as rpm=60."
    return suggest(name, [*SETTINGS, "max_tokens", *TABLE_READERS])


def _default_output(target: str) -> str:
    if not is_rereadable(target) or (MAGIC.search(target) if is_remote(target) else split_glob(Path(target))):
        raise JobError(f"{target} gives no name for the output. Set output, as in -o answers.parquet.")
    stem = re.sub(r"(?i)\.(gz|bz2|zst)$", "", target.rstrip("/"))
    return os.path.splitext(stem)[0] + ".out.parquet"  # noqa: PTH122


def default_journal(output: str, folder: Path) -> str:
    """A journal stays local, so a remote output's lies in `folder`, named so that no two outputs share one."""
    if not is_remote(output):
        return f"{output}.journal"
    return str(folder / f"{Path(output).name}.{blake2b(output.encode(), digest_size=4).hexdigest()}.journal")


def _document_in(path: Path) -> Json:
    require_file(path, "job file")
    try:
        if path.stat().st_size > MAX_JOB_BYTES:
            raise JobError(f"{path} is above the limit of {MAX_JOB_BYTES >> 20} MB for a job file.")
        raw = path.read_bytes()
        return tomllib.loads(raw.decode(json.detect_encoding(raw)))
    except UnicodeError:
        raise JobError(f"{path} is not UTF-8 text. Save it with that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        raise JobError(f"{path} is not valid TOML: {error}. {TOML_ADVICE}") from None
    except OSError as error:
        raise JobError(f"{path} cannot be read: {error.strerror}.") from None


def _read_file(path: Path) -> Json:
    document = _document_in(path)
    try:
        limits, tables = as_table(document.pop("limits", {}), "limits"), _take_tables(document, path.parent)
        _require_known(document, limits)
        return _read_settings(document | limits, path.parent) | tables
    except JobError as error:
        raise JobError(f"{path}: {error}") from None


def _require_known(keys: Json, limits: Json) -> None:
    for name, in_limits in (*((name, False) for name in keys), *((name, True) for name in limits)):
        if name in SETTINGS:
            if SETTINGS[name].is_limit != in_limits:
                raise misplaced(name)
        elif name in CHAT_FIELDS:
            raise JobError(f'"{name}" belongs under [params].')
        elif name.lower() in ("api_key", "key"):
            raise JobError("the key comes only from the environment. Name its variable with api_key_env.")
        else:
            raise JobError(f'there is no key "{name}". {suggest(name, [*SETTINGS, *TABLES])}')


def _read_settings(given: Json, folder: Path) -> Json:
    settings = {name: SETTINGS[name].read(name, value) for name, value in given.items()}
    for name in ("system", "prompt", "model", "where"):
        if name in settings:
            settings[name] = plain(make_json_safe(settings[name]))
    if settings.get("output", "").endswith(("/", os.sep)):
        raise JobError(f"output must name a file, such as {settings['output']}answers.parquet.")
    for name in ("input", "output", "journal", "schema"):
        if isinstance(settings.get(name), str):
            settings[name] = _located(settings[name], folder)
    if "check" in settings:
        settings["check"] = _located_function(settings["check"], folder)
    if "tools" in settings:
        settings["tools"] = tuple(_located_function(reference, folder) for reference in settings["tools"])
    return settings


def _located(name: str, folder: Path) -> str:
    if is_remote(name) or name in (STDIN, IN_MEMORY):
        return name
    path = folder / os.path.expanduser(name)  # noqa: PTH111  (pathlib raises for a name like "~$book.xlsx")
    # Tidy "jobs/../out" for messages, unless a link makes that another place.
    return tidy if Path(tidy := os.path.normpath(path)).resolve() == path.resolve() else str(path)


def _located_function(reference: Any, folder: Path) -> Any:
    if callable(reference):
        return reference
    file, name = split_reference(reference)
    return f"{_located(str(file), folder)}:{name}"


# Settings that are each sound, and wrong together.


def require_agreement(config: JobConfig) -> None:
    if config.cluster.workers and not config.cluster.ray:
        raise JobError("workers counts Ray actors. Add --ray auto, or use --concurrency for requests in flight.")
    if config.reading.id and config.reading.group:
        raise JobError("A group's value is its id, so id and group do not go together. Remove id.")
    if config.reading.samples and "sample" in config.reading.each:
        raise JobError('samples makes the column "sample". Give [each] another name.')
    if both := config.prompts.data.keys() & config.reading.dimensions.keys():
        raise JobError(f'"{min(both)}" is both in [data] and in [each]. Rename one of them.')
    combinations = math.prod(len(each) for each in config.reading.dimensions.values() if not isinstance(each, str))
    if combinations > MAX_COMBINATIONS:
        raise JobError(f"[each] and samples make {combinations:,} rows of each row. The limit is {MAX_COMBINATIONS:,}.")
