"""Looks after a remote output: its lease, a publication now and then, and a last one that outlasts a fault."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from bulkgen.errors import LockedError, RunError, UploadError
from bulkgen.events import Interrupts, Observer
from bulkgen.output.publish import publish
from bulkgen.plan.survey import Survey
from bulkgen.send.stops import NO_LEASE, Obstacle
from bulkgen.storage.place import Place

WATCH_S = 0.1
LONGEST_PAUSE_S = 30


class Upkeep:
    def __init__(self, survey: Survey, place: Place, observer: Observer, interrupts: Interrupts) -> None:
        self._survey, self._place, self._observer, self._interrupts = survey, place, observer, interrupts
        self._sending = True
        self._publishing: asyncio.Task[None] | None = None

    def obstacle(self) -> Obstacle | None:
        """Nothing is bought while another run could be buying it too."""
        with suppress(LockedError):  # `run` reports it
            if not self._place.hold_has_lapsed():
                return None
        return Obstacle("the lease", NO_LEASE)

    async def run(self, abort: Callable[[BaseException], None], *, publishes: bool) -> None:
        """Returns after `stop`, once any upload under way has ended, so that none can follow the last one."""
        every_s = self._survey.job.publish_every if publishes else float("inf")
        due_at = time.monotonic() + every_s
        try:
            while self._sending:
                lapsed = self._place.hold_has_lapsed()
                if self._publishing and self._publishing.done():
                    finished, self._publishing, due_at = self._publishing, None, time.monotonic() + every_s
                    finished.result()
                elif not self._publishing and not lapsed and time.monotonic() >= due_at:
                    self._publishing = asyncio.create_task(self._publish())
                await asyncio.sleep(WATCH_S)
        except Exception as error:  # noqa: BLE001  (the dispatcher raises it, after the replies in flight)
            abort(error)
        if self._publishing:
            await asyncio.gather(self._publishing, return_exceptions=True)

    def stop(self) -> None:
        self._sending = False

    async def _publish(self) -> None:
        try:
            await asyncio.to_thread(publish, self._survey, self._place, self._interrupts.watch_on_upload())
        except RunError as error:
            self._observer.warn(f"{error} It will be tried again.")


def publish_patiently(survey: Survey, place: Place, observer: Observer, interrupts: Interrupts) -> None:
    """In a container the journal ends with the run, so all that is not uploaded would be paid for again."""
    give_up_at, pause_s = time.monotonic() + survey.job.patience, 1
    while True:
        try:
            return publish(survey, place, interrupts.watch_on_upload())
        except UploadError as error:
            if interrupts.count > 1 or time.monotonic() >= give_up_at:
                raise RunError(f"{error} The answers are in {survey.job.journal}: keep it, and run again.") from None
            observer.warn(f"{error} Trying again for up to {give_up_at - time.monotonic():.0f} s.")
        again_at, pause_s = min(give_up_at, time.monotonic() + pause_s), min(2 * pause_s, LONGEST_PAUSE_S)
        while time.monotonic() < again_at and interrupts.count < 2:
            time.sleep(WATCH_S)
