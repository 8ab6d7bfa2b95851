"""Tells a cap on requests in flight from a rate, and follows the cap.

Under a cap, refusals come only near the most that was ever in flight. One far below it shows a rate.
"""

from bulkgen.core.pacing.stamp import Stamp

NEAR = 0.8
MOST_STRIKES = 4
ANSWERS_PER_PROBE = 50


class Cap:
    def __init__(self) -> None:
        self.size: int | None = None
        self._known = 0
        self._peak = 0
        self._answers = 0
        self._strikes = 0
        self._cut_number = 0
        self._hints, self._hints_needed = 0, 1

    def answered(self, stamp: Stamp, in_flight: int) -> None:
        self._peak = max(self._peak, stamp.others_in_flight + 1)
        if self.size is not None and in_flight + 1 >= NEAR * self.size:
            self._answers += 1
            probes = self._answers / max(ANSWERS_PER_PROBE, self._known)
            self.size = self._known + int(probes) + int(self._known * 0.02 * max(0.0, probes - 1) ** 3)

    def explains(self, stamp: Stamp, others: int, latest_number: int) -> bool:
        """Take a refusal, with `others` accepted requests in flight as it was sent, and say whether it is the cap's."""
        if self.size is not None and stamp.number <= self._cut_number:
            self.size = self._known = max(1, min(self._known, others))
            return True
        near_peak = others >= max(1, NEAR * self._peak)
        if self.size is None:
            self._hints = self._hints + 1 if near_peak else 0
            if self._hints < self._hints_needed:
                return False
        else:
            below_known = others < self._known
            self._strikes = self._strikes + 1 if below_known else 0
            if not near_peak or self._strikes >= MOST_STRIKES:
                self.size, self._hints, self._strikes = None, 0, 0
                self._hints_needed *= 4
                return False
        self.size = self._known = others
        self._answers, self._cut_number = 0, latest_number
        return True
