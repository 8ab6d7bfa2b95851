"""Reads a Parquet file in pieces that are small once they are decoded."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from bulkgen.io.chunks import CHUNK_BYTES, CHUNK_ROWS, is_full

# What one read may take if every row holds the longest text.
WORST_READ_BYTES = 8 << 20
BUFFER_BYTES = 1 << 20
PROBED_ROWS = 16
# It stores only how each text differs from the last, and has no dictionary to look at.
BY_DIFFERENCE = "DELTA_BYTE_ARRAY"
TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def read_pieces(file: Path, columns: Sequence[str] | None = None) -> Iterator[Any]:
    """Record batches. A text that is stored once may be in every row, so the stored size alone is no guide."""
    with pq.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False) as reader:
        for index in range(reader.num_row_groups):
            group = reader.metadata.row_group(index)
            usual_rows = min(CHUNK_ROWS, max(1, CHUNK_BYTES * group.num_rows // max(1, group.total_byte_size)))
            worst_row = _repeated_bytes_per_row(file, reader.metadata, index, columns)
            rows = min(usual_rows, max(1, WORST_READ_BYTES // max(1, worst_row)))
            pieces = reader.iter_batches(rows, row_groups=[index], columns=columns, use_threads=False)
            yield from pieces if rows == usual_rows else _gathered(pieces)


def _repeated_bytes_per_row(file: Path, metadata: Any, index: int, columns: Sequence[str] | None) -> int:
    """The most that repeated texts may add to a row of this row group."""
    group = metadata.row_group(index)
    size = 0
    for chunk in map(group.column, range(group.num_columns)):
        is_read = columns is None or any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns)
        if is_read and _may_repeat_much(chunk):
            size += _longest_stored(file, metadata, index, chunk) * chunk.num_values // max(1, group.num_rows)
    return size


def _longest_stored(file: Path, metadata: Any, index: int, chunk: Any) -> int:
    """The first rows that hold any text bring the whole dictionary along."""
    path = chunk.path_in_schema
    coded = [] if BY_DIFFERENCE in chunk.encodings else [path]
    with pq.ParquetFile(
        file, metadata=metadata, read_dictionary=coded, buffer_size=BUFFER_BYTES, pre_buffer=False
    ) as probe:
        for piece in probe.iter_batches(PROBED_ROWS, row_groups=[index], columns=[path], use_threads=False):
            if longest := sum(_longest_text(leaf) for column in piece.columns for leaf in _leaves(column)):
                return longest
    return 0


def _may_repeat_much(chunk: Any) -> bool:
    may_repeat = chunk.has_dictionary_page or any(
        "DICTIONARY" in each or each == BY_DIFFERENCE for each in chunk.encodings
    )
    # No text is longer than its chunk, and a chunk that is all nulls is tiny.
    is_large = chunk.total_uncompressed_size * CHUNK_ROWS > CHUNK_BYTES
    return bool(chunk.physical_type == "BYTE_ARRAY" and may_repeat and is_large)


def _leaves(array: Any) -> Iterator[Any]:
    if isinstance(array, pa.ExtensionArray):
        yield from _leaves(array.storage)
    elif pa.types.is_struct(array.type):
        for place in range(array.type.num_fields):
            yield from _leaves(array.field(place))
    elif pa.types.is_nested(array.type):
        yield from _leaves(array.values)
    else:
        yield array


def _longest_text(leaf: Any) -> int:
    import pyarrow.compute as pc  # slow to load, and most files have no need of it

    texts = leaf.dictionary if pa.types.is_dictionary(leaf.type) else leaf
    if texts.type in (pa.string_view(), pa.binary_view()):
        texts = texts.cast(pa.large_binary())
    return (pc.max(pc.binary_length(texts)).as_py() or 0) if texts.type in TEXT_TYPES else 0


def _gathered(pieces: Iterable[Any]) -> Iterator[Any]:
    """Joins pieces that came out small, so that one long text does not slow all the rows around it."""
    group: list[Any] = []
    rows = size = 0
    for piece in pieces:
        group.append(piece)
        rows, size = rows + piece.num_rows, size + _decoded_bytes(piece)
        if is_full(rows, size):
            yield pa.concat_batches(group)
            group, rows, size = [], 0, 0
    if group:
        yield pa.concat_batches(group)


def _decoded_bytes(piece: Any) -> int:
    coded = (leaf for column in piece.columns for leaf in _leaves(column) if pa.types.is_dictionary(leaf.type))
    return int(piece.get_total_buffer_size()) + sum(len(leaf) * _longest_text(leaf) for leaf in coded)
