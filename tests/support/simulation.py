"""Runs the real adaptive rate limiter against a simulated provider with a hidden limit, in simulated time."""

import heapq
import math
import random
from collections import deque
from dataclasses import dataclass, field
from itertools import count, cycle
from typing import NamedTuple

from bulkgen.providers.reply import CallFailure, FailureKind, RateLimitStatus, Reply
from bulkgen.records import LearnedLimits
from bulkgen.send.rate_limit.adaptive import AdaptiveLimiter
from bulkgen.send.rate_limit.rate import SentRequest

THROTTLE = CallFailure(FailureKind.THROTTLE, "rate_limit_exceeded", "")
# A request with a cost of 1 has this many tokens.
TOKENS_PER_COST = 1000
TIMER_RESOLUTION_S = 0.001


@dataclass
class Scenario:
    """A job, and the provider that it runs against. `kind` is one of these:

    bucket    A token bucket that holds `burst` and refills at `rate` per second.
    fixed     A fixed window of `window_s` seconds, at `rate` per second.
    sliding   A sliding window of `window_s` seconds, at `rate` per second.
    cap       Requests are throttled while `slots` others are being served.
    queue     Requests wait in a queue while `slots` others are being served.
    open      There is no limit.
    """

    kind: str
    rows: int
    latency_s: float
    rate: float = 0
    burst: float = 1
    window_s: float = 1
    slots: int = 0
    round_trip_s: float = 0.002
    sends_retry_after: bool = False
    sends_limit_headers: bool = False
    # Throttled requests use up quota too.
    charges_throttled: bool = False
    limits_tokens: bool = False
    # Each change is (start time, share of `rate`).
    rate_changes: list = field(default_factory=list)
    # Other clients on the same key, each as (start time, end time, the share of `rate` that it tries to use).
    other_clients: list = field(default_factory=list)
    # A few answers take ten times as long as the rest.
    has_heavy_tail: bool = False
    # If this is set, requests take these costs in turn instead of random ones.
    costs: tuple = ()
    seed: int = 0


SCENARIOS = {
    "bucket": Scenario("bucket", 3500, 0.2, rate=100, burst=100, sends_retry_after=True),
    "slow answers": Scenario("bucket", 380, 2, rate=10, burst=10),
    "window": Scenario("fixed", 2800, 0.3, rate=80, window_s=5, sends_retry_after=True),
    "moving limit": Scenario("bucket", 4000, 0.2, rate=150, burst=50, rate_changes=[(10, 1 / 3), (20, 1)]),
    "cap": Scenario("cap", 2800, 0.5, slots=40),
    "queue": Scenario("queue", 500, 0.25, slots=4),
    "no limit": Scenario("open", 6000, 2),
    "small bucket": Scenario("bucket", 3000, 0.2, rate=100, burst=10, sends_retry_after=True),
    "window without Retry-After": Scenario("fixed", 2800, 0.3, rate=80, window_s=5),
    "one-second window": Scenario("fixed", 2000, 0.3, rate=50, window_s=1, sends_retry_after=True),
    "low rate": Scenario("bucket", 300, 1, rate=3, burst=3),
    "large bucket": Scenario("bucket", 3000, 0.5, rate=20, burst=1200),
    "sharp drop": Scenario("bucket", 2000, 0.3, rate=40, burst=20, rate_changes=[(8, 1 / 40), (24, 1)]),
    "shared key": Scenario("bucket", 2500, 0.3, rate=40, burst=20, other_clients=[(10, 30, 1.5)]),
    "low cap": Scenario("cap", 200, 0.4, slots=2),
    "uneven sizes": Scenario("fixed", 300, 1, rate=7.26, limits_tokens=True, costs=(0.361, 0.361, 2.278)),
    "short job": Scenario("bucket", 100, 1, rate=3, burst=3),
}


@dataclass
class Result:
    """What one simulated job achieved."""

    # The share of the provider's limit that the job used.
    utilization: float
    throttles_per_row: float
    # The largest number of requests that the provider was serving or queueing at once.
    peak_concurrency: int
    seconds: float
    learned_limits: LearnedLimits


def simulate(scenario: Scenario, initial_limits: LearnedLimits | None = None) -> Result:
    """Run one job to its end, optionally starting from the limits that an earlier job learned."""
    return _Simulation(scenario, initial_limits or LearnedLimits()).run()


def simulate_two_jobs(scenario: Scenario, second_job_rows: int, second_job_start_s: float) -> tuple[float, float]:
    """Run two jobs on one key, each with its own limiter. Return their total utilization and throttles per row."""
    rng = random.Random(scenario.seed)
    quota = _Quota(scenario)
    limiters = [_new_limiter(LearnedLimits()), _new_limiter(LearnedLimits())]
    rows_left = [scenario.rows, second_job_rows]
    start_times = [0, second_job_start_s]
    replies = []
    sequence = count()
    throttles = 0
    now = 0.0
    while any(rows_left):
        now += 0.002
        while replies and replies[0][0] <= now:
            _, _, job, request, is_throttled = heapq.heappop(replies)
            limiter: AdaptiveLimiter = limiters[job]
            if is_throttled:
                limiter.on_throttle(now, request, Reply(failure=THROTTLE))
            else:
                limiter.on_success(now, request, Reply())
                limiter.end_warmup()
        for job in rng.sample([0, 1], 2):
            limiter = limiters[job]
            while rows_left[job] and now >= start_times[job] and not limiter.wait_s(now, TOKENS_PER_COST):
                wait_s, _ = quota.admit(now, 1)
                if wait_s:
                    throttles += 1
                    reply_at = now + scenario.round_trip_s
                else:
                    rows_left[job] -= 1
                    reply_at = now + scenario.latency_s * rng.uniform(0.5, 1.5)
                request = limiter.on_send(now, TOKENS_PER_COST)
                heapq.heappush(replies, (reply_at, next(sequence), job, request, bool(wait_s)))
    return quota.used / quota.offered, throttles / (scenario.rows + second_job_rows)


def random_scenario(kind: str, seed: int) -> Scenario:
    """Return a random provider of this kind, with a job that is long enough for the limit to determine its time."""
    rng = random.Random(f"{kind}{seed}")
    latency_s = _log_uniform(rng, 0.1, 60)
    common = {"seed": seed, "round_trip_s": _log_uniform(rng, 0.002, 0.1), "has_heavy_tail": seed % 4 == 3}
    if kind in ("cap", "queue"):
        slots = round(_log_uniform(rng, 2, 500 if kind == "cap" else 64))
        if kind == "queue":
            latency_s = min(latency_s, 20)
        rows = max(1000, 60 * slots)
        return Scenario(kind, rows, latency_s, slots=slots, sends_retry_after=rng.random() < 0.5, **common)

    rate = _log_uniform(rng, 3, 1000)
    window_s = rng.choice([1, 1, 5, 10, 60])
    latency_s = min(latency_s, 1000 / rate)
    limits_tokens = rng.random() < 0.25
    burst = max(4 if limits_tokens else 0, _log_uniform(rng, 1, 60 * rate))
    refill_s = burst / rate if kind == "bucket" else window_s
    rows = round(max(1500, rate * max(20, 50 * latency_s, 8 * refill_s)))
    if rows > 40_000:  # This would take too long to simulate.
        return random_scenario(kind, seed + 100_003)
    scenario = Scenario(
        kind,
        rows,
        latency_s,
        rate,
        burst,
        window_s,
        limits_tokens=limits_tokens,
        sends_retry_after=rng.random() < 0.5,
        sends_limit_headers=rng.random() < 0.25,
        charges_throttled=rng.random() < 0.25,
        **common,
    )
    if seed % 5 == 4:
        scenario.other_clients = [(0.2 * rows / rate, 0.6 * rows / rate, rng.choice([0.3, 0.6, 1.5]))]
    return scenario


class _Quota:
    """The provider's rate limit, as a token bucket, a fixed window or a sliding window."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._remaining = scenario.burst if scenario.kind == "bucket" else 0
        self._updated_at = 0.0
        self._window_number = -1
        # The (time, cost) of each charge in the sliding window, and the sum of those costs.
        self._charges = deque()
        self._charged = 0
        # The total quota that has been available to the job, and how much of it the job has used.
        self.offered = self._remaining
        self.used = 0
        self._other_arrivals = deque()
        rng = random.Random(scenario.seed)
        for start, end, share in scenario.other_clients:
            arrival = start + rng.expovariate(share * scenario.rate)
            while arrival < end:
                self._other_arrivals.append(arrival)
                arrival += rng.expovariate(share * scenario.rate)

    def admit(self, now: float, cost: float) -> tuple[float, RateLimitStatus]:
        """Return the seconds that a request must wait, which is 0 if it is accepted, and the rate limit headers."""
        while self._other_arrivals and self._other_arrivals[0] <= now:
            used_before = self.used
            self._charge(self._other_arrivals.popleft(), 1)
            # Whatever another client takes was not available to the job.
            self.offered -= self.used - used_before
            self.used = used_before
        return self._charge(now, cost)

    def _charge(self, now: float, cost: float) -> tuple[float, RateLimitStatus]:
        scenario = self._scenario
        rate = self._rate_at(now)
        capacity = scenario.burst if scenario.kind == "bucket" else rate * scenario.window_s
        self._refill(now, rate, capacity)
        is_accepted = self._remaining >= cost
        if is_accepted or scenario.charges_throttled:
            self._remaining = max(self._remaining - cost, -capacity)
            self._charges.append((now, cost))
            self._charged += cost
        if is_accepted:
            self.used += cost
        if scenario.kind == "bucket":
            wait_s = (cost - self._remaining) / rate
            reset_s = (capacity - self._remaining) / rate
        elif scenario.kind == "fixed":
            wait_s = scenario.window_s - now % scenario.window_s
            reset_s = wait_s
        elif self._charges:
            wait_s = self._charges[0][0] + scenario.window_s - now
            reset_s = self._charges[-1][0] + scenario.window_s - now
        else:
            wait_s = scenario.window_s
            reset_s = scenario.window_s
        return 0 if is_accepted else wait_s, RateLimitStatus(capacity, max(0, int(self._remaining)), reset_s)

    def _rate_at(self, now: float) -> float:
        shares = [share for start, share in self._scenario.rate_changes if start <= now]
        return self._scenario.rate * (shares[-1] if shares else 1)

    def _refill(self, now: float, rate: float, capacity: float) -> None:
        scenario = self._scenario
        added = (now - self._updated_at) * rate
        self.offered += added
        self._updated_at = now
        if scenario.kind == "bucket":
            self._remaining = min(capacity, self._remaining + added)
        elif scenario.kind == "fixed" and self._window_number != int(now / scenario.window_s):
            self._window_number = int(now / scenario.window_s)
            self._remaining = capacity
        elif scenario.kind == "sliding":
            while self._charges and self._charges[0][0] <= now - scenario.window_s:
                self._charged -= self._charges.popleft()[1]
            self._remaining = capacity - self._charged


class _Row(NamedTuple):
    cost: float
    throttles: int = 0


@dataclass
class _Call:
    """One request on its way to the provider and back."""

    row: _Row
    request: SentRequest
    reply: Reply = field(default_factory=Reply)


class _Simulation:
    """A discrete-event simulation of one job and its provider."""

    def __init__(self, scenario: Scenario, initial_limits: LearnedLimits) -> None:
        self._scenario = scenario
        self._rng = random.Random(scenario.seed)
        self._now = 0.0
        # A heap of (time, sequence number, handler, call).
        self._events = []
        self._sequence = count()

        # The state of the job.
        self._limiter = _new_limiter(initial_limits)
        self._costs = cycle(scenario.costs)
        self._next_row = self._new_row()
        self._unsent_rows = scenario.rows
        # A heap of (time, row) for the throttled rows.
        self._retries: list[tuple[float, _Row]] = []
        self._connections = 0
        self._answers = 0
        self._throttles = 0

        # The state of the provider.
        self._quota = _Quota(scenario)
        # A heap of the times at which each slot becomes free.
        self._slots_free_at = [0.0] * scenario.slots
        self._concurrency = 0
        self._peak_concurrency = 0
        self._busy_s = 0.0

    def run(self) -> Result:
        while self._answers < self._scenario.rows:
            wait_s = self._send_ready_rows()
            if not self._events or self._now + wait_s < self._events[0][0]:
                self._now += max(wait_s, TIMER_RESOLUTION_S)
                continue
            time, _, handler, call = heapq.heappop(self._events)
            self._now = max(self._now, time)
            handler(call)
        throttles_per_row = self._throttles / self._scenario.rows
        utilization = min(1, self._utilization())
        return Result(utilization, throttles_per_row, self._peak_concurrency, self._now, self._limiter.learned_limits)

    def _utilization(self) -> float:
        if self._scenario.rate:
            return self._quota.used / self._quota.offered
        if self._scenario.slots:
            return self._busy_s / self._scenario.slots / self._now
        return 1

    def _send_ready_rows(self) -> float:
        """Send rows, retries first, for as long as the limiter allows. Return the seconds until the next can go."""
        while True:
            is_retry_due = bool(self._retries) and self._retries[0][0] <= self._now
            if not (is_retry_due or self._unsent_rows):
                return self._retries[0][0] - self._now if self._retries else math.inf
            row = self._retries[0][1] if is_retry_due else self._next_row
            tokens = round(TOKENS_PER_COST * row.cost)
            if wait_s := self._limiter.wait_s(self._now, tokens):
                return wait_s
            if is_retry_due:
                heapq.heappop(self._retries)
            else:
                self._next_row = self._new_row()
                self._unsent_rows -= 1
            arrival = self._now + self._one_way_s()
            if self._limiter.in_flight >= self._connections:
                # A new connection needs a handshake, so later requests overtake this one.
                self._connections += 1
                arrival += 2 * self._scenario.round_trip_s + self._rng.uniform(0, 0.01)
            self._schedule(arrival, self._on_arrival, _Call(row, self._limiter.on_send(self._now, tokens)))

    def _on_arrival(self, call: _Call) -> None:
        """Throttle a request that has reached the provider, or start to serve it."""
        scenario = self._scenario
        if scenario.rate:
            wait_s, status = self._quota.admit(self._now, call.row.cost)
            if scenario.sends_limit_headers and scenario.limits_tokens:
                call.reply.tokens_left = RateLimitStatus(
                    status.limit * TOKENS_PER_COST, status.remaining * TOKENS_PER_COST, status.reset_s
                )
            elif scenario.sends_limit_headers:
                call.reply.requests_left = status
        else:
            wait_s = 1 if scenario.kind == "cap" and self._concurrency >= scenario.slots else 0
        if wait_s:
            call.reply.failure = THROTTLE
            call.reply.retry_after_s = math.ceil(wait_s) if scenario.sends_retry_after else None
            self._schedule(self._now + self._one_way_s(), self._on_reply, call)
            return
        self._concurrency += 1
        self._peak_concurrency = max(self._peak_concurrency, self._concurrency)
        factor = (
            min(15, self._rng.lognormvariate(-0.32, 0.8)) if scenario.has_heavy_tail else self._rng.uniform(0.5, 1.5)
        )
        service_s = scenario.latency_s * factor
        self._busy_s += service_s
        if scenario.kind == "queue":
            end = max(self._now, self._slots_free_at[0]) + service_s
            heapq.heapreplace(self._slots_free_at, end)
        else:
            end = self._now + service_s
        self._schedule(end, self._on_served, call)

    def _on_served(self, call: _Call) -> None:
        self._concurrency -= 1
        self._schedule(self._now + self._scenario.round_trip_s / 2, self._on_reply, call)

    def _on_reply(self, call: _Call) -> None:
        """Pass a reply to the limiter, and schedule a retry if the request was throttled."""
        if call.reply.failure:
            self._throttles += 1
            self._limiter.on_throttle(self._now, call.request, call.reply)
            backoff_s = min(5, 0.02 * 2 ** min(call.row.throttles, 16))
            retry_at = self._now + max(call.reply.retry_after_s or 0, backoff_s)
            heapq.heappush(self._retries, (retry_at, _Row(call.row.cost, call.row.throttles + 1)))
        else:
            self._answers += 1
            self._limiter.on_success(self._now, call.request, call.reply)
            self._limiter.end_warmup()

    def _schedule(self, time: float, handler, call: _Call) -> None:
        heapq.heappush(self._events, (time, next(self._sequence), handler, call))

    def _new_row(self) -> _Row:
        if self._scenario.costs:
            return _Row(next(self._costs))
        return _Row(self._rng.choice([0.25, 0.75, 2]) if self._scenario.limits_tokens else 1)

    def _one_way_s(self) -> float:
        return self._scenario.round_trip_s * self._rng.uniform(0.45, 0.55)


def _new_limiter(initial_limits: LearnedLimits) -> AdaptiveLimiter:
    return AdaptiveLimiter(2048, 600, fixed=False, initial_limits=initial_limits)


def _log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
