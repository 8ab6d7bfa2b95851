"""Adapts a recorded command line to a job that has been copied or moved since."""

import os
import shlex
from pathlib import Path

from bulkgen.config.invocation import PATH_FLAGS, needs_python, read_flag, without_flags
from bulkgen.config.load import is_job_file, load_paths
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError
from bulkgen.io.sources import is_local_path
from bulkgen.io.storage import is_remote, is_same_location
from bulkgen.records import Invocation


def relocate_invocation(invocation: Invocation, output: str, joined_output: str | None) -> Invocation:
    """Return the command line with its paths changed, so that it writes `output` and not the original.

    If `output` is that of a step, `joined_output` is its job's. It is unknown until the step has been run.
    """
    if not invocation.folder or needs_python(invocation):
        return invocation
    old = _load_locations(invocation)
    if joined_output and (old is None or old.steps):
        output = joined_output
    elif old and old.steps:
        return invocation
    if _writes(old, output):
        return invocation
    if is_remote(output) or (old and is_remote(old.files.output)):
        moved = invocation
    else:
        output = os.path.abspath(output)  # noqa: PTH100  (pathlib keeps "..")
        old_folder = Path(old.files.output).parent if old else _locate(invocation, invocation.target).parent
        new_folder = Path(output).parent if old else _find_job_folder(Path(invocation.target).name, Path(output))
        moved = _move_paths(invocation, *_find_roots(old_folder, new_folder))
    new = _load_locations(moved)
    if _writes(new, output):
        return moved
    # The job names its output by an absolute path or a variable, or the output was copied without the job.
    locations = {"output": output}
    if new and new.files.journal != f"{new.files.output}.journal" and not is_remote(output):
        locations["journal"] = f"{output}.journal"
    kept = without_flags(moved, *locations).flags
    return moved._replace(flags=(*kept, *(f"--{name} {shlex.quote(path)}" for name, path in locations.items())))


def may_have_steps(invocation: Invocation) -> bool:
    """Return False if the command line is known to name a job without steps."""
    config = None if needs_python(invocation) else _load_locations(invocation)
    return config is None or bool(config.steps)


def _load_locations(invocation: Invocation) -> JobConfig | None:
    """Return the output and the journal that the command line would use now, or None if they are unknown."""
    options = {name: read_flag(invocation, name) for name in ("output", "journal")}
    if not invocation.folder:
        return None
    try:
        return load_paths(invocation.target, options, Path(invocation.folder))
    except JobError:
        return None


def _writes(config: JobConfig | None, output: str) -> bool:
    return config is not None and is_same_location(config.files.output, output)


def _find_job_folder(target_name: str, output: Path) -> Path:
    """Return the nearest folder above the output that has a job file of this name, or else the output's folder."""
    folders = output.parents if is_job_file(target_name) else ()
    return next((folder for folder in folders if (folder / target_name).is_file()), output.parent)


def _find_roots(old: Path, new: Path) -> tuple[Path, Path]:
    """Return the folder that was copied and its copy, given a folder inside each."""
    while old.name and old.name == new.name:
        old = old.parent
        new = new.parent
    return old, new


def _locate(invocation: Invocation, name: str) -> Path:
    return Path(os.path.normpath(Path(invocation.folder, os.path.expanduser(name))))  # noqa: PTH111


def _move_paths(invocation: Invocation, old_root: Path, new_root: Path) -> Invocation:
    def move(path: Path) -> Path:
        if not path.is_relative_to(old_root):
            return path
        copy = new_root / path.relative_to(old_root)
        # A file that was not copied is still read where it is.
        return path if path.exists() and not copy.exists() else copy

    moved = invocation._replace(folder=str(move(Path(invocation.folder))))

    def rename(name: str) -> str:
        if not is_local_path(name):
            return name
        path = move(_locate(invocation, name))
        return name if path == _locate(moved, name) else str(path)

    def rename_flag(flag: str) -> str:
        name, *values = shlex.split(flag)
        is_path = name.removeprefix("--") in PATH_FLAGS
        return f"{name} {shlex.quote(rename(values[0]))}" if is_path else flag

    return moved._replace(target=rename(invocation.target), flags=tuple(map(rename_flag, invocation.flags)))
