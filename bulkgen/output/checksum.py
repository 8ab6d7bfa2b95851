"""Detects whether an output has been modified since bulkgen wrote it.

The Parquet metadata holds a SHA-256 checksum of all the other bytes in the file. The file is first written with a
placeholder of the same length, which is then overwritten in place.
"""

import hashlib
import os
import re
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from bulkgen.errors import JobError
from bulkgen.output.parquet import OUTPUT_COLUMNS, read_manifest, read_tables

# The prefix and the metadata key are stored in outputs, so they cannot change.
CHECKSUM_PREFIX = b"sealed:"
PLACEHOLDER = CHECKSUM_PREFIX + b"0" * 64
PLACEHOLDER_METADATA = {"bulkgen_seal": PLACEHOLDER.decode()}
CHECKSUM_PATTERN = re.compile(CHECKSUM_PREFIX + rb"[0-9a-f]{64}")
# A Parquet file ends with the length of its metadata and the magic number, which take four bytes each.
TRAILER_BYTES = 8
READ_BYTES = 1 << 20


def write_checksum(path: Path) -> str:
    """Replace the placeholder in a newly written file with its checksum, and return the checksum."""
    with path.open("r+b") as file:
        offset = _find_checksum(file)
        assert offset is not None
        checksum = _compute_checksum(file, offset)
        file.seek(offset)
        file.write(CHECKSUM_PREFIX + checksum.encode())
    return checksum


def read_verified_checksum(path: Path) -> str | None:
    """Return the file's checksum, or None if it is missing, unreadable or does not match the content."""
    with suppress(OSError), path.open("rb") as file:
        offset = _find_checksum(file)
        if offset is not None:
            checksum = _compute_checksum(file, offset)
            file.seek(offset)
            if file.read(len(PLACEHOLDER)) == CHECKSUM_PREFIX + checksum.encode():
                return checksum
    return None


def is_modified(path: Path) -> bool:
    """Return whether the output has been damaged, or rewritten by another program."""
    if not path.exists() or read_verified_checksum(path):
        return False
    manifest = read_manifest(path)
    return not (manifest and manifest.format == 1 and _looks_unmodified(path))


def _looks_unmodified(path: Path) -> bool:
    """Guess whether an output of format 1, which has no checksum, is still as bulkgen wrote it.

    Other programs use another compression codec, and keep statistics for every column.
    """
    try:
        metadata = pq.read_metadata(path)
        content = metadata.row_group(0).column(OUTPUT_COLUMNS.names.index("content"))
        deque(read_tables(path), maxlen=0)  # Reading the whole file reveals damage.
    except (JobError, pa.ArrowException, OSError, IndexError):
        return False
    return bool(content.compression == "ZSTD" and not content.is_stats_set)


def _find_checksum(file: BinaryIO) -> int | None:
    """Return the offset of the checksum or its placeholder, or None if the metadata has neither."""
    trailer_offset = file.seek(-TRAILER_BYTES, os.SEEK_END)
    metadata_length = int.from_bytes(file.read(4), "little")
    if file.read() != b"PAR1" or metadata_length > trailer_offset:
        return None
    metadata_offset = file.seek(trailer_offset - metadata_length)
    match = CHECKSUM_PATTERN.search(file.read())
    return metadata_offset + match.start() if match else None


def _compute_checksum(file: BinaryIO, checksum_offset: int) -> str:
    """Hash every byte of the file except those of the checksum itself."""
    hasher = hashlib.sha256()
    file.seek(0)
    while block := file.read(min(READ_BYTES, checksum_offset - file.tell())):
        hasher.update(block)
    hasher.update(file.read()[len(PLACEHOLDER) :])
    return hasher.hexdigest()
