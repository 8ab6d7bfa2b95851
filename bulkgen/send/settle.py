"""What a reply means for its row and for the run. Every reply comes through `settle`, however it travelled."""

import math

from bulkgen.endpoint.endpoint import Endpoint
from bulkgen.facts.attempt import Attempt, Talk
from bulkgen.facts.row import ANSWER
from bulkgen.send import stops
from bulkgen.send.batch.faults import LineFaults
from bulkgen.send.conversation import Conversation
from bulkgen.send.doubts import Doubts
from bulkgen.send.endings import Endings
from bulkgen.send.registrar import Registrar
from bulkgen.send.retries import Retries
from bulkgen.send.sitting import Sitting
from bulkgen.send.ticket import Ticket
from bulkgen.summary import Stop
from bulkgen.wire.reply import FaultKind, Reply


class Settler:
    def __init__(self, sitting: Sitting, conversation: Conversation, endings: Endings) -> None:
        self._sitting, self._job, self._conversation = sitting, sitting.job, conversation
        self.retries, self.endings = Retries(sitting, endings), endings
        # By the endpoint's place.
        self.doubts = [Doubts(endings) for _ in sitting.roster.endpoints]
        self.line_faults = LineFaults(sitting, endings)
        self._registrar = Registrar(sitting.accounts, sitting.recorder, conversation.offers, sitting.rules, sitting.run)
        self._billing_source: str | None = None
        self._billing_sources: set[str] = set()
        # Rows that are with tools or a check.
        self.at_work = 0

    def settle(self, ticket: Ticket, opening: Attempt, reply: Reply, endpoint: Endpoint, sent_at: float) -> Attempt:
        """Record the attempt, and then end its row, put it back, or hand it to tools and checks."""
        sitting = self._sitting
        outcome, attempt = self._registrar.record(ticket, opening, reply, endpoint)
        if reply.billing_source not in (None, self._billing_source):
            self._billed_to(reply.billing_source or "")
        if outcome.substituted and not self._job.allow_fallback:
            self.retire(endpoint, stops.for_fallback(opening.model_requested or "", reply.model), ticket)
        elif reply.fault and ticket.is_batched:
            self.line_faults.settle(ticket, reply, endpoint)
        elif reply.fault:
            self._settle_fault(ticket, attempt, reply, endpoint, sent_at)
        else:
            endpoint.health.answered()
            self.doubts[endpoint.place].answered(attempt.number, sent_at)
            if outcome.offers == ANSWER and not outcome.needs_verdict:
                self.endings.succeed(ticket, endpoint)
            elif outcome.offers == ANSWER or not sitting.brake.is_on:  # a stopping run starts no tool
                self.act_on(ticket, attempt, endpoint)
        return attempt

    def _settle_fault(self, ticket: Ticket, attempt: Attempt, reply: Reply, endpoint: Endpoint, sent_at: float) -> None:
        fault = reply.fault
        assert fault
        if fault.may_be_the_row:
            self.doubts[endpoint.place].add(ticket, fault, self._sitting.clock.monotonic())
        elif fault.kind is FaultKind.JOB_FAILURE:
            self.retire(endpoint, stops.for_fault(fault.stop or "endpoint", fault, endpoint.profile), ticket)
        elif fault.kind is FaultKind.ROW_FAILURE:
            endpoint.health.answered()
            self.endings.fail(ticket, fault, reply.http_status)
        else:
            self.retries.put_back(ticket, attempt, reply, endpoint, sent_at)

    def retire(self, endpoint: Endpoint, stop: Stop, *tickets: Ticket) -> None:
        """Those rows go to the other endpoints. Batches have only the one."""
        if any(ticket.is_batched for ticket in tickets):
            self._sitting.brake.halt(stop)
            return
        self._sitting.roster.retire(endpoint, stop)
        for ticket in tickets:
            self._sitting.backlog.put(ticket, -math.inf)

    def _billed_to(self, source: str) -> None:
        if self._job.billing_source not in (None, source):
            self._sitting.brake.halt(stops.for_billing_source(self._job.billing_source or "", source))
        elif self._billing_source is not None and source not in self._billing_sources:
            self._sitting.observer.warn(f'The billing source changed from "{self._billing_source}" to "{source}".')
        self._billing_source = source
        self._billing_sources.add(source)

    def act_on(self, ticket: Ticket, reply: Attempt, endpoint: Endpoint) -> None:
        """For a good reply that is not yet the row's answer. It may be an earlier run's."""
        self.at_work += 1
        self._sitting.tasks.add(self._advance(ticket, reply, endpoint))

    async def _advance(self, ticket: Ticket, reply: Attempt, endpoint: Endpoint) -> None:
        was_shared = self._job.dedupe and not ticket.is_private
        try:
            step = await self._conversation.advance(ticket, reply, endpoint.profile)
        finally:
            self.at_work -= 1
        if was_shared and (step is None or ticket.is_private):  # the rest is for each row's own check to say
            self._sitting.progress.total += self._sitting.backlog.release_followers(ticket.step.request, reply)
        if isinstance(step, Talk):
            ticket.continue_with(step, reply.endpoint)
            self._sitting.backlog.put(ticket, -math.inf)
        elif step:
            self.endings.fail(ticket, step)
        else:
            self.endings.succeed(ticket, endpoint)
