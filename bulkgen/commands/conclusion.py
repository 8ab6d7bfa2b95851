"""Records how a run ended, even one that was refused or that failed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bulkgen.clock import REAL_TIME, Clock
from bulkgen.errors import BulkgenError, JobError, RunError
from bulkgen.job.settings import Job
from bulkgen.journal.file import has_journal, open_to_write
from bulkgen.journal.journal import Journal, Run
from bulkgen.journal.ledger import close_killed_runs
from bulkgen.storage import lock
from bulkgen.storage.place import is_remote


def conclude(journal: Journal, run: Run, exit_code: int, message: str | None, now: float) -> None:
    run.is_open, run.exit_code, run.stop_message, run.ended_at = False, exit_code, message, now
    journal.save_run(run)


@contextmanager
def recording_errors(places: Callable[[], Job], command: str, clock: Clock = REAL_TIME) -> Iterator[None]:
    """An error goes into the job's journal, if it has one that can be written. It is raised in any case."""
    started_at = clock.wall()
    try:
        yield
    except (JobError, RunError) as error:
        with suppress(BulkgenError, OSError):
            _record(places(), command, error, started_at, clock.wall())
        raise


def _record(job: Job, command: str, error: BulkgenError, started_at: float, now: float) -> None:
    path = Path(job.journal)
    if is_remote(job.journal) or not has_journal(path):
        return
    guarded = Path(job.output) if job.journal == f"{job.output}.journal" else path
    with lock.holding(guarded), open_to_write(path, lambda _: None) as journal:
        runs = journal.runs()
        if not (runs and runs[-1].is_open and runs[-1].started_at >= started_at):
            if command not in ("run", "retry"):  # only a night that was refused is worth a line
                return
            close_killed_runs(journal)
            journal.start_run(command, None, started_at)
        close_killed_runs(journal)
        conclude(journal, journal.runs()[-1], error.exit_code, str(error), now)
