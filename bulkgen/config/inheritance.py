"""Combines layers of parsed settings: a job's defaults with a step's own keys, and a job file with options.

A layer that names another provider or server inherits no key or header that was meant for the first.
"""

from collections.abc import Mapping
from typing import Any

from bulkgen.config.secrets import NO_KEY, adapt_route, inherit_key_variable, is_same_server, is_secret_header
from bulkgen.config.settings import PROVIDER_SETTINGS, ROUTE_TABLES
from bulkgen.records import Json

ADDRESS_SETTINGS = ("provider", "base_url", "endpoints")


def apply_options(settings: Json, overrides: Json) -> Json:
    """Return a job's settings with its options applied. Only params, headers and prices are merged by key."""
    inherited = dict(settings)
    _drop_other_provider_settings(inherited, overrides)
    merged = {name: inherited.get(name, {}) | overrides.get(name, {}) for name in ("params", "headers", "prices")}
    return inherited | overrides | merged


def inherit_defaults(defaults: Json, steps: Mapping[str, Json]) -> dict[str, Json]:
    """Return the full settings of each step, given the keys at the top of the job and the steps' own."""
    providers = _find_default_providers(defaults, steps)
    servers = _find_default_servers(defaults, steps)
    merged = {}
    for name, own in steps.items():
        inherited = _drop_other_address_settings(defaults, own, providers, servers)
        params = dict(inherited.get("params", {}))
        if "model" in own:
            params.pop("model", None)
        settings = inherited | own
        settings["params"] = params | own.get("params", {})
        settings["checks"] = _merge_checks(inherited.get("checks", {}), own.get("checks", {}))
        if defaults.get("where") and "where" in own:
            settings["where"] = _join_conditions(defaults["where"], own["where"])
        merged[name] = settings
    return merged


def _drop_other_provider_settings(settings: Json, overrides: Json) -> None:
    """Remove what the job file set for a provider or a URL that the options replace.

    Otherwise a key or a header could be sent to a server that it was not meant for.
    """
    if "provider" in overrides or "base_url" in overrides:
        for name in settings.keys() & ROUTE_TABLES:
            settings[name] = adapt_route(settings[name], settings, overrides)
    if "provider" in overrides and _configured_providers(settings) - {overrides["provider"].lower()}:
        for name in PROVIDER_SETTINGS:
            settings.pop(name, None)
    if "provider" in overrides or "base_url" in overrides:
        new_url = overrides.get("base_url") or settings.get("base_url")
        settings["api_key_env"] = inherit_key_variable(settings, new_url)
        settings["endpoints"] = ()
        settings["headers"] = {}


def _configured_providers(settings: Json) -> set[str]:
    """Return the providers that a job file is written for. The empty name is a plain OpenAI-compatible server."""
    if "provider" in settings:
        return {settings["provider"].lower()}
    if "base_url" in settings:
        return {""}
    return {endpoint.get("provider", "").lower() for endpoint in settings.get("endpoints", ())}


def _find_default_providers(defaults: Json, steps: Mapping[str, Json]) -> set[str]:
    """Return the providers that the defaults are meant for. If they name none, that is the one that all steps name."""
    if providers := _configured_providers(defaults):
        return providers
    providers = {provider for own in steps.values() for provider in _configured_providers(own)}
    return providers if len(providers) == 1 else set()


def _find_default_servers(defaults: Json, steps: Mapping[str, Json]) -> list[str | None]:
    """Return the addresses that the default key and headers are meant for, with None for the provider's own.

    The list is empty if they are meant for every step, because the defaults give no address and every step gives one.
    """
    if "base_url" in defaults:
        return [defaults["base_url"]]
    if defaults.get("endpoints"):
        urls = _list_urls(defaults)
        return [None] if None in urls else urls
    provider = defaults.get("provider", "").lower()
    at_provider = [own for own in steps.values() if not provider or own.get("provider", provider).lower() == provider]
    return [None] if any(None in _list_urls(own) for own in at_provider) else []


def _list_urls(settings: Json) -> list[str | None]:
    """Return the address of each endpoint of these settings, or None where they give none."""
    return [table.get("base_url", settings.get("base_url")) for table in settings.get("endpoints") or [{}]]


def _drop_other_address_settings(defaults: Json, own: Json, providers: set[str], servers: list[str | None]) -> Json:
    """Return the defaults without those that are meant for another provider or server than the step's."""
    inherited = dict(defaults)
    if not any(own.get(name) for name in ADDRESS_SETTINGS):
        return inherited
    # A step that gives only an address, or endpoints, stays with the provider at the top.
    keeps_provider = "provider" not in own and ("provider" in defaults or "base_url" in defaults)
    is_other_provider = not keeps_provider and _configured_providers(own) != providers
    urls = _list_urls({"base_url": defaults.get("base_url"), **own})
    has_own_url = "base_url" in own or bool(own.get("endpoints"))
    is_known = [not servers or any(is_same_server(url, server) for server in servers) for url in urls]
    # Where one of a step's endpoints is at the default address, the rules of `[[endpoints]]` protect the others.
    is_other_server = has_own_url and not all(is_known) and not (len(servers) == 1 and any(is_known))

    if is_other_provider or is_other_server:
        address = {"base_url": urls[0], **own} if is_other_server else own
        for name in inherited.keys() & ROUTE_TABLES:
            inherited[name] = adapt_route(inherited[name], defaults, address)
    if is_other_provider:
        for name in (*PROVIDER_SETTINGS, "headers"):
            inherited.pop(name, None)
    elif is_other_server:
        headers = defaults.get("headers", {})
        inherited["headers"] = {name: value for name, value in headers.items() if not is_secret_header(name, value)}
        # With `provider` and `base_url` together, the user says that the provider's usual key may go elsewhere.
        names_provider = all("provider" in own | table for table in own.get("endpoints") or [{}])
        if defaults.get("api_key_env") or (servers == [None] and not names_provider):
            inherited["api_key_env"] = NO_KEY
    if is_other_provider or has_own_url:
        inherited.pop("endpoints", None)
    return inherited


def _merge_checks(defaults: Mapping[str, Any], own: Mapping[str, Any]) -> Json:
    merged = dict(defaults)
    for name, value in own.items():
        are_tables = isinstance(value, Mapping) and isinstance(defaults.get(name), Mapping)
        merged[name] = _merge_checks(defaults[name], value) if are_tables else value
    return merged


def _join_conditions(*conditions: str) -> str:
    expressions = [condition.strip().removeprefix("{{").removesuffix("}}") for condition in conditions]
    return " and ".join(f"({expression})" for expression in expressions if expression)
