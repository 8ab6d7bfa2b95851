"""Globs. An existing path is never one, whatever its name."""

import fnmatch
import re
from pathlib import Path

MAGIC = re.compile(r"[*?[]")


def split_glob(path: Path) -> tuple[Path, str] | None:
    """The folder that it starts from, and the pattern under that. None if it is no glob."""
    if path.exists() or not MAGIC.search(str(path)):
        return None
    folder = next((parent for parent in path.parents if parent.is_dir()), Path())
    pattern = str(path.relative_to(folder))
    return (folder, pattern) if MAGIC.search(pattern) else None


def may_match(name: str, pattern: str) -> bool:
    """True for all that the glob takes, and for some deeper names too."""
    return fnmatch.fnmatchcase(name, pattern.replace("**/", "*"))


def matches(path: Path, folder: Path, pattern: str) -> bool:
    """Whether the glob would take a file there."""
    if not path.resolve().is_relative_to(folder.resolve()):
        return False
    name = path.resolve().relative_to(folder.resolve()).as_posix()
    return may_match(name, pattern) and ("**" in pattern or name.count("/") == pattern.count("/"))


def files_of(path: Path) -> tuple[Path, list[Path]] | None:
    """For a folder or a glob: its folder, and its files in name order. Writers keep their books under `_` and `.`."""
    folder, pattern = (path, "**/*") if path.is_dir() else split_glob(path) or (None, "")
    if folder is None:
        return None
    found = folder.glob(re.sub(r"\*\*(?=[^/])", "**/*", pattern) + ("/*" if pattern.endswith("**") else ""))
    shown = (file for file in found if not any(name[0] in "._" for name in file.relative_to(folder).parts))
    return folder, sorted(file for file in shown if file.is_file())
