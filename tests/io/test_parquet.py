"""Tests of Parquet files and folders as other programs write them."""

from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bulkgen import JobError
from bulkgen.io.chunks import ReadOptions
from bulkgen.io.formats import read_chunks
from bulkgen.output.parquet import read_tables

LONG_TEXT = "leaf" * 25_000


def write_parquet(path, column, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"value": column}), path, **options)
    return path


def read_values(path):
    return [value for chunk in read_chunks(path, ReadOptions()) for value in chunk.column("value")]


@pytest.mark.parametrize(
    "stored, arrow_type, value",
    [
        ([("a", 1), ("a", 2)], pa.map_(pa.string(), pa.int8()), {"a": 2}),
        ([[("a", 0.1)]], pa.list_(pa.map_(pa.string(), pa.float32())), [{"a": 0.1}]),
        ({"a": [0.1, None]}, pa.struct([("a", pa.list_(pa.float32()))]), {"a": [0.1, None]}),
        ([0.1, 0.7], pa.list_(pa.float32(), 2), [0.1, 0.7]),
        ([(1, 1001)], pa.map_(pa.int8(), pa.timestamp("ns")), {1: datetime(1970, 1, 1, microsecond=1)}),
        ([([1], 2)], pa.map_(pa.list_(pa.int8()), pa.int8()), [([1], 2)]),
        ([3_000_000], pa.list_(pa.date32()), ["10183-09-21"]),
    ],
)
def test_nested_values_read_as_plain_ones_do(tmp_path, stored, arrow_type, value):
    assert read_values(write_parquet(tmp_path / "in.parquet", pa.array([stored], arrow_type))) == [value]


@pytest.mark.parametrize(
    "make_column, options",
    [
        (lambda: pa.array([None] * 50 + [LONG_TEXT] * 350), {}),
        (lambda: pa.array([LONG_TEXT] * 400, pa.large_string()), {}),
        (lambda: pa.array([LONG_TEXT] * 400, pa.string_view()), {}),
        (lambda: pa.array([LONG_TEXT] * 400).dictionary_encode(), {}),
        (lambda: pa.array([[]] * 50 + [[{"text": LONG_TEXT}]] * 350), {}),
        (lambda: pa.array([[("a", LONG_TEXT)]] * 400, pa.map_(pa.string(), pa.string())), {}),
        (lambda: pa.array([LONG_TEXT] * 400), {"use_dictionary": False}),
        (lambda: pa.array([LONG_TEXT] * 400), {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    ],
)
def test_a_repeated_long_text_makes_short_chunks(tmp_path, make_column, options):
    path = write_parquet(tmp_path / "in.parquet", make_column(), **options)
    for sizes in (list(map(len, read_chunks(path, ReadOptions()))), list(map(len, read_tables(path)))):
        assert sum(sizes) == 400
        assert max(sizes) < 120


def test_one_long_text_leaves_the_other_chunks_long(tmp_path):
    path = write_parquet(tmp_path / "in.parquet", [LONG_TEXT * 5] + ["short"] * 3999)
    assert len(list(read_chunks(path, ReadOptions()))) == 2


def test_the_files_of_a_dataset_are_recognised_by_their_content(tmp_path):
    for name in ("0001_0", "b.PQ", "c.parquet.gzip", "d.parquet", "d.parquet.bak", "_temporary/e.parquet"):
        write_parquet(tmp_path / name, [name])
    (tmp_path / "README").write_text("About these files")
    assert read_values(tmp_path) == ["0001_0", "b.PQ", "c.parquet.gzip", "d.parquet"]
    assert read_values(tmp_path / "0001_0") == ["0001_0"]


@pytest.mark.parametrize("log", ["_delta_log/0.json", "sales/.hoodie/1.commit", "metadata/v1.metadata.json"])
def test_a_table_with_a_transaction_log_is_refused(tmp_path, log):
    write_parquet(tmp_path / "sales/a.parquet", ["deleted"])
    write_parquet(tmp_path / log, [])
    with pytest.raises(JobError, match="rows that were deleted"):
        read_values(tmp_path)


def test_parquet_columns_keep_their_types_and_can_be_exported(ws):
    columns = {
        "at": pa.array([1_700_000_000_123_456_789], pa.timestamp("ns")),
        "times": pa.array([[1]], pa.list_(pa.timestamp("ns"))),
        "size": pa.array([2.1], pa.float32()),
        "kind": pa.array(["a"]).dictionary_encode(),
        "price": pa.array([Decimal("1.50")]),
        "blob": [b"\xff"],
    }
    (ws.folder / "feed/town=leeds").mkdir(parents=True)
    pq.write_table(
        pa.table(columns | {"view": pa.array(["v"], pa.string_view())}), ws.folder / "feed/town=leeds/a.parquet"
    )
    ws.job(input="feed", prompt="{{ size }} {{ kind }} {{ price }} {{ town }}")
    ws.run()
    assert ws.column("content") == ["About 2.1 a 1.5 leeds"]
    source = pq.read_table(ws.folder / "feed/town=leeds/a.parquet", columns=list(columns))
    assert pq.read_table(ws.folder / "out.parquet", columns=list(columns)).equals(source)
    for name in ("x.csv", "x.xlsx", "x.jsonl"):
        assert "1 row" in ws.cli("export", "job.toml", name, "--status", "ok").stdout


def test_invalid_utf8_is_refused_even_in_a_column_that_is_not_used(tmp_path):
    pq.write_table(pa.table({"a": pa.array([b"\xff"]).view(pa.string())}), tmp_path / "in.parquet")
    with pytest.raises(JobError, match="Parquet"):
        list(read_chunks(tmp_path / "in.parquet", ReadOptions()))
