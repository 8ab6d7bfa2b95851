"""How a run talks to whoever started it."""

from dataclasses import dataclass

from bulkgen.core.errors import BulkgenError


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
