"""Chooses the reader for an input, and gives its faults one voice."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from bulkgen.errors import JobError
from bulkgen.io.cells import typed_cell, typed_value
from bulkgen.io.chunks import ReadOptions, RowChunk
from bulkgen.io.delimited import read_delimited
from bulkgen.io.globs import files_of
from bulkgen.io.json_files import holds_array, read_json_array, read_jsonl
from bulkgen.io.storage import require_file
from bulkgen.io.text_files import DOCUMENT_SUFFIXES, ENCODING_ADVICE, OPENERS, read_documents

MAX_NAMED = 5
# From the folder that the files lie in, or the one file, and the files.
Reader = Callable[[Path, list[Path], ReadOptions], Iterator[RowChunk]]


class Format(NamedTuple):
    name: Literal["jsonl", "parquet", "arrow", "xlsx", "delimited", "documents"]
    read: Reader
    # The word before a row's number in a message.
    place: str
    # From a raw value to what a template sees.
    convert: Callable[[Any], Any]


class Listing(NamedTuple):
    format: Format
    folder: Path
    files: list[Path]
    # Of a folder or a glob, those of another format.
    left_out: list[Path]

    @property
    def warning(self) -> str | None:
        names = [file.relative_to(self.folder).as_posix() for file in self.left_out[:MAX_NAMED]]
        more = f" and {len(self.left_out) - MAX_NAMED:,} more" if len(self.left_out) > MAX_NAMED else ""
        return (
            f"Not read, being of another format than the rest of the input: {', '.join(names)}{more}."
            if names
            else None
        )


def _one_by_one(read: Callable[[Path, ReadOptions], Iterator[RowChunk]]) -> Reader:
    """Lines are counted on from file to file, since each row needs a number of its own."""

    def read_all(folder: Path, files: list[Path], layout: ReadOptions) -> Iterator[RowChunk]:
        last_line = 0
        for file in files:
            offset = last_line
            with _explained(file, layout):
                for batch in read(file, layout):
                    if file != folder:
                        name = file.relative_to(folder).as_posix()
                        batch.problems = {
                            offset + line: f"{text} (at {line} in {name})" for line, text in batch.problems.items()
                        }
                        batch.lines = [offset + line for line in batch.lines]
                    last_line = batch.lines[-1]
                    yield batch

    return read_all


def _read_json(path: Path, layout: ReadOptions) -> Iterator[RowChunk]:
    return (read_json_array if _is_array(path) else read_jsonl)(path, layout)


def _is_array(path: Path) -> bool:
    return _suffix_of(path) == ".json" and holds_array(path)


def _read_typed(folder: Path, files: list[Path], layout: ReadOptions, *, is_parquet: bool) -> Iterator[RowChunk]:
    from bulkgen.io.parquet import read_tables_in  # pyarrow is slow to load

    return read_tables_in(folder, files, is_parquet=is_parquet)


def _read_xlsx(path: Path, layout: ReadOptions) -> Iterator[RowChunk]:
    from bulkgen.io.xlsx import read_xlsx  # openpyxl is slow to load

    return read_xlsx(path, layout)


JSONL = Format("jsonl", _one_by_one(_read_json), place="Line", convert=typed_value)
DELIMITED = Format("delimited", _one_by_one(read_delimited), place="Line", convert=typed_cell)
PARQUET = Format("parquet", partial(_read_typed, is_parquet=True), place="Row", convert=typed_value)
ARROW = Format("arrow", partial(_read_typed, is_parquet=False), place="Row", convert=typed_value)
XLSX = Format("xlsx", _one_by_one(_read_xlsx), place="Row", convert=typed_cell)
DOCUMENTS = Format("documents", read_documents, place="Document", convert=typed_value)
# These may also be compressed.
TEXT_FORMATS = {".jsonl": JSONL, ".ndjson": JSONL, ".json": JSONL} | dict.fromkeys((".csv", ".tsv", ".txt"), DELIMITED)


# Which files of a folder are parts of a Parquet input.


PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")

FORMATS = TEXT_FORMATS | dict.fromkeys(PARQUET_SUFFIXES, PARQUET) | {".arrow": ARROW, ".feather": ARROW}
FORMATS |= {".xlsx": XLSX, ".xlsm": XLSX}


def listing_of(path: Path) -> Listing:
    if found := files_of(path):
        return _several(path, *found)
    require_file(path, "input")
    kind = _format_by_name(path)
    with suppress(OSError):
        kind = kind or (PARQUET if starts_as_parquet(path) else None)
    if kind is None:
        formats = ".jsonl, .json, .parquet, .arrow, .csv, .tsv or .xlsx, or a folder of documents"
        raise JobError(f"{path.name} is not a kind of file that bulkgen reads. Use {formats}.")
    return Listing(kind._replace(place="Item") if _is_array(path) else kind, path, [path], [])


def _several(path: Path, folder: Path, files: list[Path]) -> Listing:
    """A folder with Parquet files is those. Else the commonest format is the input."""
    by_format: dict[Format, list[Path]] = defaultdict(list)
    for file in files:
        is_document = _suffix_of(file) in DOCUMENT_SUFFIXES
        if kind := DOCUMENTS if is_document else _format_by_name(file) or (PARQUET if is_parquet_part(file) else None):
            by_format[kind].append(file)
    if not by_format:
        raise JobError(f"{path} {'holds' if path.is_dir() else 'matches'} no file that bulkgen reads. Check the path.")
    if PARQUET in by_format and path.is_dir():
        require_plain_folder(folder)
        kind = PARQUET
    elif ARROW in by_format:  # a saved dataset has small JSON files beside it
        kind = ARROW
    else:
        kind = max(by_format, key=lambda each: (len(by_format[each]), each is not DOCUMENTS))
        if rivals := [
            each for each in by_format if each not in (kind, DOCUMENTS) and len(by_format[each]) == len(by_format[kind])
        ]:
            one, other = by_format[kind][0], by_format[rivals[0]][0]
            raise JobError(
                f"{path} has as many files like {one.name} as like {other.name}. Name a glob, such as *{one.suffix}."
            )
    return Listing(kind, folder, by_format[kind], sorted(set(files) - set(by_format[kind])))


def _suffix_of(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in OPENERS else path).suffix.lower()


def _format_by_name(path: Path) -> Format | None:
    return (TEXT_FORMATS if path.suffix.lower() in OPENERS else FORMATS).get(_suffix_of(path))


def format_of(path: Path) -> Format:
    return listing_of(path).format


def read_chunks(path: Path, layout: ReadOptions) -> Iterator[RowChunk]:
    listing = listing_of(path)
    with _explained(path, layout):
        yield from listing.format.read(listing.folder, listing.files, layout)


@contextmanager
def _explained(path: Path, layout: ReadOptions) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise JobError(f"{path} is not {layout.encoding or 'UTF-8'} text. {ENCODING_ADVICE}.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise JobError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


PARQUET_MARK = b"PAR1"
# Copies and unfinished files.
LEFTOVERS = (".bak", ".old", ".orig", ".tmp", ".part", ".partial", ".crdownload", ".inprogress", "~")
# These keep the files of deleted and replaced rows beside the current ones.
TABLE_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata/*.metadata.json": "an Iceberg"}


def starts_as_parquet(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(len(PARQUET_MARK)) == PARQUET_MARK


def require_plain_folder(folder: Path) -> None:
    for pattern, kind in TABLE_LOGS.items():
        if any(folder.rglob(pattern)):
            raise JobError(
                f"{folder} holds {kind} table, whose files include rows that were deleted. "
                "Save its current rows as plain Parquet."
            )


def is_parquet_part(file: Path) -> bool:
    """Athena, Hive and others give their parts no suffix, or that of the compression."""
    name = file.name.lower()
    return name.endswith(PARQUET_SUFFIXES) or (not name.endswith(LEFTOVERS) and starts_as_parquet(file))
