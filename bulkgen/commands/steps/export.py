"""`export` for a job with steps: write the joined rows, one step's rows, or one ledger for all steps."""

import heapq
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from bulkgen.commands.export import STDOUT, ExportOptions, export, export_tables, read_ledger
from bulkgen.commands.steps.support.joined import open_joined_rows
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.config.steps import name_step_in_errors
from bulkgen.errors import JobError, option_name
from bulkgen.io.columns import make_unique_names
from bulkgen.output.parquet import LEDGER_SCHEMA

STEP_FIELD = pa.field("step", pa.string())
STEP_LEDGER_SCHEMA = LEDGER_SCHEMA.insert(1, STEP_FIELD)


def export_steps(sessions: StepSessions, file: str, options: ExportOptions) -> None:
    """Write the export to a file that has passed `validate_export`."""
    if file != STDOUT:
        sessions.validate_destination(file)
    if options.attempts:
        export_tables(sessions.context, file, options, STEP_LEDGER_SCHEMA, _read_ledgers(sessions), "started_at")
    elif sessions.selected_step or options.format:
        _export_one_step(sessions, file, options)
    elif not any(session.output_path.exists() for session in sessions.steps.values()):
        raise JobError(f"No step of {sessions.files.output} has an output yet. It is written when a step ends.")
    else:
        with open_joined_rows(sessions) as rows:
            time_column = make_unique_names(["changed_at"], rows.schema.names, "_")["changed_at"]
            tables = (chunk.table.append_column(time_column, chunk.changed_at) for chunk in rows.chunks())
            export_tables(sessions.context, file, options, rows.schema, tables, time_column)


def _export_one_step(sessions: StepSessions, file: str, options: ExportOptions) -> None:
    (name, session), *others = sessions.selected.items()
    if others:
        raise JobError(
            f"{option_name('format')} writes the answers of one step. Name it, as in {option_name('step', name)}."
        )
    with name_step_in_errors(name):
        export(session, file, options)


def _read_ledgers(sessions: StepSessions) -> Iterator[Any]:
    """Yield the attempts in the order in which they were sent, which is by run and then by step."""
    ledgers = [_add_step_column(name, read_ledger(session)) for name, session in sessions.selected.items()]
    return heapq.merge(*ledgers, key=lambda table: table["run"][0].as_py())


def _add_step_column(name: str, tables: Iterator[Any]) -> Iterator[Any]:
    for table in tables:
        yield table.add_column(1, STEP_FIELD, pa.array([name] * table.num_rows, pa.string()))
