"""The record of refusals, and the rate that it shows.

A refusal marks a moment at which the allowance was empty, so the requests accepted between two give the rate,
whatever the size of the provider's bucket. Requests are numbered as they leave, and all that were not refused count
as accepted. So a rate is known as soon as a refusal is back, long before the answers are.
"""

import math
from collections import deque
from typing import NamedTuple

from bulkgen.endpoint.pacing.departure import Departure

# The requests to measure over. The count may be out by one, which is then 5%.
SAMPLE = 20
MOST_MARKS = 512
# `delay_s` is a running mean over about this many refusals.
DELAY_SAMPLES = 8
# The horizon fades over this many times its own length: it outlasts a few windows, but one long block is forgotten.
HORIZON_LIFETIMES = 10
# Short of a full sample, the span since the first refusal will do if it has this many requests and horizons.
FEWEST_ACCEPTED = 2
FEWEST_HORIZONS = 3
# An "empty" allowance holds anything short of one request, so a count of whole ones is given the benefit of half.
PART_REQUEST = 0.5
# Keeps a span of no length from dividing by zero.
INSTANT_S = 0.001


class Mark(NamedTuple):
    """The allowance was empty until `at`, and so many requests had been accepted by then."""

    at: float
    accepted: int


class Refusals:
    """Keeps one mark for each group of refused requests that were under way together, oldest first."""

    def __init__(self) -> None:
        # When the first request left.
        self.started_at: float | None = None
        self.count = 0
        # How long a refusal takes to come back.
        self.delay_s = 0.0
        # The latest refusals with no acceptance between them: how many, and over how long.
        self.run = 0
        self.run_s = 0.0
        self._run_began_at = 0.0
        # The longest recent run. A provider's window is at least this long, so no shorter span measures its rate.
        self.horizon_s = 0.0
        self._noted_at = 0.0
        self._marks: deque[Mark] = deque(maxlen=MOST_MARKS)
        self._highest_refused = 0
        # Requests up to this number had left when the last mark was made.
        self._marked_number = 0

    def note(self, now: float, departure: Departure, latest_number: int, wait_s: float) -> None:
        """`latest_number` is that of the last request sent, and `wait_s` how long the provider asks us to wait."""
        self.count += 1
        self.delay_s += (now - departure.at - self.delay_s) / min(self.count, DELAY_SAMPLES)
        accepted_between = departure.number > self._highest_refused + 1
        if accepted_between or not self.run:
            self.run = 0
            self._run_began_at = departure.at
        self._highest_refused = max(self._highest_refused, departure.number)
        mark = self._mark(departure, latest_number, wait_s)
        self.run += 1
        self.run_s = mark.at - self._run_began_at
        fading = math.exp((self._noted_at - now) / (HORIZON_LIFETIMES * self.horizon_s + INSTANT_S))
        self.horizon_s = max(self.run_s, self.horizon_s * fading)
        self._noted_at = now

    def _mark(self, departure: Departure, latest_number: int, wait_s: float) -> Mark:
        empty_until = departure.at + wait_s
        # Requests that were under way together can overtake each other, so they share one mark.
        if departure.number <= self._marked_number:
            empty_until = max(empty_until, self._marks.pop().at)
        else:
            self._marked_number = latest_number
        mark = Mark(at=empty_until, accepted=self._highest_refused - self.count)
        self._marks.append(mark)
        return mark

    def rate(self) -> float | None:
        """Requests a second up to the last refusal noted, or None if none was accepted before it."""
        last = self._marks[-1]
        if self.started_at is None or last.accepted <= 0:
            return None
        since = self._mark_to_measure_from(last) or Mark(at=self.started_at, accepted=0)
        return (last.accepted - since.accepted + PART_REQUEST) / max(last.at - since.at, INSTANT_S)

    def _mark_to_measure_from(self, last: Mark) -> Mark | None:
        """The latest that is far enough back, since the limit may have moved."""
        for mark in reversed(self._marks):
            if last.accepted - mark.accepted >= SAMPLE and last.at - mark.at >= self.horizon_s:
                return mark
        # Counting from the start includes the opening burst, so even a few requests since the first refusal are better.
        first = self._marks[0]
        if last.accepted - first.accepted >= FEWEST_ACCEPTED and last.at - first.at >= FEWEST_HORIZONS * self.horizon_s:
            return first
        return None
