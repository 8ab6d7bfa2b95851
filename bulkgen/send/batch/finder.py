"""Finds a batch whose create call was never answered."""

import asyncio
from functools import partial

from bulkgen.providers.batch_api import MAX_TRANSFER_S, BatchApiError
from bulkgen.records import BatchStage, SentBatch
from bulkgen.runtime import Clock
from bulkgen.send.batch.client import MAX_LINE_BYTES, BatchClient
from bulkgen.state.batches import BatchStore

# A batch that was just created may take this long to appear in the provider's list.
LISTING_LAG_S = 3.0


class UnknownBatchError(Exception):
    """A batch cannot be looked for, because it was submitted with another address or key."""


class BatchFinder:
    """Looks for a batch whose create call was never answered, because repeating the call could mean paying twice."""

    def __init__(self, client: BatchClient, store: BatchStore, clock: Clock) -> None:
        self._client = client
        self._store = store
        self._clock = clock

    async def may_exist(self, batch: SentBatch) -> bool:
        """Return whether the provider may have the batch, and store its id or the ids of the candidates.

        Raise UnknownBatchError if it is not found and was submitted to another account.
        """
        if batch.stage is BatchStage.UNCONFIRMED:
            await self._check_candidates(batch)
        if batch.stage is BatchStage.SUBMITTING:
            await self._search(batch)
        if batch.stage is BatchStage.SUBMITTING and self._clock.wall() < batch.submitted_at + MAX_TRANSFER_S:
            await asyncio.sleep(LISTING_LAG_S)
            await self._search(batch)
        if batch.stage is BatchStage.SUBMITTING and batch.account != self._client.account_hash:
            raise UnknownBatchError(
                "the provider never confirmed that it was created, and the address or the key has changed since"
            )
        if batch.candidate_ids:
            batch.status = "unconfirmed"
        self._store.save(batch)
        return batch.stage in (BatchStage.UNCONFIRMED, BatchStage.OPEN)

    async def _search(self, batch: SentBatch) -> None:
        protocol = self._client.connection(batch.api).protocol
        found = await self._client.look_up(partial(protocol.find, batch.token, batch.requests, batch.submitted_at))
        known_ids = {other.id for other in self._store.all()}
        batch.id = found.id
        batch.candidate_ids = [candidate_id for candidate_id in found.candidates if candidate_id not in known_ids]
        await self._check_candidates(batch)

    async def _check_candidates(self, batch: SentBatch) -> None:
        """Adopt the candidate that turns out to be this batch, and drop those that turn out not to be."""
        for candidate_id in list(batch.candidate_ids):
            try:
                matches = await self._matches(batch, candidate_id)
            except BatchApiError as error:
                if error.status != 404 or batch.account != self._client.account_hash:
                    raise
                matches = False  # Whoever owned that batch has deleted it.
            if matches:
                batch.id = candidate_id
                batch.candidate_ids = []
                return
            if matches is not None:
                batch.candidate_ids.remove(candidate_id)

    async def _matches(self, batch: SentBatch, candidate_id: str) -> bool | None:
        """Return whether the candidate's first result has one of this batch's custom ids, or None if it is running."""
        protocol = self._client.connection(batch.api).protocol
        remote = await self._client.look_up(partial(protocol.retrieve, candidate_id))
        if not remote.has_ended:
            return None
        async with self._client.download(batch.api, remote, first_line_only=True) as file:
            first_result = protocol.decode_result(file.readline(MAX_LINE_BYTES))
        if first_result is None:
            return False
        custom_id, _ = first_result
        return batch.parse_custom_id(custom_id) is not None
