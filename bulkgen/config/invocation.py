"""How a job was started, so that a suggested command names the same job and buys nothing twice."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bulkgen.io.sources import IN_MEMORY, is_rereadable
from bulkgen.io.storage import is_remote
from bulkgen.records import Invocation

# The first two are meant for one run, and the tables have no flag.
NOT_REPEATED = ("limit", "on_change", "prices", "messages", "data", "each", "fill", "endpoints")
PATH_FLAGS = ("input", "output", "journal", "schema", "check", "tools")
# Suggestions are stored and mailed, so they leave out a header or an address that may hold a secret.
LONGEST_PLAIN_HEADER = 11
SECRET_HEADER = re.compile(r"auth|key|token|secret|cookie", re.I)
PLAIN_ADDRESS = re.compile(r"https?://[\w.:-]+(/(v\d+|api|openai))*/?")


def invocation_of(target: str, options: Mapping[str, Any], folder: Path) -> Invocation:
    flags = tuple(flag for name in sorted(options) for flag in _flags(name, options[name]))
    return Invocation(target, flags, str(folder.absolute()))


def has_flag(invocation: Invocation, key: str) -> bool:
    return any(flag.split()[0] == f"--{key}" for flag in invocation.flags)


def has_path_flags(invocation: Invocation) -> bool:
    return any(has_flag(invocation, key) for key in PATH_FLAGS)


def shell_command(invocation: Invocation, verb: str, *more: str, typed_in: str | None = None) -> str:
    """A flag in `more` takes the place of ours. Unless `typed_in` is our folder, it works from any."""
    if invocation.target == IN_MEMORY or any(IN_MEMORY in flag for flag in invocation.flags):
        return "call bulkgen.run again from Python"
    replaced = {flag.split()[0] for flag in more}
    flags, target, moving = (
        [flag for flag in invocation.flags if flag.split()[0] not in replaced],
        invocation.target,
        [],
    )
    if invocation.folder and invocation.folder != typed_in:
        if has_path_flags(invocation) or is_remote(target) or not is_rereadable(target):
            moving = ["cd", shlex.quote(invocation.folder), "&&"]
        else:
            target = str(Path(invocation.folder, target))
    return " ".join([*moving, "bulkgen", verb, shlex.quote(target), *flags, *more])


def _flags(name: str, value: Any) -> Iterator[str]:
    flag = name.replace("_", "-")
    if value is None or name in NOT_REPEATED:
        return
    if isinstance(value, bool):
        yield f"--{flag}" if value else f"--no-{flag}"
    elif name == "params":
        for key, each in value.items():
            setting = f"{key}={json.dumps(each, default=str)}"
            yield f"--param {shlex.quote(setting)}"
    elif name == "headers":
        for key, each in value.items():
            is_plain = len(str(each)) <= LONGEST_PLAIN_HEADER and not SECRET_HEADER.search(key)
            is_harmless = is_plain or re.fullmatch(r"(\w+ )?\$\{\w+\}", str(each))
            yield f"--header {shlex.quote(f'{key}={each}') if is_harmless else f'{key}=VALUE'}"
    elif name == "base_url" and not PLAIN_ADDRESS.fullmatch(value):
        yield "--base-url URL"
    else:
        for each in value if isinstance(value, list | tuple) else [value]:
            if not (callable(each) or isinstance(each, dict)):  # those have no flag
                yield f"--{flag} {shlex.quote(str(each))}"
