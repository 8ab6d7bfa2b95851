"""A model's price: the job's own, else the offline table's. One model's is never borrowed for another."""

import time
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from bulkgen.job.settings import Job, Price
from bulkgen.providers import Profile
from bulkgen.wire.reply import Usage


class Prices:
    def __init__(self, job: Job, profile: Profile) -> None:
        self._own, self._profile = job.prices, profile
        self.any = bool(job.prices or profile.price_table)

    def of(self, model: str, prompt_tokens: int = 0) -> Price | None:
        if model in self._own:
            return self._own[model]
        if self._profile.price_table is None:
            return None
        listed = _listed(self._profile.price_table, model, int(time.time() // 60))
        if listed is None or listed.input_mtok is None or listed.output_mtok is None:
            return None
        cached = listed.input_mtok if listed.cache_read_mtok is None else listed.cache_read_mtok
        return Price(*(_tier(rate, prompt_tokens) for rate in (listed.input_mtok, listed.output_mtok, cached)))

    def of_reply(self, requested: str, served: str | None, prompt_tokens: int, *, fell_back: bool) -> Price | None:
        """A server may spell the model that was asked for its own way, with a date or as a file name."""
        if served != requested and served is not None:
            if fell_back or served in self._own or served in self._profile.known_models:
                return self.of(served, prompt_tokens)
            if requested not in self._own and (price := self.of(served, prompt_tokens)):
                return price
        return None if fell_back else self.of(requested, prompt_tokens)


@lru_cache(256)
def _listed(table: str, model: str, minute: int) -> Any:
    """Looked up by the minute, since some prices go by date and by time of day."""
    import genai_prices  # slow to import

    moment = datetime.fromtimestamp(minute * 60, UTC)
    try:
        found = genai_prices.calc_price(genai_prices.Usage(), model, provider_id=table, genai_request_timestamp=moment)
    except LookupError:
        return None
    return found.model_price


def _tier(rate: Any, prompt_tokens: int) -> float:
    passed = [tier.price for tier in getattr(rate, "tiers", ()) if prompt_tokens > tier.start]
    return float(passed[-1] if passed else getattr(rate, "base", rate))


def cost_of(usage: Usage, price: Price) -> float | None:
    if usage.prompt_tokens is None or usage.completion_tokens is None:
        return None
    cached = min(usage.cached_tokens or 0, usage.prompt_tokens)
    # Gemini bills its thinking as output, and shows it only in the total.
    output = max(usage.completion_tokens, (usage.total_tokens or 0) - usage.prompt_tokens)
    return ((usage.prompt_tokens - cached) * price.input + cached * price.cached + output * price.output) / 1e6
