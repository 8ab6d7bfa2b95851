"""How many requests to keep in flight, judged by latency: a server that queues never says 429."""

from bulkgen.endpoint.pacing.stamp import Stamp

OPENING = 8
# Latency may reach this multiple of an unloaded server's before more in flight is taken to be only more queue.
TOLERATED = 3.0
SLACK_S = 0.05
MOST_GROWTH = 2.0
MOST_SHRINKAGE = 0.5


class Window:
    """Moves toward the number that would give the tolerated latency at the throughput seen (Little's law).

    A server with room to spare keeps its latency, so the window multiplies each round trip.
    """

    def __init__(self, most: int, timeout_s: float) -> None:
        self.size = float(min(OPENING, most))
        self._most, self._longest_s = most, timeout_s / 3
        self._unloaded_s = self._latency_s = self._load = 0.0
        self._unloaded_samples = self._samples = 0
        self._halved_at = 0.0

    @property
    def queueing(self) -> bool:
        return self._latency_s > 0.8 * self._target_s

    @property
    def _target_s(self) -> float:
        return min(self._longest_s, TOLERATED * self._unloaded_s + SLACK_S)

    def answered(self, now: float, stamp: Stamp) -> None:
        latency_s = max(now - stamp.at, 1e-6)
        self._samples += 1
        weight = 1 / min(self._samples, max(OPENING, self.size / 8))
        self._latency_s += (latency_s - self._latency_s) * weight
        self._load += (max(stamp.others_in_flight + 1, min(OPENING, self.size)) - self._load) * weight
        # Down at the opening size latency is measured afresh, in case the answers have just got longer.
        if stamp.others_in_flight < OPENING:
            self._unloaded_samples += 1
            self._unloaded_s += (latency_s - self._unloaded_s) / min(self._unloaded_samples, 2 * OPENING)
        floor = 1 if self._latency_s > self._longest_s else OPENING
        wanted = min(self._most, max(floor, self._load / self._latency_s * self._target_s))
        self.size += max(-MOST_SHRINKAGE, min(MOST_GROWTH, wanted - self.size))

    def timed_out(self, now: float, stamp: Stamp) -> None:
        if stamp.at >= self._halved_at:
            self.size, self._halved_at = max(1.0, self.size / 2), now
