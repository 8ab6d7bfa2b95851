"""Writes the texts that need review to an xlsx or CSV sheet.

Each line of a sheet has a token in its `seen` column, which identifies the row and the text that the editor saw.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path

from bulkgen.errors import JobError
from bulkgen.io.cells import escape_formula, format_value
from bulkgen.io.columns import make_unique_names
from bulkgen.output.exports import MAX_SHEET_ROWS, check_cell_length, create_workbook, write_csv, write_text_cell
from bulkgen.output.review_cells import FIXED_HEADINGS, AnswerCells
from bulkgen.output.review_selection import ReviewItem

SHEET_NAME = "Review"
# Input cells, problems and remarks are truncated to this length.
MAX_CONTEXT_CHARACTERS = 5000
# A workbook has a second sheet with these lines. The first is its title.
INSTRUCTIONS = (
    "How to review",
    'Each line of the sheet "Review" is one text. The grey columns say what it was written from.',
    "It is good: choose approve under decision.",
    "It is nearly good: correct it where it stands. Your text is then published, and never written over.",
    "It is wrong: choose reject, and say why under note. A new text is written with your note in mind.",
    "It has problems: it is not published. Correct it, or write your own text in its place.",
    "A problem with numbers, language, no_chatter or the judge may be a false alarm. If so, choose approve.",
    "You have not got to it: leave the line alone. It comes back in the next sheet, with your note if you wrote one.",
    "A list has one item on each line of its cell. Alt+Enter starts a new line (Ctrl+Enter in LibreOffice).",
    "You may filter, delete lines, add columns and sort whole lines. Keep the headings, and keep seen with its line.",
    "Save the file as .xlsx, and send it back.",
)
DECISION_HINT = "Choose approve or reject. To correct a text, type in its cell and leave this empty."


def write_sheet(
    path: Path,
    suffix: str,
    input_names: list[str],
    answer_cells: AnswerCells,
    select: Callable[[], Iterable[ReviewItem]],
) -> int:
    """Write a review sheet in the format that `suffix` names, and return the number of its texts.

    `select` is called twice, because a column that would be empty on every line is left out.
    """
    count = 0
    has_previous = False
    has_remarks = False
    has_problems = False
    for item in select():
        count += 1
        has_previous |= bool(item.previous_text)
        has_problems |= bool(item.problems)
        # A workbook shows a remark as a comment on the text.
        has_remarks |= bool(item.remark) and suffix == ".csv"
    reserved = [*FIXED_HEADINGS, *answer_cells.headings]
    extra_names = ["replaces"] * has_previous + ["remark"] * has_remarks + ["problems"] * has_problems
    extra_headings = list(make_unique_names(extra_names, reserved, "review_").values())
    input_headings = make_unique_names(input_names, [*reserved, *extra_headings], "input_").values()
    context_headings = ["id", *input_headings, *extra_headings]
    header = [*context_headings, *answer_cells.headings, "decision", "note", "seen"]

    def to_cells(item: ReviewItem) -> list[str]:
        context = [format_value(item.inputs.get(name)) for name in input_names]
        if has_previous:
            context.append(_format_previous_text(item.previous_text, answer_cells))
        if has_remarks:
            context.append(item.remark)
        if has_problems:
            context.append("\n".join(problem.describe() for problem in item.problems))
        context = [cell[:MAX_CONTEXT_CHARACTERS] for cell in context]
        return [item.id, *context, *answer_cells.to_cells(item.text), "", item.note, str(item.token)]

    if suffix == ".csv":
        rows = chain([header], map(to_cells, select()))
        write_csv(path, (map(escape_formula, row) for row in rows), with_bom=True)
    else:
        _write_workbook(path, header, len(context_headings), ((to_cells(item), item.remark) for item in select()))
    return count


def _format_previous_text(text: str, answer_cells: AnswerCells) -> str:
    """Return an earlier text for one cell. If it has fields, each is named."""
    cells = answer_cells.to_cells(text)
    if not any(cells[1:]):
        return cells[0]
    return "\n".join(f"{heading}: {cell}" for heading, cell in zip(answer_cells.headings, cells, strict=True) if cell)


def _write_workbook(path: Path, header: list[str], context_columns: int, rows: Iterable[tuple[list[str], str]]) -> None:
    """Write an xlsx sheet from rows of cells, each with its remark.

    The first `context_columns` columns are only there to be read. The answer's columns follow, and then `decision`,
    `note` and `seen`.
    """
    decision_column = len(header) - 3
    answer_columns = decision_column - context_columns
    answer_width = 70 if answer_columns == 1 else 42
    widths = [18] + [26] * (context_columns - 1) + [answer_width] * answer_columns + [11, 30, 8]
    with create_workbook(path) as workbook:
        sheet = workbook.add_worksheet(SHEET_NAME)
        # The number format "@" means text, so the spreadsheet keeps what an editor types exactly as it is.
        text_format = {"text_wrap": True, "valign": "top", "num_format": "@"}
        context_style = workbook.add_format(text_format | {"bg_color": "#F2F2F2"})
        editable_style = workbook.add_format(text_format)
        token_style = workbook.add_format({"font_color": "#808080", "font_size": 8, "valign": "top", "num_format": "@"})
        header_style = workbook.add_format({"bold": True, "bottom": 1})
        styles = [context_style] * context_columns + [editable_style] * (answer_columns + 2) + [token_style]

        for column, (heading, width) in enumerate(zip(header, widths, strict=True)):
            sheet.set_column(column, column, width, None if column < context_columns else styles[column])
            write_text_cell(sheet, 0, column, heading, header_style)
        row = 0
        for row, (cells, remark) in enumerate(rows, 1):
            if row >= MAX_SHEET_ROWS:
                raise JobError(f"A sheet holds {MAX_SHEET_ROWS - 1:,} rows. Name a .csv file.")
            for column, cell in enumerate(cells):
                check_cell_length(cell, header[column], row, "Name a .csv or .html file.")
                write_text_cell(sheet, row, column, cell, styles[column])
            if remark:
                sheet.write_comment(row, context_columns, remark[:MAX_CONTEXT_CHARACTERS])
        last_row = row

        dropdown = {
            "validate": "list",
            "source": ["approve", "reject"],
            "input_message": DECISION_HINT,
            "error_type": "warning",
        }
        sheet.data_validation(1, decision_column, max(1, last_row), decision_column, dropdown)
        sheet.autofilter(0, 0, last_row, len(header) - 1)
        sheet.freeze_panes(1, 1)

        help_sheet = workbook.add_worksheet(INSTRUCTIONS[0])
        help_sheet.set_column(0, 0, 110)
        for row, sentence in enumerate(INSTRUCTIONS):
            help_sheet.write_string(row, 0, sentence, editable_style if row else header_style)
