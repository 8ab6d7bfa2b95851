"""Follows a chain of jobs back through their outputs, to find the texts that an earlier job has withdrawn.

A source is a hash that stands for one text of an earlier job's row. An output records the source that each of its texts
was made from. It also lists each row's earlier texts that were only replaced, and not rejected or undone. A text of a
later job may be used while its source is the earlier row's content or one of those texts.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import blake2b
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from bulkgen.cancellation import CancelCheck
from bulkgen.errors import JobError, RunError
from bulkgen.io.arrow import python_rows
from bulkgen.io.sources import is_rereadable
from bulkgen.io.storage import get_storage, is_remote
from bulkgen.output.parquet import read_manifest, read_tables
from bulkgen.records import STATE_COLUMN, Manifest, RowState, decode_row_state
from bulkgen.state.database import has_journal, open_temporary, open_to_read
from bulkgen.state.journal import Journal
from bulkgen.state.sources import SourceSet


class ChainedOutput(NamedTuple):
    """The output of one job in a chain. `path` is a local copy of the file that `name` names."""

    name: str
    path: Path
    manifest: Manifest

    @property
    def input_name(self) -> str:
        return resolve_against_output(self.name, self.manifest.input)


class Chain:
    """An output, followed by the outputs of the jobs before it, as far back as they can be found."""

    def __init__(self, outputs: list[ChainedOutput], scratch: Journal | None) -> None:
        self.outputs = outputs
        # These are the usable sources in the first output's input. None means that nothing can have been withdrawn.
        self._usable_sources: SourceSet | None = None
        for earlier, later in pairwise(reversed(outputs)):
            upstream = later.manifest.last_run.upstream
            has_changed = upstream is not None and upstream.version != earlier.manifest.version
            if scratch and (has_changed or self._usable_sources):
                self._usable_sources = SourceSet(scratch, self._list_usable_sources(earlier))

    @property
    def may_have_withdrawn_texts(self) -> bool:
        return self._usable_sources is not None

    def is_withdrawn(self, state: RowState) -> bool:
        """Return whether a row of the first output has a text whose source was withdrawn since it was written."""
        if self._usable_sources is None:
            return False
        sources = (state.content_source or state.source or "").split()
        return any(source not in self._usable_sources for source in sources)

    def _list_usable_sources(self, output: ChainedOutput) -> Iterator[str]:
        for table in read_tables(output.path, ["id", "content", "tool_calls", STATE_COLUMN]):
            for row_id, content, tool_calls, encoded_state in python_rows(table):
                state = decode_row_state(encoded_state)
                if (content is not None or tool_calls is not None) and not self.is_withdrawn(state):
                    for text_hash in (hash_text(content, tool_calls), *(state.replaced_texts or ())):
                        yield hash_source(row_id if output.manifest.has_ids else "", text_hash)


@contextmanager
def open_chain(output: ChainedOutput, check_cancelled: CancelCheck) -> Iterator[Chain]:
    """Open the chain that ends in this output. Raise JobError if an earlier output lacks some decisions."""
    outputs = [output]
    with ExitStack() as stack:
        while outputs[-1].manifest.last_run.upstream and is_rereadable(name := outputs[-1].input_name):
            path = stack.enter_context(get_storage(name).fetch(check_cancelled))
            manifest = read_manifest(path) if path.is_file() else None
            if manifest is None or any(manifest.version == later.manifest.version for later in outputs):
                break
            outputs.append(ChainedOutput(name, path, manifest))
            require_written_decisions(outputs[-1])
        yield Chain(outputs, stack.enter_context(open_temporary()) if outputs[1:] else None)


def require_written_decisions(output: ChainedOutput) -> None:
    """Raise JobError if the output's journal has a rejection or an undo that a kill may have kept from the output."""
    journal_path = Path(resolve_against_output(output.name, output.manifest.journal))
    if not has_journal(journal_path):
        return
    with suppress(RunError), open_to_read(journal_path, lambda _: None) as journal:
        job_state = journal.state()
        if job_state.has_unwritten_changes and output.manifest.version in job_state.output_versions.names:
            raise JobError(
                f"{output.name} lacks the latest changes to its job, so it may hold texts that were withdrawn. "
                "Run that job first."
            )


def is_output_table(columns: Collection[str]) -> bool:
    """Return whether a table with these columns holds the rows of an output, in whatever format it comes."""
    has_results = all(name in columns for name in ("status", "content", "stale"))
    return has_results and ("model_requested" in columns or "usage_estimated" in columns)


def hash_text(content: Any, tool_calls: Any) -> str:
    """Hash the values of a row's `content` and `tool_calls`. This is a stored format."""
    return blake2b(f"{content or ''}\0{tool_calls or ''}".encode(errors="replace"), digest_size=6).hexdigest()


def hash_source(row_id: str, text_hash: str) -> str:
    """Return the source for a row's text. The id is "" if it is only a row number. This is a stored format."""
    return blake2b(f"{row_id}\0{text_hash}".encode(errors="replace"), digest_size=6).hexdigest()


def resolve_against_output(output: str, name: str) -> str:
    """Resolve a path from an output's manifest, which is relative to the output's folder."""
    if is_remote(name) or is_remote(output) or not is_rereadable(name):
        return name
    return str(Path(output).parent / name)
