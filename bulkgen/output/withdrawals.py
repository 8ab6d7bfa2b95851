"""Keeps an output from being read while it holds a text that its job no longer accepts.

`apply` and `undo` record their decisions in the journal first. A kill or a full disk can then keep them from the
output. An output of an older format keeps the answers that `state/rereading.py` corrects until it is written again.
"""

from contextlib import suppress
from pathlib import Path

from bulkgen.errors import BulkgenError, JobError, command_name
from bulkgen.io.arrow import python_rows
from bulkgen.output.locations import find_journal
from bulkgen.output.parquet import read_tables
from bulkgen.records import OUTPUT_FORMAT, Manifest
from bulkgen.state.database import has_journal, open_to_read
from bulkgen.state.journal_copy import peek_at_copy
from bulkgen.state.rereading import is_misread


def require_decisions_written(output: str, manifest: Manifest, journal_name: str | None = None) -> None:
    """Raise JobError if the journal has decisions that this output lacks. The manifest names the default journal."""
    journal_path = Path(journal_name or find_journal(output, manifest))
    header = peek_at_copy(output)
    lacks_decisions = header is not None and header.outdated_output == manifest.version
    if lacks_decisions or (has_journal(journal_path) and _has_unwritten_decisions(journal_path, manifest)):
        raise JobError(
            f"{output} may hold withdrawn texts, because `{command_name('apply')}` or `{command_name('undo')}` has not "
            "finished writing it. Repeat that command, or run the job that it belongs to."
        )


def _has_unwritten_decisions(journal_path: Path, manifest: Manifest) -> bool:
    # An output can be read without its journal, so a journal that cannot be opened is no obstacle.
    with suppress(BulkgenError), open_to_read(journal_path, lambda _: None) as journal:
        job_state = journal.state()
        # An unconfirmed version was written just before a kill, and has the decisions.
        confirmed = (*job_state.output_versions.earlier, job_state.output_versions.current)
        return job_state.has_unwritten_decisions and manifest.version in confirmed
    return False


def has_misread_answers(path: Path, manifest: Manifest) -> bool:
    """Return whether an earlier release has left a text in this output that would be read differently today."""
    if manifest.format == OUTPUT_FORMAT:
        return False
    rows = (row for table in read_tables(path, ["content", "finish_reason"]) for row in python_rows(table))
    return any(content and is_misread(content, finish_reason) for content, finish_reason in rows)
