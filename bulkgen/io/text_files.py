"""Reading of text files, with decompression, detection of the encoding and a limit on the length of a line.

This module also has the reader for a folder of documents, in which each file is one row.
"""

import bz2
import gzip
import io
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import length_hint
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from bulkgen.io.chunks import MAX_ROW_BYTES, ROW_TOO_LONG, DictChunk, ReadOptions, RowChunk, chunk_by_size
from bulkgen.records import Json
from bulkgen.text import fix_surrogates

ENCODING_ADVICE = 'Set encoding, such as "cp1252" for a file from Excel on Windows, or save it as UTF-8'
DOCUMENT_SUFFIXES = (".md", ".markdown", ".txt", ".html", ".htm")
BYTE_ORDER_MARK = "\ufeff"
MAX_BYTES_PER_CHAR = 4
# The rest of an overlong line is skipped in reads of this size.
SKIP_CHARS = 1 << 20


def _open_zstd(path: Path) -> Any:
    import pyarrow as pa  # This is slow to load.

    return io.BufferedReader(pa.input_stream(str(path), compression="zstd"))


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".zst": _open_zstd}


@contextmanager
def open_text(path: Path, encoding: str | None, errors: str) -> Iterator[TextIO]:
    """Open a text file that may be compressed, and leave its line endings as they are.

    Without an encoding, the file is read as UTF-8, UTF-16 or UTF-32, whichever its first bytes indicate.
    """
    open_compressed = DECOMPRESSORS.get(path.suffix.lower())
    with open_compressed(path) if open_compressed else path.open("rb") as binary:
        # No codec distinguishes the three encodings. The json module does, and its method works for any text.
        encoding = encoding or json.detect_encoding(binary.peek(4)[:4])
        yield io.TextIOWrapper(binary, encoding, errors, newline="")


def read_lines(path: Path, encoding: str | None, errors: str) -> Iterator[str | None]:
    """Yield each line with its ending. Yield None for a line above the size limit, which is never held whole.

    Any line may start with a byte-order mark, because files that each have one are often joined.
    """
    # A line of up to this many characters is within the limit, so it need not be encoded to count its bytes.
    safe_length = MAX_ROW_BYTES // MAX_BYTES_PER_CHAR
    read_limit = MAX_ROW_BYTES + 1
    with open_text(path, encoding, errors) as file:
        while line := file.readline(read_limit):
            if line[0] == BYTE_ORDER_MARK:
                line = line.lstrip(BYTE_ORDER_MARK) or "\n"
            if len(line) <= safe_length or len(line.encode(errors="replace")) <= MAX_ROW_BYTES:
                yield line
            else:
                while line and line[-1] not in "\r\n":
                    line = file.readline(SKIP_CHARS)
                yield None


def group_lines(lines: Iterable[str | None]) -> Iterator[list[str | None]]:
    """Yield the lines in groups that each fill a chunk."""
    return chunk_by_size(lines, length_hint)  # This is as fast as `len`, and gives 0 for None.


def read_documents(folder: Path, files: list[Path], options: ReadOptions) -> Iterator[RowChunk]:
    """Yield one row for each file, with the columns `id`, `path` and `text`."""
    all_documents = (_read_document(number, folder, file, options.encoding) for number, file in enumerate(files, 1))
    for documents in chunk_by_size(all_documents, lambda document: len(document.row["text"] or "")):
        numbers = [document.number for document in documents]
        rows = [document.row for document in documents]
        problems = {document.number: document.problem for document in documents if document.problem}
        yield DictChunk(numbers, rows, problems)


class _Document(NamedTuple):
    number: int
    row: Json
    problem: str | None = None


def _read_document(number: int, folder: Path, path: Path, encoding: str | None) -> _Document:
    name = fix_surrogates(path.relative_to(folder).as_posix())
    row: Json = {"id": name, "path": name, "text": None}
    try:
        with open_text(path, encoding, "strict") as file:
            text = file.read(MAX_ROW_BYTES + 1).removeprefix(BYTE_ORDER_MARK)
    except UnicodeError:
        return _Document(number, row, problem=f"{name} is not in the expected encoding. {ENCODING_ADVICE}")
    if len(text) > MAX_ROW_BYTES:
        return _Document(number, row, problem=ROW_TOO_LONG)
    row["text"] = text
    return _Document(number, row)
