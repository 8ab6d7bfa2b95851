"""A place to send to, and all about it that can make a request wait: its health, its pace and the user's ceilings."""

import math

from bulkgen.endpoint.ceiling import Ceilings
from bulkgen.endpoint.health import Health
from bulkgen.endpoint.pacing.departure import Departure
from bulkgen.endpoint.pacing.pacer import Finding, Pacer
from bulkgen.money.prices import Prices
from bulkgen.sites import Site
from bulkgen.summary import Stop
from bulkgen.wire.reply import FaultKind, Reply

MOST_BYTES_IN_FLIGHT = 256 << 20


class Endpoint:
    """Every request asks `wait_s`, then calls `enter` as it goes and `leave` with what came of it."""

    def __init__(
        self, place: int, site: Site, prices: Prices, pacer: Pacer, health: Health, ceilings: Ceilings
    ) -> None:
        """`place` is its number among the job's, from 0."""
        self.place, self.site, self.profile, self.prices = place, site, site.profile, prices
        # Why it gets no more requests in this run.
        self.retired: Stop | None = None
        self.pacer, self.health, self._ceilings = pacer, health, ceilings
        self._bytes_in_flight = 0
        # One request is to write the provider's cache before others leave.
        self.awaits_cache = False
        # What last made a request wait, in words for the user.
        self.held_by = ""

    @classmethod
    def unpaced(cls, site: Site, prices: Prices) -> "Endpoint":
        """For batches, which have only its dialect and prices to go by."""
        pacer = Pacer(1, math.inf, fixed=True, remembered=Finding())
        return cls(0, site, prices, pacer, Health(math.inf), Ceilings(None, None, lambda: None))

    def wait_s(self, now: float, tokens: int) -> float:
        """0 if a request may go now. Infinite if something other than time must happen first."""
        if self.health.down and (wait_s := self.health.wait_s(now)):
            self.held_by = "an outage"
            return wait_s
        if self.awaits_cache and self.pacer.in_flight:
            self.held_by = "the first reply"
            return math.inf
        if self._bytes_in_flight > MOST_BYTES_IN_FLIGHT:
            self.held_by = "the size of the requests"
            return math.inf
        if closed := self._ceilings.closed():
            self.held_by = closed
            return math.inf
        if wait_s := self.pacer.wait_s(now, tokens):
            self.held_by = self.pacer.held_by
        return wait_s

    def enter(self, now: float, tokens: int, size: int) -> Departure:
        self._bytes_in_flight += size
        self._ceilings.charge(1, tokens)
        if self.health.down:
            self.health.sent(now)
        return self.pacer.sent(now, tokens)

    def leave(self, now: float, departure: Departure, reply: Reply, size: int, tokens_over_estimate: int) -> None:
        self._bytes_in_flight -= size
        self._ceilings.charge(0, tokens_over_estimate)
        if self.awaits_cache and (reply.usage or reply.fault is None):
            self.awaits_cache = False
        if reply.fault is None:
            self.pacer.answered(now, departure, reply)
        elif reply.fault.kind is FaultKind.THROTTLE:
            self.pacer.throttled(now, departure, reply)
        else:
            self.pacer.failed(now, departure, reply)

    def close(self) -> None:
        self._ceilings.close()
