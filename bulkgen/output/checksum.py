"""Knows an output that is as bulkgen wrote it: its metadata holds a digest of all the file's other bytes."""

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
from bulkgen.output.parquet import COLUMNS, read_manifest, read_tables

MARK = b"sealed:"
UNFILLED = MARK + b"0" * 64
BLANK_CHECKSUM = {"bulkgen_seal": UNFILLED.decode()}
# A Parquet file ends with the length of its metadata, and four more bytes.
TAIL_BYTES = 8
SEAL = re.compile(MARK + rb"[0-9a-f]{64}")
PIECE_BYTES = 1 << 20


def write_checksum(path: Path) -> str:
    """Fill in the blank that the file was written with. Returns the seal."""
    with path.open("r+b") as file:
        place = _place_of_seal(file)
        assert place is not None
        digest = _digest_around(file, place)
        file.seek(place)
        file.write(MARK + digest.encode())
    return digest


def verified_checksum(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        if (place := _place_of_seal(file)) is not None:
            digest = _digest_around(file, place)
            file.seek(place)
            return digest if file.read(len(UNFILLED)) == MARK + digest.encode() else None
    return None


def was_changed(path: Path) -> bool:
    """By another program, or by damage."""
    if not path.exists() or verified_checksum(path):
        return False
    manifest = read_manifest(path)
    return not (manifest and manifest.format == 1 and _looks_untouched(path))


def _looks_untouched(path: Path) -> bool:
    """Format 1 has no seal. Other programs compress in another way, and keep statistics of every column."""
    try:
        groups = pq.read_metadata(path)
        content = groups.row_group(0).column(COLUMNS.names.index("content"))
        deque(read_tables(path), maxlen=0)
    except (JobError, pa.ArrowException, OSError, IndexError):
        return False
    return bool(content.compression == "ZSTD" and not content.is_stats_set)


def _place_of_seal(file: BinaryIO) -> int | None:
    tail_at = file.seek(-TAIL_BYTES, os.SEEK_END)
    length = int.from_bytes(file.read(4), "little")
    if file.read() != b"PAR1" or length > tail_at:
        return None
    start = file.seek(tail_at - length)
    found = SEAL.search(file.read())
    return start + found.start() if found else None


def _digest_around(file: BinaryIO, place: int) -> str:
    digest = hashlib.sha256()
    file.seek(0)
    while piece := file.read(min(PIECE_BYTES, place - file.tell())):
        digest.update(piece)
    digest.update(file.read()[len(UNFILLED) :])
    return digest.hexdigest()
