"""Lines that break the rules of CSV, TSV or JSONL."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bulkgen.io.chunks import ReadOptions
from bulkgen.io.formats import read_chunks


def cells_of(path, content):
    path.write_bytes(content.encode())
    batches = list(read_chunks(path, ReadOptions(expected=("code", "tool"))))
    assert not any(batch.problems for batch in batches)
    return [list(row.values()) for batch in batches for row in batch.rows]


@pytest.mark.parametrize("batch_rows", [1, 2, 2000])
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
def test_odd_quotes_in_a_csv(tmp_path, monkeypatch, batch_rows, line, tool, note):
    monkeypatch.setattr("bulkgen.io.chunks.CHUNK_ROWS", batch_rows)
    found = cells_of(tmp_path / "in.csv", f'code,tool,note\nT1,{line}\nT2,hoe,ash\nT3,"fork",oak\n')
    assert found == [["T1", tool, note], ["T2", "hoe", "ash"], ["T3", "fork", "oak"]]


@pytest.mark.parametrize("batch_rows", [1, 2, 2000])
@pytest.mark.parametrize("last", [["fork", "oak"], ['"Old" fork', "oak"], ["fork", '6"'], ['"fork', "oak"]])
def test_a_tsv_that_quotes_nothing_keeps_its_rows(tmp_path, monkeypatch, batch_rows, last):
    monkeypatch.setattr("bulkgen.io.chunks.CHUNK_ROWS", batch_rows)
    rows = [["T1", '"Rake of the', "year"], *[["T2", "hoe", "ash"]] * 5, ["T3", *last]]
    assert cells_of(tmp_path / "in.tsv", "code\ttool\tnote\n" + "\n".join(map("\t".join, rows))) == rows


@given(st.lists(st.text('x\\",\n', min_size=1).filter(str.strip), min_size=1), st.sampled_from(",\t"))
def test_backslashes_in_a_file_that_keeps_the_rules_are_text(tmp_path_factory, texts, delimiter):
    rows = [["T1", text] for text in texts]
    csv.writer(content := io.StringIO(), delimiter=delimiter).writerows([["code", "tool"], *rows])
    assert cells_of(tmp_path_factory.getbasetemp() / "any.csv", content.getvalue()) == rows


def test_a_very_wide_line_fails_alone(ws):
    ws.write("in.csv", "prompt,id\nrake,a\n" + ",".join(["hoe"] * 3000) + "\nfork,c\n")
    ws.job([{"prompt": "rake"}, {f"key{n}": n for n in range(3000)}, {"prompt": "fork"}])
    for name in ("in.csv", "in.jsonl"):
        ws.run(input=name, output=f"{name}.parquet")
        assert ws.column("error_code", f"{name}.parquet") == [None, "invalid_input", None]
