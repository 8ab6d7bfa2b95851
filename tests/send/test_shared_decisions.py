"""Tests that an editor's decision reaches equal rows alike, whether they share an answer or hold copies of it."""

import pytest
from provider import MockAnswer

EXPERT = "Expert"
REJECT = {"decision": "reject", "note": "Dull."}


@pytest.fixture(params=["shared", "escalated"])
def write_job(request, ws):
    """Return a function that writes a job of equal rows. The model whose answers are used numbers them."""
    escalate = {"model": EXPERT, "when": "row.price > 5"} if request.param == "escalated" else None
    answers = iter(range(1, 10))

    def reply(sent):
        is_used = escalate is None or sent.body["model"] == EXPERT
        return MockAnswer(f"take {next(answers)}" if is_used else "first")

    def write(ids, **keys):
        rows = [{"id": row_id, "name": "fern", "price": 9} for row_id in ids]
        ws.job(rows, prompt="{{ name }}", dedupe=True, escalate=escalate, on_change="redo", **keys)

    ws.provider.script = reply
    return write


def test_a_rejection_withdraws_the_text_from_all_rows_and_buys_one_replacement(ws, write_job, maybe_lose_journal):
    write_job("abc")
    ws.run()
    maybe_lose_journal()
    assert [line["id"] for line in ws.review()] == ["a"]
    assert ws.decide(a=REJECT).rejected == 1
    assert ws.column("content") == [None] * 3
    maybe_lose_journal()
    assert (ws.run().requests, ws.column("content")) == (1, ["take 2"] * 3)
    assert "Dull." in str(ws.provider.requests[-1].messages)


@pytest.mark.parametrize("is_replaced_first", [False, True])
@pytest.mark.parametrize("is_edited", [False, True])
def test_new_rows_get_the_replacement_of_a_rejected_text(
    ws, write_job, maybe_lose_journal, is_replaced_first, is_edited
):
    write_job("bc")
    first_run = ws.run()
    if is_edited:
        ws.decide(b={"content": "Edited"})
        assert ws.column("content") == ["Edited"] * 2
        maybe_lose_journal()
    ws.decide(b=REJECT)
    if is_replaced_first:
        ws.run()
    maybe_lose_journal()
    write_job("abcd")
    ws.run()
    assert (ws.column("content"), len(ws.provider.requests)) == (["take 2"] * 4, first_run.requests + 1)


def test_a_row_that_was_away_does_not_bring_a_rejected_text_back(ws, write_job):
    write_job("ab")
    ws.run()
    write_job("a")
    ws.run()
    ws.decide(a=REJECT)
    ws.run()
    write_job("abc")
    assert (ws.run().requests, ws.column("content")) == (0, ["take 2"] * 3)


def test_a_row_beyond_the_limit_gets_the_replacement_later(ws, write_job, maybe_lose_journal):
    write_job("ab")
    first_run = ws.run()
    ws.decide(a=REJECT)
    ws.run(limit=1)
    maybe_lose_journal()
    ws.run()
    assert (ws.column("content"), len(ws.provider.requests)) == (["take 2"] * 2, first_run.requests + 1)


@pytest.mark.parametrize("decision, content", [("approve", "take 1"), ({"content": "Edited"}, "Edited")])
def test_an_approval_or_an_edit_reaches_all_rows_and_new_ones(ws, write_job, maybe_lose_journal, decision, content):
    write_job("ab", review="required")
    ws.run()
    ws.decide(a=decision)
    assert ws.column("content") == [content] * 2
    maybe_lose_journal()
    write_job("abc", review="required")
    assert (ws.run().requests, ws.column("content")) == (0, [content] * 3)


def test_a_failed_text_has_one_line(ws, write_job, maybe_lose_journal):
    write_job("ab", review="flagged", checks={"numbers": True}, limits={"repairs": 0})
    ws.run()
    maybe_lose_journal()
    assert len(ws.review()) == 1
    ws.decide(a="approve")
    assert ws.column("content") == ["take 1"] * 2


def test_a_new_row_tests_the_edit_for_itself(ws, write_job):
    ws.write(
        "rules.py", "def check(row, answer):\n    return 'No.' if (row['id'], answer) == ('b', 'Edited') else None\n"
    )
    write_job("a", review="optional", check="rules.py:check")
    ws.run()
    ws.decide(a={"content": "Edited"})
    write_job("ab", review="optional", check="rules.py:check")
    assert (ws.run().requests, ws.column("status")) == (0, ["ok", "waiting"])
