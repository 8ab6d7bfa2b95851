"""The budget that each request reserves its worst case against."""

import calendar
import time

from msgspec import Struct

from bulkgen.config.settings import JobConfig, Price
from bulkgen.providers.prices import cost_of
from bulkgen.records import DAY_S, Usage, UsageTotals

# Billed replies whose cost cannot even be estimated, before a budget gives up.
MAX_UNPRICED = 3
# Where nothing bounds a reply, requests fly together only as far as the budget could bear replies of this length.
LONG_REPLY_TOKENS = 4096
FLOAT_ERROR = 1e-12


class Reservation(Struct, gc=False):
    usd: float = 0.0
    tokens: int = 0
    # What a long reply would take, where the figures above are no true bound. Else 0.
    long_usd: float = 0.0
    long_tokens: int = 0
    # It is no true bound, so that trust in it must be earned.
    is_guess: bool = False


class Budget:
    """Invariant: what was spent in the period, plus all that is reserved, stays within the limits."""

    def __init__(self, config: JobConfig, earlier: UsageTotals, this_run: UsageTotals, now: float) -> None:
        self._usd, self._tokens, self._per = config.costs.budget, config.costs.token_budget, config.costs.budget_per
        self._earlier, self._run = earlier, this_run
        self._reserved_usd, self._reserved_tokens = 0.0, 0
        self._surprise_tokens = self._unpriced = self._billed_replies = 0
        # The most that a reply has cost, among those that passed their reservation.
        self._overrun_usd = 0.0
        # A first request goes alone and on trust, but not on what an earlier run left of the same period's budget.
        self._known = earlier if any(self.spent(now)) else UsageTotals()

    def reservation(
        self,
        prompt_tokens: int,
        max_tokens: int | None,
        price: Price | None,
        *,
        has_images: bool,
        is_priced_by_provider: bool,
    ) -> Reservation:
        """The worst case where it is known, else the dearest reply so far."""
        prompt_tokens += self._surprise_tokens
        dearest = self._run if self._run.dearest_tokens or self._run.dearest_usd else self._known
        known, long = Usage(prompt_tokens, max_tokens or 0), Usage(prompt_tokens, max_tokens or LONG_REPLY_TOKENS)
        usd = max((cost_of(known, price) if price else None) or 0.0, self._overrun_usd)
        wanted = Reservation(usd, prompt_tokens + (max_tokens or 0), is_guess=has_images)
        long_tokens = prompt_tokens + (max_tokens or LONG_REPLY_TOKENS)
        if self._tokens is not None and max_tokens is None:
            wanted.tokens = max(wanted.tokens, dearest.dearest_tokens)
            wanted.long_tokens, wanted.is_guess = long_tokens, True
        if self._usd is not None and (max_tokens is None or price is None or is_priced_by_provider):
            wanted.usd, wanted.is_guess = max(usd, dearest.dearest_usd), True
            by_price = cost_of(long, price) if price else None
            wanted.long_usd = by_price or dearest.dearest_usd / max(1, dearest.dearest_tokens) * long_tokens
        return wanted

    def lets_join(self, wanted: Reservation, in_flight: int, now: float) -> bool:
        """Whether a request that is covered may go beside others. A guess goes alone at first."""
        if not (wanted.is_guess and in_flight):
            return True
        together = Reservation(wanted.long_usd * (in_flight + 1), wanted.long_tokens * (in_flight + 1))
        return in_flight < self._billed_replies and self._fits(together, now)

    def is_exceeded_by(self, wanted: Reservation) -> bool:
        """Whether the request is beyond the limits even with nothing spent."""
        return bool((self._usd and wanted.usd > self._usd) or (self._tokens and wanted.tokens > self._tokens))

    def billed_unknown_cost(self) -> None:
        self._unpriced += 1

    @property
    def is_blind(self) -> bool:
        return self._usd is not None and self._unpriced >= MAX_UNPRICED

    def covers(self, wanted: Reservation, now: float) -> bool:
        if self._usd == 0 or self.is_blind:
            return False
        return self._fits(Reservation(self._reserved_usd + wanted.usd, self._reserved_tokens + wanted.tokens), now)

    def _fits(self, more: Reservation, now: float) -> bool:
        usd, tokens = self.spent(now)
        if self._usd is not None and usd + more.usd > self._usd + FLOAT_ERROR:
            return False
        return self._tokens is None or tokens + more.tokens <= self._tokens

    def reserve(self, reservation: Reservation) -> None:
        self._reserved_usd += reservation.usd
        self._reserved_tokens += reservation.tokens

    def release(self, reservation: Reservation) -> None:
        self._reserved_usd -= reservation.usd
        self._reserved_tokens -= reservation.tokens

    def learn(self, reservation: Reservation, cost_usd: float | None, unforeseen_prompt_tokens: int) -> None:
        """From a reply that was billed."""
        self._surprise_tokens = max(self._surprise_tokens, unforeseen_prompt_tokens)
        if cost_usd is not None or self._usd is None:
            self._billed_replies += 1
        if cost_usd and cost_usd > reservation.usd:
            self._overrun_usd = max(self._overrun_usd, cost_usd)

    def spent(self, now: float) -> tuple[float, int]:
        today = int(now // DAY_S)
        first_day = {"run": 0, "day": today, "month": today - time.gmtime(now).tm_mday + 1}[self._per]
        counted = [self._run] if self._per == "run" else [self._run, self._earlier]
        return (
            sum(usd for totals in counted for day, usd in totals.usd_by_day.items() if day >= first_day),
            sum(tokens for totals in counted for day, tokens in totals.tokens_by_day.items() if day >= first_day),
        )


def next_period(per: str, now: float) -> float | None:
    """When a budget starts again. None for one that does with each run."""
    today = time.gmtime(now)
    days_left = {"day": 1, "month": calendar.monthrange(today.tm_year, today.tm_mon)[1] - today.tm_mday + 1}.get(per)
    return days_left and (now // DAY_S + days_left) * DAY_S
