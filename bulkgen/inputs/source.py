"""Chooses the reader for an input, and gives its faults one voice."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from bulkgen.errors import JobError
from bulkgen.inputs.batch import Batch, Layout
from bulkgen.inputs.cells import typed_cell, typed_value
from bulkgen.inputs.delimited import read_delimited
from bulkgen.inputs.folder import PARQUET_SUFFIXES, starts_as_parquet
from bulkgen.inputs.jsonl import read_jsonl
from bulkgen.inputs.lines import ENCODING_ADVICE
from bulkgen.storage.place import require_file


class Format(NamedTuple):
    name: Literal["jsonl", "parquet", "xlsx", "delimited"]
    read: Callable[[Path, Layout], Iterator[Batch]]
    # The word before a row's number in a message.
    place: str
    # From a raw value to what a template sees.
    convert: Callable[[Any], Any]


def _read_parquet(path: Path, layout: Layout) -> Iterator[Batch]:
    from bulkgen.inputs.parquet import read_parquet  # pyarrow is slow to load

    return read_parquet(path, layout)


def _read_xlsx(path: Path, layout: Layout) -> Iterator[Batch]:
    from bulkgen.inputs.xlsx import read_xlsx  # openpyxl is slow to load

    return read_xlsx(path, layout)


JSONL = Format("jsonl", read_jsonl, place="Line", convert=typed_value)
DELIMITED = Format("delimited", read_delimited, place="Line", convert=typed_cell)
PARQUET = Format("parquet", _read_parquet, place="Row", convert=typed_value)
XLSX = Format("xlsx", _read_xlsx, place="Row", convert=typed_cell)
# These may also be gzipped.
TEXT_FORMATS = {".jsonl": JSONL, ".ndjson": JSONL, ".json": JSONL} | dict.fromkeys((".csv", ".tsv", ".txt"), DELIMITED)
FORMATS = TEXT_FORMATS | dict.fromkeys(PARQUET_SUFFIXES, PARQUET) | {".xlsx": XLSX, ".xlsm": XLSX}


def format_of(path: Path) -> Format:
    if path.is_dir():
        return PARQUET
    require_file(path, "input")
    suffix = path.suffix.lower()
    found = TEXT_FORMATS.get(Path(path.stem).suffix.lower()) if suffix == ".gz" else FORMATS.get(suffix)
    with suppress(OSError):
        if found is None and starts_as_parquet(path):
            return PARQUET
    if found is None:
        raise JobError(
            f"{path.name} is not a kind of file that bulkgen reads. Use .jsonl, .parquet, .csv, .tsv or .xlsx."
        )
    return found


def read_batches(path: Path, layout: Layout) -> Iterator[Batch]:
    read = format_of(path).read
    try:
        yield from read(path, layout)
    except UnicodeError:
        raise JobError(f"{path} is not {layout.encoding or 'UTF-8'} text. {ENCODING_ADVICE}.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise JobError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
