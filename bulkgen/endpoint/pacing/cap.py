"""Tells a cap on requests in flight from a rate, and follows the cap.

Under a cap, a refusal comes only with more in flight than accepted requests meet. Under a rate it comes at any level.

    watching    `size` is None. Refusals above the usual level are hints, and enough in a row that agree show a cap.
    following   `size` is where the last refusal came, plus a probe that grows while none comes. Refusals that keep
                coming below it lead back to watching.

The constants are empirical. Judge a change to one by `python benchmarks/run.py simulated`.
"""

from bulkgen.endpoint.pacing.departure import Departure

# Our count in flight includes what is on the wire, so this share of accepted requests may seem to have passed a cap.
MOST_ABOVE = 0.1
RECENT_REQUESTS = 100
# Hints agree if the smaller is at least this share of the larger.
AGREES = 0.85
# Each cap that proves false doubles this, so that a rate is not mistaken for one again and again.
FIRST_HINTS_NEEDED = 3
# A cap that sinks at this many refusals in a row is a rate.
MOST_STRIKES = 3
# A round of probing takes this many answers, or a cap's worth if that is more, which bounds the share refused.
ANSWERS_PER_ROUND = 60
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
        # By its number, how many others were in flight as each recent request left that has not been refused.
        self._levels: dict[int, int] = {}
        self._answers_since_refusal = 0
        # Requests up to this number left before the last refusal was read, and add nothing to it.
        self._read_number = 0
        self._hints: list[int] = []
        self._hints_needed = FIRST_HINTS_NEEDED
        self._strikes = 0

    def sent(self, departure: Departure) -> None:
        self._levels[departure.number] = departure.others_in_flight
        self._levels.pop(departure.number - RECENT_REQUESTS, None)

    def answered(self, in_flight: int) -> None:
        self._answers_since_refusal += 1
        if self.size is not None and in_flight + 1 >= AGREES * self.size:  # only a cap that is in use is probed
            rounds = min(MOST_ROUNDS, self._answers_since_refusal / max(ANSWERS_PER_ROUND, self._known))
            self.size = self._known + int(rounds + self._known * PROBE_SHARE * max(0.0, rounds - 1) ** 3)

    def refused(self, departure: Departure, latest_number: int, in_flight: int) -> None:
        self._levels.pop(departure.number, None)
        if departure.number <= self._read_number:
            return
        level = departure.others_in_flight
        if in_flight > level:  # the next request may have overtaken it
            level += 1
        if self.size is None:
            self._watch(level, departure.number)
        else:
            self._follow(level)
        self._answers_since_refusal, self._read_number = 0, latest_number

    def _watch(self, level: int, number: int) -> None:
        earlier = [each for other, each in self._levels.items() if other < number]
        if not level or sum(each >= level for each in earlier) > MOST_ABOVE * len(earlier):
            self._hints = []
        elif self._answers_since_refusal and number > self._read_number + 1:  # an answer made room for one more
            self._hints = [*self._hints, level][-self._hints_needed :]
            if len(self._hints) >= self._hints_needed and min(self._hints) >= AGREES * max(self._hints):
                self.size = self._known = level

    def _follow(self, level: int) -> None:
        self._strikes = self._strikes + 1 if level < self._known else 0
        if level and self._strikes < MOST_STRIKES and level >= int(AGREES * self._known):
            self.size = self._known = level
        else:
            self.size, self._strikes, self._hints = None, 0, []
            self._hints_needed *= 2
