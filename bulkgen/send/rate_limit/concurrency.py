"""Tells a cap on requests in flight from a rate, and follows the cap.

Under a cap, a refusal comes only with more in flight than accepted requests meet. Under a rate it comes at any level.

    watching    `size` is None. Refusals above the usual level are hints, and enough in a row that agree show a cap.
    following   `size` is where the last refusal came, plus a probe that grows while none comes. Refusals that keep
                coming below it lead back to watching.

The constants are empirical. Judge a change to one by `python benchmarks/run.py simulated`.
"""

from bulkgen.config.settings import INITIAL_CONCURRENCY
from bulkgen.send.rate_limit.rate import Departure

# Our count in flight includes what is on the wire, so this share of accepted requests may seem to have passed a cap.
MAX_ABOVE = 0.1
RECENT_REQUESTS = 100
# Hints agree if the smaller is at least this share of the larger.
AGREES = 0.85
# Each cap that proves false doubles this, so that a rate is not mistaken for one again and again.
FIRST_HINTS_NEEDED = 3
# A cap that sinks at this many refusals in a row is a rate.
MAX_STRIKES = 3
# A round of probing takes this many answers, or a cap's worth if that is more, which bounds the share refused.
ANSWERS_PER_ROUND = 60
# The first round adds one request. Later ones add this share of the cap, by the cube, to find one that was raised.
PROBE_SHARE = 0.05
# By now the probe is hundreds of times the cap.
MAX_ROUNDS = 20.0


class Cap:
    """`size` is the most to keep in flight, at least 1, or None while no cap is believed in."""

    def __init__(self, remembered: int | None) -> None:
        self.size = remembered
        # `size` without the probe.
        self._known = remembered or 0
        # By its number, how many others were in flight as each recent request left that has not been refused.
        self._levels: dict[int, int] = {}
        self._answers_since_refusal = 0
        # Requests up to this number left before the last refusal was read, and add nothing to it.
        self._read_number = 0
        self._hints: list[int] = []
        self._hints_needed = FIRST_HINTS_NEEDED
        self._strikes = 0

    def sent(self, departure: Departure) -> None:
        self._levels[departure.number] = departure.others_in_flight
        self._levels.pop(departure.number - RECENT_REQUESTS, None)

    def answered(self, in_flight: int) -> None:
        self._answers_since_refusal += 1
        if self.size is not None and in_flight + 1 >= AGREES * self.size:  # only a cap that is in use is probed
            rounds = min(MAX_ROUNDS, self._answers_since_refusal / max(ANSWERS_PER_ROUND, self._known))
            self.size = self._known + int(rounds + self._known * PROBE_SHARE * max(0.0, rounds - 1) ** 3)

    def refused(self, departure: Departure, latest_number: int, in_flight: int) -> None:
        self._levels.pop(departure.number, None)
        if departure.number <= self._read_number:
            return
        level = departure.others_in_flight
        if in_flight > level:  # the next request may have overtaken it
            level += 1
        if self.size is None:
            self._watch(level, departure.number)
        else:
            self._follow(level)
        self._answers_since_refusal, self._read_number = 0, latest_number

    def _watch(self, level: int, number: int) -> None:
        earlier = [each for other, each in self._levels.items() if other < number]
        if not level or sum(each >= level for each in earlier) > MAX_ABOVE * len(earlier):
            self._hints = []
        elif self._answers_since_refusal and number > self._read_number + 1:  # an answer made room for one more
            self._hints = [*self._hints, level][-self._hints_needed :]
            if len(self._hints) >= self._hints_needed and min(self._hints) >= AGREES * max(self._hints):
                self.size = self._known = level

    def _follow(self, level: int) -> None:
        self._strikes = self._strikes + 1 if level < self._known else 0
        if level and self._strikes < MAX_STRIKES and level >= int(AGREES * self._known):
            self.size = self._known = level
        else:
            self.size, self._strikes, self._hints = None, 0, []
            self._hints_needed *= 2


# How many requests to keep in flight, judged by latency: a server that queues never says 429.

# Latency may reach this multiple of an unloaded server's before more in flight is taken to be only more queue.
TOLERATED = 3.0
SLACK_S = 0.05
# The share of the tolerated latency above which we tell the user that the server is queueing.
QUEUEING_SHARE = 0.8
# Latency is kept this many times under the timeout, since some answers take far longer than the mean.
TIMEOUT_MARGIN = 3
# The most that one answer moves the window, so that in a round trip it at most triples or halves.
MAX_GROWTH = 2.0
MAX_SHRINKAGE = 0.5
# The means cover this share of a window's answers, so that they keep up with it as it grows.
AVERAGED_SHARE = 1 / 8
UNLOADED_SAMPLES = 2 * INITIAL_CONCURRENCY
# Keeps a coarse clock from dividing by zero.
LEAST_LATENCY_S = 1e-6


class Window:
    """Moves toward the number that would give the tolerated latency at the throughput seen (Little's law).

    A server with room to spare keeps its latency, so the window multiplies each round trip.
    """

    def __init__(self, most: int, timeout_s: float) -> None:
        self.size = float(min(INITIAL_CONCURRENCY, most))
        self._most = most
        self._longest_s = timeout_s / TIMEOUT_MARGIN
        # Running means of the latency, and of the number in flight that met with it.
        self._latency_s = self._load = 0.0
        self._samples = 0
        self._unloaded_s = 0.0
        self._unloaded_samples = 0
        self._halved_at = 0.0

    @property
    def queueing(self) -> bool:
        return self._latency_s > QUEUEING_SHARE * self._target_s

    @property
    def _target_s(self) -> float:
        return min(self._longest_s, TOLERATED * self._unloaded_s + SLACK_S)

    def answered(self, now: float, departure: Departure) -> None:
        latency_s = max(now - departure.at, LEAST_LATENCY_S)
        self._samples += 1
        weight = 1 / min(self._samples, max(INITIAL_CONCURRENCY, self.size * AVERAGED_SHARE))
        self._latency_s += (latency_s - self._latency_s) * weight
        self._load += (max(departure.others_in_flight + 1, min(INITIAL_CONCURRENCY, self.size)) - self._load) * weight
        # Down at the opening size latency is measured afresh, in case the answers have just got longer.
        if departure.others_in_flight < INITIAL_CONCURRENCY:
            self._unloaded_samples += 1
            self._unloaded_s += (latency_s - self._unloaded_s) / min(self._unloaded_samples, UNLOADED_SAMPLES)
        floor = 1 if self._latency_s > self._longest_s else INITIAL_CONCURRENCY
        wanted = min(self._most, max(floor, self._load / self._latency_s * self._target_s))
        self.size += max(-MAX_SHRINKAGE, min(MAX_GROWTH, wanted - self.size))

    def timed_out(self, now: float, departure: Departure) -> None:
        if departure.at >= self._halved_at:  # requests that time out together halve it once
            self.size = max(1.0, self.size / 2)
            self._halved_at = now
