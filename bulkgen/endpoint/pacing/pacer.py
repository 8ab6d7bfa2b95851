"""Decides when the next request may go, from what became of the earlier ones."""

import math

from msgspec import Struct

from bulkgen.endpoint.pacing.cap import Cap
from bulkgen.endpoint.pacing.departure import Departure
from bulkgen.endpoint.pacing.headroom import Headroom
from bulkgen.endpoint.pacing.rate import Rate
from bulkgen.endpoint.pacing.sizes import Sizes
from bulkgen.endpoint.pacing.window import OPENING, Window
from bulkgen.wire.reply import Reply

# Retry-After is mostly rounded up to a second, and pausing everyone that long would waste a small bucket.
LONGEST_IGNORED_WAIT_S = 1


class Finding(Struct):
    """What a run learnt, which is where the next one starts."""

    per_second: float | None = None
    cap: int | None = None
    in_flight: int | None = None


class Pacer:
    """A request may go only when the window, the cap, the rate and the limit headers all allow it.

    Each `sent` must be followed by exactly one of `answered`, `failed` and `throttled`, which keeps `in_flight` true.
    """

    def __init__(self, most_in_flight: int, timeout_s: float, *, fixed: bool, remembered: Finding) -> None:
        """With `fixed`, the user chose the number in flight, and only throttling lowers it."""
        self.in_flight = 0
        self.held_by = "the first reply"
        self._most, self._fixed, self._remembered = most_in_flight, fixed, remembered
        self._window = Window(most_in_flight, timeout_s)
        self._cap = Cap(remembered.cap)
        self._rate = Rate(remembered.per_second, unpaced=fixed)
        self._requests_left, self._tokens_left = Headroom(), Headroom()
        self._has_headers = self._trusted = False
        self._sent = self._tokens = self._peak = 0
        self._sizes = Sizes()
        self._last_sent_at = self._not_before = 0.0

    def trust(self) -> None:
        """The job has had a good answer, so more than the opening few requests may be risked."""
        if not self._trusted:
            self._trusted = True
            self._window.size = min(self._most, max(self._window.size, self._remembered.in_flight or 0))

    def wait_s(self, now: float, tokens: int) -> float:
        """0 if a request of about this many tokens may go now. Infinite if a reply must come first."""
        if not self._trusted and self.in_flight >= OPENING:
            self.held_by = "the first reply"
        elif self._cap.size is not None and self.in_flight >= self._cap.size:
            self.held_by = "the provider's cap in flight"
        elif self.in_flight >= self._most:
            self.held_by = "concurrency" if self._fixed else "the most in flight"
        elif not self._fixed and self.in_flight + 1 > self._window.size:
            self.held_by = "the server's queue" if self._window.queueing else "ramping up"
        else:
            ready_at = self._rate.ready_at(self._sizes.weight(tokens)) if self._cap.size is None else self._not_before
            if self._has_headers:
                requests_at = self._requests_left.ready_at(self._sent + 1, self._last_sent_at)
                tokens_at = self._tokens_left.ready_at(self._tokens + tokens, self._last_sent_at)
                ready_at = max(ready_at, requests_at, tokens_at)
            if ready_at <= now:
                return 0.0
            self.held_by = "the provider's rate limit" if self._rate.found or self._has_headers else "ramping up"
            return ready_at - now
        return math.inf

    def sent(self, now: float, tokens: int) -> Departure:
        self._sent += 1
        self._tokens += tokens
        departure = Departure(self._sent, now, self.in_flight, tokens, self._tokens)
        self.in_flight += 1
        self._last_sent_at = now
        self._cap.sent(departure)
        self._sizes.sent(tokens)
        if self._cap.size is None:
            self._rate.sent(now, self._sent, self._sizes.weight(tokens))
        return departure

    def answered(self, now: float, departure: Departure, reply: Reply) -> None:
        self._landed(departure, reply)
        self._peak = max(self._peak, departure.others_in_flight + 1)
        self._cap.answered(self.in_flight)
        if not self._fixed:
            self._window.answered(now, departure)

    def failed(self, now: float, departure: Departure, reply: Reply) -> None:
        self._landed(departure, reply)
        if reply.fault and reply.fault.code == "timeout":
            self._window.timed_out(now, departure)

    def throttled(self, now: float, departure: Departure, reply: Reply) -> None:
        self._landed(departure, reply)
        asked_s = reply.retry_after_s or 0.0
        wait_s = asked_s if asked_s > LONGEST_IGNORED_WAIT_S else 0.0
        self._not_before = max(self._not_before, now + wait_s)
        was_capped = self._cap.size is not None
        self._cap.refused(departure, self._sent, self.in_flight)
        if self._cap.size is not None:
            self._rate.start_afresh()
        elif not was_capped:
            self._sizes.refused(departure.tokens)
            self._rate.refused(now, departure, self._sent, wait_s)

    def _landed(self, departure: Departure, reply: Reply) -> None:
        self.in_flight -= 1
        if reply.requests_left:
            self._has_headers = True
            self._requests_left.told(reply.requests_left, departure.at, departure.number)
        if reply.tokens_left:
            self._has_headers = True
            self._tokens_left.told(reply.tokens_left, departure.at, departure.tokens_so_far)

    @property
    def finding(self) -> Finding:
        in_flight = min(self._peak, int(self._window.size))
        return Finding(
            per_second=None if self._cap.size else self._rate.found, cap=self._cap.size, in_flight=in_flight or None
        )
