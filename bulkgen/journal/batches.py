"""Keeps our batches, and the lines of them that are still to be collected."""

from collections.abc import Iterable, Iterator

import msgspec

from bulkgen.facts.batch import BatchLine, SentBatch
from bulkgen.journal.journal import Journal
from bulkgen.text import encode_json

PAGE_LINES = 500
_decode_line = msgspec.json.Decoder(BatchLine).decode


class BatchBook:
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
        found = self._journal.one("SELECT line FROM batch_lines WHERE token = ? AND number = ?", token, number)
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
        return bool(self._journal.one("SELECT 1 FROM batch_lines LIMIT 1"))

    def held(self) -> tuple[float, int]:
        """The dollars and tokens that are reserved for all lines."""
        usd, tokens = self._db.execute("SELECT total(held_usd), total(held_tokens) FROM batch_lines").fetchone()
        return usd, int(tokens)

    def line_for(self, request: int, row: int) -> BatchLine | None:
        """One that would answer the row."""
        query = "SELECT line FROM batch_lines WHERE request = ? AND (row = ? OR NOT private) ORDER BY private DESC"
        found = self._journal.one(query, request, row)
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
