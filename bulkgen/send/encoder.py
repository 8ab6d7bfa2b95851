"""Gives a row the HTTP body for the endpoint that it is sent to."""

from msgspec import structs

from bulkgen.errors import RowError
from bulkgen.plan.prepare import PreparedJob
from bulkgen.prompts.attachments import measure_prompt
from bulkgen.providers.endpoints import EndpointConfig
from bulkgen.providers.prices import estimate_prompt_tokens
from bulkgen.providers.profiles import LIVE_ONLY_PARAMS
from bulkgen.providers.reply import CallFailure, FailureKind
from bulkgen.send.work_item import Payload, WorkItem
from bulkgen.send.workarounds import Workarounds, apply_workarounds, build_item_body
from bulkgen.text import encode_json


class RequestEncoder:
    """Encodes a row's request, once it is known which endpoint will receive it."""

    def __init__(self, job: PreparedJob, workarounds: Workarounds) -> None:
        self._job = job
        self._workarounds = workarounds
        self._tpm = job.config.rate_limits.tpm
        self._images = job.images if job.config.prompts.images else None

    def encode(
        self, item: WorkItem, endpoint: EndpointConfig, endpoint_index: int, reply_limit: int = 0
    ) -> CallFailure | None:
        """Set the item's payload. Return a failure if the row cannot be sent."""
        request = item.outgoing_request
        if endpoint.model:
            request = structs.replace(request, model=endpoint.model)
        if reply_limit:
            request = structs.replace(request, max_tokens=reply_limit)
        if self._images:
            try:
                request = structs.replace(request, messages=self._images.inline_files(request.messages))
            except RowError as error:
                return invalid_input(f"Row {item.id}: {error}.")

        workarounds = self._workarounds.select(item, endpoint_index, request.model)
        profile = apply_workarounds(endpoint.profile, workarounds) if workarounds else endpoint.profile
        fields = build_item_body(self._job, item, request, profile)
        if item.is_batched:
            for name in LIVE_ONLY_PARAMS[endpoint.profile.api]:
                fields.pop(name, None)
        body = encode_json(fields)
        text_bytes, images = measure_prompt(fields["messages"], len(body))
        default_max_tokens = 0 if request.max_tokens else fields.get("max_tokens", profile.default_max_tokens)
        item.payload = Payload(
            body,
            endpoint_index,
            request.model,
            text_bytes,
            images,
            default_max_tokens,
            reply_limit,
            workarounds,
            item.route,
        )

        if self._tpm and not item.is_batched:
            tokens = estimate_prompt_tokens(text_bytes, images)
            if tokens > self._tpm:
                return invalid_input(f"Its prompt is about {tokens:,} tokens, more than tpm allows.")
        return None


def invalid_input(message: str) -> CallFailure:
    """Return the failure for a row that cannot be sent.

    It is transient, because nothing was paid for and the cause may be fixed before the next run.
    """
    return CallFailure(FailureKind.TRANSIENT, "invalid_input", message)
