"""Looks after a remote output while rows are sent: its lease, and a publication now and then."""

import asyncio
import time
from collections.abc import Callable

from bulkgen.core.errors import RunError
from bulkgen.engine.events import Observer
from bulkgen.engine.publish import publish
from bulkgen.engine.survey import Survey
from bulkgen.store.place import Place

WATCH_S = 0.1


class Upkeep:
    def __init__(self, survey: Survey, place: Place, observer: Observer, *, publishes: bool) -> None:
        self._survey, self._place, self._observer = survey, place, observer
        self._every_s = survey.job.publish_every if publishes else float("inf")
        self._sending = True
        self._publishing: asyncio.Task[None] | None = None

    async def run(self, abort: Callable[[BaseException], None]) -> None:
        """Returns after `stop`, once any upload under way has ended, so that none can follow the last one."""
        due_at = time.monotonic() + self._every_s
        try:
            while self._sending:
                self._place.require_held()
                if self._publishing and self._publishing.done():
                    finished, self._publishing, due_at = self._publishing, None, time.monotonic() + self._every_s
                    finished.result()
                elif not self._publishing and time.monotonic() >= due_at:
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
            await asyncio.to_thread(publish, self._survey, self._place)
        except RunError as error:
            self._observer.warn(f"{error} The run goes on, and will try again.")
