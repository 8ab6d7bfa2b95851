"""What a provider's limit headers say is left, less what we have sent since."""

from bulkgen.wire.reply import Allowance

# Headers are hints. After this long we try anyway, and learn from the reply.
LONGEST_WAIT_S = 5.0
# Left unused, since requests arrive unevenly and their tokens are estimates.
MARGIN = 0.05


class Headroom:
    """Believes the reply to the latest request to have left, whatever order replies come in."""

    def __init__(self) -> None:
        self._told_at = -1.0
        self._reset_at = 0.0
        # How high the total of all that we have sent may go before anything has to refill.
        self._allowed_total = 0.0
        self._refill_per_s = 0.0

    def told(self, allowance: Allowance, sent_at: float, sent_total: float) -> None:
        """`sent_total` is all that we had sent, up to the request that was told this."""
        if sent_at < self._told_at:
            return
        limit = allowance.limit or 0
        used = limit - allowance.remaining
        self._told_at = sent_at
        self._reset_at = sent_at + allowance.reset_s
        self._allowed_total = sent_total + allowance.remaining - MARGIN * limit
        self._refill_per_s = used / allowance.reset_s if used > 0 and allowance.reset_s else 0.0

    def ready_at(self, wanted_total: float, last_sent_at: float) -> float:
        short = wanted_total - self._allowed_total
        if short <= 0:
            return 0.0
        ready = self._told_at + short / self._refill_per_s if self._refill_per_s else self._reset_at
        return min(ready, last_sent_at + LONGEST_WAIT_S)
