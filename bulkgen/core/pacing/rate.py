"""Finds a rate limit from refusals alone.

Each refusal marks a moment at which the allowance was empty, so the requests accepted between two of them give
the rate. We resume just under it, and grow slowly while near it and faster when far past.
"""

import math
from collections import deque
from typing import NamedTuple

from bulkgen.core.pacing.stamp import Stamp

UNDER = 0.97
# A window that closed early loses nothing by our going faster, and would by our going slower.
OVER_A_WINDOW = 1.05
DEEPEST_CUT = 0.9
SAMPLE = 20
# The fewest requests over which we grow from just under the limit to it, which bounds the share refused.
STRIDE = 40
# A rate that was measured once, or differs from the last, is left behind sooner.
FIRST_TRUST = 0.25
AGREES = 0.85
BLOCKED_AFTER = 3
FASTEST_DOUBLING_S = 0.5
LONGEST_GAP_S = 10.0
# Timers fire late, and this much lateness is made up for.
CATCH_UP_S = 0.01


class Mark(NamedTuple):
    at: float
    accepted: int


def growth(strides: float) -> float:
    bent = min(strides, 4.0)
    return math.exp(min(0.03 * bent + 0.01 * bent**3 + 0.6 * (strides - bent), 20))


class Rate:
    def __init__(self, remembered: float | None) -> None:
        self.found = remembered
        self.next_at = 0.0
        self._pace = self._base = remembered or math.inf
        self._paced, self._stride = 0, float(STRIDE)
        # The recent time between requests, as a multiple of what the pace allows.
        self._spacing, self._sent_at = 1.0, 0.0
        self._trust, self._agreed = FIRST_TRUST, remembered
        self._start: Mark | None = None
        self._marks: deque[Mark] = deque(maxlen=4096)
        self._refusals, self._refusal_s = 0, 0.0
        # Requests up to this number left before the last cut, and say nothing about it.
        self._cut_number = 0
        # Refusals in a row. Enough of them mean that we are blocked, and then single probes go at growing gaps.
        self._run, self._run_began_at, self._last_refused = 0, 0.0, -1
        self._blocked = self._probing = False
        self._gap_s = 0.0
        # The longest recent block. A window is at least this long, so no shorter span can measure the rate.
        self._horizon_s, self._horizon_at = 0.0, 0.0

    def sent(self, stamp: Stamp) -> None:
        now = stamp.at
        self._start = self._start or Mark(now, 0)
        since_last_s, self._sent_at = now - self._sent_at, now
        if self._blocked and not self._probing:
            self._probing = True
            self.next_at = now + max(2 * self._refusal_s + 0.002, 1 / self._pace)
            return
        self._blocked = self._probing = False
        if self._pace == math.inf:
            return
        # The pace grows only while it is what holds us back.
        self._spacing += (min(since_last_s * self._pace, SAMPLE) - self._spacing) / SAMPLE
        if self._spacing < 1.5:
            self._paced += 1
            doubling_s = max(FASTEST_DOUBLING_S, 10 * self._refusal_s, self._horizon_s / 2)
            soonest = self._pace * 2 ** min(1.0, since_last_s / doubling_s)
            self._pace = min(soonest, self._base * growth(self._paced / self._stride))
        self.next_at = (self.next_at if self.next_at >= now - CATCH_UP_S else now) + 1 / self._pace

    def note(self, now: float, stamp: Stamp, wait_s: float) -> None:
        """Count a refusal, whatever its cause."""
        self._refusals += 1
        self._refusal_s += (now - stamp.at - self._refusal_s) / min(self._refusals, 8)
        self._marks.append(Mark(stamp.at + wait_s, stamp.number - self._refusals))
        if self._run and stamp.number - self._last_refused <= 1:
            self._run += 1
        else:
            self._run, self._run_began_at = 1, stamp.at
        self._last_refused = max(self._last_refused, stamp.number)

    def refused(self, now: float, stamp: Stamp, latest_number: int, wait_s: float) -> None:
        blocked = self._run >= BLOCKED_AFTER or wait_s > 0
        blocked_s = stamp.at - self._run_began_at + wait_s
        fading = math.exp((self._horizon_at - now) / (10 * self._horizon_s + 0.001))
        self._horizon_s, self._horizon_at = max(blocked_s, self._horizon_s * fading), now
        measured = self._measure(stamp.at + wait_s)
        if measured and (blocked or stamp.number > self._cut_number):
            # What was accepted is only a lower bound if a small bucket overflowed meanwhile, so cut by steps.
            floor = 0.0 if blocked or self._pace == math.inf else self._pace / max(1, self._spacing) * DEEPEST_CUT
            wanted = measured * (OVER_A_WINDOW if blocked_s * measured > BLOCKED_AFTER else UNDER)
            self._pace = self._base = max(floor, wanted if blocked else min(wanted, self._pace * UNDER))
            if self._paced > 1:
                agrees = self._agreed and AGREES < measured / self._agreed < 1 / AGREES
                self._trust, self._agreed = min(1.0, 2 * self._trust) if agrees else FIRST_TRUST, measured
            self._spacing = 1.0
            self._stride = max(STRIDE * self._trust, measured * max(15 * self._refusal_s, self._horizon_s))
            self.found, self._paced, self._cut_number = measured, 0, latest_number
        gap_s = 1 / self._pace if measured else 0.1
        if blocked:
            if stamp.number == latest_number or not self._blocked:
                self._gap_s = min(LONGEST_GAP_S, max(gap_s, self._gap_s * 1.6 if self._blocked else 0))
            self._blocked, self._probing, gap_s = True, False, self._gap_s
        if blocked or self._cut_number == latest_number:
            self.next_at = max(self.next_at, now + wait_s, stamp.at + gap_s)

    def lift(self) -> None:
        """The refusals have another cause."""
        self.found, self.next_at, self._pace, self._blocked = None, 0.0, math.inf, False

    def _measure(self, until: float) -> float | None:
        accepted, start, horizon_s = self._marks[-1].accepted, self._start, self._horizon_s
        if not start or accepted <= 0:
            return None
        enough = (m for m in reversed(self._marks) if accepted - m.accepted >= SAMPLE and until - m.at >= horizon_s)
        # Counting from the start includes the opening burst, so even a few requests since the first refusal are better.
        first = self._marks[0]
        usable = accepted - first.accepted >= 2 and until - first.at >= 3 * horizon_s
        since = next(enough, first if usable else start)
        return (accepted - since.accepted + 0.5) / max(until - since.at, 0.001)
