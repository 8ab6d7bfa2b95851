"""Tools, schemas, checks, images and chained jobs."""

import base64
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from provider import Refuse, Say, call
from workspace import asks, plants, wait_for

from bulkgen.prompts import images
from bulkgen.providers.profiles import PROFILES
from bulkgen.providers.request_body import answer_format
from bulkgen.validation.schema import Schema

TOOLS = '''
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
STOCK = ["tools.py:stock"]
SHORT = "def check(row, answer):\n    return None if len(answer) < row['Stock'] else 'Be shorter.'\n"
PNG = b"\x89PNG\r\n\x1a\n"


def asking(sku, call_id="c"):
    return call(call_id, "stock", json.dumps({"sku": sku}))


@pytest.mark.parametrize("stream", [True, False])
def test_every_call_of_a_turn_gets_a_result(ws, provider, stream):
    bad = [call("b", "stock", '{"sku":'), call("c", "stok", "{}"), call("d", "stock", '{"sku":"x","town":"york"}')]
    calls = [asking("A", "a"), *bad, asking("exit", "e")]
    provider.script = lambda seen: Say(calls=calls) if seen.nth == 1 else Say("Three.")
    ws.write("tools.py", TOOLS)
    ws.job(asks(1), tools=STOCK, stream=stream)
    assert ws.json("run", "job.toml")["requests"] == 2
    first, second = provider.seen
    assert first.body["tools"][0]["function"]["parameters"]["required"] == ["sku"]
    assert second.messages[1] == {"role": "assistant", "content": "", "tool_calls": calls}
    results = [json.loads(message["content"]) for message in second.messages[2:]]
    assert results[0] == {"leeds": 3}
    for result, word in zip(results[1:], ["invalid", '"stock"', "york", "gone"], strict=True):
        assert word in result["error"]
    shown = ws.cli("show", "job.toml", "q0").stdout
    assert all(part in shown for part in ("topic 0", "calls stock", '{"leeds":3}', "Three.", "req-1", "req-2"))


def test_a_blocked_tool_stalls_no_other_row_and_a_kill_repeats_no_finished_one(ws, provider):
    calls = [asking("quick", "a"), asking("wait", "b")]
    provider.script = lambda seen: Say(calls=calls) if (seen.prompt, seen.nth) == ("topic 0", 1) else None
    ws.write("tools.py", TOOLS)
    ws.job(asks(10), tools=STOCK, limits={"concurrency": 1})
    run = ws.start("run", "job.toml")
    wait_for(lambda: len(provider.seen) == 10 and ws.json("status", "job.toml")["ok"] == 9)
    run.kill()
    run.wait()
    ws.write("go", "")
    assert ws.run().requests == 1
    assert sorted((ws.folder / "calls.log").read_text().split()) == ["quick", "wait", "wait"]


def test_a_tool_that_hangs_times_out_and_lets_the_process_end(ws, provider):
    provider.script = lambda seen: Say(calls=[call("a", "hang", "")]) if seen.nth == 1 else None
    ws.write("tools.py", TOOLS)
    ws.job(asks(1), tools=["tools.py:hang"], limits={"tool_timeout": 0.3})
    ws.cli("run", "job.toml")
    assert "timed out" in provider.seen[1].messages[-1]["content"]


def test_more_turns_go_on_from_the_last_one(ws, provider):
    provider.script = lambda seen: Say(calls=[asking("A")]) if seen.nth < 4 else None
    ws.write("tools.py", TOOLS)
    ws.job(asks(1), tools=STOCK)
    assert ws.run(turns=2).errors == {"too_many_turns": 1}
    assert ws.run(turns=2).requests == 0
    assert ws.run(turns=4).ok == 1 and [len(seen.messages) for seen in provider.seen] == [1, 3, 5, 7]


@pytest.mark.parametrize(
    "files, keys, hint",
    [
        ({"t.py": "x = 1\nimport nowhere\n"}, {"tools": ["t.py:f"]}, "t.py, line 2: ModuleNotFoundError"),
        ({"t.py": "\n\ndef f(:\n"}, {"check": "t.py:f"}, "t.py, line 3: SyntaxError"),
        ({"t.py": "def stock(): ...\n"}, {"tools": ["t.py:stok"]}, 'Did you mean "stock"?'),
        ({"t.py": "\ndef f(x: 'Nothing'): ...\n"}, {"tools": ["t.py:f"]}, "t.py, line 2"),
        ({"t.py": "def f(row): ...\n"}, {"check": "t.py:f"}, "two arguments"),
        ({}, {"tools": ["gone.py:f"]}, "gone.py does not exist"),
        ({}, {"tools": ["stock"]}, "stock.py:check_stock"),
        ({"s.json": '{\n"type": "object",\n"required": }'}, {"schema": "s.json"}, "s.json, line 3"),
        ({"s.json": '{"properties": {\n"a": {\n"type": "strng"}}}'}, {"schema": "s.json"}, "s.json, line 3"),
        ({"s.json": '{"items":\n{"$ref": "http://127.0.0.1:9/s"}}'}, {"schema": "s.json"}, "line 2: the remote $ref"),
        ({"s.json": '{"$ref": "#/$defs/gone"}'}, {"schema": "s.json"}, "invalid schema"),
    ],
)
def test_broken_code_or_schema_is_found_before_sending(ws, files, keys, hint):
    for name, text in files.items():
        ws.write(name, text)
    ws.job(asks(1), **keys)
    assert hint in ws.refusal()


def test_a_schema_s_fields_become_typed_columns(ws, provider):
    size = {"type": "object", "properties": {"cm": {"type": "integer"}}}
    fields = {
        "status": {"enum": ["new", None]},
        "price": {"type": ["number", "null"]},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}},
        "note": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "extra": {"type": ["string", "object"]},
        "prompt": {"type": "string"},
    }
    answer = {"status": "new", "price": 2, "sizes": [{"cm": 3.0}], "note": None, "extra": {"a": 1}, "prompt": "mine"}
    provider.script = lambda seen: Say(f"Like {{}}. Here:\n```json\n{json.dumps(answer)}\n```\nEnjoy [1]!")
    ws.write("s.json", json.dumps({"type": "object", "properties": fields, "$defs": {"size": size}}))
    ws.job(asks(1), schema="s.json")
    assert "sizes: " in ws.cli("preview", "job.toml").stdout
    ws.run()
    (row,), schema = ws.rows(), pq.read_schema(ws.folder / "out.parquet")
    assert json.loads(row["content"]) == answer and len(provider.seen) == 1
    found = [row[name] for name in ("output_status", "price", "sizes", "note", "extra", "prompt", "input_prompt")]
    assert found == ["new", 2.0, [{"cm": 3}], None, '{"a":1}', "mine", "topic 0"]
    assert [schema.field(name).type for name in ("price", "note")] == [pa.float64(), pa.bool_()]
    assert "response_format" not in provider.seen[0].body and '"sizes"' in provider.seen[0].messages[0]["content"]


@pytest.mark.parametrize("change, strict", [({}, True), ({"required": []}, None), ({"minProperties": 1}, None)])
def test_strict_mode_is_asked_for_only_where_the_schema_meets_its_rules(ws, change, strict):
    closed = {
        "type": "object",
        "properties": {"a": {"type": "string"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    schema = Schema.read(ws.write("s.json", json.dumps(closed | change)))
    assert answer_format(schema, PROFILES["openai"], False).response_format["json_schema"].get("strict") is strict


def test_a_stray_tool_call_is_no_answer_to_a_schema(ws, provider):
    provider.script = lambda seen: Say(calls=[asking("A")])
    ws.write("s.json", '{"type": "object"}')
    ws.job(asks(1), schema="s.json")
    assert ws.run().errors == {"bad_response": 1} and ws.column("content") == [None]


def test_a_check_asks_for_repairs_and_a_looser_one_accepts_for_free(ws, provider):
    provider.script = lambda seen: Say("x" * (10 - seen.nth))
    ws.write("rules.py", SHORT)
    ws.job([{"prompt": "a", "stock": 9}, {"prompt": "b", "stock": 1}], check="rules.py:check")
    ws.run()
    assert (ws.column("content"), ws.column("attempts")) == (["x" * 8, None], [2, 3])
    assert ws.column("error_message")[1] == "Be shorter." and "Be shorter." in provider.seen[-1].messages[-1]["content"]
    assert ws.run().requests == 0
    ws.write("rules.py", "async def check(row, answer): ...")
    assert (ws.run().requests, ws.column("content")) == (0, ["x" * 8, "x" * 7])


def test_an_answer_that_a_stricter_check_rejects_is_withheld_until_mended(ws, provider):
    ws.job([{"prompt": "a", "stock": 5}])
    ws.run()
    provider.script = lambda seen: Refuse(402)
    ws.write("rules.py", SHORT)
    ws.job(check="rules.py:check")
    assert ws.run().pending == 1 and (ws.column("content"), ws.column("stale")) == ([None], [False])
    provider.script = lambda seen: Say("Ok")
    ws.run()
    assert ws.column("content") == ["Ok"] and provider.seen[-1].messages[1]["content"] == "About a"


def test_a_check_that_raises_stops_the_run_and_keeps_the_answer(ws, provider):
    ws.write("rules.py", "def check(row, answer):\n    return row['colour']\n")
    ws.job(asks(1), check="rules.py:check")
    failed = ws.cli("run", "job.toml", code=1).stderr
    assert "rules.py, line 2: KeyError" in failed and "row['colour']" in failed
    ws.write("rules.py", "def check(row, answer): ...\n")
    assert ws.run().ok == 1 == len(provider.seen)


def test_images_are_inlined_within_their_limits_and_a_changed_file_is_sent_again(ws, provider, monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", 100)
    files = {"feed/a.png": PNG, "feed/big.png": PNG * 20, "feed/notes.png": b"text", "secret.png": PNG}
    for name, data in files.items():
        ws.write(name, data)
    (ws.folder / "feed/link.png").symlink_to(ws.folder / "secret.png")
    photos = ["a.png", "https://example.com/a.jpg", None, "big.png", "notes.png", "../secret.png", "link.png", "no.png"]
    ws.input([{"id": n, "photo": photo} for n, photo in enumerate(photos)], "feed/in.jsonl")
    ws.job(input="feed/in.jsonl", prompt="{{ id }}", images=["{{ photo }}"])
    assert ws.run().errors == {"invalid_input": 5}
    sent = {seen.prompt: seen.messages[0]["content"] for seen in provider.seen}
    assert sent["0"][1]["image_url"]["url"] == f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    assert (sent["1"][1]["image_url"]["url"], sent["2"]) == (photos[1], "2")
    ws.write("feed/a.png", PNG + b"!")
    assert ws.run().requests == 1


@pytest.mark.parametrize("ids", ["sku", None])
def test_a_chained_job_skips_unanswered_rows_and_pays_only_for_changed_ones(ws, provider, ids):
    provider.script = lambda seen: Refuse(400) if seen.prompt == "plant 1" else None
    ws.job([*plants(3), plants(1)[0]], id=ids, prompt="{{ name }}")
    ws.job(name="next.toml", input="out.parquet", output="next.parquet", prompt="{{ content }}")
    ws.run()
    assert ws.run("next.toml").skipped == (2 if ids else 1)
    ws.input([{"sku": "new", "name": "fern"}, *plants(3)])
    ws.run()
    assert ws.run("next.toml").requests == 1
    first = ws.rows("next.parquet")[0]
    assert (first["id"], first["content"], first["input_content"]) == (
        "new" if ids else "1",
        "About About fern",
        "About fern",
    )


def test_a_tool_that_is_cancelled_is_a_result_for_the_model(ws, provider):
    ws.write("tools.py", "import asyncio\nasync def look() -> str:\n    raise asyncio.CancelledError\n")
    provider.script = lambda seen: Say(calls=[call("c", "look", "{}")]) if seen.nth == 1 else None
    ws.job(asks(1), tools=["tools.py:look"])
    assert ws.run().ok == 1 and "CancelledError" in provider.seen[1].messages[-1]["content"]


def test_each_job_in_a_process_gets_its_own_neighbours(ws):
    for folder, verdict in (("a", None), ("b", "No.")):
        ws.write(f"{folder}/neighbour.py", f"VERDICT = {verdict!r}")
        ws.write(f"{folder}/rules.py", "import neighbour\ndef check(row, answer):\n    return neighbour.VERDICT")
    ws.job(asks(1))
    assert [ws.run(check=f"{folder}/rules.py:check").ok for folder in "aba"] == [1, 0, 1]


def test_a_job_s_own_code_may_use_pandas_with_arrow(ws):
    code = "import pandas, pyarrow\ndef check(row, answer):\n    pyarrow.table(pandas.DataFrame([row])).to_pandas()\n"
    ws.write("rules.py", code)
    ws.job([{"prompt": "a"}], check="rules.py:check")
    assert ws.json("run", "job.toml")["ok"] == 1
