"""The main job over real sockets: requests, replies and the output's columns."""

import json
import stat

import pytest
from provider import API_KEY, MockAnswer, MockError, RawResponse, default_answer, make_chunk, make_tool_call, sse
from workspace import MODEL, prompt_rows

from bulkgen.output.parquet import OUTPUT_COLUMNS
from bulkgen.providers import client


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("name", ["syntic", "synaps", "openai"])
def test_each_row_gets_its_own_answer_in_input_order(ws, provider, name, stream):
    provider.script = lambda request: MockAnswer(delay_s=request.number % 3 / 100, usage={"cached_tokens": 4})
    ws.job(prompt_rows(20), provider=name, stream=stream, params={"max_tokens": 50})
    summary = ws.run()
    sent = {request.prompt: request for request in provider.requests}
    assert ws.column("id") == [f"q{n}" for n in range(20)]
    for row in ws.rows():
        request = sent[row["prompt"]]
        assert (row["status"], row["content"], row["attempts"]) == ("ok", default_answer(request.prompt), 1)
        assert (row["request_id"], row["completion_id"]) == (request.request_id, f"done-{request.number}")
        assert (row["total_tokens"], row["cached_tokens"]) == (request.usage["total_tokens"], 4)
        assert (row["cost_usd"], row["reasoning_tokens"], row["http_status"]) == (None, None, None)
        assert request.body["max_completion_tokens" if name == "openai" else "max_tokens"] == 50
        assert ("stream_options" in request.body) == (stream and name == "openai")
        assert request.headers["authorization"] == f"Bearer {API_KEY}"
    assert summary.billing_sources == {"plan": sum(request.usage["total_tokens"] for request in provider.requests)}
    assert set(OUTPUT_COLUMNS.names) < set(ws.rows()[0])


def test_a_plain_base_url_gets_no_key_and_azure_gets_its_own_header(ws, provider):
    ws.job(prompt_rows(1), provider=None)
    ws.run()
    ws.job(provider="azure", output="azure.parquet", base_url=f"{provider.url}/?api-version=1")
    ws.run()
    plain, azure = provider.requests
    assert "authorization" not in plain.headers | azure.headers
    assert (azure.headers["api-key"], azure.path) == (API_KEY, "/v1/chat/completions?api-version=1")


def test_rows_beat_the_job_and_flags_beat_both(ws, provider):
    rows = [
        {"prompt": "a", "temperature": 0.1, "model": "Amara Quick", "system": "Row."},
        {"prompt": "b", "top_p": None},
    ]
    ws.job(rows, system="Job.", params={"temperature": 0.5, "top_p": 0.9, "seed": 1})
    ws.run(model=MODEL)
    a, b = sorted((request.body for request in provider.requests), key=lambda body: body["messages"][-1]["content"])
    assert (a["temperature"], a["model"], b["temperature"], b["top_p"]) == (0.1, MODEL, 0.5, 0.9)
    assert a["messages"][0] == {"role": "system", "content": "Job.\n\nRow."}
    assert ws.observer.warnings == ["syntic ignores seed.", "Keywords replace the model that rows set for themselves."]


def test_a_batch_line_is_a_request(ws, provider):
    body = {
        "model": "Amara Quick",
        "stream": True,
        "metadata": {"a": 1},
        "messages": [{"role": "user", "content": "x"}],
    }
    ws.job([{"custom_id": "007", "method": "POST", "body": body}])
    ws.run()
    assert provider.requests[0].body == body | {"stream": False} and ws.column("id") == ["007"]


def test_bad_rows_fail_alone_and_name_their_lines(ws):
    lines = [
        '{"id":"a","prompt":"1"}',
        "",
        '{"id":"b",',
        '{"id":"a","prompt":"2"}',
        '{"prompt":"3"}',
        '{"id":"c","prompt":" "}',
    ]
    ws.write("in.jsonl", "\n".join([*lines, "[1]", '{"id":"d","prompt":"caf']).encode() + b'\xe9"}')
    ws.job()
    assert ws.run().exit_code == 3
    assert ws.column("id") == ["a", "line-3", "a", "line-5", "c", "line-7", "line-8"]
    assert ws.column("error_code") == [None, "invalid_input", "duplicate_id", *["invalid_input"] * 4]
    assert [message[:6] for message in ws.column("error_message")[1:]] == [f"Line {n}" for n in range(3, 9)]
    assert "encoding" in ws.column("error_message")[-1]


@pytest.mark.parametrize(
    "keys, hint",
    [
        ({"promt": "x"}, '"prompt"'),
        ({"prompt": "{{ promtp }}"}, '"prompt"'),
        ({"prompt": "{{ row.get('promtp') }}"}, '"prompt"'),
        ({"prompt": "{{ a b }}"}, "row["),
        ({"prompt": "{{ prompt.title }}"}, "method"),
        ({"prompt": "{{ prompt.__class__.__mro__ }}"}, "no row"),
        ({"where": "id = 1"}, "=="),
        ({"id": "di"}, "id"),
        ({"provider": "syntik"}, '"syntic"'),
        ({"input": "in.json"}, '"in.jsonl"'),
        ({"input": "~$in.xlsx"}, "does not exist"),
        ({"rpm": 5}, "[limits]"),
        ({"max_tokens": 5}, "[params]"),
        ({"params": {"prompt": "x"}}, "above any [table]"),
        ({"limits": {"timeout": "soon"}}, '"90s"'),
        ({"limits": {"concurrency": 0}}, "1 or more"),
        ({"prices": {"m": {"input": 1}}}, "output"),
        ({"api_key": "sk-1"}, "environment"),
        ({"api_key_env": "UNSET_KEY"}, "export UNSET_KEY"),
        ({"base_url": "localhost:80"}, "http://"),
        ({"model": None}, 'model="NAME"'),
        ({"output": "in.jsonl"}, "three different"),
        ({"output": "out.csv"}, "export"),
    ],
)
def test_a_wrong_job_sends_nothing_and_gives_the_way_out(ws, keys, hint):
    ws.job(prompt_rows(2), **keys)
    assert hint in ws.refusal()


@pytest.mark.parametrize("name", ["out.parquet", "out.parquet.journal"])
def test_a_file_that_bulkgen_did_not_write_is_left_alone(ws, name):
    path = ws.write(name, "precious words, and enough of them to be taken for a header")
    ws.job(prompt_rows(1))
    assert "not overwritten" in ws.refusal() and path.read_text().startswith("precious")


def test_an_empty_feed_leaves_the_earlier_output(ws):
    ws.job(prompt_rows(2))
    ws.run()
    ws.write("in.jsonl", "\n\n")
    assert "no usable row" in ws.refusal() and ws.column("status") == ["ok", "ok"]


def test_a_journal_that_is_ahead_of_its_output_keeps_its_answers_and_spend(ws, provider):
    """A backup was put back, or a reader fetched the output just before a run replaced it."""
    ws.job(prompt_rows(2))
    ws.run()
    earlier = (ws.folder / "out.parquet").read_bytes()
    ws.input(prompt_rows(5))
    ws.run()
    (ws.folder / "out.parquet").write_bytes(earlier)
    status = ws.json("status", "job.toml")
    assert (status["ok"], status["requests"]) == (5, 5)
    assert ws.run().requests == 0 and ws.column("status") == ["ok"] * 5
    assert ws.json("status", "job.toml")["requests"] == len(provider.requests) == 5


def test_a_new_output_keeps_the_permissions_of_the_old_one(ws):
    ws.job(prompt_rows(1))
    ws.run()
    (ws.folder / "out.parquet").chmod(0o640)
    ws.input(prompt_rows(2))
    ws.run()
    assert stat.S_IMODE((ws.folder / "out.parquet").stat().st_mode) == 0o640


def test_an_input_replaced_during_a_run_changes_nothing(ws, provider):
    provider.script = lambda request: ws.input(prompt_rows(30)[::-1])
    ws.job(prompt_rows(20), limits={"concurrency": 1})
    ws.run()
    assert [(row["prompt"], row["content"]) for row in ws.rows()] == [
        (f"topic {n}", f"About topic {n}") for n in range(20)
    ]


def test_raw_tool_definitions_make_the_calls_the_answer(ws, provider):
    calls = [make_tool_call("a", "look", '{"x": 1}'), make_tool_call("b", "look", '{"x":')]
    provider.script = lambda request: MockAnswer(tool_calls=calls)
    ws.job([{"prompt": "p", "tools": [{"type": "function", "function": {"name": "look"}}]}], stream=True)
    assert ws.run().ok == 1 and json.loads(ws.column("tool_calls")[0]) == calls


def test_a_finished_answer_is_not_bought_again_because_its_usage_was_lost(ws, provider):
    provider.script = lambda request: RawResponse(
        [sse(make_chunk(content="Whole.")), sse(make_chunk("stop")), 0.05, None]
    )
    ws.job(prompt_rows(1), stream=True)
    ws.run()
    (row,) = ws.rows()
    assert (row["content"], row["attempts"], row["usage_estimated"]) == ("Whole.", 1, True)


def test_a_stream_that_stays_open_after_its_end_marker_is_not_waited_for(ws, provider):
    provider.script = lambda request: RawResponse([sse(make_chunk(content="Yes")), b"data: [DONE]\n\n", 3600])
    ws.job(prompt_rows(1), stream=True)
    assert ws.run().ok == 1 and ws.column("total_tokens") == [None]


def test_a_reply_above_the_limit_is_a_bad_response(ws, provider, monkeypatch):
    monkeypatch.setattr(client, "MAX_REPLY_BYTES", 1000)
    provider.script = lambda request: MockAnswer("x" * 2000)
    ws.job(prompt_rows(1), limits={"attempts": 1})
    assert ws.run().errors == {"bad_response": 1}


def test_an_echoed_key_is_kept_out_of_every_file(ws, provider):
    replies = {
        "topic 0": MockAnswer(f"It is {API_KEY}.", headers={"x-syntic-request-id": API_KEY}),
        "topic 1": MockError(400, None, API_KEY),
    }
    provider.script = lambda request: replies[request.prompt]
    ws.job(prompt_rows(2), stream=True)
    summary = ws.run()
    assert ws.column("content")[0] == "It is [key]." and API_KEY not in f"{summary}{ws.rows()}"
    assert not [path for path in ws.folder.iterdir() if API_KEY.encode() in path.read_bytes()]


def test_a_change_of_billing_source_is_warned_of_once(ws, provider):
    provider.script = lambda request: (
        MockAnswer(headers={"x-syntic-billing-source": "wallet"}) if request.number > 2 else None
    )
    ws.job(prompt_rows(6), limits={"concurrency": 1})
    ws.run()
    assert ws.observer.warnings == ['The billing source changed from "plan" to "wallet".']


def test_likely_mistakes_are_warned_of(ws):
    ws.job(prompt_rows(2), prompt="Describe {prompt}", params={"max_token": 5})
    ws.run()
    assert "prints no column" in ws.warnings and 'Did you mean "max_tokens"?' in ws.warnings
