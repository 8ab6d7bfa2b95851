"""Write the output again after `apply`, `undo` or `fill`, from the journal and the last output, without the input."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from bulkgen.commands.support.run_records import close_run
from bulkgen.commands.support.session import Session, load_schema
from bulkgen.errors import BulkgenError
from bulkgen.io.storage import get_storage
from bulkgen.output.chain import ChainedOutput, require_withdrawals_written
from bulkgen.output.locations import resolve_against_output
from bulkgen.output.parquet import InputColumnsReader, select_optional_columns
from bulkgen.output.restore import read_scanned_rows, restore_journal
from bulkgen.output.tables import InputColumns
from bulkgen.output.withdrawals import has_misread_answers, require_decisions_written
from bulkgen.output.writer import JobPaths, KeptRows, OutputSpec, write_output
from bulkgen.records import LastRun, Run, ScannedRow
from bulkgen.results import EXIT_FAILED_ROWS
from bulkgen.state.database import open_to_write
from bulkgen.state.journal import Journal
from bulkgen.state.queries import list_current_requests


class OutputRows(NamedTuple):
    """What a new output takes over from the last one, in place of the input."""

    read: Callable[[], Iterator[ScannedRow]]
    input_columns: InputColumns
    last_run: LastRun


def write_amendment(session: Session, run: Run | None, problem: str | None = None) -> None:
    """Write the output after an `apply` or an `undo`, and record how its run ended, if it has one."""
    with closing_amendment(session, run, problem):
        rewrite_output(session)


@contextmanager
def closing_amendment(session: Session, run: Run | None, problem: str | None = None) -> Iterator[None]:
    """Record how the run of an `apply` or an `undo` ended, if it has one. The block writes the outputs."""
    clock = session.context.clock
    try:
        yield
    except BulkgenError as error:
        if run:
            # The journal may be on the disk that is full.
            with suppress(Exception):
                close_run(session.journal, run, error.exit_code, str(error), clock.wall())
        raise
    if run:
        close_run(session.journal, run, EXIT_FAILED_ROWS if problem else 0, problem, clock.wall())


def rewrite_output(session: Session, *, mark_clean: bool = True, rows: OutputRows | None = None) -> None:
    """Write the output if the journal has amendments that it lacks. Without `mark_clean`, dirty rows stay dirty.

    A later step passes the output's `rows` as the earlier steps have changed them.
    """
    journal = session.journal
    files = session.files
    manifest = session.require_output()
    job_state = journal.state()
    if not job_state.has_unwritten_changes:
        return
    # The input's columns are copied from the last output. If a killed run planned other rows, the output keeps its own.
    rows = rows or OutputRows(
        partial(read_scanned_rows, session.output_path, manifest),
        InputColumnsReader(session.output_path, manifest),
        manifest.last_run,
    )
    row_pairs = zip_longest(list_current_requests(journal), ((row.id, row.hash, row.source) for row in rows.read()))
    keeps_rows = any(in_journal != in_output for in_journal, in_output in row_pairs)
    last_run = rows.last_run if keeps_rows else job_state.last_run
    spec = OutputSpec(
        JobPaths(resolve_against_output(files.output, manifest.input), files.output, files.journal),
        rows.input_columns,
        load_schema(journal.request_templates().get(last_run.request_template or "")),
        select_optional_columns(
            last_run.rules.review,
            dedupe="shared_with" in manifest.optional_columns,
            has_endpoints=bool(last_run.endpoints),
            has_logprobs="token_logprobs" in manifest.optional_columns,
            has_judge=bool(last_run.rules.judge),
        ),
        has_ids=manifest.has_ids,
        kept=KeptRows(rows.read(), last_run) if keeps_rows else None,
    )
    # A preview's answers count only once a run has planned their rows, and a run would skip a row that is clean.
    is_final = mark_clean and not keeps_rows and not _has_preview_since_last_run(journal)
    check_cancelled = session.context.interrupts.create_upload_cancel_check()
    write_output(spec, session.storage, session.output_path, check_cancelled, is_final=is_final)


@contextmanager
def open_publishable_output(session: Session) -> Iterator[Path]:
    """Yield the output for a command that only reads. Raise JobError if it may hold a withdrawn text.

    If an earlier release has left answers in it that are read differently today, this is a corrected copy.
    """
    manifest = session.manifest
    if manifest:
        require_decisions_written(session.files.output, manifest, session.files.journal)
        output = ChainedOutput(session.files.output, session.output_path, manifest)
        require_withdrawals_written(output, session.context.interrupts.raise_if_interrupted)
    if manifest is None or not has_misread_answers(session.output_path, manifest):
        yield session.output_path
        return
    with tempfile.TemporaryDirectory(prefix="bulkgen-") as folder:
        copy = Path(folder, "output.parquet")
        files = session.files._replace(output=str(copy), journal=f"{copy}.journal")
        with open_to_write(Path(files.journal), lambda _: None) as journal:
            restore_journal(journal, session.output_path, manifest, session.context.clock.wall())
            rewrite_output(Session(session.context, files, journal, get_storage(files.output), session.output_path))
        # Nothing is written if an editor has approved the texts as they are.
        yield copy if copy.exists() else session.output_path


def _has_preview_since_last_run(journal: Journal) -> bool:
    """Return whether there has been a preview since the last run that finished."""
    for run in reversed(journal.runs()):
        if run.command == "preview":
            return True
        if run.command in ("run", "retry") and run.exit_code in (0, EXIT_FAILED_ROWS):
            return False
    return False
