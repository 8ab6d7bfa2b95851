"""Reads a chat completion's `usage`, in its vendors' spellings."""

from typing import Any

from bulkgen.text import Json
from bulkgen.wire.reply import Usage

# A count or a cost beyond this is nonsense, and would overflow a total.
LARGEST_FIGURE = 10**12
PLAIN_FIELDS = {"prompt_tokens", "completion_tokens", "total_tokens"}


def count_in(value: Any) -> int | None:
    return int(value) if type(value) in (int, float) and 0 <= value < LARGEST_FIGURE else None


def read_usage(usage: Json) -> Usage | None:
    """None if it tells nothing. Some gateways fill in zeros where they do not know."""
    prompt, completion = count_in(usage.get("prompt_tokens")), count_in(usage.get("completion_tokens"))
    total = count_in(usage.get("total_tokens"))
    if not total and prompt is not None and completion is not None:
        total = prompt + completion
    cost_usd = _cost_in(usage) if "cost" in usage else None
    if not (prompt or completion or total):
        return Usage(cost_usd=cost_usd) if cost_usd else None
    found = Usage(prompt, completion, total, cost_usd=cost_usd)
    if not usage.keys() <= PLAIN_FIELDS:
        inputs, outputs = _group(usage, "prompt_tokens_details"), _group(usage, "completion_tokens_details")
        found.cached_tokens = _first_count(
            inputs, "cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens"
        )
        found.cache_write_tokens = _first_count(inputs, "cache_write_tokens", "cache_creation_input_tokens")
        found.reasoning_tokens = _first_count(outputs, "reasoning_tokens")
    return found


def _group(usage: Json, name: str) -> Json:
    """A group of details, which some providers give flat."""
    details = usage.get(name)
    return (
        usage | {key: each for key, each in details.items() if each is not None} if isinstance(details, dict) else usage
    )


def _first_count(figures: Json, *names: str) -> int | None:
    return next((found for name in names if (found := count_in(figures.get(name))) is not None), None)


def _cost_in(usage: Json) -> float | None:
    """With the user's own key at OpenRouter, `cost` is only its fee, and the provider behind it bills the rest."""
    fee, upstream = _amount(usage["cost"]), _amount(_group(usage, "cost_details").get("upstream_inference_cost"))
    if upstream and (usage.get("is_byok") or not fee):
        return (fee or 0.0) + upstream
    return None if usage.get("is_byok") and upstream is None else fee


def _amount(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < LARGEST_FIGURE else None
