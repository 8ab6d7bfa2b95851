"""Records how a run ended, even one that was refused or that failed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bulkgen.config.settings import JobConfig
from bulkgen.errors import BulkgenError, JobError, RunError
from bulkgen.io.storage import hold_lock, is_remote
from bulkgen.records import Run
from bulkgen.runtime import REAL_TIME, Clock
from bulkgen.state.database import has_journal, open_to_write
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import close_killed_runs


def conclude(journal: Journal, run: Run, exit_code: int, message: str | None, now: float) -> None:
    run.is_open, run.exit_code, run.stop_message, run.ended_at = False, exit_code, message, now
    journal.save_run(run)


@contextmanager
def recording_errors(places: Callable[[], JobConfig], command: str, clock: Clock = REAL_TIME) -> Iterator[None]:
    """An error goes into the job's journal, if it has one that can be written. It is raised in any case."""
    started_at = clock.wall()
    try:
        yield
    except (JobError, RunError) as error:
        with suppress(BulkgenError, OSError):
            _record(places(), command, error, started_at, clock.wall())
        raise


def _record(config: JobConfig, command: str, error: BulkgenError, started_at: float, now: float) -> None:
    path = Path(config.files.journal)
    if is_remote(config.files.journal) or not has_journal(path):
        return
    guarded = Path(config.files.output) if config.files.journal == f"{config.files.output}.journal" else path
    with hold_lock(guarded), open_to_write(path, lambda _: None) as journal:
        runs = journal.runs()
        if not (runs and runs[-1].is_open and runs[-1].started_at >= started_at):
            if command not in ("run", "retry"):  # only a night that was refused is worth a line
                return
            close_killed_runs(journal)
            journal.start_run(command, None, started_at)
        close_killed_runs(journal)
        conclude(journal, journal.runs()[-1], error.exit_code, str(error), now)
