"""When a request that was throttled, or met a passing fault, goes again, and when the run gives up instead."""

import math
from typing import NamedTuple

from bulkgen.config.settings import INITIAL_CONCURRENCY
from bulkgen.providers.batch_api import CANCELLED, EXPIRED
from bulkgen.providers.reply import Fault, FaultKind, Reply
from bulkgen.records import Attempt, SentBatch
from bulkgen.send import stops
from bulkgen.send.context import Sitting
from bulkgen.send.endings import Endings
from bulkgen.send.endpoints import Endpoint
from bulkgen.send.health import LARGEST_EXPONENT, backoff_s
from bulkgen.send.work_item import WorkItem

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
        self._sitting, self._config, self._endings = sitting, sitting.config, endings
        self._endpoint_pool = sitting.endpoint_pool
        # By the endpoint's place.
        self._last_faults: dict[int, Fault] = {}

    def put_back(self, item: WorkItem, attempt: Attempt, reply: Reply, endpoint: Endpoint, sent_at: float) -> None:
        fault = reply.fault
        assert fault
        self._last_faults[endpoint.index] = fault
        has_just_moved, item.avoids = item.avoids is not None, endpoint.index
        now, asked_s = self._sitting.clock.monotonic(), reply.retry_after_s or 0.0
        is_throttle = fault.kind is FaultKind.THROTTLE
        if is_throttle:
            endpoint.health.throttled(now)
            item.throttles += 1
            wait_s = min(LONGEST_THROTTLE_WAIT_S, FIRST_THROTTLE_WAIT_S * 2 ** min(item.throttles, LARGEST_EXPONENT))
        elif fault.code == "interrupted" and attempt.http_status is None and item.losses < FREE_LOSSES:
            item.losses += 1
            wait_s = 0.0
        else:
            self._count_fault(item, fault, endpoint, now, sent_at)
            # One row that is told to stay away is out of tries. It takes many to show an outage.
            is_told_to_stay_away = fault.ends_tries or asked_s > self._config.retries.patience
            item.has_no_tries_left = is_told_to_stay_away and not self._endpoint_pool.has_other_for(item, endpoint)
            wait_s = backoff_s(max(1, item.faults))
            if self.is_spent(item) and endpoint.health.streak.rows > 1 and self._endpoint_pool.has_standby_for(item):
                endpoint.health.rest(now)  # too few rows to prove an outage, but enough not to fail any unasked
            if self.is_spent(item):
                wait_s, asked_s = LAST_CHANCE_S, 0.0
        if asked_s > self._config.retries.patience:
            waiting = Fault(fault.kind, fault.code, f"It asks for a wait of {asked_s:,.0f} s. {fault.message}")
            if is_throttle or endpoint.health.down:
                self._endpoint_pool.retire(
                    endpoint, stops.for_fault("quota" if is_throttle else "outage", waiting, endpoint.profile)
                )
            asked_s = 0.0
        elif is_throttle or endpoint.health.down:
            self.lose_patience(endpoint, now)
        moves_at_once = not (has_just_moved or self.is_spent(item)) and self._endpoint_pool.has_other_for(
            item, endpoint
        )
        wait_s = 0.0 if moves_at_once else max(wait_s, asked_s)
        self._sitting.queue.put(item, now + wait_s)
        after = "out of attempts" if self.is_spent(item) else f"trying again in {wait_s:.1f} s"
        request_id = attempt.request_id or "none"
        self._sitting.observer.retrying(f"Row {item.id}: {fault.code}, request id {request_id}; {after}.")

    def lose_patience(self, endpoint: Endpoint, now: float) -> None:
        """Give it up if it has been failing for too long."""
        health = endpoint.health
        if (fault := self._last_faults.get(endpoint.index)) and now >= health.gives_up_at():
            self._endpoint_pool.lose_patience(
                endpoint, stops.for_fault(health.stop_reason, fault, endpoint.profile), now
            )

    def is_spent(self, item: WorkItem) -> bool:
        is_out = item.has_no_tries_left or item.faults >= self._config.retries.attempts
        return is_out and not self._endpoint_pool.endpoints[item.avoids or 0].health.down

    def _count_fault(self, item: WorkItem, fault: Fault, endpoint: Endpoint, now: float, sent_at: float) -> None:
        # Useless answers to a job that never had a good one are the job's fault, not an outage.
        is_new_here = endpoint.index not in item.faulted_at and not item.has_failed
        new_row = is_new_here and (fault.code != "empty" or self._endings.has_answers)
        item.faulted_at += (endpoint.index,)
        endpoint.health.faulted(now, sent_at, reached=fault.kind is not FaultKind.UNREACHABLE, new_row=new_row)
        item.faulted(fault, endpoint.health.streak)
        if item.has_failed or item.faults >= min(FAULTS_TO_MOVE_ON, self._config.retries.attempts - 1):
            item.stays_at = None


# A 400, 403 or 404 that reads like a job failure may be one row's doing. Other rows decide.
#
# The row waits here. It fails alone once a request that left after its refusal is answered. When many rows have been
# refused with no such answer, and rows from elsewhere in the input fare no better, the fault is the job's.


# As many as a run may risk before its first answer.
MAX_SUSPECTS = INITIAL_CONCURRENCY
# Refusals can come from one bad stretch of the input, so this many rows from its far end are tried too.
PROBES = 2


class Suspect(NamedTuple):
    item: WorkItem
    fault: Fault
    refused_at: float


class AmbiguousErrors:
    """Of one endpoint."""

    def __init__(self, endings: Endings) -> None:
        self._endings = endings
        self._suspects: list[Suspect] = []
        # The number of the latest attempt that was answered.
        self._latest_answered = 0
        self._probes = 0

    def add(self, item: WorkItem, fault: Fault, now: float) -> None:
        if item.planned.has_failed and item.earlier_code == fault.code:  # other rows have decided this before
            self._fail_alone(item, fault, FaultKind.ROW_FAILURE)
        else:
            self._suspects.append(Suspect(item, fault, now))

    def answered(self, attempt: int, sent_at: float) -> None:
        self._latest_answered = max(self._latest_answered, attempt)
        while self._suspects and self._suspects[0].refused_at <= sent_at:
            suspect, self._probes = self._suspects.pop(0), 0
            self._fail_alone(suspect.item, suspect.fault, FaultKind.ROW_FAILURE)

    @property
    def wants_probes(self) -> bool:
        return bool(self._suspects) and (len(self._suspects) >= MAX_SUSPECTS or not self._latest_answered)

    def lets_go(self, in_flight: int) -> bool:
        if not self._suspects:
            return True
        if not self._latest_answered:
            return len(self._suspects) + in_flight < MAX_SUSPECTS
        return len(self._suspects) < MAX_SUSPECTS or (not in_flight and self._probes < PROBES)

    def sent(self) -> None:
        if len(self._suspects) >= MAX_SUSPECTS:
            self._probes += 1

    def conclude(self) -> list[Suspect]:
        """For when no other row can be asked. Returns the suspects if the fault is the endpoint's."""
        suspects, self._suspects = self._suspects, []
        if not suspects:
            return []
        first = suspects[0]
        is_isolated = len(suspects) < MAX_SUSPECTS or self._latest_answered > first.item.latest_attempt
        if self._probes or not (self._latest_answered and is_isolated) or first.fault.stop == "credit":
            return suspects
        for suspect in suspects:  # likely their own doing, but unproved, so the next run tries them again
            self._fail_alone(suspect.item, suspect.fault, FaultKind.TRANSIENT)
        return []

    def _fail_alone(self, item: WorkItem, fault: Fault, kind: FaultKind) -> None:
        self._endings.fail(item, Fault(kind, fault.code, fault.message))


# What a failed line means for its row. The batch's other lines stand in for a live run's doubts and waits.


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
        self._has_answers, self._is_small = has_answers, batch.requests < MAX_SUSPECTS

    def settle(self, item: WorkItem, reply: Reply, endpoint: Endpoint) -> None:
        assert reply.fault
        fault, sitting = as_the_row_s_own(reply.fault, batch_has_answers=self._has_answers), self._sitting
        if fault.may_be_the_row and fault.stop != "credit" and self._is_small and self._endings.has_answers:
            self._endings.fail(item, Fault(FaultKind.TRANSIENT, fault.code, fault.message))  # unproved
        elif fault.kind is FaultKind.JOB_FAILURE:
            sitting.stop_controller.halt(stops.for_fault(fault.stop or "endpoint", fault, endpoint.profile))
        elif fault.kind is FaultKind.ROW_FAILURE:
            # Failed lines come together, so that many in a row say nothing of the account if others were answered.
            self._endings.fail(item, fault, None if self._has_answers else reply.http_status)
        else:
            if fault.kind is not FaultKind.THROTTLE and fault not in (EXPIRED, CANCELLED):
                item.settled_faults += 1
            if item.faults >= sitting.config.retries.attempts:
                self._endings.fail(item, fault)
            else:
                sitting.queue.put(item, -math.inf)
