"""Exports for other programs, and what a reply holds beside its answer."""

import json
import subprocess
import threading

import pytest
from provider import Bytes, Refuse, Say, piece, sse
from workspace import asks, wait_for

TOKENS = [{"token": "Ye", "logprob": -0.5}, {"token": "s", "logprob": -0.1}]


def printed(ws, *flags):
    return [json.loads(line) for line in ws.cli("export", "job.toml", "-", *flags).stdout.splitlines()]


def whole(*choices):
    return Bytes([json.dumps({"choices": choices}).encode()], "application/json")


def choice(text, **more):
    return {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"} | more


def test_batch_results_and_conversations(ws, provider):
    provider.script = lambda seen: Refuse(400, "bad_request") if seen.prompt == "topic 1" else None
    ws.job(asks(3), system="Be brief.", limits={"concurrency": 1})
    ws.run(limit=2)
    good, bad = printed(ws, "--format", "openai-batch")
    assert (good["custom_id"], good["response"]["body"]["choices"][0]["message"]["content"]) == ("q0", "About topic 0")
    assert (bad["custom_id"], bad["response"]["status_code"]) == ("q1", 400)
    ((conversation,),) = (line.values() for line in printed(ws, "--format", "messages"))
    assert [each["content"] for each in conversation] == ["Be brief.", "topic 0", "About topic 0"]


def test_a_stale_text_is_not_paired_with_a_request_that_it_does_not_answer(ws):
    ws.job(asks(2))
    ws.run()
    ws.run(system="New.", limit=1)
    assert [line["messages"][1]["content"] for line in printed(ws, "--format", "messages")] == ["topic 0"]


def test_standard_output_ends_quietly_when_its_reader_does(ws):
    ws.job([row | {"filler": "x" * 50_000} for row in asks(20)])
    ws.run()
    process = ws.start("export", "job.toml", "-")
    done = subprocess.run(["head", "-n1"], stdin=process.stdout, capture_output=True, check=True)
    process.stdout.close()
    assert (json.loads(done.stdout)["id"], process.stderr.read(), process.wait()) == ("q0", "", 0)
    ws.processes.clear()


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_are_kept(ws, provider, stream, maybe_lose_journal):
    chunks = [{"choices": [{"delta": {"content": each["token"]}, "logprobs": {"content": [each]}}]} for each in TOKENS]
    streamed = Bytes([*map(sse, chunks), sse(piece("stop")), b"data: [DONE]\n\n"])
    provider.script = lambda seen: streamed if stream else whole(choice("Yes", logprobs={"content": TOKENS}))
    ws.job(asks(1), provider="openai", stream=stream, params={"logprobs": True})
    ws.run()
    maybe_lose_journal()
    ws.input(asks(2))
    assert ws.run().requests == 1
    assert list(map(json.loads, ws.column("token_logprobs"))) == [TOKENS, TOKENS]


@pytest.mark.parametrize("place", ["job", "row"])
def test_every_choice_is_kept_with_a_pointer_to_samples(ws, provider, place):
    provider.script = lambda seen: whole(choice("One", index=0), choice("Two", index=1))
    line = {"custom_id": "q0", "body": {"messages": [{"role": "user", "content": "Hi"}], "n": 2}}
    ws.job([line] if place == "row" else asks(1), params={"n": 2} if place == "job" else None)
    ws.run()
    assert "samples" in ws.warnings and ws.column("content") == ["One"]
    assert "Two" in ws.cli("show", "job.toml", "q0", "--json").stdout


def test_a_local_output_can_be_read_during_a_run(ws, provider):
    gate = threading.Event()
    provider.script = lambda seen: Say(gate=gate if seen.prompt == "topic 1" else None)
    ws.job(asks(2), limits={"publish_every": 0.2})
    process = ws.start("run", "job.toml")
    wait_for(lambda: (ws.folder / "out.parquet").exists() and ws.column("status") == ["ok", "pending"])
    gate.set()
    assert (process.wait(), ws.column("status")) == (0, ["ok", "ok"])
