"""The record of refusals, and the rate that it shows.

A refusal marks a moment at which the allowance was empty, so the requests accepted between two give the rate.
"""

import math
from collections import deque
from typing import NamedTuple

from bulkgen.endpoint.pacing.stamp import Stamp

SAMPLE = 20


class Mark(NamedTuple):
    at: float
    accepted: int


class Refusals:
    def __init__(self) -> None:
        self.started_at: float | None = None
        self.count = 0
        # How long a refusal takes to come back.
        self.delay_s = 0.0
        # The latest refusals with no acceptance between them: how many, and over how long.
        self.run, self.run_s = 0, 0.0
        # The longest recent run. A provider's window is at least this long, so no shorter span measures its rate.
        self.horizon_s = 0.0
        self._marks: deque[Mark] = deque(maxlen=512)
        self._run_began_at = self._noted_at = 0.0
        self._highest_number = self._marked_number = 0

    def note(self, now: float, stamp: Stamp, latest_number: int, wait_s: float) -> None:
        self.count += 1
        self.delay_s += (now - stamp.at - self.delay_s) / min(self.count, 8)
        if not self.run or stamp.number > self._highest_number + 1:
            self.run, self._run_began_at = 0, stamp.at
        self._highest_number = max(self._highest_number, stamp.number)
        empty_until = stamp.at + wait_s
        # Requests that were under way together can overtake each other, so they share one mark.
        if stamp.number <= self._marked_number:
            empty_until = max(empty_until, self._marks.pop().at)
        else:
            self._marked_number = latest_number
        self._marks.append(Mark(empty_until, self._highest_number - self.count))
        self.run, self.run_s = self.run + 1, empty_until - self._run_began_at
        fading = math.exp((self._noted_at - now) / (10 * self.horizon_s + 0.001))
        self.horizon_s, self._noted_at = max(self.run_s, self.horizon_s * fading), now

    def rate(self) -> float | None:
        until, accepted = self._marks[-1]
        if self.started_at is None or accepted <= 0:
            return None
        earlier = reversed(self._marks)
        enough = (mark for mark in earlier if accepted - mark.accepted >= SAMPLE and until - mark.at >= self.horizon_s)
        # Counting from the start includes the opening burst, so even a few requests since the first refusal are better.
        first = self._marks[0]
        usable = accepted - first.accepted >= 2 and until - first.at >= 3 * self.horizon_s
        since = next(enough, first if usable else Mark(self.started_at, 0))
        return (accepted - since.accepted + 0.5) / max(until - since.at, 0.001)
