"""The endpoints that a job's settings describe, and the key, headers and proxy that the environment gives each."""

import ipaddress
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from bulkgen.config.secrets import (
    NO_KEY,
    Secrets,
    find_header_secrets,
    find_proxy_secrets,
    find_url_secrets,
    is_same_server,
    is_secret_header,
    read_key_file,
)
from bulkgen.config.settings import PROVIDER_SETTINGS, ConnectionConfig, JobConfig, KeyFile
from bulkgen.config.variables import expand, list_names
from bulkgen.errors import JobError
from bulkgen.providers.profiles import PROFILES, Profile, resolve_profile

# An endpoint starts with this many requests in flight, unless the job sets `concurrency`.
INITIAL_CONCURRENCY = 8
# These keys of an [[endpoints]] table become the fields of `EndpointConfig` with the same names.
ROUTING_SETTINGS = ("model", "rpm", "tpm", "concurrency", "standby")


class EndpointConfig(NamedTuple):
    """The settings of one endpoint, before anything is read from the environment."""

    profile: Profile
    # The name is None if the job lists no endpoints.
    name: str | None = None
    # Any ${VARIABLE} in the values is not yet expanded.
    headers: Mapping[str, str] = {}
    # This model is requested in place of the job's default model.
    model: str | None = None
    # These limits apply in addition to the job's.
    rpm: float | None = None
    tpm: float | None = None
    concurrency: int | None = None
    standby: bool = False
    # This is the route that the endpoint serves, such as "judge". It is empty for the job's own endpoints.
    route: str = ""
    # For a route without an address of its own, this is the index of the job's endpoint whose rate limits it shares.
    shared_index: int | None = None

    def serves(self, model: str, *, is_default_model: bool) -> bool:
        """Return whether a request for this model may go to this endpoint."""
        return is_default_model or self.model in (None, model)


class Credentials(NamedTuple):
    """An endpoint with its API key and its expanded headers."""

    endpoint: EndpointConfig
    key: str | None
    headers: dict[str, str]
    # These values must be redacted from replies.
    secrets: Secrets

    @property
    def profile(self) -> Profile:
        return self.endpoint.profile


def endpoint_configs(config: JobConfig) -> list[EndpointConfig]:
    """Return the endpoints that the job lists, or else the one that its top-level settings describe."""
    connection = config.connection
    if not connection.endpoints:
        return [EndpointConfig(resolve_profile(config), headers=dict(connection.headers))]
    default_provider = (connection.provider or "").lower()
    if not default_provider and not connection.base_url:
        # The top-level settings name no provider, so they belong to the endpoints' provider if all have the same one.
        providers = {(table.get("provider") or "").lower() for table in connection.endpoints}
        if len(providers) == 1:
            default_provider = providers.pop()
    return [_build_endpoint(config, table, default_provider) for table in connection.endpoints]


def primary_profile(config: JobConfig) -> Profile:
    """Return the profile of the job's first endpoint."""
    return endpoint_configs(config)[0].profile


def resolve_address(
    config: JobConfig, table: Mapping[str, Any], *, is_job_provider: bool, job_url: str | None
) -> tuple[Profile, dict[str, str]]:
    """Return the profile and the headers of a table that says where requests go.

    A table for a different provider inherits neither the top-level address and key nor the headers. One for the same
    provider inherits no secret that is meant for another server. The top-level secrets are meant for `job_url`, or for
    every server if that is None.
    """
    connection = config.connection
    overrides = {name: table[name] for name in ("provider", *PROVIDER_SETTINGS) if name in table}
    headers = dict(table.get("headers", {}))
    if is_job_provider:
        inherited = dict(connection.headers)
        if job_url and not is_same_server(job_url, table.get("base_url", job_url)):
            inherited = {name: value for name, value in inherited.items() if not is_secret_header(name, value)}
            # With `provider` and `base_url` together, the user says that the provider's usual key may go elsewhere.
            if connection.api_key_env or not (connection.base_url or "provider" in table):
                overrides.setdefault("api_key_env", NO_KEY)
        headers = inherited | headers
    else:
        overrides = dict.fromkeys(PROVIDER_SETTINGS) | overrides
    return resolve_profile(config.with_settings(**overrides)), headers


def load_credentials(endpoint: EndpointConfig) -> Credentials:
    """Read the endpoint's key and its headers' variables. Raise JobError if one is unusable."""
    try:
        key = _read_api_key(endpoint.profile)
        headers = {name: _expand_header(name, template) for name, template in endpoint.headers.items()}
    except JobError as error:
        if endpoint.route:
            raise JobError(f"[{endpoint.route}]: {error}") from None
        raise
    secrets = Secrets((key,) if key else ()).plus(find_header_secrets(endpoint.headers))
    secrets = secrets.plus(find_url_secrets(endpoint.profile.base_url or "")).plus(find_proxy_secrets())
    return Credentials(endpoint, key, headers, secrets)


def find_proxy(url: str) -> str | None:
    """Return the proxy that the standard environment variables select for this URL, if any.

    aiohttp's `trust_env` would do this too, but it also reads .netrc, whose credentials clash with the API key.
    """
    if not any(name.lower().endswith("_proxy") for name in os.environ):
        return None
    from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

    parts = urlsplit(url)
    proxies = getproxies_environment()
    scheme = parts.scheme if parts.scheme in proxies else "all"
    if scheme not in proxies:
        return None
    if proxy_bypass_environment(parts.netloc) or _matches_no_proxy(parts.hostname or "", proxies.get("no", "")):
        return None
    return _parse_proxy_url(proxies[scheme].strip(), f"{scheme.upper()}_PROXY")


def _build_endpoint(config: JobConfig, table: Mapping[str, Any], default_provider: str) -> EndpointConfig:
    """Combine one [[endpoints]] table with the job's top-level settings."""
    job_url = _find_job_url(config.connection, default_provider)
    is_job_provider = _has_provider(table, default_provider)
    try:
        profile, headers = resolve_address(config, table, is_job_provider=is_job_provider, job_url=job_url)
    except JobError as error:
        raise JobError(f"Endpoint {table['name']}: {error}") from None
    routing = {name: table[name] for name in ROUTING_SETTINGS if name in table}
    return EndpointConfig(profile, table["name"], headers, **routing)


def _has_provider(table: Mapping[str, Any], provider: str) -> bool:
    return bool(table.get("provider", provider).lower() == provider)


def _find_job_url(connection: ConnectionConfig, provider: str) -> str | None:
    """Return the address that the top-level key and headers are for, or None if they are for all the endpoints.

    That is the top-level `base_url`, or else the provider's own address if an endpoint uses it.
    """
    if connection.base_url or provider not in PROFILES:
        return connection.base_url
    is_used = any(_has_provider(table, provider) and "base_url" not in table for table in connection.endpoints)
    return PROFILES[provider].base_url if is_used else None


def _read_api_key(profile: Profile) -> str | None:
    if profile.key_env is None:
        return None
    if isinstance(profile.key_env, KeyFile):
        key = read_key_file(profile.key_env)
    elif re.fullmatch(r"[A-Za-z_]\w{0,63}", profile.key_env):
        key = os.environ.get(profile.key_env, "").strip()
    else:
        raise JobError("api_key_env must be the name of a variable, such as MY_API_KEY, and not the key itself.")
    if not key and not profile.key_optional:
        raise JobError(f"{profile.key_env} is not set. Put your key in it: export {profile.key_env}=…")
    if not (key.isascii() and key.isprintable()):
        raise JobError(f"{profile.key_env} holds characters that cannot be part of an API key. Copy the key again.")
    return key or None


def _expand_header(name: str, template: str) -> str:
    value = expand(template, f"The header {name}")
    if not value.isprintable():
        variables = " or ".join(list_names(template))
        raise JobError(
            f"{variables} holds a line break or another character that is not allowed in a header. Set it again."
        )
    return value


def _matches_no_proxy(host: str, no_proxy: str) -> bool:
    """Match the host against the forms of NO_PROXY that urllib does not support: 10.0.0.0/8, ::1 and *.example."""
    for pattern in map(str.strip, no_proxy.lower().split(",")):
        if pattern.startswith("*") and host.endswith(pattern[1:]):
            return True
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(pattern, strict=False):
                return True
    return False


def _parse_proxy_url(value: str, variable: str) -> str:
    """Return the variable's value as the URL of an HTTP proxy, or raise JobError."""
    url = value if "://" in value else f"http://{value}"
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    # The message leaves out the value, because it may contain a password.
    raise JobError(f"{variable} must name an HTTP proxy, as in http://proxy.example:3128. Fix it, or set NO_PROXY.")
