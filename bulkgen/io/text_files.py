"""Lines of a text file, none of which is held whole if it is too long."""

import bz2
import gzip
import io
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import length_hint
from pathlib import Path
from typing import Any, TextIO

from bulkgen.io.chunks import MAX_ROW_BYTES, TOO_LONG, DictChunk, ReadOptions, RowChunk, chunk_by_size
from bulkgen.records import Json
from bulkgen.text import fix_surrogates

ENCODING_ADVICE = 'Set encoding, such as "cp1252" for a file from Excel on Windows, or save it as UTF-8'
MAX_CHAR_BYTES = 4
SKIP_CHARS = 1 << 20


def _open_zstd(path: Path) -> Any:
    import pyarrow as pa  # slow to load

    return io.BufferedReader(pa.input_stream(str(path), compression="zstd"))


OPENERS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".zst": _open_zstd}


@contextmanager
def opened_text(path: Path, encoding: str | None, errors: str) -> Iterator[TextIO]:
    opener = OPENERS.get(path.suffix.lower())
    with opener(path) if opener else path.open("rb") as raw:
        # No codec tells UTF-8, UTF-16 and UTF-32 apart. This does, by their first four bytes, for any text.
        yield io.TextIOWrapper(raw, encoding or json.detect_encoding(raw.peek(4)[:4]), errors, newline="")


def read_lines(path: Path, encoding: str | None, errors: str) -> Iterator[str | None]:
    """Each line with its ending, or None for one above the limit."""
    with opened_text(path, encoding, errors) as text:
        surely_short, too_long = MAX_ROW_BYTES // MAX_CHAR_BYTES, MAX_ROW_BYTES + 1
        line = text.readline(too_long).removeprefix("\ufeff")
        while line:
            if len(line) <= surely_short or len(line.encode(errors="replace")) < too_long:
                yield line
            else:
                while line and line[-1] not in "\r\n":
                    line = text.readline(SKIP_CHARS)
                yield None
            line = text.readline(too_long)


def line_groups(lines: Iterable[str | None]) -> Iterator[list[str | None]]:
    """As many lines at a time as fill a batch."""
    return chunk_by_size(lines, length_hint)  # `len`, but 0 for None


# Documents, of which each is one row.


DOCUMENT_SUFFIXES = (".md", ".markdown", ".txt", ".html", ".htm")


def read_documents(folder: Path, files: list[Path], layout: ReadOptions) -> Iterator[RowChunk]:
    read = ((number, *_document(folder, file, layout)) for number, file in enumerate(files, 1))
    for group in chunk_by_size(read, lambda each: len(each[1]["text"] or "")):
        problems = {number: problem for number, _, problem in group if problem}
        yield DictChunk([number for number, _, _ in group], [row for _, row, _ in group], problems)


def _document(folder: Path, file: Path, layout: ReadOptions) -> tuple[Json, str]:
    """With why it cannot be used, if it cannot."""
    name = fix_surrogates(file.relative_to(folder).as_posix())
    row: Json = {"id": name, "path": name, "text": None}
    try:
        with opened_text(file, layout.encoding, "strict") as opened:
            text = opened.read(MAX_ROW_BYTES + 1).removeprefix("\ufeff")
    except UnicodeError:
        return row, f"{name} is not in the expected encoding. {ENCODING_ADVICE}"
    return (row, TOO_LONG) if len(text) > MAX_ROW_BYTES else (row | {"text": text}, "")
