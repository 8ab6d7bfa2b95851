"""Stores the batches that bulkgen sends to a provider, and decides what to do next with an open one.

A batch's line is in the journal from the moment it is written until its result is recorded. While a request has a line,
nothing else sends it. A line with a pack has a record for each of its rows, and these are deleted together.

A kill can leave a batch at any stage, and the next run continues from there:

    DRAFTED      The lines exist, and the provider has nothing. The lines are released.
    SUBMITTING   The upload may exist, and so may the batch. A remote output records this stage too. The run looks
                 for the batch. If it is not there, the lines are released and the upload is deleted.
    UNCONFIRMED  The provider has batches of the right size and age, but any of them may be someone else's. They are
                 polled and never changed, until the custom ids in their results identify the right one.
    OPEN         The batch has a known id. It may be cancelling, or have ended and be partly collected. It is polled,
                 and its results are read for the remaining lines. Each line is deleted as its attempt is committed.
    COLLECTED    No lines remain, but the provider still has files. They are deleted once the output is written.
"""

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import groupby

import msgspec

from bulkgen.records import BatchLine, SentBatch
from bulkgen.state.journal import Journal
from bulkgen.text import encode_json

PAGE_ROWS = 500

_decode_line = msgspec.json.Decoder(BatchLine).decode


class BatchAction(Enum):
    """What to do next with an open batch."""

    WAIT = auto()
    CANCEL = auto()
    COLLECT = auto()


def choose_batch_action(*, has_ended: bool, is_cancelling: bool, is_unwanted: bool) -> BatchAction:
    """Decide what to do with an open batch.

    The reply to a cancel call proves nothing, so the call is repeated until the batch's status shows it.
    """
    if has_ended:
        return BatchAction.COLLECT
    return BatchAction.CANCEL if is_unwanted and not is_cancelling else BatchAction.WAIT


def is_due(first_batched_at: float, due_s: float | None, now: float) -> bool:
    """Return whether the time that the `due` setting allows has run out."""
    return due_s is not None and now >= first_batched_at + due_s


class BatchStore:
    """The journal's batches, and those of their lines that have not been collected yet."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._db = journal.db

    def all(self) -> list[SentBatch]:
        stored = self._db.execute("SELECT batch FROM batches ORDER BY rowid")
        return [msgspec.json.decode(batch, type=SentBatch) for (batch,) in stored]

    def open_batches(self) -> list[SentBatch]:
        """Return the batches that have not been collected."""
        return [batch for batch in self.all() if not batch.is_collected]

    def save(self, batch: SentBatch) -> None:
        statement = "INSERT INTO batches VALUES (?1, ?2) ON CONFLICT DO UPDATE SET batch = ?2"
        self._db.execute(statement, (batch.token, encode_json(batch)))

    def drop(self, token: str) -> None:
        """Delete a batch and its lines."""
        with self._journal.transaction():
            self._db.execute("DELETE FROM batch_lines WHERE token = ?", (token,))
            self._db.execute("DELETE FROM batches WHERE token = ?", (token,))

    def drop_lines(self, batch: SentBatch) -> None:
        """Release the lines of a batch that was never created.

        If the provider may have files for it, the batch is kept as a collected one, so that they get deleted.
        """
        self.drop(batch.token)
        if batch.cleanup_routes or batch.has_unconfirmed_upload:
            batch.is_collected = True
            self.save(batch)

    def add_lines(self, lines: Iterable[BatchLine]) -> None:
        values = (
            (
                line.token,
                line.number,
                line.request,
                line.row,
                line.is_private,
                line.reserved_usd,
                line.reserved_tokens,
                encode_json(line),
                line.judge_key,
                line.pack_position,
            )
            for line in lines
        )
        with self._journal.transaction():
            self._db.executemany("REPLACE INTO batch_lines VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)

    @property
    def has_lines(self) -> bool:
        return bool(self._journal.scalar("SELECT 1 FROM batch_lines LIMIT 1"))

    @property
    def has_verdict_lines(self) -> bool:
        return bool(self._journal.scalar("SELECT 1 FROM batch_lines WHERE judge_key != '' LIMIT 1"))

    def count_answer_lines(self) -> int:
        """Return the number of rows in the lines that are not for the judge."""
        return int(self._journal.scalar("SELECT count(*) FROM batch_lines WHERE judge_key = ''"))

    def find_batch_with_verdict(self, key: str) -> str | None:
        """Return the token of a batch that has a line for the verdict with this key."""
        query = "SELECT token FROM batch_lines WHERE judge_key = ? AND judge_key != '' LIMIT 1"
        token: str | None = self._journal.scalar(query, key)
        return token

    def total_reserved(self) -> tuple[float, int]:
        """Return the dollars and tokens that are reserved for all lines."""
        usd, tokens = self._db.execute("SELECT total(held_usd), total(held_tokens) FROM batch_lines").fetchone()
        return usd, int(tokens)

    def get_line(self, token: str, number: int, pack_position: int = 0) -> BatchLine | None:
        query = "SELECT line FROM batch_lines WHERE token = ? AND number = ? AND pack_position = ?"
        stored = self._journal.scalar(query, token, number, pack_position)
        return _decode_line(stored) if stored else None

    def get_records(self, token: str, number: int) -> list[BatchLine]:
        """Return the record of each row in a line."""
        query = "SELECT line FROM batch_lines WHERE token = ? AND number = ? ORDER BY pack_position"
        return [_decode_line(line) for (line,) in self._db.execute(query, (token, number))]

    def find_pack_numbers(self, token: str) -> list[int]:
        """Return the numbers of a batch's lines that have packs."""
        query = "SELECT DISTINCT number FROM batch_lines WHERE token = ? AND pack_position > 0"
        return [number for (number,) in self._db.execute(query, (token,))]

    def pages(self, token: str) -> Iterator[list[list[BatchLine]]]:
        """Yield pages of a batch's lines, each with all its records. The caller may commit between pages."""
        query = f"""SELECT line FROM batch_lines WHERE token = ?1 AND number IN (
                SELECT number FROM batch_lines WHERE token = ?1 AND number > ?2 ORDER BY number LIMIT {PAGE_ROWS}
            ) ORDER BY number, pack_position"""
        last_number = 0
        while stored := self._db.execute(query, (token, last_number)).fetchall():
            records = [_decode_line(line) for (line,) in stored]
            yield [list(group) for _, group in groupby(records, lambda record: record.number)]
            last_number = records[-1].number

    def find_line(self, row: int, request: int) -> BatchLine | None:
        """Return a line that would answer the row, preferring a private one."""
        query = "SELECT line FROM batch_lines WHERE request = ? AND (row = ? OR NOT private) ORDER BY private DESC"
        stored = self._journal.scalar(query, request, row)
        return _decode_line(stored) if stored else None

    def find_lines(self, row: int, request: int) -> list[BatchLine]:
        """Return all the lines that would answer the row."""
        query = "SELECT line FROM batch_lines WHERE request = ? AND (row = ? OR NOT private)"
        return [_decode_line(line) for (line,) in self._db.execute(query, (request, row))]

    def lines_for_removed_rows(self) -> Iterator[tuple[str, str, BatchLine]]:
        """Yield the row key, the request hash and the line, for each line whose row is no longer in the input."""
        query = """SELECT rows.key, requests.hash, line FROM batch_lines CROSS JOIN rows ON rows.number = row
            CROSS JOIN requests ON requests.number = request WHERE NOT position"""
        return ((key, request_hash, _decode_line(line)) for key, request_hash, line in self._db.execute(query))
