"""One sending of a request, and what came back. It is never changed afterwards.

Both records are stored in the journal as JSON arrays: add fields only at the end, with defaults.
"""

from typing import Any

from msgspec import Struct

from bulkgen.text import Json
from bulkgen.wire.reply import Usage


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
    # Only in format 1, which kept the results of the message's tool calls here.
    tool_results: dict[int, str] | None = None
    # None for a real sending. A record from an output stands for this many, which is 0 for a text alone or an edit.
    restored: int | None = None
    batch_id: str | None = None
    # When its row was first put into a batch, from which `due` runs.
    due_from: float | None = None
    # Only where the job lists endpoints. Elsewhere the provider is its run's.
    endpoint: str | None = None
    provider: str | None = None
    logprobs: list[Any] | None = None
    other_choices: list[Json] | None = None

    @property
    def tool_calls(self) -> list[Json] | None:
        return self.message.get("tool_calls") if self.message else None

    @property
    def was_sent(self) -> bool:
        return self.restored is None

    @property
    def sums_earlier(self) -> bool:
        return bool(self.restored)

    @property
    def sendings(self) -> int:
        return 1 if self.restored is None else self.restored

    @property
    def was_billed(self) -> bool:
        return self.error_code is None or bool(self.usage.total_tokens or self.usage.prompt_tokens)
