"""Gives a ticket the bytes to send, once it is known where they go."""

from msgspec import structs

from bulkgen.errors import RowError
from bulkgen.plan.prepare import PreparedJob
from bulkgen.prompts.request import measure
from bulkgen.providers.prices import likely_prompt_tokens
from bulkgen.providers.reply import Fault, FaultKind
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.work_item import WorkItem
from bulkgen.text import encode_json


class Encoder:
    def __init__(self, prepared: PreparedJob) -> None:
        self._tpm, self._body_of = prepared.config.rate_limits.tpm, prepared.body_of
        self._images = prepared.images if prepared.config.prompts.images else None

    def encode(self, item: WorkItem, endpoint: Endpoint) -> Fault | None:
        """Returns why the row cannot be sent, if it cannot."""
        request = item.request
        if model := endpoint.config.model:
            request = structs.replace(request, model=model)
        item.encoded_for, item.model = endpoint.index, request.model
        if self._images:
            try:
                request = structs.replace(request, messages=self._images.inlined(request.messages))
            except RowError as error:
                return unsendable(f"Row {item.id}: {error}.")
        body = self._body_of(request, item.conversation.messages if item.conversation else [], endpoint.profile)
        if item.is_batched:
            del body["stream"]
        item.body = encode_json(body)
        item.size, item.images = measure(body) if b'"image' in item.body else (len(item.body), 0)
        if self._tpm and not item.is_batched and (tokens := likely_prompt_tokens(item.size, item.images)) > self._tpm:
            return unsendable(f"Its prompt is about {tokens:,} tokens, more than tpm allows.")
        return None


def unsendable(problem: str) -> Fault:
    """Transient, since nothing was paid for, and the next run may find the cause mended."""
    return Fault(FaultKind.TRANSIENT, "invalid_input", problem)
