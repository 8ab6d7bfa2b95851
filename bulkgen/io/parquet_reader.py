"""Reading of a Parquet file in record batches that are still small after they are decoded.

The stored size of a row group is a poor guide to its size in memory, because a long text that is stored once in a
dictionary may appear in every row. So the longest such text is looked up first, and limits how many rows are read
at a time. In this module, a column chunk is Parquet's term for one column of one row group.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from bulkgen.io.chunks import CHUNK_BYTES, CHUNK_ROWS, is_chunk_full

# One read may take this much memory if every row holds the longest text.
MAX_READ_BYTES = 8 << 20
BUFFER_BYTES = 1 << 20
PROBE_ROWS = 16
# This encoding stores only how each text differs from the previous one, so it has no dictionary to look at.
DELTA_ENCODING = "DELTA_BYTE_ARRAY"
TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def read_record_batches(file: Path, columns: Sequence[str] | None = None) -> Iterator[Any]:
    """Yield the rows of the file as Arrow record batches of about a chunk's size."""
    with pq.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False) as reader:
        for group_index in range(reader.num_row_groups):
            row_group = reader.metadata.row_group(group_index)
            rows_by_stored_size = CHUNK_BYTES * row_group.num_rows // max(1, row_group.total_byte_size)
            rows_per_chunk = min(CHUNK_ROWS, max(1, rows_by_stored_size))
            max_row_bytes = _max_repeated_bytes_per_row(file, reader.metadata, group_index, columns)
            rows_per_read = min(rows_per_chunk, max(1, MAX_READ_BYTES // max(1, max_row_bytes)))
            record_batches = reader.iter_batches(
                rows_per_read, row_groups=[group_index], columns=columns, use_threads=False
            )
            if rows_per_read == rows_per_chunk:
                yield from record_batches
            else:
                yield from _coalesce(record_batches)


def _max_repeated_bytes_per_row(file: Path, metadata: Any, group_index: int, columns: Sequence[str] | None) -> int:
    """Return the most that repeated texts may add to one row of the row group."""
    row_group = metadata.row_group(group_index)
    # A column chunk is read if it is one of the columns, or is nested in one. Every path starts with "".
    prefixes = "" if columns is None else tuple(f"{name}." for name in columns)
    size = 0
    for column_chunk in map(row_group.column, range(row_group.num_columns)):
        if f"{column_chunk.path_in_schema}.".startswith(prefixes) and _may_expand(column_chunk):
            max_length = _probe_max_length(file, metadata, group_index, column_chunk)
            size += max_length * column_chunk.num_values // max(1, row_group.num_rows)
    return size


def _may_expand(column_chunk: Any) -> bool:
    """Return whether the column chunk holds texts that could be much larger in memory than they are on disk."""
    may_repeat = column_chunk.has_dictionary_page or any(
        "DICTIONARY" in encoding or encoding == DELTA_ENCODING for encoding in column_chunk.encodings
    )
    # No text is longer than its column chunk, and a column chunk that holds only nulls is tiny.
    is_large = column_chunk.total_uncompressed_size * CHUNK_ROWS > CHUNK_BYTES
    return bool(column_chunk.physical_type == "BYTE_ARRAY" and may_repeat and is_large)


def _probe_max_length(file: Path, metadata: Any, group_index: int, column_chunk: Any) -> int:
    """Return the length of the longest text, by reading up to the first text, which brings the whole dictionary."""
    column_path = column_chunk.path_in_schema
    dictionary_columns = [] if DELTA_ENCODING in column_chunk.encodings else [column_path]
    with pq.ParquetFile(
        file, metadata=metadata, read_dictionary=dictionary_columns, buffer_size=BUFFER_BYTES, pre_buffer=False
    ) as reader:
        samples = reader.iter_batches(PROBE_ROWS, row_groups=[group_index], columns=[column_path], use_threads=False)
        for sample in samples:
            max_length = sum(_max_text_length(leaf) for column in sample.columns for leaf in _leaf_arrays(column))
            if max_length:
                return max_length
    return 0


def _coalesce(record_batches: Iterable[Any]) -> Iterator[Any]:
    """Join record batches that turned out small, so that one long text does not slow down all the rows around it."""
    pending: list[Any] = []
    row_count = 0
    size = 0
    for record_batch in record_batches:
        pending.append(record_batch)
        row_count += record_batch.num_rows
        size += _max_decoded_bytes(record_batch)
        if is_chunk_full(row_count, size):
            yield pa.concat_batches(pending)
            pending = []
            row_count = 0
            size = 0
    if pending:
        yield pa.concat_batches(pending)


def _max_decoded_bytes(record_batch: Any) -> int:
    """Return the size that the record batch would have if each dictionary index stood for the longest text."""
    leaves = (leaf for column in record_batch.columns for leaf in _leaf_arrays(column))
    expansion = sum(len(leaf) * _max_text_length(leaf) for leaf in leaves if pa.types.is_dictionary(leaf.type))
    return int(record_batch.get_total_buffer_size()) + expansion


def _leaf_arrays(array: Any) -> Iterator[Any]:
    if isinstance(array, pa.ExtensionArray):
        yield from _leaf_arrays(array.storage)
    elif pa.types.is_struct(array.type):
        for index in range(array.type.num_fields):
            yield from _leaf_arrays(array.field(index))
    elif pa.types.is_nested(array.type):
        yield from _leaf_arrays(array.values)
    else:
        yield array


def _max_text_length(leaf: Any) -> int:
    import pyarrow.compute as pc  # This is slow to load, and most files do not need it.

    texts = leaf.dictionary if pa.types.is_dictionary(leaf.type) else leaf
    if texts.type in (pa.string_view(), pa.binary_view()):
        texts = texts.cast(pa.large_binary())
    if texts.type not in TEXT_TYPES:
        return 0
    return pc.max(pc.binary_length(texts)).as_py() or 0
