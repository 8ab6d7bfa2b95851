"""Tests the export formats for other programs, and the data that is kept besides an answer's text."""

import json
import subprocess
import threading

import pytest
from provider import MockAnswer, MockError, RawResponse, make_chunk, sse
from workspace import prompt_rows, wait_for

LOGPROBS = [{"token": "Ye", "logprob": -0.5}, {"token": "s", "logprob": -0.1}]


def export_to_stdout(ws, *flags):
    """Export to standard output, and return the parsed lines."""
    return [json.loads(line) for line in ws.cli("export", "job.toml", "-", *flags).stdout.splitlines()]


def unstreamed_reply(*choices):
    return RawResponse([json.dumps({"choices": choices}).encode()], "application/json")


def make_choice(text, **extra):
    return {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"} | extra


def test_rows_can_be_exported_as_batch_results_and_as_conversations(ws, provider):
    provider.script = lambda request: MockError(400, "bad_request") if request.prompt == "topic 1" else None
    ws.job(prompt_rows(3), system="Be brief.", limits={"concurrency": 1})
    ws.run(limit=2)
    succeeded, failed = export_to_stdout(ws, "--format", "openai-batch")
    assert succeeded["custom_id"] == "q0"
    assert succeeded["response"]["body"]["choices"][0]["message"]["content"] == "About topic 0"
    assert (failed["custom_id"], failed["response"]["status_code"]) == ("q1", 400)
    ((conversation,),) = (line.values() for line in export_to_stdout(ws, "--format", "messages"))
    assert [message["content"] for message in conversation] == ["Be brief.", "topic 0", "About topic 0"]


def test_a_stale_text_is_not_paired_with_a_request_that_it_does_not_answer(ws):
    ws.job(prompt_rows(2))
    ws.run()
    ws.run(system="New.", limit=1)
    assert [line["messages"][1]["content"] for line in export_to_stdout(ws, "--format", "messages")] == ["topic 0"]


def test_standard_output_ends_quietly_when_the_pipe_is_closed(ws):
    ws.job([row | {"filler": "x" * 50_000} for row in prompt_rows(20)])
    ws.run()
    process = ws.start("export", "job.toml", "-")
    head = subprocess.run(["head", "-n1"], stdin=process.stdout, capture_output=True, check=True)
    process.stdout.close()
    assert (json.loads(head.stdout)["id"], process.stderr.read(), process.wait()) == ("q0", "", 0)


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_are_kept(ws, provider, stream, maybe_lose_journal):
    chunks = [
        {"choices": [{"delta": {"content": logprob["token"]}, "logprobs": {"content": [logprob]}}]}
        for logprob in LOGPROBS
    ]
    streamed = RawResponse([*map(sse, chunks), sse(make_chunk("stop")), b"data: [DONE]\n\n"])
    provider.script = lambda request: (
        streamed if stream else unstreamed_reply(make_choice("Yes", logprobs={"content": LOGPROBS}))
    )
    ws.job(prompt_rows(1), provider="openai", stream=stream, params={"logprobs": True})
    ws.run()
    maybe_lose_journal()
    ws.input(prompt_rows(2))
    assert ws.run().requests == 1
    assert list(map(json.loads, ws.column("token_logprobs"))) == [LOGPROBS, LOGPROBS]


@pytest.mark.parametrize("set_in", ["job", "row"])
def test_every_choice_is_kept_and_a_warning_suggests_samples(ws, provider, set_in):
    provider.script = lambda request: unstreamed_reply(make_choice("One", index=0), make_choice("Two", index=1))
    line = {"custom_id": "q0", "body": {"messages": [{"role": "user", "content": "Hi"}], "n": 2}}
    ws.job([line] if set_in == "row" else prompt_rows(1), params={"n": 2} if set_in == "job" else None)
    ws.run()
    assert "samples" in ws.warnings
    assert ws.column("content") == ["One"]
    assert "Two" in ws.cli("show", "job.toml", "q0", "--json").stdout


def test_a_local_output_can_be_read_during_a_run(ws, provider):
    gate = threading.Event()
    provider.script = lambda request: MockAnswer(gate=gate if request.prompt == "topic 1" else None)
    ws.job(prompt_rows(2), limits={"publish_every": 0.2})
    process = ws.start("run", "job.toml")
    wait_for(lambda: (ws.folder / "out.parquet").exists() and ws.column("status") == ["ok", "pending"])
    gate.set()
    assert (process.wait(), ws.column("status")) == (0, ["ok", "ok"])
