"""`export`: write the output's rows or the ledger to a file.

Rows can also be written in two formats that other programs read: the results of OpenAI's Batch API, and conversations
to fine-tune on.
"""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from bulkgen.commands.support.rewrite import open_publishable_output
from bulkgen.commands.support.session import Session
from bulkgen.commands.support.time_range import TimeRange
from bulkgen.errors import JobError, RowError, option_name, suggest
from bulkgen.io.chunks import CountingIterable, chunk_by_count
from bulkgen.io.columns import find_column
from bulkgen.io.storage import get_storage, is_remote
from bulkgen.output.exports import EXPORT_SUFFIXES, Destination, write_export, write_jsonl
from bulkgen.output.parquet import LEDGER_SCHEMA, OUTPUT_COLUMNS, read_schema, read_tables, table_from_rows
from bulkgen.plan.prepare import input_folder
from bulkgen.prompts.images import ImageLoader
from bulkgen.prompts.request import replace_prompt
from bulkgen.records import STATE_COLUMN, Attempt, Json, conversation_purpose, digest
from bulkgen.runtime import RunContext
from bulkgen.state.ledger import attempts_for_run
from bulkgen.state.queries import index_current_requests
from bulkgen.text import format_count, load_json

STDOUT = "-"
STDOUT_DESCRIPTOR = 1
JSONL_FORMATS = ("openai-batch", "messages")
USAGE_FIELDS = ("prompt_tokens", "completion_tokens", "total_tokens")
# Arrow builds this list anew on each access, which is too slow to do for every row.
LEDGER_COLUMNS = LEDGER_SCHEMA.names
# These columns of the ledger are fields of `Attempt` with the same name.
ATTEMPT_FIELDS = (
    "run",
    "latency_ms",
    "http_status",
    "error_code",
    "request_id",
    "completion_id",
    "model",
    "model_requested",
    "billing_source",
    "usage_estimated",
    "cost_source",
    "batch_id",
    "endpoint",
    "pack_size",
)


class ExportOptions(NamedTuple):
    """Which rows and columns to export, and in what form."""

    statuses: Sequence[str]
    time_range: TimeRange
    # This is a list of names, or one text with commas between the names. If it is empty, all columns are exported.
    columns: str | Sequence[str]
    attempts: bool
    # This is one of `JSONL_FORMATS`, or None for the columns as they are.
    format: str | None
    raw: bool

    @property
    def needs_journal(self) -> bool:
        return self.attempts or self.format == "messages"


def validate_export(file: str, options: ExportOptions) -> None:
    """Raise JobError if the file's name and the options do not go together."""
    suffix = _suffix(file)
    if suffix not in EXPORT_SUFFIXES:
        raise JobError(
            f"Cannot tell what to write from the name {file}. Use a name that ends in one of "
            f"{', '.join(EXPORT_SUFFIXES)}."
        )
    if options.format and (suffix != ".jsonl" or options.attempts or options.columns):
        raise JobError(
            f"{option_name('format')} writes whole rows as JSONL. Name a .jsonl file or -, "
            f"and leave out {option_name('attempts')} and {option_name('columns')}."
        )
    if options.attempts and options.statuses:
        raise JobError(f"Attempts have no status. Leave out {option_name('status')}, or {option_name('attempts')}.")


def export(session: Session, file: str, options: ExportOptions) -> None:
    """Write the export to a file that has passed `validate_export`."""
    if file != STDOUT:
        session.files.validate_destination(file)
    if options.attempts:
        export_tables(session.context, file, options, LEDGER_SCHEMA, read_ledger(session), "started_at")
    elif session.manifest:
        with open_publishable_output(session) as path:
            if options.format:
                _export_formatted(session, file, options, read_tables(path))
            else:
                export_tables(session.context, file, options, read_schema(path), read_tables(path), "changed_at")
    else:
        raise session.missing_output_error()


def export_tables(
    context: RunContext, file: str, options: ExportOptions, schema: Any, tables: Iterable[Any], time_column: str
) -> None:
    """Write the rows and the columns that the options select. The time range applies to the tables' `time_column`."""
    names = _select_columns(options.columns, [name for name in schema.names if name != STATE_COLUMN])
    row_count = 0

    def selected_tables() -> Iterator[Any]:
        nonlocal row_count
        for table in _filter_tables(context, tables, options, time_column):
            row_count += table.num_rows
            yield table.select(names).replace_schema_metadata()

    with _open_destination(file) as destination:
        selected_schema = schema.empty_table().select(names).schema
        write_export(destination, _suffix(file), selected_schema, selected_tables(), raw=options.raw)
    _announce(context, file, row_count, "attempt" if options.attempts else "row")


def read_ledger(session: Session) -> Iterator[Any]:
    """Yield the ledger as a series of small tables, each of which has attempts of one run."""
    runs = session.journal.runs()
    if is_remote(session.files.output) and any(run.command == "restore" for run in runs):
        session.context.observer.warn(
            "The ledger may lack attempts, because a command ended without uploading its journal."
        )
    providers = {run.number: run.provider for run in runs}
    for run in runs:
        attempts = attempts_for_run(session.journal, run, live=session.is_running and run is runs[-1])
        for chunk in chunk_by_count(attempts):
            rows = [tuple(to_ledger_row(attempt, providers).values()) for attempt in chunk]
            yield table_from_rows(rows, LEDGER_SCHEMA)


def to_ledger_row(attempt: Attempt, providers: dict[int, str | None]) -> Json:
    """Return an attempt as a row of the ledger. `providers` gives the provider of each run, by number."""
    row = {name: getattr(attempt, name) for name in ATTEMPT_FIELDS} | structs.asdict(attempt.usage)
    row["id"] = attempt.row_id
    row["provider"] = attempt.provider or providers[attempt.run]
    row["purpose"] = attempt.purpose or conversation_purpose(attempt.conversation)
    row["started_at"] = datetime.fromtimestamp(attempt.started_at, UTC)
    return {name: row[name] for name in LEDGER_COLUMNS}


def _suffix(file: str) -> str:
    return ".jsonl" if file == STDOUT else Path(file).suffix.lower()


@contextmanager
def _open_destination(file: str) -> Iterator[Destination]:
    if file == STDOUT:
        # A reader such as `head` closes the pipe when it has read enough.
        with suppress(BrokenPipeError):
            yield STDOUT_DESCRIPTOR
    else:
        with get_storage(file).replace() as temporary_path:
            yield temporary_path


def _announce(context: RunContext, file: str, count: int, noun: str) -> None:
    if file != STDOUT:
        context.observer.info(f"Wrote {format_count(count, noun)} to {file}")


def _select_columns(requested: str | Sequence[str], available: list[str]) -> list[str]:
    if isinstance(requested, str):
        # A column's own name may contain a comma.
        requested = [requested] if requested in available else next(csv.reader([requested], skipinitialspace=True))
    selected = []
    for name in filter(None, map(str.strip, requested)):
        column = find_column(name, available)
        if column is None:
            raise JobError(f'There is no column "{name}". {suggest(name, available)}')
        selected.append(column)
    return list(dict.fromkeys(selected)) or available


def _filter_tables(
    context: RunContext, tables: Iterable[Any], options: ExportOptions, time_column: str
) -> Iterator[Any]:
    for table in tables:
        context.interrupts.raise_if_interrupted()
        yield _filter_rows(table, options, time_column)


def _filter_rows(table: Any, options: ExportOptions, time_column: str) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    if options.statuses:
        table = table.filter(pc.is_in(table["status"], pa.array(options.statuses)))
    if options.time_range.since:
        table = table.filter(pc.greater_equal(table[time_column], options.time_range.since))
    if options.time_range.until:
        table = table.filter(pc.less(table[time_column], options.time_range.until))
    return table


def _export_formatted(session: Session, file: str, options: ExportOptions, tables: Iterable[Any]) -> None:
    """Write the selected rows in one of `JSONL_FORMATS`."""
    optional_columns = session.manifest.optional_columns if session.manifest else []
    columns = [name for name in (*OUTPUT_COLUMNS.names, *optional_columns) if name != STATE_COLUMN]
    selected = _filter_tables(session.context, tables, options, "changed_at")
    rows = (row for table in selected for row in table.select(columns).to_pylist())
    lines = CountingIterable(
        _to_conversations(rows, session) if options.format == "messages" else _to_batch_results(rows)
    )
    with _open_destination(file) as destination:
        write_jsonl(destination, lines)
    _announce(session.context, file, lines.count, "row")


def _to_batch_results(rows: Iterable[Json]) -> Iterator[Json]:
    """Yield a result line of OpenAI's Batch API for each row that is ok or failed."""
    for row in rows:
        if row["status"] not in ("ok", "failed"):
            continue
        result = {"id": f"batch_req_{digest(row['id'])}", "custom_id": row["id"], "response": None, "error": None}
        error = {"code": row["error_code"], "message": row["error_message"]}
        if row["status"] == "ok":
            result["response"] = {"status_code": 200, "request_id": row["request_id"], "body": _to_completion(row)}
        elif (row["http_status"] or 0) >= 400:
            body = {"error": error}
            result["response"] = {"status_code": row["http_status"], "request_id": row["request_id"], "body": body}
        else:
            result["error"] = error
        yield result


def _to_completion(row: Json) -> Json:
    choice = {
        "index": 0,
        "message": _to_message(row),
        "finish_reason": row["finish_reason"] or "stop",
        "logprobs": None,
    }
    if logprobs := row.get("token_logprobs"):
        choice["logprobs"] = {"content": load_json(logprobs)}
    return {
        "id": row["completion_id"] or "",
        "object": "chat.completion",
        "created": int(row["changed_at"].timestamp()) if row["changed_at"] else 0,
        "model": row["model"] or row["model_requested"] or "",
        "choices": [choice],
        "usage": None if row["total_tokens"] is None else {name: row[name] or 0 for name in USAGE_FIELDS},
    }


def _to_message(row: Json) -> Json:
    message = {"role": "assistant", "content": row["content"]}
    if row["tool_calls"]:
        message["tool_calls"] = load_json(row["tool_calls"])
    return message


def _to_conversations(rows: Iterable[Json], session: Session) -> Iterator[Json]:
    """Yield the request and the answer of each row that is ok and not stale. The requests come from the journal."""
    if session.journal.state().has_unwritten_rows and session.manifest and session.manifest.format > 1:
        raise JobError(
            "A run is in progress or was cut off, so the stored requests may not match the output. Run the job to "
            "its end, and export again."
        )
    images = ImageLoader(input_folder(session.files.input))
    find_request = index_current_requests(session.journal)
    for row in rows:
        if row["status"] != "ok" or row["stale"]:
            continue
        request, other_prompt = find_request(row["id"])
        if request is None:
            raise JobError(
                f"The request of row {row['id']} was lost with an earlier journal. Run the job to restore it, "
                "which costs nothing."
            )
        request = replace_prompt(request, other_prompt)
        try:
            conversation: Json = {"messages": [*images.inline_files(request.messages), _to_message(row)]}
        except RowError as error:
            raise JobError(f"Row {row['id']}: {error}.") from None
        if row["tool_calls"] and "tools" in request.params:
            conversation["tools"] = request.params["tools"]
        yield conversation
