"""Gives a request that has no `max_tokens`, or whose price is not yet known, a limit that the budget covers.

The user never asked for this limit, so it must not fail a row. A reply that reaches it is asked for again with all that
the budget has left, and a request whose limit is too high for the model is sent again with half of it, or with none.
The limit is not part of the request's hash.
"""

import re
from typing import NamedTuple

from bulkgen.providers.errors import TRUNCATED, is_truncation
from bulkgen.providers.prices import count_output_tokens
from bulkgen.providers.reply import CallFailure, FailureKind, Reply
from bulkgen.records import JUDGE, Attempt
from bulkgen.send.work_item import RefusedLimit, WorkItem

# A model is assumed to write no more than this. A request that can reserve as much needs no limit.
LONGEST_REPLY_TOKENS = 128_000
# What is left of the budget is shared between this many requests in flight.
MAX_SHARES = 16
# A cut-off reply is wasted, so concurrency gives way before a limit falls below either of these.
GENEROUS_REPLY_TOKENS = 8192
LONGEST_REPLY_MULTIPLE = 4
# This replaces the first for a judge, whose verdict is a sentence or two. The second leaves room for its reasoning.
GENEROUS_VERDICT_TOKENS = 1024
# Until a reply has shown what is needed, no request is sent with less room than this.
MIN_REPLY_TOKENS = 64
# A reply that was cut off is worth asking for again only with this much more room.
MIN_GROWTH = 1.25
# A reply that was cut off before this fraction of its limit has reached one of the model's own.
MIN_FRACTION_USED = 0.9
# A refused limit is not halved to less than this. The request is sent without one instead.
MIN_HALVED_TOKENS = 4096
LIMIT_REFUSAL_PATTERN = re.compile(r"max.?(\w+.)?tokens|context|too large", re.I)

CUT_OFF_BY_BUDGET = CallFailure(
    FailureKind.TRANSIENT, "budget", "The reply was cut off at the length that the budget could cover."
)


class ReplyLength(NamedTuple):
    """The most tokens that a reply can have."""

    tokens: int
    # Whether this holds only if the request says so. Otherwise the model cannot write more.
    must_be_sent: bool


class ModelLimit(NamedTuple):
    """What the refusal of a limit has shown about a model."""

    # The model cannot write more tokens than this.
    longest_reply: int
    refused: int


class ReplyLimits:
    """Chooses the limits of one run's requests, from the replies that it has seen."""

    def __init__(self, max_in_flight: int) -> None:
        self._shares = max(1, min(MAX_SHARES, max_in_flight))
        self._longest_reply = 0
        self._longest_whole_reply = 0
        # The key is an endpoint's index and a model.
        self._model_limits: dict[tuple[int, str], ModelLimit] = {}

    def choose(self, item: WorkItem, affordable_tokens: float) -> ReplyLength:
        """Return how long the encoded request's reply may be, if the budget has room for this many tokens.

        The result is longer than that if no shorter reply is worth asking for.
        """
        payload = item.payload
        cut_off_at = item.retries.cut_off_at
        wanted = affordable_tokens
        if self._longest_reply and not cut_off_at:
            share = affordable_tokens / self._shares
            generous = GENEROUS_VERDICT_TOKENS if item.purpose == JUDGE else GENEROUS_REPLY_TOKENS
            wanted = min(wanted, max(share, generous, LONGEST_REPLY_MULTIPLE * self._longest_reply))
        needed = max(cut_off_at * MIN_GROWTH, self._longest_whole_reply or MIN_REPLY_TOKENS)

        refused = _find_refused_limit(item)
        learned = self._model_limits.get((payload.endpoint_index, payload.model))
        model_limit = ModelLimit(refused.tokens, refused.tokens) if refused else learned
        longest = model_limit.longest_reply if model_limit else max(LONGEST_REPLY_TOKENS, self._longest_reply)
        longest = item.outgoing_request.max_tokens or payload.default_max_tokens or longest
        tokens = int(min(longest, max(needed, wanted)))

        if model_limit and tokens > model_limit.refused // 2:
            # This would probably be refused. The alternatives are half of the refused limit, and no limit.
            tokens = model_limit.refused // 2
            if tokens < max(needed, MIN_HALVED_TOKENS) or (not refused and affordable_tokens >= longest):
                tokens = longest
        return ReplyLength(tokens, must_be_sent=tokens < longest)

    def record_reply(self, item: WorkItem, reply: Reply) -> None:
        """Learn from a reply, and change its failure if it was the budget's limit that cut it off."""
        payload = item.payload
        tokens = count_output_tokens(reply.usage) if reply.usage else 0
        is_cut_off = reply.failure is not None and reply.failure.code == TRUNCATED.code
        if is_cut_off and payload.reply_limit and not 0 < tokens < payload.reply_limit * MIN_FRACTION_USED:
            reply.failure = CUT_OFF_BY_BUDGET
            item.retries.cut_off_at = payload.reply_limit
            self._longest_reply = max(self._longest_reply, payload.reply_limit)
            return
        if reply.failure and not reply.finish_reason:
            return

        self._longest_reply = max(self._longest_reply, tokens, 1)  # A reply without usage counts as one too.
        self._longest_whole_reply = max(self._longest_whole_reply, tokens)
        item.retries.cut_off_at = 0
        if refused := _find_refused_limit(item):
            # The request has now been answered, so the limit was the cause of its refusal.
            prompt_tokens = (reply.usage.prompt_tokens or 0) if reply.usage and refused.includes_prompt else 0
            model_limit = ModelLimit(refused.tokens + prompt_tokens, refused.tokens)
            key = (payload.endpoint_index, payload.model)
            self._model_limits[key] = min(model_limit, self._model_limits.get(key, model_limit))
            item.retries.refused_limit = None


def prepare_to_resend(item: WorkItem, reply: Reply) -> bool:
    """Return whether the budget's limit may have caused a failure. If so, the row's next request will avoid that."""
    payload = item.payload
    failure = reply.failure
    if not payload.reply_limit or failure is None:
        return False
    if failure == CUT_OFF_BY_BUDGET:
        return True
    description = f"{failure.code} {failure.message}"
    if reply.usage or reply.maybe_billed or not LIMIT_REFUSAL_PATTERN.search(description):
        return False
    includes_prompt = "context" in description.lower()
    item.retries.refused_limit = RefusedLimit(payload.endpoint_index, payload.reply_limit, includes_prompt)
    return True


def find_earlier_cut_off(attempt: Attempt) -> int:
    """Return the length at which the budget cut off a pending row's last attempt, or 0 if it did not."""
    # An output keeps no error code for a pending row, but any other cut-off reply would have failed the row.
    was_restored = attempt.includes_earlier_usage and attempt.error_code is None
    if attempt.error_code == CUT_OFF_BY_BUDGET.code or (was_restored and is_truncation(attempt.finish_reason)):
        return count_output_tokens(attempt.usage)
    return 0


def _find_refused_limit(item: WorkItem) -> RefusedLimit | None:
    """Return the last limit that was refused for this row, if that was at the endpoint that it is now encoded for."""
    refused = item.retries.refused_limit
    return refused if refused and refused.endpoint_index == item.payload.endpoint_index else None
