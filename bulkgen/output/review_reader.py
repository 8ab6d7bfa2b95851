"""Reads a review sheet that an editor has returned, and tells such a sheet from other files."""

import re
from collections.abc import Callable, Iterator, Mapping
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
from bulkgen.output.review_sheet import SHEET_NAME, name_worksheets
from bulkgen.output.review_token import SAVES_PATTERN, TOKEN_PATTERN, ReviewToken, parse_saves

# Every line of a sheet has a token, so this much of a file is enough to recognise one.
SEARCHED_BYTES = 4 << 20
SEEN_HEADING = re.compile(r"\bseen\b", re.I)
# The page writes this decision for a text that the editor has changed.
TYPED_EDIT = "edit"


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
    # If the page saved the line, these are its ids in the saves that changed it. The last is that of this version.
    saves: tuple[str, ...] = ()

    @property
    def earlier_saves(self) -> tuple[str, ...]:
        """The ids of the versions of the line that this one replaces."""
        return self.saves[:-1]

    @property
    def source(self) -> str:
        """What is stored with the line's decision, to recognise the line and its later versions."""
        if self.saves:
            return self.saves[-1]
        return self.token.line_hash if self.token else ""

    @property
    def is_typed(self) -> bool:
        """Whether every difference in the cells is the editor's, and none is a spreadsheet's."""
        return self.decision.lower() == TYPED_EDIT

    @property
    def has_decision(self) -> bool:
        """Whether the line has a decision, or a text that may have been edited."""
        return bool(self.decision or (self.token and hash_cells(self.cells) != self.token.text_hash))


class ReturnedSheet(NamedTuple):
    # These lines are unreadable, replace an earlier save, or have a decision, a note or what may be an edit.
    lines: list[SheetLine]
    # The hashes of the cells on the lines whose text has not changed.
    untouched_cells: set[int]

    @property
    def is_empty(self) -> bool:
        return not (self.lines or self.untouched_cells)


class SheetPart(NamedTuple):
    """The place in a returned file where the lines of one job or step are."""

    # If a workbook lacks this worksheet, its first one is read.
    worksheet: str = SHEET_NAME
    # This selects lines by the output that their token names, which is None for a line without a token.
    has_line: Callable[[str | None], bool] = lambda _: True


WHOLE_SHEET = SheetPart()


def read_sheet(path: Path, answer_cells: AnswerCells, part: SheetPart = WHOLE_SHEET) -> ReturnedSheet:
    """Read a sheet. Raise `NotAReviewSheetError` if the file is empty, or is something else."""
    sheet = ReturnedSheet([], set())
    for line in _read_lines(path, answer_cells, part.worksheet):
        if not part.has_line(line.token.output_hash if line.token else None):
            continue
        may_be_edited = (
            hash_cells(line.cells) != line.token.text_hash if line.token else any(map(clean_cell, line.cells))
        )
        if line.problem or line.decision or line.note or may_be_edited or line.earlier_saves:
            sheet.lines.append(line)
        if line.token and not may_be_edited:
            sheet.untouched_cells.update(hash(normalize_cell(cell)) for cell in line.cells)
    if sheet.is_empty and not _search_file(path, SEEN_HEADING):
        raise NotAReviewSheetError(
            f"{path} is empty, so it is not the sheet that an editor saved. Ask the editor to send it again."
        )
    return sheet


def find_step_parts(path: Path, output_hashes: Mapping[str, str]) -> dict[str, SheetPart]:
    """Return the place of each step that has lines in a returned file. `output_hashes` identify the steps in tokens.

    A step's worksheet is the one that is named after it, or else the first that has one of its tokens. Several steps
    may share one, as in the file that the page saves. The first of them then gets the lines that are no step's.
    """
    titles = _list_worksheets(path)
    hashes = {title: _read_output_hashes(path, title) for title in titles}
    worksheets = {}
    for step, name in name_worksheets(output_hashes).items():
        with_tokens = [title for title in titles if output_hashes[step] in hashes[title]]
        # An editor may have renamed the worksheets, or a step may have been given the name of another.
        is_named = name in titles and (name in with_tokens or not hashes[name] & set(output_hashes.values()))
        if is_named and (name in with_tokens or not with_tokens):
            worksheets[step] = name
        elif with_tokens:
            worksheets[step] = with_tokens[0]

    def find_part(step: str) -> SheetPart:
        sharing = [other for other, title in worksheets.items() if title == worksheets[step]]
        steps_by_hash: dict[str | None, str] = {output_hashes[other]: other for other in sharing}
        return SheetPart(worksheets[step], lambda output_hash: steps_by_hash.get(output_hash, sharing[0]) == step)

    return {step: find_part(step) for step in worksheets}


def is_review_sheet(path: Path) -> bool:
    """Return whether a file has a line of any job's review sheet, even if it is too damaged to be read as one."""
    return _search_file(path, TOKEN_PATTERN)


def list_saved_lines(path: Path) -> list[tuple[str, ...]]:
    """Return the `saves` of each line in a file that the page has saved. Any other file has none."""
    try:
        text = path.read_bytes().decode("latin-1") if is_review_sheet(path) else ""
    except OSError:
        return []
    return [parse_saves(match.group()) for match in SAVES_PATTERN.finditer(text)]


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


def _list_worksheets(path: Path) -> list[str]:
    """Return the names of a workbook's worksheets. Any other file counts as one worksheet."""
    if detect_format(path).name != "xlsx":
        return [SHEET_NAME]
    from bulkgen.io.xlsx import list_sheets  # openpyxl is slow to load

    return list_sheets(path)


def _read_output_hashes(path: Path, worksheet: str) -> set[str]:
    """Return the outputs that the tokens on a worksheet name. There are none if it is not a review sheet."""
    hashes = set()
    with suppress(NotAReviewSheetError):
        for chunk in _read_sheet_chunks(path, ("decision", "seen"), worksheet):
            # A token is looked for in every cell, so that a lost heading does not hide an editor's decisions.
            names = ["seen"] if "seen" in chunk.column_names else chunk.column_names
            cells = (cell for name in names for cell in chunk.column(name) if isinstance(cell, str))
            hashes |= {token.output_hash for token in map(ReviewToken.parse, cells) if token}
    return hashes


def _read_lines(path: Path, answer_cells: AnswerCells, worksheet: str) -> Iterator[SheetLine]:
    required = (*answer_cells.headings, "decision", "seen")
    expected = (*required, "id", "note")
    is_workbook = detect_format(path).name == "xlsx"
    for chunk in _read_sheet_chunks(path, expected, worksheet):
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
                parse_saves(texts["seen"]),
            )


def _read_sheet_chunks(path: Path, expected_headings: tuple[str, ...], worksheet: str) -> Iterator[RowChunk]:
    """Yield the rows of a returned sheet in chunks. Raise `NotAReviewSheetError` if the file is something else."""
    options = ReadOptions(expected_columns=expected_headings, keeps_footers=True, keeps_errors=True)
    if detect_format(path).name == "xlsx":
        # The editor may have put another worksheet first, so the review sheet is first looked for by its name.
        named_options = options._replace(sheet=worksheet)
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
