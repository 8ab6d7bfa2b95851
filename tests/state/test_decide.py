"""`decide` gives the right status, text and next action for histories that are built directly."""

from typing import NamedTuple

import pytest
from msgspec import structs

from bulkgen.records import (
    ANSWER,
    GAVE_UP,
    INVALID,
    PASSED,
    REJECTED,
    SKIPPED,
    TOOL_CALLS,
    AttemptSummary,
    Rules,
    ScannedRow,
    Verdict,
)
from bulkgen.state.decide import decide, find_failed_text
from bulkgen.state.history import RequestLink, RowHistory

RULES = Rules(allow_truncated=False, allow_fallback=False, repairs=2, turns=8)


class Result(NamedTuple):
    """The parts of a decision that these tests compare."""

    status: str
    attempt: int | None = None
    stale: bool = False
    should_send: bool = False


def make_link(request_hash, *attempts, run=1, verdicts=()):
    return RequestLink(ord(request_hash), request_hash, run, "template", list(attempts), list(verdicts))


def make_row(*links, request_hash="a", exclusion="", max_tokens=0, kept_hashes=""):
    scanned = ScannedRow(1, "id", "id", request_hash, exclusion, max_tokens=max_tokens, kept_hashes=kept_hashes)
    row = RowHistory(1, scanned, list(links))
    row.sort_links()
    return row


def answer(attempt):
    return AttemptSummary(attempt, ANSWER)


def evaluate(row, rules=RULES):
    decision = decide(row, rules)
    attempt = decision.content.summary.attempt if decision.content else None
    return Result(decision.status, attempt, decision.stale, decision.should_send)


def test_a_row_with_no_history_is_sent():
    assert evaluate(make_row()) == Result("pending", should_send=True)


def test_the_latest_answer_to_the_current_request_is_the_content():
    row = make_row(make_link("a", answer(1), answer(2), AttemptSummary(3)), make_link("b", answer(4), run=2))
    assert evaluate(row) == Result("ok", attempt=2)


def test_a_changed_row_keeps_its_last_text_until_it_is_answered():
    row = make_row(make_link("b", answer(1)), make_link("c", answer(2), run=2))
    assert evaluate(row) == Result("pending", attempt=2, stale=True, should_send=True)


def test_an_answer_from_a_kept_template_is_not_replaced():
    row = make_row(make_link("b", answer(1)), kept_hashes="b")
    assert evaluate(row) == Result("ok", attempt=1, stale=True)


def test_a_skipped_row_keeps_its_last_text_rather_than_an_older_one():
    row = make_row(make_link("a", answer(1)), make_link("b", answer(2), run=2), exclusion=SKIPPED)
    assert evaluate(row) == Result("skipped", attempt=2, stale=True)


def test_a_row_that_cannot_be_read_fails_and_keeps_its_text():
    row = make_row(make_link("a", answer(1)), request_hash="", exclusion=INVALID)
    assert evaluate(row) == Result("failed", attempt=1, stale=True)


@pytest.mark.parametrize(("is_allowed", "expected"), [(False, Result("failed")), (True, Result("ok", attempt=1))])
@pytest.mark.parametrize("was_disallowed", [0, 1])
def test_the_current_rule_decides_whether_a_truncated_answer_is_used(is_allowed, expected, was_disallowed):
    row = make_row(make_link("a", AttemptSummary(1, ANSWER, truncated=1, disallowed=was_disallowed)))
    assert evaluate(row, structs.replace(RULES, allow_truncated=is_allowed)) == expected


def test_a_truncated_row_is_sent_again_when_max_tokens_is_raised():
    row = make_row(make_link("a", AttemptSummary(1, ANSWER, truncated=1, max_tokens=10)), max_tokens=20)
    assert evaluate(row) == Result("failed", should_send=True)


def test_an_answer_from_a_fallback_model_is_used_only_once_that_is_allowed():
    row = make_row(make_link("a", AttemptSummary(1, ANSWER, used_fallback=1)))
    assert evaluate(row).status == "pending"
    assert evaluate(row, structs.replace(RULES, allow_fallback=True)).status == "ok"


@pytest.mark.parametrize(
    ("fingerprint", "should_send"), [("", True), (RULES.failure_fingerprint("http_400", 0), False), ("other", True)]
)
def test_a_failed_row_is_sent_again_unless_it_failed_under_the_current_rules(fingerprint, should_send):
    gave_up = Verdict(1, GAVE_UP, 1, code="http_400", rules_fingerprint=fingerprint)
    row = make_row(make_link("a", AttemptSummary(1), verdicts=[gave_up]))
    assert evaluate(row) == Result("failed", should_send=should_send)


def test_the_latest_verdict_on_a_text_applies():
    verdicts = [Verdict(2, PASSED, 1), Verdict(2, REJECTED, 2)]
    rejected = make_row(make_link("a", answer(1), answer(2), verdicts=verdicts))
    assert evaluate(rejected) == Result("ok", attempt=1)
    passed_again = make_row(make_link("a", answer(1), answer(2), verdicts=[*verdicts, Verdict(2, PASSED, 3)]))
    assert evaluate(passed_again).attempt == 2


def test_a_text_that_awaits_validation_is_neither_used_nor_paid_for_again():
    decision = decide(make_row(make_link("a", AttemptSummary(1, ANSWER, needs_verdict=1))), RULES)
    assert (decision.status, decision.content, decision.resume_from) == ("pending", None, 1)


def test_a_tool_loop_resumes_from_its_last_turn():
    row = make_row(make_link("a", AttemptSummary(1, TOOL_CALLS), AttemptSummary(2, TOOL_CALLS), AttemptSummary(3)))
    assert decide(row, RULES).resume_from == 2


def test_a_previewed_answer_counts_only_once_a_run_has_wanted_its_request():
    previewed = AttemptSummary(1, ANSWER, preview_run=2)
    assert evaluate(make_row(make_link("a", previewed, run=1))).status == "pending"
    assert evaluate(make_row(make_link("a", previewed, run=3))).status == "ok"


@pytest.mark.parametrize(("review", "status"), [(None, "failed"), ("required", "failed"), ("flagged", "waiting")])
def test_only_flagged_review_makes_a_draft_of_the_last_invalid_text(review, status):
    rules = structs.replace(RULES, review=review)
    fingerprint = rules.failure_fingerprint("invalid_output", 0)
    verdicts = [
        Verdict(1, REJECTED, 1),
        Verdict(2, REJECTED, 1),
        Verdict(2, GAVE_UP, 1, 0, "invalid_output", "", fingerprint),
    ]
    row = make_row(make_link("a", answer(1), answer(2), AttemptSummary(3), verdicts=verdicts))
    decision = decide(row, rules)
    assert evaluate(row, rules) == Result(status)
    assert not decision.is_answered
    assert find_failed_text(row, decision).summary.attempt == 2
    assert (decision.draft is not None) == (review == "flagged")


def test_a_truncated_text_fails_under_flagged_review():
    row = make_row(make_link("a", AttemptSummary(1, ANSWER, truncated=1)))
    assert evaluate(row, structs.replace(RULES, review="flagged")) == Result("failed")
