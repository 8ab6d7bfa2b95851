"""An open journal: its transactions, its runs, and what it remembers between them."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from msgspec import Struct

from bulkgen.errors import RunError
from bulkgen.facts.attempt import Attempt
from bulkgen.facts.row import VETOED
from bulkgen.journal.memory import Memory
from bulkgen.journal.packing import Dictionaries, Packer
from bulkgen.money.books import Books
from bulkgen.prompts.request import Recipe, Request, decode_request
from bulkgen.text import encode_json

decode_attempt = msgspec.json.Decoder(Attempt).decode


class DamagedRecordError(Exception):
    pass


class Run(Struct):
    number: int
    # run, retry, cancel, preview, or restore for what was taken from an output.
    command: str
    provider: str | None
    started_at: float
    first_attempt: int
    ended_at: float | None = None
    stopped: str | None = None
    # None until the run ends, and for one that was killed.
    books: Books | None = None
    stop_message: str | None = None
    # It has no exit code yet: it is going on, or was killed. Format 1 kept neither this nor the code.
    is_open: bool = False
    exit_code: int | None = None
    # When the budget that stopped it starts again.
    budget_renews_at: float | None = None
    is_undone: bool = False
    # By name, why each endpoint was retired.
    retired: dict[str, str] = {}

    @property
    def preview_run(self) -> int:
        return self.number if self.command == "preview" else 0


class Journal:
    def __init__(self, db: sqlite3.Connection, is_in_place: Callable[[], bool] = lambda: True) -> None:
        self.db, self._is_in_place = db, is_in_place
        self._dictionaries = Dictionaries(db)
        self.unpack = self._dictionaries.unpack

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

    def one(self, query: str, *parameters: object) -> Any:
        found = self.db.execute(query, parameters).fetchone()
        return found[0] if found else None

    def next_number(self, table: str) -> int:
        return int(self.one(f"SELECT coalesce(max(number), 0) + 1 FROM {table}"))

    def next_attempt(self) -> int:
        return max(self.next_number("attempts"), self.next_number("openings"))

    def size(self) -> int:
        return int(self.one("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"))

    def packer(self, subject: str) -> Packer:
        return Packer(self._dictionaries, subject)

    def memory(self) -> Memory:
        return msgspec.json.decode(self.one("SELECT value FROM memory") or b"{}", type=Memory)

    @contextmanager
    def remembering(self) -> Iterator[Memory]:
        """The memory, to be changed in place."""
        with self.transaction():
            yield (memory := self.memory())
            self.db.execute("REPLACE INTO memory VALUES (1, ?)", (encode_json(memory),))

    def recipes(self) -> dict[str, Recipe]:
        return {name: msgspec.json.decode(each, type=Recipe) for name, each in self.db.execute("SELECT * FROM recipes")}

    def last_recipe(self) -> Recipe | None:
        return self.recipes().get(self.memory().last_run.recipe or "")

    def keep_recipe(self, name: str, recipe: Recipe) -> None:
        self.db.execute("INSERT OR IGNORE INTO recipes VALUES (?, ?)", (name, encode_json(recipe)))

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
        return self.attempt_in(self.one("SELECT record FROM attempts WHERE number = ?", number))

    def attempt_in(self, record: bytes) -> Attempt:
        try:
            return decode_attempt(self.unpack(record))
        except (TypeError, UnicodeError) as error:
            raise DamagedRecordError from error

    def note_on(self, attempt: int) -> str:
        """The editor's, with which she rejected it."""
        query = """SELECT message FROM attempts a JOIN verdicts v USING (request)
            WHERE a.number = ?1 AND attempt = ?1 AND says = ?2 ORDER BY v.number DESC"""
        return str(self.one(query, attempt, VETOED) or "")

    def tool_results(self, attempt: int) -> dict[int, str]:
        """The results of a reply's tool calls, by their place in it."""
        return dict(self.db.execute("SELECT place, result FROM tool_results WHERE attempt = ?", (attempt,)))

    def request(self, number: int) -> Request | None:
        body = self.one("SELECT body FROM requests WHERE number = ?", number)
        return decode_request(self.unpack(body)) if body else None
