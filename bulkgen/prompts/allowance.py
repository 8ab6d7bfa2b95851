"""The time and the text that a template may take for one row."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from bulkgen.errors import JobError, RowError
from bulkgen.inputs.batch import MAX_ROW_BYTES, TOO_LONG

MOST_SECONDS = 10
# So many rows on end are the template's fault, and the rest of the input would take all night.
MOST_SLOW_ROWS = 5
LOOK_EVERY_S = 0.1
# What it takes to hold a piece of text or an item of a list, even an empty one.
PIECE_BYTES = 16


def require_room(size: float) -> None:
    if size > MAX_ROW_BYTES:
        raise RowError(TOO_LONG)


class Allowance:
    """Belongs to one template. `heed_stops` raises if the run is to stop."""

    def __init__(self, key: str, heed_stops: Callable[[], None]) -> None:
        self._key, self._heed_stops = key, heed_stops
        self._next_look_at = time.monotonic() + LOOK_EVERY_S
        self._printed = 0
        # The processor's time at the first look during this row. A busy or sleeping machine fails no row.
        self._first_seen_at: float | None = None
        self._slow_rows = 0
        self._is_slow = False

    def start_row(self) -> None:
        if not self._is_slow:
            self._slow_rows = 0
        self._printed, self._first_seen_at, self._is_slow = 0, None, False
        self.step()

    def step(self) -> None:
        if time.monotonic() >= self._next_look_at:
            self._look()

    def stepping(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            if time.monotonic() >= self._next_look_at:  # `step`, without a call for each item
                self._look()
            yield item

    def spend(self, text: str) -> str:
        self._printed += len(text) + PIECE_BYTES
        if self._printed > MAX_ROW_BYTES:
            raise RowError(TOO_LONG)
        return text

    def _look(self) -> None:
        self._next_look_at = time.monotonic() + LOOK_EVERY_S
        self._heed_stops()
        if self._first_seen_at is None:
            self._first_seen_at = time.thread_time()
        elif time.thread_time() - self._first_seen_at > MOST_SECONDS:
            self._is_slow = True
            self._slow_rows += 1
            problem = f"{self._key} takes more than {MOST_SECONDS} s to work out"
            if self._slow_rows >= MOST_SLOW_ROWS:
                raise JobError(f"{problem}, for {self._slow_rows} rows on end. Look for a loop within a loop.")
            raise RowError(problem)
