"""Tells a limit on tokens from one on requests: under the first, large requests are refused more often."""

# The running means are over about this many requests, and this many refusals.
SENT_SAMPLES = 50
REFUSED_SAMPLES = 12
# Above this ratio of refused size to usual size, the limit is taken to count tokens.
TELLING_BIAS = 1.25


class Sizes:
    def __init__(self) -> None:
        self._sent, self._usual = 0, 1.0
        self._bias = 1.0
        self._counts_tokens = False

    def sent(self, tokens: int) -> None:
        self._sent += 1
        self._usual += (max(1, tokens) - self._usual) / min(self._sent, SENT_SAMPLES)

    def refused(self, tokens: int) -> None:
        self._bias += (tokens / self._usual - self._bias) / REFUSED_SAMPLES
        self._counts_tokens = self._bias > (1.0 if self._counts_tokens else TELLING_BIAS)

    def weight(self, tokens: int) -> float:
        """How many usual requests it counts for."""
        return tokens / self._usual if self._counts_tokens else 1.0
