"""Tests filling a workbook, and carrying over the cells that no template fills."""

import datetime as dt
import re
import zipfile

import openpyxl
import pytest
import xlsxwriter

from bulkgen.errors import JobError

pytestmark = pytest.mark.usefixtures("numbered")
SOWN = dt.datetime(2026, 3, 1)


def run_job(ws, name="in.xlsx", **keys):
    defaults = {"input": name, "id": "code", "prompt": "{{ name }}", "fill": {"blurb": "{{ content }}"}}
    ws.job(**defaults | keys)
    ws.run()


def edit_part(path, part, pattern, replacement):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    parts[part], count = re.subn(pattern.encode(), replacement.encode(), parts[part])
    assert count
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


def load(ws, **options):
    return openpyxl.load_workbook(ws.folder / "shop.xlsx", **options)


@pytest.fixture
def plants(ws):
    """Write a workbook whose second sheet has a title, a table, formats, a merged cell and formulas."""
    with xlsxwriter.Workbook(ws.folder / "in.xlsx") as book:
        notes = book.add_worksheet("Notes")
        notes.write("A1", "Keep me")
        notes.write_formula("B1", "=SUM(Plants!D3:D5)", None, 13.5)
        sheet = book.add_worksheet("Plants")
        sheet.write("A1", "Spring list")
        sheet.write_row("A2", ["name", "code", "sown", "price", "blurb", "bed"])
        for line, name in enumerate(["ivy", "fern", "moss"], 3):
            sheet.write(f"A{line}", name)
            sheet.write(f"B{line}", line, book.add_format({"num_format": "000"}))
            sheet.write(f"C{line}", SOWN, book.add_format({"num_format": "d mmm"}))
            sheet.write_formula(f"D{line}", "=9/2", book.add_format({"num_format": "0.00 €"}), 4.5)
            sheet.write(f"E{line}", "old", book.add_format({"italic": True}))
        sheet.merge_range("F3:F5", "north")
        sheet.set_column("D:D", 30)
        sheet.write_comment("A4", "A comment")
    return ws.folder / "in.xlsx"


def test_a_full_copy_keeps_every_sheet_format_and_formula(ws, plants):
    run_job(ws, sheet="Plants", where="name != 'ivy'", fill={"blurb": "={{ content }}\x07_x0041_", "tip": "<new>"})
    ws.fill("shop.xlsx")
    book = load(ws)
    sheet = book["Plants"]
    assert list(book["Notes"].values) == [("Keep me", "=SUM(Plants!D3:D5)")]
    assert [cell.value for cell in sheet["G"]] == [None, "tip", None, "<new>", "<new>"]
    assert [cell.number_format for cell in sheet[4][1:4]] == ["000", "d mmm", "0.00 €"]
    assert (sheet["A1"].value, sheet["D4"].value, sheet["A4"].comment.text) == ("Spring list", "=9/2", "A comment")
    assert (sheet["E3"].value, sheet["E4"].data_type, sheet["E4"].font.italic) == ("old", "s", True)
    assert load(ws, data_only=True)["Plants"]["D4"].value == 4.5

    (ws.folder / "shop.xlsx").replace(plants)
    assert ws.run().requests == 0
    assert ws.column("blurb")[1] == "=fern #1\x07_x0041_"


def test_an_import_file_keeps_the_other_sheets_and_the_formats_of_its_cells(ws, plants):
    run_job(ws, sheet="Plants", where="name == 'fern'")
    ws.fill("shop.xlsx", all_columns=False, columns=["price", "bed"])
    book = load(ws)
    sheet = book["Plants"]
    assert list(book["Notes"].values) == [("Keep me", 13.5)]
    assert list(sheet.values) == [("code", "price", "blurb", "bed"), (4, 4.5, "fern #1", "north")]
    assert [cell.number_format for cell in sheet[2][:2]] == ["000", "0.00 €"]
    assert (int(sheet.column_dimensions["B"].width), sheet.merged_cells.ranges) == (30, set())


@pytest.mark.parametrize("heading, key", [("Code", "f"), ("SKU", "F-1"), ("item", "f")])
def test_an_import_file_has_no_trace_of_the_stock_on_any_sheet(ws, heading, key):
    with xlsxwriter.Workbook(ws.folder / "in.xlsx") as book:
        sheets = {
            "Plants": [["code", "name", "supplier"], ["f", "fern", "secret nursery"]],
            "Stock": [["Counted in May"], [heading, "shelf"], [key, "secret shelf"]],
            "Help": [["column", "meaning"], ["code", "our number"]],
        }
        for title, rows in sheets.items():
            sheet = book.add_worksheet(title)
            for line, row in enumerate(rows):
                sheet.write_row(line, 0, row)
        sheet.write_formula("C1", "=COUNTA(Stock!A:A)", None, 3)
    run_job(ws)
    ws.fill("shop.xlsx", all_columns=False)
    assert {sheet.title: list(sheet.values) for sheet in load(ws)} == {
        "Plants": [("code", "blurb"), ("f", "fern #1")],
        "Stock": [("Counted in May", None), (heading, "shelf")],
        "Help": [("column", "meaning", 3), ("code", "our number", None)],
    }
    with zipfile.ZipFile(ws.folder / "shop.xlsx") as archive:
        assert not any(b"secret" in archive.read(name) for name in archive.namelist())
    ws.fill("shop.xlsx", only_changed=True)
    assert load(ws)["Stock"]["B3"].value == "secret shelf"


def test_a_shared_formula_survives_the_filling_of_its_first_cell(ws, plants):
    part = "xl/worksheets/sheet2.xml"
    edit_part(plants, part, '<c r="E3".*?</c>', '<c r="E3"><f t="shared" ref="E3:E4" si="0">D3</f><v>4.5</v></c>')
    edit_part(plants, part, '<c r="E4".*?</c>', '<c r="E4"><f t="shared" si="0"/><v>4.5</v></c>')
    run_job(ws, sheet="Plants", where="name == 'ivy'")
    ws.fill("shop.xlsx")
    assert [cell.value for cell in load(ws)["Plants"]["E"][2:4]] == ["ivy #1", "=D4"]


def test_a_sheet_with_prefixes_and_no_addresses_can_be_filled(ws):
    book = openpyxl.Workbook()
    book.active.append(["code", "name"])
    book.active.append(["f", "fern", "beyond the header"])
    book.save(ws.folder / "in.xlsx")
    for pattern, replacement in ((r' r="\w+"', ""), (r"<(/?)(?=\w)", r"<\1x:"), ("xmlns=", "xmlns:x=")):
        edit_part(ws.folder / "in.xlsx", "xl/worksheets/sheet1.xml", pattern, replacement)
    run_job(ws)
    ws.fill("shop.xlsx")
    assert list(load(ws).active.values) == [
        ("code", "name", None, "blurb"),
        ("f", "fern", "beyond the header", "fern #1"),
    ]


def test_macros_and_the_calculation_chain_are_left_out(ws, plants):
    edit_part(
        plants,
        "[Content_Types].xml",
        "openxmlformats-officedocument.spreadsheetml.sheet",
        "ms-excel.sheet.macroEnabled",
    )
    edit_part(plants, "[Content_Types].xml", "</Types>", '<Override PartName="/xl/calcChain.xml"/></Types>')
    with zipfile.ZipFile(plants, "a") as archive:
        archive.writestr("xl/calcChain.xml", "<calcChain/>")
        archive.writestr("xl/vbaProject.bin", "")
    plants.rename(ws.folder / "in.xlsm")
    run_job(ws, "in.xlsm", sheet="Plants")
    ws.fill("shop.xlsx")
    with zipfile.ZipFile(ws.folder / "shop.xlsx") as archive:
        assert not re.search("calcChain|vba|macro", f"{archive.namelist()} {archive.read('[Content_Types].xml')}")


def write_row(ws, **cells):
    book = openpyxl.Workbook()
    book.active.append(["code", "name", *cells])
    book.active.append(["f", "fern", *cells.values()])
    book.save(ws.folder / "in.xlsx")


def test_a_formula_with_no_saved_value_is_kept_or_refused_but_never_blanked(ws):
    write_row(ws, price="=9/2")
    run_job(ws)
    ws.fill("shop.xlsx")
    assert load(ws).active["C2"].value == "=9/2"
    assert ws.fill(all_columns=False).endswith("code,blurb\nf,fern #1\n")
    for name in ("shop.csv", "shop.jsonl", "shop.parquet", "shop.xlsx"):
        with pytest.raises(JobError, match=r'"price" in row 2 .* no saved value'):
            ws.fill(name, only_changed=True)


def test_a_filled_cell_may_become_a_formula_with_no_saved_value(ws):
    write_row(ws, blurb="old")
    run_job(ws)
    ws.fill()
    write_row(ws, blurb="=B2")
    assert ws.run().requests == 0


def test_a_duration_in_a_column_of_mixed_types_is_plain_text(ws):
    book = openpyxl.Workbook()
    for row in (["code", "name", "soak"], ["f", "fern", dt.timedelta(hours=2)], ["m", "moss", "never"]):
        book.active.append(row)
    book.save(ws.folder / "in.xlsx")
    run_job(ws)
    assert ws.column("soak") == ["2:00:00", "never"]


def test_an_error_in_a_sheet_is_not_turned_into_a_blank(ws):
    write_row(ws, price="#N/A", blurb="#REF!")
    run_job(ws, fill={"blurb": "{{ content }}{{ row.price }}"})
    for _ in range(2):
        assert ws.fill(only_changed=True).endswith("f,fern,#N/A,fern #1\n")
        ws.run()


@pytest.mark.parametrize("name, template", [("in.jsonl", "{}\n"), ("in.json", "[{}]")])
def test_a_number_in_json_is_copied_as_it_was_written(ws, name, template):
    row = '{"code":1.0,"name":"fern","price":4.50,"rates":[1e400,0.98765432109876543210]'
    ws.write(name, template.format(row + "}"))
    run_job(ws, name, fill={"blurb": "{{ row.price }}"})
    assert ws.fill("shop.jsonl") == row + ',"blurb":"4.5"}\n'
    assert ws.fill().endswith('1.0,fern,4.50,"[1e400,0.98765432109876543210]",4.5\n')
