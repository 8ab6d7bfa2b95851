"""The compressed copy of a journal that is kept beside an output on S3.

The object is a header followed by the SQLite file as one zstd frame. The header is a frame that zstd skips, so
`zstd -d` unpacks the copy. It can be read alone, and tells a command whether it needs the rest.

No clocks are compared. Each upload has a generation, one more than that of the copy that it replaces, and a revision,
which is a digest of the journal's content. A journal remembers the last copy that it has uploaded or taken in.
"""

import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

import msgspec
import zstandard
from msgspec import structs

from bulkgen.cancellation import CancelCheck, never_cancelled
from bulkgen.errors import JobError, RunError
from bulkgen.io.storage import JOURNAL_COPY_SUFFIX, Storage, get_storage, is_remote
from bulkgen.records import JOURNAL_FORMAT, CopyHeader, SharedCopy, digest
from bulkgen.state.database import open_to_write, save_journal
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import total_usage_of_runs
from bulkgen.text import encode_json

if TYPE_CHECKING:
    from bulkgen.io.s3 import S3Storage

HEADER_BYTES = 512
# A skippable frame starts with this magic number and the length of the rest.
HEADER_PREFIX = struct.pack("<II", 0x184D2A50, HEADER_BYTES - 8)
# Most records are compressed already, so a higher level would gain little.
COMPRESSION_LEVEL = 1
CHUNK_BYTES = 1 << 20
# Records are appended by runs, or shortened by `prune`. With the runs and the state, these figures show any change.
SELECT_SIZES = """SELECT * FROM
    (SELECT count(*), total(length(record)) FROM attempts), (SELECT count(*), total(length(text)) FROM verdicts),
    (SELECT count(*), total(length(body)) FROM requests), (SELECT count(*), total(length(cells)) FROM filled),
    (SELECT count(*), total(length(batch)) FROM batches), (SELECT count(*) FROM tool_results)"""


class DamagedCopyError(Exception):
    """The object is not a whole copy of a journal."""


class JournalCopy:
    """The copy beside one output. `storage` is the output's, whose lease guards the copy too."""

    def __init__(self, output: str, storage: Storage) -> None:
        self.url = output.rstrip("/") + JOURNAL_COPY_SUFFIX
        self._storage = cast("S3Storage", storage).with_suffix(JOURNAL_COPY_SUFFIX)

    def read_header(self, check_cancelled: CancelCheck) -> CopyHeader | None:
        """Return the header, or None if there is no copy. Raise JobError if access is denied."""
        start = self._storage.read_start(HEADER_BYTES, check_cancelled)
        return None if start is None else _decode_header(start)

    @contextmanager
    def download(self, check_cancelled: CancelCheck) -> Iterator[Journal]:
        """Yield the copy as a temporary journal, which may be changed."""
        with tempfile.TemporaryDirectory(prefix="bulkgen-") as folder, ExitStack() as stack:
            path = Path(folder, "journal")
            with self._storage.fetch(check_cancelled) as compressed:
                header = _decompress(compressed, path, check_cancelled)
            if header.format > JOURNAL_FORMAT:
                raise JobError(f"{self.url} was written by a newer bulkgen. Upgrade bulkgen to use it.")
            journal = stack.enter_context(open_to_write(path, lambda _: None))
            record_copy(journal, header, journal)
            yield journal

    def upload(self, journal: Journal, header: CopyHeader, check_cancelled: CancelCheck) -> None:
        """Replace the copy atomically, provided that the lease is still held."""
        with self._storage.replace(check_cancelled) as compressed:
            path = compressed.with_name("journal")
            save_journal(journal, path)
            size = path.stat().st_size
            compressor = zstandard.ZstdCompressor(COMPRESSION_LEVEL, write_checksum=True)
            with path.open("rb") as source, compressed.open("wb") as target:
                target.write((HEADER_PREFIX + encode_json(header)).ljust(HEADER_BYTES))
                for chunk in compressor.read_to_iter(source, size, CHUNK_BYTES, CHUNK_BYTES):
                    check_cancelled()
                    target.write(chunk)
            path.unlink()
        record_copy(journal, header, journal)


def build_header(journal: Journal, generation: int) -> CopyHeader:
    """Return the header that a copy of this journal would have."""
    job_state = journal.state()
    return CopyHeader(
        format=JOURNAL_FORMAT,
        generation=generation,
        revision=calculate_revision(journal),
        output_id=job_state.last_run.output_id,
        next_run=journal.next_number("runs"),
        outdated_output=job_state.output_versions.current if job_state.has_unwritten_decisions else None,
    )


def calculate_revision(journal: Journal) -> str:
    job_state = structs.replace(journal.state(), shared_copy=SharedCopy())
    return digest((encode_json((job_state, journal.runs())).decode(), journal.db.execute(SELECT_SIZES).fetchone()))


def record_copy(journal: Journal, header: CopyHeader, copy: Journal) -> None:
    """Record that the journal holds everything that this copy does."""
    totals = total_usage_of_runs(copy)
    with journal.update_state() as job_state:
        job_state.shared_copy = SharedCopy(header.generation, header.revision, totals)


def peek_at_copy(output: str, check_cancelled: CancelCheck = never_cancelled) -> CopyHeader | None:
    """Return the header of an output's copy, or None if the output is local or the copy cannot be read."""
    if not is_remote(output):
        return None
    try:
        return JournalCopy(output, get_storage(output)).read_header(check_cancelled)
    except (DamagedCopyError, JobError, RunError):
        return None


def _decode_header(start: bytes) -> CopyHeader:
    if not start.startswith(HEADER_PREFIX):
        raise DamagedCopyError
    try:
        return msgspec.json.decode(start.removeprefix(HEADER_PREFIX), type=CopyHeader)
    except (msgspec.DecodeError, UnicodeError):
        raise DamagedCopyError from None


def _decompress(compressed: Path, path: Path, check_cancelled: CancelCheck) -> CopyHeader:
    """Unpack a copy, and return its header, which may be newer than the one that was read before the download."""
    if not compressed.is_file():
        raise DamagedCopyError
    try:
        with compressed.open("rb") as source, path.open("wb") as target:
            header = _decode_header(source.read(HEADER_BYTES))
            size = zstandard.frame_content_size(source.read(HEADER_BYTES))
            source.seek(HEADER_BYTES)
            for chunk in zstandard.ZstdDecompressor().read_to_iter(source, CHUNK_BYTES, CHUNK_BYTES):
                check_cancelled()
                target.write(chunk)
    except zstandard.ZstdError:
        raise DamagedCopyError from None
    except OSError as error:
        raise RunError(f"Cannot unpack the journal's copy in the temporary folder: {error.strerror}.") from None
    # A frame that is cut short ends without an error.
    if path.stat().st_size != size:
        raise DamagedCopyError
    return header
