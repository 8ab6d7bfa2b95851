"""The two ways in which a run is done with a row."""

from bulkgen.endpoint.endpoint import Endpoint
from bulkgen.facts.row import GAVE_UP, Verdict
from bulkgen.send import stops
from bulkgen.send.sitting import Sitting
from bulkgen.send.ticket import Ticket
from bulkgen.wire.reply import Fault, FaultKind


class Endings:
    def __init__(self, sitting: Sitting) -> None:
        self._sitting, self._progress = sitting, sitting.progress

    def succeed(self, endpoint: Endpoint) -> None:
        """The journal needs no word of it: the attempt, and any verdict, say it all."""
        self._progress.done += 1
        endpoint.health.row_ok()
        endpoint.pacer.trust()

    def fail(self, ticket: Ticket, fault: Fault, endpoint: Endpoint) -> None:
        sitting, stands = self._sitting, fault.kind is FaultKind.ROW_FAILURE
        if ticket.step.renews:
            sitting.observer.warn(f"Row {ticket.id} keeps its answer, since renewing it failed as {fault.code}.")
        elif stands or not ticket.failure_stands:
            latest = ticket.latest_attempt or sitting.accounts.latest_attempt
            verdict = Verdict(latest, GAVE_UP, sitting.run.number, sitting.run.preview_run, fault.code, fault.message)
            if stands:
                verdict.rules = sitting.rules.behind(fault.code, ticket.max_tokens)
            sitting.recorder.judged(ticket.step.row, ticket.step.request, verdict)
        self._progress.done += 1
        self._progress.failed += 1
        if endpoint.health.row_failed(fault.code):
            sitting.brake.halt(stops.for_fault("all_failing", fault, endpoint.profile))
