"""The reader for CSV and TSV files. Every cell is text, exactly as it was written.

The delimiter is detected from the first lines. Most files are then parsed a whole group of lines at a time. A group
that has a line break inside a cell, an overlong line or a stray quote goes to the slower `LenientParser` instead,
because not every program that writes CSV follows the rules for quotes.
"""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from bulkgen.errors import JobError
from bulkgen.io.chunks import MAX_ROW_BYTES, ROW_TOO_LONG, ReadOptions, RowChunk, is_chunk_full
from bulkgen.io.table import RecordBlock, build_chunks, count_expected, find_header, has_value, looks_like_name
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


def read_delimited(path: Path, options: ReadOptions) -> Iterator[RowChunk]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = read_lines(path, options.encoding, "strict")
    sample = list(islice(lines, SAMPLE_LINES))
    dialect = _detect_dialect([line[:SAMPLE_LINE_CHARS] for line in sample if line], options)
    blocks = _parse_blocks(chain(sample, lines), dialect)
    for chunk in build_chunks(blocks, options.expected_columns, reject_extra_cells=True):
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
        if self.skip_initial_space or '"' in text:
            return list(self.parse(lines))
        # Without quotes, splitting gives the same result as the csv module and is faster.
        delimiter = self.delimiter
        return [line.rstrip("\r\n").split(delimiter) for line in lines]


class DelimiterScore(NamedTuple):
    """How well a delimiter suits a file. Scores compare as tuples, so each field outweighs all the later ones."""

    expected_name_count: int = 0
    has_plausible_header: bool = False
    # The share of the rows that fit under the header is rounded to one decimal, so that a few odd rows decide nothing.
    fitting_share: float = 0.0
    name_count: int = 0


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
    rows = _parse_sample(sample, delimiter)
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


def _parse_sample(sample: list[str], delimiter: str) -> list[list[str]]:
    """Return the rows of the sample that are not blank."""
    return [cells for cells in csv.reader(sample, delimiter=delimiter) if any(map(has_value, cells))]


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
    return RecordBlock(list(range(first_line, first_line + len(group))), cells)


class ParsedRecord(NamedTuple):
    """One way to parse the next record, with the lines that it consumed.

    A line is None if it is above the size limit. `cells` is None if the quotes do not pair up.
    """

    lines: list[str | None]
    cells: list[str] | None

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
            rf"{delimiter}{padding}(?:(?P<quoted>{QUOTED_CELL})(?={delimiter}|$)|(?P<bare>[^{delimiter}]*))"
        )

    @property
    def has_buffered_lines(self) -> bool:
        return bool(self._buffered_lines)

    def read_block(self, min_lines: int) -> RecordBlock:
        """Read records until the block is full and at least `min_lines` lines are used, or the file ends."""
        block = RecordBlock()
        size = 0
        end_line = self.next_line_number + min_lines
        while self.next_line_number < end_line or not is_chunk_full(len(block.line_numbers), size):
            lines, cells = self._read_record()
            if not lines:
                break
            if None in lines:
                cells = None
                block.problems[self.next_line_number] = ROW_TOO_LONG
            block.line_numbers.append(self.next_line_number)
            block.cells.append(cells or [])
            size += sum(map(len, cells or ()))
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
        if len(record.lines) > 1:
            return self._resolve_multiline(record)
        if record.lines and record.cells is None:
            return self._reparse_first_line(record)
        return record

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
            f"A quote on line {self.next_line_number} of the input would swallow the rows after it. "
            'Close it, or write "".'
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
        if self._dialect.delimiter == "\t":
            return ParsedRecord([first_line], text.split("\t"))
        matches = self._any_cell.finditer(self._dialect.delimiter + text)
        cells = [_unquote(match["quoted"]) if match["quoted"] else match["bare"] for match in matches]
        return ParsedRecord([first_line], cells)

    def _parse_next(self, *, backslash_escapes: bool) -> ParsedRecord:
        consumed: list[str | None] = []
        lines = self._consume_lines(consumed)
        if backslash_escapes:
            lines = map(_double_escaped_quotes, lines)
        try:
            cells = next(self._dialect.parse(lines), None)
        except csv.Error:
            cells = None
        return ParsedRecord(consumed, cells)

    def _consume_lines(self, consumed: list[str | None]) -> Iterator[str]:
        """Yield the remaining lines, and append each to `consumed`. An overlong line is yielded as an empty one."""
        while self._buffered_lines:
            line = self._buffered_lines.popleft()
            consumed.append(line)
            yield line or "\n"
        for line in self._lines:
            consumed.append(line)
            yield line or "\n"

    def _put_back(self, lines: list[str | None]) -> None:
        self._buffered_lines.extendleft(reversed(lines))


def _double_escaped_quotes(text: str) -> str:
    """Rewrite each quote that a backslash escapes as two quotes, which is the standard form."""
    return BACKSLASH_ESCAPE.sub(lambda escape: '""' if escape[0] == ESCAPED_QUOTE else escape[0], text)


def _unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"')
