"""Brings any input to the local disk: a file, an object, a pipe, or rows that a Python program holds."""

import atexit
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec

from bulkgen.errors import JobError
from bulkgen.io.cells import plain
from bulkgen.io.chunks import CHUNK_ROWS
from bulkgen.io.globs import split_glob
from bulkgen.io.storage import is_remote, storage_for
from bulkgen.runtime import CancelCheck, in_background, never_cancelled

# Stands for the input's name where it has none.
IN_MEMORY = "(rows from Python)"
# pandas adds these for an index that has no name.
UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


def is_rows(value: object) -> bool:
    return isinstance(value, list | tuple) or hasattr(value, "__arrow_c_stream__")


def is_rereadable(name: str) -> bool:
    """Whether it is a place that can be looked at, and read again."""
    return name != IN_MEMORY and not is_pipe(name)


@contextmanager
def local_input(name: str, rows: object = None, check_cancelled: CancelCheck = never_cancelled) -> Iterator[Path]:
    if rows is not None:
        with tempfile.TemporaryDirectory(prefix="bulkgen-") as folder:
            yield _written(rows, Path(folder))
    elif is_pipe(name):
        yield drain(name, check_cancelled)
    else:
        with storage_for(name).fetched(check_cancelled) as path:
            if is_remote(name) and not (path.exists() or split_glob(path)):
                raise JobError(f"The input {name} does not exist. Check the bucket and the key.")
            yield path


def _written(rows: Any, folder: Path) -> Path:
    import pyarrow as pa  # slow to load

    if not isinstance(rows, list | tuple):
        try:
            return _as_arrow(pa.RecordBatchReader.from_stream(rows), folder / "rows.arrow")
        except (pa.ArrowException, ValueError, TypeError) as error:
            if not hasattr(rows, "iloc"):
                raise JobError(f"The table cannot be read as Arrow: {error}") from None
        # A column of pandas may hold values of several types, as a column of JSONL may.
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    encode = msgspec.json.Encoder(enc_hook=_as_json).encode
    with (path := folder / "rows.jsonl").open("wb") as file:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise JobError(f'Row {number} is no dict. Give rows such as {{"prompt": "…"}}.')
            try:
                cells = {
                    str(name): plain(cell) if isinstance(cell, date | Decimal) else cell for name, cell in row.items()
                }
                file.write(encode(cells) + b"\n")
            except (TypeError, ValueError, RecursionError, OverflowError) as error:
                raise JobError(f"Row {number} holds a value that cannot be stored: {error}") from None
    return path


def _as_json(value: Any) -> Any:
    """NumPy's values have `tolist`, and Pydantic's `model_dump`."""
    for method in ("tolist", "model_dump", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    if isinstance(value, os.PathLike | str):
        return str(value)
    raise TypeError(f"{type(value).__name__} is no kind of data that a row can hold")


def _as_arrow(reader: Any, path: Path) -> Path:
    import pyarrow as pa

    names = [name for name in reader.schema.names if not UNNAMED_INDEX.fullmatch(name)]
    with pa.ipc.new_stream(str(path), reader.schema.empty_table().select(names).schema) as writer:
        for batch in reader:
            for start in range(0, batch.num_rows, CHUNK_ROWS):
                writer.write_batch(batch.select(names).slice(start, CHUNK_ROWS))
    return path


# Standard input, or a named pipe, kept in a temporary file so that it can be read like any other input.


STDIN = "-"


def is_pipe(name: str) -> bool:
    return name in (STDIN, "/dev/stdin") or Path(name).is_fifo()


# A pipe gives its content once, and `compare` reads its input for each candidate.
_drained: dict[str, Path] = {}


def drain(name: str, check_cancelled: CancelCheck) -> Path:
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

    in_background(copy, check_cancelled)
    if name == STDIN or name.startswith("/dev/"):  # a pipe with a name of its own may be written to again
        _drained[name] = path
    return path
