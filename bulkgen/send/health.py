"""Tracks the health of an endpoint, to distinguish an outage from rows that fail for reasons of their own."""

import math
import random

from bulkgen.providers.reply import CallFailure

# When this many rows fail with no answer between them, the rows themselves are unlikely to be the cause.
OUTAGE_ROWS = 8
# Together with the connect timeout, this ends a run against a dead address in under 20 s.
UNREACHABLE_PATIENCE_S = 7.0
INITIAL_PROBE_GAP_S = 0.5
PROBE_GAP_GROWTH = 1.5
MAX_PROBE_GAP_S = 15.0
INITIAL_BACKOFF_S = 0.5
MAX_BACKOFF_S = 30.0
# Both waits reach their maximum well before this exponent. It only keeps the power from overflowing.
MAX_EXPONENT = 20
# An endpoint that has refused this many rows with no answer between them is avoided.
REFUSALS_BEFORE_AVOIDING = 8
# It then gets one row after this many have gone elsewhere. The gap doubles with each row that it gets.
INITIAL_ROWS_BETWEEN_PROBES = 8
MAX_ROWS_BETWEEN_PROBES = 1024


def backoff_s(failures: int) -> float:
    """Return the wait before a retry, which doubles with each failure.

    Up to half is taken off at random, so that rows that failed together are retried at different times.
    """
    doubled_s = INITIAL_BACKOFF_S * 2.0 ** min(failures - 1, MAX_EXPONENT)
    return min(MAX_BACKOFF_S, doubled_s) * random.uniform(0.5, 1.0)


class FailureStreak:
    """Consecutive failures at one endpoint. If they prove to be an outage, they do not use up any row's attempts."""

    def __init__(self) -> None:
        self.rows = 0
        self.is_outage = False


class RefusalStreak:
    """The rows that one endpoint has refused or left empty since its last answer.

    A refusal comes back sooner than an answer, so an endpoint that refuses everything would otherwise draw most rows.
    It is avoided rather than retired, because a stretch of the input may be all that it cannot take.
    """

    def __init__(self) -> None:
        self.rows = 0
        self.last_failure: CallFailure | None = None
        self.has_ever_answered = False
        self._rows_between_probes = INITIAL_ROWS_BETWEEN_PROBES
        self._rows_until_probe = INITIAL_ROWS_BETWEEN_PROBES

    @property
    def is_long(self) -> bool:
        return self.rows >= REFUSALS_BEFORE_AVOIDING

    @property
    def is_avoided(self) -> bool:
        return self.is_long and self._rows_until_probe > 0

    def on_refusal(self, failure: CallFailure) -> None:
        self.rows += 1
        self.last_failure = failure

    def on_answer(self) -> None:
        self.rows = 0
        self.has_ever_answered = True
        self._rows_between_probes = INITIAL_ROWS_BETWEEN_PROBES
        self._rows_until_probe = INITIAL_ROWS_BETWEEN_PROBES

    def on_send(self, *, is_here: bool) -> None:
        """Record that a request was sent, to this endpoint or to another."""
        if not self.is_long:
            return
        if not is_here:
            self._rows_until_probe -= 1
        elif self._rows_until_probe <= 0:
            self._rows_between_probes = min(2 * self._rows_between_probes, MAX_ROWS_BETWEEN_PROBES)
            self._rows_until_probe = self._rows_between_probes


class EndpointHealth:
    """A circuit breaker for one endpoint. It has three states, and any answer returns it to the first.

    healthy   The last reply was an answer.
    failing   There have been only failures and throttles since `_failing_since`. The job's `patience` is counted from
              then, and requests are sent as usual.
    down      The endpoint is failing, and either cannot be reached or has failed for many rows. Only probes are sent.
              A throttle leads back to failing.
    """

    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self._was_ever_reached = False
        self._failing_since: float | None = None
        self._is_only_throttled = True
        self._down_since: float | None = None
        self._probes = 0
        self._next_probe_at = 0.0
        self.streak = FailureStreak()

    @property
    def is_down(self) -> bool:
        return self._down_since is not None

    @property
    def stop_reason(self) -> str:
        """The reason to report if the run gives up on this endpoint."""
        return "quota" if self._is_only_throttled else "outage"

    def wait_s(self, now: float) -> float:
        """Return the time until the next probe is due, or 0 if the endpoint is not down."""
        return max(0.0, self._next_probe_at - now) if self.is_down else 0.0

    def gives_up_at(self) -> float:
        """Return the time at which to give up on the endpoint, which is infinite while it is healthy."""
        if self._failing_since is None:
            return math.inf
        patience_s = self._patience_s if self._was_ever_reached else min(self._patience_s, UNREACHABLE_PATIENCE_S)
        return self._failing_since + patience_s

    def on_send(self, now: float) -> None:
        """Record a sent request. If the endpoint is down, it is a probe, and the next probe waits longer."""
        if self.is_down:
            self._probes += 1
            gap_s = INITIAL_PROBE_GAP_S * PROBE_GAP_GROWTH ** min(self._probes, MAX_EXPONENT)
            self._next_probe_at = now + min(MAX_PROBE_GAP_S, gap_s)

    def on_request_handled(self) -> None:
        """Record that the endpoint handled a request, whether or not the row got a usable answer."""
        self._was_ever_reached = True
        if self._failing_since is not None:
            self._failing_since = None
            self._down_since = None
            self._is_only_throttled = True
            self._probes = 0
            self.streak = FailureStreak()

    def on_throttle(self, now: float) -> None:
        """Record a throttle, which shows that the endpoint is up but does not restart `patience`."""
        self._was_ever_reached = True
        self._down_since = None
        self._start_failing(now)

    def on_failure(self, now: float, sent_at: float, *, reached: bool, new_row: bool) -> None:
        """Record a failed request.

        `new_row` is false for a row that has failed before, because another failure of it says little about the
        endpoint.
        """
        self._start_failing(now if reached else sent_at)
        self._is_only_throttled = False
        if reached:
            self._was_ever_reached = True
        if new_row:
            self.streak.rows += 1
        was_probe = self._down_since is not None and sent_at > self._down_since
        if not reached or was_probe:
            self.streak.is_outage = True
        if not self.is_down and (not reached or self.streak.rows >= OUTAGE_ROWS):
            self.set_down(now)

    def set_down(self, now: float) -> None:
        """Treat the endpoint as down, so that only probes are sent to it."""
        self._down_since = now
        self._next_probe_at = now + INITIAL_PROBE_GAP_S

    def _start_failing(self, since: float) -> None:
        if self._failing_since is None:
            self._failing_since = since
