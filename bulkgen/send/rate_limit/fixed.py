"""The user's `rpm` or `tpm`, paced evenly."""

import asyncio
from collections.abc import Callable

from aiolimiter import AsyncLimiter

# Short enough for an even pace, and long enough for a timer to keep.
SLICE_S = 0.02
# Refunds build up to this much time's allowance at most, since credit is spent in a burst.
MAX_CREDIT_S = 0.5


class FixedLimiter:
    """A request is charged as it leaves, and the next waits until the limiter has let that amount through.

    The limiter holds only an instant's allowance and is fed in slices. So it has no opening burst, takes a request
    of any size, and an estimate can be settled afterwards by changing what is owed.
    """

    def __init__(self, name: str, per_minute: float, wake: Callable[[], None]) -> None:
        self.name, self._wake = name, wake
        self._slice = per_minute / 60 * SLICE_S
        # Room for a second slice, so that a timer that fires late loses no allowance.
        self._limiter = AsyncLimiter(2 * self._slice, 2 * SLICE_S)
        self._owed = 0.0
        self._paying: asyncio.Task[None] | None = None

    @property
    def is_open(self) -> bool:
        return self._owed < self._slice

    def charge(self, amount: float) -> None:
        """A negative amount is a refund."""
        self._owed = max(self._owed + amount, -self._slice * MAX_CREDIT_S / SLICE_S)
        if self._owed > 0 and self._paying is None:
            self._paying = asyncio.create_task(self._pay())

    async def _pay(self) -> None:
        while self._owed > 0:
            part = min(self._owed, self._slice)
            await self._limiter.acquire(part)
            self._owed -= part
            if self.is_open:
                self._wake()
        self._paying = None

    def close(self) -> None:
        if self._paying:
            self._paying.cancel()


class FixedLimits:
    """`rpm` and `tpm` together. Either may be unset. Those of `within` hold too, and are shared with others."""

    def __init__(
        self, rpm: float | None, tpm: float | None, wake: Callable[[], None], within: "FixedLimits | None" = None
    ) -> None:
        self._requests: list[FixedLimiter] = [FixedLimiter("rpm", rpm, wake)] if rpm else []
        self._tokens: list[FixedLimiter] = [FixedLimiter("tpm", tpm, wake)] if tpm else []
        if within:
            self._requests += within._requests
            self._tokens += within._tokens
        self._all = self._requests + self._tokens

    def closed(self) -> str | None:
        """The name of one that lets no request go just now."""
        for ceiling in self._all:
            if not ceiling.is_open:
                return ceiling.name
        return None

    def charge(self, requests: int, tokens: int) -> None:
        for ceiling in self._requests:
            ceiling.charge(requests)
        for ceiling in self._tokens:
            ceiling.charge(tokens)

    def close(self) -> None:
        for ceiling in self._all:
            ceiling.close()
