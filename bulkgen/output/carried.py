"""The input's columns as the last output carries them, for commands that work without the input."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from bulkgen.inputs.arrow import python_rows
from bulkgen.output.parquet import read_schema, read_tables
from bulkgen.output.stored import Manifest
from bulkgen.text import Json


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
