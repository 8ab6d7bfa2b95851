"""Puts the sending loop together for one run, and runs it."""

import asyncio
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from bulkgen.core.health import Health
from bulkgen.core.money import Books
from bulkgen.core.pacing.pacer import Finding, Pacer
from bulkgen.core.profiles import Profile, chat_url
from bulkgen.core.records import Json
from bulkgen.core.request import digest
from bulkgen.engine import stops
from bulkgen.engine.accounts import Accounts
from bulkgen.engine.backlog import Backlog
from bulkgen.engine.conversation import Conversation
from bulkgen.engine.dispatch import Dispatcher
from bulkgen.engine.events import Interrupts, Observer, Progress
from bulkgen.engine.gate import Gate
from bulkgen.engine.outcomes import Outcomes
from bulkgen.engine.survey import Survey
from bulkgen.engine.worker import LocalWorker, Worker
from bulkgen.store.journal import Journal, Run
from bulkgen.store.listing import has_answers
from bulkgen.store.recorder import Recorder

MOST_IN_FLIGHT = 2048
SPARE_FILES = 48


class Sent(NamedTuple):
    books: Books
    stop: stops.Stop | None = None
    pace: dict[str, float | str | None] = {}  # noqa: RUF012  (never changed)


@dataclass
class Sending:
    survey: Survey
    journal: Journal
    run: Run
    profile: Profile
    key: str | None
    observer: Observer
    interrupts: Interrupts
    deadline_at: float
    rows: int
    overrides: Json | None = None

    def send(self) -> Sent:
        with asyncio.Runner(loop_factory=_loop_factory()) as runner:
            return runner.run(self._send())

    async def _send(self) -> Sent:
        job = self.survey.job
        worker: Worker = LocalWorker(self.profile, self.key, job.timeout, self.survey.kit)
        dispatcher = self._dispatcher(worker, self._room_in_flight(job.concurrency or MOST_IN_FLIGHT))
        try:
            await dispatcher.run()
        finally:
            await worker.close()
        finding, stop = dispatcher.gate.pacer.finding, dispatcher.outcomes.stop
        if self.run.command == "run" and not (stop and stop.reason == "quota"):
            self.journal.remember("pace", {"for": self._pace_name(), "finding": finding})
        if stop and stop.reason in stops.ONLY_IF_ROWS_ARE_LEFT and dispatcher.progress.done == self.rows:
            stop = None
        holds = [name for name, _ in dispatcher.gate.holds.most_common() if name]
        pace = msgspec.structs.asdict(finding) | {"held_by": holds[0] if holds else None}
        return Sent(dispatcher.accounts.books, stop, pace)

    def _dispatcher(self, worker: Worker, most_in_flight: int) -> Dispatcher:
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


def room_for_sockets(wanted: int) -> int:
    """Raise the limit on open files as far as is needed and allowed, since cron's is low."""
    if sys.platform == "win32":
        return wanted
    import resource
    from contextlib import suppress

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * wanted + SPARE_FILES
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    with suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (needed if hard == resource.RLIM_INFINITY else min(needed, hard), hard)
        )
    return max(1, min(wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - SPARE_FILES))


def _loop_factory() -> Callable[[], asyncio.AbstractEventLoop]:
    if sys.platform == "win32":
        return asyncio.new_event_loop
    import uvloop

    return uvloop.new_event_loop


def deadline_of(seconds: float | None) -> float:
    return float("inf") if seconds is None else time.monotonic() + seconds
