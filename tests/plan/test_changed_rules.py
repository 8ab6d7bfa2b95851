"""Tests which rows a change of the checks, the judge or `review` sends again, and what the guard says about it."""

import pytest
from judges import WriterAndJudge, judge_table
from provider import MockError
from workspace import product_rows

from bulkgen.validation.rules import RULES, Finding


@pytest.fixture
def models(provider):
    return WriterAndJudge(provider)


def write_job(ws, rows=2, **keys):
    ws.job(product_rows(rows), **{"id": "sku", "prompt": "{{ name }}"} | keys)


def test_another_judge_gives_new_repairs_only_to_rows_that_a_judge_has_failed(ws, models, maybe_lose_journal):
    keys = {"checks": {"forbid": ["plant 0"]}, "limits": {"repairs": 1}}
    write_job(ws, 1, **keys)
    ws.run()
    maybe_lose_journal()
    write_job(ws, 2, judge=judge_table("plant"), **keys)
    assert ws.run().failed == 2 and models.counts == (4, 2)
    maybe_lose_journal()
    write_job(ws, 2, judge=judge_table("#2"), **keys)
    ws.run()
    assert ws.column("content")[0] is None and models.written[4:] == ["plant 1 #3"]
    write_job(ws, 2, **keys)
    assert ws.run().requests == 0


@pytest.mark.parametrize("had_draft", [False, True])
def test_review_cannot_be_removed_while_a_draft_waits_for_its_verdict(ws, models, had_draft, maybe_lose_journal):
    write_job(ws, review="required")
    if had_draft:
        ws.run()
    models.judge = lambda request: MockError(400)
    write_job(ws, review="required", judge=judge_table())
    ws.run()
    maybe_lose_journal()
    write_job(ws, judge=judge_table())
    assert "2 drafts would be published" in ws.refusal()


def test_a_published_text_that_waits_for_its_verdict_is_no_draft(ws, models):
    write_job(ws)
    ws.run()
    models.judge = lambda request: MockError(400)
    write_job(ws, review="required", judge=judge_table())
    ws.run()
    write_job(ws)
    assert ws.run().ok == 2


def test_review_cannot_be_removed_while_a_pending_row_has_an_older_draft(ws):
    write_job(ws, review="required")
    ws.run()
    write_job(ws, review="required", prompt="New {{ name }}")
    ws.run(limit=0)
    write_job(ws, prompt="New {{ name }}")
    assert "2 drafts would be published" in ws.refusal(limit=0)


@pytest.mark.parametrize(
    ("prompt", "word", "helps"),
    [("{{ name }}", "plant", False), ("{{ terms[0].word }}", "fern", True), ("{{ terms[0].word }}", "about", False)],
)
def test_the_guard_suggests_keep_only_if_it_helps(ws, monkeypatch, prompt, word, helps):
    monkeypatch.setattr("bulkgen.plan.guard.ALWAYS_ALLOWED_CHANGES", 1)
    ws.write("terms.csv", "word,banned\nrose,weed\n")
    write_job(ws, 3, prompt=prompt, data={"terms": "terms.csv"}, checks={"forbid": ["{{ terms[0].banned }}"]})
    ws.run()
    ws.write("terms.csv", f"word,banned\ntulip,{word}\n")
    refusal = ws.refusal()
    assert "terms.csv changed" in refusal and ("keep" in refusal) is helps
    assert ws.run(on_change="keep").requests == 0 if helps else ws.refusal(on_change="keep")


def test_a_reworded_message_resends_no_failed_row_but_a_changed_column_does(ws, monkeypatch, maybe_lose_journal):
    write_job(ws, 1, checks={"require": ["{{ notes }}"]}, limits={"repairs": 1})
    assert ws.run().failed == 1
    maybe_lose_journal()
    check = RULES["require"].check
    reworded = [Finding("It lacks a word.", advice="Add it.")]
    with monkeypatch.context() as patch:
        patch.setattr(RULES["require"], "check", lambda rule, text: check(rule, text) and reworded)
        patch.setattr("bulkgen.plan.fingerprint._hash_program", lambda: "a later release")
        assert ws.run().requests == 0
    maybe_lose_journal()
    ws.input(product_rows(1, notes="tender"))
    assert ws.run().requests == 1
