"""The pace to send at, under a rate limit that the provider does not state.

The provider is taken to have an allowance that refills at a steady rate, and to refuse whatever finds it empty.
`Refusals` measures that rate. A refusal cuts the pace to just under it, and `Climb` raises the pace again until the
next. So the pace is a shallow sawtooth around the limit, and follows a limit that moves.

    FLOWING   Requests leave at the pace. A lone refusal cuts it, and brings a short rest.
    BLOCKED   Two refusals in a row, or a long Retry-After: a window has closed, and any pace would only collect
              refusals. One probe goes after a gap, which grows each time.
    PROBING   The probe is out. If its refusal has not come by the time that it would have, requests flow again.

The constants are empirical. Judge a change to one by `python benchmarks/run.py simulated`.
"""

import math
from enum import Enum, auto

from bulkgen.endpoint.pacing.climb import Climb
from bulkgen.endpoint.pacing.departure import Departure
from bulkgen.endpoint.pacing.refusals import SAMPLE, Refusals

# With nothing known we start here.
OPENING_PER_SECOND = 50.0
# Doubling any sooner than in this time, or in this many round trips of a refusal, would outrun the first refusal.
FASTEST_DOUBLING_S = 0.3
DELAYS_PER_DOUBLING = 16
# With requests further apart than this, something else holds us back, and a higher pace would go untested.
LOOSEST_SPACING = 1.2
# Timers fire late, and this much lateness is made up for.
CATCH_UP_S = 0.01

# The share of the measured rate that a cut aims for. The rest lets the allowance refill.
UNDER = 0.99
# A window that closed early loses nothing by our going faster, and would by our going slower.
OVER_A_WINDOW = 1.03
# After a run of n accepted requests, a cut takes at most this many in n from the pace.
DEEPEST_CUT = 4.0
# The rest after a lone refusal, as the lesser of these. It lets a little allowance gather, without which another job on
# the same key would never find any.
REST_REQUESTS = 8
REST_S = 0.2

# Gaps between probes grow so that a long block costs few refusals, and stop growing so that its end is not missed.
FIRST_GAP_S = 0.1
GAP_GROWTH = 1.8
LONGEST_GAP_S = 10.0
# A probe counts as accepted after this many round trips of a refusal, and a timer's error.
DELAYS_PER_PROBE = 1.5
PROBE_SLACK_S = 0.002


class State(Enum):
    FLOWING = auto()
    BLOCKED = auto()
    PROBING = auto()


class Rate:
    """Paces are in usual requests a second, and an infinite one is none. A request's `weight` is in those too."""

    def __init__(self, remembered: float | None, *, unpaced: bool) -> None:
        # The limit as last measured.
        self.found = remembered
        self._pace = remembered or (math.inf if unpaced else OPENING_PER_SECOND)
        self._state, self._climb = State.FLOWING, Climb(remembered)
        self._refusals: Refusals | None = None
        # The moment that the last request counts as having left, and one before which none may.
        self._last_at, self._not_before = -math.inf, 0.0
        # The recent time between requests, as a multiple of what the pace allows.
        self._spacing = 1.0
        self._sent_at = self._gap_s = 0.0
        # Requests up to this number left before we last heard of a refusal, so theirs are no news.
        self._heard_number = 0

    def ready_at(self, weight: float) -> float:
        return max(self._not_before, self._last_at + weight / self._pace)

    def sent(self, now: float, number: int, weight: float) -> None:
        if self._refusals is None:
            self._refusals, self._sent_at = Refusals(now, number - 1), now
        since_last_s, due_at, self._sent_at = now - self._sent_at, self.ready_at(weight), now
        self._last_at = due_at if due_at >= now - CATCH_UP_S else now
        if self._state is State.BLOCKED:
            self._state = State.PROBING
            self._not_before = now + DELAYS_PER_PROBE * self._refusals.delay_s + PROBE_SLACK_S
            return
        self._state = State.FLOWING
        if self._pace < math.inf:
            self._spacing += (min(since_last_s * self._pace, SAMPLE) - self._spacing) / SAMPLE
            if self._spacing < LOOSEST_SPACING:
                self._speed_up(since_last_s, self._refusals)

    def _speed_up(self, since_last_s: float, refusals: Refusals) -> None:
        doubling_s = max(FASTEST_DOUBLING_S, DELAYS_PER_DOUBLING * refusals.delay_s, refusals.horizon_s / 2)
        self._pace = min(self._pace * 2 ** min(1.0, since_last_s / doubling_s), self._climb.step())

    def refused(self, now: float, departure: Departure, latest_number: int, wait_s: float) -> None:
        """`latest_number` is that of the last request sent, and `wait_s` how long the provider asks us to wait."""
        if (refusals := self._refusals) is None:
            return
        is_news = departure.number > self._heard_number
        refusals.note(now, departure, wait_s, is_news=is_news)
        self._not_before = max(self._not_before, now + wait_s)
        if not is_news:
            return
        self._heard_number = latest_number
        is_blocked = refusals.spell.refusals > 1 or wait_s > 0 or refusals.is_first_spell
        if measured := refusals.rate():
            self._cut(measured, refusals, is_blocked=is_blocked)
        if is_blocked:
            self._block(now, refusals)
        else:
            self._not_before = max(self._not_before, now + min(REST_S, REST_REQUESTS / self._pace))

    def _cut(self, measured: float, refusals: Refusals, *, is_blocked: bool) -> None:
        """What was accepted is only a lower bound if a small bucket overflowed meanwhile, so lone refusals cut
        by steps.
        """
        spell = refusals.spell
        # A bucket would have let a few requests through in so long a spell.
        has_window_closed = (spell.until - spell.began_at) * measured > 3
        pace = measured * (OVER_A_WINDOW if has_window_closed else UNDER)
        if not is_blocked:
            run = refusals.accepted_before_spell
            least = self._pace / max(1, self._spacing) * run / (run + DEEPEST_CUT)
            pace = max(least, min(pace, self._pace * UNDER)) if least < math.inf else pace
        self._climb.restart(pace, refusals)
        self.found, self._pace, self._spacing = measured, pace, 1.0

    def _block(self, now: float, refusals: Refusals) -> None:
        if self._state is State.FLOWING:
            self._gap_s = max(1 / self._pace, FIRST_GAP_S if refusals.is_first_spell else 0)
        else:
            self._gap_s *= GAP_GROWTH
        self._gap_s = min(LONGEST_GAP_S, self._gap_s)
        self._state, self._not_before = State.BLOCKED, max(self._not_before, now + self._gap_s)

    def start_afresh(self) -> None:
        """The refusals so far had another cause. The pace stays, as a place to start from."""
        self._refusals, self._state = None, State.FLOWING
        self._climb, self._not_before = Climb(None), 0.0
