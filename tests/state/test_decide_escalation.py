"""`decide` says which of two models has a row, from the row's history alone."""

import pytest
from msgspec import structs

from bulkgen.records import (
    ANSWER,
    EDITOR_REJECTED,
    ESCALATED,
    GAVE_UP,
    PASSED,
    REJECTED,
    UNDONE,
    AttemptSummary,
    Rules,
    ScannedRow,
    Verdict,
)
from bulkgen.state.decide import decide
from bulkgen.state.history import RequestLink, RowHistory

ONE_MODEL = Rules(allow_truncated=False, allow_fallback=False, repairs=1, turns=4)
TWO_MODELS = structs.replace(ONE_MODEL, escalation="large")


def make_row(attempts, verdicts):
    return RowHistory(1, ScannedRow(1, "a", "a", "hash"), [RequestLink(1, "hash", 1, "", attempts, verdicts)])


def answer(number, *, escalated=0):
    return AttemptSummary(number, ANSWER, needs_verdict=1, escalated=escalated)


def gave_up(number, code, message="", *, is_escalated=False):
    fingerprint = TWO_MODELS.failure_fingerprint(code, 0, is_escalated=is_escalated)
    return Verdict(number, GAVE_UP, 1, code=code, message=message, rules_fingerprint=fingerprint)


@pytest.mark.parametrize(
    "code, message, escalates",
    [
        ("refused", "", True),
        ("too_many_turns", "", True),
        ("context_length_exceeded", "", True),
        ("exceed_context_size_error", "", True),
        ("http_413", "", True),
        ("invalid_request_error", "prompt is too long: 210000 tokens > 200000 maximum", True),
        ("BadRequestError", "This model's maximum context length is 4096 tokens.", True),
        ("http_400", "The input token count (9) exceeds the maximum number of tokens allowed (8).", True),
        ("invalid_request_error", "temperature must be at most 2", False),
        ("invalid_image", "The file 'context window.png' is not an image.", False),
    ],
)
def test_only_some_failures_go_to_the_second_model(code, message, escalates):
    row = make_row([AttemptSummary(1)], [gave_up(1, code, message)])
    decision = decide(row, TWO_MODELS)
    assert (decision.is_escalated, decision.should_send) == (escalates, escalates)
    assert decision.status == ("pending" if escalates else "failed")
    assert decide(row, ONE_MODEL).failure.code == code


def test_the_first_model_tries_again_if_the_rules_that_it_failed_have_changed():
    row = make_row([answer(1)], [Verdict(1, REJECTED, 1), gave_up(1, "invalid_output")])
    decision = decide(row, structs.replace(TWO_MODELS, repairs=3))
    assert (decision.is_escalated, decision.resume_from) == (False, 1)


def test_the_second_model_continues_only_its_own_conversation():
    verdicts = [Verdict(1, REJECTED, 1), gave_up(1, "invalid_output")]
    interrupted = make_row([answer(1), AttemptSummary(2, escalated=1)], verdicts)
    answered = make_row([answer(1), answer(2, escalated=1)], [*verdicts, Verdict(2, REJECTED, 1)])
    decisions = [decide(row, TWO_MODELS) for row in (interrupted, answered)]
    assert [(each.is_escalated, each.resume_from, each.status) for each in decisions] == [
        (True, 0, "pending"),
        (True, 2, "pending"),
    ]
    assert not decide(interrupted, ONE_MODEL).should_send


@pytest.mark.parametrize("escalation, should_send", [("large", False), ("", False), ("larger", True)])
def test_a_failure_of_the_second_model_stands_until_there_is_another(escalation, should_send):
    attempts = [AttemptSummary(1), AttemptSummary(2, escalated=1)]
    row = make_row(attempts, [gave_up(1, "context_length_exceeded"), gave_up(2, "refused", is_escalated=True)])
    decision = decide(row, structs.replace(ONE_MODEL, escalation=escalation))
    assert (decision.failure.code, decision.should_send) == ("refused", should_send)


@pytest.mark.parametrize("withdrawal, is_escalated", [(EDITOR_REJECTED, True), (UNDONE, False)])
def test_a_rejected_text_goes_back_to_its_model_and_an_undone_one_to_the_first(withdrawal, is_escalated):
    verdicts = [Verdict(1, ESCALATED, 0), Verdict(2, PASSED, 0), Verdict(2, withdrawal, 0)]
    decision = decide(make_row([answer(1), answer(2, escalated=1)], verdicts), TWO_MODELS)
    assert (decision.content, decision.should_send, decision.is_escalated) == (None, True, is_escalated)
