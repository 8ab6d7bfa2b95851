"""Workbooks as different programs write them."""

import re
import zipfile
from contextlib import suppress
from datetime import date, datetime, time

import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from bulkgen import JobError
from bulkgen.io.chunks import ReadOptions
from bulkgen.io.formats import read_chunks

SHEET = "xl/worksheets/sheet1.xml"
TOOLS = [{"code": "T1", "tool": "rake"}, {"code": "T2", "tool": "hoe"}]


def write(path, rows, then=None, **options):
    with xlsxwriter.Workbook(path, options) as book:
        sheet = book.add_worksheet()
        for line, cells in enumerate(rows):
            sheet.write_row(line, 0, cells)
        if then:
            then(book, sheet)
    return path


def rewrite(path, text=lambda name, xml: xml, rename=lambda name: name):
    with zipfile.ZipFile(path) as old:
        parts = {rename(name): text(name, old.read(name).decode()) for name in old.namelist()}
    with zipfile.ZipFile(path, "w") as new:
        for name, xml in parts.items():
            new.writestr(name, xml)


def rows_of(path):
    return [row for batch in read_chunks(path, ReadOptions()) for row in batch.rows]


@pytest.fixture
def tools(tmp_path):
    def older(book, sheet):
        book.add_worksheet("Older").write_column(0, 0, ["tool", "scythe"])

    return write(tmp_path / "in.xlsx", [[], ["code", "tool"], ["T1", "rake"], ["T2", "hoe"]], older)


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
def test_the_spelling_of_a_workbook_does_not_change_its_rows(tools, pattern, replacement):
    rewrite(tools, lambda name, xml: re.sub(pattern, replacement, xml))
    assert rows_of(tools) == TOOLS


@pytest.mark.parametrize("rename", [str.upper, lambda name: name.replace("/", "\\")])
def test_nor_do_the_names_of_its_parts(tools, rename):
    rewrite(tools, rename=rename)
    assert rows_of(tools) == TOOLS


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
def test_a_cell_gives_what_it_means(tmp_path, stored, number_format, value):
    def cell(book, sheet):
        sheet.write(1, 1, 777, book.add_format({"num_format": number_format}))

    path = write(tmp_path / "in.xlsx", [["code", "value"], ["T1"]], cell)
    rewrite(path, lambda name, xml: xml.replace("><v>777</v>", f" {stored}"))
    assert rows_of(path) == [{"code": "T1", "value": value}]


def test_dates_that_count_from_1904(tmp_path):
    rows = [["day"], [date(2026, 3, 1)]]
    path = write(tmp_path / "in.xlsx", rows, date_1904=True, default_date_format="d mmm yy")
    assert rows_of(path) == [{"day": date(2026, 3, 1)}]


def test_a_merge_fills_rows_of_data_and_makes_no_new_one(tmp_path, monkeypatch):
    monkeypatch.setattr("bulkgen.io.chunks.CHUNK_ROWS", 2)
    monkeypatch.setattr("bulkgen.io.workbook.READ_BYTES", 7)

    def merges(book, sheet):
        for cells, text in {"A1:B2": "Tools", "A3:A4": "code", "B3:B4": "tool", "B5:B8": "rake", "A7:A8": "T3"}.items():
            sheet.merge_range(cells, text)

    path = write(tmp_path / "in.xlsx", [[], [], [], [], ["T1"], ["T2"], [], [], ["T4"]], merges)
    assert [tuple(row.values()) for row in rows_of(path)] == [
        ("T1", "rake"),
        ("T2", "rake"),
        ("T3", "rake"),
        ("T4", None),
    ]


def test_a_cell_in_the_far_corner_costs_nothing(tmp_path):
    path = write(tmp_path / "in.xlsx", [["tool"], ["rake"]], lambda book, sheet: sheet.write("XFD1048576", "end"))
    assert [batch.lines for batch in read_chunks(path, ReadOptions(expected=("tool",)))] == [[2, 1_048_576]]


@pytest.mark.parametrize("limit", ["MAX_SHEET_BYTES", "MAX_SHARED_TEXT_BYTES"])
def test_a_workbook_that_unpacks_past_a_limit_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(f"bulkgen.io.workbook.{limit}", 5000)
    with pytest.raises(JobError, match="unpacks to"):
        rows_of(write(tmp_path / "in.xlsx", [[f"tool {n}"] for n in range(500)]))


@given(st.sampled_from([SHEET, "xl/workbook.xml", "xl/styles.xml", "xl/sharedStrings.xml"]), st.data())
def test_no_damage_makes_the_reader_crash(tmp_path_factory, part, data):
    def damage(name, xml):
        if name != part:
            return xml
        start, end = data.draw(st.sampled_from([each.span() for each in re.finditer(r"\w+", xml)]))
        return xml[:start] + data.draw(st.sampled_from(["", "x", "-1", "1e999", "99999", "d", "<"])) + xml[end:]

    path = write(tmp_path_factory.getbasetemp() / "any.xlsx", [["code", "count"], ["T1", 2]])
    rewrite(path, damage)
    with suppress(JobError):
        rows_of(path)
