"""Reads a model's name: which version it has, and whether a reply names the model that was requested."""

import re
from functools import lru_cache

from bulkgen.providers.profiles import Profile
from bulkgen.providers.reply import Reply

# These patterns match the parts of a model's name that differ between spellings of the same model.
VENDOR_PREFIX_PATTERN = re.compile(r"^.*/")
RELEASE_SUFFIX_PATTERN = re.compile(r"[\s_:@-](latest|\d{4}[\d-]*)$")
# A separator between two digits is captured, because it matters: S1.2 is not S12.
SEPARATOR_PATTERN = re.compile(r"(?<=\d)([\W_]+)(?=\d)|[\W_]+")

# This matches the version in a name such as "gpt-5.6-sol". "gpt-35-turbo" is a spelling of 3.5, and has no match.
GPT_VERSION_PATTERN = re.compile(r"(?:ft:)?gpt-(?!35)(\d{1,3})(?:\.(\d{1,3}))?", re.I)
# Every model is at least this version, including one whose name has none.
ANY_VERSION = (0, 0)
# These models have no reasoning effort "none", so they take function tools only in OpenAI's Responses API.
ALWAYS_REASONING_MODELS = ("gpt-6-astra",)


@lru_cache(256)
def is_gpt_from(model: str, first_version: tuple[int, int] | None) -> bool:
    """Return whether the model is GPT of this version or a later one. No model is if the version is None."""
    if first_version is None:
        return False
    match = GPT_VERSION_PATTERN.match(model)
    version = (int(match[1]), int(match[2] or 0)) if match else ANY_VERSION
    return version >= first_version


def can_turn_off_reasoning(model: str) -> bool:
    return not model.startswith(ALWAYS_REASONING_MODELS)


def is_fallback(profile: Profile, requested: str, reply: Reply) -> bool:
    """Return whether a different model answered. Another spelling of the requested model's name does not count."""
    if reply.downgraded:
        return True
    if not profile.known_models or not reply.model or requested in profile.known_models:
        return False
    return not _is_same_model(reply.model, requested)


@lru_cache(256)
def _is_same_model(served: str, requested: str) -> bool:
    without_release = RELEASE_SUFFIX_PATTERN.sub("", served.casefold())
    return _normalize_model_name(requested) in (_normalize_model_name(served), _normalize_model_name(without_release))


def _normalize_model_name(name: str) -> str:
    """Remove the case, the vendor and the separators, but keep a dot between digits."""
    without_vendor = VENDOR_PREFIX_PATTERN.sub("", name.casefold())
    return SEPARATOR_PATTERN.sub(lambda match: "." if match[1] else "", without_vendor)
