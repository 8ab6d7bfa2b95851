"""Polls the job's open batches, cancels those that are overdue, and collects those that have ended."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO

from bulkgen.io.chunks import chunk_by_size
from bulkgen.plan.prepare import CancelOptions
from bulkgen.providers.batch_api import CANCELLED, EXPIRED, MAX_TRANSFER_S, MISSING, BatchApiError, BatchInfo
from bulkgen.providers.reply import CallFailure, FailureKind, Reply
from bulkgen.records import BatchStage, SentBatch
from bulkgen.runtime import Clock, Stop
from bulkgen.send import stops
from bulkgen.send.batch.client import BatchClient
from bulkgen.send.batch.collector import JournalCollector
from bulkgen.send.retries import MAX_AMBIGUOUS_ERRORS
from bulkgen.state.batches import BatchAction, BatchStore, choose_batch_action, is_due

MAX_LINE_BYTES = 64 << 20
# Result files can appear after a batch ends, so one that reports answers and lists no file is polled this many times.
MAX_POLLS_FOR_FILES = 5
# A batch that was just created may take this long to appear in the provider's list.
LISTING_LAG_S = 3.0
FORGOTTEN = CallFailure(
    FailureKind.TRANSIENT, "interrupted", "Its batch was given up, since the provider did not know it."
)


class UnknownBatchError(Exception):
    """A batch cannot be looked for, because it was submitted with another address or key."""


@dataclass
class PollResult:
    """What one poll of all the open batches found."""

    stops: list[Stop] = field(default_factory=list)
    # The sizes of the batches that the provider's queue had room for, and of those that it had no room for.
    accepted_sizes: list[int] = field(default_factory=list)
    refused_sizes: list[int] = field(default_factory=list)
    # For each batch that ended, this says whether any of its lines was run.
    ended: list[bool] = field(default_factory=list)
    is_cancelling: bool = False


class BatchTracker:
    """Follows each batch from its creation until all its results are with the collector.

    A batch is cancelled once it is older than `due_s`. With `cancel`, every batch is cancelled.
    """

    def __init__(
        self,
        client: BatchClient,
        store: BatchStore,
        collector: JournalCollector,
        clock: Clock,
        *,
        due_s: float | None,
        cancel: CancelOptions | None,
    ) -> None:
        self._client = client
        self._store = store
        self._collector = collector
        self._clock = clock
        self._due_s = due_s
        self._cancel = cancel
        self._finder = BatchFinder(client, store, clock)
        self._polls_for_files: Counter[str] = Counter()

    @property
    def cancels_all(self) -> bool:
        return self._cancel is not None

    def open_batches(self) -> list[SentBatch]:
        return self._store.open_batches()

    async def poll(self) -> PollResult:
        """Poll every open batch. This may raise RetriesExhaustedError.

        Collecting can take a long time, so all the cancellations are sent first.
        """
        result = PollResult()
        ended = []
        for batch in self._store.open_batches():
            async with self._handle_errors(batch, result):
                remote = await self._poll_batch(batch, result)
                if remote is not None:
                    ended.append((batch, remote))
        for batch, remote in ended:
            async with self._handle_errors(batch, result):
                await self._collect(batch, remote, result)
        return result

    def save_status(self, batch: SentBatch, remote: BatchInfo) -> None:
        """Store what the provider has reported about a batch."""
        batch.id = remote.id
        batch.candidate_ids = []
        batch.status = remote.status
        batch.cleanup_routes = list(dict.fromkeys([*batch.cleanup_routes, *remote.cleanup_routes]))
        self._store.save(batch)

    async def release_lines(self, batch: SentBatch) -> None:
        """Close a batch that was never run, so that its remaining requests can be sent again."""
        for page in self._store.pages(batch.token):
            for line in page:
                self._collector.release_line(line)
            await self._collector.flush()
        self._mark_collected(batch)

    @asynccontextmanager
    async def _handle_errors(self, batch: SentBatch, result: PollResult) -> AsyncIterator[None]:
        """Turn an error about one batch into a stop, so that the other batches are still polled."""
        try:
            yield
        except (BatchApiError, UnknownBatchError) as error:
            if isinstance(error, BatchApiError) and error.status not in (404, 405, 410):
                result.stops.append(stops.for_batch_failure(error.failure, self._client.profile))
            elif self._cancel and self._cancel.forget:
                await self._fail_remaining_lines(batch, FORGOTTEN, maybe_billed=True)
                self._store.drop(batch.token)
            else:
                result.stops.append(stops.for_unknown_batch(batch, str(error)))

    async def _poll_batch(self, batch: SentBatch, result: PollResult) -> BatchInfo | None:
        """Poll one batch, and cancel it if necessary. Return the provider's status if it has ended."""
        if batch.id is None and not await self._finder.may_exist(batch):
            await self.release_lines(batch)
        if batch.id is None:  # The finder sets the id if it identifies the batch.
            return None

        protocol = self._client.connection(batch.api).protocol
        remote = await self._client.call_with_retries(partial(protocol.retrieve, batch.id))
        if remote.is_accepted and batch.status in ("submitting", "validating"):
            result.accepted_sizes.append(batch.requests)
        self.save_status(batch, remote)

        should_cancel = self._cancel is not None or is_due(batch.first_batched_at, self._due_s, self._clock.wall())
        action = choose_batch_action(
            has_ended=remote.has_ended, is_cancelling=remote.is_cancelling, is_unwanted=should_cancel
        )
        if action is BatchAction.COLLECT:
            return remote
        if action is BatchAction.CANCEL:
            try:
                await protocol.cancel(remote.id)
            except BatchApiError as error:
                # The batch may have ended just now. If it has not, the next poll cancels it again.
                if error.status in (401, 403):
                    raise
        result.is_cancelling |= should_cancel
        return None

    async def _collect(self, batch: SentBatch, remote: BatchInfo, result: PollResult) -> None:
        if remote.validation_errors and not remote.result_routes:
            await self._collect_invalid(batch, remote, result)
            return
        self._polls_for_files[batch.token] += 1
        if (
            remote.succeeded_count
            and not remote.result_routes
            and self._polls_for_files[batch.token] < MAX_POLLS_FOR_FILES
        ):
            return

        has_answers = bool(remote.result_routes if remote.succeeded_count is None else remote.succeeded_count)
        async with self._client.download(batch.api, remote.result_routes) as file:
            self._collector.begin_batch(batch, has_answers=has_answers)
            answered, any_was_run = await self._read_results(batch, file)
        failure = {"cancelled": CANCELLED, "expired": EXPIRED}.get(remote.status, MISSING)
        await self._fail_remaining_lines(batch, failure, maybe_billed=answered < (remote.succeeded_count or 0))
        self._mark_collected(batch)
        result.ended.append(any_was_run or failure is MISSING)

    async def _read_results(self, batch: SentBatch, file: BinaryIO) -> tuple[int, bool]:
        """Pass each result to the collector. Return how many lines were answered, and whether any was run."""
        connection = self._client.connection(batch.api)
        raw_lines = iter(partial(file.readline, MAX_LINE_BYTES), b"")
        results = filter(None, map(connection.protocol.decode_result, raw_lines))
        answered = 0
        any_was_run = False
        for chunk in chunk_by_size(results, lambda result: len(result[1].text or "")):
            # The dict drops repeated ids, which the store cannot detect until the chunk is committed.
            for custom_id, reply in dict(chunk).items():
                if reply.http_status == 200:
                    answered += 1
                if reply.http_status not in (None, 429):
                    any_was_run = True
                if line := self._store.get_line(batch.token, batch.parse_custom_id(custom_id) or 0):
                    redacted = connection.http.redactor.redact_reply(reply)
                    self._collector.add_result(batch, line, redacted, connection.endpoint)
            await self._collector.flush()
        return answered, any_was_run

    async def _collect_invalid(self, batch: SentBatch, remote: BatchInfo, result: PollResult) -> None:
        """Handle a batch that failed the provider's validation, so that none of it was run.

        The lines that the provider names are failed, and the others are sent again.
        """
        line_failures = {
            number: failure for number, failure in remote.validation_errors if number and number <= batch.requests
        }
        many_lines_all_failed = len(line_failures) == batch.requests and batch.requests >= MAX_AMBIGUOUS_ERRORS
        if any(failure.kind is FailureKind.THROTTLE for _, failure in remote.validation_errors):
            result.refused_sizes.append(batch.requests)
        elif not line_failures or many_lines_all_failed:
            _, first_failure = remote.validation_errors[0]
            result.stops.append(stops.for_batch_failure(first_failure, self._client.profile))
        else:
            endpoint = self._client.connection(batch.api).endpoint
            self._collector.begin_batch(batch, has_answers=False)
            for number, failure in line_failures.items():
                if line := self._store.get_line(batch.token, number):
                    reply = Reply(CallFailure(FailureKind.ROW_FAILURE, failure.code, failure.message), http_status=400)
                    self._collector.add_result(batch, line, reply, endpoint)
            await self._collector.flush()
        await self.release_lines(batch)

    async def _fail_remaining_lines(self, batch: SentBatch, failure: CallFailure, *, maybe_billed: bool) -> None:
        endpoint = self._client.connection(batch.api).endpoint
        for page in self._store.pages(batch.token):
            for line in page:
                self._collector.add_result(batch, line, Reply(failure, maybe_billed=maybe_billed), endpoint)
            await self._collector.flush()

    def _mark_collected(self, batch: SentBatch) -> None:
        batch.is_collected = True
        self._store.save(batch)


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
            raise UnknownBatchError("its create was not answered, and the address or the key has changed since")
        if batch.candidate_ids:
            batch.status = "unconfirmed"
        self._store.save(batch)
        return batch.stage in (BatchStage.UNCONFIRMED, BatchStage.OPEN)

    async def _search(self, batch: SentBatch) -> None:
        protocol = self._client.connection(batch.api).protocol
        found = await self._client.call_with_retries(
            partial(protocol.find, batch.token, batch.requests, batch.submitted_at)
        )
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
        remote = await self._client.call_with_retries(partial(protocol.retrieve, candidate_id))
        if not remote.has_ended:
            return None
        async with self._client.download(batch.api, remote.result_routes[:1], first_line_only=True) as file:
            first_result = protocol.decode_result(file.readline(MAX_LINE_BYTES))
        if first_result is None:
            return False
        custom_id, _ = first_result
        return batch.parse_custom_id(custom_id) is not None
