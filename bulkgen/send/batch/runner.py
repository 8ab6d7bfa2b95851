"""Drives a run that uses batches, and does the batch work that commands need outside such a run."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from bulkgen.config.settings import BatchConfig, JobConfig, RetryConfig
from bulkgen.plan.prepare import CancelOptions
from bulkgen.providers.batch_api import BatchApiError
from bulkgen.providers.endpoints import Credentials, endpoint_configs
from bulkgen.records import Run, SentBatch
from bulkgen.runtime import Clock, Progress, RunContext, Stop
from bulkgen.send import stops
from bulkgen.send.attempts import AttemptTracker
from bulkgen.send.batch.client import BatchClient, RetriesExhaustedError
from bulkgen.send.batch.collector import JournalCollector
from bulkgen.send.batch.submitter import BatchSubmitter
from bulkgen.send.batch.tracker import BatchTracker, PollResult
from bulkgen.send.costs import CostTracker
from bulkgen.send.queue import SendQueue
from bulkgen.send.stops import TICK_S, StopController
from bulkgen.state.batches import BatchStore
from bulkgen.state.journal import Journal
from bulkgen.state.writer import JournalWriter

MIN_POLL_INTERVAL_S = 1.0
MAX_POLL_INTERVAL_S = 60.0
POLL_INTERVAL_GROWTH = 1.5
# A run waits this long for a cancelled batch to end.
CANCEL_TIMEOUT_S = 900.0
# Batch work outside a run gives up after this long, because the next run does whatever is left.
STANDALONE_PATIENCE_S = 20
# These stops interrupt a poll or an upload. Any other stop lets the current round finish within the grace period.
URGENT_STOPS = (stops.SIGNAL, stops.DEADLINE, stops.LEASE_EXPIRED)


class BatchRunner:
    """Works in rounds: collect the batches that have ended, submit queued rows, send overdue rows live, and wait."""

    def __init__(
        self,
        config: BatchConfig,
        retry_config: RetryConfig,
        *,
        tracker: BatchTracker,
        submitter: BatchSubmitter | None,
        queue: SendQueue,
        stop_controller: StopController,
        progress: Progress,
        clock: Clock,
    ) -> None:
        self._config = config
        self._retry_config = retry_config
        self._tracker = tracker
        # A run that only collects or cancels earlier batches has no submitter.
        self._submitter = submitter
        self._queue = queue
        self._stop_controller = stop_controller
        self._progress = progress
        self._clock = clock

        self._poll_interval_s = MIN_POLL_INTERVAL_S
        self._live_rows_wait = False
        # The number of consecutive batches that have ended without running any line.
        self._batches_not_run = 0
        # Each of these times is infinite while the run is not waiting for that reason.
        self._waiting_since = math.inf
        self._cancelling_since = math.inf
        self._no_batch_accepted_since = math.inf

    async def run(self, send_live: Callable[[], Awaitable[bool]], report_progress: Callable[[], None]) -> None:
        """Run rounds until every row is done or the run stops. `send_live` sends the rows that cannot be batched.

        It returns whether some of them wait for the part of the budget that the open batches have reserved.
        """
        while not self._stop_controller.is_stopping:
            await self._run_interruptibly(self._poll_and_submit(), report_progress)
            if self._stop_controller.is_stopping:
                break
            if (self._queue or self._live_rows_wait) and not self._tracker.cancels_all:
                self._live_rows_wait = await send_live()
                if self._stop_controller.is_stopping or not self._live_rows_wait:
                    continue
            delay_s = self._delay_before_next_round()
            if delay_s is None:
                break
            await self._run_interruptibly(asyncio.sleep(delay_s), report_progress)

    async def _poll_and_submit(self) -> None:
        try:
            self._handle_poll(await self._tracker.poll())
            if self._live_rows_wait:
                return  # Another batch would reserve the budget that those rows wait for.
            while self._submitter and not self._stop_controller.is_stopping and await self._submitter.submit():
                self._poll_interval_s = MIN_POLL_INTERVAL_S
                self._handle_poll(await self._tracker.poll())
        except RetriesExhaustedError as error:
            self._stop_controller.request_stop(error.stop)

    def _handle_poll(self, result: PollResult) -> None:
        for stop in result.stops:
            self._stop_controller.request_stop(stop)

        batches = self._tracker.open_batches()
        if self._submitter:
            self._submitter.update_capacity(result, has_open_batches=bool(batches))

        for was_run in result.ended:
            self._batches_not_run = 0 if was_run else self._batches_not_run + 1
        # Batches that end together count as one attempt.
        max_batches_not_run = self._retry_config.attempts * (1 + len(result.ended))
        if self._batches_not_run >= max_batches_not_run and self._config.due is None:
            self._stop_controller.request_stop(stops.BATCHES_NOT_RUN)

        if result.is_cancelling:
            self._cancelling_since = min(self._cancelling_since, self._clock.monotonic())
        else:
            self._cancelling_since = math.inf
        self._progress.open_batches = len(batches)
        self._progress.in_batches = sum(batch.requests for batch in batches)

    def _delay_before_next_round(self) -> float | None:
        """Return the seconds to wait before the next round, or None if the run is finished or has to stop."""
        now = self._clock.monotonic()
        batches = self._tracker.open_batches()
        if not batches and not (self._submitter and self._submitter.has_rows):
            return None
        self._waiting_since = min(self._waiting_since, now)
        self._no_batch_accepted_since = math.inf if batches else min(self._no_batch_accepted_since, now)
        if stop := self._reason_to_stop_waiting(batches, now):
            self._stop_controller.request_stop(stop)
            return None

        if not batches and self._submitter:
            self._submitter.allow_retry()
        delay_s = min(self._config.poll or self._poll_interval_s, self._wait_deadline() - now)
        self._poll_interval_s = min(MAX_POLL_INTERVAL_S, self._poll_interval_s * POLL_INTERVAL_GROWTH)
        if self._config.due is not None:
            for batch in batches:
                due_in_s = batch.first_batched_at + self._config.due - self._clock.wall()
                if due_in_s > 0:
                    delay_s = min(delay_s, due_in_s)
        return delay_s

    def _reason_to_stop_waiting(self, batches: list[SentBatch], now: float) -> Stop | None:
        if not batches and self._submitter and (stop := self._submitter.budget_stop()):
            return stop
        if now >= self._wait_deadline():
            if stop := self._tracker.refused_cancel_stop():
                return stop
            return stops.CANCEL_TIMED_OUT if self._cancelling_since < math.inf else stops.for_open_batches(batches)
        if now >= self._no_batch_accepted_since + self._retry_config.patience and self._config.due is None:
            return stops.for_open_batches([])._replace(reason="quota")
        return None

    def _wait_deadline(self) -> float:
        """Return the time at which this run stops waiting for its batches."""
        if self._cancelling_since < math.inf:
            return self._cancelling_since + CANCEL_TIMEOUT_S
        if self._tracker.cancels_all:
            return self._waiting_since
        if self._config.wait is None:
            return math.inf
        return self._waiting_since + self._config.wait

    async def _run_interruptibly(
        self, coroutine: Coroutine[Any, Any, None], report_progress: Callable[[], None]
    ) -> None:
        """Run the coroutine while reporting progress, and cancel it if the run has to stop.

        Batch work is safe to interrupt at any point, so a signal or the deadline waits only for a create call.
        """
        stop_controller = self._stop_controller
        task = asyncio.create_task(coroutine)
        try:
            while not task.done():
                await asyncio.wait([task], timeout=TICK_S)
                now = self._clock.monotonic()
                is_creating = self._submitter is not None and self._submitter.is_creating
                stop_controller.poll(now, in_flight=int(is_creating))
                report_progress()
                is_urgent = stop_controller.error or stop_controller.stop in URGENT_STOPS
                if (is_urgent and not is_creating) or stop_controller.is_grace_over(now):
                    break
        finally:
            task.cancel()
            await asyncio.wait([task])
        if not task.cancelled():
            task.result()


def collect_ended_batches(
    config: JobConfig,
    credentials: Credentials,
    journal: Journal,
    run: Run,
    context: RunContext,
    cancel: CancelOptions | None = None,
) -> Stop | None:
    """Store the results of the batches that have ended in the journal. This needs no plan, and so no usable input.

    With `cancel`, also cancel the other batches and wait for them to end. Return a stop if any work is left.
    """
    store = BatchStore(journal)
    clock = context.clock

    async def _collect(client: BatchClient) -> Stop | None:
        writer = JournalWriter(journal, journal.state().last_run.request_template or "")
        cost_tracker = CostTracker(
            config.costs,
            run,
            journal,
            endpoints=endpoint_configs(config),
            allow_fallback=config.connection.allow_fallback,
        )
        attempt_tracker = AttemptTracker(run, journal.next_attempt_number(), writer, cost_tracker)
        collector = JournalCollector(run, journal, writer, attempt_tracker)
        tracker = BatchTracker(client, store, collector, clock, due_s=None, cancel=cancel)
        give_up_at = clock.monotonic() + CANCEL_TIMEOUT_S
        result = await tracker.poll()
        while result.is_cancelling and not result.stops and clock.monotonic() < give_up_at:
            await asyncio.sleep(config.batches.poll or MIN_POLL_INTERVAL_S)
            result = await tracker.poll()
        if result.stops:
            return result.stops[0]
        still_open = store.open_batches()
        return tracker.refused_cancel_stop() or (stops.for_open_batches(still_open) if still_open else None)

    return _run_standalone(_collect, config, credentials, context)


def delete_batch_files(config: JobConfig, credentials: Credentials, journal: Journal, context: RunContext) -> None:
    """Delete the provider's files for the collected batches. Call this once their results are in the output."""
    store = BatchStore(journal)
    collected = [batch for batch in store.all() if batch.is_collected]
    if not collected:
        return

    async def _delete(client: BatchClient) -> None:
        for batch in collected:
            connection = client.connection(batch.api)
            paths = list(batch.cleanup_routes)
            if batch.has_unconfirmed_upload:
                with suppress(BatchApiError):
                    paths += await client.call_with_retries(partial(connection.protocol.find_uploads, batch.token))
            for path in dict.fromkeys(paths):
                with suppress(BatchApiError):  # The file is already gone, or this key is not allowed to delete it.
                    await client.call_with_retries(partial(connection.http.request_json, "DELETE", path))
            store.drop(batch.token)

    stop = _run_standalone(_delete, config, credentials, context)
    if stop and stop != stops.SIGNAL:
        context.observer.warn(
            f"Batch files could not be deleted at the provider, so the next run will try again. {stop.message}"
        )


def _run_standalone(
    operation: Callable[[BatchClient], Coroutine[Any, Any, Stop | None]],
    config: JobConfig,
    credentials: Credentials,
    context: RunContext,
) -> Stop | None:
    """Run an operation with its own event loop and client, until it ends or a signal arrives."""
    config = config.with_settings(patience=min(config.retries.patience, STANDALONE_PATIENCE_S))

    async def run_until_interrupted() -> Stop | None:
        async with aclosing(
            BatchClient(credentials, config.retries, config.costs, context.clock, context.observer)
        ) as client:
            task = asyncio.create_task(operation(client))
            while not (task.done() or context.interrupts.count):
                await asyncio.wait([task], timeout=TICK_S)
            task.cancel()
            await asyncio.wait([task])
        try:
            return stops.SIGNAL if task.cancelled() else task.result()
        except RetriesExhaustedError as error:
            return error.stop

    with asyncio.Runner(loop_factory=context.clock.new_loop) as runner:
        return runner.run(run_until_interrupted())
