"""The loop that sends a run's rows, as fast as the endpoints and the budget allow.

Each iteration handles the replies that have arrived, dispatches the rows that may be sent, commits the journal once,
and only then starts the new requests. So an attempt is committed before it is sent, and a reply is committed before
another request takes its place.
"""

import asyncio
import math
from collections import Counter, defaultdict, deque
from contextlib import ExitStack, aclosing, closing
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from bulkgen.errors import RunError
from bulkgen.plan.planner import Plan
from bulkgen.providers.endpoints import INITIAL_CONCURRENCY, Credentials
from bulkgen.providers.price_list import fetch_price_list
from bulkgen.providers.reply import Reply
from bulkgen.records import Attempt, LearnedLimits, Run, Usage
from bulkgen.runtime import Progress, RunContext, Stop
from bulkgen.send import stops
from bulkgen.send.attempts import AttemptTracker
from bulkgen.send.budget import Reservation
from bulkgen.send.checkpoint import Checkpointer
from bulkgen.send.costs import CostTracker
from bulkgen.send.encoder import RequestEncoder, invalid_input
from bulkgen.send.endpoint_setup import LearnedLimitsStore, create_endpoints
from bulkgen.send.endpoints import Endpoint, EndpointPool
from bulkgen.send.handler import ReplyHandler, ReplyRecorder
from bulkgen.send.outcomes import MAX_FAILURES_BEFORE_FIRST_ANSWER, OutcomeTracker
from bulkgen.send.processor import ReplyProcessor
from bulkgen.send.queue import SendQueue
from bulkgen.send.rate_limit.rate import SentRequest
from bulkgen.send.reply_limits import ReplyLimits
from bulkgen.send.retries import RetryPolicy
from bulkgen.send.stops import TICK_S, SendResult, StopController
from bulkgen.send.tasks import TaskQueue
from bulkgen.send.work_item import WorkItem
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

# To bound memory, no new row is started while this many rows are waiting to be sent again, are running tools or
# validators, or are blocked on particular endpoints.
MAX_DELAYED_ROWS = 4096
MAX_PROCESSING_ROWS = 1024
MAX_BLOCKED_ROWS = 1024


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


class _CompletedCall(Struct, gc=False):
    """A reply that has arrived and has not been handled yet."""

    item: WorkItem
    endpoint: Endpoint
    started: Attempt
    permit: SentRequest
    reply: Reply
    received_at: float


class Scheduler:
    """Sends the rows of one run. `dispatch` starts requests, and their replies go to `ReplyHandler.handle`."""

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
        self._worker = worker

        self._is_preview = run.command == "preview"
        self._submits_batches = config.batches.batch and not self._is_preview
        self._has_batches = not self._is_preview and (config.batches.batch or bool(BatchStore(journal).open_batches()))
        self._rows_may_have_stopped_last_run = _last_stop_reason(journal) in stops.REASONS_ROWS_CAN_CAUSE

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
        self._queue = SendQueue(journal, job.overrides, use_batches=self._submits_batches)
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
        )
        self._attempt_tracker = AttemptTracker(run, self._writer, self._cost_tracker)
        self._reply_limits = ReplyLimits(min(row_count, config.rate_limits.concurrency or row_count))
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
        self._endpoint_pool = EndpointPool(endpoints, self._stop_controller, job.is_default_model)
        self._outcomes = OutcomeTracker(
            run=run,
            rules=job.rules,
            attempts_per_run=config.retries.attempts,
            journal=journal,
            writer=self._writer,
            attempt_tracker=self._attempt_tracker,
            stop_controller=self._stop_controller,
            progress=self._progress,
            observer=self._observer,
            job_has_answers=run.command != "run" or plan.counts.kinds["unchanged"] > 0,
        )
        self._retry_policy = RetryPolicy(
            config.retries,
            queue=self._queue,
            endpoint_pool=self._endpoint_pool,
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
        )
        self._handler = ReplyHandler(
            config.connection,
            recorder=recorder,
            processor=self._processor,
            retry_policy=self._retry_policy,
            outcomes=self._outcomes,
            stop_controller=self._stop_controller,
            observer=self._observer,
        )

        # The attempts whose replies have not been handled, by number.
        self._in_flight: dict[int, Attempt] = {}
        self._completed: list[_CompletedCall] = []
        # A row that has been taken from the queue and has to wait. No other row is taken until it has been sent.
        self._next_item: WorkItem | None = None
        # Rows that wait for particular endpoints while other rows go ahead, by the indexes of those endpoints.
        self._blocked: dict[tuple[int, ...], deque[WorkItem]] = defaultdict(deque)
        # The stop to report at the end if rows were left pending because their only endpoints are unavailable.
        self._deferred_stop: Stop | None = None
        # What is making rows wait at the moment, and how often each cause has been reported.
        self._held_by = ""
        self._held_by_counts: Counter[str] = Counter()

    async def run(self) -> SendResult:
        """Send rows until all are done or the run stops."""
        with closing(self._endpoint_pool):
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
            self._limits_store.save(self._endpoint_pool.endpoints)
        if self._cost_tracker.budget:
            with self._journal.update_state() as job_state:
                self._cost_tracker.save_learned_prices(job_state.last_run)
        self._warn_about_endpoints(stop)
        return self._build_result(stop)

    def dispatch(self, now: float) -> float:
        """Start an attempt for every row that may be sent now. Return the seconds until another row might be."""
        pool = self._endpoint_pool
        wall_time = self._clock.wall()
        for endpoint in pool.endpoints:
            if endpoint.health.is_down and not endpoint.limiter.in_flight:
                self._retry_policy.check_patience(endpoint, now)

        wait_s = math.inf
        for items in self._blocked.values():
            while items:
                if delay_s := self._try_send(items[0], pool.candidates(items[0]), now, wall_time):
                    wait_s = min(wait_s, delay_s)
                    break
                items.popleft()
        wait_s = min(wait_s, self._dispatch_from_queue(now, wall_time))
        return 0.0 if self._resolve_ambiguous_errors() else wait_s

    async def _fetch_prices(self) -> None:
        """Fetch the prices that providers publish, so that the budget can reserve for the first request too."""
        for endpoint, credentials in zip(self._endpoint_pool.endpoints, self._credentials, strict=True):
            if endpoint.profile.lists_prices:
                endpoint.prices.add_published(await fetch_price_list(credentials))

    # The loop

    async def _run_live(self) -> None:
        try:
            await self._loop()
        finally:
            await self._tasks.cancel()
        self._handle_replies()
        self._tasks.discard_pending()
        self._writer.commit()

        if self._deferred_stop:
            self._stop_controller.request_stop(self._deferred_stop)
        if row_ids := self._cost_tracker.unaffordable_row_ids:
            self._stop_controller.request_stop(stops.for_unaffordable_rows(row_ids))
        for interrupted in self._in_flight.values():
            self._cost_tracker.totals.record(interrupted)
        self._report_progress()
        if self._stop_controller.error:
            raise self._stop_controller.error

    async def _loop(self) -> None:
        stop_controller = self._stop_controller
        reported_at = -math.inf
        while True:
            self._handle_replies()
            now = self._clock.monotonic()
            stop_controller.poll(now, len(self._in_flight))
            is_paused = stop_controller.is_stopping or stop_controller.blocked_by
            wait_s = TICK_S if is_paused else self.dispatch(now)
            self._writer.commit()
            self._tasks.start_pending()

            if now - reported_at >= TICK_S:
                reported_at = now
                self._report_progress()
            is_finished = not self._tasks and (stop_controller.is_stopping or not self._has_rows_left())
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
            resume=self._resume,
        )
        tracker = BatchTracker(client, store, collector, self._clock, due_s=config.due, cancel=job.cancel)
        if not config.batch or tracker.cancels_all:
            return tracker, None

        provider_max_rows = client.profile.batches.max_rows if client.profile.batches else 1
        max_rows = min(config.batch_rows or provider_max_rows, provider_max_rows)
        capacity = QueueCapacity(max_rows, self._journal.state().last_run)
        builder = BatchBuilder(
            job,
            client,
            store=store,
            capacity=capacity,
            collector=collector,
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

    def _has_rows_left(self) -> bool:
        return bool(self._next_item or self._queue or any(self._blocked.values()))

    # Choosing the next row

    def _dispatch_from_queue(self, now: float, wall_time: float) -> float:
        """Send queued rows until one has to wait. Return the seconds until another row might be sent."""
        pool = self._endpoint_pool
        wait_s = math.inf
        self._held_by = ""
        while self._may_take_item():
            item = self._next_item or self._take_item(now)
            if item is None:
                break
            self._next_item = None
            candidates = pool.candidates(item)
            delay_s = self._try_send(item, candidates, now, wall_time)
            if not delay_s:
                continue
            wait_s = min(wait_s, delay_s)
            if not pool.has_active_besides(candidates) or sum(map(len, self._blocked.values())) >= MAX_BLOCKED_ROWS:
                self._next_item = item
                return wait_s
            indexes = tuple(sorted(endpoint.index for endpoint in candidates))
            self._blocked[indexes].append(item)

        if self._processor.active_rows >= MAX_PROCESSING_ROWS:
            self._held_by = "tools and checks"
        if self._may_take_item():
            wait_s = min(wait_s, self._queue.next_ready_at - now)
        return wait_s

    def _may_take_item(self) -> bool:
        """Return False while ambiguous errors have paused the only endpoint, so that the next row can be a probe."""
        if self._endpoint_pool.has_several:
            return True
        return self._retry_policy.ambiguous_errors[0].allows_request(len(self._in_flight))

    def _take_item(self, now: float) -> WorkItem | None:
        """Return the next row that needs a request.

        On the way, start processing any row that has a stored reply, and fail any that has no attempts left.
        """
        while not self._stop_controller.is_stopping:
            item = self._queue.take(now, probe=self._needs_probe(), max_delayed=self._max_delayed_rows())
            if item is None:
                break
            if item.unprocessed_reply:
                self._resume(item)
            elif item.retries.last_failure and self._retry_policy.is_exhausted(item):
                self._outcomes.fail(item, item.retries.last_failure)
            else:
                return item
        return None

    def _resume(self, item: WorkItem) -> None:
        """Start the tools or validators for a row's stored reply, and go on at the endpoint that gave it."""
        reply = item.unprocessed_reply
        assert reply
        endpoint = self._endpoint_pool.find_origin(reply)
        is_origin = reply.endpoint and reply.provider in (None, endpoint.profile.name)
        reply = structs.replace(reply, endpoint=endpoint.config.name if is_origin else None)
        self._processor.start(item, reply, endpoint)

    def _needs_probe(self) -> bool:
        """Return whether to take the next row from the end of the input, to find out if failures depend on the row."""
        if self._rows_may_have_stopped_last_run and self._progress.done == self._progress.failed:
            return True  # The first rows would stop this run too, so others go first until one is answered.
        pool = self._endpoint_pool
        ambiguous_errors = self._retry_policy.ambiguous_errors
        if pool.has_several:
            return pool.are_all_down or any(errors.needs_probe for errors in ambiguous_errors)
        # This is the same test without the generators, since it runs for every row.
        return pool.endpoints[0].health.is_down or ambiguous_errors[0].needs_probe

    def _max_delayed_rows(self) -> int:
        if self._processor.active_rows >= MAX_PROCESSING_ROWS:
            return 0
        if self._outcomes.job_has_answers or self._endpoint_pool.are_all_down:
            return MAX_DELAYED_ROWS
        # Until a job has had one good answer, it risks only as many rows as it takes to see that they all fail.
        return MAX_FAILURES_BEFORE_FIRST_ANSWER

    # Sending one row

    def _try_send(self, item: WorkItem, candidates: list[Endpoint], now: float, wall_time: float) -> float:
        """Send the row to the first candidate whose limits and prices allow it.

        Return 0 if the row was sent, failed or skipped. Otherwise return the seconds until it is worth trying again.
        """
        if not candidates:
            self._skip_unroutable(item)
            return 0.0
        if self._endpoint_pool.has_several and self._is_at_job_concurrency():
            return math.inf

        wait_s = math.inf
        over_budget: list[Reservation] = []
        for endpoint in candidates:
            if not self._retry_policy.ambiguous_errors[endpoint.index].allows_request(endpoint.limiter.in_flight):
                continue
            # Any encoding is good enough for an estimate, so the row is encoded again only once an endpoint is free.
            if not item.payload.body and not self._encode(item, endpoint):
                return 0.0
            estimate = self._cost_tracker.estimate_usage(item)
            if delay_s := endpoint.wait_time(now, estimate.total_tokens or 0):
                wait_s = min(wait_s, delay_s)
                self._held_by = endpoint.held_by
                continue
            if item.payload.endpoint_index != endpoint.index and not self._encode(item, endpoint):
                return 0.0
            reservation = self._find_reservation(item, endpoint, wall_time)
            if reservation is None or self._budget_allows(reservation, wall_time, over_budget):
                reply_limit = reservation.reply_limit if reservation else 0
                if not reply_limit or self._encode(item, endpoint, reply_limit):
                    self._start_call(item, endpoint, estimate, reservation, now, wall_time)
                return 0.0

        if len(over_budget) == len(candidates):
            return self._handle_over_budget(item, over_budget, wall_time)
        return wait_s

    def _skip_unroutable(self, item: WorkItem) -> None:
        """Leave the row pending if its endpoints are unavailable, or fail it if it was refused or none serves it."""
        if item.routing.refusal:
            self._retry_policy.refusal_router.fail_unroutable(item)
        elif stop := self._endpoint_pool.explain_no_candidates(item):
            self._deferred_stop = stop
        else:
            problem = f'Every endpoint names a model of its own, so none can be asked for "{item.request.model}".'
            self._outcomes.fail(item, invalid_input(problem))

    def _is_at_job_concurrency(self) -> bool:
        """Return whether the job's limit on requests in flight, which covers all endpoints together, is reached."""
        in_flight = len(self._in_flight)
        if in_flight >= INITIAL_CONCURRENCY and not self._outcomes.run_has_answers:
            self._held_by = "the first reply"
            return True
        if in_flight >= (self._job.config.rate_limits.concurrency or math.inf):
            self._held_by = "concurrency"
            return True
        return False

    def _encode(self, item: WorkItem, endpoint: Endpoint, reply_limit: int = 0) -> bool:
        """Encode the row for this endpoint. If that is not possible, fail the row and return False."""
        failure = self._encoder.encode(item, endpoint.config, endpoint.index, reply_limit)
        if failure:
            self._outcomes.fail(item, failure)
        return failure is None

    def _find_reservation(self, item: WorkItem, endpoint: Endpoint, wall_time: float) -> Reservation | None:
        """Return what the encoded request has to reserve, with a limit for its reply if it needs one."""
        cost_tracker = self._cost_tracker
        if cost_tracker.budget is None:
            return None
        # It is better to wait for the requests in flight than to make do with what they have not reserved.
        affordable = cost_tracker.affordable_reply_tokens(item, endpoint, wall_time, is_alone=not self._in_flight)
        if affordable is None:
            return cost_tracker.worst_case(item, endpoint)
        return cost_tracker.worst_case(item, endpoint, self._reply_limits.choose(item, affordable))

    def _budget_allows(self, reservation: Reservation, wall_time: float, over_budget: list[Reservation]) -> bool:
        """Return whether the request may be sent now. Add it to `over_budget` if what is left cannot cover it."""
        budget = self._cost_tracker.budget
        assert budget
        self._held_by = "the budget"
        if budget.covers(reservation, wall_time):
            return budget.allows_concurrent(reservation, len(self._in_flight), wall_time)
        over_budget.append(reservation)
        return False

    def _handle_over_budget(self, item: WorkItem, reservations: list[Reservation], wall_time: float) -> float:
        """Skip the row, wait for the requests in flight to release their reservations, or stop if there are none."""
        budget = self._cost_tracker.budget
        assert budget
        if self._cost_tracker.skip_if_unaffordable(item, *reservations):
            self._outcomes.add_rows(self._queue.admit_over_limit())
            return 0.0
        if not self._tasks:
            self._stop_controller.request_stop(stops.for_budget(self._job.config.costs, budget, wall_time))
        return math.inf

    def _start_call(
        self,
        item: WorkItem,
        endpoint: Endpoint,
        estimate: Usage,
        reservation: Reservation | None,
        now: float,
        wall_time: float,
    ) -> None:
        """Record the attempt and queue its call, which starts after the next commit."""
        self._retry_policy.ambiguous_errors[endpoint.index].record_request()
        self._endpoint_pool.record_request(endpoint)
        permit = endpoint.acquire(now, estimate.total_tokens or 0, len(item.payload.body))
        started = self._attempt_tracker.start_attempt(item, endpoint, estimate, reservation, wall_time)
        self._in_flight[started.number] = started
        self._tasks.add(self._send(item, endpoint, started, permit))

    async def _send(self, item: WorkItem, endpoint: Endpoint, started: Attempt, permit: SentRequest) -> None:
        reply = await self._worker.send(endpoint.index, item.payload.body)
        self._completed.append(_CompletedCall(item, endpoint, started, permit, reply, self._clock.monotonic()))

    # Replies

    def _handle_replies(self) -> None:
        """Handle the replies that have arrived. Doing this for many at once takes far less CPU than one by one."""
        completed = self._completed
        self._completed = []
        for call in completed:
            del self._in_flight[call.started.number]
            body_bytes = len(call.item.payload.body)  # The handler drops the body if it puts the row back.
            estimated_tokens = call.started.usage.total_tokens or 0
            if self._cost_tracker.budget:
                self._reply_limits.record_reply(call.item, call.reply)
            attempt = self._handler.handle(call.item, call.started, call.reply, call.endpoint, call.permit.sent_at)
            used_tokens = attempt.usage.total_tokens or 0
            if not used_tokens and not call.reply.failure:
                used_tokens = estimated_tokens
            call.endpoint.release(call.received_at, call.permit, call.reply, body_bytes, used_tokens - estimated_tokens)

    def _resolve_ambiguous_errors(self) -> bool:
        """Resolve ambiguous errors wherever no other row can be tried. Return whether an endpoint was retired."""
        is_idle = not self._tasks
        any_retired = False
        for endpoint, errors in zip(self._endpoint_pool.endpoints, self._retry_policy.ambiguous_errors, strict=True):
            is_stuck = not endpoint.limiter.in_flight and not errors.allows_request(0)
            is_out_of_rows = is_idle and not self._has_rows_left()
            if not (is_stuck or is_out_of_rows):
                continue
            if refused_rows := errors.resolve():
                stop = stops.for_job_failure(refused_rows[-1].failure, endpoint.profile)
                self._retry_policy.fail_over(endpoint, stop, *(refused.item for refused in refused_rows))
                any_retired = True
        return any_retired

    # Progress and the result

    def _report_progress(self) -> None:
        progress = self._progress
        totals = self._cost_tracker.totals
        endpoints = self._endpoint_pool.endpoints
        progress.cost_usd = totals.cost_usd
        progress.tokens = totals.tokens
        progress.unpriced_requests = totals.unpriced
        progress.in_flight = len(self._in_flight)
        progress.bottleneck = self._stop_controller.blocked_by or self._held_by
        progress.learned_per_second = endpoints[0].limiter.learned_limits.per_second
        progress.endpoints = {
            endpoint.config.name: endpoint.describe_state() for endpoint in endpoints if endpoint.config.name
        }
        self._held_by_counts[progress.bottleneck] += 1
        self._observer.on_progress(progress)

    def _final_stop(self) -> Stop | None:
        """Return the stop to report. Raise RunError if rows are unfinished although nothing stopped the run."""
        stop = self._stop_controller.stop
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
        named = [endpoint for endpoint in self._endpoint_pool.endpoints if endpoint.config.name]
        for endpoint in named:
            if endpoint.retired and endpoint.retired != stop:
                self._observer.alert(f"Retired for this run. {endpoint.retired.message}")
        for endpoint in named:
            if endpoint.health.is_down and not stop:
                self._observer.warn(f"Endpoint {endpoint.config.name} was not answering.")
        for endpoint in self._endpoint_pool.find_refusing():
            if failure := endpoint.refusals.last_failure:
                problem = f"Endpoint {endpoint.config.name} answered none of its last {endpoint.refusals.rows:,} rows"
                cause = f"{failure.code}: {shorten(failure.message, 300)}"
                self._observer.alert(f"{problem}, so the others were used instead. ({cause})")

    def _build_result(self, stop: Stop | None) -> SendResult:
        pool = self._endpoint_pool
        limits = LearnedLimits() if pool.has_several else pool.endpoints[0].limiter.learned_limits
        frequent_causes = (cause for cause, count in self._held_by_counts.most_common(2) if cause and count > 1)
        rate_limits = structs.asdict(limits) | {"held_by": next(frequent_causes, None)}
        retired = {
            endpoint.config.name: endpoint.retired.reason
            for endpoint in pool.endpoints
            if endpoint.config.name and endpoint.retired
        }
        return SendResult(self._cost_tracker.totals, stop, rate_limits, retired)


def _last_stop_reason(journal: Journal) -> str | None:
    """Return why the latest earlier run that sent any request stopped, or None if it finished."""
    for run in reversed(journal.runs()[:-1]):
        if run.totals and run.totals.requests:
            return run.stopped
    return None
