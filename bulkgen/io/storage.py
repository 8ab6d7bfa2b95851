"""The `Storage` interface, which hides where an input, an output or an export is kept, and its local implementation.

The rest of bulkgen reads and writes only local files. This module also has the helpers for those: atomic
replacement, content hashes and comparison of paths.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from bulkgen.cancellation import CancelCheck, never_cancelled
from bulkgen.errors import JobError, suggest
from bulkgen.io.globs import matches_glob, may_match, split_glob
from bulkgen.io.locks import LockFile, hold_lock, is_locked
from bulkgen.io.permissions import Permissions, apply_permissions, create_file, read_permissions

# The journal's copy has the URL of its output, followed by this.
JOURNAL_COPY_SUFFIX = ".journal.zst"


class Storage(Protocol):
    """One location, which is either a local path or an s3:// URL."""

    def fetch(self, check_cancelled: CancelCheck = never_cancelled) -> AbstractContextManager[Path]:
        """Yield a local path with the location's content. The path does not exist if the location does not."""

    def read_end(self, size: int) -> bytes:
        """Return up to `size` bytes from the end of the file, or none if it cannot be read."""

    def replace(
        self, check_cancelled: CancelCheck = never_cancelled, *, like: Permissions | None = None
    ) -> AbstractContextManager[Path]:
        """Yield a local path to write to. On success, that file replaces the location's content atomically.

        A local file keeps its permissions. One that does not exist yet gets those in `like`, or follows the umask.
        """

    def lock(self, term_s: float, check_cancelled: CancelCheck) -> AbstractContextManager[None]:
        """Keep other runs out, or raise LockedError if one is in.

        The arguments matter only for a lock that outlives its holder, and so has to expire after `term_s`.
        """

    def lock_has_lapsed(self) -> bool:
        """Return whether another run could take over the lock right now. Raise LockedError once one has."""

    def is_locked(self) -> bool:
        """Return whether any run holds the lock."""

    def touch(self) -> None:
        """Update the modification time, for anything that monitors the age of the file."""


class LocalStorage:
    """The `Storage` for a path on the local disk."""

    def __init__(self, name: str) -> None:
        self._path = Path(name)
        self._lock_file: LockFile | None = None

    @contextmanager
    def fetch(self, check_cancelled: CancelCheck = never_cancelled) -> Iterator[Path]:
        yield self._path

    def read_end(self, size: int) -> bytes:
        with suppress(OSError):
            if self._path.is_file():  # Opening a pipe would block.
                with self._path.open("rb") as file:
                    file.seek(max(0, self._path.stat().st_size - size))
                    return file.read(size)
        return b""

    def replace(
        self, check_cancelled: CancelCheck = never_cancelled, *, like: Permissions | None = None
    ) -> AbstractContextManager[Path]:
        return replace_atomically(self._path, exclusive=self._lock_file is not None, like=like)

    @contextmanager
    def lock(self, term_s: float, check_cancelled: CancelCheck) -> Iterator[None]:
        with hold_lock(self._path) as self._lock_file:
            yield

    def lock_has_lapsed(self) -> bool:
        if self._lock_file:
            self._lock_file.restore_if_deleted()
        return False

    def is_locked(self) -> bool:
        return is_locked(self._path)

    def touch(self) -> None:
        with suppress(PermissionError):  # The file may belong to another user.
            self._path.touch()


def get_storage(name: str) -> Storage:
    """Return the storage for a path or an s3:// URL."""
    if not is_remote(name):
        return LocalStorage(name)
    if not name.startswith("s3://"):
        raise JobError(f"{name} is neither a path nor an s3:// URL. Download the file first.")
    if find_spec("obstore") is None:
        raise JobError(f"{name} needs object storage. Install bulkgen with its s3 extra.")
    from bulkgen.io.s3 import S3Storage

    return S3Storage(name)


def is_remote(name: str) -> bool:
    return "://" in name


def is_same_location(first: str, second: str) -> bool:
    """Return whether two paths or URLs refer to the same file, which need not exist."""
    if is_remote(first) or is_remote(second):
        return first.rstrip("/") == second.rstrip("/")
    first_path = Path(first)
    second_path = Path(second)
    if first_path.exists() and second_path.exists():
        return first_path.samefile(second_path)
    return first_path.resolve() == second_path.resolve()


def is_inside(name: str, folder_or_glob: str) -> bool:
    """Return whether a path or a URL is inside a folder, or is matched by a glob."""
    if is_remote(name) or is_remote(folder_or_glob):
        if name.startswith(folder_or_glob.rstrip("/") + "/"):
            return True
        return name.count("/") == folder_or_glob.count("/") and may_match(name, folder_or_glob)
    container = Path(folder_or_glob)
    if glob := split_glob(container):
        return matches_glob(Path(name), *glob)
    return container.is_dir() and Path(name).resolve().is_relative_to(container.resolve())


def require_file(path: Path, description: str) -> None:
    """Raise JobError unless the file exists. The message suggests a similar name from its folder, if there is one."""
    if path.is_file():
        return
    siblings = sorted(sibling.name for sibling in path.parent.iterdir()) if path.parent.is_dir() else []
    suggestion = suggest(path.name, siblings)
    advice = suggestion if suggestion.endswith("?") else "Check the path."
    raise JobError(f"The {description} {path} does not exist. {advice}")


def file_digest(path: Path) -> str | None:
    """Return the SHA-256 hash of a file's content, or None if the file cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


@contextmanager
def replace_atomically(path: Path, *, exclusive: bool = False, like: Permissions | None = None) -> Iterator[Path]:
    """Yield a temporary path to write to, and then move that file to `path`.

    A reader sees either the old file or the new one, whatever happens in between. Pass `exclusive` while holding the
    file's lock. The temporary file then has a fixed name, so killed runs do not leave a pile of them behind.

    The new file gets the permissions of the old one, or else those in `like`, and is private until it has them.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    process_suffix = "" if exclusive else f".{os.getpid()}"
    temp_path = path.with_name(f".{path.name}{process_suffix}.tmp")
    permissions = read_permissions(path) or like
    try:
        temp_path.unlink(missing_ok=True)  # A killed run may have left one with other permissions.
        create_file(temp_path, private=permissions is not None)
        yield temp_path
        _fsync(temp_path, os.O_RDWR)
        # They are read again, because they may have been changed while the file was being written.
        if permissions := read_permissions(path) or permissions:
            apply_permissions(temp_path, permissions)
        temp_path.replace(path)
        with suppress(OSError):  # Not every system can sync a folder.
            _fsync(path.parent, os.O_RDONLY)
    finally:
        temp_path.unlink(missing_ok=True)


def _fsync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
