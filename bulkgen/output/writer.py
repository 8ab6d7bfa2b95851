"""Replaces the output with a new edition, and tells the journal that it is out."""

import os
import shutil
import time
import uuid
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq

from bulkgen.errors import RunError
from bulkgen.io.sources import is_rereadable
from bulkgen.io.storage import Storage, file_digest, is_remote, storage_for
from bulkgen.output.checksum import BLANK_CHECKSUM, verified_checksum, write_checksum
from bulkgen.output.parquet import write_parquet
from bulkgen.output.tables import Columns, OutputSpec, PreviousOutput, Tables
from bulkgen.records import OUTPUT_FORMAT, LastRun, Manifest, RequestTemplate, UsageTotals
from bulkgen.runtime import CancelCheck
from bulkgen.state.batches import BatchStore
from bulkgen.state.database import open_again
from bulkgen.state.journal import Journal
from bulkgen.state.ledger import total_usage_of_runs
from bulkgen.state.output_rows import Lines
from bulkgen.state.queries import request_templates_shown
from bulkgen.text import encode_json


def write_output(spec: OutputSpec, place: Storage, last: Path, check_cancelled: CancelCheck, *, is_final: bool) -> None:
    """`last` is a local copy of the output that this replaces.

    It has its own connection, so that it may run on a thread while rows are being sent. Then it is not final, and
    no row counts as settled by it.
    """
    places = spec.places
    with open_again(Path(places.journal)) as journal:
        publication, lines, now = uuid.uuid4().hex, Lines(journal), time.time()
        try:
            with place.replacing(check_cancelled) as draft:
                with journal.snapshot():
                    totals, batches = total_usage_of_runs(journal), BatchStore(journal).all()
                    _write(draft, spec, journal, lines, last, _Imprint(publication, totals, now))
                written = write_checksum(draft)
                with journal.update_state() as job_state:
                    job_state.publications.unconfirmed[publication] = totals
        except OSError as error:
            advice = "The answers are safe in the journal: mend that, and run again."
            raise RunError(f"Cannot write {places.output}: {error.strerror or error}. {advice}") from error
        with journal.update_state() as job_state:
            lines.apply(spec.run, now, may_settle=is_final)
            job_state.publications.confirm(publication, totals, written)
            job_state.publications.batches = [batch.token for batch in batches]
            job_state.is_amended = False
            if is_final and spec.run:
                job_state.has_unpublished_rows = False


class _Imprint(NamedTuple):
    publication: str
    totals: UsageTotals
    at: float


def _write(draft: Path, spec: OutputSpec, journal: Journal, lines: Lines, last: Path, imprint: _Imprint) -> None:
    places, job_state, columns = spec.places, journal.state(), Columns(spec)
    manifest = Manifest(
        format=OUTPUT_FORMAT,
        publication=imprint.publication,
        input=_relative(places.input, places.output),
        journal=_relative(places.journal, places.output),
        has_ids=spec.has_ids,
        totals=imprint.totals,
        request_templates=_recipes_to_carry(journal, job_state.last_run),
        carried=columns.carried,
        last_run=job_state.last_run,
        optional=spec.optional,
        batches=BatchStore(journal).all(),
        unlisted_lines=list(BatchStore(journal).lines_of_unlisted()),
    )
    with ExitStack() as stack:
        previous = None
        if lines.has_clean_rows() and job_state.publications.wrote(verified_checksum(last)):
            reader = stack.enter_context(pq.ParquetFile(last, pre_buffer=False))
            if reader.schema_arrow.names[: len(columns.answers) - 1] == columns.answers.names[:-1]:
                previous = PreviousOutput(reader, columns.answers.names)
        tables = Tables(spec, columns, journal, lines, imprint.at).read(previous)
        write_parquet(draft, columns.whole.with_metadata({"bulkgen": encode_json(manifest)}), tables, BLANK_CHECKSUM)


def _recipes_to_carry(journal: Journal, last_run: LastRun) -> dict[str, RequestTemplate]:
    """Those that hold files can be large, so they travel only while something rests on them."""
    request_templates = journal.request_templates()
    idle = {
        name for name, request_template in request_templates.items() if request_template.files or request_template.data
    }
    idle -= {
        last_run.request_template,
        *(last_run.kept or ()),
        *(batch.request_template for batch in BatchStore(journal).open()),
    }
    if idle:
        idle -= set(request_templates_shown(journal))
    return {name: request_template for name, request_template in request_templates.items() if name not in idle}


def _relative(name: str, output_name: str) -> str:
    if is_remote(name) or is_remote(output_name) or not is_rereadable(name):
        return name
    try:
        return os.path.relpath(name, Path(output_name).parent)
    except ValueError:  # on another drive
        return name


def keep_aside(last: Path, output: str) -> str:
    """Copy an output that someone has changed to a name of its own, which is returned."""
    stem = f"{output.removesuffix('.parquet')}.changed-{datetime.now(UTC):%Y%m%d-%H%M%S}"
    name = f"{stem}-{(file_digest(last) or '')[:4]}.parquet"
    with storage_for(name).replacing() as draft:
        shutil.copyfile(last, draft)
    return name
