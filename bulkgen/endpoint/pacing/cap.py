"""Tells a cap on requests in flight from a rate, and follows the cap.

Under a cap, refusals come again and again at the most that was ever in flight, however many replies came between.
One well below that shows a rate. So there are two states:

    watching    `size` is None. Refusals near the peak are hints, and enough that agree show a cap.
    following   `size` is where the last refusal came, plus a probe that grows while none comes.
                A refusal far below the peak, or several in a row below the cap, lead back to watching.

The constants are empirical. Judge a change to one by `python benchmarks/run.py simulated`.
"""

from bulkgen.endpoint.pacing.departure import Departure

# Our count in flight includes requests and replies on the wire, so it matches the provider's only to about this share.
NEAR = 0.85
# Each cap that proves false doubles this, so that a rate is not mistaken for one again and again.
FIRST_HINTS_NEEDED = 3
# A cap that sinks at this many refusals in a row is a rate.
MOST_STRIKES = 4
# A round of probing takes this many answers, or a cap's worth if that is more, which bounds the share refused.
ANSWERS_PER_ROUND = 50
# The first round adds one request. Later ones add this share of the cap, by the cube, to find one that was raised.
PROBE_SHARE = 0.05
# By now the probe is hundreds of times the cap.
MOST_ROUNDS = 20.0


class Cap:
    """`size` is the most to keep in flight, at least 1, or None while no cap is believed in."""

    def __init__(self, remembered: int | None) -> None:
        self.size = remembered
        # `size` without the probe.
        self._known = remembered or 0
        # The most in flight that the provider has been seen to accept.
        self._peak = remembered or 0
        self._answers_since_refusal = 0
        # Requests up to this number left before the last refusal was read, and add nothing to it.
        self._read_number = 0
        # While watching: how many others were in flight at each recent refusal.
        self._hints: list[int] = []
        self._hints_needed = FIRST_HINTS_NEEDED
        # While following: refusals in a row below the known cap.
        self._strikes = 0

    def answered(self, departure: Departure, in_flight: int) -> None:
        # Either count may include requests that were about to be refused, but seldom both.
        self._peak = max(self._peak, min(departure.others_in_flight, in_flight) + 1)
        self._answers_since_refusal += 1
        if self.size is not None and in_flight + 1 >= NEAR * self.size:  # only a cap that is in use is probed
            rounds = min(MOST_ROUNDS, self._answers_since_refusal / max(ANSWERS_PER_ROUND, self._known))
            self.size = self._known + int(rounds + self._known * PROBE_SHARE * max(0.0, rounds - 1) ** 3)

    def explains(self, departure: Departure, latest_number: int) -> bool:
        """Take a refusal, and say whether it is the cap's."""
        others = departure.others_in_flight
        if departure.number <= self._read_number:
            if self.size is not None:
                self.size = self._known = max(1, min(self._known, others))
            return self.size is not None
        near_peak = others >= max(1, int(NEAR * self._peak))
        weigh = self._weigh_watching if self.size is None else self._weigh_following
        is_cap = weigh(others, near_peak=near_peak)
        if is_cap:
            self.size = self._known = others
        self._answers_since_refusal = 0
        self._read_number = latest_number
        return is_cap

    def _weigh_watching(self, others: int, *, near_peak: bool) -> bool:
        if not near_peak:
            self._hints = []
        elif self._answers_since_refusal:  # with no answer between, two refusals come at one level under any limit
            self._hints = [*self._hints, others][-self._hints_needed :]
        return len(self._hints) >= self._hints_needed and min(self._hints) >= NEAR * max(self._hints)

    def _weigh_following(self, others: int, *, near_peak: bool) -> bool:
        self._strikes = self._strikes + 1 if others < self._known else 0
        if near_peak and self._strikes < MOST_STRIKES:
            return True
        self.size = None
        self._strikes = 0
        self._hints = []
        self._hints_needed *= 2
        return False
