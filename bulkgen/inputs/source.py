"""Chooses the reader for an input, and gives its faults one voice."""

import importlib
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bulkgen.errors import JobError
from bulkgen.inputs.batch import Batch, Layout
from bulkgen.inputs.cells import typed_cell, typed_value
from bulkgen.inputs.lines import ENCODING_ADVICE
from bulkgen.storage.place import require_file


class Format(NamedTuple):
    # The module is named, not imported, since a run needs only one and some are slow to load.
    module: str
    place: str
    convert: Callable[[Any], Any] = typed_value


JSONL, PARQUET, XLSX = Format("jsonl", "Line"), Format("parquet", "Row"), Format("xlsx", "Row", typed_cell)
DELIMITED = Format("delimited", "Line", typed_cell)
TEXT_FORMATS = {".jsonl": JSONL, ".ndjson": JSONL, ".json": JSONL} | dict.fromkeys((".csv", ".tsv", ".txt"), DELIMITED)
FORMATS = TEXT_FORMATS | {".parquet": PARQUET, ".pq": PARQUET, ".xlsx": XLSX, ".xlsm": XLSX}


def format_of(path: Path) -> Format:
    if path.is_dir():
        return PARQUET
    require_file(path, "input")
    suffix = path.suffix.lower()
    found = TEXT_FORMATS.get(Path(path.stem).suffix.lower()) if suffix == ".gz" else FORMATS.get(suffix)
    if found is None:
        raise JobError(
            f"{path.name} is not a kind of file that bulkgen reads. Use .jsonl, .parquet, .csv, .tsv or .xlsx."
        )
    return found


def read_batches(path: Path, layout: Layout) -> Iterator[Batch]:
    module = format_of(path).module
    reader = getattr(importlib.import_module(f"bulkgen.inputs.{module}"), f"read_{module}")
    try:
        yield from reader(path, layout)
    except UnicodeError:
        raise JobError(f"{path} is not {layout.encoding or 'UTF-8'} text. {ENCODING_ADVICE}.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise JobError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
