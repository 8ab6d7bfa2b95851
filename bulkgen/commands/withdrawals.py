"""Keeps an output from being read while it holds a text that an `apply` or an `undo` has withdrawn.

Those commands record their decisions in the journal first. A kill or a full disk can then keep them from the output.
"""

from contextlib import suppress
from pathlib import Path

from bulkgen.commands.files import find_journal
from bulkgen.errors import BulkgenError, JobError, command_name
from bulkgen.io.formats import PARQUET_SUFFIXES
from bulkgen.io.storage import is_remote
from bulkgen.output.parquet import read_manifest
from bulkgen.records import Manifest
from bulkgen.state.database import has_journal, open_to_read


def require_decisions_written(output: str, journal_name: str, manifest: Manifest | None) -> None:
    """Raise JobError if the journal has decisions that this output lacks."""
    if manifest is None or not has_journal(Path(journal_name)):
        return
    command = None
    # An output can be read without its journal, so a journal that cannot be opened is no obstacle.
    with suppress(BulkgenError), open_to_read(Path(journal_name), lambda _: None) as journal:
        job_state = journal.state()
        if job_state.has_unwritten_decisions and manifest.version == job_state.output_versions.current:
            command = next(run.command for run in reversed(journal.runs()) if run.is_amendment)
    if command:
        raise JobError(
            f"{output} may hold withdrawn texts, because `{command_name(command)}` has not finished writing it. "
            "Repeat that command, or run the job that it belongs to."
        )


def require_input_decisions_written(input_name: str) -> None:
    """Do the same for an input, in case it is the output of another job."""
    if input_name.lower().endswith(PARQUET_SUFFIXES) and not is_remote(input_name) and Path(input_name).is_file():
        manifest = read_manifest(Path(input_name))
        require_decisions_written(input_name, find_journal(input_name, manifest), manifest)
