"""Puts the sending loop together for one run, and runs it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, aclosing, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial

from msgspec import structs

from bulkgen.endpoint.endpoint import Endpoint
from bulkgen.endpoint.pacing.pacer import Finding
from bulkgen.errors import RunError
from bulkgen.events import Progress, Supervisor
from bulkgen.journal.batches import BatchBook
from bulkgen.journal.journal import Journal, Run
from bulkgen.journal.recorder import Recorder, close_openings
from bulkgen.plan.survey import Survey
from bulkgen.send import stops
from bulkgen.send.accounts import Accounts
from bulkgen.send.admission import Admission
from bulkgen.send.backlog import Backlog
from bulkgen.send.brake import Brake
from bulkgen.send.conversation import Conversation
from bulkgen.send.encoder import Encoder
from bulkgen.send.endings import Endings
from bulkgen.send.gauge import Gauge
from bulkgen.send.loop import Loop
from bulkgen.send.paces import Paces
from bulkgen.send.roster import Roster
from bulkgen.send.sent import Sent
from bulkgen.send.settle import Settler
from bulkgen.send.sitting import Sitting
from bulkgen.send.tasks import Tasks
from bulkgen.send.upkeep import Upkeep
from bulkgen.send.worker import MOST_IN_FLIGHT, LocalWorker, Worker, room_for_sockets
from bulkgen.sites import Access
from bulkgen.summary import Stop


@dataclass
class Sender:
    survey: Survey
    journal: Journal
    run: Run
    access: list[Access]
    supervisor: Supervisor
    upkeep: Upkeep
    # How many are queued, or wait for an open batch.
    rows: int

    def __post_init__(self) -> None:
        self._brief, self._job = self.survey.brief, self.survey.brief.job
        is_preview = self.run.command == "preview"
        self._submits = self._job.batch and not is_preview
        self._has_batches = self._submits or (not is_preview and bool(BatchBook(self.journal).open()))

    def send(self) -> Sent:
        with ExitStack() as stack:
            if self._job.ray:
                from bulkgen.send.ray.connection import connected

                stack.enter_context(connected(self._job.ray, self.supervisor.interrupts))
            runner = stack.enter_context(asyncio.Runner(loop_factory=self.supervisor.clock.new_loop))
            return runner.run(self._sit())

    async def _sit(self) -> Sent:
        paces = Paces(self.survey, self.journal)
        async with self._worker() as (worker, most_in_flight):
            sitting = self._sitting(
                worker, partial(paces.endpoints, [each.site for each in self.access], most_in_flight)
            )
            with closing(sitting.roster):
                conversation = Conversation(self._brief, self.run, worker, self.journal, sitting.recorder)
                has_answers = self.run.command != "run" or self.survey.counts.kinds["unchanged"] > 0
                settler = Settler(sitting, conversation, Endings(sitting, has_answers=has_answers))
                admission = Admission(sitting, worker, Encoder(self._brief), settler)
                gauge = Gauge(sitting, admission)
                loop = Loop(admission, sitting.brake, sitting.tasks, sitting.recorder, sitting.clock, gauge.show)
                async with self.upkeep.going(sitting.brake.abort, publishes=self.run.command != "preview"):
                    await self._send_all(loop, sitting, settler)
        close_openings(self.journal)
        endpoints, stop = sitting.roster.endpoints, self._stop_of(sitting)
        if self.run.command == "run" and not self._submits:
            paces.remember(endpoints)
        retired = {each.site.name: each.retired for each in endpoints if each.site.name and each.retired}
        for reason in (reason for reason in retired.values() if reason != stop):
            sitting.observer.alert(f"Retired for this run. {reason.message}")
        for resting in (each for each in endpoints if each.site.name and each.health.down and not stop):
            sitting.observer.warn(f"Endpoint {resting.site.name} was not answering.")
        found = structs.asdict(Finding() if sitting.roster.has_several else endpoints[0].pacer.finding)
        reasons = {name: reason.reason for name, reason in retired.items()}
        return Sent(sitting.accounts.books, stop, found | {"held_by": gauge.mostly_held_by()}, reasons)

    def _stop_of(self, sitting: Sitting) -> Stop | None:
        stop, is_done = sitting.brake.stop, sitting.progress.done >= sitting.progress.total
        if not (stop or is_done or self._has_batches):
            raise RunError("Work on some rows was cancelled, perhaps by a tool or the check. Run again to go on.")
        if stop and stop.reason in stops.ONLY_IF_ROWS_ARE_LEFT and is_done and not BatchBook(self.journal).open():
            return None
        return stop

    async def _send_all(self, loop: Loop, sitting: Sitting, settler: Settler) -> None:
        if not self._has_batches:
            await loop.run()
            return
        from bulkgen.send.batch.counter import BatchCounter
        from bulkgen.send.batch.desk import Desk

        async with aclosing(BatchCounter(self._job, self.access[0], sitting.clock, sitting.observer)) as counter:
            await Desk(self._brief, self.journal, sitting, settler, counter, self.upkeep, loop.show_progress).run(
                loop.run
            )

    @asynccontextmanager
    async def _worker(self) -> AsyncIterator[tuple[Worker, int]]:
        """A worker, and the most requests that it may have in flight."""
        job = self._job
        if job.ray:
            from bulkgen.send.ray.fleet import Fleet

            async with aclosing(Fleet(job, self.access, self.supervisor.observer)) as fleet:
                await fleet.ready(self.supervisor.interrupts)
                yield fleet, job.concurrency or MOST_IN_FLIGHT * fleet.size
        else:
            async with aclosing(LocalWorker(self.access, job.timeout, self._brief.code)) as local:
                wanted = [each.site.concurrency or job.concurrency or MOST_IN_FLIGHT for each in self.access]
                total = min(sum(wanted), job.concurrency or sum(wanted))
                room = self._room_in_flight(total)
                most_at_an_endpoint = max(wanted) if room >= total else max(1, room // len(wanted))
                yield local, most_at_an_endpoint

    def _room_in_flight(self, wanted: int) -> int:
        room = room_for_sockets(wanted)
        if room < wanted and self._job.concurrency:
            advice = "Raise it with ulimit -n."
            self.supervisor.observer.warn(f"The limit on open files allows {room} requests in flight. {advice}")
        return room

    def _sitting(self, worker: Worker, endpoints: Callable[[Callable[[], None]], list[Endpoint]]) -> Sitting:
        job, journal, clock = self._job, self.journal, self.supervisor.clock
        brake = Brake(
            job, self.supervisor, lambda: self.upkeep.obstacle() or worker.obstacle(), journal.require_in_place
        )
        recorder, tasks = Recorder(journal, self._brief.recipe.name), Tasks(brake.abort)
        return Sitting(
            job=job,
            rules=self._brief.rules,
            run=self.run,
            clock=clock,
            observer=self.supervisor.observer,
            progress=Progress(self.rows),
            brake=brake,
            tasks=tasks,
            roster=Roster(endpoints(tasks.wake), brake, self._brief.is_own_model),
            backlog=Backlog(journal, self._brief.overrides, in_batches=self._submits),
            accounts=Accounts(job, self.run, recorder, journal),
            recorder=recorder,
            last_stop=next(
                (run.stopped for run in reversed(journal.runs()[:-1]) if run.books and run.books.requests), None
            ),
        )
