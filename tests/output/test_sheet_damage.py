"""What a spreadsheet or a wrong sort does to a sheet is no edit, and what an editor types is kept."""

import json

import openpyxl
import pytest
from provider import MockAnswer
from workspace import prompt_rows

from bulkgen.errors import JobError
from bulkgen.output.sheet_damage import find_encoding_damage, is_error_value


def answer_with(ws, provider, *texts, **keys):
    provider.script = lambda request: MockAnswer(texts[int(request.prompt.split()[1])])
    ws.job(prompt_rows(len(texts)), **{"review": "required"} | keys)
    ws.run()


def type_in_workbook(ws, heading, value):
    path = ws.review("sheet.xlsx")
    book = openpyxl.load_workbook(path)
    header, line = book.worksheets[0].iter_rows()
    line[[cell.value for cell in header].index(heading)].value = value
    book.save(path)
    return ws.apply(name="sheet.xlsx")


@pytest.mark.parametrize(
    "shown, returned, is_damaged",
    [
        ("耐寒", "??", True),
        ("Covers 2 m² of soil", "Covers 2 m? of ground", True),
        ("Green 🌿", "Green ??", True),
        ("Grün", "GrÃ¼n", True),
        ("Grün", "Gr\ufffdn", True),
        ("From the city", "From Wroc?aw", True),
        ("A café fern.", "Need a fern?", False),
        ("Cold…", "Cold?", False),
        ("Grün.", "Wirklich grün??", False),
        ("See the shop", "See shop?id=3", False),
    ],
)
def test_encoding_damage_is_told_from_an_edit(shown, returned, is_damaged):
    assert bool(find_encoding_damage(shown, returned)) is is_damaged


def test_error_values_are_told_from_hashtags():
    assert all(map(is_error_value, ["#NAME?", "#DIV/0!", "#N/A", "#¿NOMBRE?", "#WERT!", "Err:509", "#####"]))
    assert not any(map(is_error_value, ["#garden", "#Spring!", "#1", "#FFAA00"]))


@pytest.mark.parametrize("columns", [["content"], ["id", "decision"], ["seen"]])
def test_a_sheet_that_was_sorted_in_part_is_refused(ws, provider, columns):
    answer_with(ws, provider, "A tall tree.", "A low shrub.")
    lines = [line | {"decision": "approve"} for line in ws.review()]
    with pytest.raises(JobError, match="sorted"):
        ws.apply(
            [line | {name: other[name] for name in columns} for line, other in zip(lines, lines[::-1], strict=True)]
        )
    assert ws.column("content") == [None, None]


def test_labels_may_be_exchanged_and_a_text_may_be_copied(ws, provider):
    answer_with(ws, provider, "sun", "shade", "A tall tree.")
    assert ws.decide(q0={"content": "shade"}, q1={"content": "sun"}).edited == 2
    assert ws.decide(q0={"content": "A tall tree."}).edited == 1


def test_a_wrong_encoding_refuses_the_whole_sheet(ws, provider):
    answer_with(ws, provider, "Łąka", "Meadow")
    with pytest.raises(JobError, match="encoding"):
        ws.decide(q0={"content": "??ka"}, q1="approve")
    assert ws.column("content") == [None, None]


@pytest.mark.parametrize("value", ["#NAME?", "=- hardy"])
def test_a_failed_formula_does_not_clear_a_field(ws, provider, value):
    ws.write("s.json", json.dumps({"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "string"}}}))
    answer_with(ws, provider, '{"a": "x", "b": "y"}', schema="s.json")
    assert type_in_workbook(ws, "b", value).invalid == 1


@pytest.mark.parametrize("value, edited", [("1.5", 1), (1.5, 0)])
def test_only_a_number_cell_can_have_been_reformatted(ws, provider, value, edited):
    answer_with(ws, provider, "1.50")
    assert type_in_workbook(ws, "content", value).edited == edited


def test_an_empty_file_is_refused_unless_there_was_nothing_to_review(ws, provider):
    answer_with(ws, provider, "Fern")
    openpyxl.Workbook().save(ws.folder / "blank.xlsx")
    ws.write("blank.csv", "\ufeff\r\n")
    ws.write("cut.csv", "id,content,decision,note,seen\r\n")
    for name in ("blank.xlsx", "blank.csv", "cut.csv"):
        with pytest.raises(JobError):
            ws.apply(name=name)
    ws.decide(q0="approve")
    for name in ("none.csv", "none.xlsx"):
        ws.review(name)
        assert not ws.apply(name=name).problems


def test_a_note_comes_back_until_a_decision_follows(ws, provider, maybe_lose_journal):
    answer_with(ws, provider, "Fern")
    assert ws.decide(q0={"note": "Which pot?"}).noted == 1
    maybe_lose_journal()
    (line,) = ws.review()
    assert line["note"] == "Which pot?"
    ws.apply([line | {"decision": "approve", "note": ""}])
    assert ws.review(with_decided=True)[0]["note"] == ""


@pytest.mark.usefixtures("numbered")
def test_a_sheet_shows_the_text_that_a_draft_replaces(ws):
    for prompt in ("old", "new"):
        ws.job([{"id": "a", "prompt": prompt}], review="required")
        ws.run()
        (line,) = ws.review(f"{prompt}.csv")
        ws.decide(a="approve")
    assert (line["replaces"], line["content"]) == ("old #1", "new #1")


@pytest.mark.usefixtures("numbered")
def test_an_edit_reaches_new_rows_that_share_it_and_outlasts_its_row_s_absence(ws, maybe_lose_journal):
    def run(*ids):
        ws.job([{"id": name, "prompt": name[0]} for name in ids], dedupe=True)
        return ws.run().requests

    run("a1", "b1")
    ws.decide(a1={"content": "Mine."}, b1={"content": "Also mine."})
    run("a1")
    maybe_lose_journal()
    assert run("a1", "a2", "b1") == 0 and ws.column("content") == ["Mine.", "Mine.", "Also mine."]
