"""Brings a journal up to an output that it did not write: a lost journal, or another machine's run."""

from pathlib import Path

import msgspec
import pyarrow as pa

from bulkgen.decide import DONE, DUPLICATE, INVALID, KEPT, SEND
from bulkgen.facts.attempt import Attempt
from bulkgen.journal.journal import Journal, Run
from bulkgen.journal.recorder import RESULT
from bulkgen.money.books import Books
from bulkgen.output.parquet import COLUMNS, STATE, Manifest, RowState, read_tables
from bulkgen.text import Json, encode_json, load_json
from bulkgen.wire.reply import Usage

_decode_state = msgspec.json.Decoder(RowState).decode
LAST_ATTEMPT = ("latency_ms", "http_status", "request_id", "completion_id", "model", "billing_source")
MOST_REMEMBERED = 100


def knows(journal: Journal, manifest: Manifest) -> bool:
    """Whether the journal holds all that the output does."""
    return manifest.publication in _publications(journal)


def _publications(journal: Journal) -> list[str]:
    # Read in the order in which a publication moves, since a run may be moving it just now.
    unconfirmed, current, superseded = map(journal.recall, ("unconfirmed", "publication", "superseded"))
    return [name for name in (*(superseded or ()), *(unconfirmed or ()), current) if name]


def confirm(journal: Journal, publication: str, books: Books) -> None:
    """Earlier ones stay known: a reader may hold one still, or a backup may be put back."""
    earlier = [name for name in _publications(journal) if name != publication]
    journal.remember("superseded", earlier[-MOST_REMEMBERED:])
    journal.remember("publication", publication)
    journal.remember("published_books", books)
    journal.remember("unconfirmed", None)


def restore(journal: Journal, output: Path, manifest: Manifest, now: float) -> None:
    with journal.transaction():
        run = journal.start_run("restore", None, now)
        taken_over = manifest.memory.get("taken_over") or []
        run.ended_at, run.books = now, manifest.books.plus(_our_share(journal, taken_over), sign=-1)
        journal.save_run(run)
        for name, recipe in manifest.recipes.items():
            journal.keep_recipe(name, recipe)
        confirm(journal, manifest.publication, manifest.books)
        remembered = {"lacks_bodies": True, "taken_over": [*taken_over, manifest.publication][-MOST_REMEMBERED:]}
        for name, value in (manifest.memory | remembered).items():
            journal.remember(name, value)
        journal.db.execute("DELETE FROM rows")
        restorer = _Restorer(journal, run)
        for table in read_tables(output, COLUMNS.names):
            moments = table["changed_at"].cast(COLUMNS.field("changed_at").type).cast(pa.int64()).to_pylist()
            for row, changed_at in zip(table.drop_columns("changed_at").to_pylist(), moments, strict=True):
                restorer.add(row, changed_at)


def _our_share(journal: Journal, taken_over: list[str]) -> Books:
    """The spend in another run's output that came from this journal: that of our last publication to reach it."""
    landed = [books for name, books in (journal.recall("unconfirmed") or {}).items() if name in taken_over]
    books = landed[-1] if landed else journal.recall("published_books")
    return msgspec.convert(books or {}, Books, strict=False, str_keys=True)


class _Restorer:
    def __init__(self, journal: Journal, run: Run) -> None:
        self._journal, self._run = journal, run
        self._next_attempt = run.first_attempt

    def add(self, row: Json, changed_at: int | None) -> None:
        state = _decode_state(row[STATE])
        key = row["id"] if state.key is None else state.key or None
        request = self._request(key, state.hash, state.recipe)
        content = earlier = None
        if state.content_hash:
            # A kept row's usage is that of the earlier request, and so is filed there.
            former = self._request(key, state.content_hash, state.content_recipe)
            content = earlier = self._record(former, row, usage=state.fate == KEPT, content=True)
            self._result(former, "pending" if former == request and row["stale"] else "ok", answer=earlier)
        if request and state.fate != KEPT and (row["attempts"] or row["status"] == "ok"):
            own = self._record(request, row, usage=True, content=row["status"] == "ok")
            if row["status"] == "ok":
                content = own
                self._result(request, "ok", answer=own)
        set_aside = state.fate in (INVALID, DUPLICATE)
        if row["status"] == "failed" and not set_aside:
            self._result(request, "failed", row["error_code"], row["error_message"], state.rules)
        fate = DONE if row["status"] == "ok" and not earlier else SEND if state.fate == DONE else state.fate
        listed = (row["id"], key, request, fate, row["error_message"] if set_aside else None, earlier, content)
        self._journal.db.execute("INSERT INTO rows VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", (*listed, changed_at))

    def _request(self, key: str | None, digest: str | None, recipe: str | None) -> int | None:
        if digest is None:
            return None
        known: int | None = self._journal.one("SELECT id FROM requests WHERE key = ? AND hash = ?", key, digest)
        adding = "INSERT INTO requests VALUES (NULL, ?, ?, ?)"
        return known or self._journal.db.execute(adding, (key, digest, recipe)).lastrowid

    def _record(self, request: int | None, row: Json, *, usage: bool, content: bool) -> int:
        number, self._next_attempt = self._next_attempt, self._next_attempt + 1
        record = Attempt(number, self._run.number, row["id"], self._run.started_at, None, Usage(), restored=0)
        if usage:
            record.usage = Usage(*(row[name] for name in Usage.__struct_fields__))
            record.restored, record.usage_estimated = row["attempts"], row["usage_estimated"]
            for name in (*LAST_ATTEMPT, "model_requested", "finish_reason"):
                setattr(record, name, row[name])
        if content:
            record.text, record.reasoning, record.finish_reason = row["content"], row["reasoning"], row["finish_reason"]
            if row["tool_calls"]:
                record.message = {
                    "role": "assistant",
                    "content": record.text,
                    "tool_calls": load_json(row["tool_calls"]),
                }
        self._journal.db.execute("INSERT INTO attempts VALUES (?, ?, ?)", (number, request, encode_json(record)))
        return number

    def _result(
        self,
        request: int | None,
        state: str,
        code: str | None = None,
        message: str | None = None,
        rules: str | None = None,
        answer: int | None = None,
    ) -> None:
        self._journal.db.execute(RESULT, (request, state, code, message, rules, answer, answer, 0))
