"""The pace to send at: just under the measured rate, growing slowly while near it and faster when far past."""

import math

from bulkgen.endpoint.pacing.refusals import SAMPLE, Refusals
from bulkgen.endpoint.pacing.stamp import Stamp

# With nothing known we start here. Growing any faster than this doubling would outrun the first refusal.
OPENING_PER_SECOND = 200.0
FASTEST_DOUBLING_S = 0.5
UNDER = 0.97
# A window that closed early loses nothing by our going faster, and would by our going slower.
OVER_A_WINDOW = 1.05
DEEPEST_CUT = 0.9
# The fewest requests over which we grow from just under the limit to it, which bounds the share refused.
STRIDE = 40
# A rate that was measured once, or differs from the last, is left behind in shorter strides.
FIRST_TRUST = 0.25
AGREES = 0.85
# This many refusals in a row mean that we are blocked. Single probes then go at growing gaps.
BLOCKED_AFTER = 3
GAP_GROWTH = 1.5
LONGEST_GAP_S = 10.0
# Timers fire late, and this much lateness is made up for.
CATCH_UP_S = 0.01


def growth(strides: float) -> float:
    bent = min(strides, 4.0)
    return math.exp(min(0.03 * bent + 0.01 * bent**3 + 0.6 * (strides - bent), 20))


class Rate:
    def __init__(self, remembered: float | None, *, unpaced: bool) -> None:
        self.refusals = Refusals()
        self.found = self._agreed = remembered
        self.next_at = 0.0
        self._base = remembered or math.inf
        self._pace = remembered or (math.inf if unpaced else OPENING_PER_SECOND)
        self._paced, self._stride, self._trust = 0, float(STRIDE), FIRST_TRUST
        # The recent time between requests, as a multiple of what the pace allows.
        self._spacing, self._sent_at = 1.0, 0.0
        # Requests up to this number left before the last cut, and say nothing about it.
        self._cut_number = 0
        self._blocked = self._probing = False
        self._gap_s = 0.0

    def sent(self, now: float) -> None:
        refusals = self.refusals
        if refusals.started_at is None:
            refusals.started_at = self._sent_at = now
        since_last_s, self._sent_at = now - self._sent_at, now
        if self._blocked and not self._probing:
            self._probing = True
            self.next_at = now + max(2 * refusals.delay_s + 0.002, 1 / self._pace)
            return
        self._blocked = self._probing = False
        if self._pace == math.inf:
            return
        self._spacing += (min(since_last_s * self._pace, SAMPLE) - self._spacing) / SAMPLE
        if self._spacing < 1.5:  # the pace grows only while it is what holds us back
            self._paced += 1
            doubling_s = max(FASTEST_DOUBLING_S, 10 * refusals.delay_s, refusals.horizon_s / 2)
            soonest = self._pace * 2 ** min(1.0, since_last_s / doubling_s)
            self._pace = min(soonest, self._base * growth(self._paced / self._stride))
        self.next_at = (self.next_at if self.next_at >= now - CATCH_UP_S else now) + 1 / self._pace

    def refused(self, now: float, stamp: Stamp, latest_number: int, wait_s: float) -> None:
        blocked = self.refusals.run >= BLOCKED_AFTER or wait_s > 0
        is_news = stamp.number > self._cut_number
        if (measured := self.refusals.rate()) and (blocked or is_news):
            self._cut(measured, blocked)
            self._cut_number = latest_number
        gap_s = 1 / self._pace if measured else 0.1
        if blocked:
            if stamp.number == latest_number or not self._blocked:
                self._gap_s = min(LONGEST_GAP_S, max(gap_s, self._gap_s * GAP_GROWTH * self._blocked))
            self._blocked, self._probing, gap_s = True, False, self._gap_s
        if blocked or is_news:
            self.next_at = max(self.next_at, now + wait_s, stamp.at + gap_s)

    def _cut(self, measured: float, blocked: bool) -> None:
        refusals = self.refusals
        wanted = measured * (OVER_A_WINDOW if refusals.run_s * measured > BLOCKED_AFTER else UNDER)
        if not blocked and self.found:
            # What was accepted is only a lower bound if a small bucket overflowed meanwhile, so cut by steps.
            wanted = max(self._pace / max(1, self._spacing) * DEEPEST_CUT, min(wanted, self._pace * UNDER))
        if self._paced > 1:
            agrees = self._agreed and AGREES < measured / self._agreed < 1 / AGREES
            self._trust, self._agreed = min(1.0, 2 * self._trust) if agrees else FIRST_TRUST, measured
        self._stride = max(STRIDE * self._trust, measured * max(15 * refusals.delay_s, refusals.horizon_s))
        self._pace = self._base = wanted
        self.found, self._paced, self._spacing = measured, 0, 1.0

    def lift(self) -> None:
        """The refusals have another cause."""
        self.found, self.next_at, self._pace, self._blocked = None, 0.0, math.inf, False
