"""The readers for JSON Lines, which has one object on each line, and for a JSON array of objects."""

import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from bulkgen.errors import JobError, RowError
from bulkgen.io.cells import WrittenNumber
from bulkgen.io.chunks import (
    MAX_COLUMNS,
    MAX_ROW_BYTES,
    ROW_TOO_LONG,
    ROW_TOO_WIDE,
    DictChunk,
    ReadOptions,
    RowChunk,
    chunk_by_size,
)
from bulkgen.io.text_files import ENCODING_ADVICE, group_lines, open_text, read_lines
from bulkgen.records import Json
from bulkgen.text import load_json, make_json_safe, shorten

MAX_JSON_DEPTH = 60
# A parsed value takes many times the memory of its text, so a row's size in bytes is not limit enough.
MAX_VALUES = 2_000_000
MAX_CONTAINERS = 250_000
TOO_MANY_VALUES = f"it has more than {MAX_VALUES:,} values, or more than {MAX_CONTAINERS:,} lists and objects"
READ_CHARS = 1 << 20
# A syntax error this close to the end of the buffer may only mean that the buffer ends inside a token.
MAX_PARTIAL_TOKEN_CHARS = 16
ARRAY_START = re.compile(r"\ufeff?\s*\[")
CODE_FENCE = re.compile(r"```\w*\s*")
WHITESPACE = re.compile(r"\s*")
# The last string of a text that is not complete may lack its closing quote.
STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
KEY_OF_ROWS = re.compile(r'"(?P<key>[^"\\]+)"\s*:\s*\[\s*\{')
SURROGATE_OR_NAN = re.compile(r"\\u[dD]|NaN|Infinity")

# Arrays are parsed with Python's decoder, which accepts the NaN that Python's encoder writes.
_raw_decode = json.JSONDecoder().raw_decode
_decode_verbatim = json.JSONDecoder(parse_float=WrittenNumber.parse).decode


def read_jsonl(path: Path, options: ReadOptions) -> Iterator[RowChunk]:
    first_line = 1
    # Invalid bytes are escaped so that their row fails alone. An exception would end the whole file.
    for group in group_lines(read_lines(path, options.encoding, "surrogateescape")):
        if first_line == 1:
            _reject_whole_document(path.name, group)
        if chunk := _parse_lines(group, first_line, keeps_digits=options.keeps_digits):
            last_line = first_line + len(group) - 1
            if options.notes and last_line in chunk.problems and not (group[-1] or "\n").endswith(("\n", "\r")):
                options.notes.cut_off_line = last_line
            yield chunk
        first_line += len(group)


def read_json_array(path: Path, options: ReadOptions) -> Iterator[RowChunk]:
    """Yield the objects of a JSON array, which is parsed one item at a time and never held whole."""
    with open_text(path, options.encoding, "strict") as file:
        item_count = 0
        for items in chunk_by_size(_ArrayParser(file, path.name), _item_size):
            yield _build_array_chunk(items, first_number=item_count + 1, keeps_digits=options.keeps_digits)
            item_count += len(items)


def starts_with_array(path: Path) -> bool:
    """Return whether the file begins like a JSON array. Return False if it cannot be read."""
    with suppress(OSError, EOFError, zlib.error), open_text(path, None, "replace") as file:
        return bool(ARRAY_START.match(file.read(4096)))
    return False


def load_json_cell(text: str) -> Any:
    """Parse a cell that holds JSON. Raise ValueError if it is not JSON, and RowError if it is above a row's limits."""
    if len(text) > MAX_CONTAINERS and _has_too_many_values(text):
        raise RowError(TOO_MANY_VALUES)
    value = load_json(text)
    _check_limits({"cell": value}, text)
    return value


def is_single_object(path: Path) -> bool:
    """Return whether a file holds just one JSON object, as a description of a data set does."""
    with suppress(OSError, EOFError, zlib.error, ValueError), open_text(path, None, "replace") as file:
        return isinstance(load_json(file.read(READ_CHARS)), dict)
    return False


def _reject_whole_document(file_name: str, lines: list[str | None]) -> None:
    """Raise JobError if a file's first lines are those of one JSON value, some of whose lines could pass for rows."""
    text = "".join(line[:READ_CHARS] for line in lines if line and not CODE_FENCE.fullmatch(line)).strip()[:READ_CHARS]
    first_line, _, other_lines = text.partition("\n")
    if not other_lines or not first_line.startswith(("{", "[")):
        return
    try:
        _, end = _raw_decode(text)
    except RecursionError:
        return
    except ValueError as error:
        # The lines are only the start of the file, so an error at their end says nothing.
        is_at_end = getattr(error, "pos", 0) > len(text) - MAX_PARTIAL_TOKEN_CHARS or "Unterminated" in str(error)
        end = len(text) if is_at_end and text.count("\n", 0, getattr(error, "pos", 0)) > 2 else 0
    if end <= len(first_line):
        return
    if text.startswith("["):
        if CODE_FENCE.fullmatch(lines[0] or ""):
            raise JobError(f"{file_name} is a JSON array in a code fence. Remove the lines that start with ```.")
        raise JobError(f"{file_name} is a JSON array. Name it .json, or make it one object a line: jq -c '.[]'")
    if match := KEY_OF_ROWS.search(text, 0, end):
        key = shorten(match["key"], 40)
        raise JobError(
            f'{file_name} is a JSON object, with a list under the key "{key}". '
            f"If those are the rows, make them one object a line: jq -c '.[\"{key}\"][]'"
        )
    raise JobError(f"{file_name} has an object that spans several lines. Make it one object a line: jq -c .")


def _parse_lines(lines: list[str | None], first_line: int, *, keeps_digits: bool) -> RowChunk:
    line_numbers: list[int] = []
    rows: list[Json] = []
    problems: dict[int, str] = {}
    for line_number, text in enumerate(lines, first_line):
        if text is not None and text[0] != "{" and (text.isspace() or CODE_FENCE.fullmatch(text)):
            continue
        line_numbers.append(line_number)
        try:
            row = _parse_line(text)
            rows.append(_parse_verbatim(text) if text and keeps_digits else row)
        except RowError as error:
            rows.append({})
            problems[line_number] = str(error)
    return DictChunk(line_numbers, rows, problems)


def _parse_line(text: str | None) -> Json:
    if text is None:
        raise RowError(ROW_TOO_LONG)
    if len(text) > MAX_CONTAINERS and _has_too_many_values(text):
        raise RowError(TOO_MANY_VALUES)
    try:
        row = load_json(text)
    except UnicodeError:
        raise RowError(f"it is not in the expected encoding. {ENCODING_ADVICE}") from None
    except ValueError as error:
        cause = getattr(error, "msg", error)
        raise RowError(f"it is not valid JSON ({cause}). JSONL has one whole object on each line") from None
    if not isinstance(row, dict):
        raise RowError("it is not a JSON object. JSONL has one {…} on each line")
    _check_limits(row, text)
    return row


def _parse_verbatim(text: str) -> Json:
    """Parse a row that is known to be valid, and keep its numbers as they were written."""
    row: Json = _decode_verbatim(text)
    return make_json_safe(row) if SURROGATE_OR_NAN.search(text) else row


def _item_size(item: tuple[Any, str]) -> int:
    _, text = item
    return len(text)


def _build_array_chunk(items: list[tuple[Any, str]], first_number: int, *, keeps_digits: bool) -> RowChunk:
    rows: list[Json] = []
    problems: dict[int, str] = {}
    for number, (value, text) in enumerate(items, first_number):
        try:
            if not isinstance(value, dict):
                raise RowError("it is not a JSON object")
            row = make_json_safe(value) if SURROGATE_OR_NAN.search(text) else value
            _check_limits(row, text)
            if keeps_digits:
                row = _parse_verbatim(text)
        except RowError as error:
            row = {}
            problems[number] = str(error)
        except RecursionError:
            row = {}
            problems[number] = "it is nested too deeply"
        rows.append(row)
    return DictChunk(list(range(first_number, first_number + len(items))), rows, problems)


def _check_limits(row: Json, text: str) -> None:
    """Raise RowError if the row, which was parsed from `text`, has too many columns or is nested too deeply."""
    if len(row) > MAX_COLUMNS:
        raise RowError(ROW_TOO_WIDE)
    # Each level needs a bracket, so the text rules out nearly every row more cheaply than walking the row would.
    is_nested = "[" in text or text.rfind("{") > 0
    if is_nested and text.count("{") + text.count("[") > MAX_JSON_DEPTH and is_too_deep(row):
        raise RowError(f"it is nested more than {MAX_JSON_DEPTH} levels deep")


def _has_too_many_values(text: str) -> bool:
    """Return whether parsing a text would take too much memory, judging by the punctuation outside its strings."""
    containers = text.count("[") + text.count("{")
    values = text.count(",")
    if containers <= MAX_CONTAINERS and values <= MAX_VALUES:
        return False
    for string in STRING.finditer(text):
        start, end = string.span()
        containers -= text.count("[", start, end) + text.count("{", start, end)
        values -= text.count(",", start, end)
    return containers > MAX_CONTAINERS or values > MAX_VALUES


def is_too_deep(row: Json) -> bool:
    containers: list[Json | list[object]] = [row]
    for _ in range(MAX_JSON_DEPTH):
        contents = (container.values() if isinstance(container, dict) else container for container in containers)
        containers = [value for values in contents for value in values if isinstance(value, dict | list)]
        if not containers:
            return False
    return True


class _ArrayParser:
    """Iterates over the items of a JSON array, and yields each value with the text that it was parsed from.

    A syntax error raises JobError, because there is no way to find where the next item begins.
    """

    def __init__(self, file: TextIO, file_name: str) -> None:
        self._file = file
        self._file_name = file_name
        self._buffer = ""
        self._position = 0
        self._item_count = 0

    def __iter__(self) -> Iterator[tuple[Any, str]]:
        self._read_more()
        start = ARRAY_START.match(self._buffer)
        self._position = start.end() if start else 0
        while self._peek() != "]":
            yield self._parse_item()
            self._item_count += 1
            separator = self._peek()
            if separator == ",":
                self._position += 1
            elif separator != "]":
                raise self._error("a comma is missing" if separator else "the file ends early")
        self._position += 1
        if self._peek():
            raise self._error("there is more text after the end of the array")

    def _peek(self) -> str:
        """Skip whitespace, and return the next character without consuming it. Return "" at the end of the file."""
        while True:
            if whitespace := WHITESPACE.match(self._buffer, self._position):
                self._position = whitespace.end()
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _parse_item(self) -> tuple[Any, str]:
        while True:
            try:
                value, end = _raw_decode(self._buffer, self._position)
            except RecursionError:
                raise self._error("it is nested too deeply") from None
            except ValueError as error:
                cause = getattr(error, "msg", str(error))
                is_near_end = getattr(error, "pos", 0) > len(self._buffer) - MAX_PARTIAL_TOKEN_CHARS
                may_be_incomplete = is_near_end or cause.startswith("Unterminated")
                if not (may_be_incomplete and self._read_more()):
                    raise self._error(cause) from None
            else:
                # A number at the very end of the buffer may have more digits in the file.
                if end < len(self._buffer) or not self._read_more():
                    text = self._buffer[self._position : end]
                    self._position = end
                    return value, text

    def _read_more(self) -> bool:
        """Add text to the buffer, and drop what has been parsed. Return False at the end of the file."""
        unparsed_chars = len(self._buffer) - self._position
        if unparsed_chars > MAX_ROW_BYTES:
            raise self._error(ROW_TOO_LONG)
        if unparsed_chars > MAX_CONTAINERS and _has_too_many_values(self._buffer[self._position :]):
            raise self._error(TOO_MANY_VALUES)
        # The buffer doubles, so that a long item is not parsed again too many times.
        wanted_chars = max(READ_CHARS, unparsed_chars)
        text = self._file.read(min(wanted_chars, MAX_ROW_BYTES + 1 - unparsed_chars))
        if text:
            self._buffer = self._buffer[self._position :] + text
            self._position = 0
        return bool(text)

    def _error(self, cause: str) -> JobError:
        return JobError(
            f"{self._file_name} cannot be read at item {self._item_count + 1:,} of its array: {cause}. Fix it there."
        )
