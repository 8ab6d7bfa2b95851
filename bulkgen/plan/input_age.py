"""Enforces `max_input_age`, so that a feed that has stopped arriving is noticed."""

from contextlib import suppress
from pathlib import Path

from bulkgen.config.settings import FileConfig
from bulkgen.errors import OldInputError, option_name
from bulkgen.io.formats import list_input
from bulkgen.io.sources import is_rereadable
from bulkgen.records import DAY_S
from bulkgen.runtime import RunContext
from bulkgen.text import format_seconds


def require_recent_input(files: FileConfig, path: Path, context: RunContext) -> None:
    """Raise OldInputError if the input is too old. `path` is what `fetch_input` gave."""
    if problem := describe_old_input(files, path, context):
        raise OldInputError(problem)


def describe_old_input(files: FileConfig, path: Path, context: RunContext) -> str | None:
    """Return why a run would be refused, if even the newest of the files that are read is too old."""
    if files.max_input_age is None:
        return None
    if not is_rereadable(files.input):
        context.observer.warn("max_input_age is ignored, because a pipe and rows from Python have no age.")
        return None
    listing = list_input(path)
    modified_times = []
    for file in listing.files:
        with suppress(OSError):  # The reader reports the error later.
            modified_times.append(file.stat().st_mtime)
    now = context.clock.wall()
    age_s = now - max(modified_times, default=now)
    if age_s <= files.max_input_age:
        return None
    subject = files.input if listing.files == [path] else f"The newest file of {files.input}"
    return (
        f"{subject} was last modified {_format_age(age_s)} ago, and max_input_age allows "
        f"{_format_age(files.max_input_age)}. Check the export or the job that writes it. "
        f"To use it as it is, pass a longer {option_name('max_input_age')}."
    )


def _format_age(seconds: float) -> str:
    text = f"{seconds / DAY_S:,.1f} days" if seconds >= 2 * DAY_S else format_seconds(seconds)
    return text.replace(".0 ", " ")
