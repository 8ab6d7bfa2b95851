"""Tests of input that is cut off, was never calculated, is too large, or has another program's leftovers in it."""

import json

import openpyxl
import pyarrow as pa
import pytest
import xlsxwriter

from bulkgen import JobError
from bulkgen.errors import RowError
from bulkgen.io.cells import convert_cell, to_builtin
from bulkgen.io.chunks import ReadOptions
from bulkgen.io.formats import read_chunks
from bulkgen.prompts.templates import Template


def read(path, content=None):
    """Return the rows of an input and their problems, after writing the content to it if there is any."""
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    chunks = list(read_chunks(path, ReadOptions()))
    problems = {line: problem for chunk in chunks for line, problem in chunk.problems.items()}
    return [row for chunk in chunks for row in chunk.rows], problems


def write_with_openpyxl(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)


def write_with_xlsxwriter(path, rows):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for index, row in enumerate(rows):
            sheet.write_row(index, 0, row)


@pytest.mark.parametrize("ending", ["T2", "T2,ho", 'T2,hoe,"ash, or', 'T2,"ho'])
def test_the_row_in_which_a_file_is_cut_off_fails_and_keeps_its_id(tmp_path, ending):
    rows, problems = read(tmp_path / "in.csv", f"code,tool,note\nT1,rake,steel\n{ending}")
    assert [row["code"] for row in rows] == ["T1", "T2"]
    assert list(problems) == [3]
    assert "cut off" in problems[3]


@pytest.mark.parametrize("rows", ["T1,rake,steel\nT2,hoe\n", "T1,rake\nT2,hoe", "T1,rake,steel\nT2,hoe,"])
def test_a_short_last_row_is_accepted_if_the_file_looks_whole(tmp_path, rows):
    assert not read(tmp_path / "in.csv", f"code,tool,note\n{rows}")[1]


def test_a_file_that_ends_inside_a_character_is_called_cut_off(tmp_path):
    with pytest.raises(JobError, match="cut off"):
        read(tmp_path / "in.csv", "tool\nhoué".encode()[:-1])


@pytest.mark.parametrize("write", [write_with_openpyxl, write_with_xlsxwriter])
@pytest.mark.parametrize(
    "keys",
    [
        {"prompt": "{{ tool }} for {{ price }}"},
        {"prompt": "{{ row | tojson }}"},
        {"prompt": "{{ tool }}", "where": "price > 1"},
        {"prompt": "{{ rows[0].price }}", "id": None, "group": "code"},
    ],
)
def test_a_row_that_uses_an_unsaved_formula_fails(ws, write, keys):
    write(ws.folder / "in.xlsx", [["code", "tool", "price"], ["T1", "rake", "=6*2"], ["T2", "hoe", 8]])
    ws.job(**{"input": "in.xlsx", "id": "code"} | keys)
    ws.run()
    assert ws.columns("id", "status") == [("T1", "failed"), ("T2", "ok")]
    assert "the formula =6*2 has no saved value" in ws.column("error_message")[0]


def test_unsaved_formulas_that_no_row_needs_are_harmless(ws):
    rows = [["code", "tool", "tax"], ["T1", "rake", "=6*2"], [None, None, "=6*2"], ["Total", None, "=SUM(C2:C3)"]]
    write_with_openpyxl(ws.folder / "in.xlsx", rows)
    ws.write("rules.py", "def check(row, text):\n    assert row['tax'] is None\n")
    ws.job(input="in.xlsx", id="code", prompt="{{ tool }}", check="rules.py:check")
    ws.run()
    assert ws.columns("id", "status") == [("T1", "ok")]


def test_a_data_table_with_an_unsaved_formula_is_refused(ws):
    write_with_openpyxl(ws.folder / "sizes.xlsx", [["size"], ["=1+1"]])
    ws.job([{"tool": "hoe"}], prompt="{{ tool }} {{ sizes }}", data={"sizes": "sizes.xlsx"})
    assert "row 2: the formula =1+1" in ws.refusal()


@pytest.mark.parametrize(
    "cell, number", [("1.5E+03", 1500), ("1e-05", 0.00001), ("-2,5E2", -250), ("12E3", 12000), (".5", 0.5)]
)
def test_a_number_with_an_exponent_compares_as_a_number_and_prints_as_written(cell, number):
    source = f"{{{{ x }}}} {{{{ x | tojson }}}} {{{{ x > -999 and x == {number:f} }}}} {{{{ x | int }}}}"
    assert Template("prompt", source, convert_cell).render({"x": cell}) == f'{cell} "{cell}" true {int(number)}'


def test_a_code_that_looks_like_an_exponent_stays_text():
    assert (
        Template("prompt", "{{ x + '-A' if x }} {{ x == '0E1' }}", convert_cell).render({"x": "0E5"}) == "0E5-A false"
    )
    assert type(to_builtin(convert_cell("12E3"))) is str


def test_a_row_of_too_many_values_is_not_parsed(tmp_path):
    crowded = json.dumps({"points": [[]] * 400_000})
    rows, problems = read(tmp_path / "in.jsonl", f"{crowded}\n{json.dumps({'text': crowded})}\n")
    assert rows == [{}, {"text": crowded}]
    assert "lists and objects" in problems[1]
    with pytest.raises(JobError, match="lists and objects"):
        read(tmp_path / "in.json", f"[{crowded}]")


def test_a_line_of_too_many_cells_is_not_split(tmp_path):
    commas = "," * 1_100_000
    rows, problems = read(tmp_path / "in.csv", f'code,tool\nT1,hoe\nT2,x{commas}\nT3,"x{commas}"\n')
    assert [row["code"] for row in rows] == ["T1", None, "T3"]
    assert problems == {3: "it has more than 2,000 columns"}


@pytest.mark.parametrize("line", [f"stop = {'[' * 2000}{']' * 2000}", f"{'a.' * 2000}b = 1"], ids=["lists", "keys"])
def test_a_deeply_nested_job_file_is_refused(ws, line):
    ws.write("job.toml", f'input = "in.jsonl"\n[params]\n{line}\n')
    assert "job.toml is nested more than" in ws.refusal()


@pytest.mark.parametrize(
    "cells, tool", [(' "hoe, long", ash', "hoe, long"), (' "hoe" ,ash', "hoe"), (' "hoe\nlong", "ash"', "hoe\nlong")]
)
def test_spaces_around_a_quoted_cell_are_ignored(tmp_path, cells, tool):
    rows, problems = read(tmp_path / "in.csv", f'code,tool,note\nT1,{cells}\nT2," ""Old"" rake",oak\n')
    assert [list(row.values()) for row in rows] == [["T1", tool, "ash"], ["T2", ' "Old" rake', "oak"]]
    assert not problems


@pytest.mark.parametrize(
    "name, content", [("in.csv", "\ufeffa\n1\n\ufeff2\n\ufeff"), ("in.jsonl", '\ufeff{"a":"1"}\n\ufeff{"a":"2"}\n')]
)
def test_the_byte_order_marks_of_joined_files_are_ignored(tmp_path, name, content):
    assert read(tmp_path / name, content) == ([{"a": "1"}, {"a": "2"}], {})


@pytest.mark.parametrize("row_count", [1, 3000])
@pytest.mark.parametrize("row", ['{"tool": "hoe"}', '{\n  "tool": "hoe"\n}'])
def test_rows_inside_an_object_are_refused_with_their_key(tmp_path, row, row_count):
    rows = ",\n".join([row] * row_count)
    with pytest.raises(JobError, match='under the key "items"'):
        read(tmp_path / "in.json", f'{{"page": 1, "items": [\n{rows}\n]}}\n')


def test_a_broken_first_line_of_jsonl_fails_alone(tmp_path):
    rows, problems = read(tmp_path / "in.jsonl", '{"tools": [\n{"tool": "hoe"}\n{"tool": "rake"}\n')
    assert rows[1:] == [{"tool": "hoe"}, {"tool": "rake"}]
    assert list(problems) == [1]


@pytest.mark.parametrize("leftover", ["cache-00aa11bb22cc33dd_00000_of_00002.arrow", "upper.arrow"])
def test_only_the_data_files_of_a_saved_dataset_are_read(tmp_path, leftover):
    for name in ("data-0.arrow", leftover):
        table = pa.table({"file": [name]})
        with pa.ipc.new_stream(tmp_path / name, table.schema) as writer:
            writer.write_table(table)
    if not leftover.startswith("cache"):
        (tmp_path / "state.json").write_text('{"_data_files": [{"filename": "data-0.arrow"}]}')
    assert read(tmp_path)[0] == read(tmp_path / "*.arrow")[0] == [{"file": "data-0.arrow"}]


def test_the_files_that_describe_a_folder_are_not_rows(tmp_path):
    for name in ("rows.jsonl", "manifest.json", "dataset_info.json", "~$rows.xlsx", "README.md", "LICENSE.txt"):
        (tmp_path / name).write_text(json.dumps({"file": name}))
    assert read(tmp_path) == ([{"file": "rows.jsonl"}], {})


def test_a_code_fence_around_jsonl_is_ignored(tmp_path):
    assert read(tmp_path / "in.jsonl", '```jsonl\n{"a": 1}\n{"a": 2}\n```') == ([{"a": 1}, {"a": 2}], {})


def test_an_error_that_a_spreadsheet_saved_as_text_is_blank():
    assert Template("prompt", "{{ x | default('any') }}", convert_cell).render({"x": "#DIV/0!"}) == "any"


def test_a_dot_among_decimal_commas_prints_but_is_not_compared(ws):
    ws.write("in.csv", "id;price;stock\na;4,5;1.200\nb;6;30\n")
    ws.job(input="in.csv", prompt="{{ stock if stock }} {{ stock | tojson }}")
    ws.run()
    assert ws.column("content")[0].endswith('1.200 "1.200"')
    assert ws.column("stock") == ["1.200", "30"]
    ws.run(where="stock > 10")
    assert ws.column("status") == ["failed", "ok"]
    assert "1.200 could be 1.2 or 1200" in ws.column("error_message")[0]


@pytest.mark.parametrize("date", ["31/01/2024", "2024/01/31", "31 Jan 2024", "31.01.2024 10:30"])
def test_a_date_in_another_form_is_not_ordered_against_an_iso_date(date):
    assert Template("prompt", "{{ day }} {{ [day] }}", convert_cell).render({"day": date}) == f'{date} ["{date}"]'
    with pytest.raises(RowError, match="YYYY-MM-DD"):
        Template("prompt", "{{ '2024-06-01' < day }}", convert_cell).render({"day": date})


@pytest.mark.parametrize("keys", [{}, {"prompt": "{{ item }}", "each": {"item": "messages"}}])
def test_a_cell_of_deeply_nested_json_fails_alone(ws, keys):
    ws.write("in.csv", f'id,messages\na,{"[" * 600}{"]" * 600}\nb,"[{{""role"": ""user"", ""content"": ""hi""}}]"\n')
    ws.job(input="in.csv", **keys)
    ws.run()
    assert ws.column("status") == ["failed", "ok"]
    assert "nested more than" in ws.column("error_message")[0]


@pytest.mark.parametrize("keys", [{"group": "id"}, {"data": {"rows_of": "in.csv"}}])
def test_a_dot_among_decimal_commas_is_not_compared_in_a_group_or_a_table(ws, keys):
    ws.write("in.csv", "id;price;stock\na;4,5;1.200\n")
    ws.job(input="in.csv", prompt=f"{{{{ {'rows' if 'group' in keys else 'rows_of'}[0].stock > 10 }}}}", **keys)
    assert "1.200 could be 1.2 or 1200" in ws.refusal()


def test_a_data_table_keeps_its_total_with_a_warning(ws):
    ws.write("fees.csv", "fee,reason,amount\npost,parcel,4\nwrap,gift,2\nTotal,,6\n")
    ws.job([{"tool": "hoe"}], prompt="{{ tool }} {{ fees[-1].amount }}", data={"fees": "fees.csv"})
    ws.run()
    assert ws.column("content") == ["About hoe 6"]
    assert '[data] fees has rows that look like totals, headers or footers: line 4 ("Total, 6")' in ws.warnings


def test_a_data_table_behind_a_cover_sheet_is_named(ws):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Spring price list"])
    workbook.create_sheet("Fees").append(["fee", "amount"])
    workbook.save(ws.folder / "fees.xlsx")
    ws.job([{"tool": "hoe"}], prompt="{{ tool }} {{ fees }}", data={"fees": "fees.xlsx"})
    ws.plan()
    assert 'If the table is on "Fees"' in ws.warnings
