"""Opens an output with its journal, to run it, to amend it or to read it."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bulkgen.commands.files import Files, files_for, require_separate
from bulkgen.config.invocation import has_path_flags
from bulkgen.config.load import is_job_file, load_config
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError
from bulkgen.io.storage import Storage, hold_lock, is_remote, storage_for
from bulkgen.output.checksum import verified_checksum, was_changed
from bulkgen.output.parquet import read_manifest, was_an_output
from bulkgen.output.restore import restore
from bulkgen.records import Invocation, Manifest
from bulkgen.runtime import Observer, RunContext
from bulkgen.state.counts import record_unwritten_answers
from bulkgen.state.database import UpgradeWatch, has_journal, open_to_read, open_to_write, temporary
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import close_killed_runs

LOST = "Answers, failures and spend come from the output; the ledger and older answers are lost."


@dataclass
class Session:
    journal: Journal
    files: Files
    storage: Storage
    # The output as last published, on local disk. It does not exist before the first run.
    output_path: Path
    # The output is, byte for byte, the last that this journal wrote.
    is_intact: bool = False
    running: bool = False

    @cached_property
    def manifest(self) -> Manifest | None:
        return read_manifest(self.output_path)

    @property
    def invocation(self) -> Invocation:
        """The last `run`, as it would be typed again."""
        asked = self.files.asked
        last = self.journal.state().last_run.invocation or asked
        # The job file as it was named just now, since it may have moved.
        if is_job_file(last.target) and is_job_file(asked.target) and not (last.folder and has_path_flags(last)):
            return asked._replace(flags=tuple(last.flags))
        return last

    def require_output(self) -> Manifest:
        """For a command that works from the output's own lines."""
        if not self.output_path.exists():
            raise JobError(f"There is no output at {self.files.output} yet. It is written when a run ends or stops.")
        if self.manifest is None or was_changed(self.output_path):
            raise JobError(f"{self.files.output} was changed or damaged. Run the job, which writes it anew.")
        return self.manifest


@contextmanager
def writing(config: JobConfig, context: RunContext) -> Iterator[Session]:
    require_separate(config)
    with _locked(Files.of(config), config.files.lease, context) as session:
        yield session


@contextmanager
def amending(where: str | JobConfig, context: RunContext) -> Iterator[Session]:
    """`writing`, for a command that needs a run to have been. `where` is a job, a job file or an output."""
    if isinstance(where, str) and is_job_file(where):
        where = load_config(where, {})
    config = where if isinstance(where, JobConfig) else None
    output = config.files.output if config else str(where)
    with storage_for(output).fetched() as published:
        files = files_for(output, config, published, read_manifest(published))
    with _locked(files, config.files.lease if config else JobConfig().files.lease, context) as session:
        record_unwritten_answers(session.journal, context.clock.wall())
        yield session


@contextmanager
def _locked(files: Files, lease_s: float, context: RunContext) -> Iterator[Session]:
    place, path, check_cancelled = storage_for(files.output), Path(files.journal), context.interrupts.raise_if_any
    with ExitStack() as stack:
        stack.enter_context(place.held(lease_s, check_cancelled))
        if files.journal != f"{files.output}.journal":
            stack.enter_context(hold_lock(path))
        published = stack.enter_context(place.fetched(check_cancelled))
        manifest, had_journal = _our_manifest(published, files), has_journal(path)
        journal = stack.enter_context(open_to_write(path, _upgrade_watch(context.observer, check_cancelled)))
        close_killed_runs(journal)
        if manifest and not _knows(journal, manifest):
            restore(journal, published, manifest, context.clock.wall())
            behind = f"Another run wrote {files.output} since this journal did. Its answers and spend are taken over."
            context.observer.warn(behind if had_journal else f"There is no journal at {path}. {LOST}")
        yield Session(
            journal, files, place, published, journal.state().publications.wrote(verified_checksum(published))
        )


@contextmanager
def planning(config: JobConfig, observer: Observer) -> Iterator[Session]:
    """The job's history, however little there is of it, with nothing written."""
    require_separate(config)
    place = storage_for(config.files.output)
    with place.fetched() as published:
        manifest = _our_manifest(published, Files.of(config))
        with _history(Path(config.files.journal), published, manifest, observer) as journal:
            yield Session(journal, Files.of(config), place, published)


@contextmanager
def reading(where: str, observer: Observer, *, history: bool = True) -> Iterator[Session]:
    """`where` is a job file or an output. Without `history`, the session's journal is an empty one."""
    config = load_config(where, {}) if is_job_file(where) else None
    place = storage_for(config.files.output if config else where)
    with place.fetched() as published:
        manifest = read_manifest(published)
        files = files_for(where, config, published, manifest)
        path = Path(files.journal)
        if history and not has_journal(path) and not is_remote(files.output):
            observer.warn(f"There is no journal at {path}. {LOST}")
        running = place.is_held()
        with _history(path, published, manifest, observer) if history else temporary() as journal, journal.snapshot():
            yield Session(journal, files, place, published, running=running)


def _our_manifest(path: Path, files: Files) -> Manifest | None:
    manifest = read_manifest(path)
    if manifest or not path.exists():
        return manifest
    if not was_an_output(path):
        raise JobError(
            f"{files.output} exists, and is not an output of bulkgen, so it is left alone. Move it, or set output."
        )
    if not has_journal(Path(files.journal)):
        raise JobError(
            f"{files.output} is not an output as bulkgen wrote it, and there is no journal to write one from. "
            "It is left alone: put the original back, or move it away to start afresh."
        )
    return None


def _knows(journal: Journal, manifest: Manifest) -> bool:
    """Whether the journal holds all that the output does."""
    return manifest.publication in journal.state().publications.names


def _upgrade_watch(observer: Observer, check_cancelled: Callable[[], None]) -> UpgradeWatch:
    def watch(share_done: float) -> None:
        check_cancelled()
        observer.upgrading(share_done)

    return watch


@contextmanager
def _history(path: Path, published: Path, manifest: Manifest | None, observer: Observer) -> Iterator[Journal]:
    """The journal, or where it is lost or behind, a temporary one brought up to the output."""
    with open_to_read(path, observer.upgrading) if has_journal(path) else nullcontext() as stored:
        if stored and (manifest is None or _knows(stored, manifest)):
            yield stored
            return
        with temporary(stored) as journal:
            if manifest:
                restore(journal, published, manifest, time.time())
            yield journal
