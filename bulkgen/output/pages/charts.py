"""Bar charts as plain values. The page draws them with CSS, so they stay sharp and readable on a phone."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

MAX_BINS = 24
# Keeps a value that is round but for float error from going up a step.
FLOAT_ERROR = 1e-9


class Part(NamedTuple):
    colour: str
    value: float


class Bar(NamedTuple):
    tip: str
    # From the bottom up.
    parts: list[Part]


class Ends(NamedTuple):
    """Labels for the horizontal axis."""

    left: str = ""
    right: str = ""


class Chart(NamedTuple):
    title: str
    note: str
    bars: list[Bar]
    ends: Ends
    # Formats a value on the vertical axis.
    spell: Callable[[float], str] = "{:,g}".format
    legend: tuple[str, ...] = ()

    @property
    def top(self) -> float:
        return round_up(max((sum(part.value for part in bar.parts) for bar in self.bars), default=0))


def round_up(value: float) -> float:
    if value <= 0:
        return 1.0
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 3, 4, 5, 8, 10) if step * power >= value * (1 - FLOAT_ERROR))


def histogram(title: str, values: list[float], unit: str, finest: float) -> Chart:
    if not values:
        return Chart(title, "", [], Ends())
    ordered = sorted(values)
    median, most, nearly_all = (ordered[int(len(ordered) * share)] for share in (0.5, 0.95, 0.99))
    # The last bin takes the tail, so that one stray value does not squeeze all the others into the first.
    width = max(finest, round_up(nearly_all / MAX_BINS))
    last = int(nearly_all / width)
    counts = Counter(min(last, int(value / width)) for value in values)
    bars = []
    for place in range(last + 1):
        share = 100 * counts[place] / len(values)
        span = f"from {place * width:,g}" if place == last else f"{place * width:,g} to {(place + 1) * width:,g}"
        bars.append(Bar(f"{span} {unit}: {share:.1f}%", [Part("plain", share)]))
    note = f"Median {median:,g} {unit}; 95% within {most:,g} {unit}"
    beyond = "+" if ordered[-1] > nearly_all else ""
    end = f"{(last + 1) * width:,g}{beyond} {unit}"
    return Chart(title, note, bars, Ends("0", end), "{:g}%".format)
