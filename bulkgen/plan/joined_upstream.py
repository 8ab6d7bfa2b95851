"""Reads the joined output of a job with steps as the input of a chained job.

A row needs the steps that the job's templates name, and their texts are its sources. If the steps' outputs are at hand,
the rows are joined from them anew, so that a text is gone as soon as it has been withdrawn.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
from msgspec import Struct

from bulkgen.cancellation import CancelCheck
from bulkgen.io.cells import format_value
from bulkgen.io.chunks import RowChunk
from bulkgen.io.columns import find_column
from bulkgen.io.parquet import ArrowChunk
from bulkgen.output.chain import ChainedOutput, hash_source, hash_text, open_step_outputs
from bulkgen.output.joined import JoinedChunk, JoinedRows, StepOutput
from bulkgen.output.parquet import JOINED_COLUMNS, read_schema
from bulkgen.plan.upstream import UpstreamOutput, open_restorer
from bulkgen.records import NO_SOURCE, STATE_COLUMN, JoinedManifest, Json, Shape, Upstream, digest
from bulkgen.state.database import open_temporary
from bulkgen.text import to_json_text


class JoinedState(Struct):
    """The private column that is added to joined rows while they are read. It is never stored."""

    # For each step that has a text, this has its source, followed by those of its older texts that were not withdrawn.
    sources: dict[str, list[str]] = {}
    # These steps skip the row, and have only kept their texts.
    skipping_steps: list[str] = []


_decode_state = msgspec.json.Decoder(JoinedState).decode


class JoinedTable(UpstreamOutput):
    """Joined rows without their steps' outputs, as in a copy, an export or a data frame.

    Only a manifest tells the steps from the input's columns. Without one, any column may be a step's.
    """

    def __init__(self, columns: list[str], manifest: JoinedManifest | None) -> None:
        super().__init__(columns, None)
        self._joined_manifest = manifest
        other_columns = [name for name in columns if name not in JOINED_COLUMNS.names]
        self._steps = [step.name for step in manifest.steps] if manifest else other_columns
        self._needed_steps: list[str] = []
        self._printed_steps: list[str] = []
        self.has_ids = manifest.has_ids if manifest else True

    @property
    def record(self) -> Upstream:
        manifest = self._joined_manifest
        each = [name for step in manifest.steps for name in step.dimensions] if manifest else []
        return Upstream(feed_shape=Shape(each=each))

    def use_columns(self, names: Collection[str], *, reads_any_column: bool) -> None:
        named = {find_column(name, self._columns) for name in names}
        self._needed_steps = [step for step in self._steps if step in named]
        self._printed_steps = self._steps if reads_any_column else self._needed_steps

    def is_skipped(self, rows: list[Json]) -> bool:
        states = ((row, self._read_state(row)) for row in rows)
        return all(
            row.get("status") == "skipped"
            or not self._has_texts(row, state)
            or any(step in state.skipping_steps for step in self._needed_steps)
            for row, state in states
        )

    def find_sources(self, rows: list[Json]) -> tuple[str, str]:
        if not self._printed_steps:
            return "", ""
        sources: list[str] = []
        replaced: list[str] = []
        for row in rows:
            state = self._read_state(row)
            if self._has_texts(row, state):
                for step, (source, *older) in state.sources.items():
                    # An earlier prompt may have printed another step, and its answer stays while that text does.
                    (sources if step in self._printed_steps else replaced).append(source)
                    replaced += older
        return " ".join(sources) or NO_SOURCE, " ".join(replaced)

    def require_clear_names(self, key: str, names: Iterable[str]) -> None:
        """Do nothing, because a step's fields are inside its own column."""

    def _read_state(self, row: Json) -> JoinedState:
        row_id = format_value(row.get("id")) if self.has_ids else ""
        texts = {step: format_value(row.get(step)) for step in self._printed_steps}
        return JoinedState({step: [hash_source(row_id, hash_text(text, None))] for step, text in texts.items() if text})

    def _has_texts(self, row: Json, state: JoinedState) -> bool:
        if self._printed_steps and not state.sources:
            return False
        if self._joined_manifest is None and row.get("status") == "ok":
            return True  # A blank cell may be one of the input's.
        return all(step in state.sources for step in self._needed_steps)


class JoinedOutput(JoinedTable):
    """The rows of a joined output, which are read from its steps' outputs."""

    def __init__(self, path: Path, manifest: JoinedManifest, outputs: dict[str, ChainedOutput]) -> None:
        super().__init__(read_schema(path).names, manifest)
        self._path = path
        self._outputs = outputs
        self._step_outputs = [
            StepOutput(step.name, step.dimensions, output.path, output.manifest)
            if (output := outputs.get(step.name))
            else StepOutput(step.name, step.dimensions, path, None)
            for step in manifest.steps
        ]
        self.versions = [output.manifest.version for output in outputs.values()]

    @property
    def record(self) -> Upstream:
        last = next(reversed(self._outputs.values()))
        return Upstream(digest(self.versions), last.manifest.last_run.feed_shape)

    def adapt(self, chunks: Iterable[RowChunk]) -> Iterator[RowChunk]:
        """Yield the current rows in place of the file's, and undo what the job has filled into its feed."""
        with ExitStack() as stack:
            rows = JoinedRows(self._step_outputs, stack.enter_context(open_temporary()), with_sources=True)
            last = next(reversed(self._outputs.values()))
            restore = stack.enter_context(open_restorer(last, rows.input_columns))
            first_row = 1
            for chunk in rows.chunks():
                table = restore(chunk.table).append_column(STATE_COLUMN, _encode_states(chunk, rows.step_names))
                yield ArrowChunk(self._path, first_row, table)
                first_row += table.num_rows

    def _read_state(self, row: Json) -> JoinedState:
        return _decode_state(row[STATE_COLUMN])


@contextmanager
def open_joined_upstream(
    name: str, path: Path, manifest: JoinedManifest, check_cancelled: CancelCheck
) -> Iterator[UpstreamOutput]:
    """Open a joined output as a job's input. `path` is its local copy."""
    with open_step_outputs(name, manifest, check_cancelled) as outputs:
        yield JoinedOutput(path, manifest, outputs) if outputs else JoinedTable(read_schema(path).names, manifest)


def _encode_states(chunk: JoinedChunk, names: list[str]) -> Any:
    states = []
    for rows in chunk.steps:
        with_text = {name: row for name, row in zip(names, rows, strict=True) if row and row.sources}
        skipping_steps = [name for name, row in with_text.items() if row.status == "skipped"]
        states.append(to_json_text(JoinedState({name: row.sources for name, row in with_text.items()}, skipping_steps)))
    return pa.array(states, pa.string())
