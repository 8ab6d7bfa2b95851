"""The run's endpoints: when each can take a request, which one a row goes to, and what happens when one fails."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bulkgen.providers.endpoints import EndpointConfig
from bulkgen.providers.prices import Prices
from bulkgen.providers.reply import FailureKind, Reply
from bulkgen.records import Attempt, LearnedLimits
from bulkgen.runtime import EXIT_CODE_BY_STOP_REASON, Stop
from bulkgen.send.health import EndpointHealth, RefusalStreak
from bulkgen.send.rate_limit.adaptive import AdaptiveLimiter
from bulkgen.send.rate_limit.fixed import FixedLimits
from bulkgen.send.rate_limit.rate import SentRequest
from bulkgen.send.stops import StopController, for_route
from bulkgen.send.work_item import WorkItem

MAX_BYTES_IN_FLIGHT = 256 << 20


class Endpoint:
    """One address and key at a provider, with its health, its learned rate limit and the user's fixed limits.

    For each request, call `wait_time` until it returns 0, then `acquire`, and `release` when the reply has arrived.
    """

    def __init__(
        self,
        index: int,
        config: EndpointConfig,
        prices: Prices,
        limiter: AdaptiveLimiter,
        health: EndpointHealth,
        fixed_limits: FixedLimits,
    ) -> None:
        # The endpoint's position among those of the run, from 0. The job's own come first.
        self.index = index
        self.config = config
        self.profile = config.profile
        self.prices = prices
        self.limiter = limiter
        self.health = health
        self.refusals = RefusalStreak()
        self.fixed_limits = fixed_limits
        # The limiter's count also includes the requests of the endpoints that share it.
        self.in_flight = 0
        self._bytes_in_flight = 0
        # Once this is set, it explains why the endpoint gets no more requests in this run.
        self.retired: Stop | None = None
        # Whether one request must fill the provider's prompt cache before any others are sent.
        self.is_warming_cache = False
        # What last made a request wait, as it is shown to the user.
        self.held_by = ""

    @classmethod
    def for_batches(cls, config: EndpointConfig, prices: Prices) -> "Endpoint":
        """Return an endpoint whose limits are never used, because a batch needs only its dialect and its prices."""
        limiter = AdaptiveLimiter(1, math.inf, fixed=True, initial_limits=LearnedLimits())
        return cls(0, config, prices, limiter, EndpointHealth(math.inf), FixedLimits(None, None, lambda: None))

    def wait_time(self, now: float, tokens: int) -> float:
        """Return the seconds until a request may be sent, or infinity if it has to wait for something else."""
        if self.health.is_down and (wait_s := self.health.wait_s(now)):
            self.held_by = "an outage"
            return wait_s
        if self.is_warming_cache and self.in_flight:
            self.held_by = "the first reply"
            return math.inf
        if self._bytes_in_flight > MAX_BYTES_IN_FLIGHT:
            self.held_by = "the size of the requests"
            return math.inf
        if self.config.shared_index is not None and self.in_flight >= (self.config.concurrency or math.inf):
            self.held_by = "concurrency"
            return math.inf
        if limit_name := self.fixed_limits.blocking_limit():
            self.held_by = limit_name
            return math.inf
        if wait_s := self.limiter.wait_s(now, tokens):
            self.held_by = self.limiter.held_by
        return wait_s

    def acquire(self, now: float, tokens: int, body_bytes: int) -> SentRequest:
        """Count a request against the limits, and return the permit to pass to `release`."""
        self.in_flight += 1
        self._bytes_in_flight += body_bytes
        self.fixed_limits.charge(1, tokens)
        if self.health.is_down:
            self.health.on_send(now)
        return self.limiter.on_send(now, tokens)

    def release(
        self, now: float, permit: SentRequest, reply: Reply, body_bytes: int, tokens_over_estimate: int
    ) -> None:
        """Update the limits with the result of a request."""
        self.in_flight -= 1
        self._bytes_in_flight -= body_bytes
        self.fixed_limits.charge(0, tokens_over_estimate)
        if self.is_warming_cache and (reply.usage or reply.failure is None):
            self.is_warming_cache = False
        if reply.failure is None:
            self.refusals.on_answer()
            self.limiter.on_success(now, permit, reply)
        elif reply.failure.kind is FailureKind.THROTTLE:
            self.limiter.on_throttle(now, permit, reply)
        else:
            self.limiter.on_failure(now, permit, reply)

    def describe_state(self) -> str:
        """Return what the endpoint is doing, for the progress display."""
        if self.retired:
            return "retired"
        if self.health.is_down:
            return "resting"
        if self.config.standby and not self.limiter.in_flight:
            return "standing by"
        return f"{self.limiter.in_flight} in flight"

    def close(self) -> None:
        self.fixed_limits.close()


class EndpointPool:
    """Chooses among the endpoints of one route, and stops the run when none is left."""

    def __init__(
        self, endpoints: list[Endpoint], stop_controller: StopController, is_default_model: Callable[[str], bool]
    ) -> None:
        self.endpoints = endpoints
        self.route = endpoints[0].config.route
        self._by_index = {endpoint.index: endpoint for endpoint in endpoints}
        self.has_several = len(endpoints) > 1
        self._stop_controller = stop_controller
        self._is_default_model = is_default_model
        # The endpoints that have been down for longer than the job's patience, by index.
        self._timed_out: dict[int, Stop] = {}
        self._has_no_choice = not self.has_several and endpoints[0].config.model is None

    @property
    def are_all_down(self) -> bool:
        return all(endpoint.health.is_down or endpoint.retired for endpoint in self.endpoints)

    def candidates(self, item: WorkItem) -> list[Endpoint]:
        """Return the endpoints that this row may be sent to, best first."""
        if self._has_no_choice:
            return self.endpoints
        usable = self._find_usable(item)
        states = []
        pinned = None
        for endpoint in self.endpoints:
            config = endpoint.config
            is_usable = endpoint in usable
            states.append(
                EndpointState(
                    endpoint.index, is_usable, endpoint.health.is_down, config.standby, endpoint.limiter.in_flight
                )
            )
            if pinned is None and config.name == item.routing.pinned_endpoint:
                pinned = endpoint.index
        ranked = [self._by_index[index] for index in rank_endpoints(states, pinned, item.routing.avoided_endpoint)]
        return [] if all(map(self._why_unavailable, ranked)) else ranked

    def find_untried(self, item: WorkItem, tried: tuple[int, ...]) -> list[Endpoint]:
        """Return the endpoints that serve the row's model and are not among these indexes, whatever their health."""
        model = item.outgoing_request.model
        is_default_model = self._is_default_model(model)
        return [
            endpoint
            for endpoint in self.endpoints
            if endpoint.index not in tried and endpoint.config.serves(model, is_default_model=is_default_model)
        ]

    def find_origin(self, reply: Attempt) -> Endpoint:
        """Return the endpoint that gave a stored reply, or else one at the same provider, or else the first.

        The list may have changed since, and an endpoint without a name of its own is named by its position.
        """
        at_provider = [endpoint for endpoint in self.endpoints if reply.provider in (None, endpoint.profile.name)]
        named = [endpoint for endpoint in at_provider if endpoint.config.name == reply.endpoint]
        return (named or at_provider or self.endpoints)[0]

    def record_request(self, receiver: Endpoint) -> None:
        """Count a request toward the next probe of each endpoint that is being avoided."""
        if self.has_several:
            for endpoint in self.endpoints:
                endpoint.refusals.on_send(is_here=endpoint is receiver)

    def find_refusing(self) -> list[Endpoint]:
        """Return the endpoints that have been refusing every row while another one answers."""
        if not any(other.refusals.has_ever_answered and not other.refusals.is_long for other in self.endpoints):
            return []
        return [endpoint for endpoint in self.endpoints if endpoint.refusals.is_long and not endpoint.retired]

    def has_alternative(self, item: WorkItem, endpoint: Endpoint) -> bool:
        """Return whether the row could go to a healthy endpoint other than this one."""
        if not self.has_several:
            return False
        return any(other is not endpoint and not other.health.is_down for other in self.candidates(item))

    def has_standby(self, item: WorkItem) -> bool:
        """Return whether there is a healthy standby at which the row has not failed."""
        untried = (endpoint for endpoint in self.endpoints if endpoint.index not in item.routing.failed_endpoints)
        return any(
            endpoint.config.standby and not (endpoint.retired or endpoint.health.is_down) for endpoint in untried
        )

    def has_active_besides(self, candidates: list[Endpoint]) -> bool:
        """Return whether a later row might be sent to an endpoint that is not among these."""
        if not self.has_several:
            return False
        others = (
            endpoint for endpoint in self.endpoints if endpoint not in candidates and not endpoint.refusals.is_avoided
        )
        return any(not (endpoint.retired or endpoint.health.is_down or endpoint.config.standby) for endpoint in others)

    def explain_no_candidates(self, item: WorkItem) -> Stop | None:
        """Explain why no endpoint is available for this row. Return None if no endpoint serves its model at all."""
        for endpoint in self.endpoints:
            serves_model = endpoint.config.serves(item.outgoing_request.model, is_default_model=False)
            if serves_model and (stop := self._why_unavailable(endpoint)):
                return stop
        return None

    def retire(self, endpoint: Endpoint, stop: Stop) -> None:
        """Send nothing more to the endpoint in this run, and stop the run if it was the last one."""
        stop = _name_endpoint(stop, endpoint)
        endpoint.retired = endpoint.retired or stop
        if all(other.retired for other in self.endpoints):
            self._stop_run(stop)

    def give_up(self, endpoint: Endpoint, stop: Stop, now: float) -> None:
        """Handle an endpoint that has been failing for longer than the job's patience.

        An endpoint in an outage is not retired, so it is still probed for as long as any other endpoint may answer.
        """
        if stop.reason != "outage":
            self.retire(endpoint, stop)
        elif all(other.retired or now >= other.health.gives_up_at() for other in self.endpoints):
            self._stop_run(for_route(stop, self.route))
        else:
            self._timed_out[endpoint.index] = _name_endpoint(stop, endpoint)

    def _find_usable(self, item: WorkItem) -> list[Endpoint]:
        """Return the endpoints that could take the row. Those that keep refusing rows count only as a last resort."""
        usable = [endpoint for endpoint in self.find_untried(item, item.routing.refused_by) if not endpoint.retired]
        pinned_name = item.routing.pinned_endpoint
        preferred = [
            endpoint for endpoint in usable if not endpoint.refusals.is_avoided or endpoint.config.name == pinned_name
        ]
        return usable if all(endpoint.health.is_down for endpoint in preferred) else preferred

    def _why_unavailable(self, endpoint: Endpoint) -> Stop | None:
        """Return the reason why no row should wait for this endpoint. Rows with other candidates may still probe it."""
        if not endpoint.health.is_down:
            self._timed_out.pop(endpoint.index, None)
        return endpoint.retired or self._timed_out.get(endpoint.index)

    def _stop_run(self, latest: Stop) -> None:
        """Stop with the reason that has the lowest exit code, so that one which needs a person is the one reported."""
        reasons = [endpoint.retired for endpoint in self.endpoints if endpoint.retired]
        self._stop_controller.request_stop(
            min([*reasons, latest], key=lambda stop: EXIT_CODE_BY_STOP_REASON[stop.reason])
        )


class EndpointState(NamedTuple):
    """What `rank_endpoints` needs to know about an endpoint."""

    endpoint_index: int
    # Whether the endpoint is not retired, serves the request's model, and is not left out for its refusals.
    is_usable: bool
    # Whether the endpoint is in an outage, and takes only an occasional probe.
    is_down: bool
    is_standby: bool
    in_flight: int


def rank_endpoints(states: Sequence[EndpointState], pinned: int | None = None, avoided: int | None = None) -> list[int]:
    """Return the indexes of the endpoints that a request may go to. The first one that has capacity gets it.

    A conversation stays at its `pinned` endpoint while that is healthy. A retry goes to the `avoided` endpoint, where
    it has just failed, only if no other is healthy. An endpoint that is down comes first, so that it gets its probes.
    """
    usable = [state for state in states if state.is_usable]
    if any(state.endpoint_index == pinned and not state.is_down for state in usable):
        return [state.endpoint_index for state in usable if state.endpoint_index == pinned]
    if any(not (state.is_standby or state.is_down) for state in usable):
        usable = [state for state in usable if not state.is_standby]
    is_new_row = pinned is None and avoided is None
    healthy = [state for state in usable if not state.is_down]
    if healthy and not is_new_row:  # Only new rows are used as probes.
        usable = [state for state in healthy if state.endpoint_index != avoided] or healthy
    usable.sort(key=lambda state: (not state.is_down, state.in_flight))
    return [state.endpoint_index for state in usable]


def _name_endpoint(stop: Stop, endpoint: Endpoint) -> Stop:
    if endpoint.config.name:
        stop = stop._replace(message=f"Endpoint {endpoint.config.name}: {stop.message}")
    return for_route(stop, endpoint.config.route)
