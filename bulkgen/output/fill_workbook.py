"""Writes a filled copy of a workbook, which keeps its other sheets and the formats of its cells.

openpyxl would drop the saved values of formulas, which an importer reads, and hold every sheet in memory. So this
module copies the workbook's parts as they are, and rewrites only what has to change.

In a full copy, every cell stays where it was. Otherwise rows and columns move up, so formulas give way to their saved
values, and whatever refers to a range of the sheet is left out.
"""

import posixpath
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from itertools import count
from pathlib import Path
from string import digits
from typing import Any
from xml.etree.ElementTree import Element
from zipfile import ZIP_DEFLATED, ZipFile

from openpyxl.formula.translate import Translator
from openpyxl.utils.cell import column_index_from_string, get_column_letter

from bulkgen.errors import JobError
from bulkgen.io.cells import format_value
from bulkgen.io.workbook import Sheet, Workbook
from bulkgen.io.xlsx import UNREADABLE_FILE_ERRORS, CellReader, choose_sheet
from bulkgen.output.exports import check_cell_length, format_cell
from bulkgen.output.fill_writer import FilledRow, FillLayout, require_saved_values
from bulkgen.output.sheet_xml import find_child, has_saved_value, local_name, prefixed, rewrite_sheet, set_cell_value

# The calculation chain lists cells that may no longer be formulas, and a .xlsx file cannot have macros.
DROPPED_PART = re.compile(r"calcchain\.xml|vbaproject")
LINK_TO_DROPPED_PART = re.compile(rb"<[^<>]*(?:calcChain\.xml|vbaProject)[^<>]*/>", re.IGNORECASE)
MACRO_CONTENT_TYPE = b"application/vnd.ms-excel.sheet.macroEnabled.main+xml"
PLAIN_CONTENT_TYPE = b"application/vnd.openxmlformats-officedocument.spreadsheetml.sheet.main+xml"
# These children of a sheet do not depend on where its cells are.
POSITION_FREE_ELEMENTS = ("sheetFormatPr", "pageMargins")


def write_filled_workbook(
    path: Path, source: Path, sheet_name: str | None, layout: FillLayout, rows: Iterable[FilledRow], *, is_full: bool
) -> None:
    """Write a copy of the workbook `source`, in which the input's sheet has these rows."""
    with _translate_errors(source), ZipFile(source) as archive, ZipFile(path, "w", ZIP_DEFLATED) as target:
        workbook = Workbook(archive)
        sheet = choose_sheet(workbook, sheet_name)
        editor = _SheetEditor(workbook, sheet, layout, iter(rows), is_full=is_full)
        folder, name = posixpath.split(sheet.part)
        sheet_links = posixpath.join(folder, "_rels", f"{name}.rels")
        other_sheets = {other.part for other in workbook.sheets} - {sheet.part}
        for part, entry in workbook.zip_entries.items():
            if entry.is_dir() or DROPPED_PART.search(part) or (part == sheet_links and not is_full):
                continue
            content: Iterable[bytes] = workbook.iter_bytes(part)
            if part == sheet.part:
                content = rewrite_sheet(content, editor.change)
            elif part in other_sheets and not is_full and _refers_to(workbook, part, sheet):
                content = rewrite_sheet(content, _replace_formulas)
            elif part.endswith((".rels", "[content_types].xml")):
                listing = LINK_TO_DROPPED_PART.sub(b"", b"".join(content))
                content = [listing.replace(MACRO_CONTENT_TYPE, PLAIN_CONTENT_TYPE)]
            with target.open(entry.filename, "w") as file:
                file.writelines(content)


@contextmanager
def _translate_errors(source: Path) -> Iterator[None]:
    """Raise JobError for damage in a part of the workbook that reading its rows did not reach."""
    try:
        yield
    except (*UNREADABLE_FILE_ERRORS, zlib.error) as error:
        raise JobError(f"{source} cannot be copied ({error}). Save it again as xlsx, or name a .csv file.") from None


class _SheetEditor:
    """Changes the elements of the input's sheet as they stream past. Columns are counted from 0."""

    def __init__(
        self, workbook: Workbook, sheet: Sheet, layout: FillLayout, rows: Iterator[FilledRow], *, is_full: bool
    ) -> None:
        self._is_full = is_full
        self._rows = rows
        self._next_row = next(rows, None)
        self._line = 0
        self._written_lines = count(1)
        # This holds the shared formulas whose first cell was filled, by their ids.
        self._orphaned_formulas: dict[str | None, Translator] = {}

        self._columns = layout.input_positions
        new_names = [name for name in layout.names if name not in self._columns]
        self._header_line, width = _measure_sheet(workbook, sheet, layout, needs_width=bool(new_names))
        self._columns |= zip(new_names, count(width), strict=False)
        self._new_headings = dict(zip(new_names, new_names, strict=True))
        self._written_names = sorted(layout.names, key=self._columns.__getitem__)

    def change(self, element: Element) -> Element | None:
        """Return a row or another child of the sheet as it should be written, or None to leave it out."""
        name = local_name(element)
        if name == "row":
            return self._change_row(element)
        if self._is_full:
            return None if name == "dimension" else element
        if name == "cols":
            return self._select_column_styles(element)
        return element if name in POSITION_FREE_ELEMENTS else None

    def _change_row(self, element: Element) -> Element | None:
        self._line = _next_line(self._line, element)
        row = self._next_row
        if self._line == self._header_line:
            row = FilledRow(self._line, {}, self._new_headings)
        elif row and row.line == self._line:
            self._next_row = next(self._rows, None)
        elif self._is_full:
            row = FilledRow(self._line, {}, {})
        else:
            return None

        cells = _index_cells(element)
        for name, value in row.changes.items():
            self._write_cell(cells.setdefault(self._columns[name], Element(prefixed("c", element))), name, value)
        line = self._line
        if self._is_full:
            element.attrib.pop("spans", None)
        else:
            line = next(self._written_lines)
            cells = dict(enumerate(self._select_cells(element, cells, row)))
            element.attrib.clear()
        element.set("r", str(line))
        element[:] = [cells[index] for index in sorted(cells)]
        for index, cell in cells.items():
            cell.set("r", f"{get_column_letter(index + 1)}{line}")
            if self._orphaned_formulas:
                self._unshare_formula(cell)
        return element

    def _write_cell(self, cell: Element, name: str, value: Any) -> None:
        formula = find_child(cell, "f")
        if formula is not None and formula.get("t") == "shared" and formula.text:
            address = f"{get_column_letter(self._columns[name] + 1)}{self._line}"
            self._orphaned_formulas[formula.get("si")] = Translator(f"={formula.text}", address)
        if not isinstance(value, int | float):
            value = format_cell(value)
            check_cell_length(value, name, self._line, "Name a .csv file.")
        set_cell_value(cell, value)

    def _unshare_formula(self, cell: Element) -> None:
        """Spell out a cell's formula, if the cell that it was shared from no longer has it."""
        formula = find_child(cell, "f")
        if formula is not None and (translator := self._orphaned_formulas.get(formula.get("si"))):
            formula.attrib.clear()
            formula.text = translator.translate_formula(cell.get("r")).removeprefix("=")

    def _select_cells(self, element: Element, cells: dict[int, Element], row: FilledRow) -> Iterator[Element]:
        """Yield the cells of the written columns, each with a value of its own."""
        values = row.cells | row.changes
        require_saved_values(row, self._written_names)
        for name in self._written_names:
            cell = cells.get(self._columns[name], Element(prefixed("c", element)))
            if not has_saved_value(cell):
                self._write_cell(cell, name, values.get(name))  # It may have been part of a merged cell.
            _replace_formula(cell)
            yield cell

    def _select_column_styles(self, element: Element) -> Element | None:
        """Move the widths and styles of the written columns to their new positions."""
        selected = []
        for position, name in enumerate(self._written_names, 1):
            for style in element:
                if int(style.get("min", 0)) <= self._columns[name] + 1 <= int(style.get("max", 0)):
                    moved = copy(style)
                    moved.attrib = style.attrib | {"min": str(position), "max": str(position)}
                    selected.append(moved)
        element[:] = selected
        return element if selected else None


def _measure_sheet(workbook: Workbook, sheet: Sheet, layout: FillLayout, *, needs_width: bool) -> tuple[int, int]:
    """Return the line of the header and, if it is needed, the number of columns up to the last that has a value."""
    reader = CellReader(workbook)
    header_line = 0
    width = 0
    line = 0
    for row in workbook.iter_elements(sheet.part, "row"):
        line = _next_line(line, row)
        cells = list(map(format_value, reader.read_row(row)))
        width = max([width, *(number for number, cell in enumerate(cells, 1) if cell)])
        if not header_line and cells == layout.input_header:
            header_line = line
            if not needs_width:
                break
    if not header_line:
        raise JobError("The workbook changed while it was being read. Run the command again.")
    return header_line, width


def _next_line(previous_line: int, row: Element) -> int:
    return max(previous_line + 1, int(float(row.get("r") or 0)))


def _index_cells(row: Element) -> dict[int, Element]:
    """Return a row's cells by column. A cell without an address follows the one before it."""
    cells = {}
    index = -1
    for cell in row:
        if local_name(cell) == "c":
            address = cell.get("r")
            index = column_index_from_string(address.rstrip(digits)) - 1 if address else index + 1
            cells[index] = cell
    return cells


def _refers_to(workbook: Workbook, part: str, sheet: Sheet) -> bool:
    """Return whether a formula in the part may refer to the sheet, by its title or through a table."""
    title = sheet.title.replace("'", "''")
    formulas = (formula.text or "" for row in workbook.iter_elements(part, "row") for formula in row.iter("f"))
    return any(f"{title}!" in formula or f"{title}'!" in formula or "[" in formula for formula in formulas)


def _replace_formulas(element: Element) -> Element:
    if local_name(element) == "row":
        for cell in element:
            _replace_formula(cell)
    return element


def _replace_formula(cell: Element) -> None:
    """Remove a cell's formula if it has a saved value, which then stands for it."""
    formula = find_child(cell, "f")
    if formula is not None and has_saved_value(cell):
        cell.remove(formula)
        cell.attrib.pop("cm", None)
