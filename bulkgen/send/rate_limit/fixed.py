"""Enforces the user's `rpm` and `tpm` by spacing requests evenly."""

import asyncio
from collections.abc import Callable

# A slice of time is short enough to give an even rate, and long enough for a timer to be accurate.
SLICE_S = 0.02
# Refunds accumulate to at most this many seconds of quota, because credit is spent in a burst.
MAX_CREDIT_S = 0.5


class FixedLimits:
    """The `rpm` and `tpm` limits together, either of which may be unset.

    The limits of `parent` also apply. They are shared with every other instance that has the same parent.
    """

    def __init__(
        self, rpm: float | None, tpm: float | None, wake: Callable[[], None], parent: "FixedLimits | None" = None
    ) -> None:
        self._request_limiters: list[FixedLimiter] = [FixedLimiter("rpm", rpm, wake)] if rpm else []
        self._token_limiters: list[FixedLimiter] = [FixedLimiter("tpm", tpm, wake)] if tpm else []
        if parent:
            self._request_limiters += parent._request_limiters
            self._token_limiters += parent._token_limiters
        self._limiters = self._request_limiters + self._token_limiters

    def blocking_limit(self) -> str | None:
        """Return the name of a limit that blocks sending at the moment, or None if none does."""
        for limiter in self._limiters:
            if not limiter.has_capacity:
                return limiter.name
        return None

    def charge(self, requests: int, tokens: int) -> None:
        for limiter in self._request_limiters:
            limiter.charge(requests)
        for limiter in self._token_limiters:
            limiter.charge(tokens)

    def close(self) -> None:
        for limiter in self._limiters:
            limiter.close()


class FixedLimiter:
    """Limits one quantity, either requests or tokens, to a fixed amount per minute.

    A request is charged when it is sent, and the next request waits until that debt is paid off. `wake` is called when
    it may go. The debt passes in small slices through a leaky bucket that holds only a moment's quota. As a result
    there is no initial burst, a request can be of any size, and an estimate can be corrected later by changing the
    debt.
    """

    def __init__(self, name: str, per_minute: float, wake: Callable[[], None]) -> None:
        from aiolimiter import AsyncLimiter  # It is slow to load, and most jobs set neither limit.

        self.name = name
        self._wake = wake
        self._slice = per_minute / 60 * SLICE_S
        # The bucket has room for a second slice, so that no quota is lost when a timer fires late.
        self._bucket = AsyncLimiter(2 * self._slice, 2 * SLICE_S)
        self._debt = 0.0
        self._payment_task: asyncio.Task[None] | None = None

    @property
    def has_capacity(self) -> bool:
        return self._debt < self._slice

    def charge(self, amount: float) -> None:
        """Add to the debt, and start to pay it off. A negative amount is a refund."""
        self._debt = max(self._debt + amount, -self._slice * MAX_CREDIT_S / SLICE_S)
        if self._debt > 0 and self._payment_task is None:
            self._payment_task = asyncio.create_task(self._pay_debt())

    def close(self) -> None:
        if self._payment_task:
            self._payment_task.cancel()

    async def _pay_debt(self) -> None:
        while self._debt > 0:
            payment = min(self._debt, self._slice)
            await self._bucket.acquire(payment)
            self._debt -= payment
            if self.has_capacity:
                self._wake()
        self._payment_task = None
