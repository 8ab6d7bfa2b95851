"""Writes the texts that need review to an xlsx or CSV sheet.

Each line of a sheet has a token in its `seen` column, which identifies the row and the text that the editor saw.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from bulkgen.errors import JobError
from bulkgen.io.cells import escape_formula, format_value
from bulkgen.io.columns import make_unique_names
from bulkgen.output.exports import MAX_SHEET_ROWS, check_cell_length, create_workbook, write_csv, write_text_cell
from bulkgen.output.review_cells import FIXED_HEADINGS, AnswerCells
from bulkgen.output.review_selection import ReviewItem

SHEET_NAME = "Review"
MAX_SHEET_NAME_CHARACTERS = 31
# Input cells, problems and remarks are truncated to this length.
MAX_CONTEXT_CHARACTERS = 5000
# A workbook's last sheet has these lines. The first is its title.
INSTRUCTIONS = (
    "How to review",
    "Each line of {sheets} is one text. The grey columns say what it was written from.",
    "It is good: choose approve under decision.",
    "It is nearly good: correct it where it stands. Your text is then published, and never written over.",
    "It is wrong: choose reject, and say why under note. A new text is written with your note in mind.",
    "It has problems: it is not published. Correct it, or write your own text in its place.",
    "The published text that it replaces is wrong too: choose withdraw. That rejects both, and leaves the row empty.",
    "A problem with numbers, language, no_chatter or the judge may be a false alarm. If so, choose approve.",
    "You have not got to it: leave the line alone. It comes back in the next sheet, with your note if you wrote one.",
    "A list has one item on each line of its cell. Alt+Enter starts a new line (Ctrl+Enter in LibreOffice).",
    "You may filter, delete lines, add columns and sort whole lines. Keep the headings, and keep seen with its line.",
    "Save the file as .xlsx, and send it back.",
)
DECISION_HINT = "Choose approve or reject. To correct a text, type in its cell and leave this empty."
# The number format "@" means text, so the spreadsheet keeps what an editor types exactly as it is.
TEXT_FORMAT = {"text_wrap": True, "valign": "top", "num_format": "@"}
HEADER_FORMAT = {"bold": True, "bottom": 1}


class SelectedTexts(NamedTuple):
    """The texts of one job or step that an editor is to be shown."""

    input_names: list[str]
    answer_cells: AnswerCells
    # This can be called more than once.
    list_items: Callable[[], Iterable[ReviewItem]]


def write_sheet(path: Path, suffix: str, worksheets: Mapping[str, SelectedTexts]) -> int:
    """Write a review sheet in the format that `suffix` names, and return the number of its texts.

    `worksheets` has the texts by the name of their worksheet. A CSV file has only one.
    """
    tables = {name: _SheetTable(texts, has_comments=suffix != ".csv") for name, texts in worksheets.items()}
    if suffix == ".csv":
        (table,) = tables.values()
        rows = chain([table.header], (cells for cells, _ in table.rows()))
        write_csv(path, (map(escape_formula, row) for row in rows), with_bom=True)
    else:
        with create_workbook(path) as workbook:
            for name, table in tables.items():
                _add_worksheet(workbook, name, table)
            _add_instructions(workbook, list(tables))
    return sum(table.count for table in tables.values())


def name_worksheets(steps: Iterable[str]) -> dict[str, str]:
    """Map each step to the name of its worksheet. Excel limits a name's length, and ignores its case."""
    names = {}
    taken = {"history"}  # Excel reserves this name.
    for number, step in enumerate(steps, 1):
        name = step[:MAX_SHEET_NAME_CHARACTERS]
        if name.lower() in taken:
            suffix = f" ({number})"
            name = name[: MAX_SHEET_NAME_CHARACTERS - len(suffix)] + suffix
        taken.add(name.lower())
        names[step] = name
    return names


class _SheetTable:
    """The headings and cells of one worksheet. A column that would be empty on every line is left out.

    The first `context_columns` columns are only there to be read. The answer's columns follow, and then `decision`,
    `note` and `seen`.
    """

    def __init__(self, texts: SelectedTexts, *, has_comments: bool) -> None:
        self._texts = texts
        self.count = 0
        self.has_published_texts = False
        self._has_previous = False
        self._has_remarks = False
        self._has_problems = False
        self._has_decided = False
        for item in texts.list_items():
            self.count += 1
            self.has_published_texts = self.has_published_texts or item.has_published_text
            self._has_previous = self._has_previous or bool(item.previous_text)
            self._has_problems = self._has_problems or bool(item.problems)
            self._has_decided = self._has_decided or bool(item.decided)
            # A workbook shows a remark as a comment on the text.
            if item.remark and not has_comments:
                self._has_remarks = True
        reserved = [*FIXED_HEADINGS, *texts.answer_cells.headings]
        extras = ["replaces"] * self._has_previous + ["remark"] * self._has_remarks + ["problems"] * self._has_problems
        extras += ["decided"] * self._has_decided
        extra_headings = list(make_unique_names(extras, reserved, "review_").values())
        input_headings = make_unique_names(texts.input_names, [*reserved, *extra_headings], "input_").values()
        context_headings = ["id", *input_headings, *extra_headings]
        self.context_columns = len(context_headings)
        self.header = [*context_headings, *texts.answer_cells.headings, "decision", "note", "seen"]

    def rows(self) -> Iterator[tuple[list[str], str]]:
        """Yield the cells and the remark of each line."""
        answer_cells = self._texts.answer_cells
        for item in self._texts.list_items():
            context = [format_value(item.inputs.get(name)) for name in self._texts.input_names]
            if self._has_previous:
                context.append(_format_previous_text(item.previous_text, answer_cells))
            if self._has_remarks:
                context.append(item.remark)
            if self._has_problems:
                context.append("\n".join(problem.describe() for problem in item.problems))
            if self._has_decided:
                context.append(": ".join(filter(None, (item.decided, item.decided_note))))
            context = [cell[:MAX_CONTEXT_CHARACTERS] for cell in context]
            yield [item.id, *context, *answer_cells.to_cells(item.text), "", item.note, str(item.token)], item.remark


def _format_previous_text(text: str, answer_cells: AnswerCells) -> str:
    """Return an earlier text for one cell. If it has fields, each is named."""
    cells = answer_cells.to_cells(text)
    if not any(cells[1:]):
        return cells[0]
    return "\n".join(f"{heading}: {cell}" for heading, cell in zip(answer_cells.headings, cells, strict=True) if cell)


def _add_worksheet(workbook: Any, name: str, table: _SheetTable) -> None:
    header = table.header
    context_columns = table.context_columns
    decision_column = len(header) - 3
    answer_columns = decision_column - context_columns
    answer_width = 70 if answer_columns == 1 else 42
    widths = [18] + [26] * (context_columns - 1) + [answer_width] * answer_columns + [11, 30, 8]
    sheet = workbook.add_worksheet(name)
    context_style = workbook.add_format(TEXT_FORMAT | {"bg_color": "#F2F2F2"})
    editable_style = workbook.add_format(TEXT_FORMAT)
    token_style = workbook.add_format({"font_color": "#808080", "font_size": 8, "valign": "top", "num_format": "@"})
    header_style = workbook.add_format(HEADER_FORMAT)
    styles = [context_style] * context_columns + [editable_style] * (answer_columns + 2) + [token_style]

    for column, (heading, width) in enumerate(zip(header, widths, strict=True)):
        sheet.set_column(column, column, width, None if column < context_columns else styles[column])
        write_text_cell(sheet, 0, column, heading, header_style)
    for row, (cells, remark) in enumerate(table.rows(), 1):
        if row >= MAX_SHEET_ROWS:
            raise JobError(f"A sheet holds {MAX_SHEET_ROWS - 1:,} rows. Name a .csv file.")
        for column, cell in enumerate(cells):
            check_cell_length(cell, header[column], row, "Name a .csv or .html file.")
            write_text_cell(sheet, row, column, cell, styles[column])
        if remark:
            sheet.write_comment(row, context_columns, remark[:MAX_CONTEXT_CHARACTERS])

    dropdown = {
        "validate": "list",
        "source": ["approve", "reject"] + ["withdraw"] * table.has_published_texts,
        "input_message": DECISION_HINT,
        "error_type": "warning",
    }
    sheet.data_validation(1, decision_column, max(1, table.count), decision_column, dropdown)
    sheet.autofilter(0, 0, table.count, len(header) - 1)
    sheet.freeze_panes(1, 1)


def _add_instructions(workbook: Any, names: list[str]) -> None:
    quoted = ", ".join(f'"{name}"' for name in names)
    sheets = f"the sheets {quoted}" if names[1:] else f"the sheet {quoted}"
    title, *sentences = INSTRUCTIONS
    sheet = workbook.add_worksheet(title)
    sheet.set_column(0, 0, 110)
    sheet.write_string(0, 0, title, workbook.add_format(HEADER_FORMAT))
    style = workbook.add_format(TEXT_FORMAT)
    for row, sentence in enumerate(sentences, 1):
        sheet.write_string(row, 0, sentence.format(sheets=sheets), style)
