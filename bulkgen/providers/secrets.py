"""Redacts API keys and other secrets from what a provider sends back."""

import msgspec
from msgspec import structs

from bulkgen.config.secrets import REDACTED, Secrets, TextRedactor
from bulkgen.providers.reply import Reply
from bulkgen.text import encode_json


class Redactor:
    """Applies a `TextRedactor` to the bodies of errors and to whole replies."""

    def __init__(self, secrets: Secrets) -> None:
        self._text_redactor = TextRedactor(secrets)
        self._error_spellings = [spelling.encode() for spelling in self._text_redactor.error_spellings]
        self._known_spellings = [spelling.encode() for spelling in TextRedactor(Secrets(secrets.known)).error_spellings]
        # A reply is searched as JSON, which is quicker than visiting each of its fields.
        self._reply_spellings = [encode_json(spelling)[1:-1] for spelling in self._text_redactor.content_spellings]

    def redact_error(self, body: bytes) -> bytes:
        return _redact(body, self._error_spellings)

    def redact_document(self, body: bytes) -> bytes:
        """Redact a successful response of the batch API. Its ids may repeat a part of the address, and must survive."""
        return _redact(body, self._known_spellings)

    def redact_reply(self, reply: Reply) -> Reply:
        """Return the reply with secrets redacted from all its fields."""
        if failure := reply.failure:
            message = self._text_redactor.redact_error(failure.message)
            code = self._text_redactor.redact_error(failure.code)
            if (message, code) != (failure.message, failure.code):
                reply = structs.replace(reply, failure=structs.replace(failure, message=message, code=code))
        if not self._reply_spellings:
            return reply
        encoded = encode_json(reply)
        redacted = _redact(encoded, self._reply_spellings)
        return reply if redacted == encoded else msgspec.json.decode(redacted, type=Reply)


def _redact(data: bytes, spellings: list[bytes]) -> bytes:
    for spelling in spellings:
        data = data.replace(spelling, REDACTED.encode())
    return data
