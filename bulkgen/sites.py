"""The places that a job sends to, as its settings describe them, and the secrets that open each."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from bulkgen.errors import JobError
from bulkgen.job.invocation import SECRET_HEADER
from bulkgen.job.settings import PROVIDER_SETTINGS, Job
from bulkgen.providers import Profile, profile_of

VARIABLE = re.compile(r"\$\{(\w+)\}")


class Site(NamedTuple):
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

    def takes(self, model: str, *, is_the_job_s: bool) -> bool:
        return is_the_job_s or self.model in (None, model)


class Access(NamedTuple):
    """A site, with what the environment gives it."""

    site: Site
    key: str | None
    headers: dict[str, str]
    secrets: list[str]

    @property
    def profile(self) -> Profile:
        return self.site.profile


def sites_of(job: Job) -> list[Site]:
    if not job.endpoints:
        return [Site(profile_of(job), headers=dict(job.headers))]
    named = {(each.get("provider") or "").lower() for each in job.endpoints}
    # With nothing at the top to say whom its settings are for, they are for the one provider that all name.
    top = (job.provider or "").lower() or (named.pop() if len(named) == 1 and not job.base_url else "")
    return [_listed_site(job, each, top) for each in job.endpoints]


def profile_for(job: Job) -> Profile:
    """That of its first endpoint."""
    return sites_of(job)[0].profile


def _listed_site(job: Job, given: Mapping[str, Any], top_provider: str) -> Site:
    is_other = given.get("provider", top_provider).lower() != top_provider
    own = {name: given[name] for name in ("provider", *PROVIDER_SETTINGS) if name in given}
    try:
        profile = profile_of(replace(job, **(dict.fromkeys(PROVIDER_SETTINGS) | own if is_other else own)))
    except JobError as error:
        raise JobError(f"Endpoint {given['name']}: {error}") from None
    headers = {**({} if is_other else job.headers), **given.get("headers", {})}
    limits = {name: given[name] for name in ("model", "rpm", "tpm", "concurrency", "standby") if name in given}
    return Site(profile, given["name"], headers, **limits)


def access_to(site: Site) -> Access:
    key = read_key(site.profile)
    headers = {name: VARIABLE.sub(lambda found: _variable(found[1]), value) for name, value in site.headers.items()}
    secrets = [_variable(name) for value in site.headers.values() for name in VARIABLE.findall(value)]
    secrets += [word for name, value in headers.items() if SECRET_HEADER.search(name) for word in value.split()[-1:]]
    return Access(site, key, headers, [*filter(None, [key]), *secrets])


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
