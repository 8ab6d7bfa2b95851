"""A model's thinking: taken out of the text where local models write it, and joined where it is streamed."""

from typing import Any, NamedTuple

import msgspec

from bulkgen.providers.reply import Reply
from bulkgen.records import Json, Usage
from bulkgen.text import fix_surrogates, load_json

TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]"}


class Spoken(NamedTuple):
    thinking: str
    answer: str


def split_thinking(text: str) -> Spoken | None:
    """None if there is none. A block that never closes leaves no answer."""
    for opening, closing in TAGS.items():
        if opening in text:
            if text.lstrip().startswith(opening):
                thinking, _, answer = text.lstrip().removeprefix(opening).partition(closing)
                return Spoken(thinking.strip(), answer.lstrip())
        elif f"{closing}\n" in text:  # some chat templates open the block themselves
            thinking, _, answer = text.partition(closing)
            return Spoken(thinking.strip(), answer.lstrip())
    return None


def add_reasoning_details(details: list[Json], pieces: list[Any]) -> None:
    """A piece of text goes on from the last of its type and index. Anything else, such as sealed data, stands alone."""
    for piece in (piece for piece in pieces if isinstance(piece, dict)):
        last = details[-1] if details else {}
        field = next((name for name in ("text", "summary") if isinstance(last.get(name), str)), None)
        if field and all(last.get(key) == piece.get(key) for key in ("type", "index")):
            text = last[field] + str(piece.get(field) or "")
            last.update({key: value for key, value in piece.items() if value}, **{field: text})
        else:
            details.append(dict(piece))


def put_text(reply: Reply, text: str, reasoning: str) -> None:
    if spoken := split_thinking(text):
        text, reasoning = spoken.answer, reasoning + spoken.thinking
    reply.text, reply.reasoning = text or None, reasoning or None


# Reads a chat completion's `usage`, in its vendors' spellings.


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


LONGEST_LABEL = 500
UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)


def read_json(body: bytes) -> Any:
    """The body's JSON, or its text when it has none."""
    text = body.decode("utf-8-sig", "replace")
    try:
        return load_json(text)
    except ValueError:
        return text


def label_of(value: object) -> str | None:
    return fix_surrogates(str(value))[:LONGEST_LABEL] if isinstance(value, str | int) else None
