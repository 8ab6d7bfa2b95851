"""Lets waiting rows go, as far as the budget and the endpoint allow, and carries each request there and back."""

import math

from msgspec import Struct

from bulkgen.endpoint.endpoint import Endpoint
from bulkgen.endpoint.pacing.departure import Departure
from bulkgen.facts.attempt import Attempt
from bulkgen.money.budget import Reservation
from bulkgen.send import stops
from bulkgen.send.encoder import Encoder
from bulkgen.send.endings import ALL_FAILING_ROWS
from bulkgen.send.settle import Settler
from bulkgen.send.sitting import Sitting
from bulkgen.send.ticket import Ticket
from bulkgen.send.worker import Worker
from bulkgen.wire.reply import Reply

# No fresh row is started while this many wait, or are with tools or checks, which bounds memory.
MOST_WAITING = 4096
MOST_AT_WORK = 1024
# So many rows may be passed over as dearer than the whole budget, before all are taken to be.
MOST_TOO_DEAR = 100


class Arrival(Struct, gc=False):
    ticket: Ticket
    opening: Attempt
    departure: Departure
    reply: Reply
    at: float


class Admission:
    def __init__(
        self, sitting: Sitting, endpoint: Endpoint, worker: Worker, encoder: Encoder, settler: Settler
    ) -> None:
        self._job, self._clock, self._brake, self._tasks = sitting.job, sitting.clock, sitting.brake, sitting.tasks
        self._backlog, self._accounts, self._progress = sitting.backlog, sitting.accounts, sitting.progress
        self._follows_a_stop = sitting.last_stop in stops.MAY_BE_THE_ROWS
        self._endpoint, self._worker, self._encoder, self._settler = endpoint, worker, encoder, settler
        self._unanswered: dict[int, Attempt] = {}
        self._arrivals: list[Arrival] = []
        # Drawn and encoded, and waiting for its turn.
        self._next: Ticket | None = None
        self._too_dear: list[str] = []
        self.held_by = ""

    @property
    def in_flight(self) -> int:
        return len(self._unanswered)

    @property
    def has_rows_left(self) -> bool:
        return bool(self._next or self._backlog)

    def admit(self, now: float) -> float:
        """Open an attempt for every row that may go now. Returns how long until another might."""
        endpoint, accounts, wall = self._endpoint, self._accounts, self._clock.wall()
        if endpoint.health.down and not self._unanswered:
            self._settler.retries.lose_patience(endpoint, now)
        doubts = self._settler.doubts
        while doubts.lets_go(len(self._unanswered)) and (ticket := self._next or self._draw(now)):
            self._next = ticket
            reservation = accounts.reservation(ticket, endpoint)
            if reservation and not self._budget_allows(ticket, reservation, wall):
                if self._next is None:
                    continue
                return math.inf
            likely = accounts.likely_usage(ticket)
            if wait_s := endpoint.wait_s(now, likely.total_tokens or 0):
                self.held_by = endpoint.held_by
                return wait_s
            self._next = None
            doubts.sent()
            departure = endpoint.enter(now, likely.total_tokens or 0, len(ticket.body))
            opening = accounts.open(ticket, endpoint, likely, reservation, wall)
            self._unanswered[opening.number] = opening
            self._tasks.add(self._send(ticket, opening, departure))
        self.held_by = "tools and checks" if self._settler.at_work >= MOST_AT_WORK else ""
        is_held_by_doubt = not doubts.lets_go(len(self._unanswered))
        if not self._tasks and (is_held_by_doubt or not self.has_rows_left) and (fault := doubts.conclude()):
            self._brake.halt(stops.for_fault(fault.stop or "endpoint", fault, endpoint.profile))
        return math.inf if is_held_by_doubt else self._backlog.next_due - now

    def _budget_allows(self, ticket: Ticket, reservation: Reservation, wall: float) -> bool:
        """A row that the whole budget could not cover is passed over, so that it does not block the rest."""
        budget = self._accounts.budget
        assert budget
        self.held_by = "the budget"
        if budget.covers(reservation, wall):
            return budget.lets_join(reservation, len(self._unanswered), wall)
        if budget.is_exceeded_by(reservation) and len(self._too_dear) < MOST_TOO_DEAR:
            self._too_dear.append(ticket.id)
            self._next = None
        elif not self._tasks:
            self._brake.halt(stops.for_budget(self._job, budget, wall))
        return False

    def _draw(self, now: float) -> Ticket | None:
        """The next row that needs a request. Those that need something else are seen to on the way."""
        endpoint, settler = self._endpoint, self._settler
        while not self._brake.is_on:
            probing = endpoint.health.down or settler.doubts.wants_probes or self._starts_elsewhere
            ticket = self._backlog.take(now, probing=probing, most_waiting=self._most_waiting())
            if ticket is None:
                break
            if ticket.reply:
                settler.act_on(ticket, ticket.reply, endpoint)
            elif ticket.fault and settler.retries.is_spent(ticket, endpoint):
                settler.endings.fail(ticket, ticket.fault)
            elif fault := self._encoder.encode(ticket, endpoint):
                settler.endings.fail(ticket, fault)
            else:
                return ticket
        return None

    @property
    def _starts_elsewhere(self) -> bool:
        """The first rows may be what stopped the last run, so others go until one is answered."""
        return self._follows_a_stop and self._progress.done == self._progress.failed

    def _most_waiting(self) -> int:
        if self._settler.at_work >= MOST_AT_WORK:
            return 0
        # Until a job has had one good answer, no more of its rows are risked than it takes to see that all fail.
        return MOST_WAITING if self._settler.endings.has_answers or self._endpoint.health.down else ALL_FAILING_ROWS

    async def _send(self, ticket: Ticket, opening: Attempt, departure: Departure) -> None:
        reply = await self._worker.send(ticket.body)
        self._arrivals.append(Arrival(ticket, opening, departure, reply, self._clock.monotonic()))

    def receive(self) -> None:
        """Settle the replies that have come. Taken together they cost far less than one by one."""
        arrivals, self._arrivals = self._arrivals, []
        for arrival in arrivals:
            opening, reply = arrival.opening, arrival.reply
            del self._unanswered[opening.number]
            size, likely = len(arrival.ticket.body), opening.usage.total_tokens or 0
            attempt = self._settler.settle(arrival.ticket, opening, reply, self._endpoint, arrival.departure.at)
            used = attempt.usage.total_tokens or (0 if reply.fault else likely)
            self._endpoint.leave(arrival.at, arrival.departure, reply, size, used - likely)

    def finish(self) -> None:
        if self._too_dear:
            self._brake.halt(stops.for_too_dear(self._too_dear))
        for interrupted in self._unanswered.values():
            self._accounts.books.record(interrupted)
