"""Files as people really save them."""

import csv
import gzip
import io
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from workspace import ROOT

from bulkgen import JobError
from bulkgen.errors import RowError
from bulkgen.io import text_files
from bulkgen.io.cells import typed_cell, typed_value
from bulkgen.io.chunks import ColumnChunk, DictChunk, ReadOptions
from bulkgen.io.formats import read_chunks
from bulkgen.prompts.templates import Template

CLEAN = [{"sku": "007", "name": "Crème, rosé"}, {"sku": "8", "name": None}]


def read(folder, name, content, expected=(), **layout):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [row for batch in read_chunks(folder / name, ReadOptions(expected=expected, **layout)) for row in batch.rows]


@pytest.mark.parametrize("expected", [(), ("name",)])
@pytest.mark.parametrize(
    "content",
    [
        'sku,name\n007,"Crème, rosé"\n8,\n',
        "sku;name\r\n007;Crème, rosé\r\n;\r\n\r\n8".encode("utf-8-sig"),
        "sku\tname\r007\tCrème, rosé\r8\t\r".encode("utf-16"),
        "sep=|\nsku|name\n007|Crème, rosé\n8|",
        "Spring range;\n;\nsku;name\n007;Crème, rosé\n8;",
        "Spring range, 2026\nsku;name\n007;Crème, rosé\n8;",
        'sku, name\n007, "Crème, rosé"\n8, \n',
        'sku, name\n007,"Crème, rosé"\n8, \n',
        "Spring,2026,\nsku; name\n007; Crème, rosé\n8;\n",
        'sku,name,,\n007,"Crème, rosé",,\n8,,,\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content, expected):
    assert read(tmp_path, "in.CSV", content, expected) == CLEAN


@pytest.mark.parametrize(
    "content, header, count",
    [
        ("prompt\nHello, world\nOne, two\n", ["prompt"], 2),
        ('Prompts\nprompt\n"Hello" in French?\n', ["prompt"], 1),
        ("question\nWell, is it so?\nAnd then, what of it?\n", ["question"], 2),
        ("name\nPadlock\nKey\nHandle\n", ["name"], 3),
        ("name,colour,\nRose,red,x\nFern,green,z\n", ["name", "colour", "column_3"], 2),
        ("code,name,,\n1,a,x,y\n2,b,x,y\n", ["code", "name", "column_3", "column_4"], 2),
        ("Exported,2026-01-01\nItem,Name,Notes\n1,a,\n2,b,\n", ["Item", "Name", "Notes"], 2),
        (",name\n0,a\n1,b\n", ["name", "column_1"], 2),
    ],
)
def test_the_header_is_found(tmp_path, content, header, count):
    rows = read(tmp_path, "in.csv", content, ("prompt",))
    assert (list(rows[0]), len(rows)) == (header, count)


@pytest.mark.parametrize(
    "name, content, hint",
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
def test_an_ambiguous_or_broken_file_is_refused_with_the_cause(tmp_path, name, content, hint):
    with pytest.raises(JobError, match=hint):
        read(tmp_path, name, content, ("name",))


def test_a_named_encoding_and_gzip(tmp_path):
    assert read(tmp_path, "in.csv", "name\ncafé".encode("cp1252"), encoding="cp1252") == [{"name": "café"}]
    assert read(tmp_path, "in.jsonl.gz", gzip.compress(b'{"a": "\\ud800", "b": NaN}')) == [{"a": "\ufffd", "b": None}]


@pytest.mark.parametrize(
    "name, text", [("in.jsonl", '{{"prompt": "{}"}}\n{{"prompt": "b"}}'), ("in.csv", "prompt\n{}\nb")]
)
def test_a_row_above_the_limit_fails_alone(ws, monkeypatch, name, text):
    monkeypatch.setattr(text_files, "MAX_ROW_BYTES", 100)
    ws.write(name, text.format("x" * 500))
    ws.job(input=name)
    ws.run()
    assert ws.column("error_code") == ["invalid_input", None]


def test_a_row_with_too_many_cells_fails_alone(ws):
    ws.write("in.csv", "id,prompt\na,one, two\nb,three\nc,four\n")
    ws.job(input="in.csv")
    ws.run()
    assert ws.column("status") == ["failed", "ok", "ok"] and "Line 2" in ws.column("error_message")[0]


@given(st.text('ab1,;\t"\n\r \0', max_size=60), st.sampled_from([(), ("a",)]))
def test_no_text_makes_the_table_reader_crash(tmp_path_factory, text, expected):
    with suppress(JobError):
        assert all(isinstance(row, dict) for row in read(tmp_path_factory.getbasetemp(), "any.csv", text, expected))


@given(
    st.lists(st.tuples(st.integers(1, 99).map(str), st.text('xy,;"\n', min_size=1).filter(str.strip)), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([[], [["Spring range"]], [["Spring range", ""], ["", ""]]]),
)
def test_what_a_csv_writer_writes_is_read_back(tmp_path_factory, rows, delimiter, title):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([*title, ["SKU", "Name"], *rows])
    found = read(tmp_path_factory.getbasetemp(), "any.csv", text.getvalue(), ("name",))
    assert [(row["SKU"], row["Name"]) for row in found] == rows


def test_a_workbook_gives_what_its_cells_show(ws):
    book = openpyxl.Workbook()
    sheet = book.create_sheet("Range")
    for cells in (["Spring"], [], ["SKU", "Added", "Stock"], [7, date(2026, 3, 1), 2.0], ["x", None, "0"]):
        sheet.append(cells)
    sheet["A4"].number_format = "000"
    book.save(ws.folder / "in.xlsx")
    ws.job(input="in.xlsx", id="sku", prompt="{{ added }} {{ stock }}", where="stock != 0")
    ws.run()
    assert (ws.column("id"), ws.column("content")) == (["007", "x"], ["About 2026-03-01 2", None])
    assert '"Range"' in ws.refusal(sheet="Rnage")


def test_the_sample_catalogue_is_the_same_requests_as_csv_and_as_parquet(ws):
    prompt = "{{ name }}|{{ pot_litres }}|{{ height_cm }}|{{ price_gbp }}|{{ notes }}|{{ added }}"
    ws.job(id="sku", prompt=prompt, limits={"concurrency": 16})
    assert [ws.run(input=ROOT / "sample_data" / f"products.{kind}").requests for kind in ("csv", "parquet")] == [200, 0]


@pytest.mark.parametrize(
    "source, cell, value, expected",
    [
        ("{{ v }}", "2.0", 2.0, "2"),
        (
            "{{ v }}|{{ v | upper }}|{{ v | default('none') }}|{{ v > 1 }}|{{ v is none }}",
            None,
            float("nan"),
            "||none|false|true",
        ),
        (
            "{{ v > 9 }} {{ v * 2 }} {{ '%.2f' | format(v) }} {{ '{:.1f}'.format(v) }}",
            "10,5",
            10.5,
            "true 21 10.50 10.5",
        ),
        ("{{ v | float }}", "0,750", 0.75, "0.75"),
        ("{{ v in [5, 7] }} {{ {5: 'five'}[v] }} {{ v is number }}", "05", 5, "true five true"),
        ("{{ v }} {{ 'yes' if v else 'no' }}", "FALSE", False, "false no"),
        ("{{ v }}", "2026-03-01", datetime(2026, 3, 1), "2026-03-01"),
        ("{{ v }}", "a\r\nb", "a\rb", "a\nb"),
        ("{{ v }}", "12.5", Decimal("12.50"), "12.5"),
        ("{{ row['V'] }}", "{{ 6 * 7 }}", "{{ 6 * 7 }}", "{{ 6 * 7 }}"),
    ],
)
def test_a_template_sees_a_cell_as_it_sees_a_typed_value(source, cell, value, expected):
    assert Template("prompt", source, typed_cell).render({"v": cell}) == expected
    assert Template("prompt", source, typed_value).render({"v": value}) == expected


def test_nested_values_and_ambiguity_in_templates():
    source = "{{ order.items | join(', ') }}{{ '/' ~ order.note }}"
    assert (
        Template("prompt", source, typed_value).render({"order": {"items": ["x", None, True], "note": None}})
        == "x, , true/"
    )
    with pytest.raises(RowError, match="1,250"):
        Template("where", "v | float > 1", typed_cell, is_expression=True).value({"v": "1,250"})
    with pytest.raises(JobError, match="exact name"):
        Template("prompt", "{{ pot_size }}", typed_value).render({"Pot size": 1, "pot-size": 2})


def test_jsonl_columns_keep_their_values_across_batches(ws, monkeypatch):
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


def batches_of(path, content=None, expected=()):
    if content is not None:
        path.write_bytes(content.encode())
    return list(read_chunks(path, ReadOptions(expected=expected)))


def check_views_agree(batch):
    singly = [batch.row(index) for index in range(len(batch))]
    assert [list(row.items()) for row in singly] == [list(row.items()) for row in batch.rows]
    assert len(batch) == len(batch.lines) > 0 and batch.rows is batch.rows
    assert batch.names == list(dict.fromkeys(name for row in singly for name in row))
    assert batch.is_uniform == all(list(row) == batch.names for row in singly)
    for name in [*batch.names, "absent"]:
        assert batch.column(name) == [row.get(name) for row in singly]


@pytest.mark.parametrize(
    "name, content, kind, names, is_uniform",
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
def test_a_batch_gives_the_same_values_by_row_and_by_column(tmp_path, name, content, kind, names, is_uniform):
    (batch,) = batches_of(tmp_path / name, content, ("a",))
    assert isinstance(batch, kind) and (batch.names, batch.is_uniform) == (names, is_uniform)
    check_views_agree(batch)


@given(
    st.sampled_from(["a,b\n", ",a,b\n", "a,,column_2\n"]),
    st.lists(st.lists(st.sampled_from(["", " ", "x", '"y,\nz"', '"P" q']), min_size=2, max_size=3), max_size=8),
    st.integers(1, 4),
)
def test_the_quick_and_the_careful_way_give_the_same_rows(tmp_path_factory, header, records, batch_rows):
    def outcome():
        try:
            batches = batches_of(tmp_path_factory.getbasetemp() / "any.csv", content, ("a",))
        except JobError as error:
            return str(error)
        for batch in batches:
            check_views_agree(batch)
        return [
            (line, list(row.items()), batch.problems.get(line))
            for batch in batches
            for line, row in zip(batch.lines, batch.rows, strict=True)
        ]

    content = header + "".join(",".join(cells) + "\n" for cells in records)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bulkgen.io.chunks.CHUNK_ROWS", batch_rows)
        quick = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bulkgen.io.delimited._parse_at_once", lambda *_: None)
        patch.setattr("bulkgen.io.table._by_column", lambda *_: None)
        assert outcome() == quick


@pytest.mark.parametrize("name, row", [("in.csv", "{}\n"), ("in.csv", '"{}\n"\n'), ("in.jsonl", '{{"a": "{}"}}\n')])
def test_long_rows_make_short_batches(tmp_path, monkeypatch, name, row):
    monkeypatch.setattr("bulkgen.io.chunks.CHUNK_BYTES", 250)
    assert max(map(len, batches_of(tmp_path / name, row.format("x" * 100) * 60))) == 3


def test_a_parquet_row_alone_is_the_row_among_the_others(tmp_path):
    beyond_python = pa.array([0, 3_000_000], pa.date32())
    columns = {"day": beyond_python, "size": pa.array([2.1, None], pa.float32()), "tags": [["a"], []]}
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    (batch,) = batches_of(tmp_path / "in.parquet")
    assert batch.row(0) == {"day": "1970-01-01", "size": 2.1, "tags": ["a"]}
    check_views_agree(batch)


def test_broken_text_in_parquet_is_refused_though_nothing_reads_it(tmp_path):
    pq.write_table(pa.table({"a": pa.array([b"\xff"]).view(pa.string())}), tmp_path / "in.parquet")
    with pytest.raises(JobError, match="Parquet"):
        batches_of(tmp_path / "in.parquet")
