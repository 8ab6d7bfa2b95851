"""Lenient parsers for the parts of a response that the dialects share: JSON, labels, reasoning and token usage.

Providers and gateways send almost anything, so these functions return None or a fallback instead of raising.
"""

from typing import Any, NamedTuple

from bulkgen.providers.reply import Reply
from bulkgen.records import Json, Usage
from bulkgen.text import fix_surrogates, load_json

# Local models write their reasoning into the text, between one of these pairs of tags.
REASONING_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
# A count or a cost this large is nonsense, and would overflow a total.
MAX_NUMBER = 10**12
MAX_LABEL_LENGTH = 500
BASIC_USAGE_FIELDS = {"prompt_tokens", "completion_tokens", "total_tokens"}


class _SplitText(NamedTuple):
    reasoning: str
    answer: str


def parse_body(body: bytes) -> Any:
    """Return the body's JSON value, or its text if it is not JSON."""
    text = body.decode("utf-8-sig", "replace")
    try:
        return load_json(text)
    except ValueError:
        return text


def parse_label(value: object) -> str | None:
    """Return an id, a model name or a similar value as a short string that is safe to store."""
    if type(value) is str and value.isascii():
        return value[:MAX_LABEL_LENGTH]
    return fix_surrogates(str(value))[:MAX_LABEL_LENGTH] if isinstance(value, str | int) else None


def parse_count(value: Any) -> int | None:
    """Return the value as an integer, or None if it is not a plausible count."""
    if type(value) is int:
        return value if 0 <= value < MAX_NUMBER else None
    return int(value) if type(value) is float and 0 <= value < MAX_NUMBER else None


def set_reply_text(reply: Reply, text: str, reasoning: str) -> None:
    """Set the reply's text and reasoning, moving any tagged reasoning out of the text."""
    if split := _split_reasoning(text):
        text = split.answer
        reasoning += split.reasoning
    reply.text = text or None
    reply.reasoning = reasoning or None


def merge_reasoning_details(details: list[Json], deltas: list[Any]) -> None:
    """Add streamed `reasoning_details` entries to `details`.

    Text continues the last entry if the type and the index match. Anything else, such as encrypted data, is appended.
    """
    for delta in deltas:
        if not isinstance(delta, dict):
            continue
        last = details[-1] if details else {}
        text_field = next((name for name in ("text", "summary") if isinstance(last.get(name), str)), None)
        if text_field and all(last.get(key) == delta.get(key) for key in ("type", "index")):
            text = last[text_field] + str(delta.get(text_field) or "")
            last.update({key: value for key, value in delta.items() if value})
            last[text_field] = text
        else:
            details.append(dict(delta))


def parse_usage(raw_usage: Json) -> Usage | None:
    """Parse a chat completion's `usage`, accepting each vendor's field names.

    Return None if it holds no information. That includes all zeros, which some gateways send when they do not know.
    """
    prompt = parse_count(raw_usage.get("prompt_tokens"))
    completion = parse_count(raw_usage.get("completion_tokens"))
    total = parse_count(raw_usage.get("total_tokens"))
    if not total and prompt is not None and completion is not None:
        total = prompt + completion
    cost_usd = _parse_cost(raw_usage) if "cost" in raw_usage else None
    if not (prompt or completion or total):
        return Usage(cost_usd=cost_usd) if cost_usd else None
    usage = Usage(prompt, completion, total, cost_usd=cost_usd)
    if not raw_usage.keys() <= BASIC_USAGE_FIELDS:
        inputs = _flatten_details(raw_usage, "prompt_tokens_details")
        outputs = _flatten_details(raw_usage, "completion_tokens_details")
        usage.cached_tokens = _find_count(inputs, "cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens")
        usage.cache_write_tokens = _find_count(inputs, "cache_write_tokens", "cache_creation_input_tokens")
        usage.reasoning_tokens = _find_count(outputs, "reasoning_tokens")
    return usage


def _split_reasoning(text: str) -> _SplitText | None:
    """Separate tagged reasoning from the answer, or return None if there is none. An unclosed tag leaves no answer."""
    if "<" not in text and "[" not in text:  # One character is found many times faster than a whole tag.
        return None
    for opening, closing in REASONING_TAGS.items():
        if opening in text:
            if text.lstrip().startswith(opening):
                reasoning, _, answer = text.lstrip().removeprefix(opening).partition(closing)
                return _SplitText(reasoning.strip(), answer.lstrip())
        elif f"{closing}\n" in text:  # Some chat templates write the opening tag themselves.
            reasoning, _, answer = text.partition(closing)
            return _SplitText(reasoning.strip(), answer.lstrip())
    return None


def _flatten_details(raw_usage: Json, name: str) -> Json:
    """Merge the named object of details into the usage, because some providers put those fields at the top level."""
    details = raw_usage.get(name)
    if not isinstance(details, dict):
        return raw_usage
    return raw_usage | {key: value for key, value in details.items() if value is not None}


def _find_count(fields: Json, *names: str) -> int | None:
    """Return the first of the named fields that holds a valid count."""
    for name in names:
        count = parse_count(fields.get(name))
        if count is not None:
            return count
    return None


def _parse_cost(raw_usage: Json) -> float | None:
    """Return the total cost that the provider reports, or None if part of it is unknown.

    When users bring their own key to OpenRouter, `cost` is only its fee, and the upstream provider bills the rest.
    """
    fee = _parse_amount(raw_usage["cost"])
    upstream_cost = _parse_amount(_flatten_details(raw_usage, "cost_details").get("upstream_inference_cost"))
    is_byok = raw_usage.get("is_byok")
    if upstream_cost and (is_byok or not fee):
        return (fee or 0.0) + upstream_cost
    if is_byok and upstream_cost is None:
        return None
    return fee


def _parse_amount(value: Any) -> float | None:
    return None if parse_count(value) is None else float(value)
