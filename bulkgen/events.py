"""How a run talks to whoever started it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from bulkgen.errors import BulkgenError, RunError

# How long an upload may still take after a second request to stop.
HURRIED_S = 5


@dataclass
class Progress:
    total: int
    done: int = 0
    failed: int = 0
    cost_usd: float | None = None
    tokens: int = 0
    in_flight: int = 0
    found_per_second: float | None = None
    held_by: str = ""


class Observer:
    """Hears nothing. A view overrides what it shows."""

    def warn(self, message: str) -> None: ...

    def retrying(self, message: str) -> None: ...

    def progress(self, progress: Progress) -> None: ...


class InterruptedScanError(BulkgenError):
    """A stop came before anything was sent."""


class Interrupts:
    """Counts requests to stop. A signal handler or another thread may add one: the first stops, the second hurries."""

    def __init__(self) -> None:
        self.count = 0

    def add(self) -> None:
        self.count += 1

    def raise_if_any(self) -> None:
        if self.count:
            raise InterruptedScanError("Stopped before anything was sent.")

    def watch_on_upload(self) -> Callable[[], None]:
        """An upload saves paid work, so it outlasts the first request to stop, and the second by a little."""
        calm_at = time.monotonic()

        def watch() -> None:
            nonlocal calm_at
            if self.count < 2:
                calm_at = time.monotonic()
            elif time.monotonic() > calm_at + HURRIED_S:
                raise RunError("It was given up on request.")

        return watch
