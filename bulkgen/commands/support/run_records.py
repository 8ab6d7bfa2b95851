"""Record how a run ended, even if it was refused or failed.

This module must not import Arrow, because it is used while the job is still being loaded.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bulkgen.config.settings import FileConfig, JobConfig
from bulkgen.errors import BulkgenError, JobError, RunError
from bulkgen.io.locks import hold_lock
from bulkgen.io.storage import get_storage, is_remote
from bulkgen.records import Invocation, Run
from bulkgen.runtime import Observer, RunContext
from bulkgen.state.database import has_journal, open_to_write
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import close_killed_runs


def close_run(journal: Journal, run: Run, exit_code: int, message: str | None, now: float) -> None:
    """Give a run its exit code. A run that never gets one counts as killed."""
    run.is_open = False
    run.exit_code = exit_code
    run.stop_message = message
    run.ended_at = now
    journal.save_run(run)


def extend_last_run(journals: Iterable[Journal], seconds: float | None) -> None:
    """Record the duration of a command that has gone on after closing its run in some or all of these journals."""
    last_runs = [(journal, run) for journal in journals for run in journal.runs()[-1:]]
    number = max((run.number for _, run in last_runs), default=0)
    for journal, run in last_runs:
        if run.number == number:
            run.seconds = seconds
            # The disk may be full, which must not hide how the command has ended.
            with suppress(Exception):
                journal.save_run(run)


@contextmanager
def record_errors(load_config: Callable[[], JobConfig], command: str, context: RunContext) -> Iterator[None]:
    """Record an error from the block in the job's journal, if it has one that can be written, and then re-raise it.

    This takes the job's lock, so it belongs outside the session. `load_config` is called only after an error, and
    needs to return only the job's paths.
    """
    started_at = context.clock.wall()
    try:
        yield
    except (JobError, RunError) as error:
        with suppress(BulkgenError, OSError):
            _record_error(load_config(), command, error, started_at, context)
        raise


def _record_error(config: JobConfig, command: str, error: BulkgenError, started_at: float, context: RunContext) -> None:
    """Record the error in the job's journal, or under one run number in the journals of all its steps."""
    all_files = [job.files for job in config.steps.values() or [config]]
    all_files = [files for files in all_files if not is_remote(files.journal)]
    with ExitStack() as stack:
        has_journals = any(has_journal(Path(files.journal)) for files in all_files)
        if has_journals and config.steps and not is_remote(config.files.output):
            stack.enter_context(hold_lock(Path(config.files.output)))
        opened = (_open_with_copy(files, context, stack) or _open_local(files, stack) for files in all_files)
        journals = [journal for journal in opened if journal]
        last_runs = [run for journal in journals for run in journal.runs()[-1:]]
        started_numbers = [run.number for run in last_runs if run.is_open and run.started_at >= started_at]
        # Only a refused run or retry is worth adding to the history, since it may have been unattended.
        if not (started_numbers or command in ("run", "retry")):
            return
        number = max(started_numbers or [journal.next_run_number() for journal in journals], default=0)
        for journal in journals:
            if journal.next_run_number() <= number:
                close_killed_runs(journal)
                journal.min_run_number = number
                journal.start_run(command, None, started_at)
            close_killed_runs(journal)
            close_run(journal, journal.runs()[-1], error.exit_code, str(error), context.clock.wall())


def _open_with_copy(files: FileConfig, context: RunContext, stack: ExitStack) -> Journal | None:
    """Open a journal whose copy on S3 is uploaded afterwards. Return None if there is no copy, or it is in use."""
    if not is_remote(files.output) or context.interrupts.count:
        return None
    from bulkgen.commands.support.files import JobFiles
    from bulkgen.commands.support.session import open_locked
    from bulkgen.state.journal_copy import peek_at_copy

    # The command has given its warnings already.
    silent = RunContext(Observer(), context.interrupts, context.clock)
    with suppress(BulkgenError):
        if (
            peek_at_copy(files.output, context.interrupts.raise_if_interrupted)
            and not get_storage(files.output).is_locked()
        ):
            job_files = JobFiles(files.input, files.output, files.journal, Invocation())
            return stack.enter_context(open_locked(job_files, files.lease, silent)).journal
    return None


def _open_local(files: FileConfig, stack: ExitStack) -> Journal | None:
    journal_path = Path(files.journal)
    if not has_journal(journal_path):
        return None
    stack.enter_context(hold_lock(Path(files.output) if files.journal == f"{files.output}.journal" else journal_path))
    return stack.enter_context(open_to_write(journal_path, lambda _: None))
