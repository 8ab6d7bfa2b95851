"""The record of refusals, and the rate that it shows.

Refusals with nothing accepted between them are one spell, during which the allowance was empty. So the requests that
were accepted between two spells give the rate, whatever the size of the provider's bucket. Requests are numbered as
they leave, and all that were not refused count as accepted: a rate is known long before the answers are.
"""

import math
from collections import deque
from dataclasses import dataclass

from bulkgen.endpoint.pacing.departure import Departure

# The requests to measure over. More would be more exact, and slower to follow a limit that moves.
SAMPLE = 10
MOST_SPELLS = 512
# `delay_s` is a running mean over about this many refusals.
DELAY_SAMPLES = 8
# The horizon fades over this many times its own length: it outlasts a few windows, but one long block is forgotten.
HORIZON_LIFETIMES = 30
# An "empty" allowance holds anything short of one request, so a count of whole ones is given the benefit of half.
PART_REQUEST = 0.5
# Keeps a span of no length from dividing by zero.
INSTANT_S = 0.001


@dataclass
class Spell:
    began_at: float
    # The allowance was empty until then at least.
    until: float
    # How many requests had been accepted by then.
    accepted: int
    refusals: int = 0


class Refusals:
    def __init__(self, started_at: float, sent_before: int) -> None:
        """It knows nothing of the requests up to the number `sent_before`."""
        self._start, self._sent_before = Spell(started_at, started_at, 0), sent_before
        self._spells: deque[Spell] = deque(maxlen=MOST_SPELLS)
        self._count = self._highest_refused = 0
        self._noted_at = started_at
        # How long a refusal takes to come back.
        self.delay_s = 0.0
        # The longest recent spell. A provider's window is at least this long, so no shorter span measures its rate.
        self.horizon_s = 0.0

    @property
    def spell(self) -> Spell:
        return self._spells[-1]

    @property
    def is_first_spell(self) -> bool:
        return len(self._spells) == 1

    @property
    def accepted_before_spell(self) -> int:
        """Since the one before it."""
        return self.spell.accepted - (self._start if self.is_first_spell else self._spells[-2]).accepted

    def note(self, now: float, departure: Departure, wait_s: float, *, is_news: bool) -> None:
        """Requests that were under way together can overtake each other, so only one that `is_news` begins a spell."""
        self._count += 1
        self.delay_s += (now - departure.at - self.delay_s) / min(self._count, DELAY_SAMPLES)
        self._highest_refused = max(self._highest_refused, departure.number - self._sent_before)
        accepted = max(0, self._highest_refused - self._count)
        if not self._spells or (is_news and accepted > self.spell.accepted):
            self._spells.append(Spell(departure.at, departure.at, accepted))
        spell = self.spell
        spell.until, spell.accepted = max(spell.until, departure.at + wait_s), accepted
        spell.refusals += is_news
        for earlier in reversed(self._spells):  # they may have counted requests whose refusals were still to come
            if earlier is not spell and earlier.accepted <= accepted:
                break
            earlier.accepted = accepted
        fading = math.exp((self._noted_at - now) / (HORIZON_LIFETIMES * self.horizon_s + INSTANT_S))
        self.horizon_s, self._noted_at = max(spell.until - spell.began_at, self.horizon_s * fading), now

    def rate(self) -> float | None:
        """Requests a second up to the last refusal, or None if none was accepted before it."""
        last = self.spell
        if last.accepted <= 0:
            return None
        # Counting from the start includes the opening burst, so even one request since the first spell is better.
        since = self._spells[0] if self._spells[0].accepted < last.accepted else self._start
        for spell in reversed(self._spells):  # the latest that is far enough back, since the limit may have moved
            if last.accepted - spell.accepted >= SAMPLE and last.until - spell.until >= self.horizon_s:
                since = spell
                break
        return (last.accepted - since.accepted + PART_REQUEST) / max(last.until - since.until, INSTANT_S)
