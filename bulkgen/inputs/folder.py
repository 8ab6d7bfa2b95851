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
