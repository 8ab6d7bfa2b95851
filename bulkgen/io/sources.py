"""Access to any input as a local path, whether it is a file, an S3 object, a pipe or rows passed from Python.

Whatever is not already on the local disk is copied to a temporary file, so the readers only ever deal with files.
"""

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bulkgen.cancellation import CancelCheck, never_cancelled, run_in_background
from bulkgen.errors import JobError
from bulkgen.io.globs import split_glob
from bulkgen.io.storage import get_storage, is_remote

STDIN = "-"
# Rows that are passed from Python have no path, so this is used as the name of the input.
IN_MEMORY_NAME = "(rows from Python)"

# The copies of pipes are kept, because a pipe can be read only once and `compare` reads the input for each candidate.
_pipe_copies: dict[str, Path] = {}


@contextmanager
def fetch_input(name: str, rows: object = None, check_cancelled: CancelCheck = never_cancelled) -> Iterator[Path]:
    """Yield a local path with the content of `rows` if they are given, or else of the named input."""
    if rows is not None:
        from bulkgen.io.frames import write_rows  # pyarrow is slow to load.

        with tempfile.TemporaryDirectory(prefix="bulkgen-") as folder:
            yield write_rows(rows, Path(folder))
    elif _is_pipe(name):
        yield _copy_pipe(name, check_cancelled)
    else:
        with get_storage(name).fetch(check_cancelled) as path:
            if is_remote(name) and not (path.exists() or split_glob(path)):
                raise JobError(f"The input {name} does not exist. Check the bucket and the key.")
            yield path


def is_in_memory_data(value: object) -> bool:
    """Return whether a value is the data itself, as a list, a tuple or a data frame, rather than a path to it."""
    return isinstance(value, list | tuple) or hasattr(value, "__arrow_c_stream__")


def is_rereadable(name: str) -> bool:
    """Return whether the input can be inspected and read again later, unlike a pipe or rows passed from Python."""
    return name != IN_MEMORY_NAME and not _is_pipe(name)


def is_local_path(name: str) -> bool:
    """Return whether a name is a path on this machine that can be read again, and not a URL, a pipe or rows."""
    return not is_remote(name) and is_rereadable(name)


def _is_pipe(name: str) -> bool:
    return name in (STDIN, "/dev/stdin") or Path(name).is_fifo()


def _copy_pipe(name: str, check_cancelled: CancelCheck) -> Path:
    """Copy standard input or a named pipe to a temporary file, which lasts until the process exits."""
    if name in _pipe_copies:
        return _pipe_copies[name]
    is_stdin = name == STDIN
    if is_stdin and os.isatty(0):
        raise JobError("The input is -, and nothing is piped in. Pipe JSONL to bulkgen, or name a file.")
    folder = tempfile.TemporaryDirectory(prefix="bulkgen-")
    atexit.register(folder.cleanup)
    path = Path(folder.name, Path(name).name if Path(name).suffix else "stdin.json")

    def copy() -> None:
        # The pipe is unbuffered, because Python cannot exit while a thread holds the lock of a buffered stream.
        with open(0 if is_stdin else name, "rb", buffering=0, closefd=not is_stdin) as pipe, path.open("wb") as file:
            shutil.copyfileobj(pipe, file)

    run_in_background(copy, check_cancelled)
    # The copy of a named pipe is not reused, because a program may write to that pipe again.
    if is_stdin or name.startswith("/dev/"):
        _pipe_copies[name] = path
    return path
