"""The journal's file: opening it, making sure that it is ours, and bringing it to today's format."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
import zstandard

from bulkgen.errors import JobError, RunError
from bulkgen.io.storage import replace_atomically
from bulkgen.records import JOURNAL_FORMAT
from bulkgen.state.journal import DamagedRecordError, Journal

APPLICATION_ID = int.from_bytes(b"bulk")
BUSY_S = 60
DAMAGED = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
# Told the share of an upgrade that is done, now and then. It ends the upgrade by raising.
UpgradeWatch = Callable[[float], None]


def has_journal(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


@contextmanager
def open_to_write(path: Path, watch: UpgradeWatch) -> Iterator[Journal]:
    """Create or upgrade the journal as needed. The caller holds the lock."""
    with _explained(path), closing(_connect(path, "rwc")) as db:
        if (version := _format_of(db, path)) == 0:
            _create(db)
        elif version < JOURNAL_FORMAT:
            with _upgraded_copy(db, watch) as copy:
                # One transaction of the old file, so a kill or a full disk leaves that as it was.
                copy.db.backup(db)
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        opened = _inodes(path)
        try:
            yield Journal(db, lambda: _inodes(path) == opened)
        finally:
            if _inodes(path) != opened:
                _write_again(db, path)


def _files_of(path: Path) -> list[Path]:
    return [Path(f"{path.resolve()}{suffix}") for suffix in ("", "-wal", "-shm")]


def _inodes(path: Path) -> list[int] | None:
    try:
        return [file.stat().st_ino for file in _files_of(path)]
    except FileNotFoundError:
        return None


def _write_again(db: sqlite3.Connection, path: Path) -> None:
    """An open file outlives its name, so all that was paid for is still at hand."""
    with replace_atomically(path) as draft:
        with closing(sqlite3.connect(draft)) as copy:
            db.backup(copy)
        db.close()
        for log in _files_of(path)[1:]:
            log.unlink(missing_ok=True)


@contextmanager
def open_again(path: Path) -> Iterator[Journal]:
    """A second connection to a journal that this process has open to write."""
    with _explained(path), closing(_connect(path, "rw")) as db:
        yield Journal(db)


@contextmanager
def open_to_read(path: Path, watch: UpgradeWatch) -> Iterator[Journal]:
    """The file stays as it is: one of an older format is read through an upgraded copy."""
    with _explained(path), closing(_connect(path, _reading_mode(path))) as db:
        if (version := _format_of(db, path)) == JOURNAL_FORMAT:
            yield Journal(db)
        else:
            with _upgraded_copy(db, watch) if version else temporary() as journal:
                yield journal


def _reading_mode(path: Path) -> str:
    """SQLite wants to write beside a journal even to read it, unless it is told that nobody else is writing."""
    if os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
        return "rw"
    return "ro" if _files_of(path)[1].exists() else "ro&immutable=1"


@contextmanager
def temporary(like: Journal | None = None) -> Iterator[Journal]:
    """A journal that leaves no file: an empty one, or a copy."""
    with _explained("in the temporary folder"), closing(_connect(None, "")) as db:
        if like:
            like.db.backup(db)
        else:
            _create(db)
        yield Journal(db)


@contextmanager
def _upgraded_copy(old: sqlite3.Connection, watch: UpgradeWatch) -> Iterator[Journal]:
    from bulkgen.state.migrations import copy_from_format_1

    with temporary() as journal:
        with Journal(old).snapshot(), journal.transaction():
            copy_from_format_1(old, journal, watch)
        yield journal


@contextmanager
def _explained(name: object) -> Iterator[None]:
    start_afresh = "Move it away to resume from the output alone."
    try:
        yield
    except sqlite3.Error as error:
        is_damaged = getattr(error, "sqlite_errorname", "").startswith(DAMAGED)
        advice = start_afresh if is_damaged else "Check its disk, and that of the temporary folder."
        raise RunError(f"The journal {name} failed: {error}. {advice}") from error
    except (zstandard.ZstdError, msgspec.DecodeError, DamagedRecordError) as error:
        raise RunError(f"The journal {name} holds a damaged record. {start_afresh}") from error


def _connect(path: Path | None, mode: str) -> sqlite3.Connection:
    address = f"{path.resolve().as_uri()}?mode={mode}" if path else ""
    db = sqlite3.connect(address, timeout=BUSY_S, isolation_level=None, uri=True)
    try:
        # In WAL mode NORMAL survives a killed process; only a power cut can lose the last commits.
        db.executescript("PRAGMA synchronous = NORMAL; PRAGMA cache_size = -16000; PRAGMA temp_store = FILE")
        db.executescript("PRAGMA secure_delete = OFF; PRAGMA journal_size_limit = 33554432")
    except sqlite3.DatabaseError as error:
        db.close()
        if error.sqlite_errorname == "SQLITE_NOTADB":
            raise _not_ours(path) from None
        raise
    return db


def _format_of(db: sqlite3.Connection, path: Path) -> int:
    """0 for an empty file."""
    query = "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
    owner, version, tables = db.execute(query).fetchone()
    if tables and owner != APPLICATION_ID:
        raise _not_ours(path)
    if version > JOURNAL_FORMAT:
        raise JobError(f"{path} was written by a newer bulkgen. Upgrade bulkgen to use it.")
    return int(version)


def _not_ours(path: Path | None) -> JobError:
    return JobError(f"{path} is not a bulkgen journal, and is left alone. Move it, or set journal.")


def _create(db: sqlite3.Connection) -> None:
    tables = Path(__file__).with_name("schema.sql").read_text()
    marks = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {JOURNAL_FORMAT};"
    db.executescript(f"PRAGMA page_size = 16384; PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; {tables} {marks} COMMIT")
