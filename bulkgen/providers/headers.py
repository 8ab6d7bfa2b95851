"""Reads ids, waits and limits from a reply's headers. All are hints, so one that makes no sense is passed over."""

from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from bulkgen.config import parsers
from bulkgen.providers.reply import RateLimitStatus, Reply
from bulkgen.text import fix_surrogates

REQUEST_ID_HEADERS = (
    "x-syntic-request-id",
    "x-request-id",
    "request-id",
    "apim-request-id",
    "x-generation-id",
    "x-ds-trace-id",
    "mistral-correlation-id",
)
# A reset above these is no duration but a moment since 2001, in seconds or milliseconds from the epoch.
EPOCH_S_ABOVE = 1e9
EPOCH_MS_ABOVE = 1e12


def read_headers(headers: Mapping[str, str], reply: Reply, now: float) -> None:
    for name in REQUEST_ID_HEADERS:
        if request_id := headers.get(name):
            reply.request_id = fix_surrogates(request_id)
            break
    if source := headers.get("x-syntic-billing-source"):
        reply.billing_source = fix_surrogates(source)
    reply.downgraded = "x-syntic-model-downgraded" in headers
    if "retry-after" in headers or "retry-after-ms" in headers:
        reply.retry_after_s = retry_after_s(headers, now)
    if "x-ratelimit-remaining-requests" in headers:
        reply.requests_left = _allowance(headers, "requests", now)
    if "x-ratelimit-remaining-tokens" in headers:
        reply.tokens_left = _allowance(headers, "tokens", now)
    if "anthropic-ratelimit-requests-remaining" in headers:
        reply.requests_left = _anthropic_allowance(headers, "requests", now)
        reply.tokens_left = _anthropic_allowance(headers, "tokens", now) or _anthropic_allowance(
            headers, "input-tokens", now
        )


def figure_in(text: object) -> float | None:
    """A count, or a time in seconds, which may be spelt as "6m0s"."""
    try:
        return parsers.duration(text)
    except ValueError:
        return None


def retry_after_s(headers: Mapping[str, str], now: float) -> float | None:
    if (milliseconds := figure_in(headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    if (seconds := figure_in(text := headers.get("retry-after", ""))) is not None:
        return seconds
    try:
        moment = parsedate_to_datetime(text)
        return max(0.0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - now)
    except (ValueError, OverflowError):
        return None


def _allowance(headers: Mapping[str, str], what: str, now: float) -> RateLimitStatus | None:
    limit, remaining, reset = (
        figure_in(headers.get(f"x-ratelimit-{n}-{what}")) for n in ("limit", "remaining", "reset")
    )
    if remaining is None or reset is None:
        return None
    if reset > EPOCH_MS_ABOVE:
        reset = max(0.0, reset / 1000 - now)
    elif reset > EPOCH_S_ABOVE:
        reset = max(0.0, reset - now)
    return RateLimitStatus(limit, remaining, reset)


def _anthropic_allowance(headers: Mapping[str, str], what: str, now: float) -> RateLimitStatus | None:
    limit, remaining = (figure_in(headers.get(f"anthropic-ratelimit-{what}-{n}")) for n in ("limit", "remaining"))
    reset_at = moment_in(headers.get(f"anthropic-ratelimit-{what}-reset"))
    return (
        None if remaining is None or reset_at is None else RateLimitStatus(limit, remaining, max(0.0, reset_at - now))
    )


def moment_in(text: object) -> float | None:
    """Seconds since the epoch, from RFC 3339."""
    try:
        return datetime.fromisoformat(str(text)).timestamp()
    except (ValueError, OverflowError):
        return None
