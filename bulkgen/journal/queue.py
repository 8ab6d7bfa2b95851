"""The spooled rows that a run is to send, read in pages so that no query is open across a commit."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing

from msgspec import Struct

from bulkgen.facts.batch import BatchLine
from bulkgen.journal.journal import Journal
from bulkgen.journal.steps import Step

PAGE_ROWS = 512
PAGE_BYTES = 2 << 20
ROWS = (
    "SELECT s.id, s.max_tokens, coalesce(reworded, s.body), s.data, steps.* FROM steps JOIN scanned s USING (position)"
)
BETWEEN = f"{ROWS} WHERE position > ? AND position < ? AND queued ORDER BY position"


class Queued(Struct, gc=False):
    id: str
    max_tokens: int
    # Packed.
    body: bytes
    data: bytes | None
    step: Step


def _queued(row_id: str, max_tokens: int, body: bytes, data: bytes | None, *step: int) -> Queued:
    return Queued(row_id, max_tokens, body, data, Step(*step))


class Queue:
    def __init__(self, journal: Journal) -> None:
        self._db = journal.db
        self._page: deque[Queued] = deque()
        # The rows not yet read lie strictly between these positions.
        self._after, self._before = 0, 2**62
        self._is_indexed = False

    def __bool__(self) -> bool:
        if not self._page and self._after < self._before:
            self._read_page()
        return bool(self._page)

    def take_first(self) -> Queued:
        return self._page.popleft()

    def take_last(self) -> Queued:
        for row in self._db.execute(f"{BETWEEN} DESC LIMIT 1", (self._after, self._before)).fetchall():
            queued = _queued(*row)
            self._before = queued.step.position
            return queued
        return self._page.pop()

    def row_for(self, line: BatchLine) -> Queued | None:
        """The row of this run that waits for that line, if any."""
        if not self._is_indexed:
            self._db.execute("CREATE INDEX temp.steps_by_request ON steps (request, row)")
            self._is_indexed = True
        own = f"{ROWS} WHERE request = ? AND steps.row = ? AND (queued OR batched OR (follows AND ?))"
        found = self._db.execute(own, (line.request, line.row, line.is_private)).fetchone()
        if not (found or line.is_private):
            found = self._db.execute(f"{ROWS} WHERE request = ? AND batched LIMIT 1", (line.request,)).fetchone()
        return _queued(*found) if found else None

    def count_followers(self, request: int) -> int:
        return int(
            self._db.execute("SELECT count(*) FROM steps WHERE follows AND request = ?", (request,)).fetchone()[0]
        )

    def followers(self, request: int) -> Iterator[Queued]:
        query, after = f"{ROWS} WHERE follows AND request = ? AND position > ? ORDER BY position LIMIT 1", 0
        while rows := self._db.execute(query, (request, after)).fetchall():
            yield (queued := _queued(*rows[0]))
            after = queued.step.position

    def _read_page(self) -> None:
        size = 0
        with closing(self._db.execute(f"{BETWEEN} LIMIT {PAGE_ROWS}", (self._after, self._before))) as rows:
            for row in rows:
                self._page.append(queued := _queued(*row))
                if (size := size + len(queued.body) + len(queued.data or b"")) > PAGE_BYTES:
                    break
        self._after = self._page[-1].step.position if self._page else self._before
