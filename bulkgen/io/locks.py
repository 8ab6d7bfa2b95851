"""The lock that keeps two commands from writing the same local file. The operating system frees it if a process dies.

The lock is held on a file beside the locked one, which also works between machines that share a folder. People delete
lock files that look stale, and a lock on a deleted file keeps nobody out. So a run puts its lock file back, and on
Linux it also locks one byte of the folder, at an offset that is derived from the file's name.
"""

import os
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import blake2b
from pathlib import Path

from filelock import FileLock, Timeout

from bulkgen.errors import JobError, LockedError, command_name

# A run waits this long for the lock file, because `is_locked` takes it for an instant in order to test it.
LOCK_TIMEOUT_S = 0.5
RESTORE_INTERVAL_S = 0.1
# This is Linux's `struct flock`: the type, whence, start, length and process id.
FLOCK = struct.Struct("hhqqi0q")


class LockFile:
    """A lock file that this process holds."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = _create_file_lock(path)
        self._lock.acquire(timeout=LOCK_TIMEOUT_S)
        self._inode = self._read_inode()
        self._checked_at = time.monotonic()

    def restore_if_deleted(self) -> None:
        """Create and lock the file again if it has been deleted. This is cheap enough to call in a loop."""
        now = time.monotonic()
        if now - self._checked_at < RESTORE_INTERVAL_S:
            return
        self._checked_at = now
        if self._lock.is_locked and self._read_inode() == self._inode:
            return
        with suppress(OSError):  # The next call tries again.
            self._lock.release()
            self._lock.acquire(blocking=False)
            self._inode = self._read_inode()

    def release(self) -> None:
        self._lock.release()

    def _read_inode(self) -> int | None:
        try:
            return Path(self._lock.lock_file).stat().st_ino
        except OSError:
            return None


@contextmanager
def hold_lock(path: Path) -> Iterator[LockFile]:
    """Hold the lock of a local file, or raise LockedError."""
    locked = LockedError(
        f"Another run holds the lock on {path}. Wait for it to end; `{command_name('status')}` shows its progress."
    )
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock_file = LockFile(path)
        except Timeout:
            raise locked from None
        except OSError as error:
            raise JobError(f"Cannot write beside {path}: {error.strerror}. Choose another location.") from None
        stack.callback(lock_file.release)
        if stack.enter_context(_open_folder_lock(path, take=True)):
            raise locked
        yield lock_file


def is_locked(path: Path) -> bool:
    """Return whether any process holds the lock of a local file."""
    with _open_folder_lock(path, take=False) as is_held:
        if is_held:
            return True
    file_lock = _create_file_lock(path)
    if not Path(file_lock.lock_file).exists():
        return False
    try:
        with file_lock.acquire(blocking=False):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


def _create_file_lock(path: Path) -> FileLock:
    return FileLock(f"{path.resolve()}.lock", thread_local=False)


@contextmanager
def _open_folder_lock(path: Path, *, take: bool) -> Iterator[bool]:
    """Yield whether someone else has locked the file's byte of its folder. With `take`, lock that byte meanwhile.

    A folder allows only shared locks, so each holder takes its own lock first and then looks for another. These locks
    belong to the descriptor, and so also keep apart two threads of one process.
    """
    is_held = False
    with ExitStack() as stack:
        if sys.platform == "linux":
            import fcntl

            path = path.resolve()
            offset = int.from_bytes(blake2b(os.fsencode(path.name), digest_size=7).digest())

            def call(command: int, lock_type: int) -> int:
                result = fcntl.fcntl(descriptor, command, FLOCK.pack(lock_type, os.SEEK_SET, offset, 1, 0))
                return int(FLOCK.unpack(result)[0])

            with suppress(OSError):  # The folder may be unreadable, or its file system may have no such locks.
                descriptor = os.open(path.parent, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                if take:
                    call(fcntl.F_OFD_SETLK, fcntl.F_RDLCK)
                    # Closing the descriptor would not be enough if a tool has forked a process that is still alive.
                    stack.callback(call, fcntl.F_OFD_SETLK, fcntl.F_UNLCK)
                is_held = call(fcntl.F_OFD_GETLK, fcntl.F_WRLCK) != fcntl.F_UNLCK
        yield is_held
