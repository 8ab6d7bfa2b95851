"""Run jobs on distilgpt2, served by llama.cpp.

The model does not follow instructions, so these tests check shapes, usage and ids, but not wording.
"""

import json
import urllib.request

import local_model
import pytest
from workspace import ROOT, require_program

MODEL = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def server():
    """Yield the settings that send a job to the model."""
    llama_cpp = local_model.LlamaCpp()
    require_program(llama_cpp.is_available(), "llama-server or a conda client")
    try:
        local_model.download(MODEL)
    except local_model.DownloadError as error:
        require_program(False, f"{MODEL}, which could not be downloaded ({error.reason})")
    with pytest.MonkeyPatch.context() as monkeypatch:
        # While other tests keep the cores busy, several threads would spend most of their time waiting for each other.
        monkeypatch.setenv("LLAMA_ARG_THREADS", "1")
        with local_model.serve(MODEL, llama_cpp) as base_url:
            yield {"provider": "llamacpp", "base_url": base_url, "model": MODEL}


def ask_directly(server, prompt, params):
    """Send a prompt without bulkgen, and return the server's reply."""
    body = params | {"messages": [{"role": "user", "content": prompt}]}
    request = urllib.request.Request(
        f"{server['base_url']}/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=300) as reply:
        return json.load(reply)


def find_row(ws, row_id):
    return next(row for row in ws.rows() if row["id"] == row_id)


@pytest.mark.parametrize("stream", [False, True])
def test_usage_matches_what_the_server_reports(ws, server, stream):
    rows = [
        {"prompt": "Describe lavender at length."},
        {"prompt": "Count to fifty: 1, 2, 3,"},
        {"prompt": "leaf " * 3000},
    ]
    params = {"max_tokens": 12, "ignore_eos": True, "temperature": 0}
    ws.job(rows, stream=stream, params=params, allow_truncated=True, **server)
    ws.run()
    *answered, too_long = ws.rows()
    for row in answered:
        usage = ask_directly(server, row["prompt"], params)["usage"]
        assert row["status"] == "ok"
        assert row["request_id"].startswith("chatcmpl-")
        assert row["usage_estimated"] is False
        for name in ("prompt_tokens", "completion_tokens", "total_tokens"):
            assert row[name] == usage[name]
    assert too_long["error_code"] == "exceed_context_size_error"
    assert too_long["attempts"] == 1


def test_a_job_with_a_schema_gets_typed_columns(ws, server):
    job = ROOT / "jobs/listing.toml"
    options = server | {
        "output": ws.folder / "out.parquet",
        "params": {"temperature": 0},
        "where": "sku == 'CHO-10L'",
    }
    ws.run(job, repairs=1, **options)
    row = find_row(ws, "CHO-10L")
    # The model may break the shop's rules, but the server makes it follow the schema.
    if row["status"] != "ok":
        assert "Leave" in row["error_message"]
        assert row["attempts"] == 2

    lenient = ws.write("lenient.py", "def check(row, answer): ...")
    assert ws.run(job, check=f"{lenient}:check", **options).requests == 0
    row = find_row(ws, "CHO-10L")
    assert row["status"] == "ok"
    assert 0 < len(row["title"]) <= 150
    assert 2 <= len(row["bullets"]) <= 3


def test_the_shop_job_gets_a_text_for_each_product_and_language(ws, server):
    summary = ws.run(
        ROOT / "jobs/shop.toml",
        output=ws.folder / "out.parquet",
        params={"max_tokens": 12, "ignore_eos": True, "temperature": 0},
        allow_truncated=True,
        review="optional",
        # So small a model breaks the job's rules.
        checks={"no_chatter": False},
        **server,
    )
    assert summary.ok == 12
    assert ws.column("id")[:2] == ["potting-apron/French", "potting-apron/German"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_messages_api_reports_the_same_usage_as_the_chat_api(ws, server, stream):
    ws.job(
        [{"prompt": "Describe lavender."}],
        system="Be plain.",
        params={"max_tokens": 12, "ignore_eos": True, "temperature": 0},
        stream=stream,
        allow_truncated=True,
        **server,
    )
    ws.run(output="chat.parquet")
    ws.run(api="messages")
    (chat_row,) = ws.rows("chat.parquet")
    (messages_row,) = ws.rows()
    assert messages_row["status"] == "ok"
    assert messages_row["content"]
    assert messages_row["usage_estimated"] is False
    for name in ("prompt_tokens", "completion_tokens", "finish_reason"):
        assert messages_row[name] == chat_row[name]
