"""Open a job with steps for a command: a `Session` for each step, and the place of the joined output.

The four ways to open one are those of `commands/support/session.py`. The joined output's lock is the lock of the whole
job. Each step's own lock is taken as well, because a single job may name the same file.
"""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bulkgen.commands.steps.support.messages import create_step_context
from bulkgen.commands.support.files import (
    JobFiles,
    has_history,
    locate_files,
    require_replaceable_by_joined,
    validate_locations,
)
from bulkgen.commands.support.session import Session, open_session_to_plan, open_snapshot, open_under_lock
from bulkgen.config.settings import JobConfig
from bulkgen.config.steps import name_step_in_errors
from bulkgen.errors import JobError
from bulkgen.io.storage import Storage, get_storage
from bulkgen.output.checksum import is_modified
from bulkgen.output.locations import find_journal
from bulkgen.output.parquet import read_manifest
from bulkgen.output.writer import relative_to_output
from bulkgen.records import Invocation
from bulkgen.runtime import RunContext
from bulkgen.state.database import has_journal, open_to_read
from bulkgen.state.journal import Journal
from bulkgen.state.journal_copy import peek_at_copy
from bulkgen.state.output_rows import record_unwritten_answers
from bulkgen.state.step_fills import align_records


class StepFiles(NamedTuple):
    """A job with steps that is known only by its joined output."""

    output: str
    # This has the location of each step's output, in order.
    steps: Mapping[str, str]
    selected_step: str | None = None


@dataclass
class StepSessions:
    """An open job with steps. A step that has never been run has no manifest and an empty journal."""

    context: RunContext
    # This is None if the command was given only the joined output.
    config: JobConfig | None
    # These three belong to the joined output, which has no journal.
    files: JobFiles
    storage: Storage
    output_path: Path
    steps: dict[str, Session]
    # Whether a run holds the lock, which only a session that reads can see.
    is_running: bool = False
    # This is the name that `--step` gave.
    selected_step: str | None = None

    @property
    def selected(self) -> dict[str, Session]:
        """Return the step that the command names, or else all steps."""
        name = self.selected_step
        return {name: self.steps[name]} if name else self.steps

    @property
    def journals(self) -> dict[str, Journal]:
        return {name: session.journal for name, session in self.steps.items()}

    def find_usable_outputs(self, before: str | None = None) -> dict[str, Path]:
        """Return the local path of each step's output, or of those `before` one. A damaged one counts as missing."""
        paths = {}
        for name, session in self.steps.items():
            if name == before:
                break
            is_usable = session.is_output_intact or not is_modified(session.output_path)
            paths[name] = session.output_path if is_usable else session.output_path / "missing"
        return paths

    def align_run_numbers(self) -> None:
        """Give the next run the same number in every step's journal. Opening the job does this."""
        number = max(session.journal.next_run_number() for session in self.steps.values())
        for session in self.steps.values():
            session.journal.min_run_number = number

    def validate_destination(self, file: str, *, may_replace_sheet: bool = False) -> None:
        """Raise JobError if writing this file would replace a file of any step, an output or a review sheet."""
        for files in (self.files, *(session.files for session in self.steps.values())):
            files.validate_destination(file, may_replace_sheet=may_replace_sheet)


@contextmanager
def open_steps(config: JobConfig, context: RunContext) -> Iterator[StepSessions]:
    """Take the job's locks and open its journals, creating, migrating or restoring them as needed."""
    _validate_job(config)
    step_files = {name: JobFiles.from_config(step) for name, step in config.steps.items()}
    with _open_locked(config, step_files, context) as sessions:
        _record_steps(sessions)
        yield sessions


@contextmanager
def open_steps_to_amend(job: JobConfig | StepFiles, context: RunContext) -> Iterator[StepSessions]:
    """Lock and open a job of which at least one step has been run."""
    with ExitStack() as stack:
        step_files = {name: output.files for name, output in _fetch_outputs(job, context, stack).items()}
    with _open_locked(job, step_files, context) as sessions:
        for session in sessions.steps.values():
            record_unwritten_answers(session.journal, context.clock.wall())
        yield sessions


@contextmanager
def open_steps_to_plan(config: JobConfig, context: RunContext) -> Iterator[StepSessions]:
    """Open whatever history the steps have, which may be none, without writing anything."""
    _validate_job(config)
    with ExitStack() as stack:
        sessions = _open_joined(config, get_storage(config.files.output), context, stack)
        require_replaceable_by_joined(sessions.files.output, sessions.output_path)
        for name, step in config.steps.items():
            with name_step_in_errors(name):
                step_context = create_step_context(context, name, list(config.steps))
                sessions.steps[name] = stack.enter_context(open_session_to_plan(step, step_context))
        sessions.align_run_numbers()
        align_records(sessions.journals, may_write=False)
        yield sessions


@contextmanager
def open_steps_to_read(
    job: JobConfig | StepFiles, context: RunContext, *, with_journal: bool = True
) -> Iterator[StepSessions]:
    """Open a snapshot of a job of which at least one step has been run.

    A command that needs only the outputs can turn off `with_journal`, and then gets empty journals.
    """
    with ExitStack() as stack:
        outputs = _fetch_outputs(job, context, stack)
        sessions = _open_joined(job, get_storage(_joined_files(job).output), context, stack)
        sessions.is_running = sessions.storage.is_locked()
        run_number = _find_next_run_number(output.files for output in outputs.values()) if with_journal else 1
        for name, output in outputs.items():
            step_context = create_step_context(context, name, list(outputs))
            with name_step_in_errors(name):
                sessions.steps[name] = stack.enter_context(
                    open_snapshot(*output, step_context, with_journal=with_journal, min_run_number=run_number)
                )
        yield sessions


class _FetchedOutput(NamedTuple):
    files: JobFiles
    storage: Storage
    path: Path


def _fetch_outputs(job: JobConfig | StepFiles, context: RunContext, stack: ExitStack) -> dict[str, _FetchedOutput]:
    """Fetch each step's output and find its other files. Raise JobError if no step has been run."""
    outputs = {}
    has_been_run = False
    steps: Mapping[str, JobConfig | str] = job.steps
    for name, step in steps.items():
        storage = get_storage(step if isinstance(step, str) else step.files.output)
        path = stack.enter_context(storage.fetch(context.interrupts.raise_if_interrupted))
        if isinstance(step, str):
            files = JobFiles(step, step, find_journal(step, None), Invocation())
        else:
            files = JobFiles.from_config(step)
        if path.exists() or has_history(files):
            has_been_run = True
            with name_step_in_errors(name):
                files = locate_files(step, path, read_manifest(path))
        outputs[name] = _FetchedOutput(files, storage, path)
    if not has_been_run:
        raise JobError(f"No step of {_joined_files(job).output} has an output yet. Run the job first.")
    return outputs


@contextmanager
def _open_locked(
    job: JobConfig | StepFiles, step_files: dict[str, JobFiles], context: RunContext
) -> Iterator[StepSessions]:
    lease_s = (job if isinstance(job, JobConfig) else JobConfig()).files.lease
    storage = get_storage(_joined_files(job).output)
    storages = {name: get_storage(files.output) for name, files in step_files.items()}
    with ExitStack() as stack:
        stack.enter_context(storage.lock(lease_s, context.interrupts.raise_if_interrupted))
        sessions = _open_joined(job, storage, context, stack)
        require_replaceable_by_joined(sessions.files.output, sessions.output_path)
        _lock_all(list(storages.values()), lease_s, context, stack)
        # A step whose journal is restored must not reuse the number of a run that the other steps remember.
        run_number = _find_next_run_number(step_files.values())
        for name, files in step_files.items():
            step_context = create_step_context(context, name, list(step_files))
            with name_step_in_errors(name):
                sessions.steps[name] = stack.enter_context(
                    open_under_lock(files, storages[name], step_context, run_number)
                )
        sessions.align_run_numbers()
        align_records(sessions.journals, may_write=True)
        yield sessions


def _lock_all(storages: list[Storage], lease_s: float, context: RunContext, stack: ExitStack) -> None:
    """Take these locks at the same time, because each lease that a killed run has left must be waited out."""
    locks = [storage.lock(lease_s, context.interrupts.raise_if_interrupted) for storage in storages]
    with ThreadPoolExecutor(len(locks)) as executor:
        # Each call gets a copy of the context, so that its error names commands as the caller types them.
        attempts = [executor.submit(copy_context().run, stack.enter_context, lock) for lock in locks]
    for attempt in attempts:
        attempt.result()


def _open_joined(job: JobConfig | StepFiles, storage: Storage, context: RunContext, stack: ExitStack) -> StepSessions:
    """Fetch the joined output, and return sessions that have no steps yet."""
    output_path = stack.enter_context(storage.fetch(context.interrupts.raise_if_interrupted))
    config = job if isinstance(job, JobConfig) else None
    return StepSessions(context, config, _joined_files(job), storage, output_path, {}, selected_step=job.selected_step)


def _joined_files(job: JobConfig | StepFiles) -> JobFiles:
    if isinstance(job, JobConfig):
        return JobFiles.from_config(job)
    return JobFiles(job.output, job.output, find_journal(job.output, None), Invocation())


def _validate_job(config: JobConfig) -> None:
    validate_locations(config)
    for name, step in config.steps.items():
        with name_step_in_errors(name):
            validate_locations(step)
    if config.filling.fill:
        from bulkgen.plan.fill_checks import check_fill  # Jinja is slow to load.

        check_fill(config)


def _record_steps(sessions: StepSessions) -> None:
    """Name the steps in each journal, so that a command can find them from the joined output's path alone."""
    output = sessions.files.output
    outputs = {name: relative_to_output(session.files.output, output) for name, session in sessions.steps.items()}
    for session in sessions.steps.values():
        with session.journal.update_state() as job_state:
            joined_output = relative_to_output(output, session.files.output)
            known_steps = job_state.known_steps if job_state.joined_output == joined_output else {}
            job_state.known_steps = known_steps | {step_output: name for name, step_output in outputs.items()}
            job_state.joined_output = joined_output
            job_state.step_outputs = outputs


def _find_next_run_number(step_files: Iterable[JobFiles]) -> int:
    """Return one more than the highest number of a run in any of these journals or their copies."""
    number = 1
    for files in step_files:
        if header := peek_at_copy(files.output):
            number = max(number, header.next_run)
        if has_journal(Path(files.journal)):
            with open_to_read(Path(files.journal), lambda _: None) as journal:
                number = max(number, journal.next_run_number())
    return number
