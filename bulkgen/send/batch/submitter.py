"""Uploads batch files and creates their batches at the provider.

A batch is recorded in the journal, and in the output, before it is created. A run that is killed therefore never leaves
a batch that the next run does not know about, even if the journal is lost too.
"""

import asyncio
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from bulkgen.providers.batch_api import BatchApiError, Upload
from bulkgen.providers.batch_refusals import BatchRefusal, classify_refusal
from bulkgen.records import BatchStage, LastRun, SentBatch
from bulkgen.runtime import Clock, Stop
from bulkgen.send import stops
from bulkgen.send.batch.builder import BatchBuilder, BatchFile
from bulkgen.send.batch.capacity import QueueCapacity
from bulkgen.send.batch.client import BatchClient
from bulkgen.send.batch.finder import BatchFinder
from bulkgen.send.batch.size_limit import MIN_REFUSED_REQUEST_BYTES
from bulkgen.send.batch.tracker import BatchTracker, PollResult
from bulkgen.send.checkpoint import Checkpointer
from bulkgen.send.stops import TICK_S, StopController
from bulkgen.state.batches import BatchStore

# An upload that is still being imported is checked this often. After the timeout, its batch is tried anyway.
IMPORT_POLL_S = 1.0
IMPORT_TIMEOUT_S = 600.0


class BatchSubmitter:
    """Submits the builder's files, without ever creating the same batch twice."""

    def __init__(
        self,
        client: BatchClient,
        *,
        store: BatchStore,
        capacity: QueueCapacity,
        builder: BatchBuilder,
        tracker: BatchTracker,
        checkpointer: Checkpointer,
        stop_controller: StopController,
        clock: Clock,
    ) -> None:
        self._client = client
        self._store = store
        self._capacity = capacity
        self._builder = builder
        self._tracker = tracker
        self._checkpointer = checkpointer
        self._stop_controller = stop_controller
        self._clock = clock
        self._finder = BatchFinder(client, store, clock)
        # Whether a create call is in flight. Its reply is worth waiting for, even when the run is stopping.
        self.is_creating = False
        # The tokens of the batches whose create call was sent and is not known to have failed.
        self._possibly_created: set[str] = set()

    @property
    def has_rows(self) -> bool:
        """Whether any rows are still to be submitted."""
        return self._builder.has_rows

    async def submit(self) -> bool:
        """Submit as many rows as possible, and return whether there were any. This may raise RetriesExhaustedError."""
        files: list[BatchFile] = []
        with tempfile.TemporaryDirectory(prefix="bulkgen-") as folder:
            try:
                await self._builder.write_files(Path(folder), files)
                await self._submit_files(files)
            except BaseException:
                for file in files:
                    if not self._may_exist(file.batch):
                        self._store.drop_lines(file.batch)
                raise
        for file in files:
            if not self._may_exist(file.batch):
                await self._tracker.release_lines(file.batch)
        return bool(files)

    def budget_stop(self) -> Stop | None:
        """Return a stop if the budget kept rows out of the last submission."""
        return self._builder.budget_stop()

    def update_capacity(self, result: PollResult, *, has_open_batches: bool) -> None:
        """Adjust the estimate of the provider's capacity to what a poll found."""
        for batch in result.accepted:
            self._capacity.record_accepted(batch)
        for rows in result.excessive_sizes:
            self._capacity.record_excessive(rows)
        if result.ended:
            self._capacity.allow_retry()
        # The smallest batch comes last, because the last refusal sets the size of the next batch.
        for batch, failure in sorted(result.refused, key=lambda refusal: -refusal[0].requests):
            self._capacity.record_refused(batch, failure, self._clock.wall(), has_open_batches=has_open_batches)

    def allow_retry(self) -> None:
        """Allow another submission, because the provider's queue may have room by now."""
        self._capacity.allow_retry()

    def save_capacity(self, last_run: LastRun) -> None:
        self._capacity.save(last_run, has_work_left=self.has_rows or bool(self._store.open_batches()))

    def _may_exist(self, batch: SentBatch) -> bool:
        return batch.stage in (BatchStage.OPEN, BatchStage.UNCONFIRMED) or batch.token in self._possibly_created

    async def _submit_files(self, files: list[BatchFile]) -> None:
        for file in files:
            file.batch.requests = file.rows
            file.batch.has_unconfirmed_upload = True
            self._store.save(file.batch)
        if files and not self._stop_controller.is_stopping:
            await self._checkpointer.write_before_batch()
        for file in files:
            if self._stop_controller.is_stopping:
                return
            if not self._is_within_size_limit(file):
                continue  # An earlier file has lowered the limit, so these rows are written again.
            try:
                upload_route = await self._upload(file)
                if not await self._create(file, upload_route):
                    return
            except BatchApiError as error:
                self._handle_refusal(file, error)

    def _is_within_size_limit(self, file: BatchFile) -> bool:
        limit = self._builder.size_limit
        return limit.allows_request(file.request_bytes) if file.rows == 1 else limit.allows_file(file.size)

    def _handle_refusal(self, file: BatchFile, error: BatchApiError) -> None:
        """Lower the size limit if the file was too large, and otherwise stop the run."""
        is_too_large = classify_refusal(error.failure, error.status) is BatchRefusal.TOO_LARGE
        if is_too_large and file.rows > 1:
            self._builder.size_limit.record_refused_file(file.size)
        elif is_too_large and file.request_bytes >= MIN_REFUSED_REQUEST_BYTES:
            self._builder.size_limit.record_refused_request(file.request_bytes, error.failure)
        else:
            self._stop_controller.request_stop(stops.for_batch_failure(error.failure, self._client.profile))

    async def _upload(self, file: BatchFile) -> str | None:
        """Upload the file and return its route once it can be used, or None if the protocol has no uploads."""
        batch = file.batch
        protocol = self._client.connection(batch.api).protocol
        tries = 0

        async def try_upload() -> Upload | None:
            nonlocal tries
            tries += 1
            return await protocol.upload(file.path)

        upload = await self._client.call_with_retries(try_upload)
        batch.cleanup_routes = [upload.route] if upload else []
        batch.has_unconfirmed_upload = tries > 1  # An upload that seemed to fail may have left a file at the provider.
        self._store.save(batch)
        if upload is None:
            return None

        give_up_at = self._clock.monotonic() + IMPORT_TIMEOUT_S
        with suppress(BatchApiError):  # If the file cannot be used, creating the batch will say why.
            while upload.is_importing and self._clock.monotonic() < give_up_at:
                await asyncio.sleep(IMPORT_POLL_S)
                upload = await self._client.look_up(partial(protocol.retrieve_upload, upload.route))
        return upload.route

    async def _create(self, file: BatchFile, upload_route: str | None) -> bool:
        """Create the batch. Return False if the provider's queue has no room for it."""
        batch = file.batch
        protocol = self._client.connection(batch.api).protocol
        started_at = self._clock.monotonic()
        failures = 0
        lag_retries = 0
        while True:
            while self._checkpointer.blocker():
                await asyncio.sleep(TICK_S)
            try:
                self._possibly_created.add(batch.token)
                self.is_creating = True
                remote = await protocol.create(batch.token, file.path, upload_route)
            except BatchApiError as error:
                self.is_creating = False
                if not error.was_refused and await self._finder.may_exist(batch):
                    return True
                self._possibly_created.discard(batch.token)
                refusal = classify_refusal(error.failure, error.status)
                if refusal is BatchRefusal.QUEUE_FULL:
                    await self._handle_full_queue(batch, error)
                    return False
                is_upload_unknown = upload_route and (error.status == 404 or refusal is BatchRefusal.FILE_NOT_READY)
                if is_upload_unknown and await self._client.wait_out_lag(lag_retries):
                    lag_retries += 1
                    continue
                if not error.is_retryable:
                    raise
                failures += 1
                await self._client.back_off(error, failures, started_at)
            else:
                self.is_creating = False
                self._tracker.save_status(batch, remote)
                file.path.unlink()
                if remote.is_accepted:
                    self._capacity.record_accepted(batch)
                return True

    async def _handle_full_queue(self, batch: SentBatch, error: BatchApiError) -> None:
        """Lower the estimate of the provider's capacity, after its queue had no room for a batch."""
        has_open_batches = any(other.id or other.candidate_ids for other in self._store.open_batches())
        self._capacity.record_refused(batch, error.failure, self._clock.wall(), has_open_batches=has_open_batches)
        if error.retry_after_s and not has_open_batches:
            await self._client.back_off(error, 1, self._clock.monotonic())
