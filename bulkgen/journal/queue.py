"""The spooled rows that a run is to send, read in pages so that no query is open across a commit."""

from collections import deque
from contextlib import closing
from typing import NamedTuple

from bulkgen.journal.journal import Journal

PAGE_ROWS = 512
PAGE_BYTES = 2 << 20
BETWEEN = """
SELECT f.position, f.request, s.id, f.fate, s.body, s.data, r.code, r.rules, r.answer, r.turn
FROM fates f JOIN scanned s USING (position) LEFT JOIN results r ON r.request = f.request
WHERE f.position > ? AND f.position < ? AND f.send ORDER BY f.position
"""


class Queued(NamedTuple):
    position: int
    request: int
    id: str
    fate: str
    body: bytes
    data: bytes | None
    code: str | None
    rules: str | None
    answer: int | None
    turn: int | None


class Queue:
    def __init__(self, journal: Journal) -> None:
        self._db = journal.db
        self._page: deque[Queued] = deque()
        # The rows not yet read lie strictly between these positions.
        self._after, self._before = 0, 2**62

    def __bool__(self) -> bool:
        if not self._page and self._after < self._before:
            self._read_page()
        return bool(self._page)

    def take_first(self) -> Queued:
        return self._page.popleft()

    def take_last(self) -> Queued:
        for row in self._db.execute(f"{BETWEEN} DESC LIMIT 1", (self._after, self._before)).fetchall():
            self._before = row[0]
            return Queued(*row)
        return self._page.pop()

    def _read_page(self) -> None:
        size = 0
        with closing(self._db.execute(f"{BETWEEN} LIMIT {PAGE_ROWS}", (self._after, self._before))) as rows:
            for row in rows:
                self._page.append(queued := Queued(*row))
                if (size := size + len(queued.body) + len(queued.data or b"")) > PAGE_BYTES:
                    break
        self._after = self._page[-1].position if self._page else self._before
