"""Whether, and why, a run stops sending. The first reason stands."""

import math
from collections.abc import Callable

from bulkgen.errors import RunError
from bulkgen.events import Supervisor
from bulkgen.job.settings import Job
from bulkgen.send import stops
from bulkgen.send.stops import Obstacle
from bulkgen.summary import Stop
from bulkgen.text import count_of

JOURNAL_WATCH_S = 0.1


class Brake:
    def __init__(
        self,
        job: Job,
        supervisor: Supervisor,
        obstacle: Callable[[], Obstacle | None],
        require_journal: Callable[[], None],
    ) -> None:
        self._job, self._supervisor, self._obstacle = job, supervisor, obstacle
        self._require_journal, self._journal_seen_at = require_journal, -math.inf
        self.stop: Stop | None = None
        self.crash: BaseException | None = None
        # The name of what must pass before anything more is sent.
        self.hindered_by = ""
        self._unhindered_at = supervisor.clock.monotonic()
        self._give_up_at: float | None = None

    @property
    def is_on(self) -> bool:
        return self.stop is not None or self.crash is not None

    def halt(self, stop: Stop) -> None:
        self.stop = self.stop or stop

    def abort(self, error: BaseException) -> None:
        """End the run with this error, once the replies that are being paid for are in."""
        self.crash = self.crash or error

    def watch(self, now: float, in_flight: int) -> None:
        """Look for the reasons that no reply brings."""
        if self._supervisor.interrupts.count:
            self.halt(stops.SIGNAL)
        elif now >= self._supervisor.deadline_at:
            self.halt(stops.DEADLINE)
        elif not self.is_on:
            self._watch_obstacle(now)
            self._watch_journal(now)
        if self.is_on and self._give_up_at is None:
            self._give_up_at = now + self._job.grace
            if self._supervisor.interrupts.count and in_flight:
                waiting = f"Waiting up to {self._job.grace:g} s for {count_of(in_flight, 'request')}"
                self._supervisor.observer.warn(f"Stopping. {waiting}; stop again to give up.")

    def _watch_obstacle(self, now: float) -> None:
        if (obstacle := self._obstacle()) is None:
            self.hindered_by, self._unhindered_at = "", now
            return
        self.hindered_by = obstacle.name
        if now - self._unhindered_at > self._job.patience:
            self.halt(obstacle.stop)

    def _watch_journal(self, now: float) -> None:
        if now - self._journal_seen_at >= JOURNAL_WATCH_S:
            self._journal_seen_at = now
            try:
                self._require_journal()
            except RunError as error:
                self.abort(error)

    def has_waited_enough(self, now: float) -> bool:
        return self._supervisor.interrupts.count > 1 or (self._give_up_at is not None and now >= self._give_up_at)
