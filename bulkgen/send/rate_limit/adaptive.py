"""Decides when the next request may go, from what became of the earlier ones."""

import math

from bulkgen.config.settings import INITIAL_CONCURRENCY
from bulkgen.providers.reply import RateLimitStatus, Reply
from bulkgen.records import LearnedLimits
from bulkgen.send.rate_limit.concurrency import Cap, Window
from bulkgen.send.rate_limit.rate import Departure, Rate

# Retry-After is mostly rounded up to a second, and pausing everyone that long would waste a small bucket.
LONGEST_IGNORED_WAIT_S = 1


class AdaptiveLimiter:
    """A request may go only when the window, the cap, the rate and the limit headers all allow it.

    Each `sent` must be followed by exactly one of `answered`, `failed` and `throttled`, which keeps `in_flight` true.
    """

    def __init__(self, most_in_flight: int, timeout_s: float, *, fixed: bool, remembered: LearnedLimits) -> None:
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
        if not self._trusted and self.in_flight >= INITIAL_CONCURRENCY:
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
    def learned_limits(self) -> LearnedLimits:
        in_flight = min(self._peak, int(self._window.size))
        return LearnedLimits(
            per_second=None if self._cap.size else self._rate.found, cap=self._cap.size, in_flight=in_flight or None
        )


# What a provider's limit headers say is left, less what we have sent since.


# Headers are hints. After this long we try anyway, and learn from the reply.
LONGEST_WAIT_S = 5.0
# Left unused, since requests arrive unevenly and their tokens are estimates.
MARGIN = 0.05


class Headroom:
    """Believes the reply to the latest request to have left, whatever order replies come in."""

    def __init__(self) -> None:
        self._told_at = -1.0
        self._reset_at = 0.0
        # How high the total of all that we have sent may go before anything has to refill.
        self._allowed_total = 0.0
        self._refill_per_s = 0.0

    def told(self, allowance: RateLimitStatus, sent_at: float, sent_total: float) -> None:
        """`sent_total` is all that we had sent, up to the request that was told this."""
        if sent_at < self._told_at:
            return
        limit = allowance.limit or 0
        used = limit - allowance.remaining
        self._told_at = sent_at
        self._reset_at = sent_at + allowance.reset_s
        self._allowed_total = sent_total + allowance.remaining - MARGIN * limit
        self._refill_per_s = used / allowance.reset_s if used > 0 and allowance.reset_s else 0.0

    def ready_at(self, wanted_total: float, last_sent_at: float) -> float:
        short = wanted_total - self._allowed_total
        if short <= 0:
            return 0.0
        ready = self._told_at + short / self._refill_per_s if self._refill_per_s else self._reset_at
        return min(ready, last_sent_at + LONGEST_WAIT_S)


# Tells a limit on tokens from one on requests: under the first, large requests are refused more often.


# The running means are over about this many requests, and this many refusals.
SENT_SAMPLES = 50
REFUSED_SAMPLES = 12
# Above this ratio of refused size to usual size, the limit is taken to count tokens.
TELLING_BIAS = 1.25


class Sizes:
    def __init__(self) -> None:
        self._sent, self._usual = 0, 1.0
        self._bias = 1.0
        self._counts_tokens = False

    def sent(self, tokens: int) -> None:
        self._sent += 1
        self._usual += (max(1, tokens) - self._usual) / min(self._sent, SENT_SAMPLES)

    def refused(self, tokens: int) -> None:
        self._bias += (tokens / self._usual - self._bias) / REFUSED_SAMPLES
        self._counts_tokens = self._bias > (1.0 if self._counts_tokens else TELLING_BIAS)

    def weight(self, tokens: int) -> float:
        """How many usual requests it counts for."""
        return tokens / self._usual if self._counts_tokens else 1.0
