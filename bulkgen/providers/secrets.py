"""Redacts API keys and other secrets from what a provider sends back."""

from collections.abc import Iterable

import msgspec

from bulkgen.providers.reply import Reply
from bulkgen.text import encode_json

REDACTED = b"[key]"
# Redacting a shorter value, such as "none", would garble even an error message.
MIN_SECRET_LENGTH = 8
# No word is this long. A shorter key counts as a placeholder, such as "anything", unless it mixes letters and digits.
MIN_NON_WORD_LENGTH = 20


class Redactor:
    """Replaces secrets with a fixed label.

    A key that could be an ordinary word is redacted from errors but not from answers, where it is probably just a word.
    """

    def __init__(self, secrets: Iterable[str]) -> None:
        # The longest come first, in case one secret contains another.
        ordered = sorted((secret for secret in secrets if len(secret) >= MIN_SECRET_LENGTH), key=len, reverse=True)
        self._error_secrets = [_json_escape(secret) for secret in ordered]
        self._answer_secrets = [_json_escape(secret) for secret in ordered if not _could_be_a_word(secret)]

    def redact_error(self, body: bytes) -> bytes:
        return _redact(body, self._error_secrets)

    def redact_reply(self, reply: Reply) -> Reply:
        """Return the reply with secrets redacted from all its fields."""
        secrets = self._error_secrets if reply.failure and not reply.text else self._answer_secrets
        if not secrets:
            return reply
        encoded = encode_json(reply)
        redacted = _redact(encoded, secrets)
        return reply if redacted == encoded else msgspec.json.decode(redacted, type=Reply)


def _json_escape(secret: str) -> bytes:
    """Return the secret as it appears inside a JSON string."""
    return encode_json(secret)[1:-1]


def _could_be_a_word(secret: str) -> bool:
    mixes_letters_and_digits = any(map(str.isdigit, secret)) and any(map(str.isalpha, secret))
    return len(secret) < MIN_NON_WORD_LENGTH and not mixes_letters_and_digits


def _redact(data: bytes, secrets: list[bytes]) -> bytes:
    for secret in secrets:
        data = data.replace(secret, REDACTED)
    return data
