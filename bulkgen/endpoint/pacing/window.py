"""How many requests to keep in flight, judged by latency: a server that queues never says 429."""

from bulkgen.endpoint.pacing.departure import Departure

OPENING = 8
# Latency may reach this multiple of an unloaded server's before more in flight is taken to be only more queue.
TOLERATED = 3.0
SLACK_S = 0.05
# The share of the tolerated latency above which we tell the user that the server is queueing.
QUEUEING_SHARE = 0.8
# Latency is kept this many times under the timeout, since some answers take far longer than the mean.
TIMEOUT_MARGIN = 3
# The most that one answer moves the window, so that in a round trip it at most triples or halves.
MOST_GROWTH = 2.0
MOST_SHRINKAGE = 0.5
# The means cover this share of a window's answers, so that they keep up with it as it grows.
AVERAGED_SHARE = 1 / 8
UNLOADED_SAMPLES = 2 * OPENING
# Keeps a coarse clock from dividing by zero.
LEAST_LATENCY_S = 1e-6


class Window:
    """Moves toward the number that would give the tolerated latency at the throughput seen (Little's law).

    A server with room to spare keeps its latency, so the window multiplies each round trip.
    """

    def __init__(self, most: int, timeout_s: float) -> None:
        self.size = float(min(OPENING, most))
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
        weight = 1 / min(self._samples, max(OPENING, self.size * AVERAGED_SHARE))
        self._latency_s += (latency_s - self._latency_s) * weight
        self._load += (max(departure.others_in_flight + 1, min(OPENING, self.size)) - self._load) * weight
        # Down at the opening size latency is measured afresh, in case the answers have just got longer.
        if departure.others_in_flight < OPENING:
            self._unloaded_samples += 1
            self._unloaded_s += (latency_s - self._unloaded_s) / min(self._unloaded_samples, UNLOADED_SAMPLES)
        floor = 1 if self._latency_s > self._longest_s else OPENING
        wanted = min(self._most, max(floor, self._load / self._latency_s * self._target_s))
        self.size += max(-MOST_SHRINKAGE, min(MOST_GROWTH, wanted - self.size))

    def timed_out(self, now: float, departure: Departure) -> None:
        if departure.at >= self._halved_at:  # requests that time out together halve it once
            self.size = max(1.0, self.size / 2)
            self._halved_at = now
