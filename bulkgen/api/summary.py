"""What `run` returns."""

import importlib
from typing import Any

from bulkgen import results
from bulkgen.errors import JobError


class Summary(results.Summary):
    """The fields of `--json`. The tables are read from the output when they are asked for."""

    # That of a pandas input whose rows are the output's.
    _index: Any = None

    @classmethod
    def of(cls, fields: results.Summary, index: Any) -> "Summary":
        made = cls(**vars(fields))
        object.__setattr__(made, "_index", index)
        return made

    def to_arrow(self) -> Any:
        """A pyarrow Table."""
        import pyarrow.parquet as pq

        from bulkgen.io.storage import storage_for
        from bulkgen.records import STATE_COLUMN

        with storage_for(self.output).fetched() as path:
            if not path.exists():
                raise JobError(f"There is no output at {self.output}. Run the job again.")
            return pq.read_table(path, partitioning=None).drop_columns(STATE_COLUMN).replace_schema_metadata()

    def to_pandas(self) -> Any:
        frame = self.to_arrow().to_pandas()
        if self._index is not None and len(self._index) != len(frame):
            raise JobError(f"{self.output} has other rows than this run was given. Run it again.")
        return frame if self._index is None else frame.set_axis(self._index)

    def to_polars(self) -> Any:
        return importlib.import_module("polars").from_arrow(self.to_arrow())
