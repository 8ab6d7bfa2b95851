"""Tests of JSON arrays, compression, Arrow files, shards, documents and pipes, and of inputs that are broken."""

import bz2
import errno
import gzip
import json
import os
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from workspace import prompt_rows

from bulkgen import JobError
from bulkgen.io import json_files, text_files
from bulkgen.io.chunks import ReadOptions
from bulkgen.io.formats import read_chunks

ROWS = [{"id": "a", "prompt": 'Say "café" ]}'}, {"id": "b", "prompt": "two,\nlines"}]
PROMPTS = [row["prompt"] for row in ROWS]
JSONL = "".join(f"{json.dumps(row)}\n" for row in ROWS)


def read_rows(path, content, expected_columns=(), **options):
    """Write the content to the path, and return the rows that bulkgen reads from it."""
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    chunks = read_chunks(path, ReadOptions(expected_columns=expected_columns, **options))
    return [row for chunk in chunks for row in chunk.rows]


def arrow_bytes(write):
    sink = pa.BufferOutputStream()
    write(pa.Table.from_pylist(ROWS), sink)
    return sink.getvalue().to_pybytes()


def write_stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


FILES = {
    "flat.json": json.dumps(ROWS).encode(),
    "indented.JSON": b"\xef\xbb\xbf\r\n" + json.dumps(ROWS, indent=2, ensure_ascii=False).encode() + b"\r\n",
    "powershell.json": json.dumps(ROWS, ensure_ascii=False).encode("utf-16"),
    "lines.json": JSONL.encode(),
    "array.json.gz": gzip.compress(json.dumps(ROWS).encode()),
    "lines.jsonl.bz2": bz2.compress(JSONL.encode()),
    "two frames.jsonl.zst": b"".join(zstandard.compress(line.encode()) for line in JSONL.splitlines(keepends=True)),
    "file.feather": arrow_bytes(pa.feather.write_feather),
    "stream.arrow": arrow_bytes(write_stream),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_requests(ws, provider, name):
    ws.write(name, FILES[name])
    ws.job(ROWS)
    ws.run()
    assert ws.run(input=name).requests == 0
    assert ws.column("prompt") == PROMPTS


@pytest.mark.parametrize("name", [name for name in FILES if not name.lower().endswith(".json")])
def test_a_truncated_file_is_refused(ws, name):
    ws.write(name, FILES[name][: len(FILES[name]) * 3 // 4])
    ws.job(input=name)
    assert name in ws.refusal()


@pytest.mark.parametrize(
    "text, cause",
    [
        ('[{"prompt": "a"}, {"prompt": "b"', "item 2"),
        ('[{"prompt": "a"} {"prompt": "b"}]', "a comma is missing"),
        ('[{"prompt": "a"}] [{"prompt": "b"}]', "more text after"),
        ('[{"prompt": ' + "[" * 100_000, "nested too deeply"),
        ('[{"prompt": "' + "x" * (33 << 20), "32 MB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_array_is_refused_with_the_position_or_the_cause(ws, text, cause):
    ws.write("in.json", text)
    ws.job(input="in.json")
    assert cause in ws.refusal()


def test_an_item_that_is_not_an_object_fails_alone(ws):
    ws.write("in.json", '[{"prompt": "a", "size": NaN}, 7, {"prompt": "b"}]')
    ws.job(input="in.json")
    ws.run()
    assert ws.column("error_code") == [None, "invalid_input", None]


json_scalars = st.none() | st.booleans() | st.integers(-(10**12), 10**12) | st.text(max_size=30)
json_values = st.recursive(json_scalars, lambda inner: st.lists(inner, max_size=3), max_leaves=6)


@given(
    st.lists(st.dictionaries(st.text(max_size=3), json_values, max_size=3), max_size=5),
    st.integers(1, 40),
    st.booleans(),
)
def test_an_array_reads_the_same_whatever_the_buffer_size(tmp_path, monkeypatch, rows, read_chars, is_indented):
    monkeypatch.setattr(json_files, "READ_CHARS", read_chars)
    path = tmp_path / "in.json"
    path.write_text(json.dumps(rows, indent=1 if is_indented else None))
    assert [row for chunk in json_files.read_json_array(path, ReadOptions()) for row in chunk.rows] == rows


@pytest.mark.parametrize("target", ["shards", "shards/**/*.jsonl*"])
def test_shards_are_one_input_in_name_order(ws, target):
    first, second, third = prompt_rows(3)
    ws.input([third], "shards/later/0.jsonl")
    ws.input([first], "shards/0.jsonl")
    ws.write("shards/1.jsonl.gz", gzip.compress(json.dumps(second).encode()))
    ws.write("shards/_SUCCESS", "")
    ws.write("shards/notes.csv", "a,b")
    ws.job(input=target)
    ws.run()
    assert ws.column("id") == ["q0", "q1", "q2"]
    assert ("notes.csv" in ws.warnings) == (target == "shards")
    assert "_SUCCESS" not in ws.warnings
    ws.input([third | {"prompt": "edited"}], "shards/later/0.jsonl")
    assert ws.run().requests == 1


def test_a_bad_row_of_a_shard_names_its_file(ws):
    ws.input(prompt_rows(2), "shards/0.jsonl")
    ws.write("shards/1.jsonl", "{oops\n")
    ws.job(input="shards")
    ws.run()
    assert "at 1 in 1.jsonl" in ws.column("error_message")[2]


def test_an_existing_path_is_not_a_glob(ws):
    ws.input(prompt_rows(1), "in[1].jsonl")
    ws.input(prompt_rows(2), "in1.jsonl")
    ws.job(input="in[1].jsonl")
    assert ws.run().rows == 1
    assert "matches no file" in ws.refusal(input="absent-*.jsonl")


def test_each_document_is_one_row(ws):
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


def test_a_sharegpt_conversation_is_sent_without_its_last_answer(ws, provider):
    turns = [("system", "Be brief."), ("human", "Hi"), ("gpt", "Hello"), ("human", "Bye"), ("gpt", "Farewell")]
    ws.job([{"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}])
    ws.run()
    assert [message["role"] for message in provider.requests[0].messages] == ["system", "user", "assistant", "user"]


def test_standard_input_needs_an_output_and_is_paid_for_once(ws, provider):
    ws.job(ROWS)
    flags = ["--base-url", provider.url, "--model", "m"]
    with (ws.folder / "in.jsonl").open() as rows:
        assert "output" in ws.cli("run", "-", *flags, stdin=rows, code=2).stderr
        for requests in (2, 0):
            rows.seek(0)
            assert ws.json("run", "-", "-o", "out.parquet", *flags, stdin=rows)["requests"] == requests
    ws.cli("run", "-", "-o", "out.parquet", *flags, code=2)  # The input is empty, as after a failed command.
    assert ws.column("status") == ["ok", "ok"]


def test_a_named_pipe_can_be_the_input(ws):
    pipe = ws.folder / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_text, args=[JSONL], daemon=True).start()
    ws.job(input="pipe")
    assert ws.run().ok == 2


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("in.csv", "name\ncafé".encode("cp1252"), "encoding"),
        ("in.csv", 'a,b\n1,"open\n2,x\n', "line 2"),
        ("in.tsv", 'a\tb\n1\t"Big fern\n2\tRose\n3\tpot 6"\n', "line 2"),
        ("in.csv", "name,name\na,b\n", "Rename"),
        ("in.jsonl", '[\n{"a": 1}\n]', "array"),
        ("in.jsonl.gz", gzip.compress(b"{}\n" * 999, mtime=0)[:-9], "cannot be read"),
        ("in.xlsx", "not a workbook", "xlsx"),
        ("in.parquet", "not parquet", "Parquet"),
        ("in.xls", "", ".xlsx"),
    ],
)
def test_an_ambiguous_or_broken_file_is_refused_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(JobError, match=cause):
        read_rows(tmp_path / name, content, ("name",))


def test_a_file_is_read_in_the_encoding_that_is_set(tmp_path):
    assert read_rows(tmp_path / "in.csv", "name\ncafé".encode("cp1252"), encoding="cp1252") == [{"name": "café"}]


def test_lone_surrogates_and_nan_are_replaced_in_compressed_jsonl(tmp_path):
    content = gzip.compress(b'{"a": "\\ud800", "b": NaN}')
    assert read_rows(tmp_path / "in.jsonl.gz", content) == [{"a": "\ufffd", "b": None}]


@pytest.mark.parametrize(
    "name, text", [("in.jsonl", '{{"prompt": "{}"}}\n{{"prompt": "b"}}'), ("in.csv", "prompt\n{}\nb")]
)
def test_a_row_above_the_size_limit_fails_alone(ws, monkeypatch, name, text):
    monkeypatch.setattr(text_files, "MAX_ROW_BYTES", 100)
    ws.write(name, text.format("x" * 500))
    ws.job(input=name)
    ws.run()
    assert ws.column("error_code") == ["invalid_input", None]


def test_a_very_wide_line_fails_alone(ws):
    ws.write("in.csv", "prompt,id\nrake,a\n" + ",".join(["hoe"] * 3000) + "\nfork,c\n")
    ws.job([{"prompt": "rake"}, {f"key{n}": n for n in range(3000)}, {"prompt": "fork"}])
    for name in ("in.csv", "in.jsonl"):
        ws.run(input=name, output=f"{name}.parquet")
        assert ws.column("error_code", f"{name}.parquet") == [None, "invalid_input", None]


def test_an_unreadable_file_that_may_be_parquet_is_named_in_the_error(ws, monkeypatch):
    ws.write("rows/a.jsonl", JSONL)
    unreadable = ws.write("rows/part-0001", "PAR1")
    real_open = Path.open

    # File permissions would not stop a test that runs as root.
    def deny_access(path, *args, **kwargs):
        if path == unreadable:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", deny_access)
    ws.job(input="rows")
    assert "part-0001 cannot be read: Permission denied." in ws.refusal()
