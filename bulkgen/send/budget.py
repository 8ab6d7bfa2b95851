"""The job's budget in dollars and tokens. Every request reserves its worst case against it before it is sent."""

import calendar
import math
import time

from msgspec import Struct

from bulkgen.config.settings import CostConfig, Price
from bulkgen.providers.prices import calculate_cost, calculate_search_fees
from bulkgen.providers.provider_tools import ProviderToolUses
from bulkgen.records import DAY_S, Usage, UsageTotals

# A budget in dollars stops the run after this many billed replies whose cost cannot even be estimated.
MAX_UNKNOWN_COSTS = 3
# When nothing bounds a reply's length, concurrency is limited to what the budget could pay for at this length.
LONG_REPLY_TOKENS = 4096
# The worst case of a provider's tools is above most budgets, so at most this share of the budget is reserved for it.
MAX_TOOL_RESULTS_SHARE = 0.5
FLOAT_TOLERANCE = 1e-12


class Reservation(Struct, gc=False):
    """The part of the budget that is held for one request."""

    usd: float = 0.0
    tokens: int = 0
    # What a long reply would use. Each is 0 if the matching amount above is a true upper bound.
    long_reply_usd: float = 0.0
    long_reply_tokens: int = 0
    # Whether the request may use more than is reserved, so concurrency grows only as billed replies arrive.
    is_estimate: bool = False
    # The max_tokens that has to be added to the request for it to stay within these amounts, or 0.
    reply_limit: int = 0

    def __add__(self, other: "Reservation") -> "Reservation":
        return Reservation(self.usd + other.usd, self.tokens + other.tokens)


class Budget:
    """Keeps what was spent in the budget's period, plus everything that is reserved, within the limits.

    For a budget that is per run, `earlier_runs` is only what the same command has already spent.
    """

    def __init__(self, config: CostConfig, earlier_runs: UsageTotals, this_run: UsageTotals, now: float) -> None:
        self._max_usd = config.budget
        self._max_tokens = config.token_budget
        self._period = config.budget_per
        self._earlier_runs = earlier_runs
        self._this_run = this_run
        self._reserved_usd = 0.0
        self._reserved_tokens = 0
        self._billed_replies = 0
        self._unknown_costs = 0
        # Whether any request lets the provider run tools, which explains a stop with much of the budget left.
        self.reserves_for_tools = False
        # The largest number of prompt tokens that the provider has billed beyond what was expected.
        self._extra_prompt_tokens = 0
        # The highest cost of any reply that exceeded its reservation.
        self._max_overrun_usd = 0.0
        # With a full budget, the first request is sent alone without knowing its cost. If earlier runs have spent part
        # of this period's budget, their replies must show that the remainder is enough.
        self._initial_totals = earlier_runs if any(self.spent(now)) else UsageTotals()

    @property
    def is_unenforceable(self) -> bool:
        """Whether so many replies had an unknown cost that a budget in dollars cannot be enforced."""
        return self._max_usd is not None and self._unknown_costs >= MAX_UNKNOWN_COSTS

    def spent(self, now: float) -> tuple[float, int]:
        """Return the dollars and the tokens that have been spent in the current period."""
        today = int(now // DAY_S)
        first_day = {"run": 0, "day": today, "month": today - time.gmtime(now).tm_mday + 1}[self._period]
        counted = [self._this_run, self._earlier_runs]
        return (
            sum(usd for totals in counted for day, usd in totals.usd_by_day.items() if day >= first_day),
            sum(tokens for totals in counted for day, tokens in totals.tokens_by_day.items() if day >= first_day),
        )

    def required_reservation(
        self,
        prompt_tokens: int,
        max_tokens: int | None,
        price: Price | None,
        tool_uses: ProviderToolUses,
        *,
        has_images: bool,
        is_priced_by_provider: bool,
    ) -> Reservation:
        """Return what a request must reserve: its worst case if that is known, or else the costliest reply so far."""
        prompt_tokens += self._count_unseen_tokens(prompt_tokens, price, tool_uses)
        totals = self._totals_to_judge_by()
        known_usd = _price_request(prompt_tokens, max_tokens or 0, tool_uses, price) if price else None
        reservation = Reservation(
            max(known_usd or 0.0, self._max_overrun_usd), prompt_tokens + (max_tokens or 0), is_estimate=has_images
        )
        long_completion_tokens = max_tokens or LONG_REPLY_TOKENS
        long_reply_tokens = prompt_tokens + long_completion_tokens
        is_unbounded = max_tokens is None or tool_uses.total > 0
        if self._max_tokens is not None and is_unbounded:
            reservation.tokens = max(reservation.tokens, totals.max_request_tokens)
            reservation.long_reply_tokens = long_reply_tokens
            reservation.is_estimate = True
        if self._max_usd is not None and (is_unbounded or price is None or is_priced_by_provider):
            priced_usd = _price_request(prompt_tokens, long_completion_tokens, tool_uses, price) if price else None
            usd_per_token = totals.max_request_usd / max(1, totals.max_request_tokens)
            reservation.usd = max(reservation.usd, totals.max_request_usd)
            reservation.long_reply_usd = priced_usd or usd_per_token * long_reply_tokens
            reservation.is_estimate = True
        return reservation

    def raise_to_costliest_reply(self, reservation: Reservation) -> None:
        totals = self._totals_to_judge_by()
        reservation.usd = max(reservation.usd, totals.max_request_usd)
        reservation.tokens = max(reservation.tokens, totals.max_request_tokens)

    def affordable_output_tokens(
        self,
        prompt_tokens: int,
        price: Price | None,
        tool_uses: ProviderToolUses,
        now: float,
        *,
        beside_reservations: bool,
    ) -> float | None:
        """Return how many tokens of output the rest of the budget could pay for, after a prompt of this length.

        Return None if the only budget is in dollars and the price is unknown.
        """
        prompt_tokens += self._count_unseen_tokens(prompt_tokens, price, tool_uses)
        used_usd, used_tokens = self.spent(now)
        if beside_reservations:
            used_usd += self._reserved_usd
            used_tokens += self._reserved_tokens
        amounts: list[float] = []
        if self._max_tokens is not None:
            amounts.append(self._max_tokens - used_tokens - prompt_tokens)
        if self._max_usd is not None and price:
            left_usd = self._max_usd - used_usd - _price_request(prompt_tokens, 0, tool_uses, price)
            amounts.append(left_usd * 1e6 / price.output if price.output else math.inf)
        return min(amounts, default=None)

    def covers(self, reservation: Reservation, now: float) -> bool:
        """Return whether the reservation fits beside what is already spent and reserved."""
        if self._max_usd == 0 or self.is_unenforceable:
            return False
        return self._fits(self._reserved_usd + reservation.usd, self._reserved_tokens + reservation.tokens, now)

    def allows_concurrent(self, reservation: Reservation, in_flight: int, now: float) -> bool:
        """Return whether a request that the budget covers may be sent while `in_flight` others are unanswered.

        A request whose reservation is only an estimate is sent alone at first.
        """
        if not (reservation.is_estimate and in_flight):
            return True
        if in_flight >= self._billed_replies:
            return False
        requests = in_flight + 1
        return self._fits(reservation.long_reply_usd * requests, reservation.long_reply_tokens * requests, now)

    def is_exceeded_by(self, reservation: Reservation) -> bool:
        """Return whether the reservation would be over the limits even if nothing had been spent."""
        if self._max_usd and reservation.usd > self._max_usd:
            return True
        return bool(self._max_tokens and reservation.tokens > self._max_tokens)

    def reserve(self, reservation: Reservation) -> None:
        self._reserved_usd += reservation.usd
        self._reserved_tokens += reservation.tokens

    def release(self, reservation: Reservation) -> None:
        self._reserved_usd -= reservation.usd
        self._reserved_tokens -= reservation.tokens

    def record_billed_reply(self, reservation: Reservation, cost_usd: float | None, extra_prompt_tokens: int) -> None:
        """Record a billed reply, and raise later reservations if it used more than was expected."""
        self._extra_prompt_tokens = max(self._extra_prompt_tokens, extra_prompt_tokens)
        if cost_usd is not None or self._max_usd is None:
            self._billed_replies += 1
        if cost_usd and cost_usd > reservation.usd:
            self._max_overrun_usd = max(self._max_overrun_usd, cost_usd)

    def record_unknown_cost(self) -> None:
        """Record a billed reply whose cost cannot be estimated."""
        self._unknown_costs += 1

    def _count_unseen_tokens(self, prompt_tokens: int, price: Price | None, tool_uses: ProviderToolUses) -> int:
        """Return the prompt tokens to reserve for what the provider adds to a request, such as its tools' results."""
        if not tool_uses.total:
            return self._extra_prompt_tokens
        self.reserves_for_tools = True
        amounts: list[float] = [tool_uses.result_tokens]
        if self._max_tokens is not None:
            amounts.append((self._max_tokens - prompt_tokens) * MAX_TOOL_RESULTS_SHARE)
        if self._max_usd is not None and price and price.input:
            spare_usd = self._max_usd - _price_request(prompt_tokens, 0, tool_uses, price)
            amounts.append(spare_usd * MAX_TOOL_RESULTS_SHARE * 1e6 / price.input)
        return max(self._extra_prompt_tokens, int(min(amounts)))

    def _totals_to_judge_by(self) -> UsageTotals:
        has_replies = self._this_run.max_request_tokens or self._this_run.max_request_usd
        return self._this_run if has_replies else self._initial_totals

    def _fits(self, usd: float, tokens: int, now: float) -> bool:
        """Return whether this much could be spent in addition to what has been spent."""
        spent_usd, spent_tokens = self.spent(now)
        if self._max_usd is not None and spent_usd + usd > self._max_usd + FLOAT_TOLERANCE:
            return False
        return self._max_tokens is None or spent_tokens + tokens <= self._max_tokens


def _price_request(prompt_tokens: int, output_tokens: int, tool_uses: ProviderToolUses, price: Price) -> float:
    tokens_usd = calculate_cost(Usage(prompt_tokens, output_tokens), price) or 0.0
    return tokens_usd + calculate_search_fees(tool_uses.web_searches, price)


def next_period_start(period: str, now: float) -> float | None:
    """Return the time at which a daily or monthly budget resets, or None for a budget that resets with each run."""
    if period == "day":
        days_left = 1
    elif period == "month":
        today = time.gmtime(now)
        days_left = calendar.monthrange(today.tm_year, today.tm_mon)[1] - today.tm_mday + 1
    else:
        return None
    return (now // DAY_S + days_left) * DAY_S
