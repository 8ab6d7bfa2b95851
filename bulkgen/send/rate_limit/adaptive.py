"""Decides when the next request may be sent, from the results of earlier requests."""

import math

from bulkgen.providers.endpoints import INITIAL_CONCURRENCY
from bulkgen.providers.reply import RateLimitStatus, Reply
from bulkgen.records import LearnedLimits
from bulkgen.send.rate_limit.concurrency import ConcurrencyCap, ConcurrencyWindow
from bulkgen.send.rate_limit.rate import RateController, SentRequest

# Retry-After is usually rounded up to a second, and pausing all requests for that long would waste a small bucket.
MAX_IGNORED_RETRY_AFTER_S = 1

# Rate limit headers are only hints. After this long a request is sent anyway, and its reply updates them.
MAX_HEADER_WAIT_S = 5.0
# This share of a reported limit is left unused, because requests arrive unevenly and their tokens are estimates.
HEADER_MARGIN = 0.05

# The running means of request sizes cover about this many sent requests, and this many throttled ones.
SENT_SAMPLES = 50
THROTTLED_SAMPLES = 12
# When throttled requests are this many times the mean size, the provider's limit is assumed to count tokens.
TOKEN_LIMIT_SIZE_RATIO = 1.25


class AdaptiveLimiter:
    """Finds a provider's limits while a job runs, and keeps just under them.

    A request may be sent only when the concurrency window, the concurrency cap, the rate controller and the rate limit
    headers all allow it. To keep `in_flight` correct, follow every call of `on_send` with exactly one call of
    `on_success`, `on_failure` or `on_throttle`.
    """

    def __init__(self, max_in_flight: int, timeout_s: float, *, fixed: bool, initial_limits: LearnedLimits) -> None:
        """Start from the limits that the last run learned.

        With `fixed`, the user chose the number of requests in flight, and only throttling lowers it.
        """
        self.in_flight = 0
        # The reason for the latest wait, which is shown to the user.
        self.held_by = "the first reply"
        self._max_in_flight = max_in_flight
        self._is_fixed = fixed
        self._initial_limits = initial_limits
        self._window = ConcurrencyWindow(max_in_flight, timeout_s)
        self._cap = ConcurrencyCap(initial_limits.cap)
        self._rate = RateController(initial_limits.per_second, start_unlimited=fixed)
        self._request_quota = HeaderQuota()
        self._token_quota = HeaderQuota()
        self._weights = RequestWeights()
        self._has_headers = False
        self._is_warmed_up = False
        self._requests_sent = 0
        self._tokens_sent = 0
        self._peak_in_flight = 0
        self._last_sent_at = 0.0
        self._not_before = 0.0

    @property
    def learned_limits(self) -> LearnedLimits:
        """The limits found so far, from which the next run can start."""
        in_flight = min(self._peak_in_flight, int(self._window.size))
        return LearnedLimits(
            per_second=None if self._cap.size else self._rate.measured_limit,
            cap=self._cap.size,
            in_flight=in_flight or None,
        )

    def end_warmup(self) -> None:
        """Allow more than the first few requests in flight, now that the job has had a good answer."""
        if not self._is_warmed_up:
            self._is_warmed_up = True
            self._window.size = min(self._max_in_flight, max(self._window.size, self._initial_limits.in_flight or 0))

    def wait_s(self, now: float, tokens: int) -> float:
        """Return how long a request of about this many tokens must wait, and set `bottleneck` if it must.

        The wait is 0 if the request may be sent now, and infinite if a reply has to arrive first.
        """
        if not self._is_warmed_up and self.in_flight >= INITIAL_CONCURRENCY:
            self.held_by = "the first reply"
        elif self._cap.size is not None and self.in_flight >= self._cap.size:
            self.held_by = "the provider's cap in flight"
        elif self.in_flight >= self._max_in_flight:
            self.held_by = "concurrency" if self._is_fixed else "the most in flight"
        elif not self._is_fixed and self.in_flight + 1 > self._window.size:
            self.held_by = "the server's queue" if self._window.is_queueing else "ramping up"
        else:
            ready_at = self._rate.ready_at(self._weights.weight(tokens)) if self._cap.size is None else self._not_before
            if self._has_headers:
                requests_ready_at = self._request_quota.ready_at(self._requests_sent + 1, self._last_sent_at)
                tokens_ready_at = self._token_quota.ready_at(self._tokens_sent + tokens, self._last_sent_at)
                ready_at = max(ready_at, requests_ready_at, tokens_ready_at)
            if ready_at <= now:
                return 0.0
            is_limit_known = self._rate.measured_limit or self._has_headers
            self.held_by = "the provider's rate limit" if is_limit_known else "ramping up"
            return ready_at - now
        return math.inf

    def on_send(self, now: float, tokens: int) -> SentRequest:
        """Count a request as sent. Return a record of it, to be passed back with its reply."""
        self._requests_sent += 1
        self._tokens_sent += tokens
        request = SentRequest(self._requests_sent, now, self.in_flight, tokens, self._tokens_sent)
        self.in_flight += 1
        self._last_sent_at = now
        self._cap.on_send(request)
        self._weights.on_send(tokens)
        if self._cap.size is None:
            self._rate.on_send(now, self._requests_sent, self._weights.weight(tokens))
        return request

    def on_success(self, now: float, request: SentRequest, reply: Reply) -> None:
        """Record that the provider answered a request."""
        self._on_reply(request, reply)
        self._peak_in_flight = max(self._peak_in_flight, request.others_in_flight + 1)
        self._cap.on_success(self.in_flight)
        if not self._is_fixed:
            self._window.on_success(now, request)

    def on_failure(self, now: float, request: SentRequest, reply: Reply) -> None:
        """Record a failure other than throttling. Only a timeout changes the limits."""
        self._on_reply(request, reply)
        if reply.failure and reply.failure.code == "timeout":
            self._window.on_timeout(now, request)

    def on_throttle(self, now: float, request: SentRequest, reply: Reply) -> None:
        """Record that the provider throttled a request, and attribute that to a concurrency cap or to a rate limit."""
        self._on_reply(request, reply)
        retry_after_s = reply.retry_after_s or 0.0
        wait_s = retry_after_s if retry_after_s > MAX_IGNORED_RETRY_AFTER_S else 0.0
        self._not_before = max(self._not_before, now + wait_s)
        was_capped = self._cap.size is not None
        self._cap.on_throttle(request, self._requests_sent, self.in_flight)
        if self._cap.size is not None:
            self._rate.reset()
        elif not was_capped:
            self._weights.on_throttle(request.tokens)
            self._rate.on_throttle(now, request, self._requests_sent, wait_s)

    def _on_reply(self, request: SentRequest, reply: Reply) -> None:
        self.in_flight -= 1
        if reply.requests_left:
            self._has_headers = True
            self._request_quota.update(reply.requests_left, request.sent_at, request.number)
        if reply.tokens_left:
            self._has_headers = True
            self._token_quota.update(reply.tokens_left, request.sent_at, request.tokens_so_far)


class HeaderQuota:
    """The requests or tokens that remain according to the rate limit headers, less what has been sent since.

    Replies can arrive in any order, so it uses the headers of the request that was sent last.
    """

    def __init__(self) -> None:
        self._reported_at = -1.0
        self._reset_at = 0.0
        # The running total of everything sent may reach this value before the quota has to refill.
        self._allowed_total = 0.0
        self._refill_per_s = 0.0

    def update(self, status: RateLimitStatus, sent_at: float, sent_total: float) -> None:
        """Apply the headers of one reply. `sent_total` is the running total up to and including its request."""
        if sent_at < self._reported_at:
            return
        limit = status.limit or 0
        used = limit - status.remaining
        self._reported_at = sent_at
        self._reset_at = sent_at + status.reset_s
        self._allowed_total = sent_total + status.remaining - HEADER_MARGIN * limit
        self._refill_per_s = used / status.reset_s if used > 0 and status.reset_s else 0.0

    def ready_at(self, wanted_total: float, last_sent_at: float) -> float:
        """Return the time at which the running total may rise to `wanted_total`."""
        shortfall = wanted_total - self._allowed_total
        if shortfall <= 0:
            return 0.0
        refilled_at = self._reported_at + shortfall / self._refill_per_s if self._refill_per_s else self._reset_at
        return min(refilled_at, last_sent_at + MAX_HEADER_WAIT_S)


class RequestWeights:
    """Weights requests by their size if the provider limits tokens, and equally if it limits requests.

    The two cases can be distinguished because a limit on tokens throttles large requests more often than small ones.
    """

    def __init__(self) -> None:
        self._requests_sent = 0
        self._mean_tokens = 1.0
        # The running mean of a throttled request's size, relative to the mean size of all requests.
        self._throttled_size_ratio = 1.0
        self._is_token_limit = False

    def on_send(self, tokens: int) -> None:
        self._requests_sent += 1
        self._mean_tokens += (max(1, tokens) - self._mean_tokens) / min(self._requests_sent, SENT_SAMPLES)

    def on_throttle(self, tokens: int) -> None:
        self._throttled_size_ratio += (tokens / self._mean_tokens - self._throttled_size_ratio) / THROTTLED_SAMPLES
        threshold = 1.0 if self._is_token_limit else TOKEN_LIMIT_SIZE_RATIO
        self._is_token_limit = self._throttled_size_ratio > threshold

    def weight(self, tokens: int) -> float:
        """Return the number of average requests that a request of this size counts as."""
        return tokens / self._mean_tokens if self._is_token_limit else 1.0
