"""Reads request ids, retry delays and rate limits from response headers.

These headers are only hints, so one that cannot be parsed is ignored.
"""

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
# A reset value above these thresholds is not a duration but a Unix time after 2001, in seconds or in milliseconds.
TIMESTAMP_THRESHOLD_S = 1e9
TIMESTAMP_THRESHOLD_MS = 1e12


def read_headers(headers: Mapping[str, str], reply: Reply, now: float) -> None:
    """Copy the headers' information into the reply. `now` is the current Unix time."""
    for name in REQUEST_ID_HEADERS:
        if request_id := headers.get(name):
            reply.request_id = fix_surrogates(request_id)
            break
    if source := headers.get("x-syntic-billing-source"):
        reply.billing_source = fix_surrogates(source)
    reply.downgraded = "x-syntic-model-downgraded" in headers
    if "retry-after" in headers or "retry-after-ms" in headers:
        reply.retry_after_s = _parse_retry_after(headers, now)
    if "x-ratelimit-remaining-requests" in headers:
        reply.requests_left = _parse_rate_limit(headers, "requests", now)
    if "x-ratelimit-remaining-tokens" in headers:
        reply.tokens_left = _parse_rate_limit(headers, "tokens", now)
    if "anthropic-ratelimit-requests-remaining" in headers:
        reply.requests_left = _parse_anthropic_rate_limit(headers, "requests", now)
        token_limit = _parse_anthropic_rate_limit(headers, "tokens", now)
        reply.tokens_left = token_limit or _parse_anthropic_rate_limit(headers, "input-tokens", now)


def parse_number(text: object) -> float | None:
    """Parse a count, or a number of seconds that may be written like "6m0s". Return None if it is neither."""
    try:
        return parsers.parse_duration(text)
    except ValueError:
        return None


def parse_timestamp(text: object) -> float | None:
    """Convert an RFC 3339 timestamp to Unix time. Return None if it is invalid."""
    try:
        return datetime.fromisoformat(str(text)).timestamp()
    except (ValueError, OverflowError):
        return None


def _parse_retry_after(headers: Mapping[str, str], now: float) -> float | None:
    """Return the seconds to wait, which the headers may give in milliseconds, in seconds or as an HTTP date."""
    milliseconds = parse_number(headers.get("retry-after-ms"))
    if milliseconds is not None:
        return milliseconds / 1000
    text = headers.get("retry-after", "")
    seconds = parse_number(text)
    if seconds is not None:
        return seconds
    try:
        retry_at = parsedate_to_datetime(text)
        return max(0.0, retry_at.replace(tzinfo=retry_at.tzinfo or UTC).timestamp() - now)
    except (ValueError, OverflowError):
        return None


def _parse_rate_limit(headers: Mapping[str, str], resource: str, now: float) -> RateLimitStatus | None:
    limit = parse_number(headers.get(f"x-ratelimit-limit-{resource}"))
    remaining = parse_number(headers.get(f"x-ratelimit-remaining-{resource}"))
    reset = parse_number(headers.get(f"x-ratelimit-reset-{resource}"))
    if remaining is None or reset is None:
        return None
    if reset > TIMESTAMP_THRESHOLD_MS:
        reset = max(0.0, reset / 1000 - now)
    elif reset > TIMESTAMP_THRESHOLD_S:
        reset = max(0.0, reset - now)
    return RateLimitStatus(limit, remaining, reset)


def _parse_anthropic_rate_limit(headers: Mapping[str, str], resource: str, now: float) -> RateLimitStatus | None:
    limit = parse_number(headers.get(f"anthropic-ratelimit-{resource}-limit"))
    remaining = parse_number(headers.get(f"anthropic-ratelimit-{resource}-remaining"))
    reset_at = parse_timestamp(headers.get(f"anthropic-ratelimit-{resource}-reset"))
    if remaining is None or reset_at is None:
        return None
    return RateLimitStatus(limit, remaining, max(0.0, reset_at - now))
