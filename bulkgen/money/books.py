"""Totals of usage and cost."""

from collections import Counter
from collections.abc import Iterable
from functools import reduce

from msgspec import Struct

from bulkgen.facts.attempt import Attempt
from bulkgen.wire.reply import Usage

DAY_S = 86400
DAYS_KEPT = 31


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
    # Requests that were billed, and that `cost_usd` leaves out.
    unpriced: int = 0
    requests_by_endpoint: dict[str, int] = {}
    cost_by_endpoint: dict[str, float] = {}
    unpriced_by_endpoint: dict[str, int] = {}

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def rounded_cost(self) -> float | None:
        """Without the dust that adding floats leaves."""
        return self.cost_usd and round(self.cost_usd, 10)

    def record(self, attempt: Attempt) -> None:
        usage, day = attempt.usage, int(attempt.started_at // DAY_S)
        tokens, cost = usage.total_tokens or 0, usage.cost_usd or 0.0
        self.requests += 1
        self.prompt_tokens += usage.prompt_tokens or 0
        self.completion_tokens += usage.completion_tokens or 0
        if usage.cost_usd is not None:
            self.cost_usd = (self.cost_usd or 0.0) + cost
        elif attempt.was_billed:
            self.unpriced += 1
        if source := attempt.billing_source:
            self.billing_sources[source] = self.billing_sources.get(source, 0) + tokens
            self.cost_by_source[source] = self.cost_by_source.get(source, 0.0) + cost
        if name := attempt.endpoint:
            self.requests_by_endpoint[name] = self.requests_by_endpoint.get(name, 0) + 1
            if usage.cost_usd is not None:
                self.cost_by_endpoint[name] = self.cost_by_endpoint.get(name, 0.0) + cost
            elif attempt.was_billed:
                self.unpriced_by_endpoint[name] = self.unpriced_by_endpoint.get(name, 0) + 1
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
        for name in ("requests", "estimated", "unpriced", "prompt_tokens", "completion_tokens", "cost_usd"):
            mine, theirs = getattr(self, name), getattr(other, name)
            if mine is not None or theirs is not None:
                setattr(result, name, max(0, (mine or 0) + sign * (theirs or 0)))
        for name in (name for name in self.__struct_fields__ if isinstance(getattr(self, name), dict)):
            counts = Counter(getattr(self, name))
            (counts.update if sign > 0 else counts.subtract)(getattr(other, name))
            kept = sorted(counts)[-DAYS_KEPT:] if name.endswith("_by_day") else counts
            setattr(result, name, {key: max(0, counts[key]) for key in kept})
        return result
