"""Puts the sending loop together for one run, and runs it."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from bulkgen.endpoint.endpoint import Gate
from bulkgen.endpoint.health import Health
from bulkgen.endpoint.pacing.pacer import Finding, Pacer
from bulkgen.events import Interrupts, Observer, Progress
from bulkgen.journal.journal import Journal, Run
from bulkgen.journal.listing import has_answers
from bulkgen.journal.recorder import Recorder
from bulkgen.money.books import Books
from bulkgen.plan.survey import Survey
from bulkgen.prompts.request import digest
from bulkgen.providers import Profile, chat_url
from bulkgen.send import stops
from bulkgen.send.accounts import Accounts
from bulkgen.send.backlog import Backlog
from bulkgen.send.conversation import Conversation
from bulkgen.send.loop import Dispatcher
from bulkgen.send.settle import Outcomes
from bulkgen.send.upkeep import Upkeep
from bulkgen.send.worker import MOST_IN_FLIGHT, LocalWorker, Worker, room_for_sockets
from bulkgen.storage.place import Place, is_remote
from bulkgen.text import Json


class Sent(NamedTuple):
    books: Books
    stop: stops.Stop | None = None
    pace: dict[str, float | str | None] = {}  # noqa: RUF012  (never changed)


@dataclass
class Sending:
    survey: Survey
    journal: Journal
    place: Place
    run: Run
    profile: Profile
    key: str | None
    observer: Observer
    interrupts: Interrupts
    deadline_at: float
    rows: int
    overrides: Json | None = None

    def send(self) -> Sent:
        with ExitStack() as stack:
            if address := self.survey.job.ray:
                from bulkgen.send.ray.connection import connected

                stack.enter_context(connected(address, self.interrupts))
            return stack.enter_context(asyncio.Runner(loop_factory=_loop_factory())).run(self._send())

    @asynccontextmanager
    async def _worker(self) -> AsyncIterator[tuple[Worker, int]]:
        """A worker, and the most requests that it may have in flight."""
        job = self.survey.job
        if job.ray:
            from bulkgen.send.ray.fleet import Fleet

            fleet = Fleet(job, self.profile, self.key, self.observer)
            try:
                await fleet.ready(self.interrupts)
                yield fleet, job.concurrency or MOST_IN_FLIGHT * fleet.size
            finally:
                await fleet.close()
        else:
            local = LocalWorker(self.profile, self.key, job.timeout, self.survey.kit)
            try:
                yield local, self._room_in_flight(job.concurrency or MOST_IN_FLIGHT)
            finally:
                await local.close()

    @asynccontextmanager
    async def _kept_up(self, upkeep: Upkeep, dispatcher: Dispatcher) -> AsyncIterator[None]:
        running = None
        if is_remote(self.survey.job.output):
            running = asyncio.create_task(upkeep.run(dispatcher.abort, publishes=self.run.command != "preview"))
        try:
            yield
        finally:
            upkeep.stop()
            if running:
                await running

    async def _send(self) -> Sent:
        async with self._worker() as (worker, most_in_flight):
            upkeep = Upkeep(self.survey, self.place, self.observer, self.interrupts)
            dispatcher = self._dispatcher(worker, upkeep, most_in_flight)
            async with self._kept_up(upkeep, dispatcher):
                await dispatcher.run()
        finding, stop = dispatcher.gate.pacer.finding, dispatcher.outcomes.stop
        if self.run.command == "run" and not (stop and stop.reason == "quota"):
            self.journal.remember("pace", {"for": self._pace_name(), "finding": finding})
        if stop and stop.reason in stops.ONLY_IF_ROWS_ARE_LEFT and dispatcher.progress.done == self.rows:
            stop = None
        holds = [name for name, ticks in dispatcher.gate.holds.most_common(2) if name and ticks > 1]
        pace = msgspec.structs.asdict(finding) | {"held_by": holds[0] if holds else None}
        return Sent(dispatcher.accounts.books, stop, pace)

    def _dispatcher(self, worker: Worker, upkeep: Upkeep, most_in_flight: int) -> Dispatcher:
        survey, journal, profile, job = self.survey, self.journal, self.profile, self.survey.job
        woken, progress, recorder = asyncio.Event(), Progress(self.rows), Recorder(journal, self.run)
        health = Health(job.patience, has_answers=self.run.command != "run" or has_answers(journal))
        pacer = Pacer(most_in_flight, job.timeout, fixed=job.concurrency is not None, remembered=self._last_finding())
        backlog = Backlog(survey, journal, profile, self.overrides)
        return Dispatcher(
            job=job,
            profile=profile,
            worker=worker,
            backlog=backlog,
            gate=Gate(job, pacer, health, woken.set),
            accounts=Accounts(job, profile, recorder, journal.books()),
            outcomes=Outcomes(job, profile, survey.rules, health, backlog, recorder, self.observer, progress),
            conversation=Conversation(job, survey.recipe.tools, worker, recorder),
            recorder=recorder,
            observer=self.observer,
            interrupts=self.interrupts,
            progress=progress,
            woken=woken,
            deadline_at=self.deadline_at,
            obstacle=lambda: upkeep.obstacle() or worker.obstacle(),
        )

    def _pace_name(self) -> str:
        """A digest, since an address can hold a secret."""
        return digest((chat_url(self.profile), sorted(self.survey.scanned.models), (self.overrides or {}).get("model")))

    def _last_finding(self) -> Finding:
        last = self.journal.recall("pace") or {}
        return msgspec.convert(last["finding"], Finding) if last.get("for") == self._pace_name() else Finding()

    def _room_in_flight(self, wanted: int) -> int:
        room = room_for_sockets(wanted)
        if room < wanted and self.survey.job.concurrency:
            self.observer.warn(f"The limit on open files allows {room} requests in flight. Raise it with ulimit -n.")
        return room


def _loop_factory() -> Callable[[], asyncio.AbstractEventLoop]:
    if sys.platform == "win32":
        return asyncio.new_event_loop
    import uvloop

    return uvloop.new_event_loop


def deadline_of(seconds: float | None) -> float:
    return float("inf") if seconds is None else time.monotonic() + seconds
