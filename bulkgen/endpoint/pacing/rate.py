"""The pace to send at, under a rate limit that the provider does not state.

The provider is taken to have an allowance that refills at a steady rate, and to refuse whatever finds it empty.
`Refusals` measures that rate. A refusal cuts the pace to just under it, and `Climb` raises the pace again until the
next. So the pace is a shallow sawtooth around the limit, and follows a limit that moves.

Refusals in a row, or a long Retry-After, mean that the allowance will stay empty for a while, as when a window has
closed. Keeping to any pace would then only collect refusals, so single probes go instead:

    from      event                               to
    any       refusals in a row, or a long wait   BLOCKED
    BLOCKED   a request leaves                    PROBING
    PROBING   a request leaves                    FLOWING   (the probe's refusal would have come by now)
    any       the refusals prove to be a cap's    FLOWING, with no pace

The constants are empirical. Judge a change to one by `python benchmarks/run.py simulated`.
"""

import math
from enum import Enum, auto

from bulkgen.endpoint.pacing.climb import Climb
from bulkgen.endpoint.pacing.departure import Departure
from bulkgen.endpoint.pacing.refusals import SAMPLE, Refusals

# With nothing known we start here.
OPENING_PER_SECOND = 200.0
# Doubling any sooner than in this time, or in this many round trips of a refusal, would outrun the first refusal.
FASTEST_DOUBLING_S = 0.5
DELAYS_PER_DOUBLING = 10
# With requests further apart than this, something else holds us back, and a higher pace would go untested.
LOOSEST_SPACING = 1.5
# Timers fire late, and this much lateness is made up for.
CATCH_UP_S = 0.01

# The share of the measured rate that a cut aims for. The rest lets the allowance refill.
UNDER = 0.97
# A window that closed early loses nothing by our going faster, and would by our going slower.
OVER_A_WINDOW = 1.05
# The least share of the pace that a lone refusal leaves.
DEEPEST_CUT = 0.9

# This many refusals in a row mean that we are blocked. Fewer are usual at the top of the sawtooth.
BLOCKED_AFTER = 3
# The gap after a refusal, while nothing has been accepted to measure a rate by.
UNMEASURED_GAP_S = 0.1
# Gaps between probes grow so that a long block costs few refusals, and stop growing so that its end is not missed.
GAP_GROWTH = 1.5
LONGEST_GAP_S = 10.0
# A probe counts as accepted after this many round trips of a refusal, and a timer's error.
DELAYS_PER_PROBE = 2
PROBE_SLACK_S = 0.002


class State(Enum):
    FLOWING = auto()
    BLOCKED = auto()
    PROBING = auto()


class Rate:
    """No request should leave before `next_at`. Short of a block, requests under way together cause at most one cut."""

    def __init__(self, remembered: float | None, *, unpaced: bool) -> None:
        self.refusals = Refusals()
        # The limit as last measured, and the pace that we keep, in requests a second. An infinite pace is none.
        self.found = remembered
        self._pace = remembered or (math.inf if unpaced else OPENING_PER_SECOND)
        self.next_at = 0.0
        self._state = State.FLOWING
        self._climb = Climb(remembered)
        # The recent time between requests, as a multiple of what the pace allows.
        self._spacing = 1.0
        self._sent_at = 0.0
        # Requests up to this number left before the last cut, and say nothing about it.
        self._cut_number = 0
        self._probe_gap_s = 0.0

    def sent(self, now: float) -> None:
        if self.refusals.started_at is None:
            self.refusals.started_at = self._sent_at = now
        since_last_s = now - self._sent_at
        self._sent_at = now
        if self._state is State.BLOCKED:
            self._state = State.PROBING
            self.next_at = now + max(DELAYS_PER_PROBE * self.refusals.delay_s + PROBE_SLACK_S, 1 / self._pace)
            return
        self._state = State.FLOWING
        if self._pace == math.inf:
            return
        self._spacing += (min(since_last_s * self._pace, SAMPLE) - self._spacing) / SAMPLE
        if self._spacing < LOOSEST_SPACING:
            self._speed_up(since_last_s)
        was_due_at = self.next_at if self.next_at >= now - CATCH_UP_S else now
        self.next_at = was_due_at + 1 / self._pace

    def _speed_up(self, since_last_s: float) -> None:
        doubling_s = max(FASTEST_DOUBLING_S, DELAYS_PER_DOUBLING * self.refusals.delay_s, self.refusals.horizon_s / 2)
        by_doubling = self._pace * 2 ** min(1.0, since_last_s / doubling_s)
        self._pace = min(by_doubling, self._climb.step())

    def refused(self, now: float, departure: Departure, latest_number: int, wait_s: float) -> None:
        """Call after `refusals.note`. `latest_number` is that of the last request sent."""
        blocked = self.refusals.run >= BLOCKED_AFTER or wait_s > 0
        if not blocked and departure.number <= self._cut_number:
            return
        gap_s = UNMEASURED_GAP_S
        if measured := self.refusals.rate():
            self._cut(measured, blocked=blocked)
            self._cut_number = latest_number
            gap_s = 1 / self._pace
        if blocked:
            self._block(gap_s, was_latest=departure.number == latest_number)
            gap_s = self._probe_gap_s
        self.next_at = max(self.next_at, now + wait_s, departure.at + gap_s)

    def _block(self, least_gap_s: float, *, was_latest: bool) -> None:
        if self._state is State.FLOWING:
            self._probe_gap_s = min(LONGEST_GAP_S, least_gap_s)
        elif was_latest:  # a straggler's refusal does not show that the block has lasted
            self._probe_gap_s = min(LONGEST_GAP_S, max(least_gap_s, self._probe_gap_s * GAP_GROWTH))
        self._state = State.BLOCKED

    def _cut(self, measured: float, *, blocked: bool) -> None:
        # A bucket would have refilled by this many requests during the run of refusals, and let some through.
        window_closed = self.refusals.run_s * measured > BLOCKED_AFTER
        wanted = measured * (OVER_A_WINDOW if window_closed else UNDER)
        if not blocked and self.found:
            # What was accepted is only a lower bound if a small bucket overflowed meanwhile, so cut by steps.
            actual_pace = self._pace / max(1, self._spacing)
            wanted = max(actual_pace * DEEPEST_CUT, min(wanted, self._pace * UNDER))
        self._climb.restart(wanted, measured, self.refusals)
        self.found = measured
        self._pace = wanted
        self._spacing = 1.0

    def lift(self) -> None:
        """The refusals have another cause."""
        self.found = None
        self.next_at = 0.0
        self._pace = math.inf
        self._state = State.FLOWING
