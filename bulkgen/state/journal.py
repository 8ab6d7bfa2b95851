"""An open journal, with its transactions and access to single records."""

import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import msgspec

from bulkgen.errors import RunError
from bulkgen.io.chunks import chunk_by_count
from bulkgen.records import (
    EDITOR_REJECTED,
    Attempt,
    JobState,
    Request,
    RequestTemplate,
    Run,
    decode_attempt,
    decode_request,
)
from bulkgen.state.compression import Compressor, Dictionaries
from bulkgen.text import encode_json

ROWS_PER_INSERT = 32


class DamagedRecordError(Exception):
    """A record in the journal is missing or cannot be decoded."""


class Journal:
    """A connection to the SQLite file that holds a job's history. The functions in `database.py` open one."""

    def __init__(self, db: sqlite3.Connection, is_file_present: Callable[[], bool] = lambda: True) -> None:
        self.db = db
        self._is_file_present = is_file_present
        self._dictionaries = Dictionaries(db)
        self._state_being_updated: JobState | None = None
        # The steps of a job skip numbers, so that a run has the same number in each of their journals.
        self.min_run_number = 1
        # While a run plans for a second time, this is its number.
        self.continued_run_number = 0
        # This is a bound method rather than a wrapper, because it is called for every row.
        self.decompress = self._dictionaries.decompress

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Start a write transaction, or join the one that is already open."""
        if self.db.in_transaction:
            yield
            return
        self.db.execute("BEGIN IMMEDIATE")
        with self.db:
            yield
            self._dictionaries.save()

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Read one consistent state of the journal, even while a run is writing to it."""
        self.db.execute("BEGIN")
        with self.db:
            yield

    @contextmanager
    def temporary_tables(self) -> Iterator[None]:
        """Drop the temporary tables that the block has created, so that another plan can be built afterwards."""
        existing = self._list_temporary_tables()
        yield
        self.drop_temporary_tables(keep=existing)

    def drop_temporary_tables(self, keep: Collection[str] = ()) -> None:
        """Drop the tables that a command has left on this connection, so that another command can create its own."""
        for name in self._list_temporary_tables().difference(keep):
            self.db.execute(f"DROP TABLE temp.{name}")

    def _list_temporary_tables(self) -> set[str]:
        return {name for (name,) in self.db.execute("SELECT name FROM sqlite_temp_master WHERE type = 'table'")}

    def require_file_present(self) -> None:
        """Raise RunError if the journal's file has been deleted or moved since it was opened."""
        if not self._is_file_present():
            raise RunError(
                "The run stopped because its journal was deleted or moved. bulkgen has put the journal back, with the "
                "answers so far. Run the same command again to continue, and leave the journal in place until it ends."
            )

    def scalar(self, query: str, *parameters: object) -> Any:
        """Return the first column of the query's first result, or None if there is no result."""
        result = self.db.execute(query, parameters).fetchone()
        return result[0] if result else None

    def insert_rows(self, statement: str, rows: Iterable[tuple[object, ...]]) -> None:
        """Run an INSERT for many rows, several at a time, which is quicker than `executemany`.

        The statement has `{rows}` after VALUES. It should say OR FAIL, so that SQLite does not prepare to undo it on
        its own. An error rolls back the whole transaction anyway.
        """
        for chunk in chunk_by_count(rows, ROWS_PER_INSERT):
            placeholders = f"({'?, ' * (len(chunk[0]) - 1)}?)"
            if len(chunk) == ROWS_PER_INSERT:
                self.db.execute(statement.format(rows=", ".join([placeholders] * len(chunk))), [*chain(*chunk)])
            else:  # A statement for each other number of rows would have to be compiled.
                self.db.executemany(statement.format(rows=placeholders), chunk)

    def next_number(self, table: str) -> int:
        """Return the next unused value of a table's `number` column."""
        return int(self.scalar(f"SELECT coalesce(max(number), 0) + 1 FROM {table}"))

    def next_run_number(self) -> int:
        return self.continued_run_number or max(self.next_number("runs"), self.min_run_number)

    def next_attempt_number(self) -> int:
        return max(self.next_number("attempts"), self.next_number("openings"))

    def size_in_bytes(self) -> int:
        return int(self.scalar("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"))

    def compressor(self, subject: str) -> Compressor:
        return Compressor(self._dictionaries, subject)

    def state(self) -> JobState:
        """Return a copy of the job's state as it was last saved."""
        return msgspec.json.decode(self.scalar("SELECT value FROM memory") or b"{}", type=JobState)

    @contextmanager
    def update_state(self) -> Iterator[JobState]:
        """Yield the job's state to be changed in place, and then save it, all in one transaction.

        A nested call yields the same object, so that the outer call does not overwrite what the inner one changed.
        """
        if self._state_being_updated is not None:
            yield self._state_being_updated
            return
        with self.transaction():
            job_state = self.state()
            self._state_being_updated = job_state
            try:
                yield job_state
            finally:
                self._state_being_updated = None
            self.db.execute("REPLACE INTO memory VALUES (1, ?)", (encode_json(job_state),))

    def request_templates(self) -> dict[str, RequestTemplate]:
        """Return every stored template, by name."""
        stored = self.db.execute("SELECT name, recipe FROM recipes")
        return {name: msgspec.json.decode(template, type=RequestTemplate) for name, template in stored}

    def last_request_template(self) -> RequestTemplate | None:
        return self.request_templates().get(self.state().last_run.request_template or "")

    def save_request_template(self, name: str, request_template: RequestTemplate) -> None:
        self.db.execute("INSERT OR IGNORE INTO recipes VALUES (?, ?)", (name, encode_json(request_template)))

    def start_run(self, command: str, provider: str | None, now: float) -> Run:
        run = Run(
            self.next_run_number(), command, provider, now, self.next_attempt_number(), is_open=command != "restore"
        )
        self.save_run(run)
        return run

    def save_run(self, run: Run) -> None:
        self.db.execute("REPLACE INTO runs VALUES (?, ?)", (run.number, encode_json(run)))

    def runs(self) -> list[Run]:
        """Return every run, oldest first."""
        stored = self.db.execute("SELECT run FROM runs ORDER BY number")
        return [msgspec.json.decode(run, type=Run) for (run,) in stored]

    def attempt(self, number: int) -> Attempt:
        return self.decode_record(self.scalar("SELECT record FROM attempts WHERE number = ?", number))

    def decode_record(self, record: bytes) -> Attempt:
        """Decompress and decode the record of an attempt."""
        try:
            return decode_attempt(self.decompress(record))
        except (TypeError, UnicodeError) as error:
            raise DamagedRecordError from error

    def rejection_note(self, attempt: int) -> str:
        """Return the note with which an editor last rejected the attempt, or an empty string."""
        query = """SELECT message FROM attempts JOIN verdicts USING (request)
            WHERE attempts.number = ?1 AND attempt = ?1 AND says = ?2 ORDER BY verdicts.number DESC"""
        return str(self.scalar(query, attempt, EDITOR_REJECTED) or "")

    def tool_results(self, attempt: int) -> dict[int, str]:
        """Return the results of a reply's tool calls, by the index of the call."""
        return dict(self.db.execute("SELECT place, result FROM tool_results WHERE attempt = ?", (attempt,)))

    def request(self, number: int) -> Request | None:
        """Return a request, or None if its body was pruned or never stored."""
        body = self.scalar("SELECT body FROM requests WHERE number = ?", number)
        return decode_request(self.decompress(body)) if body else None
