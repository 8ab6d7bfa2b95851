"""The places that a job sends to, as its settings describe them, and the secrets that open each."""

import ipaddress
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from bulkgen.config.invocation import SECRET_HEADER
from bulkgen.config.settings import PROVIDER_SETTINGS, JobConfig
from bulkgen.errors import JobError
from bulkgen.providers.profiles import Profile, profile_of

VARIABLE = re.compile(r"\$\{(\w+)\}")


class EndpointConfig(NamedTuple):
    profile: Profile
    # None where the job lists no endpoints.
    name: str | None = None
    # As written, with any ${VARIABLE} still in them.
    headers: Mapping[str, str] = {}
    # What it is asked for in place of the job's model.
    model: str | None = None
    # Its own, beside those of the job.
    rpm: float | None = None
    tpm: float | None = None
    concurrency: int | None = None
    standby: bool = False

    def serves(self, model: str, *, is_default_model: bool) -> bool:
        return is_default_model or self.model in (None, model)


class Credentials(NamedTuple):
    """A site, with what the environment gives it."""

    endpoint: EndpointConfig
    key: str | None
    headers: dict[str, str]
    secrets: list[str]

    @property
    def profile(self) -> Profile:
        return self.endpoint.profile


def endpoint_configs(config: JobConfig) -> list[EndpointConfig]:
    if not config.connection.endpoints:
        return [EndpointConfig(profile_of(config), headers=dict(config.connection.headers))]
    named = {(each.get("provider") or "").lower() for each in config.connection.endpoints}
    # With nothing at the top to say whom its settings are for, they are for the one provider that all name.
    top = (config.connection.provider or "").lower() or (
        named.pop() if len(named) == 1 and not config.connection.base_url else ""
    )
    return [_listed_site(config, each, top) for each in config.connection.endpoints]


def profile_for(config: JobConfig) -> Profile:
    """That of its first endpoint."""
    return endpoint_configs(config)[0].profile


def _listed_site(config: JobConfig, given: Mapping[str, Any], top_provider: str) -> EndpointConfig:
    is_other = given.get("provider", top_provider).lower() != top_provider
    own = {name: given[name] for name in ("provider", *PROVIDER_SETTINGS) if name in given}
    try:
        profile = profile_of(config.with_settings(**(dict.fromkeys(PROVIDER_SETTINGS) | own if is_other else own)))
    except JobError as error:
        raise JobError(f"Endpoint {given['name']}: {error}") from None
    headers = {**({} if is_other else config.connection.headers), **given.get("headers", {})}
    limits = {name: given[name] for name in ("model", "rpm", "tpm", "concurrency", "standby") if name in given}
    return EndpointConfig(profile, given["name"], headers, **limits)


def load_credentials(endpoint: EndpointConfig) -> Credentials:
    key = read_key(endpoint.profile)
    headers = {name: VARIABLE.sub(lambda found: _variable(found[1]), value) for name, value in endpoint.headers.items()}
    secrets = [_variable(name) for value in endpoint.headers.values() for name in VARIABLE.findall(value)]
    secrets += [word for name, value in headers.items() if SECRET_HEADER.search(name) for word in value.split()[-1:]]
    return Credentials(endpoint, key, headers, [*filter(None, [key]), *secrets])


def _variable(name: str) -> str:
    if not (value := os.environ.get(name, "").strip(" ")):
        raise JobError(f"A header needs {name}, which is not set. Put its value in it: export {name}=…")
    if not value.isprintable():
        raise JobError(f"{name} holds a line break or another character that no header may. Set it again.")
    return value


def read_key(profile: Profile) -> str | None:
    if profile.key_env is None:
        return None
    if not re.fullmatch(r"[A-Za-z_]\w{0,63}", profile.key_env):
        raise JobError("api_key_env must be the name of a variable, such as MY_API_KEY, and not the key itself.")
    key = os.environ.get(profile.key_env, "").strip()
    if not key and not profile.key_optional:
        raise JobError(f"{profile.key_env} is not set. Put your key in it: export {profile.key_env}=…")
    if not (key.isascii() and key.isprintable()):
        raise JobError(f"{profile.key_env} holds characters that no key has. Copy the key again.")
    return key or None


# The proxy that the usual variables name. aiohttp's `trust_env` would also read .netrc, which clashes with our key.


def proxy_for(address: str) -> str | None:
    if not any(name.lower().endswith("_proxy") for name in os.environ):
        return None
    from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

    url, proxies = urlsplit(address), getproxies_environment()
    scheme = url.scheme if url.scheme in proxies else "all"
    host, exceptions = url.hostname or "", proxies.get("no", "")
    if scheme not in proxies or proxy_bypass_environment(url.netloc) or _lies_in_any(host, exceptions):
        return None
    return _as_url(proxies[scheme].strip(), f"{scheme.upper()}_PROXY")


def _lies_in_any(host: str, exceptions: str) -> bool:
    """For the spellings that urllib does not know: `10.0.0.0/8`, `::1` and `*.example`."""
    for exception in map(str.strip, exceptions.lower().split(",")):
        if exception.startswith("*") and host.endswith(exception[1:]):
            return True
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(exception, strict=False):
                return True
    return False


def _as_url(proxy: str, variable: str) -> str:
    """The message leaves the value out, since it may hold a password."""
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    with suppress(ValueError):
        parts = urlsplit(proxy)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return proxy
    raise JobError(f"{variable} must name an HTTP proxy, as in http://proxy.example:3128. Mend it, or set NO_PROXY.")
