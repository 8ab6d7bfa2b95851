"""Computes the fingerprints that let a rerun skip work.

There are three shortcuts. Each depends only on hashes of content, and gives the same result as the full work would.

1. If the job fingerprint, the input and the output are all unchanged, the run has nothing to do.
2. If the job fingerprint is unchanged and a row has the same cells as a clean row, it is not rendered. See `RowHasher`.
3. If the job fingerprint is unchanged and a clean row is scanned as it was before, `decide` is not called for it, and
   it is copied from the last output.

The result of a Python check, and the content of a file that a row names, can change while everything else stays the
same. A job that has either therefore renders every row.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from operator import attrgetter
from pathlib import Path
from typing import Any

from bulkgen.io.chunks import RowChunk
from bulkgen.io.columns import normalize_name
from bulkgen.io.globs import expand_path
from bulkgen.io.storage import file_digest
from bulkgen.plan.prepare import PreparedJob
from bulkgen.plan.reshape import job_shape
from bulkgen.records import JobState, digest
from bulkgen.text import encode_json

# A new version of one of these can change how a file is read, a template is rendered or an answer is validated.
LIBRARIES = ("jinja2", "pyarrow", "openpyxl", "jsonschema-rs")
ROW_HASH_BYTES = 12

_get_origin_fields = attrgetter("group", "suffix", "is_empty", "source", "replaced_sources", "is_skipped")


class Fingerprint:
    """The fingerprints of a run's job and input, which are compared with those that the journal has stored."""

    def __init__(self, prepared: PreparedJob, job_state: JobState) -> None:
        config = prepared.config
        files = config.files
        self._runs_user_code = config.validation.runs_user_code
        self._job_state = job_state
        self._input_path = prepared.input_path
        self.job_fingerprint = _hash_job(prepared)
        self._input_stats = _stat_files(self._input_path)
        self.input_digest = digest_input(self._input_path)
        versions = list(prepared.upstream.versions) if prepared.upstream else []
        if config.step and prepared.earlier:
            versions += [prepared.earlier.version(step.name) for step in config.step.earlier]
        # The settings of `fill` change no row, but the scan checks them against the input.
        self._job_and_input_fingerprint = digest(
            (self.job_fingerprint, self.input_digest, versions, files.input, files.journal, config.filling)
        )

    @property
    def has_same_job(self) -> bool:
        """Whether the job is the same as in the last run."""
        return self.job_fingerprint == self._job_state.job_fingerprint

    @property
    def has_same_job_and_input(self) -> bool:
        """Whether both the job and the input are those from which the current output was written."""
        return self._job_and_input_fingerprint == self._job_state.job_and_input_fingerprint

    @property
    def is_complete(self) -> bool:
        """Whether the fingerprints cover everything that the rows depend on."""
        return not (self._runs_user_code or self._job_state.input_summary.reads_files)

    def verified_job_and_input_fingerprint(self) -> str | None:
        """Return the fingerprint of the job and its input, or None if the input was modified after it was hashed.

        Call this after the scan, so that the fingerprint is known to describe the rows that were read.
        """
        return self._job_and_input_fingerprint if _stat_files(self._input_path) == self._input_stats else None


class RowHasher:
    """Hashes the cells from which a row's id, request and checks are made.

    `names` are the columns that the job uses, or None if it can read any column.
    """

    def __init__(self, salt: str, names: Iterable[str] | None) -> None:
        self._salt = salt
        self._names = None if names is None else set(map(normalize_name, names))

    def hash_rows(self, chunk: RowChunk) -> list[bytes]:
        """Return one hash for each row of the chunk."""
        columns = [name for name in chunk.column_names if self._names is None or normalize_name(name) in self._names]
        rows: Iterable[Any]
        if chunk.is_uniform and columns:
            # Tuples are quicker than dicts. The column names go into the salt instead.
            rows = zip(*map(chunk.column, columns), strict=True)
        else:
            used = set(columns)
            rows = ({name: value for name, value in row.items() if name in used} for row in chunk.rows)
            columns = []
        if chunk.origins:
            rows = zip(rows, map(_get_origin_fields, chunk.origins), strict=True)
        salt = blake2b(encode_json((self._salt, columns)), digest_size=16).digest()
        # Pickle distinguishes 1 from 1.0 and "1". It may encode equal rows differently, which only costs a rendering.
        return [blake2b(pickle.dumps(row), digest_size=ROW_HASH_BYTES, salt=salt).digest() for row in rows]


def digest_input(path: Path) -> str:
    """Hash the content of an input, which may be a file, a folder or a glob."""
    return digest([(os.path.relpath(file, path), file_digest(file)) for file in _stat_files(path)])


def _hash_job(prepared: PreparedJob) -> str:
    """Hash everything, apart from the input's content, that determines the rows' requests and results."""
    config = prepared.config
    read_options = (
        config.reading.id,
        config.reading.where,
        config.reading.encoding,
        config.reading.delimiter,
        config.reading.sheet,
        prepared.input_path.suffixes,
    )
    shape_options = (
        job_shape(config),
        config.step and (config.step.name, [step.name for step in config.step.earlier], config.step.later_names),
        config.costs.dedupe,
        bool(config.connection.endpoints),
    )
    kept_names = sorted(prepared.kept_templates)
    checks = prepared.code.validators.checks
    rules = (prepared.rules, checks and checks.describe_for_cache(), prepared.judge and prepared.judge.keeps_waivers)
    return digest((_hash_program(), prepared.request_template, rules, kept_names, read_options, shape_options))


@cache
def _hash_program() -> str:
    """Hash bulkgen's source code, with the versions of Python and of the libraries that affect results."""
    from importlib.metadata import version

    sources = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        sources.update(file.read_bytes())
    return digest((sources.hexdigest(), sys.version, [version(name) for name in LIBRARIES]))


def _stat_files(path: Path) -> dict[Path, tuple[int, ...]]:
    """Return the inode, size and times of each file of an input, which may be a file, a folder or a glob."""
    folder_and_files = expand_path(path)
    files = folder_and_files[1] if folder_and_files else [path]
    stats: dict[Path, tuple[int, ...]] = {}
    for file in files:
        with suppress(OSError):  # The reader reports the error later.
            stat = file.stat()
            stats[file] = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return stats
