"""Selects the rows that need review, and writes them to an xlsx or CSV sheet.

Each line of a sheet has a token in its `seen` column, which identifies the row and the text that the editor saw.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from bulkgen.errors import JobError
from bulkgen.io.cells import escape_formula, format_value
from bulkgen.io.columns import make_unique_names
from bulkgen.output.exports import MAX_SHEET_ROWS, check_cell_length, create_workbook, write_csv, write_text_cell
from bulkgen.output.review_cells import FIXED_HEADINGS, AnswerCells
from bulkgen.output.review_token import NO_REQUEST, ReviewToken
from bulkgen.output.rows import load_answer_text
from bulkgen.records import APPROVED, AUTO_APPROVED, Json, LastRun, digest
from bulkgen.state.decide import (
    Content,
    Decision,
    candidate_texts,
    decide,
    find_first_valid,
    text_to_review,
    validation_problem,
)
from bulkgen.state.filled import FilledCells
from bulkgen.state.history import RowHistory, find_editor_rejection, find_open_note, find_review_verdict, list_edits
from bulkgen.state.journal import Journal
from bulkgen.state.queries import load_current_rows

SHEET_NAME = "Review"
# Input cells and remarks are truncated to this length.
MAX_CONTEXT_CHARACTERS = 5000
# A workbook has a second sheet with these lines. The first is its title.
INSTRUCTIONS = (
    "How to review",
    'Each line of the sheet "Review" is one text. The grey columns say what it was written from.',
    "It is good: choose approve under decision.",
    "It is nearly good: correct it where it stands. Your text is then published, and never written over.",
    "It is wrong: choose reject, and say why under note. A new text is written with your note in mind.",
    "You have not got to it: leave the line alone. It comes back in the next sheet, with your note if you wrote one.",
    "A list has one item on each line of its cell. Alt+Enter starts a new line (Ctrl+Enter in LibreOffice).",
    "You may filter, delete lines, add columns and sort whole lines. Keep the headings, and keep seen with its line.",
    "Save the file as .xlsx, and send it back.",
)
DECISION_HINT = "Choose approve or reject. To correct a text, type in its cell and leave this empty."


class ReviewItem(NamedTuple):
    """A text that is to be shown to an editor."""

    id: str
    inputs: Json
    text: str
    token: ReviewToken
    # This explains why the text needs review. It is empty if the text is simply new.
    remark: str
    # This is the earlier answer, or the value in the shop, that the text replaces.
    previous_text: str
    # An editor left this note earlier, without a decision.
    note: str


class ReviewSelector:
    """Selects the texts that an editor is shown."""

    def __init__(self, journal: Journal, answer_cells: AnswerCells, output: str) -> None:
        self._journal = journal
        self._answer_cells = answer_cells
        self._last_run = journal.state().last_run
        self._output_hash = hash_output_identity(self._last_run, output)
        self._filled_cells = FilledCells(journal)

    def select(self, inputs: Iterable[Json], *, include_decided: bool) -> Iterator[ReviewItem]:
        """Yield the texts that need review, and optionally those already decided. A shared answer is yielded once.

        `inputs` has the input cells of every row in the output, in order.
        """
        yielded_attempts: set[int] = set()
        for row, input_cells in zip(load_current_rows(self._journal), inputs, strict=True):
            decision = decide(row, self._last_run.rules)
            answer = text_to_review(decision)
            if answer is None or answer.summary.attempt in yielded_attempts:
                continue
            remark = _explain_review(decision, answer)
            if include_decided or remark or _awaits_decision(row, answer):
                if self._last_run.shares_requests:
                    yielded_attempts.add(answer.summary.attempt)
                yield self._build_item(row, decision, answer, input_cells, remark)

    def _build_item(
        self, row: RowHistory, decision: Decision, answer: Content, inputs: Json, remark: str
    ) -> ReviewItem:
        text = load_answer_text(self._journal, answer)
        token = ReviewToken(
            self._output_hash,
            hash_row_key(row.scanned.key),
            self._answer_cells.hash_text(text),
            row.scanned.hash[:10] or NO_REQUEST,
            hash_latest_edit(self._journal, row),
            hash_latest_rejection(row),
        )
        original_inputs = self._filled_cells.original_inputs(row.scanned.id, inputs)
        previous_text = self._find_previous_text(row, decision, answer)
        return ReviewItem(row.scanned.id, original_inputs, text, token, remark, previous_text, find_open_note(row))

    def _find_previous_text(self, row: RowHistory, decision: Decision, answer: Content) -> str:
        """Return the row's previous answer, or else the value that `fill` replaced, or else an empty string."""
        if decision.draft:
            previous = decision.content
        else:
            texts = candidate_texts(row, self._last_run.rules)
            previous = find_first_valid(
                row, ((link, summary) for link, summary in texts if summary is not answer.summary)
            )
        if previous and previous is not answer:
            return load_answer_text(self._journal, previous)
        filled = self._filled_cells.for_row(row.scanned.key) if self._filled_cells.has_any else None
        if not filled:
            return ""
        _, cells = filled
        return next((format_value(cell.original) for cell in cells if cell.original), "")


def hash_output_identity(last_run: LastRun, output: str) -> str:
    """Return the hash that identifies an output in tokens. An output from format 1 has no id, so its name is used."""
    return digest(last_run.output_id or PurePosixPath(output).name)[:6]


def hash_row_key(key: str) -> str:
    return digest(key)[:14]


def hash_latest_edit(journal: Journal, row: RowHistory) -> str:
    # An edit is stored as an attempt, whose `completion_id` identifies the sheet line that it came from.
    line_hash = next((journal.attempt(edit.attempt).completion_id for _, edit in list_edits(row)[-1:]), None)
    return digest(line_hash)[:4]


def hash_latest_rejection(row: RowHistory) -> str:
    rejection = find_editor_rejection(row, row.links)
    return digest(rejection.code if rejection else None)[:4]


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
    for item in select():
        count += 1
        has_previous |= bool(item.previous_text)
        # A workbook shows a remark as a comment on the text.
        has_remarks |= bool(item.remark) and suffix == ".csv"
    reserved = [*FIXED_HEADINGS, *answer_cells.headings]
    extra_names = ["replaces"] * has_previous + ["remark"] * has_remarks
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
        context = [cell[:MAX_CONTEXT_CHARACTERS] for cell in context]
        return [item.id, *context, *answer_cells.to_cells(item.text), "", item.note, str(item.token)]

    if suffix == ".csv":
        rows = chain([header], map(to_cells, select()))
        write_csv(path, (map(escape_formula, row) for row in rows), with_bom=True)
    else:
        _write_workbook(path, header, len(context_headings), ((to_cells(item), item.remark) for item in select()))
    return count


def _awaits_decision(row: RowHistory, answer: Content) -> bool:
    verdict = find_review_verdict(answer.link, answer.summary.attempt)
    if verdict and verdict.kind == AUTO_APPROVED:
        return bool(find_open_note(row))
    return verdict is None or verdict.kind != APPROVED


def _format_previous_text(text: str, answer_cells: AnswerCells) -> str:
    """Return an earlier text for one cell. If it has fields, each is named."""
    cells = answer_cells.to_cells(text)
    if not any(cells[1:]):
        return cells[0]
    return "\n".join(f"{heading}: {cell}" for heading, cell in zip(answer_cells.headings, cells, strict=True) if cell)


def _explain_review(decision: Decision, answer: Content) -> str:
    """Return why an editor's text needs another look, or an empty string if it does not."""
    if not decision.is_edited:
        return ""
    if problem := validation_problem(answer):
        return f"The check now rejects this edit: {problem}"
    if decision.status == "ok" and decision.stale:
        return "The row has changed since this was edited."
    return ""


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
