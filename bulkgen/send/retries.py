"""When a request that was throttled, or met a passing fault, goes again, and when the run gives up instead."""

from bulkgen.endpoint.endpoint import Endpoint
from bulkgen.endpoint.health import LARGEST_EXPONENT, backoff_s
from bulkgen.facts.attempt import Attempt
from bulkgen.send import stops
from bulkgen.send.endings import Endings
from bulkgen.send.sitting import Sitting
from bulkgen.send.ticket import Ticket
from bulkgen.wire.reply import Fault, FaultKind, Reply

# A row that is out of attempts waits this long to fail, in case other rows show an outage.
LAST_CHANCE_S = 0.5
FIRST_THROTTLE_WAIT_S = 0.01
LONGEST_THROTTLE_WAIT_S = 5.0
# Losing one of our own workers says nothing of the row, until it keeps happening.
FREE_LOSSES = 3
# A conversation leaves its endpoint after this many faults, since a few rows cannot show an outage.
FAULTS_TO_MOVE_ON = 2


class Retries:
    def __init__(self, sitting: Sitting, endings: Endings) -> None:
        self._sitting, self._job, self._endings = sitting, sitting.job, endings
        self._roster = sitting.roster
        # By the endpoint's place.
        self._last_faults: dict[int, Fault] = {}

    def put_back(self, ticket: Ticket, attempt: Attempt, reply: Reply, endpoint: Endpoint, sent_at: float) -> None:
        fault = reply.fault
        assert fault
        self._last_faults[endpoint.place] = fault
        has_just_moved, ticket.avoids = ticket.avoids is not None, endpoint.place
        now, asked_s = self._sitting.clock.monotonic(), reply.retry_after_s or 0.0
        is_throttle = fault.kind is FaultKind.THROTTLE
        if is_throttle:
            endpoint.health.throttled(now)
            ticket.throttles += 1
            wait_s = min(LONGEST_THROTTLE_WAIT_S, FIRST_THROTTLE_WAIT_S * 2 ** min(ticket.throttles, LARGEST_EXPONENT))
        elif fault.code == "interrupted" and attempt.http_status is None and ticket.losses < FREE_LOSSES:
            ticket.losses += 1
            wait_s = 0.0
        else:
            self._count_fault(ticket, fault, endpoint, now, sent_at)
            # One row that is told to stay away is out of tries. It takes many to show an outage.
            is_told_to_stay_away = fault.ends_tries or asked_s > self._job.patience
            ticket.has_no_tries_left = is_told_to_stay_away and not self._roster.has_other_for(ticket, endpoint)
            wait_s = backoff_s(max(1, ticket.faults))
            if self.is_spent(ticket) and endpoint.health.streak.rows > 1 and self._roster.has_standby_for(ticket):
                endpoint.health.rest(now)  # too few rows to prove an outage, but enough not to fail any unasked
            if self.is_spent(ticket):
                wait_s, asked_s = LAST_CHANCE_S, 0.0
        if asked_s > self._job.patience:
            waiting = Fault(fault.kind, fault.code, f"It asks for a wait of {asked_s:,.0f} s. {fault.message}")
            if is_throttle or endpoint.health.down:
                self._roster.retire(
                    endpoint, stops.for_fault("quota" if is_throttle else "outage", waiting, endpoint.profile)
                )
            asked_s = 0.0
        elif is_throttle or endpoint.health.down:
            self.lose_patience(endpoint, now)
        moves_at_once = not (has_just_moved or self.is_spent(ticket)) and self._roster.has_other_for(ticket, endpoint)
        wait_s = 0.0 if moves_at_once else max(wait_s, asked_s)
        self._sitting.backlog.put(ticket, now + wait_s)
        after = "out of attempts" if self.is_spent(ticket) else f"trying again in {wait_s:.1f} s"
        request_id = attempt.request_id or "none"
        self._sitting.observer.retrying(f"Row {ticket.id}: {fault.code}, request id {request_id}; {after}.")

    def lose_patience(self, endpoint: Endpoint, now: float) -> None:
        """Give it up if it has been failing for too long."""
        health = endpoint.health
        if (fault := self._last_faults.get(endpoint.place)) and now >= health.gives_up_at():
            self._roster.lose_patience(endpoint, stops.for_fault(health.stop_reason, fault, endpoint.profile), now)

    def is_spent(self, ticket: Ticket) -> bool:
        is_out = ticket.has_no_tries_left or ticket.faults >= self._job.attempts
        return is_out and not self._roster.endpoints[ticket.avoids or 0].health.down

    def _count_fault(self, ticket: Ticket, fault: Fault, endpoint: Endpoint, now: float, sent_at: float) -> None:
        # Useless answers to a job that never had a good one are the job's fault, not an outage.
        is_new_here = endpoint.place not in ticket.faulted_at and not ticket.has_failed
        new_row = is_new_here and (fault.code != "empty" or self._endings.has_answers)
        ticket.faulted_at += (endpoint.place,)
        endpoint.health.faulted(now, sent_at, reached=fault.kind is not FaultKind.UNREACHABLE, new_row=new_row)
        ticket.faulted(fault, endpoint.health.streak)
        if ticket.has_failed or ticket.faults >= min(FAULTS_TO_MOVE_ON, self._job.attempts - 1):
            ticket.stays_at = None
