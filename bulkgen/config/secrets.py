"""Finds the secrets in a job's settings and its environment, and keeps them from going astray."""

import os
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, unquote_plus, unquote_to_bytes, urlsplit

from bulkgen.config.settings import KEY_SETTINGS, PROVIDER_SETTINGS, ConnectionConfig, KeyFile
from bulkgen.config.variables import list_names, require_expanded, try_expand
from bulkgen.errors import BulkgenError, JobError
from bulkgen.text import encode_json, fix_surrogates

REDACTED = "[key]"
# With this value of `api_key_env`, no key is sent, not even the provider's usual one.
NO_KEY = ""
# Redacting a shorter value, such as "none", would garble even an error message.
MIN_SECRET_LENGTH = 8
# No word is this long. A shorter key counts as a placeholder, such as "anything", unless it mixes letters and digits.
MIN_NON_WORD_LENGTH = 20
MAX_KEY_FILE_BYTES = 16 << 10

SECRET_HEADER = re.compile(r"auth|key|token|secret|cookie", re.I)
SECRET_PARAMETER = re.compile(r"auth|key|token|secret|pass|sig|code", re.I)
# A variable such as SORT_KEY has this kind of name too.
KEY_VARIABLE = re.compile(r"(^|_|API)KEY$", re.I)
PASSWORD_VARIABLE = re.compile(r"(PASS(WORD|WD|PHRASE)|(^|_)(API)?(TOKEN|SECRET)|(SECRET|ACCESS|PRIVATE)_KEY)$", re.I)
PROXY_LOGIN = re.compile(r"[^/:\s]*:([^/]+)(?=@)")
# A generated token is a UUID, or has a long run of characters with no separator.
TOKEN_PATTERN = re.compile(r"[A-Za-z0-9]{16}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
# In an address, what follows one of these is a name that users need to see in errors.
PUBLIC_URL_PARTS = ("deployments", "models", "api-version")


class Secrets(NamedTuple):
    """The values to keep out of files and messages."""

    known: tuple[str, ...] = ()
    # These may be ordinary names, so they are removed only from errors, where a wrong guess does no harm.
    suspected: tuple[str, ...] = ()
    # A person may have chosen these, so they are removed from content too, even if they are short and have no digit.
    passwords: tuple[str, ...] = ()

    def plus(self, other: "Secrets") -> "Secrets":
        return Secrets(self.known + other.known, self.suspected + other.suspected, self.passwords + other.passwords)


class TextRedactor:
    """Replaces secrets with a fixed label, also where they are escaped for JSON or for a URL.

    A key that could be an ordinary word is redacted from errors but not from content, where it is probably just a word.
    """

    def __init__(self, secrets: Secrets) -> None:
        self.error_spellings = _list_spellings([*secrets.known, *secrets.suspected, *secrets.passwords])
        keys = [secret for secret in secrets.known if not _could_be_a_word(secret)]
        passwords = [secret for secret in secrets.passwords if not _is_word_or_number(secret)]
        self.content_spellings = _list_spellings([*keys, *passwords])

    def redact_error(self, text: str) -> str:
        return _replace_all(text, self.error_spellings)

    def redact_content(self, text: str) -> str:
        return _replace_all(text, self.content_spellings)

    def redact_exception(self, error: BulkgenError) -> None:
        """Remove any secret from the error's message.

        The user's exception that held the secret is dropped too, because a traceback would print it.
        """
        message = self.redact_error(str(error))
        if message != str(error):
            error.args = (message,)
            error.__cause__ = None
            error.__suppress_context__ = True


@contextmanager
def redact_errors(connection: ConnectionConfig) -> Iterator[None]:
    """Remove the job's secrets from the message of an error that the block raises."""
    try:
        yield
    except BulkgenError as error:
        TextRedactor(find_job_secrets(connection)).redact_exception(error)
        raise


def find_job_secrets(connection: ConnectionConfig) -> Secrets:
    """Return the secrets that the job's own code could come across.

    These are the secrets of every step, endpoint, route and webhook, and the variables that are named like one, since
    a tool often has a key of its own. A variable that is not set is no error here.
    """
    secrets = _find_environment_secrets().plus(find_proxy_secrets())
    for url in map(try_expand, connection.notify.values()):
        secrets = secrets.plus(Secrets((url.strip(),))).plus(find_url_secrets(url))
    for table in _iter_addresses(connection):
        key = _find_key(table.get("api_key_env"))
        headers = table.get("headers")
        secrets = secrets.plus(Secrets((key,))).plus(find_url_secrets(str(table.get("base_url") or "")))
        if isinstance(headers, Mapping):
            secrets = secrets.plus(find_header_secrets(headers))
    return secrets


def read_key_file(file: KeyFile) -> str:
    """Return the key in a file, without the white space around it. Raise JobError if there is none."""
    require_expanded(file.path)
    path = Path(file.path)
    try:
        # A pipe cannot be used, because the key is read again wherever it must be redacted.
        if not path.is_file():
            name = "api_key_file" if _is_token(path.name) else file
            raise JobError(f"{name} is not a file. Set api_key_file to the path of a file that holds the key.")
        if path.stat().st_size > MAX_KEY_FILE_BYTES:
            raise JobError(f"{file} is too large to be a key. Check api_key_file.")
        key = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise JobError(f"The key in {file} cannot be read: {error.strerror}.") from None
    if not key:
        raise JobError(f"{file} is empty. Put your key in it.")
    return key


def find_header_secrets(headers: Mapping[str, str]) -> Secrets:
    """Return the values of the variables that these headers use, and of the headers that are named like a secret."""
    known = []
    for name, template in headers.items():
        known += [os.environ.get(variable, "").strip() for variable in list_names(template)]
        if SECRET_HEADER.search(name):
            known += try_expand(template).split()[-1:]  # This leaves out a scheme such as "Bearer".
    return Secrets(tuple(known))


def find_url_secrets(url: str) -> Secrets:
    """Return the parts of an address that could be secrets. Gateways take one in the query or in the path."""
    known: list[str] = []
    suspected: list[str] = []
    with suppress(ValueError):  # An invalid address is reported elsewhere.
        parts = urlsplit(url.strip())
        for before, segment in pairwise(parts.path.split("/")):
            if before not in PUBLIC_URL_PARTS and (_is_token(segment) or not _could_be_a_word(segment)):
                (known if _is_token(segment) else suspected).extend([segment, unquote(segment)])
        for parameter in parts.query.split("&"):
            name, _, value = parameter.partition("=")
            value = value or name
            if name not in PUBLIC_URL_PARTS:
                is_known = SECRET_PARAMETER.search(name) or _is_token(value)
                (known if is_known else suspected).extend([value, unquote(value), unquote_plus(value)])
    return Secrets(tuple(known), tuple(suspected))


def find_proxy_secrets() -> Secrets:
    """Return the passwords of the environment's proxies, also as a Proxy-Authorization header encodes them."""
    known: list[str] = []
    for name, value in os.environ.items():
        if name.lower().endswith("_proxy") and (match := PROXY_LOGIN.search(value)):
            login = b64encode(unquote_to_bytes(fix_surrogates(match[0]))).decode()
            known += [match[1], unquote(match[1]), login]
    return Secrets(tuple(known))


def inherit_key_variable(settings: Mapping[str, Any], new_url: object) -> Any:
    """Return the `api_key_env` or `api_key_file` that still holds when another address replaces those given here.

    A key that is named beside an address is for that server alone. Another server gets no key, since the provider's
    usual one is not meant for it either. `new_url` is None for the provider's own address.
    """
    variable = _key_source(settings)
    tables = _list_endpoint_tables(settings)
    provider = str(settings.get("provider") or "").lower()
    tables = [table for table in tables if not provider or str(table.get("provider", provider)).lower() == provider]
    job_url = settings.get("base_url")
    urls = [table.get("base_url") or job_url for table in tables if _key_source(table, variable) == variable]
    if variable is None or not (job_url or any(urls)):
        return variable
    if job_url or not all(urls):
        # The job has an address of its own, so an endpoint at another one gets the key only by naming it.
        named = [table for table in tables if _key_source(table) == variable]
        urls = [job_url, *(table.get("base_url") or job_url for table in named)]
    if any(is_same_server(url, new_url) for url in urls):
        return variable
    return None if new_url is None else NO_KEY


def adapt_route(route: Mapping[str, Any], settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return a route's table as it holds once the `provider` or `base_url` in `overrides` has moved the job.

    A route without a `base_url` has the job's address. If it names the provider that the job is leaving, it keeps that
    address. Otherwise it moves with the job, but without a key or headers that were meant for another server.
    """
    if route.get("base_url"):
        return dict(route)
    tables = _list_endpoint_tables(settings)
    addresses = [_overlay(settings, table) for table in tables] or [dict(settings)]
    named = str(route.get("provider") or "").lower()
    old = next((address for address in addresses if named in ("", _provider_name(address))), None)
    provider = _provider_name(overrides) or _provider_name(settings)
    if named and named != provider:
        if old is None or _provider_name(settings) not in ("", named):
            return dict(route)
        kept = {name: old[name] for name in (*PROVIDER_SETTINGS, "headers") if old.get(name) is not None}
        return _overlay(kept, route)
    is_same_provider = old is not None and _provider_name(old) == provider
    if (
        old
        and is_same_provider
        and is_same_server(old.get("base_url"), overrides.get("base_url", settings.get("base_url")))
    ):
        return dict(route)
    return {name: value for name, value in route.items() if name not in (*PROVIDER_SETTINGS, "headers")}


def is_secret_header(name: str, template: str) -> bool:
    return bool(SECRET_HEADER.search(name) or list_names(template))


def is_same_server(first_url: object, second_url: object) -> bool:
    """Return whether two addresses have the same scheme, host and port. None is the same only as None."""
    try:
        return _origin(str(first_url)) == _origin(str(second_url))
    except ValueError:
        return False


def _iter_addresses(connection: ConnectionConfig) -> Iterator[Mapping[str, Any]]:
    yield {"base_url": connection.base_url, "api_key_env": connection.api_key_env, "headers": connection.headers}
    yield from connection.endpoints
    yield from connection.routes.values()
    for other in connection.step_connections:
        yield from _iter_addresses(other)


def _find_key(source: object) -> str:
    """Return the key in a variable or a file, or "" if there is none."""
    if not isinstance(source, KeyFile):
        return os.environ.get(str(source), "").strip()
    try:
        return read_key_file(source)
    except JobError:
        return ""


def _list_endpoint_tables(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    endpoints = settings.get("endpoints")  # The options of a Python call have not been parsed yet.
    return [table for table in endpoints if isinstance(table, Mapping)] if isinstance(endpoints, Iterable) else []


def _key_source(table: Mapping[str, Any], default: object = None) -> Any:
    """Return where a table says that its key is. Only one that has not been parsed yet has `api_key_file`."""
    return table.get("api_key_file") or table.get("api_key_env", default)


def _overlay(inherited: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Return the inherited settings with a table's own. Either way of naming a key replaces the other."""
    replaced = () if _key_source(own) is None else KEY_SETTINGS
    return {name: value for name, value in inherited.items() if name not in replaced} | dict(own)


def _provider_name(settings: Mapping[str, Any]) -> str:
    return str(settings.get("provider") or "").lower()


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(try_expand(url).strip())  # The options of a Python call have not been expanded yet.
    return parts.scheme, parts.hostname or url, parts.port or (443 if parts.scheme == "https" else 80)


def _find_environment_secrets() -> Secrets:
    known: list[str] = []
    suspected: list[str] = []
    passwords: list[str] = []
    for name, value in os.environ.items():
        if PASSWORD_VARIABLE.search(name):
            passwords.append(value.strip())
        elif KEY_VARIABLE.search(name):
            is_known = name.endswith("API_KEY") or _is_token(value)
            (known if is_known else suspected).append(value.strip())
    return Secrets(tuple(known), tuple(suspected), tuple(passwords))


def _is_token(value: str) -> bool:
    return bool(TOKEN_PATTERN.search(value)) and not _could_be_a_word(value)


def _could_be_a_word(secret: str) -> bool:
    mixes_letters_and_digits = any(map(str.isdigit, secret)) and any(map(str.isalpha, secret))
    return len(secret) < MIN_NON_WORD_LENGTH and not mixes_letters_and_digits


def _is_word_or_number(secret: str) -> bool:
    return len(secret) < MIN_NON_WORD_LENGTH and (secret.isalpha() or secret.isdigit())


def _list_spellings(secrets: Iterable[str]) -> list[str]:
    """Return the ways in which these secrets may be written. The longest come first, in case one contains another."""
    spellings = set()
    for secret in map(fix_surrogates, secrets):
        if len(secret) >= MIN_SECRET_LENGTH:
            in_json = encode_json(secret)[1:-1].decode()
            spellings |= {secret, in_json, in_json.replace("/", "\\/"), quote(secret), quote(secret, safe="")}
    return sorted(spellings, key=lambda spelling: (-len(spelling), spelling))


def _replace_all(text: str, spellings: list[str]) -> str:
    for spelling in spellings:
        text = text.replace(spelling, REDACTED)
    return text
