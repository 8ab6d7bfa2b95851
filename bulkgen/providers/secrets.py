"""Blots keys out of what a provider sends back."""

from collections.abc import Iterable

import msgspec

from bulkgen.providers.reply import Reply
from bulkgen.text import encode_json

BLOT = b"[key]"
# Blotting out a shorter one, such as "none", would spoil even an error's message.
SHORTEST_SECRET = 8
# No word is this long. A shorter key counts as a placeholder, such as "anything", unless it mixes letters and digits.
SURELY_SECRET = 20


class Secrets:
    def __init__(self, secrets: Iterable[str]) -> None:
        longest_first = sorted((each for each in secrets if len(each) >= SHORTEST_SECRET), key=len, reverse=True)
        self._in_errors = [encode_json(each)[1:-1] for each in longest_first]
        self._in_answers = [encode_json(each)[1:-1] for each in longest_first if not _may_be_a_word(each)]

    def out_of_error(self, body: bytes) -> bytes:
        return _blotted(body, self._in_errors)

    def out_of_reply(self, reply: Reply) -> Reply:
        if secrets := self._in_errors if reply.fault and not reply.text else self._in_answers:
            encoded = encode_json(reply)
            if (clean := _blotted(encoded, secrets)) != encoded:
                return msgspec.json.decode(clean, type=Reply)
        return reply


def _may_be_a_word(key: str) -> bool:
    return len(key) < SURELY_SECRET and not (any(map(str.isdigit, key)) and any(map(str.isalpha, key)))


def _blotted(data: bytes, secrets: list[bytes]) -> bytes:
    for secret in secrets:
        data = data.replace(secret, BLOT)
    return data
