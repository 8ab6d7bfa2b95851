"""Charts as plain values. The page draws them with CSS, so that they stay sharp and readable on a phone."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bulkgen.results import Candidate
from bulkgen.text import format_usd

MAX_BINS = 24
# This keeps a value that is round except for a floating-point error from being rounded up further.
FLOAT_TOLERANCE = 1e-9
# Costs that differ by more than this factor get a logarithmic axis.
MAX_LINEAR_RATIO = 10
# Points that are closer than this fraction of each axis share a marker, so that none hides another.
MIN_POINT_DISTANCE = 0.04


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


class Tick(NamedTuple):
    """A label on an axis, at a fraction of its length."""

    offset: float
    label: str


class Point(NamedTuple):
    """The marker of one or more candidates and the ends of its interval, as fractions of the axes."""

    ranks: list[int]
    x: float
    y: float
    low: float
    high: float


class AccuracyPlot(NamedTuple):
    """A scatter plot of accuracy against projected cost."""

    points: list[Point]
    cost_ticks: list[Tick]
    accuracy_ticks: list[Tick]
    is_logarithmic: bool


def plot_accuracy(ranking: list[Candidate]) -> AccuracyPlot | None:
    """Plot the scored candidates, numbered from 1. Leave out those without a price, and return None if all are."""
    costs = {rank: cost for rank, each in enumerate(ranking, 1) if (cost := each.projected_cost_usd) is not None}
    if not costs:
        return None
    cheapest = min(costs.values())
    dearest = max(costs.values())
    is_logarithmic = cheapest > 0 and dearest > cheapest * MAX_LINEAR_RATIO
    if is_logarithmic:
        powers = range(math.floor(math.log10(cheapest)), math.ceil(math.log10(dearest)) + 1)
        tick_costs = [10.0**power for power in powers]
    else:
        tick_costs = [_round_up(dearest) * fraction for fraction in (0, 0.5, 1)]
    scale = math.log10 if is_logarithmic else float
    # The accuracy axis starts at a multiple of 20% below every interval, so that small differences can be seen.
    bottom = math.floor(min(candidate.accuracy_low or 0 for candidate in ranking) * 5) / 5

    def to_x(cost: float) -> float:
        return (scale(cost) - scale(tick_costs[0])) / (scale(tick_costs[-1]) - scale(tick_costs[0]))

    def to_y(accuracy: float | None) -> float:
        return ((accuracy or 0) - bottom) / (1 - bottom)

    points: list[Point] = []
    for rank, cost in costs.items():
        each = ranking[rank - 1]
        point = Point([rank], to_x(cost), to_y(each.accuracy), to_y(each.accuracy_low), to_y(each.accuracy_high))
        near = (other for other in points if math.dist((other.x, other.y), (point.x, point.y)) < MIN_POINT_DISTANCE)
        if neighbour := next(near, None):
            neighbour.ranks.append(rank)
        else:
            points.append(point)
    cost_ticks = [Tick(to_x(cost), format_usd(cost).removesuffix(".00")) for cost in tick_costs]
    accuracy_ticks = [Tick(quarter / 4, f"{bottom + (1 - bottom) * quarter / 4:.0%}") for quarter in range(5)]
    return AccuracyPlot(points, cost_ticks, accuracy_ticks, is_logarithmic)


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
