"""Tells another model from another spelling of the one that was asked for."""

import re
from functools import lru_cache

from bulkgen.providers import Profile
from bulkgen.wire.reply import Reply

VENDOR = re.compile(r"^.*/")
RELEASE = re.compile(r"[\s_:@-](latest|\d{4}[\d-]*)$")
# Between two digits a separator matters: S1.2 is not S12.
SEPARATOR = re.compile(r"(?<=\d)([\W_]+)(?=\d)|[\W_]+")


def fell_back(profile: Profile, requested: str, reply: Reply) -> bool:
    if reply.downgraded:
        return True
    if not (profile.known_models and reply.model) or requested in profile.known_models:
        return False
    return not _is_spelling_of(reply.model, requested)


@lru_cache(256)
def _is_spelling_of(served: str, requested: str) -> bool:
    return _plain(requested) in (_plain(served), _plain(RELEASE.sub("", served.casefold())))


def _plain(name: str) -> str:
    return SEPARATOR.sub(lambda found: "." if found[1] else "", VENDOR.sub("", name.casefold()))
