"""A lock that the operating system frees when its process dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from bulkgen.errors import JobError, LockedError

# Outlasts `is_held`, which takes the lock for an instant to test it.
WAIT_S = 0.5


def _lock_for(path: Path) -> FileLock:
    return FileLock(f"{path.resolve()}.lock")


@contextmanager
def holding(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        held = _lock_for(path).acquire(timeout=WAIT_S)
    except Timeout:
        raise LockedError(
            f"Another run holds {path}. Wait for it to end; `bulkgen status` shows its progress."
        ) from None
    except OSError as error:
        raise JobError(f"Cannot write beside {path}: {error.strerror}. Choose another place.") from None
    with held:
        yield


def is_held(path: Path) -> bool:
    lock = _lock_for(path)
    if not Path(lock.lock_file).exists():
        return False
    try:
        with lock.acquire(blocking=False):
            return False
    except OSError as error:
        return isinstance(error, Timeout)
