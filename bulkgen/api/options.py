"""The keyword options of a job, and the arguments of its methods.

The typed dicts exist for editors and type checkers. A test keeps them in line with the job's settings.
"""

# The annotations stay as they are written, so that `describe_options` can show them.
from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any, Literal, Protocol, TypedDict

from bulkgen.config.secrets import adapt_route, inherit_key_variable
from bulkgen.config.settings import KEY_SETTINGS, MAX_TOKENS_FIELDS, PROVIDER_SETTINGS, ROUTE_TABLES, SETTINGS
from bulkgen.config.steps import split_keyword_steps
from bulkgen.config.variables import Unexpanded, escape, try_expand
from bulkgen.errors import JobError, option_name, suggest
from bulkgen.io.sources import STDIN, is_in_memory_data
from bulkgen.io.storage import is_remote
from bulkgen.text import shorten

# A call adds to these tables key by key. It replaces any other option whole.
MERGED_TABLES = ("params", "headers", "prices")
# These are meant for one address, so a call that names another address does not inherit them.
ADDRESS_OPTIONS = ("headers", "endpoints")
SECRET_OPTIONS = ("base_url", *ADDRESS_OPTIONS, *ROUTE_TABLES, "steps", "notify")
PATH_OPTIONS = ("input", "output", "journal", "schema", "check", "tools", "api_key_file")
MAX_REPR_LENGTH = 80
# The settings have their own help, which the command line shows too.
TABLE_HELP = {
    "max_tokens": "Longest answer.",
    "params": "Chat fields, such as temperature.",
    "prices": "USD per million tokens, by model.",
    "messages": "Messages that come before the prompt, each with a role and a content template.",
    "data": "Files of rows that templates can read, by name.",
    "each": "Lists that multiply each row, by name.",
    "fill": "Templates of the cells that `fill` writes, by heading.",
    "publish": "A folder of decisions that a run applies first, and the fill, review, export and report it writes.",
    "notify": "The URLs on_success and on_failure, one of which is told how a run ended.",
    "headers": "HTTP headers to send with each request.",
    "endpoints": "Several addresses or keys to spread the requests over.",
    "checks": "Rules that each answer must meet, such as numbers or max_length. A nested dict has a field's rules.",
    "judge": "A model that reads each answer: its criteria, and optionally its model, params and address.",
    "escalate": "A second model for the rows that the first cannot do: its model, and optionally when and params.",
    "steps": "The options of each step, by name and in order. The options beside it are defaults for the steps.",
    "step": "Narrow the call to this step.",
}


class ArrowStream(Protocol):
    """A table of pandas, Polars, DuckDB or pyarrow."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


PathName = str | os.PathLike[str]
Rows = Sequence[Mapping[str, Any]] | ArrowStream
# A duration is a number of seconds, or text such as "2h".
Duration = float | str
# A time is a date or a datetime, or text that gives one of those or an age such as "24h".
Time = date | str


class CommonOptions(TypedDict, total=False):
    """Every option except `model` and `pack`, which `compare` takes as lists."""

    input: PathName | Rows | None
    output: PathName | None
    id: str | None
    provider: str | None
    base_url: str | None
    api_key_env: str | None
    api_key_file: PathName | None
    system: str | None
    prompt: str | None
    stream: bool | None
    where: str | None
    allow_truncated: bool | None
    allow_fallback: bool | None
    on_change: Literal["stop", "redo", "keep"] | None
    encoding: str | None
    delimiter: str | None
    sheet: str | None
    journal: PathName | None
    tools: Sequence[str | Callable[..., Any]] | None
    schema: PathName | Mapping[str, Any] | type | None
    check: str | Callable[..., Any] | None
    images: Sequence[str] | None
    group: str | None
    samples: int | None
    dedupe: bool | None
    review: Literal["optional", "flagged", "required"] | None
    api: Literal["chat", "messages"] | None
    batch: bool | None
    prompt_cache: bool | None
    ray: str | None
    workers: int | None
    rpm: float | None
    tpm: float | None
    concurrency: int | None
    attempts: int | None
    timeout: Duration | None
    patience: Duration | None
    deadline: Duration | None
    grace: Duration | None
    budget: float | None
    token_budget: int | None
    budget_per: Literal["run", "day", "month"] | None
    billing_source: str | None
    limit: int | None
    max_failed: int | str | None
    max_changed: int | str | None
    turns: int | None
    tool_timeout: Duration | None
    repairs: int | None
    wait: Duration | None
    due: Duration | None
    poll: Duration | None
    batch_rows: int | None
    max_input_age: Duration | None
    publish_every: Duration | None
    lease: Duration | None
    max_tokens: int | None
    params: Mapping[str, Any] | None
    prices: Mapping[str, Mapping[str, float]] | None
    messages: Sequence[Mapping[str, str]] | None
    data: Mapping[str, PathName] | None
    each: Mapping[str, Any] | None
    fill: Mapping[str, str] | None
    publish: Mapping[str, PathName | None] | None
    notify: Mapping[str, str | None] | None
    headers: Mapping[str, str] | None
    endpoints: Sequence[Mapping[str, Any]] | None
    checks: Mapping[str, Any] | None
    judge: Mapping[str, Any] | None
    escalate: Mapping[str, Any] | None
    steps: Mapping[str, Mapping[str, Any]] | None
    step: str | None


class Options(CommonOptions, total=False):
    """The options of a job. None leaves an option unset."""

    model: str | None
    pack: int | None


def describe_options() -> list[str]:
    """Return lines that give the type and the meaning of each option, for the docstring of `Job`."""
    lines = []
    for name, annotation in sorted(Options.__annotations__.items()):
        type_name = annotation.__forward_arg__.removesuffix(" | None")
        meaning = SETTINGS[name].help if name in SETTINGS else TABLE_HELP[name]
        lines += [f"{name} : {type_name}", f"    {meaning}"]
    return lines


def format_option(name: str, value: object) -> str:
    """Format an option for the repr of a job, leaving out secrets and long values."""
    # An unknown option may be a key that was passed by mistake.
    if name in SECRET_OPTIONS or name not in Options.__annotations__:
        return f"{name}=<hidden>"
    if name == "input" and is_in_memory_data(value):
        return f"{name}=<{type(value).__name__}>"
    return f"{name}={shorten(_format_value(value), MAX_REPR_LENGTH)}"


def merge_options(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Combine the options of a job's constructor with those of one call, which take precedence."""
    if defaults.get("steps") is not None and "steps" not in overrides:
        defaults = split_keyword_steps(defaults)
    inherited = dict(defaults)
    for name in _superseded_options(defaults, overrides):
        inherited.pop(name, None)
    if "base_url" in overrides and inherited.keys() & KEY_SETTINGS:
        key_source = inherit_key_variable(defaults, overrides["base_url"])
        if not key_source or key_source != inherited.get("api_key_file"):
            inherited |= {"api_key_env": key_source, "api_key_file": None}
    if "provider" in overrides or "base_url" in overrides:
        for name in ROUTE_TABLES:
            if isinstance(inherited.get(name), Mapping):
                inherited[name] = adapt_route(inherited[name], defaults, overrides)
    merged = inherited | dict(overrides)
    for name in MERGED_TABLES:
        if isinstance(inherited.get(name), Mapping) and isinstance(overrides.get(name), Mapping):
            merged[name] = {**inherited[name], **overrides[name]}
    return merged


def resolve_paths(options: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return the options with their relative paths resolved against a folder."""

    def resolve(value: Any) -> Any:
        if not (value and isinstance(value, str | os.PathLike)):
            return value
        # Only the expanded path shows whether it is relative. It is escaped because loading expands it again.
        path = try_expand(os.fsdecode(value))
        return value if isinstance(path, Unexpanded) else escape(resolve_path(path, folder))

    resolved = {name: resolve(value) if name in PATH_OPTIONS else value for name, value in options.items()}
    if isinstance(options.get("tools"), list | tuple):
        resolved["tools"] = [resolve(tool) for tool in options["tools"]]
    for table in ("data", "publish"):
        if isinstance(options.get(table), Mapping):
            resolved[table] = {name: resolve(file) for name, file in options[table].items()}
    for table in ROUTE_TABLES:
        if isinstance(options.get(table), Mapping):
            resolved[table] = resolve_paths(options[table], folder)
    if isinstance(options.get("endpoints"), list | tuple):
        resolved["endpoints"] = [
            resolve_paths(table, folder) if isinstance(table, Mapping) else table for table in options["endpoints"]
        ]
    if isinstance(options.get("steps"), Mapping):
        resolved["steps"] = {
            name: resolve_paths(step, folder) if isinstance(step, Mapping) else step
            for name, step in options["steps"].items()
        }
    return resolved


def resolve_path(path: object, folder: Path) -> str:
    """Resolve a relative path against a folder. A URL, and "-" for a standard stream, stay as they are."""
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or "\0" in name:
        raise JobError(f"A file's name must be text or a path, not {path!r:.60}.")
    if is_remote(name) or name == STDIN:
        return name
    return str(folder / os.path.expanduser(name))  # noqa: PTH111  (pathlib raises for a name like "~$book.xlsx")


def parse_list(values: object) -> list[str]:
    """Read an argument that takes a list of text. A single value stands for a list of one, and None for none."""
    if values is None:
        return []
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [str(values)]
    return [str(value) for value in values]


def parse_choices(name: str, values: object, choices: Sequence[str]) -> list[str]:
    """Read an argument that takes a list of choices, in any letter case."""
    chosen = [value.lower() for value in parse_list(values)]
    for value in chosen:
        if value not in choices:
            raise JobError(f'{option_name(name)} cannot be "{value}". {suggest(value, choices)}')
    return list(dict.fromkeys(chosen))


def parse_count(name: str, value: Any, maximum: int | None = None) -> int:
    """Read an argument that takes a whole number of at least 1."""
    # NumPy's integers are not ints, but they have `__index__`.
    is_whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if not is_whole or value < 1 or (maximum is not None and value > maximum):
        allowed = "1 or more" if maximum is None else f"from 1 to {maximum:,}"
        raise JobError(f"{option_name(name)} must be a whole number, {allowed}, not {value!r}.")
    return int(value)


def _superseded_options(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> list[str]:
    """List the constructor's options that a call makes void, so that a key never goes to another provider."""

    def is_changed(name: str) -> bool:
        return name in overrides and str(overrides[name]).lower() != str(defaults.get(name)).lower()

    names: list[str] = []
    if is_changed("provider"):
        names += [*PROVIDER_SETTINGS, *ADDRESS_OPTIONS]
    if is_changed("base_url"):
        names += ADDRESS_OPTIONS
    if any(overrides.get(name) is not None for name in KEY_SETTINGS):
        names += KEY_SETTINGS
    # `max_tokens` normally beats `params`, but the call's choice must beat the constructor's.
    params = overrides.get("params")
    if isinstance(params, Mapping) and any(name in params for name in MAX_TOKENS_FIELDS):
        names.append("max_tokens")
    return names


def _format_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    if callable(value):
        return getattr(value, "__name__", f"<{type(value).__name__}>")
    return repr(value)
