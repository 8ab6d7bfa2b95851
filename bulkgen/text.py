"""JSON and text as they really arrive, made safe for Arrow and SQLite."""

import json
import math
from typing import Any

import msgspec

# `shorten` reads this many times its limit, which leaves room for white space and spares it a huge text.
READ_AHEAD = 8

_decode = msgspec.json.Decoder().decode
encode_json = msgspec.json.Encoder().encode


def json_text(value: object) -> str:
    return encode_json(value).decode()


def fix_surrogates(text: str) -> str:
    """Join surrogate pairs, and turn lone surrogates into U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def make_json_safe(value: Any) -> Any:
    if isinstance(value, str):
        return fix_surrogates(value)
    if isinstance(value, list):
        return [make_json_safe(item) for item in value]
    if isinstance(value, dict):
        return {fix_surrogates(key): make_json_safe(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def load_json(data: str | bytes) -> Any:
    """Parse JSON that may hold NaN or lone surrogate escapes. Raises ValueError."""
    try:
        try:
            return _decode(data)
        except msgspec.DecodeError:
            return make_json_safe(json.loads(data))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def shorten(text: str, limit: int) -> str:
    """One line of at most `limit` characters."""
    most_read = limit * READ_AHEAD
    line = " ".join(text[:most_read].split())
    return line if len(line) <= limit and len(text) <= most_read else line[: limit - 1] + "…"


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def format_usd(amount: float) -> str:
    """To the cent, or for a small amount to three figures."""
    if amount >= 0.1:
        return f"${amount:,.2f}"
    rounded = float(f"{amount:.3g}")
    return f"${rounded:.9f}".rstrip("0").ljust(len("$0.00"), "0")


def format_cost(amount: float | None, unpriced: int) -> str:
    """A total that lacks some prices says so."""
    if amount is None:
        return "cost unknown"
    return f"{format_usd(amount)} and {count_of(unpriced, 'unpriced request')}" if unpriced else format_usd(amount)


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
