"""Lets waiting rows go, as far as the budget and the endpoints allow, and carries each request there and back."""

import math
from collections import defaultdict, deque

from msgspec import Struct

from bulkgen.endpoint.endpoint import Endpoint
from bulkgen.endpoint.pacing.departure import Departure
from bulkgen.endpoint.pacing.window import OPENING
from bulkgen.facts.attempt import Attempt
from bulkgen.money.budget import Reservation
from bulkgen.send import stops
from bulkgen.send.encoder import Encoder, unsendable
from bulkgen.send.endings import ALL_FAILING_ROWS
from bulkgen.send.settle import Settler
from bulkgen.send.sitting import Sitting
from bulkgen.send.ticket import Ticket
from bulkgen.send.worker import Worker
from bulkgen.summary import Stop
from bulkgen.wire.reply import Reply, Usage

# No fresh row is started while this many wait, or are with tools or checks, which bounds memory.
MOST_WAITING = 4096
MOST_AT_WORK = 1024
MOST_PARKED = 1024


class Arrival(Struct, gc=False):
    ticket: Ticket
    endpoint: Endpoint
    opening: Attempt
    departure: Departure
    reply: Reply
    at: float


class Admission:
    def __init__(self, sitting: Sitting, worker: Worker, encoder: Encoder, settler: Settler) -> None:
        self._job, self._clock, self._brake, self._tasks = sitting.job, sitting.clock, sitting.brake, sitting.tasks
        self._backlog, self._accounts, self._progress = sitting.backlog, sitting.accounts, sitting.progress
        self._follows_a_stop = sitting.last_stop in stops.MAY_BE_THE_ROWS
        self._roster, self._worker, self._encoder, self._settler = sitting.roster, worker, encoder, settler
        self._unanswered: dict[int, Attempt] = {}
        self._arrivals: list[Arrival] = []
        # Drawn and encoded, and waiting for its turn.
        self._next: Ticket | None = None
        # Rows that wait for some endpoints while others have room, by the places of those.
        self._parked: dict[tuple[int, ...], deque[Ticket]] = defaultdict(deque)
        # For rows whose only endpoints are retired.
        self._left_for: Stop | None = None
        self.held_by = ""

    @property
    def in_flight(self) -> int:
        return len(self._unanswered)

    @property
    def has_rows_left(self) -> bool:
        return bool(self._next or self._backlog or any(self._parked.values()))

    def admit(self, now: float) -> float:
        """Open an attempt for every row that may go now. Returns how long until another might."""
        roster, wall, wait_s = self._roster, self._clock.wall(), math.inf
        for endpoint in roster.endpoints:
            if endpoint.health.down and not endpoint.pacer.in_flight:
                self._settler.retries.lose_patience(endpoint, now)
        for parked in self._parked.values():
            while parked and not (held_s := self._offer(parked[0], roster.options(parked[0]), now, wall)):
                parked.popleft()
            wait_s = min(wait_s, held_s) if parked else wait_s
        self.held_by = ""
        while self._may_draw() and (ticket := self._next or self._draw(now)):
            self._next, options = None, roster.options(ticket)
            if held_s := self._offer(ticket, options, now, wall):
                wait_s = min(wait_s, held_s)
                if not roster.has_idle_besides(options) or sum(map(len, self._parked.values())) >= MOST_PARKED:
                    self._next = ticket
                    break
                self._parked[tuple(sorted(each.place for each in options))].append(ticket)
        else:
            self.held_by = "tools and checks" if self._settler.at_work >= MOST_AT_WORK else self.held_by
            wait_s = min(wait_s, self._backlog.next_due - now) if self._may_draw() else wait_s
        return 0.0 if self._conclude_doubts() else wait_s

    def _may_draw(self) -> bool:
        doubts = self._settler.doubts
        return self._roster.has_several or doubts[0].lets_go(len(self._unanswered))

    def _offer(self, ticket: Ticket, options: list[Endpoint], now: float, wall: float) -> float:
        """0 if that is the row done with, as it is once sent. Else how long until one of them might take it."""
        if not options:
            self._leave(ticket)
            return 0.0
        if self._roster.has_several and self._is_crowded():
            return math.inf
        wait_s, unaffordable = math.inf, list[Reservation]()
        for endpoint in options:
            if not self._settler.doubts[endpoint.place].lets_go(endpoint.pacer.in_flight):
                continue
            if not ticket.body and not self._encode(ticket, endpoint):
                return 0.0
            likely = self._accounts.likely_usage(ticket)
            if held_s := endpoint.wait_s(now, likely.total_tokens or 0):
                wait_s, self.held_by = min(wait_s, held_s), endpoint.held_by
                continue
            if ticket.encoded_for != endpoint.place and not self._encode(ticket, endpoint):
                return 0.0
            reservation = self._accounts.reservation(ticket, endpoint)
            if reservation is None or self._budget_allows(reservation, wall, unaffordable):
                self._depart(ticket, endpoint, likely, reservation, now, wall)
                return 0.0
        return self._out_of_budget(ticket, unaffordable, wall) if len(unaffordable) == len(options) else wait_s

    def _is_crowded(self) -> bool:
        """The job's own bounds cover all endpoints together."""
        in_flight = len(self._unanswered)
        if in_flight >= OPENING and not self._settler.endings.has_succeeded:
            self.held_by = "the first reply"
        elif in_flight >= (self._job.concurrency or math.inf):
            self.held_by = "concurrency"
        else:
            return False
        return True

    def _encode(self, ticket: Ticket, endpoint: Endpoint) -> bool:
        if fault := self._encoder.encode(ticket, endpoint):
            self._settler.endings.fail(ticket, fault)
        return fault is None

    def _depart(
        self,
        ticket: Ticket,
        endpoint: Endpoint,
        likely: Usage,
        reservation: Reservation | None,
        now: float,
        wall: float,
    ) -> None:
        self._settler.doubts[endpoint.place].sent()
        departure = endpoint.enter(now, likely.total_tokens or 0, len(ticket.body))
        opening = self._accounts.open(ticket, endpoint, likely, reservation, wall)
        self._unanswered[opening.number] = opening
        self._tasks.add(self._send(ticket, endpoint, opening, departure))

    def _leave(self, ticket: Ticket) -> None:
        if stop := self._roster.stop_for(ticket):
            self._left_for = stop
        else:
            problem = f'Every endpoint names a model of its own, so none can be asked for "{ticket.request.model}".'
            self._settler.endings.fail(ticket, unsendable(problem))

    def _budget_allows(self, reservation: Reservation, wall: float, unaffordable: list[Reservation]) -> bool:
        budget = self._accounts.budget
        assert budget
        self.held_by = "the budget"
        if budget.covers(reservation, wall):
            return budget.lets_join(reservation, len(self._unanswered), wall)
        unaffordable.append(reservation)
        return False

    def _out_of_budget(self, ticket: Ticket, reservations: list[Reservation], wall: float) -> float:
        budget = self._accounts.budget
        assert budget
        if self._accounts.passes_over(ticket, *reservations):
            return 0.0
        if not self._tasks:
            self._brake.halt(stops.for_budget(self._job, budget, wall))
        return math.inf

    def _conclude_doubts(self) -> bool:
        """Wherever no other row can be asked. Returns whether an endpoint was retired."""
        is_idle, has_retired = not self._tasks, False
        for endpoint, doubts in zip(self._roster.endpoints, self._settler.doubts, strict=True):
            is_stuck = not endpoint.pacer.in_flight and not doubts.lets_go(0)
            if (is_stuck or (is_idle and not self.has_rows_left)) and (suspects := doubts.conclude()):
                fault = suspects[-1].fault
                stop = stops.for_fault(fault.stop or "endpoint", fault, endpoint.profile)
                self._settler.retire(endpoint, stop, *(suspect.ticket for suspect in suspects))
                has_retired = True
        return has_retired

    def _draw(self, now: float) -> Ticket | None:
        """The next row that needs a request. Those that need something else are seen to on the way."""
        roster, settler = self._roster, self._settler
        while not self._brake.is_on:
            ticket = self._backlog.take(now, probing=self._wants_probe(), most_waiting=self._most_waiting())
            if ticket is None:
                break
            if ticket.reply:
                settler.act_on(ticket, ticket.reply, roster.endpoints[0])
            elif ticket.fault and settler.retries.is_spent(ticket):
                settler.endings.fail(ticket, ticket.fault)
            else:
                return ticket
        return None

    def _wants_probe(self) -> bool:
        if self._starts_elsewhere:
            return True
        if self._roster.has_several:
            return self._roster.are_all_down or any(each.wants_probes for each in self._settler.doubts)
        return self._roster.endpoints[0].health.down or self._settler.doubts[0].wants_probes

    @property
    def _starts_elsewhere(self) -> bool:
        """The first rows may be what stopped the last run, so others go until one is answered."""
        return self._follows_a_stop and self._progress.done == self._progress.failed

    def _most_waiting(self) -> int:
        if self._settler.at_work >= MOST_AT_WORK:
            return 0
        # Until a job has had one good answer, no more of its rows are risked than it takes to see that all fail.
        return MOST_WAITING if self._settler.endings.has_answers or self._roster.are_all_down else ALL_FAILING_ROWS

    async def _send(self, ticket: Ticket, endpoint: Endpoint, opening: Attempt, departure: Departure) -> None:
        reply = await self._worker.send(endpoint.place, ticket.body)
        self._arrivals.append(Arrival(ticket, endpoint, opening, departure, reply, self._clock.monotonic()))

    def receive(self) -> None:
        """Settle the replies that have come. Taken together they cost far less than one by one."""
        arrivals, self._arrivals = self._arrivals, []
        for arrival in arrivals:
            opening, reply = arrival.opening, arrival.reply
            del self._unanswered[opening.number]
            size, likely = len(arrival.ticket.body), opening.usage.total_tokens or 0
            attempt = self._settler.settle(arrival.ticket, opening, reply, arrival.endpoint, arrival.departure.at)
            used = attempt.usage.total_tokens or (0 if reply.fault else likely)
            arrival.endpoint.leave(arrival.at, arrival.departure, reply, size, used - likely)

    def finish(self) -> None:
        if self._left_for:
            self._brake.halt(self._left_for)
        if self._accounts.too_dear:
            self._brake.halt(stops.for_too_dear(self._accounts.too_dear))
        for interrupted in self._unanswered.values():
            self._accounts.books.record(interrupted)
