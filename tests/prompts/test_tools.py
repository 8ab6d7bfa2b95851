"""Tests for Python functions that a model calls as tools."""

import json

import pytest
from provider import MockAnswer, make_tool_call
from workspace import prompt_rows, wait_for

TOOLS_SOURCE = '''
import asyncio, sys, time
from pathlib import Path
from typing import Literal

HERE = Path(__file__).parent

def stock(sku: str, town: Literal["leeds", "bristol"] = "leeds") -> dict:
    """Count units."""
    print("noise")
    with (HERE / "calls.log").open("a") as log:
        log.write(sku + " ")
    if sku == "exit":
        sys.exit("gone")
    while sku == "wait" and not (HERE / "go").exists():
        time.sleep(0.01)
    return {town: 3}

async def hang() -> str:
    await asyncio.to_thread(time.sleep, 3600)
'''
STOCK_TOOL = ["tools.py:stock"]


def stock_call(sku, call_id="c"):
    return make_tool_call(call_id, "stock", json.dumps({"sku": sku}))


@pytest.mark.parametrize("stream", [True, False])
def test_every_tool_call_in_a_turn_gets_a_result(ws, provider, stream):
    invalid_calls = [
        make_tool_call("b", "stock", '{"sku":'),
        make_tool_call("c", "stok", "{}"),
        make_tool_call("d", "stock", '{"sku":"x","town":"york"}'),
    ]
    calls = [stock_call("A", "a"), *invalid_calls, stock_call("exit", "e")]
    provider.script = lambda request: MockAnswer(tool_calls=calls) if request.occurrence == 1 else MockAnswer("Three.")
    ws.write("tools.py", TOOLS_SOURCE)
    ws.job(prompt_rows(1), tools=STOCK_TOOL, stream=stream)
    assert ws.json("run", "job.toml")["requests"] == 2
    first, second = provider.requests
    assert first.body["tools"][0]["function"]["parameters"]["required"] == ["sku"]
    corrected_calls = [calls[0], make_tool_call("b", "stock", "{}"), *calls[2:]]
    assert second.messages[1] == {"role": "assistant", "content": "", "tool_calls": corrected_calls}
    results = [json.loads(message["content"]) for message in second.messages[2:]]
    assert results[0] == {"leeds": 3}
    for result, expected in zip(results[1:], ["invalid", '"stock"', "york", "gone"], strict=True):
        assert expected in result["error"]
    output = ws.cli("show", "job.toml", "q0").stdout
    assert all(part in output for part in ("topic 0", "calls stock", '{"leeds":3}', "Three.", "req-1", "req-2"))


def test_a_blocked_tool_does_not_stall_other_rows_and_finished_calls_survive_a_kill(ws, provider):
    calls = [stock_call("quick", "a"), stock_call("wait", "b")]
    provider.script = lambda request: (
        MockAnswer(tool_calls=calls) if (request.prompt, request.occurrence) == ("topic 0", 1) else None
    )
    ws.write("tools.py", TOOLS_SOURCE)
    ws.job(prompt_rows(10), tools=STOCK_TOOL, limits={"concurrency": 1})
    process = ws.start("run", "job.toml")
    wait_for(lambda: len(provider.requests) == 10 and ws.json("status", "job.toml")["ok"] == 9)
    process.kill()
    process.wait()
    ws.write("go", "")
    assert ws.run().requests == 1
    assert sorted((ws.folder / "calls.log").read_text().split()) == ["quick", "wait", "wait"]


def test_a_tool_that_hangs_times_out_and_lets_the_process_exit(ws, provider):
    provider.script = lambda request: (
        MockAnswer(tool_calls=[make_tool_call("a", "hang", "")]) if request.occurrence == 1 else None
    )
    ws.write("tools.py", TOOLS_SOURCE)
    ws.job(prompt_rows(1), tools=["tools.py:hang"], limits={"tool_timeout": 0.3})
    ws.cli("run", "job.toml")
    assert "timed out" in provider.requests[1].messages[-1]["content"]


def test_raising_the_turn_limit_continues_from_the_last_turn(ws, provider):
    provider.script = lambda request: MockAnswer(tool_calls=[stock_call("A")]) if request.occurrence < 4 else None
    ws.write("tools.py", TOOLS_SOURCE)
    ws.job(prompt_rows(1), tools=STOCK_TOOL)
    assert ws.run(turns=2).errors == {"too_many_turns": 1}
    assert ws.run(turns=2).requests == 0
    assert ws.run(turns=4).ok == 1 and [len(request.messages) for request in provider.requests] == [1, 3, 5, 7]


def test_a_cancelled_tool_is_reported_to_the_model(ws, provider):
    ws.write("tools.py", "import asyncio\nasync def look() -> str:\n    raise asyncio.CancelledError\n")
    provider.script = lambda request: (
        MockAnswer(tool_calls=[make_tool_call("c", "look", "{}")]) if request.occurrence == 1 else None
    )
    ws.job(prompt_rows(1), tools=["tools.py:look"])
    assert ws.run().ok == 1 and "CancelledError" in provider.requests[1].messages[-1]["content"]
