"""The registry of input formats, and `read_chunks`, which reads any input through the right reader.

An input is a file, a folder or a glob on the local disk (`sources` first brings any other input there). A file's
suffix decides its format, except that Parquet is also recognised by its content.

To add a format:

1. Write a reader in a new module of this package, as `read_x(path: Path, options: ReadOptions) -> Iterator[RowChunk]`.
   `json_files.read_jsonl` is a short example. The reader streams one file, and yields chunks that are never empty
   and whose rows are numbered from 1. `chunk_by_size` keeps the chunks small, and `table.build_chunks` makes them
   from rows of cells under a header. Put a bad row in the chunk's `problems`, so that it fails alone, and raise
   JobError if the whole file is unusable. Errors of I/O and text encoding become JobError in this module.
2. Declare a `Format` beside the others below, and add its name to the type of `Format.name`. Wrap the reader in
   `_for_each_file`, so that it also reads folders and globs. If the reader needs a library that is slow to load,
   import it inside a function, as `_read_xlsx` does.
3. Register the format under its suffixes, in lower case, in `FORMATS_BY_SUFFIX`. If the reader opens its file with
   `text_files.open_text` or `read_lines`, use `TEXT_FORMATS_BY_SUFFIX` instead, which also accepts compressed files.
4. Name the format in `SUPPORTED_FORMATS`, which is shown for a file of an unknown format, and in the manual.
5. If a new version of the reader's library could change the values that it gives, add the library to those listed
   in `plan/fingerprint.py`, so that an upgrade makes cached rows dirty.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from bulkgen.errors import JobError
from bulkgen.io.cells import convert_cell, convert_value
from bulkgen.io.chunks import ReadOptions, RowChunk
from bulkgen.io.delimited import read_delimited
from bulkgen.io.globs import expand_path
from bulkgen.io.json_files import read_json_array, read_jsonl, starts_with_array
from bulkgen.io.sidecars import find_sidecars, is_project_document
from bulkgen.io.storage import require_file
from bulkgen.io.text_files import DECOMPRESSORS, DOCUMENT_SUFFIXES, ENCODING_ADVICE, read_documents

SUPPORTED_FORMATS = ".jsonl, .json, .parquet, .arrow, .csv, .tsv or .xlsx, or a folder of documents"
MAX_FILES_IN_WARNING = 5
PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
PARQUET_MAGIC = b"PAR1"
# Backups and unfinished files are not part of a Parquet dataset, even though their content is Parquet.
BACKUP_SUFFIXES = (".bak", ".old", ".orig", ".tmp", ".part", ".partial", ".crdownload", ".inprogress", "~")
# These table formats keep the files of deleted and replaced rows beside the current ones.
TRANSACTION_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata/*.metadata.json": "an Iceberg"}

FileReader = Callable[[Path, ReadOptions], Iterator[RowChunk]]
# An input reader takes the `root` and the `files` of an `InputListing`.
ListingReader = Callable[[Path, list[Path], ReadOptions], Iterator[RowChunk]]


class Format(NamedTuple):
    """An input format.

    Attributes:
        name: The name by which other code recognises the format.
        read: The function that reads all the files of an input.
        row_noun: The word before a row's number in a message, such as "Line".
        convert: The function that turns a raw value into what a template sees. It is `convert_cell` if text may
            stand for a number or a boolean, and `convert_value` if the format has types for those.
    """

    name: Literal["jsonl", "parquet", "arrow", "xlsx", "delimited", "documents"]
    read: ListingReader
    row_noun: str
    convert: Callable[[Any], Any]


class InputListing(NamedTuple):
    """The files that make up an input.

    Attributes:
        format: The format of the files.
        root: The folder that contains the files, or the file itself if the input names a single file.
        files: The files to read, in order.
        ignored_files: The files of a folder or a glob that are not read, because they hold no rows of its format.
    """

    format: Format
    root: Path
    files: list[Path]
    ignored_files: list[Path]

    @property
    def warning(self) -> str | None:
        """Return a warning that names the ignored files, or None if there are none."""
        if not self.ignored_files:
            return None
        named_files = self.ignored_files[:MAX_FILES_IN_WARNING]
        names = ", ".join(file.relative_to(self.root).as_posix() for file in named_files)
        unnamed_count = len(self.ignored_files) - len(named_files)
        if unnamed_count:
            names += f" and {unnamed_count:,} more"
        return f"These files were not read, because they do not hold rows like the rest of the input: {names}."


def _for_each_file(read_file: FileReader) -> ListingReader:
    """Turn a reader of one file into a reader of a whole input.

    Line numbers continue from one file to the next, because every row needs a distinct number.
    """

    def read_files(root: Path, files: list[Path], options: ReadOptions) -> Iterator[RowChunk]:
        last_line = 0
        for file in files:
            offset = last_line
            with _translate_errors(file, options):
                for chunk in read_file(file, options):
                    if file != root:
                        name = file.relative_to(root).as_posix()
                        chunk.problems = {
                            offset + line: f"{problem} (at {line} in {name})"
                            for line, problem in chunk.problems.items()
                        }
                        chunk.line_numbers = [offset + line for line in chunk.line_numbers]
                    last_line = chunk.line_numbers[-1]
                    yield chunk

    return read_files


def _read_json(path: Path, options: ReadOptions) -> Iterator[RowChunk]:
    if _is_json_array(path):
        return read_json_array(path, options)
    return read_jsonl(path, options)


def _read_dataset(root: Path, files: list[Path], options: ReadOptions, *, is_parquet: bool) -> Iterator[RowChunk]:
    from bulkgen.io.parquet import read_dataset  # pyarrow is slow to load.

    return read_dataset(root, files, is_parquet=is_parquet)


def _read_xlsx(path: Path, options: ReadOptions) -> Iterator[RowChunk]:
    from bulkgen.io.xlsx import read_xlsx  # openpyxl is slow to load.

    return read_xlsx(path, options)


JSONL = Format("jsonl", _for_each_file(_read_json), row_noun="Line", convert=convert_value)
DELIMITED = Format("delimited", _for_each_file(read_delimited), row_noun="Line", convert=convert_cell)
PARQUET = Format("parquet", partial(_read_dataset, is_parquet=True), row_noun="Row", convert=convert_value)
ARROW = Format("arrow", partial(_read_dataset, is_parquet=False), row_noun="Row", convert=convert_value)
XLSX = Format("xlsx", _for_each_file(_read_xlsx), row_noun="Row", convert=convert_cell)
# Documents have no entry in the tables below, because they are an input only in a folder or a glob.
DOCUMENTS = Format("documents", read_documents, row_noun="Document", convert=convert_value)

# Files of these formats may also be compressed, as in rows.csv.gz.
TEXT_FORMATS_BY_SUFFIX = {
    ".jsonl": JSONL,
    ".ndjson": JSONL,
    ".json": JSONL,
    ".csv": DELIMITED,
    ".tsv": DELIMITED,
    ".txt": DELIMITED,
}
FORMATS_BY_SUFFIX = {
    **TEXT_FORMATS_BY_SUFFIX,
    **dict.fromkeys(PARQUET_SUFFIXES, PARQUET),
    ".arrow": ARROW,
    ".feather": ARROW,
    ".xlsx": XLSX,
    ".xlsm": XLSX,
}


def read_chunks(path: Path, options: ReadOptions) -> Iterator[RowChunk]:
    """Yield the rows of a file, a folder or a glob in chunks. Raise JobError if the input cannot be read."""
    listing = list_input(path)
    with _translate_errors(path, options):
        yield from listing.format.read(listing.root, listing.files, options)


def detect_format(path: Path) -> Format:
    return list_input(path).format


def list_input(path: Path) -> InputListing:
    """Find the format and the files of an input. Raise JobError if there is nothing that bulkgen can read."""
    if expanded := expand_path(path):
        folder, files = expanded
        return _list_folder_or_glob(path, folder, files)
    require_file(path, "input")
    file_format = _format_from_suffix(path)
    with suppress(OSError):
        if file_format is None and _has_parquet_magic(path):
            file_format = PARQUET
    if file_format is None:
        raise JobError(f"{path.name} is not a kind of file that bulkgen reads. Use {SUPPORTED_FORMATS}.")
    if _is_json_array(path):
        file_format = file_format._replace(row_noun="Item")
    return InputListing(file_format, root=path, files=[path], ignored_files=[])


def _list_folder_or_glob(path: Path, folder: Path, files: list[Path]) -> InputListing:
    """Choose one format among the files: Parquet in a folder that has any, then Arrow, then the most common."""
    files_by_format: dict[Format, list[Path]] = defaultdict(list)
    sidecars = find_sidecars(files)
    for file in files:
        if file not in sidecars and (file_format := _classify_file(file)):
            files_by_format[file_format].append(file)
    if len(files_by_format) > 1 and all(map(is_project_document, files_by_format.get(DOCUMENTS, ()))):
        files_by_format.pop(DOCUMENTS, None)
    if not files_by_format:
        verb = "holds" if path.is_dir() else "matches"
        raise JobError(f"{path} {verb} no file that bulkgen reads. Check the path.")

    if PARQUET in files_by_format and path.is_dir():
        _reject_transaction_logs(folder)
        input_format = PARQUET
    elif ARROW in files_by_format:
        input_format = ARROW  # A saved Hugging Face dataset has small JSON files beside its Arrow files.
    else:
        input_format = _most_common_format(path, files_by_format)
    input_files = files_by_format[input_format]
    return InputListing(input_format, folder, input_files, ignored_files=sorted(set(files) - set(input_files)))


def _classify_file(file: Path) -> Format | None:
    """Return the format of a file in a folder or a glob."""
    if _content_suffix(file) in DOCUMENT_SUFFIXES:
        return DOCUMENTS
    if file_format := _format_from_suffix(file):
        return file_format
    # An unreadable file may be part of a Parquet dataset, so ignoring it could lose rows.
    with _translate_errors(file, ReadOptions()):
        return PARQUET if _is_parquet_part(file) else None


def _most_common_format(path: Path, files_by_format: dict[Format, list[Path]]) -> Format:
    """Return the format that has the most files. Documents lose a tie, and any other tie raises JobError."""
    max_count = max(map(len, files_by_format.values()))
    leaders = [
        file_format
        for file_format, files in files_by_format.items()
        if len(files) == max_count and file_format is not DOCUMENTS
    ]
    if len(leaders) > 1:
        first = files_by_format[leaders[0]][0]
        second = files_by_format[leaders[1]][0]
        raise JobError(
            f"{path} has as many files like {first.name} as like {second.name}. Name a glob, such as *{first.suffix}."
        )
    return leaders[0] if leaders else DOCUMENTS


def _format_from_suffix(path: Path) -> Format | None:
    formats = TEXT_FORMATS_BY_SUFFIX if _is_compressed(path) else FORMATS_BY_SUFFIX
    return formats.get(_content_suffix(path))


def _content_suffix(path: Path) -> str:
    """Return the suffix in lower case, ignoring that of any compression: rows.CSV.gz gives ".csv"."""
    if _is_compressed(path):
        path = Path(path.stem)
    return path.suffix.lower()


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() in DECOMPRESSORS


def _is_json_array(path: Path) -> bool:
    return _content_suffix(path) == ".json" and starts_with_array(path)


def _is_parquet_part(file: Path) -> bool:
    """Return whether a file belongs to a Parquet dataset.

    The content is checked because Athena, Hive and others give their files no suffix, or that of the compression.
    """
    name = file.name.lower()
    if name.endswith(PARQUET_SUFFIXES):
        return True
    return not name.endswith(BACKUP_SUFFIXES) and _has_parquet_magic(file)


def _has_parquet_magic(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC


def _reject_transaction_logs(folder: Path) -> None:
    for pattern, table_kind in TRANSACTION_LOGS.items():
        if any(folder.rglob(pattern)):
            raise JobError(
                f"{folder} holds {table_kind} table, whose files include rows that were deleted. "
                "Save its current rows as plain Parquet."
            )


@contextmanager
def _translate_errors(path: Path, options: ReadOptions) -> Iterator[None]:
    """Turn the errors that any reader may meet into a JobError that names the file."""
    try:
        yield
    except UnicodeError as error:
        if getattr(error, "reason", "") in ("unexpected end of data", "truncated data"):
            raise JobError(
                f"{path} ends inside a character, so it is cut off or in another encoding. {ENCODING_ADVICE}."
            ) from None
        raise JobError(f"{path} is not {options.encoding or 'UTF-8'} text. {ENCODING_ADVICE}.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise JobError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
