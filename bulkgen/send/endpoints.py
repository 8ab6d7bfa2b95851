"""A place to send to, and all about it that can make a request wait: its health, its pace and the user's ceilings."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bulkgen.plan.planner import Plan
from bulkgen.providers.endpoints import EndpointConfig
from bulkgen.providers.prices import Prices
from bulkgen.providers.profiles import url_of
from bulkgen.providers.reply import FaultKind, Reply
from bulkgen.providers.request_body import dialect_of
from bulkgen.records import LearnedLimits, Pace, digest
from bulkgen.runtime import EXIT_BY_STOP, Stop
from bulkgen.send.health import Health
from bulkgen.send.rate_limit.adaptive import AdaptiveLimiter
from bulkgen.send.rate_limit.fixed import FixedLimits
from bulkgen.send.rate_limit.rate import Departure
from bulkgen.send.stops import StopController
from bulkgen.send.work_item import WorkItem
from bulkgen.state.journal import Journal

MAX_BYTES_IN_FLIGHT = 256 << 20


class Endpoint:
    """Every request asks `wait_s`, then calls `enter` as it goes and `leave` with what came of it."""

    def __init__(
        self,
        place: int,
        endpoint: EndpointConfig,
        prices: Prices,
        limiter: AdaptiveLimiter,
        health: Health,
        fixed_limits: FixedLimits,
    ) -> None:
        """`place` is its number among the job's, from 0."""
        self.index, self.config, self.profile, self.prices = place, endpoint, endpoint.profile, prices
        # Why it gets no more requests in this run.
        self.retired: Stop | None = None
        self.limiter, self.health, self._fixed_limits = limiter, health, fixed_limits
        self._bytes_in_flight = 0
        # One request is to write the provider's cache before others leave.
        self.awaits_cache = False
        # What last made a request wait, in words for the user.
        self.held_by = ""

    @classmethod
    def unpaced(cls, endpoint: EndpointConfig, prices: Prices) -> "Endpoint":
        """For batches, which have only its dialect and prices to go by."""
        limiter = AdaptiveLimiter(1, math.inf, fixed=True, remembered=LearnedLimits())
        return cls(0, endpoint, prices, limiter, Health(math.inf), FixedLimits(None, None, lambda: None))

    def wait_s(self, now: float, tokens: int) -> float:
        """0 if a request may go now. Infinite if something other than time must happen first."""
        if self.health.down and (wait_s := self.health.wait_s(now)):
            self.held_by = "an outage"
            return wait_s
        if self.awaits_cache and self.limiter.in_flight:
            self.held_by = "the first reply"
            return math.inf
        if self._bytes_in_flight > MAX_BYTES_IN_FLIGHT:
            self.held_by = "the size of the requests"
            return math.inf
        if closed := self._fixed_limits.closed():
            self.held_by = closed
            return math.inf
        if wait_s := self.limiter.wait_s(now, tokens):
            self.held_by = self.limiter.held_by
        return wait_s

    def enter(self, now: float, tokens: int, size: int) -> Departure:
        self._bytes_in_flight += size
        self._fixed_limits.charge(1, tokens)
        if self.health.down:
            self.health.sent(now)
        return self.limiter.sent(now, tokens)

    def leave(self, now: float, departure: Departure, reply: Reply, size: int, tokens_over_estimate: int) -> None:
        self._bytes_in_flight -= size
        self._fixed_limits.charge(0, tokens_over_estimate)
        if self.awaits_cache and (reply.usage or reply.fault is None):
            self.awaits_cache = False
        if reply.fault is None:
            self.limiter.answered(now, departure, reply)
        elif reply.fault.kind is FaultKind.THROTTLE:
            self.limiter.throttled(now, departure, reply)
        else:
            self.limiter.failed(now, departure, reply)

    def close(self) -> None:
        self._fixed_limits.close()


# Which endpoints a request may go to. A pure function of how each stands.


class Standing(NamedTuple):
    place: int
    # It is not retired, and can be asked for the request's model.
    is_usable: bool
    # It is in an outage, and takes only a probe now and then.
    is_resting: bool
    is_standby: bool
    in_flight: int


def choose(standings: Sequence[Standing], stays_at: int | None = None, avoids: int | None = None) -> list[int]:
    """Their places, best first. The first with room gets it.

    A conversation `stays_at` its endpoint while that lives. A request `avoids` the one that has just failed it.
    """
    usable = [each for each in standings if each.is_usable]
    if any(each.place == stays_at and not each.is_resting for each in usable):
        return [each.place for each in usable if each.place == stays_at]
    if any(not (each.is_standby or each.is_resting) for each in usable):
        usable = [each for each in usable if not each.is_standby]
    is_under_way = stays_at is not None or avoids is not None
    well = [each for each in usable if not each.is_resting]
    if is_under_way and well:  # only fresh rows are risked on probes
        usable = [each for each in well if each.place != avoids] or well
    return [each.place for each in sorted(usable, key=lambda each: (not each.is_resting, each.in_flight))]


# The run's endpoints together: where a row may go, and what it means when one fails.


class EndpointPool:
    def __init__(
        self, endpoints: list[Endpoint], stop_controller: StopController, is_default_model: Callable[[str], bool]
    ) -> None:
        self.endpoints, self._stop_controller, self._is_default_model = endpoints, stop_controller, is_default_model
        self.has_several = len(endpoints) > 1
        # By place, those that have been down for longer than the job's patience.
        self._given_up: dict[int, Stop] = {}
        self._is_plain = not self.has_several and endpoints[0].config.model is None

    def options(self, item: WorkItem) -> list[Endpoint]:
        if self._is_plain:
            return self.endpoints
        model = item.request.model
        is_own, standings = self._is_default_model(model), []
        for each in self.endpoints:
            is_usable = not each.retired and each.config.serves(model, is_default_model=is_own)
            standings.append(
                Standing(each.index, is_usable, each.health.down, each.config.standby, each.limiter.in_flight)
            )
        stays_at = next((each.index for each in self.endpoints if each.config.name == item.stays_at), None)
        chosen = [self.endpoints[place] for place in choose(standings, stays_at, item.avoids)]
        return [] if all(map(self._why_lost, chosen)) else chosen

    def _why_lost(self, endpoint: Endpoint) -> Stop | None:
        """Why no row should wait for it, if none should. Rows that have other options may still probe it."""
        if not endpoint.health.down:
            self._given_up.pop(endpoint.index, None)
        return endpoint.retired or self._given_up.get(endpoint.index)

    def has_other_for(self, item: WorkItem, endpoint: Endpoint) -> bool:
        return self.has_several and any(each is not endpoint and not each.health.down for each in self.options(item))

    def has_standby_for(self, item: WorkItem) -> bool:
        untried = (each for each in self.endpoints if each.index not in item.faulted_at)
        return any(each.config.standby and not (each.retired or each.health.down) for each in untried)

    def has_idle_besides(self, options: list[Endpoint]) -> bool:
        """Whether a row behind this one might go where this one may not."""
        return self.has_several and any(
            not (each in options or each.retired or each.health.down or each.config.standby) for each in self.endpoints
        )

    def stop_for(self, item: WorkItem) -> Stop | None:
        """For a row with no option. None if no endpoint ever could take it."""
        able = (each for each in self.endpoints if each.config.serves(item.request.model, is_default_model=False))
        return next(filter(None, map(self._why_lost, able)), None)

    @property
    def are_all_down(self) -> bool:
        return all(each.health.down or each.retired for each in self.endpoints)

    def retire(self, endpoint: Endpoint, stop: Stop) -> None:
        """With none left the run stops, for a reason that needs a person if there is one."""
        if endpoint.config.name:
            stop = stop._replace(message=f"Endpoint {endpoint.config.name}: {stop.message}")
        endpoint.retired = endpoint.retired or stop
        if all(each.retired for each in self.endpoints):
            self._stop_controller.halt(self._gravest(stop))

    def lose_patience(self, endpoint: Endpoint, stop: Stop, now: float) -> None:
        """One in an outage is rested for as long as any other may yet answer."""
        if stop.reason != "outage":
            self.retire(endpoint, stop)
        elif all(each.retired or now >= each.health.gives_up_at() for each in self.endpoints):
            self._stop_controller.halt(self._gravest(stop))
        else:
            self._given_up[endpoint.index] = stop._replace(message=f"Endpoint {endpoint.config.name}: {stop.message}")

    def _gravest(self, last: Stop) -> Stop:
        reasons = [each.retired for each in self.endpoints if each.retired]
        return min([*reasons, last], key=lambda stop: EXIT_BY_STOP[stop.reason])

    def close(self) -> None:
        for endpoint in self.endpoints:
            endpoint.close()


# Makes a run's endpoints, each with the pace that it was last found to allow, and remembers what this run finds.


class Paces:
    def __init__(self, plan: Plan, journal: Journal) -> None:
        self._config, self._journal = plan.prepared.config, journal
        self._models = sorted(plan.input_summary.models), (plan.prepared.overrides or {}).get("model")

    def endpoints(
        self, endpoint_configs: list[EndpointConfig], most_in_flight: int, wake: Callable[[], None]
    ) -> list[Endpoint]:
        config, last_run = self._config, self._journal.state().last_run
        known = last_run.paces | ({last_run.pace.found_for: last_run.pace.limits} if last_run.pace else {})
        shared, endpoints = FixedLimits(config.rate_limits.rpm, config.rate_limits.tpm, wake), []
        for index, own in enumerate(endpoint_configs):
            is_fixed = bool(own.concurrency or (config.rate_limits.concurrency and len(endpoint_configs) == 1))
            most = min(own.concurrency or most_in_flight, most_in_flight)
            remembered = known.get(self._name_of(own), LearnedLimits())
            limiter = AdaptiveLimiter(most, config.retries.timeout, fixed=is_fixed, remembered=remembered)
            fixed_limits = FixedLimits(own.rpm, own.tpm, wake, within=shared)
            prices = Prices(config, own.profile)
            endpoint = Endpoint(index, own, prices, limiter, Health(config.retries.patience), fixed_limits)
            endpoint.awaits_cache = config.connection.prompt_cache
            endpoints.append(endpoint)
        return endpoints

    def remember(self, endpoints: list[Endpoint]) -> None:
        """A spent quota says nothing of the pace."""
        with self._journal.update_state() as job_state:
            last_run, names = job_state.last_run, [self._name_of(endpoint.config) for endpoint in endpoints]
            last_run.paces = {name: last_run.paces[name] for name in names if name in last_run.paces}
            for name, endpoint in zip(names, endpoints, strict=True):
                if not (endpoint.retired and endpoint.retired.reason == "quota"):
                    last_run.paces[name] = endpoint.limiter.learned_limits
            last_run.pace = Pace(names[0], last_run.paces[names[0]]) if names[0] in last_run.paces else last_run.pace

    def _name_of(self, endpoint: EndpointConfig) -> str:
        """A digest, since an address can hold a secret."""
        address = url_of(endpoint.profile, dialect_of(endpoint.profile).route)
        return digest(
            (address, *self._models, endpoint.name, endpoint.model) if endpoint.name else (address, *self._models)
        )
