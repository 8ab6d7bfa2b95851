"""The sending loop.

Invariants: an attempt is committed before it is sent, and a reply is committed before its slot is used again.
Each turn of the loop admits what it can, commits once, and only then sends.
"""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from bulkgen.endpoint.endpoint import Gate
from bulkgen.endpoint.health import ALL_FAILING_ROWS
from bulkgen.endpoint.pacing.departure import Departure
from bulkgen.errors import RowError
from bulkgen.events import Interrupts, Observer, Progress
from bulkgen.facts.attempt import Attempt, Talk
from bulkgen.job.settings import Job
from bulkgen.journal.recorder import Recorder
from bulkgen.providers import Profile
from bulkgen.send import stops
from bulkgen.send.accounts import Accounts
from bulkgen.send.backlog import Backlog
from bulkgen.send.conversation import Conversation
from bulkgen.send.settle import Outcomes
from bulkgen.send.ticket import Ticket
from bulkgen.send.worker import Worker
from bulkgen.text import count_of
from bulkgen.wire.reply import Fault, FaultKind

TICK_S = 0.1
# No fresh row is started while this many wait, or are with tools or checks, which bounds memory.
MOST_WAITING = 4096
MOST_AT_WORK = 1024
# So many rows may be passed over as dearer than the whole budget, before all are taken to be.
MOST_TOO_DEAR = 100


@dataclass
class Dispatcher:
    job: Job
    profile: Profile
    worker: Worker
    backlog: Backlog
    gate: Gate
    accounts: Accounts
    outcomes: Outcomes
    conversation: Conversation
    recorder: Recorder
    observer: Observer
    interrupts: Interrupts
    progress: Progress
    woken: asyncio.Event
    deadline_at: float
    obstacle: Callable[[], stops.Obstacle | None]

    def __post_init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._ready: list[Coroutine[Any, Any, None]] = []
        self._unanswered: dict[int, Attempt] = {}
        self._next: Ticket | None = None
        self._at_work = 0
        self._too_dear: list[str] = []
        self._crash: BaseException | None = None
        self._give_up_at = math.inf
        self._shown_at = 0.0
        self._unhindered_at = time.monotonic()

    async def run(self) -> None:
        try:
            while await self._turn():
                pass
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            for unsent in self._ready:
                unsent.close()
            self.gate.close()
        self.recorder.commit()
        if self._too_dear:
            self.outcomes.halt(stops.for_too_dear(self._too_dear))
        for attempt in self._unanswered.values():
            self.accounts.books.record(attempt)
        self._show(time.monotonic())
        if self._crash:
            raise self._crash

    def abort(self, error: BaseException) -> None:
        """End the run with this error, once the replies that are being paid for are in."""
        self._crash = self._crash or error
        self.woken.set()

    @property
    def _stopping(self) -> bool:
        return self.outcomes.stop is not None or self._crash is not None

    async def _turn(self) -> bool:
        self.woken.clear()
        now = time.monotonic()
        self._watch(now)
        wait_s = TICK_S if self._stopping or self._is_hindered(now) else self._admit(now)
        self.recorder.commit()
        ready, self._ready = self._ready, []
        for work in ready:
            task = asyncio.create_task(work)
            self._tasks.add(task)
            task.add_done_callback(self._finished)
        if now - self._shown_at >= TICK_S:
            self._show(now)
        if not self._tasks and (self._stopping or not (self._next or self.backlog)):
            return False
        if now >= self._give_up_at or self.interrupts.count > 1:
            return False
        timer = asyncio.get_running_loop().call_later(min(wait_s, TICK_S), self.woken.set)
        await self.woken.wait()
        timer.cancel()
        return True

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self.woken.set()
        if not task.cancelled() and (error := task.exception()):
            self.abort(error)

    def _watch(self, now: float) -> None:
        if self.interrupts.count:
            self.outcomes.halt(stops.SIGNAL)
        elif now >= self.deadline_at:
            self.outcomes.halt(stops.DEADLINE)
        elif self.gate.health.down and not self._unanswered:
            self.outcomes.lose_patience(now)
        if self._stopping and self._give_up_at == math.inf:
            self._give_up_at = now + self.job.grace
            if self.interrupts.count and self._unanswered:
                waiting = count_of(len(self._unanswered), "request")
                self.observer.warn(
                    f"Stopping. Waiting up to {self.job.grace:g} s for {waiting}; stop again to give up."
                )

    def _is_hindered(self, now: float) -> bool:
        if (obstacle := self.obstacle()) is None:
            self._unhindered_at = now
            return False
        self.gate.held_by = obstacle.name
        if now - self._unhindered_at > self.job.patience:
            self.outcomes.halt(obstacle.stop)
        return True

    def _admit(self, now: float) -> float:
        """Open an attempt for every row that may go now. Returns how long until another might."""
        gate, accounts, clock = self.gate, self.accounts, time.time()
        while ticket := self._next or self._draw(now):
            self._next = ticket
            likely, reservation = accounts.likely_usage(ticket), accounts.reservation(ticket)
            tokens = likely.total_tokens or 0
            if reservation and accounts.budget and not accounts.budget.covers(reservation, clock):
                gate.held_by = "the budget"
                if accounts.budget.is_exceeded_by(reservation) and len(self._too_dear) < MOST_TOO_DEAR:
                    self._too_dear.append(ticket.id)
                    self._next = None
                    continue
                if not self._tasks and not self._ready:
                    self.outcomes.halt(stops.for_budget(self.job, accounts.budget, clock))
                return math.inf
            if wait_s := gate.wait_s(now, tokens, reservation):
                return wait_s
            self._next = None
            stamp = gate.enter(now, tokens, len(ticket.body), reservation)
            opening = accounts.open(ticket, likely, reservation, clock)
            self._unanswered[opening.number] = opening
            self._ready.append(self._attempt(ticket, opening, stamp))
        gate.held_by = "tools and checks" if self._at_work >= MOST_AT_WORK else ""
        return self.backlog.next_due - now

    def _draw(self, now: float) -> Ticket | None:
        """The next row that needs a request."""
        health = self.gate.health
        # Until a job has had one good answer, no more of its rows are risked than it takes to see that all fail.
        most_waiting = MOST_WAITING if health.has_answers or health.down else ALL_FAILING_ROWS
        while not self._stopping:
            ticket = self.backlog.take(
                now, probing=health.down, most_waiting=most_waiting * (self._at_work < MOST_AT_WORK)
            )
            if ticket is None:
                break
            if ticket.reply:
                self._act_on(ticket, ticket.reply)
            elif fault := (ticket.fault if ticket.fault and self.outcomes.is_spent(ticket) else self._prepare(ticket)):
                self.outcomes.fail(ticket, fault)
            else:
                return ticket
        return None

    def _prepare(self, ticket: Ticket) -> Fault | None:
        try:
            self.backlog.prepare(ticket)
        except RowError as error:
            return Fault(FaultKind.TRANSIENT, "invalid_input", f"Row {ticket.id}: {error}.")
        if self.job.tpm and (tokens := self.accounts.likely_usage(ticket).prompt_tokens or 0) > self.job.tpm:
            return Fault(
                FaultKind.TRANSIENT, "invalid_input", f"Its prompt is about {tokens:,} tokens, more than tpm allows."
            )
        return None

    async def _attempt(self, ticket: Ticket, opening: Attempt, stamp: Departure) -> None:
        reply = await self.worker.send(ticket.body)
        now, outcomes = time.monotonic(), self.outcomes
        self.woken.set()
        del self._unanswered[opening.number]
        if reply.fault:
            outcomes.allow(reply)
        fell_back = stops.fell_back(self.profile, ticket.request.model, reply)
        attempt = self.accounts.close(ticket, opening, reply, fell_back=fell_back)
        used = attempt.usage.total_tokens or (0 if reply.fault else opening.usage.total_tokens or 0)
        self.gate.leave(now, stamp, reply, len(ticket.body), used - (opening.usage.total_tokens or 0))
        usable = outcomes.is_usable(ticket, attempt, reply, fell_back, stamp.at, now)
        self.recorder.replied(attempt)
        if not usable:
            return
        if self.conversation.is_final(ticket, attempt):
            self._succeed(ticket, attempt)
        else:
            self.recorder.reached(ticket.number, attempt.number)
            if not (attempt.message and self._stopping):
                self._act_on(ticket, attempt)

    def _act_on(self, ticket: Ticket, reply: Attempt) -> None:
        self._at_work += 1
        self._ready.append(self._advance(ticket, reply))

    async def _advance(self, ticket: Ticket, reply: Attempt) -> None:
        try:
            step = await self.conversation.advance(ticket, reply)
        finally:
            self._at_work -= 1
        if isinstance(step, Talk):
            ticket.continue_with(step)
            self.backlog.put(ticket, 0.0)
        elif step:
            self.outcomes.fail(ticket, step)
        else:
            self._succeed(ticket, reply)

    def _succeed(self, ticket: Ticket, answer: Attempt) -> None:
        self.outcomes.succeed(ticket, answer)
        self.gate.pacer.trust()

    def _show(self, now: float) -> None:
        progress, books, gate = self.progress, self.accounts.books, self.gate
        self._shown_at = now
        gate.holds[gate.held_by] += 1
        progress.cost_usd, progress.tokens = books.cost_usd, books.prompt_tokens + books.completion_tokens
        progress.in_flight, progress.held_by = len(self._unanswered), gate.held_by
        progress.found_per_second = gate.pacer.finding.per_second
        self.observer.progress(progress)
