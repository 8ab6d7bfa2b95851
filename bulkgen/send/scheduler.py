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
from typing import TYPE_CHECKING

from msgspec import structs

from bulkgen.errors import RunError
from bulkgen.plan.planner import Plan
from bulkgen.providers.endpoints import Credentials
from bulkgen.providers.price_list import fetch_price_list
from bulkgen.providers.routes import is_batched_route
from bulkgen.records import JUDGE, LearnedLimits, Run
from bulkgen.runtime import Progress, RunContext, Stop
from bulkgen.send import stops
from bulkgen.send.attempts import AttemptTracker
from bulkgen.send.checkpoint import Checkpointer
from bulkgen.send.costs import CostTracker
from bulkgen.send.dispatcher import Dispatcher
from bulkgen.send.encoder import RequestEncoder
from bulkgen.send.endpoint_setup import LearnedLimitsStore, create_endpoints
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.handler import ReplyHandler, ReplyRecorder
from bulkgen.send.judge_trial import JudgeTrial
from bulkgen.send.outcomes import OutcomeTracker
from bulkgen.send.processor import ReplyProcessor
from bulkgen.send.queue import SendQueue
from bulkgen.send.retries import RetryPolicy
from bulkgen.send.routes import Routes
from bulkgen.send.stops import TICK_S, SendResult, StopController
from bulkgen.send.tasks import TaskQueue
from bulkgen.send.workarounds import Workarounds
from bulkgen.send.worker import Worker
from bulkgen.send.worker_setup import open_worker
from bulkgen.state.batches import BatchStore
from bulkgen.state.journal import Journal
from bulkgen.state.writer import JournalWriter, finish_interrupted_attempts
from bulkgen.text import shorten

if TYPE_CHECKING:
    from bulkgen.send.batch.client import BatchClient
    from bulkgen.send.batch.submitter import BatchSubmitter
    from bulkgen.send.batch.tracker import BatchTracker
    from bulkgen.send.packing import Packer
    from bulkgen.send.shared_escalations import SharedEscalations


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
            scheduler = Scheduler(
                plan, journal, run, credentials, context, checkpointer, worker, max_in_flight, row_count
            )
            return await scheduler.run()

    with ExitStack() as stack:
        if ray_address := plan.prepared.config.cluster.ray:
            from bulkgen.send.ray.cluster import connect_to_cluster

            stack.enter_context(connect_to_cluster(ray_address, context.interrupts))
        runner = stack.enter_context(asyncio.Runner(loop_factory=context.clock.new_loop))
        return runner.run(run_scheduler())


class Scheduler:
    """Puts together the parts that send one run's rows, drives them, and reports the result."""

    def __init__(
        self,
        plan: Plan,
        journal: Journal,
        run: Run,
        credentials: list[Credentials],
        context: RunContext,
        checkpointer: Checkpointer,
        worker: Worker,
        max_in_flight_per_endpoint: int,
        row_count: int,
    ) -> None:
        job = plan.prepared
        config = job.config
        self._job = job
        self._journal = journal
        self._run = run
        self._credentials = credentials
        self._clock = context.clock
        self._observer = context.observer
        self._checkpointer = checkpointer

        self._is_preview = run.command == "preview"
        self._submits_batches = config.batches.batch and not self._is_preview
        self._has_batches = not self._is_preview and (config.batches.batch or bool(BatchStore(journal).open_batches()))

        self._progress = Progress(row_count)
        self._stop_controller = StopController(
            context,
            grace_s=config.stopping.grace,
            patience_s=config.retries.patience,
            find_blocker=lambda: checkpointer.blocker() or worker.blocker(),
            check_journal=journal.require_file_present,
        )
        self._writer = JournalWriter(journal, job.request_template.name)
        self._tasks = TaskQueue(self._stop_controller.abort)
        live_routes = [route for route in config.connection.routes if not is_batched_route(config, route)]
        self._queue = SendQueue(
            journal,
            job.overrides,
            config.validation.escalate,
            use_batches=self._submits_batches,
            live_routes=live_routes,
        )
        self._packer = self._create_packer() if config.costs.pack > 1 or self._has_batches else None
        self._workarounds = Workarounds(job, self._observer)
        self._encoder = RequestEncoder(job, self._workarounds)
        configs = [endpoint_credentials.endpoint for endpoint_credentials in credentials]
        self._cost_tracker = CostTracker(
            config.costs,
            run,
            journal,
            endpoints=configs,
            allow_fallback=config.connection.allow_fallback,
            already_spent=context.already_spent,
            other_steps=context.other_steps,
        )
        self._attempt_tracker = AttemptTracker(
            run,
            journal.next_attempt_number(),
            self._writer,
            self._cost_tracker,
            has_other_prompt=job.retry_template is not None,
        )
        self._limits_store = LearnedLimitsStore(plan, journal)
        endpoints = create_endpoints(
            configs,
            self._limits_store,
            max_in_flight_per_endpoint,
            self._tasks.wake,
            rate_limits=config.rate_limits,
            retries=config.retries,
            costs=config.costs,
            prompt_cache=config.connection.prompt_cache,
        )
        self._routes = Routes(job, endpoints, self._stop_controller)
        self._outcomes = OutcomeTracker(
            run=run,
            rules=job.rules,
            attempts_per_run=config.retries.attempts,
            journal=journal,
            writer=self._writer,
            queue=self._queue,
            attempt_tracker=self._attempt_tracker,
            stop_controller=self._stop_controller,
            progress=self._progress,
            observer=self._observer,
            job_has_answers=run.command != "run" or plan.counts.kinds["unchanged"] > 0,
            has_working_when=plan.counts.has_working_when,
            packer=self._packer,
            shared_escalations=self._create_shared_escalations(),
        )
        self._retry_policy = RetryPolicy(
            config.retries,
            queue=self._queue,
            routes=self._routes,
            workarounds=self._workarounds,
            outcomes=self._outcomes,
            stop_controller=self._stop_controller,
            clock=self._clock,
            observer=self._observer,
        )
        self._processor = ReplyProcessor(
            job,
            run=run,
            journal=journal,
            staging=plan.staging,
            writer=self._writer,
            worker=worker,
            queue=self._queue,
            tasks=self._tasks,
            outcomes=self._outcomes,
        )
        recorder = ReplyRecorder(
            run,
            job.rules,
            self._writer,
            self._attempt_tracker,
            job.request_template.tools,
            has_validators=job.code.validators.has_validators,
            schema=job.request_template.schema,
        )
        self._judge_trial = JudgeTrial(
            self._queue, self._outcomes, self._stop_controller, has_open_verdicts=BatchStore(journal).has_verdict_lines
        )
        self._handler = ReplyHandler(
            config.connection,
            recorder=recorder,
            processor=self._processor,
            retry_policy=self._retry_policy,
            judge_trial=self._judge_trial,
            outcomes=self._outcomes,
            stop_controller=self._stop_controller,
            observer=self._observer,
            packer=self._packer,
        )

        self._dispatcher = Dispatcher(
            job,
            journal,
            worker=worker,
            routes=self._routes,
            queue=self._queue,
            tasks=self._tasks,
            encoder=self._encoder,
            cost_tracker=self._cost_tracker,
            attempt_tracker=self._attempt_tracker,
            handler=self._handler,
            retry_policy=self._retry_policy,
            judge_trial=self._judge_trial,
            outcomes=self._outcomes,
            stop_controller=self._stop_controller,
            progress=self._progress,
            clock=self._clock,
            packer=self._packer,
        )
        # How often each cause of waiting has been reported.
        self._held_by_counts: Counter[str] = Counter()

    def _create_shared_escalations(self) -> "SharedEscalations | None":
        rules = self._job.rules
        if not (rules.escalation and self._job.config.costs.dedupe):
            return None
        from bulkgen.send.shared_escalations import SharedEscalations  # Most jobs have no second model.

        return SharedEscalations(self._run, rules, self._journal, self._writer, self._queue, self._attempt_tracker)

    def _create_packer(self) -> "Packer":
        """Return what makes packs and splits them. An open batch may hold packs even if the job makes none now."""
        from bulkgen.send.packing import Packer, PackSize  # Most jobs have no packs.

        return Packer(self._job, self._queue, PackSize(self._job.config.costs.pack, self._observer))

    async def run(self) -> SendResult:
        """Send rows until all are done or the run stops."""
        with closing(self._routes):
            if self._job.config.costs.budget is not None:
                await self._fetch_prices()
            async with self._checkpointer.running(self._stop_controller.abort, write_checkpoints=not self._is_preview):
                if self._has_batches:
                    await self._run_batches()
                else:
                    await self._run_live()
        finish_interrupted_attempts(self._journal)
        stop = self._final_stop()
        if self._run.command == "run" and not self._submits_batches:
            self._limits_store.save(self._routes.endpoints)
        if self._cost_tracker.budget:
            with self._journal.update_state() as job_state:
                self._cost_tracker.save_learned_prices(job_state.last_run)
        self._warn_about_endpoints(stop)
        return self._build_result(stop)

    async def _fetch_prices(self) -> None:
        """Fetch the prices that providers publish, so that the budget can reserve for the first request too."""
        for endpoint, credentials in zip(self._routes.endpoints, self._credentials, strict=True):
            if endpoint.profile.lists_prices:
                endpoint.prices.add_published(await fetch_price_list(credentials))

    # The loop

    async def _run_live(self) -> bool:
        """Send the live rows, and return whether some are left that wait for the budget which open batches hold."""
        self._dispatcher.awaits_batches = False
        try:
            await self._loop()
        finally:
            await self._tasks.cancel()
        self._dispatcher.handle_replies()
        self._tasks.discard_pending()
        self._writer.commit()

        if self._dispatcher.deferred_stop:
            self._stop_controller.request_stop(self._dispatcher.deferred_stop)
        if row_ids := self._cost_tracker.unaffordable_row_ids:
            self._stop_controller.request_stop(stops.for_unaffordable_rows(row_ids))
        for interrupted in self._dispatcher.in_flight.values():
            self._cost_tracker.totals.record(interrupted)
        self._report_progress()
        if self._stop_controller.error:
            raise self._stop_controller.error
        return self._dispatcher.awaits_batches

    async def _loop(self) -> None:
        stop_controller = self._stop_controller
        reported_at = -math.inf
        while True:
            self._dispatcher.handle_replies()
            now = self._clock.monotonic()
            stop_controller.poll(now, len(self._dispatcher.in_flight))
            is_paused = stop_controller.is_stopping or stop_controller.blocked_by
            wait_s = TICK_S if is_paused else self._dispatcher.dispatch(now)
            self._writer.commit()
            self._tasks.start_pending()

            if now - reported_at >= TICK_S:
                reported_at = now
                self._report_progress()
            is_finished = not self._tasks and (
                stop_controller.is_stopping or self._dispatcher.awaits_batches or not self._dispatcher.has_rows_left()
            )
            if is_finished or stop_controller.is_grace_over(now):
                return
            await self._tasks.wait(min(wait_s, TICK_S))

    async def _run_batches(self) -> None:
        """Hand control to the batch runner, which calls `_run_live` for any rows that have to be sent live."""
        # Most runs have no batches, and so do not need to load these modules.
        from bulkgen.send.batch.client import BatchClient
        from bulkgen.send.batch.runner import BatchRunner

        config = self._job.config
        client = BatchClient(self._credentials[0], config.retries, config.costs, self._clock, self._observer)
        self._workarounds.load_for_batches(self._journal.state().last_run, client.profile, self._run.started_at)
        async with aclosing(client):
            tracker, submitter = self._create_tracker_and_submitter(client)
            runner = BatchRunner(
                config.batches,
                config.retries,
                tracker=tracker,
                submitter=submitter,
                queue=self._queue,
                stop_controller=self._stop_controller,
                progress=self._progress,
                clock=self._clock,
            )
            try:
                await runner.run(self._run_live, self._report_progress)
            finally:
                await self._tasks.cancel()
            self._writer.commit()

            if submitter:
                with self._journal.update_state() as job_state:
                    submitter.save_capacity(job_state.last_run)
                    self._workarounds.save_for_batches(job_state.last_run, client.profile, self._run.started_at)
                if row_ids := self._cost_tracker.unaffordable_row_ids:
                    self._stop_controller.request_stop(stops.for_unaffordable_rows(row_ids))
            if self._stop_controller.error:
                raise self._stop_controller.error

    def _create_tracker_and_submitter(self, client: "BatchClient") -> "tuple[BatchTracker, BatchSubmitter | None]":
        """Return what follows this run's batches, and what submits new ones unless the run only collects or cancels."""
        from bulkgen.send.batch.builder import BatchBuilder
        from bulkgen.send.batch.capacity import QueueCapacity
        from bulkgen.send.batch.collector import BatchCollector
        from bulkgen.send.batch.submitter import BatchSubmitter
        from bulkgen.send.batch.tracker import BatchTracker
        from bulkgen.send.batch.verdicts import BatchVerdicts

        job = self._job
        config = job.config.batches
        store = BatchStore(self._journal)
        collector = BatchCollector(
            self._run,
            self._journal,
            self._writer,
            self._attempt_tracker,
            queue=self._queue,
            tasks=self._tasks,
            handler=self._handler,
            retry_policy=self._retry_policy,
            resume=self._dispatcher.resume,
            pack_size=job.config.costs.pack,
        )
        tracker = BatchTracker(client, store, collector, self._clock, due_s=config.due, cancel=job.cancel)
        if not config.batch or tracker.cancels_all:
            return tracker, None

        provider_max_rows = client.profile.batches.max_rows if client.profile.batches else 1
        max_rows = min(config.batch_rows or provider_max_rows, provider_max_rows)
        capacity = QueueCapacity(max_rows, self._journal.state().last_run)
        verdicts = None
        if judge_pool := self._routes.pools.get(JUDGE):
            verdicts = BatchVerdicts(job, self._journal, self._queue, self._cost_tracker, judge_pool.endpoints[0])
        assert self._packer is not None
        builder = BatchBuilder(
            job,
            client,
            store=store,
            capacity=capacity,
            collector=collector,
            verdicts=verdicts,
            pack_size=self._packer.size,
            judge_trial=self._judge_trial,
            queue=self._queue,
            encoder=self._encoder,
            cost_tracker=self._cost_tracker,
            outcomes=self._outcomes,
            stop_controller=self._stop_controller,
            clock=self._clock,
        )
        submitter = BatchSubmitter(
            client,
            store=store,
            capacity=capacity,
            builder=builder,
            tracker=tracker,
            checkpointer=self._checkpointer,
            stop_controller=self._stop_controller,
            clock=self._clock,
        )
        return tracker, submitter

    # Progress and the result

    def _report_progress(self) -> None:
        progress = self._progress
        totals = self._cost_tracker.totals
        endpoints = self._routes.job_pool.endpoints
        progress.cost_usd = totals.cost_usd
        progress.tokens = totals.tokens
        progress.unpriced_requests = totals.unpriced
        progress.in_flight = len(self._dispatcher.in_flight)
        progress.bottleneck = self._stop_controller.blocked_by or self._dispatcher.held_by
        progress.learned_per_second = endpoints[0].limiter.learned_limits.per_second
        progress.endpoints = {
            endpoint.config.name: endpoint.describe_state() for endpoint in endpoints if endpoint.config.name
        }
        self._held_by_counts[progress.bottleneck] += 1
        self._observer.on_progress(progress)

    def _final_stop(self) -> Stop | None:
        """Return the stop to report. Raise RunError if rows are unfinished although nothing stopped the run."""
        stop = self._stop_controller.stop or self._judge_trial.find_stop()
        all_done = self._progress.done >= self._progress.total
        if stop is None:
            if not all_done and not self._has_batches:
                raise RunError("Work on some rows was cancelled, perhaps by a tool or the check. Run again to go on.")
            return None
        if stop.reason in stops.REASONS_FOR_UNSENT_ROWS and all_done and not BatchStore(self._journal).open_batches():
            return None
        return stop

    def _warn_about_endpoints(self, stop: Stop | None) -> None:
        """Report the endpoints that failed, unless the run's stop message already does."""
        named = [endpoint for endpoint in self._routes.endpoints if endpoint.config.name]
        for endpoint in named:
            if endpoint.retired and endpoint.retired != stop:
                self._observer.alert(f"Retired for this run. {endpoint.retired.message}")
        for endpoint in named:
            if endpoint.health.is_down and not stop:
                self._observer.warn(f"{_describe_endpoint(endpoint)} was not answering.")
        for endpoint in chain.from_iterable(pool.find_refusing() for pool in self._routes.pools.values()):
            if failure := endpoint.refusals.last_failure:
                problem = f"{_describe_endpoint(endpoint)} answered none of its last {endpoint.refusals.rows:,} rows"
                cause = f"{failure.code}: {shorten(failure.message, 300)}"
                self._observer.alert(f"{problem}, so the others were used instead. ({cause})")

    def _build_result(self, stop: Stop | None) -> SendResult:
        pool = self._routes.job_pool
        limits = LearnedLimits() if pool.has_several else pool.endpoints[0].limiter.learned_limits
        frequent_causes = (cause for cause, count in self._held_by_counts.most_common(2) if cause and count > 1)
        rate_limits = structs.asdict(limits) | {"held_by": next(frequent_causes, None)}
        retired = {
            endpoint.config.name: endpoint.retired.reason
            for endpoint in pool.endpoints
            if endpoint.config.name and endpoint.retired
        }
        return SendResult(self._cost_tracker.totals, stop, rate_limits, retired)


def _describe_endpoint(endpoint: Endpoint) -> str:
    table = f"[{endpoint.config.route}]: " if endpoint.config.route else ""
    return f"{table}Endpoint {endpoint.config.name}"
