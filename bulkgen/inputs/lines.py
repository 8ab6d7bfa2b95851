"""Lines of a text file, none of which is held whole if it is too long."""

import gzip
import io
import json
from collections.abc import Iterable, Iterator
from operator import length_hint
from pathlib import Path

from bulkgen.inputs.batch import MAX_ROW_BYTES, batch_sized

ENCODING_ADVICE = 'Set encoding, such as "cp1252" for a file from Excel on Windows, or save it as UTF-8'
MAX_CHAR_BYTES = 4
SKIP_CHARS = 1 << 20


def read_lines(path: Path, encoding: str | None, errors: str) -> Iterator[str | None]:
    """Each line with its ending, or None for one above the limit."""
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
        # No codec tells UTF-8, UTF-16 and UTF-32 apart. This does, by their first four bytes, for any text.
        encoding = encoding or json.detect_encoding(raw.peek(4)[:4])
        text = io.TextIOWrapper(raw, encoding, errors, newline="")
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
    return batch_sized(lines, length_hint)  # `len`, but 0 for None
