"""Standard input, or a named pipe, kept in a temporary file so that it can be read like any other input."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

from bulkgen.errors import JobError
from bulkgen.storage.background import WhileWaiting, in_background

STDIN = "-"


def is_pipe(name: str) -> bool:
    return name in (STDIN, "/dev/stdin") or Path(name).is_fifo()


# A pipe gives its content once, and `compare` reads its input for each candidate.
_drained: dict[str, Path] = {}


def drain(name: str, while_waiting: WhileWaiting) -> Path:
    if name in _drained:
        return _drained[name]
    if name == STDIN and os.isatty(0):
        raise JobError("The input is -, and nothing is piped in. Pipe JSONL to bulkgen, or name a file.")
    folder = tempfile.TemporaryDirectory(prefix="bulkgen-")
    atexit.register(folder.cleanup)
    path = Path(folder.name, Path(name).name if Path(name).suffix else "stdin.json")

    def copy() -> None:
        # Unbuffered, since Python cannot exit while a thread holds a buffered stream's lock.
        with open(0 if name == STDIN else name, "rb", 0, closefd=name != STDIN) as pipe, path.open("wb") as file:
            shutil.copyfileobj(pipe, file)

    in_background(copy, while_waiting)
    if name == STDIN or name.startswith("/dev/"):  # a pipe with a name of its own may be written to again
        _drained[name] = path
    return path
