"""Defines the columns of the Parquet output and the ledger, and reads and writes Parquet files."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from bulkgen.errors import JobError
from bulkgen.io.arrow import python_rows
from bulkgen.io.parquet_reader import read_record_batches
from bulkgen.records import (
    OUTPUT_FORMAT,
    REVIEW_FLAGGED,
    REVIEW_REQUIRED,
    STATE_COLUMN,
    JoinedManifest,
    Json,
    Manifest,
)
from bulkgen.text import shorten

ROW_GROUP_BYTES = 8 << 20
TIMESTAMP = pa.timestamp("us", "UTC")
TOKEN_COLUMNS = ("prompt_tokens", "completion_tokens", "total_tokens", "cached_tokens", "reasoning_tokens")
# These have few distinct values, so they are dictionary-encoded.
DICTIONARY_COLUMNS = ["status", "finish_reason", "error_code", "model", "model_requested", "billing_source", "provider"]
STATISTICS_COLUMNS = ["id", "status", "changed_at"]


def _string_fields(*names: str) -> list[tuple[str, Any]]:
    return [(name, pa.string()) for name in names]


# Every output has these columns.
OUTPUT_COLUMNS = pa.schema(
    [
        *_string_fields("id", "status", "content"),
        ("stale", pa.bool_()),
        *_string_fields("finish_reason", "reasoning", "tool_calls", "error_code", "error_message"),
        ("http_status", pa.int32()),
        *_string_fields("model", "model_requested", "request_id", "completion_id", "billing_source"),
        *((name, pa.int64()) for name in TOKEN_COLUMNS),
        ("cost_usd", pa.float64()),
        ("usage_estimated", pa.bool_()),
        ("attempts", pa.int32()),
        ("latency_ms", pa.int64()),
        ("changed_at", TIMESTAMP),
        (STATE_COLUMN, pa.string()),
    ]
)
# An output has one of these only if its job uses the feature that fills it.
OPTIONAL_COLUMNS = pa.schema(
    _string_fields("shared_with", "draft", "review", "review_note", "endpoint", "token_logprobs", "judge_reason")
)
# A joined output starts with these columns. Its steps, the names of `[each]` and the input's columns follow.
JOINED_COLUMNS = pa.schema(
    [
        *_string_fields("id", "status"),
        ("stale", pa.bool_()),
        *_string_fields("error_step", "error_code", "error_message"),
        ("cost_usd", pa.float64()),
    ]
)
JOINED_METADATA_KEY = "bulkgen_steps"
# The exported ledger has these columns, and one row for each attempt.
LEDGER_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("run", pa.int64()),
        ("started_at", TIMESTAMP),
        ("latency_ms", pa.int64()),
        ("http_status", pa.int32()),
        *_string_fields("error_code", "request_id", "completion_id"),
        *_string_fields("provider", "model", "model_requested", "billing_source"),
        *((name, pa.int64()) for name in TOKEN_COLUMNS),
        ("usage_estimated", pa.bool_()),
        ("cost_usd", pa.float64()),
        *_string_fields("cost_source", "batch_id"),
        ("cache_write_tokens", pa.int64()),
        *_string_fields("endpoint", "purpose"),
        ("pack_size", pa.int32()),
    ]
)


def select_optional_columns(
    review: str | None, *, dedupe: bool, has_endpoints: bool, has_logprobs: bool, has_judge: bool
) -> list[str]:
    """Return the names of the optional columns that a job with these features needs."""
    is_needed = {
        "shared_with": dedupe,
        "draft": review in (REVIEW_FLAGGED, REVIEW_REQUIRED),
        "review": bool(review),
        "review_note": bool(review),
        "endpoint": has_endpoints,
        "token_logprobs": has_logprobs,
        "judge_reason": has_judge,
    }
    return [name for name in is_needed if is_needed[name]]


def table_from_rows(rows: Sequence[Sequence[Any]], schema: Any) -> Any:
    """Build an Arrow table from rows whose values are in the order of the schema."""
    columns = zip(*rows, strict=True) if rows else [()] * len(schema)
    arrays = [pa.array(values, field.type) for values, field in zip(columns, schema, strict=True)]
    return pa.Table.from_arrays(arrays, schema=schema)


def write_parquet(path: Path, schema: Any, tables: Iterable[Any], extra_metadata: dict[str, str] | None = None) -> None:
    """Write the tables to one file. `extra_metadata` goes into the file's footer, but not into its Arrow schema."""
    # A categorical column keeps the order of its categories only if its dictionary is stored.
    dictionary_columns = DICTIONARY_COLUMNS + [field.name for field in schema if pa.types.is_dictionary(field.type)]
    options = {"compression": "zstd", "use_dictionary": dictionary_columns, "write_statistics": STATISTICS_COLUMNS}
    with pq.ParquetWriter(path, schema, **options) as writer, ThreadPoolExecutor(1) as executor:
        pending_write = None
        # Each row group is assembled while the one before it is compressed on the other thread.
        for row_group in _make_row_groups(tables):
            if pending_write:
                pending_write.result()
            pending_write = executor.submit(writer.write_table, row_group)
        if pending_write:
            pending_write.result()
        if extra_metadata:
            writer.add_key_value_metadata(extra_metadata)


def read_manifest(path: Path) -> Manifest | None:
    """Return an output's manifest, or None if bulkgen did not write the file or it is too damaged to recognise."""
    try:
        schema = pq.read_schema(path)
    except (pa.ArrowException, OSError, UnicodeError):
        return None
    encoded = (schema.metadata or {}).get(b"bulkgen")
    # Tools that edit a Parquet file often keep its metadata, so the columns are checked too.
    if encoded is None or not set(OUTPUT_COLUMNS.names) <= set(schema.names):
        return None
    with suppress(msgspec.DecodeError, UnicodeError, KeyError):
        if msgspec.json.decode(encoded)["format"] > OUTPUT_FORMAT:
            raise JobError(f"{path} was written by a newer bulkgen. Upgrade bulkgen to use it.")
        return msgspec.json.decode(encoded, type=Manifest)
    return None


def read_joined_manifest(file: Path | bytes) -> JoinedManifest | None:
    """Return the manifest of a joined output, given the file or its footer. Return None for any other file."""
    try:
        metadata = pq.read_metadata(pa.BufferReader(file) if isinstance(file, bytes) else file).metadata
        encoded = (metadata or {}).get(JOINED_METADATA_KEY.encode())
    except (pa.ArrowException, OSError, UnicodeError):
        return None
    with suppress(msgspec.DecodeError, UnicodeError, KeyError):
        if encoded and msgspec.json.decode(encoded)["format"] > OUTPUT_FORMAT:
            raise JobError("The joined output was written by a newer bulkgen. Upgrade bulkgen to use it.")
        return msgspec.json.decode(encoded or b"", type=JoinedManifest)
    return None


def looks_like_output(path: Path, columns: Iterable[str] = ("id", "status", "content")) -> bool:
    """Return whether a file with no manifest may be an output with these columns that was rewritten or damaged."""
    try:
        return set(columns) <= set(pq.read_schema(path).names)
    except (pa.ArrowException, OSError, UnicodeError):
        with suppress(OSError), path.open("rb") as file:
            return file.read(4) in (b"PAR1", bytes(4), b"")
    return False


def read_schema(path: Path) -> Any:
    """Return the file's Arrow schema, without its metadata."""
    return pq.read_schema(path).remove_metadata()


def read_tables(path: Path, columns: Sequence[str] | None = None) -> Iterator[Any]:
    """Yield an output's rows as a series of small tables. Raise JobError if the file is damaged."""
    try:
        for chunk in read_record_batches(path, columns):
            yield pa.Table.from_batches([chunk])
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise JobError(
            f"{path} is damaged ({shorten(str(error), 100)}). If you have its journal, a run writes it again. "
            "Otherwise put the original back, or move it away to start afresh."
        ) from None


class InputColumnsReader:
    """Reads the input's columns back from an output, for commands that work without the input file."""

    def __init__(self, output: Path, manifest: Manifest) -> None:
        self._output = output
        # This maps the name of each input column to its name in the output.
        self._output_names = manifest.input_columns

    @property
    def schema(self) -> Any:
        """The input's columns, under the names that they have in the input."""
        output_schema = read_schema(self._output)
        return pa.schema(
            [output_schema.field(output_name).with_name(name) for name, output_name in self._output_names.items()]
        )

    def tables(self) -> Iterator[Any]:
        """Yield the input's columns as a series of small tables."""
        input_names = list(self._output_names)
        output_names = list(self._output_names.values())
        # Reading `id` too gives each table the right number of rows, even if there are no input columns.
        for table in read_tables(self._output, ["id", *output_names]):
            selected = table.select(output_names)
            yield selected.rename_columns(input_names) if input_names else selected

    def rows(self, names: Iterable[str]) -> Iterator[tuple[str, Json]]:
        """Yield each row's id and its values in the named input columns. Unknown names are ignored."""
        selected = {name: self._output_names[name] for name in names if name in self._output_names}
        columns = ["id", *selected.values()]
        for table in read_tables(self._output, columns):
            for row_id, *cells in python_rows(table.select(columns)):
                yield row_id, dict(zip(selected, cells, strict=True))


def _make_row_groups(tables: Iterable[Any]) -> Iterator[Any]:
    """Concatenate consecutive tables until they are large enough for a row group."""
    pending = []
    pending_bytes = 0
    for table in tables:
        pending.append(table)
        pending_bytes += table.nbytes
        if pending_bytes >= ROW_GROUP_BYTES:
            yield pa.concat_tables(pending)
            pending = []
            pending_bytes = 0
    if pending:
        yield pa.concat_tables(pending)
