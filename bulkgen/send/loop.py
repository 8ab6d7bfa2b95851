"""The sending loop.

Invariants: an attempt is committed before it is sent, and a reply is committed before its slot is used again.
Each turn settles what has come, admits what it can, commits once, and only then starts the work that it admitted.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from bulkgen.clock import Clock
from bulkgen.journal.recorder import Recorder
from bulkgen.send.admission import Admission
from bulkgen.send.brake import Brake
from bulkgen.send.tasks import Tasks

TICK_S = 0.1


@dataclass
class Loop:
    admission: Admission
    brake: Brake
    tasks: Tasks
    recorder: Recorder
    clock: Clock
    show_progress: Callable[[], None]

    async def run(self) -> None:
        try:
            await self._turn_until_done()
        finally:
            await self.tasks.cancel()
        self.admission.receive()
        self.tasks.drop_added()
        self.recorder.commit()
        self.admission.finish()
        self.show_progress()
        if self.brake.crash:
            raise self.brake.crash

    async def _turn_until_done(self) -> None:
        admission, brake, shown_at = self.admission, self.brake, -math.inf
        while True:
            admission.receive()
            now = self.clock.monotonic()
            brake.watch(now, admission.in_flight)
            wait_s = TICK_S if brake.is_on or brake.hindered_by else admission.admit(now)
            self.recorder.commit()
            self.tasks.start_added()
            if now - shown_at >= TICK_S:
                shown_at = now
                self.show_progress()
            is_idle = not self.tasks and (brake.is_on or not admission.has_rows_left)
            if is_idle or brake.has_waited_enough(now):
                return
            await self.tasks.rest(min(wait_s, TICK_S))
