"""A provider with a hidden limit, in simulated time, driven by the real pacer."""

import heapq
import math
import random
from collections import deque
from dataclasses import dataclass, field
from itertools import count, cycle

from bulkgen.providers.reply import Fault, FaultKind, RateLimitStatus, Reply
from bulkgen.records import LearnedLimits
from bulkgen.send.rate_limit.adaptive import AdaptiveLimiter

THROTTLE = Fault(FaultKind.THROTTLE, "rate_limit_exceeded", "")


@dataclass
class Scenario:
    kind: str  # bucket, fixed, sliding, cap, queue or open
    rows: int
    latency: float
    rate: float = 0
    burst: float = 1
    window: float = 1
    width: int = 0
    round_trip: float = 0.002
    retry_after: bool = False
    headers: bool = False
    refusals_count: bool = False
    by_tokens: bool = False
    # (from when, what share of the rate)
    changes: list = field(default_factory=list)
    # Another client on the same key, as (from when, until when, the share of the rate that it asks for).
    rivals: list = field(default_factory=list)
    # A few answers take ten times as long as the rest.
    heavy_tail: bool = False
    # The costs that requests take in turn, where they are not drawn at random.
    costs: tuple = ()
    seed: int = 0


@dataclass
class Result:
    use: float
    waste: float
    peak: int
    seconds: float
    finding: LearnedLimits
    accepted_at: list


class Meter:
    def __init__(self, scenario):
        self.s, self.last, self.window, self.log = scenario, 0.0, -1, deque()
        self.level = self.offered = scenario.burst if scenario.kind == "bucket" else 0
        self.used = self.logged = 0
        rng, self.rival_times = random.Random(scenario.seed), deque()
        for at, until, share in scenario.rivals:
            while (at := at + rng.expovariate(share * scenario.rate)) < until:
                self.rival_times.append(at)

    def rate(self, now):
        return self.s.rate * [1, *(share for since, share in self.s.changes if since <= now)][-1]

    def admit(self, now, cost):
        """The seconds to wait, or 0, and what limit headers would say. What a rival gets was not on offer to us."""
        while self.rival_times and self.rival_times[0] <= now:
            used = self.used
            self._admit(self.rival_times.popleft(), 1)
            self.offered, self.used = self.offered - (self.used - used), used
        return self._admit(now, cost)

    def _admit(self, now, cost):
        s, rate = self.s, self.rate(now)
        self.offered += (now - self.last) * rate
        size = s.burst if s.kind == "bucket" else rate * s.window
        if s.kind == "bucket":
            self.level = min(size, self.level + (now - self.last) * rate)
        elif s.kind == "fixed" and self.window != int(now / s.window):
            self.window, self.level = int(now / s.window), size
        elif s.kind == "sliding":
            while self.log and self.log[0][0] <= now - s.window:
                self.logged -= self.log.popleft()[1]
            self.level = size - self.logged
        self.last, accepted = now, self.level >= cost
        if accepted or s.refusals_count:
            self.level = max(self.level - cost, -size)
            self.log.append((now, cost))
            self.logged += cost
        self.used += cost * accepted
        if s.kind == "bucket":
            wait, reset = (cost - self.level) / rate, (size - self.level) / rate
        elif s.kind == "fixed":
            wait = reset = s.window - now % s.window
        else:
            wait, reset = (self.log[at][0] + s.window - now for at in (0, -1)) if self.log else (s.window, s.window)
        return 0 if accepted else wait, RateLimitStatus(size, max(0, int(self.level)), reset)


def simulate(s, remembered=None):
    rng, meter, order = random.Random(s.seed), Meter(s), count()
    costs = cycle(s.costs)
    limiter = AdaptiveLimiter(2048, 600, fixed=False, remembered=remembered or LearnedLimits())
    events, waiting, slots, connections = [], [], [0.0] * s.width, 0
    now, fresh, done, refused, serving, peak, busy, accepted_at = 0.0, s.rows, 0, 0, 0, 0, 0.0, []

    def later(at, *event):
        heapq.heappush(events, (at, next(order), *event))

    def arrive(departure, row):
        nonlocal serving, peak, busy
        reply, (cost, _) = Reply(), row
        wait, allowance = meter.admit(now, cost) if s.rate else (s.kind == "cap" and serving >= s.width, None)
        if s.headers:
            setattr(reply, "tokens_left" if s.by_tokens else "requests_left", allowance and scaled(allowance))
        if wait:
            reply.fault, reply.retry_after_s = THROTTLE, math.ceil(wait) if s.retry_after else None
            later(now + s.round_trip * rng.uniform(0.45, 0.55), "reply", departure, row, reply)
            return
        accepted_at.append(now)
        serving += 1
        seconds = s.latency * (min(15, rng.lognormvariate(-0.32, 0.8)) if s.heavy_tail else rng.uniform(0.5, 1.5))
        peak, busy, end = max(peak, serving), busy + seconds, now + seconds
        if s.kind == "queue":
            end = max(now, slots[0]) + seconds
            heapq.heapreplace(slots, end)
        later(end, "served", departure, row, reply)

    def cost_of_next():
        if s.costs:
            return next(costs)
        return rng.choice([0.25, 0.75, 2]) if s.by_tokens else 1

    def scaled(allowance):
        unit = 1000 if s.by_tokens else 1
        return RateLimitStatus(allowance.limit * unit, allowance.remaining * unit, allowance.reset_s)

    next_row = cost_of_next(), 0
    while done < s.rows:
        wait = math.inf
        while (due := bool(waiting) and waiting[0][0] <= now) or fresh:
            row = waiting[0][1] if due else next_row
            if wait := limiter.wait_s(now, round(1000 * row[0])):
                break
            if due:
                heapq.heappop(waiting)
            else:
                next_row = cost_of_next(), 0
            fresh -= not due
            arrival = now + s.round_trip * rng.uniform(0.45, 0.55)
            if limiter.in_flight >= connections:  # a handshake comes first, so later requests overtake this one
                connections += 1
                arrival += 2 * s.round_trip + rng.uniform(0, 0.01)
            later(arrival, "arrive", limiter.sent(now, round(1000 * row[0])), row, None)
        else:
            wait = waiting[0][0] - now if waiting else math.inf
        if not events or now + wait < events[0][0]:
            now += max(wait, 0.001)  # a real timer is no finer
            continue
        at, _, what, departure, row, reply = heapq.heappop(events)
        now = max(now, at)
        if what == "arrive":
            arrive(departure, row)
        elif what == "served":
            serving -= 1
            later(now + s.round_trip / 2, "reply", departure, row, reply)
        elif reply.fault:
            refused += 1
            limiter.throttled(now, departure, reply)
            pause = max(reply.retry_after_s or 0, min(5, 0.02 * 2 ** min(row[1], 16)))
            heapq.heappush(waiting, (now + pause, (row[0], row[1] + 1)))
        else:
            done += 1
            limiter.answered(now, departure, reply)
            limiter.trust()
    use = meter.used / meter.offered if s.rate else busy / s.width / now if s.width else 1
    return Result(min(1, use), refused / s.rows, peak, now, limiter.learned_limits, accepted_at)


def simulate_pair(s, later_rows, later_at):
    """Two jobs on one key, each with its own pacer. Gives the share of the limit that they use, and refusals a row."""
    rng, meter, order, events = random.Random(s.seed), Meter(s), count(), []
    pacers = [AdaptiveLimiter(2048, 600, fixed=False, remembered=LearnedLimits()) for _ in range(2)]
    left, starts, now, refused = [s.rows, later_rows], [0, later_at], 0.0, 0
    while any(left):
        now += 0.002
        while events and events[0][0] <= now:
            _, _, job, departure, is_refused = heapq.heappop(events)
            if is_refused:
                pacers[job].throttled(now, departure, Reply(fault=THROTTLE))
            else:
                pacers[job].answered(now, departure, Reply())
                pacers[job].trust()
        for job in rng.sample([0, 1], 2):
            while left[job] and now >= starts[job] and not pacers[job].wait_s(now, 1000):
                is_refused = bool(meter.admit(now, 1)[0])
                left[job], refused = left[job] - (not is_refused), refused + is_refused
                back_at = now + (s.round_trip if is_refused else s.latency * rng.uniform(0.5, 1.5))
                heapq.heappush(events, (back_at, next(order), job, pacers[job].sent(now, 1000), is_refused))
    return meter.used / meter.offered, refused / (s.rows + later_rows)


def spread(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def family(kind, seed):
    """One provider of a kind, with a job long enough for its limit to be what matters."""
    rng = random.Random(f"{kind}{seed}")
    latency, shared = spread(rng, 0.1, 60), {"seed": seed, "round_trip": spread(rng, 0.002, 0.1)}
    shared["heavy_tail"] = seed % 4 == 3
    if kind in ("cap", "queue"):
        width = round(spread(rng, 2, 500 if kind == "cap" else 64))
        latency = min(latency, 20) if kind == "queue" else latency
        return Scenario(kind, max(1000, 60 * width), latency, width=width, retry_after=rng.random() < 0.5, **shared)
    rate, window = spread(rng, 3, 1000), rng.choice([1, 1, 5, 10, 60])
    latency, by_tokens = min(latency, 1000 / rate), rng.random() < 0.25
    burst = max(4 * by_tokens, spread(rng, 1, 60 * rate))
    span = burst / rate if kind == "bucket" else window
    rows = round(max(1500, rate * max(20, 50 * latency, 8 * span)))
    if rows > 40_000:
        return family(kind, seed + 100_003)
    hints = {"retry_after": rng.random() < 0.5, "headers": rng.random() < 0.25, "refusals_count": rng.random() < 0.25}
    if seed % 5 == 4:
        shared["rivals"] = [(0.2 * rows / rate, 0.6 * rows / rate, rng.choice([0.3, 0.6, 1.5]))]
    return Scenario(kind, rows, latency, rate, burst, window, by_tokens=by_tokens, **hints, **shared)


NAMED = {
    "bucket": Scenario("bucket", 3500, 0.2, 100, 100, retry_after=True),
    "slow": Scenario("bucket", 380, 2, 10, 10),
    "window": Scenario("fixed", 2800, 0.3, 80, window=5, retry_after=True),
    "moving": Scenario("bucket", 4000, 0.2, 150, 50, changes=[(10, 1 / 3), (20, 1)]),
    "cap": Scenario("cap", 2800, 0.5, width=40),
    "queue": Scenario("queue", 500, 0.25, width=4),
    "open": Scenario("open", 6000, 2),
    "tight": Scenario("bucket", 3000, 0.2, 100, 10, retry_after=True),
    "blind": Scenario("fixed", 2800, 0.3, 80, window=5),
    "second": Scenario("fixed", 2000, 0.3, 50, window=1, retry_after=True),
    "three": Scenario("bucket", 300, 1, 3, 3),
    "deep": Scenario("bucket", 3000, 0.5, 20, 1200),
    "starved": Scenario("bucket", 2000, 0.3, 40, 20, changes=[(8, 1 / 40), (24, 1)]),
    "rival": Scenario("bucket", 2500, 0.3, 40, 20, rivals=[(10, 30, 1.5)]),
    "narrow": Scenario("cap", 200, 0.4, width=2),
    "lumpy": Scenario("fixed", 300, 1, 7.26, by_tokens=True, costs=(0.361, 0.361, 2.278)),
    "brief": Scenario("bucket", 100, 1, 3, 3),
}
