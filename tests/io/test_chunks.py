"""Tests that chunks are small, and that the rows do not depend on how the input is chunked or accessed."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bulkgen import JobError
from bulkgen.io.chunks import ColumnChunk, DictChunk, ReadOptions, RowChunk
from bulkgen.io.formats import read_chunks


def write_and_read(path, content, expected_columns=()) -> list[RowChunk]:
    path.write_bytes(content.encode())
    return list(read_chunks(path, ReadOptions(expected_columns=expected_columns)))


def assert_consistent(chunk: RowChunk):
    """Check that every way to access a chunk gives the same values."""
    rows = [chunk.row(index) for index in range(len(chunk))]
    assert [list(row.items()) for row in rows] == [list(row.items()) for row in chunk.rows]
    assert len(chunk) == len(chunk.line_numbers) > 0
    assert chunk.rows is chunk.rows
    assert chunk.column_names == list(dict.fromkeys(name for row in rows for name in row))
    assert chunk.is_uniform == all(list(row) == chunk.column_names for row in rows)
    for name in [*chunk.column_names, "absent"]:
        assert chunk.column(name) == [row.get(name) for row in rows]


@pytest.mark.parametrize(
    "name, content, chunk_class, names, is_uniform",
    [
        ("in.csv", 'a,b\n1,\n\n , \n2,"x\ny"\n', ColumnChunk, ["a", "b"], True),
        ("in.csv", ",a,b\n0,x,\n1,y,z\n", ColumnChunk, ["a", "b", "column_1"], True),
        ("in.csv", "a,b\n1\n2,x\n", DictChunk, ["a", "b"], True),
        ("in.csv", "a,b\n1,x\n2,y,z\n", DictChunk, ["a", "b", "column_3"], False),
        ("in.jsonl", '{"a": 1, "b": 2}\n\n{"a": null, "b": [3]}\n', DictChunk, ["a", "b"], True),
        ("in.jsonl", '{"a": 1, "b": 2}\n{"b": 3, "a": 4}\n', DictChunk, ["a", "b"], False),
        ("in.jsonl", '{"b": 1}\nbroken\n{"a": 2}\n', DictChunk, ["b", "a"], False),
    ],
)
def test_a_chunk_gives_the_same_values_by_row_and_by_column(tmp_path, name, content, chunk_class, names, is_uniform):
    (chunk,) = write_and_read(tmp_path / name, content, ("a",))
    assert chunk.column_names == names
    assert chunk.is_uniform == is_uniform
    assert isinstance(chunk, chunk_class)
    assert_consistent(chunk)


@given(
    st.sampled_from(["a,b\n", ",a,b\n", "a,,column_2\n"]),
    st.lists(st.lists(st.sampled_from(["", " ", "x", '"y,\nz"', '"P" q']), min_size=2, max_size=3), max_size=8),
    st.integers(1, 4),
)
def test_the_fast_and_the_slow_paths_give_the_same_rows(tmp_path_factory, header, records, chunk_rows):
    def read_rows_or_error():
        try:
            chunks = write_and_read(tmp_path_factory.getbasetemp() / "any.csv", content, ("a",))
        except JobError as error:
            return str(error)
        for chunk in chunks:
            assert_consistent(chunk)
        return [
            (line, list(row.items()), chunk.problems.get(line))
            for chunk in chunks
            for line, row in zip(chunk.line_numbers, chunk.rows, strict=True)
        ]

    content = header + "".join(",".join(cells) + "\n" for cells in records)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bulkgen.io.chunks.CHUNK_ROWS", chunk_rows)
        fast_result = read_rows_or_error()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bulkgen.io.delimited._parse_well_formed", lambda *_: None)
        patch.setattr("bulkgen.io.table._build_column_chunk", lambda *_: None)
        assert read_rows_or_error() == fast_result


@pytest.mark.parametrize("name, row", [("in.csv", "{}\n"), ("in.csv", '"{}\n"\n'), ("in.jsonl", '{{"a": "{}"}}\n')])
def test_long_rows_make_short_chunks(tmp_path, monkeypatch, name, row):
    monkeypatch.setattr("bulkgen.io.chunks.CHUNK_BYTES", 250)
    assert max(map(len, write_and_read(tmp_path / name, row.format("x" * 100) * 60))) == 3


def test_a_parquet_row_is_the_same_alone_as_among_the_others(tmp_path):
    dates_beyond_year_9999 = pa.array([0, 3_000_000], pa.date32())
    columns = {"day": dates_beyond_year_9999, "size": pa.array([2.1, None], pa.float32()), "tags": [["a"], []]}
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    (chunk,) = read_chunks(tmp_path / "in.parquet", ReadOptions())
    assert chunk.row(0) == {"day": "1970-01-01", "size": 2.1, "tags": ["a"]}
    assert_consistent(chunk)


def test_jsonl_columns_keep_their_values_across_chunks(ws, monkeypatch):
    monkeypatch.setattr("bulkgen.io.chunks.CHUNK_ROWS", 1)
    first = {"prompt": "a", "n": 1, "mixed": 1, "big": 2**70, "tags": [], "pair": {"x": 1}, "odd": {"x": 1}}
    second = {"prompt": "b", "n": 2.5, "mixed": "007", "big": 1, "tags": ["t"], "pair": {"x": 2}, "odd": {"y": 1}}
    ws.job([first | {"status": "s", "input_status": "t"}, second | {"late": True}])
    ws.run()
    assert {name: ws.column(name) for name in [*list(first)[1:], "late", "input_status", "input_input_status"]} == {
        "n": [1, 2.5],
        "mixed": ["1", "007"],
        "big": [str(2**70), "1"],
        "tags": [[], ["t"]],
        "pair": [{"x": 1}, {"x": 2}],
        "odd": ['{"x":1}', '{"y":1}'],
        "late": [None, True],
        "input_status": ["t", None],
        "input_input_status": ["s", None],
    }
