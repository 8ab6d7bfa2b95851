"""Tests of the lines under a header that are not rows, and of real rows that look like them."""

import pytest

from bulkgen import JobError
from bulkgen.io.chunks import ReadNotes, ReadOptions
from bulkgen.io.formats import read_chunks

TOOLS = "code,tool,price\nT1,rake,12.50\nT2,hoe,8\n"


def read_first_column(tmp_path, content, **options):
    path = tmp_path / "in.csv"
    path.write_bytes(content.encode())
    chunks = list(read_chunks(path, ReadOptions(**options)))
    assert not any(chunk.problems for chunk in chunks)
    return [next(iter(row.values())) for chunk in chunks for row in chunk.rows]


@pytest.mark.parametrize("chunk_rows", [3, 4, 2000])
@pytest.mark.parametrize(
    "ending",
    [
        "TOTAL:,,99\n",
        ',Grand total,"$1,020.50"\n',
        "Summe,,20.5",
        "Total for spring,,20.50\n",
        ",,20.5\n",
        "Total,,\n",
        "Total,2 products,20.5\n",
        "Subtotal,,20.5\nVAT 20%,,4.1\nTotal,,24.6\nAverage,,10.25\n",
        "Toplam,,20.5\n",
        "TRAILER,2\n",
        "(2 rows)\n",
        "\nPrices include all taxes\n",
        "Exported on 3 March 2026,,\n",
        "Printed by:,Ann,\nPage 1 of 1",
        "Total,,20.5\n\nEnd of report\n",
        "\x1a",
    ],
)
def test_totals_and_footers_are_left_out(tmp_path, monkeypatch, chunk_rows, ending):
    monkeypatch.setattr("bulkgen.io.chunks.CHUNK_ROWS", chunk_rows)
    assert read_first_column(tmp_path, TOOLS + ending) == ["T1", "T2"]


@pytest.mark.parametrize(
    "line", ["code,tool,price", '\ufeff"Code",Tool ,PRICE', "Subtotal,,20.5", "hoe Total,,8", "----,----,-----"]
)
def test_headers_and_subtotals_between_rows_are_left_out(tmp_path, line):
    assert read_first_column(tmp_path, f"{TOOLS}{line}\nT3,fork,5\n") == ["T1", "T2", "T3"]


@pytest.mark.parametrize(
    "content",
    [
        f"Spring range\n{TOOLS}Spring range\ncode,tool,price\n",
        f"Here is the table:\n```csv\n{TOOLS}```\nShall I add more, or is that enough?\n",
        "code\nT1\ncode\nT2\n",
        "code,price\nT1,2\nT2,3\nTotal,5\n",
    ],
)
def test_what_surrounds_a_table_is_left_out(tmp_path, content):
    assert read_first_column(tmp_path, content) == ["T1", "T2"]


@pytest.mark.parametrize(
    "content",
    [
        TOOLS + "T3,Total,20.5\n",
        TOOLS + "T3\n",
        TOOLS + ",Tell me about forks,\n",
        "tool,price\nrake,2\nhoe,3\nTotal,4\n",
        "tool,price\nrake,2\nhoe,3\nTotal Edger,5\n",
        "tool,note,price\nrake,steel,2\nhoe,ash,3\nEdger Total,,4\n",
        "tool,note\nrake,steel\nhoe,ash\nLong handled fork,\n",
        "word,count,french\nrake,20,\ntotal,7,\nhoe,3,\n",
        "word,french\nrake,\nhoe,\ntotal,\n",
        "word\nrake\nWord\ntotal\n",
        "prompt,seed\nWrite a line about rakes,1\nWrite a line about hoes,2\nNote: write about forks,\n",
    ],
)
def test_a_row_that_resembles_a_footer_is_kept(tmp_path, content):
    assert len(read_first_column(tmp_path, content)) == 3


def test_the_totals_of_a_long_table_are_left_out(tmp_path):
    rows = "".join(f"T{number},2\n" for number in range(2500))
    notes = ReadNotes()
    assert len(read_first_column(tmp_path, f"code,price\n{rows}Total,5000\n", notes=notes)) == 2500
    assert 'line 2502 ("Total, 5000")' in notes.warning


def test_the_header_of_a_table_with_other_columns_is_refused(tmp_path):
    with pytest.raises(JobError, match=r"Line 4 .*tool, code, price.* other columns"):
        read_first_column(tmp_path, TOOLS + "tool,code,price\nfork,T3,5\n")


def test_a_run_names_the_totals_and_a_data_table_keeps_them(ws):
    ws.write("in.csv", TOOLS + "Total,,20.5\n")
    ws.job(input="in.csv", id="code", prompt="{{ tool }} of {{ range | length }}", data={"range": "in.csv"})
    assert ws.run().exit_code == 0
    assert ws.column("id") == ["T1", "T2"]
    assert all(text.endswith("of 3") for text in ws.column("content"))
    assert 'line 4 ("Total, 20.5")' in ws.warnings


@pytest.mark.parametrize("units", [",,€", "-,-,(per item)"])
def test_a_row_of_units_under_the_header_is_left_out(tmp_path, units):
    assert read_first_column(tmp_path, TOOLS.replace("price\n", f"price\n{units}\n")) == ["T1", "T2"]
    assert read_first_column(tmp_path, "size\nM\nL\n") == ["M", "L"]
