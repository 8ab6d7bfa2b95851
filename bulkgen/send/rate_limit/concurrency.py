"""Finds how many requests to keep in flight.

Two things can limit that number. A provider may throttle requests above a cap, which `ConcurrencyCap` detects. Or a
server may queue them and never return 429, which `ConcurrencyWindow` detects from their latency.

The constants are empirical. Evaluate a change to one with `python benchmarks/run.py simulated`.
"""

from bulkgen.providers.endpoints import INITIAL_CONCURRENCY
from bulkgen.send.rate_limit.rate import SentRequest

# Constants of ConcurrencyCap.

# The count in flight includes requests in transit, so this share of accepted requests may appear to exceed a cap.
MAX_SHARE_ABOVE_CAP = 0.1
RECENT_REQUESTS = 100
# Two concurrency levels agree if the smaller is at least this share of the larger.
AGREEMENT_RATIO = 0.85
# Each cap that proves false doubles the hints needed, so that a rate limit is not mistaken for a cap repeatedly.
INITIAL_HINTS_NEEDED = 3
# A cap that decreases at this many consecutive throttles is really a rate limit.
MAX_DECREASES = 3
# A round of probing lasts this many answers, or the size of the cap if that is more. This bounds the share throttled.
ANSWERS_PER_ROUND = 60
# The first round adds one request. Later rounds add this share of the cap, growing cubically, in case it was raised.
PROBE_SHARE = 0.05
# After this many rounds the probe is already hundreds of times the cap.
MAX_ROUNDS = 20.0

# Constants of ConcurrencyWindow.

# Latency may reach this multiple of an idle server's. Beyond that, more requests in flight only lengthen the queue.
MAX_LATENCY_RATIO = 3.0
LATENCY_SLACK_S = 0.05
# Above this share of the target latency, the user is shown that the server is queueing.
QUEUEING_SHARE = 0.8
# The timeout is kept at least this many times the mean latency, because some answers take far longer than the mean.
TIMEOUT_MARGIN = 3
# One answer moves the window by at most this much, so that in one round trip it at most triples or halves.
MAX_INCREASE_PER_ANSWER = 2.0
MAX_DECREASE_PER_ANSWER = 0.5
# The running means cover this share of a window's answers, so that they keep up as the window grows.
AVERAGED_SHARE = 1 / 8
IDLE_SAMPLES = 2 * INITIAL_CONCURRENCY
# A coarse clock could otherwise cause a division by zero.
MIN_LATENCY_S = 1e-6


class ConcurrencyCap:
    """Detects a provider's cap on requests in flight, and tracks it as it changes.

    A request's level is the number of other requests that were in flight when it was sent. A cap throttles only at
    levels above those of accepted requests, whereas a rate limit throttles at any level. There are two states:

        detecting   `size` is None. A throttle above the usual level is a hint, and enough consecutive hints that agree
                    establish a cap.
        tracking    `size` is the number to keep in flight, and is at least 1. It is the level of the last throttle,
                    plus a probe that grows until the next. Repeated throttles below that level lead back to detecting.
    """

    def __init__(self, initial_size: int | None) -> None:
        self.size = initial_size
        # This is `size` without the probe.
        self._base_size = initial_size or 0
        # The level of each recent request that has not been throttled, by the request's number.
        self._levels: dict[int, int] = {}
        self._answers_since_throttle = 0
        # Requests up to this number were sent before the last throttle was handled, so their throttles add nothing.
        self._handled_through = 0
        self._hints: list[int] = []
        self._hints_needed = INITIAL_HINTS_NEEDED
        self._decreases = 0

    def on_send(self, request: SentRequest) -> None:
        self._levels[request.number] = request.others_in_flight
        self._levels.pop(request.number - RECENT_REQUESTS, None)

    def on_success(self, in_flight: int) -> None:
        """Count an answer, and grow the probe if the cap is nearly in full use."""
        self._answers_since_throttle += 1
        if self.size is not None and in_flight + 1 >= AGREEMENT_RATIO * self.size:
            rounds = min(MAX_ROUNDS, self._answers_since_throttle / max(ANSWERS_PER_ROUND, self._base_size))
            self.size = self._base_size + int(rounds + self._base_size * PROBE_SHARE * max(0.0, rounds - 1) ** 3)

    def on_throttle(self, request: SentRequest, latest_number: int, in_flight: int) -> None:
        """Update the cap from a throttled request. `latest_number` is the number of the last request sent."""
        self._levels.pop(request.number, None)
        if request.number <= self._handled_through:
            return
        level = request.others_in_flight
        if in_flight > level:  # The next request may have overtaken this one.
            level += 1
        if self.size is None:
            self._detect(level, request.number)
        else:
            self._track(level)
        self._answers_since_throttle = 0
        self._handled_through = latest_number

    def _detect(self, level: int, number: int) -> None:
        earlier_levels = [other_level for other_number, other_level in self._levels.items() if other_number < number]
        accepted_as_high = sum(other_level >= level for other_level in earlier_levels)
        if not level or accepted_as_high > MAX_SHARE_ABOVE_CAP * len(earlier_levels):
            self._hints = []
        elif self._answers_since_throttle and number > self._handled_through + 1:
            # An answer made room for one more request, as it would under a cap.
            self._hints = [*self._hints, level][-self._hints_needed :]
            if len(self._hints) >= self._hints_needed and min(self._hints) >= AGREEMENT_RATIO * max(self._hints):
                self.size = level
                self._base_size = level

    def _track(self, level: int) -> None:
        self._decreases = self._decreases + 1 if level < self._base_size else 0
        if level and self._decreases < MAX_DECREASES and level >= int(AGREEMENT_RATIO * self._base_size):
            self.size = level
            self._base_size = level
        else:
            self.size = None
            self._decreases = 0
            self._hints = []
            self._hints_needed *= 2


class ConcurrencyWindow:
    """Adjusts the number of requests in flight according to their latency.

    `size` moves toward the number that would give the target latency at the observed throughput (Little's law). A
    server with spare capacity keeps its latency, so the window then multiplies with each round trip.
    """

    def __init__(self, max_size: int, timeout_s: float) -> None:
        self.size = float(min(INITIAL_CONCURRENCY, max_size))
        self._max_size = max_size
        self._max_latency_s = timeout_s / TIMEOUT_MARGIN
        self._mean_latency_s = 0.0
        self._mean_in_flight = 0.0
        self._samples = 0
        self._idle_latency_s = 0.0
        self._idle_samples = 0
        self._halved_at = 0.0

    @property
    def is_queueing(self) -> bool:
        return self._mean_latency_s > QUEUEING_SHARE * self._target_latency_s

    def on_success(self, now: float, request: SentRequest) -> None:
        """Add a request's latency to the running means, and move the window one step toward its target."""
        latency_s = max(now - request.sent_at, MIN_LATENCY_S)
        in_flight = max(request.others_in_flight + 1, min(INITIAL_CONCURRENCY, self.size))
        self._samples += 1
        weight = 1 / min(self._samples, max(INITIAL_CONCURRENCY, self.size * AVERAGED_SHARE))
        self._mean_latency_s += (latency_s - self._mean_latency_s) * weight
        self._mean_in_flight += (in_flight - self._mean_in_flight) * weight
        # Idle latency is measured again whenever the load is this low, in case the answers have simply become longer.
        if request.others_in_flight < INITIAL_CONCURRENCY:
            self._idle_samples += 1
            self._idle_latency_s += (latency_s - self._idle_latency_s) / min(self._idle_samples, IDLE_SAMPLES)
        min_size = 1 if self._mean_latency_s > self._max_latency_s else INITIAL_CONCURRENCY
        throughput = self._mean_in_flight / self._mean_latency_s
        target_size = min(self._max_size, max(min_size, throughput * self._target_latency_s))
        self.size += max(-MAX_DECREASE_PER_ANSWER, min(MAX_INCREASE_PER_ANSWER, target_size - self.size))

    def on_timeout(self, now: float, request: SentRequest) -> None:
        """Halve the window. Requests that time out together halve it only once."""
        if request.sent_at >= self._halved_at:
            self.size = max(1.0, self.size / 2)
            self._halved_at = now

    @property
    def _target_latency_s(self) -> float:
        return min(self._max_latency_s, MAX_LATENCY_RATIO * self._idle_latency_s + LATENCY_SLACK_S)
