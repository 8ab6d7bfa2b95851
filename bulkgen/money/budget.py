"""The budget that each request reserves its worst case against."""

import time

from msgspec import Struct

from bulkgen.job.settings import Job, Price
from bulkgen.money.books import DAY_S, Books
from bulkgen.money.prices import cost_of
from bulkgen.wire.reply import Usage

# Billed replies whose cost cannot even be estimated, before a budget gives up.
MOST_UNPRICED = 3


class Reservation(Struct, gc=False):
    usd: float = 0.0
    tokens: int = 0
    # Nothing bounds this request's cost, so no other may be in flight with it.
    alone: bool = False


class Budget:
    """Invariant: what was spent in the period, plus all that is reserved, stays within the limits."""

    def __init__(self, job: Job, earlier: Books, this_run: Books, now: float, *, provider_sets_cost: bool) -> None:
        self._usd, self._tokens, self._per = job.budget, job.token_budget, job.budget_per
        self._earlier, self._run, self._provider_sets_cost = earlier, this_run, provider_sets_cost
        self._reserved_usd, self._reserved_tokens = 0.0, 0
        self._surprise_tokens = self._unpriced = 0
        # A first request goes alone and on trust, but not on what an earlier run left of the same period's budget.
        self._known = earlier if any(self.spent(now)) else Books()

    def reservation(self, prompt_tokens: int, max_tokens: int | None, price: Price | None) -> Reservation:
        """The worst case where it is known, else the dearest reply so far."""
        prompt_tokens += self._surprise_tokens
        known = Usage(prompt_tokens, max_tokens or 0)
        usd, tokens = (cost_of(known, price) if price else None) or 0.0, prompt_tokens + (max_tokens or 0)
        alone = False
        if max_tokens is None and self._tokens is not None:
            tokens = max(tokens, self._run.dearest_tokens or self._known.dearest_tokens)
            alone = not self._run.dearest_tokens
        if self._usd is not None and (max_tokens is None or price is None or self._provider_sets_cost):
            usd = max(usd, self._run.dearest_usd or self._known.dearest_usd)
            alone = alone or not (self._run.dearest_usd or (self._run.cost_usd == 0 and self._run.dearest_tokens))
        return Reservation(usd, tokens, alone)

    def is_exceeded_by(self, wanted: Reservation) -> bool:
        """Whether the request is beyond the limits even with nothing spent."""
        return bool((self._usd and wanted.usd > self._usd) or (self._tokens and wanted.tokens > self._tokens))

    def billed_unknown_cost(self) -> None:
        self._unpriced += 1

    @property
    def is_blind(self) -> bool:
        return self._usd is not None and self._unpriced >= MOST_UNPRICED

    def covers(self, wanted: Reservation, now: float) -> bool:
        usd, tokens = self.spent(now)
        if self._usd == 0 or self.is_blind:
            return False
        if self._usd is not None and usd + self._reserved_usd + wanted.usd > self._usd + 1e-12:
            return False
        return self._tokens is None or tokens + self._reserved_tokens + wanted.tokens <= self._tokens

    def reserve(self, reservation: Reservation) -> None:
        self._reserved_usd += reservation.usd
        self._reserved_tokens += reservation.tokens

    def release(self, reservation: Reservation, unforeseen_prompt_tokens: int) -> None:
        self._reserved_usd -= reservation.usd
        self._reserved_tokens -= reservation.tokens
        self._surprise_tokens = max(self._surprise_tokens, unforeseen_prompt_tokens)

    def spent(self, now: float) -> tuple[float, int]:
        today = int(now // DAY_S)
        first_day = {"run": 0, "day": today, "month": today - time.gmtime(now).tm_mday + 1}[self._per]
        counted = [self._run] if self._per == "run" else [self._run, self._earlier]
        return (
            sum(usd for books in counted for day, usd in books.usd_by_day.items() if day >= first_day),
            sum(tokens for books in counted for day, tokens in books.tokens_by_day.items() if day >= first_day),
        )
