"""Gives a ticket the bytes to send, once it is known where they go."""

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
        self._tpm, self._body_of = brief.job.tpm, brief.body_of
        self._images = brief.images if brief.job.images else None

    def encode(self, ticket: Ticket, endpoint: Endpoint) -> Fault | None:
        """Returns why the row cannot be sent, if it cannot."""
        request = ticket.request
        if model := endpoint.site.model:
            request = structs.replace(request, model=model)
        ticket.encoded_for, ticket.model = endpoint.place, request.model
        if self._images:
            try:
                request = structs.replace(request, messages=self._images.inlined(request.messages))
            except RowError as error:
                return unsendable(f"Row {ticket.id}: {error}.")
        body = self._body_of(request, ticket.talk.messages if ticket.talk else [], endpoint.profile)
        if ticket.is_batched:
            del body["stream"]
        ticket.body = encode_json(body)
        ticket.size, ticket.images = measure(body) if b'"image' in ticket.body else (len(ticket.body), 0)
        if (
            self._tpm
            and not ticket.is_batched
            and (tokens := likely_prompt_tokens(ticket.size, ticket.images)) > self._tpm
        ):
            return unsendable(f"Its prompt is about {tokens:,} tokens, more than tpm allows.")
        return None


def unsendable(problem: str) -> Fault:
    """Transient, since nothing was paid for, and the next run may find the cause mended."""
    return Fault(FaultKind.TRANSIENT, "invalid_input", problem)
