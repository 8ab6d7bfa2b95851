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

from bulkgen.inputs.batch import Batch
from bulkgen.inputs.columns import loose
from bulkgen.journal.memory import Memory
from bulkgen.plan.brief import Brief
from bulkgen.prompts.request import digest
from bulkgen.storage.digests import file_digest
from bulkgen.storage.patterns import files_of
from bulkgen.text import encode_json

# Their versions can change what a file or a template gives.
LIBRARIES = ("jinja2", "pyarrow", "openpyxl", "jsonschema-rs")
CELL_DIGEST_BYTES = 12


class Fingerprint:
    """The digests of one run's basis and input."""

    def __init__(self, brief: Brief, memory: Memory) -> None:
        job = self._job = brief.job
        self._memory, self._path = memory, brief.source
        reading = (job.id, job.where, job.encoding, job.delimiter, job.sheet, brief.source.suffixes)
        shaping = (job.group, list(job.each.items()), job.samples, job.dedupe, bool(job.endpoints))
        self.basis = digest((_program_digest(), brief.recipe, brief.rules, sorted(brief.former), reading, shaping))
        self._stats = _stats_of(self._path)
        contents = [(os.path.relpath(file, self._path), file_digest(file)) for file in self._stats]
        self._source = digest((self.basis, contents, job.input, job.journal))

    @property
    def has_same_basis(self) -> bool:
        return self.basis == self._memory.basis

    @property
    def has_same_source(self) -> bool:
        return self._source == self._memory.published_source

    @property
    def tells_all(self) -> bool:
        """Whether rows depend on nothing but the basis and the input."""
        return not (self._job.judges_by_code or self._memory.scanned.reads_files)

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
        self._wanted = None if names is None else set(map(loose, names))

    def of(self, batch: Batch) -> list[bytes]:
        columns = [name for name in batch.names if self._wanted is None or loose(name) in self._wanted]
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
