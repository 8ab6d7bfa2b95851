"""The sheet, and what spreadsheet programs and editors do to it."""

import csv
import json
import shutil
import subprocess

import openpyxl
import pytest
from browser import MARKUP, visit
from provider import Say
from workspace import asks

from bulkgen.errors import JobError
from bulkgen.output.review_cells import is_respelling

FIELDS = {
    "title": {"type": "string"},
    "bullets": {"type": "array", "items": {"type": "string"}},
    "height": {"type": "number"},
    "hardy": {"type": "boolean"},
    "note": {"type": ["string", "null"]},
}
LISTING = {"title": "=Fern", "bullets": ["- a", "b"], "height": 1.5, "hardy": True, "note": "007"}
AWKWARD = [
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


def with_fields(ws, provider):
    provider.script = lambda seen: Say(json.dumps(LISTING))
    ws.write("s.json", json.dumps({"type": "object", "properties": FIELDS, "required": ["title", "note"]}))
    ws.job([{"sku": "007", "title": "=Old", "stock": 1}], id="sku", prompt="{{ title }}", schema="s.json")
    ws.run()


def with_awkward_texts(ws, provider):
    provider.script = lambda seen: Say(AWKWARD[int(seen.prompt.split()[1])])
    ws.job(asks(len(AWKWARD)))
    ws.run()


def test_the_layout(ws, provider):
    with_fields(ws, provider)
    book = openpyxl.load_workbook(ws.review("sheet.xlsx"))
    header, line = book.worksheets[0].iter_rows()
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
    assert {cell.data_type for cell in line[:7]} == {"s"} and line[3].alignment.wrap_text
    assert book.worksheets[0].data_validations.dataValidation[0].formula1 == '"approve,reject"'


@pytest.mark.parametrize(
    "typed, changed",
    [
        ({"height": "2,5", "hardy": "FALSE"}, {"height": 2.5, "hardy": False}),
        ({"bullets": "c\r\n\r\n d", "output_note": "7"}, {"bullets": ["c", "d"]}),
        ({"output_note": ""}, {"note": None}),
        ({"title": ""}, "title"),
        ({"height": "tall"}, "height"),
        ({"height": "1,250"}, "without a comma"),
    ],
)
def test_fields_are_read_by_their_types(ws, provider, typed, changed):
    with_fields(ws, provider)
    applied = ws.decide(**{"007": typed})
    if isinstance(changed, str):
        assert changed in applied.problems[0].reason and json.loads(ws.column("content")[0]) == LISTING
    else:
        assert json.loads(ws.column("content")[0]) == LISTING | changed


@pytest.mark.parametrize(
    "shown, typed",
    [
        ("1.50", "1,5"), ("007", "7"), ("1250", "1,250"), ("10%", "10.00%"), ("5012345678901", "5.01235E+12"),
        ("true", "TRUE"), ("false", "FALSCH"), ("2026-03-01", "01/03/2026"), ("2026-03-01", "3/1/26"),
        ("2026-03-01", "01.03.2026"), ("2026-03-01", "2026-03-01T00:00:00"), ("3/4", "04-Mar"), ("3/4", "2026-03-04"),
        ("14:30", "2:30:00 PM"), ("1 March 2026", "01-Mar-26"),
    ],
)  # fmt: skip
def test_a_respelling_is_no_change(shown, typed):
    assert is_respelling(shown, typed)


@pytest.mark.parametrize(
    "shown, typed",
    [("1.5", "15"), ("5", "-5"), ("£5", "$5"), ("true", "false"),
     ("2026-03-01", "2026-01-03"), ("2026-03-01", "02/03/2026"), ("Fern", "fern"), ("2 pots", "2.0 pots"),
     ("30-40", "30-140"), ("10-100", "10-1000"), ("50-150", "50-50"), ("2-4", "2-4-6"), ("30-40", "30-40-50"),
     ("10 May 2026", "5 Oct 2026")],
)  # fmt: skip
def test_these_are_changes(shown, typed):
    assert not is_respelling(shown, typed)


def test_an_editor_may_rearrange_the_sheet(ws, provider):
    with_awkward_texts(ws, provider)
    lines = [line | {"id": "1E+3", "mine": "x"} for line in reversed(ws.review())][:-1]
    lines[0]["decision"], lines[1]["content"] = " Approved", "Hers."
    grid = [["Spring review"], [], [name.upper() for name in lines[0]], *(list(line.values()) for line in lines), [""]]
    with (ws.folder / "sheet.csv").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows(grid)
    applied = ws.apply()
    assert (applied.approved, applied.edited, applied.problems) == (1, 1, []) and ws.column("content")[-2] == "Hers."


@pytest.mark.parametrize("ours, theirs", [("xlsx", "xlsx"), ("csv", "xlsx"), ("csv", "csv"), ("xlsx", "csv")])
def test_libreoffice_changes_nothing(ws, provider, ours, theirs):
    if not shutil.which("soffice"):
        pytest.skip("needs LibreOffice")
    with_awkward_texts(ws, provider)
    ws.review(f"sheet.{ours}")
    utf8 = "Text - txt - csv (StarCalc):44,34,76"
    command = ["soffice", f"-env:UserInstallation={(ws.folder / 'profile').as_uri()}", "--headless"]
    command += [f"--infilter={utf8}"] if ours == "csv" else []
    command += ["--convert-to", f"csv:{utf8}" if theirs == "csv" else "xlsx", "--outdir", "saved", f"sheet.{ours}"]
    subprocess.run(command, cwd=ws.folder, check=True, capture_output=True)
    applied = ws.apply(name=f"saved/sheet.{theirs}")
    assert (applied.edited, applied.problems) == (0, [])


def test_a_file_that_cannot_be_read_is_named_and_kept(ws, provider):
    with_awkward_texts(ws, provider)
    ws.review()
    text = (ws.folder / "sheet.csv").read_text("utf-8-sig")
    for content, cause in (
        (text.encode("cp1252", "replace"), "CSV UTF-8"),
        (text.replace("content", "text").encode(), '"content"'),
    ):
        ws.write("sheet.csv", content)
        for act in (ws.apply, ws.review):
            with pytest.raises(JobError, match=cause):
                act()
        assert (ws.folder / "sheet.csv").read_bytes() == content


def test_the_page_by_keyboard_and_after_a_reload(ws, provider, page):
    provider.script = lambda seen: Say(f"={seen.prompt} {MARKUP}\r\n")
    ws.job(asks(70), review="required")
    ws.run()
    visit(page, ws.review("review.html"))
    for key in ("j", "a", "r", *"Dry", "Escape", "j", "e", "Control+a", *"Hers", "Escape"):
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
    assert ws.column("content")[2] == "Hers"


def test_a_note_with_no_decision_is_pointed_out(ws, provider):
    with_awkward_texts(ws, provider)
    assert ws.apply([ws.review()[0] | {"note": "Mention the handle"}]).problems == [] and "Line 2" in ws.warnings


def test_a_file_that_is_no_sheet_is_exit_2(ws, provider):
    with_awkward_texts(ws, provider)
    ws.write("feed.csv", "sku,name\nA,tee\n")
    assert "no sheet" in ws.cli("apply", "job.toml", "feed.csv", code=2).stderr
