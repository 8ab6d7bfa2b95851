"""What the output's private column holds, and what that preserves when the journal is lost."""

import json
import time

import pytest
from provider import MockAnswer, MockError, make_tool_call
from stored import start_provider, unpack_scenario
from workspace import prompt_rows

from bulkgen.plan.earlier_rows import list_earlier_rows

COUNTING_TOOL = """
from pathlib import Path

def stock() -> int:
    "Count the items in stock."
    with Path(__file__).with_name("calls.txt").open("a") as file:
        file.write("x")
    return 3
"""


def test_an_ordinary_row_stores_no_records_even_after_a_repair(ws, provider):
    provider.script = lambda request: MockAnswer("Calm" if len(request.messages) > 1 else "Loud")
    ws.job(prompt_rows(1), checks={"forbid": ["loud"]})
    ws.run()
    assert ws.columns("content", "attempts") == [("Calm", 2)]
    assert list(json.loads(ws.column("bulkgen_state")[0])) == ["hash", "template"]


def test_a_text_in_a_public_column_is_not_repeated(ws, provider):
    provider.script = lambda request: MockAnswer(f"Written about {request.prompt}")
    ws.job(prompt_rows(3), review="required")
    ws.run()
    ws.decide(q0="approve", q1={"content": "Written by hand"})
    assert all(content or draft for content, draft in ws.columns("content", "draft"))
    assert "Written" not in "".join(ws.column("bulkgen_state"))


@pytest.mark.usefixtures("numbered")
def test_an_undone_text_is_not_kept(ws):
    ws.job(prompt_rows(1))
    ws.run()
    ws.retry(ids=["q0"])
    ws.undo()
    assert ws.column("content") == ["topic 0 #1"]
    assert "#2" not in ws.column("bulkgen_state")[0]


@pytest.mark.usefixtures("numbered")
@pytest.mark.parametrize("cause", ["undo", "rule"])
def test_a_journal_that_missed_a_withdrawal_does_not_bring_the_text_back(ws, cause):
    ws.job(prompt_rows(2))
    ws.run()
    journal = ws.folder / "out.parquet.journal"
    backup = journal.read_bytes()
    if cause == "undo":
        ws.undo()
    else:
        ws.job(checks={"forbid": ["topic"]}, limits={"repairs": 1})
        ws.run()
    journal.write_bytes(backup)
    assert ws.status().ok == 0
    assert (ws.run().requests, ws.column("content")) == (0, [None, None])


@pytest.mark.usefixtures("numbered")
def test_an_edit_reaches_rows_that_share_an_answer_but_had_different_ones_before(ws):
    ws.job([{"id": "a", "prompt": "fern"}, {"id": "b", "prompt": "moss"}], dedupe=True, review="optional")
    ws.run()
    ws.decide(b="approve")
    ws.input([{"id": "a", "prompt": "fern"}, {"id": "b", "prompt": "fern"}])
    ws.run()
    ws.lose_journal()
    ws.decide(a={"content": "By hand"})
    assert ws.columns("content", "shared_with") == [("By hand", None), ("By hand", "a")]


@pytest.mark.parametrize("decision", ["approve", {"content": "By hand"}])
def test_a_journal_that_missed_a_rejection_does_not_bring_back_the_approved_text(ws, decision):
    ws.job(prompt_rows(1), review="required")
    ws.run()
    ws.decide(q0=decision)
    journal = ws.folder / "out.parquet.journal"
    backup = journal.read_bytes()
    ws.decide(q0="reject")
    journal.write_bytes(backup)
    ws.run()
    assert ws.columns("status", "content") == [("waiting", None)]


def test_a_failed_text_passes_a_relaxed_rule_at_no_cost(ws, provider):
    provider.script = lambda request: MockAnswer("Rather long")
    ws.job(prompt_rows(1), checks={"max_length": 5}, limits={"repairs": 0})
    assert ws.run().failed == 1
    ws.lose_journal()
    ws.job(checks={"max_length": 50})
    assert (ws.run().requests, ws.column("content")) == (0, ["Rather long"])


def test_a_conversation_continues_without_calling_its_tools_again(ws, provider):
    tool_call = MockAnswer(tool_calls=[make_tool_call("c", "stock", "{}")])
    provider.script = lambda request: tool_call if len(request.messages) == 1 else MockError(500)
    ws.write("tools.py", COUNTING_TOOL)
    ws.job(prompt_rows(1), tools=["tools.py:stock"], limits={"attempts": 1})
    ws.run()
    ws.lose_journal()
    provider.script = lambda request: MockAnswer(f"In stock: {request.messages[-1]['content']}")
    assert (ws.run().requests, ws.column("content")) == (1, ["In stock: 3"])
    assert (ws.folder / "calls.txt").read_text() == "x"


@pytest.mark.parametrize("scenario", ["shop", "history", "requests", "endpoints"])
def test_the_column_of_format_2_can_be_rebuilt_for_prompts_that_printed_it(ws, monkeypatch, scenario):
    ws.provider = start_provider(scenario)
    recorded = unpack_scenario(ws, "2", scenario)
    shift_s = recorded["made_at"] + 60 - time.time()
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + shift_s)
    old_states = ws.column("bulkgen_state")
    (ws.folder / "out.parquet").unlink()
    ws.run(**recorded["options"])
    ws.provider.stop()
    for row, old_state in zip(ws.rows(), old_states, strict=True):
        if row["content"]:
            assert old_state in [earlier["bulkgen_state"] for earlier in list_earlier_rows(row)]
