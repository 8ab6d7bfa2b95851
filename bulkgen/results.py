"""What a command reports: the fields of `--json`, and what the Python interface returns."""

from dataclasses import dataclass, field
from typing import Any

STATUSES = ("ok", "waiting", "failed", "pending", "skipped")
EXIT_FAILED_ROWS = 3


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Counts cover the whole output. Requests, tokens and cost cover this run, or for `status` all runs."""

    rows: int
    ok: int
    failed: int
    pending: int
    skipped: int
    stale: int
    errors: dict[str, int]
    error_examples: dict[str, dict[str, str]]
    output: str
    requests: int
    prompt_tokens: int
    completion_tokens: int
    cost_usd: float | None
    estimated_requests: int
    billing_sources: dict[str, int]
    models: dict[str, int]
    stopped: str | None = None
    stop_message: str | None = None
    exit_code: int = 0
    seconds: float | None = None
    pace: dict[str, float | str | None] = field(default_factory=dict)
    # Billed requests that `cost_usd` leaves out.
    unpriced_requests: int = 0
    # Rows whose text waits for an editor.
    waiting: int = 0
    # The open ones, each with its id, status, requests and submitted_at.
    batches: list[dict[str, str | int | None]] = field(default_factory=list)

    # Where the job lists them, each with its name, requests, cost_usd, unpriced_requests, and why it was retired.
    endpoints: list[dict[str, Any]] = field(default_factory=list)

    @property
    def row_counts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("rows", *STATUSES, "stale")}
