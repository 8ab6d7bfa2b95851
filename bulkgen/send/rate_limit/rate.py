"""Finds the rate at which to send, under a rate limit that the provider does not state.

The provider is assumed to have a quota that refills at a steady rate, and to throttle any request that finds it empty.
`ThrottleHistory` measures that rate. After a throttle, `RateController` cuts its own rate to just under the measured
one, and `RampUp` raises it again until the next throttle. The sending rate is therefore a shallow sawtooth around the
limit, and it follows a limit that moves.

The constants are empirical. Evaluate a change to one with `python benchmarks/run.py simulated`.
"""

import math
from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

from msgspec import Struct

# Constants of RateController.

# This is the starting rate when nothing is known about the provider.
INITIAL_PER_SECOND = 50.0
# The rate takes at least this long to double, and at least this many round trips of a throttled request. Any faster,
# and it would overshoot far before the first throttle came back.
MIN_DOUBLING_S = 0.3
ROUND_TRIPS_PER_DOUBLING = 16
# When requests are spaced more widely than this, something else limits them, and a higher rate would go untested.
MAX_SPACING_RATIO = 1.2
# Timers fire late, and up to this much lateness is made up for.
CATCH_UP_S = 0.01

# A cut aims for this share of the measured rate. The remainder lets the provider's quota refill.
BUCKET_TARGET_RATIO = 0.99
# If the provider counts in windows and one was used up early, sending faster loses nothing, but sending slower would.
WINDOW_TARGET_RATIO = 1.03
# After n consecutive accepted requests, a cut lowers the rate by at most about this many parts in n.
MAX_CUT_REQUESTS = 4.0
# The pause after an isolated throttle is the shorter of these two. It lets a little quota accumulate, without which
# another job on the same key would never find any.
PAUSE_REQUESTS = 8
PAUSE_S = 0.2

# The gap between probes grows so that a long block costs few throttles, and is capped so that its end is not missed.
INITIAL_PROBE_GAP_S = 0.1
PROBE_GAP_GROWTH = 1.8
MAX_PROBE_GAP_S = 10.0
# A probe counts as accepted after this many round trips of a throttled request, plus the slack for a timer's error.
ROUND_TRIPS_PER_PROBE = 1.5
PROBE_SLACK_S = 0.002

# Constants of ThrottleHistory.

# A rate is measured over this many requests. More would be more exact, but slower to follow a limit that moves.
SAMPLE_REQUESTS = 10
MAX_PERIODS = 512
# `round_trip_s` is a running mean over about this many throttles.
ROUND_TRIP_SAMPLES = 8
# `min_window_s` decays over this many times its length, so it outlasts a few windows but forgets one long block.
WINDOW_DECAY_MULTIPLE = 30
# An "empty" quota may hold anything less than one request, so half a request is added to a count of whole ones.
PARTIAL_REQUEST = 0.5
# An interval of no length could otherwise cause a division by zero.
MIN_INTERVAL_S = 0.001

# Constants of RampUp.

LINEAR_TERM = 0.03
CUBIC_TERM = 0.01
# After this many rounds the cubic continues as a line of the same slope, because a steeper rise would overshoot more.
CUBIC_ROUNDS = 4.0
# This is beyond any real rate, and only keeps `exp` from overflowing.
MAX_EXPONENT = 20.0

# The number of requests in a round bounds the share of requests that are throttled.
REQUESTS_PER_ROUND = 30
MIN_REQUESTS_PER_ROUND = 0.5
# Rounds after the first take no longer than this. Otherwise a job cut to a very low rate would take minutes to recover.
MAX_LATER_ROUND_S = 2.0
# A round lasts at least this many round trips, so that the rate has hardly moved by the time a throttle comes back.
ROUND_TRIPS_PER_ROUND = 12
# Far below the best rate seen, another client probably shares the key, so rounds get shorter as the rate falls. The
# best rate decays by this factor at each cut. Otherwise a limit that was lowered permanently would be probed forever.
BEST_RATE_DECAY = 0.985


class SentRequest(Struct, gc=False):
    """The limiter's state at the moment when a request was sent, which is needed to interpret its reply."""

    # Requests are numbered from 1, in the order in which they are sent.
    number: int
    sent_at: float
    others_in_flight: int
    tokens: int
    # The estimated tokens of every request so far, including this one.
    tokens_so_far: int


class State(Enum):
    """The states of a `RateController`."""

    # Requests are sent at the current rate. An isolated throttle cuts the rate and causes a short pause.
    SENDING = auto()
    # Two consecutive throttles or a long Retry-After show that a window is used up, so any rate would be throttled.
    # One probe is sent after a gap, which grows each time.
    BLOCKED = auto()
    # The probe is in flight. If no throttle has come back by the time that one would have, sending resumes.
    PROBING = auto()


class RateController:
    """Spaces requests at the current rate, raises that rate while they are accepted, and cuts it at a throttle.

    Rates are in average requests per second, and an infinite rate means no limit. A request's `weight` is the number
    of average requests that it counts as.
    """

    def __init__(self, initial_limit: float | None, *, start_unlimited: bool) -> None:
        self.measured_limit = initial_limit
        self._rate = initial_limit or (math.inf if start_unlimited else INITIAL_PER_SECOND)
        self._state = State.SENDING
        self._ramp_up = RampUp(initial_limit)
        self._history: ThrottleHistory | None = None
        self._last_sent_at = 0.0
        # The time at which the last request counts as sent, which is a little earlier if its timer fired late.
        self._last_scheduled_at = -math.inf
        self._not_before = 0.0
        # The recent time between requests, as a multiple of the time that the rate requires.
        self._spacing_ratio = 1.0
        self._probe_gap_s = 0.0
        # Requests up to this number were sent before the last throttle was handled, so their throttles add nothing.
        self._handled_through = 0

    def ready_at(self, weight: float) -> float:
        """Return the earliest time at which a request of this weight may be sent."""
        return max(self._not_before, self._last_scheduled_at + weight / self._rate)

    def on_send(self, now: float, number: int, weight: float) -> None:
        """Record a sent request, and raise the rate if the rate is what limits sending."""
        if self._history is None:
            self._history = ThrottleHistory(now, number - 1)
            self._last_sent_at = now
        elapsed_s = now - self._last_sent_at
        due_at = self.ready_at(weight)
        self._last_sent_at = now
        self._last_scheduled_at = due_at if due_at >= now - CATCH_UP_S else now
        if self._state is State.BLOCKED:
            self._state = State.PROBING
            self._not_before = now + ROUND_TRIPS_PER_PROBE * self._history.round_trip_s + PROBE_SLACK_S
            return
        self._state = State.SENDING
        if self._rate < math.inf:
            spacing_ratio = min(elapsed_s * self._rate, SAMPLE_REQUESTS)
            self._spacing_ratio += (spacing_ratio - self._spacing_ratio) / SAMPLE_REQUESTS
            if self._spacing_ratio < MAX_SPACING_RATIO:
                self._raise_rate(elapsed_s, self._history)

    def on_throttle(self, now: float, request: SentRequest, latest_number: int, wait_s: float) -> None:
        """Cut the rate after a throttle, and then pause or block.

        `latest_number` is the number of the last request sent, and `wait_s` is the wait that the provider asked for.
        """
        history = self._history
        if history is None:
            return
        is_new = request.number > self._handled_through
        history.add(now, request, wait_s, is_new=is_new)
        self._not_before = max(self._not_before, now + wait_s)
        if not is_new:
            return
        self._handled_through = latest_number
        is_blocked = history.last_period.throttles > 1 or wait_s > 0 or history.is_first_period
        if measured_limit := history.measure_limit():
            self._cut_rate(measured_limit, history, is_blocked=is_blocked)
        if is_blocked:
            self._block(now, history)
        else:
            self._not_before = max(self._not_before, now + min(PAUSE_S, PAUSE_REQUESTS / self._rate))

    def reset(self) -> None:
        """Forget the throttles so far, because they had another cause. Keep the current rate as a starting point."""
        self._history = None
        self._state = State.SENDING
        self._ramp_up = RampUp(None)
        self._not_before = 0.0

    def _raise_rate(self, elapsed_s: float, history: "ThrottleHistory") -> None:
        doubling_s = max(MIN_DOUBLING_S, ROUND_TRIPS_PER_DOUBLING * history.round_trip_s, history.min_window_s / 2)
        self._rate = min(self._rate * 2 ** min(1.0, elapsed_s / doubling_s), self._ramp_up.advance())

    def _cut_rate(self, measured_limit: float, history: "ThrottleHistory", *, is_blocked: bool) -> None:
        """Set the rate close to the measured limit.

        An isolated throttle lowers the rate by only one step, because the measurement is just a lower bound if a small
        bucket overflowed in the meantime.
        """
        period = history.last_period
        # A token bucket would have accepted a few requests during so long a period.
        is_window_used_up = (period.end - period.start) * measured_limit > 3
        rate = measured_limit * (WINDOW_TARGET_RATIO if is_window_used_up else BUCKET_TARGET_RATIO)
        if not is_blocked:
            accepted = history.accepted_between_periods
            min_rate = self._rate / max(1, self._spacing_ratio) * accepted / (accepted + MAX_CUT_REQUESTS)
            if min_rate < math.inf:
                rate = max(min_rate, min(rate, self._rate * BUCKET_TARGET_RATIO))
        self._ramp_up.restart(rate, history)
        self.measured_limit = measured_limit
        self._rate = rate
        self._spacing_ratio = 1.0

    def _block(self, now: float, history: "ThrottleHistory") -> None:
        """Stop sending until the next probe is due."""
        if self._state is State.SENDING:
            gap_s = max(1 / self._rate, INITIAL_PROBE_GAP_S if history.is_first_period else 0)
        else:
            gap_s = self._probe_gap_s * PROBE_GAP_GROWTH
        self._probe_gap_s = min(MAX_PROBE_GAP_S, gap_s)
        self._state = State.BLOCKED
        self._not_before = max(self._not_before, now + self._probe_gap_s)


@dataclass
class ThrottledPeriod:
    """Consecutive throttles with no accepted request between them, during which the provider's quota was empty."""

    start: float
    # The quota was empty at least until this time.
    end: float
    # The total number of requests that had been accepted by then.
    accepted: int
    throttles: int = 0


class ThrottleHistory:
    """Records throttles, and measures the provider's rate limit from them.

    The quota is empty during every throttled period. The requests that were accepted between two periods therefore
    give the rate, whatever the size of the provider's bucket. Requests are numbered as they are sent, and all that have
    not been throttled count as accepted, so a rate is known long before the answers arrive.
    """

    def __init__(self, started_at: float, sent_before: int) -> None:
        """Start a history that ignores the first `sent_before` requests."""
        self._origin = ThrottledPeriod(started_at, started_at, 0)
        self._sent_before = sent_before
        self._periods: deque[ThrottledPeriod] = deque(maxlen=MAX_PERIODS)
        self._throttles = 0
        self._highest_throttled_number = 0
        self._updated_at = started_at
        # The mean time that a throttled request takes to come back.
        self.round_trip_s = 0.0
        # The length of the longest recent period. The provider's window is at least this long, so its rate cannot be
        # measured over a shorter interval.
        self.min_window_s = 0.0

    @property
    def last_period(self) -> ThrottledPeriod:
        return self._periods[-1]

    @property
    def is_first_period(self) -> bool:
        return len(self._periods) == 1

    @property
    def accepted_between_periods(self) -> int:
        """The number of requests that were accepted between the last period and the one before it."""
        previous = self._origin if self.is_first_period else self._periods[-2]
        return self.last_period.accepted - previous.accepted

    def add(self, now: float, request: SentRequest, wait_s: float, *, is_new: bool) -> None:
        """Record a throttle.

        `is_new` means that the request was sent after the previous throttle was handled. Only such a request can begin
        a new period, because requests that are in flight together can overtake each other.
        """
        self._throttles += 1
        self.round_trip_s += (now - request.sent_at - self.round_trip_s) / min(self._throttles, ROUND_TRIP_SAMPLES)
        self._highest_throttled_number = max(self._highest_throttled_number, request.number - self._sent_before)
        accepted = max(0, self._highest_throttled_number - self._throttles)
        if not self._periods or (is_new and accepted > self.last_period.accepted):
            self._periods.append(ThrottledPeriod(request.sent_at, request.sent_at, accepted))
        period = self.last_period
        period.end = max(period.end, request.sent_at + wait_s)
        period.accepted = accepted
        if is_new:
            period.throttles += 1
        # Earlier periods may have counted as accepted some requests whose throttles had not yet come back.
        for earlier in reversed(self._periods):
            if earlier is not period and earlier.accepted <= accepted:
                break
            earlier.accepted = accepted
        decay = math.exp((self._updated_at - now) / (WINDOW_DECAY_MULTIPLE * self.min_window_s + MIN_INTERVAL_S))
        self.min_window_s = max(period.end - period.start, self.min_window_s * decay)
        self._updated_at = now

    def measure_limit(self) -> float | None:
        """Return the requests accepted per second up to the last throttle, or None if none was accepted before it."""
        last = self.last_period
        if last.accepted <= 0:
            return None
        # Counting from the origin includes the initial burst, so even one request since the first period is better.
        since = self._periods[0] if self._periods[0].accepted < last.accepted else self._origin
        # Prefer the latest period that is far enough back, because the limit may have moved.
        for period in reversed(self._periods):
            if last.accepted - period.accepted >= SAMPLE_REQUESTS and last.end - period.end >= self.min_window_s:
                since = period
                break
        return (last.accepted - since.accepted + PARTIAL_REQUEST) / max(last.end - since.end, MIN_INTERVAL_S)


class RampUp:
    """Gives the maximum rate after a cut, which rises slowly near the last limit and faster once well past it.

    The maximum only rises until `restart` is called, and it is infinite while no limit is known.

    The curve is like that of TCP's CUBIC, but it applies to the logarithm of the rate, so that it suits any rate. It
    advances in rounds of requests rather than in seconds, so that a steady limit costs about one throttle per round at
    any rate. The first round recovers what the cut gave up. If no throttle comes then, the limit has probably risen,
    and the later rounds search for it.
    """

    def __init__(self, initial_limit: float | None) -> None:
        self._base_rate = initial_limit or math.inf
        self._best_rate = initial_limit or 0.0
        self._requests = 0
        self._first_round_size = float(REQUESTS_PER_ROUND)
        self._later_round_size = float(REQUESTS_PER_ROUND)

    def advance(self) -> float:
        """Count one request, and return the rate that is now allowed."""
        self._requests += 1
        in_first_round = min(self._requests, self._first_round_size)
        rounds = in_first_round / self._first_round_size + (self._requests - in_first_round) / self._later_round_size
        return self._base_rate * _growth_factor(rounds)

    def restart(self, base_rate: float, history: ThrottleHistory) -> None:
        """Start the curve again from `base_rate`, and choose the number of requests in its rounds."""
        self._best_rate *= BEST_RATE_DECAY
        # The rate measured at the first period is too high, because it includes the initial burst.
        if history.last_period.accepted >= SAMPLE_REQUESTS and not history.is_first_period:
            self._best_rate = max(self._best_rate, base_rate)
        if self._best_rate:
            round_size = max(MIN_REQUESTS_PER_ROUND, REQUESTS_PER_ROUND * min(1.0, base_rate / self._best_rate))
        else:
            round_size = REQUESTS_PER_ROUND / 2
        min_round_size = base_rate * max(ROUND_TRIPS_PER_ROUND * history.round_trip_s, history.min_window_s)
        self._first_round_size = max(min_round_size, round_size)
        self._later_round_size = max(min_round_size, min(round_size, base_rate * MAX_LATER_ROUND_S))
        self._base_rate = base_rate
        self._requests = 0


def _growth_factor(rounds: float) -> float:
    """Return the factor by which the rate may have grown after this many rounds."""
    cubic_rounds = min(rounds, CUBIC_ROUNDS)
    slope = LINEAR_TERM + 3 * CUBIC_TERM * cubic_rounds**2
    exponent = LINEAR_TERM * cubic_rounds + CUBIC_TERM * cubic_rounds**3 + slope * (rounds - cubic_rounds)
    return math.exp(min(MAX_EXPONENT, exponent))
