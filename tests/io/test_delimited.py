"""Tests of CSV and TSV files as people really save them, including those that break the rules for quotes."""

import csv
import io
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bulkgen import JobError
from bulkgen.io.chunks import ReadOptions
from bulkgen.io.formats import read_chunks

PRODUCTS = [{"sku": "007", "name": "Crème, rosé"}, {"sku": "8", "name": None}]


def read_rows(path, content, expected_columns=()):
    """Write the content to the path, and return the rows that bulkgen reads from it."""
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    chunks = read_chunks(path, ReadOptions(expected_columns=expected_columns))
    return [row for chunk in chunks for row in chunk.rows]


def read_cells(path, content):
    """Write the content to the path, check that no row fails, and return the cells of each row."""
    path.write_bytes(content.encode())
    chunks = list(read_chunks(path, ReadOptions(expected_columns=("code", "tool"))))
    assert not any(chunk.problems for chunk in chunks)
    return [list(row.values()) for chunk in chunks for row in chunk.rows]


@pytest.mark.parametrize("expected_columns", [(), ("name",)])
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
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content, expected_columns):
    assert read_rows(tmp_path / "in.CSV", content, expected_columns) == PRODUCTS


@pytest.mark.parametrize(
    "content, header, row_count",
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
def test_the_header_is_found(tmp_path, content, header, row_count):
    rows = read_rows(tmp_path / "in.csv", content, ("prompt",))
    assert list(rows[0]) == header
    assert len(rows) == row_count


def test_a_row_with_too_many_cells_fails_alone(ws):
    ws.write("in.csv", "id,prompt\na,one, two\nb,three\nc,four\n")
    ws.job(input="in.csv")
    ws.run()
    assert ws.column("status") == ["failed", "ok", "ok"]
    assert "Line 2" in ws.column("error_message")[0]


@given(st.text('ab1,;\t"\n\r \0', max_size=60), st.sampled_from([(), ("a",)]))
def test_no_text_makes_the_reader_crash(tmp_path_factory, text, expected_columns):
    with suppress(JobError):
        rows = read_rows(tmp_path_factory.getbasetemp() / "any.csv", text, expected_columns)
        assert all(isinstance(row, dict) for row in rows)


@given(
    st.lists(st.tuples(st.integers(1, 99).map(str), st.text('xy,;"\n', min_size=1).filter(str.strip)), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([[], [["Spring range"]], [["Spring range", ""], ["", ""]]]),
)
def test_what_a_csv_writer_writes_is_read_back(tmp_path_factory, rows, delimiter, title):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([*title, ["SKU", "Name"], *rows])
    result = read_rows(tmp_path_factory.getbasetemp() / "any.csv", text.getvalue(), ("name",))
    assert [(row["SKU"], row["Name"]) for row in result] == rows


@pytest.mark.parametrize("chunk_rows", [1, 2, 2000])
@pytest.mark.parametrize(
    "line, tool, note",
    [
        (r'"12\" rake",steel', '12" rake', "steel"),
        (r'"rake, 12\"","steel"', 'rake, 12"', "steel"),
        (r'"12\", wide",', '12", wide', None),
        ('"the \\"Best\\"\nrake",steel', 'the "Best"\nrake', "steel"),
        (r'"C:\tools\",steel', "C:\\tools\\", "steel"),
        (r'"a \""b\""",steel', r"a \"b\"", "steel"),
        (r"12\" rake,steel", r"12\" rake", "steel"),
        ('"Best" rake,"steel, ash"', '"Best" rake', "steel, ash"),
    ],
)
def test_escaped_and_stray_quotes_in_a_csv_are_read_as_text(tmp_path, monkeypatch, chunk_rows, line, tool, note):
    monkeypatch.setattr("bulkgen.io.chunks.CHUNK_ROWS", chunk_rows)
    cells = read_cells(tmp_path / "in.csv", f'code,tool,note\nT1,{line}\nT2,hoe,ash\nT3,"fork",oak\n')
    assert cells == [["T1", tool, note], ["T2", "hoe", "ash"], ["T3", "fork", "oak"]]


@pytest.mark.parametrize("chunk_rows", [1, 2, 2000])
@pytest.mark.parametrize("last_cells", [["fork", "oak"], ['"Old" fork', "oak"], ["fork", '6"'], ['"fork', "oak"]])
def test_a_tsv_that_quotes_nothing_keeps_its_rows(tmp_path, monkeypatch, chunk_rows, last_cells):
    monkeypatch.setattr("bulkgen.io.chunks.CHUNK_ROWS", chunk_rows)
    rows = [["T1", '"Rake of the', "year"], *[["T2", "hoe", "ash"]] * 5, ["T3", *last_cells]]
    assert read_cells(tmp_path / "in.tsv", "code\ttool\tnote\n" + "\n".join(map("\t".join, rows))) == rows


@given(st.lists(st.text('x\\",\n', min_size=1).filter(str.strip), min_size=1), st.sampled_from(",\t"))
def test_backslashes_in_a_well_formed_file_are_text(tmp_path_factory, texts, delimiter):
    rows = [["T1", text] for text in texts]
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([["code", "tool"], *rows])
    assert read_cells(tmp_path_factory.getbasetemp() / "any.csv", content.getvalue()) == rows
