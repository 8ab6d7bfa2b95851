"""Looks up a model's price and applies it to token counts.

`Prices` finds the price: the one in the job's [prices] table, or else the one in the offline table of the genai-prices
package. One model's price is never used for another.

`calculate_cost` is where a price is applied. `CostTracker` in `send/costs.py` calls it for each reply whose cost the
provider did not report. Budget reservations and the plan's estimate call it with predicted token counts, from
`estimate_prompt_tokens` and `max_prompt_tokens`.
"""

import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from bulkgen.config.settings import CostConfig, Price
from bulkgen.prompts.attachments import measure_prompt
from bulkgen.providers.profiles import Profile
from bulkgen.records import Json, Usage

BYTES_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1000
MAX_TOKENS_PER_IMAGE = 5000
# gpt-4o-mini counts 2,833 tokens for an image and 5,667 for each of up to eight tiles.
GPT_4O_MINI_MAX_TOKENS_PER_IMAGE = 48_169
# This allows for the chat template, and for any text that the provider adds before the prompt.
PROMPT_OVERHEAD_TOKENS = 256
ASSUMED_COMPLETION_TOKENS = 256
# Anthropic and OpenAI both list this many dollars for a thousand searches.
USUAL_WEB_SEARCH_RATE = 10.0
# No model is known to cost more than this, which is the price of o1-pro.
HIGHEST_PRICE = Price(150, 600, 150)
# This is assumed for a model that is not in the offline table.
ASSUMED_CONTEXT_TOKENS = 1_000_000
# Anthropic lists this multiple of the input price for writing to the one-hour cache.
USUAL_1H_WRITE_FACTOR = 2
DATE_SUFFIX_PATTERN = re.compile(r"-\d{4}-?\d\d-?\d\d$")
# This selects a model's batch prices in genai-prices.
BATCH_CONTEXT = (("processing", "batch"),)


class PriceOptions(NamedTuple):
    """The options of a live request that change its price in the offline table. They do not affect a job's prices."""

    service_tier: str | None = None
    speed: str | None = None

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> "PriceOptions":
        """Return the options that a request asks for. Its reply may report that others were served."""
        tier = params.get("service_tier")
        speed = params.get("speed")
        return cls(tier if isinstance(tier, str) else None, speed if isinstance(speed, str) else None)


STANDARD = PriceOptions()


class Prices:
    """The prices of models at one provider, for live calls or for batches."""

    def __init__(self, config: CostConfig, profile: Profile, *, in_batches: bool = False) -> None:
        self._configured = config.prices
        self._profile = profile
        self._batch_factors = config.batch_factors
        self._in_batches = in_batches
        self._published: Mapping[str, Price] = {}
        self.has_prices = bool(config.prices or profile.price_table)

    def add_published(self, prices: Mapping[str, Price]) -> None:
        """Use the provider's own list for the models that the job has no price for."""
        self._published = prices
        self.has_prices = self.has_prices or bool(prices)

    def for_model(self, model: str, prompt_tokens: int = 0, options: PriceOptions = STANDARD) -> Price | None:
        """Return the model's price for a prompt of this length, or None if it is unknown."""
        return self._find_price(model, model, prompt_tokens, options)

    def for_reply(
        self,
        requested: str,
        served: str | None,
        prompt_tokens: int,
        *,
        is_fallback: bool,
        options: PriceOptions = STANDARD,
    ) -> Price | None:
        """Return the price of the model that answered.

        A server may report the requested model under another name, such as one with a date or a file name. The
        requested model's price then applies, unless the served name has a price that is more specific.
        """
        if served != requested and served is not None:
            if is_fallback or served in self._configured or served in self._profile.known_models:
                return self.for_model(served, prompt_tokens, options)
            if requested not in self._configured and (
                price := self._find_price(served, requested, prompt_tokens, options)
            ):
                return price
        return None if is_fallback else self.for_model(requested, prompt_tokens, options)

    def worst_case(
        self,
        model: str,
        prompt_tokens: int,
        options: PriceOptions,
        *,
        allow_fallback: bool,
        caches_for_1h: bool = False,
    ) -> Price | None:
        """Return an upper bound on the price.

        It assumes that the most expensive possible model answers, and that the whole prompt is written to the cache.
        """
        price = self.for_model(model, prompt_tokens, options)
        if price is None:
            return None
        candidates = [price]
        if options != STANDARD:  # A request for a cheaper tier may be served at the standard one.
            candidates.append(self.for_model(model, prompt_tokens) or price)
        if allow_fallback or self._profile.known_models:
            candidates += filter(None, map(self.for_model, self._configured))
        max_input = max(max(candidate.input, candidate.cache_write or 0) for candidate in candidates)
        if caches_for_1h:
            rates = (each.cache_write_1h or each.input * USUAL_1H_WRITE_FACTOR for each in candidates)
            max_input = max(max_input, *rates)
        max_output = max(candidate.output for candidate in candidates)
        return Price(max_input, max_output, max_input, web_search=max(map(_web_search_rate, candidates)))

    def context_tokens(self, model: str) -> int:
        """Return the most tokens that the model can read in one turn."""
        table = self._profile.price_table
        entry = _load_table_entry(table, model, (), int(time.time() // 60)) if table else None
        return (entry and entry.model.context_window) or ASSUMED_CONTEXT_TOKENS

    def batch_factor(self, model: str) -> float:
        """Return the fraction of the live price that the model costs in a batch, unless it has batch prices."""
        factor = self._find_configured_factor(model)
        if factor is not None:
            return factor
        return self._profile.batches.price_factor if self._profile.batches else 1.0

    def _find_price(self, model: str, requested: str, prompt_tokens: int, options: PriceOptions) -> Price | None:
        """Return the price of `model`. The job may set its `batch_factor` under the name that was `requested`."""
        if not self._in_batches:
            context = tuple((name, value) for name, value in zip(options._fields, options, strict=True) if value)
            return self._find_listed_price(model, prompt_tokens, context)

        # The options are ignored, because a batch has no tiers and no fast mode.
        live_price = self._find_listed_price(model, prompt_tokens, ())
        if live_price is None:
            return None
        for name in (model, requested):
            if (factor := self._find_configured_factor(name)) is not None:
                return live_price.scale(factor)
        # Not every rate is halved in a batch. The table gives the live price for a model that has no batch prices.
        batch_price = self._find_listed_price(model, prompt_tokens, BATCH_CONTEXT)
        return live_price.scale(self.batch_factor(model)) if batch_price == live_price else batch_price

    def _find_configured_factor(self, model: str) -> float | None:
        # A reply may add a date to the model's name.
        return self._batch_factors.get(model, self._batch_factors.get(DATE_SUFFIX_PATTERN.sub("", model)))

    def _find_listed_price(self, model: str, prompt_tokens: int, context: tuple[tuple[str, str], ...]) -> Price | None:
        """Return the job's price, or else the provider's, from its own list or from the offline table."""
        short_name = model.removeprefix("models/")  # Gemini uses both spellings.
        for name in (model, short_name):
            if name in self._configured:
                return self._configured[name]
        if self._profile.price_table is None:
            return self._published.get(model)
        return _find_table_price(self._profile.price_table, short_name, prompt_tokens, context)


def calculate_cost(usage: Usage, price: Price) -> float | None:
    """Return the cost of the usage in US dollars, or None if its token counts are unknown."""
    if usage.prompt_tokens is None or usage.completion_tokens is None:
        return None
    cache_read_tokens = min(usage.cached_tokens or 0, usage.prompt_tokens)
    cache_write_tokens = min(usage.cache_write_tokens or 0, usage.prompt_tokens - cache_read_tokens)
    write_1h_tokens = min(usage.cache_write_1h_tokens or 0, cache_write_tokens)
    uncached_tokens = usage.prompt_tokens - cache_read_tokens - cache_write_tokens
    output_tokens = count_output_tokens(usage)
    write_price = price.input if price.cache_write is None else price.cache_write
    write_1h_price = price.cache_write_1h or write_price
    micro_usd = uncached_tokens * price.input + cache_read_tokens * price.cached + output_tokens * price.output
    micro_usd += (cache_write_tokens - write_1h_tokens) * write_price + write_1h_tokens * write_1h_price
    return micro_usd / 1e6


def batch_cost_ratio(config: CostConfig, profile: Profile, model: str, usage: Usage, options: PriceOptions) -> float:
    """Return what a request with this usage costs in a batch, as a fraction of what it costs live."""
    prompt_tokens = usage.prompt_tokens or 0
    batch_prices = Prices(config, profile, in_batches=True)
    live_price = Prices(config, profile).for_model(model, prompt_tokens, options)
    batch_price = batch_prices.for_model(model, prompt_tokens)
    if live_price and batch_price and (live_cost := calculate_cost(usage, live_price)):
        return (calculate_cost(usage, batch_price) or 0.0) / live_cost
    return batch_prices.batch_factor(model)


def calculate_search_fees(web_searches: int, price: Price) -> float:
    """Return what the provider charges for running this many searches, on top of the tokens, in US dollars."""
    return web_searches * _web_search_rate(price) / 1000


def count_output_tokens(usage: Usage) -> int:
    """Return the tokens that are billed as output. Gemini includes its reasoning only in the total."""
    beyond_prompt = 0 if usage.prompt_tokens is None else (usage.total_tokens or 0) - usage.prompt_tokens
    return max(usage.completion_tokens or 0, beyond_prompt)


def estimate_prompt_tokens(size: int, images: int = 0) -> int:
    """Estimate the tokens in a prompt with `size` bytes of text and this many images."""
    return size // BYTES_PER_TOKEN + images * TOKENS_PER_IMAGE


def size_as_text(messages: list[Json], size: int) -> int:
    """Return the bytes of text that cost about as much as a request with these messages and `size` bytes of JSON."""
    text_bytes, images = measure_prompt(messages, size)
    return text_bytes + images * TOKENS_PER_IMAGE * BYTES_PER_TOKEN


def max_prompt_tokens(size: int, images: int, model: str) -> int:
    """Return an upper bound on a prompt's tokens. No tokenizer produces more than one token for each byte."""
    per_image = GPT_4O_MINI_MAX_TOKENS_PER_IMAGE if "gpt-4o-mini" in model else MAX_TOKENS_PER_IMAGE
    return size + images * per_image + PROMPT_OVERHEAD_TOKENS


def _web_search_rate(price: Price) -> float:
    return USUAL_WEB_SEARCH_RATE if price.web_search is None else price.web_search


def _find_table_price(
    provider_id: str, model: str, prompt_tokens: int, context: tuple[tuple[str, str], ...]
) -> Price | None:
    entry = _load_table_entry(provider_id, model, context, int(time.time() // 60))
    rates = entry and entry.model_price
    if rates is None or rates.input_mtok is None or rates.output_mtok is None:
        return None

    def optional_rate(name: str) -> float | None:
        rate = getattr(rates, name, None)
        return None if rate is None else _resolve_rate(rate, prompt_tokens)

    input_rate = _resolve_rate(rates.input_mtok, prompt_tokens)
    cached_rate = optional_rate("cache_read_mtok")
    return Price(
        input=input_rate,
        output=_resolve_rate(rates.output_mtok, prompt_tokens),
        cached=input_rate if cached_rate is None else cached_rate,
        cache_write=optional_rate("cache_write_mtok"),
        cache_write_1h=optional_rate("cache_write_1h_mtok"),
        web_search=optional_rate("web_searches_kcount"),
    )


@lru_cache(256)
def _load_table_entry(provider_id: str, model: str, context: tuple[tuple[str, str], ...], minute: int) -> Any:
    """Return the model and its rates in genai-prices, or None if it is not listed.

    The minute is part of the cache key, because some prices depend on the date and on the time of day.
    """
    import genai_prices  # This is slow to import.

    try:
        return genai_prices.calc_price(
            genai_prices.Usage(),
            model,
            provider_id=provider_id,
            genai_request_timestamp=datetime.fromtimestamp(minute * 60, UTC),
            price_context=dict(context),
        )
    except LookupError:
        return None


def _resolve_rate(rate: Any, prompt_tokens: int) -> float:
    """Return a rate as a number. In genai-prices, a rate may instead have tiers that depend on the prompt's length."""
    reached = [tier.price for tier in getattr(rate, "tiers", ()) if prompt_tokens > tier.start]
    return float(reached[-1] if reached else getattr(rate, "base", rate))
