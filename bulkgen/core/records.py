"""The plain values that pass between rooms.

`Attempt` and `Talk` are stored in the journal as JSON arrays: add fields only at the end, with defaults.
"""

from enum import Enum
from typing import Any

from msgspec import Struct

Json = dict[str, Any]


class Kind(Enum):
    THROTTLE = "throttle"
    TRANSIENT = "transient"
    UNREACHABLE = "unreachable"
    ROW_FAILURE = "row_failure"
    JOB_FAILURE = "job_failure"


class Fault(Struct, frozen=True, gc=False):
    kind: Kind
    code: str
    message: str
    stop: str | None = None


class Usage(Struct, array_like=True, omit_defaults=True, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None


class Allowance(Struct, array_like=True, gc=False):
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
    requests_left: Allowance | None = None
    tokens_left: Allowance | None = None


class Talk(Struct, array_like=True):
    """What was said after the row's own request, up to the reply that holds this."""

    messages: list[Json] = []
    turns: int = 0
    repairs: int = 0


class Attempt(Struct, array_like=True, omit_defaults=True, gc=False):
    """One line of the ledger, with what was answered."""

    number: int
    run: int
    row_id: str
    started_at: float
    model_requested: str | None
    usage: Usage
    error_code: str | None = None
    usage_estimated: bool = False
    cost_source: str | None = None
    # What a budget must assume where the provider did not say.
    held_usd: float = 0.0
    held_tokens: int = 0
    latency_ms: int | None = None
    http_status: int | None = None
    request_id: str | None = None
    completion_id: str | None = None
    model: str | None = None
    billing_source: str | None = None
    finish_reason: str | None = None
    text: str | None = None
    reasoning: str | None = None
    message: Json | None = None
    error_message: str | None = None
    talk: Talk | None = None
    # Results of the message's tool calls, by their place in it.
    tool_results: dict[int, str] | None = None
    # Set on a record restored from an output, which stands for this many earlier attempts.
    restored: int | None = None

    @property
    def tool_calls(self) -> list[Json] | None:
        return self.message.get("tool_calls") if self.message else None
