"""Records how a job was started, and builds shell commands that start the same job again.

A suggested command must repeat the flags that shaped the requests, or it would pay for every answer a second time.
"""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bulkgen.config.secrets import SECRET_HEADER
from bulkgen.config.settings import ROUTE_TABLES
from bulkgen.io.sources import IN_MEMORY_NAME, is_local_path, is_rereadable
from bulkgen.records import Invocation

ONE_RUN_OPTIONS = ("limit", "on_change")
# A command that lacks these tables still sends the same requests.
TABLES_AFTER_SENDING = ("fill", "publish", "notify")
TABLES_WITHOUT_FLAGS = (
    "prices",
    "messages",
    "data",
    "each",
    "endpoints",
    "checks",
    *ROUTE_TABLES,
    "steps",
)
PATH_FLAGS = ("input", "output", "journal", "schema", "check", "tools", "api-key-file")

# Suggested commands are stored and emailed, so they leave out any header value or URL that may hold a secret.
MAX_SAFE_HEADER_LENGTH = 11
VARIABLE_VALUE = re.compile(r"(\w+ )?\$\{\w+\}")
SAFE_URL = re.compile(r"https?://[\w.:-]+(/(v\d+|api|openai))*/?")


def record_invocation(target: str, options: Mapping[str, Any], folder: Path) -> Invocation:
    """Record the target, the options as shell flags, and the working directory."""
    flags = tuple(flag for name in sorted(options) for flag in _format_flags(name, options[name]))
    if "steps" in options:
        target = IN_MEMORY_NAME  # No shell command can repeat steps that are in no file.
    return Invocation(target, flags, str(folder.absolute()))


def list_flags(invocation: Invocation) -> list[str]:
    """Return the names of the flags, without their leading dashes."""
    return [_flag_name(flag).removeprefix("--") for flag in invocation.flags]


def has_flag(invocation: Invocation, key: str) -> bool:
    return key in list_flags(invocation)


def read_flag(invocation: Invocation, key: str) -> str | None:
    return next((shlex.split(flag)[1] for flag in invocation.flags if _flag_name(flag) == f"--{key}"), None)


def without_flags(invocation: Invocation, *keys: str) -> Invocation:
    return invocation._replace(flags=tuple(flag for flag in invocation.flags if _flag_name(flag)[2:] not in keys))


def needs_python(invocation: Invocation) -> bool:
    """Return whether the job was given rows, tables or objects that no shell command can repeat."""
    return invocation.target == IN_MEMORY_NAME or any(IN_MEMORY_NAME in flag for flag in invocation.flags)


def describe_missing_parts(invocation: Invocation) -> str:
    """Return a sentence for each part of the command line that was not recorded, and that the user must supply."""
    sentences = []
    if invocation.target == Invocation().target:
        sentences.append("Put the job file in place of TARGET. ")
    if "--base-url URL" in invocation.flags:
        sentences.append("Put the address in place of URL. ")
    if any(flag.startswith("--header ") and flag.endswith("=VALUE") for flag in invocation.flags):
        sentences.append("Put the header's value in place of VALUE. ")
    if not is_rereadable(read_flag(invocation, "input") or invocation.target):
        sentences.append("Pipe the same input into the command. ")
    return "".join(sentences)


def has_path_flags(invocation: Invocation) -> bool:
    return any(has_flag(invocation, key) for key in PATH_FLAGS)


def shell_command(invocation: Invocation, subcommand: str, *extra_flags: str, cwd: str | None = None) -> str:
    """Return a shell command that runs the subcommand `subcommand` on the same job.

    A flag in `extra_flags` replaces the recorded flag of the same name. The command works from any directory, unless
    the given working directory is the one in which the job was started. Its paths then stay relative.
    """
    replaced = {_flag_name(flag) for flag in extra_flags}
    flags = [flag for flag in invocation.flags if _flag_name(flag) not in replaced]
    target = invocation.target
    prefix = []
    if invocation.folder and invocation.folder != cwd:
        if has_path_flags(invocation) or not is_local_path(target):
            prefix = ["cd", shlex.quote(invocation.folder), "&&"]
        else:
            target = str(Path(invocation.folder, target))
    return " ".join([*prefix, "bulkgen", subcommand, shlex.quote(target), *flags, *extra_flags])


def _flag_name(flag: str) -> str:
    return flag.split()[0]


def _format_flags(name: str, value: Any) -> Iterator[str]:
    """Yield the flags that repeat one option, each with its value quoted for a shell."""
    if value is None or name in ONE_RUN_OPTIONS or name in TABLES_AFTER_SENDING:
        return
    flag = name.replace("_", "-")
    python_only = f"--{flag} {shlex.quote(IN_MEMORY_NAME)}"
    if name in TABLES_WITHOUT_FLAGS:
        if value:
            yield python_only
    elif isinstance(value, bool):
        yield f"--{flag}" if value else f"--no-{flag}"
    elif name == "params":
        for key, param in value.items():
            assignment = f"{key}={json.dumps(param, default=str)}"
            yield f"--param {shlex.quote(assignment)}"
    elif name == "headers":
        for header, header_value in value.items():
            yield _format_header_flag(header, str(header_value))
    elif name == "base_url" and not (SAFE_URL.fullmatch(value) or VARIABLE_VALUE.fullmatch(value)):
        yield "--base-url URL"
    else:
        items = value if isinstance(value, list | tuple) else [value]
        for item in items:
            is_object = callable(item) or isinstance(item, dict)
            yield python_only if is_object else f"--{flag} {shlex.quote(str(item))}"


def _format_header_flag(name: str, value: str) -> str:
    """Return the flag for a header, with a placeholder for a value that may be a secret."""
    looks_harmless = len(value) <= MAX_SAFE_HEADER_LENGTH and not SECRET_HEADER.search(name)
    if looks_harmless or VARIABLE_VALUE.fullmatch(value):
        return "--header " + shlex.quote(f"{name}={value}")
    return f"--header {name}=VALUE"
