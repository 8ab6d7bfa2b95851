"""Where an input, an output or an export lives. The rest of bulkgen sees only local files."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from filelock import FileLock, Timeout

from bulkgen.errors import JobError, LockedError, suggest
from bulkgen.io.globs import matches, may_match, split_glob
from bulkgen.runtime import CancelCheck, never_cancelled


class Storage(Protocol):
    def fetched(self, check_cancelled: CancelCheck = never_cancelled) -> AbstractContextManager[Path]:
        """A local path with the place's content. It does not exist if the place does not."""

    def replacing(self, check_cancelled: CancelCheck = never_cancelled) -> AbstractContextManager[Path]:
        """A local path to write, which replaces the place's content whole or not at all."""

    def held(self, term_s: float, check_cancelled: CancelCheck) -> AbstractContextManager[None]:
        """Keep other runs out. The arguments are for a lock that outlives its holder, and so has to expire."""

    def hold_has_lapsed(self) -> bool:
        """Whether another run could take over just now. Raises LockedError once one has."""

    def is_held(self) -> bool:
        """Whether any run holds the place."""

    def touch(self) -> None:
        """Mark the content as current, for whoever watches its age."""


class LocalStorage:
    def __init__(self, name: str) -> None:
        self._path, self._held = Path(name), False

    @contextmanager
    def fetched(self, check_cancelled: CancelCheck = never_cancelled) -> Iterator[Path]:
        yield self._path

    def replacing(self, check_cancelled: CancelCheck = never_cancelled) -> AbstractContextManager[Path]:
        return replace_atomically(self._path, exclusive=self._held)

    @contextmanager
    def held(self, term_s: float, check_cancelled: CancelCheck) -> Iterator[None]:
        with hold_lock(self._path):
            self._held = True
            yield

    def hold_has_lapsed(self) -> bool:
        return False

    def is_held(self) -> bool:
        return is_locked(self._path)

    def touch(self) -> None:
        with suppress(PermissionError):  # it is another user's file
            self._path.touch()


def is_remote(name: str) -> bool:
    return "://" in name


def storage_for(name: str) -> Storage:
    if not is_remote(name):
        return LocalStorage(name)
    if not name.startswith("s3://"):
        raise JobError(f"{name} is neither a path nor an s3:// URL. Download the file first.")
    if find_spec("obstore") is None:
        raise JobError(f"{name} needs object storage. Install bulkgen with its s3 extra.")
    from bulkgen.io.s3 import S3Storage

    return S3Storage(name)


def require_file(path: Path, what: str) -> None:
    if not path.is_file():
        beside = sorted(each.name for each in path.parent.iterdir()) if path.parent.is_dir() else []
        hint = suggest(path.name, beside)
        raise JobError(f"The {what} {path} does not exist. {hint if hint.endswith('?') else 'Check the path.'}")


def same_location(one: str, other: str) -> bool:
    if is_remote(one) or is_remote(other):
        return one.rstrip("/") == other.rstrip("/")
    first, second = Path(one), Path(other)
    return first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()


def lies_in(name: str, folder: str) -> bool:
    if is_remote(name) or is_remote(folder):
        return name.startswith(folder.rstrip("/") + "/") or (
            name.count("/") == folder.count("/") and may_match(name, folder)
        )
    if glob := split_glob(Path(folder)):
        return matches(Path(name), *glob)
    return Path(folder).is_dir() and Path(name).resolve().is_relative_to(Path(folder).resolve())


# Replacing a file so that a reader sees the old one or the new one, whatever happens in between.


@contextmanager
def replace_atomically(path: Path, *, exclusive: bool = False) -> Iterator[Path]:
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


# A lock that the operating system frees when its process dies.


# Outlasts `is_locked`, which takes the lock for an instant to test it.
WAIT_S = 0.5


def _lock_for(path: Path) -> FileLock:
    return FileLock(f"{path.resolve()}.lock")


@contextmanager
def hold_lock(path: Path) -> Iterator[None]:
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


def is_locked(path: Path) -> bool:
    lock = _lock_for(path)
    if not Path(lock.lock_file).exists():
        return False
    try:
        with lock.acquire(blocking=False):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


# Knows a file by its content.


def file_digest(path: Path) -> str | None:
    """None if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
