"""Tells a provider that is down from rows that are bad."""

import math
import random

# This many rows that fault with no answer between them are unlikely all to be bad rows.
OUTAGE_ROWS = 8
# With the connect timeout, this keeps a dead address under 20 s.
NEVER_REACHED_S = 7.0
FIRST_PROBE_GAP_S = 0.5
PROBE_GAP_GROWTH = 1.5
LONGEST_PROBE_GAP_S = 15.0
FIRST_BACKOFF_S = 0.5
LONGEST_BACKOFF_S = 30.0
# Both waits are at their longest well before this. It only keeps a power from overflowing.
LARGEST_EXPONENT = 20


def backoff_s(failures: int) -> float:
    """Doubles with each failure, less up to half at random, so that rows that failed together come back apart."""
    doubled_s = FIRST_BACKOFF_S * 2.0 ** min(failures - 1, LARGEST_EXPONENT)
    return min(LONGEST_BACKOFF_S, doubled_s) * random.uniform(0.5, 1.0)


class Streak:
    """Faults with no success between them. The attempts that it used are given back if it proves an outage."""

    def __init__(self) -> None:
        self.rows = 0
        self.is_outage = False


class Health:
    """The provider is in one of three states, and any answer makes it well again.

    well      The last thing heard was an answer.
    failing   Only faults and throttles since `_failing_since`. Patience runs from then, and requests go as usual.
    down      Failing, and out of reach or faulting for many rows. Only probes go. A throttle leads back to failing.
    """

    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self._reached = False
        self._failing_since: float | None = None
        self._only_throttled = True
        self._down_since: float | None = None
        self._probes = 0
        self._next_probe_at = 0.0
        self.streak = Streak()

    @property
    def down(self) -> bool:
        return self._down_since is not None

    def answered(self) -> None:
        """The provider dealt with a request, whatever the fate of its row."""
        self._reached = True
        if self._failing_since is not None:
            self._failing_since = self._down_since = None
            self._only_throttled = True
            self._probes = 0
            self.streak = Streak()

    def throttled(self, now: float) -> None:
        self._reached = True
        self._down_since = None
        self._begin_failing(now)

    def faulted(self, now: float, sent_at: float, *, reached: bool, new_row: bool) -> None:
        """`new_row` is false for a row that has failed before, which says little about the provider."""
        self._begin_failing(now if reached else sent_at)
        self._only_throttled = False
        if reached:
            self._reached = True
        if new_row:
            self.streak.rows += 1
        was_probe = self._down_since is not None and sent_at > self._down_since
        if not reached or was_probe:
            self.streak.is_outage = True
        if not self.down and (not reached or self.streak.rows >= OUTAGE_ROWS):
            self.rest(now)

    def rest(self, now: float) -> None:
        self._down_since = now
        self._next_probe_at = now + FIRST_PROBE_GAP_S

    def _begin_failing(self, since: float) -> None:
        if self._failing_since is None:
            self._failing_since = since

    def wait_s(self, now: float) -> float:
        return max(0.0, self._next_probe_at - now) if self.down else 0.0

    def sent(self, now: float) -> None:
        if self.down:
            self._probes += 1
            gap_s = FIRST_PROBE_GAP_S * PROBE_GAP_GROWTH ** min(self._probes, LARGEST_EXPONENT)
            self._next_probe_at = now + min(LONGEST_PROBE_GAP_S, gap_s)

    def gives_up_at(self) -> float:
        if self._failing_since is None:
            return math.inf
        return self._failing_since + (self._patience_s if self._reached else min(self._patience_s, NEVER_REACHED_S))

    @property
    def stop_reason(self) -> str:
        return "quota" if self._only_throttled else "outage"
