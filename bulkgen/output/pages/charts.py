"""Bar charts as plain values. The page draws them with CSS, so that they stay sharp and readable on a phone."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

MAX_BINS = 24
# This keeps a value that is round except for a floating-point error from being rounded up further.
FLOAT_TOLERANCE = 1e-9


class Segment(NamedTuple):
    """One part of a stacked bar."""

    css_class: str
    value: float


class Bar(NamedTuple):
    """One bar, with its segments from the bottom up."""

    tooltip: str
    segments: list[Segment]


class AxisLabels(NamedTuple):
    """The labels at the two ends of the horizontal axis."""

    left: str = ""
    right: str = ""


class Chart(NamedTuple):
    """A bar chart. `format_value` formats the numbers on its vertical axis."""

    title: str
    note: str
    bars: list[Bar]
    axis_labels: AxisLabels
    format_value: Callable[[float], str] = "{:,g}".format
    legend: tuple[str, ...] = ()

    @property
    def axis_max(self) -> float:
        heights = [sum(segment.value for segment in bar.segments) for bar in self.bars]
        return _round_up(max(heights, default=0))


def histogram(title: str, values: Sequence[float], unit: str, min_bin_width: float) -> Chart:
    """Return a chart of the percentage of the values that falls into each bin."""
    if not values:
        return Chart(title, "", [], AxisLabels())
    ordered = sorted(values)
    median, p95, p99 = (ordered[int(len(ordered) * quantile)] for quantile in (0.5, 0.95, 0.99))
    # The last bin takes the tail, so that one outlier does not squeeze all the other values into the first bin.
    width = max(min_bin_width, _round_up(p99 / MAX_BINS))
    last_bin = int(p99 / width)
    counts = Counter(min(last_bin, int(value / width)) for value in values)
    bars = []
    for index in range(last_bin + 1):
        percent = 100 * counts[index] / len(values)
        start = index * width
        label = f"from {start:,g}" if index == last_bin else f"{start:,g} to {(index + 1) * width:,g}"
        bars.append(Bar(f"{label} {unit}: {percent:.1f}%", [Segment("plain", percent)]))
    note = f"Median {median:,g} {unit}; 95% within {p95:,g} {unit}"
    plus = "+" if ordered[-1] > p99 else ""
    return Chart(title, note, bars, AxisLabels("0", f"{(last_bin + 1) * width:,g}{plus} {unit}"), "{:g}%".format)


def _round_up(value: float) -> float:
    """Return the smallest round number, such as 300 or 0.08, that is at least this value."""
    if value <= 0:
        return 1.0
    power = 10.0 ** math.floor(math.log10(value))
    round_numbers = (factor * power for factor in (1, 2, 3, 4, 5, 8, 10))
    return next(number for number in round_numbers if number >= value * (1 - FLOAT_TOLERANCE))
