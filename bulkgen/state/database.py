"""Opens the journal's SQLite file, checks that bulkgen wrote it, and upgrades it to the current format."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path

import msgspec
import zstandard

from bulkgen.errors import JobError, RunError
from bulkgen.io.permissions import Permissions, apply_permissions, create_file, read_permissions
from bulkgen.io.storage import replace_atomically
from bulkgen.records import JOURNAL_FORMAT
from bulkgen.state.journal import DamagedRecordError, Journal

APPLICATION_ID = int.from_bytes(b"bulk")
BUSY_TIMEOUT_S = 60
MIN_SQLITE_VERSION = (3, 35)
CORRUPTION_ERRORS = ("SQLITE_CORRUPT", "SQLITE_NOTADB")

# An upgrade calls this now and then with the fraction that is done. It can cancel the upgrade by raising.
UpgradeProgressCallback = Callable[[float], None]

# Not every build of SQLite lets two threads use a connection at the same time.
_empty_database_lock = threading.Lock()


def has_journal(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


@contextmanager
def open_to_write(
    path: Path, on_upgrade_progress: UpgradeProgressCallback, *, like: Permissions | None = None
) -> Iterator[Journal]:
    """Open the journal, creating or upgrading it if necessary. The caller must hold the lock.

    A new journal gets the permissions in `like`, or follows the umask.
    """
    if not has_journal(path):
        _create_empty_file(path, like)
    with _translate_errors(path), closing(_connect(path, "rwc")) as db:
        version = _read_format(db, path)
        if version == 0:
            _create_schema(db)
        elif version < JOURNAL_FORMAT:
            with _upgraded_copy(db, version, on_upgrade_progress) as copy:
                # The backup is one transaction, so a kill or a full disk leaves the old file as it was.
                copy.db.backup(db)
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        files = _sqlite_files(path)
        original_inodes = _read_inodes(files)
        permissions = _share_permissions(path)
        try:
            yield Journal(db, lambda: _read_inodes(files) == original_inodes)
        finally:
            if _read_inodes(files) != original_inodes:
                _recreate_file(db, path, permissions)


@contextmanager
def open_second_connection(path: Path) -> Iterator[Journal]:
    """Open a second connection to a journal that this process already has open for writing."""
    with _translate_errors(path), closing(_connect(path, "rw")) as db:
        yield Journal(db)


@contextmanager
def open_to_read(path: Path, on_upgrade_progress: UpgradeProgressCallback) -> Iterator[Journal]:
    """Open the journal without changing it. A journal of an older format is read through an upgraded copy."""
    with _translate_errors(path), closing(_connect(path, _choose_read_mode(path))) as db:
        version = _read_format(db, path)
        if version == JOURNAL_FORMAT:
            yield Journal(db)
        elif version == 0:
            with open_temporary() as journal:
                yield journal
        else:
            with _upgraded_copy(db, version, on_upgrade_progress) as journal:
                yield journal


@contextmanager
def open_temporary(source: Journal | None = None) -> Iterator[Journal]:
    """Open a journal that leaves no file behind. It is empty, or a copy of the given one."""
    with _translate_errors("in the temporary folder"), closing(_connect(None, "")) as db:
        if source:
            source.db.backup(db)
        else:
            with _empty_database_lock:
                _open_empty_database().backup(db)
        yield Journal(db)


def save_journal(journal: Journal, path: Path) -> None:
    """Write the journal to a new file. Raise RunError if it is damaged, so that it replaces no good copy."""
    with _translate_errors("in the temporary folder"), closing(sqlite3.connect(path)) as copy:
        copy.execute("PRAGMA synchronous = OFF")
        journal.db.backup(copy)
        if copy.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise RunError("The journal is damaged. Move it away to resume without it.")


def _connect(path: Path | None, mode: str) -> sqlite3.Connection:
    """Connect to the file, or to a temporary database if there is no path."""
    if sqlite3.sqlite_version_info < MIN_SQLITE_VERSION:
        needed = ".".join(map(str, MIN_SQLITE_VERSION))
        raise JobError(
            f"bulkgen needs SQLite {needed} or later, and this Python has {sqlite3.sqlite_version}. "
            "Upgrade the system's SQLite, or use a Python that brings its own."
        )
    uri = f"{path.resolve().as_uri()}?mode={mode}" if path else ""
    db = sqlite3.connect(uri, timeout=BUSY_TIMEOUT_S, isolation_level=None, uri=True)
    try:
        # In WAL mode, NORMAL survives a killed process. Only a power cut can lose the last commits.
        db.executescript("PRAGMA synchronous = NORMAL; PRAGMA cache_size = -16000; PRAGMA temp_store = FILE")
        db.executescript("PRAGMA secure_delete = OFF; PRAGMA journal_size_limit = 33554432")
    except sqlite3.DatabaseError as error:
        db.close()
        if error.sqlite_errorname == "SQLITE_NOTADB":
            raise _not_a_journal_error(path) from None
        raise
    return db


def _choose_read_mode(path: Path) -> str:
    """Return a mode in which the file can be read.

    SQLite creates files beside a database even to read it, unless it is told that the database is immutable.
    """
    if os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
        return "rw"
    _, write_ahead_log, _ = _sqlite_files(path)
    return "ro" if write_ahead_log.exists() else "ro&immutable=1"


def _read_format(db: sqlite3.Connection, path: Path) -> int:
    """Return the journal's format, or 0 for an empty file. Raise JobError if this release cannot use the file."""
    query = "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
    application_id, version, table_count = db.execute(query).fetchone()
    if table_count and application_id != APPLICATION_ID:
        raise _not_a_journal_error(path)
    if version > JOURNAL_FORMAT:
        raise JobError(f"{path} was written by a newer bulkgen. Upgrade bulkgen to use it.")
    return int(version)


def _create_schema(db: sqlite3.Connection) -> None:
    schema = Path(__file__).with_name("schema.sql").read_text()
    header = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {JOURNAL_FORMAT};"
    db.executescript(f"PRAGMA page_size = 16384; PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; {schema} {header} COMMIT")


@cache
def _open_empty_database() -> sqlite3.Connection:
    """Return an empty journal to copy from. A job with steps opens many, and a copy is ten times quicker to make."""
    db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    _create_schema(db)
    return db


@contextmanager
def _upgraded_copy(old_db: sqlite3.Connection, version: int, on_progress: UpgradeProgressCallback) -> Iterator[Journal]:
    from bulkgen.state.migrations import MIGRATIONS  # Few commands ever need it.

    with open_temporary() as journal:
        with Journal(old_db).snapshot(), journal.transaction():
            MIGRATIONS[version](old_db, journal, on_progress)
        yield journal


def _sqlite_files(path: Path) -> list[Path]:
    """Return the paths of the database, its write-ahead log and its shared memory."""
    real_path = path.resolve()
    return [Path(f"{real_path}{suffix}") for suffix in ("", "-wal", "-shm")]


def _read_inodes(files: list[Path]) -> list[int] | None:
    try:
        return [file.stat().st_ino for file in files]
    except FileNotFoundError:
        return None


def _create_empty_file(path: Path, like: Permissions | None) -> None:
    """Create the journal's file, because SQLite would never let the group write to it, whatever the umask."""
    with suppress(OSError):  # The file may exist. SQLite reports any other problem when it opens the file.
        create_file(path.resolve(), private=like is not None)
    if like:
        with suppress(OSError):
            apply_permissions(path, like.writable())


def _share_permissions(path: Path) -> Permissions | None:
    """Give the journal's permissions to the files beside it, and return them. SQLite copies only the mode."""
    permissions = read_permissions(path)
    for side_file in _sqlite_files(path)[1:]:
        if permissions and read_permissions(side_file) not in (None, permissions):
            with suppress(OSError):  # The file may have just been deleted.
                apply_permissions(side_file, permissions)
    return permissions


def _recreate_file(db: sqlite3.Connection, path: Path, permissions: Permissions | None) -> None:
    """Write a journal that was deleted or moved back to its path. The open connection can still read all of it."""
    with replace_atomically(path, like=permissions) as temp_path:
        with closing(sqlite3.connect(temp_path)) as copy:
            db.backup(copy)
        db.close()
        for side_file in _sqlite_files(path)[1:]:
            side_file.unlink(missing_ok=True)


@contextmanager
def _translate_errors(location: object) -> Iterator[None]:
    """Turn errors from SQLite and from decoding records into a RunError with advice."""
    corruption_advice = "Move it away to resume from the output alone."
    try:
        yield
    except sqlite3.Error as error:
        is_corrupt = getattr(error, "sqlite_errorname", "").startswith(CORRUPTION_ERRORS)
        advice = corruption_advice if is_corrupt else "Check its disk, and that of the temporary folder."
        raise RunError(f"The journal {location} failed: {error}. {advice}") from error
    except (zstandard.ZstdError, msgspec.DecodeError, DamagedRecordError) as error:
        raise RunError(f"The journal {location} holds a damaged record. {corruption_advice}") from error


def _not_a_journal_error(path: Path | None) -> JobError:
    return JobError(
        f"{path} is not a bulkgen journal, so it was not overwritten. Move it, or set journal to another file."
    )
