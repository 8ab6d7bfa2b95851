"""Lines of a text file, none of which is held whole if it is too long."""

import gzip
import io
import json
from collections.abc import Iterator
from pathlib import Path

from bulkgen.inputs.batch import MAX_ROW_BYTES

ENCODING_ADVICE = 'Set encoding, such as "cp1252" for a file from Excel on Windows, or save it as UTF-8'


def read_lines(path: Path, encoding: str | None, errors: str) -> Iterator[str | None]:
    """Each line with its ending, or None for one above the limit."""
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
        text = io.TextIOWrapper(raw, encoding or json.detect_encoding(raw.peek(4)[:4]), errors, newline="")
        line = text.readline(MAX_ROW_BYTES + 1).removeprefix("\ufeff")
        while line:
            if len(line) * 4 <= MAX_ROW_BYTES or len(line.encode(errors="replace")) <= MAX_ROW_BYTES:
                yield line
            else:
                while line and line[-1] not in "\r\n":
                    line = text.readline(1 << 20)
                yield None
            line = text.readline(MAX_ROW_BYTES + 1)
