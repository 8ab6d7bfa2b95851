"""What a rerun may take as known. Each short cut rests on digests of content, and gives what the full work would.

1. Same basis, same input and same output: the run has nothing to do.
2. Same basis and same cells as a settled row: the row is not rendered. See `CellDigests`.
3. Same basis, and listed as it was: a settled row is not decided, and its line is copied from the last output.

A check, and a file that a row names, can change with nothing else changing, so with either every row is looked at.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Iterable
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any

from bulkgen.io.chunks import RowChunk
from bulkgen.io.columns import normalize_name
from bulkgen.io.globs import files_of
from bulkgen.io.storage import file_digest
from bulkgen.plan.prepare import PreparedJob
from bulkgen.records import JobState, digest
from bulkgen.text import encode_json

# Their versions can change what a file or a template gives.
LIBRARIES = ("jinja2", "pyarrow", "openpyxl", "jsonschema-rs")
CELL_DIGEST_BYTES = 12


class Fingerprint:
    """The digests of one run's basis and input."""

    def __init__(self, prepared: PreparedJob, job_state: JobState) -> None:
        config = self._config = prepared.config
        self._job_state, self._path = job_state, prepared.source
        reading = (
            config.reading.id,
            config.reading.where,
            config.reading.encoding,
            config.reading.delimiter,
            config.reading.sheet,
            prepared.source.suffixes,
        )
        shaping = (
            config.reading.group,
            list(config.reading.each.items()),
            config.reading.samples,
            config.costs.dedupe,
            bool(config.connection.endpoints),
        )
        self.job_fingerprint = digest(
            (_program_digest(), prepared.request_template, prepared.rules, sorted(prepared.former), reading, shaping)
        )
        self._stats = _stats_of(self._path)
        contents = [(os.path.relpath(file, self._path), file_digest(file)) for file in self._stats]
        self._source = digest((self.job_fingerprint, contents, config.files.input, config.files.journal))

    @property
    def has_same_job(self) -> bool:
        return self.job_fingerprint == self._job_state.job_fingerprint

    @property
    def has_same_source(self) -> bool:
        return self._source == self._job_state.published_source

    @property
    def tells_all(self) -> bool:
        """Whether rows depend on nothing but the basis and the input."""
        return not (self._config.validation.runs_user_code or self._job_state.input_summary.reads_files)

    def source_as_scanned(self) -> str | None:
        """To be asked after the scan. None if the input was touched since its digest was taken."""
        return self._source if _stats_of(self._path) == self._stats else None


def _program_digest() -> str:
    from importlib.metadata import version

    sources = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        sources.update(file.read_bytes())
    return digest((sources.hexdigest(), sys.version, [version(name) for name in LIBRARIES]))


def _stats_of(path: Path) -> dict[Path, tuple[int, ...]]:
    stats: dict[Path, tuple[int, ...]] = {}
    for file in found[1] if (found := files_of(path)) else [path]:
        with suppress(OSError):  # the reader will say what is wrong
            stat = file.stat()
            stats[file] = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return stats


class CellDigests:
    """A digest for each row of the cells that its id and its request are made from.

    `names` are those that the job looks for, or None if it can reach any column.
    """

    def __init__(self, salt: str, names: Iterable[str] | None) -> None:
        self._salt = salt
        self._wanted = None if names is None else set(map(normalize_name, names))

    def of(self, batch: RowChunk) -> list[bytes]:
        columns = [name for name in batch.names if self._wanted is None or normalize_name(name) in self._wanted]
        cells: Iterable[Any]
        if batch.is_uniform and columns:
            cells = zip(*map(batch.column, columns), strict=True)
        else:
            wanted = set(columns)
            cells = ({name: value for name, value in row.items() if name in wanted} for row in batch.rows)
            columns = []
        if batch.labels:
            cells = zip(cells, ((label.group, label.suffix, label.is_empty) for label in batch.labels), strict=True)
        salt = blake2b(encode_json((self._salt, columns)), digest_size=16).digest()
        # Pickle tells 1 from 1.0 and from "1". It may spell equal rows in two ways, which only costs a rendering.
        return [blake2b(pickle.dumps(each), digest_size=CELL_DIGEST_BYTES, salt=salt).digest() for each in cells]
