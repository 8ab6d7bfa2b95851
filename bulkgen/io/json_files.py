"""JSON Lines: one object a line."""

import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from bulkgen.errors import JobError, RowError
from bulkgen.io.chunks import (
    MAX_COLUMNS,
    MAX_ROW_BYTES,
    TOO_LONG,
    TOO_WIDE,
    DictChunk,
    ReadOptions,
    RowChunk,
    chunk_by_size,
)
from bulkgen.io.text_files import ENCODING_ADVICE, line_groups, opened_text, read_lines
from bulkgen.records import Json
from bulkgen.text import load_json, make_json_safe

MAX_JSON_DEPTH = 60


def read_jsonl(path: Path, layout: ReadOptions) -> Iterator[RowChunk]:
    first_line = 1
    # Escaping bad bytes, where raising would end the file, lets their row fail alone.
    for group in line_groups(read_lines(path, layout.encoding, "surrogateescape")):
        if first_line == 1 and (group[0] or "").strip() == "[":
            raise JobError(f"{path.name} is a JSON array. Name it .json, or make it one object a line: jq -c '.[]'")
        if batch := _batch_of(group, first_line):
            yield batch
        first_line += len(group)


def _batch_of(group: list[str | None], first_line: int) -> RowChunk:
    lines: list[int] = []
    rows: list[Json] = []
    problems: dict[int, str] = {}
    for line, text in enumerate(group, first_line):
        if text is not None and text.isspace():
            continue
        lines.append(line)
        try:
            rows.append(_parse(text))
        except RowError as error:
            rows.append({})
            problems[line] = str(error)
    return DictChunk(lines, rows, problems)


def _parse(text: str | None) -> Json:
    if text is None:
        raise RowError(TOO_LONG)
    try:
        row = load_json(text)
    except UnicodeError:
        raise RowError(f"it is not in the expected encoding. {ENCODING_ADVICE}") from None
    except ValueError as error:
        cause = getattr(error, "msg", error)
        raise RowError(f"it is not valid JSON ({cause}). JSONL has one whole object on each line") from None
    if not isinstance(row, dict):
        raise RowError("it is not a JSON object. JSONL has one {…} on each line")
    return within_limits(row, text)


def within_limits(row: Json, text: str) -> Json:
    """`text` is its JSON. Raises RowError."""
    if len(row) > MAX_COLUMNS:
        raise RowError(TOO_WIDE)
    # Each level takes a bracket, so the text rules out nearly every row more cheaply than a walk.
    is_nested = "[" in text or text.rfind("{") > 0
    if is_nested and text.count("{") + text.count("[") > MAX_JSON_DEPTH and _too_deep(row):
        raise RowError(f"it is nested more than {MAX_JSON_DEPTH} levels deep")
    return row


def _too_deep(row: Json) -> bool:
    level: list[Json | list[object]] = [row]
    for _ in range(MAX_JSON_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for items in inner for item in items if isinstance(item, dict | list)]):
            return False
    return True


# A JSON array of objects, read an item at a time. Python's own decoder takes NaN, which its encoder writes.


READ_CHARS = 1 << 20
START = re.compile(r"\ufeff?\s*\[")
SPACE = re.compile(r"\s*")
SURROGATE_OR_NAN = re.compile(r"\\u[dD]|NaN|Infinity")
_decode = json.JSONDecoder().raw_decode


def holds_array(path: Path) -> bool:
    with suppress(OSError, EOFError, zlib.error), opened_text(path, None, "replace") as file:
        return bool(START.match(file.read(4096)))
    return False


def read_json_array(path: Path, layout: ReadOptions) -> Iterator[RowChunk]:
    with opened_text(path, layout.encoding, "strict") as file:
        for group in chunk_by_size(enumerate(_Items(file, path.name), 1), lambda item: len(item[1][1])):
            rows, problems = [], {}
            for number, (item, text) in group:
                try:
                    if not isinstance(item, dict):
                        raise RowError("it is not a JSON object")
                    rows.append(within_limits(make_json_safe(item) if SURROGATE_OR_NAN.search(text) else item, text))
                except (RowError, RecursionError) as error:
                    rows.append({})
                    problems[number] = str(error) if isinstance(error, RowError) else "it is nested too deeply"
            yield DictChunk([number for number, _ in group], rows, problems)


class _Items:
    """Each value with its text. After a broken one nobody can tell where the next begins, so that ends the input."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._count = "", 0, 0

    def __iter__(self) -> Iterator[tuple[Any, str]]:
        self._read_more()
        start = START.match(self._text)
        self._at = start.end() if start else 0
        while self._next_mark() != "]":
            yield self._item()
            self._count += 1
            if (mark := self._next_mark()) not in (",", "]"):
                raise self._broken("a comma is missing" if mark else "the file ends early")
            self._at += mark == ","
        self._at += 1
        if self._next_mark():
            raise self._broken("more follows the array's end")

    def _next_mark(self) -> str:
        """The next character that is no space, or nothing at the end."""
        while True:
            space = SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _item(self) -> tuple[Any, str]:
        while True:
            try:
                item, end = _decode(self._text, self._at)
            except RecursionError:
                raise self._broken("it is nested too deeply") from None
            except ValueError as error:
                # Only an open string, or a fault near the end of what was read, can be for want of more.
                cause, at = getattr(error, "msg", str(error)), getattr(error, "pos", 0)
                is_cut = cause.startswith("Unterminated") or at > len(self._text) - 16
                if not (is_cut and self._read_more()):
                    raise self._broken(cause) from None
            else:
                if end < len(self._text) or not self._read_more():  # a number may go on
                    text, self._at = self._text[self._at : end], end
                    return item, text

    def _read_more(self) -> bool:
        if (held := len(self._text) - self._at) > MAX_ROW_BYTES:
            raise self._broken(TOO_LONG)
        if more := self._file.read(min(max(READ_CHARS, held), MAX_ROW_BYTES + 1 - held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _broken(self, cause: str) -> JobError:
        return JobError(
            f"{self._name} cannot be read at item {self._count + 1:,} of its array: {cause}. Mend it there."
        )
