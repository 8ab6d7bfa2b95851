"""What came of sending one request, in terms that no provider owns."""

from enum import Enum
from typing import Any

from msgspec import Struct

from bulkgen.records import Json, Usage


class FaultKind(Enum):
    THROTTLE = "throttle"
    TRANSIENT = "transient"
    UNREACHABLE = "unreachable"
    ROW_FAILURE = "row_failure"
    JOB_FAILURE = "job_failure"


class Fault(Struct, frozen=True, gc=False):
    kind: FaultKind
    code: str
    message: str
    # For a job failure, why the run stops.
    stop: str | None = None
    # A job failure that this row alone could have caused, so that other rows must decide.
    may_be_the_row: bool = False
    # The provider asks not to be tried again now.
    ends_tries: bool = False


class RateLimitStatus(Struct, array_like=True, gc=False):
    """One family of a provider's limit headers."""

    limit: float | None
    remaining: float
    reset_s: float


class Reply(Struct, array_like=True, gc=False):
    """What came of sending one request."""

    fault: Fault | None = None
    http_status: int | None = None
    request_id: str | None = None
    completion_id: str | None = None
    model: str | None = None
    billing_source: str | None = None
    text: str | None = None
    reasoning: str | None = None
    finish_reason: str | None = None
    # The assistant's message as it came, kept only when it calls tools.
    message: Json | None = None
    usage: Usage | None = None
    maybe_billed: bool = False
    downgraded: bool = False
    latency_s: float = 0.0
    retry_after_s: float | None = None
    requests_left: RateLimitStatus | None = None
    tokens_left: RateLimitStatus | None = None
    service_tier: str | None = None
    logprobs: list[Any] | None = None
    # Those after the first, where more were asked for.
    other_choices: list[Json] | None = None


# The key under which a message keeps its content as Messages gave it, to be sent back unchanged.
BLOCKS = "content_blocks"
