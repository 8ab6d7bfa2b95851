"""Open a job's output and its journal for a command.

There are four ways to open a session. `open_session` and `open_session_to_amend` take the lock and may write.
`open_session_to_plan` and `open_session_to_read` take no lock and write nothing, so they work during a run. In every
case, a journal that is missing or older than the output is first brought up to date from the output. For an
output on S3, the journal's copy is consulted before that, and a session that writes uploads the copy as it closes.
"""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bulkgen.commands.support.files import JobFiles, has_history, locate_files, reject_joined_output, validate_locations
from bulkgen.commands.support.journal_sync import JournalSync
from bulkgen.config.invocation import has_path_flags
from bulkgen.config.load import is_job_file
from bulkgen.config.relocation import may_have_steps, relocate_invocation
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError
from bulkgen.io.locks import hold_lock
from bulkgen.io.permissions import read_permissions
from bulkgen.io.storage import Storage, get_storage, is_remote, is_same_location
from bulkgen.output.checksum import is_modified, read_verified_checksum
from bulkgen.output.locations import resolve_against_output
from bulkgen.output.parquet import looks_like_output, read_manifest
from bulkgen.output.restore import restore_journal
from bulkgen.records import Invocation, Manifest, RequestTemplate
from bulkgen.runtime import RunContext
from bulkgen.state.database import has_journal, open_temporary, open_to_read, open_to_write
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import close_killed_runs
from bulkgen.state.output_rows import record_unwritten_answers
from bulkgen.validation.schema import Schema


@dataclass
class Session:
    """An open job: its journal, its output, and the context of the command that opened it."""

    context: RunContext
    files: JobFiles
    journal: Journal
    storage: Storage
    # This is the output on local disk. It does not exist before the first run.
    output_path: Path
    # Whether the output is, byte for byte, the last one that this journal wrote.
    is_output_intact: bool = False
    # Whether a run holds the lock, which only a session that reads can see.
    is_running: bool = False

    @cached_property
    def manifest(self) -> Manifest | None:
        return read_manifest(self.output_path)

    @property
    def has_lost_output(self) -> bool:
        """Whether the journal has written an output, and that is now missing or damaged."""
        if self.is_output_intact or not self.journal.state().output_versions.current:
            return False
        return self.manifest is None or is_modified(self.output_path)

    @property
    def last_invocation(self) -> Invocation:
        """Return the last `run` as it would have to be typed again, for the files where they are now."""
        current = self.files.invocation
        last = self.journal.state().last_run.invocation or current
        depends_on_folder = last.folder and has_path_flags(last)
        if is_job_file(last.target) and is_job_file(current.target) and not depends_on_folder:
            # The job file may have moved since, so use the name that it was given just now.
            last = current._replace(flags=tuple(last.flags))
        return relocate_invocation(last, self.files.output, self._joined_output)

    @property
    def step_name(self) -> str | None:
        """Return the name of the step whose session this is, or None in a job without steps."""
        joined = self._joined_output
        # A job without steps can go on with the output of a former step.
        if not (joined and may_have_steps(self.last_invocation)):
            return None
        outputs = self.journal.state().step_outputs.items()
        return next(
            (
                name
                for name, step in outputs
                if is_same_location(resolve_against_output(joined, step), self.files.output)
            ),
            None,
        )

    @property
    def job_output(self) -> str:
        """Return the output of the whole job, which for a step is the joined output."""
        return (self.step_name and self._joined_output) or self.files.output

    @property
    def _joined_output(self) -> str | None:
        relative = self.journal.state().joined_output
        return resolve_against_output(self.files.output, relative) if relative else None

    def require_output(self) -> Manifest:
        """Return the output's manifest. Raise JobError if the output is missing or has been changed."""
        if not self.output_path.exists():
            raise self.missing_output_error()
        if self.manifest is None or is_modified(self.output_path):
            raise JobError(f"{self.files.output} was changed or damaged. Run the job to write it again.")
        return self.manifest

    def require_output_with_ids(self) -> Manifest:
        """Do what `require_output` does, and also require that the rows have ids."""
        manifest = self.require_output()
        if not manifest.has_ids:
            raise JobError(
                "The job's rows have no ids, so they cannot be recognised from one run to the next. Set id or group, "
                "and run the job."
            )
        return manifest

    def reload_output(self) -> None:
        """Bring the session up to date after the output has been written, for a command that goes on to read it."""
        with self.storage.fetch(self.context.interrupts.create_upload_cancel_check()) as path:
            if path != self.output_path and path.exists():
                shutil.move(path, self.output_path)
        vars(self).pop("manifest", None)
        self.is_output_intact = _is_intact(self.journal, self.output_path)

    def missing_output_error(self) -> JobError:
        return JobError(f"There is no output at {self.files.output} yet. It is written when a run ends or stops.")


@contextmanager
def open_session(config: JobConfig, context: RunContext) -> Iterator[Session]:
    """Take the job's lock and open its journal, creating, migrating or restoring the journal as needed."""
    validate_locations(config)
    with open_locked(JobFiles.from_config(config), config.files.lease, context) as session:
        yield session


@contextmanager
def open_session_to_amend(job: JobConfig | str, context: RunContext) -> Iterator[Session]:
    """Lock and open a job that has already been run. `job` is its config, or the path of its output."""
    with get_storage(_output_name(job)).fetch() as output_path:
        files = locate_files(job, output_path, read_manifest(output_path))
    config = job if isinstance(job, JobConfig) else JobConfig()
    with open_locked(files, config.files.lease, context) as session:
        record_unwritten_answers(session.journal, context.clock.wall())
        yield session


@contextmanager
def open_session_to_plan(config: JobConfig, context: RunContext) -> Iterator[Session]:
    """Open whatever history the job has, which may be none, without writing anything."""
    validate_locations(config)
    files = JobFiles.from_config(config)
    storage = get_storage(files.output)
    with storage.fetch(context.interrupts.raise_if_interrupted) as output_path:
        manifest = _read_replaceable_manifest(output_path, files)
        with _read_journal(files, storage, output_path, manifest, context) as journal:
            yield Session(context, files, journal, storage, output_path)


@contextmanager
def open_session_to_read(job: JobConfig | str, context: RunContext, *, with_journal: bool = True) -> Iterator[Session]:
    """Open a snapshot of a job that has already been run. `job` is its config, or the path of its output.

    A command that needs only the output can turn off `with_journal`, and then gets an empty journal.
    """
    storage = get_storage(_output_name(job))
    with storage.fetch(context.interrupts.raise_if_interrupted) as output_path:
        files = locate_files(job, output_path, read_manifest(output_path))
        with open_snapshot(files, storage, output_path, context, with_journal=with_journal) as session:
            yield session


@contextmanager
def open_snapshot(
    files: JobFiles,
    storage: Storage,
    output_path: Path,
    context: RunContext,
    *,
    with_journal: bool,
    min_run_number: int = 1,
) -> Iterator[Session]:
    """Open a snapshot of these files, which need not exist. `output_path` is the local copy of the output."""
    manifest = read_manifest(output_path)
    journal_path = Path(files.journal)
    if with_journal and manifest and not has_journal(journal_path) and not is_remote(files.output):
        context.observer.warn(_lost_journal_warning(journal_path))
    is_running = storage.is_locked()
    opened = (
        _read_journal(files, storage, output_path, manifest, context, min_run_number)
        if with_journal
        else open_temporary()
    )
    with opened as journal, journal.snapshot():
        yield Session(context, files, journal, storage, output_path, is_running=is_running)


def load_last_schema(journal: Journal) -> Schema | None:
    """Return the schema that the last run used, if it had one."""
    return load_schema(journal.last_request_template())


def load_schema(template: RequestTemplate | None) -> Schema | None:
    if template is None or template.schema is None:
        return None
    return Schema(template.schema, is_from_model=template.schema_identity is not None)


@contextmanager
def open_locked(files: JobFiles, lease_s: float, context: RunContext) -> Iterator[Session]:
    """Take the output's lock, and open these files to write."""
    storage = get_storage(files.output)
    with (
        storage.lock(lease_s, context.interrupts.raise_if_interrupted),
        open_under_lock(files, storage, context) as session,
    ):
        yield session


@contextmanager
def open_under_lock(
    files: JobFiles, storage: Storage, context: RunContext, min_run_number: int = 1
) -> Iterator[Session]:
    """Open these files to write, which need not exist. The caller holds the lock of `storage`, the output's."""
    journal_path = Path(files.journal)
    check_cancelled = context.interrupts.raise_if_interrupted

    def on_migration(fraction_done: float) -> None:
        check_cancelled()
        context.observer.on_migration(fraction_done)

    with ExitStack() as stack:
        if not files.has_journal_beside_output:
            stack.enter_context(hold_lock(journal_path))
        output_path = stack.enter_context(storage.fetch(check_cancelled))
        manifest = _read_replaceable_manifest(output_path, files)
        if is_remote(files.output):
            sync = JournalSync(files, storage, output_path, manifest, context, min_run_number)
            stack.enter_context(sync.keep_in_step())
        had_journal = has_journal(journal_path)
        output_permissions = None if is_remote(files.output) else read_permissions(output_path)
        journal = stack.enter_context(open_to_write(journal_path, on_migration, like=output_permissions))
        journal.min_run_number = min_run_number
        close_killed_runs(journal)
        if manifest and not _is_up_to_date(journal, manifest):
            restore_journal(journal, output_path, manifest, context.clock.wall())
            if had_journal:
                context.observer.warn(
                    f"Another run wrote {files.output} with a different journal. Its answers and spend are taken "
                    "over into this journal."
                )
            else:
                context.observer.warn(_lost_journal_warning(journal_path))
        yield Session(context, files, journal, storage, output_path, is_output_intact=_is_intact(journal, output_path))


@contextmanager
def _read_journal(
    files: JobFiles,
    storage: Storage,
    output_path: Path,
    manifest: Manifest | None,
    context: RunContext,
    min_run_number: int = 1,
) -> Iterator[Journal]:
    """Open the journal to read. If it is missing or behind the output, restore the output into a temporary copy."""
    path = Path(files.journal)
    with ExitStack() as stack:
        stored = stack.enter_context(open_to_read(path, context.observer.on_migration)) if has_journal(path) else None
        if is_remote(files.output):
            sync = JournalSync(files, storage, output_path, manifest, context, min_run_number)
            stored = stack.enter_context(sync.open_newest(stored))
        if stored and (manifest is None or _is_up_to_date(stored, manifest)):
            yield stored
            return
        with open_temporary(stored) as journal:
            journal.min_run_number = min_run_number
            if manifest:
                restore_journal(journal, output_path, manifest, context.clock.wall())
            yield journal


def _read_replaceable_manifest(output_path: Path, files: JobFiles) -> Manifest | None:
    """Return the output's manifest, if it has one. Raise JobError if a run could not safely replace the file."""
    manifest = read_manifest(output_path)
    if manifest or not output_path.exists():
        return manifest
    reject_joined_output(files.output, output_path)
    if not looks_like_output(output_path):
        raise JobError(
            f"{files.output} exists, and is not an output of bulkgen, so it was not overwritten. Move it, or set "
            "output to another file."
        )
    if not has_history(files):
        raise JobError(
            f"{files.output} is not an output as bulkgen wrote it, and there is no journal to rebuild it from. It was "
            "not overwritten. Put the original back, or move it away to start afresh."
        )
    return None


def _is_intact(journal: Journal, output_path: Path) -> bool:
    return journal.state().output_versions.is_current(read_verified_checksum(output_path))


def _is_up_to_date(journal: Journal, manifest: Manifest) -> bool:
    """Return whether the journal holds everything that the output with this manifest does."""
    return manifest.version in journal.state().output_versions.names


def _output_name(job: JobConfig | str) -> str:
    return job.files.output if isinstance(job, JobConfig) else job


def _lost_journal_warning(path: Path) -> str:
    return (
        f"There is no journal at {path}. "
        "Answers, failures and spend come from the output; the ledger and older answers are lost."
    )
