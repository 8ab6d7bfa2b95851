"""Parquet files and folders as other programs write them."""

from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bulkgen import JobError
from bulkgen.io.chunks import ReadOptions
from bulkgen.io.formats import read_chunks
from bulkgen.output.parquet import read_tables

LONG = "leaf" * 25_000


def write(path, column, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"value": column}), path, **options)
    return path


def values_of(path):
    return [value for batch in read_chunks(path, ReadOptions()) for value in batch.column("value")]


@pytest.mark.parametrize(
    "stored, kind, value",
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
def test_nested_values_read_as_plain_ones_do(tmp_path, stored, kind, value):
    assert values_of(write(tmp_path / "in.parquet", pa.array([stored], kind))) == [value]


@pytest.mark.parametrize(
    "make, options",
    [
        (lambda: pa.array([None] * 50 + [LONG] * 350), {}),
        (lambda: pa.array([LONG] * 400, pa.large_string()), {}),
        (lambda: pa.array([LONG] * 400, pa.string_view()), {}),
        (lambda: pa.array([LONG] * 400).dictionary_encode(), {}),
        (lambda: pa.array([[]] * 50 + [[{"text": LONG}]] * 350), {}),
        (lambda: pa.array([[("a", LONG)]] * 400, pa.map_(pa.string(), pa.string())), {}),
        (lambda: pa.array([LONG] * 400), {"use_dictionary": False}),
        (lambda: pa.array([LONG] * 400), {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    ],
)
def test_a_repeated_long_text_makes_short_batches(tmp_path, make, options):
    path = write(tmp_path / "in.parquet", make(), **options)
    for sizes in (list(map(len, read_chunks(path, ReadOptions()))), list(map(len, read_tables(path)))):
        assert sum(sizes) == 400 and max(sizes) < 120


def test_one_long_text_leaves_the_other_batches_long(tmp_path):
    path = write(tmp_path / "in.parquet", [LONG * 5] + ["short"] * 3999)
    assert len(list(read_chunks(path, ReadOptions()))) == 2


def test_parts_are_known_by_their_content(tmp_path):
    for name in ("0001_0", "b.PQ", "c.parquet.gzip", "d.parquet", "d.parquet.bak", "_temporary/e.parquet"):
        write(tmp_path / name, [name])
    (tmp_path / "README").write_text("About these files")
    assert values_of(tmp_path) == ["0001_0", "b.PQ", "c.parquet.gzip", "d.parquet"]
    assert values_of(tmp_path / "0001_0") == ["0001_0"]


@pytest.mark.parametrize("log", ["_delta_log/0.json", "sales/.hoodie/1.commit", "metadata/v1.metadata.json"])
def test_a_table_with_a_log_of_changes_is_refused(tmp_path, log):
    write(tmp_path / "sales/a.parquet", ["deleted"])
    write(tmp_path / log, [])
    with pytest.raises(JobError, match="rows that were deleted"):
        values_of(tmp_path)
