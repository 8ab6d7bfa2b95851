"""Polls the job's open batches, cancels those that are overdue, and collects those that have ended."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO

from bulkgen.io.chunks import chunk_by_size
from bulkgen.plan.prepare import CancelOptions
from bulkgen.providers.batch_api import CANCELLED, EXPIRED, MISSING, BatchApiError, BatchInfo
from bulkgen.providers.batch_refusals import BatchRefusal, classify_refusal
from bulkgen.providers.reply import CallFailure, FailureKind, Reply
from bulkgen.records import SentBatch
from bulkgen.runtime import Clock, Stop
from bulkgen.send import stops
from bulkgen.send.ambiguous_errors import MAX_AMBIGUOUS_ERRORS
from bulkgen.send.batch.canceller import BatchCanceller
from bulkgen.send.batch.client import MAX_LINE_BYTES, BatchClient
from bulkgen.send.batch.collector import JournalCollector
from bulkgen.send.batch.finder import BatchFinder, UnknownBatchError
from bulkgen.state.batches import BatchAction, BatchStore, choose_batch_action, is_due

# Result files can appear after a batch ends. One that should have answers and lists no file of them is polled this many
# times, and for at least this long, before its requests are sent again.
MAX_POLLS_FOR_FILES = 5
MIN_WAIT_FOR_FILES_S = 15.0
# A batch can fail because the provider did not know its upload yet. A run submits such rows again this many times.
MAX_BATCHES_WITHOUT_FILE = 3
FORGOTTEN = CallFailure(
    FailureKind.TRANSIENT, "interrupted", "Its batch was given up, since the provider did not know it."
)


@dataclass
class PollResult:
    """What one poll of all the open batches found."""

    stops: list[Stop] = field(default_factory=list)
    # The batches that the provider's queue had room for, and those that it had no room for, with their refusals.
    accepted: list[SentBatch] = field(default_factory=list)
    refused: list[tuple[SentBatch, CallFailure]] = field(default_factory=list)
    # The sizes of the batches that had more requests than any batch may have.
    excessive_sizes: list[int] = field(default_factory=list)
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
        self._canceller = BatchCanceller(client)
        self._polls_for_files: Counter[str] = Counter()
        self._waiting_for_files_since: dict[str, float] = {}
        self._batches_without_file = 0

    @property
    def cancels_all(self) -> bool:
        return self._cancel is not None

    def open_batches(self) -> list[SentBatch]:
        return self._store.open_batches()

    def refused_cancel_stop(self) -> Stop | None:
        """Return a stop if a batch is still open because the provider would not cancel it."""
        description = self._canceller.describe_failure(self.open_batches())
        return stops.for_refused_cancel(description, was_requested=self.cancels_all) if description else None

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
            for lines in page:
                self._collector.release_line(batch, lines)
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
        remote = await self._client.look_up(partial(protocol.retrieve, batch.id))
        if remote.is_accepted and batch.status in ("submitting", "validating"):
            result.accepted.append(batch)
        self.save_status(batch, remote)

        should_cancel = self._cancel is not None or is_due(batch.first_batched_at, self._due_s, self._clock.wall())
        action = choose_batch_action(
            has_ended=remote.has_ended, is_cancelling=remote.is_cancelling, is_unwanted=should_cancel
        )
        if action is BatchAction.CANCEL:
            if await self._canceller.cancel(batch, remote):
                result.is_cancelling = True
            return None
        self._canceller.clear(batch)
        if action is BatchAction.COLLECT:
            return remote
        result.is_cancelling = result.is_cancelling or should_cancel
        return None

    def _should_wait_for_files(self, batch: SentBatch, remote: BatchInfo) -> bool:
        if remote.succeeded_count is None:
            may_have_answers = remote.status == "completed" and not remote.errors_route
        else:
            may_have_answers = remote.succeeded_count > 0
        if remote.results_route or not may_have_answers:
            return False
        now = self._clock.monotonic()
        self._polls_for_files[batch.token] += 1
        waited_s = now - self._waiting_for_files_since.setdefault(batch.token, now)
        return self._polls_for_files[batch.token] < MAX_POLLS_FOR_FILES or waited_s < MIN_WAIT_FOR_FILES_S

    async def _collect(self, batch: SentBatch, remote: BatchInfo, result: PollResult) -> None:
        if self._should_wait_for_files(batch, remote):
            return
        async with self._client.download(batch.api, remote) as file:
            # Azure leaves empty files and may give no counts, so only the results themselves show what was run.
            if remote.validation_errors and not any(self._iter_results(batch, file)):
                await self._collect_invalid(batch, remote, result)
                return
            has_answers = bool(remote.succeeded_count)
            if remote.succeeded_count is None:
                has_answers = any(reply.http_status == 200 for _, reply in self._iter_results(batch, file))
            self._collector.begin_batch(batch, has_answers=has_answers)
            answered, any_was_run = await self._read_results(batch, file)
        failure = {"cancelled": CANCELLED, "expired": EXPIRED}.get(remote.status, MISSING)
        await self._fail_remaining_lines(batch, failure, maybe_billed=answered < (remote.succeeded_count or 0))
        self._mark_collected(batch)
        result.ended.append(any_was_run or failure is MISSING)

    def _iter_results(self, batch: SentBatch, file: BinaryIO) -> Iterator[tuple[str, Reply]]:
        """Return the custom id and the reply of each result, from the start of the file."""
        file.seek(0)
        raw_lines = iter(partial(file.readline, MAX_LINE_BYTES), b"")
        return filter(None, map(self._client.connection(batch.api).protocol.decode_result, raw_lines))

    async def _read_results(self, batch: SentBatch, file: BinaryIO) -> tuple[int, bool]:
        """Pass each result to the collector. Return how many lines were answered, and whether any was run."""
        connection = self._client.connection(batch.api)
        answered = 0
        any_was_run = False
        for chunk in chunk_by_size(self._iter_results(batch, file), lambda result: len(result[1].text or "")):
            # The dict drops repeated ids, which the store cannot detect until the chunk is committed.
            for custom_id, reply in dict(chunk).items():
                if reply.http_status == 200:
                    answered += 1
                if reply.http_status not in (None, 429):
                    any_was_run = True
                if lines := self._store.get_records(batch.token, batch.parse_custom_id(custom_id) or 0):
                    redacted = connection.http.redactor.redact_reply(reply)
                    self._collector.add_result(batch, lines, redacted, connection.endpoint)
                if self._collector.is_saturated:
                    await self._collector.flush()
            await self._collector.flush()
        return answered, any_was_run

    async def _collect_invalid(self, batch: SentBatch, remote: BatchInfo, result: PollResult) -> None:
        """Handle a batch that failed the provider's validation, so that none of it was run.

        The lines that the provider names are failed, and the others are sent again.
        """
        line_failures = {
            number: failure for number, failure in remote.validation_errors if number and number <= batch.requests
        }
        refusals = {classify_refusal(failure): failure for number, failure in remote.validation_errors if not number}
        if BatchRefusal.TOO_LARGE in refusals and batch.requests == 1:
            line_failures = {1: refusals.pop(BatchRefusal.TOO_LARGE)}
        many_lines_all_failed = len(line_failures) == batch.requests and batch.requests >= MAX_AMBIGUOUS_ERRORS
        if many_lines_all_failed and (packs := self._store.find_pack_numbers(batch.token)):
            # Each pack may be too large or have a bad row, so only rows that go alone can show a fault of the job.
            line_failures = {number: line_failures[number] for number in packs}
            many_lines_all_failed = False
        if BatchRefusal.QUEUE_FULL in refusals:
            result.refused.append((batch, refusals[BatchRefusal.QUEUE_FULL]))
        elif BatchRefusal.TOO_LARGE in refusals:
            result.excessive_sizes.append(batch.requests)
        elif BatchRefusal.FILE_NOT_READY in refusals and self._batches_without_file < MAX_BATCHES_WITHOUT_FILE:
            self._batches_without_file += 1
        elif not line_failures or many_lines_all_failed:
            _, first_failure = remote.validation_errors[0]
            # An error that names no line may be about anything, so it calls for a workaround only by its words.
            refusal = _to_line_refusal(first_failure) if line_failures else Reply(first_failure)
            if not await self._resend_in_another_form(batch, refusal):
                result.stops.append(stops.for_batch_failure(first_failure, self._client.profile))
        else:
            endpoint = self._client.connection(batch.api).endpoint
            self._collector.begin_batch(batch, has_answers=False)
            for number, failure in line_failures.items():
                if lines := self._store.get_records(batch.token, number):
                    self._collector.add_result(batch, lines, _to_line_refusal(failure), endpoint)
                if self._collector.is_saturated:
                    await self._collector.flush()
            await self._collector.flush()
        await self.release_lines(batch)

    async def _resend_in_another_form(self, batch: SentBatch, refusal: Reply) -> bool:
        """Queue the lines of a refused batch that have a workaround left to try, and return whether any has."""
        endpoint = self._client.connection(batch.api).endpoint
        any_was_queued = False
        for page in self._store.pages(batch.token):
            for lines in page:
                if self._collector.resend_in_another_form(batch, lines, refusal, endpoint):
                    any_was_queued = True
            await self._collector.flush()
        return any_was_queued

    async def _fail_remaining_lines(self, batch: SentBatch, failure: CallFailure, *, maybe_billed: bool) -> None:
        endpoint = self._client.connection(batch.api).endpoint
        for page in self._store.pages(batch.token):
            for lines in page:
                self._collector.add_result(batch, lines, Reply(failure, maybe_billed=maybe_billed), endpoint)
            await self._collector.flush()

    def _mark_collected(self, batch: SentBatch) -> None:
        batch.is_collected = True
        self._store.save(batch)


def _to_line_refusal(failure: CallFailure) -> Reply:
    """Return the reply that a live request would have got for an error in a batch's validation."""
    return Reply(CallFailure(FailureKind.ROW_FAILURE, failure.code, failure.message), http_status=400)
