"""Puts the sending loop together for one run, and runs it."""

import asyncio
import math
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, aclosing, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial

from msgspec import Struct, structs

from bulkgen.config.settings import INITIAL_CONCURRENCY
from bulkgen.errors import RunError
from bulkgen.plan.planner import Plan
from bulkgen.providers.endpoints import Credentials
from bulkgen.providers.reply import Reply
from bulkgen.records import Attempt, LearnedLimits, Run, Usage
from bulkgen.runtime import Clock, Progress, RunContext, Stop
from bulkgen.send import stops
from bulkgen.send.budget import Reservation
from bulkgen.send.checkpoint import Checkpointer
from bulkgen.send.context import Sitting
from bulkgen.send.costs import CostTracker
from bulkgen.send.encoder import Encoder, unsendable
from bulkgen.send.endings import ALL_FAILING_ROWS, Endings
from bulkgen.send.endpoints import Endpoint, EndpointPool, Paces
from bulkgen.send.handler import ConversationHandler, Settler
from bulkgen.send.queue import SendQueue
from bulkgen.send.rate_limit.rate import Departure
from bulkgen.send.stops import SendResult, StopController
from bulkgen.send.tasks import Tasks
from bulkgen.send.work_item import WorkItem
from bulkgen.send.worker import MAX_IN_FLIGHT, LocalWorker, Worker, room_for_sockets
from bulkgen.state.batches import BatchStore
from bulkgen.state.journal import Journal
from bulkgen.state.writer import JournalWriter, close_openings


class Admission:
    def __init__(self, sitting: Sitting, worker: Worker, encoder: Encoder, settler: Settler) -> None:
        self._config, self._clock, self._stop_controller, self._tasks = (
            sitting.config,
            sitting.clock,
            sitting.stop_controller,
            sitting.tasks,
        )
        self._queue, self._cost_tracker, self._progress = sitting.queue, sitting.cost_tracker, sitting.progress
        self._follows_a_stop = sitting.last_stop in stops.MAY_BE_THE_ROWS
        self._endpoint_pool, self._worker, self._encoder, self._settler = (
            sitting.endpoint_pool,
            worker,
            encoder,
            settler,
        )
        self._unanswered: dict[int, Attempt] = {}
        self._arrivals: list[Arrival] = []
        # Drawn and encoded, and waiting for its turn.
        self._next: WorkItem | None = None
        # Rows that wait for some endpoints while others have room, by the places of those.
        self._parked: dict[tuple[int, ...], deque[WorkItem]] = defaultdict(deque)
        # For rows whose only endpoints are retired.
        self._left_for: Stop | None = None
        self.held_by = ""

    @property
    def in_flight(self) -> int:
        return len(self._unanswered)

    @property
    def has_rows_left(self) -> bool:
        return bool(self._next or self._queue or any(self._parked.values()))

    def admit(self, now: float) -> float:
        """Open an attempt for every row that may go now. Returns how long until another might."""
        endpoint_pool, wall, wait_s = self._endpoint_pool, self._clock.wall(), math.inf
        for endpoint in endpoint_pool.endpoints:
            if endpoint.health.down and not endpoint.limiter.in_flight:
                self._settler.retries.lose_patience(endpoint, now)
        for parked in self._parked.values():
            while parked and not (held_s := self._offer(parked[0], endpoint_pool.options(parked[0]), now, wall)):
                parked.popleft()
            wait_s = min(wait_s, held_s) if parked else wait_s
        self.held_by = ""
        while self._may_draw() and (item := self._next or self._draw(now)):
            self._next, options = None, endpoint_pool.options(item)
            if held_s := self._offer(item, options, now, wall):
                wait_s = min(wait_s, held_s)
                if not endpoint_pool.has_idle_besides(options) or sum(map(len, self._parked.values())) >= MAX_PARKED:
                    self._next = item
                    break
                self._parked[tuple(sorted(each.index for each in options))].append(item)
        else:
            self.held_by = "tools and checks" if self._settler.at_work >= MAX_AT_WORK else self.held_by
            wait_s = min(wait_s, self._queue.next_due - now) if self._may_draw() else wait_s
        return 0.0 if self._conclude_doubts() else wait_s

    def _may_draw(self) -> bool:
        ambiguous_errors = self._settler.ambiguous_errors
        return self._endpoint_pool.has_several or ambiguous_errors[0].lets_go(len(self._unanswered))

    def _offer(self, item: WorkItem, options: list[Endpoint], now: float, wall: float) -> float:
        """0 if that is the row done with, as it is once sent. Else how long until one of them might take it."""
        if not options:
            self._leave(item)
            return 0.0
        if self._endpoint_pool.has_several and self._is_crowded():
            return math.inf
        wait_s, unaffordable = math.inf, list[Reservation]()
        for endpoint in options:
            if not self._settler.ambiguous_errors[endpoint.index].lets_go(endpoint.limiter.in_flight):
                continue
            if not item.body and not self._encode(item, endpoint):
                return 0.0
            likely = self._cost_tracker.likely_usage(item)
            if held_s := endpoint.wait_s(now, likely.total_tokens or 0):
                wait_s, self.held_by = min(wait_s, held_s), endpoint.held_by
                continue
            if item.encoded_for != endpoint.index and not self._encode(item, endpoint):
                return 0.0
            reservation = self._cost_tracker.reservation(item, endpoint)
            if reservation is None or self._budget_allows(reservation, wall, unaffordable):
                self._depart(item, endpoint, likely, reservation, now, wall)
                return 0.0
        return self._out_of_budget(item, unaffordable, wall) if len(unaffordable) == len(options) else wait_s

    def _is_crowded(self) -> bool:
        """The job's own bounds cover all endpoints together."""
        in_flight = len(self._unanswered)
        if in_flight >= INITIAL_CONCURRENCY and not self._settler.endings.has_succeeded:
            self.held_by = "the first reply"
        elif in_flight >= (self._config.rate_limits.concurrency or math.inf):
            self.held_by = "concurrency"
        else:
            return False
        return True

    def _encode(self, item: WorkItem, endpoint: Endpoint) -> bool:
        if fault := self._encoder.encode(item, endpoint):
            self._settler.endings.fail(item, fault)
        return fault is None

    def _depart(
        self,
        item: WorkItem,
        endpoint: Endpoint,
        likely: Usage,
        reservation: Reservation | None,
        now: float,
        wall: float,
    ) -> None:
        self._settler.ambiguous_errors[endpoint.index].sent()
        departure = endpoint.enter(now, likely.total_tokens or 0, len(item.body))
        opening = self._cost_tracker.open(item, endpoint, likely, reservation, wall)
        self._unanswered[opening.number] = opening
        self._tasks.add(self._send(item, endpoint, opening, departure))

    def _leave(self, item: WorkItem) -> None:
        if stop := self._endpoint_pool.stop_for(item):
            self._left_for = stop
        else:
            problem = f'Every endpoint names a model of its own, so none can be asked for "{item.request.model}".'
            self._settler.endings.fail(item, unsendable(problem))

    def _budget_allows(self, reservation: Reservation, wall: float, unaffordable: list[Reservation]) -> bool:
        budget = self._cost_tracker.budget
        assert budget
        self.held_by = "the budget"
        if budget.covers(reservation, wall):
            return budget.lets_join(reservation, len(self._unanswered), wall)
        unaffordable.append(reservation)
        return False

    def _out_of_budget(self, item: WorkItem, reservations: list[Reservation], wall: float) -> float:
        budget = self._cost_tracker.budget
        assert budget
        if self._cost_tracker.passes_over(item, *reservations):
            return 0.0
        if not self._tasks:
            self._stop_controller.halt(stops.for_budget(self._config, budget, wall))
        return math.inf

    def _conclude_doubts(self) -> bool:
        """Wherever no other row can be asked. Returns whether an endpoint was retired."""
        is_idle, has_retired = not self._tasks, False
        for endpoint, ambiguous_errors in zip(
            self._endpoint_pool.endpoints, self._settler.ambiguous_errors, strict=True
        ):
            is_stuck = not endpoint.limiter.in_flight and not ambiguous_errors.lets_go(0)
            if (is_stuck or (is_idle and not self.has_rows_left)) and (suspects := ambiguous_errors.conclude()):
                fault = suspects[-1].fault
                stop = stops.for_fault(fault.stop or "endpoint", fault, endpoint.profile)
                self._settler.retire(endpoint, stop, *(suspect.item for suspect in suspects))
                has_retired = True
        return has_retired

    def _draw(self, now: float) -> WorkItem | None:
        """The next row that needs a request. Those that need something else are seen to on the way."""
        endpoint_pool, settler = self._endpoint_pool, self._settler
        while not self._stop_controller.is_on:
            item = self._queue.take(now, probing=self._wants_probe(), most_waiting=self._most_waiting())
            if item is None:
                break
            if item.reply:
                settler.act_on(item, item.reply, endpoint_pool.endpoints[0])
            elif item.fault and settler.retries.is_spent(item):
                settler.endings.fail(item, item.fault)
            else:
                return item
        return None

    def _wants_probe(self) -> bool:
        if self._starts_elsewhere:
            return True
        if self._endpoint_pool.has_several:
            return self._endpoint_pool.are_all_down or any(each.wants_probes for each in self._settler.ambiguous_errors)
        return self._endpoint_pool.endpoints[0].health.down or self._settler.ambiguous_errors[0].wants_probes

    @property
    def _starts_elsewhere(self) -> bool:
        """The first rows may be what stopped the last run, so others go until one is answered."""
        return self._follows_a_stop and self._progress.done == self._progress.failed

    def _most_waiting(self) -> int:
        if self._settler.at_work >= MAX_AT_WORK:
            return 0
        # Until a job has had one good answer, no more of its rows are risked than it takes to see that all fail.
        return (
            MAX_WAITING if self._settler.endings.has_answers or self._endpoint_pool.are_all_down else ALL_FAILING_ROWS
        )

    async def _send(self, item: WorkItem, endpoint: Endpoint, opening: Attempt, departure: Departure) -> None:
        reply = await self._worker.send(endpoint.index, item.body)
        self._arrivals.append(Arrival(item, endpoint, opening, departure, reply, self._clock.monotonic()))

    def receive(self) -> None:
        """Settle the replies that have come. Taken together they cost far less than one by one."""
        arrivals, self._arrivals = self._arrivals, []
        for arrival in arrivals:
            opening, reply = arrival.opening, arrival.reply
            del self._unanswered[opening.number]
            size, likely = len(arrival.item.body), opening.usage.total_tokens or 0
            attempt = self._settler.settle(arrival.item, opening, reply, arrival.endpoint, arrival.departure.at)
            used = attempt.usage.total_tokens or (0 if reply.fault else likely)
            arrival.endpoint.leave(arrival.at, arrival.departure, reply, size, used - likely)

    def finish(self) -> None:
        if self._left_for:
            self._stop_controller.halt(self._left_for)
        if self._cost_tracker.too_dear:
            self._stop_controller.halt(stops.for_too_dear(self._cost_tracker.too_dear))
        for interrupted in self._unanswered.values():
            self._cost_tracker.totals.record(interrupted)


@dataclass
class Loop:
    admission: Admission
    stop_controller: StopController
    tasks: Tasks
    writer: JournalWriter
    clock: Clock
    show_progress: Callable[[], None]

    async def run(self) -> None:
        try:
            await self._turn_until_done()
        finally:
            await self.tasks.cancel()
        self.admission.receive()
        self.tasks.drop_added()
        self.writer.commit()
        self.admission.finish()
        self.show_progress()
        if self.stop_controller.crash:
            raise self.stop_controller.crash

    async def _turn_until_done(self) -> None:
        admission, stop_controller, shown_at = self.admission, self.stop_controller, -math.inf
        while True:
            admission.receive()
            now = self.clock.monotonic()
            stop_controller.watch(now, admission.in_flight)
            wait_s = TICK_S if stop_controller.is_on or stop_controller.hindered_by else admission.admit(now)
            self.writer.commit()
            self.tasks.start_added()
            if now - shown_at >= TICK_S:
                shown_at = now
                self.show_progress()
            is_idle = not self.tasks and (stop_controller.is_on or not admission.has_rows_left)
            if is_idle or stop_controller.has_waited_enough(now):
                return
            await self.tasks.rest(min(wait_s, TICK_S))


@dataclass
class Sender:
    plan: Plan
    journal: Journal
    run: Run
    credentials: list[Credentials]
    context: RunContext
    checkpointer: Checkpointer
    # How many are queued, or wait for an open batch.
    rows: int

    def __post_init__(self) -> None:
        self._prepared, self._config = self.plan.prepared, self.plan.prepared.config
        is_preview = self.run.command == "preview"
        self._submits = self._config.batches.batch and not is_preview
        self._has_batches = self._submits or (not is_preview and bool(BatchStore(self.journal).open()))

    def send(self) -> SendResult:
        with ExitStack() as stack:
            if self._config.cluster.ray:
                from bulkgen.send.ray.pool import connected

                stack.enter_context(connected(self._config.cluster.ray, self.context.interrupts))
            runner = stack.enter_context(asyncio.Runner(loop_factory=self.context.clock.new_loop))
            return runner.run(self._sit())

    async def _sit(self) -> SendResult:
        paces = Paces(self.plan, self.journal)
        async with self._worker() as (worker, most_in_flight):
            sitting = self._sitting(
                worker, partial(paces.endpoints, [each.endpoint for each in self.credentials], most_in_flight)
            )
            with closing(sitting.endpoint_pool):
                conversation = ConversationHandler(self._prepared, self.run, worker, self.journal, sitting.writer)
                has_answers = self.run.command != "run" or self.plan.counts.kinds["unchanged"] > 0
                settler = Settler(sitting, conversation, Endings(sitting, has_answers=has_answers))
                admission = Admission(sitting, worker, Encoder(self._prepared), settler)
                gauge = Gauge(sitting, admission)
                loop = Loop(
                    admission, sitting.stop_controller, sitting.tasks, sitting.writer, sitting.clock, gauge.show
                )
                async with self.checkpointer.going(
                    sitting.stop_controller.abort, publishes=self.run.command != "preview"
                ):
                    await self._send_all(loop, sitting, settler)
        close_openings(self.journal)
        endpoints, stop = sitting.endpoint_pool.endpoints, self._stop_of(sitting)
        if self.run.command == "run" and not self._submits:
            paces.remember(endpoints)
        retired = {each.config.name: each.retired for each in endpoints if each.config.name and each.retired}
        for reason in (reason for reason in retired.values() if reason != stop):
            sitting.observer.alert(f"Retired for this run. {reason.message}")
        for resting in (each for each in endpoints if each.config.name and each.health.down and not stop):
            sitting.observer.warn(f"Endpoint {resting.config.name} was not answering.")
        found = structs.asdict(
            LearnedLimits() if sitting.endpoint_pool.has_several else endpoints[0].limiter.learned_limits
        )
        reasons = {name: reason.reason for name, reason in retired.items()}
        return SendResult(sitting.cost_tracker.totals, stop, found | {"held_by": gauge.mostly_held_by()}, reasons)

    def _stop_of(self, sitting: Sitting) -> Stop | None:
        stop, is_done = sitting.stop_controller.stop, sitting.progress.done >= sitting.progress.total
        if not (stop or is_done or self._has_batches):
            raise RunError("Work on some rows was cancelled, perhaps by a tool or the check. Run again to go on.")
        if stop and stop.reason in stops.ONLY_IF_ROWS_ARE_LEFT and is_done and not BatchStore(self.journal).open():
            return None
        return stop

    async def _send_all(self, loop: Loop, sitting: Sitting, settler: Settler) -> None:
        if not self._has_batches:
            await loop.run()
            return
        from bulkgen.send.batch.client import BatchClient
        from bulkgen.send.batch.runner import BatchRunner

        async with aclosing(BatchClient(self._config, self.credentials[0], sitting.clock, sitting.observer)) as counter:
            await BatchRunner(
                self._prepared, self.journal, sitting, settler, counter, self.checkpointer, loop.show_progress
            ).run(loop.run)

    @asynccontextmanager
    async def _worker(self) -> AsyncIterator[tuple[Worker, int]]:
        """A worker, and the most requests that it may have in flight."""
        config = self._config
        if config.cluster.ray:
            from bulkgen.send.ray.pool import RayPool

            async with aclosing(RayPool(config, self.credentials, self.context.observer)) as fleet:
                await fleet.ready(self.context.interrupts)
                yield fleet, config.rate_limits.concurrency or MAX_IN_FLIGHT * fleet.size
        else:
            async with aclosing(LocalWorker(self.credentials, config.retries.timeout, self._prepared.code)) as local:
                wanted = [
                    each.endpoint.concurrency or config.rate_limits.concurrency or MAX_IN_FLIGHT
                    for each in self.credentials
                ]
                total = min(sum(wanted), config.rate_limits.concurrency or sum(wanted))
                room = self._room_in_flight(total)
                most_at_an_endpoint = max(wanted) if room >= total else max(1, room // len(wanted))
                yield local, most_at_an_endpoint

    def _room_in_flight(self, wanted: int) -> int:
        room = room_for_sockets(wanted)
        if room < wanted and self._config.rate_limits.concurrency:
            advice = "Raise it with ulimit -n."
            self.context.observer.warn(f"The limit on open files allows {room} requests in flight. {advice}")
        return room

    def _sitting(self, worker: Worker, endpoints: Callable[[Callable[[], None]], list[Endpoint]]) -> Sitting:
        config, journal, clock = self._config, self.journal, self.context.clock
        stop_controller = StopController(
            config, self.context, lambda: self.checkpointer.obstacle() or worker.obstacle(), journal.require_in_place
        )
        writer, tasks = JournalWriter(journal, self._prepared.request_template.name), Tasks(stop_controller.abort)
        return Sitting(
            config=config,
            rules=self._prepared.rules,
            run=self.run,
            clock=clock,
            observer=self.context.observer,
            progress=Progress(self.rows),
            stop_controller=stop_controller,
            tasks=tasks,
            endpoint_pool=EndpointPool(endpoints(tasks.wake), stop_controller, self._prepared.is_default_model),
            queue=SendQueue(journal, self._prepared.overrides, in_batches=self._submits),
            cost_tracker=CostTracker(config, self.run, writer, journal),
            writer=writer,
            last_stop=next(
                (run.stopped for run in reversed(journal.runs()[:-1]) if run.totals and run.totals.requests), None
            ),
        )


# Lets waiting rows go, as far as the budget and the endpoints allow, and carries each request there and back.


# No fresh row is started while this many wait, or are with tools or checks, which bounds memory.
MAX_WAITING = 4096
MAX_AT_WORK = 1024
MAX_PARKED = 1024


class Arrival(Struct, gc=False):
    item: WorkItem
    endpoint: Endpoint
    opening: Attempt
    departure: Departure
    reply: Reply
    at: float


# The sending loop.
#
# Invariants: an attempt is committed before it is sent, and a reply is committed before its slot is used again.
# Each turn settles what has come, admits what it can, commits once, and only then starts the work that it admitted.


TICK_S = 0.1


# Reads the state of the loop, for the progress bar and the summary.


class Gauge:
    def __init__(self, sitting: Sitting, admission: Admission) -> None:
        self._sitting, self._admission, self._endpoints = sitting, admission, sitting.endpoint_pool.endpoints
        self._holds: Counter[str] = Counter()

    def show(self) -> None:
        progress, totals = self._sitting.progress, self._sitting.cost_tracker.totals
        progress.cost_usd, progress.tokens = totals.cost_usd, totals.tokens
        progress.unpriced, progress.in_flight = totals.unpriced, self._admission.in_flight
        progress.held_by = self._sitting.stop_controller.hindered_by or self._admission.held_by
        progress.found_per_second = self._endpoints[0].limiter.learned_limits.per_second
        progress.endpoints = {each.config.name: _doing(each) for each in self._endpoints if each.config.name}
        self._holds[progress.held_by] += 1
        self._sitting.observer.progress(progress)

    def mostly_held_by(self) -> str | None:
        return next((name for name, readings in self._holds.most_common(2) if name and readings > 1), None)


def _doing(endpoint: Endpoint) -> str:
    if endpoint.retired:
        return "retired"
    if endpoint.health.down:
        return "resting"
    return (
        "standing by"
        if endpoint.config.standby and not endpoint.limiter.in_flight
        else f"{endpoint.limiter.in_flight} in flight"
    )
