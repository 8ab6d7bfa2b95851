"""Bar charts as plain values. The page draws them with CSS, so they stay sharp and readable on a phone."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

MOST_BINS = 24


class Bar(NamedTuple):
    tip: str
    # The name of a colour, and a value, from the bottom up.
    parts: list[tuple[str, float]]


class Chart(NamedTuple):
    title: str
    note: str
    bars: list[Bar]
    # Labels for the two ends of the horizontal axis, and a format for the vertical.
    ends: tuple[str, str]
    spell: Callable[[float], str] = "{:,g}".format
    legend: tuple[str, ...] = ()

    @property
    def top(self) -> float:
        return round_up(max((sum(value for _, value in bar.parts) for bar in self.bars), default=0))


def round_up(value: float) -> float:
    if value <= 0:
        return 1.0
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 3, 4, 5, 8, 10) if step * power >= value * (1 - 1e-9))


def histogram(title: str, values: list[float], unit: str, finest: float) -> Chart:
    if not values:
        return Chart(title, "", [], ("", ""))
    ordered = sorted(values)
    median, most, nearly_all = (ordered[int(len(ordered) * share)] for share in (0.5, 0.95, 0.99))
    # The last bin takes the tail, so that one stray value does not squeeze all the others into the first.
    width = max(finest, round_up(nearly_all / MOST_BINS))
    last = int(nearly_all / width)
    counts = Counter(min(last, int(value / width)) for value in values)
    bars = []
    for place in range(last + 1):
        share = 100 * counts[place] / len(values)
        span = f"from {place * width:,g}" if place == last else f"{place * width:,g} to {(place + 1) * width:,g}"
        bars.append(Bar(f"{span} {unit}: {share:.1f}%", [("plain", share)]))
    note = f"Median {median:,g} {unit}; 95% within {most:,g} {unit}"
    end = f"{(last + 1) * width:,g}{'+' * (ordered[-1] > nearly_all)} {unit}"
    return Chart(title, note, bars, ("0", end), "{:g}%".format)
