"""Writes a filled copy of a workbook, which keeps its other sheets and the formats of its cells.

openpyxl would drop the saved values of formulas, which an importer reads, and hold every sheet in memory. So this
module copies the workbook's parts as they are, and rewrites only what has to change.

In a full copy, every cell stays where it was. Otherwise rows and columns move up, so formulas give way to their saved
values, and whatever refers to a range of the sheet is left out.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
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
from bulkgen.io.workbook import Sheet, Workbook, relationships_part
from bulkgen.io.xlsx import UNREADABLE_FILE_ERRORS, CellReader, choose_sheet
from bulkgen.output.exports import check_cell_length, format_cell
from bulkgen.output.fill_writer import FilledRow, FillLayout, require_saved_values
from bulkgen.output.product_sheets import ProductKeys, count_leading_rows
from bulkgen.output.sheet_xml import find_child, has_saved_value, local_name, prefixed, rewrite_sheet, set_cell_value

# The calculation chain lists cells that may no longer be formulas, and a .xlsx file cannot have macros.
DROPPED_PART = re.compile(r"calcchain\.xml|vbaproject")
LINK_TO_DROPPED_PART = re.compile(rb"<[^<>]*(?:calcChain\.xml|vbaProject)[^<>]*/>", re.IGNORECASE)
MACRO_CONTENT_TYPE = b"application/vnd.ms-excel.sheet.macroEnabled.main+xml"
PLAIN_CONTENT_TYPE = b"application/vnd.openxmlformats-officedocument.spreadsheetml.sheet.main+xml"
# These children of a sheet do not depend on where its cells are.
POSITION_FREE_ELEMENTS = ("sheetFormatPr", "pageMargins")

# This returns an element as it should be written, or None to leave it out.
Change = Callable[[Element], Element | None]


class WorkbookCopier:
    """Copies the workbook `source`. With `product_keys`, its other sheets lose the rows that are about products."""

    def __init__(
        self, source: Path, sheet_name: str | None, product_keys: ProductKeys | None, *, is_full: bool
    ) -> None:
        self._source = source
        self._sheet_name = sheet_name
        self._product_keys = product_keys
        self._is_full = is_full
        # These are the indexes of the shared strings that the written cells refer to.
        self._used_strings: set[int] = set()
        self.emptied_sheets: list[str] = []

    def write(self, path: Path, layout: FillLayout, rows: Iterable[FilledRow]) -> None:
        """Write the copy, in which the input's sheet has these rows."""
        source = self._source
        with _translate_errors(source), ZipFile(source) as archive, ZipFile(path, "w", ZIP_DEFLATED) as target:
            workbook = Workbook(archive)
            sheet = choose_sheet(workbook, self._sheet_name)
            changes: dict[str, Change] = {
                sheet.part: _SheetEditor(workbook, sheet, layout, iter(rows), is_full=self._is_full).change
            }
            dropped_links = set()
            if not self._is_full:
                changes |= self._reduce_product_sheets(workbook, sheet)
                reduced = [other for other in workbook.sheets if other.part in changes]
                dropped_links = {relationships_part(other.part) for other in reduced}
                for other in workbook.sheets:
                    if other not in reduced:
                        changes[other.part] = _replace_formulas if _refers_to(workbook, other, reduced) else _keep
                changes = {part: partial(self._note_strings, change) for part, change in changes.items()}
                changes[workbook.shared_strings_part] = partial(self._clear_unused_string, count())

            # The shared strings come last, when it is known which of them are used.
            for part in sorted(workbook.zip_entries, key=lambda part: part == workbook.shared_strings_part):
                entry = workbook.zip_entries[part]
                if not (entry.is_dir() or DROPPED_PART.search(part) or part in dropped_links):
                    with target.open(entry.filename, "w") as file:
                        file.writelines(_copy_part(workbook, part, changes.get(part)))

    def _reduce_product_sheets(self, workbook: Workbook, input_sheet: Sheet) -> dict[str, Change]:
        """Return a change for each other sheet that lists products, which keeps only the rows above them."""
        changes: dict[str, Change] = {}
        for sheet in workbook.sheets:
            if self._product_keys and sheet != input_sheet:
                row_count = count_leading_rows(workbook, sheet, self._product_keys)
                if row_count is not None:
                    changes[sheet.part] = partial(_keep_leading_rows, row_count, count())
                    self.emptied_sheets.append(sheet.title)
        return changes

    def _note_strings(self, change: Change, element: Element) -> Element | None:
        """Apply a change to an element of a sheet, and note the shared strings that the result uses."""
        changed = change(element)
        if changed is not None and local_name(changed) == "row":
            values = (find_child(cell, "v") for cell in changed if cell.get("t") == "s")
            self._used_strings.update(int(value.text) for value in values if value is not None and value.text)
        return changed

    def _clear_unused_string(self, indexes: Iterator[int], item: Element) -> Element:
        """Blank a text that only dropped cells had. It keeps its place, because cells refer to strings by index."""
        if local_name(item) == "si" and next(indexes) not in self._used_strings:
            item[:] = [Element(prefixed("t", item))]
        return item


def _copy_part(workbook: Workbook, part: str, change: Change | None) -> Iterable[bytes]:
    content = workbook.iter_bytes(part)
    if change:
        return rewrite_sheet(content, change)
    if part.endswith((".rels", "[content_types].xml")):
        return [LINK_TO_DROPPED_PART.sub(b"", b"".join(content)).replace(MACRO_CONTENT_TYPE, PLAIN_CONTENT_TYPE)]
    return content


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


def _refers_to(workbook: Workbook, sheet: Sheet, targets: list[Sheet]) -> bool:
    """Return whether a formula in the sheet may refer to one of the targets, by its title or through a table."""
    titles = [target.title.replace("'", "''") for target in targets]
    signs = ["[", *(f"{title}!" for title in titles), *(f"{title}'!" for title in titles)]
    formulas = (formula.text or "" for row in workbook.iter_elements(sheet.part, "row") for formula in row.iter("f"))
    return any(sign in formula for formula in formulas for sign in signs)


def _keep(element: Element) -> Element:
    return element


def _keep_leading_rows(row_count: int, indexes: Iterator[int], element: Element) -> Element | None:
    name = local_name(element)
    if name == "row":
        return _replace_formulas(element) if next(indexes) < row_count else None
    return element if name in ("cols", *POSITION_FREE_ELEMENTS) else None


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
