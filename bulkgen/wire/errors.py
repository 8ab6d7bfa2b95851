"""Sorts what a provider said into the kinds of failure: by code first, then by status, and by words last."""

import re
from typing import Any, NamedTuple

from bulkgen.text import json_text, shorten
from bulkgen.wire.reply import Fault, FaultKind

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
LONGEST_MESSAGE = 2000
TRANSIENT_STATUSES = {408, 409, 498}
TRANSIENT_FINISHES = {"error", "abort", "insufficient_system_resource"}
TRUNCATED = Fault(
    FaultKind.ROW_FAILURE, "truncated", "The answer was cut off. Raise max_tokens, or set allow_truncated."
)

WORD = re.compile(r"[A-Za-z][\w.-]{0,79}")
PER_DAY = re.compile(r"per[ _-]?day|\bdaily|\((?:rpd|tpd)\)", re.I)
SPEND_LIMIT = re.compile(r"spend(?:ing)?[ _-](?:limit|cap)|credit balance is too low", re.I)
TOO_LARGE = re.compile(r"request too large", re.I)
MODERATION = re.compile(r"moderation|flagged|content[ _](?:policy|filter)", re.I)
BAD_KEY = re.compile(r"API_KEY_INVALID|API key not valid|pass a valid API key")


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
        return body | {"code": inner} if WORD.fullmatch(inner) else {"message": inner} | body
    return body


def sort_error(status: int, error: dict[str, Any], *, asks_to_wait: bool, should_retry: str | None) -> Fault:
    """Sort an HTTP error, or, when `status` is a success, an error found inside the reply."""
    code, kind = error.get("code"), error.get("type")
    # A `type` stands in for a missing code, except that "error" says nothing.
    words = [each for each in (code, kind) if isinstance(each, str) and WORD.fullmatch(each) and each != "error"]
    said = error.get("message") or error.get("detail") or error.get("details") or ""
    message = said if isinstance(said, str) else json_text(said)
    inside_success = 200 <= status < 300
    if inside_success:
        status = _own_status(code, words)
    fallback = f"http_{status}" if status else "stream_error"
    name = words[0] if words else fallback
    sorted_kind, stop = _sort(status or 500, [word.lower() for word in words], json_text(error), asks_to_wait)
    if should_retry == "true" and sorted_kind is not FaultKind.THROTTLE and not _stop_by_code(words):
        sorted_kind, stop = FaultKind.TRANSIENT, None
    elif should_retry == "false" and sorted_kind in (FaultKind.TRANSIENT, FaultKind.THROTTLE):
        sorted_kind = FaultKind.ROW_FAILURE
    return Fault(
        sorted_kind, name, shorten(message, LONGEST_MESSAGE) or f"The provider answered {name} and no message.", stop
    )


def _own_status(code: object, words: list[str]) -> int:
    if re.fullmatch(r"[45][0-9][0-9]", str(code)):
        return int(str(code))
    return next((STATUS_BY_CODE[word] for word in words if word in STATUS_BY_CODE), 0)


def _stop_by_code(words: list[str]) -> str | None:
    return next((STOP_BY_CODE[word.lower()] for word in words if word.lower() in STOP_BY_CODE), None)


def _sort(status: int, words: list[str], whole: str, asks_to_wait: bool) -> _Sorted:
    if status == 402 and asks_to_wait:
        return _Sorted(FaultKind.THROTTLE)
    if stop := _stop_by_code(words):
        return _Sorted(FaultKind.JOB_FAILURE, stop)
    if status in (400, 403, 429) and SPEND_LIMIT.search(whole):
        return _Sorted(FaultKind.JOB_FAILURE, "credit")
    if status == 429:
        if TOO_LARGE.search(whole):
            return _Sorted(FaultKind.ROW_FAILURE)
        return _Sorted(FaultKind.JOB_FAILURE, "quota") if PER_DAY.search(whole) else _Sorted(FaultKind.THROTTLE)
    if status == 403 and MODERATION.search(whole):
        return _Sorted(FaultKind.ROW_FAILURE)
    if status == 400 and BAD_KEY.search(whole):
        return _Sorted(FaultKind.JOB_FAILURE, "auth")
    if status in STOP_BY_STATUS or status < 400:
        return _Sorted(FaultKind.JOB_FAILURE, STOP_BY_STATUS.get(status, "endpoint"))
    if status >= 500 or status in TRANSIENT_STATUSES:
        return _Sorted(FaultKind.TRANSIENT)
    return _Sorted(FaultKind.ROW_FAILURE)


def is_cut_off(finish_reason: str | None) -> bool:
    return finish_reason in ("length", "model_length")


def sort_answer(finish_reason: str | None, refusal: str | None, has_answer: bool) -> Fault | None:
    """Sort a reply that arrived whole."""
    if refusal or finish_reason in ("content_filter", "refusal"):
        message = shorten(refusal or "The provider's filter withheld the answer.", LONGEST_MESSAGE)
        return Fault(FaultKind.ROW_FAILURE, "refused", message)
    if is_cut_off(finish_reason):
        return TRUNCATED
    if finish_reason in TRANSIENT_FINISHES:
        return Fault(
            FaultKind.TRANSIENT, "stream_error", f'The provider gave up, with finish_reason "{finish_reason}".'
        )
    return None if has_answer else Fault(FaultKind.TRANSIENT, "empty", "The reply held no text and no tool call.")
