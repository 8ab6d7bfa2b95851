"""Helpers for text: parsing untrusted JSON into values that Arrow and SQLite accept, and formatting numbers."""

import json
import math
from typing import Any

import msgspec

# `shorten` reads only this many times its limit. That leaves room for white space, and keeps a huge text cheap.
SHORTEN_READ_FACTOR = 8

encode_json = msgspec.json.Encoder().encode
_decode_json = msgspec.json.Decoder().decode


def to_json_text(value: object) -> str:
    return encode_json(value).decode()


def load_json(data: str | bytes) -> Any:
    """Parse JSON that may contain NaN or escapes of lone surrogates. Raise ValueError if it is not JSON."""
    try:
        try:
            return _decode_json(data)
        except msgspec.DecodeError:
            return make_json_safe(json.loads(data))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def make_json_safe(value: Any) -> Any:
    """Return a copy of a value with its surrogates fixed, and with None in place of NaN and the infinities."""
    if isinstance(value, str):
        return fix_surrogates(value)
    if isinstance(value, list):
        return [make_json_safe(item) for item in value]
    if isinstance(value, dict):
        return {fix_surrogates(key): make_json_safe(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def fix_surrogates(text: str) -> str:
    """Join surrogate pairs, and turn lone surrogates into U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def shorten(text: str, limit: int) -> str:
    """Return the text as one line of at most `limit` characters."""
    max_read = limit * SHORTEN_READ_FACTOR
    line = " ".join(text[:max_read].split())
    if len(line) <= limit and len(text) <= max_read:
        return line
    return line[: limit - 1] + "…"


def format_count(number: int, noun: str) -> str:
    """Format a number with a noun that agrees with it, as in "1 row" and "1,200 rows"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def format_usd(amount: float) -> str:
    """Format an amount to the cent, or a small amount to three significant figures."""
    if amount >= 0.1:
        return f"${amount:,.2f}"
    rounded = float(f"{amount:.3g}")
    return f"${rounded:.9f}".rstrip("0").ljust(len("$0.00"), "0")


def format_cost(amount: float | None, unpriced: int) -> str:
    """Format a total cost, and mention the requests that it leaves out because their price is unknown."""
    if amount is None:
        return "cost unknown"
    return f"{format_usd(amount)} and {format_count(unpriced, 'unpriced request')}" if unpriced else format_usd(amount)


def format_seconds(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def format_rate(per_second: float) -> str:
    if per_second >= 10:
        return f"{per_second:,.0f}/s"
    if per_second >= 1:
        return f"{per_second:.1f}/s"
    return f"{per_second * 60:.1f}/min"
