"""The function that gives a row's action and what it shows, on facts written by hand."""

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
from bulkgen.state.decide import decide
from bulkgen.state.history import RequestLink, RowHistory

RULES = Rules(allow_truncated=False, allow_fallback=False, repairs=2, turns=8)


def link(name, *outcomes, run=1, verdicts=()):
    return RequestLink(ord(name), name, run, "recipe", list(outcomes), list(verdicts))


def row(*links, request="a", **entry):
    facts = RowHistory(1, ScannedRow(1, "id", "id", request, **entry), list(links))
    facts.sort_links()
    return facts


def answer(attempt, **flags):
    return AttemptSummary(attempt, ANSWER, **flags)


def gave_up(attempt, code, rules=""):
    return Verdict(attempt, GAVE_UP, 1, code=code, rules=rules)


def shown(facts, rules=RULES):
    decision = decide(facts, rules)
    return decision.status, decision.content and decision.content.summary.attempt, decision.stale, decision.send


def test_a_row_with_no_history_is_sent():
    assert shown(row()) == ("pending", None, False, True)


def test_the_latest_answer_to_its_own_request_is_shown():
    assert shown(row(link("a", answer(1), answer(2), AttemptSummary(3)), link("b", answer(4), run=2))) == (
        "ok",
        2,
        False,
        False,
    )


def test_a_changed_row_keeps_its_last_text_until_it_is_answered():
    assert shown(row(link("b", answer(1)), link("c", answer(2), run=2))) == ("pending", 2, True, True)


def test_a_kept_job_s_answer_stays():
    assert shown(row(link("b", answer(1)), kept_hashes="b")) == ("ok", 1, True, False)


def test_a_skipped_row_keeps_what_it_showed_and_not_older_text():
    facts = row(link("a", answer(1)), link("b", answer(2), run=2), set_aside=SKIPPED)
    assert shown(facts) == ("skipped", 2, True, False)


def test_a_row_that_cannot_be_read_fails_with_its_text_kept():
    assert shown(row(link("a", answer(1)), request="", set_aside=INVALID)) == ("failed", 1, True, False)


@pytest.mark.parametrize(
    "allowed, expected", [(False, ("failed", None, False, False)), (True, ("ok", 1, False, False))]
)
@pytest.mark.parametrize("was_disallowed", [0, 1])
def test_a_cut_off_answer_is_judged_by_today_s_rule(allowed, expected, was_disallowed):
    facts = row(link("a", answer(1, cut_off=1, disallowed=was_disallowed)))
    assert shown(facts, structs.replace(RULES, allow_truncated=allowed)) == expected


def test_a_cut_off_row_is_sent_again_with_more_tokens():
    assert shown(row(link("a", answer(1, cut_off=1, max_tokens=10)), max_tokens=20)) == ("failed", None, False, True)


def test_a_substituted_model_s_answer_waits_for_consent():
    facts = row(link("a", answer(1, substituted=1)))
    assert shown(facts)[0] == "pending" and shown(facts, structs.replace(RULES, allow_fallback=True))[0] == "ok"


@pytest.mark.parametrize("rules, is_sent", [("", True), (RULES.behind("http_400", 0), False), ("other", True)])
def test_a_failure_stands_only_by_the_rules_that_gave_it(rules, is_sent):
    facts = row(link("a", AttemptSummary(1), verdicts=[gave_up(1, "http_400", rules)]))
    assert shown(facts) == ("failed", None, False, is_sent)


def test_the_latest_verdict_on_a_text_counts():
    verdicts = [Verdict(2, PASSED, 1), Verdict(2, REJECTED, 2)]
    assert shown(row(link("a", answer(1), answer(2), verdicts=verdicts))) == ("ok", 1, False, False)
    assert shown(row(link("a", answer(1), answer(2), verdicts=[*verdicts, Verdict(2, PASSED, 3)])))[1] == 2


def test_a_text_that_awaits_its_check_is_not_shown_and_not_bought_again():
    decision = decide(row(link("a", answer(1, needs_verdict=1))), RULES)
    assert (decision.status, decision.content, decision.resume) == ("pending", None, 1)


def test_a_tool_loop_goes_on_from_its_last_turn():
    assert (
        decide(
            row(link("a", AttemptSummary(1, TOOL_CALLS), AttemptSummary(2, TOOL_CALLS), AttemptSummary(3))), RULES
        ).resume
        == 2
    )


def test_a_preview_counts_only_once_a_run_has_wanted_its_request():
    assert shown(row(link("a", answer(1, preview_run=2), run=1)))[0] == "pending"
    assert shown(row(link("a", answer(1, preview_run=2), run=3)))[0] == "ok"
