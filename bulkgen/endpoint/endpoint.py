"""Everything that can make a request wait: the provider's health and pace, the user's ceilings, and the budget."""

import math
from collections import Counter
from collections.abc import Callable

from bulkgen.endpoint.ceiling import Ceiling
from bulkgen.endpoint.health import Health
from bulkgen.endpoint.pacing.departure import Departure
from bulkgen.endpoint.pacing.pacer import Pacer
from bulkgen.job.settings import Job
from bulkgen.money.budget import Reservation
from bulkgen.wire.reply import FaultKind, Reply

MOST_BYTES_IN_FLIGHT = 256 << 20


class Gate:
    def __init__(self, job: Job, pacer: Pacer, health: Health, wake: Callable[[], None]) -> None:
        self.pacer, self.health = pacer, health
        self._requests = Ceiling("rpm", job.rpm, wake) if job.rpm else None
        self._tokens = Ceiling("tpm", job.tpm, wake) if job.tpm else None
        self._ceilings = [ceiling for ceiling in (self._requests, self._tokens) if ceiling]
        self._bytes = 0
        self._one_at_a_time = False
        self.held_by = ""
        self.holds: Counter[str] = Counter()

    def wait_s(self, now: float, tokens: int, reservation: Reservation | None) -> float:
        """0 if a request may go now. Infinite if something other than time must happen first."""
        in_flight = self.pacer.in_flight
        if self.health.down and (wait_s := self.health.wait_s(now)):
            self.held_by = "an outage"
            return wait_s
        if in_flight and (self._one_at_a_time or (reservation and reservation.alone)):
            self.held_by = "the budget"
        elif self._bytes > MOST_BYTES_IN_FLIGHT:
            self.held_by = "the size of the requests"
        elif self._ceilings and (closed := [ceiling for ceiling in self._ceilings if not ceiling.is_open]):
            self.held_by = closed[0].name
        else:
            if wait_s := self.pacer.wait_s(now, tokens):
                self.held_by = self.pacer.held_by
            return wait_s
        return math.inf

    def enter(self, now: float, tokens: int, size: int, reservation: Reservation | None) -> Departure:
        self._bytes += size
        self._one_at_a_time = bool(reservation and reservation.alone)
        if self._requests:
            self._requests.charge(1)
        if self._tokens:
            self._tokens.charge(tokens)
        if self.health.down:
            self.health.sent(now)
        return self.pacer.sent(now, tokens)

    def leave(self, now: float, stamp: Departure, reply: Reply, size: int, tokens_over_estimate: int) -> None:
        self._bytes -= size
        if self._tokens:
            self._tokens.charge(tokens_over_estimate)
        if reply.fault is None:
            self.pacer.answered(now, stamp, reply)
        elif reply.fault.kind is FaultKind.THROTTLE:
            self.pacer.throttled(now, stamp, reply)
        else:
            self.pacer.failed(now, stamp, reply)

    def close(self) -> None:
        for ceiling in self._ceilings:
            ceiling.close()
