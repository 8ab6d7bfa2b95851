"""The proxy that the usual variables name. aiohttp's `trust_env` would also read .netrc, which clashes with our key."""

import ipaddress
import os
from contextlib import suppress
from urllib.parse import urlsplit

from bulkgen.errors import JobError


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
