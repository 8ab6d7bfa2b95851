"""Which files of a folder are parts of a Parquet input."""

from pathlib import Path

from bulkgen.errors import JobError

PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
PARQUET_MARK = b"PAR1"
# Copies and unfinished files.
LEFTOVERS = (".bak", ".old", ".orig", ".tmp", ".part", ".partial", ".crdownload", ".inprogress", "~")
# These keep the files of deleted and replaced rows beside the current ones.
TABLE_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata/*.metadata.json": "an Iceberg"}


def starts_as_parquet(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(len(PARQUET_MARK)) == PARQUET_MARK


def parts_under(folder: Path) -> list[Path]:
    """Not pyarrow.dataset's discovery, which takes files of any kind and puts `a-b/` before `a/`."""
    for pattern, kind in TABLE_LOGS.items():
        if any(folder.rglob(pattern)):
            raise JobError(
                f"{folder} holds {kind} table, whose files include rows that were deleted. "
                "Save its current rows as plain Parquet."
            )
    # Writers keep their own books in files and folders named like this.
    shown = (file for file in folder.rglob("*") if not any(name[0] in "._" for name in file.relative_to(folder).parts))
    files = sorted(file for file in shown if file.is_file() and _is_part(file))
    if not files:
        raise JobError(f"The folder {folder} holds no .parquet file.")
    return files


def _is_part(file: Path) -> bool:
    """Athena, Hive and others give their parts no suffix, or that of the compression."""
    name = file.name.lower()
    return name.endswith(PARQUET_SUFFIXES) or (not name.endswith(LEFTOVERS) and starts_as_parquet(file))
