"""Decides what happens after a failed request: retry it, fail its row, retire its endpoint, or stop the run."""

from bulkgen.config.settings import RetryConfig
from bulkgen.providers.batch_api import CANCELLED, EXPIRED
from bulkgen.providers.errors import BAD_GENERATION_CODES, EMPTY_ANSWER
from bulkgen.providers.reply import CallFailure, FailureKind, Reply
from bulkgen.records import JUDGE, Attempt, SentBatch
from bulkgen.runtime import Clock, Observer, Stop
from bulkgen.send import stops
from bulkgen.send.ambiguous_errors import (
    MAX_AMBIGUOUS_ERRORS,
    AmbiguousErrors,
    may_concern_row,
    resolve_batch_failure,
    with_kind,
)
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.health import MAX_EXPONENT, backoff_s
from bulkgen.send.outcomes import OutcomeTracker
from bulkgen.send.queue import SendQueue
from bulkgen.send.refusals import RefusalRouter
from bulkgen.send.reply_limits import prepare_to_resend
from bulkgen.send.routes import Routes
from bulkgen.send.stops import StopController
from bulkgen.send.work_item import WorkItem
from bulkgen.send.workarounds import Workarounds

# A row that has used all its attempts waits this long before it fails, in case other rows reveal an outage.
FINAL_FAILURE_DELAY_S = 0.5
BASE_THROTTLE_DELAY_S = 0.01
MAX_THROTTLE_DELAY_S = 5.0
# Losing a worker says nothing about the row that it was sending, so the first few losses do not use attempts.
MAX_LOST_WORKERS = 3
# A conversation may leave its endpoint after this many failures, because a few rows cannot reveal an outage.
FAILURES_BEFORE_FAILOVER = 2


class RetryPolicy:
    """This is where a retry is decided. `ReplyHandler.handle` passes every failed reply to `handle_failure`.

    What happens to a live request depends on the kind of failure:

    - A failure that is due to the budget's limit on the reply is retried at once, as `reply_limits.py` describes.
    - A refusal that bulkgen's own form of the request may have caused is retried in another form. See `Workarounds`.
    - A throttle is retried without using an attempt.
    - A transient failure is retried with backoff, at another endpoint if there is one, until the row has used
      `attempts`. Failures during an outage do not count. An endpoint that fails for `patience` is given up.
    - A row failure fails the row, once `RefusalRouter` has no other endpoint to try it at.
    - A job failure retires the endpoint, and the run stops when no endpoint is left.
    - A failure that could be either of the last two waits in `AmbiguousErrors` until other rows show which it is.

    The same holds for every route, each of which has endpoints of its own. It also holds for a pack, which
    `OutcomeTracker.fail` splits.

    A line of a batch is retried without backoff, and the batch's other lines show what an ambiguous error means.
    """

    def __init__(
        self,
        config: RetryConfig,
        *,
        queue: SendQueue,
        routes: Routes,
        workarounds: Workarounds,
        outcomes: OutcomeTracker,
        stop_controller: StopController,
        clock: Clock,
        observer: Observer,
    ) -> None:
        self._config = config
        self._queue = queue
        self._routes = routes
        self.workarounds = workarounds
        self._outcomes = outcomes
        self._stop_controller = stop_controller
        self._clock = clock
        self._observer = observer
        self.refusal_router = RefusalRouter(queue, routes, outcomes)
        # Both of these are looked up by the endpoint's index.
        self.ambiguous_errors = [AmbiguousErrors(self.refusal_router, endpoint) for endpoint in routes.endpoints]
        self._last_failures: dict[int, CallFailure] = {}
        # These describe the batch whose results are being collected.
        self._batch_has_answers = False
        self._batch_is_small = False

    def handle_failure(
        self, item: WorkItem, attempt: Attempt, reply: Reply, endpoint: Endpoint, sent_at: float
    ) -> None:
        failure = reply.failure
        assert failure
        if item.members and _may_be_due_to_rows(failure):
            failure = with_kind(failure, FailureKind.ROW_FAILURE)
            reply.failure = failure
        if item.workarounds and not item.conversation:
            item.routing.pinned_endpoint = None
        if self.workarounds.try_another_form(item, reply, endpoint):
            # Only an answer from the same endpoint shows whether the workaround was needed, so the next try goes there.
            item.routing.pinned_endpoint = endpoint.config.name
            self._queue.put(item)
        elif item.is_batched:
            self._handle_batch_failure(item, failure, reply.http_status, endpoint)
        elif prepare_to_resend(item, reply):
            self._queue.put(item)
        elif failure.is_ambiguous:
            self.ambiguous_errors[endpoint.index].add(item, failure, self._clock.monotonic())
        elif failure.kind is FailureKind.JOB_FAILURE:
            self.fail_over(endpoint, stops.for_job_failure(failure, endpoint.profile), item)
        elif failure.kind is FailureKind.ROW_FAILURE:
            endpoint.health.on_request_handled()
            if item.purpose == JUDGE:
                self._routes.record_unusable_reply(item, failure)
            self.refusal_router.handle_row_failure(item, reply, endpoint)
        else:
            self._schedule_retry(item, attempt, reply, endpoint, sent_at)

    def is_exhausted(self, item: WorkItem) -> bool:
        """Return whether the row must not be tried again. No row is given up while its last endpoint is down."""
        if not item.retries.is_retry_refused and item.retries.attempts_used < self._config.attempts:
            return False
        index = item.routing.avoided_endpoint
        last_endpoint = self._routes.pools[item.route].endpoints[0] if index is None else self._routes.endpoints[index]
        return not last_endpoint.health.is_down

    def fail_over(self, endpoint: Endpoint, stop: Stop, *items: WorkItem) -> None:
        """Retire the endpoint and queue these rows for the others. Batches use only one endpoint, so they stop."""
        if any(item.is_batched for item in items):
            self._stop_controller.request_stop(stops.for_route(stop, items[0].route))
            return
        self._routes.pools[endpoint.config.route].retire(endpoint, stop)
        for item in items:
            self._queue.put(item)

    def check_patience(self, endpoint: Endpoint, now: float) -> None:
        """Give up on the endpoint if it has been failing for longer than the job's patience."""
        failure = self._last_failures.get(endpoint.index)
        if failure and now >= endpoint.health.gives_up_at():
            stop = stops.for_failure(endpoint.health.stop_reason, failure, endpoint.profile)
            self._routes.pools[endpoint.config.route].give_up(endpoint, stop, now)

    def begin_batch(self, batch: SentBatch, *, has_answers: bool) -> None:
        """Take note of the batch that the next results belong to."""
        self._batch_has_answers = has_answers
        self._batch_is_small = batch.requests < MAX_AMBIGUOUS_ERRORS

    def _schedule_retry(
        self, item: WorkItem, attempt: Attempt, reply: Reply, endpoint: Endpoint, sent_at: float
    ) -> None:
        """Put the row back after a throttle or a transient failure.

        A row that is out of attempts is put back too. The scheduler fails it if it is still exhausted when it is taken.
        """
        failure = reply.failure
        assert failure
        now = self._clock.monotonic()
        retry_after_s = reply.retry_after_s or 0.0
        is_throttle = failure.kind is FailureKind.THROTTLE
        is_lost_worker = failure.code == "interrupted" and attempt.http_status is None
        has_failed_over = item.routing.avoided_endpoint is not None
        item.routing.avoided_endpoint = endpoint.index
        self._last_failures[endpoint.index] = failure

        pool = self._routes.pools[item.route]
        retries = item.retries
        if is_throttle:
            endpoint.health.on_throttle(now)
            retries.throttles += 1
            delay_s = min(MAX_THROTTLE_DELAY_S, BASE_THROTTLE_DELAY_S * 2 ** min(retries.throttles, MAX_EXPONENT))
        elif is_lost_worker and retries.lost_workers < MAX_LOST_WORKERS:
            retries.lost_workers += 1
            delay_s = 0.0
        else:
            # A whole reply that holds no verdict, such as a judge's prose, is no sign of an outage.
            is_unusable = bool(item.purpose == JUDGE and reply.finish_reason)
            if is_unusable:
                self._routes.record_unusable_reply(item, failure)
            self._count_failure(item, failure, endpoint, now, sent_at, may_be_outage=not is_unusable)
            is_last_try = retries.attempts_used >= self._config.attempts - 1
            if failure.code == EMPTY_ANSWER.code and is_last_try and self.refusal_router.reroute_empty(item, failure):
                return
            # A refusal to retry ends only this row. It takes many rows to show an outage.
            is_refused = failure.forbids_retry or retry_after_s > self._config.patience
            # A pack that timed out may have been billed, and would take as long again.
            is_refused = is_refused or (bool(item.members) and failure.code == "timeout")
            retries.is_retry_refused = is_refused and not pool.has_alternative(item, endpoint)
            delay_s = backoff_s(max(1, retries.attempts_used))
            if self.is_exhausted(item) and endpoint.health.streak.rows > 1 and pool.has_standby(item):
                # Too few rows have failed to prove an outage, but none should be given up before a standby is tried.
                endpoint.health.set_down(now)
            if self.is_exhausted(item):
                delay_s = FINAL_FAILURE_DELAY_S
                retry_after_s = 0.0

        affects_endpoint = is_throttle or endpoint.health.is_down
        if retry_after_s > self._config.patience:
            if affects_endpoint:
                self._retire_for_long_wait(endpoint, failure, retry_after_s)
            retry_after_s = 0.0
        elif affects_endpoint:
            self.check_patience(endpoint, now)

        is_exhausted = self.is_exhausted(item)
        if not (has_failed_over or is_exhausted) and pool.has_alternative(item, endpoint):
            delay_s = 0.0  # The first move to another endpoint needs no backoff.
        else:
            delay_s = max(delay_s, retry_after_s)
        self._queue.put(item, now + delay_s)

        next_action = f"trying again in {delay_s:.1f} s"
        if is_exhausted:
            next_action = "splitting the pack" if item.members else "out of attempts"
        request_id = attempt.request_id or "none"
        where = f" at [{item.route}]" if item.route else ""
        self._observer.on_retry(f"Row {item.id}: {failure.code}{where}, request id {request_id}; {next_action}.")

    def _count_failure(
        self,
        item: WorkItem,
        failure: CallFailure,
        endpoint: Endpoint,
        now: float,
        sent_at: float,
        *,
        may_be_outage: bool,
    ) -> None:
        """Count a transient failure against the row's attempts and the endpoint's health."""
        retries = item.retries
        routing = item.routing
        is_first_failure = endpoint.index not in routing.failed_endpoints and not retries.failed_in_earlier_run
        # Empty answers to a job that has never had a good one point to the job, and not to an outage.
        may_be_outage = may_be_outage and (failure.code != "empty" or self._outcomes.job_has_answers)
        if is_first_failure and failure.code == EMPTY_ANSWER.code:
            endpoint.refusals.on_refusal(failure)
        was_reached = failure.kind is not FailureKind.UNREACHABLE
        routing.failed_endpoints += (endpoint.index,)
        endpoint.health.on_failure(now, sent_at, reached=was_reached, new_row=is_first_failure and may_be_outage)
        retries.record_failure(failure, endpoint.health.streak)

        max_failures_while_pinned = min(FAILURES_BEFORE_FAILOVER, self._config.attempts - 1)
        if retries.failed_in_earlier_run or retries.attempts_used >= max_failures_while_pinned:
            routing.pinned_endpoint = None

    def _retire_for_long_wait(self, endpoint: Endpoint, failure: CallFailure, retry_after_s: float) -> None:
        reason = "quota" if failure.kind is FailureKind.THROTTLE else "outage"
        explained = CallFailure(
            failure.kind, failure.code, f"It asks for a wait of {retry_after_s:,.0f} s. {failure.message}"
        )
        self._routes.pools[endpoint.config.route].retire(
            endpoint, stops.for_failure(reason, explained, endpoint.profile)
        )

    def _handle_batch_failure(
        self, item: WorkItem, failure: CallFailure, http_status: int | None, endpoint: Endpoint
    ) -> None:
        failure = resolve_batch_failure(failure, batch_has_answers=self._batch_has_answers)
        if may_concern_row(failure) and self._batch_is_small and self._outcomes.job_has_answers:
            # A small batch proves nothing either way, so the next run tries the row again.
            self._outcomes.fail(item, with_kind(failure, FailureKind.TRANSIENT))
        elif failure.kind is FailureKind.JOB_FAILURE:
            self._stop_controller.request_stop(
                stops.for_route(stops.for_job_failure(failure, endpoint.profile), item.route)
            )
        elif failure.kind is FailureKind.ROW_FAILURE:
            # A batch returns its failed lines together, so they are not consecutive refusals if others were answered.
            self._outcomes.fail(item, failure, None if self._batch_has_answers else http_status)
        else:
            if failure.kind is not FailureKind.THROTTLE and failure not in (EXPIRED, CANCELLED):
                item.retries.failures_before_streak += 1
            if item.retries.attempts_used >= self._config.attempts:
                self._outcomes.fail(item, failure)
            else:
                self._queue.put(item)


def _may_be_due_to_rows(failure: CallFailure) -> bool:
    """Return whether a pack's failure calls for smaller packs, where a row's would call for a retry or for waiting."""
    if failure.is_ambiguous:
        return failure.stop_reason not in ("credit", "model", "endpoint")
    return failure.code == EMPTY_ANSWER.code or failure.code in BAD_GENERATION_CODES
