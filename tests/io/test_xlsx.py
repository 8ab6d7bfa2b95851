"""Tests of Excel workbooks as different programs write them."""

import re
import zipfile
from contextlib import suppress
from datetime import date, datetime, time

import openpyxl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from bulkgen import JobError
from bulkgen.io.chunks import ReadOptions
from bulkgen.io.formats import read_chunks

SHEET_PART = "xl/worksheets/sheet1.xml"
TOOLS = [{"code": "T1", "tool": "rake"}, {"code": "T2", "tool": "hoe"}]


def write_workbook(path, rows, customize=None, **options):
    """Write the rows to one sheet, and then call `customize` with the workbook and the sheet."""
    with xlsxwriter.Workbook(path, options) as book:
        sheet = book.add_worksheet()
        for index, cells in enumerate(rows):
            sheet.write_row(index, 0, cells)
        if customize:
            customize(book, sheet)
    return path


def rewrite_parts(path, edit=lambda name, xml: xml, rename=lambda name: name):
    """Change the XML or the name of each part of a workbook, to imitate another program."""
    with zipfile.ZipFile(path) as old:
        parts = {rename(name): edit(name, old.read(name).decode()) for name in old.namelist()}
    with zipfile.ZipFile(path, "w") as new:
        for name, xml in parts.items():
            new.writestr(name, xml)


def read_rows(path):
    return [row for chunk in read_chunks(path, ReadOptions()) for row in chunk.rows]


@pytest.fixture
def workbook_path(tmp_path):
    def add_second_sheet(book, sheet):
        book.add_worksheet("Older").write_column(0, 0, ["tool", "scythe"])

    return write_workbook(tmp_path / "in.xlsx", [[], ["code", "tool"], ["T1", "rake"], ["T2", "hoe"]], add_second_sheet)


@pytest.mark.parametrize(
    "pattern, replacement",
    [
        (r"schemas.openxmlformats.org/(spreadsheetml|officeDocument)/2006", r"purl.oclc.org/ooxml/\1"),
        (r"<fills.*</fills>", "<fills><fill/></fills>"),
        (r"<cellXfs.*</cellXfs>", ""),
        (r"<c r=", '<c s="99" r='),
        (r"<dimension [^>]*>", '<dimension ref="A1:A1"/>'),
        (r' r="[A-Z]*\d+"', ""),
        (r'Target="worksheets/', r'Target="/XL\\worksheets\\'),
        (r"<t>rake</t>", "<r><t>ra</t></r><r><rPr><b/></rPr><t>ke</t></r><rPh><t>reki</t></rPh>"),
    ],
)
def test_variations_in_the_xml_of_a_workbook_do_not_change_its_rows(workbook_path, pattern, replacement):
    rewrite_parts(workbook_path, lambda name, xml: re.sub(pattern, replacement, xml))
    assert read_rows(workbook_path) == TOOLS


@pytest.mark.parametrize("rename", [str.upper, lambda name: name.replace("/", "\\")])
def test_variations_in_the_names_of_parts_do_not_change_the_rows(workbook_path, rename):
    rewrite_parts(workbook_path, rename=rename)
    assert read_rows(workbook_path) == TOOLS


@pytest.mark.parametrize(
    "stored, number_format, value",
    [
        ("><v>0.30000000000000004</v>", "0.0", 0.3),
        ("><v>12345678901234567</v>", "0", 12345678901234567),
        ("><v>42</v>", "00000", "00042"),
        ("><v>42.0</v>", "00000", "00042"),
        ("><v>4.5</v>", "00000", 4.5),
        ("><v>46082</v>", "dd/mm/yyyy", date(2026, 3, 1)),
        ("><v>46082</v>", 31, date(2026, 3, 1)),
        ("><v>46082.5</v>", "dd/mm/yyyy", datetime(2026, 3, 1, 12)),
        ("><v>20260301</v>", "dd/mm/yyyy", 20260301),
        ('t="d"><v>2026-03-01T00:00:00</v>', "dd/mm/yyyy", date(2026, 3, 1)),
        ('t="d"><v>08:14:59.9999999998</v>', "hh:mm", time(8, 15)),
        ('t="e"><f>1/0</f><v>#DIV/0!</v>', "0", None),
        ('t="str"><v>#N/A</v>', "@", "#N/A"),
        ('t="inlineStr"><is><t>a_x000A_b_x005F_x0041_</t></is>', "@", "a\nb_x0041_"),
        ('t="b"><v>0</v>', "0", False),
    ],
)
def test_the_value_of_a_cell_depends_on_its_type_and_number_format(tmp_path, stored, number_format, value):
    def add_cell(book, sheet):
        sheet.write(1, 1, 777, book.add_format({"num_format": number_format}))

    path = write_workbook(tmp_path / "in.xlsx", [["code", "value"], ["T1"]], add_cell)
    rewrite_parts(path, lambda name, xml: xml.replace("><v>777</v>", f" {stored}"))
    assert read_rows(path) == [{"code": "T1", "value": value}]


def test_dates_may_count_from_1904(tmp_path):
    rows = [["day"], [date(2026, 3, 1)]]
    path = write_workbook(tmp_path / "in.xlsx", rows, date_1904=True, default_date_format="d mmm yy")
    assert read_rows(path) == [{"day": date(2026, 3, 1)}]


def test_a_merged_cell_fills_existing_rows_and_adds_none(tmp_path, monkeypatch):
    monkeypatch.setattr("bulkgen.io.chunks.CHUNK_ROWS", 2)
    monkeypatch.setattr("bulkgen.io.workbook.READ_BYTES", 7)

    def add_merges(book, sheet):
        for cells, text in {"A1:B2": "Tools", "A3:A4": "code", "B3:B4": "tool", "B5:B8": "rake", "A7:A8": "T3"}.items():
            sheet.merge_range(cells, text)

    path = write_workbook(tmp_path / "in.xlsx", [[], [], [], [], ["T1"], ["T2"], [], [], ["T4"]], add_merges)
    assert [tuple(row.values()) for row in read_rows(path)] == [
        ("T1", "rake"),
        ("T2", "rake"),
        ("T3", "rake"),
        ("T4", None),
    ]


def test_a_cell_in_the_far_corner_adds_only_one_row(tmp_path):
    path = write_workbook(
        tmp_path / "in.xlsx", [["tool"], ["rake"]], lambda book, sheet: sheet.write("XFD1048576", "end")
    )
    assert [chunk.line_numbers for chunk in read_chunks(path, ReadOptions(expected_columns=("tool",)))] == [
        [2, 1_048_576]
    ]


@pytest.mark.parametrize("limit", ["MAX_SHEET_BYTES", "MAX_SHARED_STRINGS_BYTES"])
def test_a_workbook_that_unpacks_past_a_limit_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(f"bulkgen.io.workbook.{limit}", 5000)
    with pytest.raises(JobError, match="unpacks to"):
        read_rows(write_workbook(tmp_path / "in.xlsx", [[f"tool {n}"] for n in range(500)]))


@given(st.sampled_from([SHEET_PART, "xl/workbook.xml", "xl/styles.xml", "xl/sharedStrings.xml"]), st.data())
def test_no_damage_makes_the_reader_crash(tmp_path_factory, part, data):
    def damage(name, xml):
        if name != part:
            return xml
        start, end = data.draw(st.sampled_from([match.span() for match in re.finditer(r"\w+", xml)]))
        return xml[:start] + data.draw(st.sampled_from(["", "x", "-1", "1e999", "99999", "d", "<"])) + xml[end:]

    path = write_workbook(tmp_path_factory.getbasetemp() / "any.xlsx", [["code", "count"], ["T1", 2]])
    rewrite_parts(path, damage)
    with suppress(JobError):
        read_rows(path)


def test_a_workbook_gives_what_its_cells_show(ws):
    book = openpyxl.Workbook()
    sheet = book.create_sheet("Range")
    for cells in (["Spring"], [], ["SKU", "Added", "Stock"], [7, date(2026, 3, 1), 2.0], ["x", None, "0"]):
        sheet.append(cells)
    sheet["A4"].number_format = "000"
    book.save(ws.folder / "in.xlsx")
    ws.job(input="in.xlsx", id="sku", prompt="{{ added }} {{ stock }}", where="stock != 0")
    ws.run()
    assert ws.column("id") == ["007", "x"]
    assert ws.column("content") == ["About 2026-03-01 2", None]
    assert '"Range"' in ws.refusal(sheet="Rnage")
