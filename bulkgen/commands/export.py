"""Exports the output's rows, or the ledger."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from bulkgen.commands.export_formats import batch_results, conversations
from bulkgen.commands.period import Period
from bulkgen.commands.session import Session, reading
from bulkgen.errors import JobError, suggest
from bulkgen.io.chunks import Counted, batched
from bulkgen.io.columns import find_column
from bulkgen.io.storage import is_remote, storage_for
from bulkgen.output.exports import SUFFIXES, Destination, write_export, write_jsonl
from bulkgen.output.parquet import COLUMNS, LEDGER, read_schema, read_tables, table_of
from bulkgen.records import STATE_COLUMN, Attempt, Json
from bulkgen.runtime import Observer
from bulkgen.state.ledger import attempts_of

COPIED = ("run", "latency_ms", "http_status", "error_code", "request_id", "completion_id", "model", "model_requested")
STDOUT, STDOUT_DESCRIPTOR = "-", 1


class Selection(NamedTuple):
    statuses: tuple[str, ...] = ()
    since: str | None = None
    columns: str | None = None
    attempts: bool = False
    raw: bool = False
    until: str | None = None
    # openai-batch or messages, in place of the columns.
    shape: str | None = None


def export(where: str, file: str, selection: Selection, observer: Observer) -> int:
    """Returns the number of rows written."""
    if (suffix := ".jsonl" if file == STDOUT else Path(file).suffix.lower()) not in SUFFIXES:
        raise JobError(f"Cannot tell what to write from the name {file}. End it in {', '.join(SUFFIXES)}.")
    if selection.shape and (suffix != ".jsonl" or selection.attempts or selection.columns):
        raise JobError(
            "--format writes whole rows as JSONL. Name a .jsonl file or -, and leave out --attempts and --columns."
        )
    if selection.attempts and selection.statuses:
        raise JobError("Attempts have no status. Leave out --status, or --attempts.")
    period = Period.of(selection.since, selection.until, datetime.now(UTC))
    with reading(where, observer, history=selection.attempts or selection.shape == "messages") as session:
        if file != STDOUT:
            session.files.require_other(file)
        if selection.attempts:
            schema, tables, moment = LEDGER, _ledger(session), "started_at"
            if is_remote(session.files.output) and any(run.command == "restore" for run in session.journal.runs()):
                observer.warn(
                    "The ledger lacks the attempts that were made with another journal, as in other containers."
                )
        elif session.manifest:
            schema, tables, moment = (
                read_schema(session.output_path),
                read_tables(session.output_path),
                "changed_at",
            )
        else:
            raise JobError(f"There is no output at {session.files.output} yet. It is written when a run ends or stops.")
        names = _chosen(selection.columns, [name for name in schema.names if name != STATE_COLUMN])
        written = 0

        def narrowed() -> Iterator[Any]:
            nonlocal written
            for table in _filtered(tables, selection.statuses, moment, period):
                written += table.num_rows
                yield table.select(names).replace_schema_metadata()

        with _destination(file) as draft:
            if selection.shape:
                return _write_shaped(draft, narrowed(), selection.shape, session)
            write_export(draft, suffix, schema.empty_table().select(names).schema, narrowed(), raw=selection.raw)
        return written


@contextmanager
def _destination(file: str) -> Iterator[Destination]:
    if file != STDOUT:
        with storage_for(file).replacing() as draft:
            yield draft
        return
    with suppress(BrokenPipeError):  # the reader has had enough
        yield STDOUT_DESCRIPTOR


def _write_shaped(draft: Destination, tables: Iterable[Any], shape: str, session: Session) -> int:
    own = [*COLUMNS.names, *(session.manifest.optional if session.manifest else ())]
    lines = (
        line for table in tables for line in table.select([name for name in own if name != STATE_COLUMN]).to_pylist()
    )
    shaped = Counted(conversations(lines, session) if shape == "messages" else batch_results(lines))
    write_jsonl(draft, shaped)
    return shaped.count


def _chosen(wanted: str | None, names: list[str]) -> list[str]:
    chosen = []
    typed_names = [wanted] if wanted and wanted in names else next(csv.reader([wanted or ""], skipinitialspace=True))
    for name in filter(None, map(str.strip, typed_names)):
        if (found := find_column(name, names)) is None:
            raise JobError(f'There is no column "{name}". {suggest(name, names)}')
        chosen.append(found)
    return list(dict.fromkeys(chosen)) or names


def _filtered(tables: Iterable[Any], statuses: tuple[str, ...], moment: str, period: Period) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.compute as pc

    for table in tables:
        if statuses:
            table = table.filter(pc.is_in(table["status"], pa.array(statuses)))
        if period.since:
            table = table.filter(pc.greater_equal(table[moment], period.since))
        yield table.filter(pc.less(table[moment], period.until)) if period.until else table


def ledger_line(attempt: Attempt, providers: dict[int, str | None]) -> Json:
    line = {
        name: getattr(attempt, name)
        for name in (*COPIED, "billing_source", "usage_estimated", "cost_source", "batch_id", "endpoint")
    }
    line |= structs.asdict(attempt.usage)
    line |= {"id": attempt.row_id, "provider": attempt.provider or providers[attempt.run]}
    line["started_at"] = datetime.fromtimestamp(attempt.started_at, UTC)
    return {name: line[name] for name in LEDGER_NAMES}


LEDGER_NAMES = LEDGER.names


def _ledger(session: Session) -> Iterator[Any]:
    runs = session.journal.runs()
    providers = {run.number: run.provider for run in runs}
    attempts = (
        each for run in runs for each in attempts_of(session.journal, run, live=session.running and run is runs[-1])
    )
    for batch in batched(attempts):
        yield table_of([tuple(ledger_line(attempt, providers).values()) for attempt in batch], LEDGER)
