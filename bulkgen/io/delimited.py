"""The reader for CSV and TSV files. Every cell is text, exactly as it was written.

The delimiter is detected from the first lines. Most files are then parsed a whole group of lines at a time. A group
that has a line break inside a cell, an overlong line or a stray quote goes to the slower `LenientParser` instead,
because not every program that writes CSV follows the rules for quotes.
"""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from bulkgen.errors import JobError
from bulkgen.io.chunks import (
    MAX_COLUMNS,
    MAX_ROW_BYTES,
    ROW_TOO_LONG,
    ROW_TOO_WIDE,
    ReadOptions,
    RowChunk,
    is_chunk_full,
)
from bulkgen.io.record_blocks import RecordBlock, has_value
from bulkgen.io.table import SAMPLE_CHARS, build_chunks, count_expected, find_header, looks_like_name
from bulkgen.io.text_files import group_lines, read_lines

DELIMITERS = ",;\t|"
# This is the delimiter of a file with one column, whose text may contain any of the real delimiters.
NO_DELIMITER = "\x1f"
SAMPLE_LINES = 100
SAMPLE_LINE_CHARS = 65536
# A real delimiter must fit this share of the rows to be preferred to reading the file as one column.
ONE_COLUMN_SHARE = 0.5
# PHP, MySQL and Spark write a quote inside a quoted cell in this way.
ESCAPED_QUOTE = '\\"'
BACKSLASH_ESCAPE = re.compile(r'\\[\\"]')
QUOTED_CELL = r'"(?:[^"]++|"")*+"'
# A line with more delimiters than this is not split, because its cells would take too much memory.
MAX_DELIMITERS = 500 * MAX_COLUMNS
UNCLOSED_LAST_CELL = "the file seems to be cut off, because it ends inside a quoted cell"


def read_delimited(path: Path, options: ReadOptions) -> Iterator[RowChunk]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = read_lines(path, options.encoding, "strict")
    sample = _read_sample(lines)
    dialect = _detect_dialect([line[:SAMPLE_LINE_CHARS] for line in sample if line], options)
    blocks = _parse_blocks(chain(sample, lines), dialect)
    for chunk in build_chunks(blocks, options, is_sheet=False):
        chunk.delimiter = None if dialect.delimiter == NO_DELIMITER else dialect.delimiter
        yield chunk


class CsvDialect(NamedTuple):
    """How one file is written: its delimiter, whether spaces follow the delimiter, and the cells in its header."""

    delimiter: str
    skip_initial_space: bool
    header_width: int

    def parse(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.skip_initial_space, strict=True)

    def parse_all(self, lines: list[str]) -> list[list[str]]:
        """Parse the lines in one go. Raise csv.Error if they need the `LenientParser`."""
        text = "".join(lines)
        if ESCAPED_QUOTE in text:
            raise csv.Error("a backslash may be escaping a quote")
        if len(text) > MAX_DELIMITERS and any(map(self.is_too_wide, lines)):
            raise csv.Error("a line has too many cells")
        if self.skip_initial_space or '"' in text:
            rows = list(self.parse(lines))
            if ' "' in text and self.may_have_padded_quote(text) and any(map(_has_padded_quote, rows)):
                raise csv.Error("a quoted cell may have spaces before it")
            return rows
        # Without quotes, splitting gives the same result as the csv module and is faster.
        delimiter = self.delimiter
        return [line.rstrip("\r\n").split(delimiter) for line in lines]

    def is_too_wide(self, line: str) -> bool:
        """Return whether a line has too many delimiters outside its quoted cells to be split."""
        count = line.count(self.delimiter)
        if count > MAX_DELIMITERS:
            count -= sum(line.count(self.delimiter, *cell.span()) for cell in re.finditer(QUOTED_CELL, line))
        return count > MAX_DELIMITERS

    def may_have_padded_quote(self, text: str) -> bool:
        """Return whether spaces may stand between a delimiter and a quoted cell, although the header has none."""
        return not self.skip_initial_space and self.delimiter != "\t" and f"{self.delimiter} " in text


class DelimiterScore(NamedTuple):
    """How well a delimiter suits a file. Scores compare as tuples, so each field outweighs all the later ones."""

    expected_name_count: int = 0
    has_plausible_header: bool = False
    # The share of the rows that fit under the header is rounded to one decimal, so that a few odd rows decide nothing.
    fitting_share: float = 0.0
    name_count: int = 0


def _read_sample(lines: Iterator[str | None]) -> list[str | None]:
    sample = []
    size = 0
    for line in lines:
        sample.append(line)
        size += len(line or "")
        if len(sample) == SAMPLE_LINES or size > SAMPLE_CHARS:
            break
    return sample


def _detect_dialect(sample: list[str], options: ReadOptions) -> CsvDialect:
    delimiter = options.delimiter
    if not delimiter:
        candidates = (*DELIMITERS, NO_DELIMITER)
        delimiter = max(candidates, key=lambda candidate: _score_delimiter(candidate, sample, options.expected_columns))
    rows = _parse_sample(sample, delimiter)
    header = rows[find_header(rows, options.expected_columns)] if rows else []
    skip_initial_space = any(name.startswith(" ") for name in header[1:])
    return CsvDialect(delimiter, skip_initial_space, header_width=len(header))


def _score_delimiter(delimiter: str, sample: list[str], expected_columns: tuple[str, ...]) -> DelimiterScore:
    rows = _parse_sample(sample, delimiter, skip_initial_space=True)
    if not rows:
        return DelimiterScore()
    header_index = find_header(rows, expected_columns)
    header, *body = rows[header_index:]
    names = list(filter(has_value, header))
    if len(header) > 1:
        fitting_rows = [cells for cells in (header, *body) if 1 < len(cells) <= len(header)]
        fitting_share = round(len(fitting_rows) / (1 + len(body)), 1)
    else:
        fitting_share = ONE_COLUMN_SHARE if delimiter == NO_DELIMITER else 0.0
    # A header that is far down the file, or made of sentences, is more likely to be the text of a one-column file.
    has_names_above_rows = bool(body) and all(map(looks_like_name, names))
    is_plausible = len(header) == 1 or header_index == 0 or has_names_above_rows
    return DelimiterScore(count_expected(header, expected_columns), is_plausible, fitting_share, len(names))


def _parse_sample(sample: list[str], delimiter: str, *, skip_initial_space: bool = False) -> list[list[str]]:
    """Return the rows of the sample that are not blank."""
    rows = csv.reader(sample, delimiter=delimiter, skipinitialspace=skip_initial_space)
    return [cells for cells in rows if any(map(has_value, cells))]


def _parse_blocks(lines: Iterator[str | None], dialect: CsvDialect) -> Iterator[RecordBlock]:
    first_line = 1
    for group in group_lines(lines):
        block = _parse_well_formed(group, first_line, dialect)
        if block:
            first_line += len(group)
            yield block
            continue
        # The group may end inside a quoted cell, so the parser must be able to read the lines after it.
        parser = LenientParser(chain(group, lines), first_line, dialect)
        yield parser.read_block(min_lines=len(group))
        while parser.has_buffered_lines:
            yield parser.read_block(min_lines=1)
        first_line = parser.next_line_number


def _parse_well_formed(group: list[str | None], first_line: int, dialect: CsvDialect) -> RecordBlock | None:
    """Parse a group of lines quickly. Return None unless each line is one well-formed record."""
    try:
        cells = dialect.parse_all(list(filter(None, group)))
    except csv.Error:
        return None
    if len(cells) != len(group):
        return None
    block = RecordBlock(list(range(first_line, first_line + len(group))), cells)
    if _is_unterminated(group[-1]):
        block.unterminated_line = block.line_numbers[-1]
    return block


class ParsedRecord(NamedTuple):
    """One way to parse the next record, with the lines that it consumed.

    A line is None if it is above the size limit. `cells` is None if the quotes do not pair up.
    """

    lines: list[str | None]
    cells: list[str] | None
    problem: str | None = None
    # Whether the file ends inside what may be a quoted cell.
    is_unclosed: bool = False

    @property
    def text(self) -> str:
        return "".join(filter(None, self.lines))


class LenientParser:
    """A parser that copes with overlong lines, stray quotes and line breaks in cells.

    It tracks which lines each record came from, so it can put them back and parse them in another way.
    """

    def __init__(self, lines: Iterable[str | None], first_line: int, dialect: CsvDialect) -> None:
        self.next_line_number = first_line
        self._lines = iter(lines)
        self._dialect = dialect
        # These lines were read for one record, but turned out to come after it.
        self._buffered_lines: deque[str | None] = deque()
        delimiter = re.escape(dialect.delimiter)
        padding = " *" if dialect.skip_initial_space else ""
        cell = rf'(?:{padding}{QUOTED_CELL}|[^"{delimiter}\r\n]*+)'
        self._well_formed_record = re.compile(rf"{cell}(?:{delimiter}{cell})*+[\r\n]*")
        self._any_cell = re.compile(
            rf"{delimiter}(?: *(?P<quoted>{QUOTED_CELL}) *(?={delimiter}|$)|{padding}(?P<bare>[^{delimiter}]*))"
        )
        self._unclosed_record = re.compile(rf'(?:{cell}{delimiter})*+{padding}"(?:[^"]++|"")*+')

    @property
    def has_buffered_lines(self) -> bool:
        return bool(self._buffered_lines)

    def read_block(self, min_lines: int) -> RecordBlock:
        """Read records until the block is full and at least `min_lines` lines are used, or the file ends."""
        block = RecordBlock()
        size = 0
        end_line = self.next_line_number + min_lines
        while self.next_line_number < end_line or not is_chunk_full(len(block.line_numbers), size):
            record = self._read_record()
            lines, cells, problem, _ = record
            if not lines:
                break
            if None in lines or any(self._dialect.is_too_wide(line) for line in lines[:1] if line):
                cells = None
                problem = ROW_TOO_LONG if None in lines else ROW_TOO_WIDE
            if problem:
                block.problems[self.next_line_number] = problem
            if _is_unterminated(lines[-1]) or record.is_unclosed:
                block.unterminated_line = self.next_line_number
            block.line_numbers.append(self.next_line_number)
            block.cells.append(cells or [])
            size += sum(len(line) for line in lines if line)
            self.next_line_number += len(lines)
        return block

    def _read_record(self) -> ParsedRecord:
        """Parse the next record by the standard rules, or failing that with backslash escapes or literal quotes."""
        record = self._parse_next(backslash_escapes=False)
        text = record.text
        if ESCAPED_QUOTE in text and not self._well_formed_record.fullmatch(text):
            self._put_back(record.lines)
            escaped_record = self._parse_next(backslash_escapes=True)
            if self._well_formed_record.fullmatch(_double_escaped_quotes(escaped_record.text)):
                return escaped_record
            self._put_back(escaped_record.lines)
            record = self._parse_next(backslash_escapes=False)
        if record.cells and self._dialect.may_have_padded_quote(text) and _has_padded_quote(record.cells):
            record = self._reparse_without_padding(record)
        if len(record.lines) > 1:
            return self._resolve_multiline(record)
        if record.lines and record.cells is None:
            return self._reparse_first_line(record)
        return record

    def _reparse_without_padding(self, record: ParsedRecord) -> ParsedRecord:
        """Parse a record again, skipping the spaces after each delimiter, and keep that if it fits the header."""
        self._put_back(record.lines)
        padded_record = self._parse_next(backslash_escapes=False, skip_initial_space=True)
        if padded_record.cells and len(padded_record.cells) == self._dialect.header_width:
            return padded_record
        self._put_back(padded_record.lines[1:])
        if len(record.lines) == 1:
            return self._reparse_first_line(record)
        self._put_back(padded_record.lines[:1])
        return self._parse_next(backslash_escapes=False)

    def _resolve_multiline(self, record: ParsedRecord) -> ParsedRecord:
        """Decide whether a record really spans several lines, and raise JobError if that is ambiguous.

        Many programs write TSV without any quoting, so a quote in their text can join whole rows into one.
        """
        nonempty_lines = [line for line in record.lines if line and line.strip("\r\n")]
        if record.cells is None:
            if self._are_whole_tsv_rows(nonempty_lines[:2]):
                return self._reparse_first_line(record)
        elif not self._are_whole_tsv_rows(nonempty_lines):
            return record
        elif len(record.cells) != self._dialect.header_width:
            return self._reparse_first_line(record)
        raise JobError(
            f"A quote on line {self.next_line_number} of the input is not closed, and would swallow the rows after "
            'it. Close it, or write a literal quote as "".'
        )

    def _are_whole_tsv_rows(self, lines: list[str]) -> bool:
        tabs = self._dialect.header_width - 1
        return self._dialect.delimiter == "\t" and tabs > 0 and all(line.count("\t") == tabs for line in lines)

    def _reparse_first_line(self, record: ParsedRecord) -> ParsedRecord:
        """Parse the record's first line alone, and put the other lines back.

        Quotes that do not enclose a whole cell are text, as in `"Peace" rose`. In TSV, all the line's quotes are text.
        """
        first_line, *other_lines = record.lines
        self._put_back(other_lines)
        text = (first_line or "").rstrip("\r\n")
        # An open quote would have taken in the next line, if there were one.
        is_unclosed = not other_lines and bool(self._unclosed_record.fullmatch(text))
        if self._dialect.delimiter == "\t":
            return ParsedRecord([first_line], text.split("\t"), is_unclosed=is_unclosed)
        matches = self._any_cell.finditer(self._dialect.delimiter + text)
        cells = [_unquote(match["quoted"]) if match["quoted"] else match["bare"] for match in matches]
        if is_unclosed:
            return ParsedRecord([first_line], cells[: self._dialect.header_width], UNCLOSED_LAST_CELL)
        return ParsedRecord([first_line], cells)

    def _parse_next(self, *, backslash_escapes: bool, skip_initial_space: bool = False) -> ParsedRecord:
        dialect = self._dialect._replace(skip_initial_space=True) if skip_initial_space else self._dialect
        consumed: list[str | None] = []
        lines = self._consume_lines(consumed)
        if backslash_escapes:
            lines = map(_double_escaped_quotes, lines)
        try:
            cells = next(dialect.parse(lines), None)
        except csv.Error:
            cells = None
        return ParsedRecord(consumed, cells)

    def _consume_lines(self, consumed: list[str | None]) -> Iterator[str]:
        """Yield the remaining lines, and append each to `consumed`. A line above a limit is yielded as empty."""
        buffered_lines = (self._buffered_lines.popleft() for _ in range(len(self._buffered_lines)))
        for line in chain(buffered_lines, self._lines):
            consumed.append(line)
            yield line if line and (len(consumed) > 1 or not self._dialect.is_too_wide(line)) else "\n"

    def _put_back(self, lines: list[str | None]) -> None:
        self._buffered_lines.extendleft(reversed(lines))


def _is_unterminated(line: str | None) -> bool:
    return line is not None and not line.endswith(("\n", "\r"))


def _has_padded_quote(cells: list[str]) -> bool:
    return any(cell.startswith(" ") and cell.lstrip(" ").startswith('"') for cell in cells[1:])


def _double_escaped_quotes(text: str) -> str:
    """Rewrite each quote that a backslash escapes as two quotes, which is the standard form."""
    return BACKSLASH_ESCAPE.sub(lambda escape: '""' if escape[0] == ESCAPED_QUOTE else escape[0], text)


def _unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"')
