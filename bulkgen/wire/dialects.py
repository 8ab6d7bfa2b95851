"""The dialects that a profile can name."""

from bulkgen.providers import Profile
from bulkgen.wire.chat import CHAT
from bulkgen.wire.dialect import Dialect

DIALECTS = {"chat": CHAT}


def dialect_of(profile: Profile) -> Dialect:
    return DIALECTS[profile.api]
