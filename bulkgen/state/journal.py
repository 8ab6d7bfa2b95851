"""An open journal: its transactions, its runs, and what it remembers between them."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from bulkgen.errors import RunError
from bulkgen.records import (
    VETOED,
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


class DamagedRecordError(Exception):
    pass


class Journal:
    def __init__(self, db: sqlite3.Connection, is_in_place: Callable[[], bool] = lambda: True) -> None:
        self.db, self._is_in_place = db, is_in_place
        self._dictionaries = Dictionaries(db)
        self.decompress = self._dictionaries.decompress

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Inside another transaction it is part of that one."""
        if self.db.in_transaction:
            yield
            return
        self.db.execute("BEGIN IMMEDIATE")
        with self.db:
            yield
            self._dictionaries.save()

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Read one state of the journal, while a run may be writing."""
        self.db.execute("BEGIN")
        with self.db:
            yield

    def require_in_place(self) -> None:
        if not self._is_in_place():
            raise RunError("The journal was deleted or moved during the run, and is written again. Run again to go on.")

    def scalar(self, query: str, *parameters: object) -> Any:
        found = self.db.execute(query, parameters).fetchone()
        return found[0] if found else None

    def next_number(self, table: str) -> int:
        return int(self.scalar(f"SELECT coalesce(max(number), 0) + 1 FROM {table}"))

    def next_attempt(self) -> int:
        return max(self.next_number("attempts"), self.next_number("openings"))

    def size(self) -> int:
        return int(self.scalar("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"))

    def compressor(self, subject: str) -> Compressor:
        return Compressor(self._dictionaries, subject)

    def state(self) -> JobState:
        return msgspec.json.decode(self.scalar("SELECT value FROM memory") or b"{}", type=JobState)

    @contextmanager
    def update_state(self) -> Iterator[JobState]:
        """The memory, to be changed in place."""
        with self.transaction():
            yield (job_state := self.state())
            self.db.execute("REPLACE INTO memory VALUES (1, ?)", (encode_json(job_state),))

    def request_templates(self) -> dict[str, RequestTemplate]:
        return {
            name: msgspec.json.decode(each, type=RequestTemplate)
            for name, each in self.db.execute("SELECT * FROM recipes")
        }

    def last_request_template(self) -> RequestTemplate | None:
        return self.request_templates().get(self.state().last_run.request_template or "")

    def save_request_template(self, name: str, request_template: RequestTemplate) -> None:
        self.db.execute("INSERT OR IGNORE INTO recipes VALUES (?, ?)", (name, encode_json(request_template)))

    def start_run(self, command: str, provider: str | None, now: float) -> Run:
        run = Run(self.next_number("runs"), command, provider, now, self.next_attempt(), is_open=command != "restore")
        self.save_run(run)
        return run

    def save_run(self, run: Run) -> None:
        self.db.execute("REPLACE INTO runs VALUES (?, ?)", (run.number, encode_json(run)))

    def runs(self) -> list[Run]:
        stored = self.db.execute("SELECT run FROM runs ORDER BY number")
        return [msgspec.json.decode(run, type=Run) for (run,) in stored]

    def attempt(self, number: int) -> Attempt:
        return self.attempt_in(self.scalar("SELECT record FROM attempts WHERE number = ?", number))

    def attempt_in(self, record: bytes) -> Attempt:
        try:
            return decode_attempt(self.decompress(record))
        except (TypeError, UnicodeError) as error:
            raise DamagedRecordError from error

    def note_on(self, attempt: int) -> str:
        """The editor's, with which she rejected it."""
        query = """SELECT message FROM attempts a JOIN verdicts v USING (request)
            WHERE a.number = ?1 AND attempt = ?1 AND says = ?2 ORDER BY v.number DESC"""
        return str(self.scalar(query, attempt, VETOED) or "")

    def tool_results(self, attempt: int) -> dict[int, str]:
        """The results of a reply's tool calls, by their place in it."""
        return dict(self.db.execute("SELECT place, result FROM tool_results WHERE attempt = ?", (attempt,)))

    def request(self, number: int) -> Request | None:
        body = self.scalar("SELECT body FROM requests WHERE number = ?", number)
        return decode_request(self.decompress(body)) if body else None
