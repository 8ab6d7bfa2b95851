"""Classifies errors. This module decides what every error from a provider means, for live and batch replies alike.

- `classify_error` turns an HTTP status and an error object into a `CallFailure`. It trusts the code first, then the
  status, and the wording of the message last. `set_reply_error` calls it and updates the reply.
- `classify_answer` finds the failure, if any, in a response that arrived intact: a refusal, a truncation or no text.

Network exceptions are classified by `Connection.classify_exception` instead. That needs aiohttp, which this module must
not import, because commands that send nothing use it too.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import structs

from bulkgen.providers.headers import parse_number
from bulkgen.providers.reply import CallFailure, FailureKind, Reply
from bulkgen.records import Json
from bulkgen.text import shorten, to_json_text

MAX_MESSAGE_LENGTH = 2000

# Azure gives this code when a deployment that takes only batches gets a live request. A row never causes that.
UNSUPPORTED_OPERATION_CODE = "operationnotsupported"
# These codes and statuses stop the job, for the reason given.
STOP_REASON_BY_CODE = {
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
    UNSUPPORTED_OPERATION_CODE: "model",
    "model_decommissioned": "model",
    "invalid_model": "model",
    "billing_error": "credit",
    "billing_not_active": "credit",
    "enforced_spend_limit_reached": "credit",
    "account_deactivated": "auth",
    "organization_restricted": "auth",
}
STOP_REASON_BY_STATUS = {
    401: "auth",
    402: "credit",
    403: "auth",
    404: "endpoint",
    405: "endpoint",
    407: "auth",
    501: "endpoint",
}
# An error inside a successful response has no status, so its code implies one.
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
TRANSIENT_STATUSES = {408, 409, 498}
# With these statuses, a single row can cause what looks like a job failure.
AMBIGUOUS_STATUSES = {400, 403, 404}
# The model wrote something unusable. The call is billed, and a retry may succeed.
BAD_GENERATION_CODES = {"json_validate_failed", "tool_use_failed"}

# A string of this form is an error code and not a message.
CODE_PATTERN = re.compile(r"[A-Za-z][\w.-]{0,79}")
# A generic code only repeats the status, so the message must be read as well.
GENERIC_CODE_PATTERN = re.compile(
    r"invalid.?(request|argument)|bad.?request|rate.?limit|forbidden|permission|not.?found$|exhausted|^error$"
)

# These patterns match the wording of error messages.
# The longer phrase comes first, so that a row which only says "daily" is not taken for the source of the message.
DAILY_LIMIT_PATTERN = re.compile(
    r"\bdaily (?:\w+ )?(?:limit|quota|cap)|\bdaily|per[ _-]?day|\((?:rpd|tpd)\)|try again tomorrow", re.I
)
# These are Synaps's own words for its daily limits. Its errors have no code, and never quote the request.
SYNAPS_DAILY_LIMIT_PATTERN = re.compile(r"daily spending limit|today's|free-model requests|try again tomorrow", re.I)
SPEND_LIMIT_PATTERN = re.compile(r"spend(?:ing)?[ _-](?:limit|cap)|credit balance is too low|usage limits", re.I)
TOO_LARGE_PATTERN = re.compile(r"request too large", re.I)
MODERATION_PATTERN = re.compile(r"moderation|flagged|content[ _](?:policy|filter)", re.I)
INVALID_KEY_PATTERN = re.compile(r"API_KEY_INVALID|API key not valid|pass a valid API key")
UNKNOWN_MODEL_PATTERN = re.compile(
    r"not a valid model|invalid model|unknown model|model not (?:exist|found)|decommissioned", re.I
)
PROMPT_TOO_LONG_PATTERN = re.compile(
    r"context.?(length|window|size|limit)|(prompt|input|request)(.is)?.too.(long|large)|too.many.(input.)?tokens"
    r"|too.many.messages|input token count|maximum (prompt|model) length|string.above.max.length|^http_413$",
    re.I,
)
MODEL_PATTERN = re.compile(r"\bmodels?\b", re.I)

# These patterns match finish reasons. They are loose, because gateways pass on other vendors' values.
TRUNCATED_PATTERN = re.compile(r"length|max.?(output.?)?tokens|token.?limit|context|truncat|^limit$", re.I)
FILTERED_PATTERN = re.compile(
    r"filter|refus|safety|recitation|prohibit|block|spii|guardrail|moderat|censor|sensitive|policy|toxic|^language$",
    re.I,
)
ABORTED_PATTERN = re.compile(
    r"error|abort|insufficient|cancel|time.?(out|limit)|malformed|fail|pause|overload|capacity|interrupt|incomplete"
    r"|unexpected|repetition|^other$",
    re.I,
)

TRUNCATED = CallFailure(
    FailureKind.ROW_FAILURE, "truncated", "The answer was cut off. Raise max_tokens, or set allow_truncated."
)
INCOMPLETE_STREAM = CallFailure(FailureKind.TRANSIENT, "stream_error", "The stream ended before the answer did.")
EMPTY_ANSWER = CallFailure(FailureKind.TRANSIENT, "empty", "The reply held no text and no tool call.")


def classify_error(
    status: int, error: Json, request_body: bytes = b"", *, has_retry_after: bool, should_retry: str | None
) -> CallFailure:
    """Classify an HTTP error or, if `status` is a success, an error that was found inside the response.

    `error` comes from `unwrap_error`. `should_retry` is the x-should-retry header, which can overrule the status.
    """
    parsed = _ParsedError(error, request_body)
    if 200 <= status < 300:
        status = _infer_status(error.get("code"), parsed.codes)
    code = parsed.display_code or (f"http_{status}" if status else "stream_error")
    kind, stop_reason = _choose_kind(status or 500, parsed, has_retry_after)

    retry_hint = (should_retry or "").lower()
    forbids_retry = retry_hint == "false" and kind in (FailureKind.TRANSIENT, FailureKind.THROTTLE)
    forces_retry = retry_hint == "true" and kind is not FailureKind.THROTTLE and not parsed.stop_reason
    if forbids_retry or forces_retry:
        kind = FailureKind.TRANSIENT
        stop_reason = None

    message = shorten(parsed.message, MAX_MESSAGE_LENGTH) or f"The provider answered {code} and no message."
    row_could_cause_it = status in AMBIGUOUS_STATUSES and UNSUPPORTED_OPERATION_CODE not in parsed.codes
    is_ambiguous = stop_reason is not None and row_could_cause_it
    return CallFailure(kind, code, message, stop_reason, is_ambiguous, forbids_retry)


def set_reply_error(reply: Reply, body: Any, request_body: bytes = b"", should_retry: str | None = None) -> None:
    """Set the reply's failure from an error's parsed body, with any retry delay and request id that the body holds."""
    error = unwrap_error(body)
    if reply.retry_after_s is None:
        delays = map(parse_number, _find_in_details(error, "retryDelay"))
        reply.retry_after_s = next(filter(None, delays), None)
    if reply.request_id is None and isinstance(error.get("request_id"), str):
        reply.request_id = error["request_id"]
    status = reply.http_status or 200
    has_retry_after = reply.retry_after_s is not None
    failure = classify_error(status, error, request_body, has_retry_after=has_retry_after, should_retry=should_retry)
    reply.maybe_billed = bool(reply.text or reply.reasoning or reply.message) or failure.code in BAD_GENERATION_CODES
    if failure.kind is FailureKind.THROTTLE and (reply.maybe_billed or reply.usage):
        # Throttled calls do not count against the limit on attempts, but a call that costs money must.
        failure = structs.replace(failure, kind=FailureKind.TRANSIENT)
    reply.failure = failure


def unwrap_error(body: Any) -> Json:
    """Return an error's fields as one flat object, whichever way the provider has wrapped them."""
    if isinstance(body, list) and body:
        body = body[0]
    if not isinstance(body, dict):
        return {"message": body} if isinstance(body, str) else {}
    inner = body.get("error")
    if isinstance(inner, dict):
        return body | inner
    if isinstance(inner, str):
        field = "code" if CODE_PATTERN.fullmatch(inner) else "title"
        return body | {field: inner}
    if not body.get("message") and (errors := list_errors(body)):
        return body | errors[0]
    return body


def list_errors(body: Json) -> list[Json]:
    """Return the errors under `errors`, which is a bare list at some providers and has one under `data` at others."""
    errors = body.get("errors")
    if isinstance(errors, dict):
        errors = errors.get("data")
    if not isinstance(errors, list):
        return []
    return [error if isinstance(error, dict) else {"message": error} for error in errors]


def classify_answer(finish_reason: str | None, refusal: str | None, has_answer: bool) -> CallFailure | None:
    """Return the failure in a response that arrived intact, or None if its answer is usable."""
    if refusal:
        return CallFailure(FailureKind.ROW_FAILURE, "refused", shorten(refusal, MAX_MESSAGE_LENGTH))
    if failure := classify_finish_reason(finish_reason):
        return failure
    return None if has_answer else EMPTY_ANSWER


@lru_cache(256)
def classify_finish_reason(finish_reason: str | None) -> CallFailure | None:
    """Return the failure that a finish reason reports, or None if the model finished normally."""
    reason = finish_reason or ""
    if FILTERED_PATTERN.search(reason):
        message = f'The provider withheld the answer, with finish_reason "{shorten(reason, 80)}".'
        return CallFailure(FailureKind.ROW_FAILURE, "refused", message)
    if TRUNCATED_PATTERN.search(reason):
        return TRUNCATED
    if ABORTED_PATTERN.search(reason):
        message = f'The provider gave up, with finish_reason "{shorten(reason, 80)}".'
        return CallFailure(FailureKind.TRANSIENT, "stream_error", message)
    return None


def is_truncation(finish_reason: str | None) -> bool:
    """Return whether the finish reason means that the answer reached a token limit."""
    return classify_finish_reason(finish_reason) is TRUNCATED


def is_prompt_too_long(code: str, message: str) -> bool:
    """Return whether a failure says that the prompt does not fit the model. A specific code overrules the message."""
    is_generic = code.startswith("http_") or GENERIC_CODE_PATTERN.search(code.lower())
    return bool(PROMPT_TOO_LONG_PATTERN.search(code) or (is_generic and PROMPT_TOO_LONG_PATTERN.search(message)))


class _Classification(NamedTuple):
    kind: FailureKind
    # Only a job failure has a stop reason.
    stop_reason: str | None = None


class _ParsedError:
    """The codes and the message of an error, collected from the fields where different providers put them."""

    def __init__(self, error: Json, request_body: bytes) -> None:
        code = error.get("code")
        main_codes: list[Any] = [value for value in (code, error.get("type")) if _is_code(value)]
        details = _find_in_details(error, "reason") + _find_in_details(error, "error_code")
        # Users see the error's `code`, or its `type` if it has no code.
        self.display_code: str | None = main_codes[0] if main_codes else None
        self.codes: list[str] = [value.lower() for value in (*main_codes, *filter(_is_code, details))]
        self.has_code = code is not None or bool(self.codes)
        self.stop_reason = next(filter(None, map(STOP_REASON_BY_CODE.get, self.codes)), None)
        self.quota_ids = [str(detail.get("quotaId")) for detail in _iter_details(error)]
        self.message = _build_message(error)
        self._has_specific_code = _is_code(code) and not GENERIC_CODE_PATTERN.search(self.codes[0])
        self._request_body = request_body

    def mentions(self, pattern: re.Pattern[str]) -> bool:
        """Search the codes if the error has a specific code, and otherwise the message.

        A message may quote the request, so a phrase that is also in the request does not count.
        """
        if self._has_specific_code:
            return any(map(pattern.search, self.codes))
        phrases = {phrase.lower().encode() for phrase in pattern.findall(self.message)}
        return any(phrase not in self._request_body.lower() for phrase in phrases)


def _choose_kind(status: int, error: _ParsedError, has_retry_after: bool) -> _Classification:
    if status == 402 and has_retry_after:
        return _Classification(FailureKind.THROTTLE)
    if stop_reason := error.stop_reason or _infer_stop_reason(status, error):
        return _Classification(FailureKind.JOB_FAILURE, stop_reason)
    if status == 429:
        return _Classification(FailureKind.ROW_FAILURE if error.mentions(TOO_LARGE_PATTERN) else FailureKind.THROTTLE)
    if status == 403 and error.mentions(MODERATION_PATTERN):
        return _Classification(FailureKind.ROW_FAILURE)
    if status in STOP_REASON_BY_STATUS or status < 400:
        return _Classification(FailureKind.JOB_FAILURE, STOP_REASON_BY_STATUS.get(status, "endpoint"))
    if status >= 500 or status in TRANSIENT_STATUSES or BAD_GENERATION_CODES.intersection(error.codes):
        return _Classification(FailureKind.TRANSIENT)
    return _Classification(FailureKind.ROW_FAILURE)


def _infer_stop_reason(status: int, error: _ParsedError) -> str | None:
    """Return the reason to stop the job that the error's wording gives, if any."""
    if status == 429 and _is_daily_limit(error):
        return "quota"  # This comes first, because a spending limit for the day ends without a payment.
    if status in (400, 403, 429) and error.mentions(SPEND_LIMIT_PATTERN):
        return "credit"
    if status == 400 and error.mentions(INVALID_KEY_PATTERN):
        return "auth"
    if status == 400 and error.mentions(UNKNOWN_MODEL_PATTERN):
        return "model"
    if status == 404 and MODEL_PATTERN.search(error.message):
        return "model"
    return None


def _is_daily_limit(error: _ParsedError) -> bool:
    if error.mentions(TOO_LARGE_PATTERN):
        return False
    if not error.has_code and SYNAPS_DAILY_LIMIT_PATTERN.search(error.message):
        return True
    return error.mentions(DAILY_LIMIT_PATTERN) or any(map(DAILY_LIMIT_PATTERN.search, error.quota_ids))


def _infer_status(raw_code: object, codes: list[str]) -> int:
    """Return the HTTP status that an error inside a successful response implies, or 0 if it implies none."""
    if re.fullmatch(r"[45][0-9][0-9]", str(raw_code)):
        return int(str(raw_code))
    return next((STATUS_BY_CODE[code] for code in codes if code in STATUS_BY_CODE), 0)


def _is_code(value: object) -> bool:
    """Return whether the value is an informative error code, which "error" is not."""
    return isinstance(value, str) and value != "error" and bool(CODE_PATTERN.fullmatch(value))


def _build_message(error: Json) -> str:
    """Join the error's title, its message, and any message that a gateway passed on from the upstream provider."""
    message = error.get("message") or error.get("detail") or error.get("details")
    metadata = error.get("metadata")
    upstream_message = metadata.get("raw") if isinstance(metadata, dict) else None
    parts = (error.get("title"), message, upstream_message)
    return ": ".join(part if isinstance(part, str) else to_json_text(part) for part in parts if part)


def _iter_details(error: Json) -> Iterator[Json]:
    """Yield the objects under the error's `details`, including those nested under `violations`."""
    details = error.get("details")
    for detail in details if isinstance(details, list) else [details]:
        if isinstance(detail, dict):
            yield detail
            yield from _iter_details({"details": detail.get("violations")})


def _find_in_details(error: Json, field: str) -> list[Any]:
    return [detail[field] for detail in _iter_details(error) if field in detail]
