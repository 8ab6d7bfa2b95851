"""Looks after the output during a run: its lease, a publication now and then, and a last one that outlasts a fault."""

import asyncio
import math
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from bulkgen.config.settings import JobConfig
from bulkgen.errors import LockedError, RunError, UploadError
from bulkgen.io.storage import Storage, is_remote
from bulkgen.output.checksum import was_changed
from bulkgen.output.tables import OutputSpec
from bulkgen.output.writer import keep_aside, write_output
from bulkgen.runtime import CancelCheck, RunContext
from bulkgen.send.stops import NO_LEASE, Obstacle

REMOTE_EVERY_S = 300
WATCH_S = 0.1
LONGEST_PAUSE_S = 30


class Checkpointer:
    def __init__(
        self, config: JobConfig, spec: OutputSpec, place: Storage, last_output: Path, context: RunContext
    ) -> None:
        self._config, self._place = config, place
        self._spec, self._last_output = spec, last_output
        self._has_looked_at_last = False
        self._observer, self._interrupts, self._clock = context.observer, context.interrupts, context.clock
        self._sending = True
        self._one_at_a_time = threading.Lock()
        self._publishing: asyncio.Task[None] | None = None

    def obstacle(self) -> Obstacle | None:
        """Nothing is bought while another run could be buying it too."""
        with suppress(LockedError):  # `_watch` reports it
            if not self._place.hold_has_lapsed():
                return None
        return Obstacle("the lease", NO_LEASE)

    @asynccontextmanager
    async def going(self, abort: Callable[[BaseException], None], *, publishes: bool) -> AsyncIterator[None]:
        """Ends once any upload under way has, so that none can follow the last one."""
        is_watched = is_remote(self._config.files.output) or self._config.files.publish_every
        every_s = (self._config.files.publish_every or REMOTE_EVERY_S) if publishes else math.inf
        watching = asyncio.create_task(self._watch(abort, every_s)) if is_watched else None
        try:
            yield
        finally:
            self._sending = False
            if watching:
                await watching

    async def _watch(self, abort: Callable[[BaseException], None], every_s: float) -> None:
        due_at = self._clock.monotonic() + every_s
        try:
            while self._sending:
                lapsed, now = self._place.hold_has_lapsed(), self._clock.monotonic()
                if self._publishing and self._publishing.done():
                    finished, self._publishing, due_at = self._publishing, None, now + every_s
                    finished.result()
                elif not self._publishing and not lapsed and now >= due_at:
                    self._publishing = asyncio.create_task(self._publish_meanwhile())
                await asyncio.sleep(WATCH_S)
        except Exception as error:  # noqa: BLE001  (the loop raises it, after the replies in flight)
            abort(error)
        if self._publishing:
            await asyncio.gather(self._publishing, return_exceptions=True)

    def _publish(self, check_cancelled: CancelCheck, *, is_final: bool) -> None:
        last, output = self._last_output, self._config.files.output
        if not self._has_looked_at_last and was_changed(last):
            self._observer.warn(
                f"{output} was changed or damaged, and is written anew. It is kept as {keep_aside(last, output)}."
            )
        self._has_looked_at_last = is_remote(output)  # then `last` is a copy, which nobody can change
        with self._one_at_a_time:
            write_output(self._spec, self._place, last, check_cancelled, is_final=is_final)

    async def publish_intent(self) -> None:
        """A remote output may be all that outlives this run, so it must tell of a batch before that exists."""
        if is_remote(self._config.files.output):
            await asyncio.to_thread(self.publish_patiently, is_final=False)

    async def _publish_meanwhile(self) -> None:
        try:
            await asyncio.to_thread(self._publish, self._interrupts.watch_on_upload(), is_final=False)
        except RunError as error:
            self._observer.warn(f"{error} It will be tried again.")

    def publish_patiently(self, *, is_final: bool = True) -> None:
        """In a container the journal ends with the run, so all that is not uploaded would be paid for again."""
        give_up_at, pause_s = time.monotonic() + self._config.retries.patience, 1
        while True:
            try:
                return self._publish(self._interrupts.watch_on_upload(), is_final=is_final)
            except UploadError as error:
                if self._interrupts.count > 1 or time.monotonic() >= give_up_at:
                    raise RunError(
                        f"{error} The answers are in {self._config.files.journal}: keep it, and run again."
                    ) from None
                self._observer.warn(f"{error} Trying again for up to {give_up_at - time.monotonic():.0f} s.")
            again_at, pause_s = min(give_up_at, time.monotonic() + pause_s), min(2 * pause_s, LONGEST_PAUSE_S)
            while time.monotonic() < again_at and self._interrupts.count < 2:
                time.sleep(WATCH_S)
