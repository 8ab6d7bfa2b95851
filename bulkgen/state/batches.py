"""A batch of ours, and what to do with it next. These are stored: add fields only at the end, with defaults.

A batch's lines are in the journal from the moment that each is written until its result is. While a request has a
line, nothing else sends it. This is what a kill leaves at each stage, and what the next run does about it:

    DRAFTED    Lines, and nothing at the provider.                   The lines are given back.
    INTENDED   An upload may exist, and so may the batch.            It is looked for. If it is not there, the lines
               A remote output holds the intent too.                 are given back and the upload is deleted.
    GUESSED    Batches of its size and age, any of which may be      Each is watched, and never touched. The ids in
               someone else's.                                       its results tell.
    OPEN       The batch, under a known id. It may be cancelling,    It is polled. Its results are read for the lines
               or have ended and be partly collected.                that are left: each goes with its attempt's commit.
    COLLECTED  No lines, and files of ours at the provider.          They are deleted once the output is published.
"""

from collections.abc import Iterable, Iterator
from enum import Enum, auto

import msgspec

from bulkgen.records import BatchLine, SentBatch
from bulkgen.state.journal import Journal
from bulkgen.text import encode_json


class Move(Enum):
    WAIT = auto()
    CANCEL = auto()
    COLLECT = auto()


def is_due(due_from: float, due_s: float | None, now: float) -> bool:
    return due_s is not None and now >= due_from + due_s


def next_move(*, has_ended: bool, is_cancelling: bool, is_unwanted: bool) -> Move:
    """For an open batch. A cancel is repeated until the provider shows it, since its reply proves nothing."""
    if has_ended:
        return Move.COLLECT
    return Move.CANCEL if is_unwanted and not is_cancelling else Move.WAIT


# Keeps our batches, and the lines of them that are still to be collected.


PAGE_LINES = 500
_decode_line = msgspec.json.Decoder(BatchLine).decode


class BatchStore:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._db = journal, journal.db

    def all(self) -> list[SentBatch]:
        stored = self._db.execute("SELECT batch FROM batches ORDER BY rowid")
        return [msgspec.json.decode(batch, type=SentBatch) for (batch,) in stored]

    def open(self) -> list[SentBatch]:
        return [batch for batch in self.all() if not batch.is_collected]

    def save(self, batch: SentBatch) -> None:
        saving = "INSERT INTO batches VALUES (?1, ?2) ON CONFLICT DO UPDATE SET batch = ?2"
        self._db.execute(saving, (batch.token, encode_json(batch)))

    def drop(self, token: str) -> None:
        with self._journal.transaction():
            self._db.execute("DELETE FROM batch_lines WHERE token = ?", (token,))
            self._db.execute("DELETE FROM batches WHERE token = ?", (token,))

    def drop_lines(self, batch: SentBatch) -> None:
        """For one that was never created. What is left of it is to be deleted, like a collected one's files."""
        self.drop(batch.token)
        if batch.leftovers or batch.may_have_strays:
            batch.is_collected = True
            self.save(batch)

    def add_lines(self, lines: Iterable[BatchLine]) -> None:
        with self._journal.transaction():
            self._db.executemany(
                "REPLACE INTO batch_lines VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (
                    (
                        each.token,
                        each.number,
                        each.request,
                        each.row,
                        each.is_private,
                        each.held_usd,
                        each.held_tokens,
                        encode_json(each),
                    )
                    for each in lines
                ),
            )

    def line(self, token: str, number: int) -> BatchLine | None:
        found = self._journal.scalar("SELECT line FROM batch_lines WHERE token = ? AND number = ?", token, number)
        return _decode_line(found) if found else None

    def pages(self, token: str) -> Iterator[list[BatchLine]]:
        """No query is left open between them."""
        query, after = (
            f"SELECT line FROM batch_lines WHERE token = ? AND number > ? ORDER BY number LIMIT {PAGE_LINES}",
            0,
        )
        while lines := [_decode_line(line) for (line,) in self._db.execute(query, (token, after)).fetchall()]:
            yield lines
            after = lines[-1].number

    @property
    def has_lines(self) -> bool:
        return bool(self._journal.scalar("SELECT 1 FROM batch_lines LIMIT 1"))

    def held(self) -> tuple[float, int]:
        """The dollars and tokens that are reserved for all lines."""
        usd, tokens = self._db.execute("SELECT total(held_usd), total(held_tokens) FROM batch_lines").fetchone()
        return usd, int(tokens)

    def line_for(self, request: int, row: int) -> BatchLine | None:
        """One that would answer the row."""
        query = "SELECT line FROM batch_lines WHERE request = ? AND (row = ? OR NOT private) ORDER BY private DESC"
        found = self._journal.scalar(query, request, row)
        return _decode_line(found) if found else None

    def lines_of(self, row: int, request: int) -> list[BatchLine]:
        """All that would answer the row."""
        query = "SELECT line FROM batch_lines WHERE request = ? AND (row = ? OR NOT private)"
        return [_decode_line(line) for (line,) in self._db.execute(query, (request, row))]

    def lines_of_unlisted(self) -> Iterator[tuple[str, str, BatchLine]]:
        """Each with its row's key and its request's hash."""
        query = """SELECT r.key, q.hash, line FROM batch_lines CROSS JOIN rows r ON r.number = row
            CROSS JOIN requests q ON q.number = request WHERE NOT position"""
        return ((key, request_hash, _decode_line(line)) for key, request_hash, line in self._db.execute(query))
