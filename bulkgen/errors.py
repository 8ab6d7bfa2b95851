"""The errors that end a command, and helpers for writing their messages.

A message gives the cause of the error and the way out. The way out is often an option or a command, which the command
line spells as `--on-change redo` and Python as `on_change="redo"`. `option_name` and `command_name` choose the spelling
that the caller can type.
"""

import json
import shlex
from collections.abc import Iterable, Mapping
from contextvars import ContextVar

MAX_CHOICES = 30
SHORT_FLAGS = {"output": "-o", "n": "-n"}

# The command line sets this. While it is false, messages name Python's keywords and methods.
uses_flags: ContextVar[bool] = ContextVar("uses_flags", default=False)


class BulkgenError(Exception):
    """The base class of every error that bulkgen raises on purpose."""

    exit_code = 1
    # After a run with `[publish]`, these are the ids of the rows whose text in the shop may be withdrawn or replaced.
    outdated_in_shop: list[str] | None = None


class JobError(BulkgenError):
    """The job, its options or its input are wrong. Nothing was sent."""

    exit_code = 2


class GuardError(JobError):
    """The guard has refused the run."""


class OldInputError(JobError):
    """The input is older than `max_input_age`."""


class LockedError(BulkgenError):
    """Another run holds this output."""

    exit_code = 6


class RunError(BulkgenError):
    """The machine, the storage or the job's own code failed."""


class UploadError(RunError):
    """Object storage did not accept a file, but may accept it on another try."""


class RowError(Exception):
    """One row cannot be turned into a request. Only that row fails."""


def option_name(name: str, value: object = None) -> str:
    """Spell an option, with its value if one is given, as a flag or as a keyword argument."""
    return format_flag(name, value) if uses_flags.get() else _format_keyword(name, value)


def _format_keyword(name: str, value: object) -> str:
    if value is None:
        return name
    literal = repr(value) if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)
    return f"{name}={literal}"


def command_name(name: str, **options: object) -> str:
    """Spell a command and its options as a command line, or as a call of the method of `Job`."""
    if uses_flags.get():
        return " ".join(["bulkgen", name, *(format_flag(option, value) for option, value in options.items())])
    return python_call(name, options)


def python_call(name: str, options: Mapping[str, object], arguments: Iterable[str] = ()) -> str:
    keywords = (_format_keyword(option, value) for option, value in options.items())
    return f"job.{name}({', '.join([*map(json.dumps, arguments), *keywords])})"


def format_flag(name: str, value: object = None) -> str:
    """Spell an option as a flag, quoted for a shell. A list repeats the flag."""
    flag = SHORT_FLAGS.get(name, "--" + name.replace("_", "-"))
    if value is None or value is True:
        return flag
    values = value if isinstance(value, list) else [value]
    return " ".join(f"{flag} {shlex.quote(str(item))}" for item in values)


def suggest(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the closest choice, or lists the choices if none is close."""
    import difflib

    by_lowercase = {choice.lower(): choice for choice in choices}
    if matches := difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.6):
        return f'Did you mean "{by_lowercase[matches[0]]}"?'
    names = list(by_lowercase.values())
    if len(names) > MAX_CHOICES:
        names = [*names[:MAX_CHOICES], "…"]
    return f"Choose from: {', '.join(names)}." if names else ""
