"""Learns what a provider's batch queue has room for, which a provider reveals only by refusing a batch."""

from msgspec import structs

from bulkgen.providers.batch_refusals import find_token_limit, is_token_limit
from bulkgen.providers.prices import BYTES_PER_TOKEN
from bulkgen.providers.reply import CallFailure
from bulkgen.records import BatchQueueLimit, BatchQueueTokens, LastRun, SentBatch
from bulkgen.text import shorten

# No real limit is this low, so a smaller request is refused only because the queue is full.
MIN_SUSPECTED_TOKENS = 200


class TokenLimit:
    """Tells a request that is above the queue's limit on tokens from a queue that other jobs have filled.

    Both get the same refusal. So a request that is refused alone is only suspected at first, and rows as large go last.
    It is too large if the refusal states a lower limit, or if it is refused again by a queue that has accepted only
    smaller batches.
    """

    def __init__(self, saved: BatchQueueTokens) -> None:
        self.known = structs.replace(saved)
        # For each model, this is the smallest request that was too large in this run, and the provider's words.
        self._too_large: dict[str, tuple[int, str]] = {}

    def is_suspected(self, tokens: int) -> bool:
        return 0 < self.known.suspected <= tokens

    def explain_too_large(self, model: str, tokens: int) -> str | None:
        """Return why a request can never enter the queue, or None if it may."""
        if model not in self._too_large:
            return None
        smallest, message = self._too_large[model]
        if tokens < smallest:
            return None
        return f"Its prompt is about {tokens:,} tokens, more than the provider's batch queue holds. ({message})"

    def record_accepted(self, batch: SentBatch) -> None:
        self.known.accepted = max(self.known.accepted, batch.prompt_tokens)
        if self.is_suspected(batch.prompt_tokens):
            self.known.suspected = 0

    def record_refused(self, batch: SentBatch, failure: CallFailure, *, has_open_batches: bool) -> bool:
        """Take note of a batch that the queue had no room for. Return whether its only request is too large."""
        tokens = batch.prompt_tokens
        limit = find_token_limit(failure)
        if limit and tokens > limit:
            self.known.suspected = limit + 1
            is_too_large = batch.requests == 1
        elif batch.requests == 1 and not has_open_batches and _may_exceed_limit(tokens, failure):
            is_too_large = self.is_suspected(tokens) and 0 < self.known.accepted < tokens
            if not is_too_large:
                self.known.suspected = tokens
        else:
            return False
        if is_too_large and not self.explain_too_large(batch.model, tokens):
            self._too_large[batch.model] = (tokens, shorten(failure.message, 200))
        return is_too_large


class QueueCapacity:
    """Estimates how many rows the next batch may have.

    unlimited   No batch has been refused, so all rows are submitted at once.
    limited     One batch is submitted at a time, and each accepted batch lets the next be twice as large.
    full        A batch was just refused. The next waits for an open batch to end. If none is open, its size is halved.
    """

    def __init__(self, max_rows: int, last_run: LastRun) -> None:
        saved = last_run.batch_queue_limit
        self.token_limit = TokenLimit(last_run.batch_queue_tokens)
        self._max_rows = max_rows
        self.rows_per_batch = min(max_rows, saved.rows) if saved else max_rows
        # When rows first had to wait for the provider's queue, or None while its capacity is unlimited.
        self.waiting_since = saved.waiting_since if saved else None
        self.is_full = False
        self._last_accepted_rows = 0

    @property
    def is_limited(self) -> bool:
        return self.waiting_since is not None

    def record_accepted(self, batch: SentBatch) -> None:
        self.token_limit.record_accepted(batch)
        rows = batch.requests
        self._last_accepted_rows = rows
        if self.is_limited and rows >= self.rows_per_batch:
            self.rows_per_batch = min(self._max_rows, 2 * rows)

    def record_refused(self, batch: SentBatch, failure: CallFailure, now: float, *, has_open_batches: bool) -> None:
        rows = batch.requests
        if self.token_limit.record_refused(batch, failure, has_open_batches=has_open_batches):
            # That request explains the refusals so far, so the other rows need not go in small batches.
            self.waiting_since = None
            self.rows_per_batch = self._max_rows
            self.is_full = False
            return
        if rows == 1 and has_open_batches and self.token_limit.is_suspected(batch.prompt_tokens):
            return  # This says nothing about the room for other rows.
        self.waiting_since = self.waiting_since or now
        self.is_full = has_open_batches or rows == 1
        if has_open_batches:
            self.rows_per_batch = max(1, self._last_accepted_rows or rows)
        else:
            self.rows_per_batch = max(1, rows // 2)

    def record_excessive(self, rows: int) -> None:
        """Take note that no batch may have this many rows, however empty the queue is."""
        self._max_rows = min(self._max_rows, max(1, rows // 2))
        self.rows_per_batch = min(self.rows_per_batch, self._max_rows)

    def allow_retry(self) -> None:
        """Allow another submission, because the queue may have room by now."""
        self.is_full = False

    def save(self, last_run: LastRun, *, has_work_left: bool) -> None:
        """Store what the next run should start from. A limit on rows is kept only for the work that it applies to."""
        last_run.batch_queue_tokens = self.token_limit.known
        last_run.batch_queue_limit = None
        if has_work_left and self.waiting_since is not None:
            last_run.batch_queue_limit = BatchQueueLimit(self.rows_per_batch, self.waiting_since)


def _may_exceed_limit(estimated_tokens: int, failure: CallFailure) -> bool:
    """Return whether a request could be above the limit that a refusal is about. It has at most a token per byte."""
    if not is_token_limit(failure) or estimated_tokens < MIN_SUSPECTED_TOKENS:
        return False
    return estimated_tokens * BYTES_PER_TOKEN > (find_token_limit(failure) or 0)
