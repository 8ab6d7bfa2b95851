"""Keep a local journal and its copy beside an output on S3 in step, as a session is opened and closed.

The copy replaces a journal that is missing or older. If each holds something that the other lacks, as after a kill or
a failed upload, the one with the later history is kept, and gets what only the other has paid for.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from bulkgen.commands.support.files import JobFiles
from bulkgen.errors import BulkgenError, JobError
from bulkgen.io.storage import Storage
from bulkgen.output.restore import restore_journal
from bulkgen.records import CopyHeader, LastRun, Manifest
from bulkgen.runtime import RunContext
from bulkgen.state.database import has_journal, open_temporary, open_to_write
from bulkgen.state.journal import Journal
from bulkgen.state.journal_copy import DamagedCopyError, JournalCopy, build_header, calculate_revision, record_copy
from bulkgen.state.ledger import close_killed_runs
from bulkgen.state.merging import merge_journals


def _is_of_other_output(header: CopyHeader, last_run: LastRun) -> bool:
    return bool(header.output_id) and last_run.output_id not in (None, header.output_id)


def _is_copy_later(header: CopyHeader, local: Journal) -> bool:
    """Return whether the copy's history is the one to keep."""
    job_state = local.state()
    if _is_of_other_output(header, job_state.last_run):
        # The job was started afresh on another machine, where the generations and the runs count from 1 again.
        return True
    if generation := job_state.shared_copy.generation:
        return header.generation >= generation
    # A journal that has never met a copy may be that of an earlier version, with the job's whole history.
    return header.next_run > local.next_number("runs")


class JournalSync:
    """One session's use of the copy. `output_path` is the local copy of the output, and `manifest` is its manifest."""

    def __init__(
        self,
        files: JobFiles,
        storage: Storage,
        output_path: Path,
        manifest: Manifest | None,
        context: RunContext,
        min_run_number: int,
    ) -> None:
        self._path = Path(files.journal)
        self._output = files.output
        self._output_path = output_path
        self._manifest = manifest
        self._context = context
        self._min_run_number = min_run_number
        self._copy = JournalCopy(files.output, storage)
        # This stays None unless there is a usable copy.
        self._header: CopyHeader | None = None
        self._may_upload = True

    @contextmanager
    def keep_in_step(self) -> Iterator[None]:
        """Update the local journal before the block, and the copy after it. The caller holds the lease."""
        with ExitStack() as stack:
            local = stack.enter_context(self._open_to_write()) if has_journal(self._path) else None
            newest = stack.enter_context(self.open_newest(local))
            if newest and newest is not local:
                # The backup is one transaction, so a kill leaves the old journal as it was.
                newest.db.backup((local or stack.enter_context(self._open_to_write())).db)
                if not self._output_path.exists() and newest.state().output_versions.current:
                    self._warn(
                        f"There is no output at {self._output}, so the job goes on from {self._copy.url}. "
                        f"To start afresh, delete both, and {self._path}."
                    )
        try:
            yield
        finally:
            self._upload()

    @contextmanager
    def open_newest(self, local: Journal | None) -> Iterator[Journal | None]:
        """Yield the local journal if it lacks nothing that the copy has, and otherwise a temporary one."""
        with ExitStack() as stack:
            try:
                newest = self._choose(local, stack)
            except DamagedCopyError:
                self._header = None
                self._warn(f"{self._copy.url} is damaged, so it is not used.")
                newest = local
            yield newest

    def _choose(self, local: Journal | None, stack: ExitStack) -> Journal | None:
        header = self._header = self._read_header()
        if header is None or (local and local.state().shared_copy.revision == header.revision):
            return local
        copy = stack.enter_context(self._copy.download(self._context.interrupts.raise_if_interrupted))
        if local is None:
            return copy
        is_copy_later = _is_copy_later(header, local)
        if is_copy_later and calculate_revision(local) == local.state().shared_copy.revision:
            return copy
        target = copy if is_copy_later else stack.enter_context(open_temporary(local))
        self._merge(target, local if is_copy_later else copy)
        if not is_copy_later:
            record_copy(target, header, copy)
        return target

    def _read_header(self) -> CopyHeader | None:
        try:
            header = self._copy.read_header(self._context.interrupts.raise_if_interrupted)
        except JobError as error:
            # A copy that cannot be read may hold what this journal lacks, so it must not be replaced.
            self._may_upload = False
            self._context.observer.alert(f"The journal's copy is not used. {error}")
            return None
        if header and self._manifest and _is_of_other_output(header, self._manifest.last_run):
            self._warn(f"{self._copy.url} belongs to another output, so it is not used.")
            return None
        return header

    def _merge(self, target: Journal, source: Journal) -> None:
        now = self._context.clock.wall()
        target.min_run_number = self._min_run_number
        close_killed_runs(target)
        if self._manifest and self._manifest.version not in target.state().output_versions.names:
            restore_journal(target, self._output_path, self._manifest, now)
        merge_journals(target, source, now)

    def _upload(self) -> None:
        """Upload the journal if it differs from the copy. A failure is no error, since the output has the answers."""
        if not (self._may_upload and has_journal(self._path)):
            return
        try:
            with self._open_to_write() as journal:
                generation = max(journal.state().shared_copy.generation, self._header.generation if self._header else 0)
                header = build_header(journal, generation + 1)
                if journal.runs() and not (self._header and self._header.revision == header.revision):
                    self._copy.upload(journal, header, self._context.interrupts.create_upload_cancel_check())
        except (BulkgenError, OSError) as error:
            self._context.observer.alert(
                f"The journal was not copied to {self._copy.url}, so this command's history is only in {self._path}. "
                f"{error}"
            )

    def _open_to_write(self) -> AbstractContextManager[Journal]:
        return open_to_write(self._path, self._context.observer.on_migration)

    def _warn(self, message: str) -> None:
        self._context.observer.warn(message)
