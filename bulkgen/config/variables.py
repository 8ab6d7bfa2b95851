"""Expands `${NAME}` and `${NAME:-default}` in settings. `$${` stands for a literal `${`.

A command needs only the variables of the settings that it uses. Headers and the URLs of `[notify]` are secrets, so they
are kept as they were written until they are sent. Other settings are expanded while the job is loaded, and one that
cannot be becomes an `Unexpanded`, which is an error only for a command that passes it to `require_expanded`.
"""

import os
import re
from collections.abc import Mapping

from bulkgen.errors import JobError

# This matches an escape, a reference, or the start of a malformed one. A default may hold a reference too.
REFERENCE = re.compile(r"\$\$\{|\$\{(?:(?P<name>\w+)(?::-(?P<default>(?:[^{}]|\{[^{}]*\})*))?\})?", re.ASCII)


class Unexpanded(str):
    """A setting as it was written, with the reason why it has no value."""

    problem: str

    @classmethod
    def because(cls, text: str, problem: str) -> "Unexpanded":
        value = cls(text)
        value.problem = problem
        return value


def expand(text: str, setting: str) -> str:
    """Return the text with its variables expanded. An error names the setting and the variable, and quotes no value."""

    def substitute(match: re.Match[str]) -> str:
        name = match["name"]
        if match[0] == "$${":
            return "${"
        if name is None:
            raise JobError(
                f"In {setting}, a variable is not written correctly. Write ${{NAME}} or ${{NAME:-default}}. For a "
                "literal ${, write $${."
            )
        if value := os.environ.get(name, "").strip(" "):
            return value
        if match["default"] is not None:
            return expand(match["default"], setting)
        # An empty variable is usually a mistake, and would turn "${FOLDER}/out.parquet" into another file.
        state = "empty" if name in os.environ else "not set"
        raise JobError(f"{setting} needs {name}, which is {state}. Put its value in it: export {name}=…")

    return REFERENCE.sub(substitute, text)


def try_expand(text: str, setting: str = "A setting") -> str:
    """Do what `expand` does, but return an `Unexpanded` in place of raising an error."""
    try:
        expanded = expand(text, setting)
    except JobError as error:
        return Unexpanded.because(text, str(error))
    if text and not expanded:
        return Unexpanded.because(text, f"{setting} expands to nothing. Set {list_names(text)[0]}.")
    return expanded


def require_expanded(*values: object) -> None:
    """Raise JobError if one of these settings, or anything in these tables and lists, could not be expanded."""
    for value in values:
        if isinstance(value, Unexpanded):
            raise JobError(value.problem)
        if isinstance(value, Mapping):
            require_expanded(*value.values())
        elif isinstance(value, list | tuple):
            require_expanded(*value)


def list_names(text: str) -> list[str]:
    """Return the names of the variables that the text refers to."""
    matches = [match for match in REFERENCE.finditer(text) if match["name"]]
    return [name for match in matches for name in (match["name"], *list_names(match["default"] or ""))]


def escape(text: str) -> str:
    """Return the setting that expands to exactly this text."""
    return text.replace("${", "$${")
