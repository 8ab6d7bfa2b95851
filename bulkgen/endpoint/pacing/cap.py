"""Tells a cap on requests in flight from a rate, and follows the cap.

Under a cap, refusals come again and again at the most that was ever in flight, however many replies came between.
One well below that shows a rate.
"""

from bulkgen.endpoint.pacing.stamp import Stamp

NEAR = 0.85
MOST_STRIKES = 4
ANSWERS_PER_PROBE = 50


class Cap:
    def __init__(self, remembered: int | None) -> None:
        self.size = remembered
        self._known = self._peak = remembered or 0
        self._answers = self._strikes = 0
        # Requests up to this number left before the last refusal was read, and add nothing to it.
        self._read_number = 0
        self._hints: list[int] = []
        self._hints_needed = 3

    def answered(self, stamp: Stamp, in_flight: int) -> None:
        # Either count may include requests that were about to be refused, but seldom both.
        self._peak = max(self._peak, min(stamp.others_in_flight, in_flight) + 1)
        self._answers += 1
        if self.size is not None and in_flight + 1 >= NEAR * self.size:
            probes = min(20.0, self._answers / max(ANSWERS_PER_PROBE, self._known))
            self.size = self._known + int(probes + self._known * 0.05 * max(0.0, probes - 1) ** 3)

    def explains(self, stamp: Stamp, latest_number: int) -> bool:
        """Take a refusal, and say whether it is the cap's."""
        others = stamp.others_in_flight
        if stamp.number <= self._read_number:
            if self.size is not None:
                self.size = self._known = max(1, min(self._known, others))
            return self.size is not None
        answers, self._answers, self._read_number = self._answers, 0, latest_number
        near_peak = others >= max(1, int(NEAR * self._peak))
        if self.size is None:
            self._hints = (
                [*self._hints, others][-self._hints_needed :] if near_peak and answers else self._hints * near_peak
            )
            if len(self._hints) < self._hints_needed or min(self._hints) < NEAR * max(self._hints):
                return False
        else:
            self._strikes = self._strikes + 1 if others < self._known else 0
            if not near_peak or self._strikes >= MOST_STRIKES:
                self.size, self._hints, self._strikes = None, [], 0
                self._hints_needed *= 2
                return False
        self.size = self._known = others
        return True
