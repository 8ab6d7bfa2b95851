"""How the pace rises after a cut: slowly near the last limit, and ever faster once well past it.

The curve is cubic, as in TCP's CUBIC, but in the logarithm of the pace, so that it suits any rate. It is measured in
strides of requests and not in seconds, so that a limit that stays put costs about one refusal a stride at any rate.

    strides   0      1      2      3      4      each further one
    growth    1.00   1.04   1.15   1.43   2.14   times 1.8

A cut leaves the pace 3% under the limit, so the first stride ends just over it. If no refusal comes then, the limit
has probably risen, and the later strides go looking for it.
"""

import math

from bulkgen.endpoint.pacing.refusals import Refusals

# The linear term wins back the 3% in one stride. The cubic term is small until then, and leads after the second.
LINEAR_TERM = 0.03
CUBIC_TERM = 0.01
# Here the cubic gives way to a line of about the same slope, since a steeper climb would overshoot by more.
CUBIC_STRIDES = 4.0
CUBIC_END = LINEAR_TERM * CUBIC_STRIDES + CUBIC_TERM * CUBIC_STRIDES**3
FINAL_SLOPE = 0.6
# Beyond any real rate. It only keeps `exp` from overflowing.
LARGEST_EXPONENT = 20

# The requests in a stride at full trust, which bounds the share refused.
STRIDE = 40
# A stride also lasts this many round trips of a refusal, so that the pace has hardly moved when one comes back.
DELAYS_PER_STRIDE = 15
# A rate that was measured once, or differs from the last, is left behind in shorter strides.
FIRST_TRUST = 0.25
# Two measurements agree if the smaller is more than this share of the larger.
AGREES = 0.85


def growth(strides: float) -> float:
    if strides <= CUBIC_STRIDES:
        return math.exp(LINEAR_TERM * strides + CUBIC_TERM * strides**3)
    exponent = CUBIC_END + FINAL_SLOPE * (strides - CUBIC_STRIDES)
    return math.exp(exponent if exponent < LARGEST_EXPONENT else LARGEST_EXPONENT)


class Climb:
    """The highest pace allowed. It only rises until `restart`, and is infinite while no rate is known."""

    def __init__(self, remembered: float | None) -> None:
        self._base = remembered or math.inf
        self._steps = 0
        self._stride = float(STRIDE)
        self._trust = FIRST_TRUST
        self._last_measured = remembered

    def step(self) -> float:
        """Count one request, and give the pace that is now allowed."""
        self._steps += 1
        return self._base * growth(self._steps / self._stride)

    def restart(self, base: float, measured: float, refusals: Refusals) -> None:
        if self._steps > 1:  # cuts in quick succession measure the same requests, and so confirm nothing
            agrees = self._last_measured and AGREES < measured / self._last_measured < 1 / AGREES
            self._trust = min(1.0, 2 * self._trust) if agrees else FIRST_TRUST
            self._last_measured = measured
        shortest_stride_s = max(DELAYS_PER_STRIDE * refusals.delay_s, refusals.horizon_s)
        self._stride = max(STRIDE * self._trust, measured * shortest_stride_s)
        self._base = base
        self._steps = 0
