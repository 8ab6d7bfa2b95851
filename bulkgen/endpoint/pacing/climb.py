"""How the pace rises after a cut: slowly near the last limit, and ever faster once well past it.

The curve is like that of TCP's CUBIC, but in the logarithm of the pace, so that it suits any rate. It is measured in
strides of requests and not in seconds, so that a limit that stays put costs about one refusal a stride at any rate.
The first stride wins back what a cut gave up. If no refusal comes then, the limit has probably risen, and the later
strides go looking for it.
"""

import math

from bulkgen.endpoint.pacing.refusals import SAMPLE, Refusals

LINEAR_TERM = 0.03
CUBIC_TERM = 0.01
# Here the cubic gives way to a line of the same slope, since a steeper climb would overshoot by more.
CUBIC_STRIDES = 4.0
# Beyond any real rate. It only keeps `exp` from overflowing.
LARGEST_EXPONENT = 20.0

# The requests in a stride, which bounds the share refused.
STRIDE = 30
SHORTEST_STRIDE = 0.5
# Strides after the first take no longer than this, or a job that was left a trickle would take minutes to recover.
LATER_STRIDE_S = 2.0
# A stride also lasts this many round trips of a refusal, so that the pace has hardly moved when one comes back.
DELAYS_PER_STRIDE = 12
# Far below the best rate that was seen, someone else probably has the key, so strides shorten with the pace. At each
# cut that best fades by this much, or a limit that was lowered for good would be probed for ever.
BEST_FADES = 0.985


def growth(strides: float) -> float:
    cubic = min(strides, CUBIC_STRIDES)
    slope = LINEAR_TERM + 3 * CUBIC_TERM * cubic**2
    return math.exp(min(LARGEST_EXPONENT, LINEAR_TERM * cubic + CUBIC_TERM * cubic**3 + slope * (strides - cubic)))


class Climb:
    """The highest pace allowed. It only rises until `restart`, and is infinite while no rate is known."""

    def __init__(self, remembered: float | None) -> None:
        self._base, self._best = remembered or math.inf, remembered or 0.0
        self._steps = 0
        self._first_stride = self._later_stride = float(STRIDE)

    def step(self) -> float:
        """Count one request, and give the pace that is now allowed."""
        self._steps += 1
        of_first = min(self._steps, self._first_stride)
        return self._base * growth(of_first / self._first_stride + (self._steps - of_first) / self._later_stride)

    def restart(self, base: float, refusals: Refusals) -> None:
        self._best *= BEST_FADES
        if refusals.spell.accepted >= SAMPLE and not refusals.is_first_spell:  # the first includes the opening burst
            self._best = max(self._best, base)
        requests = max(SHORTEST_STRIDE, STRIDE * min(1.0, base / self._best)) if self._best else STRIDE / 2
        least = base * max(DELAYS_PER_STRIDE * refusals.delay_s, refusals.horizon_s)
        self._first_stride = max(least, requests)
        self._later_stride = max(least, min(requests, base * LATER_STRIDE_S))
        self._base, self._steps = base, 0
