"""Expansion and matching of globs. A path that exists is never treated as a glob, whatever its name contains."""

import fnmatch
import re
from pathlib import Path

WILDCARD = re.compile(r"[*?[]")


def split_glob(path: Path) -> tuple[Path, str] | None:
    """Split a glob into the folder that it starts from and the pattern under it. Return None for any other path."""
    if path.exists() or not WILDCARD.search(str(path)):
        return None
    folder = next((parent for parent in path.parents if parent.is_dir()), Path())
    pattern = str(path.relative_to(folder))
    return (folder, pattern) if WILDCARD.search(pattern) else None


def expand_path(path: Path) -> tuple[Path, list[Path]] | None:
    """Return the base folder of a folder or a glob, and its files in name order. Return None for any other path.

    Names that start with `_` or `.` are skipped, because programs that write datasets keep their metadata there.
    """
    glob = (path, "**/*") if path.is_dir() else split_glob(path)
    if glob is None:
        return None
    folder, pattern = glob
    # In pathlib, `**` must be a whole component of the pattern, and it matches only folders.
    pathlib_pattern = re.sub(r"\*\*(?=[^/])", "**/*", pattern)
    if pattern.endswith("**"):
        pathlib_pattern += "/*"
    visible = (match for match in folder.glob(pathlib_pattern) if not _is_hidden(match.relative_to(folder)))
    return folder, sorted(match for match in visible if match.is_file())


def matches_glob(path: Path, folder: Path, pattern: str) -> bool:
    """Return whether the glob would match a file at this path, which need not exist."""
    path = path.resolve()
    folder = folder.resolve()
    if not path.is_relative_to(folder):
        return False
    name = path.relative_to(folder).as_posix()
    has_right_depth = "**" in pattern or name.count("/") == pattern.count("/")
    return has_right_depth and may_match(name, pattern)


def may_match(name: str, pattern: str) -> bool:
    """Return True for every name that the glob matches, and also for some names in deeper folders."""
    return fnmatch.fnmatchcase(name, pattern.replace("**/", "*"))


def _is_hidden(relative_path: Path) -> bool:
    return any(part[0] in "._" for part in relative_path.parts)
