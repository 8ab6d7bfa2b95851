"""Replacing a file so that a reader sees the old one or the new one, whatever happens in between."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path, *, exclusive: bool = False) -> Iterator[Path]:
    """Yield a path to write. With `exclusive` (a lock is held) its name is fixed, so kills leave no pile of them."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}{'' if exclusive else f'.{os.getpid()}'}.tmp")
    try:
        yield draft
        _sync(draft, os.O_RDWR)
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
        with suppress(OSError):  # not every system can sync a folder
            _sync(path.parent, os.O_RDONLY)
    finally:
        draft.unlink(missing_ok=True)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
