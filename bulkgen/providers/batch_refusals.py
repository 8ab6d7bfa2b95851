"""Recognises the refusals of a whole batch that a run can get past by itself.

Providers give these at different moments: in reply to the upload, in reply to the call that creates the batch, or as
the reason why a batch failed its validation. The same words mean the same at each of them.
"""

import re
from enum import Enum, auto

from bulkgen.providers.reply import CallFailure, FailureKind

TOO_MANY_REQUESTS_CODE = "maximum_requests_exceeded"
TOKEN_LIMIT_PATTERN = re.compile(r"token_limit_exceeded|enqueued", re.I)
# OpenAI writes "Limit: 90,000 enqueued tokens", and Azure "the configured limit of 50K".
STATED_LIMIT_PATTERN = re.compile(r"\blimit(?::| of| is) (\d[\d,]{0,20}(?:\.\d+)?)([KMB]?)\b", re.I)
MULTIPLIERS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9}
TOO_LARGE_PATTERN = re.compile(
    rf"{TOO_MANY_REQUESTS_CODE}|too[ _](?:large|big|many (?:bytes|lines|requests in))|at most [\d,]+ (?:items|requests)"
    r"|(?:size|lines|requests)\b.{0,40}\bexceed|exceed.{0,40}(?:size|bytes|MB|lines|requests)\b",
    re.I,
)
# A smaller batch does not help if the limit is on the account's files in total, or on one parameter of a request.
OTHER_LIMIT_PATTERN = re.compile(r"quota|storage|tokens", re.I)
FILE_NOT_READY_PATTERN = re.compile(
    r"(?:find|no such|unknown)\b.{0,20}file"
    r"|file.{0,80}(?:not.?found|not exist|pending|import|(?:not|being|still)\b.{0,12}(?:process|ready|available))",
    re.I,
)


class BatchRefusal(Enum):
    """Why a provider did not take a batch."""

    # The batch may be taken once others have ended, or if it is smaller.
    QUEUE_FULL = auto()
    # Only a smaller batch will be taken.
    TOO_LARGE = auto()
    # The provider has acknowledged the upload, but cannot use it yet.
    FILE_NOT_READY = auto()


def classify_refusal(failure: CallFailure, status: int | None = 400) -> BatchRefusal | None:
    """Return why a batch was refused, or None for any other failure. A validation error needs no `status`."""
    if status == 413:
        return BatchRefusal.TOO_LARGE
    if status == 429 and failure.kind is not FailureKind.JOB_FAILURE:
        return BatchRefusal.QUEUE_FULL
    if status not in (400, 409, 422):
        return None
    if is_token_limit(failure):
        return BatchRefusal.QUEUE_FULL
    if failure.stop_reason:
        return None
    words = f"{failure.code}: {failure.message}"
    if TOO_LARGE_PATTERN.search(words) and not OTHER_LIMIT_PATTERN.search(words):
        return BatchRefusal.TOO_LARGE
    return BatchRefusal.FILE_NOT_READY if FILE_NOT_READY_PATTERN.search(words) else None


def is_token_limit(failure: CallFailure) -> bool:
    """Return whether a refusal is about the number of tokens that the queue holds."""
    return bool(TOKEN_LIMIT_PATTERN.search(f"{failure.code}: {failure.message}"))


def find_token_limit(failure: CallFailure) -> int | None:
    """Return the number of tokens that the queue holds, if the refusal states it."""
    match = STATED_LIMIT_PATTERN.search(failure.message)
    if not (match and is_token_limit(failure)):
        return None
    return int(float(match[1].replace(",", "")) * MULTIPLIERS[match[2].upper()])
