"""A 400, 403 or 404 that reads like a job failure may be one row's doing. Other rows decide.

The row waits here. It fails alone once a request that left after its refusal is answered. When many rows have been
refused with no such answer, and rows from elsewhere in the input fare no better, the fault is the job's.
"""

from typing import NamedTuple

from bulkgen.endpoint.pacing.window import OPENING
from bulkgen.send.endings import Endings
from bulkgen.send.ticket import Ticket
from bulkgen.wire.reply import Fault, FaultKind

# As many as a run may risk before its first answer.
MOST_SUSPECTS = OPENING
# Refusals can come from one bad stretch of the input, so this many rows from its far end are tried too.
PROBES = 2


class Suspect(NamedTuple):
    ticket: Ticket
    fault: Fault
    refused_at: float


class Doubts:
    """Of one endpoint."""

    def __init__(self, endings: Endings) -> None:
        self._endings = endings
        self._suspects: list[Suspect] = []
        # The number of the latest attempt that was answered.
        self._latest_answered = 0
        self._probes = 0

    def add(self, ticket: Ticket, fault: Fault, now: float) -> None:
        if ticket.step.has_failed and ticket.earlier_code == fault.code:  # other rows have decided this before
            self._fail_alone(ticket, fault, FaultKind.ROW_FAILURE)
        else:
            self._suspects.append(Suspect(ticket, fault, now))

    def answered(self, attempt: int, sent_at: float) -> None:
        self._latest_answered = max(self._latest_answered, attempt)
        while self._suspects and self._suspects[0].refused_at <= sent_at:
            suspect, self._probes = self._suspects.pop(0), 0
            self._fail_alone(suspect.ticket, suspect.fault, FaultKind.ROW_FAILURE)

    @property
    def wants_probes(self) -> bool:
        return bool(self._suspects) and (len(self._suspects) >= MOST_SUSPECTS or not self._latest_answered)

    def lets_go(self, in_flight: int) -> bool:
        if not self._suspects:
            return True
        if not self._latest_answered:
            return len(self._suspects) + in_flight < MOST_SUSPECTS
        return len(self._suspects) < MOST_SUSPECTS or (not in_flight and self._probes < PROBES)

    def sent(self) -> None:
        if len(self._suspects) >= MOST_SUSPECTS:
            self._probes += 1

    def conclude(self) -> list[Suspect]:
        """For when no other row can be asked. Returns the suspects if the fault is the endpoint's."""
        suspects, self._suspects = self._suspects, []
        if not suspects:
            return []
        first = suspects[0]
        is_isolated = len(suspects) < MOST_SUSPECTS or self._latest_answered > first.ticket.latest_attempt
        if self._probes or not (self._latest_answered and is_isolated) or first.fault.stop == "credit":
            return suspects
        for suspect in suspects:  # likely their own doing, but unproved, so the next run tries them again
            self._fail_alone(suspect.ticket, suspect.fault, FaultKind.TRANSIENT)
        return []

    def _fail_alone(self, ticket: Ticket, fault: Fault, kind: FaultKind) -> None:
        self._endings.fail(ticket, Fault(kind, fault.code, fault.message))
