"""JSON and text as they really arrive, made safe for Arrow and SQLite."""

import json
import math
from typing import Any

import msgspec

Json = dict[str, Any]

# `shorten` reads this many times its limit, which leaves room for white space and spares it a huge text.
READ_AHEAD = 8

_decode = msgspec.json.Decoder().decode
encode_json = msgspec.json.Encoder().encode


def json_text(value: object) -> str:
    return encode_json(value).decode()


def mend(text: str) -> str:
    """Join surrogate pairs, and turn lone surrogates into U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def mend_all(value: Any) -> Any:
    if isinstance(value, str):
        return mend(value)
    if isinstance(value, list):
        return [mend_all(item) for item in value]
    if isinstance(value, dict):
        return {mend(key): mend_all(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def load_json(data: str | bytes) -> Any:
    """Parse JSON that may hold NaN or lone surrogate escapes. Raises ValueError."""
    try:
        try:
            return _decode(data)
        except msgspec.DecodeError:
            return mend_all(json.loads(data))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def shorten(text: str, limit: int) -> str:
    """One line of at most `limit` characters."""
    most_read = limit * READ_AHEAD
    line = " ".join(text[:most_read].split())
    return line if len(line) <= limit and len(text) <= most_read else line[: limit - 1] + "…"


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def dollars(amount: float) -> str:
    """To the cent, or for a small amount to three figures."""
    if amount >= 0.1:
        return f"${amount:,.2f}"
    rounded = float(f"{amount:.3g}")
    return f"${rounded:.9f}".rstrip("0").ljust(len("$0.00"), "0")


def spell_cost(amount: float | None, unpriced: int) -> str:
    """A total that lacks some prices says so."""
    if amount is None:
        return "cost unknown"
    return f"{dollars(amount)} and {count_of(unpriced, 'unpriced request')}" if unpriced else dollars(amount)
