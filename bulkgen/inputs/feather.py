"""Arrow's own files: Feather, and the stream form that Hugging Face's datasets are saved in."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from bulkgen.inputs.batch import BATCH_BYTES, BATCH_ROWS


def feather_schema(file: Path) -> Any:
    with pa.OSFile(str(file)) as source:
        return _opened(source)[0]


def feather_pieces(file: Path) -> Iterator[Any]:
    """The file's own batches are read whole, and handed on in pieces."""
    with pa.OSFile(str(file)) as source:
        for batch in _opened(source)[1]:
            size = max(1, batch.get_total_buffer_size())  # older Arrow has no `nbytes` for Polars' texts
            rows = min(BATCH_ROWS, max(1, BATCH_BYTES * batch.num_rows // size))
            for start in range(0, batch.num_rows, rows):
                yield pa.concat_batches([batch.slice(start, rows)])  # a slice would take all of its buffers along


def _opened(source: Any) -> tuple[Any, Iterator[Any]]:
    is_stream = source.read(6) != b"ARROW1"
    source.seek(0)
    if is_stream:
        stream = pa.ipc.open_stream(source)
        return stream.schema, iter(stream)
    reader = pa.ipc.open_file(source)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
