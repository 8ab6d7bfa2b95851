"""Finds a rate limit from refusals alone.

Each refusal marks a moment at which the allowance was empty, so the requests accepted between two of them give
the rate. We resume just under it, and grow slowly while near it and faster when far past.
"""

import math
from collections import deque
from typing import NamedTuple

from bulkgen.core.pacing.stamp import Stamp

UNDER = 0.97
SAMPLE = 20
ACCEPTED_PER_REFUSAL = 40
BLOCKED_AFTER = 3
LONGEST_GAP_S = 10.0
# Timers fire late, and this much lateness is made up for.
CATCH_UP_S = 0.01


class Mark(NamedTuple):
    at: float
    accepted: int


class Rate:
    def __init__(self, remembered: float | None) -> None:
        self.found = remembered
        self._base = remembered or math.inf
        self._pace = self._base
        self.next_at = 0.0
        self._start: Mark | None = None
        self._marks: deque[Mark] = deque(maxlen=512)
        self._refusals = 0
        self._refusal_s = 0.0
        self._paced = 0
        self._stride = float(ACCEPTED_PER_REFUSAL)
        self._cut_number = 0
        self._episode_refusals = 0
        self._run = 0
        self._last_refused = -1
        self._run_began_at = 0.0
        self._blocked = False
        self._probing = False
        self._gap_s = 0.0
        self._horizon_s = 0.0

    def sent(self, stamp: Stamp) -> None:
        now = stamp.at
        self._start = self._start or Mark(now, 0)
        if self._blocked and not self._probing:
            self._probing = True
            self.next_at = now + 2 * self._refusal_s + 0.002
            return
        self._blocked = self._probing = False
        if self._pace == math.inf:
            return
        if self.next_at >= now - CATCH_UP_S:
            self._paced += 1
            strides = min(self._paced / self._stride, 12)
            self._pace = self._base * math.exp(0.03 * strides + 0.01 * strides**3)
        self.next_at = max(self.next_at, now - CATCH_UP_S) + 1 / self._pace

    def note(self, now: float, stamp: Stamp) -> None:
        """Count a refusal, whatever its cause."""
        self._refusals += 1
        self._refusal_s += (now - stamp.at - self._refusal_s) / min(self._refusals, 8)
        self._marks.append(Mark(stamp.at, stamp.number - self._refusals))
        if abs(stamp.number - self._last_refused) == 1:
            self._run += 1
        else:
            self._run, self._run_began_at = 1, stamp.at
        self._last_refused = stamp.number

    def refused(self, now: float, stamp: Stamp, latest_number: int, wait_s: float) -> None:
        if stamp.number > self._cut_number and self._run == 1:
            wanted = ACCEPTED_PER_REFUSAL * max(1, self._episode_refusals)
            self._stride += (wanted - self._stride) / 3
            self._episode_refusals, self._cut_number = 0, latest_number
        self._episode_refusals += 1
        blocked_s = stamp.at - self._run_began_at + wait_s
        self._horizon_s = max(blocked_s, self._horizon_s * (0.9 if self._run == 1 else 1))
        if measured := self._measure(stamp.at + wait_s):
            self.found, self._paced = measured, 0
            self._pace = self._base = measured * (1.1 if blocked_s * measured > 3 else UNDER)
        gap_s = 1 / self._pace if measured else 0.1
        if self._run >= BLOCKED_AFTER or wait_s:
            if stamp.number == latest_number or not self._blocked:
                self._gap_s = min(LONGEST_GAP_S, max(gap_s, self._gap_s * 1.6 if self._blocked else 0))
            self._blocked, self._probing, gap_s = True, False, self._gap_s
        self.next_at = max(self.next_at, now + max(gap_s, wait_s))

    def _measure(self, until: float) -> float | None:
        accepted, start = self._marks[-1].accepted, self._start
        if not start or accepted <= 0:
            return None
        enough = (
            m for m in reversed(self._marks) if accepted - m.accepted >= SAMPLE and until - m.at >= self._horizon_s
        )
        oldest = self._marks[0]
        usable = accepted - oldest.accepted >= 2 and until - oldest.at >= 3 * self._horizon_s
        since = next(enough, oldest if usable else start)
        return (accepted - since.accepted + 0.5) / max(until - since.at, 0.001)
