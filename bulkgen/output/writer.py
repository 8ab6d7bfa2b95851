"""Replaces the output atomically, and records in the journal what the new file holds."""

import os
import shutil
import time
import uuid
from collections.abc import Iterable
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq
from msgspec import structs

from bulkgen.cancellation import CancelCheck
from bulkgen.errors import RunError
from bulkgen.io.permissions import read_permissions
from bulkgen.io.sources import is_local_path
from bulkgen.io.storage import Storage, file_digest, get_storage, is_remote
from bulkgen.output.checksum import PLACEHOLDER_METADATA, read_verified_checksum, write_checksum
from bulkgen.output.parquet import write_parquet
from bulkgen.output.rows import save_removed_rows
from bulkgen.output.tables import InputColumns, OutputLayout, PreviousOutput, TableBuilder
from bulkgen.records import OUTPUT_FORMAT, LastRun, Manifest, RequestTemplate, ScannedRow
from bulkgen.state.batches import BatchStore
from bulkgen.state.database import open_second_connection
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import total_usage_of_runs
from bulkgen.state.output_rows import OutputTracker
from bulkgen.state.output_view import use_output_rows
from bulkgen.state.queries import templates_in_output
from bulkgen.text import encode_json
from bulkgen.validation.schema import Schema


class JobPaths(NamedTuple):
    input: str
    output: str
    journal: str


class KeptRows(NamedTuple):
    """The rows of the previous output, and the job that they are from."""

    rows: Iterable[ScannedRow]
    last_run: LastRun


class OutputSpec(NamedTuple):
    """Everything besides the journal that is needed to write an output."""

    paths: JobPaths
    input_columns: InputColumns
    schema: Schema | None
    # These are names from OPTIONAL_COLUMNS.
    optional_columns: list[str]
    has_ids: bool
    # Whether the ids come from an input column named `id`, so that column is not copied a second time.
    ids_from_id_column: bool = False
    # Changes in the output are attributed to this run, or to none if it is 0.
    run: int = 0
    # These rows and rules are written in place of the journal's.
    kept: KeptRows | None = None


def write_output(
    spec: OutputSpec, storage: Storage, previous_path: Path, check_cancelled: CancelCheck, *, is_final: bool
) -> None:
    """Write the output from the journal. Dirty rows are recomputed, and clean ones are copied from `previous_path`.

    `previous_path` is a local copy of the output that is being replaced. The function opens a separate connection to
    the journal, so it can run on a thread while requests are being sent. Such a write is not final, and it marks no
    row as clean.
    """
    with open_second_connection(Path(spec.paths.journal)) as journal:
        version_id = uuid.uuid4().hex
        if spec.kept:
            use_output_rows(journal, spec.kept.rows)
        tracker = OutputTracker(journal)
        now = time.time()
        # An output that has been lost is restored from the journal, and so is open to the same people.
        like = read_permissions(Path(spec.paths.journal)) if journal.state().output_versions.current else None
        try:
            with storage.replace(check_cancelled, like=like) as temp_path:
                with journal.snapshot(), ExitStack() as stack:
                    layout = OutputLayout(
                        spec.input_columns.schema,
                        spec.schema,
                        spec.optional_columns,
                        ids_from_id_column=spec.ids_from_id_column,
                    )
                    manifest = _build_manifest(spec, layout, journal, version_id)
                    builder = TableBuilder(spec.input_columns, layout, journal, tracker, manifest, now)
                    previous = _open_previous(stack, previous_path, layout, journal, tracker)
                    schema = layout.schema.with_metadata({"bulkgen": encode_json(manifest)})
                    write_parquet(temp_path, schema, builder.tables(previous), PLACEHOLDER_METADATA)
                checksum = write_checksum(temp_path)
                # This is committed before the file is replaced, so that the journal recognises the file after a kill.
                with journal.update_state() as job_state:
                    job_state.output_versions.unconfirmed[version_id] = manifest.totals
        except OSError as error:
            advice = "The answers are safe in the journal. Fix the problem, and run again."
            raise RunError(f"Cannot write {spec.paths.output}: {error.strerror or error}. {advice}") from error
        with journal.update_state() as job_state:
            tracker.commit(spec.run, now, may_mark_clean=is_final)
            job_state.output_versions.confirm(version_id, manifest.totals, checksum)
            job_state.output_versions.batches = [batch.token for batch in manifest.batches]
            job_state.has_unwritten_changes = False
            job_state.has_unwritten_decisions = False
            if is_final and spec.run:
                job_state.has_unwritten_rows = False


def back_up_modified_output(local_path: Path, output: str) -> str:
    """Save a copy of an output that someone has changed next to it, and return the name of the copy."""
    stem = f"{output.removesuffix('.parquet')}.changed-{datetime.now(UTC):%Y%m%d-%H%M%S}"
    backup_name = f"{stem}-{(file_digest(local_path) or '')[:4]}.parquet"
    with get_storage(backup_name).replace(like=read_permissions(local_path)) as temp_path:
        shutil.copyfile(local_path, temp_path)
    return backup_name


def _open_previous(
    stack: ExitStack, path: Path, layout: OutputLayout, journal: Journal, tracker: OutputTracker
) -> PreviousOutput | None:
    """Open the previous output if rows can be copied from it, and register it with `stack` for closing.

    The file must be exactly the one that this journal last wrote, and it must have the same result columns.
    """
    if not (tracker.has_clean_rows() and journal.state().output_versions.is_current(read_verified_checksum(path))):
        return None
    file = stack.enter_context(pq.ParquetFile(path, pre_buffer=False))
    # The state column is left out, because in the file it comes after the input's columns.
    leading_names = layout.result_schema.names[:-1]
    if file.schema_arrow.names[: len(leading_names)] != leading_names:
        return None
    return PreviousOutput(file, layout.result_schema.names)


def _build_manifest(spec: OutputSpec, layout: OutputLayout, journal: Journal, version_id: str) -> Manifest:
    last_run = journal.state().last_run
    if spec.kept:
        last_run = structs.replace(
            spec.kept.last_run,
            restored_from=last_run.restored_from,
            shares_requests=last_run.shares_requests,
            filled_version=last_run.filled_version,
        )
    batch_store = BatchStore(journal)
    return Manifest(
        format=OUTPUT_FORMAT,
        version=version_id,
        input=relative_to_output(spec.paths.input, spec.paths.output),
        journal=relative_to_output(spec.paths.journal, spec.paths.output),
        has_ids=spec.has_ids,
        totals=total_usage_of_runs(journal),
        request_templates=_select_request_templates(journal, last_run),
        input_columns=layout.input_column_names,
        last_run=last_run,
        optional_columns=spec.optional_columns,
        batches=batch_store.all(),
        removed_row_batch_lines=list(batch_store.lines_for_removed_rows()),
        removed_row_links=save_removed_rows(journal, last_run.rules),
    )


def _select_request_templates(journal: Journal, last_run: LastRun) -> dict[str, RequestTemplate]:
    """Return the request templates to store in the manifest.

    A template that holds files or data tables can be large, so it is stored only while something depends on it.
    """
    templates = journal.request_templates()
    omitted = {name for name, template in templates.items() if template.files or template.data}
    omitted -= {
        last_run.request_template,
        *(last_run.kept_templates or ()),
        *(batch.request_template for batch in BatchStore(journal).open_batches()),
    }
    if omitted:
        omitted -= set(templates_in_output(journal))
    return {name: template for name, template in templates.items() if name not in omitted}


def relative_to_output(location: str, output: str) -> str:
    """Return a local file's path relative to the output's folder. Any other location is returned unchanged."""
    if is_remote(output) or not is_local_path(location):
        return location
    try:
        return os.path.relpath(location, Path(output).parent)
    except ValueError:  # The two are on different Windows drives.
        return location
