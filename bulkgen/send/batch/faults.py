"""What a failed line means for its row. The batch's other lines stand in for a live run's doubts and waits."""

import math

from bulkgen.endpoint.endpoint import Endpoint
from bulkgen.facts.batch import SentBatch
from bulkgen.send import stops
from bulkgen.send.doubts import MOST_SUSPECTS
from bulkgen.send.endings import Endings
from bulkgen.send.sitting import Sitting
from bulkgen.send.ticket import Ticket
from bulkgen.wire.batches.protocol import CANCELLED, EXPIRED
from bulkgen.wire.reply import Fault, FaultKind, Reply


def as_the_row_s_own(fault: Fault, *, batch_has_answers: bool) -> Fault:
    """A fault that may be the job's or the row's is the row's, if other lines of its batch were answered."""
    is_proved = fault.may_be_the_row and fault.stop != "credit" and batch_has_answers
    return Fault(FaultKind.ROW_FAILURE, fault.code, fault.message) if is_proved else fault


class LineFaults:
    def __init__(self, sitting: Sitting, endings: Endings) -> None:
        self._sitting, self._endings = sitting, endings
        self._has_answers = self._is_small = False

    def begin(self, batch: SentBatch, *, has_answers: bool) -> None:
        """Before the results of each batch."""
        self._has_answers, self._is_small = has_answers, batch.requests < MOST_SUSPECTS

    def settle(self, ticket: Ticket, reply: Reply, endpoint: Endpoint) -> None:
        assert reply.fault
        fault, sitting = as_the_row_s_own(reply.fault, batch_has_answers=self._has_answers), self._sitting
        if fault.may_be_the_row and fault.stop != "credit" and self._is_small and self._endings.has_answers:
            self._endings.fail(ticket, Fault(FaultKind.TRANSIENT, fault.code, fault.message))  # unproved
        elif fault.kind is FaultKind.JOB_FAILURE:
            sitting.brake.halt(stops.for_fault(fault.stop or "endpoint", fault, endpoint.profile))
        elif fault.kind is FaultKind.ROW_FAILURE:
            # Failed lines come together, so that many in a row say nothing of the account if others were answered.
            self._endings.fail(ticket, fault, None if self._has_answers else reply.http_status)
        else:
            if fault.kind is not FaultKind.THROTTLE and fault not in (EXPIRED, CANCELLED):
                ticket.settled_faults += 1
            if ticket.faults >= sitting.job.attempts:
                self._endings.fail(ticket, fault)
            else:
                sitting.backlog.put(ticket, -math.inf)
