"""Errors that end a command, each with a message that gives the cause and the way out."""

from collections.abc import Iterable

MAX_CHOICES = 30


class BulkgenError(Exception):
    """The base of every error that bulkgen raises on purpose."""

    exit_code = 1


class JobError(BulkgenError):
    """The job, its options or its input are wrong. Nothing was sent."""

    exit_code = 2


class LockedError(BulkgenError):
    """Another run holds this output."""

    exit_code = 6


class RunError(BulkgenError):
    """The machine, the storage or the job's own code failed."""


class UploadError(RunError):
    """Object storage did not take a file, and may on another try."""


class RowError(Exception):
    """One row cannot become a request. It fails alone."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or lists them when none is near."""
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.6):
        return f'Did you mean "{by_lower[near[0]]}"?'
    names = list(by_lower.values())
    if len(names) > MAX_CHOICES:
        names = [*names[:MAX_CHOICES], "…"]
    return f"Choose from: {', '.join(names)}." if names else ""
