"""Creates a run's endpoints from its settings, and carries their learned rate limits from one run to the next."""

from collections.abc import Callable

from bulkgen.config.settings import CostConfig, RateLimitConfig, RetryConfig
from bulkgen.plan.planner import Plan
from bulkgen.providers.endpoints import EndpointConfig
from bulkgen.providers.prices import Prices
from bulkgen.providers.profiles import build_url
from bulkgen.providers.request_body import get_dialect
from bulkgen.records import JUDGE, LearnedLimits, PrimaryEndpointLimits, digest
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.health import EndpointHealth
from bulkgen.send.rate_limit.adaptive import AdaptiveLimiter
from bulkgen.send.rate_limit.fixed import FixedLimits
from bulkgen.state.journal import Journal


class LearnedLimitsStore:
    """Keeps the rate limits that a run has learned, so that the next run can start from them."""

    def __init__(self, plan: Plan, journal: Journal) -> None:
        self._journal = journal
        self._models = sorted(plan.input_summary.models)
        self._routes = plan.prepared.config.connection.routes
        self._model_override = (plan.prepared.overrides or {}).get("model")

    def load(self, endpoint: EndpointConfig) -> LearnedLimits:
        key = self._key(endpoint)
        last_run = self._journal.state().last_run
        if last_run.primary_limits and last_run.primary_limits.endpoint_digest == key:
            return last_run.primary_limits.limits
        return last_run.limits_by_endpoint.get(key, LearnedLimits())

    def save(self, endpoints: list[Endpoint]) -> None:
        """Store what these endpoints have learned, and forget any others."""
        # A quota that is used up says nothing about the rate that the provider allows.
        out_of_quota = [each.limiter for each in endpoints if each.retired and each.retired.reason == "quota"]
        endpoints = [endpoint for endpoint in endpoints if endpoint.config.shared_index is None]
        keys = [self._key(endpoint.config) for endpoint in endpoints]
        with self._journal.update_state() as job_state:
            last_run = job_state.last_run
            last_run.limits_by_endpoint = {
                key: last_run.limits_by_endpoint[key] for key in keys if key in last_run.limits_by_endpoint
            }
            for key, endpoint in zip(keys, endpoints, strict=True):
                if endpoint.limiter not in out_of_quota:
                    last_run.limits_by_endpoint[key] = endpoint.limiter.learned_limits
            if keys[0] in last_run.limits_by_endpoint:
                last_run.primary_limits = PrimaryEndpointLimits(keys[0], last_run.limits_by_endpoint[keys[0]])

    def _key(self, endpoint: EndpointConfig) -> str:
        """Return the key that an endpoint's limits are stored under. It is a hash, because a URL can hold a secret."""
        url = build_url(endpoint.profile, get_dialect(endpoint.profile).route)
        if endpoint.route:
            return digest((url, endpoint.route, self._routes[endpoint.route].get("model", self._models)))
        if endpoint.name:
            return digest((url, self._models, self._model_override, endpoint.name, endpoint.model))
        return digest((url, self._models, self._model_override))


def create_endpoints(
    configs: list[EndpointConfig],
    limits_store: LearnedLimitsStore,
    max_in_flight: int,
    wake: Callable[[], None],
    *,
    rate_limits: RateLimitConfig,
    retries: RetryConfig,
    costs: CostConfig,
    prompt_cache: bool,
) -> list[Endpoint]:
    """Create the run's endpoints. They call `wake` when a fixed rate limit allows requests again.

    A route that uses the job's address gets endpoints of its own too, so that its failures are not hidden by the job's
    answers. They share only the rate limits with the job's.
    """
    job_limits = FixedLimits(rate_limits.rpm, rate_limits.tpm, wake)
    endpoints: list[Endpoint] = []
    for index, config in enumerate(configs):
        if config.shared_index is None:
            is_alone = sum(other.route == config.route for other in configs) == 1
            limiter = AdaptiveLimiter(
                min(config.concurrency or max_in_flight, max_in_flight),
                retries.timeout,
                fixed=bool(config.concurrency or (rate_limits.concurrency and is_alone)),
                initial_limits=limits_store.load(config),
            )
            parent_limits = job_limits
        else:
            limiter = endpoints[config.shared_index].limiter
            parent_limits = endpoints[config.shared_index].fixed_limits
        fixed_limits = FixedLimits(config.rpm, config.tpm, wake, parent=parent_limits)
        health = EndpointHealth(retries.patience)
        endpoint = Endpoint(index, config, Prices(costs, config.profile), limiter, health, fixed_limits)
        endpoint.is_warming_cache = prompt_cache and config.route != JUDGE
        endpoints.append(endpoint)
    return endpoints
