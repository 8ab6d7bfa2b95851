"""The classification of providers' errors, and the detection of a fallback to another model."""

import pytest

from bulkgen.providers.errors import classify_error, set_reply_error, unwrap_error
from bulkgen.providers.model_names import is_fallback
from bulkgen.providers.profiles import PROFILES
from bulkgen.providers.reply import FailureKind, Reply

QUOTA_ERROR = {"code": 429, "message": "You exceeded your current quota", "details": [{"quotaId": "RequestsPerMinute"}]}


@pytest.mark.parametrize(
    "status, body, expected",
    [
        (429, [{"error": QUOTA_ERROR}], "throttle http_429"),
        (429, [{"error": QUOTA_ERROR | {"details": [{"quotaId": "RequestsPerDay"}]}}], "quota http_429"),
        (
            429,
            {"error": {"code": "rate_limit_exceeded", "message": "Request too large"}},
            "row_failure rate_limit_exceeded",
        ),
        (429, {"error": {"code": "insufficient_quota"}}, "credit insufficient_quota"),
        (400, {"error": {"code": 400, "details": [{"reason": "API_KEY_INVALID"}]}}, "auth http_400"),
        (400, {"error": {"message": "Your credit balance is too low"}}, "credit http_400"),
        (400, {"error": "too_many_messages", "detail": "500"}, "row_failure too_many_messages"),
        (403, {"error": {"code": 403, "message": "Input was flagged by moderation"}}, "row_failure http_403"),
        (403, {"error": {"code": "model_not_in_plan"}}, "model model_not_in_plan"),
        (403, "<html>", "auth http_403"),
        (404, "", "endpoint http_404"),
        (422, {"object": "error", "message": {"detail": []}}, "row_failure http_422"),
        (498, None, "transient http_498"),
        (501, {}, "endpoint http_501"),
        (200, {"error": {"code": 429}}, "throttle http_429"),
        (200, {"error": "Something broke."}, "transient stream_error"),
    ],
)
def test_errors_are_classified_by_code_then_status_then_wording(status, body, expected):
    failure = classify_error(status, unwrap_error(body), has_retry_after=False, should_retry=None)
    assert f"{failure.stop_reason or failure.kind.value} {failure.code}" == expected


def test_headers_can_overrule_the_status():
    assert classify_error(402, {}, has_retry_after=True, should_retry=None).kind is FailureKind.THROTTLE
    assert classify_error(400, {}, has_retry_after=False, should_retry="true").kind is FailureKind.TRANSIENT
    failure = classify_error(500, {}, has_retry_after=False, should_retry="false")
    assert failure.kind is FailureKind.TRANSIENT
    assert failure.forbids_retry is True


@pytest.mark.parametrize(
    "status, error, request_body, expected",
    [
        (400, {"message": "You have reached your API usage limits."}, "", "credit"),
        (400, {"message": "Invalid input: my spending limit"}, "What is my Spending limit?", "row_failure"),
        (400, {"code": "string_too_long", "message": "… spend limit …"}, "", "row_failure"),
        (403, {"message": "Flagged.", "metadata": {"flagged_input": "spending limit"}}, "", "row_failure"),
        (429, {"code": "rate_limit_exceeded", "message": "Too many: daily care"}, "Describe daily care", "throttle"),
        (429, {"code": "rate_limit_exceeded", "message": "Limit on tokens per day (TPD)"}, "", "quota"),
        (429, {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}, "", "credit"),
        (400, {"code": "model_decommissioned"}, "", "model"),
        (400, {"code": 400, "message": "x is not a valid model ID"}, "", "model"),
        (404, {"message": "model 'x' is unknown here"}, "", "model"),
        (400, {"code": "tool_use_failed"}, "", "transient"),
    ],
)
def test_wording_counts_unless_the_code_is_specific_or_it_quotes_the_request(status, error, request_body, expected):
    reply = Reply(http_status=status)
    set_reply_error(reply, {"error": error}, request_body.encode())
    assert (reply.failure.stop_reason or reply.failure.kind.value) == expected


def test_an_error_keeps_its_details_and_its_retry_delay():
    reply = Reply(http_status=400)
    set_reply_error(reply, {"error": {"message": "Upstream", "metadata": {"raw": "too hot"}}})
    assert reply.failure.message == "Upstream: too hot"
    reply = Reply(http_status=400)
    set_reply_error(reply, {"error": "Bad request", "detail": "no role"})
    assert reply.failure.message == "Bad request: no role"
    reply = Reply(http_status=429)
    set_reply_error(reply, [{"error": {"details": [{"retryDelay": "3.5s"}]}}])
    assert reply.retry_after_s == 3.5


@pytest.mark.parametrize(
    "served, is_another_model",
    [("amara-s2.1", False), ("syntic/AMARA_S2-1-2026-06-01", False), ("Amara S21", True), ("Amara S2.1 Mini", True)],
)
def test_another_spelling_of_the_model_is_not_a_fallback(served, is_another_model):
    assert is_fallback(PROFILES["syntic"], "Amara S2.1", Reply(model=served)) == is_another_model
