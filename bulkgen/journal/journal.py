"""The journal file: opening it, its runs, and what it remembers between them."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from bulkgen.errors import JobError, RunError
from bulkgen.facts.attempt import Attempt
from bulkgen.money.books import Books
from bulkgen.prompts.request import Recipe
from bulkgen.text import encode_json

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"bulk")
BUSY_S = 60

decode_attempt = msgspec.json.Decoder(Attempt).decode


class Run(Struct):
    number: int
    # run, retry, preview, or restore for what was taken from an output.
    command: str
    provider: str | None
    started_at: float
    first_attempt: int
    ended_at: float | None = None
    stopped: str | None = None
    # None until the run ends, and for one that was killed.
    books: Books | None = None
    stop_message: str | None = None


class Journal:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.db.execute("BEGIN IMMEDIATE")
        with self.db:
            yield

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Read one state of the journal, while a run may be writing."""
        self.db.execute("BEGIN")
        with self.db:
            yield

    def one(self, query: str, *parameters: object) -> Any:
        found = self.db.execute(query, parameters).fetchone()
        return found[0] if found else None

    def recall(self, name: str) -> Any:
        stored = self.one("SELECT value FROM memory WHERE name = ?", name)
        return None if stored is None else msgspec.json.decode(stored)

    def remember(self, name: str, value: object) -> None:
        self.db.execute("REPLACE INTO memory VALUES (?, ?)", (name, encode_json(value)))

    def recipes(self) -> dict[str, Recipe]:
        return {name: msgspec.json.decode(each, type=Recipe) for name, each in self.db.execute("SELECT * FROM recipes")}

    def keep_recipe(self, name: str, recipe: Recipe) -> None:
        self.db.execute("INSERT OR IGNORE INTO recipes VALUES (?, ?)", (name, encode_json(recipe)))

    def start_run(self, command: str, provider: str | None, now: float) -> Run:
        number = self.one("SELECT coalesce(max(id), 0) + 1 FROM runs")
        run = Run(number, command, provider, now, self.next_attempt())
        self.save_run(run)
        return run

    def save_run(self, run: Run) -> None:
        self.db.execute("REPLACE INTO runs VALUES (?, ?)", (run.number, encode_json(run)))

    def runs(self) -> list[Run]:
        return [msgspec.json.decode(run, type=Run) for (run,) in self.db.execute("SELECT run FROM runs ORDER BY id")]

    def next_attempt(self) -> int:
        return int(self.one("SELECT coalesce(max(id), 0) + 1 FROM attempts"))

    def attempt(self, number: int) -> Attempt:
        return decode_attempt(self.one("SELECT record FROM records WHERE id = ?", number))

    def attempts_of(self, run: Run, *, live: bool = False) -> Iterator[Attempt]:
        """In a live run, an attempt with no reply is in flight, not interrupted, and is left out."""
        query = "SELECT record, unanswered FROM records WHERE id >= ? ORDER BY id"
        for record, unanswered in self.db.execute(query, (run.first_attempt,)):
            attempt = decode_attempt(record)
            if attempt.run != run.number or attempt.restored is not None:
                return
            if not (live and unanswered and run.ended_at is None):
                yield attempt

    def books_of(self, run: Run, *, live: bool = False) -> Books:
        if run.books is not None:
            return run.books
        books = Books()
        for attempt in self.attempts_of(run, live=live):
            books.record(attempt)
        return books

    def spending(self, *, live: bool = False) -> list[tuple[Run, Books]]:
        runs = self.runs()
        return [(run, self.books_of(run, live=live and run is runs[-1])) for run in runs]

    def books(self, *, live: bool = False) -> Books:
        return Books.total(books for _, books in self.spending(live=live))

    def close_killed_runs(self) -> None:
        for run in self.runs():
            if run.books is None:
                run.books = self.books_of(run)
                self.save_run(run)


@contextmanager
def open_journal(path: Path | None, *, create: bool = False, copy: bool = False) -> Iterator[Journal]:
    """With no path, an empty journal that leaves no file; with `copy`, such a journal filled from the path's."""
    try:
        with closing(_connect(None if copy else path, create)) as db:
            if copy:
                with closing(_connect(path, create=False)) as original:
                    original.backup(db)
            if not db.execute("PRAGMA user_version").fetchone()[0]:
                _create(db)
            yield Journal(db)
    except sqlite3.Error as error:
        advice = "Move it away to resume from the output alone." if "malformed" in str(error) else "Check the disk."
        raise RunError(f"The journal {path or 'in the temporary folder'} failed: {error}. {advice}") from error


def is_usable(path: Path) -> bool:
    """SQLite needs to write beside a journal even to read it."""
    return path.is_file() and path.stat().st_size > 0 and os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)


def _connect(path: Path | None, create: bool) -> sqlite3.Connection:
    address = f"{path.resolve().as_uri()}?mode={'rwc' if create else 'rw'}" if path else ""
    db = sqlite3.connect(address, timeout=BUSY_S, isolation_level=None, uri=True)
    try:
        _require_ours(db, path)
    except JobError:
        db.close()
        raise
    # In WAL mode this survives a killed process; only a power cut can lose the last commits.
    db.executescript("PRAGMA synchronous = NORMAL; PRAGMA cache_size = -16000; PRAGMA temp_store = FILE")
    db.executescript("PRAGMA wal_autocheckpoint = 1000; PRAGMA journal_size_limit = 33554432")
    return db


def _require_ours(db: sqlite3.Connection, path: Path | None) -> None:
    foreign = JobError(f"{path} is not a bulkgen journal, and is left alone. Move it, or set journal.")
    try:
        query = "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
        owner, version, tables = db.execute(query).fetchone()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname == "SQLITE_NOTADB":
            raise foreign from None
        raise
    if tables and owner != APPLICATION_ID:
        raise foreign
    if version > FORMAT:
        raise JobError(f"{path} was written by a newer bulkgen. Upgrade bulkgen to use it.")


def _create(db: sqlite3.Connection) -> None:
    tables = Path(__file__).with_name("schema.sql").read_text()
    marks = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT};"
    db.executescript(f"PRAGMA page_size = 16384; PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; {tables} {marks} COMMIT")
