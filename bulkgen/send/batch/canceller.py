"""Cancels batches, and tells the user when the provider refuses, because such a batch goes on costing money."""

from collections import Counter
from functools import partial

from bulkgen.providers.batch_api import BatchApiError, BatchInfo
from bulkgen.providers.reply import CallFailure
from bulkgen.records import SentBatch
from bulkgen.send import stops
from bulkgen.send.batch.client import BatchClient

# A refusal can depend on the batch's state, so the run waits for a cancellation until it has had this many.
MAX_REFUSALS = 5
# Failures that are likely to pass are reported once there have been this many.
TRANSIENT_FAILURES_BEFORE_WARNING = 3


class BatchCanceller:
    """Sends one cancel call for a batch in each poll, until the batch's status shows that it has worked."""

    def __init__(self, client: BatchClient) -> None:
        self._client = client
        # These identify a batch by its token.
        self._failure_counts: Counter[str] = Counter()
        self._last_failures: dict[str, CallFailure] = {}
        self._reported: set[str] = set()

    async def cancel(self, batch: SentBatch, remote: BatchInfo) -> bool:
        """Ask the provider to cancel the batch, and return whether it is still worth waiting for it to end."""
        protocol = self._client.connection(batch.api).protocol
        try:
            await protocol.cancel(remote.id)
        except BatchApiError as error:
            if error.status == 401:
                raise
            # The batch may have ended since it was polled.
            remote = await self._client.look_up(partial(protocol.retrieve, remote.id))
            if not (remote.has_ended or remote.is_cancelling or remote.is_finalizing):
                return self._record_failure(batch, error)
        self.clear(batch)
        return True

    def clear(self, batch: SentBatch) -> None:
        """Forget the failures for a batch that no longer needs to be cancelled."""
        self._failure_counts.pop(batch.token, None)
        self._last_failures.pop(batch.token, None)

    def describe_failure(self, batches: list[SentBatch]) -> str | None:
        """Explain why one of these batches could not be cancelled, or return None if there is no such batch."""
        for batch in batches:
            if failure := self._last_failures.get(batch.token):
                return stops.describe_refused_cancel(batch, failure)
        return None

    def _record_failure(self, batch: SentBatch, error: BatchApiError) -> bool:
        """Warn once for each batch, and return whether a later call is likely to work."""
        self._failure_counts[batch.token] += 1
        self._last_failures[batch.token] = error.failure
        failures = self._failure_counts[batch.token]
        is_transient = error.status == 404 or (error.is_retryable and error.status != 409)
        if batch.token not in self._reported and (not is_transient or failures >= TRANSIENT_FAILURES_BEFORE_WARNING):
            self._reported.add(batch.token)
            self._client.observer.warn(stops.describe_refused_cancel(batch, error.failure))
        return is_transient or failures < MAX_REFUSALS
