"""Chooses the next row and its endpoint, starts its request when the limits allow, and hands on the reply."""

import math
from collections import defaultdict, deque
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from bulkgen.plan.prepare import PreparedJob
from bulkgen.providers.endpoints import INITIAL_CONCURRENCY
from bulkgen.providers.reply import Reply
from bulkgen.records import JUDGE, Attempt, Usage
from bulkgen.runtime import Clock, Progress, Stop
from bulkgen.send import stops
from bulkgen.send.attempts import AttemptTracker
from bulkgen.send.budget import Reservation
from bulkgen.send.costs import CostTracker
from bulkgen.send.encoder import RequestEncoder, invalid_input
from bulkgen.send.endpoints import Endpoint, EndpointPool
from bulkgen.send.handler import ReplyHandler
from bulkgen.send.judge_trial import JudgeTrial
from bulkgen.send.outcomes import MAX_FAILURES_BEFORE_FIRST_ANSWER, OutcomeTracker
from bulkgen.send.queue import SendQueue
from bulkgen.send.rate_limit.rate import SentRequest
from bulkgen.send.reply_limits import ReplyLimits
from bulkgen.send.retries import RetryPolicy
from bulkgen.send.routes import Routes
from bulkgen.send.stops import StopController
from bulkgen.send.tasks import TaskQueue
from bulkgen.send.work_item import WorkItem
from bulkgen.send.worker import Worker
from bulkgen.state.journal import Journal

if TYPE_CHECKING:
    from bulkgen.send.packing import Packer

# To bound memory, no new row is started while this many rows are waiting to be sent again, are running tools or
# validators, or are blocked on particular endpoints. Whatever waits to be sent is assumed to be a full pack.
MAX_DELAYED_ROWS = 4096
MAX_PROCESSING_ROWS = 1024
MAX_BLOCKED_ROWS = 1024


class _CompletedCall(Struct, gc=False):
    """A reply that has arrived and has not been handled yet."""

    item: WorkItem
    endpoint: Endpoint
    started: Attempt
    permit: SentRequest
    reply: Reply
    received_at: float


class Dispatcher:
    """Starts live requests in `dispatch`, and passes their replies to `ReplyHandler.handle` in `handle_replies`."""

    def __init__(
        self,
        job: PreparedJob,
        journal: Journal,
        *,
        worker: Worker,
        routes: Routes,
        queue: SendQueue,
        tasks: TaskQueue,
        encoder: RequestEncoder,
        cost_tracker: CostTracker,
        attempt_tracker: AttemptTracker,
        handler: ReplyHandler,
        retry_policy: RetryPolicy,
        judge_trial: JudgeTrial,
        outcomes: OutcomeTracker,
        stop_controller: StopController,
        progress: Progress,
        clock: Clock,
        packer: "Packer | None",
    ) -> None:
        self._job = job
        self._worker = worker
        self._routes = routes
        self._queue = queue
        self._tasks = tasks
        self._encoder = encoder
        self._cost_tracker = cost_tracker
        self._attempt_tracker = attempt_tracker
        self._handler = handler
        self._processor = handler.processor
        self._retry_policy = retry_policy
        self._judge_trial = judge_trial
        self._outcomes = outcomes
        self._stop_controller = stop_controller
        self._progress = progress
        self._clock = clock
        pack_size = job.config.costs.pack
        self._packer = packer
        self._max_delayed_calls = MAX_DELAYED_ROWS // pack_size
        self._max_blocked_calls = MAX_BLOCKED_ROWS // pack_size
        self._has_several_endpoints = len(routes.endpoints) > 1
        self._rows_may_have_stopped_last_run = _last_stop_reason(journal) in stops.REASONS_ROWS_CAN_CAUSE
        max_in_flight = min(progress.total, job.config.rate_limits.concurrency or progress.total)
        self._reply_limits = {route: ReplyLimits(max_in_flight) for route in routes.pools}

        # The attempts whose replies have not been handled, by number.
        self.in_flight: dict[int, Attempt] = {}
        self._completed: list[_CompletedCall] = []
        # For each route, a row that has been taken from the queue and has to wait. No other is taken before it is sent.
        self._next_items: dict[str, WorkItem] = {}
        # Rows that wait for particular endpoints while other rows go ahead, by the indexes of those endpoints.
        self._blocked: dict[tuple[int, ...], deque[WorkItem]] = defaultdict(deque)
        self._judgements = None
        if job.judge:
            from bulkgen.state.judgements import JudgementStore  # Most jobs have no judge.

            self._judgements = JudgementStore(journal)
        # For each verdict that is in flight, the other rows that need it, by its key.
        self._rows_by_verdict: dict[str, list[WorkItem]] = {}
        self._rows_sharing_verdicts = 0
        # The keys of the judge's replies that have been handled since the last commit.
        self._uncommitted_keys: set[str] = set()
        # Whether the budget holds back a later route's request. What is left must then not go to a new row.
        self._is_budget_needed = False
        # Whether the last dispatch ended at a row that needs what an open batch has reserved of the budget.
        self.awaits_batches = False
        # The stop to report at the end if rows were left pending because their only endpoints are unavailable.
        self.deferred_stop: Stop | None = None
        # What is making rows wait at the moment.
        self.held_by = ""

    def dispatch(self, now: float) -> float:
        """Start an attempt for every row that may be sent now. Return the seconds until another row might be."""
        wall_time = self._clock.wall()
        for endpoint in self._routes.endpoints:
            if endpoint.health.is_down and not endpoint.in_flight:
                self._retry_policy.check_patience(endpoint, now)

        wait_s = math.inf
        pools = self._routes.pools
        self._is_budget_needed = False
        self.awaits_batches = False
        for items in self._blocked.values():
            while items:
                if delay_s := self._try_send(items[0], pools[items[0].route].candidates(items[0]), now, wall_time):
                    wait_s = min(wait_s, delay_s)
                    break
                items.popleft()
        self.held_by = ""
        for pool in pools.values():
            wait_s = min(wait_s, self._dispatch_from_queue(pool, now, wall_time))
        return 0.0 if self._resolve_ambiguous_errors() else wait_s

    def has_rows_left(self) -> bool:
        return bool(self._next_items or self._queue or self._packer or any(self._blocked.values()))

    # Choosing the next row

    def _dispatch_from_queue(self, pool: EndpointPool, now: float, wall_time: float) -> float:
        """Send a route's queued rows until one has to wait. Return the seconds until another row might be sent."""
        route = pool.route
        wait_s = math.inf
        while self._may_take_item(pool):
            item = self._next_items.pop(route, None) or self._take_item(route, now)
            if item is None:
                break
            candidates = pool.candidates(item)
            delay_s = self._try_send(item, candidates, now, wall_time)
            if not delay_s:
                continue
            wait_s = min(wait_s, delay_s)
            if (
                not pool.has_active_besides(candidates)
                or sum(map(len, self._blocked.values())) >= self._max_blocked_calls
            ):
                self._next_items[route] = item
                return wait_s
            indexes = tuple(sorted(endpoint.index for endpoint in candidates))
            self._blocked[indexes].append(item)

        if self._processor.active_rows >= MAX_PROCESSING_ROWS:
            self.held_by = "tools and checks"
        elif not route and (full_route := self._find_full_route()):
            self.held_by = f"[{full_route}]"
        if self._may_take_item(pool):
            wait_s = min(wait_s, self._queue.next_ready_at(route) - now)
        return wait_s

    def _may_take_item(self, pool: EndpointPool) -> bool:
        """Return False while ambiguous errors have paused the only endpoint, so that the next row can be a probe."""
        if pool.has_several:
            return True
        endpoint = pool.endpoints[0]
        return self._retry_policy.ambiguous_errors[endpoint.index].allows_request(endpoint.in_flight)

    def _take_item(self, route: str, now: float) -> WorkItem | None:
        """Return the next row or pack that needs a request on this route.

        On the way, start processing any row that has a stored reply, and fail any that has no attempts left.
        """
        while not self._stop_controller.is_stopping:
            if route:
                item = self._queue.take_delayed(route, now)
            else:
                item = self._queue.take(now, probe=self._needs_probe(), max_delayed=self._max_delayed_rows())
            if item is None:
                # Rows that are held for a pack wait for as long as like rows may still come.
                if self._packer and not (route or self._queue.has_unstarted_rows):
                    return self._packer.flush()
                break
            if item.unprocessed_reply:
                self.resume(item)
            elif item.route != route:
                self._queue.put(item)
                self._tasks.wake()  # That route has had its turn in this iteration.
            elif item.is_escalated and self._outcomes.shares_escalation(item):
                continue
            elif item.retries.last_failure and self._retry_policy.is_exhausted(item):
                self._outcomes.fail(item, item.retries.last_failure)
            elif self._packer is None:
                return item
            elif not route and self._routes.job_pool.are_all_down:
                # A probe goes alone, because one bad row in every pack would look like an outage.
                item.max_pack_size = 1
                return item
            elif call := self._packer.add(item):
                return call
        return None

    def resume(self, item: WorkItem) -> None:
        """Start the tools or validators for a row's stored reply, and go on at the endpoint that gave it."""
        reply = item.unprocessed_reply
        assert reply
        endpoint = self._routes.find_origin(reply)
        is_origin = reply.endpoint and reply.provider in (None, endpoint.profile.name)
        reply = structs.replace(reply, endpoint=endpoint.config.name if is_origin else None)
        self._processor.start(item, reply, endpoint)

    def _needs_probe(self) -> bool:
        """Return whether to take the next row from the end of the input, to find out if failures depend on the row."""
        if self._rows_may_have_stopped_last_run and self._progress.done == self._progress.failed:
            return True  # The first rows would stop this run too, so others go first until one is answered.
        pool = self._routes.job_pool
        ambiguous_errors = self._retry_policy.ambiguous_errors
        if pool.has_several:
            return pool.are_all_down or any(ambiguous_errors[each.index].needs_probe for each in pool.endpoints)
        # This is the same test without the generators, since it runs for every row.
        return pool.endpoints[0].health.is_down or ambiguous_errors[0].needs_probe

    def _max_delayed_rows(self) -> int:
        if self._processor.active_rows >= MAX_PROCESSING_ROWS:
            return 0
        if self._routes.later_routes and (self._is_budget_needed or self._find_full_route()):
            return 0
        if self._outcomes.job_has_answers or self._routes.job_pool.are_all_down:
            return self._max_delayed_calls
        # Until a job has had one good answer, it risks only as many rows as it takes to see that they all fail.
        return MAX_FAILURES_BEFORE_FIRST_ANSWER

    def _find_full_route(self) -> str | None:
        """Return a later route that so many rows are waiting for that no more should be started."""
        routes = self._routes
        return next((route for route in routes.later_routes if self._backlog(route) >= routes.max_backlog(route)), None)

    def _backlog(self, route: str) -> int:
        """Return the number of rows that wait to be sent on a later route."""
        blocked = sum(len(items) for items in self._blocked.values() if items and items[0].route == route)
        if route == JUDGE:
            blocked += self._rows_sharing_verdicts
        return self._queue.count_delayed(route) + blocked + (route in self._next_items)

    # Sending one row

    def _try_send(self, item: WorkItem, candidates: list[Endpoint], now: float, wall_time: float) -> float:
        """Send the row to the first candidate whose limits and prices allow it.

        Return 0 if the row was sent, failed or skipped. Otherwise return the seconds until it is worth trying again.
        """
        if item.purpose == JUDGE and (self._share_verdict(item) or self._judge_trial.withholds(item)):
            return 0.0
        if not candidates:
            self._skip_unroutable(item)
            return 0.0
        if self._has_several_endpoints and self._is_at_job_concurrency():
            return math.inf
        if self._is_budget_needed and not item.route:
            # This row was taken earlier. Such rows would otherwise use each reservation that a reply releases.
            self.held_by = "the budget"
            return math.inf

        wait_s = math.inf
        over_budget: list[Reservation] = []
        for endpoint in candidates:
            if not self._retry_policy.ambiguous_errors[endpoint.index].allows_request(endpoint.in_flight):
                continue
            # Any encoding is good enough for an estimate, so the row is encoded again only once an endpoint is free.
            if not item.payload.body and not self._encode(item, endpoint):
                return 0.0
            estimate = self._cost_tracker.estimate_usage(item)
            if delay_s := endpoint.wait_time(now, estimate.total_tokens or 0):
                wait_s = min(wait_s, delay_s)
                self.held_by = endpoint.held_by
                continue
            if item.payload.endpoint_index != endpoint.index and not self._encode(item, endpoint):
                return 0.0
            reservation = self._find_reservation(item, endpoint, wall_time)
            if reservation is None or self._budget_allows(reservation, wall_time, over_budget):
                reply_limit = reservation.reply_limit if reservation else 0
                if not reply_limit or self._encode(item, endpoint, reply_limit):
                    self._start_call(item, endpoint, estimate, reservation, now, wall_time)
                return 0.0
            if item.route:
                self._is_budget_needed = True

        if len(over_budget) == len(candidates):
            return self._handle_over_budget(item, over_budget, wall_time)
        return wait_s

    def _share_verdict(self, item: WorkItem) -> bool:
        """Let a row use the verdict that another row has bought or is buying, and return whether there is one."""
        key = item.judge_key
        if key in self._rows_by_verdict:
            self._rows_by_verdict[key].append(item)
            self._rows_sharing_verdicts += 1
        elif key in self._uncommitted_keys or self._has_stored_verdict(item):
            self._resume_judged(item)
        else:
            return False
        return True

    def _has_stored_verdict(self, item: WorkItem) -> bool:
        return bool(self._judgements and self._judgements.find(item.judge_key, item.planned.row, item.planned.request))

    def _resume_judged(self, item: WorkItem) -> None:
        """Look up a row's verdict again. If there is still none, the row returns to the judge's queue."""
        item.unprocessed_reply = item.judged_reply
        self.resume(item)

    def _skip_unroutable(self, item: WorkItem) -> None:
        """Leave the row pending if its endpoints are unavailable, or fail it if it was refused or none serves it."""
        if item.routing.refusal:
            self._retry_policy.refusal_router.fail_unroutable(item)
        elif stop := self._routes.pools[item.route].explain_no_candidates(item):
            self.deferred_stop = stop
        else:
            model = item.outgoing_request.model
            problem = f'Every endpoint names a model of its own, so none can be asked for "{model}".'
            self._outcomes.fail(item, invalid_input(problem))

    def _is_at_job_concurrency(self) -> bool:
        """Return whether the job's limit on requests in flight, which covers all endpoints together, is reached."""
        in_flight = len(self.in_flight)
        if (
            in_flight >= INITIAL_CONCURRENCY
            and self._routes.job_pool.has_several
            and not self._outcomes.run_has_answers
        ):
            self.held_by = "the first reply"
            return True
        if in_flight >= (self._job.config.rate_limits.concurrency or math.inf):
            self.held_by = "concurrency"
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
        is_alone = not (self.in_flight or self._can_await_batches(item))
        affordable = cost_tracker.affordable_reply_tokens(item, endpoint, wall_time, is_alone=is_alone)
        if affordable is None:
            return cost_tracker.worst_case(item, endpoint)
        return cost_tracker.worst_case(item, endpoint, self._reply_limits[item.route].choose(item, affordable))

    def _budget_allows(self, reservation: Reservation, wall_time: float, over_budget: list[Reservation]) -> bool:
        """Return whether the request may be sent now. Add it to `over_budget` if what is left cannot cover it."""
        budget = self._cost_tracker.budget
        assert budget
        self.held_by = "the budget"
        if budget.covers(reservation, wall_time):
            return budget.allows_concurrent(reservation, len(self.in_flight), wall_time)
        over_budget.append(reservation)
        return False

    def _handle_over_budget(self, item: WorkItem, reservations: list[Reservation], wall_time: float) -> float:
        """Skip the row, wait for the requests in flight to release their reservations, or stop if there are none.

        A pack is split where a row would be skipped or would stop the run.
        """
        budget = self._cost_tracker.budget
        assert budget
        # The rest may still cover the requests of the later routes, which finish rows that have been paid for.
        must_wait = bool(self._tasks) or (not item.route and any(map(self._backlog, self._routes.later_routes)))
        if item.members:
            if must_wait and not all(map(budget.is_exceeded_by, reservations)):
                return math.inf
            assert self._packer is not None
            self._packer.split(item)
            return 0.0
        if self._cost_tracker.skip_if_unaffordable(item, *reservations):
            if item.route:
                self._is_budget_needed = False
            else:
                self._outcomes.add_rows(self._queue.admit_over_limit())
            return 0.0
        if self._can_await_batches(item):
            self.awaits_batches = True
        elif not must_wait:
            self._stop_controller.request_stop(stops.for_budget(self._job.config.costs, budget, wall_time))
        return math.inf

    def _can_await_batches(self, item: WorkItem) -> bool:
        """Return whether the request is for a later route, and an open batch will release a part of the budget."""
        return bool(item.route and self._progress.open_batches)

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
        self._routes.pools[item.route].record_request(endpoint)
        permit = endpoint.acquire(now, estimate.total_tokens or 0, len(item.payload.body))
        started = self._attempt_tracker.start_attempt(item, endpoint, estimate, reservation, wall_time)
        self.in_flight[started.number] = started
        if item.purpose == JUDGE:
            self._rows_by_verdict[item.judge_key] = []
        self._tasks.add(self._send(item, endpoint, started, permit))

    async def _send(self, item: WorkItem, endpoint: Endpoint, started: Attempt, permit: SentRequest) -> None:
        reply = await self._worker.send(endpoint.index, item.payload.body)
        self._completed.append(_CompletedCall(item, endpoint, started, permit, reply, self._clock.monotonic()))

    # Replies

    def handle_replies(self) -> None:
        """Handle the replies that have arrived. Doing this for many at once takes far less CPU than one by one."""
        completed = self._completed
        self._completed = []
        self._uncommitted_keys.clear()
        for call in completed:
            del self.in_flight[call.started.number]
            if call.item.purpose == JUDGE:
                self._release_verdict(call.item.judge_key)
            body_bytes = len(call.item.payload.body)  # The handler drops the body if it puts the row back.
            estimated_tokens = call.started.usage.total_tokens or 0
            route = call.endpoint.config.route
            judged_reply = call.item.judged_reply
            if self._cost_tracker.budget:
                self._reply_limits[route].record_reply(call.item, call.reply)
            attempt = self._handler.handle(call.item, call.started, call.reply, call.endpoint, call.permit.sent_at)
            if route and not call.reply.failure:
                self._routes.record_answer(route)
                self._end_warmup(call.endpoint, judged_reply)
            used_tokens = attempt.usage.total_tokens or 0
            if not used_tokens and not call.reply.failure:
                used_tokens = estimated_tokens
            call.endpoint.release(call.received_at, call.permit, call.reply, body_bytes, used_tokens - estimated_tokens)

    def _release_verdict(self, key: str) -> None:
        """Continue the rows that have waited for another row's request to the judge, whose reply has arrived."""
        self._uncommitted_keys.add(key)
        for item in self._rows_by_verdict.pop(key):
            self._rows_sharing_verdicts -= 1
            self._resume_judged(item)

    def _end_warmup(self, endpoint: Endpoint, judged_reply: Attempt | None) -> None:
        """Once the run has a good answer, lift the first limit on a later route's endpoint and on the writer's."""
        if self._outcomes.run_has_answers:
            endpoint.limiter.end_warmup()
            if judged_reply:
                self._routes.find_origin(judged_reply).limiter.end_warmup()
            if judged_reply is None or judged_reply.is_escalated:
                # The first model must keep up even if every row needs the second.
                for first in self._routes.job_pool.endpoints:
                    first.limiter.end_warmup()

    def _resolve_ambiguous_errors(self) -> bool:
        """Resolve ambiguous errors wherever no other row can be tried. Return whether an endpoint was retired."""
        is_idle = not self._tasks
        any_retired = False
        for endpoint, errors in zip(self._routes.endpoints, self._retry_policy.ambiguous_errors, strict=True):
            is_stuck = not endpoint.in_flight and not errors.allows_request(0)
            is_out_of_rows = is_idle and not self.has_rows_left()
            if not (is_stuck or is_out_of_rows):
                continue
            if refused_rows := errors.resolve():
                stop = stops.for_job_failure(refused_rows[-1].failure, endpoint.profile)
                self._retry_policy.fail_over(endpoint, stop, *(refused.item for refused in refused_rows))
                any_retired = True
        return any_retired


def _last_stop_reason(journal: Journal) -> str | None:
    """Return why the latest earlier run that sent any request stopped, or None if it finished."""
    for run in reversed(journal.runs()[:-1]):
        if run.totals and run.totals.requests:
            return run.stopped
    return None
