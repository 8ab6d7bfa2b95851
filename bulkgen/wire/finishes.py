"""Sorts a reply that arrived whole. Gateways pass on other vendors' words for an ending, so these match loosely."""

import re
from functools import lru_cache

from bulkgen.text import shorten
from bulkgen.wire.reply import Fault, FaultKind

CUT_OFF = re.compile(r"length|max.?(output.?)?tokens|token.?limit|context|truncat|^limit$", re.I)
FILTERED = re.compile(
    r"filter|refus|safety|recitation|prohibit|block|spii|guardrail|moderat|censor|sensitive|policy|toxic|^language$",
    re.I,
)
BROKEN_OFF = re.compile(
    r"error|abort|insufficient|cancel|time.?(out|limit)|malformed|fail|pause|overload|capacity|interrupt|incomplete"
    r"|unexpected|repetition|^other$",
    re.I,
)
TRUNCATED = Fault(
    FaultKind.ROW_FAILURE, "truncated", "The answer was cut off. Raise max_tokens, or set allow_truncated."
)
STREAM_CUT = Fault(FaultKind.TRANSIENT, "stream_error", "The stream ended before the answer did.")
EMPTY = Fault(FaultKind.TRANSIENT, "empty", "The reply held no text and no tool call.")
LONGEST_REFUSAL = 2000


@lru_cache(256)
def fault_in_finish(finish_reason: str | None) -> Fault | None:
    reason = finish_reason or ""
    if FILTERED.search(reason):
        problem = f'The provider withheld the answer, with finish_reason "{shorten(reason, 80)}".'
        return Fault(FaultKind.ROW_FAILURE, "refused", problem)
    if CUT_OFF.search(reason):
        return TRUNCATED
    if BROKEN_OFF.search(reason):
        problem = f'The provider gave up, with finish_reason "{shorten(reason, 80)}".'
        return Fault(FaultKind.TRANSIENT, "stream_error", problem)
    return None


def is_cut_off(finish_reason: str | None) -> bool:
    return fault_in_finish(finish_reason) is TRUNCATED


def sort_answer(finish_reason: str | None, refusal: str | None, has_answer: bool) -> Fault | None:
    if refusal:
        return Fault(FaultKind.ROW_FAILURE, "refused", shorten(refusal, LONGEST_REFUSAL))
    return fault_in_finish(finish_reason) or (None if has_answer else EMPTY)
