"""A model's price: the job's own, else the offline table's. One model's is never borrowed for another."""

import re
import time
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from bulkgen.config.settings import JobConfig, Price
from bulkgen.providers.profiles import Profile
from bulkgen.records import Usage


class Prices:
    """`tier` is a service tier, which changes the table's prices and not the job's own."""

    def __init__(self, config: JobConfig, profile: Profile, *, in_batches: bool = False) -> None:
        self._own, self._profile = config.costs.prices, profile
        self._batch_factors = config.costs.batch_factors if in_batches else None
        self._may_fall_back = config.connection.allow_fallback or bool(profile.known_models)
        self.any = bool(config.costs.prices or profile.price_table)

    def of(self, model: str, prompt_tokens: int = 0, tier: str | None = None) -> Price | None:
        if self._batch_factors is None:
            return self._live(model, prompt_tokens, tier)
        price = self._live(model, prompt_tokens, None)  # a reply's tier may be "batch", which is no second discount
        return price and price.times(self.batch_factor(model))

    def batch_factor(self, model: str) -> float:
        """A reply may name the model with its date."""
        usual, own = self._profile.batches.factor if self._profile.batches else 1.0, self._batch_factors or {}
        return own.get(model, own.get(re.sub(r"-\d{4}-?\d\d-?\d\d$", "", model), usual))

    def _live(self, model: str, prompt_tokens: int, tier: str | None) -> Price | None:
        bare = model.removeprefix("models/")  # Gemini has both spellings
        for name in (model, bare):
            if name in self._own:
                return self._own[name]
        if self._profile.price_table is None:
            return None
        return _listed_price(self._profile.price_table, bare, prompt_tokens, tier)

    def of_reply(
        self, requested: str, served: str | None, prompt_tokens: int, *, fell_back: bool, tier: str | None = None
    ) -> Price | None:
        """A server may spell the model that was asked for its own way, with a date or as a file name."""
        if served != requested and served is not None:
            if fell_back or served in self._own or served in self._profile.known_models:
                return self.of(served, prompt_tokens, tier)
            if requested not in self._own and (price := self.of(served, prompt_tokens, tier)):
                return price
        return None if fell_back else self.of(requested, prompt_tokens, tier)

    def worst(self, model: str, prompt_tokens: int, tier: str | None) -> Price | None:
        """As if the whole prompt were written to a cache, by the dearest model that might be served."""
        if (price := self.of(model, prompt_tokens, tier)) is None:
            return None
        possible = [price, *filter(None, map(self.of, self._own))] if self._may_fall_back else [price]
        dearest_input = max(max(each.input, each.cache_write or 0) for each in possible)
        return Price(dearest_input, max(each.output for each in possible), dearest_input)


def _listed_price(table: str, model: str, prompt_tokens: int, tier: str | None) -> Price | None:
    listed = _listed(table, model, tier, int(time.time() // 60))
    if listed is None or listed.input_mtok is None or listed.output_mtok is None:
        return None

    def rate(name: str) -> float | None:
        found = getattr(listed, name, None)
        return None if found is None else _for_length(found, prompt_tokens)

    plain, cached = _for_length(listed.input_mtok, prompt_tokens), rate("cache_read_mtok")
    output = _for_length(listed.output_mtok, prompt_tokens)
    return Price(
        plain, output, plain if cached is None else cached, rate("cache_write_mtok"), rate("cache_write_1h_mtok")
    )


@lru_cache(256)
def _listed(table: str, model: str, tier: str | None, minute: int) -> Any:
    """Looked up by the minute, since some prices go by date and by time of day."""
    import genai_prices  # slow to import

    moment = datetime.fromtimestamp(minute * 60, UTC)
    try:
        found = genai_prices.calc_price(
            genai_prices.Usage(),
            model,
            provider_id=table,
            genai_request_timestamp=moment,
            price_context={"service_tier": tier} if tier else None,
        )
    except LookupError:
        return None
    return found.model_price


def _for_length(rate: Any, prompt_tokens: int) -> float:
    passed = [tier.price for tier in getattr(rate, "tiers", ()) if prompt_tokens > tier.start]
    return float(passed[-1] if passed else getattr(rate, "base", rate))


def cost_of(usage: Usage, price: Price) -> float | None:
    if usage.prompt_tokens is None or usage.completion_tokens is None:
        return None
    cached = min(usage.cached_tokens or 0, usage.prompt_tokens)
    written = min(usage.cache_write_tokens or 0, usage.prompt_tokens - cached)
    written_1h = min(usage.cache_write_1h_tokens or 0, written)
    # Gemini bills its thinking as output, and shows it only in the total.
    output = max(usage.completion_tokens, (usage.total_tokens or 0) - usage.prompt_tokens)
    write_price = price.input if price.cache_write is None else price.cache_write
    millionths = (usage.prompt_tokens - cached - written) * price.input + cached * price.cached + output * price.output
    millionths += (written - written_1h) * write_price + written_1h * (price.cache_write_1h or write_price)
    return millionths / 1e6


# How many tokens a request is likely to take, and how many it can.


BYTES_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1000
WORST_TOKENS_PER_IMAGE = 5000
# It counts 2,833 for an image and 5,667 for each of up to eight tiles.
TILE_HEAVY_MODEL, ITS_WORST_TOKENS_PER_IMAGE = "gpt-4o-mini", 48_169
# Room for a chat template, and for the text that a provider puts before ours.
HIDDEN_PROMPT_TOKENS = 256
ASSUMED_COMPLETION_TOKENS = 256


def likely_prompt_tokens(size: int, images: int = 0) -> int:
    return size // BYTES_PER_TOKEN + images * TOKENS_PER_IMAGE


def worst_prompt_tokens(size: int, images: int, model: str) -> int:
    """No tokenizer makes more than one token of a byte."""
    per_image = ITS_WORST_TOKENS_PER_IMAGE if TILE_HEAVY_MODEL in model else WORST_TOKENS_PER_IMAGE
    return size + images * per_image + HIDDEN_PROMPT_TOKENS
