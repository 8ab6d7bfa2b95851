"""The dialects that a profile can name."""

from bulkgen.providers import Profile
from bulkgen.wire.chat import CHAT
from bulkgen.wire.dialect import Dialect
from bulkgen.wire.messages import MESSAGES

DIALECTS = {"chat": CHAT, "messages": MESSAGES}


def dialect_of(profile: Profile) -> Dialect:
    return DIALECTS[profile.api]
