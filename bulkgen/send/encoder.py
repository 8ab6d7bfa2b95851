"""Gives a ticket the bytes to send, once it is known where they go."""

from functools import cache

from msgspec import structs

from bulkgen.endpoint.endpoint import Endpoint
from bulkgen.errors import RowError
from bulkgen.money.tokens import likely_prompt_tokens
from bulkgen.plan.brief import Brief
from bulkgen.prompts.request import measure
from bulkgen.send.ticket import Ticket
from bulkgen.text import encode_json
from bulkgen.wire.reply import Fault, FaultKind


class Encoder:
    def __init__(self, brief: Brief) -> None:
        self._tpm = brief.job.tpm
        self._images = brief.images if brief.job.images else None
        self._answer_format = cache(brief.answer_format)

    def encode(self, ticket: Ticket, endpoint: Endpoint) -> Fault | None:
        """Returns why the row cannot be sent, if it cannot."""
        request, profile = ticket.request, endpoint.profile
        if self._images:
            try:
                request = structs.replace(request, messages=self._images.inlined(request.messages))
            except RowError as error:
                return _unsendable(f"Row {ticket.id}: {error}.")
        later = ticket.talk.messages if ticket.talk else []
        if profile.needs_reasoning_back and "tools" in request.params:  # even an editor's text must have some
            later = [{"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in later]
        body = endpoint.dialect.encode(request, later, profile, self._answer_format(profile, "tools" in request.params))
        ticket.body = encode_json(body)
        ticket.size, ticket.images = measure(body) if b'"image_url"' in ticket.body else (len(ticket.body), 0)
        if self._tpm and (tokens := likely_prompt_tokens(ticket.size, ticket.images)) > self._tpm:
            return _unsendable(f"Its prompt is about {tokens:,} tokens, more than tpm allows.")
        return None


def _unsendable(problem: str) -> Fault:
    """Transient, since nothing was paid for, and the next run may find the cause mended."""
    return Fault(FaultKind.TRANSIENT, "invalid_input", problem)
