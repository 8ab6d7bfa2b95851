"""What each reply means for its row and for the run."""

from bulkgen.decide import Rules
from bulkgen.endpoint.health import Health, backoff_s
from bulkgen.events import Observer, Progress
from bulkgen.facts.attempt import Attempt
from bulkgen.job.settings import Job
from bulkgen.journal.recorder import Recorder
from bulkgen.providers import Profile
from bulkgen.send import stops
from bulkgen.send.backlog import Backlog
from bulkgen.send.stops import Stop
from bulkgen.send.ticket import Ticket
from bulkgen.wire.reply import Fault, FaultKind, Reply

# A row that is out of attempts waits this long to fail, in case other rows show an outage.
LAST_CHANCE_S = 0.5
LONGEST_THROTTLE_WAIT_S = 5.0
# Losing one of our own workers says nothing of the row, until it keeps happening.
FREE_LOSSES = 3


class Outcomes:
    def __init__(
        self,
        job: Job,
        profile: Profile,
        rules: Rules,
        health: Health,
        backlog: Backlog,
        recorder: Recorder,
        observer: Observer,
        progress: Progress,
    ) -> None:
        self._job, self._profile, self._rules, self._health = job, profile, rules, health
        self._backlog, self._recorder, self._observer, self._progress = backlog, recorder, observer, progress
        self._billing_source: str | None = None
        self._billing_sources: set[str] = set()
        self._last_fault: Fault | None = None
        self.stop: Stop | None = None

    def halt(self, stop: Stop) -> None:
        self.stop = self.stop or stop

    def allow(self, reply: Reply) -> None:
        """Clear a fault that the job accepts."""
        truncated = reply.fault is not None and reply.fault.code == "truncated"
        if truncated and self._job.allow_truncated and (reply.text or "").strip() and not reply.message:
            reply.fault = None

    def is_usable(
        self, ticket: Ticket, attempt: Attempt, reply: Reply, fell_back: bool, sent_at: float, now: float
    ) -> bool:
        """Whether the reply is one to act on. If not, its row has been failed, put back or left pending."""
        if reply.billing_source != self._billing_source:
            self._billed_to(reply.billing_source)
        if fell_back and not self._job.allow_fallback:
            self.halt(stops.for_fallback(ticket.request.model, reply.model))
            attempt.error_message = f"Not used: the provider served another model than {ticket.request.model}."
            return False
        if (fault := reply.fault) is None:
            self._health.answered()
            return True
        self._last_fault = fault
        if fault.kind is FaultKind.JOB_FAILURE:
            self.halt(stops.for_fault(fault.stop or "endpoint", fault, self._profile))
        elif fault.kind is FaultKind.ROW_FAILURE:
            self._health.answered()
            self.fail(ticket, fault)
        else:
            self._try_again(ticket, attempt, fault, reply.retry_after_s or 0.0, sent_at, now)
        return False

    def _billed_to(self, source: str | None) -> None:
        if source is None:
            return
        if self._job.billing_source not in (None, source):
            self.halt(stops.for_billing_source(self._job.billing_source or "", source))
        elif self._billing_source is not None and source not in self._billing_sources:
            self._observer.warn(f'The billing source changed from "{self._billing_source}" to "{source}".')
        self._billing_source = source
        self._billing_sources.add(source)

    def _try_again(
        self, ticket: Ticket, attempt: Attempt, fault: Fault, asked_s: float, sent_at: float, now: float
    ) -> None:
        health, throttled = self._health, fault.kind is FaultKind.THROTTLE
        if throttled:
            health.throttled(now)
            ticket.throttles += 1
            wait_s = min(LONGEST_THROTTLE_WAIT_S, 0.01 * 2 ** min(ticket.throttles, 16))
        elif fault.code == "interrupted" and attempt.http_status is None and ticket.losses < FREE_LOSSES:
            ticket.losses += 1
            wait_s = 0.0
        else:
            # Empty answers to a job that never had a good one are the job's fault, not an outage.
            new_row = not ticket.has_failed and (fault.code != "empty" or health.has_answers)
            health.faulted(now, sent_at, reached=fault.kind is not FaultKind.UNREACHABLE, new_row=new_row)
            ticket.faulted(fault, health.streak)
            wait_s = backoff_s(max(1, ticket.faults))
            if self.is_spent(ticket):
                wait_s, asked_s = LAST_CHANCE_S, 0.0
        if asked_s > self._job.patience:
            waiting = Fault(fault.kind, fault.code, f"It asks for a wait of {asked_s:,.0f} s. {fault.message}")
            self.halt(stops.for_fault("quota" if throttled else "outage", waiting, self._profile))
        elif throttled or health.down:
            self.lose_patience(now)
        wait_s = max(wait_s, asked_s)
        self._backlog.put(ticket, now + wait_s)
        after = "out of attempts" if self.is_spent(ticket) else f"trying again in {wait_s:.1f} s"
        self._observer.retrying(f"Row {ticket.id}: {fault.code}, request id {attempt.request_id or 'none'}; {after}.")

    def lose_patience(self, now: float) -> None:
        if self._last_fault and now >= self._health.gives_up_at():
            self.halt(stops.for_fault(self._health.stop_reason, self._last_fault, self._profile))

    def is_spent(self, ticket: Ticket) -> bool:
        return ticket.faults >= self._job.attempts and not self._health.down

    def succeed(self, ticket: Ticket, answer: Attempt) -> None:
        self._recorder.answered(ticket.number, answer.number)
        self._progress.done += 1
        self._health.row_ok()

    def fail(self, ticket: Ticket, fault: Fault) -> None:
        stands = fault.kind is FaultKind.ROW_FAILURE
        rules = self._rules.behind(fault.code, ticket.max_tokens) if stands else ""
        if ticket.renews:
            self._observer.warn(f"Row {ticket.id} keeps its answer, since renewing it failed as {fault.code}.")
        elif stands or not ticket.failure_stands:
            self._recorder.failed(ticket.number, fault.code, fault.message, rules)
        self._progress.done += 1
        self._progress.failed += 1
        if self._health.row_failed(fault.code):
            self.halt(stops.for_fault("all_failing", fault, self._profile))
