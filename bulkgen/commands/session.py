"""Opens an output with its journal, to run it or to read it."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from bulkgen.errors import JobError
from bulkgen.events import Interrupts, Observer
from bulkgen.job.invocation import Invocation
from bulkgen.job.load import default_journal, is_job_file, load_job
from bulkgen.job.settings import Job
from bulkgen.journal.journal import Journal, is_usable, open_journal
from bulkgen.output.parquet import Manifest, read_manifest
from bulkgen.output.restore import knows, restore
from bulkgen.storage import lock
from bulkgen.storage.place import Place, is_remote, place_of, require_file

LOST = "Answers, failures and spend come from the output; the ledger and older answers are lost."


class Session(NamedTuple):
    journal: Journal
    output: str
    place: Place
    # The output as last published, on local disk, and what it says of itself. Neither exists before the first run.
    published: Path
    manifest: Manifest | None
    input: str
    journal_file: str
    # How this command named the job.
    asked: Invocation
    running: bool = False

    @property
    def invocation(self) -> Invocation:
        """The last `run`, as it would be typed again."""
        target, flags = self.journal.recall("invocation") or self.asked
        # The job file as it was named just now, since the run may have started in another folder.
        if is_job_file(target) and is_job_file(self.asked.target):
            target = self.asked.target
        return Invocation(target, tuple(flags))


def same_place(one: str, other: str) -> bool:
    if is_remote(one) or is_remote(other):
        return one.rstrip("/") == other.rstrip("/")
    first, second = Path(one), Path(other)
    return first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()


def lies_in(name: str, folder: str) -> bool:
    if is_remote(name) or is_remote(folder):
        return name.startswith(folder.rstrip("/") + "/")
    return Path(folder).is_dir() and Path(name).resolve().is_relative_to(Path(folder).resolve())


def our_manifest(path: Path, name: str) -> Manifest | None:
    manifest = read_manifest(path)
    if manifest is None and path.exists():
        raise JobError(f"{name} exists, and is not an output of bulkgen, so it is left alone. Move it, or set output.")
    return manifest


def _require_separate(job: Job) -> None:
    if is_remote(job.journal):
        raise JobError("The journal must be a local file. Set journal to a path on this machine.")
    if same_place(job.input, job.output) or same_place(job.journal, job.output) or same_place(job.journal, job.input):
        raise JobError("The input, the output and the journal must be three different files. Set output.")
    if lies_in(job.output, job.input):
        raise JobError("The output lies in the input folder, and would be read as input. Set output to another place.")
    if Path(job.output).suffix.lower() in (".csv", ".tsv", ".xlsx", ".jsonl", ".json"):
        raise JobError("The output is always Parquet. Name it .parquet, and use `bulkgen export` for other formats.")


@contextmanager
def writing(job: Job, observer: Observer, interrupts: Interrupts) -> Iterator[Session]:
    _require_separate(job)
    place, path = place_of(job.output), Path(job.journal)
    with ExitStack() as stack:
        stack.enter_context(place.held(job.lease, interrupts.raise_if_any))
        if job.journal != f"{job.output}.journal":
            stack.enter_context(lock.holding(path))
        published = stack.enter_context(place.fetched(interrupts.raise_if_any))
        manifest, had_journal = our_manifest(published, job.output), is_usable(path)
        journal = stack.enter_context(open_journal(path, create=True))
        journal.close_killed_runs()
        if manifest and not knows(journal, manifest):
            restore(journal, published, manifest, time.time())
            behind = f"Another run wrote {job.output} since this journal did. Its answers and spend are taken over."
            observer.warn(behind if had_journal else f"There is no journal at {path}. {LOST}")
        yield Session(journal, job.output, place, published, manifest, job.input, job.journal, job.invocation)


@contextmanager
def planning(job: Job) -> Iterator[Session]:
    """The job's history, however little there is of it, with nothing written."""
    _require_separate(job)
    place = place_of(job.output)
    with place.fetched() as published:
        manifest = our_manifest(published, job.output)
        with _history(Path(job.journal), published, manifest) as journal:
            yield Session(journal, job.output, place, published, manifest, job.input, job.journal, job.invocation)


@contextmanager
def reading(where: str, observer: Observer, *, history: bool = True) -> Iterator[Session]:
    """`where` is a job file or an output. Without `history`, a lost journal is not rebuilt."""
    job = load_job(where, {}) if is_job_file(where) else None
    output = job.output if job else where
    place = place_of(output)
    with place.fetched() as published:
        manifest = read_manifest(published)
        path = Path(job.journal if job else _journal_of(output, manifest))
        if not manifest and not is_usable(path):
            if job or is_remote(output):
                raise JobError(f"There is no output at {output} yet. Run the job first.")
            require_file(published, "output")
            raise JobError(f"{where} is neither a job file nor an output of bulkgen. Name one of those.")
        if history and not is_usable(path) and not is_remote(output):
            observer.warn(f"There is no journal at {path}. {LOST}")
        running = place.is_held()
        source = job.input if job else _beside(output, manifest.input if manifest else output)
        asked = job.invocation if job else Invocation()
        with _history(path, published, manifest if history else None) as journal, journal.snapshot():
            yield Session(journal, output, place, published, manifest, source, str(path), asked, running)


def _beside(output: str, name: str) -> str:
    return name if is_remote(name) or is_remote(output) else str(Path(output).parent / name)


def _journal_of(output: str, manifest: Manifest | None) -> str:
    usual = default_journal(output, Path())
    return usual if not manifest or Path(usual).exists() else _beside(output, manifest.journal)


@contextmanager
def _history(path: Path, published: Path, manifest: Manifest | None) -> Iterator[Journal]:
    """The journal, or where it is lost or behind, a temporary one brought up to the output."""
    exists = is_usable(path)
    if exists:
        with open_journal(path) as journal:
            if not manifest or knows(journal, manifest):
                yield journal
                return
    with open_journal(path if exists else None, copy=exists) as journal:
        if manifest:
            restore(journal, published, manifest, time.time())
        yield journal
