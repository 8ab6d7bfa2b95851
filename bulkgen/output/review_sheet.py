"""Writes an editor's sheet as xlsx or CSV, and reads back what she typed."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from bulkgen.errors import JobError
from bulkgen.io.cells import escaped_cell, printed
from bulkgen.io.chunks import ReadOptions, RowChunk
from bulkgen.io.columns import find_column, free_names
from bulkgen.io.formats import format_of, read_chunks
from bulkgen.io.text_files import ENCODING_ADVICE
from bulkgen.output.exports import SHEET_ROWS, new_workbook, require_fit, write_csv, write_text
from bulkgen.output.review_cells import OWN_HEADINGS, TextCells, mark_of_cells, tidied
from bulkgen.output.rows import text_of_answer
from bulkgen.records import Json, LastRun, digest
from bulkgen.state.decide import Content, Decision, candidates, decide, first_passing, problem_with, text_to_review
from bulkgen.state.filled import FilledCells
from bulkgen.state.history import RowHistory, edits_of, is_approved, latest_veto
from bulkgen.state.journal import Journal
from bulkgen.state.queries import listed_rows

SHEET_NAME = "Review"
LONGEST_INPUT = 5000
HELP = (
    "How to review",
    'Each line of the sheet "Review" is one text. The grey columns say what it was written from.',
    "It is good: choose approve under decision.",
    "It is nearly good: correct it where it stands. Your text is then published, and never written over.",
    "It is wrong: choose reject, and say why under note. A new text is written with your note in mind.",
    "You have not got to it: leave the line alone, and it comes back in the next sheet.",
    "A list has one item on each line of its cell. Alt+Enter starts a new line (Ctrl+Enter in LibreOffice).",
    "You may sort, filter, delete lines and add columns. Keep the headings, and keep seen with its line.",
    "Save the file as .xlsx, and send it back.",
)


class ReviewToken(NamedTuple):
    output: str
    row: str
    text: str
    # The start of the hash of the request whose inputs were shown.
    request: str
    # These two change with each edit, and with each rejection.
    edit: str
    veto: str

    @classmethod
    def read(cls, cell: str) -> "ReviewToken | None":
        found = TOKEN.search(cell.lower())
        return cls(*found.groups()) if found else None

    @classmethod
    def of(cls, journal: Journal, row: RowHistory, output: str, text: str) -> "ReviewToken":
        edit = next((journal.attempt(edit.attempt).completion_id for _, edit in edits_of(row)[-1:]), None)
        veto = latest_veto(row, row.links)
        request = row.scanned.hash[:10] or NO_REQUEST
        return cls(output, row_mark(row.scanned.key), text, request, digest(edit)[:4], digest(veto and veto.code)[:4])

    def __str__(self) -> str:
        return "-".join(["seen", *self])

    @property
    def source(self) -> str:
        """Kept with the decision that was made on this line."""
        return digest([self.text, self.request, self.edit, self.veto])[:8]


class SheetLine(NamedTuple):
    """A line of a sheet, as it came back."""

    line: int
    id: str
    cells: list[str]
    decision: str
    note: str
    seen: ReviewToken | None
    # Why the line cannot be read.
    problem: str = ""


# Chooses the rows that an editor is shown.


class ReviewLine(NamedTuple):
    id: str
    inputs: Json
    text: str
    seen: ReviewToken
    # Why it is listed, where that is not simply that it is new, and the text that it takes the place of.
    remark: str
    replaces: str


def write_sheet(path: Path, suffix: str, inputs: list[str], cells: TextCells, lines: Iterable[ReviewLine]) -> None:
    own = [*OWN_HEADINGS, *cells.headings]
    header = ["id", *free_names(inputs, own, "input_").values(), *cells.headings, *OWN_HEADINGS[1:]]

    def spelt(line: ReviewLine) -> list[str]:
        given = [printed(line.inputs.get(name))[:LONGEST_INPUT] for name in inputs]
        return [line.id, *given, *cells.of(line.text), "", "", str(line.seen)]

    if suffix == ".csv":
        write_csv(path, (map(escaped_cell, row) for row in chain([header], map(spelt, lines))), has_mark=True)
    else:
        _write_workbook(path, header, 1 + len(inputs), ((spelt(line), line.remark) for line in lines))


def _write_workbook(path: Path, header: list[str], given: int, rows: Iterable[tuple[list[str], str]]) -> None:
    """The first `given` columns are there to be read. Cells have the text format, so what is typed stays as typed."""
    with new_workbook(path) as book:
        sheet, text = book.add_worksheet(SHEET_NAME), {"text_wrap": True, "valign": "top", "num_format": "@"}
        grey, white = book.add_format(text | {"bg_color": "#F2F2F2"}), book.add_format(text)
        faint = book.add_format({"font_color": "#808080", "font_size": 8, "valign": "top", "num_format": "@"})
        typed_in, decision = len(header) - given - 3, len(header) - 3
        styles = [grey] * given + [white] * (typed_in + 2) + [faint]
        widths = [18, *[26] * (given - 1), *[70 if typed_in == 1 else 42] * typed_in, 11, 30, 8]
        bold = book.add_format({"bold": True, "bottom": 1})
        for column, (heading, width) in enumerate(zip(header, widths, strict=True)):
            sheet.set_column(column, column, width, None if column < given else styles[column])
            write_text(sheet, 0, column, heading, bold)
        last = 0
        for last, (cells, remark) in enumerate(rows, 1):
            if last >= SHEET_ROWS:
                raise JobError(f"A sheet holds {SHEET_ROWS - 1:,} rows. Name a .csv file.")
            for column, cell in enumerate(cells):
                require_fit(cell, header[column], last, "Name a .csv or .html file.")
                write_text(sheet, last, column, cell, styles[column])
            if remark:
                sheet.write_comment(last, given, remark[:LONGEST_INPUT])
        hint = "Choose approve or reject. To correct a text, type in its cell and leave this empty."
        choices = {"validate": "list", "source": ["approve", "reject"], "input_message": hint, "error_type": "warning"}
        sheet.data_validation(1, decision, max(1, last), decision, choices)
        sheet.autofilter(0, 0, last, len(header) - 1)
        sheet.freeze_panes(1, 1)
        guide = book.add_worksheet(HELP[0])
        guide.set_column(0, 0, 110)
        for line, sentence in enumerate(HELP):
            guide.write_string(line, 0, sentence, white if line else bold)


class NoSheetError(JobError):
    """The file can be read, and is no sheet of ours."""


def read_sheet(path: Path, cells: TextCells) -> Iterator[SheetLine]:
    """Only the lines that have a decision, a note, or a text that may have been changed."""
    wanted = [*cells.headings, "decision", "seen"]
    for batch in _batches(path, (*wanted, "id", "note")):
        columns = {name: find_column(name, batch.names) for name in (*wanted, "id", "note")}
        if name := next((name for name in wanted if columns[name] is None), None):
            raise JobError(f'{path} has no column "{name}". Put its heading back, or have a new sheet made.')
        for line, row in zip(batch.lines, batch.rows, strict=True):
            found = {name: printed(row.get(column or "")) for name, column in columns.items()}
            texts, seen = [found[name] for name in cells.headings], ReviewToken.read(found["seen"])
            typed = SheetLine(line, tidied(found["id"]), texts, tidied(found["decision"]), tidied(found["note"]), seen)
            may_be_edited = mark_of_cells(texts) != seen.text if seen else any(map(tidied, texts))
            if line in batch.problems:
                yield typed._replace(problem=f"The line cannot be read: {batch.problems[line]}.")
            elif typed.decision or typed.note or may_be_edited:
                yield typed


def _batches(path: Path, expected: tuple[str, ...]) -> Iterator[RowChunk]:
    layout = ReadOptions(expected=expected)
    if format_of(path).name == "xlsx":
        with suppress(JobError):  # ours may no longer be the first sheet
            next(read_chunks(path, named := layout._replace(sheet=SHEET_NAME)), None)
            layout = named
    try:
        for batch in read_chunks(path, layout):
            if not any(find_column(name, batch.names) for name in ("seen", "decision")):
                raise NoSheetError(f'{path} has no column "seen", so it is no sheet from `bulkgen review`.')
            yield batch
    except JobError as error:
        advice = 'Save it as .xlsx, or as "CSV UTF-8"'
        raise type(error)(str(error).replace(ENCODING_ADVICE, advice)) from None


# The token in a sheet's `seen` column. It is made of digests, so it holds when the journal is lost.


# It starts with letters, so that no spreadsheet takes it for a number.
TOKEN = re.compile(r"seen-([0-9a-f]{6})-([0-9a-f]{14})-([0-9a-f]{12})-([0-9a-f]{10})-([0-9a-f]{4})-([0-9a-f]{4})")
NO_REQUEST = "0" * 10


def row_mark(key: str) -> str:
    return digest(key)[:14]


def output_mark(last_run: LastRun, output: str) -> str:
    """An output that began in format 1 has no tag, and goes by its name."""
    return digest(last_run.tag or PurePosixPath(output).name)[:6]


class Reviewable:
    def __init__(self, journal: Journal, cells: TextCells, output: str) -> None:
        self._journal, self._cells, self._last_run = journal, cells, journal.state().last_run
        self._output, self._filled = output_mark(self._last_run, output), FilledCells(journal)

    def lines(self, inputs: Iterable[Json], *, with_decided: bool) -> Iterator[ReviewLine]:
        """`inputs` has the cells of each listed row. Rows that share an answer give one line."""
        listed: set[int] = set()
        for row, cells in zip(listed_rows(self._journal), inputs, strict=True):
            decision = decide(row, self._last_run.rules)
            if (answer := text_to_review(decision)) is None or answer.summary.attempt in listed:
                continue
            remark = _remark_on(decision, answer)
            if with_decided or remark or not is_approved(answer.link, answer.summary):
                if self._last_run.shares_requests:
                    listed.add(answer.summary.attempt)
                yield self._line(row, decision, answer, cells, remark)

    def _line(self, row: RowHistory, decision: Decision, answer: Content, inputs: Json, remark: str) -> ReviewLine:
        text = text_of_answer(self._journal, answer)
        filled = known[1] if self._filled.has_any and (known := self._filled.of_row(row.scanned.key)) else []
        earlier = decision.content if decision.held else self._earlier(row, answer)
        in_shop = next((printed(cell.original) for cell in filled if cell.original), "")
        return ReviewLine(
            row.scanned.id,
            self._filled.unmasked(row.scanned.id, inputs),
            text,
            ReviewToken.of(self._journal, row, self._output, self._cells.mark_of(text)),
            remark,
            text_of_answer(self._journal, earlier) if earlier and earlier is not answer else in_shop,
        )

    def _earlier(self, row: RowHistory, answer: Content) -> Content | None:
        others = (each for each in candidates(row, self._last_run.rules) if each[1] is not answer.summary)
        return first_passing(row, others)


def _remark_on(decision: Decision, answer: Content) -> str:
    if not decision.is_edited:
        return ""
    if problem := problem_with(answer):
        return f"The check now turns this edit down: {problem}"
    return "The row has changed since this was edited." if decision.status == "ok" and decision.stale else ""
