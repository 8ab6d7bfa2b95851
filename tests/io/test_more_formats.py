"""Arrays, compression, Arrow, shards, documents and pipes."""

import bz2
import gzip
import json
import os
import threading

import pyarrow as pa
import pyarrow.feather
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from workspace import asks

from bulkgen.io import json_files
from bulkgen.io.chunks import ReadOptions

ROWS = [{"id": "a", "prompt": 'Say "café" ]}'}, {"id": "b", "prompt": "two,\nlines"}]
PROMPTS = [row["prompt"] for row in ROWS]
LINES = "".join(f"{json.dumps(row)}\n" for row in ROWS)


def feather(write):
    sink = pa.BufferOutputStream()
    write(pa.Table.from_pylist(ROWS), sink)
    return sink.getvalue().to_pybytes()


def as_stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


SAVED = {
    "flat.json": json.dumps(ROWS).encode(),
    "indented.JSON": b"\xef\xbb\xbf\r\n" + json.dumps(ROWS, indent=2, ensure_ascii=False).encode() + b"\r\n",
    "powershell.json": json.dumps(ROWS, ensure_ascii=False).encode("utf-16"),
    "lines.json": LINES.encode(),
    "array.json.gz": gzip.compress(json.dumps(ROWS).encode()),
    "lines.jsonl.bz2": bz2.compress(LINES.encode()),
    "two frames.jsonl.zst": b"".join(zstandard.compress(line.encode()) for line in LINES.splitlines(keepends=True)),
    "file.feather": feather(pa.feather.write_feather),
    "stream.arrow": feather(as_stream),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_way_of_saving_gives_the_same_requests(ws, provider, name):
    ws.write(name, SAVED[name])
    ws.job(ROWS)
    ws.run()
    assert (ws.run(input=name).requests, ws.column("prompt")) == (0, PROMPTS)


@pytest.mark.parametrize("name", [name for name in SAVED if not name.lower().endswith(".json")])
def test_a_file_that_was_cut_short_is_refused(ws, name):
    ws.write(name, SAVED[name][: len(SAVED[name]) * 3 // 4])
    ws.job(input=name)
    assert name in ws.refusal()


@pytest.mark.parametrize(
    "text, cause",
    [
        ('[{"prompt": "a"}, {"prompt": "b"', "item 2"),
        ('[{"prompt": "a"} {"prompt": "b"}]', "a comma is missing"),
        ('[{"prompt": "a"}] [{"prompt": "b"}]', "more follows"),
        ('[{"prompt": ' + "[" * 100_000, "nested too deeply"),
        ('[{"prompt": "' + "x" * (33 << 20), "32 MB"),
    ],
    ids=lambda each: each[:30],
)
def test_a_broken_array_names_the_place_and_the_cause(ws, text, cause):
    ws.write("in.json", text)
    ws.job(input="in.json")
    assert cause in ws.refusal()


def test_an_item_that_is_no_object_fails_alone(ws):
    ws.write("in.json", '[{"prompt": "a", "size": NaN}, 7, {"prompt": "b"}]')
    ws.job(input="in.json")
    ws.run()
    assert ws.column("error_code") == [None, "invalid_input", None]


leaves = st.none() | st.booleans() | st.integers(-(10**12), 10**12) | st.text(max_size=30)
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3), max_leaves=6)


@given(
    st.lists(st.dictionaries(st.text(max_size=3), values, max_size=3), max_size=5), st.integers(1, 40), st.booleans()
)
def test_an_array_reads_the_same_wherever_its_pieces_end(tmp_path, monkeypatch, rows, piece, is_indented):
    monkeypatch.setattr(json_files, "READ_CHARS", piece)
    (path := tmp_path / "in.json").write_text(json.dumps(rows, indent=1 if is_indented else None))
    assert [row for batch in json_files.read_json_array(path, ReadOptions()) for row in batch.rows] == rows


@pytest.mark.parametrize("target", ["shards", "shards/**/*.jsonl*"])
def test_shards_are_one_input_in_name_order(ws, target):
    first, second, third = asks(3)
    ws.input([third], "shards/later/0.jsonl")
    ws.input([first], "shards/0.jsonl")
    ws.write("shards/1.jsonl.gz", gzip.compress(json.dumps(second).encode()))
    ws.write("shards/_SUCCESS", "")
    ws.write("shards/notes.csv", "a,b")
    ws.job(input=target)
    ws.run()
    assert ws.column("id") == ["q0", "q1", "q2"]
    assert ("notes.csv" in ws.warnings, "_SUCCESS" in ws.warnings) == (target == "shards", False)
    ws.input([third | {"prompt": "edited"}], "shards/later/0.jsonl")
    assert ws.run().requests == 1


def test_a_bad_row_of_a_shard_names_its_file(ws):
    ws.input(asks(2), "shards/0.jsonl")
    ws.write("shards/1.jsonl", "{oops\n")
    ws.job(input="shards")
    ws.run()
    assert "at 1 in 1.jsonl" in ws.column("error_message")[2]


def test_an_existing_path_is_no_glob(ws):
    ws.input(asks(1), "in[1].jsonl")
    ws.input(asks(2), "in1.jsonl")
    ws.job(input="in[1].jsonl")
    assert ws.run().rows == 1
    assert "matches no file" in ws.refusal(input="absent-*.jsonl")


def test_documents_are_a_row_each(ws):
    ws.write("docs/a.md", "\ufeff# {{ Alpha }}")
    ws.write("docs/deep/b.html", "<p>Beta</p>")
    ws.write("docs/latin.txt", "café".encode("cp1252"))
    ws.job(input="docs", prompt="{{ path }}: {{ text }}")
    ws.run()
    assert ws.columns("id", "content", "error_code") == [
        ("a.md", "About a.md: # {{ Alpha }}", None),
        ("deep/b.html", "About deep/b.html: <p>Beta</p>", None),
        ("latin.txt", None, "invalid_input"),
    ]


def test_sharegpt_loses_its_last_answer(ws, provider):
    turns = [("system", "Be brief."), ("human", "Hi"), ("gpt", "Hello"), ("human", "Bye"), ("gpt", "Farewell")]
    ws.job([{"conversations": [{"from": who, "value": text} for who, text in turns]}])
    ws.run()
    assert [each["role"] for each in provider.seen[0].messages] == ["system", "user", "assistant", "user"]


def test_standard_input_needs_an_output_and_is_paid_for_once(ws, provider):
    ws.job(ROWS)
    flags = ["--base-url", provider.url, "--model", "m"]
    with (ws.folder / "in.jsonl").open() as rows:
        assert "output" in ws.cli("run", "-", *flags, stdin=rows, code=2).stderr
        for requests in (2, 0):
            rows.seek(0)
            assert ws.json("run", "-", "-o", "out.parquet", *flags, stdin=rows)["requests"] == requests
    ws.cli("run", "-", "-o", "out.parquet", *flags, code=2)  # as when the command before the pipe fails
    assert ws.column("status") == ["ok", "ok"]


def test_a_named_pipe(ws):
    os.mkfifo(pipe := ws.folder / "pipe")
    threading.Thread(target=pipe.write_text, args=[LINES], daemon=True).start()
    ws.job(input="pipe")
    assert ws.run().ok == 2
