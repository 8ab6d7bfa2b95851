"""The Parquet output: its columns, and reading and writing it."""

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
from bulkgen.io.parquet_pieces import read_pieces
from bulkgen.records import OUTPUT_FORMAT, REQUIRED, STATE_COLUMN, Json, Manifest, decode_state
from bulkgen.text import shorten

GROUP_BYTES = 8 << 20
MOMENT = pa.timestamp("us", "UTC")
TOKEN_COLUMNS = ("prompt_tokens", "completion_tokens", "total_tokens", "cached_tokens", "reasoning_tokens")


def _texts(*names: str) -> list[tuple[str, Any]]:
    return [(name, pa.string()) for name in names]


COLUMNS = pa.schema(
    [
        *_texts("id", "status", "content"),
        ("stale", pa.bool_()),
        *_texts("finish_reason", "reasoning", "tool_calls", "error_code", "error_message"),
        ("http_status", pa.int32()),
        *_texts("model", "model_requested", "request_id", "completion_id", "billing_source"),
        *((name, pa.int64()) for name in TOKEN_COLUMNS),
        ("cost_usd", pa.float64()),
        ("usage_estimated", pa.bool_()),
        ("attempts", pa.int32()),
        ("latency_ms", pa.int64()),
        ("changed_at", MOMENT),
        *_texts(STATE_COLUMN),
    ]
)
# These exist only in jobs that use what they are for.
OPTIONAL_COLUMNS = pa.schema(_texts("shared_with", "draft", "review", "review_note", "endpoint", "token_logprobs"))
LEDGER = pa.schema(
    [
        *_texts("id"),
        ("run", pa.int64()),
        ("started_at", MOMENT),
        ("latency_ms", pa.int64()),
        ("http_status", pa.int32()),
        *_texts("error_code", "request_id", "completion_id", "provider", "model", "model_requested", "billing_source"),
        *((name, pa.int64()) for name in TOKEN_COLUMNS),
        ("usage_estimated", pa.bool_()),
        ("cost_usd", pa.float64()),
        *_texts("cost_source", "batch_id"),
        ("cache_write_tokens", pa.int64()),
        *_texts("endpoint"),
    ]
)


def optional_columns(review: str | None, *, dedupe: bool, has_endpoints: bool, has_logprobs: bool) -> list[str]:
    wanted = {
        "shared_with": dedupe,
        "draft": review == REQUIRED,
        "review": review,
        "review_note": review,
        "endpoint": has_endpoints,
        "token_logprobs": has_logprobs,
    }
    return [name for name, is_wanted in wanted.items() if is_wanted]


def read_manifest(path: Path) -> Manifest | None:
    """None for anything that bulkgen did not write, or that is damaged past telling."""
    try:
        schema = pq.read_schema(path)
    except (pa.ArrowException, OSError, UnicodeError):
        return None
    # Tools that edit a Parquet file often keep its metadata, so the columns count too.
    if (stored := (schema.metadata or {}).get(b"bulkgen")) is None or not set(COLUMNS.names) <= set(schema.names):
        return None
    with suppress(msgspec.DecodeError, UnicodeError, KeyError):
        if msgspec.json.decode(stored)["format"] > OUTPUT_FORMAT:
            raise JobError(f"{path} was written by a newer bulkgen. Upgrade bulkgen to use it.")
        return msgspec.json.decode(stored, type=Manifest)
    return None


def was_an_output(path: Path) -> bool:
    """Of a file with no manifest: whether it may be one of ours that was rewritten, cut short or damaged."""
    try:
        return {"id", "status", "content"} <= set(pq.read_schema(path).names)
    except (pa.ArrowException, OSError, UnicodeError):
        with suppress(OSError), path.open("rb") as file:
            return file.read(4) in (b"PAR1", bytes(4), b"")
    return False


def table_of(rows: Sequence[Sequence[Any]], schema: Any) -> Any:
    columns = zip(*rows, strict=True) if rows else [()] * len(schema)
    arrays = [pa.array(values, field.type) for values, field in zip(columns, schema, strict=True)]
    return pa.Table.from_arrays(arrays, schema=schema)


def write_parquet(path: Path, schema: Any, tables: Iterable[Any], last_metadata: dict[str, str] | None = None) -> None:
    few_values = ["status", "finish_reason", "error_code", "model", "model_requested", "billing_source", "provider"]
    options = {"use_dictionary": few_values, "write_statistics": ["id", "status", "changed_at"]}
    with pq.ParquetWriter(path, schema, compression="zstd", **options) as writer, ThreadPoolExecutor(1) as thread:
        writing = None
        for group in _row_groups(tables):  # each is put together while the one before it is compressed
            if writing:
                writing.result()
            writing = thread.submit(writer.write_table, group)
        if writing:
            writing.result()
        if last_metadata:
            writer.add_key_value_metadata(last_metadata)


def _row_groups(tables: Iterable[Any]) -> Iterator[Any]:
    group, size = [], 0
    for table in tables:
        group.append(table)
        if (size := size + table.nbytes) >= GROUP_BYTES:
            yield pa.concat_tables(group)
            group, size = [], 0
    if group:
        yield pa.concat_tables(group)


def read_tables(path: Path, columns: Sequence[str] | None = None) -> Iterator[Any]:
    try:
        for piece in read_pieces(path, columns):
            yield pa.Table.from_batches([piece])
    except (pa.ArrowException, OSError, UnicodeError) as error:
        advice = (
            "With its journal, a run writes it anew. Without, put the original back, or move it away to start afresh."
        )
        raise JobError(f"{path} is damaged ({shorten(str(error), 100)}). {advice}") from None


def read_schema(path: Path) -> Any:
    return pq.read_schema(path).remove_metadata()


def read_listing(path: Path) -> Iterator[tuple[str, str]]:
    """Each line's id, and the hash of its request."""
    for table in read_tables(path, ["id", STATE_COLUMN]):
        states = map(decode_state, table[STATE_COLUMN].to_pylist())
        yield from zip(table["id"].to_pylist(), (state.hash or "" for state in states), strict=True)


# The input's columns as the last output carries them, for commands that work without the input.


class CarriedByOutput:
    def __init__(self, output: Path, manifest: Manifest) -> None:
        self._output, self._names = output, manifest.carried

    @property
    def schema(self) -> Any:
        stored = read_schema(self._output)
        return pa.schema([stored.field(own).with_name(name) for name, own in self._names.items()])

    def tables(self) -> Iterator[Any]:
        # With `id`, so that rows are counted even where nothing is carried.
        for table in read_tables(self._output, ["id", *self._names.values()]):
            yield (
                table.select(list(self._names.values())).rename_columns(list(self._names))
                if self._names
                else table.select([])
            )

    def rows(self, names: Iterable[str]) -> Iterator[tuple[str, Json]]:
        """Each line's id, with those of its input's cells."""
        wanted = {name: self._names[name] for name in names if name in self._names}
        for table in read_tables(self._output, ["id", *wanted.values()]):
            for row_id, *cells in python_rows(table.select(["id", *wanted.values()])):
                yield row_id, dict(zip(wanted, cells, strict=True))
