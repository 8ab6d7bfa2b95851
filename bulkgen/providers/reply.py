"""The provider-neutral result of one call to a model. A failed call is a value, not an exception."""

from enum import Enum
from typing import Any

from msgspec import Struct

from bulkgen.records import Json, Usage

# The key under which a message keeps the content blocks from Anthropic's Messages API, to send them back unchanged.
CONTENT_BLOCKS_KEY = "content_blocks"
# The key under which such a message keeps the id of the container in which the provider ran its tools.
CONTAINER_KEY = "container_id"


class FailureKind(Enum):
    """The category of a failure, which determines whether the request is retried."""

    # The provider is rate limiting the job.
    THROTTLE = "throttle"
    # The same request may succeed next time.
    TRANSIENT = "transient"
    # No connection was made, so nothing was billed.
    UNREACHABLE = "unreachable"
    # This request cannot succeed, but others can.
    ROW_FAILURE = "row_failure"
    # No request can succeed, for example because the key is wrong.
    JOB_FAILURE = "job_failure"


class CallFailure(Struct, frozen=True, gc=False):
    """A classified error, with the code and the message that users see."""

    kind: FailureKind
    code: str
    message: str
    # For a job failure, this is why the run stops, such as "auth" or "credit".
    stop_reason: str | None = None
    # Whether it looks like a job failure that this one row could have caused. The results of other rows will tell.
    is_ambiguous: bool = False
    # Whether the provider asked for the request not to be retried.
    forbids_retry: bool = False


class RateLimitStatus(Struct, array_like=True, gc=False):
    """The state of one rate limit, on requests or on tokens, as the response's headers report it."""

    limit: float | None
    remaining: float
    reset_s: float


class Reply(Struct, array_like=True, gc=False):
    """The result of one call. A failed call keeps any ids, text and usage that arrived before it failed."""

    failure: CallFailure | None = None
    http_status: int | None = None
    request_id: str | None = None
    completion_id: str | None = None
    model: str | None = None
    billing_source: str | None = None
    text: str | None = None
    reasoning: str | None = None
    finish_reason: str | None = None
    # The assistant's whole message is kept only when it calls tools, or when the provider has paused it.
    message: Json | None = None
    usage: Usage | None = None
    # Whether the call failed or was cut short, but the provider may charge for it.
    maybe_billed: bool = False
    # Whether a header says that the provider served a lesser model than the one requested.
    downgraded: bool = False
    latency_s: float = 0.0
    retry_after_s: float | None = None
    requests_left: RateLimitStatus | None = None
    tokens_left: RateLimitStatus | None = None
    # The provider reports these two as it served the request, which decides the price.
    service_tier: str | None = None
    speed: str | None = None
    logprobs: list[Any] | None = None
    # These are the choices after the first, when the request asked for several.
    other_choices: list[Json] | None = None
    # The number of web searches that the provider has reported.
    web_searches: int | None = None
    # Whether the provider ran tools of its own, in which case `text` is only what followed the last of them.
    used_provider_tools: bool = False
