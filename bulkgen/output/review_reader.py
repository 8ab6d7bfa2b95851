"""Reads a review sheet that an editor has returned, and tells such a sheet from other files."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile, is_zipfile

from bulkgen.errors import JobError, command_name
from bulkgen.io.cells import UnsavedFormula, format_value
from bulkgen.io.chunks import ReadOptions, RowChunk
from bulkgen.io.columns import find_column
from bulkgen.io.formats import detect_format, read_chunks
from bulkgen.io.text_files import ENCODING_ADVICE
from bulkgen.output.review_cells import AnswerCells, clean_cell, hash_cells, normalize_cell
from bulkgen.output.review_sheet import SHEET_NAME
from bulkgen.output.review_token import TOKEN_PATTERN, ReviewToken

# Every line of a sheet has a token, so this much of a file is enough to recognise one.
SEARCHED_BYTES = 4 << 20
SEEN_HEADING = re.compile(r"\bseen\b", re.I)


class NotAReviewSheetError(JobError):
    """The file can be read, but it is not a review sheet."""


class SheetLine(NamedTuple):
    """A line of a sheet that an editor has returned."""

    number: int
    id: str
    cells: list[str]
    # For each cell, this says whether a workbook holds it as text, which a spreadsheet program never reformats.
    are_text: list[bool]
    decision: str
    note: str
    token: ReviewToken | None
    # This is set if the line cannot be read, and gives the reason.
    problem: str = ""


class ReturnedSheet(NamedTuple):
    # These lines are unreadable, or have a decision, a note or a text that may have been edited.
    lines: list[SheetLine]
    # The hashes of the cells on the lines whose text has not changed.
    untouched_cells: set[int]

    @property
    def is_empty(self) -> bool:
        return not (self.lines or self.untouched_cells)


def read_sheet(path: Path, answer_cells: AnswerCells) -> ReturnedSheet:
    """Read a sheet. Raise `NotAReviewSheetError` if the file is empty, or is something else."""
    sheet = ReturnedSheet([], set())
    for line in _read_lines(path, answer_cells):
        may_be_edited = (
            hash_cells(line.cells) != line.token.text_hash if line.token else any(map(clean_cell, line.cells))
        )
        if line.problem or line.decision or line.note or may_be_edited:
            sheet.lines.append(line)
        if line.token and not may_be_edited:
            sheet.untouched_cells.update(hash(normalize_cell(cell)) for cell in line.cells)
    if sheet.is_empty and not _search_file(path, SEEN_HEADING):
        raise NotAReviewSheetError(f"{path} is empty, so it is not the sheet that an editor saved. Ask for it again.")
    return sheet


def is_review_sheet(path: Path) -> bool:
    """Return whether a file has a line of any job's review sheet, even if it is too damaged to be read as one."""
    return _search_file(path, TOKEN_PATTERN)


def _search_file(path: Path, pattern: re.Pattern[str]) -> bool:
    """Return whether the start of a text file, or of any part of a workbook, has a match for a pattern in ASCII."""

    def has_match(data: bytes) -> bool:
        # In UTF-16, ASCII has a zero byte beside each character.
        return pattern.search(data.replace(b"\0", b"").decode("latin-1")) is not None

    with suppress(OSError, BadZipFile, RuntimeError):
        if not is_zipfile(path):
            with path.open("rb") as file:
                return has_match(file.read(SEARCHED_BYTES))
        with ZipFile(path) as archive:
            for name in archive.namelist():
                with archive.open(name) as part:
                    if has_match(part.read(SEARCHED_BYTES)):
                        return True
    return False


def _read_lines(path: Path, answer_cells: AnswerCells) -> Iterator[SheetLine]:
    required = (*answer_cells.headings, "decision", "seen")
    expected = (*required, "id", "note")
    is_workbook = detect_format(path).name == "xlsx"
    for chunk in _read_sheet_chunks(path, expected):
        columns = {heading: find_column(heading, chunk.column_names) for heading in expected}
        for heading in required:
            if columns[heading] is None:
                raise JobError(f'{path} has no column "{heading}". Put its heading back, or have a new sheet made.')
        for number, row in zip(chunk.line_numbers, chunk.rows, strict=True):
            values = {heading: row.get(column or "") for heading, column in columns.items()}
            problem = f"The line cannot be read: {chunk.problems[number]}." if number in chunk.problems else ""
            for heading in answer_cells.headings:
                if isinstance(values[heading], UnsavedFormula):
                    problem = f"{heading} holds a formula, and not a text. Type the text with a ' before it."
            texts = {heading: format_value(value) for heading, value in values.items()}
            yield SheetLine(
                number,
                clean_cell(texts["id"]),
                [texts[heading] for heading in answer_cells.headings],
                [is_workbook and isinstance(values[heading], str) for heading in answer_cells.headings],
                clean_cell(texts["decision"]),
                clean_cell(texts["note"]),
                ReviewToken.parse(texts["seen"]),
                problem,
            )


def _read_sheet_chunks(path: Path, expected_headings: tuple[str, ...]) -> Iterator[RowChunk]:
    """Yield the rows of a returned sheet in chunks. Raise `NotAReviewSheetError` if the file is something else."""
    options = ReadOptions(expected_columns=expected_headings, keeps_footers=True, keeps_errors=True)
    if detect_format(path).name == "xlsx":
        # The editor may have put another worksheet first, so the review sheet is first looked for by its name.
        named_options = options._replace(sheet=SHEET_NAME)
        with suppress(JobError):
            next(read_chunks(path, named_options), None)
            options = named_options
    try:
        for chunk in read_chunks(path, options):
            if not any(find_column(heading, chunk.column_names) for heading in ("seen", "decision")):
                command = command_name("review")
                raise NotAReviewSheetError(f'{path} has no column "seen", so it is not a sheet from `{command}`.')
            yield chunk
    except JobError as error:
        # The reader's usual advice is to set an encoding, which does not apply to a sheet.
        advice = 'Save it as .xlsx, or as "CSV UTF-8"'
        raise type(error)(str(error).replace(ENCODING_ADVICE, advice)) from None
