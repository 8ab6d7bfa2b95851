"""The loop that sends a run's rows, as fast as the endpoints and the budget allow.

Each iteration handles the replies that have arrived, dispatches the rows that may be sent, commits the journal once,
and only then starts the new requests. So an attempt is committed before it is sent, and a reply is committed before
another request takes its place.
"""

import asyncio
import math
from collections import Counter
from contextlib import ExitStack, aclosing, closing
from itertools import chain

from msgspec import structs

from bulkgen.errors import RunError
from bulkgen.plan.planner import Plan
from bulkgen.providers.endpoints import Credentials
from bulkgen.providers.price_list import fetch_price_list
from bulkgen.records import LearnedLimits, Run
from bulkgen.runtime import RunContext, Stop
from bulkgen.send import stops
from bulkgen.send.checkpoint import Checkpointer
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.parts import SendParts
from bulkgen.send.stops import TICK_S, SendResult
from bulkgen.send.worker_setup import open_worker
from bulkgen.state.batches import BatchStore
from bulkgen.state.journal import Journal
from bulkgen.state.writer import finish_interrupted_attempts
from bulkgen.text import shorten


def send_rows(
    plan: Plan,
    journal: Journal,
    run: Run,
    credentials: list[Credentials],
    context: RunContext,
    checkpointer: Checkpointer,
    row_count: int,
) -> SendResult:
    """Send the rows that the plan has queued, and collect any open batches. `row_count` includes rows in those."""

    async def run_scheduler() -> SendResult:
        async with open_worker(plan.prepared, credentials, context) as (worker, max_in_flight):
            parts = SendParts(plan, journal, run, credentials, context, checkpointer, worker, max_in_flight, row_count)
            return await Scheduler(parts).run()

    with ExitStack() as stack:
        if ray_address := plan.prepared.config.cluster.ray:
            from bulkgen.send.ray.cluster import connect_to_cluster

            stack.enter_context(connect_to_cluster(ray_address, context.interrupts))
        runner = stack.enter_context(asyncio.Runner(loop_factory=context.clock.new_loop))
        return runner.run(run_scheduler())


class Scheduler:
    """Drives the parts that send one run's rows, and reports the result."""

    def __init__(self, parts: SendParts) -> None:
        self._parts = parts
        # How often each cause of waiting has been reported.
        self._held_by_counts: Counter[str] = Counter()

    async def run(self) -> SendResult:
        """Send rows until all are done or the run stops."""
        parts = self._parts
        with closing(parts.routes):
            if parts.job.config.costs.budget is not None:
                await self._fetch_prices()
            async with parts.checkpointer.running(parts.stop_controller.abort, write_checkpoints=not parts.is_preview):
                if parts.has_batches:
                    await self._run_batches()
                else:
                    await self._run_live()
        finish_interrupted_attempts(parts.journal)
        stop = self._final_stop()
        if parts.run.command == "run" and not parts.submits_batches:
            parts.limits_store.save(parts.routes.endpoints)
        if parts.cost_tracker.budget:
            with parts.journal.update_state() as job_state:
                parts.cost_tracker.save_learned_prices(job_state.last_run)
        self._warn_about_endpoints(stop)
        return self._build_result(stop)

    async def _fetch_prices(self) -> None:
        """Fetch the prices that providers publish, so that the budget can reserve for the first request too."""
        for endpoint, credentials in zip(self._parts.routes.endpoints, self._parts.credentials, strict=True):
            if endpoint.profile.lists_prices:
                endpoint.prices.add_published(await fetch_price_list(credentials))

    # The loop

    async def _run_live(self) -> bool:
        """Send the live rows, and return whether some are left that wait for the budget which open batches hold."""
        parts = self._parts
        parts.dispatcher.awaits_batches = False
        try:
            await self._loop()
        finally:
            await parts.tasks.cancel()
        parts.dispatcher.handle_replies()
        parts.tasks.discard_pending()
        parts.writer.commit()

        if parts.dispatcher.deferred_stop:
            parts.stop_controller.request_stop(parts.dispatcher.deferred_stop)
        if row_ids := parts.cost_tracker.unaffordable_row_ids:
            parts.stop_controller.request_stop(stops.for_unaffordable_rows(row_ids))
        for interrupted in parts.dispatcher.in_flight.values():
            parts.cost_tracker.totals.record(interrupted)
        self._report_progress()
        if parts.stop_controller.error:
            raise parts.stop_controller.error
        return parts.dispatcher.awaits_batches

    async def _loop(self) -> None:
        parts = self._parts
        stop_controller = parts.stop_controller
        reported_at = -math.inf
        while True:
            parts.dispatcher.handle_replies()
            now = parts.clock.monotonic()
            stop_controller.poll(now, len(parts.dispatcher.in_flight))
            is_paused = stop_controller.is_stopping or stop_controller.blocked_by
            wait_s = TICK_S if is_paused else parts.dispatcher.dispatch(now)
            parts.writer.commit()
            parts.tasks.start_pending()

            if now - reported_at >= TICK_S:
                reported_at = now
                self._report_progress()
            is_finished = not parts.tasks and (
                stop_controller.is_stopping or parts.dispatcher.awaits_batches or not parts.dispatcher.has_rows_left()
            )
            if is_finished or stop_controller.is_grace_over(now):
                return
            await parts.tasks.wait(min(wait_s, TICK_S))

    async def _run_batches(self) -> None:
        """Hand control to the batch runner, which calls `_run_live` for any rows that have to be sent live."""
        # Most runs have no batches, and so do not need to load these modules.
        from bulkgen.send.batch.client import BatchClient
        from bulkgen.send.batch.runner import BatchRunner

        parts = self._parts
        config = parts.job.config
        client = BatchClient(parts.credentials[0], config.retries, config.costs, parts.clock, parts.observer)
        parts.workarounds.load_for_batches(parts.journal.state().last_run, client.profile, parts.run.started_at)
        async with aclosing(client):
            tracker, submitter = parts.create_tracker_and_submitter(client)
            runner = BatchRunner(
                config.batches,
                config.retries,
                tracker=tracker,
                submitter=submitter,
                queue=parts.queue,
                stop_controller=parts.stop_controller,
                progress=parts.progress,
                clock=parts.clock,
            )
            try:
                await runner.run(self._run_live, self._report_progress)
            finally:
                await parts.tasks.cancel()
            parts.writer.commit()

            if submitter:
                with parts.journal.update_state() as job_state:
                    submitter.save_capacity(job_state.last_run)
                    parts.workarounds.save_for_batches(job_state.last_run, client.profile, parts.run.started_at)
                if row_ids := parts.cost_tracker.unaffordable_row_ids:
                    parts.stop_controller.request_stop(stops.for_unaffordable_rows(row_ids))
            if parts.stop_controller.error:
                raise parts.stop_controller.error

    # Progress and the result

    def _report_progress(self) -> None:
        parts = self._parts
        progress = parts.progress
        totals = parts.cost_tracker.totals
        endpoints = parts.routes.job_pool.endpoints
        progress.cost_usd = totals.cost_usd
        progress.tokens = totals.tokens
        progress.unpriced_requests = totals.unpriced
        progress.in_flight = len(parts.dispatcher.in_flight)
        progress.bottleneck = parts.stop_controller.blocked_by or parts.dispatcher.held_by
        progress.learned_per_second = endpoints[0].limiter.learned_limits.per_second
        progress.endpoints = {
            endpoint.config.name: endpoint.describe_state() for endpoint in endpoints if endpoint.config.name
        }
        self._held_by_counts[progress.bottleneck] += 1
        parts.observer.on_progress(progress)

    def _final_stop(self) -> Stop | None:
        """Return the stop to report. Raise RunError if rows are unfinished although nothing stopped the run."""
        parts = self._parts
        stop = parts.stop_controller.stop or parts.judge_trial.find_stop()
        all_done = parts.progress.done >= parts.progress.total
        if stop is None:
            if not all_done and not parts.has_batches:
                raise RunError(
                    "Work on some rows was cancelled, perhaps by a tool or the check. Run again to continue."
                )
            return None
        if stop.reason in stops.REASONS_FOR_UNSENT_ROWS and all_done and not BatchStore(parts.journal).open_batches():
            return None
        return stop

    def _warn_about_endpoints(self, stop: Stop | None) -> None:
        """Report the endpoints that failed, unless the run's stop message already does."""
        parts = self._parts
        named = [endpoint for endpoint in parts.routes.endpoints if endpoint.config.name]
        for endpoint in named:
            if endpoint.retired and endpoint.retired != stop:
                parts.observer.alert(f"This run stopped using an endpoint. {endpoint.retired.message}")
        for endpoint in named:
            if endpoint.health.is_down and not stop:
                parts.observer.warn(f"{_describe_endpoint(endpoint)} was not answering.")
        for endpoint in chain.from_iterable(pool.find_refusing() for pool in parts.routes.pools.values()):
            if failure := endpoint.refusals.last_failure:
                problem = f"{_describe_endpoint(endpoint)} answered none of its last {endpoint.refusals.rows:,} rows"
                cause = f"{failure.code}: {shorten(failure.message, 300)}"
                parts.observer.alert(f"{problem}, so the others were used instead. ({cause})")

    def _build_result(self, stop: Stop | None) -> SendResult:
        pool = self._parts.routes.job_pool
        limits = LearnedLimits() if pool.has_several else pool.endpoints[0].limiter.learned_limits
        frequent_causes = (cause for cause, count in self._held_by_counts.most_common(2) if cause and count > 1)
        rate_limits = structs.asdict(limits) | {"held_by": next(frequent_causes, None)}
        retired = {
            endpoint.config.name: endpoint.retired.reason
            for endpoint in pool.endpoints
            if endpoint.config.name and endpoint.retired
        }
        return SendResult(self._parts.cost_tracker.totals, stop, rate_limits, retired)


def _describe_endpoint(endpoint: Endpoint) -> str:
    table = f"[{endpoint.config.route}]: " if endpoint.config.route else ""
    return f"{table}Endpoint {endpoint.config.name}"
