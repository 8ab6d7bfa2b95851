"""The Parquet output: its columns, and what it keeps so that it alone is enough to resume."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Struct

from bulkgen.errors import JobError
from bulkgen.facts.batch import BatchLine, SentBatch
from bulkgen.facts.filled import FilledCell
from bulkgen.facts.rules import REQUIRED
from bulkgen.inputs.parquet_pieces import read_pieces
from bulkgen.journal.memory import LastRun
from bulkgen.money.books import Books
from bulkgen.prompts.request import Recipe
from bulkgen.text import Json, shorten

FORMAT = 2
STATE = "bulkgen_state"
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
        *_texts(STATE),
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


# A row's fate in the private column is one of these, or why it is set aside. These words are stored.
DONE, KEPT, FAILED, SEND = "done", "kept", "failed", "send"


class KeptText(Struct, array_like=True, omit_defaults=True):
    """A text that a person's decision rests on, or that waits for one."""

    hash: str
    recipe: str
    # The line's column that holds it, unless `text` does.
    column: str = ""
    # As in the verdict on it.
    says: str = ""
    note: str = ""
    code: str = ""
    finish_reason: str | None = None
    is_edit: bool = False
    text: str | None = None
    # What the check has against it.
    problem: str = ""
    substituted: bool = False
    tool_calls: list[Json] | None = None
    is_held: bool = False
    # For an edit, a mark of the sheet's line that it came from.
    source: str | None = None


class KeptDecisions(Struct, array_like=True, omit_defaults=True):
    # Oldest first.
    texts: list[KeptText]
    # The request whose attempts the line reports, where that is not the row's own.
    billed_hash: str | None = None
    # As in `Decision`.
    has_veto: bool = False
    is_undone: bool = False


class RowState(Struct, array_like=True, omit_defaults=True, gc=False):
    """The private column. A stored format: add fields only at the end, with defaults."""

    fate: str
    hash: str | None = None
    recipe: str | None = None
    # None where the key is the id, and "" for a row that has none.
    key: str | None = None
    # What a standing failure was judged by.
    rules: str | None = None
    # The request that `content` answers, on a row that has no good answer of its own.
    content_hash: str | None = None
    content_recipe: str | None = None
    # `content` came from another model than was asked for.
    substituted: bool = False
    decisions: KeptDecisions | None = None
    # The product that `fill` has written this row's text for, and into which cells.
    filled: tuple[str, list[FilledCell]] | None = None
    # Its requests in open batches, each by its hash.
    batched: list[tuple[str, BatchLine]] | None = None


class Manifest(Struct):
    """The output's file metadata."""

    format: int
    publication: str
    # Both are relative to the output's folder.
    input: str
    journal: str
    has_ids: bool
    books: Books
    recipes: dict[str, Recipe]
    # Input column to output column.
    carried: dict[str, str]
    memory: LastRun
    # Those of OPTIONAL_COLUMNS that it has.
    optional: list[str] = []
    batches: list[SentBatch] = []
    # Lines of those whose rows have left, each with its row's key and its request's hash.
    unlisted_lines: list[tuple[str, str, BatchLine]] = []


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
        if msgspec.json.decode(stored)["format"] > FORMAT:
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


def free_names(names: Iterable[str], taken: Iterable[str], prefix: str) -> dict[str, str]:
    """A name for each that clashes with nothing. Names that were free keep theirs."""
    names, taken = list(names), set(taken)
    used, chosen = taken | set(names), {}
    for name in names:
        chosen[name] = name
        while name in taken and chosen[name] in used:
            chosen[name] = prefix + chosen[name]
        used.add(chosen[name])
    return chosen


def table_of(rows: Sequence[Sequence[Any]], schema: Any) -> Any:
    columns = zip(*rows, strict=True) if rows else [()] * len(schema)
    arrays = [pa.array(values, field.type) for values, field in zip(columns, schema, strict=True)]
    return pa.Table.from_arrays(arrays, schema=schema)


def write_parquet(path: Path, schema: Any, tables: Iterable[Any], last_metadata: dict[str, str] | None = None) -> None:
    few_values = ["status", "finish_reason", "error_code", "model", "model_requested", "billing_source", "provider"]
    options = {"use_dictionary": few_values, "write_statistics": ["id", "status", "changed_at"]}
    with pq.ParquetWriter(path, schema, compression="zstd", **options) as writer:
        group, size = [], 0
        for table in tables:
            group.append(table)
            if (size := size + table.nbytes) >= GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.concat_tables(group))
        if last_metadata:
            writer.add_key_value_metadata(last_metadata)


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
