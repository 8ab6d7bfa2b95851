"""Sorts what a provider said into the kinds of failure: by code first, then by status, and by words last."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

from msgspec import structs

from bulkgen.providers.headers import figure_in
from bulkgen.providers.profiles import Profile
from bulkgen.providers.reply import Fault, FaultKind, Reply
from bulkgen.records import Json
from bulkgen.text import json_text, shorten

STOP_BY_CODE = {
    "invalid_api_key": "auth",
    "api_key_invalid": "auth",
    "insufficient_quota": "credit",
    "insufficient_credits": "credit",
    "insufficient_balance": "credit",
    "billing_hard_limit_reached": "credit",
    "blocked_api_access": "credit",
    "model_not_found": "model",
    "model_not_in_plan": "model",
    "deploymentnotfound": "model",
    "model_decommissioned": "model",
    "invalid_model": "model",
    "billing_error": "credit",
    "billing_not_active": "credit",
    "enforced_spend_limit_reached": "credit",
    "account_deactivated": "auth",
    "organization_restricted": "auth",
}
STOP_BY_STATUS = {
    401: "auth",
    402: "credit",
    403: "auth",
    404: "endpoint",
    405: "endpoint",
    407: "auth",
    501: "endpoint",
}
# For an error inside a 200, which has no status of its own.
STATUS_BY_CODE = {
    "rate_limit_exceeded": 429,
    "rate_limit_error": 429,
    "authentication_error": 401,
    "invalid_request_error": 400,
    "context_length_exceeded": 400,
    "exceed_context_size_error": 400,
    "too_many_messages": 400,
    "content_filter": 400,
}
# The model wrote something unusable, which was paid for and may go better next time.
BAD_GENERATION = {"json_validate_failed", "tool_use_failed"}
# With these, one row may be the cause of what looks like a job failure.
DOUBTFUL_STATUSES = {400, 403, 404}
# A code that only repeats the status, and so leaves the message to be read.
VAGUE_CODE = re.compile(
    r"invalid.?(request|argument)|bad.?request|rate.?limit|forbidden|permission|not.?found$|exhausted|^error$"
)
LONGEST_MESSAGE = 2000
TRANSIENT_STATUSES = {408, 409, 498}

WORD = re.compile(r"[A-Za-z][\w.-]{0,79}")
PER_DAY = re.compile(r"per[ _-]?day|\bdaily|\((?:rpd|tpd)\)", re.I)
SPEND_LIMIT = re.compile(r"spend(?:ing)?[ _-](?:limit|cap)|credit balance is too low|usage limits", re.I)
TOO_LARGE = re.compile(r"request too large", re.I)
MODERATION = re.compile(r"moderation|flagged|content[ _](?:policy|filter)", re.I)
BAD_KEY = re.compile(r"API_KEY_INVALID|API key not valid|pass a valid API key")
NO_SUCH_MODEL = re.compile(
    r"not a valid model|invalid model|unknown model|model not (?:exist|found)|decommissioned", re.I
)
MODEL = re.compile(r"\bmodels?\b", re.I)


class _Sorted(NamedTuple):
    kind: FaultKind
    # Why the job must stop, for a job failure.
    stop: str | None = None


def error_object(body: Any) -> dict[str, Any]:
    """The error's fields, out of any of the shapes that providers wrap them in."""
    if isinstance(body, list) and body:
        body = body[0]
    if not isinstance(body, dict):
        return {"message": body} if isinstance(body, str) else {}
    inner = body.get("error")
    if isinstance(inner, dict):
        return body | inner
    if isinstance(inner, str):
        return body | {"code": inner} if WORD.fullmatch(inner) else body | {"title": inner}
    return body


def note_error(reply: Reply, body: Any, sent: bytes = b"", should_retry: str | None = None) -> None:
    """Give the reply its fault, and whatever else the error's body tells. `sent` is the request."""
    error = error_object(body)
    if reply.retry_after_s is None:
        reply.retry_after_s = next(filter(None, map(figure_in, _in_details(error, "retryDelay"))), None)
    if reply.request_id is None and isinstance(error.get("request_id"), str):
        reply.request_id = error["request_id"]
    fault = sort_error(
        reply.http_status or 200, error, sent, asks_to_wait=reply.retry_after_s is not None, should_retry=should_retry
    )
    reply.maybe_billed = bool(reply.text or reply.reasoning or reply.message) or fault.code in BAD_GENERATION
    if fault.kind is FaultKind.THROTTLE and (reply.maybe_billed or reply.usage):
        fault = structs.replace(fault, kind=FaultKind.TRANSIENT)  # what costs money must use up attempts
    reply.fault = fault


def sort_error(status: int, error: Json, sent: bytes = b"", *, asks_to_wait: bool, should_retry: str | None) -> Fault:
    """Sort an HTTP error, or, when `status` is a success, an error found inside the reply."""
    said = _Said(error, sent)
    if 200 <= status < 300:
        status = _own_status(error.get("code"), said.codes)
    name = said.name or (f"http_{status}" if status else "stream_error")
    kind, stop = _sort(status or 500, said, asks_to_wait)
    advice = (should_retry or "").lower()
    ends_tries = advice == "false" and kind in (FaultKind.TRANSIENT, FaultKind.THROTTLE)
    if ends_tries or (advice == "true" and kind is not FaultKind.THROTTLE and not said.stop):
        kind, stop = FaultKind.TRANSIENT, None
    message = shorten(said.message, LONGEST_MESSAGE) or f"The provider answered {name} and no message."
    return Fault(kind, name, message, stop, stop is not None and status in DOUBTFUL_STATUSES, ends_tries)


class _Said:
    """An error's codes and words."""

    def __init__(self, error: Json, sent: bytes) -> None:
        # A `type` stands in for a missing code, except that "error" says nothing.
        given: list[Any] = [
            error.get("code"),
            error.get("type"),
            *_in_details(error, "reason"),
            *_in_details(error, "error_code"),
        ]
        is_word = [isinstance(each, str) and each != "error" and bool(WORD.fullmatch(each)) for each in given]
        self.name: str | None = next(compress(given[:2], is_word), None)
        self.codes: list[str] = [code.lower() for code in compress(given, is_word)]
        self.stop = next((STOP_BY_CODE[code] for code in self.codes if code in STOP_BY_CODE), None)
        self.quota_ids = [str(each.get("quotaId")) for each in _details_of(error)]
        metadata = error.get("metadata")
        own = error.get("message") or error.get("detail") or error.get("details")
        parts = (error.get("title"), own, metadata.get("raw") if isinstance(metadata, dict) else None)
        self.message = ": ".join(part if isinstance(part, str) else json_text(part) for part in parts if part)
        self._has_telling_code = isinstance(given[0], str) and is_word[0] and not VAGUE_CODE.search(self.codes[0])
        self._sent = sent

    def mentions(self, words: re.Pattern[str]) -> bool:
        """Errors quote the row, so words that the request holds too do not count."""
        if self._has_telling_code:
            return any(map(words.search, self.codes))
        found = {match.lower().encode() for match in words.findall(self.message)}
        return bool(found) and any(each not in self._sent.lower() for each in found)


def _details_of(error: Json) -> Iterator[Json]:
    details = error.get("details")
    for detail in details if isinstance(details, list) else [details]:
        if isinstance(detail, dict):
            yield detail
            yield from _details_of({"details": detail.get("violations")})


def _in_details(error: Json, name: str) -> list[Any]:
    return [detail[name] for detail in _details_of(error) if name in detail]


def _own_status(code: object, words: list[str]) -> int:
    if re.fullmatch(r"[45][0-9][0-9]", str(code)):
        return int(str(code))
    return next((STATUS_BY_CODE[word] for word in words if word in STATUS_BY_CODE), 0)


def _sort(status: int, said: _Said, asks_to_wait: bool) -> _Sorted:
    if status == 402 and asks_to_wait:
        return _Sorted(FaultKind.THROTTLE)
    if stop := said.stop or _stop_by_words(status, said):
        return _Sorted(FaultKind.JOB_FAILURE, stop)
    if status == 429:
        return _Sorted(FaultKind.ROW_FAILURE if said.mentions(TOO_LARGE) else FaultKind.THROTTLE)
    if status == 403 and said.mentions(MODERATION):
        return _Sorted(FaultKind.ROW_FAILURE)
    if status in STOP_BY_STATUS or status < 400:
        return _Sorted(FaultKind.JOB_FAILURE, STOP_BY_STATUS.get(status, "endpoint"))
    if status >= 500 or status in TRANSIENT_STATUSES or BAD_GENERATION.intersection(said.codes):
        return _Sorted(FaultKind.TRANSIENT)
    return _Sorted(FaultKind.ROW_FAILURE)


def _stop_by_words(status: int, said: _Said) -> str | None:
    if status in (400, 403, 429) and said.mentions(SPEND_LIMIT):
        return "credit"
    if status == 429 and not said.mentions(TOO_LARGE):
        return "quota" if said.mentions(PER_DAY) or any(map(PER_DAY.search, said.quota_ids)) else None
    if status == 400 and said.mentions(BAD_KEY):
        return "auth"
    if (status == 400 and said.mentions(NO_SUCH_MODEL)) or (status == 404 and MODEL.search(said.message)):
        return "model"
    return None


# Sorts a reply that arrived whole. Gateways pass on other vendors' words for an ending, so these match loosely.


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


# Tells another model from another spelling of the one that was asked for.


VENDOR = re.compile(r"^.*/")
RELEASE = re.compile(r"[\s_:@-](latest|\d{4}[\d-]*)$")
# Between two digits a separator matters: S1.2 is not S12.
SEPARATOR = re.compile(r"(?<=\d)([\W_]+)(?=\d)|[\W_]+")


def fell_back(profile: Profile, requested: str, reply: Reply) -> bool:
    if reply.downgraded:
        return True
    if not (profile.known_models and reply.model) or requested in profile.known_models:
        return False
    return not _is_spelling_of(reply.model, requested)


@lru_cache(256)
def _is_spelling_of(served: str, requested: str) -> bool:
    return _plain(requested) in (_plain(served), _plain(RELEASE.sub("", served.casefold())))


def _plain(name: str) -> str:
    return SEPARATOR.sub(lambda found: "." if found[1] else "", VENDOR.sub("", name.casefold()))
