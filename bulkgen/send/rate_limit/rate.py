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
from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

from msgspec import Struct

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


# What was true as a request left, against which its reply is read.


class Departure(Struct, gc=False):
    # Counts from 1, in the order of leaving.
    number: int
    at: float
    others_in_flight: int
    tokens: int
    # Estimated tokens of every request so far, this one included.
    tokens_so_far: int


@dataclass
class Spell:
    began_at: float
    # The allowance was empty until then at least.
    until: float
    # How many requests had been accepted by then.
    accepted: int
    refusals: int = 0


class Refusals:
    def __init__(self, started_at: float, sent_before: int) -> None:
        """It knows nothing of the requests up to the number `sent_before`."""
        self._start, self._sent_before = Spell(started_at, started_at, 0), sent_before
        self._spells: deque[Spell] = deque(maxlen=MAX_SPELLS)
        self._count = self._highest_refused = 0
        self._noted_at = started_at
        # How long a refusal takes to come back.
        self.delay_s = 0.0
        # The longest recent spell. A provider's window is at least this long, so no shorter span measures its rate.
        self.horizon_s = 0.0

    @property
    def spell(self) -> Spell:
        return self._spells[-1]

    @property
    def is_first_spell(self) -> bool:
        return len(self._spells) == 1

    @property
    def accepted_before_spell(self) -> int:
        """Since the one before it."""
        return self.spell.accepted - (self._start if self.is_first_spell else self._spells[-2]).accepted

    def note(self, now: float, departure: Departure, wait_s: float, *, is_news: bool) -> None:
        """Requests that were under way together can overtake each other, so only one that `is_news` begins a spell."""
        self._count += 1
        self.delay_s += (now - departure.at - self.delay_s) / min(self._count, DELAY_SAMPLES)
        self._highest_refused = max(self._highest_refused, departure.number - self._sent_before)
        accepted = max(0, self._highest_refused - self._count)
        if not self._spells or (is_news and accepted > self.spell.accepted):
            self._spells.append(Spell(departure.at, departure.at, accepted))
        spell = self.spell
        spell.until, spell.accepted = max(spell.until, departure.at + wait_s), accepted
        spell.refusals += is_news
        for earlier in reversed(self._spells):  # they may have counted requests whose refusals were still to come
            if earlier is not spell and earlier.accepted <= accepted:
                break
            earlier.accepted = accepted
        fading = math.exp((self._noted_at - now) / (HORIZON_LIFETIMES * self.horizon_s + INSTANT_S))
        self.horizon_s, self._noted_at = max(spell.until - spell.began_at, self.horizon_s * fading), now

    def rate(self) -> float | None:
        """Requests a second up to the last refusal, or None if none was accepted before it."""
        last = self.spell
        if last.accepted <= 0:
            return None
        # Counting from the start includes the opening burst, so even one request since the first spell is better.
        since = self._spells[0] if self._spells[0].accepted < last.accepted else self._start
        for spell in reversed(self._spells):  # the latest that is far enough back, since the limit may have moved
            if last.accepted - spell.accepted >= SAMPLE and last.until - spell.until >= self.horizon_s:
                since = spell
                break
        return (last.accepted - since.accepted + PART_REQUEST) / max(last.until - since.until, INSTANT_S)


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


# The record of refusals, and the rate that it shows.
#
# Refusals with nothing accepted between them are one spell, during which the allowance was empty. So the requests that
# were accepted between two spells give the rate, whatever the size of the provider's bucket. Requests are numbered as
# they leave, and all that were not refused count as accepted: a rate is known long before the answers are.


# The requests to measure over. More would be more exact, and slower to follow a limit that moves.
SAMPLE = 10
MAX_SPELLS = 512
# `delay_s` is a running mean over about this many refusals.
DELAY_SAMPLES = 8
# The horizon fades over this many times its own length: it outlasts a few windows, but one long block is forgotten.
HORIZON_LIFETIMES = 30
# An "empty" allowance holds anything short of one request, so a count of whole ones is given the benefit of half.
PART_REQUEST = 0.5
# Keeps a span of no length from dividing by zero.
INSTANT_S = 0.001


# How the pace rises after a cut: slowly near the last limit, and ever faster once well past it.
#
# The curve is like that of TCP's CUBIC, but in the logarithm of the pace, so that it suits any rate. It is measured in
# strides of requests and not in seconds, so that a limit that stays put costs about one refusal a stride at any rate.
# The first stride wins back what a cut gave up. If no refusal comes then, the limit has probably risen, and the later
# strides go looking for it.


LINEAR_TERM = 0.03
CUBIC_TERM = 0.01
# Here the cubic gives way to a line of the same slope, since a steeper climb would overshoot by more.
CUBIC_STRIDES = 4.0
# Beyond any real rate. It only keeps `exp` from overflowing.
LARGEST_EXPONENT = 20.0

# The requests in a stride, which bounds the share refused.
STRIDE = 30
SHORTEST_STRIDE = 0.5
# Strides after the first take no longer than this, or a job that was left a trickle would take minutes to recover.
LATER_STRIDE_S = 2.0
# A stride also lasts this many round trips of a refusal, so that the pace has hardly moved when one comes back.
DELAYS_PER_STRIDE = 12
# Far below the best rate that was seen, someone else probably has the key, so strides shorten with the pace. At each
# cut that best fades by this much, or a limit that was lowered for good would be probed for ever.
BEST_FADES = 0.985


def growth(strides: float) -> float:
    cubic = min(strides, CUBIC_STRIDES)
    slope = LINEAR_TERM + 3 * CUBIC_TERM * cubic**2
    return math.exp(min(LARGEST_EXPONENT, LINEAR_TERM * cubic + CUBIC_TERM * cubic**3 + slope * (strides - cubic)))


class Climb:
    """The highest pace allowed. It only rises until `restart`, and is infinite while no rate is known."""

    def __init__(self, remembered: float | None) -> None:
        self._base, self._best = remembered or math.inf, remembered or 0.0
        self._steps = 0
        self._first_stride = self._later_stride = float(STRIDE)

    def step(self) -> float:
        """Count one request, and give the pace that is now allowed."""
        self._steps += 1
        of_first = min(self._steps, self._first_stride)
        return self._base * growth(of_first / self._first_stride + (self._steps - of_first) / self._later_stride)

    def restart(self, base: float, refusals: Refusals) -> None:
        self._best *= BEST_FADES
        if refusals.spell.accepted >= SAMPLE and not refusals.is_first_spell:  # the first includes the opening burst
            self._best = max(self._best, base)
        requests = max(SHORTEST_STRIDE, STRIDE * min(1.0, base / self._best)) if self._best else STRIDE / 2
        least = base * max(DELAYS_PER_STRIDE * refusals.delay_s, refusals.horizon_s)
        self._first_stride = max(least, requests)
        self._later_stride = max(least, min(requests, base * LATER_STRIDE_S))
        self._base, self._steps = base, 0
