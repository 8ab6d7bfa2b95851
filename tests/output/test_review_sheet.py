"""Tests the review sheet and page, including the changes that spreadsheet programs and editors make to a sheet."""

import csv
import json
import shutil
import subprocess

import openpyxl
import pytest
from browser import UNSAFE_HTML, visit
from provider import MockAnswer
from workspace import prompt_rows

from bulkgen.errors import JobError
from bulkgen.output.reformatting import is_reformatted

FIELDS = {
    "title": {"type": "string"},
    "bullets": {"type": "array", "items": {"type": "string"}},
    "height": {"type": "number"},
    "hardy": {"type": "boolean"},
    "note": {"type": ["string", "null"]},
}
LISTING = {"title": "=Fern", "bullets": ["- a", "b"], "height": 1.5, "hardy": True, "note": "007"}
AWKWARD_TEXTS = [
    "1.50",
    "2026-03-01",
    "true",
    "007",
    "- a\r\n- b ",
    "=1+1",
    "'=x",
    "5012345678901",
    "10%",
    "é🌿\x0b;\t,",
    "<r>a</r>",
]


def run_schema_job(ws, provider):
    provider.script = lambda request: MockAnswer(json.dumps(LISTING))
    ws.write("s.json", json.dumps({"type": "object", "properties": FIELDS, "required": ["title", "note"]}))
    ws.job([{"sku": "007", "title": "=Old", "stock": 1}], id="sku", prompt="{{ title }}", schema="s.json")
    ws.run()


def run_awkward_texts_job(ws, provider):
    provider.script = lambda request: MockAnswer(AWKWARD_TEXTS[int(request.prompt.split()[1])])
    ws.job(prompt_rows(len(AWKWARD_TEXTS)))
    ws.run()


def test_a_workbook_has_inputs_and_fields_as_text_and_a_dropdown(ws, provider):
    run_schema_job(ws, provider)
    workbook = openpyxl.load_workbook(ws.review("sheet.xlsx"))
    header, line = workbook.worksheets[0].iter_rows()
    assert [cell.value for cell in header] == [
        "id",
        "input_title",
        *list(FIELDS)[:4],
        "output_note",
        "decision",
        "note",
        "seen",
    ]
    assert [cell.value for cell in line[:7]] == ["007", "=Old", "=Fern", "- a\nb", "1.5", "true", "007"]
    assert {cell.data_type for cell in line[:7]} == {"s"}
    assert line[3].alignment.wrap_text
    assert workbook.worksheets[0].data_validations.dataValidation[0].formula1 == '"approve,reject"'


@pytest.mark.parametrize(
    "edits, expected",
    [
        ({"height": "2,5", "hardy": "FALSE"}, {"height": 2.5, "hardy": False}),
        ({"bullets": "c\r\n\r\n d", "output_note": "7"}, {"bullets": ["c", "d"]}),
        ({"output_note": ""}, {"note": None}),
        ({"title": ""}, "title"),
        ({"height": "tall"}, "height"),
        ({"height": "1,250"}, "without a comma"),
    ],
)
def test_fields_are_read_by_their_types(ws, provider, edits, expected):
    """`expected` is the fields that change, or else part of the reason why the edit is invalid."""
    run_schema_job(ws, provider)
    applied = ws.decide(**{"007": edits})
    if isinstance(expected, str):
        assert expected in applied.problems[0].reason
        assert json.loads(ws.column("content")[0]) == LISTING
    else:
        assert json.loads(ws.column("content")[0]) == LISTING | expected


@pytest.mark.parametrize(
    "original, returned",
    [
        ("1.50", "1,5"), ("007", "7"), ("1250", "1,250"), ("10%", "10.00%"), ("5012345678901", "5.01235E+12"),
        ("2026-03-01", "46082"), ("2026-03-01T12:00:00", "46082,5"), ("10:30", "0.4375"), ("- Oak", "=- Oak"),
        ("true", "TRUE"), ("false", "FALSCH"), ("2026-03-01", "01/03/2026"), ("2026-03-01", "3/1/26"),
        ("2026-03-01", "01.03.2026"), ("2026-03-01", "2026-03-01T00:00:00"), ("3/4", "04-Mar"), ("3/4", "2026-03-04"),
        ("14:30", "2:30:00 PM"), ("1 March 2026", "01-Mar-26"),
    ],
)  # fmt: skip
def test_a_reformatted_value_is_not_an_edit(original, returned):
    assert is_reformatted(original, returned)


@pytest.mark.parametrize(
    "original, returned",
    [("1.5", "15"), ("5", "-5"), ("£5", "$5"), ("true", "false"),
     ("2026-03-01", "2026-01-03"), ("2026-03-01", "02/03/2026"), ("Fern", "fern"), ("2 pots", "2.0 pots"),
     ("30-40", "30-140"), ("10-100", "10-1000"), ("50-150", "50-50"), ("2-4", "2-4-6"), ("30-40", "30-40-50"),
     ("10 May 2026", "5 Oct 2026")],
)  # fmt: skip
def test_a_different_value_is_an_edit(original, returned):
    assert not is_reformatted(original, returned)


def test_an_editor_may_rearrange_the_sheet(ws, provider):
    run_awkward_texts_job(ws, provider)
    lines = [line | {"id": "1E+3", "mine": "x"} for line in reversed(ws.review())][:-1]
    lines[0]["decision"] = " Approved"
    lines[1]["content"] = "Edited."
    grid = [["Spring review"], [], [name.upper() for name in lines[0]], *(list(line.values()) for line in lines), [""]]
    with (ws.folder / "sheet.csv").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows(grid)
    applied = ws.apply()
    assert (applied.approved, applied.edited, applied.problems) == (1, 1, [])
    assert ws.column("content")[-2] == "Edited."


@pytest.mark.parametrize("written_as, saved_as", [("xlsx", "xlsx"), ("csv", "xlsx"), ("csv", "csv"), ("xlsx", "csv")])
def test_saving_a_sheet_in_libreoffice_is_not_an_edit(ws, provider, written_as, saved_as):
    if not shutil.which("soffice"):
        pytest.skip("needs LibreOffice")
    run_awkward_texts_job(ws, provider)
    ws.review(f"sheet.{written_as}")
    utf8_filter = "Text - txt - csv (StarCalc):44,34,76"
    command = ["soffice", f"-env:UserInstallation={(ws.folder / 'profile').as_uri()}", "--headless"]
    command += [f"--infilter={utf8_filter}"] if written_as == "csv" else []
    command += [
        "--convert-to",
        f"csv:{utf8_filter}" if saved_as == "csv" else "xlsx",
        "--outdir",
        "saved",
        f"sheet.{written_as}",
    ]
    subprocess.run(command, cwd=ws.folder, check=True, capture_output=True)
    applied = ws.apply(name=f"saved/sheet.{saved_as}")
    assert (applied.edited, applied.problems) == (0, [])


def test_a_file_that_cannot_be_read_is_reported_and_not_overwritten(ws, provider):
    run_awkward_texts_job(ws, provider)
    ws.review()
    text = (ws.folder / "sheet.csv").read_text("utf-8-sig")
    for content, message in (
        (text.encode("cp1252", "replace"), "CSV UTF-8"),
        (text.replace("content", "text").encode(), '"content"'),
    ):
        ws.write("sheet.csv", content)
        for command in (ws.apply, ws.review):
            with pytest.raises(JobError, match=message):
                command()
        assert (ws.folder / "sheet.csv").read_bytes() == content


def test_the_page_works_by_keyboard_and_keeps_decisions_after_a_reload(ws, provider, page):
    provider.script = lambda request: MockAnswer(f"={request.prompt} {UNSAFE_HTML}\r\n")
    ws.job(prompt_rows(70), review="required")
    ws.run()
    visit(page, ws.review("review.html"))
    for key in ("j", "a", "r", *"Dry", "Escape", "j", "e", "Control+a", *"Edited", "Escape"):
        page.keyboard.press(key)
    page.reload()
    page.wait_for_selector("body.ready")
    assert page.inner_text("#tally") == "67 undecided, 1 approved, 1 edited, 1 rejected"
    page.fill("#search", "q6")
    page.click("#approve-all")
    page.fill("#search", "")
    page.select_option("#filter", "undecided")
    assert page.inner_text("#count") == "The first 50 of 56 of 70 rows"
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(ws.folder / "saved.csv")
    applied = ws.apply(name="saved.csv")
    assert (applied.approved, applied.edited, applied.rejected, applied.problems) == (12, 1, 1, [])
    assert ws.columns("review", "review_note")[:3] == [("approved", None), ("rejected", "Dry"), ("edited", None)]
    assert ws.column("content")[2] == "Edited"


def test_applying_a_file_that_is_not_a_sheet_exits_with_2(ws, provider):
    run_awkward_texts_job(ws, provider)
    ws.write("feed.csv", "sku,name\nA,tee\n")
    assert "not a sheet" in ws.cli("apply", "job.toml", "feed.csv", code=2).stderr


def test_a_sheet_of_all_texts_shows_earlier_decisions_and_does_not_repeat_them(ws):
    ws.job(prompt_rows(3), review="required")
    ws.run()
    assert "decided" not in ws.review()[0]
    ws.decide(q0={"decision": "approve", "note": "Good"}, q1={"content": "Mine"})
    ws.cli("review", "job.toml", "all.csv", "--all")
    shown = {line["id"]: (line["decided"], line["decision"]) for line in ws.table("all.csv")}
    assert shown == {"q0": ("approved: Good", ""), "q1": ("edited", ""), "q2": ("", "")}
    applied = ws.apply(name="all.csv")
    assert (applied.approved, applied.edited, applied.problems) == (0, 0, [])
