"""Costs, the running books, and the budget that requests reserve against."""

import time
from collections import Counter
from collections.abc import Iterable
from functools import reduce

from msgspec import Struct

from bulkgen.core.job import Job, Price
from bulkgen.core.records import Attempt, Usage

DAY_S = 86400
DAYS_KEPT = 31
BYTES_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1000
WORST_TOKENS_PER_IMAGE = 5000
# Room for a chat template, and for the text that a provider puts before ours.
HIDDEN_PROMPT_TOKENS = 256
ASSUMED_COMPLETION_TOKENS = 256
# Billed replies whose cost cannot even be estimated, before a budget gives up.
MOST_UNPRICED = 3


def cost_of(usage: Usage, price: Price) -> float | None:
    if usage.prompt_tokens is None or usage.completion_tokens is None:
        return None
    cached = min(usage.cached_tokens or 0, usage.prompt_tokens)
    # Gemini bills its thinking as output, and shows it only in the total.
    output = max(usage.completion_tokens, (usage.total_tokens or 0) - usage.prompt_tokens)
    return ((usage.prompt_tokens - cached) * price.input + cached * price.cached + output * price.output) / 1e6


def likely_prompt_tokens(size: int, images: int = 0) -> int:
    return size // BYTES_PER_TOKEN + images * TOKENS_PER_IMAGE


def worst_prompt_tokens(size: int, images: int) -> int:
    """No tokenizer makes more than one token of a byte."""
    return size + images * WORST_TOKENS_PER_IMAGE + HIDDEN_PROMPT_TOKENS


def total_usage(attempts: list[Attempt]) -> Usage:
    """Sums, in which a figure that no attempt gave stays unknown."""
    total = Usage()
    for name in Usage.__struct_fields__:
        known = [figure for attempt in attempts if (figure := getattr(attempt.usage, name)) is not None]
        setattr(total, name, sum(known) if known else None)
    return total


class Books(Struct):
    """Totals over attempts. They are stored with each run, and in the output for when the journal is gone."""

    requests: int = 0
    estimated: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost_usd: float | None = None
    billing_sources: dict[str, int] = {}
    cost_by_source: dict[str, float] = {}
    models: dict[str, int] = {}
    # What budgets count, by UTC day since the epoch.
    usd_by_day: dict[int, float] = {}
    tokens_by_day: dict[int, int] = {}
    dearest_usd: float = 0.0
    dearest_tokens: int = 0

    def record(self, attempt: Attempt) -> None:
        usage, day = attempt.usage, int(attempt.started_at // DAY_S)
        tokens, cost = usage.total_tokens or 0, usage.cost_usd or 0.0
        self.requests += 1
        self.prompt_tokens += usage.prompt_tokens or 0
        self.completion_tokens += usage.completion_tokens or 0
        if usage.cost_usd is not None:
            self.cost_usd = (self.cost_usd or 0.0) + cost
        if source := attempt.billing_source:
            self.billing_sources[source] = self.billing_sources.get(source, 0) + tokens
            self.cost_by_source[source] = self.cost_by_source.get(source, 0.0) + cost
        if model := attempt.model:
            self.models[model] = self.models.get(model, 0) + 1
        if attempt.usage_estimated:
            self.estimated += 1
        elif tokens > self.dearest_tokens or cost > self.dearest_usd:
            self.dearest_usd, self.dearest_tokens = max(self.dearest_usd, cost), max(self.dearest_tokens, tokens)
        self.usd_by_day[day] = self.usd_by_day.get(day, 0.0) + max(cost, attempt.held_usd)
        self.tokens_by_day[day] = self.tokens_by_day.get(day, 0) + max(tokens, attempt.held_tokens)

    @classmethod
    def total(cls, parts: Iterable["Books"]) -> "Books":
        return reduce(cls.plus, parts, cls())

    def plus(self, other: "Books", sign: int = 1) -> "Books":
        """The sum, or with a sign of -1 the difference, in which nothing falls below zero."""
        result = Books(
            dearest_usd=max(self.dearest_usd, other.dearest_usd),
            dearest_tokens=max(self.dearest_tokens, other.dearest_tokens),
        )
        for name in ("requests", "estimated", "prompt_tokens", "completion_tokens", "cost_usd"):
            mine, theirs = getattr(self, name), getattr(other, name)
            if mine is not None or theirs is not None:
                setattr(result, name, max(0, (mine or 0) + sign * (theirs or 0)))
        for name in ("billing_sources", "cost_by_source", "models", "usd_by_day", "tokens_by_day"):
            counts = Counter(getattr(self, name))
            (counts.update if sign > 0 else counts.subtract)(getattr(other, name))
            kept = sorted(counts)[-DAYS_KEPT:] if name.endswith("_by_day") else counts
            setattr(result, name, {key: max(0, counts[key]) for key in kept})
        return result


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
