"""Against real llama.cpp with a tiny model: shapes, usage and ids, but not wording."""

import json
import urllib.request

import local_model
import pytest
from workspace import ROOT, needs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def server():
    needs(local_model.can_get_llama_cpp(), "llama-server or a conda client")
    with local_model.serving(MODEL) as url:
        yield url


def usage_of(url, body):
    request = urllib.request.Request(
        f"{url}/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=300) as reply:
        return json.load(reply)["usage"]


@pytest.mark.parametrize("stream", [False, True])
def test_usage_is_the_server_s_own(ws, server, stream):
    rows = [
        {"prompt": "Describe lavender at length."},
        {"prompt": "Count to fifty: 1, 2, 3,"},
        {"prompt": "leaf " * 3000},
    ]
    params = {"max_tokens": 12, "ignore_eos": True}
    ws.job(rows, provider="llamacpp", base_url=server, model=MODEL, stream=stream, params=params, allow_truncated=True)
    ws.run()
    *answered, too_long = ws.rows()
    for row in answered:
        usage = usage_of(server, params | {"messages": [{"role": "user", "content": row["prompt"]}]})
        assert (row["status"], row["request_id"][:9], row["usage_estimated"]) == ("ok", "chatcmpl-", False)
        assert all(row[name] == usage[name] for name in ("prompt_tokens", "completion_tokens", "total_tokens"))
    assert (too_long["error_code"], too_long["attempts"]) == ("exceed_context_size_error", 1)


def test_the_structured_listing_gives_typed_columns(ws, server):
    place = {"provider": "llamacpp", "base_url": server, "model": MODEL, "output": ws.folder / "out.parquet"}
    job, options = (
        ROOT / "jobs/listing.toml",
        place | {"params": {"temperature": 0}, "where": "sku.startswith('CHO-1')"},
    )
    ws.run(job, repairs=1, **options)
    (row,) = (row for row in ws.rows() if row["id"] == "CHO-10L")
    # So small a model may well break the shop's rules, but the server holds it to the schema.
    assert row["status"] == "ok" or (row["attempts"], "Leave" in row["error_message"]) == (2, True)
    lenient = ws.write("lenient.py", "def check(row, answer): ...")
    assert ws.run(job, check=f"{lenient}:check", **options).requests == 0
    (row,) = (row for row in ws.rows() if row["id"] == "CHO-10L")
    assert row["status"] == "ok" and 0 < len(row["title"]) <= 150 and 2 <= len(row["bullets"]) <= 3


def test_the_shop_gets_a_text_for_each_product_and_language(ws, server):
    place = {"provider": "llamacpp", "base_url": server, "model": MODEL, "output": ws.folder / "out.parquet"}
    summary = ws.run(ROOT / "jobs/shop.toml", max_tokens=24, allow_truncated=True, review="optional", **place)
    assert summary.ok == 12 and ws.column("id")[:2] == ["potting-apron/French", "potting-apron/German"]


@pytest.mark.parametrize("stream", [False, True])
def test_messages_give_what_chat_does(ws, server, stream):
    keys = {"provider": "llamacpp", "base_url": server, "model": MODEL, "stream": stream, "allow_truncated": True}
    ws.job(
        [{"prompt": "Describe lavender."}],
        system="Be plain.",
        params={"max_tokens": 12, "ignore_eos": True, "temperature": 0},
        **keys,
    )
    ws.run(output="chat.parquet")
    ws.run(api="messages")
    (chat,), (row,) = ws.rows("chat.parquet"), ws.rows()
    assert (row["status"], row["usage_estimated"]) == ("ok", False) and row["content"]
    assert all(row[name] == chat[name] for name in ("prompt_tokens", "completion_tokens", "finish_reason"))
