"""Records that a row has succeeded or failed, and stops the run when the failures point to the job or the account."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, NamedTuple

from msgspec import structs

from bulkgen.plan.history import MAX_WHEN_ERRORS, describe_broken_when, describe_when_error
from bulkgen.providers.reply import CallFailure, FailureKind
from bulkgen.records import (
    ESCALATE,
    FIRST_ANSWER,
    GAVE_UP,
    INVALID_OUTPUT,
    JUDGE,
    JUDGE_ERROR,
    REVIEW_FLAGGED,
    Rules,
    Run,
    Verdict,
    conversation_purpose,
)
from bulkgen.runtime import Observer, Progress, Stop
from bulkgen.send import stops
from bulkgen.send.attempts import AttemptTracker
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.queue import SendQueue
from bulkgen.send.stops import StopController
from bulkgen.send.work_item import WorkItem
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import count_billed_failures
from bulkgen.state.next_action import should_escalate
from bulkgen.state.writer import JournalWriter

if TYPE_CHECKING:
    from bulkgen.send.packing import Packer
    from bulkgen.send.shared_escalations import SharedEscalations

# A job that has never had an answer stops when this many rows have failed with the same code.
MAX_FAILURES_BEFORE_FIRST_ANSWER = 20
# Any job stops when this many consecutive new rows are refused with the same 4xx error.
MAX_CONSECUTIVE_REFUSALS = 50
# A transient failure becomes permanent once the row has been billed for this many runs' worth of failed attempts.
MAX_BILLED_RUNS = 3


class _Refusal(NamedTuple):
    item: WorkItem
    verdict: Verdict


class OutcomeTracker:
    """Every row that this run finishes ends in `succeed` or `fail`."""

    def __init__(
        self,
        *,
        run: Run,
        rules: Rules,
        attempts_per_run: int,
        journal: Journal,
        writer: JournalWriter,
        queue: SendQueue,
        attempt_tracker: AttemptTracker,
        stop_controller: StopController,
        progress: Progress,
        observer: Observer,
        job_has_answers: bool,
        has_working_when: bool,
        packer: "Packer | None",
        shared_escalations: "SharedEscalations | None",
    ) -> None:
        self._shared_escalations = shared_escalations
        self._packer = packer
        self._run = run
        self._rules = rules
        self._max_billed_failures = MAX_BILLED_RUNS * attempts_per_run
        self._journal = journal
        self._writer = writer
        self._queue = queue
        self._attempt_tracker = attempt_tracker
        self._stop_controller = stop_controller
        self._progress = progress
        self._observer = observer
        self.job_has_answers = job_has_answers
        self.run_has_answers = False
        # Whether `when` in `[escalate]` has been evaluated for some answer, and the number for which it has failed.
        self.has_working_when = has_working_when
        self._when_errors = 0
        self._failures_by_code: Counter[str] = Counter()
        # For each route, the latest rows that were refused with the same code, with no answer between them.
        self._refusals: dict[str, list[_Refusal]] = defaultdict(list)
        # An error code that has turned out to be about the account, and not about the rows that got it.
        self._account_error_code: str | None = None

    def add_rows(self, count: int) -> None:
        """Count rows that have joined the run since it started."""
        self._progress.total += count

    def count_when_error(self, item: WorkItem, verdict: Verdict) -> None:
        """Warn of the run's first answer for which `when` cannot be evaluated. Stop if none can be."""
        self._when_errors += 1
        if self._when_errors == 1:
            self._observer.warn(describe_when_error(item.id, verdict))
        if self._when_errors == MAX_WHEN_ERRORS and not self.has_working_when:
            message = describe_broken_when(self._when_errors, verdict.message)
            self._stop_controller.request_stop(Stop("all_failing", message))

    def shares_escalation(self, item: WorkItem) -> bool:
        """Deal with a row that can use what an equal row asks the second model, and return whether it is one."""
        is_started = item.purpose or item.unprocessed_reply
        is_first_request = not is_started and conversation_purpose(item.conversation) == FIRST_ANSWER
        if not (self._shared_escalations and item.is_private and is_first_request):
            return False
        sharing = self._shared_escalations.share(item)
        if sharing.failure:
            self.fail(item, sharing.failure)
        return not sharing.must_ask

    def succeed(self, item: WorkItem, endpoint: Endpoint) -> None:
        """Count the row as answered. Nothing is written, because its attempt and any verdict already show that."""
        self._progress.done += 1
        self.job_has_answers = True
        self.run_has_answers = True
        if self._shared_escalations:
            self._shared_escalations.release(item)
        for route, refusals in self._refusals.items():
            if refusals and route in ("", item.route):
                # Refusals come back sooner than answers, so what counts is the order in which the requests were sent.
                refusals[:] = [refusal for refusal in refusals if refusal.item.latest_attempt > item.latest_attempt]
        endpoint.limiter.end_warmup()

    def fail(
        self, item: WorkItem, failure: CallFailure, http_status: int | None = None, *, is_conclusive: bool = True
    ) -> None:
        """Give up on the row. The next run tries it again, unless the failure is permanent and conclusive.

        A pack's failure is not that of its rows, which go again in smaller packs. A failure of the first model that
        `should_escalate` accepts sends the row to the second.
        """
        if item.members:
            assert self._packer is not None
            self._packer.requeue_unanswered(item, [failure] * len(item.members))
            return
        is_permanent = failure.kind is FailureKind.ROW_FAILURE and is_conclusive
        if is_permanent and not (item.purpose or item.is_escalated) and self._calls_for_second_model(failure):
            if not item.planned.has_answer:
                self._write_verdict(item, failure, is_permanent=True)
            self._queue.put_from_start(item, is_escalated=True)
            return
        failure = self._record_failure(item, failure, http_status, is_conclusive=is_conclusive)
        is_flagged = self._rules.review == REVIEW_FLAGGED and failure.code == INVALID_OUTPUT
        self._progress.failed += not is_flagged
        if is_flagged and not self._rules.repairs:
            return  # Even if the rules are wrong, no money is being wasted on repairs.
        self._failures_by_code[failure.code] += 1
        if not self.job_has_answers and self._failures_by_code[failure.code] >= MAX_FAILURES_BEFORE_FIRST_ANSWER:
            stop = stops.for_all_failing("Every row so far", failure)
            self._stop_controller.request_stop(stops.for_route(stop, ESCALATE) if item.route == ESCALATE else stop)

    def fail_unjudged(self, item: WorkItem, failure: CallFailure) -> None:
        """Give up on a row because the judge is of no use. The caller stops the run, once all such rows have failed."""
        self._record_failure(item, failure, None, is_conclusive=False)
        self._progress.failed += 1

    def _calls_for_second_model(self, failure: CallFailure) -> bool:
        return should_escalate(self._rules, failure.code, failure.message)

    def _record_failure(
        self, item: WorkItem, failure: CallFailure, http_status: int | None, *, is_conclusive: bool
    ) -> CallFailure:
        """Record that the row is done and has failed, and return the failure as it was stored."""
        if item.purpose == JUDGE:
            # The answer is paid for and may be good, so whatever went wrong, the next run asks the judge again.
            message = f"The judge gave no verdict ({failure.code}). {failure.message}"
            failure = CallFailure(FailureKind.TRANSIENT, JUDGE_ERROR, message)
        elif failure.kind is not FailureKind.ROW_FAILURE and self._keeps_being_billed(item):
            # The message is stored in the output, so it must not depend on how bulkgen was called.
            message = f"{failure.message} It was billed time after time, so only `bulkgen retry` sends it again."
            failure = CallFailure(FailureKind.ROW_FAILURE, failure.code, message)
        is_row_failure = failure.kind is FailureKind.ROW_FAILURE and failure.code != self._account_error_code
        is_permanent = is_row_failure and is_conclusive
        if item.planned.has_answer:
            self._observer.warn(f"Row {item.id} keeps its answer, since renewing it failed as {failure.code}.")
        elif is_permanent or not item.retries.has_permanent_failure:
            verdict = self._write_verdict(item, failure, is_permanent=is_permanent)
            is_client_error = 400 <= (http_status or 0) < 500
            # The second model gets only the hard rows, so a series that is too long for it is no sign of a fault.
            is_hard_row = item.planned.has_failed or self._calls_for_second_model(failure)
            if is_row_failure and is_client_error and not is_hard_row:
                self._count_refusal(item, verdict, failure)

        self._progress.done += 1
        if self._shared_escalations:
            self._shared_escalations.release(item)
        return failure

    def _keeps_being_billed(self, item: WorkItem) -> bool:
        """Return whether the row's last failure was billed, and so many others were that it is not worth more."""
        if not item.latest_attempt:
            return False
        self._writer.commit()
        if not self._journal.attempt(item.latest_attempt).was_billed:
            return False
        return count_billed_failures(self._journal, item.planned.request) >= self._max_billed_failures

    def _write_verdict(self, item: WorkItem, failure: CallFailure, *, is_permanent: bool) -> Verdict:
        attempt_number = item.latest_attempt or self._attempt_tracker.latest_attempt
        verdict = Verdict(
            attempt_number, GAVE_UP, self._run.number, self._run.preview_run, failure.code, failure.message
        )
        if is_permanent:
            rules = structs.replace(self._rules, escalation=item.payload.escalation or self._rules.escalation)
            verdict.rules_fingerprint = rules.failure_fingerprint(
                failure.code, item.max_tokens, is_escalated=item.is_escalated
            )
        self._writer.add_verdict(item.failure_scope, item.planned.request, verdict)
        return verdict

    def _count_refusal(self, item: WorkItem, verdict: Verdict, failure: CallFailure) -> None:
        """Stop the run after too many identical refusals, which are more likely about the account than the rows."""
        refusals = self._refusals[item.route]
        if refusals and refusals[-1].verdict.code != verdict.code:
            refusals.clear()
        refusals.append(_Refusal(item, verdict))
        if len(refusals) < MAX_CONSECUTIVE_REFUSALS:
            return
        for refusal in refusals:
            # A verdict that names no rules is not permanent, so the next run sends these rows again.
            transient = structs.replace(refusal.verdict, rules_fingerprint="")
            self._writer.add_verdict(refusal.item.failure_scope, refusal.item.planned.request, transient)
        self._account_error_code = failure.code
        stop = stops.for_all_failing(f"{MAX_CONSECUTIVE_REFUSALS} rows in a row", failure)
        self._stop_controller.request_stop(stops.for_route(stop, item.route))
