"""Opens an output with its journal, to run it, to amend it or to read it."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bulkgen.commands.files import Files, files_for, require_separate
from bulkgen.errors import JobError
from bulkgen.events import Observer, Supervisor
from bulkgen.job.invocation import Invocation
from bulkgen.job.load import is_job_file, load_job
from bulkgen.job.settings import Job
from bulkgen.journal.file import UpgradeWatch, has_journal, open_to_read, open_to_write, temporary
from bulkgen.journal.journal import Journal
from bulkgen.journal.ledger import close_killed_runs
from bulkgen.output.parquet import read_manifest, was_an_output
from bulkgen.output.restore import restore
from bulkgen.output.seal import unbroken_seal, was_changed
from bulkgen.output.stored import Manifest
from bulkgen.plan.unpublished import put_down_to_their_run
from bulkgen.storage import lock
from bulkgen.storage.place import Place, is_remote, place_of

LOST = "Answers, failures and spend come from the output; the ledger and older answers are lost."


@dataclass
class Session:
    journal: Journal
    files: Files
    place: Place
    # The output as last published, on local disk. It does not exist before the first run.
    published: Path
    # The output is, byte for byte, the last that this journal wrote.
    is_intact: bool = False
    running: bool = False

    @cached_property
    def manifest(self) -> Manifest | None:
        return read_manifest(self.published)

    @property
    def invocation(self) -> Invocation:
        """The last `run`, as it would be typed again."""
        asked = self.files.asked
        last = self.journal.memory().last_run.invocation or asked
        # The job file as it was named just now, since it may have moved.
        if is_job_file(last.target) and is_job_file(asked.target) and not (last.folder and last.names_files):
            return asked._replace(flags=tuple(last.flags))
        return last

    def require_output(self) -> Manifest:
        """For a command that works from the output's own lines."""
        if not self.published.exists():
            raise JobError(f"There is no output at {self.files.output} yet. It is written when a run ends or stops.")
        if self.manifest is None or was_changed(self.published):
            raise JobError(f"{self.files.output} was changed or damaged. Run the job, which writes it anew.")
        return self.manifest


@contextmanager
def writing(job: Job, supervisor: Supervisor) -> Iterator[Session]:
    require_separate(job)
    with _locked(Files.of(job), job.lease, supervisor) as session:
        yield session


@contextmanager
def amending(where: str | Job, supervisor: Supervisor) -> Iterator[Session]:
    """`writing`, for a command that needs a run to have been. `where` is a job, a job file or an output."""
    if isinstance(where, str) and is_job_file(where):
        where = load_job(where, {})
    job = where if isinstance(where, Job) else None
    output = job.output if job else str(where)
    with place_of(output).fetched() as published:
        files = files_for(output, job, published, read_manifest(published))
    with _locked(files, job.lease if job else Job.lease, supervisor) as session:
        put_down_to_their_run(session.journal, supervisor.clock.wall())
        yield session


@contextmanager
def _locked(files: Files, lease_s: float, supervisor: Supervisor) -> Iterator[Session]:
    place, path, heed_signals = place_of(files.output), Path(files.journal), supervisor.interrupts.raise_if_any
    with ExitStack() as stack:
        stack.enter_context(place.held(lease_s, heed_signals))
        if files.journal != f"{files.output}.journal":
            stack.enter_context(lock.holding(path))
        published = stack.enter_context(place.fetched(heed_signals))
        manifest, had_journal = _our_manifest(published, files), has_journal(path)
        journal = stack.enter_context(open_to_write(path, _upgrade_watch(supervisor.observer, heed_signals)))
        close_killed_runs(journal)
        if manifest and not _knows(journal, manifest):
            restore(journal, published, manifest, supervisor.clock.wall())
            behind = f"Another run wrote {files.output} since this journal did. Its answers and spend are taken over."
            supervisor.observer.warn(behind if had_journal else f"There is no journal at {path}. {LOST}")
        yield Session(journal, files, place, published, journal.memory().publications.wrote(unbroken_seal(published)))


@contextmanager
def planning(job: Job, observer: Observer) -> Iterator[Session]:
    """The job's history, however little there is of it, with nothing written."""
    require_separate(job)
    place = place_of(job.output)
    with place.fetched() as published:
        manifest = _our_manifest(published, Files.of(job))
        with _history(Path(job.journal), published, manifest, observer) as journal:
            yield Session(journal, Files.of(job), place, published)


@contextmanager
def reading(where: str, observer: Observer, *, history: bool = True) -> Iterator[Session]:
    """`where` is a job file or an output. Without `history`, the session's journal is an empty one."""
    job = load_job(where, {}) if is_job_file(where) else None
    place = place_of(job.output if job else where)
    with place.fetched() as published:
        manifest = read_manifest(published)
        files = files_for(where, job, published, manifest)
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
    return manifest.publication in journal.memory().publications.names


def _upgrade_watch(observer: Observer, heed_signals: Callable[[], None]) -> UpgradeWatch:
    def watch(share_done: float) -> None:
        heed_signals()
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
