"""Writes the output during a run and at its end, and watches the lease on a remote output.

Commands import this module even when they send nothing, so it must not import aiohttp, which is slow to load.
"""

import asyncio
import math
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from bulkgen.config.settings import FileConfig
from bulkgen.errors import LockedError, RunError, UploadError
from bulkgen.io.storage import Storage, is_remote
from bulkgen.output.checksum import is_modified
from bulkgen.output.writer import OutputSpec, back_up_modified_output, write_output
from bulkgen.runtime import RunContext
from bulkgen.send.stops import LEASE_EXPIRED, TICK_S, Blocker

# A remote output is written this often during a run, unless the job sets `publish_every`.
DEFAULT_INTERVAL_S = 300
MAX_RETRY_DELAY_S = 30


class Checkpointer:
    """Writes the output at intervals while rows are being sent, and retries the uploads that must not be lost."""

    def __init__(
        self,
        files: FileConfig,
        spec: OutputSpec,
        storage: Storage,
        previous_output: Path,
        context: RunContext,
        *,
        patience_s: float,
    ) -> None:
        self._files = files
        self._patience_s = patience_s
        self._spec = spec
        self._storage = storage
        self._previous_output = previous_output
        self._observer = context.observer
        self._interrupts = context.interrupts
        self._clock = context.clock
        self._must_verify_previous = True
        self._is_sending = True
        self._write_lock = threading.Lock()

    def blocker(self) -> Blocker | None:
        """Return a blocker while the lease has expired, because another run could then pay for the same rows."""
        with suppress(LockedError):  # `_monitor` reports this error.
            if not self._storage.lock_has_lapsed():
                return None
        return Blocker("the lease", LEASE_EXPIRED)

    @asynccontextmanager
    async def running(
        self, on_error: Callable[[BaseException], None], *, write_checkpoints: bool
    ) -> AsyncIterator[None]:
        """Watch the lease and write checkpoints in the background.

        Leaving the block waits for any upload in progress, so that a checkpoint cannot replace the final output.
        """
        monitor = None
        if is_remote(self._files.output) or self._files.publish_every:
            interval_s = (self._files.publish_every or DEFAULT_INTERVAL_S) if write_checkpoints else math.inf
            monitor = asyncio.create_task(self._monitor(on_error, interval_s))
        try:
            yield
        finally:
            self._is_sending = False
            if monitor:
                await monitor

    async def write_before_batch(self) -> None:
        """Write the output before a batch is created, because it may be the only record that outlives this run."""
        await asyncio.to_thread(self.write_with_retries, is_final=False)

    def write_with_retries(self, *, is_final: bool = True) -> None:
        """Write the output, and retry a failed upload for as long as the job's patience allows.

        In a container the journal is lost when the run ends, so any answer that is not uploaded is paid for again.
        """
        give_up_at = time.monotonic() + self._patience_s
        delay_s = 1
        while True:
            try:
                return self._write(is_final=is_final)
            except UploadError as error:
                if self._interrupts.count > 1 or time.monotonic() >= give_up_at:
                    advice = f"The answers are in {self._files.journal}: keep it, and run again."
                    raise RunError(f"{error} {advice}") from None
                self._observer.warn(f"{error} Trying again for up to {give_up_at - time.monotonic():.0f} s.")
            retry_at = min(give_up_at, time.monotonic() + delay_s)
            delay_s = min(2 * delay_s, MAX_RETRY_DELAY_S)
            while time.monotonic() < retry_at and self._interrupts.count < 2:
                time.sleep(TICK_S)

    async def _monitor(self, on_error: Callable[[BaseException], None], interval_s: float) -> None:
        next_write_at = self._clock.monotonic() + interval_s
        write_task: asyncio.Task[None] | None = None
        try:
            while self._is_sending:
                lease_has_expired = self._storage.lock_has_lapsed()
                now = self._clock.monotonic()
                if write_task and write_task.done():
                    write_task.result()
                    write_task = None
                    next_write_at = now + interval_s
                elif not write_task and not lease_has_expired and now >= next_write_at:
                    write_task = asyncio.create_task(self._write_checkpoint())
                await asyncio.sleep(TICK_S)
        except Exception as error:  # noqa: BLE001  (The scheduler raises it once the replies in flight have arrived.)
            on_error(error)
        if write_task:
            await asyncio.gather(write_task, return_exceptions=True)

    async def _write_checkpoint(self) -> None:
        try:
            await asyncio.to_thread(self._write, is_final=False)
        except RunError as error:
            self._observer.warn(f"{error} It will be tried again.")

    def _write(self, *, is_final: bool) -> None:
        check_cancelled = self._interrupts.create_upload_cancel_check()
        output = self._files.output
        if self._must_verify_previous and is_modified(self._previous_output):
            backup = back_up_modified_output(self._previous_output, output)
            self._observer.warn(f"{output} was changed or damaged, and is written anew. It is kept as {backup}.")
        # For a remote output, the previous file is a private copy that nobody else can change.
        self._must_verify_previous = not is_remote(output)
        with self._write_lock:
            write_output(self._spec, self._storage, self._previous_output, check_cancelled, is_final=is_final)
