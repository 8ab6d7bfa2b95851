"""The endpoints of a job's routes.

A route says where the requests go that have another purpose than the row's first answer, such as the judge's. It has an
address of its own, or it shares the job's.
"""

from collections.abc import Mapping
from typing import Any

from bulkgen.config.secrets import NO_KEY
from bulkgen.config.settings import PROVIDER_SETTINGS, JobConfig
from bulkgen.errors import JobError
from bulkgen.providers.endpoints import EndpointConfig, endpoint_configs, resolve_address
from bulkgen.providers.profiles import CUSTOM_PROFILE, build_url, resolve_profile

ROUTE_LIMITS = ("rpm", "tpm", "concurrency")


def all_endpoint_configs(config: JobConfig) -> list[EndpointConfig]:
    """Return the job's endpoints, followed by those of each route."""
    routed = (endpoint for route in config.connection.routes for endpoint in route_endpoints(config, route))
    return [*endpoint_configs(config), *routed]


def route_endpoints(config: JobConfig, route: str) -> list[EndpointConfig]:
    """Return the endpoints that a route's requests may go to. Raise JobError if its table is unusable."""
    table = config.connection.routes[route]
    job_endpoints = endpoint_configs(config)
    try:
        endpoints = _find_endpoints(config, table, job_endpoints)
    except JobError as error:
        raise JobError(f"[{route}]: {error}") from None
    limits: dict[str, Any] = {name: table.get(name) for name in ROUTE_LIMITS}
    return [endpoint._replace(route=route, **limits) for endpoint in endpoints]


def list_live_routes(config: JobConfig) -> list[str]:
    """Return the routes whose requests are sent live even if the job uses batches."""
    return [route for route in config.connection.routes if not is_batched_route(config, route)]


def is_batched_route(config: JobConfig, route: str) -> bool:
    """Return whether a route's requests go into the job's batches, which only the job's first endpoint takes."""
    return config.batches.batch and route_endpoints(config, route)[0].shared_index == 0


def _find_endpoints(
    config: JobConfig, table: Mapping[str, Any], job_endpoints: list[EndpointConfig]
) -> list[EndpointConfig]:
    provider = table.get("provider", "").lower()
    at_provider = [
        endpoint._replace(shared_index=index)
        for index, endpoint in enumerate(job_endpoints)
        if provider in ("", endpoint.profile.name)
    ]
    matching = [endpoint for endpoint in at_provider if _is_at_url(endpoint, table.get("base_url"))]
    if not matching:
        if not provider:
            table = {"provider": None, "api_key_env": NO_KEY, **table}
        job_url = at_provider[0].profile.base_url if provider and at_provider else None
        is_job_provider = bool(job_url) and (config.connection.provider or provider).lower() == provider
        profile, headers = resolve_address(config, table, is_job_provider=is_job_provider, job_url=job_url)
        return [EndpointConfig(profile, headers=headers)]

    # The route's key and headers are for one server, so they go only to the first endpoint.
    first = matching[0]
    changed = _change_access(config, first, table)
    if changed != first:
        return [changed._replace(name=None, standby=False, shared_index=None, model=_find_model(config, table, first))]

    model = table.get("model", config.prompts.model)
    serving = [each for each in matching if each.serves(model, is_default_model=model == config.prompts.model)]
    if serving or "model" not in table:
        return serving
    if provider or "base_url" in table:
        return [first._replace(model=None)]
    raise JobError(
        f'Every endpoint names a model of its own, so none can be asked for "{model}". Set provider or base_url too.'
    )


def _is_at_url(endpoint: EndpointConfig, base_url: str | None) -> bool:
    profile = endpoint.profile
    return base_url is None or build_url(profile._replace(base_url=base_url), "") == build_url(profile, "")


def _change_access(config: JobConfig, endpoint: EndpointConfig, table: Mapping[str, Any]) -> EndpointConfig:
    """Return one of the job's endpoints with the route's key, headers, dialect and streaming."""
    profile = endpoint.profile
    if table.keys() & {"api_key_env", "api", "stream"}:
        settings: dict[str, Any] = {
            "provider": None if profile.name == CUSTOM_PROFILE.name else profile.name,
            "base_url": profile.base_url,
            "api_key_env": None if profile.key_optional else profile.key_env or NO_KEY,
            "api": profile.api,
            "stream": profile.streams,
        }
        settings |= {name: table[name] for name in PROVIDER_SETTINGS if name in table and name != "base_url"}
        profile = resolve_profile(config.with_settings(**settings))
    return endpoint._replace(profile=profile, headers={**endpoint.headers, **table.get("headers", {})})


def _find_model(config: JobConfig, table: Mapping[str, Any], endpoint: EndpointConfig) -> str | None:
    """Return the model that an endpoint is asked for in place of the route's, which only the job's model allows."""
    return endpoint.model if table.get("model", config.prompts.model) == config.prompts.model else None
