"""How many requests to keep in flight, judged by latency: a server that queues never says 429."""

from bulkgen.core.pacing.stamp import Stamp

OPENING = 8
# Latency may reach this multiple of an unloaded server's before more in flight is taken to be only more queue.
TOLERATED = 3.0
SLACK_S = 0.05
GROWTH = 3.0


class Window:
    def __init__(self, most: int, timeout_s: float) -> None:
        self.size = float(min(OPENING, most))
        self._most, self._longest_s = most, timeout_s / 3
        self._unloaded_s = self._latency_s = 0.0
        self._unloaded_samples = self._samples = 0
        self._halved_at = 0.0

    @property
    def queueing(self) -> bool:
        return self._latency_s > 0.8 * self._target_s

    @property
    def _target_s(self) -> float:
        return min(self._longest_s, TOLERATED * self._unloaded_s + SLACK_S)

    def answered(self, now: float, stamp: Stamp, in_flight: int) -> None:
        latency_s = now - stamp.at
        self._samples += 1
        self._latency_s += (latency_s - self._latency_s) / min(self._samples, max(OPENING, self.size / 2))
        if stamp.others_in_flight < OPENING:
            self._unloaded_samples += 1
            self._unloaded_s += (latency_s - self._unloaded_s) / min(self._unloaded_samples, 2 * OPENING)
        room = 1 - self._latency_s / self._target_s
        if room < 0:
            # Down at the opening size, latency is measured afresh, in case the answers just got longer.
            floor = 1 if self._latency_s > self._longest_s else min(OPENING, self._most)
            self.size = max(floor, self.size + max(room, -0.5))
        elif in_flight * 4 >= self.size or self.size < OPENING:
            self.size = min(self._most, self.size + GROWTH * room)

    def timed_out(self, now: float, stamp: Stamp) -> None:
        if stamp.at >= self._halved_at:
            self.size, self._halved_at = max(1.0, self.size / 2), now
